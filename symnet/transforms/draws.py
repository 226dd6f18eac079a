"""Random draws: making one, and numbering those of a model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from symnet.ir import Node, Shape, find_nodes, ops, transform


def make_uniform(serial: Any, shape: Shape, counters: Sequence[Node] = ()) -> Node:
    """Return a draw from (0, 1). `serial` keeps draws apart; `counters` are those of the loops that it is drawn in."""
    return ops.Uniform(serial, shape)(ops.PRNG_KEY, *counters)


def number_draws(roots: Sequence[Node]) -> list[Node]:
    """Number the draws in order of use, so that the random values depend on the declaration alone."""
    serials = dict.fromkeys(node.op.draw for node in find_nodes(roots, ops.Uniform))
    numbers = {serial: number for number, serial in enumerate(serials)}

    def renumber(node: Node) -> Node | None:
        return replace(node.op, draw=numbers[node.op.draw])(*node.args) if isinstance(node.op, ops.Uniform) else None

    return transform(roots, renumber)
