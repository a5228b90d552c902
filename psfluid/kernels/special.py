"""Exponentials and the functions that are built on them.

NumPy lacks some of these, and vectorizes others only with AVX-512. So for float32 on the host each is a polynomial,
within a few units in the last place, in a loop that the compiler vectorizes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels import cuda
from psfluid.kernels.cuda_symbols import Symbol
from psfluid.kernels.device import to_device, to_host
from psfluid.kernels.jit import compiled, inlined

_FAST_MATH = {"contract"}
_inlined = functools.partial(inlined, error_model="numpy", fastmath=_FAST_MATH)
f32 = np.float32  # a bare literal would widen the arithmetic to float64

# Coefficients, highest power first: the series of (exp(r) - 1) / r in r, and of atanh(s) / s in s * s,
# and a least-squares fit of atanh(erf(x)) / x in x * x, for x up to 4.
_EXPM1 = tuple(f32(1 / math.factorial(n)) for n in range(7, 0, -1))
_ATANH = tuple(f32(1 / n) for n in range(13, 0, -2))
_ERF = tuple(
    map(
        f32, (1.41897779e-07, -5.66909368e-06, 8.76402316e-05, -0.00061979042, -0.000191826098, 0.102769055, 1.12837927)
    )
)

_LN2_HIGH = 355 / 512  # so short that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_ROUNDER_BITS = int(f32(_ROUNDER).view(np.int32))


@_inlined
def _polynomial(c: Any, x: Any) -> Any:
    return (((((c[0] * x + c[1]) * x + c[2]) * x + c[3]) * x + c[4]) * x + c[5]) * x + c[6]


@_inlined
def _clamped(x: Any, low: int, high: int) -> Any:
    """NaN stays NaN."""
    x = f32(low) if x < f32(low) else x
    return f32(high) if x > f32(high) else x


@_inlined
def _two_to(n: Any) -> Any:
    return np.int32((n + 127) << 23).view(np.float32)


@_inlined
def _reduced(x: Any) -> Any:
    """(n, p) such that exp(x) is 2 ** n * (1 + p)."""
    shifted = x * f32(1 / math.log(2)) + f32(_ROUNDER)
    n = shifted - f32(_ROUNDER)
    r = x - n * f32(_LN2_HIGH) - n * f32(_LN2_LOW)
    return np.int32(f32(shifted).view(np.int32) - _ROUNDER_BITS), r * _polynomial(_EXPM1, r)


@_inlined
def _exp(x: Any) -> Any:
    n, p = _reduced(_clamped(x, -110, 89))
    half = np.int32(n >> 1)  # in two factors, since 2 ** n may itself be out of range
    return (p + f32(1)) * _two_to(half) * _two_to(n - half)


@_inlined
def _expm1(x: Any) -> Any:
    n, p = _reduced(_clamped(x, -20, 89))
    half = _two_to(n - 1)
    return (half * p + (half - f32(0.5))) * f32(2)


@_inlined
def _sigmoid(x: Any) -> Any:
    return f32(1) / (f32(1) + _exp(-x))


@_inlined
def _tanh(x: Any) -> Any:
    grown = _expm1(_clamped(x, -10, 10) * f32(2))
    return grown / (grown + f32(2))


@_inlined
def _softplus(x: Any) -> Any:
    small = _exp(-abs(x))
    s = small / (small + f32(2))  # log(1 + small) is 2 * atanh(s)
    return f32(2) * s * _polynomial(_ATANH, s * s) + (x if x > f32(0) else f32(0))


@_inlined
def _erf(x: Any) -> Any:
    x = _clamped(x, -4, 4)
    return _tanh(x * _polynomial(_ERF, x * x))


@_inlined
def _normal_cdf(x: Any) -> Any:
    square = _clamped(x * x * f32(0.5), 0, 16)
    return _sigmoid(x * f32(math.sqrt(2)) * _polynomial(_ERF, square))  # (1 + tanh(u)) / 2 is sigmoid(2 * u)


def _function(scalar: Callable[[Any], Any], general: Callable[..., Array]) -> Callable[..., Array]:
    """`f(x, out=None)`, which is `scalar` for float32 on the host, and `general` otherwise. `out` may be `x`."""

    def loop(flat: np.ndarray) -> None:
        for i in range(len(flat)):
            flat[i] = scalar(flat[i])

    loop.__qualname__ = f"each{scalar.__name__}"  # Numba names the cached code after the function
    in_place = compiled(loop, fastmath=_FAST_MATH)

    def function(x: Array, out: Array | None = None) -> Array:
        if type(x) is not np.ndarray or x.dtype != f32 or not (out is None or (out is x and x.flags.c_contiguous)):
            return general(x, out=out)
        out = x.copy() if out is None else out
        in_place(out.reshape(-1))
        return out

    return function


def _general_sigmoid(x: Array, out: Array | None) -> Array:
    with np.errstate(over="ignore"):  # infinity gives the right answer, 0
        return np.divide(1, np.exp(-x) + 1, out=out)


def _general_softplus(x: Array, out: Array | None) -> Array:
    return np.add(np.log1p(np.exp(-np.abs(x))), np.maximum(x, 0), out=out)


def _general_erf(x: Array, out: Array | None) -> Array:
    if isinstance(x, Symbol):
        return np.positive(x.erf(), out=out)
    if cuda.takes(x):
        return np.positive(cuda.erf(x), out=out)
    host = to_host(x).astype(np.float64, order="C")
    _each_exact_erf(host.reshape(-1))
    return np.positive(to_device(host.astype(x.dtype), x), out=out)


def _general_normal_cdf(x: Array, out: Array | None) -> Array:
    return np.add(erf(x * math.sqrt(0.5)) * 0.5, 0.5, out=out)


@compiled
def _each_exact_erf(flat: np.ndarray) -> None:
    for i in range(len(flat)):
        flat[i] = math.erf(flat[i])


exp = _function(_exp, np.exp)
expm1 = _function(_expm1, np.expm1)
tanh = _function(_tanh, np.tanh)
erf = _function(_erf, _general_erf)
sigmoid = _function(_sigmoid, _general_sigmoid)
"""1 / (1 + exp(-x)), accurate in both tails."""
softplus = _function(_softplus, _general_softplus)
"""log(1 + exp(x)), without overflow."""
normal_cdf = _function(_normal_cdf, _general_normal_cdf)
"""The chance that a standard normal number is below x."""
