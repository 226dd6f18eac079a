"""LEGACY: the string interface to ops, for code that has not been converted. Delete this file with its last use."""

from dataclasses import dataclass
from typing import Any

from symnet.ir import ops
from symnet.ir.node import OP_TYPES, Node, Op
from symnet.ir.ops.elementwise import FUNCTIONS
from symnet.ir.types import TensorType


@dataclass(frozen=True)
class LegacyOp(Op):
    tag: str
    attr: Any
    shape: Any
    kind: Any

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(self.shape, self.kind)


def apply(name: str, *operands: Any) -> Node:
    return FUNCTIONS[name](*operands)


def make_node(op: str, args: tuple, attr: Any, shape: Any, kind: Any) -> Node:
    if op == "view":
        return ops.View(attr, shape)(*args)
    if op == "check":
        return ops.OverflowCheck()(*args)
    if op == "array":
        return ops.ConstArray(attr.values, kind)()
    if op == "const":
        return ops.Const(attr, kind)()
    if op == "carry":
        return ops.Carry(attr[0], attr[1], shape, kind)()
    assert op == "reduce" or op not in OP_TYPES, op
    return Node(LegacyOp(op, attr, shape, kind), args)


def get_legacy_op(node: Node) -> str:
    op = node.op
    return op.tag if isinstance(op, LegacyOp) else getattr(op, "mnemonic", type(op).__name__)


ATTRIBUTES: dict[type, Any] = {
    LegacyOp: lambda op: op.attr,
    ops.Const: lambda op: op.value,
    ops.Placeholder: lambda op: op.symbol,
    ops.SizeValue: lambda op: op.size,
    ops.Uniform: lambda op: op.draw,
    ops.Elementwise: lambda op: op.name,
    ops.Contract: lambda op: (op.left_axes, op.right_axes, op.result_axes),
    ops.Reduce: lambda op: (op.reduction.value, op.axes),
    ops.View: lambda op: op.index_map,
    ops.ViewTranspose: lambda op: op.index_map,
    ops.Scatter: lambda op: op.reduction.value,
    ops.Counter: lambda op: op.loop,
    ops.Carry: lambda op: (op.loop, op.index),
    ops.Scan: lambda op: op.loop,
    ops.Final: lambda op: op.index,
    ops.BatchMean: lambda op: op.group,
    ops.BatchOutput: lambda op: op.group,
}


def get_legacy_attr(node: Node) -> Any:
    op = node.op
    if type(op) in ATTRIBUTES:
        return ATTRIBUTES[type(op)](op)
    return op if isinstance(op, ops.Variable | ops.Label | ops.ConstArray) else None


Node.legacy_op = property(get_legacy_op)  # type: ignore[assignment]
Node.legacy_attr = property(get_legacy_attr)  # type: ignore[assignment]
