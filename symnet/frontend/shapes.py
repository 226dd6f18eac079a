"""Checks of the sizes and axes that users pass, and the changes of shape that follow NumPy's conventions."""

from numbers import Integral
from typing import Any

import numpy as np
import sympy as sp

from symnet.errors import ShapeError
from symnet.ir import Node, Shape, Size, build, fn, ops
from symnet.ir.shapes import count_elements, normalize_size


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_size(value: Any) -> bool:
    """Whether it is a whole number, or a formula in plain symbols that is whole whenever they are."""
    if not isinstance(value, sp.Expr) or value.is_Integer:
        return is_whole(value)
    if value.is_number or any(type(symbol) not in (sp.Symbol, sp.Dummy) for symbol in value.free_symbols):
        return False
    return bool(value.xreplace({symbol: sp.Dummy(integer=True) for symbol in value.free_symbols}).is_integer)


def as_size(value: Any, what: str = "a size", least: int = 0) -> Size:
    if not is_size(value) or (is_whole(value) and value < least):
        raise ShapeError(f"{what} must be a whole number of at least {least}, or a sympy symbol, not {value!r}")
    return int(value) if is_whole(value) else normalize_size(value)


def as_tuple(value: Any) -> tuple[Any, ...]:
    """3, (3, 4) and the ((3, 4),) that *shape collects, as a flat tuple."""
    items = tuple(value) if isinstance(value, tuple | list) else (value,)
    return tuple(items[0]) if len(items) == 1 and isinstance(items[0], tuple | list) else items


def as_shape(value: Any, what: str = "a size", least: int = 0) -> Shape:
    return tuple(as_size(size, what, least) for size in as_tuple(value))


def as_axis(axis: Any, shape: Shape) -> int:
    if not is_whole(axis) or not -len(shape) <= axis < len(shape):
        raise ShapeError(f"there is no axis {axis!r} in shape {shape}")
    return int(axis) % len(shape)


def as_axes(axis: Any, shape: Shape) -> tuple[int, ...]:
    """None for all axes, one axis, or several."""
    if axis is None:
        return tuple(range(len(shape)))
    axes = tuple(as_axis(k, shape) for k in as_tuple(axis))
    if len(set(axes)) < len(axes):
        raise ShapeError(f"the axes {axis} of shape {shape} name one axis twice")
    return axes


def steps(span: Size, step: int) -> Size:
    """How many of 0, step, 2 step, ... lie below span."""
    span = normalize_size(span)
    if isinstance(span, int):
        return max(0, -(-span // step))
    return span if step == 1 else normalize_size(sp.floor((span + step - 1) / step))


def reshape(x: Node, shape: Any) -> Node:
    """One size may be -1, for whatever is left."""
    wanted = as_shape(shape, least=-1)
    if -1 not in wanted:
        return build.reshape(x, wanted)
    known = count_elements(size for size in wanted if size != -1)
    rest = normalize_size(sp.cancel(sp.S(count_elements(x.shape)) / known)) if known != 0 else None
    if wanted.count(-1) > 1 or not is_size(rest):
        raise ShapeError(f"cannot reshape {x.shape} to {wanted}: one -1 must stand for one whole number")
    return build.reshape(x, tuple(rest if size == -1 else size for size in wanted))


def concat(parts: list[Node], axis: int) -> Node:
    """A sum of places, each of which puts one part among zeros."""
    axis = as_axis(axis, parts[0].shape)
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    for part in parts:
        if len(part.shape) != len(parts[0].shape) or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            raise ShapeError(f"cannot join shapes {parts[0].shape} and {part.shape} along axis {axis}")
    shape = (*before, sum(part.shape[axis] for part in parts), *after)
    placed, offset = [], 0
    for part in parts:
        placed.append(shifted(part, [offset if k == axis else 0 for k in range(len(shape))], shape))
        offset += part.shape[axis]
    while len(placed) > 1:  # In pairs, so that a long list makes a shallow graph.
        placed = [a + b for a, b in zip(placed[::2], placed[1::2])] + placed[len(placed) // 2 * 2 :]
    return fn.ne(placed[0], 0) if all(part.kind == "bool" for part in parts) else placed[0]


def stack(parts: list[Node], axis: int = 0) -> Node:
    for part in parts:
        if part.shape != parts[0].shape:
            raise ShapeError(f"cannot stack shapes {parts[0].shape} and {part.shape}")
    axis = as_axis(axis, (len(parts), *parts[0].shape))
    if all(isinstance(part.op, ops.Const) and part.legacy_attr.is_Integer and part.kind == "int" for part in parts):
        return build.array(np.array([int(part.legacy_attr) for part in parts]))
    return concat([build.insert_axes(part, [axis]) for part in parts], axis)


def shifted(x: Node, offsets: list[Size], shape: Shape) -> Node:
    """Zeros of the given shape, with x at the given offsets."""
    identity = build.make_axis_map(range(len(shape)), len(shape))
    return build.view_transpose(x, tuple((offset, row) for offset, (_, row) in zip(offsets, identity)), shape)
