"""Whether float32 can hold what is known when a model is compiled: its constants and its initial values."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from symnet.ir import Node, ops
from symnet.model import rounding
from symnet.model.arrays import BadValue, numeric

MAX_FACTOR = 2.0**60  # The square of a larger factor, or of the reciprocal of one, is at the end of float32's range.


def initial_value_needs_float64(value: Any) -> bool:
    try:
        largest = rounding.find_largest_magnitude(numeric(value))
    except BadValue:  # An initializer, or a value that Params refuses.
        return False
    return largest >= rounding.MIN_LARGE_VALUE or 0 < largest < rounding.FLOAT32_TINY


def constants_need_float64(nodes: Iterable[Node]) -> bool:
    for node in nodes:
        if isinstance(node.op, ops.ConstArray) and _array_needs_float64(node.op.values):
            return True
        if isinstance(node.op, ops.Elementwise) and any(operand.kind == "real" for operand in (node, *node.args)):
            constants = (float(operand.legacy_attr) for operand in node.args if isinstance(operand.op, ops.Const))
            if any(_scalar_needs_float64(constant, node.legacy_attr) for constant in constants):
                return True
    return False


def _scalar_needs_float64(value: float, function: str) -> bool:
    """`value` is an operand of `function`."""
    magnitude = abs(value)
    if not 0 < magnitude < math.inf:
        return False
    if not rounding.FLOAT32_TINY <= magnitude <= rounding.FLOAT32_MAX:
        return True
    if function in ("add", "sub"):  # The constant of a sum is added in two parts where it needs them.
        return False
    if np.float32(magnitude) == 1:  # As in clip(p, 1e-8, 1 - 1e-8).
        return abs(magnitude - 1) > rounding.NOISE_FLOOR
    is_sentinel = value < -1 or (value > 1 and f"{value:e}".startswith("1.000000"))  # As in mask * -1e30.
    return function in ("mul", "div", "pow") and not 1 / MAX_FACTOR <= magnitude <= MAX_FACTOR and not is_sentinel


def _array_needs_float64(values: np.ndarray) -> bool:
    largest = rounding.find_largest_magnitude(values)
    if largest < rounding.MIN_LARGE_VALUE:
        return 0 < largest < 1 / MAX_FACTOR
    values = values.astype(np.float64, copy=False)
    coarse = values[(values >= rounding.MIN_COARSE_VALUE) | (values <= -rounding.MIN_COARSE_VALUE)]
    is_sentinel = bool(np.all(coarse == coarse.min(initial=0)))  # As in an additive mask.
    if largest > rounding.FLOAT32_MAX or (rounding.compute_rounding_errors(coarse).any() and not is_sentinel):
        return True
    return any(rounding.find_erased_ranges(values, axis, is_scale_free=False).any() for axis in range(values.ndim))
