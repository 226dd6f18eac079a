"""Making and joining Tensors, as NumPy does."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from symnet.errors import ShapeError
from symnet.frontend import matrices, products, shapes
from symnet.frontend.indexing import checked
from symnet.frontend.lifting import lift
from symnet.frontend.tensor import Tensor, Value, as_kind
from symnet.ir import Node, build, fn, ops


def _filled(value: int, shape: Any, dtype: Any) -> Tensor:
    return broadcast_to({"real": float, "int": int, "bool": bool}[as_kind(dtype)](value), shape)


def zeros(shape: Any, dtype: Any = float) -> Tensor:
    return _filled(0, shape, dtype)


def ones(shape: Any, dtype: Any = float) -> Tensor:
    return _filled(1, shape, dtype)


def eye(size: Any) -> Tensor:
    size = shapes.as_size(size)
    return Tensor(matrices.identity(size, size))


def arange(start: Any, stop: Any = None, step: Any = 1) -> Tensor:
    """Whole bounds may be symbolic sizes."""
    start, stop = (0, start) if stop is None else (start, stop)
    if step == 0:
        raise ShapeError("the step of arange cannot be 0")
    if not all(map(shapes.is_size, (start, stop, step))) and all(isinstance(k, Real) for k in (start, stop, step)):
        return Tensor(np.arange(start, stop, step))
    if not (shapes.is_size(start) and shapes.is_size(stop) and shapes.is_whole(step)):
        raise ShapeError(f"arange takes numbers or symbolic sizes, not {start!r}, {stop!r} and {step!r}")
    result = build.iota(shapes.steps(stop - start if step > 0 else start - stop, abs(int(step))))
    result = result if step == 1 else result * int(step)
    return Tensor(result if start == 0 else result + build.size(start))


def broadcast_to(t: Value, shape: Any) -> Tensor:
    return Tensor(build.broadcast_to(lift(t), shapes.as_shape(shape)))


def one_hot(ids: Value, count: Any) -> Tensor:
    """A new last axis, with 1 at each id and 0 elsewhere."""
    count = shapes.as_size(count, "the count of one_hot")
    labels = checked(lift(ids), count)
    if not isinstance(labels.op, ops.Const | ops.ConstArray) or not isinstance(count, int):
        labels = build.gather(build.iota(count), labels)  # The same numbers, but checked as every index is.
    labels = build.insert_axes(labels, [len(labels.shape)]) if labels.shape else labels
    return Tensor(fn.real(fn.eq(build.iota(count), labels)))


def _parts(tensors: Iterable[Value]) -> list[Node]:
    parts = [lift(t) for t in tensors]
    if not parts:
        raise ShapeError("there must be at least one Tensor to join")
    return parts


def concat(tensors: Iterable[Value], axis: int | None = 0) -> Tensor:
    if axis is None:
        return concat(Tensor(t).flatten() for t in tensors)
    return Tensor(shapes.concat(_parts(tensors), axis))


def stack(tensors: Iterable[Value], axis: int = 0) -> Tensor:
    return Tensor(shapes.stack(_parts(tensors), axis))


def pad(t: Value, widths: Any, value: Value = 0) -> Tensor:
    """`widths` is one number, one pair (before, after), or a pair for each axis."""
    x = lift(t)
    try:
        table = np.broadcast_to(np.array(widths, object), (len(x.shape), 2))
        pairs = [shapes.as_shape(list(pair), "a width") for pair in table]
    except ValueError as error:
        raise ShapeError(f"cannot pad shape {x.shape} by {widths!r}: {error}") from None
    offsets, shape = [before for before, _ in pairs], tuple(size + sum(pair) for size, pair in zip(x.shape, pairs))
    padded, filling = shapes.shifted(x, offsets, shape), lift(value)
    if filling is build.const(0):
        return Tensor(padded)
    return Tensor(build.where(shapes.shifted(ones(x.shape, int).node, offsets, shape) > 0, padded, filling))


def einsum(spec: str, *tensors: Value) -> Tensor:
    return Tensor(products.einsum(spec, [lift(t) for t in tensors]))


def outer(a: Value, b: Value) -> Tensor:
    return einsum("i,j->ij", Tensor(a).flatten(), Tensor(b).flatten())
