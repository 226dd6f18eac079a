"""Constructors of nodes. Each normalizes its op's attributes, so that equal values are the same node."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from symnet.errors import ShapeError
from symnet.ir import ops
from symnet.ir.node import Loop, Node, Operand, fn
from symnet.ir.ops import MAX_INT as MAX_INT
from symnet.ir.ops import Reduction
from symnet.ir.ops import as_node as as_node
from symnet.ir.ops import const as const
from symnet.ir.shapes import IndexMap, Shape, Size, broadcast_shapes, normalize_shape, normalize_size
from symnet.ir.types import Kind


def array(values: np.ndarray) -> Node:
    """Return a constant. Integers beyond MAX_INT count as reals."""
    if values.ndim == 0:
        return const(values.item())
    if values.dtype.kind == "b":
        return ops.ConstArray(values, "bool")()
    if values.dtype.kind not in "iu" or not np.all((values > -(2**63)) & (values < 2**63)):
        return ops.ConstArray(values.astype(np.float64, copy=False), "real")()
    is_small = np.all((values >= -MAX_INT) & (values <= MAX_INT))
    return ops.ConstArray(values.astype(np.int64, copy=False), "int" if is_small else "real")()


def placeholder(symbol: Any, shape: Shape = (), kind: Kind = "real") -> Node:
    return ops.Placeholder(symbol, normalize_shape(shape), kind)()


def size(value: Size) -> Node:
    """Return the size `value` as an integer scalar."""
    value = normalize_size(value)
    return const(value) if isinstance(value, int) else ops.SizeValue(value)()


def iota(length: Size) -> Node:
    return ops.Iota(normalize_size(length))()


def zeros(shape: Shape) -> Node:
    return broadcast_to(const(0), shape)


def where(condition: Operand, on_true: Operand, on_false: Operand) -> Node:
    return fn.where(condition, on_true, on_false)


def contract(
    left: Node, left_axes: Sequence[Hashable], right: Node, right_axes: Sequence[Hashable], axes: Sequence[Hashable]
) -> Node:
    """Return an einsum whose result has `axes`. Any values serve as labels; none is repeated within one operand."""
    left, left_axes = _sum_unshared_axes(left, left_axes, {*right_axes, *axes})
    right, right_axes = _sum_unshared_axes(right, right_axes, {*left_axes, *axes})
    numbers = {axis: number for number, axis in enumerate(dict.fromkeys([*axes, *left_axes, *right_axes]))}
    return ops.Contract(*(tuple(map(numbers.__getitem__, group)) for group in (left_axes, right_axes, axes)))(
        left, right
    )


def _sum_unshared_axes(x: Node, axes: Sequence[Hashable], shared: set[Hashable]) -> tuple[Node, list[Hashable]]:
    unshared = [position for position, axis in enumerate(axes) if axis not in shared]
    return reduce(Reduction.SUM, x, unshared), [axis for axis in axes if axis in shared]


def reduce(reduction: Reduction | str, x: Node, axes: Iterable[int], keepdims: bool = False) -> Node:
    axes = tuple(sorted(axes))
    if not axes:
        return x
    result = ops.Reduce(Reduction(reduction), axes)(x)  # LEGACY: drop Reduction(...)
    return insert_axes(result, axes) if keepdims else result


def reshape(x: Node, shape: Shape) -> Node:
    shape = normalize_shape(shape)
    return x if shape == x.shape else ops.Reshape(shape)(x)


def view(x: Node, index_map: IndexMap, shape: Shape) -> Node:
    """Return result[i] = x[index_map(i)]. The caller ensures that every index lies within `x`."""
    return _apply_index_map(ops.View, x, index_map, shape)


def view_transpose(x: Node, index_map: IndexMap, shape: Shape) -> Node:
    """Return zeros of `shape`, with result[index_map(i)] += x[i]: the adjoint of `view`."""
    return _apply_index_map(ops.ViewTranspose, x, index_map, shape)


def _apply_index_map(op_type: Any, x: Node, index_map: IndexMap, shape: Shape) -> Node:
    index_map = tuple((normalize_size(offset), tuple(strides)) for offset, strides in index_map)
    shape = normalize_shape(shape)
    is_identity = shape == x.shape and index_map == make_axis_map(range(len(shape)), len(shape))
    return x if is_identity else op_type(index_map, shape)(x)


def make_axis_map(axes: Iterable[int | None], rank: int) -> IndexMap:
    """Return the map that indexes axis k by component axes[k] of an index of `rank`, or by 0 where that is None."""
    return tuple((0, tuple(int(component == axis) for component in range(rank))) for axis in axes)


def broadcast_in_dim(x: Node, axes: Sequence[int | None], shape: Shape) -> Node:
    """Return a view of `shape` in which axis k of `x` becomes axis axes[k]. It repeats along the others."""
    return view(x, make_axis_map(axes, len(shape)), shape)


def transpose(x: Node, order: Sequence[int]) -> Node:
    return broadcast_in_dim(
        x, [list(order).index(axis) for axis in range(len(order))], tuple(x.shape[k] for k in order)
    )


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)


def insert_axes(x: Node, axes: Sequence[int]) -> Node:
    """Add axes of size 1, at the positions `axes` of the result."""
    rank = len(x.shape) + len(axes)
    sizes = iter(x.shape)
    shape = tuple(1 if axis in axes else next(sizes) for axis in range(rank))
    return broadcast_in_dim(x, [axis for axis in range(rank) if axis not in axes], shape)


def broadcast_to(x: Node, shape: Shape) -> Node:
    shape = normalize_shape(shape)
    if broadcast_shapes(x.shape, shape) != shape:
        raise ShapeError(f"cannot broadcast {x.shape} to {shape}")
    axes = range(len(shape) - len(x.shape), len(shape))
    return broadcast_in_dim(x, [axis if size == shape[axis] else None for axis, size in zip(axes, x.shape)], shape)


def gather(x: Node, *indices: Node) -> Node:
    """Index the leading axes of `x`. An index that is negative or too large is an error when the graph runs."""
    return ops.Gather()(x, *_broadcast_together(indices))


def scatter(reduction: Reduction | str, x: Node, indices: Sequence[Node], sizes: Shape) -> Node:
    """Combine the elements of `x` by their `indices` into axes of `sizes`. A sum is the adjoint of `gather`."""
    return ops.Scatter(Reduction(reduction), normalize_shape(sizes))(x, *_broadcast_together(indices))  # LEGACY


def _broadcast_together(nodes: Sequence[Node]) -> list[Node]:
    shape = broadcast_shapes(*(node.shape for node in nodes))
    return [broadcast_to(node, shape) for node in nodes]


def pack(scalars: Sequence[Node]) -> Node:
    return ops.Pack()(*scalars)


def counter(loop: Loop) -> Node:
    return ops.Counter(loop)()


def carry(loop: Loop, index: int, shape: Shape, kind: Kind = "real") -> Node:
    return ops.Carry(loop, index, shape, kind)()


def scan(loop: Loop, init_values: Sequence[Node], next_values: Sequence[Node]) -> Node:
    return ops.Scan(loop)(*init_values, *next_values)


def final(scan: Node, index: int) -> Node:
    return ops.Final(index)(scan)


def stack(scan: Node, x: Node) -> Node:
    return ops.Stack()(scan, x)


def derivative(y: Node, x: Node) -> Node:
    return ops.Derivative()(y, x)


def batch_mean(x: Node, group: int = 0) -> Node:
    return ops.BatchMean(group)(x)


def batch_output(x: Node, group: int = 0) -> Node:
    return ops.BatchOutput(group)(x)


def rebuild(node: Node, operands: Sequence[Node]) -> Node:
    """Apply the op of `node` to other `operands`."""
    operands = tuple(operands)
    return node if operands == node.args else Node(node.op, operands)
