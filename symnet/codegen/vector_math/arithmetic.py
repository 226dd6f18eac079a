"""Signs, extremes, rounding, remainders and roots. Where NumPy takes integers, so do these."""

import math

from symnet.codegen.assembly import current
from symnet.codegen.vector import BITS, Vec, alike, constant, fma, intrinsic, rarely, real, where, whole
from symnet.codegen.vector_math.floats import at_least, at_most, by_width, cancelled, copysign, fabs, form


def absolute(x: Vec) -> Vec:
    return fabs(x) if x.is_real else where(x < 0, -x, x)


def maximum(x: Vec, y: Vec) -> Vec:
    x, y = _constant_last(x, y)
    return _or_nan(at_least(x, y), y)


def minimum(x: Vec, y: Vec) -> Vec:
    x, y = _constant_last(x, y)
    return _or_nan(at_most(x, y), y)


def _constant_last(x: Vec, y: Vec) -> list[Vec]:
    return alike(x, y) if x.number is None else alike(y, x)


def _or_nan(result: Vec, y: Vec) -> Vec:
    never_nan = not y.is_real or (y.number is not None and not math.isnan(y.number))
    return result if never_nan else where(y != y, y, result)


def sign(x: Vec) -> Vec:
    return where(x > 0, 1, where(x < 0, -1, absolute(x)))


def floor(x: Vec) -> Vec:
    return intrinsic("floor", x) if x.is_real else x


def ceil(x: Vec) -> Vec:
    return intrinsic("ceil", x) if x.is_real else x


def to_whole(x: Vec) -> Vec:
    """The floor, as an integer. NaN and whatever does not fit become the least integer, which no index check passes."""
    if not x.is_real:
        return whole(x)
    limit = 2.0 ** (BITS[current().module.whole] - 1)
    return whole(where(fabs(x) < limit, floor(x), -limit))


def unit(h: Vec) -> Vec:
    """A hash of 31 bits as a real strictly between 0 and 1, even if the hash was rounded up on becoming a float."""
    steps = at_most(floor(h * (1 / 256)), 2**23 - 1) if h.is_real else real(h >> 8)
    return fma(steps, 2.0**-23, 2.0**-24)


def mod(x: Vec, y: Vec) -> Vec:
    x, y = alike(x, y)
    rest = _remainder(x, y) if x.is_real else where(y == 0, 0, x - _quotient(x, y) * y)
    result = where(_overshoots(rest, y), rest + y, rest)
    return copysign(result, y) if x.is_real else result


def floordiv(x: Vec, y: Vec) -> Vec:
    x, y = alike(x, y)
    if not x.is_real:
        quotient = _quotient(x, y)
        return where(y == 0, 0, where(_overshoots(x - quotient * y, y), quotient - 1, quotient))
    # floor(x / y) would be one too high wherever the division rounds up to a whole number, as in 1 // 0.1.
    rest = _remainder(x, y)
    nearly = (x - rest) / y
    nearly = where(_overshoots(rest, y), nearly - 1, nearly)
    quotient = where(nearly - floor(nearly) > 0.5, floor(nearly) + 1, floor(nearly))
    return where(y == 0, x / y, copysign(quotient, x / y))


def _overshoots(rest: Vec, y: Vec) -> Vec:
    """Whether a quotient that was cut towards zero, and left this remainder, is above the true one."""
    return (rest != 0) & ((rest < 0) ^ (y < 0))


def _quotient(x: Vec, y: Vec) -> Vec:
    """Integer division, towards zero. Divisors of 0 and -1, which can trap, never reach the instruction."""
    divisor = where((y == 0) | (y == -1), 1, y)
    if x.bits == 32 and y.number is None:  # CPUs do not divide vectors of integers, but doubles hold these exactly.
        quotient = (x.to("double") / divisor.to("double")).to(x.element)
    else:
        quotient = x / divisor
    return where(y == -1, -x, quotient)


def _remainder(x: Vec, y: Vec) -> Vec:
    """C's fmod: exact, and with the sign of x."""
    a, b, margin = fabs(x), fabs(y), 2.0 ** form(x).fraction
    quotient = floor(a / b)
    rest = cancelled(-quotient, b, a)
    usual = (quotient < margin) & (b > form(x).tiny * margin) & (b < 2.0 ** (form(x).bias - 1) / margin)
    return rarely(~usual, lambda: x.like(f"frem {x}, {y.name}"), copysign(where(rest < 0, rest + b, rest), x))


def sqrt(x: Vec) -> Vec:
    return intrinsic("sqrt", x)


def hypot(x: Vec, y: Vec) -> Vec:
    a, b = alike(fabs(x), fabs(y))
    # Scaling by a power of two is exact, and keeps the squares in range.
    size, limit, step = a + b, by_width(x, 2.0**40, 2.0**400), by_width(x, 2.0**90, 2.0**700)
    one = constant(1, x.element)
    scale = where(size > limit, 1 / step, where(size < 1 / limit, step, one))
    undo = where(size > limit, step, where(size < 1 / limit, 1 / step, one))
    length = sqrt(fma(a * scale, a * scale, (b * scale) * (b * scale))) * undo
    return where((a == math.inf) | (b == math.inf), math.inf, length)
