"""From the user's data to a checked Batch: shapes, rows, groups, sizes and indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy as sp

from symnet.errors import DataError
from symnet.ir import Node, ops, topological_sort
from symnet.ir.shapes import find_symbols
from symnet.model.alignment import check_alignment
from symnet.model.arrays import BadValue, blocks, converted, each_row, is_ready
from symnet.model.batch import WINDOW_BYTES, Batch
from symnet.model.declaration import size_symbols
from symnet.model.entries import Entry, read_input, read_size
from symnet.model.exclusion import fill_nans, flag_nulls, require_excluded
from symnet.model.frames import get_index
from symnet.model.indices import index_uses
from symnet.model.labels import check_label_order
from symnet.model.names import name_of
from symnet.model.precision import PrecisionCheck
from symnet.model.reader import ChunkReader, is_source
from symnet.model.signs import signs
from symnet.model.sizes import bind_sizes
from symnet.model.table import RecordTable, Table, is_table, open_table
from symnet.runtime import Feed, storage_type
from symnet.transforms.decomposition import decompose

if TYPE_CHECKING:
    from symnet.model.compiler import Compiler, Roots

ROW_COUNTER = ops.Input("(record)", (), kind="int")()  # Gives rows to records that have no batched input.


class Binder:
    """What some roots of a declared graph ask of the data. It is worked out once, and serves every call."""

    def __init__(self, roots: Roots, compiler: Compiler) -> None:
        self.roots = roots
        self.compiler = compiler
        declaration = compiler.declaration
        self.dtype, self.declared = declaration.dtype, declaration.inputs
        graphs = [topological_sort([root]) for root in decompose(roots)]
        nodes = list(dict.fromkeys(node for graph in graphs for node in graph))
        self.inputs = [node for node in nodes if isinstance(node.op, ops.Input)]
        self.symbols = size_symbols(nodes)
        self.needs = [
            {*(node for node in graph if isinstance(node.op, ops.Input)), *size_symbols(graph)} for graph in graphs
        ]
        axes = {size for leaf in self.inputs for size in leaf.shape}
        self.open_symbols = [s for s in self.symbols if s not in axes]  # The data may give these as entries.
        self.unbound = [s for s in self.symbols if not any(s in find_symbols(leaf.shape) for leaf in self.inputs)]
        self.index_uses = index_uses(nodes)
        self.signs = signs(self.inputs)
        self.is_noisy = any(isinstance(node.op, ops.Uniform) for node in nodes)
        self.precision_check = PrecisionCheck(roots, compiler) if declaration.is_promotable else None
        self.ranks = _collect_ranks([*self.declared, *self.inputs], self.open_symbols)

    def bind(self, data: Any, needs_variation: bool = False) -> Batch:
        """Bind a table, an iterable of records, or the next chunk of a ChunkReader.

        With `needs_variation`, data whose variation a default float32 would erase is refused whatever the results are.
        """
        table = self._open_table(data)
        is_records = isinstance(table, RecordTable)
        entries, given = self._read_table(table)
        arrays: dict[Node, Any] = {leaf: entry.array for leaf, entry in entries.items()}
        batched = _batched(arrays)
        if is_records and not batched:
            batched = {ROW_COUNTER: None}
            arrays[ROW_COUNTER] = np.arange(len(table.data))
        sizes = bind_sizes(arrays, given) if self.symbols else {}
        groups, grouping, has_rows = self._groups(batched, arrays, sizes)
        if is_records:
            groups = (tuple(batched),)
            grouping = (0,) * len(grouping)
        if self.unbound:
            for leaf in set(batched).difference(*groups):  # It only lent a size.
                del arrays[leaf]
                entries.pop(leaf, None)
        indexes = {leaf: entry.pandas_index for leaf, entry in entries.items() if entry.pandas_index is not None}
        if len(indexes) > 1:
            check_alignment(indexes, groups)
        axis_labels = [labels for entry in entries.values() for labels in entry.axis_labels]
        if len(axis_labels) > 1:
            axis_labels = check_label_order(axis_labels)

        unrounded = dict(arrays)
        invalid = [flag_nulls(leaf, e.array, e.null_error) for leaf, e in entries.items() if e.null_error]
        on_disk = False
        for leaf, array in arrays.items():
            is_windowed = len(groups) == 1 and leaf in batched and _stays_on_disk(array, leaf, self.dtype)
            with blaming(leaf, leaf in batched):
                try:
                    arrays[leaf] = self._convert(leaf, array, is_windowed)
                    on_disk |= is_windowed
                except BadValue:  # An integer input may have NaN for a missing label.
                    filled = unrounded[leaf] = fill_nans(leaf, array, entries[leaf].null_error)
                    arrays[leaf] = self._convert(leaf, filled, is_windowed=False)
                    if not entries[leaf].null_error:
                        invalid.append(flag_nulls(leaf, array, None))
        invalid += [s.describe_violations(arrays[s.input]) for s in self.signs if s.is_violated(arrays[s.input])]

        chunk = data.chunk if isinstance(data, ChunkReader) else None
        feed = Feed(arrays, groups, sizes)
        batch = Batch(
            feed, self.dtype, grouping, has_rows, on_disk, chunk=chunk, is_records=is_records, axis_labels=axis_labels
        )
        for elements in invalid:
            require_excluded(self.compiler, self.roots, batch, elements)
        for use in self.index_uses:
            use.check(arrays[use.input], use.input in batched, sizes)
        if self.precision_check:
            self.precision_check.check(Feed(unrounded, groups, sizes), needs_variation)
        return batch

    def _convert(self, leaf: Node, array: Any, is_windowed: bool) -> Any:
        """Return `array` in the kernel's type. If it `is_windowed`, only check that each block can be converted."""
        storage = storage_type(leaf.kind, self.dtype)
        if isinstance(array, list):
            return each_row(array, converted, leaf.kind, storage)
        if not is_windowed:
            return converted(array, leaf.kind, storage)
        for start, block in blocks(array):
            try:
                converted(block, leaf.kind, storage)
            except BadValue as bad:
                raise BadValue(bad.problem, (start + bad.index[0], *bad.index[1:])) from None
        return array

    def _open_table(self, data: Any) -> Table:
        if isinstance(data, dict):
            return Table(data, data)
        if isinstance(data, ChunkReader):
            return data.read_chunk(self.ranks)
        if not is_table(data) and is_source(data):
            return ChunkReader(data).read_all(self.ranks)
        return open_table({} if data is None else data, self.ranks)

    def _read_table(self, table: Table) -> tuple[dict[Node, Entry], dict[sp.Symbol, int]]:
        """The entry of each input, and the sizes that are given for all rows."""
        lenders = [self._lender(symbol, table) for symbol in self.unbound if symbol.name not in table]
        entries = {leaf: read_input(leaf, table) for leaf in [*self.inputs, *lenders]}
        given = {}
        for symbol in self.open_symbols:
            if symbol.name in table:
                size = read_size(symbol, table)
                if isinstance(size, int):
                    given[symbol] = size
                else:
                    rows = _make_empty_rows(size, storage_type("int", self.dtype))
                    entries[_make_size_input(symbol)] = Entry(rows, get_index(table[symbol.name]), ())
        return entries, given

    def _lender(self, symbol: sp.Symbol, table: Table) -> Node:
        """An input that these roots do not read, but whose shape tells a size that they need."""
        having = [leaf for leaf in self.declared if symbol in find_symbols(leaf.shape)]
        for leaf in having:
            if leaf.op.name in table:
                return leaf
        others = "".join(f", or input {leaf.op.name!r}" for leaf in having)
        raise DataError(f"nothing in the data tells the size {symbol}: give {symbol.name!r} as a number{others}")

    def _groups(
        self, batched: dict[Node, None], arrays: dict, sizes: dict
    ) -> tuple[tuple, tuple[int, ...], tuple[bool, ...]]:
        """Inputs are in one group if they meet in a root, or share a size that varies by row."""
        varying = {symbol for symbol, size in sizes.items() if isinstance(size, np.ndarray)}
        ties = [[leaf for leaf in batched if leaf in needs] for needs in self.needs]
        varying |= {symbol for symbol in self.open_symbols if _make_size_input(symbol) in arrays}
        if varying:
            for tie, needs in zip(ties, self.needs):
                tie += [leaf for leaf in batched if needs & varying & set(find_symbols(leaf.shape))]
        groups: list[set[Node]] = []
        for tie in filter(None, ties):
            met = [group for group in groups if not group.isdisjoint(tie)]
            groups = [group for group in groups if group not in met] + [set(tie).union(*met)]
        ordered = tuple(tuple(leaf for leaf in batched if leaf in group) for group in groups)
        for first, *others in ordered:
            for other in others:
                if len(arrays[other]) != len(arrays[first]):
                    raise DataError(
                        f"input {other.op.name!r} has {len(arrays[other])} rows, "
                        f"but input {first.op.name!r} has {len(arrays[first])}"
                    )
        number = {leaf: k for k, group in enumerate(groups) for leaf in group}
        return ordered, tuple(number[tie[0]] if tie else 0 for tie in ties), tuple(map(bool, ties))


@contextmanager
def blaming(leaf: Node, batched: bool, start: int = 0) -> Iterator[None]:
    """Turn a BadValue into an error that names the input and the row."""
    try:
        yield
    except BadValue as bad:
        raise bad.error(leaf.op.name, batched, start) from None


def _collect_ranks(inputs: Sequence[Node], symbols: Sequence[sp.Symbol]) -> dict[Any, int]:
    """For each name that the data may have, the number of axes of its value in one example."""
    ranks = {leaf.op.name: len(leaf.shape) for leaf in inputs}
    scalars = [*symbols, *(column for leaf in inputs for column in leaf.op.columns or ())]
    return ranks | dict.fromkeys(map(name_of, scalars), 0)


@lru_cache(maxsize=256)
def _make_size_input(symbol: sp.Symbol) -> Node:
    """A size varies by row only through an input's shape, so a size entry with rows is bound as an empty input."""
    return ops.Input(symbol.name, (symbol, 0), kind="int")()


def _make_empty_rows(sizes: np.ndarray, storage: np.dtype) -> list[np.ndarray] | np.ndarray:
    rows = {size: np.empty((size, 0), storage) for size in np.unique(sizes).tolist()}
    return [rows[size] for size in sizes.tolist()] if len(rows) > 1 else np.empty((len(sizes), sizes[0], 0), storage)


def _batched(arrays: dict[Node, Any]) -> dict[Node, None]:
    batched = {leaf: None for leaf, array in arrays.items() if isinstance(array, list) or array.ndim > len(leaf.shape)}
    for leaf, array in arrays.items():
        if batched and leaf not in batched and leaf.shape and not leaf.op.shared:
            raise DataError(
                f"input {leaf.op.name!r} has shape {array.shape}, which is one example, but input "
                f"{next(iter(batched)).op.name!r} is a batch: give it a row for each, or declare it shared=True"
            )
    return batched


def _stays_on_disk(array: Any, leaf: Node, dtype: str) -> bool:
    if not isinstance(array, np.memmap):
        return False
    storage = storage_type(leaf.kind, dtype)
    return not is_ready(array, storage) and array.size * storage.itemsize > WINDOW_BYTES
