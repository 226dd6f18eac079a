"""Predicates on graph nodes that the recognition of squares shares."""

from symnet.ir import Node, ops, topological_sort
from symnet.ir.shapes import normalize_size

MOVEMENT_OPS = ("named", "reshape", "view")


def get_operation(node: Node) -> str:
    """A map's function, or the op with its reduction: 'add', 'view', 'reduce sum'."""
    if isinstance(node.op, ops.Elementwise):
        return str(node.legacy_attr)
    reduction = node.legacy_attr[0] if isinstance(node.op, ops.Reduce) else node.legacy_attr
    return f"{node.legacy_op} {reduction}" if isinstance(node.op, ops.Reduce | ops.Scatter) else node.legacy_op


def strip_movement_ops(node: Node) -> Node:
    while node.legacy_op in MOVEMENT_OPS:
        node = node.args[0]
    return node


def get_summands(node: Node) -> list[Node]:
    """The distinct operands of the tree of additions, subtractions and negations at `node`, from left to right."""

    def get_operands(inner: Node) -> tuple[Node, ...]:
        return inner.args if get_operation(inner) in ("add", "sub", "neg", "named") else ()

    return [inner for inner in topological_sort([node], get_operands) if not get_operands(inner)]


def get_concatenated_parts(node: Node) -> list[Node]:
    """The `place` nodes of a concatenation, which do not overlap. The list is empty for any other node."""
    parts: list[Node] = []
    while get_operation(node) == "add":
        node, last = node.args
        parts.insert(0, last)
    parts.insert(0, node)
    is_concatenation = len(parts) > 1 and all(map(is_shift, parts)) and all(map(_are_adjacent, parts, parts[1:]))
    return parts if is_concatenation else []


def is_shift(node: Node) -> bool:
    """Whether `node` only pads its operand with zeros."""
    axes = range(len(node.shape))
    identity = [tuple(int(row == column) for column in axes) for row in axes]
    return isinstance(node.op, ops.ViewTranspose) and [coefficients for _, coefficients in node.legacy_attr] == identity


def _are_adjacent(first: Node, second: Node) -> bool:
    """Whether `second` starts where `first` ends, along some axis."""
    spans = zip(first.legacy_attr, first.args[0].shape, second.legacy_attr)
    return first.shape == second.shape and any(
        normalize_size(start + size) == end for (start, _), size, (end, _) in spans
    )
