"""What all layers share: a name, which becomes the superscript of their parameters and values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from symnet.errors import ShapeError, SymnetError
from symnet.frontend import Param, Tensor, define
from symnet.frontend.tensor import Value
from symnet.ir import Shape

Activation = Callable[[Tensor], Value] | None


class Layer:
    """Holds Params; calling it twice shares them. The layer named 2 has the weights W^{(2)}."""

    def __init__(self, name: str | int) -> None:
        if not isinstance(name, str | int):
            raise SymnetError(f"a layer's name comes first, and is text or a whole number, not {name!r}")
        self.name = str(name)

    @property
    def params(self) -> list[Param]:
        """Its own and its parts', in the order of their declaration: for penalties, and for `frozen`."""
        found = []
        for value in vars(self).values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Param | Layer):
                    found += [item] if isinstance(item, Param) else item.params
        return list(dict.fromkeys(found))

    @property
    def title(self) -> str:
        """What errors call it."""
        return f"the {type(self).__name__} layer" + (f" {self.name!r}" if self.name else "")

    def param(self, letter: str, *shape: Any, init: Any = None) -> Param:
        return Param(self._marked(letter), *shape, init=init)

    def define(self, letter: str, value: Value) -> Tensor:
        return define(self._marked(letter), value)

    def part(self, name: str | int) -> str:
        """The name of a layer inside this one."""
        return f"{self.name},{name}" if self.name else str(name)

    def activated(self, z: Value, activation: Activation) -> Tensor:
        """z, then a = f(z), each under its name."""
        z = self.define("z", z)
        return z if activation is None else self.define("a", activation(z))

    def checked(self, x: Value, *shape: Any, what: str = "shape") -> Tensor:
        """x, if it has this shape. Text stands for any size, and a first `...` for any leading axes."""
        x = Tensor(x)
        wanted = shape[1:] if shape[0] is ... else shape
        found = x.shape[-len(wanted) :] if shape[0] is ... else x.shape
        if len(found) != len(wanted) or any(not isinstance(w, str) and w != f for w, f in zip(wanted, found)):
            sizes = ", ".join("..." if size is ... else str(size) for size in shape)
            raise ShapeError(f"{self.title} takes {what} ({sizes}{',' * (len(shape) == 1)}), not {x.shape}")
        return x

    def _marked(self, letter: str) -> str:
        return f"{letter}^{{({self.name})}}" if self.name else letter


def linear(weights: Tensor, x: Tensor) -> Tensor:
    """The weights applied to the last axis of x."""
    return weights @ x if x.ndim == 1 else x @ weights.T


def uniform_within(bound: float) -> Callable[[np.random.Generator, Shape], np.ndarray]:
    return partial(_draw_uniform, bound)  # Unlike a lambda, it can be pickled.


def _draw_uniform(bound: float, rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(-bound, bound, shape)
