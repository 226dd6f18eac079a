"""Features are matched by position, so data that has the same labels in two different orders is refused."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from symnet.errors import DataError
from symnet.ir import Node
from symnet.model.arrays import is_object_vector
from symnet.model.frames import Frame, get_index, is_frame
from symnet.model.names import listing


class AxisLabels(NamedTuple):
    """The labels of one axis of an example: a frame's columns, a Series' index or a named tuple's fields."""

    labels: Any
    source: str  # Where they are, for an error message.


def is_labeled(value: Any) -> bool:
    """Whether `value` has labels for some axis."""
    return hasattr(value, "_fields") or get_index(value) is not None or is_frame(value)


def has_labeled_rows(value: Any) -> bool:
    return (isinstance(value, list | tuple) or is_object_vector(value)) and len(value) > 0 and is_labeled(value[0])


def find_axis_labels(leaf: Node, value: Any, index: Any) -> list[AxisLabels]:
    """Return the labels in `value`, the entry for `leaf`. `index` labels the first axis of one example, or is None."""
    source = f"input {leaf.op.name!r}"
    if not has_labeled_rows(value):
        return [AxisLabels(labels, source) for labels in (index, _get_field_labels(value)) if labels is not None]
    is_sequence = not isinstance(leaf.shape[0], int)  # Its index has the times of one row, and not feature names.
    return [
        AxisLabels(labels, f"row {row} of {source}")
        for row, item in enumerate(value)
        for labels in (None if is_sequence else get_index(item), _get_field_labels(item))
        if labels is not None
    ]


def _get_field_labels(value: Any) -> Any:
    if not is_frame(value):
        return getattr(value, "_fields", None)
    return value.columns if get_index(value) is not None and value.ndim == 2 else Frame(value).labels


def check_label_order(axes: Sequence[AxisLabels]) -> list[AxisLabels]:
    """Raise DataError if two of `axes` differ only in their order. Return them without duplicates."""
    length_counts = Counter(len(axis.labels) for axis in axes)
    distinct: dict[Any, AxisLabels] = {}
    for position, axis in enumerate(axes):
        key = frozenset(axis.labels) if length_counts[len(axis.labels)] > 1 else position
        first = distinct.setdefault(key, axis)
        if first is not axis and len(first.labels) == len(axis.labels) and list(first.labels) != list(axis.labels):
            raise DataError(
                f"{axis.source} has the labels {listing(axis.labels)}, but {first.source} has {listing(first.labels)}: "
                "to match them by label, reorder them or declare the input with columns=; "
                "to match them by position, pass NumPy arrays"
            )
    return list(distinct.values())


def rename_sources(axes: Sequence[AxisLabels], location: str) -> list[AxisLabels]:
    """Return `axes` with `location`, such as "the training data", added to each source."""
    return [AxisLabels(labels, f"{source} in {location}") for labels, source in axes]
