"""Range analysis: what is known about integer values whatever the data."""

from collections.abc import Iterable
from math import prod
from typing import Any

from symnet.ir import ops
from symnet.ir.build import MAX_INT
from symnet.ir.node import Node
from symnet.ir.shapes import IndexMap, Shape, Size, normalize_size

ACCESS_OPS = ("view", "place", "gather", "scatter")


def span(index_map: IndexMap, domain: Shape) -> list[tuple[Size, Size]]:
    """The least and the greatest index along each axis."""
    spans = []
    for start, steps in index_map:
        reach = [(step, step * (extent - 1)) for step, extent in zip(steps, domain)]
        least, most = sum(r for step, r in reach if step < 0), sum(r for step, r in reach if step > 0)
        spans.append((normalize_size(start + least), normalize_size(start + most)))
    return spans


def get_access_shape(node: Node) -> Shape:
    """Return the shape of the elements that a view or a gather reads, or that a place or a scatter writes."""
    return node.shape if isinstance(node.op, ops.View | ops.Gather) else node.args[0].shape


def compute_margins(node: Node) -> list[Size]:
    """Return two sizes for each axis that `node`, one of ACCESS_OPS, indexes. It is in bounds if none is negative."""
    extents = node.args[0].shape if isinstance(node.op, ops.View | ops.Gather) else node.shape
    # An index from the data that is out of range is replaced by 0, so that element must exist.
    spans = span(node.legacy_attr, get_access_shape(node)) if len(node.args) == 1 else [(0, 0)] * (len(node.args) - 1)
    return [
        margin for (least, most), extent in zip(spans, extents) for margin in (least, normalize_size(extent - 1 - most))
    ]


def is_index_within(index: Node, bound: Size) -> bool:
    """Return whether every element of `index` is in [0, `bound`)."""
    while isinstance(index.op, ops.View | ops.Reshape):
        index = index.args[0]
    match index.legacy_op:
        case "counter":
            low, end = 0, index.op.loop.length
        case "iota":
            low, end = 0, index.shape[0]
        case "const":
            low, end = int(index.legacy_attr), int(index.legacy_attr) + 1
        case "array":
            low, end = int(index.op.values.min(initial=0)), int(index.op.values.max(initial=-1)) + 1
        case _:
            return False
    margin = normalize_size(bound - end)
    return low >= 0 and isinstance(margin, int) and margin >= 0


def may_be_minus_one(node: Node) -> bool:
    """Return whether an element of the integer `node` can be -1."""
    while isinstance(node.op, ops.View | ops.Reshape | ops.Label):
        node = node.args[0]
    if isinstance(node.op, ops.ConstArray):
        return bool((node.op.values == -1).any())
    return (
        node.legacy_attr == -1
        if isinstance(node.op, ops.Const)
        else not isinstance(node.op, ops.Iota | ops.Counter | ops.SizeValue)
    )


def wrap_integer(value: Any, bits: int) -> Any:
    """Return the integer, or the array, `value` modulo 2**`bits`, in the range of a signed integer."""
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def compute_magnitude_bounds(order: Iterable[Node], bits: int) -> dict[Node, int | None]:
    """Bound the magnitude of each integer node of `order`. None means that it may not fit in `bits` bits.

    A node's bound assumes that its operands fit.
    """
    limit = 2 ** (bits - 1)  # The magnitude of the least integer. Only a copy of that one can have it.
    bounds: dict[Node, int | None] = {}
    for node in order:
        if node.kind != "int":
            continue
        operands = [1 if operand.kind == "bool" else bounds.get(operand) or limit for operand in node.args]
        computed = _bound_arithmetic(node, operands)
        bounds[node] = (
            _bound_copy(node, operands, limit) if computed is None else computed if computed < limit else None
        )
    return bounds


def _bound_arithmetic(node: Node, operands: list[int]) -> int | None:
    """Return the bound of a constant or of an op that can overflow, or None for any other."""
    match node.legacy_op, node.legacy_attr:
        case "const", value:
            return max(abs(int(value)), 1)
        case "array", constant:
            return int(abs(constant.values).max(initial=1))
        case "map", "floordiv" if may_be_minus_one(node.args[1]):
            return operands[0]
        case "map", "add" | "sub":
            return sum(operands)
        case "map", "mul" | "neg" | "abs":
            return prod(operands)
        case "map", "int":
            return operands[0] if node.args[0].kind != "real" else 2**64
        case "contract", (axes, _, result_axes):
            summed = [size for size, axis in zip(node.args[0].shape, axes) if axis not in result_axes]
            return prod(operands) * _bound_count(summed)
        case "reduce", ("sum", axes):
            return operands[0] * _bound_count([node.args[0].shape[axis] for axis in axes])
        case "scatter", "sum":
            return operands[0] * _bound_count(node.args[1].shape)
        case "place", index_map:  # Elements can land together only along an axis that shares a row, or has none.
            alone = {
                steps.index(step) for _, steps in index_map if sum(map(bool, steps)) == 1 for step in steps if step
            }
            summed = [size for axis, size in enumerate(node.args[0].shape) if axis not in alone]
            return operands[0] * _bound_count(summed) if _bound_count(summed) > 1 else None
    return None


def _bound_copy(node: Node, operands: list[int], limit: int) -> int:
    match node.legacy_op, node.legacy_attr:
        case "iota", _:
            return _bound_count(node.shape)
        case "counter", loop:
            return _bound_count([loop.length])
        case "size", _:
            return MAX_INT
        case "map", "sign":
            return 1
        case "map", "mod":
            return operands[1]
        case "map", "where":
            return max(operands[1:])
        case "map", "mix":
            return MAX_INT
        case "stack", _:
            return operands[1]
        case "gather", _:
            return operands[0]
    return max(operands) if operands and not isinstance(node.op, ops.Scatter | ops.Final) else limit


def _bound_count(sizes: Shape | list[Size]) -> int:
    return max(prod(size if isinstance(size, int) else MAX_INT for size in sizes), 1)
