import math

import numpy as np
import pytest

from psfluid.kernels import special

EXACT = {
    "exp": np.exp,
    "expm1": np.expm1,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}
SIZES = np.concatenate([np.linspace(0, 120, 20001), np.geomspace(1e-30, 3e38, 20000), [np.inf, np.nan]])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", EXACT)
def test_a_function_is_within_a_few_roundings_everywhere(name, dtype):
    x, limits = np.stack([SIZES, -SIZES]).astype(dtype), np.finfo(dtype)
    with np.errstate(all="ignore"):
        got, want = getattr(special, name)(x), EXACT[name](x.astype("float64")).astype(dtype)
    np.testing.assert_allclose(got, want, rtol=4 * limits.eps, atol=limits.tiny, strict=True)


@pytest.mark.parametrize("name", EXACT)
def test_a_function_writes_over_its_input_only_when_asked(name):
    function, x = getattr(special, name), np.linspace(-2, 2, 12, dtype="float32").reshape(3, 4)
    want = EXACT[name](x.astype("float64"))
    np.testing.assert_allclose(function(x), want, rtol=1e-6)
    for view in (x[:1], x[1:, :2], x[1:, 2:]):
        assert function(view, out=view) is view
    np.testing.assert_allclose(x, want, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_normal_distribution_is_within_a_few_roundings_of_one(dtype):
    x = np.stack([SIZES, -SIZES]).astype(dtype)
    want = np.vectorize(math.erfc)(x.astype("float64") * -math.sqrt(0.5)) / 2
    np.testing.assert_allclose(special.normal_cdf(x), want, rtol=0, atol=2 * np.finfo(dtype).eps)
    assert special.normal_cdf(np.array([-1e9], dtype)) == 0
