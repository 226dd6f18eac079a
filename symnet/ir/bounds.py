"""Accesses to an axis of symbolic size, which the data may make too short, as `x[1]` is for a row of one element.

That is an error unless the access is masked: `masked(x, p)` as the operand of a view or a place, or as an index of a
gather or a scatter, says that the result is used only where p holds. If p holds nowhere, the access is skipped.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import batched

import numpy as np
import sympy as sp

from symnet.ir import build, legacy, ops
from symnet.ir.node import Node, fn
from symnet.ir.ops import Reduction
from symnet.ir.range_analysis import ACCESS_OPS, compute_margins, get_access_shape
from symnet.ir.shapes import Size, count_elements, normalize_size
from symnet.ir.traversal import transform


def find_unproven_margins(node: Node) -> list[Size]:
    """Return the margins of the access `node` that some sizes make negative."""
    return list(filter(_may_be_negative, compute_margins(node)))


def _may_be_negative(margin: Size) -> bool:
    """A `margin` that is not a polynomial comes from the length of a strided slice, which fits by construction."""
    if isinstance(margin, int) or not margin.is_polynomial():
        return False
    return any(coefficient < 0 for coefficient in margin.as_coefficients_dict().values())


def get_access_conditions(node: Node) -> list[Node]:
    """Return the conditions that mask the access `node`. It is skipped if one of them holds nowhere."""
    if node.legacy_op not in ACCESS_OPS:
        return []
    conditions: list[Node] = []
    for operand in node.args[1:] or node.args:
        while isinstance(operand.op, ops.View | ops.Reshape) or _is_masked(operand):
            conditions += operand.args[1:]
            operand = operand.args[0]
    return conditions


def find_masked_margins(nodes: Iterable[Node]) -> list[Size]:
    """Return the margins of the masked accesses among `nodes`. Unless one is negative, no access needs a guard."""
    masked = (node for node in nodes if get_access_conditions(node))
    return list(dict.fromkeys(margin for node in masked for margin in find_unproven_margins(node)))


def guard_short_axes(roots: Sequence[Node]) -> list[Node]:
    """Return `roots` for a back end that cannot skip an access: a masked one runs in a loop of length 1 or 0."""
    return transform(roots, _guard_access)


def unmask_views(roots: Sequence[Node]) -> list[Node]:
    """Return `roots` for data with no short axis, in which no view needs a mask."""

    def unmask(node: Node) -> Node | None:
        is_masked = isinstance(node.op, ops.View) and _is_masked(node.args[0]) and find_unproven_margins(node)
        return build.rebuild(node, [_strip_masks(node.args[0])]) if is_masked else None

    return transform(roots, unmask)


def require_condition(value: Node, is_valid: Node) -> Node:
    """Return `value`, with a gather that is out of range unless `is_valid` holds everywhere."""
    index = build.where(reduce_any(fn.not_(is_valid)), -1, 0)
    is_checked = build.gather(build.array(np.array([True])), index)
    return build.where(is_checked, value, value)


def reduce_any(condition: Node, first_axis: int = 0) -> Node:
    """Return whether `condition` holds anywhere along `first_axis` and the axes after it."""
    axes = range(first_axis, len(condition.shape))
    return build.reduce(Reduction.MAX, condition, axes) > 0 if axes else condition


def _is_masked(node: Node) -> bool:
    return node.op is fn.masked


def _strip_masks(source: Node) -> Node:
    """Return the operand of a view without its masks, which would copy all of it."""
    while _is_masked(source) and source.args[0].shape == source.shape:
        source = source.args[0]
    return source


def _guard_access(node: Node) -> Node | None:
    conditions = get_access_conditions(node)
    margins = find_unproven_margins(node) if conditions else []
    if not margins:
        return None
    length = normalize_size(sp.Min(1, sp.Max(0, sp.Min(*margins) + 1)))
    result = _repeat_access(node, length)
    if result.kind != node.kind:
        result = fn.ne(result, 0)
    reasons = [
        build.size(length) < 1,
        build.size(count_elements(get_access_shape(node))) > 0,
        *map(reduce_any, conditions),
    ]
    return require_condition(result, fn.not_(reduce(partial(legacy.apply, "and"), reasons)))


def _repeat_access(node: Node, length: Size) -> Node:
    """Return `node` if `length` is 1. If it is 0, return an array of that shape without accessing any element."""

    def repeat(x: Node) -> Node:
        return build.broadcast_to(x, (length, *x.shape))

    source, *indices = node.args
    if isinstance(node.op, ops.Scatter):
        return build.scatter(node.legacy_attr, repeat(source), list(map(repeat, indices)), node.shape[: len(indices)])
    if isinstance(node.op, ops.Gather):
        repeated = build.gather(source, *map(repeat, indices))
    else:
        # The new index is always 0. Adding it keeps a back end from moving the access out of the new loop.
        margins = compute_margins(node)
        is_short = [any(map(_may_be_negative, pair)) for pair in batched(margins, 2, strict=True)]
        index_map = tuple((offset, (int(flag), *steps)) for flag, (offset, steps) in zip(is_short, node.legacy_attr))
        if isinstance(node.op, ops.ViewTranspose):
            return build.view_transpose(repeat(source), index_map, node.shape)
        repeated = build.view(_strip_masks(source), index_map, (length, *node.shape))
    rank = len(repeated.shape)
    return build.reshape(
        build.view_transpose(repeated, build.make_axis_map(range(rank), rank), (1, *node.shape)), node.shape
    )
