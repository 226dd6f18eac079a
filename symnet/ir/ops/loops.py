"""Loops. A loop's body is whatever depends on its counter or its carries, so nothing is passed into it."""

from dataclasses import dataclass

from symnet.errors import ShapeError
from symnet.ir.node import Loop, Node, Op, require
from symnet.ir.shapes import Shape, Size
from symnet.ir.traits import LoopResult, LoopVariable
from symnet.ir.types import Kind, TensorType, promote_kinds


@dataclass(frozen=True)
class Counter(LoopVariable, mnemonic="counter"):
    """The loop's index t. `gather(xs, counter)` reads a sequence."""

    loop: Loop

    def infer_type(self) -> TensorType:
        return TensorType((), "int")

    def get_loops(self) -> frozenset[Loop]:
        return frozenset([self.loop])


@dataclass(frozen=True)
class Carry(LoopVariable, mnemonic="carry"):
    """The loop's carry of this `index`, as step t begins."""

    loop: Loop
    index: int
    shape: Shape
    kind: Kind = "real"

    def infer_type(self) -> TensorType:
        return TensorType(self.shape, self.kind)

    def get_loops(self) -> frozenset[Loop]:
        return frozenset([self.loop])


@dataclass(frozen=True)
class Scan(Op, mnemonic="scan"):
    """A loop, whose operands are the initial value of each carry and then the next value of each.

    It has no value of its own: `Final` and `Stack` read its results.
    """

    loop: Loop

    def infer_type(self, *operands: Node) -> TensorType:
        half = len(operands) // 2
        for init_value, next_value in zip(operands[:half], operands[half:], strict=True):
            if init_value.shape != next_value.shape:
                raise ShapeError(
                    f"a carry starts with shape {init_value.shape}, but a step gives it shape {next_value.shape}"
                )
        return TensorType((), "real")

    def verify(self, *operands: Node) -> None:
        init_values = operands[: len(operands) // 2]
        require(not any(self.loop in x.loops for x in init_values), "a loop starts from a value of its own body")

    def get_loops(self, *operands: Node) -> frozenset[Loop]:
        return super().get_loops(*operands) - {self.loop}

    def get_sizes(self) -> tuple[Size, ...]:
        return (self.loop.length,)


@dataclass(frozen=True)
class Final(LoopResult, mnemonic="final"):
    """The carry of this `index` after the last step."""

    index: int

    def infer_type(self, scan: Node) -> TensorType:
        half = len(scan.args) // 2
        require(isinstance(scan.op, Scan) and 0 <= self.index < half, f"the loop has no carry {self.index}")
        init_value, next_value = scan.args[self.index], scan.args[half + self.index]
        return TensorType(init_value.shape, promote_kinds((init_value.kind, next_value.kind)))


@dataclass(frozen=True)
class Stack(LoopResult, mnemonic="stack"):
    """result[t] = x, for any x of the loop's body."""

    def infer_type(self, scan: Node, x: Node) -> TensorType:
        require(isinstance(scan.op, Scan), "operand 0 of a stack is not a loop")
        return TensorType((scan.op.loop.length, *x.shape), x.kind)

    def get_loops(self, scan: Node, x: Node) -> frozenset[Loop]:
        return super().get_loops(scan, x) - {scan.op.loop}


def get_carry_pairs(scan: Node) -> list[tuple[Node, Node]]:
    """Return the initial and the next value of each carry of `scan`."""
    half = len(scan.args) // 2
    return list(zip(scan.args[:half], scan.args[half:]))
