"""Rejects a declared column against a vector, which NumPy's rule would broadcast to all pairs."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np

from symnet.errors import ShapeError
from symnet.ir import Node, find_nodes, ops, topological_sort
from symnet.ir.shapes import count_elements

type Axis = tuple[Node, int]  # A node and one of its axes, counted from the end: -1 is the last.


def check_broadcast(operands: Sequence[Node], is_scaling: bool = False, check_constants: bool = False) -> None:
    """Raise ShapeError for operands of shapes (n, 1) and (n,), unless the user inserted the axis of size 1.

    With `is_scaling` the operation is a product or a quotient, and a vector of parameters alone is a gain per feature.
    With `check_constants`, a constant column counts as declared if the vector depends on a parameter, as a fit does.
    """
    for operand in operands:
        if len(operand.shape) > 1 and operand.shape[-1] == 1:
            break
    else:
        return
    by_shape: dict[tuple, list[Node]] = {}
    for operand in operands:
        by_shape.setdefault(operand.shape, []).append(operand)
    for column, vector in permutations(by_shape, 2):
        is_mismatch = vector and vector[-1] != 1 and column[-len(vector) - 1 :] == (*vector, 1)
        if not is_mismatch or (*column[:-1], vector[-1]) in by_shape:  # Another operand has all pairs already.
            continue
        leaves = [
            {leaf.legacy_op for leaf in find_nodes([x], ops.Param, ops.Input, ops.Placeholder, ops.ConstArray)}
            for x in by_shape[vector]
        ]
        if is_scaling and all(ops == {"param"} for ops in leaves):
            continue
        include_constants = check_constants and any("param" in ops for ops in leaves)
        if any(is_declared_column(x, include_constants) for x in by_shape[column]):
            raise ShapeError(
                f"a column of shape {column} and an operand of shape {vector} would broadcast to all pairs of their "
                "elements. To pair them one to one, write column[..., 0]; for all pairs, write operand[None]"
            )


def has_new_axis(value: Any) -> bool:
    """Whether `value` is a NumPy array such as `a[:, None]`, whose last axis has stride 0."""
    return isinstance(value, np.ndarray) and value.ndim > 1 and value.strides[-1] == 0


def is_declared_column(node: Node, include_constants: bool) -> bool:
    """Whether the last axis has size 1 by a declaration, a product or a slice, not by None, keepdims or reshape."""
    if len(node.shape) < 2 or node.shape[-1] != 1:
        return False
    sources = topological_sort([(node, -1)], _get_source_axes)  # type: ignore[list-item, arg-type]
    return any(_is_declared(*source, include_constants) for source in sources)  # type: ignore[misc, call-arg]


def _is_declared(node: Node, axis: int, include_constants: bool) -> bool:
    if isinstance(node.op, ops.ConstArray):
        return include_constants or len(node.shape) == 1  # The index list of x[:, [0]].
    return (
        isinstance(node.op, ops.Input | ops.Param | ops.Placeholder | ops.Contract | ops.Uniform)
        or node.shape[axis] != 1
    )


def _get_source_axes(source: Axis) -> list[Axis]:
    """The axes of the operands that this axis of size 1 comes from."""
    node, axis = source
    rank = len(node.shape)
    if node.shape[axis] != 1:
        return []
    match node.legacy_op:
        case "map":  # An operand with one element acts as a scalar.
            is_single = count_elements(node.shape) == 1
            return [
                (x, axis) for x in node.args if len(x.shape) >= -axis and (is_single or count_elements(x.shape) != 1)
            ]
        case "view":
            return [
                (node.args[0], k - len(node.legacy_attr))
                for k, (_, strides) in enumerate(node.legacy_attr)
                if strides[axis]
            ]
        case "place":
            strides = node.legacy_attr[axis][1]
            return [(node.args[0], k - len(strides)) for k, stride in enumerate(strides) if stride]
        case "reduce":
            operand_rank = len(node.args[0].shape)
            kept = [k - operand_rank for k in range(operand_rank) if k not in node.legacy_attr[1]]
            return [(node.args[0], kept[axis])]
        case "gather":
            table, *indices = node.args
            row_rank = len(table.shape) - len(indices)
            return [(table, axis)] if -axis <= row_rank else [(index, axis + row_rank) for index in indices]
        case "scatter":
            return [(node.args[0], axis)] if -axis <= rank - len(node.args[1:]) else []
        case "derivative":
            y, x = node.args
            return [(x, axis)] if -axis <= len(x.shape) else [(y, axis + len(x.shape))]
        case "final":
            return [(value, axis) for value in ops.get_carry_pairs(node.args[0])[node.legacy_attr]]
        case "named" | "stack":
            return [(node.args[-1], axis)] if -axis <= len(node.args[-1].shape) else []
    return []
