"""How a derivative's loop comes by the first loop's values: which are stacked, and which are computed again."""

from collections.abc import Collection, Sequence

from symnet.ir import FUNCTIONS, Loop, Node, build, ops, topological_sort
from symnet.transforms.costs import swells


def replay(
    scan: Node,
    primal: Collection[Node],
    outer: frozenset[Loop],
    loop: Loop,
    roots: Sequence[Node],
    seeds: Collection[Node],
) -> list[Node]:
    """Move roots, which mix `primal` values of the scan's body with flows that start at `seeds`, into a new loop."""
    old, counter = scan.legacy_attr, build.counter(loop)
    flowing: set[Node] = set()  # The first loop cannot compute these: they may depend on its own results.
    for node in topological_sort(roots, lambda n: () if n in primal or n in seeds else n.args):
        is_seed = node in seeds and node not in primal and not isinstance(node.op, ops.Const)
        if is_seed or loop in node.loops or any(arg in flowing for arg in node.args):
            flowing.add(node)

    swollen = _swollen(roots, old)

    def can_stack(node: Node) -> bool:
        return (
            node not in flowing
            and node not in swollen
            and not isinstance(node.op, ops.Scan)
            and node.loops - {old} <= outer
        )

    def operands(node: Node) -> Sequence[Node]:
        return node.args if old in node.loops and not (can_stack(node) and _worth_stacking(node, old)) else ()

    new = {build.counter(old): counter}
    wanted = [n for n in topological_sort(roots, operands) if old in n.loops and n not in new and not operands(n)]
    stacked = _fewest(wanted, old)
    new |= {node: build.gather(build.stack(scan, node), counter) for node in stacked}
    for node in topological_sort(roots, lambda n: n.args if old in n.loops and n not in new else ()):
        if node not in new:
            new[node] = build.rebuild(node, [new[arg] for arg in node.args]) if old in node.loops else node
    return [new[root] for root in roots]


def _swollen(roots: Sequence[Node], loop: Loop) -> set[Node]:
    """The large values that a step makes out of small ones, and elementwise functions of those."""
    found: set[Node] = set()
    for node in topological_sort(roots, lambda n: n.args if loop in n.loops else ()):
        if loop in node.loops:
            alike = [x for x in node.args if loop in x.loops and x.shape == node.shape]
            if swells(node, loop) or (
                isinstance(node.op, ops.Elementwise | ops.Label) and alike and found.issuperset(alike)
            ):
                found.add(node)
    return found


def _is_cheap(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise) and not FUNCTIONS[node.legacy_attr].is_costly


def _worth_stacking(node: Node, loop: Loop) -> bool:
    """False if it costs next to nothing to compute from one value of the loop. Noise is a function of the counter."""
    if isinstance(node.op, ops.View | ops.Reshape | ops.ViewTranspose | ops.Uniform):
        return False
    if isinstance(node.op, ops.Gather):
        return loop in node.args[0].loops
    varying = {arg for arg in node.args if loop in arg.loops}
    return not _is_cheap(node) or (len(varying) > 1 and any(arg.shape == node.shape for arg in varying))


def _fewest(wanted: Sequence[Node], loop: Loop) -> list[Node]:
    """Leave out each cheap function of values that are stacked anyway."""
    at_hand = {*wanted, build.counter(loop)}
    return [n for n in wanted if not (_is_cheap(n) and all(x in at_hand or loop not in x.loops for x in n.args))]
