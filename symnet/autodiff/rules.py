"""The one table of derivative rules. Forward sweeps, reverse sweeps and tapes all read it.

A rule gives the derivative of a node by one operand as a chain of linear maps, from the operand to the node.
`push` sends a tangent down the chain, and `pull` sends an adjoint back up it. Loops are in `loops.py`.
"""

from collections.abc import Callable

import sympy as sp

from symnet.autodiff.flow import ONE, Flow, slope_flow
from symnet.autodiff.linear import Contract, Forget, Gather, Linear, Reshape, Scale, Spread, Transposed, View
from symnet.autodiff.proofs import may_be_all_masked
from symnet.errors import SymnetError
from symnet.ir import FUNCTIONS, Node, Reduction, RuleTable, Shape, build, fn, ops
from symnet.ir.bounds import find_unproven_margins, get_access_conditions
from symnet.ir.node import OP_TYPES


def linearise(node: Node, k: int) -> list[Linear] | None:
    """The derivative of a node by its operand k, or None if that is 0."""
    if not is_differentiable(node) or node.args[k].kind != "real":
        return None
    if node.op not in DERIVATIVE_RULES:
        raise SymnetError(f"cannot differentiate through {node.op.mnemonic!r}")
    return DERIVATIVE_RULES[node.op](node, k)


def is_differentiable(node: Node) -> bool:
    return node.kind == "real" and not (
        isinstance(node.op, ops.Elementwise) and FUNCTIONS[node.legacy_attr].derivatives is None
    )


def slopes(node: Node) -> list[Flow | None]:
    """The partial derivatives of a map, element by element."""
    table = FUNCTIONS[node.legacy_attr].derivatives
    assert table is not None
    found = [slope_flow(build.as_node(slope), node.shape) for slope in table(*node.args)]
    for k in {"mul": (0, 1), "div": (1,)}.get(node.legacy_attr, ()):
        if (slope := found[k]) and not isinstance(node.args[1 - k].op, ops.Const):
            found[k] = slope._replace(products=((node.args[k], node.args[1 - k]),))
    return found


def elementwise(slope: Flow, source: Shape) -> list[Linear]:
    """The derivative of a map by an operand of shape `source`."""
    if source == slope.shape:
        return [Scale(slope)]
    spread, value = Spread.broadcast(source, slope.shape), slope.value
    if value.op is fn.div and value.args[1].shape == source and not slope.guard:
        # A normalisation's divisor is the same along the sum, so it divides the sum once rather than every term.
        return [Scale(Flow(1 / value.args[1], source)), spread, Scale(slope._replace(value=value.args[0]))]
    return [spread, Scale(slope)]


def _map(node: Node, k: int) -> list[Linear] | None:
    slope = slopes(node)[k]
    return None if slope is None else elementwise(slope, node.args[k].shape)


def _contract(node: Node, k: int) -> list[Linear]:
    axes, other = node.legacy_attr, 1 - k
    return [Contract(node.args[other], axes[other], axes[k], axes[2], node.args[k].shape, node.shape, other == 0)]


def _reduce(node: Node, k: int) -> list[Linear]:
    (how, axes), x = node.legacy_attr, node.args[0]
    total = Transposed(Spread([axis for axis in range(len(x.shape)) if axis not in axes], node.shape, x.shape))
    if how == "sum":
        return [total]
    leading = axes == tuple(range(len(axes)))
    result = node if leading else build.insert_axes(node, axes)
    if how == "max":
        winners = fn.eq(x, result)
        return [_only(winners), total, _shared_by(build.reduce(Reduction.SUM, winners, axes))]
    guard = (result > -sp.oo,) if may_be_all_masked(x) else ()
    return [Scale(Flow(fn.exp(x - result), x.shape, guard)), total]


def _scatter(node: Node, k: int) -> list[Linear]:
    x, *indices = node.args
    total: list[Linear] = [Transposed(Gather(node, indices))]
    if len(node.shape) > len(indices):
        total.append(Forget())  # It is a sparse contraction, and gathering guards for whole rows would double its cost.
    if node.legacy_attr == "sum":
        return total
    winners = fn.eq(x, build.gather(node, *indices))
    ties = build.scatter(Reduction.SUM, winners, indices, node.shape[: len(indices)])
    return [_only(winners), *total, _shared_by(fn.max(ties, 1))]


def _only(winners: Node) -> Scale:
    return Scale(Flow(ONE, winners.shape, (winners,)))


def _shared_by(ties: Node) -> Scale:
    return Scale(Flow(1 / ties, ties.shape))


def _viewing(node: Node, source: Shape, shape: Shape) -> Linear:
    """A view that only transposes and broadcasts has a sum for its adjoint. Any other needs a `place`."""
    index_map = node.legacy_attr
    axes = [coefficients.index(1) if 1 in coefficients else None for _, coefficients in index_map]
    used = [axis for axis in axes if axis is not None]
    whole = all(size == (1 if axis is None else shape[axis]) for axis, size in zip(axes, source))
    if whole and len(set(used)) == len(used) and index_map == build.make_axis_map(axes, len(shape)):
        return Spread(axes, source, shape)
    conditions = get_access_conditions(node)
    return View(index_map, source, shape, conditions if conditions and find_unproven_margins(node) else ())


RULES: dict[str, Callable[[Node, int], list[Linear] | None]] = {
    "named": lambda node, k: [],
    "map": _map,
    "contract": _contract,
    "reduce": _reduce,
    "reshape": lambda node, k: [Reshape(node.args[0].shape, node.shape)],
    "view": lambda node, k: [_viewing(node, node.args[0].shape, node.shape)],
    "place": lambda node, k: [Transposed(_viewing(node, node.shape, node.args[0].shape))],
    "gather": lambda node, k: [Gather(node.args[0], node.args[1:])],
    "scatter": _scatter,
    "pack": lambda node, k: [Transposed(View(((k, ()),), node.shape, ()))],
}
DERIVATIVE_RULES: RuleTable[Callable[[Node, int], list[Linear] | None]] = RuleTable("differentiation")
DERIVATIVE_RULES.rules.update({OP_TYPES[mnemonic]: rule for mnemonic, rule in RULES.items()})  # LEGACY
