"""Sums whose constant loses digits that matter when it is rounded to a floating-point type.

sympy turns `1 - p + 1e-8` into `1.00000001 - p`, which is `1 - p` in float32. Such a constant is added in two parts.
"""

import math
from fractions import Fraction
from functools import lru_cache

import numpy as np

from symnet.ir import build, legacy, ops
from symnet.ir.node import Node, fn
from symnet.ir.traversal import skip_labels

MAX_DENOMINATOR = 1000  # Of the simple fraction beside which an epsilon is looked for.
MAX_EPSILON = 1.5e-4  # Beside an integer. It shrinks with the square of the denominator, to exclude coincidences.
MIN_RELATIVE_EPSILON = 8e-16  # A smaller difference is the rounding error of a float64, as in 0.1 + 0.2.
MAX_DECIMAL_EPSILON = 2e-8  # Below it, float64 has lost digits of the epsilon, and its decimal form restores them.
MIN_ROUNDING_ERROR = 1e-5  # Of a constant without an epsilon, for it to be split.
FLOAT32_DIGITS = 6

type Epsilons = dict[Node, tuple[Node, float]]  # For a sum: the sum without its epsilon, and the epsilon.


def split_sum(node: Node, epsilons: Epsilons) -> Node | None:
    """Return an equal sum in which no constant loses such digits, or None if `node` needs no change.

    Call it for operands before their users, with the same `epsilons`: an epsilon is added after all other terms.
    """
    if node.op not in (fn.add, fn.sub) or node.kind != "real":
        return None
    if not epsilons and not isinstance(node.args[0].op, ops.Const) and not isinstance(node.args[1].op, ops.Const):
        return None
    (left, left_epsilon), (right, right_epsilon) = (
        _split_epsilon(arg) if isinstance(arg.op, ops.Const) else epsilons.get(skip_labels(arg), (arg, 0.0))
        for arg in node.args
    )
    sign = 1 if node.legacy_attr == "add" else -1
    (left, left_low), (right, right_low) = (
        _split_large(x) if isinstance(x.op, ops.Const) else (x, 0.0) for x in (left, right)
    )
    if not (left_epsilon or right_epsilon or left_low or right_low):
        return None
    total = legacy.apply(node.legacy_attr, left, right)
    if low := left_low + sign * right_low:
        total = total + low
    if epsilon := left_epsilon + sign * right_epsilon:
        epsilons[node] = epsilons[total + epsilon] = (total, epsilon)
        return total + epsilon
    return total


@lru_cache(maxsize=1024)
def _split_epsilon(constant: Node) -> tuple[Node, float]:
    """Split a constant such as 1.00000001 into a simple fraction and an epsilon, which is 0 for any other."""
    number = constant.legacy_attr
    if constant.kind != "real" or not (number.is_Rational or number.is_Float) or not math.isfinite(float(number)):
        return constant, 0.0
    exact = Fraction(number.p, number.q) if number.is_Rational else Fraction(float(number))
    simple = exact.limit_denominator(MAX_DENOMINATOR)
    epsilon = exact - simple
    if not simple or not epsilon or abs(epsilon) * simple.denominator**2 > MAX_EPSILON:
        return constant, 0.0
    if number.is_Float and abs(epsilon) < MIN_RELATIVE_EPSILON * abs(simple):
        return constant, 0.0
    if number.is_Float:
        is_tiny = abs(epsilon) < MAX_DECIMAL_EPSILON
        epsilon = Fraction(f"{float(number):.16g}") - simple if is_tiny else exact - Fraction(float(simple))
    return build.const(float(simple)), float(epsilon)


@lru_cache(maxsize=1024)
def _split_large(constant: Node) -> tuple[Node, float]:
    """Split a constant such as 2460000.45 into the nearest float32 and the remainder, which is 0 for any other."""
    value = float(constant.legacy_attr)
    if not abs(value) < float(np.finfo(np.float32).max) or float(f"{value:.{FLOAT32_DIGITS}g}") == value:
        return constant, 0.0
    high = float(np.float32(value))
    return (build.const(high), value - high) if abs(value - high) > MIN_ROUNDING_ERROR else (constant, 0.0)


def needs_split(node: Node) -> bool:
    """Return whether `node` is a constant that `split_sum` adds in two parts."""
    return isinstance(node.op, ops.Const) and bool(_split_epsilon(node)[1] or _split_large(node)[1])
