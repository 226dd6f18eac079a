"""log|Γ| and its derivatives: a fit or a sum for small x, Stirling's series for large x, reflection for negative x."""

import math
from fractions import Fraction

from mpmath import bernfrac
from numpy.polynomial import Polynomial

from symnet.codegen.vector import Vec, fma, intrinsic, rarely, where
from symnet.codegen.vector_math.circular import sin_and_cos_of_pi_times
from symnet.codegen.vector_math.floats import by_width, fabs, form, pieces, polynomial, rational
from symnet.codegen.vector_math.logarithm import log, whole_power

LARGE = 8  # Where the fits end.
DIGAMMA_ZERO = Fraction("1.46163214496836234126265954232572132846819620400644")


def _stirling(order: int, inverse: Vec) -> Vec:
    """Σ B(2k) (2k + order - 1)! / (2k)! x^(2 - 2k), from k = 1. The order of loggamma is -1."""
    evens = range(2, by_width(inverse, 8, 20), 2)
    terms = [Fraction(*bernfrac(n)) * math.factorial(n + order - 1) / math.factorial(n) for n in evens]
    return polynomial(inverse * inverse, [float(term) for term in terms])


def _offset(x: Vec) -> Vec:
    """How far x is past the nearest whole number. It is exact."""
    return x - intrinsic("rint", x)


def loggamma(x: Vec) -> Vec:
    a = fabs(x)
    logarithm, inverse = log(a), 1 / a
    # The fit is of loggamma(1 + t) / (t (t - 1)). Below 1, Γ(a) = Γ(1 + a) / a.
    t = where(a < 1, a, a - 1)
    small = t * (t - 1) * rational("loggamma", t) - where(a < 1, logarithm, 0) + 0
    large = fma(a - 0.5, logarithm - 1, fma(inverse, _stirling(-1, inverse), (math.log(2 * math.pi) - 1) / 2))
    positive = where(a < LARGE, small, large)

    def reflected() -> Vec:
        """Γ(-a) Γ(a) = -π / (a sin πa)"""
        offset = fabs(_offset(a))
        sine = where(offset < 2.0**-30, offset, sin_and_cos_of_pi_times(offset)[0] * (1 / math.pi))
        return where(offset > 0, -log(sine) - (logarithm + positive), math.inf)

    return rarely(x < 0, reflected, positive)


def polygamma(order: Vec, x: Vec) -> Vec:
    assert order.number is not None, "the order of polygamma is a constant"
    n = int(order.number)
    a = where(x < 0, 1 - x, x)
    positive = _higher(n, a) if n else _digamma(a)

    def reflected() -> Vec:
        """ψ(x) = ψ(1 - x) - π cot πx, differentiated n times. Each derivative of cot is a polynomial in cot."""
        derivative = Polynomial([0, math.pi])
        for _ in range(n):
            derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
        sine, cosine = sin_and_cos_of_pi_times(_offset(x))
        cot = cosine / sine
        even = polynomial(cot * cot, derivative.coef[1 - n % 2 :: 2].tolist()) if n else math.pi
        value = -positive - even if n % 2 else positive - even * cot
        return where(sine == 0, (-1) ** (n + 1) * math.inf if n else math.nan, value)

    return rarely(x < 0, reflected, positive)


def _digamma(x: Vec) -> Vec:
    zero, zero_lost = pieces(DIGAMMA_ZERO, form(x).fraction + 1)
    inverse = 1 / x
    small = (x - zero - zero_lost) * rational("digamma", x) / x
    return where(x < LARGE, small, log(x) - inverse * fma(inverse, _stirling(0, inverse), 0.5))


def _higher(n: int, x: Vec) -> Vec:
    """±n! Σ (x + k)^-(n + 1): the first terms one by one, and the rest by Stirling's series."""
    count, factorial = by_width(x, 6, 10) + n, float(math.factorial(n))
    inverse = 1 / (x + count)
    total = fma(fma(_stirling(n, inverse), inverse, factorial / 2), inverse, factorial / n)
    total = total * whole_power(inverse, n - n // 2) * whole_power(inverse, n // 2)  # In halves, neither underflows.
    for k in reversed(range(count)):
        half = whole_power(1 / (x + k), (n + 1) // 2)
        total = fma(factorial * half, half if n % 2 else half * (1 / (x + k)), total)
    return total if n % 2 else -total
