"""Which part of an array a formula is about.

Each axis has an entry. A sympy expression fixes the axis; a Span leaves it whole, to be written in matrix notation.
With every axis fixed a formula is in index notation, which can say anything. Axes of size 1 are fixed at 0.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import sympy as sp

from symnet.ir import Shape, Size
from symnet.ir.shapes import count_elements, get_dense_strides, normalize_size
from symnet.printing.forms import Operation, Over

ROWS, COLUMNS = 0, 1


class Unfit(Exception):
    """Matrix notation cannot say this; the caller tries again with more axes fixed."""


class Span(NamedTuple):
    slot: int  # The direction on the page that it runs in: ROWS (downwards), COLUMNS, or higher for a tensor.
    length: Size
    start: Size = 0


type Entry = Span | sp.Expr
type Index = tuple[Entry, ...]


def slots_of(index: Iterable[Entry]) -> tuple[int, ...]:
    return tuple(entry.slot for entry in index if isinstance(entry, Span))


def natural(shape: Shape, fixed: Sequence[sp.Expr] = ()) -> Index:
    """The index that fixes the leading axes and leaves the rest as they lie: a vector is a column."""
    entries: list[Entry] = []
    given = list(fixed)
    for axis, size in enumerate(shape):
        slot = axis if len(shape) == 2 and not fixed else len(slots_of(entries))
        entries.append(sp.S.Zero if size == 1 else given.pop(0) if given else Span(slot, size))
    return tuple(entries)


def turned(index: Index) -> Index:
    """The same part, with rows and columns exchanged."""
    return tuple(e._replace(slot=1 - e.slot) if isinstance(e, Span) else e for e in index)


def broadcast(index: Index, shape: Shape) -> Index:
    """The part of an operand that a map's part reads."""
    return tuple(sp.S.Zero if size == 1 else e for e, size in zip(index[len(index) - len(shape) :], shape))


def is_whole(entry: Entry, size: Size) -> bool:
    return isinstance(entry, Span) and entry.length == size


def affine(offset: Size, coefficients: Sequence[Size], index: Index) -> Entry:
    """offset + Σ coefficient × entry. It is a slice if just one entry is a Span, with coefficient 1."""
    terms = [(c, entry) for c, entry in zip(coefficients, index) if c != 0]
    spans = [(c, entry) for c, entry in terms if isinstance(entry, Span)]
    start = sp.Add(offset, *(c * entry for c, entry in terms if not isinstance(entry, Span)))
    if not spans:
        return start
    if len(spans) > 1 or spans[0][0] != 1:
        raise Unfit
    return spans[0][1]._replace(start=start + spans[0][1].start)


def reshaped(index: Index, shape: Shape, source: Shape) -> Index:
    """The part of the source that a part of its reshaping is."""
    entries: list[Entry] = [sp.S.Zero] * len(source)
    for ours, theirs in _matching_axes(shape, source):
        flat = affine(0, get_dense_strides(tuple(shape[k] for k in ours)), tuple(index[k] for k in ours))
        if isinstance(flat, Span) and len(ours) > 1 and len(slots_of(index)) == 1:
            raise Unfit  # A slice is worth its clutter only as a block of a matrix.
        if len(theirs) == 1:
            entries[theirs[0]] = flat
        elif isinstance(flat, Span):
            raise Unfit
        else:
            for axis, stride in zip(theirs, get_dense_strides(tuple(source[k] for k in theirs))):
                entries[axis] = _digit(flat, stride, None if axis == theirs[0] else source[axis])
    return tuple(entries)


def merges_axes(shape: Shape, source: Shape) -> bool:
    return any(len(theirs) > 1 for _, theirs in _matching_axes(shape, source))


def regroups(shape: Shape, source: Shape) -> bool:
    return [size for size in shape if size != 1] != [size for size in source if size != 1]


def _matching_axes(shape: Shape, source: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in both shapes."""
    ends = {count_elements(source[: k + 1]): k for k in range(len(source))}
    runs, ours, begin = [], [], 0
    for k in (k for k, size in enumerate(shape) if size != 1):
        ours.append(k)
        if (end := ends.get(count_elements(shape[: k + 1]))) is not None:
            runs.append((ours, [axis for axis in range(begin, end + 1) if source[axis] != 1]))
            ours, begin = [], end + 1
    return [*runs, (ours, [axis for axis in range(begin, len(source)) if source[axis] != 1])] if ours else runs


def _digit(flat: sp.Expr, stride: Size, size: Size | None) -> sp.Expr:
    if flat.is_Integer and isinstance(stride, int) and not isinstance(size, sp.Basic):
        return flat // stride if size is None else flat // stride % size
    quotient = flat if stride == 1 else Operation.of("floor", Over(flat, sp.S(stride)))
    return quotient if size is None else Operation.of("mod", quotient, size)


def within(position: sp.Expr, size: Size, extents: Mapping[sp.Symbol, Size]) -> list[sp.Expr]:
    """What must be asked for the position to lie on an axis, given how far each index runs."""
    terms = position.as_coefficients_dict()
    low = position.xreplace({i: 0 if terms[i] > 0 else extents[i] - 1 for i in terms if i in extents})
    high = position.xreplace({i: extents[i] - 1 if terms[i] > 0 else 0 for i in terms if i in extents})
    above, below = (isinstance(margin := normalize_size(m), int) and margin >= 0 for m in (low, size - 1 - high))
    shift = sp.Add(*(c * term for term, c in terms.items() if term not in extents))
    subject, first, stop = position - shift, -shift, size - shift
    if not subject:
        subject, first, stop = position, 0, size
    if above or below:
        return (
            []
            if above and below
            else [Operation.of("lt", subject, stop) if above else Operation.of("ge", subject, first)]
        )
    return [Operation.of("between", first, subject, stop)]
