"""Sizes of axes, which are integers or sympy expressions in symbols that the data binds; shapes; and index maps."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import zip_longest
from math import prod
from typing import Any

import sympy as sp

from symnet.errors import ShapeError

type Size = Any  # An int, or a sympy expression.
type Shape = tuple[Size, ...]
# An affine map of an index i. For each axis of the array that is indexed: an offset, and a stride for each axis of i.
type IndexMap = tuple[tuple[Size, tuple[int, ...]], ...]


def normalize_size(size: Size) -> Size:
    """Return the canonical form of `size`, so that equal sizes compare equal."""
    if type(size) is int:
        return size
    size = sp.sympify(size)
    if not all(factor.is_Atom for term in sp.Add.make_args(size) for factor in sp.Mul.make_args(term)):
        size = sp.expand(size)
    return int(size) if size.is_Integer else size


def normalize_shape(shape: Iterable[Size]) -> Shape:
    return tuple(map(normalize_size, shape))


def count_elements(shape: Iterable[Size]) -> Size:
    return normalize_size(prod(shape))


def find_symbols(sizes: Iterable[Size]) -> list[sp.Symbol]:
    """Return the symbols in `sizes`, in a deterministic order."""
    symbols = {symbol for size in sizes if not isinstance(size, int) for symbol in size.free_symbols}
    return sorted(symbols, key=sp.default_sort_key)


def resolve_size(size: Size, values: Mapping[sp.Symbol, int]) -> int:
    """Return the value of `size`, given the `values` of its symbols."""
    if isinstance(size, int):
        return size
    return values[size] if size.is_Symbol else _substitute(size, tuple((s, values[s]) for s in size.free_symbols))


@lru_cache(maxsize=4096)
def _substitute(size: sp.Expr, values: tuple[tuple[sp.Symbol, int], ...]) -> int:
    return int(size.xreplace({symbol: sp.Integer(value) for symbol, value in values}))


def get_dense_strides(shape: Shape) -> Shape:
    return tuple(count_elements(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Apply NumPy's broadcasting rule. A symbolic size matches only itself and 1."""
    result = []
    for sizes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        distinct = set(sizes) - {1}
        if len(distinct) > 1:
            raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result[::-1])


def get_index_spans(index_map: IndexMap, domain: Shape) -> list[tuple[Size, Size]]:
    """Return the minimum and the maximum index along each indexed axis, as i ranges over `domain`."""
    spans = []
    for offset, strides in index_map:
        low = offset + sum(stride * (size - 1) for stride, size in zip(strides, domain) if stride < 0)
        high = offset + sum(stride * (size - 1) for stride, size in zip(strides, domain) if stride > 0)
        spans.append((normalize_size(low), normalize_size(high)))
    return spans
