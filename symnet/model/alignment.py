"""Rows are matched by position, so pandas objects whose indexes would match them differently are refused."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

from symnet.errors import DataError
from symnet.ir import Node


def check_alignment(indexes: Mapping[Node, Any], groups: Iterable[Sequence[Node]]) -> None:
    """`indexes` has the pandas index of each input that has one, or a list of its rows' indexes.

    `groups` lists the inputs that share their rows.
    """
    unbatched = {leaf: index for leaf, index in indexes.items() if not isinstance(index, list)}
    for group in groups:
        require_equal_indexes({_describe(leaf): unbatched.pop(leaf) for leaf in group if leaf in unbatched})
        by_row = {leaf: indexes[leaf] for leaf in group if isinstance(indexes.get(leaf), list)}
        for row, row_indexes in enumerate(zip(*by_row.values())):
            _check_example(dict(zip(by_row, row_indexes)), f" in row {row}")
    _check_example(unbatched, "")


def _check_example(indexes: Mapping[Node, Any], location: str) -> None:
    """In one example an index labels the first axis. Two axes correspond if they share a symbol or their labels."""
    for (first, first_index), (second, second_index) in combinations(indexes.items(), 2):
        if first_index is None or second_index is None or first.shape[0] != second.shape[0]:
            continue
        if not isinstance(first.shape[0], int) or set(first_index) == set(second_index):
            require_equal_indexes({_describe(first): first_index, _describe(second) + location: second_index})


def require_equal_indexes(indexes: Mapping[str, Any]) -> None:
    """`indexes` maps the description of each input or column to its pandas index."""
    names = list(indexes)
    for name in names[1:]:
        if not _has_equal_labels(indexes[name], indexes[names[0]]):
            raise DataError(
                f"{names[0]} and {name} have different pandas indexes: to match rows by label, align them with "
                "`b.reindex(a.index)`; to match rows by position, pass `b.to_numpy()`"
            )


def _has_equal_labels(first: Any, second: Any) -> bool:
    """`Index.equals` also tells some types apart, such as nullable integers or time zones."""
    return first.equals(second) or first.to_flat_index().astype(object).equals(second.to_flat_index().astype(object))


def _describe(leaf: Node) -> str:
    return f"input {leaf.op.name!r}"
