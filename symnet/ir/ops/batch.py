"""Ops that see all rows of a batch. Inputs with equally many rows form a numbered group."""

from dataclasses import dataclass

from symnet.ir.node import Node
from symnet.ir.traits import BatchReader
from symnet.ir.types import TensorType


@dataclass(frozen=True)
class BatchMean(BatchReader, mnemonic="mean"):
    """The average of x over the rows."""

    group: int = 0

    def infer_type(self, x: Node) -> TensorType:
        return TensorType(x.shape, "real")


@dataclass(frozen=True)
class BatchOutput(BatchReader, mnemonic="rows"):
    """x for every row. It can only be a program's output."""

    group: int = 0

    def infer_type(self, x: Node) -> TensorType:
        return TensorType(x.shape, x.kind)
