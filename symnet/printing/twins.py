"""Rewriting changes the forward graph too. Here the gradients are made to refer to it as it was declared."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from symnet.autodiff import prepare
from symnet.ir import Label, Node, fn, ops, topological_sort, transform
from symnet.printing.textbook import is_map, textbook

_SEEN_THROUGH = ("map", "view", "reshape", "scan")


def in_declared_terms(declared: Sequence[Node], gradients: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """Both in textbook spelling, with each rewritten forward value replaced by its declared twin."""
    anchors = _anchors(declared) if gradients else []
    everything = textbook([*declared, *gradients, *anchors, *prepare(anchors, printable=True)])
    declared, rest = everything[: len(declared)], everything[len(declared) :]
    gradients, rest = rest[: len(gradients)], rest[len(gradients) :]

    ours = topological_sort(declared)
    table = dict(zip(ours, ours))
    for anchor, twin in zip(rest, rest[len(anchors) :]):
        if twin.loops == anchor.loops:
            for rewritten in (
                (twin, *twin.args) if isinstance(twin.op, ops.Label) and isinstance(anchor.op, ops.Label) else (twin,)
            ):
                if rewritten.args:
                    table.setdefault(rewritten, anchor)
    by_label: dict[Label, list[Node]] = defaultdict(list)
    for node in ours:
        if isinstance(node.op, ops.Label):
            by_label[node.legacy_attr].append(node)

    def declared_twin(node: Node) -> Node | None:
        """Expanding a Jacobian makes new loops each time, so there the name alone tells."""
        namesakes = by_label.get(node.legacy_attr, ()) if isinstance(node.op, ops.Label) else ()
        if len(namesakes) == 1 and (namesakes[0].shape, namesakes[0].loops) == (node.shape, node.loops):
            return namesakes[0]
        if (
            is_map(node, "sigmoid")
            and is_map(node.args[0], "neg")
            and (twin := table.get(fn.sigmoid(node.args[0].args[0])))
        ):
            return 1 - twin
        return table.get(node)

    return list(declared), transform(gradients, declared_twin, table)


def _anchors(declared: Sequence[Node]) -> list[Node]:
    """The values worth recognising, names first. Within an elementwise formula the rewritten form is the better,
    unless the value is used twice, and so is likely to have a symbol."""
    nodes = topological_sort(declared)
    solid = [node for node in nodes if node.args and node.legacy_op not in _SEEN_THROUGH]
    parts = [
        x
        for node in nodes
        if isinstance(node.op, ops.Contract | ops.Scan | ops.Derivative)
        for x in node.args
        if x.args
    ]
    shared = [
        x
        for x, uses in Counter(x for node in nodes for x in node.args).items()
        if uses > 1 and isinstance(x.op, ops.Elementwise)
    ]
    return list(dict.fromkeys([*(node for node in solid if isinstance(node.op, ops.Label)), *solid, *parts, *shared]))
