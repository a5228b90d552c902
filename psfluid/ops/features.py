"""Small operators that networks make and compare features with."""

import functools

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import VarType, fits, product
from psfluid.kernels.channels import cosine_gradients, cosines
from psfluid.kernels.device import to_device
from psfluid.kernels.segments import gathered, owners
from psfluid.kernels.sums import summed
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.linear import as_matrix
from psfluid.ops.normalization import row_dots
from psfluid.ops.shapes import agreed, floating, same_dtype, shaped


@operator("prelu", ("X", "Alpha"))
class PRelu(Op):
    """X where it is positive, else Alpha times X. `mode` says what shares a slope: see `spanned`."""

    mode: str = "all"

    def spanned(self, shape: tuple) -> tuple:
        """The lengths of the axes, after the first, that the slopes vary along."""
        require(self.mode in ("all", "channel", "element"), f"mode is all, channel or element, not {self.mode!r}")
        return {"all": (), "channel": shape[1:2], "element": shape[1:]}[self.mode]

    def infer(self, x: VarType, alpha: VarType) -> VarType:
        same_dtype(floating(x), alpha)
        agreed([product(self.spanned(x.shape)), product(alpha.shape)], "the slopes that X needs and that Alpha has")
        return x

    def slopes(self, x: Array, alpha: Array) -> Array:
        """One for each column of X as a matrix, or one for all."""
        return alpha.repeat(product(x.shape[2:]) or 0) if self.mode == "channel" else alpha.reshape(-1)

    def kernel(self, x: Array, alpha: Array) -> Array:
        rows = as_matrix(x, 1)
        out = np.minimum(rows, 0)
        out *= self.slopes(x, alpha) - 1
        out += rows
        return out.reshape(x.shape)

    def backward(self, x: Array, alpha: Array, d_out: Array) -> tuple[Array, Array]:
        rows, d_out = as_matrix(x, 1), as_matrix(d_out, 1)
        d_x = d_out * (rows > 0)
        below = d_out - d_x
        d_alpha = np.einsum("ij,ij->j", below, rows).reshape(alpha.size, -1).sum(1)
        below *= self.slopes(x, alpha)
        d_x += below
        return d_x.reshape(x.shape), d_alpha.reshape(alpha.shape)


@operator("cos_sim", ("X", "Y"))
class CosSim(Op):
    """The cosine between each row of X and Y's matching or only row. It is 0 where either is all zeros."""

    def infer(self, x: VarType, y: VarType) -> VarType:
        same_dtype(floating(x), y)
        require(x.rank >= 2 and fits(x.shape[1:], y.shape[1:]), "X and Y must have rows of the same shape")
        require(y.shape[0] == 1 or fits(x.shape[:1], y.shape[:1]), "Y must have one row, or as many as X")
        return shaped(x, (x.shape[0], 1))

    def pairs(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Each row as a channel."""
        return as_matrix(x, 1)[None], as_matrix(y if len(y) == len(x) else y.repeat(len(x), 0), 1)[None]

    def kernel(self, x: Array, y: Array) -> Array:
        require(len(y) in (1, len(x)), "Y must have one row, or as many as X")
        require(x.shape[1:] == y.shape[1:], "X and Y must have rows of the same shape")
        return cosines(*self.pairs(x, y))[:, None]

    def backward(self, x: Array, y: Array, out: Array, d_out: Array) -> tuple[Array, Array]:
        d_x, d_y = cosine_gradients(*self.pairs(x, y), out[:, 0], d_out[:, 0])
        return d_x.reshape(x.shape), (d_y if len(y) == len(x) else summed(d_y, (1,))).reshape(y.shape)


@operator("bilinear_tensor_product", ("X", "Y", "Weight", "Bias?"))
class BilinearTensorProduct(Op):
    """`Out[n, k] = X[n] @ Weight[k] @ Y[n] + Bias[0, k]`."""

    def infer(self, x: VarType, y: VarType, weight: VarType, bias: VarType | None) -> VarType:
        same_dtype(floating(x), y, weight, bias)
        require(x.rank == y.rank == 2, "X and Y must be matrices")
        require(fits(weight.shape[1:], (x.shape[1], y.shape[1])), "Weight must be [size, X's columns, Y's columns]")
        return shaped(x, (agreed([x.shape[0], y.shape[0]], "the rows of X and Y"), weight.shape[0]))

    def kernel(self, x: Array, y: Array, weight: Array, bias: Array | None) -> Array:
        require(len(x) == len(y), "X and Y must have as many rows")
        out = np.empty((len(x), len(weight)), x.dtype, like=x)
        for k in range(len(weight)):
            out[:, k : k + 1] = row_dots(x @ weight[k], y)
        return out if bias is None else out + bias

    def backward(self, x: Array, y: Array, weight: Array, d_out: Array) -> tuple[Array, Array, Array, Array]:
        d_x, d_y, d_weight = np.zeros_like(x), np.zeros_like(y), np.empty_like(weight)
        for k in range(len(weight)):
            scaled = y * d_out[:, k : k + 1]
            d_x += scaled @ weight[k].T
            d_y += (x @ weight[k]) * d_out[:, k : k + 1]
            d_weight[k] = x.T @ scaled
        return d_x, d_y, d_weight, d_out.sum(0, keepdims=True)


@operator("add_position_encoding")
class AddPositionEncoding(Op):
    """`alpha * X + beta * sinusoids of each step's position`. X is [batch, steps, features], or sequences of rows."""

    sequences = ("X",)
    alpha: float = 1.0
    beta: float = 1.0

    def infer(self, x: VarType) -> VarType:
        require(floating(x).rank in (2, 3), "X must be [batch, steps, features], or sequences of rows")
        require(not (x.shape[-1] or 0) % 2, "X must have an even number of features")
        return x

    def kernel(self, x: LoDTensor) -> LoDTensor:
        data = x.data
        if data.ndim == 3:
            waves = _sinusoids(data.shape[1], data.shape[2], data.dtype)
        else:
            require(x.lod, "a matrix must have a LoD, which says where its sequences start")
            lengths = np.diff(x.lod[-1])
            steps = np.arange(len(data)) - x.lod[-1][:-1].repeat(lengths)
            waves = _sinusoids(int(lengths.max(initial=0)), data.shape[1], data.dtype)[steps]
        out = data * self.alpha
        out += to_device(waves * self.beta, data)
        return LoDTensor(out, x.lod)

    def backward(self, d_out: Array) -> Array:
        return d_out * self.alpha


@functools.lru_cache(maxsize=16)
def _sinusoids(steps: int, features: int, dtype: np.dtype) -> np.ndarray:
    """Sines and then cosines, of periods that grow geometrically up to 10,000 times the first."""
    exponents = np.linspace(0, 1, features // 2) if features > 2 else np.ones(1)
    angles = np.arange(steps)[:, None] / 10000.0**exponents
    return np.hstack([np.sin(angles), np.cos(angles)]).astype(dtype)


@operator("cvm", ("X", "CVM"))
class ContinuousValueModel(Op):
    """X's first two columns count shows and clicks. They become log(shows) and log(click rate), or are dropped.

    What flows back to those columns is not a derivative but CVM, the new counts of each row or sequence.
    """

    sequences = ("X",)
    no_grad = ("CVM",)
    use_cvm: bool = True

    def infer(self, x: VarType, cvm: VarType) -> VarType:
        require(floating(x).rank == 2 and (x.shape[1] or 2) >= 2, "X must be a matrix of two or more columns")
        require(fits(cvm.shape, (None, 2)), "CVM must have two columns")
        return x if self.use_cvm else shaped(x, (x.shape[0], x.shape[1] and x.shape[1] - 2))

    def kernel(self, x: LoDTensor, cvm: Array) -> LoDTensor:
        if not self.use_cvm:
            return LoDTensor(x.data[:, 2:].copy(), x.lod)
        out = x.data.copy()
        shows, clicks = np.log(out[:, 0] + 1), np.log(out[:, 1] + 1)  # `log1p` is not vectorized
        out[:, 0], out[:, 1] = shows, clicks - shows
        return LoDTensor(out, x.lod)

    def backward(self, x: LoDTensor, c_v_m: Array, d_out: Array) -> Array:
        require(len(c_v_m) == (len(x.lod[0]) - 1 if x.lod else len(x.data)), "CVM needs a row for each example of X")
        if x.lod:
            c_v_m = gathered(c_v_m, functools.reduce(np.take, map(owners, x.lod)))
        if not self.use_cvm:
            return np.concatenate([c_v_m.astype(d_out.dtype), d_out], 1)
        d_x = d_out.copy()
        d_x[:, 0], d_x[:, 1] = c_v_m[:, 0], c_v_m[:, 1]
        return d_x
