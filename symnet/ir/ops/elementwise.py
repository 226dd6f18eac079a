"""Elementwise ops. Each scalar function is one instance, and one row of a table in `functions/`."""

import inspect
import keyword
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from symnet.errors import VerificationError
from symnet.ir.node import Node, Op, Operand, fn
from symnet.ir.ops.leaves import as_node
from symnet.ir.shapes import broadcast_shapes
from symnet.ir.types import Kind, TensorType, promote_kinds

FUNCTIONS: dict[str, Elementwise] = {}  # By the name that saved files use.


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Op, mnemonic="map"):
    """A scalar function of broadcast operands. `vector_math` has a routine for each without a `definition`."""

    formula: Callable[..., Any]  # Its meaning over the reals, in sympy.
    derivatives: Callable[..., tuple[Operand, ...]] | None = None  # Stable partial derivatives; None if all are 0.
    array_function: Callable[..., Any] | None = None  # On arrays: (array namespace, operands...).
    definition: Callable[..., Node] | None = None  # In other functions, instead of an array and a vector routine.
    result: Kind | Literal["number", "same"] = "real"  # "same" is the widest operand's kind; "number" is at least int.
    is_costly: bool = True  # Many instructions: worth storing rather than computing again.
    domain: tuple[tuple[float, float], ...] = ()  # Where tests draw each operand. The default is (-4, 4).
    check_operands: Callable[..., None] | None = None  # Raises VerificationError.
    name: str = ""  # Set by `register_functions`.

    def __call__(self, *operands: Operand) -> Node[Elementwise]:
        return Node(self, tuple(map(as_node, operands)))

    def __repr__(self) -> str:
        return f"fn.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return get_function, (self.name,)

    @cached_property
    def arity(self) -> int:
        parameters = inspect.signature(self.derivatives or self.formula).parameters.values()
        required = sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
        return required or 2  # sympy's And and Or take any number.

    def infer_type(self, *operands: Node) -> TensorType:
        shapes = {operand.shape for operand in operands if operand.shape}
        shape = broadcast_shapes(*(x.shape for x in operands)) if len(shapes) > 1 else next(iter(shapes), ())
        if self.result != "number" and self.result != "same":
            return TensorType(shape, self.result)
        values = operands[1:] if self is fn.where else operands
        return TensorType(shape, promote_kinds((x.kind for x in values), "int" if self.result == "number" else "bool"))

    def verify(self, *operands: Node) -> None:
        if len(operands) != self.arity:
            raise VerificationError(f"{self.name} has the wrong number of operands: {len(operands)}, not {self.arity}")
        if self.check_operands:
            self.check_operands(*operands)

    def get_operand_kinds(self, node: Node) -> list[Kind]:
        """Return the kind that each operand of `node` is converted to before the function is applied."""
        if self is fn.where:
            return ["bool", node.kind, node.kind]
        if self is fn.unit:
            return ["int"]
        if self in (fn.and_, fn.or_, fn.not_):
            return ["bool"] * len(node.args)
        return [promote_kinds((x.kind for x in (node, *node.args)), "int")] * len(node.args)


def register_functions(table: Mapping[str, Elementwise]) -> None:
    """Name each function of `table` by its key, and add it to FUNCTIONS and to `fn`."""
    for name, function in table.items():
        object.__setattr__(function, "name", name)
        FUNCTIONS[name] = function
        setattr(fn, f"{name}_" if keyword.iskeyword(name) else name, function)


def get_function(name: str) -> Elementwise:
    """Return the function that saved files call `name`."""
    return FUNCTIONS[name]
