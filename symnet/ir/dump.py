"""The IR dump: a graph as text, with one line for each node."""

from collections.abc import Sequence
from dataclasses import fields
from enum import Enum
from typing import Any

from symnet.ir import ops
from symnet.ir.node import Loop, Node
from symnet.ir.traversal import topological_sort

SHOWN_BY_TYPE = ("shape", "kind")


def dump_graph(roots: Sequence[Node]) -> str:
    """Return lines such as `%2: real[3] = reduce[reduction=sum, axes=(1,)](%1)`, and then `return` with `roots`."""
    names = {node: f"%{number}" for number, node in enumerate(topological_sort(roots))}
    loop_names: dict[Loop, str] = {}

    def format_attribute(value: Any) -> str:
        if isinstance(value, Loop):
            name = loop_names.setdefault(value, f"loop{len(loop_names)}")
            return f"{name}({value.length}{', reverse' if value.reverse else ''})"
        return str(value.value) if isinstance(value, Enum) else repr(value)

    def format_op(op: Any) -> str:
        if isinstance(op, ops.Elementwise):
            return op.name
        shown = [field for field in fields(op) if field.repr and field.name not in SHOWN_BY_TYPE]
        attributes = [
            (field.name, getattr(op, field.name)) for field in shown if getattr(op, field.name) != field.default
        ]
        text = ", ".join(f"{name}={format_attribute(value)}" for name, value in attributes)
        mnemonic = getattr(op, "mnemonic", type(op).__name__)
        return f"{mnemonic}[{text}]" if text else mnemonic

    lines = []
    for node, name in names.items():
        operands = f"({', '.join(map(names.__getitem__, node.args))})" if node.args else ""
        lines.append(f"{name}: {node.kind}{list(node.shape)} = {format_op(node.op)}{operands}")
    return "\n".join([*lines, f"return {', '.join(map(names.__getitem__, roots))}"])
