"""Sums over a loop's steps, taken outside it. The sum of δ_t h_tᵀ is one contraction of two stacks."""

from collections.abc import Sequence

from symnet.ir import Loop, Node, Reduction, build, fn, ops, topological_sort
from symnet.transforms.vmap import is_row, with_steps


def series(scan: Node, x: Node) -> Node:
    """The value of x at every step. It stacks no view of an array, and no row of one that exists already."""
    loop, views = scan.legacy_attr, []
    while isinstance(x.op, ops.View | ops.Reshape) and loop in x.loops:
        views.append(x)
        x = x.args[0]
    if loop not in x.loops:
        result = build.broadcast_to(x, (loop.length, *x.shape))
    elif isinstance(x.op, ops.Counter):
        result = build.iota(loop.length)
    else:
        result = x.args[0] if is_row(x, loop) else build.stack(scan, x)
    for view in reversed(views):
        result = with_steps(view, [result], loop.length)
    return result


class Totals:
    """Finishes a scan, so that the sum of each of `terms` over its steps can be had without stacking large arrays."""

    def __init__(self, loop: Loop, firsts: Sequence[Node], nexts: Sequence[Node], terms: Sequence[Node]) -> None:
        self.loop = loop
        self.stacked: set[Node] = set()  # A bias's gradient sums the δ that its weight's gradient stacks anyway.
        products = [
            n
            for n in topological_sort(terms, self._linear_in)
            if isinstance(n.op, ops.Contract) and not self._linear_in(n)
        ]
        self.stacked = {x for product in products for x in product.args}
        parts = topological_sort(terms, self._linear_in)
        states = {first.shape for first in firsts}
        opaque = [n for n in parts if self._is_opaque(n) and n not in self.stacked]
        large = [n for n in opaque if len(n.shape) > 1 and n.shape not in states]  # These add up in carries instead.
        running = [build.carry(loop, len(firsts) + j, n.shape) + n for j, n in enumerate(large)]
        self.scan = build.scan(loop, [*firsts, *(build.zeros(n.shape) for n in large)], [*nexts, *running])
        self.sums = {node: build.final(self.scan, len(firsts) + j) for j, node in enumerate(large)}
        for node in parts:
            if node not in self.sums:
                self.sums[node] = self._total(node)

    def any(self, condition: Node) -> Node:
        """Whether it holds at some step."""
        if self.loop not in condition.loops:
            return condition
        if isinstance(condition.op, ops.View | ops.Reshape):
            return build.rebuild(condition, [self.any(condition.args[0])])
        reads = condition.args[-1] if condition.args else condition
        if (
            isinstance(reads.op, ops.Scatter)
            and reads.legacy_attr == "sum"
            and reads.args[0].kind == "bool"
            and condition is (reads > 0)
        ):
            return self._total(reads) > 0  # The rows of a table that are read, without a copy for each step.
        return build.reduce(Reduction.MAX, series(self.scan, condition), [0]) > 0

    def _linear_in(self, node: Node) -> Sequence[Node]:
        """The operands that the sum passes through to."""
        if self.loop not in node.loops or node in self.stacked:
            return ()
        varying = [x for x in node.args if self.loop in x.loops]
        name = node.legacy_attr if isinstance(node.op, ops.Elementwise) else node.legacy_op
        if name in ("add", "sub", "neg", "view", "reshape", "place"):
            return node.args
        if name == "where" and self.loop not in node.args[0].loops:
            return node.args[1:]
        if len(varying) == 1 and (name in ("mul", "contract") or (name == "div" and varying[0] is node.args[0])):
            return varying
        return ()

    def _is_opaque(self, node: Node) -> bool:
        """Whether the sum needs this very node's value at each step."""
        absorbs = isinstance(node.op, ops.Contract) or (isinstance(node.op, ops.Scatter) and node.legacy_attr == "sum")
        return self.loop in node.loops and (node in self.stacked or not (absorbs or self._linear_in(node)))

    def _total(self, node: Node) -> Node:
        loop, scan = self.loop, self.scan
        if loop not in node.loops:
            return node * build.size(loop.length)
        if operands := self._linear_in(node):
            start = int(node.op is fn.where)
            args = [self.sums[x] if x in operands and k >= start else x for k, x in enumerate(node.args)]
            return build.rebuild(node, args)
        if self._is_opaque(node):
            return build.reduce(Reduction.SUM, series(scan, node), [0])
        if isinstance(node.op, ops.Contract):
            (a, b), (a_axes, b_axes, out) = node.args, node.legacy_attr
            return build.contract(series(scan, a), ["t", *a_axes], series(scan, b), ["t", *b_axes], out)
        x, *indices = node.args
        sizes = node.shape[: len(indices)]
        if indices == [build.counter(loop)] and sizes == (loop.length,):
            return series(scan, x)
        return build.scatter(Reduction.SUM, series(scan, x), [series(scan, index) for index in indices], sizes)
