"""A graph for many rows at once, so that each NumPy call serves the whole batch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from symnet.ir import Node, Size, build, find_dependents, ops, topological_sort
from symnet.transforms.vmap import with_steps


def vectorised(root: Node, leaves: Sequence[Node], rows: Size) -> Node:
    """The root with a leading axis of `rows`, from `with_rows` of each of these leaves."""
    order = topological_sort([root])
    varying = find_dependents(order, leaves)
    new = {leaf: with_rows(leaf, rows) for leaf in leaves}

    def widened(node: Node) -> Node:
        return new[node] if node in varying else build.broadcast_to(new[node], (rows, *node.shape))

    for node in order:
        if node in new:
            continue
        args = [new[arg] for arg in node.args]
        if isinstance(node.op, ops.Scan):
            carries = len(args) // 2
            args = [
                widened(x) if (node.legacy_attr, k % carries) in varying else new[x] for k, x in enumerate(node.args)
            ]
            new[node] = build.rebuild(node, args)
        elif node not in varying or isinstance(node.op, ops.Final):
            new[node] = build.rebuild(node, args)
        elif isinstance(node.op, ops.Carry):
            new[node] = with_rows(node, rows)
        elif isinstance(node.op, ops.Stack):
            new[node] = build.transpose(build.stack(*args), [1, 0, *range(2, len(node.shape) + 1)])
        else:
            new[node] = with_steps(node, args, rows)
    return widened(root)


@lru_cache(maxsize=4096)  # Each call would otherwise declare another input.
def with_rows(leaf: Node, rows: Size) -> Node:
    if isinstance(leaf.op, ops.RuntimeScalar):
        return ops.Input(leaf.op.name, (rows,), kind=leaf.kind)()
    return replace(leaf.op, shape=(rows, *leaf.shape))()
