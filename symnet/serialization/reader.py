"""Records back into nodes. Kernels trust their graph, so each node is verified before the next is read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy as sp

from symnet.errors import FormatError, SymnetError, VerificationError
from symnet.ir import FUNCTIONS, IndexMap, Kind, Loop, Node, Op, Reduction, Shape, Size, build, fn, ops
from symnet.ir.types import KINDS
from symnet.ir.verify import verify_loops, verify_operands
from symnet.serialization.container import Tensors
from symnet.serialization.fields import entry, items, one_of, require, typed, whole
from symnet.serialization.formulas import FormulaReader, checked_shape
from symnet.serialization.schema import get_declarable_ops, get_stored_fields

RUNTIME_SCALARS = {node.op.name: node.op for node in (ops.PRNG_KEY, ops.IS_TRAINING)}
# These two spell out a random draw, and only `lower` writes them.
DECLARABLE_FUNCTIONS = {name: op for name, op in FUNCTIONS.items() if op not in (fn.mix, fn.unit)}
ARRAY_TYPES = {"uint8": np.bool_, "int64": np.int64, "float64": np.float64}
# What a malformed record makes a constructor, or sympy, raise.
MALFORMED = (SymnetError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError, sp.SympifyError)


class GraphReader:
    def __init__(self, formulas: FormulaReader, tensors: Tensors, loops: Any, records: Any) -> None:
        self.formulas, self.tensors = formulas, tensors
        pairs = [items(loop, 2) for loop in typed(loops, list)]
        self.loops = [Loop(formulas.size(length), typed(reverse, bool)) for length, reverse in pairs]
        self._op_types = get_declarable_ops()
        self._field_decoders: dict[Any, Callable[[Any], Any]] = {
            bool: lambda value: typed(value, bool),
            int: lambda value: whole(value, 0, ops.MAX_INT),
            float: lambda value: typed(value, float),
            str: lambda value: typed(value, str),
            tuple[int, ...]: lambda values: tuple(whole(value, 0, ops.MAX_INT) for value in typed(values, list)),
            Kind: lambda value: one_of(value, KINDS),
            Reduction: lambda value: Reduction(one_of(value, [reduction.value for reduction in Reduction])),
            Loop: lambda number: entry(self.loops, number),
            Size: formulas.size,
            Shape: formulas.shape,
            IndexMap: self._decode_index_map,
        }
        self._op_decoders: dict[type[Op], Callable[..., Op]] = {
            ops.Const: lambda value: build.const(value if type(value) is bool else formulas.constant(value)).op,
            ops.ConstArray: self._decode_array,
            ops.Input: self._decode_input,
            ops.Param: self._decode_param,
            ops.RuntimeScalar: lambda name: RUNTIME_SCALARS[one_of(name, RUNTIME_SCALARS)],
            ops.Elementwise: lambda name: DECLARABLE_FUNCTIONS[one_of(name, DECLARABLE_FUNCTIONS)],
            # A negative number keeps it apart from every draw that this process declares.
            ops.Uniform: lambda draw, shape: ops.Uniform(-1 - whole(draw), formulas.shape(shape)),
        }
        self.nodes: list[Node] = []
        for number, record in enumerate(typed(records, list)):
            try:
                self.nodes.append(self._read_node(*typed(record, list)))
            except MALFORMED as error:
                raise FormatError(f"node {number}: {error}") from None
        try:
            verify_loops(self.nodes)
        except VerificationError as error:
            raise FormatError(str(error)) from None

    def root(self, number: Any) -> Node:
        node = entry(self.nodes, number)
        require(not isinstance(node.op, ops.Scan) and not node.loops, f"node {number} has no value outside its loop")
        return node

    def _read_node(self, mnemonic: Any, operand_numbers: Any, *attributes: Any) -> Node:
        op = self._decode_op(self._op_types[one_of(mnemonic, self._op_types)], attributes)
        operands = [entry(self.nodes, number) for number in typed(operand_numbers, list)]
        verify_operands(op, operands)
        if isinstance(op, ops.Uniform):
            are_counters = all(isinstance(operand.op, ops.Counter) for operand in operands[1:])
            require(operands[0] is ops.PRNG_KEY and are_counters, "a draw takes the key, then counters")
        node = op(*operands)
        checked_shape(node.shape)
        return node

    def _decode_op(self, op_type: type[Op], attributes: Sequence[Any]) -> Op:
        if op_type in self._op_decoders:
            return self._op_decoders[op_type](*attributes)
        fields = get_stored_fields(op_type)
        require(
            len(attributes) == len(fields), f"{op_type.mnemonic} has {len(fields)} attributes, got {len(attributes)}"
        )
        return op_type(*(self._field_decoders[field.type](value) for field, value in zip(fields, attributes)))

    def _decode_array(self, name: Any) -> Op:
        values = self.tensors.pop(one_of(name, self.tensors))
        return build.array(values.astype(ARRAY_TYPES[one_of(values.dtype.name, ARRAY_TYPES)], copy=False)).op

    def _decode_input(self, name: Any, shape: Any, symbol: Any, kind: Any, shared: Any, columns: Any) -> Op:
        shape = self.formulas.shape(shape)
        if columns is not None:
            columns = self.formulas.key(typed(columns, list))
            require(shape == (len(columns),), "an input's columns do not make its shape")
        symbol = self._decode_symbol(symbol, typed(name, str), shape)
        return ops.Input(name, shape, symbol, one_of(kind, KINDS), typed(shared, bool), columns)

    def _decode_param(self, name: Any, shape: Any, symbol: Any) -> Op:
        shape = self.formulas.shape(shape)
        return ops.Param(name, shape, self._decode_symbol(symbol, typed(name, str), shape))

    def _decode_symbol(self, number: Any, name: str, shape: Shape) -> sp.Basic | None:
        if number is None:
            return None
        symbol = entry(self.formulas.symbols, number)
        require((symbol.name, getattr(symbol, "shape", ())) == (name, shape), f"{name!r} stands for another symbol")
        return symbol

    def _decode_index_map(self, rows: Any) -> IndexMap:
        index_map = []
        for row in typed(rows, list):
            offset, strides = items(row, 2)
            strides = tuple(whole(stride, -ops.MAX_INT, ops.MAX_INT) for stride in typed(strides, list))
            index_map.append((self.formulas.size(offset, -ops.MAX_INT), strides))
        return tuple(index_map)
