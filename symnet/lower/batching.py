"""Push the mean over the batch through linear nodes, so that no weight gradient is ever formed for one example."""

from collections import defaultdict
from collections.abc import Sequence

from symnet.ir import Node, Reduction, build, fn, legacy, ops, substitute, topological_sort
from symnet.ir.shapes import count_elements, find_symbols
from symnet.lower.expand import Notes
from symnet.lower.plan import Batch

# A weight gradient is either summed block by block into a copy for each thread, or taken over the whole step from
# collected operands, with the update fused in. Collecting pays once the gradient outweighs this many rows of them.
ROWS_WORTH_COLLECTING = 72


def owners(roots: Sequence[Node], batches: Sequence[Batch]) -> dict[Node, int]:
    """The group of each node that differs from row to row."""
    owner = {node: group for group, batch in enumerate(batches) for node in batch.inputs}
    ragged = {size: group for group, batch in enumerate(batches) for size in batch.ragged}
    for node in topological_sort(roots):
        groups = [owner[arg] for arg in node.args if arg in owner]
        if node.legacy_op == "row":
            groups.append(node.legacy_attr)
        if ragged:
            groups += [ragged[size] for size in find_symbols(sizes_of(node)) if size in ragged]
        if groups and node.legacy_op not in ("mean", "rows", "total", "collect"):
            owner[node] = groups[0]
    return owner


def sizes_of(node: Node) -> tuple:
    if isinstance(node.op, ops.View | ops.ViewTranspose):
        return (*node.shape, *(start for start, _ in node.legacy_attr))
    return (
        (node.legacy_attr,)
        if isinstance(node.op, ops.SizeValue)
        else (node.op.loop.length,)
        if isinstance(node.op, ops.Scan)
        else node.shape
    )


def noise_by_row(roots: Sequence[Node], groups: int) -> list[Node]:
    """Under a mean, each row has a key of its own."""
    if ops.PRNG_KEY not in (order := topological_sort(roots)):
        return list(roots)
    new: dict[Node, Node] = {}
    for group in range(groups):
        key = fn.mix(fn.mix(ops.PRNG_KEY, -1 - group), legacy.make_node("row", (), group, (), "int"))
        ends = [
            node for node in order if isinstance(node.op, ops.BatchMean | ops.BatchOutput) and node.legacy_attr == group
        ]
        new |= zip(ends, substitute(ends, {ops.PRNG_KEY: key}))
    return substitute(roots, new)


def push_means(roots: Sequence[Node], batches: Sequence[Batch], notes: Notes, collect: bool) -> list[Node]:
    order = topological_sort(roots)
    owner = owners(roots, batches)
    means = Means(order, owner, batches, collect)
    new: dict[Node, Node] = {}
    for node in order:
        if isinstance(node.op, ops.BatchMean) and node.args[0] in owner:
            new[node] = means.finished(node.args[0])
        elif isinstance(node.op, ops.BatchMean):
            new[node] = x if (x := new[node.args[0]]).kind == "real" else fn.real(x)
        elif isinstance(node.op, ops.BatchOutput) and node.args[0] not in owner:
            new[node] = new[node.args[0]]
        else:
            new[node] = build.rebuild(node, [new[arg] for arg in node.args])
        if new[node] is not node:
            notes[new[node]] += notes[node]
    return [new[root] for root in roots]


def read_along_rows(roots: Sequence[Node]) -> set[Node]:
    """The collected operands that a weight gradient takes one number at a time, and never in vectors."""
    uses: dict[Node, list[bool]] = defaultdict(list)
    for node in topological_sort(roots):
        if isinstance(node.op, ops.Contract) and all(arg.legacy_op == "collect" for arg in node.args):
            vector = max((k for k, extent in enumerate(node.shape) if extent != 1), default=None)
            for arg, axes in zip(node.args, node.legacy_attr):
                uses[arg].append(vector in axes)
    return {node for node, in_vectors in uses.items() if not any(in_vectors)}


class Means:
    """The mean of each node that needs one: a shared node, or else a list of terms still to be totalled."""

    def __init__(self, order: list[Node], owner: dict[Node, int], batches: Sequence[Batch], collect: bool) -> None:
        self.owner, self.batches = owner, batches
        heavy: set[Node] = set()  # Nodes that it would be wasteful to form for each example.
        for node in order:
            if node in owner and (self.is_term(node) or self.is_linear(node) and self.grows(node, heavy)):
                heavy.add(node)
        averaged = {node.args[0] for node in order if isinstance(node.op, ops.BatchMean)}
        formed = {node.args[0] for node in order if isinstance(node.op, ops.BatchOutput)}
        self.opened: set[Node] = set()  # Heavy nodes that nothing else needs: the mean goes inside them.
        for node in reversed(order):
            if node in averaged and node in heavy and node not in formed:
                self.opened.add(node)
                (formed if self.is_term(node) else averaged).update(node.args)
            elif node in owner and (node in averaged or node in formed):
                formed.update(node.args)
        worth = [node for node in self.opened if collect and self.worth_collecting(node)]
        self.collected = {*worth, *(arg for node in worth for arg in node.args)}
        self.means: dict[Node, Node | list[Node]] = {}
        for node in order:
            if node in averaged and node in owner:
                self.means[node] = self.mean(node)

    def is_term(self, node: Node) -> bool:
        """Whether it is a sum already, which can take in the rows as one more axis."""
        if isinstance(node.op, ops.Contract):
            return all(arg in self.owner for arg in node.args) or not self.is_linear(node)
        if node.legacy_op == "assemble":
            return node.args[0].legacy_attr != "max"
        return isinstance(node.op, ops.Reduce) and node.legacy_attr[0] == "sum"

    def is_linear(self, node: Node) -> bool:
        """Whether the mean of it is the same operation on the means of its operands."""
        varying = [k for k, arg in enumerate(node.args) if arg in self.owner]
        ragged = self.batches[self.owner[node]].ragged
        if ragged and any(set(ragged) & set(find_symbols(sizes_of(n))) for n in (node, *node.args)):
            return False
        if isinstance(node.op, ops.Elementwise):
            allowed = {"add": (0, 1), "sub": (0, 1), "neg": (0,), "div": (0,), "where": (1, 2)}.get(
                node.legacy_attr, ()
            )
            return len(varying) == 1 if node.legacy_attr == "mul" else set(varying) <= set(allowed)
        if isinstance(node.op, ops.Contract):
            return len(varying) == 1
        return isinstance(node.op, ops.View | ops.Reshape | ops.Gather) and varying == [0]

    def grows(self, node: Node, heavy: set[Node]) -> bool:
        if isinstance(node.op, ops.Contract) or any(arg in heavy for arg in node.args):
            return True
        return any(arg not in self.owner and arg.shape == node.shape for arg in node.args)

    def worth_collecting(self, node: Node) -> bool:
        if not isinstance(node.op, ops.Contract) or not self.is_term(node) or self.batches[self.owner[node]].ragged:
            return False
        result, a, b = (count_elements(n.shape) for n in (node, *node.args))
        return all(isinstance(n, int) for n in (result, a, b)) and result >= ROWS_WORTH_COLLECTING * (a + b)

    def mean(self, node: Node) -> Node | list[Node]:
        if node in self.collected and node in self.opened:
            (a_axes, b_axes, out), (a, b) = node.legacy_attr, map(self.collect, node.args)
            return self.scaled(build.contract(a, ["row", *a_axes], b, ["row", *b_axes], out), node)
        if node in self.collected:
            return self.scaled(build.reduce(Reduction.SUM, self.collect(node), [0]), node)
        if node not in self.opened:
            return [fn.real(node)]  # A value of its own, which the total does not look into.
        if self.is_term(node):
            return list(node.args) if node.legacy_op == "assemble" else [node]
        parts = [self.means.get(arg) for arg in node.args if arg.shape == node.shape]
        if node.legacy_attr == "add" and len(parts) == 2 and all(isinstance(part, list) for part in parts):
            return [term for part in parts for term in part]  # type: ignore[union-attr]
        return build.rebuild(node, [self.finished(arg) if arg in self.owner else arg for arg in node.args])

    def finished(self, node: Node) -> Node:
        mean = self.means[node]
        if isinstance(mean, Node):
            return mean
        return self.scaled(legacy.make_node("total", tuple(mean), self.owner[node], node.shape, "real"), node)

    def collect(self, node: Node) -> Node:
        group = self.owner[node]
        return legacy.make_node("collect", (node,), group, (self.batches[group].count, *node.shape), node.kind)

    def scaled(self, total: Node, node: Node) -> Node:
        return total * (1 / build.size(self.batches[self.owner[node]].count))
