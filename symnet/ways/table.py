"""The contrast as a table, for a terminal or a notebook."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from html import escape
from typing import Any

from symnet.model.names import UnknownNameError, listing
from symnet.ways.results import Row


def _scaled(value: float, units: dict[str, float]) -> str:
    """Three digits, in the largest unit that leaves a number of 1 or more."""
    unit = next((unit for unit, size in reversed(units.items()) if value >= 0.9995 * size), next(iter(units)))
    return f"{float(f'{value / units[unit]:.3g}'):g} {unit}".strip()


def _seconds(value: float) -> str:
    return _scaled(value, {"µs": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "days": 86400})


def _count(value: float) -> str:
    return _scaled(value, {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15})


def _bytes(value: float) -> str:
    return _scaled(value, {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9})


def _error(value: float) -> str:
    return "not finite" if math.isnan(value) else f"{value:.1e}" if value else "0"


def _calls(value: float) -> str:
    return "never" if value == math.inf else f"{value:,} call{'s' * (value != 1)}"


# For each field of a Row: its heading, and how it is written.
COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "error": ("error", _error),
    "setup": ("set-up", _seconds),
    "time": ("per gradient", _seconds),
    "operations": ("operations", _count),
    "memory": ("peak memory", _bytes),
    "payoff": ("static wins after", _calls),
}


def is_estimate(row: Row, column: str) -> bool:
    return row.estimated and column not in ("error", "setup")


def cell(row: Row, column: str) -> str:
    value = getattr(row, column)
    if value is None:
        return "stopped" if row.stopped and column == "error" else "–"
    return "~" * is_estimate(row, column) + COLUMNS[column][1](value)


@dataclass(repr=False)
class Contrast:
    """A Row for each method. Index it by position, or by a method's name."""

    rows: list[Row]
    reference: str | None  # The arithmetic that errors are measured against; None if there is no reference.
    parameters: int
    data_rows: list[int]  # Of each group of loss terms.
    dtype: str
    reference_stopped: str = ""  # Why there is none.

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: int | str) -> Row:
        if not isinstance(key, str):
            return self.rows[key]
        for row in self.rows:
            if key in (row.method, row.label):
                return row
        raise UnknownNameError(f"{key!r} is not among {listing(row.label for row in self.rows)}")

    @property
    def title(self) -> str:
        rows = " + ".join(f"{count:,}" for count in self.data_rows)
        parameters = f"{self.parameters:,} parameter{'s' * (self.parameters != 1)}"
        return f"The gradient by {parameters}, on {rows} row{'s' * (rows != '1')}, in {self.dtype}"

    @property
    def notes(self) -> list[str]:
        notes = [
            f"Errors are relative to the gradient's largest element, against {self.reference}."
            if self.reference
            else f"No error is known, as the reference {self.reference_stopped}."
        ]
        if any(row.method.startswith("static") for row in self.rows):
            notes.append("Static graphs run as kernels, compiled here with no cache. The other methods run on NumPy.")
        if any(row.estimated for row in self.rows):
            notes.append("~ marks an estimate, from the part that was done.")
        return notes + [f"{row.label}: {row.stopped}." for row in self.rows if row.stopped]

    def _cells(self) -> list[list[str]]:
        headings = ["method", *(heading for heading, _ in COLUMNS.values())]
        return [headings, *([row.label, *(cell(row, column) for column in COLUMNS)] for row in self.rows)]

    def __repr__(self) -> str:
        cells = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*cells))
        lines = ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells]
        return "\n".join([self.title, "", lines[0], "─" * len(lines[0]), *lines[1:], "", *self.notes])

    def _repr_html_(self) -> str:
        def line(tag: str, texts: list[str]) -> str:
            sides = ["left"] + ["right"] * len(COLUMNS)
            cells = (f'<{tag} style="text-align:{s}">{escape(text)}</{tag}>' for s, text in zip(sides, texts))
            return f"<tr>{''.join(cells)}</tr>"

        headings, *rows = self._cells()
        return (
            f"<table><caption>{escape(self.title)}</caption><thead>{line('th', headings)}</thead>"
            f"<tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
            f"<p><small>{'<br>'.join(map(escape, self.notes))}</small></p>"
        )

    def plot(self) -> Any:
        """A matplotlib figure: a panel for each column, and the total time against the number of calls."""
        from symnet.ways.plotting import plot  # It draws with this module's cells.

        return plot(self)
