"""Refusing data whose digits a default float32 would lose, such as Julian days or Unix times.

A cheap screen finds the inputs that are at risk. Only then does the interpreter run a few rows in float32 and float64.
It compares the *features*: the last values that depend on the data but on no parameter, such as `t - 2460000` or a
plain input. Those do not change in training, so a weight of 0 or a saturated unit hides nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from symnet.autodiff.demand import compute_demands
from symnet.autodiff.flow import conjunction
from symnet.errors import DataError, IndexRangeError
from symnet.ir import Node, build, evaluate, find_dependents, find_nodes, ops, topological_sort
from symnet.ir.shapes import find_symbols
from symnet.model import rounding
from symnet.model.arrays import find_first
from symnet.model.sensitivity import compute_magnitude_limits, get_value_operands
from symnet.model.sizes import at_row
from symnet.runtime import Feed

if TYPE_CHECKING:
    from symnet.model.compiler import Compiler, Roots

RESULT_ROW_COUNT = 4  # The interpreter runs the whole model on this many rows.


class Risk(IntEnum):
    """What the screen asks to have compared."""

    NONE = 0
    FEATURES = 1
    RESULTS = 2


class Example(NamedTuple):
    values: dict[Node, Any]
    sizes: dict[Any, int]


class PrecisionCheck:
    """The check for some roots of a model that is float32 by default."""

    def __init__(self, roots: Roots, compiler: Compiler) -> None:
        self.roots = roots
        self.compiler = compiler
        self.is_loss = roots[0] in compiler.declaration.terms.values()

    # The screen

    @cached_property
    def limits(self) -> dict[Node, Any]:
        return compute_magnitude_limits(self.roots, self.is_loss)

    @cached_property
    def min_limits(self) -> dict[Node, float]:
        """The inputs that have a finite limit, each with its least."""
        return {leaf: least for leaf, limit in self.limits.items() if (least := float(np.min(limit))) < np.inf}

    def screen_magnitudes(self, leaf: Node, array: np.ndarray) -> Risk:
        """Find values past the limit of `leaf` that float32 rounds, and values that underflow."""
        if leaf not in self.min_limits or not rounding.is_wider_than_float32(array) or not array.size:
            return Risk.NONE
        magnitudes = np.abs(array, dtype=np.float64)
        may_underflow = not magnitudes.item(magnitudes.argmin()) >= rounding.FLOAT32_TINY  # Also true for NaN.
        if may_underflow and np.count_nonzero(magnitudes[magnitudes < rounding.FLOAT32_TINY]):
            return Risk.RESULTS
        if magnitudes.item(magnitudes.argmax()) < self.min_limits[leaf]:
            return Risk.NONE
        is_large = magnitudes >= self.limits[leaf]
        if not np.count_nonzero(is_large):
            return Risk.NONE
        large = magnitudes[is_large]
        rounded = large[rounding.compute_rounding_errors(large) > 0]
        if not rounded.size:
            return Risk.NONE
        return Risk.RESULTS if rounded.max() >= rounding.MIN_COARSE_VALUE else Risk.FEATURES

    def _screen_input(self, leaf: Node, array: Any) -> Risk:
        if isinstance(array, list):
            rows = [array[row] for row in rounding.get_sample_indices(len(array))]
            starts = np.array([row.flat[0] for row in rows if row.size], np.float64)
            risk = max(self._screen_input(leaf, row) for row in rows)
            return risk or Risk(leaf in self.limits and rounding.has_close_values(starts, 0))
        if not rounding.is_wider_than_float32(array) or not array.size or leaf not in self.limits:
            return Risk.NONE
        is_batched = array.ndim > len(leaf.shape)
        sample = np.asarray(array[rounding.get_sample_indices(len(array))] if is_batched else array, np.float64)
        if risk := self.screen_magnitudes(leaf, sample):
            return risk
        may_underflow = abs(sample.item(0)) < rounding.FLOAT32_TINY
        if may_underflow and 0 < rounding.find_largest_magnitude(sample) < rounding.FLOAT32_TINY:
            return Risk.RESULTS
        if is_batched and rounding.has_close_values(sample, 0):
            return Risk.FEATURES
        example = sample[0] if is_batched else sample
        return Risk(any(rounding.has_close_values(example, axis) for axis in range(example.ndim)))

    # The comparison

    def check(self, feed: Feed, needs_variation: bool) -> None:
        """Raise DataError if rounding `feed`, which has the data as it was given, changes what the model computes.

        With `needs_variation`, as in training, the features must keep their digits whatever the results are.
        """
        risks = {leaf: risk for leaf, array in feed.arrays.items() if (risk := self._screen_input(leaf, array))}
        if risks:
            with np.errstate(all="ignore"), suppress(IndexRangeError):  # The kernel reports an index.
                self._compare(feed, risks, needs_variation)

    def _compare(self, feed: Feed, risks: Mapping[Node, Risk], needs_variation: bool) -> None:
        examples = _take_examples(feed, risks)
        is_scale_free = needs_variation or not self.is_loss  # A loss near 0 is all rounding noise in any case.
        causes = [leaf for leaf, risk in risks.items() if risk is Risk.RESULTS]
        for feature, is_used in self._features.items():
            if not (inputs := [leaf for leaf in find_nodes([feature], ops.Input) if leaf in risks]):
                continue
            exact, rounded = self._evaluate_feature(feature, is_used, examples)
            if not isinstance(feature.op, ops.Input) and _has_wrong_values(exact, rounded, is_scale_free):
                if self.is_loss:  # Gradients use the feature, even if the loss does not.
                    raise _make_error(inputs, examples)
                causes += inputs
            elif erased := _find_erased_range(exact, is_scale_free):
                if needs_variation:
                    raise _make_error(inputs, examples, erased if isinstance(feature.op, ops.Input) else None)
                causes += inputs
        if causes and self._has_wrong_results(examples, causes):
            raise _make_error(causes, examples)

    @cached_property
    def _features(self) -> dict[Node, Node]:
        """Each feature, with the condition on the data under which an element of it is used."""
        roots = self.compiler.prepared(self.roots, False)
        order = topological_sort(roots)
        trained = find_dependents(order, [node for node in order if isinstance(node.op, ops.Param)])
        from_data = find_dependents(order, [node for node in order if isinstance(node.op, ops.Input)])
        fixed = {node for node in order if node not in trained and not node.loops and not isinstance(node.op, ops.Scan)}
        operands = [operand for node in order if node not in fixed for operand in get_value_operands(node)]
        demands = compute_demands(roots, {node for node in fixed if node.kind == "bool"})
        return {
            node: conjunction([build.const(True), *(test for test in demands.get(node, ()) if test in fixed)])
            for node in (*operands, *roots)
            if node in fixed and node in from_data
        }

    def _evaluate(self, roots: Sequence[Node], examples: Sequence[Example], dtype: str) -> list[Sequence[np.ndarray]]:
        """Return, for each of `roots`, its value in each example."""
        common = {param: self.compiler.memory[param] for param in find_nodes(roots, ops.Param)} | {ops.PRNG_KEY: 0}
        return list(zip(*(evaluate(roots, common | values, sizes, dtype) for values, sizes in examples)))

    def _evaluate_feature(self, feature: Node, is_used: Node, examples: Sequence[Example]) -> list[np.ndarray]:
        """Return the feature in float64, with NaN where it is not used, and in float32. Axis 0 is the rows."""
        values, masks = self._evaluate([feature, is_used], examples, "float64")
        [rounded] = self._evaluate([feature], examples, "float32")
        exact = [np.where(mask, value, np.nan) for value, mask in zip(values, masks)]
        return [_stack_padded(exact), _stack_padded(rounded)]

    def _has_wrong_results(self, examples: Sequence[Example], causes: Sequence[Node]) -> bool:
        def get_relative_error(example: Example) -> float:
            values = np.concatenate([example.values[leaf] for leaf in causes], axis=None, dtype=np.float64)
            return rounding.find_largest_magnitude(rounding.compute_rounding_errors(values) / values)

        worst = sorted(examples, key=get_relative_error)[-RESULT_ROW_COUNT:]
        roots = self.compiler.prepared(self.roots, False)
        for pair in zip(self._evaluate(roots, worst, "float64"), self._evaluate(roots, worst, "float32")):
            exact, rounded = map(_stack_padded, pair)
            scale = rounding.find_largest_magnitude(exact)
            if np.any(_compute_errors(exact, rounded) > rounding.RELATIVE_TOLERANCE * scale):
                return True
        return False


def _take_examples(feed: Feed, risks: Mapping[Node, Risk]) -> list[Example]:
    """Return a sample of the rows. It has each input's extremes, without which a range could seem too narrow."""
    samples = []
    for group in feed.groups:
        rows = [rounding.get_sample_indices(len(feed.arrays[group[0]]))]
        for leaf in filter(risks.__contains__, group):
            rows += _find_extreme_rows(feed.arrays[leaf])
        samples.append(np.unique(np.concatenate(rows)))
    examples = []
    for index in range(max(map(len, samples), default=1)):
        values = dict(feed.arrays)
        sizes = {symbol: at_row(size, 0) for symbol, size in feed.sizes.items()}
        for group, sample in zip(feed.groups, samples):
            row = sample[index % len(sample)]
            for leaf in group:
                values[leaf] = feed.arrays[leaf][row]
                sizes |= {symbol: at_row(feed.sizes[symbol], row) for symbol in find_symbols(leaf.shape)}
        examples.append(Example(values, sizes))
    return examples


def _find_extreme_rows(array: Any) -> Iterator[np.ndarray]:
    """Yield the rows with the least and the greatest values of the elements that vary least in the sample."""
    if isinstance(array, list):
        return
    ranges = np.ptp(np.asarray(array[rounding.get_sample_indices(len(array))], np.float64), axis=0)
    magnitudes = np.abs(array[0], dtype=np.float64)
    narrow = np.argwhere((ranges > 0) & (ranges < rounding.MAX_RELATIVE_RANGE * magnitudes + rounding.FLOAT32_TINY))
    for index in narrow[rounding.get_sample_indices(len(narrow))]:
        column = array[:, *index]
        yield np.array([np.argmax(column == extreme.reduce(column)) for extreme in (np.fmin, np.fmax)])


def _stack_padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Stack `rows` as float64. Ragged ones are padded with NaN."""
    stacked = np.full((len(rows), *map(max, zip(*(row.shape for row in rows)))), np.nan)
    for index, row in enumerate(rows):
        stacked[index : index + 1, *map(slice, row.shape)] = row
    return stacked


def _compute_errors(exact: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(exact), np.nan_to_num(np.abs(rounded - exact), nan=np.inf), 0)


def _has_wrong_values(exact: np.ndarray, rounded: np.ndarray, is_scale_free: bool) -> bool:
    """Each element is judged against its largest magnitude in any row, or against the median if that is larger."""
    magnitudes = np.where(np.isfinite(exact), np.abs(exact), 0).max(axis=0)
    if not magnitudes.size:
        return False
    scales = np.maximum(magnitudes, np.quantile(magnitudes, 0.5, method="lower"))
    tolerances = np.maximum(rounding.RELATIVE_TOLERANCE * scales, rounding.get_tolerance(magnitudes, is_scale_free))
    return bool(np.any(_compute_errors(exact, rounded) > tolerances))


def _find_erased_range(exact: np.ndarray, is_scale_free: bool) -> tuple[tuple[int, ...], np.ndarray] | None:
    """Return the index and the values of an element whose variation across rows is erased.

    If it is erased along another axis instead, in every row, the index is empty.
    """
    for axis in range(exact.ndim if exact.size else 0):
        is_erased = rounding.find_erased_ranges(exact, axis, is_scale_free)
        if (is_erased.all(axis=0) if axis else is_erased).any():
            index = find_first(is_erased)
            return () if axis else index, np.moveaxis(exact, axis, -1)[index]
    return None


def _make_error(
    inputs: Sequence[Node], examples: Sequence[Example], erased: tuple[tuple[int, ...], np.ndarray] | None = None
) -> DataError:
    leaf = inputs[0]
    if erased:
        index, values = erased
        feature = f", feature {list(index)}," if index else ""
        if index and leaf.op.columns:
            feature = f", column {leaf.op.columns[index[0]]!r},"
        subject = f"{feature} ranges from {float(np.nanmin(values))!r} to {float(np.nanmax(values))!r}"
        loss = "most of that variation"
    else:
        values = np.concatenate([example.values[leaf] for example in examples], axis=None)
        subject = f" has values such as {values[rounding.compute_rounding_errors(values).argmax()].item()!r}"
        loss = "digits that the model depends on"
    return DataError(
        f"input {leaf.op.name!r}{subject}, and float32, the model's default dtype, would round away {loss}: "
        'subtract an offset from the data or rescale it, or compile with dtype="float64"; '
        'an explicit dtype="float32" accepts the rounding'
    )
