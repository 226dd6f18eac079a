"""Checked access to JSON that nobody vouches for."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from symnet.errors import FormatError

LARGEST_COUNT = 2**53


def require(holds: Any, problem: str) -> None:
    if not holds:
        raise FormatError(problem)


def typed[T](value: Any, kind: type[T]) -> T:
    """The type must be exact: `true` is not a number here."""
    if type(value) is not kind:
        raise FormatError(f"expected {kind.__name__}, not {reprlib.repr(value)}")
    return value


def whole(value: Any, least: int = 0, most: int = LARGEST_COUNT) -> int:
    if not least <= typed(value, int) <= most:
        raise FormatError(f"{reprlib.repr(value)} is not between {least} and {most}")
    return value


def one_of(value: Any, choices: Any) -> Any:
    if typed(value, str) not in choices:
        raise FormatError(f"{reprlib.repr(value)} is not known here")
    return value


def entry[T](table: Sequence[T], number: Any) -> T:
    return table[whole(number, 0, len(table) - 1)]


def items(value: Any, length: int) -> list[Any]:
    if len(typed(value, list)) != length:
        raise FormatError(f"expected {length} items, not {reprlib.repr(value)}")
    return value


def fields(value: Any, *names: str) -> list[Any]:
    """The values of an object that has these keys and no others."""
    record: Mapping[str, Any] = typed(value, dict)
    if record.keys() != set(names):
        raise FormatError(f"expected the fields {', '.join(names)}, not {reprlib.repr(list(record))}")
    return [record[name] for name in names]
