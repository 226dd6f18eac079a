"""Replacing composite ops by the graphs that define them."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from symnet.ir import Node, Op, find_nodes, graph_pass, ops, transform

# A decomposition may hold a new Loop, so it is made once: equal nodes then have equal decompositions.
_DECOMPOSITIONS: WeakKeyDictionary[Node, Node] = WeakKeyDictionary()


@graph_pass
def decompose(roots: Sequence[Node], keep: Callable[[Op], bool] = lambda op: False) -> list[Node]:
    """Return `roots` without composite ops, except for those that `keep` accepts.

    A draw is always kept: its decomposition needs the number that `number_draws` gives it, and is not differentiable.
    """

    def is_replaced(node: Node) -> bool:
        return isinstance(node.op, ops.Composite) and not isinstance(node.op, ops.Uniform) and not keep(node.op)

    def replace_composite(node: Node) -> Node | None:
        if not is_replaced(node):
            return None
        if node not in _DECOMPOSITIONS:
            _DECOMPOSITIONS[node] = node.op.decompose(*node.args)
        return transform([_DECOMPOSITIONS[node]], replace_composite, {operand: operand for operand in node.args})[0]

    return (
        transform(roots, replace_composite) if any(map(is_replaced, find_nodes(roots, ops.Composite))) else list(roots)
    )
