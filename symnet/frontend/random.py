"""Random values: fresh for each row, loop step and call, and the same forward and backward."""

import uuid
from typing import Any

import sympy as sp

from symnet.errors import SymnetError
from symnet.frontend.elementwise import cos, log, sqrt
from symnet.frontend.lifting import lift
from symnet.frontend.loops import TRACING
from symnet.frontend.reductions import argmax
from symnet.frontend.shapes import as_shape
from symnet.frontend.tensor import Tensor, Value
from symnet.ir import Shape, build
from symnet.ir.shapes import broadcast_shapes
from symnet.transforms import draws

__all__ = ["bernoulli", "categorical", "normal", "uniform"]


def _draw(shape: Shape) -> Tensor:
    serial = uuid.uuid4().int  # Distinct from the draws that other processes pickle. Compiling renumbers it.
    return Tensor(draws.make_uniform(serial, shape, [build.counter(loop) for loop in TRACING.get()]))


def _shape(shape: Any, *arguments: Value) -> Shape:
    if any(isinstance(argument, tuple) for argument in arguments):
        raise SymnetError("a distribution's parameters come first: give a shape as shape=(...)")
    return broadcast_shapes(() if shape is None else as_shape(shape), *(lift(x).shape for x in arguments))


def _moved(draw: Tensor, offset: Value, scale: Value) -> Tensor:
    draw = draw if lift(scale) is build.const(1) else Tensor(scale) * draw
    return draw if lift(offset) is build.const(0) else Tensor(offset) + draw


def uniform(low: Value = 0, high: Value = 1, shape: Any = None) -> Tensor:
    return _moved(_draw(_shape(shape, low, high)), low, high if lift(low) is build.const(0) else Tensor(high) - low)


def normal(mean: Value = 0, std: Value = 1, shape: Any = None) -> Tensor:
    """Gradients reach the mean and the standard deviation."""
    shape = _shape(shape, mean, std)
    return _moved(sqrt(-2 * log(_draw(shape))) * cos(2 * sp.pi * _draw(shape)), mean, std)  # Box and Muller's method.


def bernoulli(p: Value = 0.5, shape: Any = None) -> Tensor:
    """1.0 with probability p, or else 0.0."""
    return (_draw(_shape(shape, p)) < p).astype(float)


def categorical(logits: Value, axis: int = -1) -> Tensor:
    """An index along the axis, drawn with the probabilities softmax(logits)."""
    logits = Tensor(logits)
    return argmax(logits - log(-log(_draw(logits.shape))), axis)  # The Gumbel-max method.
