"""Indices and arrays. What a load or a store becomes (scalar, vector, masked, gathered) follows from its index."""

from dataclasses import dataclass, replace
from typing import Any

from symnet.codegen.assembly import current
from symnet.codegen.vector import Value, Variable, Vec, alike, constant, numbers, where

NO_FAULT, OVERFLOW_FAULT = -1, -2  # Any other fault code is the size of an axis that an index has missed.


def offset(x: Value) -> Vec:
    """As a 64-bit integer, the type of all sizes and addresses."""
    return x.to("i64") if isinstance(x, Vec) else constant(x, "i64")


def _is(x: Value, number: int) -> bool:
    return not isinstance(x, Vec) and x == number


def plus(a: Value, b: Value) -> Value:
    return b if _is(a, 0) else a if _is(b, 0) else a + b


def times(a: Value, b: Value) -> Value:
    return 0 if _is(a, 0) or _is(b, 0) else b if _is(a, 1) else a if _is(b, 1) else a * b


@dataclass(frozen=True)
class Index:
    """base + shift + step * lane + jumps[lane]. The shift is kept apart, to end up in an instruction's displacement."""

    base: Value = 0
    shift: int = 0
    step: Value = 0
    jumps: Value = 0  # As narrow as they were loaded, until arithmetic might overflow that.
    cell: Value = 0  # For a loop's own index: its place in the tile.

    def __add__(self, other: Index | Value) -> Index:
        other = as_index(other)
        both = isinstance(self.jumps, Vec) and isinstance(other.jumps, Vec)
        jumps = offset(self.jumps) + offset(other.jumps) if both else plus(self.jumps, other.jumps)
        return Index(plus(self.base, other.base), self.shift + other.shift, plus(self.step, other.step), jumps)

    def __sub__(self, shift: int) -> Index:
        return self + -shift

    def __mul__(self, factor: Value) -> Index:
        base, shift = (plus(self.base, self.shift), 0) if isinstance(factor, Vec) else (self.base, self.shift * factor)
        jumps = 0 if _is(self.jumps, 0) else times(offset(self.jumps), factor)
        return Index(times(base, factor), shift, times(self.step, factor), jumps)

    __radd__, __rmul__ = __add__, __mul__

    def across(self, element: str) -> Value:
        """The part that differs from lane to lane."""
        jumps, lanes = self.jumps.to(element) if isinstance(self.jumps, Vec) else 0, range(current().lanes)
        if isinstance(self.step, Vec):
            return plus(jumps, numbers(lanes, element) * self.step.to(element))
        return plus(jumps, numbers([self.step * lane for lane in lanes], element)) if self.step else jumps


def as_index(x: Index | Value) -> Index:
    if isinstance(x, Vec):
        return Index(jumps=x) if x.lanes else Index(base=offset(x))
    return x if isinstance(x, Index) else Index(shift=x)


def position(x: Index | Value) -> Vec:
    """An index as a number to compute with."""
    index, element = as_index(x), current().module.whole
    return plus(offset(plus(index.base, index.shift)).to(element), index.across(element))


@dataclass(frozen=True)
class Pointer:
    """An address. Adding to it counts in words."""

    name: str
    element: str

    def __add__(self, words: Value) -> Pointer:
        if _is(words, 0):
            return self
        return replace(self, name=current().compute(f"getelementptr {self.element}, ptr {self.name}, {offset(words)}"))

    def load(self, lanes: int = 0) -> Vec:
        result = Vec("", self.element, lanes)
        result.name = current().load(f"load {result.type}, ptr {self.name}, align {result.bits // 8}")
        return result

    def store(self, x: Vec) -> None:
        current().store(f"store {x}, ptr {self.name}, align {x.bits // 8}")


def pointer(address: Vec, element: str | None = None) -> Pointer:
    return Pointer(current().compute(f"inttoptr {address} to ptr"), element or current().module.real)


class Array:
    """A kernel's parameter. A whole vector may be read where only part is wanted, unless it is `exact`."""

    is_real, exact = True, False

    def __init__(self, name: str) -> None:
        module = current().module
        self.start = Pointer(name, module.real if self.is_real else module.whole)
        self.vector = Vec("", self.start.element, current().lanes)

    def __getitem__(self, where_: Index | Value) -> Vec:
        index = as_index(where_)
        if isinstance(index.jumps, Vec) and _is(index.step, 0):
            return self.looked_up(index)
        if not _is(index.jumps, 0) or not (_is(index.step, 0) or _is(index.step, 1)):
            return self.masked("gather", index)
        if _is(index.step, 0):
            return self.address(index).load()
        return self.contiguous(index)

    def __setitem__(self, where_: Index | Value, value: Value) -> None:
        index = as_index(where_)
        x = value.to(self.start.element) if isinstance(value, Vec) else constant(value, self.start.element)
        if _is(index.jumps, 0) and _is(index.step, 0):
            self.address(index).store(x)
        elif not (_is(index.jumps, 0) and _is(index.step, 1)):
            self.masked("scatter", index, x)
        elif current().mask is None:
            self.address(index).store(x.spread(self.vector.lanes))
        elif _masks_are_free():
            self.masked("store", index, x)
        else:
            with current().branch((~(partial := (~current().mask).any())).name):
                self.address(index).store(x.spread(self.vector.lanes))
            with current().branch((partial & current().mask.any()).name):
                self.store_tail(index, x.spread(self.vector.lanes))

    def store_tail(self, index: Index, x: Vec) -> None:
        """A masked store takes some CPUs 20 cycles. A known number of lanes goes as a few shorter vectors."""
        tail = current().tail
        if tail is None:
            return self.masked("store", index, x)
        for size in (1 << k for k in range(tail.bit_length()) if tail >> k & 1):
            first = tail - tail % (2 * size)
            (self.address(index) + first).store(x.shuffle(range(first, first + size)))

    def address(self, index: Index) -> Pointer:
        return self.start + index.base + index.shift

    def contiguous(self, index: Index) -> Vec:
        if self.exact and current().mask is not None:
            return self.masked("load", index)
        return self.address(index).load(self.vector.lanes)

    def looked_up(self, index: Index) -> Vec:
        """Indices are often consecutive, such as rows that are not shuffled, and then one load does."""
        first, result = index.jumps.lane(0), Variable(constant(0, self.start.element, self.vector.lanes))
        apart = (index.jumps != numbers(range(self.vector.lanes), first.element) + first).any()
        with current().branch(apart.name):
            result.set(self.masked("gather", index))
        with current().branch((~apart).name):
            result.set(self.contiguous(Index(plus(index.base, offset(first)), index.shift, 1)))
        return result.get()

    def masked(self, operation: str, index: Index, value: Vec | None = None, mask: Vec | None = None) -> Any:
        """An access to the lanes of a mask, which is the loop's own unless one is given."""
        function, address = current(), self.address(index).name
        if mask is None:
            mask = function.mask if function.mask is not None else constant(1, "i1", self.vector.lanes)
        vector = Vec("", self.start.element, mask.lanes)
        pointers, suffix = "ptr", "p0"
        if operation in ("gather", "scatter"):
            address = function.compute(f"getelementptr {vector.element}, ptr {address}, {index.across('i64')}")
            pointers, suffix = f"<{vector.lanes} x ptr>", f"v{vector.lanes}p0"
        name = f"llvm.masked.{operation}.{vector.suffix}.{suffix}"
        place = [(f"{pointers} align {vector.bits // 8}", address), (mask.type, mask.name)]
        if value is not None:
            return function.store(function.call("void", name, (vector.type, value.spread(vector.lanes).name), *place))
        call = function.call(vector.type, name, *place, (vector.type, "zeroinitializer"))
        return Vec(function.load(call), vector.element, vector.lanes)

    def prefetch(self, where_: Index | Value, to_write: bool = False) -> None:
        """Start to fetch an element that will be needed soon. Any address is allowed."""
        index = as_index(where_)
        hints = [("i32", str(int(to_write))), ("i32", "2"), ("i32", "1")]  # Into the second cache, as data.
        for shift in range(0, 1 if _is(index.step, 0) else self.vector.lanes, 512 // self.vector.bits):
            address = self.address(index + shift).name
            current().lines.append(current().call("void", "llvm.prefetch.p0", ("ptr", address), *hints))


class Reals(Array):
    pass


class Integers(Array):
    is_real = False


class RealData(Array):
    exact = True


class IntegerData(Array):
    is_real, exact = False, True


def _masks_are_free() -> bool:
    return "avx512f" in current().module.features


def checked(index: Vec, bound: Value, fault: Pointer) -> Index:
    """An index that is safe to use. One out of range becomes 0, and the bound is recorded, to be reported."""
    index, limit = (
        alike(offset(index), offset(bound)) if not index.lanes else alike(index, offset(bound).to(index.element))
    )
    wrong = (index < 0) | (index >= limit)
    _record_fault(wrong, offset(bound), fault)
    return as_index(where(wrong, 0, index))


def check_overflow(value: Vec, is_valid: Vec, fault: Pointer) -> Vec:
    """Return `value`, and record an overflow unless `is_valid` holds in every lane that has an element."""
    _record_fault(~is_valid, offset(OVERFLOW_FAULT), fault)
    return value


def _record_fault(failed: Vec, code: Vec, fault: Pointer) -> None:
    failed = failed & current().mask if failed.lanes and current().mask is not None else failed
    with current().branch(failed.any().name, rare=True):
        replace(fault, element="i64").store(code)
