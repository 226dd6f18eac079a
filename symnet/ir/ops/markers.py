"""Ops that mark a value for a later pass, or for a check when the graph runs."""

from dataclasses import dataclass, field
from typing import Literal

from symnet.ir.node import Node, Op, require
from symnet.ir.ops.leaves import Const, ConstArray
from symnet.ir.types import TensorType


@dataclass(frozen=True)
class Label(Op, mnemonic="named"):
    """x, under a name. The adjoint of z is dL/dz, and the derivative of a = f(z) is f'(z).

    It marks where a printed formula stops. Kernels are compiled from a graph without labels: see `debug_info.py`.
    """

    name: str
    role: Literal["value", "adjoint", "slope"] = field(default="value", kw_only=True)

    def infer_type(self, x: Node) -> TensorType:
        return TensorType(x.shape, x.kind)


@dataclass(frozen=True)
class Derivative(Op, mnemonic="derivative"):
    """dy/dx, of shape y.shape + x.shape. `autodiff` expands it."""

    def infer_type(self, y: Node, x: Node) -> TensorType:
        return TensorType(y.shape + x.shape, "real")

    def verify(self, y: Node, x: Node) -> None:
        require(not isinstance(x.op, Const | ConstArray), "a derivative is with respect to a constant")


@dataclass(frozen=True)
class OverflowCheck(Op, mnemonic="check"):
    """x, and an integer overflow error unless the second operand holds everywhere."""

    def infer_type(self, x: Node, is_valid: Node) -> TensorType:
        return TensorType(x.shape, x.kind)
