"""Data that has been checked and bound to a graph's inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy as sp

from symnet.ir import Node
from symnet.model.arrays import converted
from symnet.model.labels import AxisLabels
from symnet.runtime import Feed, storage_type

type Grouping = tuple[int, ...]  # For each root, the group whose rows it is averaged over.

WINDOW_BYTES = 1 << 23  # A memory map that must be converted is read this much at a time.


@dataclass
class Batch:
    feed: Feed
    dtype: str
    grouping: Grouping
    has_rows: tuple[bool, ...]  # For each root, whether it uses an input with a batch axis.
    on_disk: bool = False  # Some memory map is not yet of the kernel's type: only windows of it may be run.
    numbers: Sequence[np.ndarray] | None = None  # If it is a part of the data, its rows' numbers there, by group.
    chunk: int | None = None  # Which of the user's chunks it is.
    is_records: bool = False  # Each row is a record, so every result has a row for each, whatever `has_rows` says.
    axis_labels: Sequence[AxisLabels] = ()  # Other chunks, and validation data, must have these in the same order.

    @property
    def counts(self) -> list[int]:
        """How many rows each group has."""
        return [len(self.feed.arrays[group[0]]) for group in self.feed.groups]

    @property
    def rows(self) -> int:
        """How many rows an epoch covers."""
        return max(self.counts, default=1)

    def take(self, rows: Sequence[np.ndarray]) -> Batch:
        """These rows of each group."""
        arrays, sizes = dict(self.feed.arrays), dict(self.feed.sizes)
        for group, picked in zip(self.feed.groups, rows):
            for leaf in group:
                whole = self.feed.arrays[leaf]
                if isinstance(whole, list):
                    arrays[leaf] = [whole[row] for row in picked]
                    sizes |= {s: self._size(s, picked) for s in sp.Tuple(*leaf.shape).free_symbols}
                else:
                    arrays[leaf] = converted(whole[picked], leaf.kind, storage_type(leaf.kind, self.dtype))
        numbers = rows if self.numbers is None else [old[new] for old, new in zip(self.numbers, rows)]
        return replace(self, feed=Feed(arrays, self.feed.groups, sizes), on_disk=False, numbers=numbers)

    def _size(self, symbol: sp.Symbol, rows: np.ndarray) -> Any:
        size = self.feed.sizes[symbol]
        return size[rows] if isinstance(size, np.ndarray) else size

    def example(self, rows: Sequence[int]) -> tuple[dict[Node, Any], dict[sp.Symbol, int]]:
        """The values and sizes of one row of each group, for the plain evaluator."""
        feed = self.take([np.array([row]) for row in rows]).feed
        batched = {leaf for group in feed.groups for leaf in group}
        values = {leaf: array[0] if leaf in batched else array for leaf, array in feed.arrays.items()}
        return values, {symbol: int(np.ravel(size)[0]) for symbol, size in feed.sizes.items()}

    def windows(self, multiple: int = 1, order: np.ndarray | None = None) -> Iterator[Batch]:
        """Parts that are ready for a kernel. All but the last have a multiple of `multiple` rows."""
        if not self.on_disk:
            yield self
            return
        row_bytes = (
            sum(np.size(self.feed.arrays[leaf][0]) for leaf in self.feed.groups[0]) * np.dtype(self.dtype).itemsize
        )
        length = multiple * max(1, WINDOW_BYTES // (row_bytes * multiple))
        for start in range(0, self.rows, length):
            stop = min(start + length, self.rows)
            yield self.take([np.arange(start, stop) if order is None else order[start:stop]])
