"""Ops that rearrange elements, and their transposes."""

from dataclasses import dataclass

from symnet.errors import ShapeError
from symnet.ir.node import Node, Op, require
from symnet.ir.ops.reductions import Reduction
from symnet.ir.shapes import IndexMap, Shape, Size, count_elements, get_index_spans, normalize_size
from symnet.ir.traits import Movement
from symnet.ir.types import TensorType, promote_kinds


@dataclass(frozen=True)
class Reshape(Movement, mnemonic="reshape"):
    """The same elements, in row-major order."""

    shape: Shape

    def infer_type(self, x: Node) -> TensorType:
        if count_elements(self.shape) != count_elements(x.shape):
            raise ShapeError(f"cannot reshape {x.shape} to {self.shape}")
        return TensorType(self.shape, x.kind)


@dataclass(frozen=True)
class View(Movement, mnemonic="view"):
    """result[i] = x[index_map(i)]: a slice, a transpose, a broadcast, or the windows of a convolution."""

    index_map: IndexMap
    shape: Shape

    def infer_type(self, x: Node) -> TensorType:
        return TensorType(self.shape, x.kind)

    def verify(self, x: Node) -> None:
        _verify_index_map(self.index_map, self.shape, x.shape)

    def get_sizes(self) -> tuple[Size, ...]:
        return tuple(offset for offset, _ in self.index_map)


@dataclass(frozen=True)
class ViewTranspose(Op, mnemonic="place"):
    """Zeros, then result[index_map(i)] += x[i]. Padding is one of these, and a concatenation is a sum of them."""

    index_map: IndexMap
    shape: Shape

    def infer_type(self, x: Node) -> TensorType:
        return TensorType(self.shape, promote_kinds([x.kind], "int"))

    def verify(self, x: Node) -> None:
        _verify_index_map(self.index_map, x.shape, self.shape)

    def get_sizes(self) -> tuple[Size, ...]:
        return tuple(offset for offset, _ in self.index_map)


@dataclass(frozen=True)
class Gather(Movement, mnemonic="gather"):
    """result[i, j] = x[indices[i], j], with an index operand for each of the leading axes of x that it selects from."""

    def infer_type(self, x: Node, *indices: Node) -> TensorType:
        return TensorType(indices[0].shape + x.shape[len(indices) :], x.kind)

    def verify(self, x: Node, *indices: Node) -> None:
        require(len(indices) <= len(x.shape), "a gather has more indices than axes")
        _verify_indices(indices)


@dataclass(frozen=True)
class Scatter(Op, mnemonic="scatter"):
    """Zeros (or -inf), then result[indices[i], j] += x[i, j] (or the maximum). The indexed axes have `sizes`."""

    reduction: Reduction
    sizes: Shape

    def __post_init__(self) -> None:
        require(self.reduction in (Reduction.SUM, Reduction.MAX), f"a scatter cannot combine by {self.reduction!r}")

    def infer_type(self, x: Node, *indices: Node) -> TensorType:
        shape = indices[0].shape
        if x.shape[: len(shape)] != shape:
            raise ShapeError(f"values of shape {x.shape} do not begin with their indices' shape {shape}")
        return TensorType(self.sizes + x.shape[len(shape) :], promote_kinds([x.kind], "int"))

    def verify(self, x: Node, *indices: Node) -> None:
        require(len(indices) == len(self.sizes), "a scatter does not have one index for each size")
        _verify_indices(indices)


@dataclass(frozen=True)
class Pack(Op, mnemonic="pack"):
    """The vector of its scalar operands."""

    def infer_type(self, *scalars: Node) -> TensorType:
        return TensorType((len(scalars),), promote_kinds(scalar.kind for scalar in scalars))

    def verify(self, *scalars: Node) -> None:
        require(not any(scalar.shape for scalar in scalars), "an operand of pack is not a scalar")


def get_index_operands(node: Node) -> list[tuple[Node, Size]]:
    """Return the operands that `node` uses as indices, each with the size of the axis that it indexes."""
    if isinstance(node.op, Gather):
        return list(zip(node.args[1:], node.args[0].shape))
    return list(zip(node.args[1:], node.op.sizes)) if isinstance(node.op, Scatter) else []


def _verify_index_map(index_map: IndexMap, domain: Shape, target: Shape) -> None:
    """Where sizes are symbolic, the data decides, and is checked when it is bound."""
    is_complete = len(index_map) == len(target) and all(len(strides) == len(domain) for _, strides in index_map)
    require(is_complete, "an index map does not match the ranks of its arrays")
    for (low, high), size in zip(get_index_spans(index_map, domain), target):
        for margin in (low, normalize_size(size - 1 - high)):
            require(0 in domain or not isinstance(margin, int) or margin >= 0, "an index map leaves its array")


def _verify_indices(indices: tuple[Node, ...]) -> None:
    require(all(index.kind == "int" for index in indices), "an index is not an integer")
    require(len({index.shape for index in indices}) == 1, "the indices differ in shape")
