"""The gamma function at integers, and the ratios of gamma functions whose poles may cancel.

Each ratio is a weight times an exponential, so that no single gamma overflows. With the reflection formula, every
logarithm is taken at a positive argument, and the poles are zeros of sines in the weight. Formulas show neither this
nor the products that give exact values at integers.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy as sp

from symnet.ir import ops
from symnet.ir.functions.table import HALF, f
from symnet.ir.node import Node, Operand
from symnet.ir.ops import Elementwise

MAX_FACTORIAL = 170  # The last that is finite in float64.
FACTORIAL_STRIDE = 8  # Between the factorials that are constants.
MAX_FACTORS = 22  # float64 holds no product of more consecutive integers exactly,
MAX_BINOMIAL_STEPS = 28  # and no binomial coefficient with both k and n - k above this.
LARGE_BINOMIAL_STEPS = 5  # Each step doubles the value at least, so only these last can overflow the significand.


def is_integer(x: Node) -> Node:
    return f("eq", f("floor", x), x)


def _is_integer_in(x: Node, low: int, high: int) -> Node:
    return f("and", is_integer(x), f("and", x >= low, x <= high))


def _compute_parity_sign(n: Node) -> Node:
    return f("where", is_integer(n / 2), 1.0, -1.0)


def _apply_to_multiple_of_pi(name: str, x: Node) -> Node:
    """sin(πx) or cos(πx). Subtracting the nearest integer first is exact, so the sine is 0 at each integer."""
    below = f("floor", x)
    nearest = f("where", x - below < HALF, below, below + 1)
    return _compute_parity_sign(nearest) * f(name, math.pi * (x - nearest))


# Exact values. Each function gives NaN where it does not apply.


def _prefer(exact: Node, otherwise: Node) -> Node:
    return f("where", f("eq", exact, exact), exact, otherwise)


def compute_gamma(x: Node) -> Node:
    """The definition of Γ(x)."""
    n = f("real", x) - 1
    start = f("floor", n / FACTORIAL_STRIDE) * FACTORIAL_STRIDE
    factorial: Operand = 1.0
    for k in range(FACTORIAL_STRIDE, MAX_FACTORIAL, FACTORIAL_STRIDE):
        factorial = f("where", n < k, factorial, float(math.factorial(k)))
    factors = [f("where", n - k > start, n - k, 1) for k in range(FACTORIAL_STRIDE - 1)]
    general = f("gamma_sign", x) * f("exp", f("loggamma", x))
    return f("where", _is_integer_in(x, 1, MAX_FACTORIAL + 1), factorial * math.prod(factors), general)


def _limit_steps(count: Node, limit: int) -> int:
    return (
        int(min(abs(count.legacy_attr), limit))
        if isinstance(count.op, ops.Const) and count.legacy_attr.is_finite
        else limit
    )


def _multiply_consecutive(x: Node, count: Node, stride: int) -> Node:
    """x (x + stride) ... with `count` factors. For a negative count, 1 / ((x - stride) (x - 2 stride) ...)."""
    x, is_reciprocal = f("real", x), count < 0
    first, direction = f("where", is_reciprocal, x - stride, x), f("where", is_reciprocal, -stride, stride)
    product: Operand = 1.0
    for k in range(_limit_steps(count, MAX_FACTORS)):
        product = f("where", f("abs", count) > k, product * (first + k * direction), product)
    value = f("where", is_reciprocal, 1 / product, product)
    return f("where", _is_integer_in(count, -MAX_FACTORS, MAX_FACTORS), value, math.nan)


def _multiply_binomial(n: Node, k: Node) -> Node:
    """The multiplicative formula, whose partial products are binomial coefficients too."""
    step_count = _limit_steps(k, MAX_BINOMIAL_STEPS)
    n, k = f("real", n), f("real", k)
    is_negated = f("and", is_integer(n), n < 0)  # C(n, k) = (-1)^k C(k - n - 1, k)
    top = f("where", is_negated, k - n - 1, n)
    count = f("where", is_integer(n), f("min", k, top - k), k)
    product: Operand = 1.0
    for step in reversed(range(step_count)):
        factor, divisor = top - step, count - step
        if step < LARGE_BINOMIAL_STEPS:
            quotient = f("floor", product / divisor + HALF)
            following = quotient * factor + (product - quotient * divisor) * factor / divisor
        else:
            following = product * factor / divisor
        product = f("where", divisor > 0, following, product)
    value = f("where", is_negated, _compute_parity_sign(k), 1) * product
    is_finite = f("abs", value) < math.inf
    return f("where", f("and", _is_integer_in(count, 0, MAX_BINOMIAL_STEPS), is_finite), value, math.nan)


def _multiply_beta(x: Node, y: Node) -> Node:
    larger = f("real", f("max", x, y))
    value = 1 / (larger * _multiply_binomial(larger + f("min", x, y) - 1, larger))
    return f("where", f("and", f("and", is_integer(x), is_integer(y)), larger > 0), value, math.nan)


# The general case: Γ(z) = exp(log_magnitude(z)) / gamma_weight(z).


def _reflect(z: Node) -> Node:
    return f("where", f("reflects", z), 1 - z, z)


def _compute_log_magnitude(z: Node) -> Node:
    return f("where", f("reflects", z), -1, 1) * f("log_abs_gamma", _reflect(z))


def _compute_gamma_weight(z: Node) -> Node:
    return f("where", f("reflects", z), f("sin_pi", z) / sp.pi, f("unreflected_sign", z))


def _differentiate_gamma_weight(z: Node) -> Node:
    return f("where", f("reflects", z), f("cos_pi", z), 0)


def _is_pole(z: Node) -> Node:
    return f("and", f("reflects", z), is_integer(z))


def _differentiate_sine_ratio(a: Node, d: Node) -> tuple[Node, Node]:
    """sin(π(a - d)) / sin(πa) is cos(πd) - sin(πd) cot(πa). At an integer d it does not vary with a, even at a pole."""
    sine, is_cancelled = f("sin_pi", a), f("and", is_integer(a), is_integer(d))
    by_a = f("sin_pi", d) * sp.pi / sine**2
    by_d = (f("sin_pi", d) + f("cos_pi", d) * f("cos_pi", a) / sine) * -sp.pi
    return f("where", is_cancelled, 0, by_a), f("where", is_cancelled, 0, by_d)


class GammaRatio(NamedTuple):
    """Γ(a) / Γ(b) · Γ(c) ** power, where the poles of Γ(a) and Γ(b) cancel if a - b is an integer."""

    a: Node
    b: Node
    difference: Node  # a - b, without the rounding of a and b.
    c: Node | None = None
    power: int = 0

    def compute_exponent(self) -> Node:
        exponent = _compute_log_magnitude(self.a) - _compute_log_magnitude(self.b)
        if self.c is None:
            return exponent
        term = _compute_log_magnitude(self.c)
        return exponent + term if self.power > 0 else exponent - term

    def compute_weight(self) -> Node:
        return self._zero_at_opposed_poles(self._apply_third_weight(self._compute_pair_weight()))

    def compute_value(self) -> Node:
        weight = self.compute_weight()
        return f("xexpy", weight, self.compute_exponent())

    def differentiate(self, value: Node, rate_a: int, rate_b: int, rate_c: int = 0) -> Node:
        """Return the derivative of the ratio, which is `value`, where a, b and c change at these rates."""
        rates = [(self.a, rate_a), (self.b, -rate_b), (self.c, self.power * rate_c)]
        digammas = [rate * f("polygamma", 0, _reflect(z)) for z, rate in rates if z is not None and rate]
        weight_derivative = self._apply_third_weight(self._differentiate_pair_weight(rate_a, rate_b))
        is_reflected = f("or", f("reflects", self.a), f("reflects", self.b))
        if self.c is not None and rate_c:
            third = rate_c * _differentiate_gamma_weight(self.c)
            third = -third / _compute_gamma_weight(self.c) ** 2 if self.power > 0 else third
            weight_derivative = weight_derivative + self._compute_pair_weight() * third
            is_reflected = f("or", is_reflected, f("reflects", self.c))
        from_weight = f("where", is_reflected, weight_derivative * f("exp", self.compute_exponent()), 0)
        return self._zero_at_opposed_poles(value * sum(digammas[1:], digammas[0]) + from_weight)

    def _compute_pair_weight(self) -> Node:
        a, b, difference = self.a, self.b, self.difference
        cancelled = f("sine_ratio", a, difference)
        quotient = _compute_gamma_weight(b) / _compute_gamma_weight(a)
        return f("where", f("and", self._is_pair_reflected(), is_integer(difference)), cancelled, quotient)

    def _differentiate_pair_weight(self, rate_a: int, rate_b: int) -> Node:
        a, b, difference = self.a, self.b, self.difference
        from_a = rate_a * self._compute_pair_weight() * _differentiate_gamma_weight(a)
        general = (rate_b * _differentiate_gamma_weight(b) - from_a) / _compute_gamma_weight(a)
        if rate_a != rate_b:
            return general
        return f("where", self._is_pair_reflected(), rate_a * _differentiate_sine_ratio(a, difference)[0], general)

    def _is_pair_reflected(self) -> Node:
        return f("and", f("reflects", self.a), f("reflects", self.b))

    def _apply_third_weight(self, x: Node) -> Node:
        if self.c is None:
            return x
        return x / _compute_gamma_weight(self.c) if self.power > 0 else x * _compute_gamma_weight(self.c)

    def _zero_at_opposed_poles(self, x: Node) -> Node:
        """As in sympy, binomial(n, k) is 0 at a negative integer k, even if n is one too."""
        if self.c is None or self.power > 0:
            return x
        return f("where", f("and", _is_pole(self.a), _is_pole(self.c)), 0, x)


def _make_beta_ratio(x: Node, y: Node) -> GammaRatio:
    """The operand that may be at a pole is paired with x + y."""
    is_swapped = f("reflects", y)
    paired, other = f("where", is_swapped, y, x), f("where", is_swapped, x, y)
    return GammaRatio(paired, x + y, -other, other, 1)


RATIOS: dict[str, Callable[[Node, Node], GammaRatio]] = {
    "rising_factorial": lambda x, k: GammaRatio(f("real", x) + k, x, k),
    "falling_factorial": lambda x, k: GammaRatio(x + 1, x - k + 1, k),
    "binomial": lambda n, k: GammaRatio(n + 1, n - k + 1, k, k + 1, -1),
    "beta": _make_beta_ratio,
}


def _differentiate_ratio(name: str, *rates: tuple[int, ...]) -> Callable[[Node, Node], tuple[Node, ...]]:
    """`rates` has the derivatives of a, b and c with respect to each operand."""
    return lambda x, y: tuple(RATIOS[name](x, y).differentiate(f(name, x, y), *rate) for rate in rates)


def _differentiate_beta(x: Node, y: Node) -> tuple[Node, Node]:
    paired, other = _differentiate_ratio("beta", (1, 1, 0), (0, 1, 1))(x, y)
    return f("where", f("reflects", y), other, paired), f("where", f("reflects", y), paired, other)


def _make_ratio_row(name: str, formula: Any, slopes: Any, multiply: Callable[[Node, Node], Node]) -> Elementwise:
    def define(x: Node, y: Node) -> Node:
        return _prefer(multiply(x, y), RATIOS[name](x, y).compute_value())

    return Elementwise(formula, slopes, definition=define)


GAMMA_ROWS: dict[str, Elementwise] = {
    "rising_factorial": _make_ratio_row(
        "rising_factorial",
        lambda x, k: f("gamma", x + k) / f("gamma", x),
        _differentiate_ratio("rising_factorial", (1, 1), (1, 0)),
        lambda x, k: _multiply_consecutive(x, k, 1),
    ),
    "falling_factorial": _make_ratio_row(
        "falling_factorial",
        lambda x, k: f("gamma", x + 1) / f("gamma", x - k + 1),
        _differentiate_ratio("falling_factorial", (1, 1), (0, -1)),
        lambda x, k: _multiply_consecutive(x, k, -1),
    ),
    "binomial": _make_ratio_row(
        "binomial",
        lambda n, k: f("gamma", n + 1) / (f("gamma", k + 1) * f("gamma", n - k + 1)),
        _differentiate_ratio("binomial", (1, 1, 0), (0, -1, 1)),
        _multiply_binomial,
    ),
    "beta": _make_ratio_row(
        "beta", lambda x, y: f("gamma", x) * f("gamma", y) / f("gamma", x + y), _differentiate_beta, _multiply_beta
    ),
    "sin_pi": Elementwise(
        lambda x: f("sin", x * sp.pi),
        lambda x: (f("cos_pi", x) * sp.pi,),
        definition=lambda x: _apply_to_multiple_of_pi("sin", x),
    ),
    "cos_pi": Elementwise(
        lambda x: f("cos", x * sp.pi),
        lambda x: (f("sin_pi", x) * -sp.pi,),
        definition=lambda x: _apply_to_multiple_of_pi("cos", x),
    ),
    "sine_ratio": Elementwise(  # Used only where d is an integer.
        lambda a, d: f("sin_pi", a - d) / f("sin_pi", a),
        _differentiate_sine_ratio,
        definition=lambda a, d: f("with_slope", _compute_parity_sign(d), a, 0),
        is_costly=False,
    ),
    # The sign of Γ(z) where it is not reflected, which is 1. Formulas use that branch for every z.
    "unreflected_sign": Elementwise(
        lambda z: f("gamma_sign", z), definition=lambda z: f("with_slope", 1.0, z, 0), is_costly=False
    ),
    # Whether Γ(z) is computed by reflection. Both branches are equal between the poles, so it is shown as false.
    "reflects": Elementwise(lambda z: sp.false, None, definition=lambda z: z < HALF, result="bool", is_costly=False),
    # A product of gammas x, computed through logarithms, and the same product y computed directly. y is exact at
    # small integers, but may overflow or underflow.
    "gamma_product": Elementwise(
        lambda x, y: x,
        lambda x, y: (1, 0),
        definition=lambda x, y: f("where", f("and", f("abs", y) > 1e-30, f("abs", y) < math.inf), y, x),
        is_costly=False,
    ),
}
