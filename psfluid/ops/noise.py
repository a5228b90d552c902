"""Operators that disturb their input at random: dropout and shuffling."""

import math
from typing import ClassVar

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType, product
from psfluid.kernels.device import filled, to_device, to_host
from psfluid.kernels.noise import random_bits
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import floating, integral


@operator("dropout", ("X",), ("Out", "Mask"))
class Dropout(Op):
    """Zero each element with chance `dropout_prob`, rounded to 16 bits. Mask says which stay; in a test it is empty.

    "downgrade_in_infer" scales a test's output down to training's mean, and "upscale_in_train" does the reverse.
    """

    no_grad = ("Mask",)
    dropout_prob: float = 0.5
    is_test: bool = False
    seed: int = 0
    dropout_implementation: str = "downgrade_in_infer"

    def infer(self, x: VarType) -> tuple[VarType, VarType]:
        require(0 <= self.dropout_prob <= 1, f"dropout_prob must be from 0 to 1, not {self.dropout_prob}")
        require(
            self.dropout_implementation in ("downgrade_in_infer", "upscale_in_train"),
            f"dropout_implementation is downgrade_in_infer or upscale_in_train, not {self.dropout_implementation!r}",
        )
        return floating(x), VarType((0,) if self.is_test else x.shape, np.dtype(bool))

    def masked(self, x: Array, mask: Array, into: Array | None) -> Array:
        upscale, kept = self.dropout_implementation == "upscale_in_train", 1 - self.dropout_prob
        if self.is_test:
            return np.multiply(x, 1 if upscale else kept, out=into)
        out = np.multiply(x, mask, out=into)
        if upscale and kept:
            out *= 1 / kept
        return out

    def kernel(self, x: Array, *, key: int, into: Array | None = None) -> tuple[Array, Array]:
        mask: Array
        if self.is_test:
            mask = np.zeros(0, bool, like=x)
        else:
            least = round(self.dropout_prob * 2**16)
            bits = random_bits(key, x.size, np.uint16, x).reshape(x.shape)
            mask = bits >= least if least < 2**16 else np.zeros(x.shape, bool, like=x)
        return self.masked(x, mask, into), mask

    def backward(self, d_out: Array, mask: Array, *, into: Array | None = None) -> Array:
        return self.masked(d_out, mask, into)


@operator("shuffle_batch", ("X", "Seed?"), ("Out", "ShuffleIdx", "SeedOut"))
class ShuffleBatch(Op):
    """Move vector i along X's last axis to place ShuffleIdx[i]. Seed, if given, decides, and SeedOut is the next."""

    no_grad = ("Seed", "ShuffleIdx", "SeedOut")
    merges: ClassVar[dict[str, str]] = {"SeedOut": "mean"}
    seed: int = 0

    def infer(self, x: VarType, seed: VarType | None) -> tuple[VarType, VarType, VarType]:
        require(not seed or integral(seed, "Seed").shape == (1,), "Seed must be one number")
        int64 = np.dtype(np.int64)
        return x, VarType((product(x.shape[:-1]),), int64), VarType((1,), seed.dtype if seed else int64)

    def kernel(self, x: Array, seed: Array | None, *, key: int) -> tuple[Array, Array, Array]:
        count = math.prod(x.shape[:-1])
        generator = np.random.default_rng(key if seed is None else int(to_host(seed)[0]) % 2**64)
        places = to_device(generator.permutation(count), x)
        out = np.empty((count, x.shape[-1]), x.dtype, like=x)
        out[places] = x.reshape(out.shape)
        next_seed = filled(1, generator.integers(2**31), np.int64 if seed is None else seed.dtype, x)
        return out.reshape(x.shape), places, next_seed

    def backward(self, d_out: Array, shuffle_idx: Array) -> Array:
        return d_out.reshape(len(shuffle_idx), d_out.shape[-1])[shuffle_idx].reshape(d_out.shape)
