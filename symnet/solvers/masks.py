"""Which elements of a residual are observations.

An element is masked if the formula sets it to 0 for all parameters: by a `where`, by padding, or by a factor of 0 that
all its summands share. Data that happens to give 0, such as the point (0, 0) in a*x - y, is an observation.
"""

from collections.abc import Sequence
from functools import reduce

from symnet.ir import Node, build, fn, ops, substitute, topological_sort
from symnet.rewrite import simplify
from symnet.solvers.patterns import (
    MOVEMENT_OPS,
    get_concatenated_parts,
    get_operation,
    get_summands,
    strip_movement_ops,
)

TRUE = build.const(True)
MAX_CONDITIONS = 8  # Each condition in a sum costs two simplifications of that sum.
ZERO_PRESERVING = (*MOVEMENT_OPS, "neg", "abs", "sqrt", "real", "place", "gather", "stack", "reduce sum", "scatter sum")


def build_mask(error: Node, dependent: set[Node]) -> Node:
    """True for the elements of `error` that are observations. `dependent` has the nodes that vary with a parameter."""

    def get_operands(node: Node) -> Sequence[Node]:
        operation = get_operation(node)
        if node not in dependent:
            return ()
        if operation in ("mul", "contract"):
            return node.args
        if operation in ("where", "stack"):
            return node.args[1:]
        if operation in (*ZERO_PRESERVING, "div"):
            return node.args[:1]
        return get_concatenated_parts(node)

    masks: dict[Node, Node] = {}
    for node in topological_sort([error], get_operands):
        mask = _apply_rule(node, [masks[operand] for operand in get_operands(node)], dependent)
        masks[node] = build.broadcast_to(mask, node.shape)
    return masks[error]


def _apply_rule(node: Node, masks: list[Node], dependent: set[Node]) -> Node:
    """The mask of `node`, given those of its operands."""
    operation = get_operation(node)
    if node not in dependent:
        return _is_nonzero(node)
    if not masks:
        return _mask_sum(node, dependent) if operation in ("add", "sub") else TRUE
    if operation == "mul":
        return fn.and_(*masks)
    if operation == "div" and node.args[1] not in dependent:  # A standard deviation of infinity is a weight of 0.
        return fn.and_(masks[0], _is_nonzero(1 / node.args[1]))
    if operation == "where" and node.args[0] not in dependent:
        return build.where(node.args[0], *masks)
    if isinstance(node.op, ops.Elementwise):
        return reduce(lambda first, second: fn.or_(first, second), masks)
    # Any other op moves or adds up its operands' elements, so applied to the masks it counts the observations.
    counts = [build.where(mask, 1.0, 0.0) for mask in masks]
    operands = [node.args[0], *counts] if operation == "stack" else [*counts, *node.args[len(counts) :]]
    return build.rebuild(node, operands) > 0


def _mask_sum(node: Node, dependent: set[Node]) -> Node:
    """For m*f - m*y, where(m, f, y) - y and the like."""
    factors = [_get_factors(summand) for summand in get_summands(node)]
    shared = [x for x in factors[0] if x not in dependent and all(x in others for others in factors)]
    masks = list(map(_is_nonzero, shared))
    for condition in _find_conditions(node, dependent)[:MAX_CONDITIONS]:
        for value in (False, True):
            cofactor = substitute([node], {condition: build.broadcast_to(build.const(value), condition.shape)})
            if is_zero(cofactor[0]):
                masks.append(fn.not_(_is_nonzero(condition)) if value else _is_nonzero(condition))
    return reduce(lambda first, second: fn.and_(first, second), masks, TRUE)


def _get_factors(node: Node) -> list[Node]:
    def get_operands(inner: Node) -> Sequence[Node]:
        operation = get_operation(inner)
        return inner.args if operation in ("mul", "neg", "named") else inner.args[:1] if operation == "div" else ()

    return topological_sort([node], get_operands)


def _find_conditions(node: Node, dependent: set[Node]) -> list[Node]:
    """The fixed conditions and boolean operands in the elementwise formula of `node`."""

    def get_operands(inner: Node) -> Sequence[Node]:
        return inner.args if isinstance(inner.op, ops.Elementwise | ops.Label) and inner.kind != "bool" else ()

    nodes = topological_sort([node], get_operands)
    selectors = [inner.args[0] for inner in nodes if get_operation(inner) == "where"]
    booleans = [inner for inner in nodes if inner.kind == "bool"]
    return [inner for inner in dict.fromkeys([*selectors, *booleans]) if inner not in dependent]


def _is_nonzero(node: Node) -> Node:
    return node if node.kind == "bool" else fn.ne(node, 0)


def is_zero(node: Node) -> bool:
    """Whether `node` simplifies to the constant 0."""
    node = strip_movement_ops(simplify([node])[0])
    return isinstance(node.op, ops.Const) and bool(node.legacy_attr.is_zero)
