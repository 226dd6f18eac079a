"""Which ops a file may hold, and which of their fields."""

from dataclasses import Field, fields
from typing import Any

from symnet.ir import Op, ops
from symnet.ir.node import OP_TYPES

# Only the compiler makes these.
UNDECLARABLE_OPS = (ops.Placeholder, ops.Pack, ops.OverflowCheck, ops.BatchReader)


def get_declarable_ops() -> dict[str, type[Op]]:
    """Return the op types that a file may hold, by mnemonic."""
    return {mnemonic: op_type for mnemonic, op_type in OP_TYPES.items() if not issubclass(op_type, UNDECLARABLE_OPS)}


def get_stored_fields(op_type: Any) -> list[Field]:
    """Return the fields that a record holds, in order: the positional ones."""
    return [field for field in fields(op_type) if field.init and not field.kw_only]
