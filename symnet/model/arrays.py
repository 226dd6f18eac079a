"""From any container of numbers to an array that a kernel can read, with no copy where none is needed."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from datetime import date, datetime
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import sympy as sp

from symnet.errors import DataError
from symnet.model.frames import Frame, has_uniform_dtype, is_frame, is_series, read_series
from symnet.runtime.memory import check_room

BLOCK = 1 << 17  # Elements. A check goes block by block, so that its temporaries stay in the cache.
MAX_EXACT_INTEGER = 2**53  # float64 rounds integers from here on.

_NUMPY_REALS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]}
REAL_TYPES = frozenset({bool, int, float, Decimal, *_NUMPY_REALS})
SCALAR_TYPES = REAL_TYPES | {str, bytes, type(None), date, datetime}  # The common ones, for a quick test by type.

_reads_nulls_as_nan = ContextVar("reads_nulls_as_nan", default=False)


class BadValue(Exception):
    """An element that cannot be used. Whoever knows the array's name and rows turns this into a DataError."""

    def __init__(self, problem: str, index: tuple[int, ...] = (), below: int = 0) -> None:
        self.problem, self.index = problem, tuple(map(int, index))
        self.below = below  # How many axes the bad thing itself has.

    def error(self, name: str, batched: bool, start: int = 0) -> DataError:
        return DataError(f"input {name!r}{position(self.index, batched, start)} has {self.problem}")


def position(index: tuple[int, ...], batched: bool, start: int = 0) -> str:
    """Such as ", row 3, element [1, 2],"."""
    parts = [f"row {start + index[0]}"] if batched and index else []
    if rest := index[len(parts) :]:
        parts.append(f"element {list(rest)}")
    return "".join(f", {part}" for part in parts) + "," * bool(parts)


def numeric(value: Any) -> np.ndarray:
    """The value as an array of booleans, integers or floats. Anything else in it is refused."""
    if type(value) is not np.ndarray:
        value = _unwrapped(value)
    if value.dtype.kind in "biuf":
        return value
    if value.dtype.kind == "c":
        raise BadValue("a complex number", find_first(value.imag != 0) if value.size else ())
    if np.can_cast(value.dtype, np.float32):  # Such as bfloat16.
        return value.astype(np.float32)
    if value.dtype.kind in "mM":
        raise BadValue("a date or a duration, which is not a number", (0,) * value.ndim)
    return _from_objects(value.astype(object, copy=False))


def read_nulls_as_nan() -> AbstractContextManager:
    """Return a context in which `numeric` converts None, nulls and masked values to NaN."""
    return _reads_nulls_as_nan.set(True)


def _unwrapped(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple):
        return _from_list(value)
    if type(value) in SCALAR_TYPES:
        return np.asarray(value)
    if hasattr(value, "detach"):  # A PyTorch tensor.
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
        return value.resolve_conj().resolve_neg().numpy()
    if hasattr(value, "toarray"):  # A sparse matrix.
        return value.toarray()
    if is_frame(value):
        return np.asarray(value) if has_uniform_dtype(value) else _from_frame(Frame(value))
    if is_series(value):
        return read_series(value)
    if _is_masked(value):
        if _reads_nulls_as_nan.get() and value.dtype.kind in "biuf":
            return np.where(value.mask, np.nan, value.data)
        raise BadValue("a masked value", find_first(value.mask))
    return value if isinstance(value, np.memmap) else np.asarray(value)


def _from_frame(frame: Frame) -> np.ndarray:
    """Each column is converted alone: a library's own conversion would round integers and turn dates into numbers."""
    columns = []
    for number, label in enumerate(frame.labels):
        try:
            columns.append(numeric(frame.get_column(number)))
        except BadValue as bad:
            index = (*bad.index[:1], number, *bad.index[1:])
            raise BadValue(f"{bad.problem} in column {label!r}", index, bad.below) from None
        if columns[-1].shape != columns[0].shape:
            raise BadValue(f"shape {columns[-1].shape} in column {label!r}, where the first has {columns[0].shape}")
    return stack_columns(columns) if columns else np.empty((0, 0))


def _from_list(items: list | tuple) -> np.ndarray:
    is_plain = not items or isinstance(items[0], int | float | np.number | list | tuple)
    if is_plain and (array := _plain_list(items)) is not None:
        return array
    if SCALAR_TYPES.issuperset(map(type, items)):
        return _from_objects(np.fromiter(items, object))
    rows = each_row(items, numeric)
    for k, row in enumerate(rows):
        if row.shape != rows[0].shape:
            raise BadValue(f"shape {row.shape}, where the first has shape {rows[0].shape}", (k,), rows[0].ndim)
    return stack_rows(rows)


def stack_rows(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Stack arrays of one shape. Where NumPy would round large integers to floats, the result is int64 if all fit."""
    stacked = np.array(rows)
    is_promoted = stacked.dtype.kind == "f" and any(dtype.kind in "iu" for dtype in {row.dtype for row in rows})
    if is_promoted and _may_be_rounded_integers(stacked) and all(row.max().item() < 2**63 for row in rows):
        return np.stack(rows, dtype=np.int64, casting="unsafe")
    return stacked


def stack_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    stacked = stack_rows(columns)
    return stacked.swapaxes(0, 1) if stacked.ndim > 1 else stacked


def _may_be_rounded_integers(floats: np.ndarray) -> bool:
    """Whether all values are whole and in the range of int64, and some are too large to be exact."""
    largest = float(np.abs(floats).max(initial=0))
    return MAX_EXACT_INTEGER <= largest <= 2**63 and bool(np.all(np.floor(floats) == floats))


def is_object_vector(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1


def count_axes(value: Any) -> int:
    """The number of axes that `value` has as an array, judging by its first elements."""
    if type(value) is np.ndarray and not value.dtype.hasobject and not value.dtype.names:
        return value.ndim
    if type(value) in SCALAR_TYPES:
        return 0
    if isinstance(value, list | tuple) or is_object_vector(value):
        return 1 + count_axes(value[0]) if len(value) else 1
    if isinstance(value, Mapping):  # The columns of an input.
        return 1 + max(map(count_axes, value.values()), default=0)
    if is_frame(value):
        return 2
    if is_series(value):
        return count_axes(read_series(value))
    return np.ndim(value) + bool(getattr(getattr(value, "dtype", None), "names", None))


def each_row(rows: Any, function: Callable[..., Any], *args: Any) -> list[Any]:
    results = []
    for row, item in enumerate(rows):
        try:
            results.append(function(item, *args))
        except BadValue as bad:
            raise BadValue(bad.problem, (row, *bad.index), bad.below) from None
    return results


def _plain_list(items: list | tuple) -> np.ndarray | None:
    """The fast path for nested lists of plain numbers. It declines where NumPy may have changed a value."""
    try:
        array = np.array(items)
    except ValueError, TypeError, RuntimeError:
        return None
    if array.dtype.kind != "f":
        return array if array.dtype.kind in "biu" else None
    largest = float(np.abs(array).max(initial=0))
    if largest < MAX_EXACT_INTEGER:
        return array
    is_suspect = np.isnan(largest) or _may_be_rounded_integers(array)  # NumPy reads a masked element as NaN.
    return None if is_suspect else array


def _is_masked(value: Any) -> bool:
    return isinstance(value, np.ndarray) and hasattr(value, "mask") and bool(np.any(value.mask))


def _is_null(item: Any) -> bool:
    return item is None or type(item).__name__ == "NAType"


def _from_objects(objects: np.ndarray) -> np.ndarray:
    if _reads_nulls_as_nan.get():
        is_null = np.fromiter(map(_is_null, objects.flat), bool).reshape(objects.shape)
        objects = np.where(is_null, np.nan, objects)
    if not REAL_TYPES.issuperset(map(type, objects.flat)):
        if objects.ndim == 1 and any(isinstance(item, np.ndarray | list | tuple) for item in objects):
            return _from_list(list(objects))
        _require_real_numbers(objects)
    try:
        floats = objects.astype(np.float64)
    except OverflowError:
        is_too_large = np.frompyfunc(lambda item: sys.float_info.max < abs(item) < math.inf, 1, 1)
        raise BadValue("a number too large for float64", find_first(is_too_large(objects))) from None
    if _may_be_rounded_integers(floats) and all(-(2**63) <= int(item) < 2**63 for item in objects.flat):
        return np.fromiter(map(int, objects.flat), np.int64).reshape(objects.shape)
    return floats


def _require_real_numbers(objects: np.ndarray) -> None:
    for index, item in np.ndenumerate(objects):
        if isinstance(item, Real | Decimal | np.bool_) or (isinstance(item, sp.Expr) and _is_real(item)):
            continue
        if _is_null(item):
            raise BadValue(f"a missing value ({item})", index)
        what = "text" if isinstance(item, str | bytes) else "something that is not a real number"
        raise BadValue(f"{what} ({item!r:.40})", index)


def _is_real(number: sp.Expr) -> bool:
    return bool(number.is_number and number.is_extended_real)


def is_ready(array: np.ndarray, storage: np.dtype) -> bool:
    return array.dtype == storage and array.flags.c_contiguous and array.flags.aligned


def converted(array: np.ndarray, kind: str, storage: np.dtype) -> np.ndarray:
    """The array as a kernel stores values of this kind. A value that would not survive is refused."""
    needs_copy = not is_ready(array, storage)
    if needs_copy:
        check_room(array.size, storage, "a copy of the data")
    if kind == "bool" and array.dtype.kind != "b":
        refuse(array, lambda block: (block != 0) & (block != 1), "which is neither true nor false")
    if not needs_copy:
        return np.asarray(array)
    if kind == "int" and not np.can_cast(array.dtype, storage):
        _require_integers(array, storage)
    try:
        return _cast(array, storage)
    except FloatingPointError:
        with np.errstate(all="ignore"):
            refuse(
                array, lambda block: np.isinf(block.astype(storage)) & np.isfinite(block), f"too large for {storage}"
            )
        raise


@np.errstate(over="raise", under="ignore", invalid="ignore")
def _cast(array: np.ndarray, storage: np.dtype) -> np.ndarray:
    return np.array(array, storage, order="C")


def _require_integers(array: np.ndarray, storage: np.dtype) -> None:
    if array.dtype.kind == "f":
        refuse(array, lambda block: np.floor(block) != block, "which is not a whole number")
    limit = 2 ** (8 * storage.itemsize - 1) - 1
    if array.size and not -limit <= array.min().item() <= array.max().item() <= limit:
        refuse(array, lambda block: np.abs(block.astype(np.float64)) >= limit + 1, f"too large for {storage}")


def refuse(array: np.ndarray, is_bad: Callable[[np.ndarray], np.ndarray], why: str) -> None:
    """Raise BadValue at the first element for which the test holds."""
    for start, block in blocks(array):
        if (bad := is_bad(block)).any():
            index = find_first(bad)
            raise BadValue(f"{block[index]}, {why}", (start + index[0], *index[1:])[: array.ndim])


def all_finite(array: np.ndarray) -> bool:
    return all(np.isfinite(block).all() for _, block in blocks(array))


def blocks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Slices along the first axis, each with its start."""
    array = np.atleast_1d(array)
    rows = max(1, BLOCK * len(array) // max(1, array.size))
    for start in range(0, len(array), rows):
        yield start, array[start : start + rows]


def find_first(flags: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(flags), np.shape(flags))))
