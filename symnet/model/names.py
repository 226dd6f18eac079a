"""Everything in a model is known by its name, so a declaration, a symbol and a string are all keys for it."""

from collections.abc import Iterator, Mapping
from typing import Any

import sympy as sp

from symnet.errors import SymnetError
from symnet.frontend import Tensor
from symnet.ir import Node, ops


class UnknownNameError(SymnetError, KeyError):
    """A name that the model does not have."""

    __str__ = SymnetError.__str__  # KeyError's would put the message in quotes.


def name_of(key: Any) -> Any:
    """The name of an input, a parameter, a definition or a symbol. Any other key is its own name."""
    if isinstance(key, Tensor):
        key = key.node
    if isinstance(key, Node):
        return key.op.name if isinstance(key.op, ops.Input | ops.Param | ops.Placeholder | ops.Label) else key
    return key.name if isinstance(key, sp.Symbol | sp.MatrixSymbol) else key


def listing(names: Any, most: int = 12) -> str:
    names = list(names)
    return ", ".join([*map(repr, names[:most]), *["..."] * (len(names) > most)]) or "none"


class ByName[Value](Mapping[Any, Value]):
    """A mapping from a parameter, or its name. It iterates over names."""

    def __init__(self, entries: dict[str, Value]) -> None:
        self._entries = entries

    def __getitem__(self, key: Any) -> Value:
        name = name_of(key)
        if name not in self._entries:
            raise UnknownNameError(f"{name!r} is not among {listing(self._entries)}")
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))
