"""Moving labels between a graph and its side table, so that naming a value cannot change what is computed."""

from collections.abc import Mapping, Sequence

from symnet.ir import Label, Node, build, graph_pass, topological_sort, transform
from symnet.ir.debug_info import set_label


@graph_pass
def remove_labels(roots: Sequence[Node]) -> list[Node]:
    """Return `roots` without Label nodes. The active DebugInfo gets the labels."""

    def remove_label(node: Node) -> Node | None:
        if not isinstance(node.op, Label):
            return None
        set_label(node.args[0], node.op)
        return node.args[0]

    return transform(roots, remove_label)


def attach_labels(roots: Sequence[Node], labels: Mapping[Node, Label]) -> list[Node]:
    """Return `roots` with a Label node on each node of `labels`, for printing."""
    new: dict[Node, Node] = {}
    for node in topological_sort(roots):
        rebuilt = build.rebuild(node, [new[operand] for operand in node.args])
        new[node] = labels[node](rebuilt) if node in labels else rebuilt
    return [new[root] for root in roots]
