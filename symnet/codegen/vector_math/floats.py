"""What the routines are made of: the two formats of reals, clamps, polynomials, and arithmetic without rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from symnet.codegen.assembly import current
from symnet.codegen.vector import Value, Vec, alike, constant, fma, intrinsic, where
from symnet.codegen.vector_math.coefficients import COEFFICIENTS


@dataclass(frozen=True)
class Format:
    fraction: int  # The bits after the point.
    bias: int  # What the exponent's bits hold for 2^0. It is also the largest exponent.

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to a whole one, which the sum holds in its lowest bits."""
        return 1.5 * 2.0**self.fraction

    @property
    def tiny(self) -> float:
        """The least normal number."""
        return 2.0 ** (1 - self.bias)


FORMATS = {"float": Format(23, 127), "double": Format(52, 1023)}


def form(x: Vec) -> Format:
    return FORMATS[x.element]


def by_width(x: Vec, for_float: Value, for_double: Value) -> Value:
    return for_float if x.element == "float" else for_double


def bits_of(number: float, like: Vec) -> Vec:
    return constant(number, like.element, like.lanes).reinterpreted()


def at_least(x: Vec, low: Value) -> Vec:
    """One instruction on x86. A NaN in x is kept."""
    return where(x < low, low, x)


def at_most(x: Vec, high: Value) -> Vec:
    return where(x > high, high, x)


def fabs(x: Vec) -> Vec:
    return intrinsic("fabs", x)


def copysign(size: Value, sign: Vec) -> Vec:
    return intrinsic("copysign", size, sign)


def flipped(x: Vec, bits: Vec) -> Vec:
    """-x where the highest of the bits is set, and x elsewhere."""
    return (x.reinterpreted() ^ (bits & (1 << x.bits - 1))).reinterpreted()


def fitted(name: str, x: Vec) -> list[float]:
    return COEFFICIENTS[name, x.element]


def polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """Horner's rule. The constant term is first."""
    total = constant(coefficients[-1], x.element, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def rational(name: str, x: Vec) -> Vec:
    return polynomial(x, fitted(name, x)) / polynomial(x, fitted(f"{name}_below", x))


def odd_polynomial(name: str, x: Vec) -> Vec:
    """x + c1 x³ + c2 x⁵ + ..., in which the largest term is exact."""
    square = x * x
    return fma(x * square, polynomial(square, fitted(name, x)[1:]), x)


@cache
def pieces(number: Fraction, *widths: int) -> tuple[float, ...]:
    """Reals that add up to a constant: one of each width in bits, and then what remains."""
    result = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        result.append(round(number / unit) * unit)
        number -= result[-1]
    return tuple(map(float, [*result, number]))


def has_fma() -> bool:
    return not current().module.features.isdisjoint({"fma", "neon"})


def exact_sum(large: Value, small: Vec) -> tuple[Vec, Vec]:
    """The rounded sum, and what the rounding lost. `large` is 0, or has an exponent no less than that of `small`."""
    total = large + small
    return total, (large - total) + small


def exact_product(a: Vec, b: Value) -> tuple[Vec, Vec]:
    """The rounded product, and what the rounding lost."""
    a, b = alike(a, b)
    product = a.like(f"fmul {a}, {b.name}")  # Not `a * b`, which may be fused into a later sum, and never rounded.
    if has_fma():
        return product, fma(a, b, -product)
    (a1, a2), (b1, b2) = _halves(a), _halves(b)
    return product, (a1 * b1 - product) + a1 * b2 + a2 * b1 + a2 * b2


def cancelled(a: Vec, b: Vec, c: Vec) -> Vec:
    """a * b + c, where c is near -a * b, with no rounding of the product on any CPU."""
    if has_fma():
        return fma(a, b, c)
    product, lost = exact_product(a, b)
    return (product + c) + lost


def _halves(x: Vec) -> tuple[Vec, Vec]:
    """Two parts of half the digits, so that products of parts are exact."""
    unit = 1 << form(x).fraction // 2 + 1
    high = ((x.reinterpreted() + unit // 2) & -unit).reinterpreted()
    return high, x - high
