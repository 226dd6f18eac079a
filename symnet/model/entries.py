"""From a table's entry to the numbers of one input or size, in a shape that fits its declaration."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from symnet.errors import DataError
from symnet.ir import Node
from symnet.model.arrays import (
    BadValue,
    converted,
    count_axes,
    each_row,
    is_object_vector,
    numeric,
    read_nulls_as_nan,
    refuse,
    stack_rows,
)
from symnet.model.labels import AxisLabels, find_axis_labels
from symnet.model.table import RecordTable, Table


class Entry(NamedTuple):
    """What the data has for one input."""

    array: np.ndarray | list[np.ndarray]  # A list of its rows if they differ in shape.
    pandas_index: Any  # Or None, or a list with the index of each row.
    axis_labels: Sequence[AxisLabels]
    null_error: DataError | None = None  # Set if nulls were read as NaN. It names the first.


def read_input(leaf: Node, table: Table) -> Entry:
    """Read the entry for `leaf`. Only after an error is it searched for nulls, so other data does not pay for that."""
    try:
        return _read_entry(leaf, table)
    except DataError as error:
        with read_nulls_as_nan(), suppress(DataError):
            return _read_entry(leaf, table)._replace(null_error=error)
        raise


def _read_entry(leaf: Node, table: Table) -> Entry:
    is_batch = isinstance(table, RecordTable)
    value = None
    try:
        value, index = table.read_entry(leaf)
        rows = value
        if is_batch and leaf.op.shared and all(row is value[0] or np.array_equal(row, value[0]) for row in value):
            value = value[0]
            is_batch = False
        if _is_list(value) and _has_symbolic_size(leaf) and (is_batch or _is_list_of_rows(value, leaf)):
            return Entry(_read_ragged(value, leaf), index, _find_labels(leaf, rows, None))
        array = numeric(value)
    except BadValue as bad:
        is_batch = is_batch or len(bad.index) + bad.below != len(leaf.shape) or _is_list_of_rows(value, leaf)
        raise bad.error(leaf.op.name, is_batch) from None
    if is_batch or not _fits(array.shape, leaf):
        _require_batch_shape(array, leaf, is_batch)
    return Entry(array, index, _find_labels(leaf, rows, index if array.ndim == len(leaf.shape) else None))


def _find_labels(leaf: Node, value: Any, index: Any) -> Sequence[AxisLabels]:
    return find_axis_labels(leaf, value, index) if leaf.shape and not leaf.op.columns else ()


def read_size(symbol: sp.Symbol, table: Table) -> int | np.ndarray:
    """The entry for a symbolic size: one integer, or a vector with one for each row."""
    requirement = f"{symbol} is a size, so its entry in the data must be an integer >= 0, or one for each row"
    try:
        sizes = converted(numeric(table[symbol.name]), "int", np.dtype(np.int64))
        refuse(sizes, lambda block: block < 0, "which is negative")
    except BadValue as bad:
        subject = f"row {bad.index[0]}" if bad.index else "it"
        raise DataError(f"{requirement}, but {subject} has {bad.problem}") from None
    if sizes.ndim > 1 or not sizes.size:
        raise DataError(f"{requirement}, but it has shape {sizes.shape}")
    return sizes if sizes.ndim else int(sizes)


def _require_batch_shape(array: np.ndarray, leaf: Node, is_records: bool) -> None:
    name = leaf.op.name
    if array.ndim and len(array) == 0:
        raise DataError(f"input {name!r} has no rows")
    if array.ndim and _fits(array.shape[1:], leaf):
        return
    if is_records:
        raise DataError(f"input {name!r} must have shape {leaf.shape} in each record, not {array.shape[1:]}")
    batch_shape = str(("rows", *leaf.shape)).replace("'rows'", "rows")
    raise DataError(f"input {name!r} must have shape {leaf.shape}, or {batch_shape} for a batch, not {array.shape}")


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or is_object_vector(value)


def _has_symbolic_size(leaf: Node) -> bool:
    return not all(isinstance(size, int) for size in leaf.shape)


def _is_list_of_rows(value: Any, leaf: Node) -> bool:
    """Whether the rows are separate objects, and so may differ in their symbolic sizes."""
    return _is_list(value) and any(count_axes(row) == len(leaf.shape) for row in value)


def _read_ragged(value: Any, leaf: Node) -> np.ndarray | list[np.ndarray]:
    empty_shape = [size if isinstance(size, int) else 0 for size in leaf.shape]  # An empty list has one axis only.
    rows = [row.reshape(empty_shape) if row.shape == (0,) else row for row in each_row(value, numeric)]
    shapes = [row.shape for row in rows]
    distinct_shapes = dict.fromkeys(shapes)
    for shape in distinct_shapes:
        if not _fits(shape, leaf):
            raise DataError(
                f"input {leaf.op.name!r} has shape {leaf.shape}, but its row {shapes.index(shape)} has {shape}"
            )
    return rows if len(distinct_shapes) > 1 else stack_rows(rows)


def _fits(shape: tuple[int, ...], leaf: Node) -> bool:
    return len(shape) == len(leaf.shape) and all(a == b for a, b in zip(shape, leaf.shape) if isinstance(b, int))
