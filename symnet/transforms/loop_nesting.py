"""Housekeeping for loops: how they nest, one Loop for each scan, and no carry that nothing reads."""

from collections import defaultdict
from collections.abc import Sequence

from symnet.ir import Loop, Node, build, find_nodes, ops, topological_sort, transform


def _loops_around(roots: Sequence[Node]) -> dict[Loop, set[Loop]]:
    around: dict[Loop, set[Loop]] = defaultdict(set)
    for reader in find_nodes(roots, ops.Final, ops.Stack):
        around[reader.args[0].legacy_attr] |= reader.loops
    return around


def enclosing(roots: Sequence[Node], node: Node) -> list[Loop]:
    """The loops over whose steps a node varies, outermost first. It may feel one only through a first carry."""
    around, depth = _loops_around(roots), depths(roots)
    return sorted(topological_sort(node.loops, around.__getitem__), key=depth.__getitem__)  # type: ignore


def depths(roots: Sequence[Node]) -> dict[Loop, int]:
    """A number for each loop that is larger than that of any loop round it."""
    around = _loops_around(roots)
    depth: dict[Loop, int] = {}
    for loop in topological_sort(list(around), around.__getitem__):  # type: ignore[arg-type]
        depth[loop] = 1 + max((depth.get(outer, 0) for outer in around[loop]), default=0)  # type: ignore[index]
    return depth


def separate_loops(roots: Sequence[Node]) -> list[Node]:
    """Rewriting one loop in two ways leaves two scans with one Loop. Give each its own."""
    while True:  # Copying a loop copies those inside it, so this takes a round for each level of nesting.
        scans = find_nodes(roots, ops.Scan)
        owners = {scan.legacy_attr: scan for scan in reversed(scans)}
        if len(owners) == len(scans):
            return list(roots)
        roots = _copy_loops(roots)


def _copy_loops(roots: Sequence[Node]) -> list[Node]:
    owners: dict[Loop, Node] = {}
    copies: dict[Node, Loop] = {}

    def change(node: Node) -> Node | None:
        if (
            not isinstance(node.op, ops.LoopResult)
            or owners.setdefault(node.args[0].legacy_attr, node.args[0]) is node.args[0]
        ):
            return None
        scan, *stacked = node.args
        old = scan.legacy_attr
        loop = copies.setdefault(scan, Loop(old.length, old.reverse))
        new: dict[Node, Node] = {}
        for n in topological_sort([*scan.args, *stacked], lambda n: n.args if old in n.loops else ()):
            if old not in n.loops:
                new[n] = n
            elif isinstance(n.op, ops.Counter | ops.Carry):
                new[n] = (
                    build.counter(loop)
                    if isinstance(n.op, ops.Counter)
                    else build.carry(loop, n.legacy_attr[1], n.shape, n.kind)
                )
            else:
                new[n] = build.rebuild(n, [new[arg] for arg in n.args])
        pairs = ops.get_carry_pairs(scan)
        copy = build.scan(loop, [new[first] for first, _ in pairs], [new[following] for _, following in pairs])
        return build.rebuild(node, [copy, *(new[x] for x in stacked)])

    return transform(roots, change)


def drop_unused_carries(roots: Sequence[Node]) -> list[Node]:
    """Each scan must have a Loop of its own."""
    pairs = {scan.legacy_attr: ops.get_carry_pairs(scan) for scan in find_nodes(roots, ops.Scan)}
    used: dict[Loop, set[int]] = {loop: set() for loop in pairs}

    def needs(node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Carry | ops.Final):
            return () if isinstance(node.op, ops.Scan) else node.args
        loop, k = node.legacy_attr if isinstance(node.op, ops.Carry) else (node.args[0].legacy_attr, node.legacy_attr)
        used[loop].add(k)
        return pairs[loop][k]

    topological_sort(roots, needs)
    if all(len(used[loop]) == len(pairs[loop]) for loop in pairs):
        return list(roots)
    numbers = {loop: {k: j for j, k in enumerate(sorted(kept))} for loop, kept in used.items()}

    def change(node: Node) -> Node | None:
        if isinstance(node.op, ops.Carry):
            loop, k = node.legacy_attr
            return build.carry(loop, numbers[loop].get(k, k), node.shape, node.kind)
        if not isinstance(node.op, ops.LoopResult):
            return None
        loop, kept = node.args[0].legacy_attr, numbers[node.args[0].legacy_attr]
        if isinstance(node.op, ops.Final) and node.legacy_attr not in kept:
            return None  # Only a dropped carry reads it.
        live = [pair for k, pair in enumerate(ops.get_carry_pairs(node.args[0])) if k in kept]
        scan = build.scan(loop, [first for first, _ in live], [following for _, following in live])
        return (
            build.final(scan, kept[node.legacy_attr])
            if isinstance(node.op, ops.Final)
            else build.stack(scan, node.args[1])
        )

    return transform(roots, change)
