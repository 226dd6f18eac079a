"""A declared graph as a list of JSON records, each `[mnemonic, operands, attributes...]`, operands first."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symnet.ir import IndexMap, Loop, Node, Reduction, Shape, Size, ops, topological_sort
from symnet.serialization.container import Tensors
from symnet.serialization.formulas import FormulaWriter
from symnet.serialization.schema import get_stored_fields


class GraphWriter:
    """It stores each op's fields. The shapes and kinds of results are inferred again."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.formulas = FormulaWriter()
        self.arrays: Tensors = {}
        self._loops: dict[Loop, int] = {}
        self._draws: dict[int, int] = {}
        self._encoders: dict[Any, Callable[[Any], Any]] = {
            Reduction: lambda reduction: reduction.value,
            Loop: lambda loop: self._loops.setdefault(loop, len(self._loops)),
            Size: self.formulas.size,
            Shape: self.formulas.shape,
            IndexMap: lambda rows: [[self.formulas.size(offset), strides] for offset, strides in rows],
        }
        self.numbers = {node: number for number, node in enumerate(topological_sort(roots))}
        self.nodes = [
            [node.op.mnemonic, [self.numbers[operand] for operand in node.args], *self._encode_attributes(node.op)]
            for node in self.numbers
        ]
        self.loops = [[self.formulas.size(loop.length), loop.reverse] for loop in self._loops]

    def _encode_attributes(self, op: Any) -> Sequence[Any]:
        formulas = self.formulas
        match op:
            case ops.Const():
                return [bool(op.value) if op.kind == "bool" else formulas.constant(op.value)]
            case ops.ConstArray():
                name = f"array/{len(self.arrays)}"
                self.arrays[name] = op.values.astype(np.uint8) if op.values.dtype == bool else op.values
                return [name]
            case ops.Input() | ops.Param():
                symbol = None if op.symbol is None else formulas.symbol(op.symbol)
                common = [op.name, formulas.shape(op.shape), symbol]
                return [*common, op.kind, op.shared, formulas.key(op.columns)] if isinstance(op, ops.Input) else common
            case ops.RuntimeScalar() | ops.Elementwise():
                return [op.name]
            case ops.Uniform():
                return [self._draws.setdefault(op.draw, len(self._draws)), formulas.shape(op.shape)]
        encode = self._encoders.get
        return [
            encode(field.type, lambda value: value)(getattr(op, field.name)) for field in get_stored_fields(type(op))
        ]
