"""Functions made of a logarithm. Each writes x as 2^k (1 + f), and has log(1 + f) = 2 atanh(f / (2 + f))."""

import math
from fractions import Fraction

from symnet.codegen.vector import Vec, alike, constant, fma, where
from symnet.codegen.vector_math.arithmetic import floor, sqrt
from symnet.codegen.vector_math.exponential import ln2_pieces, reduced, scaled
from symnet.codegen.vector_math.floats import (
    at_least,
    at_most,
    bits_of,
    cancelled,
    copysign,
    exact_product,
    exact_sum,
    fabs,
    fitted,
    form,
    pieces,
    polynomial,
)

LARGEST_MULTIPLIED = 8  # A constant exponent up to this is done by multiplying, whose error grows with the exponent.


def _split(x: Vec) -> tuple[Vec, Vec]:
    """k and f, with 1 + f between √½ and √2, for a positive and finite x."""
    fraction, subnormal = form(x).fraction, x < form(x).tiny
    bits = where(subnormal, x * 2.0**fraction, x).reinterpreted()
    exponent = (bits - bits_of(math.sqrt(0.5), x)) >> fraction
    k = exponent.to("i32").to(x.element)  # Only AVX-512 converts vectors of wider integers.
    return where(subnormal, k - fraction, k), (bits - (exponent << fraction)).reinterpreted() - 1


def _finite_log(x: Vec) -> Vec:
    k, f = _split(x)
    s = f / (2 + f)
    # 2s = f - s f, so the largest term can be f itself, which is exact.
    near = fma(s, fma(s * s, polynomial(s * s, [2 * c for c in fitted("atanh", x)[1:]]), -f), f)
    return fma(k, math.log(2), near)


def _with_edges(x: Vec, logarithm: Vec) -> Vec:
    outside = where(x == 0, constant(-math.inf, x.element), math.nan)
    return where(x > 0, where(x < math.inf, logarithm, x), outside)


def log(x: Vec) -> Vec:
    return _with_edges(x, _finite_log(x))


def log1p(x: Vec) -> Vec:
    total, lost = exact_sum(1, x)
    return copysign(_with_edges(total, _finite_log(total) + lost / total), x)


def asinh(x: Vec) -> Vec:
    a = fabs(x)
    return copysign(_log1p_or_log_twice(a + a * a / (1 + sqrt(fma(a, a, 1))), a), x)


def acosh(x: Vec) -> Vec:
    t = where(x < 1, math.nan, x - 1)
    return _log1p_or_log_twice(t + sqrt(fma(t, t, t + t)), x)


def _log1p_or_log_twice(y: Vec, x: Vec) -> Vec:
    """log1p(y), for a y that tends to 2x but overflows on the way."""
    huge = x > 2.0**60
    logarithm = log1p(where(huge, x, y))
    return where(huge, logarithm + math.log(2), logarithm)


def atanh(x: Vec) -> Vec:
    a = fabs(x)
    return copysign(0.5 * log1p((a + a) / (1 - a)), x)


def power(x: Vec, y: Vec) -> Vec:
    x, y = alike(x, y)
    if y.number is not None and abs(y.number) <= LARGEST_MULTIPLIED and 2 * y.number % 1 == 0:
        return _constant_power(x, y.number)
    size = _positive_power(fabs(x), y)
    is_whole = floor(y) == y
    size = where(is_whole & (floor(y * 0.5) * 2 != y), copysign(size, x), size)
    size = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, size)
    return where((x == 1) | (y == 0), 1, size)


def whole_power(x: Vec, n: int) -> Vec:
    """x^n for n ≥ 0, by squaring."""
    result = x if n else constant(1, x.element, x.lanes)
    for digit in f"{n:b}"[1:]:
        result = result * result * x if digit == "1" else result * result
    return result


def _constant_power(x: Vec, y: float) -> Vec:
    """x^y, where 2y is whole."""
    if y < 0:
        return 1 / _constant_power(x, -y)
    if y % 1 == 0:
        return whole_power(x, int(y))
    base = where(x == -math.inf, math.inf, x + 0)  # Unlike sqrt, pow ignores the sign of 0 and of infinity.
    return sqrt(base) * whole_power(base, int(y))


def _positive_power(x: Vec, y: Vec) -> Vec:
    """exp(y log x). The exponential multiplies the relative error of its argument, so that is kept in two parts."""
    high, low = _long_log(x)
    y = at_most(at_least(y, -(2.0**70)), 2.0**70)  # Enough to overflow with any x but 1, and still finite.
    exponent, lost = exact_product(y, _with_edges(x, high))
    reduction = reduced(exponent)
    small = fma(reduction.k, reduction.low, where(fabs(exponent) < 1000, fma(y, low, lost), 0))
    r, r_lost = exact_sum(reduction.rough, small)
    # Only the last sum rounds by much, so a power that a real can hold, such as 10², comes out exactly.
    head, head_lost = exact_sum(1, r)
    tail = fma(r * r, polynomial(r, fitted("expm1", x)[1:]), fma(r_lost, head, head_lost))
    return scaled(head + tail, reduction)


def _long_log(x: Vec) -> tuple[Vec, Vec]:
    """log x as the sum of two reals, with about ten bits more than one has."""
    k, f = _split(x)
    below, below_lost = exact_sum(2, f)
    inverse = 1 / below
    s = f.like(f"fmul {f}, {inverse.name}")
    s_lost = fma(-s, below_lost, cancelled(-s, below, f)) * inverse
    # atanh s = s + s³/3 + s⁵ p(s²), where only the last term is small enough to be rounded.
    third, third_lost = pieces(Fraction(1, 3), form(x).fraction + 1)
    square, square_lost = exact_product(s, s)
    cube, cube_lost = exact_product(square, s)
    series, series_lost = exact_sum(third, square * polynomial(square, fitted("long_atanh", x)[2:]))
    term, term_lost = exact_product(cube, series)
    term_lost = fma(cube, series_lost + third_lost, fma(fma(square_lost, s, cube_lost), series, term_lost))
    atanh, atanh_lost = exact_sum(s, term)
    atanh_lost = atanh_lost + (term_lost + fma(s_lost, fma(square, square, square), s_lost))
    ln2, ln2_lost = ln2_pieces(x)
    total, total_lost = exact_sum(k * ln2, 2 * atanh)
    return exact_sum(total, fma(k, ln2_lost, fma(atanh_lost, 2, total_lost)))
