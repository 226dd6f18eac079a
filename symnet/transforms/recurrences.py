"""Long recurrences of scalar arithmetic, such as a product of many factors or a polynomial in Horner form.

Each op of a chain reads the one before it, so the ops cannot form a vector. `reroll` makes them a loop instead.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from symnet.ir import build, fn, legacy, ops
from symnet.ir.constants import needs_split
from symnet.ir.node import Loop, Node
from symnet.ir.traversal import topological_sort

ARITHMETIC = ("add", "sub", "mul", "div")
EXPONENTIALS = ("exp", "cosh", "gamma")  # The rewrite rules merge a product of these, to keep it from overflowing.
MAX_PERIOD = 4  # Ops in one step.
MIN_STEPS = 32


class Link(NamedTuple):
    """An op of a chain, whose operand at `position` is the previous value."""

    node: Node
    position: int

    def get_side_operand(self) -> Node:
        return self.node.args[1 - self.position]


class Chain(NamedTuple):
    """`links`, from the first to the last, repeat the same functions and positions after every `period` of them."""

    links: Sequence[Link]
    period: int

    def get_operands(self) -> list[Node]:
        """Return the initial value, and then the side operand of each link."""
        first = self.links[0]
        return [first.node.args[first.position], *(link.get_side_operand() for link in self.links)]

    def build_loop(self, initial: Node, get_vector: Callable[[Sequence[Node]], Node]) -> Node:
        """Return the chain's value as a scan. `get_vector` makes one vector of a side operand of all steps."""
        loop = Loop(len(self.links) // self.period)
        value = build.carry(loop, 0, ())
        for index, link in enumerate(self.links[: self.period]):
            side = get_vector([other.get_side_operand() for other in self.links[index :: self.period]])
            side = build.gather(side, build.counter(loop)) if side.shape else side
            value = legacy.apply(link.node.legacy_attr, *((side, value) if link.position else (value, side)))
        return build.final(build.scan(loop, [fn.real(initial)], [value]), 0)


def find_chains(order: Sequence[Node], use_counts: Mapping[Node, int], excluded: Container[Node]) -> dict[Node, Chain]:
    """Return the long chains of the topological `order` that avoid the `excluded` nodes, by their last nodes."""
    links: dict[Node, Link] = {}
    lengths: dict[Node, int] = {}  # Of the longest path of links that ends in a node.
    for node in order:
        if node not in excluded and _is_arithmetic(node):
            before = [lengths.get(operand, 0) if use_counts[operand] == 1 else 0 for operand in node.args]
            link = Link(node, before.index(max(before)))
            if node.legacy_attr in ("add", "sub") or not _has_exponential_factor(link.get_side_operand()):
                links[node] = link
                lengths[node] = 1 + max(before)
    chains: dict[Node, Chain] = {}
    visited: set[Node] = set()
    for node in reversed(order):
        if node in visited or lengths.get(node, 0) < MIN_STEPS:
            continue
        path = [links[node]]
        while lengths[path[-1].node] > 1:
            path.append(links[path[-1].node.args[path[-1].position]])
        visited.update(link.node for link in path)
        chains |= _split_into_chains(path)
    return chains


def _is_arithmetic(node: Node) -> bool:
    is_scalar = isinstance(node.op, ops.Elementwise) and not node.shape and not node.loops
    return is_scalar and node.legacy_attr in ARITHMETIC and node.kind == "real" and not any(map(needs_split, node.args))


def _has_exponential_factor(node: Node) -> bool:
    def get_factors(product: Node) -> Sequence[Node]:
        is_near = product is node or product in node.args
        return (
            product.args
            if is_near and (isinstance(product.op, ops.Label) or product.legacy_attr in ("mul", "div", "neg"))
            else ()
        )

    return any(
        isinstance(factor.op, ops.Elementwise) and factor.legacy_attr in EXPONENTIALS
        for factor in topological_sort([node], get_factors)
    )


def _split_into_chains(path: Sequence[Link]) -> dict[Node, Chain]:
    """Return the periodic runs of `path`, which goes from the last link to the first."""
    keys = [(link.node.legacy_attr, link.position) for link in path]

    def count_steps(start: int, period: int) -> int:
        end = start + period
        while end < len(keys) and keys[end] == keys[end - period]:
            end += 1
        return (end - start) // period

    chains: dict[Node, Chain] = {}
    start = 0
    while start < len(path):
        period = next((p for p in range(1, MAX_PERIOD + 1) if count_steps(start, p) >= MIN_STEPS), 0)
        end = start + (period * count_steps(start, period) if period else 1)
        if period:
            chains[path[start].node] = Chain(path[start:end][::-1], period)
        start = end
    return chains
