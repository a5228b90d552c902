"""Normalizing each channel of an array `[before, channels, after]`. The rows of a matrix are `[1, rows, columns]`.

The formulas are written once on whole arrays. On the host each is compiled into one call, and the two primitives that
pass over all the numbers become loops.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.index import frozen
from psfluid.kernels.jit import compiled, inlined, overload
from psfluid.kernels.segments import compilable


def _anywhere(formula: Callable[..., Any]) -> Callable[..., Any]:
    """`formula` itself on a device, and compiled on the host. Its Python floats take the dtype of its first array."""
    on_host = compiled(formula)

    @functools.wraps(formula)
    def call(*arguments: Any) -> Any:
        if not compilable(arguments[0]):
            return formula(*arguments)
        number = arguments[0].dtype.type
        return on_host(
            *[frozen(a) if type(a) is np.ndarray else number(a) if type(a) is float else a for a in arguments]
        )

    return call


def _totals(a: Array, b: Array | None) -> Array:
    """Each channel's sum of `a`, or of `a * b`."""
    return (a if b is None else a * b).sum((0, 2))


def _totals_loop(a: Any, b: Any) -> Any:
    def loop(a: Any, b: Any) -> Any:
        before, channels, after = a.shape
        totals = np.zeros(channels)  # float64, since there may be millions of terms
        for i in range(before):
            if after == 1:
                for c in range(channels):
                    totals[c] += a[i, c, 0] if b is None else a[i, c, 0] * b[i, c, 0]
                continue
            for c in range(channels):
                total = a.dtype.type(0)
                for k in range(after):
                    total += a[i, c, k] if b is None else a[i, c, k] * b[i, c, k]
                totals[c] += total
        return totals.astype(a.dtype)

    return loop


def _blend(a: Array, p: Array, b: Array | None, q: Any, shift: Array | None) -> Array:
    """`a * p + b * q + shift`, where `p`, `q` and `shift` have a number for each channel."""
    out = a * p[:, None]
    if b is not None:
        out += b * q[:, None]
    if shift is not None:
        out += shift[:, None]
    return out


@functools.partial(inlined, fastmath={"contract"})
def _blended(a: Any, p: Any, b: Any, q: Any, shift: Any, i: int, c: int, k: int) -> Any:
    value = a[i, c, k] * p[c]
    if b is not None:
        value += b[i, c, k] * q[c]
    if shift is not None:
        value += shift[c]
    return value


def _blend_loop(a: Any, p: Any, b: Any, q: Any, shift: Any) -> Any:
    def loop(a: Any, p: Any, b: Any, q: Any, shift: Any) -> Any:
        (before, channels, after), out = a.shape, np.empty(a.shape, a.dtype)
        for i in range(before):
            if after == 1:
                for c in range(channels):
                    out[i, c, 0] = _blended(a, p, b, q, shift, i, c, 0)
                continue
            for c in range(channels):
                for k in range(after):
                    out[i, c, k] = _blended(a, p, b, q, shift, i, c, k)
        return out

    return loop


overload(_totals, _totals_loop, fastmath={"contract", "reassoc"})
overload(_blend, _blend_loop, fastmath={"contract"})


@inlined
def _centred(x: Array, centre: Array) -> Array:
    return _blend(x, np.ones_like(centre), None, None, -centre)


@_anywhere
def standardized_by_batch(x: Array, scale: Array, bias: Array, epsilon: float, count: float) -> tuple[Array, ...]:
    """`(x - mean) * inverse * scale + bias`; and each channel's mean, variance and one over its deviation."""
    mean = _totals(x, None) / count
    centred = _centred(x, mean)
    variance = _totals(centred, centred) / count
    inverse = np.reciprocal(np.sqrt(variance + epsilon))
    return _blend(centred, scale * inverse, None, None, bias), mean, variance, inverse


@_anywhere
def standardized(
    x: Array, scale: Array, bias: Array, epsilon: float, mean: Array, variance: Array
) -> tuple[Array, ...]:
    """The same by statistics that are given; and one over each deviation."""
    inverse = np.reciprocal(np.sqrt(variance + epsilon))
    return _blend(_centred(x, mean), scale * inverse, None, None, bias), inverse


@_anywhere
def standardized_gradients(
    x: Array, scale: Array, mean: Array, inverse: Array, d_y: Array, share: float
) -> tuple[Array, ...]:
    """Those of `x`, the scale and the bias. `share` is what each number counts for in its channel's statistics."""
    centred, slope = _centred(x, mean), scale * inverse
    d_scale, d_bias = _totals(d_y, centred) * inverse, _totals(d_y, None)
    if not share:
        return _blend(d_y, slope, None, None, None), d_scale, d_bias
    away = slope * -share  # take away what only moves the batch's mean and variance
    return _blend(d_y, slope, centred, away * d_scale * inverse, away * d_bias), d_scale, d_bias


@inlined
def _inverse_lengths(x: Array) -> Array:
    """0 for a channel of zeros."""
    lengths = np.sqrt(_totals(x, x))
    return np.sign(lengths) / (lengths + (lengths == 0))


@_anywhere
def cosines(a: Array, b: Array) -> Array:
    """The cosine between each pair of channels, or 0 if either is all zeros."""
    return _totals(a, b) * _inverse_lengths(a) * _inverse_lengths(b)


@_anywhere
def cosine_gradients(a: Array, b: Array, out: Array, d_out: Array) -> tuple[Array, Array]:
    """Those of `a` and `b`, given their cosines."""
    over_a, over_b = _inverse_lengths(a), _inverse_lengths(b)
    across, along = d_out * over_a * over_b, -d_out * out
    return _blend(b, across, a, along * over_a * over_a, None), _blend(a, across, b, along * over_b * over_b, None)
