"""Elements that an input cannot hold, such as nulls, are accepted where a `where` excludes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from symnet.autodiff.demand import Demand, compute_demands
from symnet.autodiff.flow import conjunction
from symnet.autodiff.masking import find_nan_filters, is_nan_test
from symnet.errors import DataError
from symnet.ir import Node
from symnet.model.arrays import MAX_EXACT_INTEGER, BadValue, each_row, find_first
from symnet.model.batch import Batch
from symnet.model.rounding import find_largest_magnitude

if TYPE_CHECKING:
    from symnet.model.compiler import Compiler, Roots

PLACEHOLDERS = {"int": -1, "bool": 0}  # For missing values. -1 fails `label >= 0`, as NaN does.


class InvalidElements(NamedTuple):
    input: Node
    flags: Any  # True for each of them: an array, or a list of ragged rows.
    problem: str
    is_missing: bool  # The data has a placeholder for each.
    first_error: DataError | None = None  # A more detailed error for the first of them.


def flag_nulls(leaf: Node, array: Any, null_error: DataError | None) -> InvalidElements:
    """Return the NaN elements of `array`. `null_error` is set if the data had nulls, which were read as NaN."""
    flags = list(map(np.isnan, array)) if isinstance(array, list) else np.isnan(array)
    problem = "a missing value" if null_error else "nan, which is not an integer"
    return InvalidElements(leaf, flags, problem, is_missing=True, first_error=null_error)


def fill_nans(leaf: Node, array: Any, null_error: DataError | None) -> Any:
    """Return `array` with a placeholder for each NaN, unless floats may have rounded the integers beside them."""
    if isinstance(array, list):
        return [fill_nans(leaf, row, null_error) for row in array]
    if leaf.kind not in PLACEHOLDERS or array.dtype.kind != "f":
        return array
    if find_largest_magnitude(array) < MAX_EXACT_INTEGER:
        return np.where(np.isnan(array), PLACEHOLDERS[leaf.kind], array)
    if null_error:
        raise null_error
    return array


def require_excluded(compiler: Compiler, roots: Roots, batch: Batch, elements: InvalidElements) -> None:
    """Raise DataError for the first of `elements` that one of `roots` uses."""
    leaf = elements.input
    is_batched = any(leaf in group for group in batch.feed.groups)
    for index, group in enumerate(batch.grouping):
        demand = compiler.find_input_demand(roots, index, leaf, elements.is_missing)
        if demand is None:
            continue
        if not demand and elements.first_error:
            raise elements.first_error
        used = _select_used(compiler, batch, elements.flags, is_batched, demand, group) if demand else elements.flags
        try:
            if isinstance(used, list):
                each_row(used, _require_none, elements)
            else:
                _require_none(used, elements)
        except BadValue as bad:
            raise bad.error(leaf.op.name, is_batched) from None


def compute_input_demand(root: Node, leaf: Node, is_missing: bool, is_loss: bool) -> Demand | None:
    """Return the condition under which `root` uses an invalid element of `leaf`, or None if it never does.

    A test that only filters such elements out is no use of them. Outside a loss, a threshold on a missing value is one.
    """
    filters = find_nan_filters(root) if leaf.kind != "bool" else set()
    if is_missing and not is_loss:
        filters = set(filter(is_nan_test, filters))
    return compute_demands([root], filters).get(leaf)


def _require_none(flags: np.ndarray, elements: InvalidElements) -> None:
    if flags.any():
        index = find_first(flags)
        columns = elements.input.op.columns
        raise BadValue(f"{elements.problem} in column {columns[index[-1]]!r}" if columns else elements.problem, index)


def _select_used(compiler: Compiler, batch: Batch, flags: Any, is_batched: bool, demand: Demand, group: int) -> Any:
    """Return `flags`, cleared where `demand` does not hold."""
    condition = conjunction(demand)
    parts = list(_evaluate_condition(compiler, batch, condition, group))
    if isinstance(flags, list):
        return [row & holds for row, holds in zip(flags, (holds for part in parts for holds in part))]
    holds = np.concatenate(parts)
    if not is_batched:
        return flags & holds.any(axis=0)
    return flags & np.expand_dims(holds, tuple(range(1, 1 + flags.ndim - holds.ndim)))


def _evaluate_condition(compiler: Compiler, batch: Batch, condition: Node, group: int) -> Iterator[Any]:
    """Yield the value of `condition` in each row, one window of rows at a time."""
    for part in batch.windows():
        [holds] = compiler.rows((condition,), (group,)).evaluate(part.feed)
        if isinstance(holds, list):
            yield [row.astype(bool) for row in holds]
        else:
            row_count = part.counts[group] if part.counts else 1
            shape = holds.shape[holds.ndim - len(condition.shape) :]
            yield np.broadcast_to(holds.astype(bool), (row_count, *shape))
