"""NumPy's indexing: one view for the numbers, slices and new axes, then one gather for the index arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from symnet.errors import IndexRangeError, ShapeError, SymnetError
from symnet.frontend.broadcasting import check_broadcast
from symnet.frontend.shapes import is_size, is_whole, steps
from symnet.ir import Node, Size, build, ops
from symnet.ir.shapes import normalize_size


def index(x: Node, key: Sequence[Any]) -> Node:
    """Each item of the key is None, Ellipsis, a slice, a size (a position known from the shapes) or a node."""
    key = [part for item in key for part in _unmasked(item)]
    picked = [k for k, item in enumerate(key) if not (item is None or item is Ellipsis or isinstance(item, slice))]
    key = _spelled_out(key, x)

    starts: list[Size] = []  # For each axis of x.
    gathered: list[tuple[int | None, int, Size]] = []  # For each axis of the view: the axis of x, the step, the size.
    kept: list[tuple[int | None, int, Size]] = []
    indices, position = [], 0
    for item in key:
        axis = len(starts)
        if item is None:
            kept.append((None, 0, 1))
        elif isinstance(item, slice):
            start, step, length = _sliced(item, x.shape[axis])
            starts.append(start)
            kept.append((axis, step, length))
        elif isinstance(item, Node | _Masked):
            if isinstance(item, _Masked):
                item = item.indices_into(x.shape[axis])
            starts.append(0)
            gathered.append((axis, 1, x.shape[axis]))
            indices.append(checked(item, x.shape[axis], wrap=True))
            position = len(kept)
        else:
            starts.append(_position(item, x.shape[axis]))

    axes = gathered + kept
    index_map = tuple((start, tuple(s if a == k else 0 for a, s, _ in axes)) for k, start in enumerate(starts))
    result = build.view(x, index_map, tuple(length for _, _, length in axes))
    if not indices:
        return result
    check_broadcast(indices)
    result = build.gather(result, *indices)
    if picked[-1] - picked[0] >= len(picked):  # Index arrays that stand apart put their axes first.
        return result
    lead = len(result.shape) - len(kept)
    order = [*range(lead, lead + position), *range(lead), *range(lead + position, len(result.shape))]
    return build.transpose(result, order)


def checked(ids: Node, size: Size, wrap: bool = False) -> Node:
    """Indices into an axis. Constant ones are checked now, and with `wrap` may count from the end."""
    if ids.kind != "int":
        raise SymnetError(
            f"an index must be whole, but this one is {ids.kind}: declare an Input with dtype=int or a sympy symbol "
            "with integer=True, convert with .astype(int), or select with sn.where"
        )
    if not isinstance(ids.op, ops.Const | ops.ConstArray):
        return ids
    values = ids.op.values if isinstance(ids.op, ops.ConstArray) else np.array(int(ids.legacy_attr))
    wrong = (values < 0) & (not wrap)
    if isinstance(size, int):
        wrong |= (values < -size) | (values >= size)
    if wrong.any():
        raise IndexRangeError(f"index {values[wrong][0]} is out of range for an axis of size {size}")
    if isinstance(size, int):
        return build.array(np.where(values < 0, values + size, values))
    return build.where(ids < 0, ids + build.size(size), ids) if (values < 0).any() else ids


class _Masked(NamedTuple):
    """One axis of a constant mask."""

    indices: np.ndarray
    size: int

    def indices_into(self, size: Size) -> Node:
        if size != self.size:
            raise ShapeError(f"a mask of size {self.size} does not fit an axis of size {size}")
        return build.array(self.indices)


def _unmasked(item: Any) -> list[Any]:
    """A constant mask stands for the indices of its true elements."""
    if isinstance(item, Node) and isinstance(item.op, ops.ConstArray) and item.kind == "bool":
        return [_Masked(indices, size) for indices, size in zip(np.nonzero(item.op.values), item.shape)]
    return [item]


def _spelled_out(key: list[Any], x: Node) -> list[Any]:
    """The key with one item for each axis of x, beside its Nones."""
    dots = [k for k, item in enumerate(key) if item is Ellipsis]
    missing = len(x.shape) - sum(item is not None and item is not Ellipsis for item in key)
    if len(dots) > 1:
        raise ShapeError("an index can have only one ellipsis (...)")
    if missing < 0:
        raise ShapeError(f"{len(x.shape) - missing} indices are too many for shape {x.shape}")
    at = dots[0] if dots else len(key)
    return key[:at] + [slice(None)] * missing + key[at + 1 :]


def _from_start(position: Size, size: Size) -> Size:
    """-1 and -n count from the end; n - 1 does not."""
    if is_whole(position):
        return normalize_size(size + int(position)) if position < 0 else int(position)
    terms = [term for term in sp.Add.make_args(normalize_size(position)) if not term.is_number]
    return normalize_size(size + position if all(term.could_extract_minus_sign() for term in terms) else position)


def _below(a: Size, b: Size) -> bool:
    """Whether a < b whatever the data. The runtime checks the views for which that depends on the data."""
    difference = normalize_size(a - b)
    return isinstance(difference, int) and difference < 0


def _position(item: Size, size: Size) -> Size:
    position = _from_start(item, size)
    if _below(position, 0) or _below(size - 1, position):
        raise IndexRangeError(f"index {item} is out of range for an axis of size {size}")
    return position


def _sliced(item: slice, size: Size) -> tuple[Size, int, Size]:
    """The start, the step and the length."""
    step = 1 if item.step is None else item.step
    if not is_whole(step) or step == 0:
        raise ShapeError(f"a slice's step must be a whole number other than 0, not {step!r}")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(value: Any, default: Size) -> Size:
        if value is None:
            return default
        if not is_size(value):
            raise ShapeError(
                f"a slice's bounds must be whole numbers or sizes, not {value!r}; "
                "for a window that moves, write x[start + sn.arange(width)]"
            )
        value = _from_start(value, size)
        return low if _below(value, low) else high if _below(high, value) else value

    start, stop = bound(item.start, low if step > 0 else high), bound(item.stop, high if step > 0 else low)
    length = steps(stop - start if step > 0 else start - stop, abs(int(step)))
    return (0, 1, 0) if length == 0 else (start, int(step), length)
