"""An ONNX graph under construction: its nodes, constants and names, and the arithmetic of sizes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from symnet.errors import SymnetError
from symnet.extras import require
from symnet.ir import Kind, Size

onnx = require("onnx", "onnx")

SIZE_OPERATORS = {sp.Add: "Add", sp.Mul: "Mul", sp.Max: "Max", sp.Min: "Min", sp.Mod: "Mod"}


class Value(NamedTuple):
    name: str
    kind: Kind


class Protos:
    """`taken` are the names of the inputs and outputs, which no name made here may equal."""

    def __init__(self, dtype: str, taken: Iterable[str]) -> None:
        self.types = {"bool": np.dtype(bool), "int": np.dtype(np.int64), "real": np.dtype(dtype)}
        self.taken, self.numbers = set(taken), itertools.count()
        self.nodes: list[Any] = []  # Of the graph that is being written: the main one, or a loop's body.
        self.main = self.nodes
        self.constants: dict[tuple, Value] = {}
        self.arrays: dict[str, np.ndarray] = {}  # The constants' values, by name.
        self.used: set[str] = set()
        self.sizes: dict[Size, Value] = {}  # Scalars, each computed once, in the main graph.
        self.vectors: dict[tuple, Value] = {}

    def fresh(self, kind: Kind) -> Value:
        return Value(next(name for k in self.numbers if (name := f"v{k}") not in self.taken), kind)

    def element(self, kind: Kind) -> int:
        return onnx.helper.np_dtype_to_tensor_dtype(self.types[kind])

    def info(self, value: Value, shape: Sequence[int | str | None] | None) -> Any:
        return onnx.helper.make_tensor_value_info(value.name, self.element(value.kind), shape)

    def add(self, op: str, inputs: Iterable[Value], outputs: Iterable[Value], **attributes: Any) -> None:
        self.nodes.append(onnx.helper.make_node(op, [x.name for x in inputs], [y.name for y in outputs], **attributes))

    def op(self, op: str, *inputs: Value, kind: Kind | None = None, **attributes: Any) -> Value:
        """One node. Its result is of its first input's kind, unless told."""
        result = self.fresh(kind or inputs[0].kind)
        self.add(op, inputs, [result], **attributes)
        return result

    def cast(self, value: Value, kind: Kind) -> Value:
        if value.kind == kind:
            return value
        if value.name in self.arrays:
            return self.constant(self.arrays[value.name], kind)
        return self.op("Cast", value, kind=kind, to=self.element(kind))

    def constant(self, values: Any, kind: Kind = "int") -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(values).astype(self.types[kind])
        key = (kind, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = self.fresh(kind)
            self.arrays[self.constants[key].name] = array
        return self.constants[key]

    def needed(self, nodes: list[Any], outputs: Iterable[Any]) -> list[Any]:
        """The nodes that these outputs need. A loop's body is asked first, and so claims what it takes from outside."""
        self.used.update(output.name for output in outputs)
        kept = []
        for node in reversed(nodes):
            if not self.used.isdisjoint(node.output):
                self.used.update(node.input)
                kept.append(node)
        return kept[::-1]

    def main_graph(self, inputs: list[Any], outputs: list[Any]) -> Any:
        nodes = self.needed(self.main, outputs)
        arrays = [onnx.numpy_helper.from_array(x, name) for name, x in self.arrays.items() if name in self.used]
        return onnx.helper.make_graph(nodes, "symnet", inputs, outputs, arrays)

    @contextmanager
    def writing_to(self, nodes: list[Any]) -> Iterator[list[Any]]:
        outer, self.nodes = self.nodes, nodes
        yield nodes
        self.nodes = outer

    def floor_divide(self, x: Value, y: Value) -> Value:
        """Div alone rounds integers towards 0."""
        quotient = self.op("Div", x, y)
        remainder = self.op("Sub", x, self.op("Mul", quotient, y))
        is_floor = self.op("Equal", remainder, self.op("Mod", x, y), kind="bool")
        return self.op("Sub", quotient, self.cast(self.op("Not", is_floor), "int"))

    def size(self, size: Size) -> Value:
        if isinstance(size, int | sp.Integer):
            return self.constant(int(size))
        if size not in self.sizes:
            with self.writing_to(self.main):
                self.sizes[size] = self._computed(size)
        return self.sizes[size]

    def _computed(self, size: sp.Expr) -> Value:
        """In integers alone: a fraction is put over one denominator."""
        if isinstance(size, sp.ceiling):
            return self.op("Neg", self.size(sp.floor(-size.args[0], evaluate=False)))
        top, bottom = (size.args[0] if isinstance(size, sp.floor) else size).as_numer_denom()
        if bottom != 1 or isinstance(size, sp.floor):
            return self.floor_divide(self.size(top), self.size(bottom))
        if isinstance(size, sp.Pow) and size.exp.is_Integer:
            return self.op("Mul", self.size(size.base), self.size(size.base ** (size.exp - 1)))
        if size.func not in SIZE_OPERATORS:
            raise SymnetError(f"ONNX export cannot compute the size {size}")
        return reduce(lambda x, y: self.op(SIZE_OPERATORS[size.func], x, y), map(self.size, size.args))

    def vector(self, sizes: Iterable[Size]) -> Value:
        sizes = tuple(sizes)
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        if sizes not in self.vectors:
            with self.writing_to(self.main):
                parts = [self.op("Unsqueeze", self.size(size), self.constant([0])) for size in sizes]
                self.vectors[sizes] = self.op("Concat", *parts, axis=0)
        return self.vectors[sizes]

    def reshaped(self, x: Value, old: Sequence[Size] | None, new: Sequence[Size]) -> Value:
        if old is not None and tuple(old) == tuple(new):
            return x
        return self.op("Reshape", x, self.vector(new), allowzero=1)

    def transposed(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def filled(self, value: float, kind: Kind, shape: Sequence[Size]) -> Value:
        return self.op("Expand", self.constant(value, kind), self.vector(shape))
