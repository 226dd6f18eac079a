"""Functions made of one exponential. Each writes x as k ln 2 + r, and takes 2^k from the bits of k.

A function and its derivative start with the same instructions, which a kernel computes only once.
"""

import math
from fractions import Fraction

from symnet.codegen.assembly import current
from symnet.codegen.vector import Vec, fma, where
from symnet.codegen.vector_math.floats import (
    at_least,
    at_most,
    bits_of,
    by_width,
    cancelled,
    copysign,
    fabs,
    fitted,
    form,
    odd_polynomial,
    pieces,
    polynomial,
    rational,
)

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255")


def ln2_pieces(x: Vec) -> tuple[float, ...]:
    """Two parts of ln 2. The first is so short that its product with any exponent is exact."""
    return pieces(LN2, by_width(x, 15, 41))


class Reduction:
    """rate * x = k ln 2 + rate * r, with k whole and rate * r within ±ln 2 / 2. The rate is ± a power of two.

    `biased` is an integer whose lowest bits are k + offset. With a `root`, x is its square, and loses no digit.
    """

    def __init__(self, x: Vec, rate: float, offset: int, root: Vec | None = None) -> None:
        rounder = form(x).rounder + offset
        rounded = fma(x, rate / math.log(2), rounder)
        self.k, self.biased = rounded - rounder, rounded.reinterpreted()
        high, self.low = (-piece / rate for piece in ln2_pieces(x))
        self.rough = fma(self.k, high, x) if root is None else cancelled(root, root, self.k * high)
        self.r = fma(self.k, self.low, self.rough)

    def power(self) -> Vec:
        """The real whose exponent's bits are k + offset."""
        return (self.biased << form(self.r).fraction).reinterpreted()


def _underflow(x: Vec) -> float:
    """Beyond this, 4 exp(-x) rounds to 0."""
    return by_width(x, 106.0, 747.0)


def _lift(x: Vec) -> int:
    """2^(k + lift) is a normal number for every k at which an exponential is not yet 0."""
    return by_width(x, 32, 64)


def reduced(x: Vec) -> Reduction:
    """The start of exp(x) for any x. `scaled` is the end."""
    return Reduction(at_most(at_least(x, -_underflow(x)), _underflow(x)), 1, 2 * form(x).bias)


def scaled(y: Vec, reduction: Reduction) -> Vec:
    """y 2^k, which may overflow or be subnormal."""
    if "avx512f" in current().module.features and y.lanes * y.bits >= 512:
        k = (reduction.biased - bits_of(form(y).rounder + 2 * form(y).bias, y)).to("i32")
        return y.like(current().call(y.type, f"llvm.ldexp.{y.suffix}.{k.suffix}", (y.type, y.name), (k.type, k.name)))
    # 2^k may not fit in a real, but two factors of about 2^(k/2) do.
    fraction = form(y).fraction
    half = (reduction.biased << fraction - 1) & -(1 << fraction)
    return y * half.reinterpreted() * ((reduction.biased << fraction) - half).reinterpreted()


def _near_zero(r: Vec, rate: float = 1, factor: float = 1) -> Vec:
    """factor * exp(rate * r). Both are powers of two, which go into the coefficients at no cost."""
    return polynomial(r, [factor * c * rate**n for n, c in enumerate([1, *fitted("expm1", r)])])


def _decay(x: Vec, rate: float, root: Vec | None = None) -> Vec:
    """exp(rate * x), for an exponent between -_underflow and 0: a range that needs only one factor of 2^k."""
    reduction = Reduction(x, rate, form(x).bias + _lift(x), root)
    return _near_zero(reduction.r, rate, 2.0 ** -_lift(x)) * reduction.power()


def exp(x: Vec) -> Vec:
    reduction = reduced(x)
    return scaled(_near_zero(reduction.r), reduction)


def expm1(x: Vec) -> Vec:
    reduction = Reduction(at_most(at_least(x, -40), by_width(x, 89, 710)), 1, form(x).bias - 1)
    r, half = reduction.r, reduction.power()  # Half of 2^k, since all of it may overflow.
    near = fma(r * r, polynomial(r, fitted("expm1", x)[1:]), r)
    return where(reduction.k == 0, copysign(near, x), 2 * fma(half, near, half - 0.5))


def _half_exp(x: Vec) -> Vec:
    """exp|x| / 2, which is finite for a little longer than exp is."""
    reduction = reduced(fabs(x))
    return scaled(_near_zero(reduction.r, factor=0.5), reduction)


def cosh(x: Vec) -> Vec:
    half = _half_exp(x)
    return half + 0.25 / half


def sinh(x: Vec) -> Vec:
    half = _half_exp(x)
    return copysign(where(fabs(x) < 1, odd_polynomial("sinh", x), half - 0.25 / half), x)


def _tanh_parts(x: Vec) -> tuple[Vec, Vec]:
    """(e - 1) / (e + 1) and e / (e + 1), for e = exp(-2|x|). Both e and e - 1 keep their relative accuracy."""
    reduction = Reduction(at_most(fabs(x), _underflow(x) / 2), -2, form(x).bias + _lift(x))
    r, power, one = reduction.r, reduction.power(), 2.0 ** _lift(x)  # The lift cancels in both quotients.
    near = r * polynomial(r, [c * (-2) ** n for n, c in enumerate(fitted("expm1", x), start=1)])
    less_one = fma(power, near, power - one)
    inverse = 1 / (less_one + 2 * one)
    return less_one * inverse, fma(power, near, power) * inverse


def tanh(x: Vec) -> Vec:
    return copysign(_tanh_parts(x)[0], x)


def sech2(x: Vec) -> Vec:
    minus_tanh, half_gap = _tanh_parts(x)
    return half_gap * fma(minus_tanh, -2, 2)


def _odds(x: Vec) -> Vec:
    """exp(-|x|)"""
    return _decay(at_most(fabs(x), _underflow(x)), -1)


def _sigmoids(x: Vec) -> tuple[Vec, Vec]:
    """σ(-|x|) and σ(|x|)"""
    odds = _odds(x)
    upper = 1 / (1 + odds)
    return odds * upper, upper


def sigmoid(x: Vec) -> Vec:
    return where(x < 0, *_sigmoids(x))


def sigmoid_slope(x: Vec) -> Vec:
    lower, upper = _sigmoids(x)
    return lower * upper


def softplus(x: Vec) -> Vec:
    odds = _odds(x)
    return fma(odds, polynomial(odds, fitted("log1p", x)), at_least(x, 0))


def _bell(x: Vec, rate: float) -> tuple[Vec, Vec]:
    """|x|, clamped to where the bell is not yet 0, and exp(rate x²)."""
    size = at_most(fabs(x), math.sqrt(_underflow(x) / -rate))
    return size, _decay(size * size, rate, root=size)


def normal_pdf(x: Vec) -> Vec:
    return _bell(x, -0.5)[1] * (1 / math.sqrt(2 * math.pi))


def normal_cdf(x: Vec) -> Vec:
    size, bell = _bell(x, -0.5)
    tail = bell * rational("normal_tail", size)
    return where(x < 0, tail, 1 - tail)


def erfc(x: Vec) -> Vec:
    size, bell = _bell(x, -1)
    tail = bell * (2 * rational("normal_tail", size * math.sqrt(2)))
    return where(x < 0, 2 - tail, tail)


def erf(x: Vec) -> Vec:
    return where(fabs(x) < 1, x * polynomial(x * x, fitted("erf", x)), copysign(1 - erfc(fabs(x)), x))
