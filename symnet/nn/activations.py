"""Activations. Each applies element by element, except maxout."""

import sympy as sp

from symnet.errors import ShapeError
from symnet.frontend import Tensor, expm1, lift, sigmoid, softplus, tanh, where
from symnet.frontend.shapes import as_axis
from symnet.frontend.tensor import Value
from symnet.ir import build, fn

logistic = sigmoid


def hard_logistic(x: Value) -> Tensor:
    """max(min(x/4 + 1/2, 1), 0), in cases like `hard_tanh`."""
    x = Tensor(x)
    return where(x >= 2, 1, where(x <= -2, 0, x / 4 + sp.S.Half))


def hard_tanh(x: Value) -> Tensor:
    """max(min(x, 1), -1). In cases, its slope is one indicator: 0 at the corners, where that of `clip` is 1/2."""
    x = Tensor(x)
    return where(x <= -1, -1, where(x >= 1, 1, x))


def relu(x: Value) -> Tensor:
    """Its slope at 0 is 0, where that of Max(x, 0) is 1/2. NaN stays NaN."""
    return where(Tensor(x) <= 0, 0, x)


def leaky_relu(x: Value, slope: Value = 0.01) -> Tensor:
    return where(Tensor(x) > 0, x, Tensor(slope) * x)


def prelu(x: Value, slope: Value, axis: int = 0) -> Tensor:
    """A leaky ReLU with one slope, or a vector of them: one for each of that many equal groups along the axis."""
    x, slope = Tensor(x), Tensor(slope)
    if not slope.shape:
        return leaky_relu(x, slope)
    if slope.ndim != 1:
        raise ShapeError(f"the slopes of prelu are a scalar or a vector, not of shape {slope.shape}")
    groups, axis = _grouped(x, axis, slope.shape[0], -1)
    if groups.shape[axis + 1] != 1:
        slope = Tensor(build.broadcast_in_dim(slope.node, [0], groups.shape[axis : axis + 2]))
    return leaky_relu(x, slope.reshape(x.shape[axis], *(1,) * (x.ndim - axis - 1)))


def elu(x: Value, alpha: Value = 1) -> Tensor:
    return where(Tensor(x) > 0, x, _scaled(alpha, expm1(x)))


def swish(x: Value, beta: Value = 1) -> Tensor:
    """`beta` may be a Param."""
    return Tensor(x) * sigmoid(_scaled(beta, x))


silu = swish


def mish(x: Value) -> Tensor:
    return Tensor(x) * tanh(softplus(x))


def gelu(x: Value, mu: Value = 0, sigma: Value = 1) -> Tensor:
    """Exact: x P(X <= x), where X is normal with mean mu and standard deviation sigma."""
    x = Tensor(x)
    standard = x if lift(mu) is build.const(0) and lift(sigma) is build.const(1) else (x - mu) / sigma
    return x * Tensor(fn.normal_cdf(standard.node))


def gelu_tanh(x: Value) -> Tensor:
    """x (1 + tanh u) / 2, written as x σ(2u), which does not cancel for negative x."""
    x = Tensor(x)
    return x * sigmoid(sp.sqrt(8 / sp.pi) * (x + 0.044715 * x**3))


def gelu_sigmoid(x: Value) -> Tensor:
    return swish(x, 1.702)


def maxout(x: Value, pieces: int, axis: int = -1) -> Tensor:
    """The largest of each run of `pieces` neighbours along the axis."""
    groups, axis = _grouped(Tensor(x), axis, -1, pieces)
    return groups.max(axis + 1)


def _scaled(factor: Value, x: Value) -> Tensor:
    return Tensor(x) if lift(factor) is build.const(1) else Tensor(factor) * x


def _grouped(x: Tensor, axis: int, groups: int, size: int) -> tuple[Tensor, int]:
    """x with one axis split into (groups, size), and the position of the first of these."""
    axis = as_axis(axis, x.shape)
    return x.reshape(*x.shape[:axis], groups, size, *x.shape[axis + 1 :]), axis
