"""The type of a node's value: its shape, and the kind of its elements."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from symnet.ir.shapes import Shape

type Kind = Literal["bool", "int", "real"]
KINDS: tuple[Kind, ...] = ("bool", "int", "real")  # Each converts implicitly to those after it.


class TensorType(NamedTuple):
    shape: Shape
    kind: Kind


def promote_kinds(kinds: Iterable[Kind], minimum: Kind = "bool") -> Kind:
    """Return the narrowest kind that holds all of `kinds`, and is at least `minimum`."""
    present = {minimum, *kinds}
    return "real" if "real" in present else "int" if "int" in present else "bool"
