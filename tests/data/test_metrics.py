import math

import numpy as np
import pytest

from psfluid.data.metrics import auc, log_loss


@pytest.mark.parametrize("levels", [1, 3, 1000])
def test_auc_counts_every_pair(levels):
    random = np.random.default_rng(levels)
    scores, labels = random.integers(levels, size=300), random.random(300) < 0.3
    margins = scores[labels][:, None] - scores[~labels]
    assert auc(scores, labels[:, None]) == pytest.approx((np.sign(margins).mean() + 1) / 2, abs=1e-12)


@pytest.mark.parametrize(("scores", "labels"), [([0.1, 0.2], [1, 1]), ([0.1], [0]), ([], []), ([math.nan, 1], [0, 1])])
def test_an_undefined_auc_is_nan(scores, labels):
    assert math.isnan(auc(scores, labels))


def test_log_loss():
    assert log_loss([0.8, 0.4], [1, 0]) == pytest.approx(-(math.log(0.8) + math.log(0.6)) / 2)
    assert log_loss([1.0], [0]) == pytest.approx(-math.log(1e-7))
    assert math.isnan(log_loss([], []))


@pytest.mark.parametrize(
    ("scores", "labels", "cause"), [([0.5], [0, 1], "2 labels"), ([0.5], [-1], "0 or 1"), ([2], [1], "probabilities")]
)
def test_bad_input_is_refused(scores, labels, cause):
    with pytest.raises(ValueError, match=cause):
        log_loss(scores, labels)
