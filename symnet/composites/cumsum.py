"""The cumulative sum."""

from dataclasses import dataclass, replace

from symnet.autodiff.linear import Linear, LinearOp
from symnet.autodiff.rules import DERIVATIVE_RULES
from symnet.frontend.shapes import as_axis
from symnet.frontend.tensor import Tensor, Value
from symnet.ir import Loop, Node, build, ops
from symnet.ir.node import require
from symnet.ir.types import promote_kinds


@dataclass(frozen=True)
class Cumsum(ops.Composite, mnemonic="cumsum"):
    """result[i] is the sum of x[j] along `axis` for j <= i, or with `reverse` for j >= i."""

    axis: int
    reverse: bool = False

    notation = "cumsum"

    def verify(self, x: Node) -> None:
        require(0 <= self.axis < len(x.shape), f"cumsum has no axis {self.axis} in shape {x.shape}")

    def decompose(self, x: Node) -> Node:
        rows = build.move_axis(x, self.axis, 0)
        loop = Loop(rows.shape[0], self.reverse)
        previous = build.carry(loop, 0, rows.shape[1:], promote_kinds([x.kind], "int"))
        total = previous + build.gather(rows, build.counter(loop))
        scan = build.scan(loop, [build.zeros(total.shape)], [total])
        return build.move_axis(build.stack(scan, total), 0, self.axis)


@DERIVATIVE_RULES.register(Cumsum)
def linearize_cumsum(node: Node[Cumsum], position: int) -> list[Linear]:
    """A cumulative sum is linear, and its transpose sums in the other direction."""
    return [LinearOp(node.op, transpose=replace(node.op, reverse=not node.op.reverse))]


def cumsum(t: Value, axis: int | None = None) -> Tensor:
    """Return the cumulative sum, as `numpy.cumsum` does.

    Args:
        t: The values to add up.
        axis: The axis to sum along. With None, `t` is flattened first.
    """
    tensor = Tensor(t).flatten() if axis is None else Tensor(t)
    return Tensor(Cumsum(as_axis(axis or 0, tensor.shape))(tensor.node))
