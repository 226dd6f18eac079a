"""Keep what a `where` excludes from stopping a run or spoiling a gradient.

Both branches of a `where` are computed. An index in the branch that is not taken may be out of range, and a NaN there
reaches a weight gradient as 0 * NaN inside a contraction. `mask_unused` replaces such indices and operands by 0.
"""

from collections.abc import Collection, Container, Sequence

import sympy as sp

from symnet.autodiff.demand import (
    Demand,
    compute_demands,
    compute_mask_depths,
    get_indices,
    is_maskable_op,
    propagate_demand,
    split_condition,
)
from symnet.autodiff.flow import ONE, Flow, conjunction, live
from symnet.autodiff.linear import Spread
from symnet.autodiff.proofs import is_stored_finite
from symnet.autodiff.sweep import find_active
from symnet.ir import Node, Reduction, build, find_dependents, fn, graph_pass, ops, skip_labels, topological_sort
from symnet.ir.bounds import reduce_any
from symnet.ir.debug_info import inherit_debug_info
from symnet.ir.range_analysis import is_index_within
from symnet.transforms.integers import get_operation

type Masks = dict[Node, list[Demand]]  # For each operand of a node, the conditions that mask it.

SCATTER_IDENTITIES = {"sum": 0.0, "max": -float("inf")}


@graph_pass
def mask_unused(roots: Sequence[Node], variables: Collection[Node] = (), aliases: Sequence[Node] = ()) -> list[Node]:
    """Mask unused indices and views, and the unused operands of sums that a reverse sweep to `variables` crosses.

    The result has the new `roots`, and then the new `aliases`: nodes that are rebuilt alike, but demand nothing.
    """
    order = topological_sort(roots)
    demands = compute_demands(roots)
    active = find_active(roots, variables)
    masks = {
        node: [
            _get_operand_demand(node, position, demands[node]) if maskable else ()
            for position, maskable in enumerate(_find_maskable_operands(node, active))
        ]
        for node in order
        if is_maskable_op(node)
    }
    if not any(map(any, masks.values())):
        return [*roots, *aliases]
    return _apply_masks([*roots, *aliases], *_filter_masks(order, masks))


def _find_maskable_operands(node: Node, active: Container[Node]) -> list[bool]:
    if isinstance(node.op, ops.View):
        return [True]
    if isinstance(node.op, ops.Elementwise):
        return [bool(operand.args) for operand in node.args]
    is_maskable = [node in active and not is_stored_finite(operand) for operand in node.args]
    if not isinstance(node.op, ops.Contract):
        is_maskable[0] &= isinstance(node.op, ops.Scatter)
        is_maskable[1:] = [not is_index_within(index, size) for index, size in get_indices(node)]
    return is_maskable


def _get_operand_demand(node: Node, position: int, demand: Demand) -> Demand:
    if isinstance(node.op, ops.View):  # It is skipped as a whole or not at all.
        return tuple(dict.fromkeys(reduce_any(c) for c in demand if c.loops <= node.loops))
    demand = propagate_demand(node, position, demand)
    values = skip_labels(node.args[0])
    if isinstance(node.op, ops.Scatter) and position and get_operation(values) == "where":
        condition, *branches = values.args
        for branch, is_true in zip(branches, (False, True)):
            if (
                isinstance(branch.op, ops.Const) and float(branch.legacy_attr) == SCATTER_IDENTITIES[node.legacy_attr]
            ):  # Its index is not used.
                spread = Spread(range(len(node.args[1].shape)), node.args[1].shape, values.shape)
                demand += spread.backward(Flow(ONE, values.shape, split_condition(condition, is_true))).guard
    return demand


def _filter_masks(order: Sequence[Node], masks: Masks) -> tuple[Masks, dict[Node, list[int]]]:
    """Drop each condition that could depend on the node that it masks, or that would copy a shared operand per row.

    Also return, for each contraction, the positions of the shared operands of which each row uses different parts.
    """
    conditions = {condition: None for demands in masks.values() for demand in demands for condition in demand}
    upstream = set(topological_sort(conditions))
    extended = topological_sort([*order, *conditions])
    per_row = find_dependents(
        extended, [node for node in order if isinstance(node.op, ops.Input) and not node.op.shared]
    )
    depths = compute_mask_depths(extended)  # It decreases along each mask that is kept.
    kept: Masks = {}
    shared: dict[Node, list[int]] = {}
    for node, demands in masks.items():
        kept[node] = []
        for position, (operand, demand) in enumerate(zip(node.args, demands)):
            if isinstance(node.op, ops.Contract | ops.View) and operand not in per_row:
                if isinstance(node.op, ops.Contract) and any(c in per_row and c.shape for c in demand):
                    shared.setdefault(node, []).append(position)
                demand = tuple(c for c in demand if c not in per_row or (node.legacy_op, node.shape) == ("view", ()))
            kept[node].append(tuple(c for c in demand if node not in upstream or depths[c] < depths[node]))
    return kept, shared


def _apply_masks(roots: Sequence[Node], masks: Masks, shared: dict[Node, list[int]]) -> list[Node]:
    def get_dependencies(node: Node) -> list[Node]:
        return [*node.args, *(condition for demand in masks.get(node, ()) for condition in demand)]

    new: dict[Node, Node] = {}
    for node in topological_sort(roots, get_dependencies):
        operands = [new[operand] for operand in node.args]
        for position, demand in enumerate(masks.get(node, ())):
            if demand:
                operands[position] = fn.masked(operands[position], conjunction(map(new.__getitem__, demand)))
        result = build.rebuild(node, operands)
        inherit_debug_info(result, node)
        new[node] = _confine_nan(result, shared[node]) if node in shared else result
    return [new[root] for root in roots]


def _confine_nan(contraction: Node, positions: Sequence[int]) -> Node:
    """Mask the shared operands at `positions` once for all rows: derivatives see only their finite elements.

    The value is unchanged, and its slope is NaN wherever it has read an element that is not finite.
    """
    operands, slope = list(contraction.args), ONE
    for position in positions:
        operand, labels, result_labels = (
            operands[position],
            contraction.legacy_attr[position],
            contraction.legacy_attr[2],
        )
        is_finite = fn.abs(operand) < sp.oo
        operands[position] = fn.masked(operand, is_finite)
        summed = [axis for axis, label in enumerate(labels) if label not in result_labels]
        is_clean = build.reduce(Reduction.MAX, fn.not_(is_finite), summed) < 1
        axes = [result_labels.index(label) for label in labels if label in result_labels]
        slope = build.where(live(build.broadcast_in_dim(is_clean, axes, contraction.shape)), slope, sp.nan)
    return fn.with_slope(fn.held(contraction), build.rebuild(contraction, operands), slope)


def find_used_nan(loss: Node, variable: Node) -> Node | None:
    """Return the condition that an element of `variable` is NaN and is used by `loss`. None if it is never used."""
    demand = compute_demands([loss], find_nan_filters(loss)).get(variable)
    if demand is None:
        return None
    return conjunction((fn.ne(variable, variable), *demand))


def find_nan_filters(loss: Node) -> set[Node]:
    """Return the conditions that may read a NaN: tests for one, and tests of the data that drop whole residuals.

    Any other would put a missing value on one side of a model's threshold in silence.
    """
    order = topological_sort([loss])
    trained = find_dependents(order, [node for node in order if isinstance(node.op, ops.Param)])
    filters = {node for node in order if is_nan_test(node)}

    def get_outer_operands(state: tuple[Node, bool]) -> list[tuple[Node, bool]]:
        """Descend through the sums of terms, and then through functions that keep a zero residual at zero."""
        node, is_residual = state
        name = node.legacy_attr if isinstance(node.op, ops.Elementwise) else node.legacy_op
        if name in ("pow", "abs", "sqrt"):
            return [(node.args[0], True)]
        if name in ("add", "sub"):
            return [] if is_residual else [(operand, False) for operand in node.args]
        is_transparent = name in ("named", "view", "reshape", "reduce", "neg", "mul", "div", "where", "stack")
        return [(operand, is_residual) for operand in node.args] if is_transparent else []

    for node, _ in topological_sort([(loss, False)], get_outer_operands):
        if node.op is fn.where and node.args[0] not in trained:
            filters.add(node.args[0])
    return filters


def is_nan_test(node: Node) -> bool:
    """Return whether `node` is like x == x or |x| < inf."""
    if node.op not in (fn.eq, fn.ne, fn.lt, fn.le):
        return False
    first, second = map(skip_labels, node.args)
    return first is second or any(
        isinstance(side.op, ops.Const) and side.legacy_attr.is_infinite for side in (first, second)
    )
