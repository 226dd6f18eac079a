"""What a method has spent, and the budget that stops it."""

from collections.abc import Callable
from math import inf, prod
from time import perf_counter

from symnet.ir import Node, ops

FREE = ("real", "stop_gradient")


class Stopped(Exception):
    """A method gave up. The message says at which limit."""


class Meter:
    """Methods call `check` often, so that they stop promptly with no thread or signal to interrupt them."""

    def __init__(self, budget: float = inf) -> None:
        self.restart(budget)

    def restart(self, budget: float, one_piece: bool = False) -> None:
        self.one_piece = one_piece
        self.budget, self.start, self.operations = budget, perf_counter(), 0
        self.done = 0.0  # The share of the work that is finished, by a method whose work comes in equal pieces.
        self._pace = (0.0, 0)

    @property
    def seconds(self) -> float:
        return perf_counter() - self.start

    def check(self) -> None:
        if self.seconds > self.budget:
            raise Stopped(f"stopped at the budget of {self.budget:g} s")

    def reached(self, share: float) -> None:
        self.done, self._pace = share, (self.seconds / share, round(self.operations / share))
        if self.one_piece:
            raise Stopped("stopped after one piece")

    def projected(self) -> tuple[float, int]:
        """The seconds and operations of the whole work, at the pace of the finished pieces."""
        return self._pace


def operations(node: Node, shape: Callable[[Node], tuple[int, ...]]) -> int:
    """A node's scalar operations. An addition, a comparison and an exp are one each, and moving data is none."""
    if isinstance(node.op, ops.Elementwise):
        return 0 if node.legacy_attr in FREE else prod(shape(node))
    if isinstance(node.op, ops.Contract):
        sizes = dict(zip(node.legacy_attr[0] + node.legacy_attr[1], shape(node.args[0]) + shape(node.args[1])))
        return max(2 * prod(sizes.values()) - prod(shape(node)), 0)
    if isinstance(node.op, ops.Reduce) and node.legacy_attr[0] == "logsumexp":
        return 4 * prod(shape(node.args[0]))  # The maximum, the shift, exp and the sum.
    if isinstance(node.op, ops.Reduce):
        return max(prod(shape(node.args[0])) - prod(shape(node)), 0)
    return prod(shape(node.args[0])) if isinstance(node.op, ops.ViewTranspose | ops.Scatter) else 0
