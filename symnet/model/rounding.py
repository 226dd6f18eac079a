"""Tests on arrays for what rounding to float32 would lose."""

from functools import lru_cache

import numpy as np

FLOAT32_TINY = float(np.finfo(np.float32).tiny)
FLOAT32_MAX = float(np.finfo(np.float32).max)
MIN_LARGE_VALUE = 2.0**10  # From here up, float32's spacing is 1.2e-4 or more, so ordinary updates are rounded away.
MIN_COARSE_VALUE = 2.0**20  # From here up, it is 0.125 or more.
ABSOLUTE_TOLERANCE = 2.0**-14  # The rounding error at MIN_LARGE_VALUE.
RELATIVE_TOLERANCE = 1e-3
MIN_LEVELS = 64  # A range is erased if float32 has fewer values than this in it, and the data falls between them.
MAX_RELATIVE_RANGE = MIN_LEVELS * 2.0**-23  # No wider range, relative to the values, has so few.
NOISE_FLOOR = 2.0**-43  # A narrower relative range is the rounding noise of a constant in float64.
MIN_ULPS, MAX_ULPS = int(NOISE_FLOOR * 2**52), int(MAX_RELATIVE_RANGE * 2**53)  # The two ranges, in steps of float64.
BASELINE_TOLERANCE = 0.01  # Relative. Ranges that end this close to each other share a baseline.
SAMPLE_SIZE = 16


def is_wider_than_float32(array: np.ndarray) -> bool:
    return array.itemsize > (4 if array.dtype.kind == "f" else 2)


@np.errstate(all="ignore")
def compute_rounding_errors(values: np.ndarray) -> np.ndarray:
    """Return the absolute errors, with 0 for a value that is not finite."""
    return np.where(np.isfinite(values), np.abs(values - values.astype(np.float32)), 0)


def find_largest_magnitude(array: np.ndarray) -> float:
    """Return the largest finite magnitude, or 0."""
    largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return largest if np.isfinite(largest) else float(np.abs(array[np.isfinite(array)]).max(initial=0))


@lru_cache(maxsize=64)
def get_sample_indices(count: int) -> np.ndarray:
    """Multiples of the golden ratio spread evenly over an axis, and never fall in phase with periodic data."""
    if count <= SAMPLE_SIZE:
        return np.arange(count)
    return (np.arange(SAMPLE_SIZE) * (5**0.5 - 1) / 2 % 1 * count).astype(int)


def has_close_rows(array: np.ndarray) -> bool:
    """A quick screen: whether the first and last rows differ in some feature by so little that it may be erased."""
    if array.ndim == 1:
        first, last = array.item(0), array.item(-1)
        return first != last and abs(first - last) < MAX_RELATIVE_RANGE * abs(first)
    bits = array.astype(np.float64, copy=False).view(np.int64)
    distances = _count_ulps(bits[0], bits[-1])
    return distances.item(distances.argmin()) < MAX_ULPS


def has_close_values(values: np.ndarray, axis: int) -> bool:
    """A screen that outliers do not defeat: whether a quarter of the sampled pairs along `axis` are that close."""
    lines = values.view(np.int64).swapaxes(0, axis)
    if len(lines) > SAMPLE_SIZE:
        lines = lines[get_sample_indices(len(lines))]
    is_close = _count_ulps(lines[1:], lines[:-1]) < MAX_ULPS
    return bool(np.count_nonzero(is_close) and is_close.sum(axis=0).max() >= len(lines) // 4)


def _count_ulps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Take the bit patterns of floats, which differ by the count of floats between them. Below MIN_ULPS it wraps."""
    return (np.abs(first - second) - MIN_ULPS).view(np.uint64)


@np.errstate(all="ignore")
def find_erased_ranges(values: np.ndarray, axis: int, is_scale_free: bool) -> np.ndarray:
    """Return whether float32 erases the variation along `axis`, for each index of the other axes. NaN is skipped.

    A loss below ABSOLUTE_TOLERANCE counts only if `is_scale_free`, and nothing else in `values` varies much more.
    """
    values = np.where(np.isfinite(values), values, np.nan)
    low, high = np.fmin.reduce(values, axis), np.fmax.reduce(values, axis)
    ranges = high - low
    errors = compute_rounding_errors(values).max(axis)
    magnitudes = np.maximum(np.abs(low), np.abs(high))
    is_narrow = ranges < 2 * MIN_LEVELS * errors
    is_erased = is_narrow & (ranges > NOISE_FLOOR * magnitudes)
    is_erased &= np.minimum(errors, ranges) > get_tolerance(ranges, is_scale_free)

    # The tails of a sampled peak are narrow too, but they sit on the baseline of a feature that varies well.
    is_resolved = ~is_narrow & (ranges > 0)
    ends = np.sort(np.concatenate([low[is_resolved], high[is_resolved]]))
    margins = BASELINE_TOLERANCE * magnitudes
    return is_erased & (np.searchsorted(ends, low - margins) == np.searchsorted(ends, high + margins))


def get_tolerance(scales: np.ndarray, is_scale_free: bool) -> float:
    """Return the largest absolute error that is negligible in any case, beside values of these `scales`."""
    if not is_scale_free:
        return ABSOLUTE_TOLERANCE
    return min(ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE * find_largest_magnitude(np.asarray(scales)))
