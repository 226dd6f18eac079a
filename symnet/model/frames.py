"""Data frames and series of any library, read through narwhals. It is imported when the first one is seen."""

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from numbers import Number
from typing import Any

import numpy as np

PLAIN_TYPES = (np.ndarray, np.generic, list, tuple, range, str, type(None), Number, Mapping, Iterator)

_categories: dict[type, str] = {}


def is_frame(value: Any) -> bool:
    """Whether `value` has named columns: an eager or lazy data frame, or a series of structs."""
    category = _get_category(value)
    if category == "series" and not _has_numpy_dtype(value):
        import narwhals as nw

        return isinstance(_wrap(value).dtype, nw.Struct)
    return category == "frame"


def is_series(value: Any) -> bool:
    return _get_category(value) == "series"


def _get_category(value: Any) -> str:
    """Return "frame", "series" or "other". It is cached by type, since narwhals takes longer than a small `predict`."""
    if type(value) not in _categories:
        _categories[type(value)] = "other" if isinstance(value, PLAIN_TYPES) else _classify(value)
    return _categories[type(value)]


def _classify(value: Any) -> str:
    from narwhals.dependencies import is_into_dataframe, is_into_lazyframe, is_into_series

    value = _normalize(value)
    if is_into_series(value):
        return "series"
    return "frame" if is_into_dataframe(value) or is_into_lazyframe(value) else "other"


def _has_numpy_dtype(series: Any) -> bool:
    return isinstance(getattr(series, "dtype", None), np.dtype)


def get_index(value: Any) -> Any:
    """The row labels of a pandas Series or DataFrame, or None."""
    return value.index if hasattr(value, "iloc") else None


class Frame:
    """The columns of a data frame, by position, since pandas and Arrow allow duplicate labels."""

    def __init__(self, native: Any, required_labels: Collection[Any] | None = None) -> None:
        """A lazy frame computes `required_labels` only, and all in one query, since its row order may vary."""
        import narwhals as nw

        native = _normalize(native)
        try:
            frame = _wrap(native)
        except nw.exceptions.DuplicateError:
            is_arrow = nw.dependencies.is_pyarrow_table(native)
            self.labels = list(native.column_names if is_arrow else native.columns)
            self._names = [str(position) for position in range(len(self.labels))]
            renamed = native.rename_columns(self._names) if is_arrow else native.set_axis(self._names, axis=1)
            self._get_series = _wrap(renamed).get_column
            return
        if isinstance(frame, nw.Series):
            self.labels = [field.name for field in frame.dtype.fields]  # type: ignore[attr-defined]
            self._get_series = frame.struct.field
        elif isinstance(frame, nw.LazyFrame):
            self.labels = frame.collect_schema().names()
            selected = [label for label in self.labels if required_labels is None or label in required_labels]
            collect = cache(lambda: frame.select(selected).collect())
            self._get_series = lambda name: collect().get_column(name)
        else:
            self.labels = frame.columns
            self._get_series = frame.get_column
        self._names = self.labels

    def get_column(self, position: int) -> Any:
        """A series of the frame's own library."""
        return self._get_series(self._names[position]).to_native()


def has_uniform_dtype(native: Any) -> bool:
    """Whether all columns of a frame have one NumPy dtype, so that NumPy can read it whole with no loss."""
    dtypes = set(native.dtypes) if get_index(native) is not None and native.ndim == 2 else set()
    return len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype)


def read_series(native: Any) -> np.ndarray:
    """The values of a series, with None for each null. A list column gives an object array of its rows."""
    if _has_numpy_dtype(native):  # Such a pandas Series has no nulls: a NaN in it is a value, as in NumPy.
        return native.to_numpy()
    import narwhals as nw

    series = _wrap(native)
    if series.null_count():
        values = np.fromiter(series.to_list(), object)
        values[series.is_null().to_numpy()] = None
        return values
    dtype, rank = series.dtype, 1
    while isinstance(dtype, nw.List | nw.Array):
        dtype = dtype.inner
        rank += 1
    if not len(series):  # Keep the axes of a list column, or it would pass for one empty example.
        return np.empty((0,) * rank)
    if dtype not in (nw.Int128, nw.UInt128):  # NumPy has no such types.
        values = series.to_numpy()
        if series.dtype.is_float() or not _has_nan(values):  # `to_numpy` turns a null inside a list into NaN.
            return values
    return np.fromiter(series.to_list(), object)


def _has_nan(values: np.ndarray) -> bool:
    while values.dtype == object and values.size and isinstance(values.flat[0], np.ndarray):
        values = np.concatenate(values.ravel(), axis=None)
    return values.dtype.kind in "fO" and bool(np.any(values != values))


def _wrap(native: Any) -> Any:
    import narwhals as nw

    return nw.from_native(_normalize(native), allow_series=True)


def _normalize(value: Any) -> Any:
    """Convert the Arrow and pandas containers that narwhals does not accept to ones that it does, with no copy."""
    from narwhals.dependencies import get_pandas, get_pyarrow

    if (pa := get_pyarrow()) and isinstance(value, pa.RecordBatch):
        return pa.Table.from_batches([value])
    if pa and isinstance(value, pa.Array):
        return pa.chunked_array([value])
    if (pd := get_pandas()) and isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(value, copy=False)
    return value
