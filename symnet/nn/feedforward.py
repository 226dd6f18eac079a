"""Layers with no state."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from symnet.errors import SymnetError
from symnet.frontend import Tensor, conv2d, random, sqrt, where
from symnet.frontend.images import as_pair
from symnet.frontend.tensor import Value
from symnet.ir import ops
from symnet.nn.activations import prelu, relu
from symnet.nn.layer import Activation, Layer, linear


def dropout(t: Value, rate: float) -> Tensor:
    """In `fit` only: zero each element with this probability, and scale the others up to keep the mean."""
    if not isinstance(rate, Real) or not 0 <= rate < 1:
        raise SymnetError(f"the rate of dropout must be a number with 0 <= rate < 1, not {rate!r}")
    t = Tensor(t)
    if rate == 0:
        return t
    return where(ops.IS_TRAINING, where(random.uniform(shape=t.shape) < rate, 0, t * (1 / (1 - rate))), t)


class Dense(Layer):
    """a = f(W x + b), along the last axis of x."""

    def __init__(
        self,
        name: str | int,
        inputs: int,
        outputs: int,
        activation: Activation = None,
        bias: bool = True,
        init: Any = None,
    ) -> None:
        super().__init__(name)
        self.weight = self.param("W", outputs, inputs, init=init)
        self.bias = self.param("b", outputs, init=0) if bias else None
        self.activation = activation

    def __call__(self, x: Value) -> Tensor:
        z = linear(self.weight, self.checked(x, ..., self.weight.shape[1]))
        return self.activated(z if self.bias is None else z + self.bias, self.activation)


class MLP(Layer):
    """Dense layers numbered from 1. `sizes` runs from the input's to the output's; the last has no activation."""

    def __init__(
        self, sizes: Sequence[int], activation: Activation = relu, name: str | int = "", init: Any = None
    ) -> None:
        super().__init__(name)
        if not isinstance(sizes, list | tuple) or len(sizes) < 2:
            raise SymnetError(f"an MLP needs a list of sizes, from the input's to the output's, not {sizes!r}")
        self.layers = [
            Dense(self.part(k), sizes[k - 1], sizes[k], activation if k < len(sizes) - 1 else None, init=init)
            for k in range(1, len(sizes))
        ]

    def __call__(self, x: Value) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


class Conv2d(Layer):
    """(inputs, H, W) to (outputs, H', W')."""

    def __init__(
        self,
        name: str | int,
        inputs: int,
        outputs: int,
        size: Any,
        activation: Activation = None,
        stride: Any = 1,
        padding: Any = 0,
    ) -> None:
        super().__init__(name)
        self.weight = self.param("K", outputs, inputs, *as_pair(size, "size"))
        self.bias = self.param("b", outputs, init=0)
        self.activation, self.stride, self.padding = activation, stride, padding

    def __call__(self, x: Value) -> Tensor:
        z = conv2d(x, self.weight, self.stride, self.padding) + self.bias[:, None, None]
        return self.activated(z, self.activation)


class Embedding(Layer):
    """A learned vector for each id."""

    def __init__(self, name: str | int, count: int, width: int, init: Any = "normal") -> None:
        super().__init__(name)
        self.weight = self.param("E", count, width, init=init)

    def __call__(self, ids: Value) -> Tensor:
        return self.define("e", self.weight[Tensor(ids)])


class LayerNorm(Layer):
    """Mean 0 and variance 1 over the last axes, which have the given shape; then a learned gain and bias."""

    def __init__(self, name: str | int, shape: Any, epsilon: float = 1e-5) -> None:
        super().__init__(name)
        self.weight = self.param("gamma", shape, init=1)
        self.bias = self.param("beta", shape, init=0)
        self.epsilon = epsilon

    def __call__(self, x: Value) -> Tensor:
        x = self.checked(x, ..., *self.weight.shape)
        axes, keepdims = tuple(range(-self.weight.ndim, 0)), x.ndim > self.weight.ndim
        centred = self.define("c", x - x.mean(axes, keepdims))
        scale = self.define("r", 1 / sqrt((centred**2).mean(axes, keepdims) + self.epsilon))
        return self.define("n", self.weight * (centred * scale) + self.bias)


class PReLU(Layer):
    """A leaky ReLU with learned slopes: one in all, or one for each of that many equal groups along the axis."""

    def __init__(self, name: str | int, slopes: int = 1, axis: int = 0) -> None:
        super().__init__(name)
        self.weight, self.axis = self.param("alpha", () if slopes == 1 else slopes, init=0.25), axis

    def __call__(self, x: Value) -> Tensor:
        return prelu(x, self.weight, self.axis)
