"""Spell out what kernels have no instruction for, and drop the names.

Lowering adds these ops of its own:

    assemble  terms...  -      the sum of places and scatters, built in one buffer
    total     terms...  group  the sum of the terms over a step's rows
    collect   x         group  x for each row of the step, as one shared array
    row                 group  the example's position in the step
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import sympy as sp

from symnet.ir import FUNCTIONS, Node, Reduction, build, fn, legacy, ops, topological_sort, transform
from symnet.ir.constants import Epsilons, split_sum
from symnet.ir.debug_info import get_label

type Notes = defaultdict[Node, list[Node]]  # For a lowered node, the user's formulas that it stands for.
LARGEST_POWER = 16


class Shifted(NamedTuple):
    """logsumexp(u) = top + log(norm). Kept apart, they lose no digits when something is subtracted from the sum."""

    top: Node
    norm: Node


def expand(roots: Sequence[Node], notes: Notes) -> list[Node]:
    expander = Expander()
    new: dict[Node, Node] = {}
    for node in topological_sort(roots):
        new[node] = expander.expand(build.rebuild(node, [new[arg] for arg in node.args]))
        if isinstance(node.op, ops.BatchMean) or get_label(node):
            notes[new[node]].append(node)
    return [new[root] for root in roots]


class Expander:
    def __init__(self) -> None:
        self.sums: dict[Node, Shifted] = {}  # Expanded logsumexps, and views of them.
        self.logs: dict[Node, tuple[Node, Node]] = {}  # x - log(norm), as (x, norm).
        self.epsilons: Epsilons = {}

    def expand(self, node: Node) -> Node:
        op, args = node.legacy_op, node.args
        if op == "named":
            return args[0]
        if op == "uniform":
            return node.op.decompose(*node.args)
        if op in ("place", "scatter"):
            return legacy.make_node("assemble", (node,), None, node.shape, node.kind)
        if op == "reduce" and node.legacy_attr[0] == "logsumexp":
            return self.logsumexp(fn.real(args[0]) if args[0].kind != "real" else args[0], node.legacy_attr[1])
        if op in ("view", "reshape") and args[0] in self.sums:
            self.sums[node] = Shifted(*(build.rebuild(node, [part]) for part in self.sums[args[0]]))
        return self.map(node) if op == "map" else node

    def logsumexp(self, u: Node, axes: tuple[int, ...]) -> Node:
        top = build.reduce(Reduction.MAX, u, axes)
        top = build.where(fn.abs(top) < sp.oo, top, 0)
        norm = build.reduce(Reduction.SUM, fn.exp(u - _repeated(build.insert_axes(top, axes), u.shape)), axes)
        result = top + fn.log(norm)
        self.sums[result] = Shifted(top, norm)
        return result

    def map(self, node: Node) -> Node:
        name, args = node.legacy_attr, node.args
        if definition := FUNCTIONS[name].definition:
            return transform([definition(*args)], self.expand, {arg: arg for arg in args})[0]
        if name == "pow" and isinstance(args[1].op, ops.Const):
            return _power(args[0], args[1].legacy_attr) or node
        if name == "add" and all(_is_sum_of_terms(arg) and arg.shape == node.shape for arg in args):
            return legacy.make_node("assemble", args[0].args + args[1].args, None, node.shape, node.kind)
        if name == "sub" and args[0] in self.sums:
            top, norm = self.sums[args[0]]
            return (top - args[1]) + _log(norm)
        if name == "sub" and args[1] in self.sums:
            top, norm = self.sums[args[1]]
            shifted = args[0] - _repeated(top, node.shape)
            self.logs[result := shifted - _log(norm)] = (shifted, norm)
            return result
        if name == "exp" and args[0] in self.logs:  # A softmax: its exponentials are those that were summed.
            shifted, norm = self.logs[args[0]]
            return fn.exp(shifted) / norm
        return split_sum(node, self.epsilons) or node


def _is_sum_of_terms(node: Node) -> bool:
    return node.legacy_op == "assemble" and node.args[0].legacy_attr != "max"


def _log(x: Node) -> Node:
    """The logarithm, taken before x is repeated."""
    return build.rebuild(x, [_log(x.args[0])]) if isinstance(x.op, ops.View | ops.Reshape) else fn.log(x)


def _repeated(x: Node, shape: tuple) -> Node:
    """One spelling for x broadcast to a shape, so that equal shifts are the same node."""
    inner = (
        x
        if isinstance(x.op, ops.View)
        else legacy.make_node("view", (x,), build.make_axis_map(range(len(x.shape)), len(x.shape)), x.shape, x.kind)
    )
    lead = (0,) * (len(shape) - len(x.shape))
    index_map = [
        (start, lead + tuple(c * (n != 1) for c, n in zip(steps, x.shape))) for start, steps in inner.legacy_attr
    ]
    return build.view(inner.args[0], tuple(index_map), shape)


def _power(x: Node, exponent: sp.Expr) -> Node | None:
    """A small whole or half-whole power, by multiplying."""
    halves = 2 * float(exponent)
    if not halves.is_integer() or not 0 < abs(halves) <= 2 * LARGEST_POWER:
        return None
    x = x if x.kind == "real" else fn.real(x)
    whole, half = divmod(abs(int(halves)), 2)
    result, square = fn.sqrt(x) if half else None, x
    while whole:
        if whole & 1:
            result = square if result is None else result * square
        whole, square = whole >> 1, square * square
    assert result is not None
    return result if halves > 0 else 1 / result
