"""Data that comes whole, or in chunks that are bound one at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from symnet.errors import DataError
from symnet.model.batch import Batch
from symnet.model.frames import is_frame
from symnet.model.labels import AxisLabels, check_label_order, rename_sources
from symnet.model.reader import ChunkReader, is_source
from symnet.model.table import RecordTable, has_fields, is_table


def is_chunked(data: Any) -> bool:
    """Whether `data` may hold chunks: it is an iterable of tables or records, or a function that returns one."""
    if data is None or is_table(data) or not is_source(data):
        return False
    if isinstance(data, list | tuple) and data:
        return is_table(data[0]) or has_fields(data[0])
    return True


def may_have_chunks(data: Any, ranks: Mapping[Any, int]) -> bool:
    """As `is_chunked`, but false for a list of records. Any other source would be consumed by the test."""
    if not is_chunked(data):
        return False
    if not isinstance(data, list | tuple) or not data or is_frame(data[0]):
        return True
    reader = ChunkReader(data[:1])
    return reader.has_next() and not isinstance(reader.read_chunk(ranks), RecordTable)


def chunks(data: Any, bind: Callable[[Any], Batch]) -> Iterator[Batch]:
    """A batch for each chunk of `data`, and for each run of records. `bind` passes its argument to `Binder.bind`."""
    reader = ChunkReader(data)
    if not reader.has_next():
        raise DataError("the data has no chunks; if it can be read only once, pass a function that opens it afresh")
    first_labels: list[AxisLabels] = []
    while reader.has_next():
        try:
            batch = bind(reader)
            if len(batch.feed.groups) > 1:
                raise DataError("inputs with separate rows cannot come in chunks; pass the data whole")
            if first_labels:
                check_label_order([*first_labels, *batch.axis_labels])
            else:
                first_labels = rename_sources(batch.axis_labels, f"chunk {reader.chunk or 0}")
        except DataError as error:
            if reader.chunk is None:
                raise
            raise type(error)(f"chunk {reader.chunk}: {error}") from None
        yield batch


def parts(data: Any, bind: Callable[[Any], Batch]) -> Iterator[Batch]:
    """Any data, as batches that are ready for a kernel."""
    for batch in chunks(data, bind) if is_chunked(data) else [bind(data)]:
        yield from batch.windows()
