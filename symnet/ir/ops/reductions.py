"""Ops that combine elements: reductions and contractions."""

from dataclasses import dataclass
from enum import Enum

from symnet.errors import ShapeError
from symnet.ir.node import Node, Op, require
from symnet.ir.shapes import Size
from symnet.ir.types import TensorType, promote_kinds


class Reduction(Enum):
    SUM = "sum"
    MAX = "max"
    LOGSUMEXP = "logsumexp"


@dataclass(frozen=True)
class Reduce(Op, mnemonic="reduce"):
    """Combines the elements along `axes`, which are dropped."""

    reduction: Reduction
    axes: tuple[int, ...]

    def __post_init__(self) -> None:
        require(isinstance(self.reduction, Reduction), f"expected a Reduction, got {self.reduction!r}")

    def infer_type(self, x: Node) -> TensorType:
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in self.axes)
        return TensorType(shape, "real" if self.reduction is Reduction.LOGSUMEXP else promote_kinds([x.kind], "int"))

    def verify(self, x: Node) -> None:
        require(bool(self.axes), "a reduction has no axes")
        require(list(self.axes) == sorted(set(self.axes)), "a reduction names an axis twice, or out of order")
        require(all(0 <= axis < len(x.shape) for axis in self.axes), "a reduction's axis does not exist")


@dataclass(frozen=True)
class Contract(Op, mnemonic="contract"):
    """An einsum of two operands. Each axis is labeled by a number: first those of the result, in order."""

    left_axes: tuple[int, ...]
    right_axes: tuple[int, ...]
    result_axes: tuple[int, ...]

    @property
    def operand_axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.left_axes, self.right_axes

    def get_extents(self, left: Node, right: Node) -> dict[int, Size]:
        """Return the size of each axis label."""
        extents: dict[int, Size] = {}
        for axis, size in zip(self.left_axes + self.right_axes, left.shape + right.shape, strict=True):
            if extents.setdefault(axis, size) != size:
                raise ShapeError(f"shapes {left.shape} and {right.shape} do not fit: {extents[axis]} is not {size}")
        return extents

    def infer_type(self, left: Node, right: Node) -> TensorType:
        extents = self.get_extents(left, right)
        return TensorType(tuple(map(extents.get, self.result_axes)), promote_kinds((left.kind, right.kind), "int"))

    def verify(self, left: Node, right: Node) -> None:
        groups = (*self.operand_axes, self.result_axes)
        require(all(len(set(axes)) == len(axes) for axes in groups), "a contraction names an axis twice")
        require(len(self.left_axes) == len(left.shape), "a contraction's axes do not match its operands")
        is_known = set(self.result_axes) <= {*self.left_axes, *self.right_axes}
        require(is_known, "a contraction's result has an axis that no operand has")
        labels = list(dict.fromkeys(self.result_axes + self.left_axes + self.right_axes))
        require(labels == list(range(len(labels))), "a contraction's axes are not numbered in order")
        is_shared = [sum(label in axes for axes in groups) >= 2 for label in labels]
        require(all(is_shared), "a contraction sums over an axis that only one operand has")
