"""The short cut for repeated calls on little data, where Python's own time is most of the cost."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from symnet.errors import IndexRangeError
from symnet.model.arrays import BadValue, converted, numeric
from symnet.model.batch import Batch
from symnet.model.compiler import Roots
from symnet.model.frames import get_index
from symnet.model.labels import has_labeled_rows, is_labeled
from symnet.model.precision import Risk
from symnet.model.rounding import has_close_rows
from symnet.model.running import with_rows
from symnet.model.table import open_table
from symnet.runtime import Feed, Program

if TYPE_CHECKING:
    from symnet.model.model import Model

MOST_BYTES = 1 << 18  # It copies the data, which for more would cost more than it saves.


class ShortCut:
    """Takes dicts with the keys and shapes of one that was bound before. Whatever it declines goes the long way."""

    def __init__(self, model: Model, roots: Roots, program: Program, data: dict, batch: Batch, by_row: bool) -> None:
        binder, feed, keys = model.compiler.binder(roots), batch.feed, open_table(data).keys
        self.draw = model.next_key if binder.is_noisy else int
        self.count, self.leaves = len(data), list(feed.arrays)
        batched = {leaf for group in feed.groups for leaf in group}
        self.close_row_keys: set[Any] = set()
        self.magnitude_screens: dict[Any, Callable[[np.ndarray], Risk]] = {}
        if check := binder.precision_check:
            reals = {keys[leaf.op.name][0]: leaf for leaf in feed.arrays if leaf in check.limits}
            self.close_row_keys = {key for key, leaf in reals.items() if leaf in batched and len(feed.arrays[leaf]) > 1}
            self.magnitude_screens = {
                key: partial(check.screen_magnitudes, leaf) for key, leaf in reals.items() if leaf in check.min_limits
            }
        self.slots = []
        for leaf, array in feed.arrays.items():
            is_screened = leaf.kind == "bool" or (leaf.kind == "int" and bool(check and leaf in check.limits))
            self.slots.append((keys[leaf.op.name][0], array.shape, array.dtype, leaf.kind, is_screened))
        self.vector_keys = {keys[leaf.op.name][0] for leaf in feed.arrays if leaf.shape}
        self.uses = [(use, self.leaves.index(use.input), use.input in batched) for use in binder.index_uses]
        self.signs = [(sign, self.leaves.index(sign.input)) for sign in binder.signs]
        if by_row and batch.rows == 1:  # One row has the lanes to itself. The copy into the kernel drops its axis.
            feed = Feed({leaf: array.reshape(leaf.shape) for leaf, array in feed.arrays.items()}, (), {})
        self.run = program.staged(feed)
        counts = [batch.counts[group] if batch.counts else 1 for group in batch.grouping]
        self.rows = list(zip(roots, batch.has_rows, counts)) if by_row and any(batch.has_rows) else None

    @staticmethod
    def suits(data: Any, batch: Batch) -> bool:
        arrays = batch.feed.arrays
        if type(data) is not dict or batch.feed.sizes or batch.on_disk or any(leaf.op.columns for leaf in arrays):
            return False
        return sum(array.nbytes for array in arrays.values()) <= MOST_BYTES

    def __call__(self, data: Any) -> list[np.ndarray] | None:
        """The program's results, or None."""
        if type(data) is not dict or len(data) != self.count:
            return None
        arrays, last_index = [], None
        has_labels = False
        try:
            for key, shape, storage, kind, is_screened in self.slots:
                array = data[key]
                if type(array) is not np.ndarray or array.dtype is not storage or is_screened:
                    if (index := get_index(array)) is not None:
                        if last_index is not None and not index.equals(last_index):
                            return None
                        last_index = index
                    if key in self.vector_keys and (type(array) is not np.ndarray or array.dtype.hasobject):
                        if has_labeled_rows(array) or (has_labels and is_labeled(array)):
                            return None
                        has_labels = has_labels or is_labeled(array)
                    array = numeric(array)
                    if array.shape != shape or (key in self.close_row_keys and array.size and has_close_rows(array)):
                        return None
                    if key in self.magnitude_screens and self.magnitude_screens[key](array):
                        return None
                    array = converted(array, kind, storage)
                if array.shape != shape:
                    return None
                arrays.append(array)
            for use, k, batched in self.uses:
                use.check(arrays[k], batched, {})
            for sign, k in self.signs:
                if sign.is_violated(arrays[k]):
                    return None
            results = self.run(arrays, self.draw())
        except KeyError, BadValue, IndexRangeError:
            return None
        return results if self.rows is None else [with_rows(result, *row) for result, row in zip(results, self.rows)]
