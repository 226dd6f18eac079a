"""The circular functions, which write x as k π/2 + r, and their inverses, which all come from atan2."""

import math
from fractions import Fraction

from symnet.codegen.vector import Vec, alike, constant, fma, intrinsic, rarely, where
from symnet.codegen.vector_math.arithmetic import sqrt
from symnet.codegen.vector_math.floats import (
    by_width,
    copysign,
    fabs,
    fitted,
    flipped,
    form,
    has_fma,
    odd_polynomial,
    pieces,
    polynomial,
)

HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")


def _turned(k_bits: Vec, r: Vec) -> tuple[Vec, Vec]:
    """The sine and cosine of k π/2 + r, given the lowest bits of k."""
    sine, cosine = odd_polynomial("sin", r), polynomial(r * r, fitted("cos", r))
    odd, second_half = (k_bits & 1) != 0, k_bits << r.bits - 2
    return (
        flipped(where(odd, cosine, sine), second_half),
        flipped(where(odd, sine, cosine), second_half + (1 << r.bits - 2)),
    )


def _sin_and_cos(x: Vec) -> tuple[Vec, Vec, Vec]:
    """Both, and whether x is too large for them: k times each piece of π/2 must be subtracted without rounding."""
    digits = form(x).fraction + 1
    reach = by_width(x, 16, 30) if has_fma() else by_width(x, 10, 20)
    widths = [digits] * 2 if has_fma() else [digits - reach] * 3
    r = fabs(x)
    rounded = fma(r, 2 / math.pi, form(x).rounder)
    for piece in pieces(HALF_PI, *widths):
        r = fma(rounded - form(x).rounder, -piece, r)
    sine, cosine = _turned(rounded.reinterpreted(), r)
    return flipped(sine, x.reinterpreted()), cosine, fabs(x) > 2.0**reach


def sin_and_cos_of_pi_times(x: Vec) -> tuple[Vec, Vec]:
    """For |x| ≤ 1. The reduction is exact, so the zeros are too."""
    rounded = fma(x, 2, form(x).rounder)
    return _turned(rounded.reinterpreted(), fma(rounded - form(x).rounder, -0.5, x) * math.pi)


def sin(x: Vec) -> Vec:
    sine, _, huge = _sin_and_cos(x)
    return rarely(huge, lambda: intrinsic("sin", x), sine)


def cos(x: Vec) -> Vec:
    _, cosine, huge = _sin_and_cos(x)
    return rarely(huge, lambda: intrinsic("cos", x), cosine)


def tan(x: Vec) -> Vec:
    sine, cosine, huge = _sin_and_cos(x)
    return rarely(huge, lambda: intrinsic("tan", x), sine / cosine)


def atan2(y: Vec, x: Vec) -> Vec:
    y, x = alike(y, x)
    rise, run = fabs(y), fabs(x)
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    slope = where(rise == run, (rise != 0).to(x.element), slope)  # 0/0 and ∞/∞ have angles too.
    angle = odd_polynomial("atan", slope)
    angle = where(steep, math.pi / 2 - angle, angle)
    return copysign(where(x.reinterpreted() < 0, math.pi - angle, angle), y)


def atan(x: Vec) -> Vec:
    return atan2(x, constant(1, x.element))


def asin(x: Vec) -> Vec:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Vec) -> Vec:
    return atan2(sqrt((1 - x) * (1 + x)), x)
