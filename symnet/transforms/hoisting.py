"""Moves work that depends on no carry out of loops, where it is done for all steps at once."""

from collections import defaultdict
from collections.abc import Sequence

from symnet.ir import Loop, Node, build, find_nodes, graph_pass, ops, topological_sort, transform
from symnet.transforms.costs import swells
from symnet.transforms.loop_nesting import depths, drop_unused_carries, separate_loops
from symnet.transforms.vmap import RULES, is_row, with_steps


@graph_pass
def hoist(roots: Sequence[Node]) -> list[Node]:
    """An LSTM's W x_t becomes one contraction before the loop, and a loop with no carries becomes no loop at all."""
    if not find_nodes(roots, ops.Scan):
        return list(roots)
    roots = drop_unused_carries(separate_loops(roots))
    depth = depths(roots)
    known: dict[Loop, dict[Node, Node | None]] = defaultdict(dict)

    def change(node: Node) -> Node | None:
        if isinstance(node.op, ops.Stack):
            return _all_steps(node.args[1], node.args[0].legacy_attr, known)
        counters: list[Node] = []
        while isinstance(node.op, ops.Contract) and node.loops:
            loop = max(node.loops, key=depth.__getitem__)
            moved = _all_steps(node, loop, known)
            if moved is None:
                break
            node, counters = moved, [build.counter(loop), *counters]
        for counter in counters:
            node = build.gather(node, counter)
        return node

    return drop_unused_carries(transform(roots, change))


def _all_steps(root: Node, loop: Loop, known: dict[Loop, dict[Node, Node | None]]) -> Node | None:
    """The value at every step, without the loop. None if it needs a carry or an inner loop, or too much memory."""
    if loop not in root.loops:
        return build.broadcast_to(root, (loop.length, *root.shape))
    new = known[loop]

    def operands(node: Node) -> Sequence[Node]:
        if node in new or node.legacy_op not in (*RULES, "uniform"):
            return ()
        return (
            [node.op.decompose(*node.args)]
            if isinstance(node.op, ops.Uniform)
            else [x for x in node.args if loop in x.loops]
        )

    for node in topological_sort([root], operands):
        if node in new:
            continue
        if isinstance(node.op, ops.Counter):
            new[node] = build.iota(loop.length)
        elif isinstance(node.op, ops.Uniform):
            new[node] = new[node.op.decompose(*node.args)]
        elif is_row(node, loop):
            new[node] = node.args[0]
        elif node.legacy_op not in RULES or any(new[x] is None for x in operands(node)) or swells(node, loop):
            new[node] = None
        else:
            new[node] = with_steps(node, [new.get(x) or x for x in node.args], loop.length)
    return new[root]
