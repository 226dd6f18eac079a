"""Binding symbolic sizes to the shapes of the data."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from symnet.errors import DataError
from symnet.ir import Node, Size
from symnet.ir.shapes import normalize_size, resolve_size

type Extent = Any  # An int, or an int64 array with one for each row.


def bind_sizes(arrays: Mapping[Node, Any], given: Mapping[sp.Symbol, int]) -> dict[sp.Symbol, Extent]:
    """The value of each symbol in the inputs' shapes. All inputs must agree on it, row by row."""
    sizes: dict[sp.Symbol, Extent] = dict(given)
    sources = dict.fromkeys(given, "the data's own entry")
    axes = [
        (leaf.op.name, size, _extent(array, axis - len(leaf.shape)))
        for leaf, array in arrays.items()
        for axis, size in enumerate(leaf.shape)
        if not isinstance(size, int)
    ]
    for name, size, extent in sorted(axes, key=lambda axis: (len(axis[1].free_symbols), not axis[1].is_Symbol)):
        unknown = [symbol for symbol in size.free_symbols if symbol not in sizes]
        if unknown:
            sizes[unknown[0]] = extent if size.is_Symbol else _solved(name, size, unknown, extent, sizes)
            sources[unknown[0]] = f"input {name!r}"
        expected = extent_of(size, sizes)
        source = " and ".join(sorted({sources[symbol] for symbol in size.free_symbols}))
        if np.ndim(expected) and np.ndim(extent) and len(expected) != len(extent):
            raise DataError(f"input {name!r} has {len(extent)} rows, but {source} has {len(expected)}")
        if np.any(differs := expected != extent):
            row = int(np.argmax(differs))
            where = f" in row {row}" if np.ndim(differs) else ""
            raise DataError(
                f"the size {size} is {at_row(extent, row)} for input {name!r}{where}, "
                f"but {at_row(expected, row)} for {source}"
            )
    return sizes


def at_row(extent: Extent, row: int) -> int:
    return int(extent[row]) if isinstance(extent, np.ndarray) else extent


def extent_of(size: Size, sizes: Mapping[sp.Symbol, Extent]) -> Extent:
    if isinstance(size, int) or size.is_Symbol:
        return sizes.get(size, size)
    symbols = list(size.free_symbols)
    if not any(isinstance(sizes[symbol], np.ndarray) for symbol in symbols):
        return resolve_size(size, sizes)
    columns = np.stack(np.broadcast_arrays(*(sizes[symbol] for symbol in symbols)), axis=1)
    distinct, inverse = np.unique(columns, axis=0, return_inverse=True)
    return np.array([resolve_size(size, dict(zip(symbols, row))) for row in distinct.tolist()], np.int64)[inverse]


def _extent(array: Any, axis: int) -> Extent:
    if not isinstance(array, list):
        return array.shape[axis]
    extents = np.array([row.shape[axis] for row in array], np.int64)
    return extents if np.any(extents != extents[0]) else int(extents[0])


def _solved(name: str, size: Size, unknown: list[sp.Symbol], extent: Extent, sizes: Mapping) -> Extent:
    """The symbol's value, where an axis is declared as, say, 2n + 1. The caller checks that it fits."""
    line = _line(size, unknown[0]) if len(unknown) == 1 else None
    if line is None:
        missing = ", ".join(sorted(map(str, unknown)))
        raise DataError(
            f"input {name!r} has an axis of size {size}, which does not tell {missing}: give it in the data"
        )
    slope, offset = (extent_of(part, sizes) for part in line)
    solution = np.maximum((extent - offset) // np.maximum(slope, 1), 0)
    return solution if solution.ndim else int(solution)


@lru_cache(maxsize=256)
def _line(size: sp.Expr, symbol: sp.Symbol) -> tuple[Size, Size] | None:
    """The slope and offset of a size that is linear in the symbol."""
    offset, term = size.as_independent(symbol, as_Add=True)
    slope = sp.expand(term / symbol)
    return None if slope.has(symbol) else (normalize_size(slope), normalize_size(offset))
