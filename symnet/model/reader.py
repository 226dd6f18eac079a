"""Reading an iterable whose items are chunks of rows or records. Consecutive records form one chunk."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from symnet.errors import DataError
from symnet.model.arrays import SCALAR_TYPES, count_axes
from symnet.model.names import name_of
from symnet.model.table import RecordTable, Table, convert_to_dict, open_table

# A source other than a list or a tuple may be larger than memory, so its records are buffered up to these limits.
MAX_BUFFER_RECORDS = 1 << 18
MAX_BUFFER_BYTES = 1 << 28

_END = object()


def is_source(data: Any) -> bool:
    """Whether `data`, which is not a table, is an iterable of items or a function that returns one."""
    if isinstance(data, str | bytes) or getattr(data, "dtype", object) != np.dtype(object):
        return False
    return isinstance(data, Iterable) or callable(data)


class ChunkReader:
    """A cursor over the items of a source. Only the ranks of a model's inputs tell a record from a chunk."""

    def __init__(self, source: Any) -> None:
        self.items = iter(source if isinstance(source, Iterable) else source())
        self.is_stream = not isinstance(source, list | tuple)
        self.pending: Any = _END  # An item that was taken from `items`, and has not been read.
        self.position = 0  # The index of the next item to read.
        self.chunk: int | None = None  # The index of the last chunk's first item; None for leading records.

    def has_next(self) -> bool:
        if self.pending is _END:
            self.pending = next(self.items, _END)
        return self.pending is not _END

    def read_all(self, ranks: Mapping[Any, int]) -> Table:
        """The whole source as one table. `ranks` has the number of axes of each entry of one example."""
        if not self.has_next():
            raise DataError("the data has no rows")
        table = self.read_chunk(ranks, is_bounded=False)
        if self.has_next():
            raise DataError("this call takes all the data at once, as one table or as records, not in chunks")
        self.chunk = None
        return table

    def read_chunk(self, ranks: Mapping[Any, int], is_bounded: bool = True) -> Table:
        """The next chunk, or the next run of records. `has_next` must have returned True."""
        records: list[dict] = []
        rank_by_key = _RankByKey(ranks)
        byte_count = 0
        self.chunk = self.position
        while self.has_next():
            item = self.pending = convert_to_dict(self.pending, ranks)
            if not _is_record(item, rank_by_key):
                break
            if self.is_stream:  # A generator may reuse one dict or array for all its records.
                item = item.copy()
                byte_count += _copy_arrays(item, rank_by_key)
            records.append(item)
            self.pending = _END
            is_full = byte_count >= MAX_BUFFER_BYTES or len(records) >= MAX_BUFFER_RECORDS
            if is_full and is_bounded and self.is_stream:
                break
        if not records:
            self.position += 1
            self.pending = _END
            return open_table(item)
        self.chunk = self.position or None
        self.position += len(records)
        return RecordTable(records)


class _RankByKey(dict):
    """A cache of `ranks[name_of(key)]`. It is None for an entry that the model does not use."""

    def __init__(self, ranks: Mapping[Any, int]) -> None:
        self.ranks = ranks

    def __missing__(self, key: Any) -> int | None:
        self[key] = self.ranks.get(name_of(key))
        return self[key]


def _is_record(item: dict, ranks: _RankByKey) -> bool:
    for key, value in item.items():
        if type(value) not in SCALAR_TYPES and (rank := ranks[key]) is not None and count_axes(value) > rank:
            return False
    return True


def _copy_arrays(record: dict, ranks: _RankByKey) -> int:
    """Replace the arrays in `record` that the model uses by copies, and estimate the size in bytes of all."""
    byte_count = 0
    for key, value in record.items():
        if type(value) not in SCALAR_TYPES:
            byte_count += _estimate_bytes(value)
            if ranks[key] is not None:
                record[key] = _copy_value(value)
    return byte_count


def _copy_value(value: Any) -> Any:
    if isinstance(value, list) and value and type(value[0]) not in SCALAR_TYPES:
        return list(map(_copy_value, value))
    if hasattr(value, "detach"):  # A PyTorch tensor.
        return value.detach().clone()
    return value.copy() if hasattr(value, "copy") else value


def _estimate_bytes(value: Any) -> int:
    if isinstance(value, list | tuple) and value:
        return len(value) * _estimate_bytes(value[0])
    return getattr(value, "nbytes", None) or sys.getsizeof(value)
