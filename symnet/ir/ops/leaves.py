"""Ops without operands: constants and variables."""

import hashlib
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from symnet.ir.node import Node, Op, Operand, require
from symnet.ir.shapes import Shape, Size
from symnet.ir.traits import Variable
from symnet.ir.types import Kind, TensorType

MAX_INT = 2**31 - 1  # A float32 model's kernels hold integers in 32 bits.


@dataclass(frozen=True)
class Const(Op, mnemonic="const"):
    """A scalar. It stays a sympy number, so that 1/3 and pi are exact and print as themselves."""

    value: sp.Expr = field(compare=False)
    kind: Kind
    key: Any = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # A Float's hash imports a module, which fails when the node is dropped as Python shuts down.
        object.__setattr__(self, "key", self.value._mpf_ if isinstance(self.value, sp.Float) else self.value)

    def infer_type(self) -> TensorType:
        return TensorType((), self.kind)


@lru_cache(maxsize=1024, typed=True)
def const(value: Any) -> Node[Const]:
    """Return the node of a Python, NumPy or sympy number. An integer beyond MAX_INT counts as a real."""
    if isinstance(value, bool | np.bool_) or value is sp.true or value is sp.false:
        return Const(sp.Integer(bool(value)), "bool")()
    number = sp.sympify(value, strict=True)
    return Const(number, "int" if number.is_Integer and abs(int(number)) <= MAX_INT else "real")()


def as_node(operand: Operand) -> Node:
    """Return `operand` if it is a node, and else the node of that number."""
    return operand if isinstance(operand, Node) else const(operand)


@dataclass(frozen=True)
class ConstArray(Op, mnemonic="array"):
    """A constant array of bool, int64 or float64. It is equal to any other of the same content."""

    values: np.ndarray = field(compare=False, repr=False)
    kind: Kind  # Large integers count as reals, but keep their digits in `values`.
    key: tuple = field(init=False, repr=False)

    def __post_init__(self) -> None:
        values = np.array(self.values, order="C")
        values.flags.writeable = False
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "key", (hashlib.sha256(values.data).digest(), values.shape, values.dtype.kind))

    def __reduce__(self) -> tuple[Any, ...]:
        return ConstArray, (self.values, self.kind)  # An unpickled array is writable.

    def infer_type(self) -> TensorType:
        return TensorType(self.values.shape, self.kind)


@dataclass(frozen=True)
class SizeValue(Op, mnemonic="size"):
    """A symbolic size, as a number."""

    size: Size

    def infer_type(self) -> TensorType:
        return TensorType((), "int")

    def verify(self) -> None:
        require(not isinstance(self.size, int), "a symbolic size is an integer")

    def get_sizes(self) -> tuple[Size, ...]:
        return (self.size,)


@dataclass(frozen=True)
class Iota(Op, mnemonic="iota"):
    """0, 1, ..., length - 1."""

    length: Size

    def infer_type(self) -> TensorType:
        return TensorType((self.length,), "int")


# Two inputs or parameters are the same only if they are one object, whatever their names.


@dataclass(frozen=True, eq=False)
class Input(Variable, mnemonic="input"):
    """One example's data."""

    name: str
    shape: Shape = ()
    symbol: sp.Basic | None = None  # The plain sympy symbol that it replaces, if any.
    kind: Kind = "real"
    shared: bool = False  # One value serves the whole batch.
    columns: tuple[Any, ...] | None = None  # The table's columns that make up the vector.

    def infer_type(self) -> TensorType:
        return TensorType(self.shape, self.kind)


@dataclass(frozen=True, eq=False)
class Param(Variable, mnemonic="param"):
    """A value that the model owns."""

    name: str
    shape: Shape = ()
    symbol: sp.Basic | None = None
    init: Any = field(default=None, repr=False)  # A number, an array, a name, a function (rng, shape), or None.

    def infer_type(self) -> TensorType:
        return TensorType(self.shape, "real")


@dataclass(frozen=True)
class Placeholder(Variable, mnemonic="symbol"):
    """A plain sympy symbol, until `compile` makes it an input, a parameter or a size. Also a variable of a pattern."""

    symbol: Any
    shape: Shape = ()
    kind: Kind = "real"

    @property
    def name(self) -> str:  # type: ignore[override]
        return str(getattr(self.symbol, "name", self.symbol))

    def infer_type(self) -> TensorType:
        return TensorType(self.shape, self.kind)


@dataclass(frozen=True, eq=False)
class RuntimeScalar(Variable, mnemonic="setting"):
    """A scalar that the host supplies for each step, such as the learning rate."""

    name: str
    kind: Kind = "real"

    def infer_type(self) -> TensorType:
        return TensorType((), self.kind)
