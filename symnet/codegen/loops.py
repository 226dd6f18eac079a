"""The loops of a kernel. The body of a `for` over one of these runs once, in Python, and writes the loop's body."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from symnet.codegen.arrays import Array, Index, Pointer, offset, plus, times
from symnet.codegen.assembly import current
from symnet.codegen.vector import Value, Variable, Vec, constant, intrinsic, numbers, where
from symnet.codegen.vector_math import maximum


def least(a: Value, b: Value) -> Value:
    return intrinsic("smin", a, b) if isinstance(a, Vec) or isinstance(b, Vec) else min(a, b)


def greatest(a: Value, b: Value) -> Value:
    return intrinsic("smax", a, b) if isinstance(a, Vec) or isinstance(b, Vec) else max(a, b)


def quotient(a: Value, b: Value) -> Value:
    """Rounded down, for a divisor that is positive."""
    if not isinstance(a, Vec) and not isinstance(b, Vec):
        return a // b
    return a / b - (a / b * b > a).to("i64")


def counting(start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
    if not isinstance(start, Vec) and not isinstance(stop, Vec) and stop - start <= step:
        yield from range(start, stop, step)
        return
    with current().loop(offset(start).name, offset(stop).name, step) as counter:
        yield Vec(counter, "i64")


def share_of(number: Value, thread: Value, threads: Value) -> tuple[Value, Value]:
    return offset(number) * thread / threads, offset(number) * (thread + 1) / threads


@dataclass(frozen=True)
class Tile:
    """`size` iterations of an axis that are held in registers together, each of `width` elements."""

    start: Value
    size: int
    width: int
    extent: Value
    ragged: bool  # It may reach past the end of the axis.
    done: Value = 0  # The last tile may instead overlap the one before, which did this many of its iterations.

    @property
    def first(self) -> Index:
        return self.index(0)

    def index(self, cell: Value) -> Index:
        shift, base = (
            (0, plus(self.start, times(cell, self.width))) if isinstance(cell, Vec) else (cell * self.width, self.start)
        )
        if not isinstance(base, Vec):
            shift, base = shift + base, 0
        return Index(base, shift, int(self.width > 1), cell=cell)

    @contextmanager
    def masking(self, index: Index) -> Iterator[None]:
        function = current()
        before = function.mask, function.tail
        if self.width > 1:
            left = offset(least(self.extent - plus(index.base, index.shift), self.width))  # So it fits 32 bits.
            function.mask = numbers(range(self.width), "i32") < left.to("i32") if self.ragged else None
            function.tail = None if isinstance(self.extent, Vec) else self.extent % self.width
        yield
        function.mask, function.tail = before


def tiles(
    extent: Value, size: int = 1, vector: bool = False, padded: bool = False, share: Any = None
) -> Iterator[Tile]:
    """Cover an axis, or with share=(thread, threads) this thread's part of it. A padded axis has room to overrun."""
    width = current().lanes if vector else 1
    step, fixed = size * width, not isinstance(extent, Vec)
    ragged = not padded and step > 1 and not (fixed and extent % step == 0)
    begin, end = 0, extent
    if share is not None:
        begin, end = (bound * step for bound in share_of(quotient(extent + (step - 1), step), *share))
    for start in counting(begin, end, step):
        if ragged and fixed and not vector and extent > size:
            moved = least(start, extent - size)
            yield Tile(moved, size, width, extent, False, start - moved)
        else:
            yield Tile(start, size, width, extent, ragged)


def unrolled(tile: Tile) -> Iterator[Index]:
    """Each iteration of a tile, as code of its own. Rows past the end repeat the last."""
    for cell in range(tile.size):
        index = tile.index(cell)
        if tile.ragged and tile.width == 1 and cell:
            index = Index(least(offset(plus(index.base, index.shift)), tile.extent - 1), cell=cell)
        with tile.masking(index):
            yield index


def fresh(tile: Tile) -> Iterator[Index]:
    """Each iteration of a tile that is new and within the axis, as code of its own."""
    for cell in range(tile.size):
        index, guard = tile.index(cell), None
        if tile.ragged and tile.width == 1 and cell:
            guard = offset(plus(index.base, index.shift)) < tile.extent
        elif isinstance(tile.done, Vec) and cell < -tile.extent % tile.size:
            guard = tile.done == 0
        with nullcontext() if guard is None else current().branch(guard.name), tile.masking(index):
            yield index


def cells(tile: Tile) -> Iterator[Index]:
    """As `fresh`, but a loop."""
    end = (
        least(tile.size, quotient(tile.extent - tile.start + (tile.width - 1), tile.width))
        if tile.ragged
        else tile.size
    )
    for cell in counting(tile.done, end):
        with tile.masking(index := tile.index(cell)):
            yield index


def loop(extent: Value, **how: Any) -> Iterator[Index]:
    for tile in tiles(extent, **how):
        yield from unrolled(tile)


def by_target(extent: Value, targets: Array, first: Value, bound: Value, share: Any) -> Iterator[Index]:
    """Each i for which targets[first + i] is in this thread's part of 0, ..., bound - 1. One out of range counts as 0.

    They keep their order, so a sum has the same bits on any number of threads. A branch for each would be mispredicted,
    so they are read off the bits of a word.
    """
    function, (low, high) = current(), (end.to(targets.start.element) for end in share_of(bound, *share))
    for start in counting(0, extent, 64):
        within = numbers(range(64), "i32") < least(offset(extent - start), 64).to("i32")
        index = targets.masked("load", Index(plus(first, start)), mask=within)
        index = where((index < 0) | (index >= offset(bound).to(index.element)), 0, index)
        bits = Vec(function.compute(f"bitcast {within & (index >= low) & (index < high)} to i64"), "i64")
        left = Variable(bits)
        for _ in counting(0, intrinsic("ctpop", bits)):
            below = (left.get() - 1) & ~left.get()
            left.set(left.get() & (left.get() - 1))
            yield Index(intrinsic("ctpop", below) + start)


def peeled(extent: int) -> Iterator[Index]:
    """A vector loop whose last, partial turn is code of its own, so that the others need no mask."""
    whole = extent - extent % (lanes := current().lanes)
    yield from loop(whole, vector=True)
    yield from unrolled(Tile(whole, 1, lanes, extent, ragged=True))


class Sum:
    """A running total for each iteration of some tiles: `total[i, j] += x`.

    With `lanes`, each is a vector. `masked` is for a sum along the vector axis itself.
    """

    def __init__(self, kind: Callable[[Value], Vec], *over: Tile, lanes: bool = False, masked: bool = False) -> None:
        self.empty = kind(self.nothing(kind(0))).spread(current().lanes if lanes else 0)
        self.sizes, self.masked = [tile.size for tile in over], masked
        self.totals = {cell: Variable(self.empty) for cell in product(*map(range, self.sizes))}
        self.spilled: Pointer | None = None

    @staticmethod
    def nothing(like: Vec) -> float:
        return 0

    @staticmethod
    def combine(a: Vec, b: Vec) -> Vec:
        return a + b

    def __getitem__(self, at: Index | tuple[Index, ...]) -> Vec:
        cell = _cell(at)
        if self.spilled is None:
            return self.totals[cell].get()
        place: Value = 0
        for k, size in zip(cell, self.sizes):
            place = plus(times(place, size), k)
        return (self.spilled + times(place, self.empty.lanes or 1)).load(self.empty.lanes)

    def __setitem__(self, at: Index | tuple[Index, ...], value: Vec) -> None:
        mask = current().mask
        if self.masked and mask is not None:  # Spare lanes add nothing, even if they hold NaN.
            value = where(mask, value, self[at])
        self.totals[_cell(at)].set(value)

    def spill(self) -> None:
        """Move the totals to the stack, so that what follows can be a short loop and not a long one written out."""
        self.spilled = Pointer(current().slot(f"[{prod(self.sizes)} x {self.empty.type}]"), self.empty.element)
        for place, total in enumerate(self.totals.values()):
            (self.spilled + place * (self.empty.lanes or 1)).store(total.get())

    def across_lanes(self, at: Index | tuple[Index, ...]) -> Vec:
        x, mask = self[at], current().mask
        x = x if mask is None else where(mask, x, self.empty)
        while x.lanes > 1:
            half = x.lanes // 2
            x = self.combine(x.shuffle(range(half)), x.shuffle(range(half, x.lanes)))
        return x.lane(0)


class Largest(Sum):
    @staticmethod
    def nothing(like: Vec) -> float:
        return float("-inf") if like.is_real else -(2 ** (like.bits - 1))

    @staticmethod
    def combine(a: Vec, b: Vec) -> Vec:
        return maximum(a, b)


def _cell(at: Index | tuple[Index, ...]) -> tuple[Value, ...]:
    return tuple(index.cell for index in (at if isinstance(at, tuple) else (at,)))


def transpose(
    along: Tile, down: Tile, read: Callable[[Index, Index], Vec], target: Array, write: Callable[[Index, Index], Index]
) -> None:
    """Copy a square that is read in vectors along one axis and written in vectors down the other."""
    lanes = current().lanes

    def rows(tile: Tile) -> list[Index]:
        number = lanes if isinstance(tile.extent, Vec) else min(lanes, tile.extent)
        clamped = tile.ragged and (isinstance(tile.extent, Vec) or tile.extent > lanes)
        return list(unrolled(Tile(tile.start, number, 1, tile.extent, clamped)))

    lines = rows(down)
    square = [read(i, j) for i in unrolled(along) for j in lines]
    square += [constant(0, square[0].element, lanes)] * (lanes - len(square))
    for size in (2**k for k in range(lanes.bit_length() - 1)):  # Swap ever larger blocks across the diagonal.
        low = [k - size + lanes if k & size else k for k in range(lanes)]
        square = [square[j & ~size].shuffle([k + (j & size) for k in low], square[j | size]) for j in range(lanes)]
    lines = rows(along)
    for j in unrolled(down):
        for i, vector in reversed(list(zip(lines, square))):  # Backwards, so the last row's own value lands last.
            target[write(i, j)] = vector
