"""A static estimate of how large an input may be before the formulas can amplify its rounding to float32.

Data that is only multiplied by parameters has no such limit, since rounding it is no worse than rounding them. Nor has
a target, which a prediction is meant to cancel. So an ordinary network needs no check of its data's magnitudes.
"""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from symnet.ir import Node, find_dependents, fn, ops, skip_labels, topological_sort
from symnet.model.rounding import FLOAT32_MAX, MIN_COARSE_VALUE, MIN_LARGE_VALUE

# These keep a relative error as it is.
NEUTRAL_OPS = frozenset(
    ("named", "view", "reshape", "place", "gather", "where", "real", "neg", "abs", "max", "min", "mul", "div")
)
COMPRESSING_OPS = frozenset(("log", "log1p", "sqrt"))  # These amplify only an underflow.


def get_value_operands(node: Node) -> Sequence[Node]:
    """Return the operands that are not indices."""
    return node.args[:1] if isinstance(node.op, ops.Gather | ops.Scatter) else node.args


@np.errstate(all="ignore")
def compute_magnitude_limits(roots: Sequence[Node], is_loss: bool) -> dict[Node, Any]:
    """Return a limit, or one for each element, for each input that `roots` use as a real number. It may be infinite."""
    order = topological_sort(roots)
    trained = find_dependents(order, [node for node in order if isinstance(node.op, ops.Param)])
    from_data = find_dependents(order, [node for node in order if isinstance(node.op, ops.Input)])
    limits: dict[Node, Any] = {root: np.inf for root in roots if root.kind == "real"}
    gains: dict[Node, Any] = {}  # How much constant factors scale an error before it meets a parameter.
    for node in reversed(order):
        if node not in from_data and not isinstance(node.op, ops.Scan):
            continue
        gain = 1.0 if node in trained else gains.get(node, 1.0)
        is_real = node.kind == "real" or any(operand.kind == "real" for operand in node.args)
        for position, operand in enumerate(get_value_operands(node)):
            if operand in from_data and (is_real or node in limits):
                factor = _get_constant_factor(node, position)
                limit = _get_operand_limit(node, position, limits.get(node, np.inf) / factor, gain, trained, is_loss)
                is_elementwise = isinstance(node.op, ops.Elementwise | ops.Label) and node.shape == operand.shape
                limits[operand] = np.fmin(limits.get(operand, np.inf), limit if is_elementwise else np.min(limit))
                gains[operand] = np.fmax(
                    gains.get(operand, 0), gain * factor if is_elementwise else np.max(gain * factor)
                )
    return {node: limit for node, limit in limits.items() if isinstance(node.op, ops.Input)}


def _get_operand_limit(
    node: Node, position: int, inherited: Any, gain: Any, trained: Container[Node], is_loss: bool
) -> Any:
    name = node.legacy_attr if isinstance(node.op, ops.Elementwise) else node.legacy_op
    if name in COMPRESSING_OPS:
        return FLOAT32_MAX
    if name == "div" and position:
        return np.fmin(inherited, FLOAT32_MAX)
    if name in NEUTRAL_OPS or (node.kind == "int" and all(operand.kind != "real" for operand in node.args)):
        return inherited
    if node not in trained:
        return np.divide(MIN_LARGE_VALUE, gain)
    is_product = name == "contract" and node.args[1 - position] in trained
    is_residual = is_loss and name in ("add", "sub") and not _is_offset(node.args[1 - position], trained)
    return np.inf if is_product or is_residual else MIN_COARSE_VALUE


def _is_offset(term: Node, trained: Container[Node]) -> bool:
    """Whether `term` could cancel data by itself: it is a constant, or a sum such as `prediction - start`."""
    is_sum = term.op in (fn.add, fn.sub)
    return isinstance(term.op, ops.Const) or (
        is_sum and term in trained and any(part not in trained for part in term.args)
    )


def _get_constant_factor(node: Node, position: int) -> Any:
    """Return the magnitude of the constant that `node` multiplies its operand at `position` by, or 1."""
    is_scaling = isinstance(node.op, ops.Elementwise) and (
        node.legacy_attr == "mul" or (node.legacy_attr == "div" and not position)
    )
    other = skip_labels(node.args[1 - position]) if is_scaling else node
    if not isinstance(other.op, ops.Const | ops.ConstArray):
        return 1.0
    magnitude = np.abs(
        np.asarray(float(other.legacy_attr) if isinstance(other.op, ops.Const) else other.op.values, np.float64)
    )
    return magnitude if node.legacy_attr == "mul" else 1 / magnitude
