"""Traits: base classes that say what a pass may assume of an op. Test for one with `isinstance(node.op, Trait)`."""

from typing import Any, ClassVar

from symnet.ir.node import Node, Op
from symnet.ir.types import TensorType


class Variable(Op):
    """A leaf with a `name`, whose value is supplied when the graph runs."""

    name: str


class Movement(Op):
    """Each element of the result is a copy of an element of operand 0, so the op commutes with elementwise ones."""


class LoopVariable(Op):
    """A leaf that has a value for each step of a loop."""


class LoopResult(Op):
    """Reads a result out of the loop that is operand 0."""


class BatchReader(Op):
    """Reads operand 0 of every row of a `group` of inputs."""

    group: int


class Composite(Op):
    """An op that is defined by a graph of other ops. A consumer that has no rule for it uses that graph."""

    notation: ClassVar[str | None] = None  # If set, formulas show notation(operands) in place of the decomposition.

    def decompose(self, *operands: Any, **_: Any) -> Node:
        """Return an equal node, built from `operands` with other ops."""
        raise NotImplementedError

    def infer_type(self, *operands: Any, **_: Any) -> TensorType:
        result = self.decompose(*operands)
        return TensorType(result.shape, result.kind)
