"""The batch as a leading axis of a graph's arrays, for back ends that run one array operation for each node."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import sympy as sp

from symnet.ir import Node, Reduction, build, find_dependents, fn, legacy, ops, substitute, topological_sort, transform
from symnet.transforms.hoisting import hoist
from symnet.transforms.vmap import with_steps

ROWS = sp.Dummy("rows", integer=True, nonnegative=True)
ROW = ops.Input("row", kind="int")()  # An example's position in its batch.
LINEAR = ("named", "add", "sub", "neg", "view", "reshape", "place")


def with_row_noise(roots: Sequence[Node], group: int = 0) -> list[Node]:
    """Each row draws from a key of its own: the same one as in the kernels."""
    return substitute(roots, {ops.PRNG_KEY: fn.mix(fn.mix(ops.PRNG_KEY, -1 - group), ROW)})


class Batched:
    """A graph for one example, and its twin for ROWS of them. The inputs that are not listed serve every row."""

    def __init__(self, roots: Sequence[Node], inputs: Iterable[Node]) -> None:
        self.roots = transform(
            hoist(roots), lambda node: node.op.decompose(*node.args) if isinstance(node.op, ops.Uniform) else None
        )
        self.inputs = {leaf: replace(leaf.op, shape=(ROWS, *leaf.shape))() for leaf in inputs}
        order = topological_sort(self.roots)
        self.varying = find_dependents(order, self.inputs)
        self.twins = dict(self.inputs)
        for node in order:
            if node not in self.twins:
                self.twins[node] = self._twin(node, [self.twins[arg] for arg in node.args])

    def rows(self, node: Node) -> Node:
        """Its value in each row, even if that is the same in all."""
        twin = self.twins[node]
        return twin if node in self.varying else build.broadcast_to(twin, (ROWS, *node.shape))

    def totals(self) -> list[Node]:
        """The sum of each root over the rows. It passes into contractions, so no row's own gradient is formed."""

        def passes_to(node: Node) -> Sequence[Node]:
            is_linear = (node.legacy_attr if isinstance(node.op, ops.Elementwise) else node.legacy_op) in LINEAR
            return node.args if is_linear and node in self.varying else ()

        sums: dict[Node, Node] = {}
        for node in topological_sort(self.roots, passes_to):
            sums[node] = build.rebuild(node, [sums[x] for x in node.args]) if passes_to(node) else self._total(node)
        return [sums[root] for root in self.roots]

    def _total(self, node: Node) -> Node:
        if node not in self.varying:
            return self.twins[node] * build.size(ROWS)
        if isinstance(node.op, ops.Contract):
            a_axes, b_axes = (
                ["row"] * (x in self.varying) + list(axes) for x, axes in zip(node.args, node.legacy_attr)
            )
            return build.contract(
                self.twins[node.args[0]], a_axes, self.twins[node.args[1]], b_axes, node.legacy_attr[2]
            )
        if isinstance(node.op, ops.Scatter) and node.legacy_attr == "sum":
            x, *indices = map(self.rows, node.args)
            return build.scatter(Reduction.SUM, x, indices, node.shape[: len(indices)])
        return build.reduce(Reduction.SUM, self.twins[node], [0])

    def _twin(self, node: Node, args: list[Node]) -> Node:
        if isinstance(node.op, ops.Scan):
            carries = [(node.legacy_attr, k) for k in range(len(args) // 2)] * 2
            args = [self.rows(x) if carry in self.varying else self.twins[x] for x, carry in zip(node.args, carries)]
        if node not in self.varying or isinstance(node.op, ops.Final):
            return build.rebuild(node, args)
        if isinstance(node.op, ops.Carry):
            return legacy.make_node("carry", (), node.legacy_attr, (ROWS, *node.shape), node.kind)
        if isinstance(node.op, ops.Stack):
            return _moved(build.stack(*args), 1, 0)
        if isinstance(node.op, ops.Gather) and self.varying.isdisjoint(
            node.args[1:]
        ):  # One index then fetches all rows.
            x, *indices = args
            return _moved(build.gather(_moved(x, 0, len(indices)), *indices), len(indices[0].shape), 0)
        return with_steps(node, args, ROWS)


def _moved(x: Node, source: int, target: int) -> Node:
    order = [axis for axis in range(len(x.shape)) if axis != source]
    order.insert(target, source)
    return build.transpose(x, order)
