"""Functions that stand in for a formula which floating point would spoil. Readers are shown the formula.

So each formula here is written with `f`, in the functions that readers know, and serves for nodes as well as for sympy.
"""

import math
import operator

import sympy as sp

from symnet.ir import ops
from symnet.ir.build import broadcast_to
from symnet.ir.functions.gamma import GAMMA_ROWS, is_integer
from symnet.ir.functions.table import ANY, HALF, POSITIVE, UNIT, f, special, standard
from symnet.ir.functions.taylor import TANGENTS
from symnet.ir.node import Node, Operand
from symnet.ir.ops import Elementwise

ERF_SCALE = 2 / sp.sqrt(sp.pi)
TAIL = -10  # Of the normal distribution.


def _unless_zero(x: Node, value: Node) -> Node:
    return f("where", f("eq", x, 0), 0, value)


def _finite_or(x: Node, otherwise: Operand) -> Node:
    return f("where", f("abs", x) < sp.oo, x, otherwise)


def _tame(x: Node, y: Node) -> Node:
    return f("where", f("eq", y, 0), _finite_or(x, 0), x)


def _gap(x: Node, y: Node) -> Node:
    return f("where", f("eq", x, y), 0, x - y)


def _logistic_error(x: Node, y: Node) -> Node:
    tail = f("sigmoid", -f("abs", x))
    return f("where", x > 0, (1 - y) - tail, tail - y)


def _binary_entropy(logit: Node) -> Node:
    return f("sigmoid", logit) * f("softplus", -logit) + f("sigmoid", -logit) * f("softplus", logit)


def _log1mexp(x: Node) -> Node:
    return f("where", x > -math.log(2), f("log", -f("expm1", x)), f("log1p", -f("exp", x)))


def _logcosh(x: Node) -> Node:
    size, half = f("abs", x), f("sinh", x / 2)
    return f("where", size < 20, f("log1p", 2 * half * half), size - math.log(2))


def _mills_fraction(x: Node) -> Node:
    """Laplace's continued fraction for φ(x)/Φ(x). It has converged below TAIL, before float32's Φ underflows."""
    ratio = -x
    for k in range(16, 0, -1):
        ratio = k / ratio - x
    return ratio


def _log_normal_cdf(x: Node) -> Node:
    far = -(x / 2) * x - f("log", _mills_fraction(x)) - math.log(2 * math.pi) / 2
    tail = f("normal_cdf", -f("abs", x))
    return f("where", x < TAIL, far, f("where", x < 0, f("log", tail), f("log1p", -tail)))


def _hypot_excess(x: Node, y: Node) -> Node:
    wide = f("hypot", x, y) + f("abs", x)
    return f("where", x > 0, y * (y / wide), wide)


def _series(x: Node, coefficients: list[float]) -> Node:
    """c₀x + c₁x³ + c₂x⁵ + ..."""
    total: Operand = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * (x * x) + coefficient
    return x * total


def _bernoulli_slope(x: Node) -> Node:
    """Near 0, where the quotient cancels, by its Taylor series."""
    near = _series(x, [float(sp.bernoulli(k)) / math.factorial(k - 1) for k in range(2, 24, 2)]) - HALF
    return f("where", f("abs", x) < 1, near, (1 - f("bernoulli", -x)) / f("expm1", x))


def _bernoulli_curvature(x: Node) -> Node:
    quotient = (2 * f("bernoulli_slope", x) + f("bernoulli", x)) / f("expm1", -x)
    return f("where", f("eq", x, 0), sp.Rational(1, 6), quotient)


def _sinc_slope(x: Node) -> Node:
    """Near 0, where the quotient cancels, by its Taylor series."""
    near = _series(x, [(-1) ** k * 2 * k / math.factorial(2 * k + 1) for k in range(1, 10)])
    return f("where", f("abs", x) < 1, near, (f("cos", x) - f("sin", x) / x) / x)


def _power_less_one(power: Node, logarithm: Node) -> Node:
    """The logarithm of a negative base is NaN, which fails the test."""
    return f("where", f("abs", logarithm) < 1, f("expm1", logarithm), power - 1)


def lowered(exponent: Node, base: Node) -> Operand:
    """The exponent in a power's slope."""
    return exponent.legacy_attr - 1 if isinstance(exponent.op, ops.Const) else f("lowered", exponent, base)


def _hill_slopes(x: Node, k: Node, n: Node) -> tuple[Node, Node, Node]:
    both = f("hill", x, k, n) * f("hill", k, x, n)
    by_n = f("where", f("live", f("ne", both, 0)), f("xlogy", both, x / k), 0)  # Its own slopes have log 0 in them.
    return f("hill_slope", x, k, n), -f("hill_slope", k, x, n), by_n


def _hill_slope(x: Node, k: Node, n: Node) -> Node:
    """At 0 the curve leaves its floor, or for n < 0 its ceiling, as |n|-th power."""
    at_zero = n * f("tame", (x / k) ** (f("abs", n) - 1) / k, n)
    return f("where", f("eq", x, 0), at_zero, n * f("hill", x, k, n) * f("hill", k, x, n) / x)


def _hill_curvatures(x: Node, k: Node, n: Node) -> tuple[Node, Node, Node]:
    slope, tilt = f("hill_slope", x, k, n), f("hill", k, x, n) - f("hill", x, k, n)
    by_x = n * (f("abs", n) - 1) * f("tame", (x / k) ** (f("abs", n) - 2), f("abs", n) - 1) / k**2
    by_x = f("where", f("eq", x, 0), by_x - 2 * f("sign", n) * slope**2, slope * (n * tilt - 1) / x)
    by_n = f("xdivy", f("hill", x, k, n) * f("hill", k, x, n), x) + f("xlogy", slope * tilt, x / k)
    by_k = f("where", f("eq", k, 0), f("hill_slope", k, x, n) / x, slope / k)
    return by_x, -(n * tilt * by_k), by_n


def _erf_difference(x: Node, y: Node) -> Node:
    side = f("sign", x)
    in_one_tail = f("min", side * x, side * y) > HALF
    return f("where", in_one_tail, side * (f("erfc", side * y) - f("erfc", side * x)), f("erf", x) - f("erf", y))


def _normal_difference(x: Node, y: Node) -> Node:
    side = f("where", x + y > 0, -1, 1)
    return side * (f("normal_cdf", side * x) - f("normal_cdf", side * y))


def _relative_difference(x: Node, y: Node) -> Node:
    """exp(x) - exp(y), over the larger of the two."""
    gap = _gap(x, y)
    return f("where", gap > 0, -1, 1) * f("expm1", -f("abs", gap))


def _direction_slopes(x: Node, y: Node) -> tuple[Node, Node]:
    along, across, length = f("direction", x, y), f("direction", y, x), f("hypot", x, y)
    return across**2 / length, -(along * across) / length


def _select_by_precision(x: Node, for_float32: float, for_float64: float) -> Node:
    """A constant for the precision that the finite `x` is computed in. 1e300 overflows only in float32."""
    return f("where", f("abs", x - x + 1e300) < sp.oo, for_float64, for_float32)


def _shared_shift(largest: Node, smallest: Node) -> Node:
    """The shift nearest to 0 between the two exponents. It leaves the range only where the formula as written does.

    If that leaves an exponential out of range, the largest exponent, moved as far as the smallest needs. If no shift
    keeps both in range, it moves no further than to 0.
    """
    least_change = f("max", f("min", largest, 0), smallest)
    limit, reach = _select_by_precision(largest, 87.3, 708.3), _select_by_precision(largest, 80, 690)
    is_in_range = f("max", largest - least_change, least_change - smallest) < limit
    least = f(
        "where", largest - smallest <= 2 * reach, largest - reach, f("max", largest - reach, f("min", largest, 0))
    )
    return f("where", is_in_range, least_change, f("max", f("min", largest, smallest + reach), least))


def _weight_exponent(weight: Node) -> Node:
    """log |weight|, as far as its exponential is in range. It is 0 for a moderate weight, which needs no shift."""
    logarithm = f("log", f("abs", weight))
    reach = _select_by_precision(_finite_or(logarithm, 0), 80, 690)
    return f("where", f("abs", logarithm) > 20, f("max", -reach, f("min", logarithm, reach)), 0)


def _only_first(value: Node, *others: Node) -> Node:
    """The value as a real, in the shape that it has beside the others."""
    return broadcast_to(f("real", value), f("with_slope", value, *others).shape)


STAND_INS: dict[str, Elementwise] = {
    # Powers and logarithms
    "expm1": Elementwise(lambda x: f("exp", x) - 1, lambda x: (f("exp", x),), standard("expm1")),
    "log1p": Elementwise(lambda x: f("log", 1 + x), lambda x: (1 / (1 + x),), standard("log1p"), domain=(UNIT,)),
    "log1mexp": Elementwise(
        lambda x: f("log", 1 - f("exp", x)),
        lambda x: (-1 / f("expm1", -x),),
        definition=_log1mexp,
        domain=((-6, -0.05),),
    ),
    "logaddexp": Elementwise(
        lambda x, y: f("log", f("exp", x) + f("exp", y)),
        lambda x, y: (f("sigmoid", f("gap", x, y)), f("sigmoid", -f("gap", x, y))),
        definition=lambda x, y: f("max", x, y) + f("softplus", -f("abs", _gap(x, y))),
    ),
    "exp_difference": Elementwise(
        lambda x, y: f("exp", x) - f("exp", y),
        lambda x, y: (f("exp", x), -f("exp", y)),
        definition=lambda x, y: f("xexpy", _relative_difference(x, y), f("max", x, y)),
    ),
    "powm1": Elementwise(
        lambda x, y: x**y - 1,
        lambda x, y: (y * x ** lowered(y, x), f("xlogy", x**y, x)),
        definition=lambda x, y: _power_less_one(x**y, y * f("log", x)),
        domain=(POSITIVE,),
    ),
    "pow1pm1": Elementwise(  # As in compound interest.
        lambda x, y: (1 + x) ** y - 1,
        lambda x, y: (y * (1 + x) ** lowered(y, 1 + x), f("xlog1py", (1 + x) ** y, x)),
        definition=lambda x, y: _power_less_one((1 + x) ** y, y * f("log1p", x)),
        domain=(UNIT,),
    ),
    "pow1p": Elementwise(
        lambda x, y: (1 + x) ** y,
        lambda x, y: (y * f("pow1p", x, lowered(y, 1 + x)), f("xlog1py", f("pow1p", x, y), x)),
        definition=lambda x, y: f("where", f("abs", x) < HALF, f("exp", y * f("log1p", x)), (1 + x) ** y),
        domain=(UNIT,),
    ),
    "hill": Elementwise(
        lambda x, k, n: x**n / (k**n + x**n),
        _hill_slopes,
        definition=lambda x, k, n: 1 / (1 + (k / x) ** n),
        domain=(POSITIVE, POSITIVE),
    ),
    "hill_slope": Elementwise(
        lambda x, k, n: n * k**n * x ** (n - 1) / (k**n + x**n) ** 2,
        _hill_curvatures,
        definition=_hill_slope,
        domain=(POSITIVE, POSITIVE),
    ),
    "log1p_ratio": Elementwise(
        lambda x: f("log", 1 + x) / x,
        lambda x: (f("bernoulli_slope", f("log1p", x)) / (1 + x),),
        definition=lambda x: f("where", f("eq", x, 0), 1, f("log1p", x) / x),
        domain=(UNIT,),
    ),
    "log_abs": Elementwise(
        lambda x: f("log", f("abs", x)), lambda x: (1 / x,), definition=lambda x: f("log", f("abs", x))
    ),
    "bernoulli": Elementwise(  # As in Planck's law. It is 1 at 0.
        lambda x: x / (f("exp", x) - 1),
        lambda x: (f("bernoulli_slope", x),),
        definition=lambda x: f("where", f("eq", x, 0), 1, x / f("expm1", x)),
    ),
    "bernoulli_slope": Elementwise(
        lambda x: (1 - x / (1 - f("exp", -x))) / (f("exp", x) - 1),
        lambda x: (_bernoulli_curvature(x),),
        definition=_bernoulli_slope,
    ),
    # Lengths
    "hypot": Elementwise(
        lambda x, y: f("sqrt", x**2 + y**2),
        lambda x, y: tuple(f("xdivy", v, f("hypot", x, y)) for v in (x, y)),
        standard("hypot"),
    ),
    "hypot_excess": Elementwise(
        lambda x, y: f("sqrt", x**2 + y**2) - x,
        lambda x, y: tuple(f("xdivy", v, f("hypot", x, y)) for v in (-f("hypot_excess", x, y), y)),
        definition=_hypot_excess,
    ),
    "direction": Elementwise(
        lambda x, y: x / f("sqrt", x**2 + y**2), _direction_slopes, definition=lambda x, y: x / f("hypot", x, y)
    ),
    "norm_root": Elementwise(  # x to a constant power below 1, as in a norm: its slope at 0 is 0.
        operator.pow,
        lambda x, y: (y * f("xdivy", f("norm_root", x, y), x), 0),
        definition=operator.pow,
        domain=(POSITIVE, (0.5, 0.5)),
    ),
    # Each of these is 0 where x is, whatever y may be.
    "xdivy": Elementwise(
        operator.truediv,
        lambda x, y: (1 / y, -f("xdivy", f("xdivy", x, y), y)),
        definition=lambda x, y: _unless_zero(x, x / y),
        is_costly=False,
    ),
    "xlogy": Elementwise(
        lambda x, y: x * f("log", y),
        lambda x, y: (f("log", y), f("xdivy", x, y)),
        definition=lambda x, y: _unless_zero(x, x * f("log", y)),
        domain=(ANY, POSITIVE),
    ),
    "xlog1py": Elementwise(
        lambda x, y: x * f("log", 1 + y),
        lambda x, y: (f("log1p", y), f("xdivy", x, 1 + y)),
        definition=lambda x, y: _unless_zero(x, x * f("log1p", y)),
        domain=(ANY, UNIT),
    ),
    "xlog_abs": Elementwise(  # log |y^x|, which for a negative y exists only if x is whole.
        lambda x, y: x * f("log", f("abs", y)),
        lambda x, y: (f("log", y), f("xdivy", x, y)),
        definition=lambda x, y: f("xlogy", x, f("where", is_integer(x), f("abs", y), y)),
        domain=(ANY, POSITIVE),
    ),
    "xlog1p_abs": Elementwise(
        lambda x, y: x * f("log", f("abs", 1 + y)),
        lambda x, y: (f("log1p", y), f("xdivy", x, 1 + y)),
        definition=lambda x, y: f("xlog1py", x, f("where", f("and", is_integer(x), y < -1), -2 - y, y)),
        domain=(ANY, UNIT),
    ),
    "xexpy": Elementwise(
        lambda x, y: x * f("exp", y),
        lambda x, y: (f("exp", y), f("xexpy", x, y)),
        definition=lambda x, y: _unless_zero(x, x * f("exp", y)),
    ),
    # Sigmoids and tails. A slope is a function of its own, because 1 - a² and σ(1 - σ) cancel there.
    "sigmoid_slope": Elementwise(
        lambda x: f("sigmoid", x) * (1 - f("sigmoid", x)),
        lambda x: (-f("sigmoid_slope", x) * f("tanh", x / 2),),
        lambda xp, x: special("expit")(xp, x) * special("expit")(xp, -x),
    ),
    "sech2": Elementwise(
        lambda x: 1 - f("tanh", x) ** 2,
        lambda x: (-2 * f("tanh", x) * f("sech2", x),),
        lambda xp, x: (1 / xp.cosh(x)) ** 2,
    ),
    "sigmoid_difference": Elementwise(
        lambda x, y: f("sigmoid", x) - f("sigmoid", y),
        lambda x, y: (f("sigmoid_slope", x), -f("sigmoid_slope", y)),
        definition=lambda x, y: (
            _relative_difference(x, y) * f("sigmoid", f("max", x, y)) * f("sigmoid", -f("min", x, y))
        ),
    ),
    "erf_difference": Elementwise(
        lambda x, y: f("erf", x) - f("erf", y),
        lambda x, y: (f("exp", -(x**2)) * ERF_SCALE, f("exp", -(y**2)) * -ERF_SCALE),
        definition=_erf_difference,
    ),
    "normal_difference": Elementwise(
        lambda x, y: f("normal_cdf", x) - f("normal_cdf", y),
        lambda x, y: (f("normal_pdf", x), -f("normal_pdf", y)),
        definition=_normal_difference,
    ),
    "sharp_softplus": Elementwise(
        lambda x, y: f("softplus", x * y) / y,
        lambda x, y: (f("sigmoid", x * y), -_binary_entropy(x * y) / y / y),
        definition=lambda x, y: f("softplus", x * y) / y,
    ),
    "log_softplus": Elementwise(
        lambda x: f("log", f("softplus", x)),
        lambda x: (f("exp", -f("softplus", -x) - f("log_softplus", x)),),
        definition=lambda x: f("where", x < -40, x, f("log", f("softplus", x))),
    ),
    "logistic_loss": Elementwise(  # The cross entropy of σ(x) against a target y.
        lambda x, y: -(y * f("log", f("sigmoid", x))) - (1 - y) * f("log", 1 - f("sigmoid", x)),
        lambda x, y: (f("logistic_error", x, y), -x),
        definition=lambda x, y: f("softplus", -f("abs", x)) + x * f("where", x > 0, 1 - y, -y),
    ),
    "logistic_error": Elementwise(
        lambda x, y: f("sigmoid", x) - y, lambda x, y: (f("sigmoid_slope", x), -1), definition=_logistic_error
    ),
    "log_normal_cdf": Elementwise(
        lambda x: f("log", f("normal_cdf", x)),
        lambda x: (f("inverse_mills", x),),
        definition=_log_normal_cdf,
        domain=((-14, 4),),
    ),
    "inverse_mills": Elementwise(
        lambda x: f("normal_pdf", x) / f("normal_cdf", x),
        lambda x: (-f("inverse_mills", x) * (x + f("inverse_mills", x)),),
        definition=lambda x: f("where", x < TAIL, _mills_fraction(x), f("normal_pdf", x) / f("normal_cdf", x)),
        domain=((-14, 4),),
    ),
    "log_extreme_cdf": Elementwise(  # The complementary log-log model's log-probability.
        lambda x: f("log", 1 - f("exp", -f("exp", x))),
        lambda x: (f("exp", x - f("exp", x) - f("log_extreme_cdf", x)),),
        definition=lambda x: f("where", x < -40, x, _log1mexp(-f("exp", x))),
    ),
    # Others
    **TANGENTS,
    **GAMMA_ROWS,
    "sinc": Elementwise(
        lambda x: f("sin", x) / x,
        lambda x: (f("sinc_slope", x),),
        definition=lambda x: f("where", f("eq", x, 0), 1, f("sin", x) / x),
    ),
    "sinc_slope": Elementwise(
        lambda x: (f("cos", x) - f("sin", x) / x) / x,
        lambda x: (f("where", f("eq", x, 0), sp.Rational(-1, 3), -f("sinc", x) - 2 * f("sinc_slope", x) / x),),
        definition=_sinc_slope,
    ),
    "logcosh": Elementwise(lambda x: f("log", f("cosh", x)), lambda x: (f("tanh", x),), definition=_logcosh),
    "floordiv": Elementwise(lambda x, y: f("floor", x / y), None, standard("floor_divide"), result="number"),
    "real": Elementwise(lambda x: x, lambda x: (1,), lambda xp, x: x, is_costly=False),
    "log_abs_gamma": Elementwise(
        lambda x: f("log", f("abs", f("gamma", x))),
        lambda x: (f("polygamma", 0, x),),
        definition=lambda x: f("loggamma", x),
    ),
    "gamma_sign": Elementwise(
        lambda x: f("sign", f("gamma", x)),
        definition=lambda x: f("where", f("eq", f("mod", f("min", f("floor", x), 0), 2), 0), 1.0, -1.0),
    ),
    # Guards. tame(x, y) is x, made finite where its multiplier y is 0.
    "tame": Elementwise(lambda x, y: x, lambda x, y: (1, 0), definition=_tame, is_costly=False),
    "tame_slope": Elementwise(  # For an x that is a root's slope, and so has infinite slopes of its own.
        lambda x, y: x,
        lambda x, y: (f("where", f("live", f("eq", f("tame_slope", x, y), x)), 1, 0), 0),
        definition=_tame,
        is_costly=False,
    ),
    # lowered(n, x) is the n - 1 in the slope n xⁿ⁻¹. It stops at 0⁰, so that no derivative of x⁰ is 0 · ∞.
    "lowered": Elementwise(
        lambda n, x: n - 1,
        lambda n, x: (1, 0),
        definition=lambda n, x: f("where", f("and", f("eq", n, 0), f("eq", x, 0)), 0, n - 1),
        is_costly=False,
    ),
    # live(p) is p, for a guard on a value that is 0 already where p fails. Only 0 · ∞ needs it, so it is not shown.
    "live": Elementwise(lambda p: sp.true, None, definition=lambda p: p, result="bool", is_costly=False),
    # masked(x, p) is x, replaced by 0 where p fails. No result uses those elements, so it is not shown.
    "masked": Elementwise(
        lambda x, p: x,
        lambda x, p: (f("where", f("live", p), 1, 0), 0),
        definition=lambda x, p: f("where", p, x, False if x.kind == "bool" else 0),
        result="same",
        is_costly=False,
    ),
    "gap": Elementwise(operator.sub, lambda x, y: (1, -1), definition=_gap, is_costly=False),  # ∞ - ∞ is 0.
    # log(x) of a product x, where y is the sum of its factors' logarithms: safe from overflow and from
    # 0 · ∞, but it may cancel.
    "log_of_product": Elementwise(
        lambda x, y: f("log", x),
        lambda x, y: (0, 1),
        definition=lambda x, y: f("where", f("or", f("abs", f("log", x)) > 64, f("ne", x, x)), y, f("log", x)),
    ),
    # A rewritten `value` that is ∞/∞ where y is infinite. There it is `written`, the formula before the rewrite.
    "unless_infinite": Elementwise(
        lambda value, written, y: value,
        lambda value, written, y: (f("where", f("live", f("ne", f("abs", y), sp.oo)), 1, 0), 0, 0),
        definition=lambda value, written, y: f("where", f("eq", f("abs", y), sp.oo), written, value),
        is_costly=False,
    ),
    # log(1 - p) of a softmax's element p = exp(x). For its leader, whose x has lost the digits, that is y.
    "log_complement": Elementwise(
        lambda x, y: f("log", 1 - f("exp", x)),
        lambda x, y: (f("where", f("leads", x), 0, -1 / f("expm1", -x)), f("where", f("leads", x), 1, 0)),
        definition=lambda x, y: f("where", f("leads", x), y, f("log1mexp", x)),
    ),
    # Only one element of a softmax can have so large a logarithm. Either branch above is exact, so it is not shown.
    "leads": Elementwise(lambda x: sp.false, None, definition=lambda x: x > -HALF, result="bool", is_costly=False),
    # Free choices. In log Σ exp(u) = s + log Σ exp(u - s) and |u| = s |u / s|, every s gives the same result, and
    # rules use these two in no other way. So a kernel takes s = x, the largest u, and a formula the s that vanishes.
    "shift": Elementwise(lambda x: sp.S.Zero, None, definition=lambda x: _finite_or(x, 0), is_costly=False),
    "shared_shift": Elementwise(lambda largest, smallest: sp.S.Zero, None, definition=_shared_shift, is_costly=False),
    "weight_exponent": Elementwise(lambda weight: sp.S.Zero, None, definition=_weight_exponent),  # A part of a shift.
    "scale": Elementwise(
        lambda x: sp.S.One, None, definition=lambda x: f("where", x > 0, _finite_or(x, 1), 1), is_costly=False
    ),
    # x < top, for the maximum `top` of the array that holds x. As in NumPy's argmax, a NaN is above every number.
    "below_maximum": Elementwise(
        operator.lt,
        definition=lambda x, top: f("or", x < top, f("and", f("ne", top, top), f("eq", x, x))),
        result="bool",
        is_costly=False,
    ),
    # x, as the operand of a maximum. Reading the first element of the axis makes an empty axis an index error.
    "nonempty": Elementwise(
        lambda x, first: x,
        lambda x, first: (1, 0),
        definition=lambda x, first: f("where", f("ne", first, first), first, x),
        result="same",
        is_costly=False,
    ),
    # Derivatives by decree. with_slope(value, x, slope) is the value, with the slope added to its derivative by x.
    # Computing the value from held(x) makes that slope the only one.
    "with_slope": Elementwise(
        lambda value, x, slope: value, lambda value, x, slope: (1, slope, 0), definition=_only_first, is_costly=False
    ),
    "held": Elementwise(lambda x: x, None, definition=lambda x: x, result="same", is_costly=False),
}
