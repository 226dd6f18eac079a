"""Finding an input's entry by name in a mapping, a data frame, a structured array or a list of records."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import is_dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from symnet.errors import DataError
from symnet.ir import Node
from symnet.model.alignment import require_equal_indexes
from symnet.model.arrays import BadValue, is_object_vector, numeric, stack_columns
from symnet.model.frames import Frame, get_index, is_frame, is_series, read_series
from symnet.model.names import listing, name_of


def is_table(data: Any) -> bool:
    """Whether `data` maps names to values."""
    if isinstance(data, np.ndarray | np.void):
        return data.dtype.names is not None
    return isinstance(data, dict) or is_frame(data) or hasattr(data, "keys")


def has_fields(item: Any) -> bool:
    """Whether `item` is a named tuple or an instance of a dataclass."""
    return hasattr(item, "_fields") or is_dataclass(type(item))


def _get_field_names(item: Any) -> Iterable[str]:
    return getattr(item, "_fields", None) or item.__dataclass_fields__


def _is_named_record(item: Any, names: Collection[Any]) -> bool:
    """Whether `item` is read by field name. A named tuple that has none of `names` is a plain tuple."""
    return has_fields(item) and any(name in names for name in _get_field_names(item))


def open_table(data: Any, required_names: Collection[Any] | None = None) -> Table:
    """A lazy frame computes only the columns in `required_names`."""
    if is_frame(data):
        return FrameTable(Frame(data, required_names))
    if not is_table(data):
        raise DataError(f"data must map each input, or its name, to an array; this is a {type(data).__name__}")
    return Table(data, data.keys() if hasattr(data, "keys") else data.dtype.names)


def convert_to_dict(item: Any, required_names: Collection[Any]) -> dict:
    """A chunk or a record as a dict. Entries that are not in `required_names` need not be loaded, and may be None."""
    if type(item) is dict:
        return item
    if has_fields(item):
        return {name: getattr(item, name) for name in _get_field_names(item)}
    table = open_table(item, required_names)
    return {name: table[name] if name in required_names else None for name in table.keys}


class Table:
    """A mapping or a structured array, read by name."""

    def __init__(self, data: Any, keys: Iterable[Any]) -> None:
        self.data = data
        self.keys: dict[Any, list[Any]] = {}
        for key in keys:
            self.keys.setdefault(name_of(key), []).append(key)

    def __contains__(self, name: Any) -> bool:
        return name in self.keys

    def __getitem__(self, name: Any) -> Any:
        return self.data[self.get_key(name)]

    def get_key(self, name: Any) -> Any:
        if len(self.keys[name]) > 1:
            raise DataError(f"the data has {len(self.keys[name])} entries named {name!r}")
        return self.keys[name][0]

    def read_entry(self, leaf: Node) -> tuple[Any, Any]:
        """The value for an input, from its own entry or from its `columns`, and its pandas index or None.

        For a list of pandas objects, the index is a list with the index of each.
        """
        name, columns = leaf.op.name, leaf.op.columns
        if columns and (name not in self or name in map(name_of, columns)):
            return self.read_columns(leaf)
        if name not in self:
            raise DataError(f"the data has no input {name!r}; it has {listing(self.keys)}")
        entry = self[name]
        if type(entry) is np.ndarray and not columns:
            return entry, None
        index = get_index(entry)
        value = read_series(entry) if is_series(entry) and not is_frame(entry) else entry
        if not columns:
            has_labeled_rows = isinstance(value, list | tuple) and value and get_index(value[0]) is not None
            return value, list(map(get_index, value)) if has_labeled_rows else index
        names = list(map(name_of, columns))
        if _is_named_record(value, names):
            return open_table(convert_to_dict(value, names)).read_columns(leaf)
        has_rows = (isinstance(value, list | tuple) or is_object_vector(value)) and len(value)
        if has_rows and (is_table(value[0]) or _is_named_record(value[0], names)):
            return RecordTable([convert_to_dict(item, names) for item in value]).read_columns(leaf)[0], index
        if is_frame(entry):
            return open_table(entry, names).read_columns(leaf)[0], index
        is_list_column = is_object_vector(value) and len(value) and np.ndim(value[0])
        if is_table(entry) and not is_list_column:  # The index of a Series of numbers names its elements.
            return open_table(entry).read_columns(leaf)
        return value, index

    def read_columns(self, leaf: Node) -> tuple[np.ndarray, Any]:
        """The `columns` of an input side by side, and their pandas index or None."""
        arrays, indexes = [], {}
        for column in map(name_of, leaf.op.columns):
            if column not in self:
                raise DataError(f"input {leaf.op.name!r} needs a column {column!r}; the data has {listing(self.keys)}")
            value = self[column]
            try:
                arrays.append(numeric(value))
            except BadValue as bad:
                raise BadValue(f"{bad.problem} in column {column!r}", bad.index, below=1) from None
            if arrays[-1].ndim > 1 or arrays[-1].shape != arrays[0].shape:
                raise DataError(
                    f"the columns of input {leaf.op.name!r} must be equally long vectors, "
                    f"but {column!r} has shape {arrays[-1].shape} and the first has {arrays[0].shape}"
                )
            if (index := get_index(value)) is not None:
                indexes[f"column {column!r}"] = index
        require_equal_indexes(indexes)
        return stack_columns(arrays).reshape(arrays[0].shape + leaf.shape), next(iter(indexes.values()), None)


class FrameTable(Table):
    """A data frame. The keys are the positions of its columns."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame, ())
        for position, label in enumerate(frame.labels):
            self.keys.setdefault(name_of(label), []).append(position)

    def __getitem__(self, name: Any) -> Any:
        column = self.data.get_column(self.get_key(name))
        return column if is_frame(column) else read_series(column)


class RecordTable(Table):
    """Records, each of which is one example. An entry is a list with one value for each record."""

    def __init__(self, records: Sequence[dict]) -> None:
        super().__init__(records, dict.fromkeys(chain.from_iterable(records)))

    def __getitem__(self, name: Any) -> list[Any]:
        keys = self.keys[name]
        if len(keys) == 1:
            try:
                return list(map(itemgetter(keys[0]), self.data))
            except KeyError:
                pass
        values = []
        for row, record in enumerate(self.data):  # Some records use the Input as the key and some its name, or none.
            matches = [record[key] for key in keys if key in record]
            if len(matches) != 1:
                raise DataError(f"the record in row {row} has {len(matches) or 'no'} entries named {name!r}")
            values += matches
        return values
