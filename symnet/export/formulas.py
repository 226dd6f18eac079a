"""The scalar functions that ONNX lacks, or has only in float32, written in those that it has.

Each keeps its relative accuracy near 0 and in the tails, and is right at the infinities, in either precision.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import sympy as sp
from numpy.polynomial import Polynomial, chebyshev
from scipy import special

from symnet.ir import Node
from symnet.ir.build import where
from symnet.ir.legacy import apply as f
from symnet.ir.node import Operand

ERFC_CENTRE = 3.75  # erfc is fitted in (x - c)/(x + c), as Shepherd and Laframboise did.
ERFC_DEGREE = {"float32": 10, "float64": 23}
STIRLING_FROM = 8.5


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """c₀ + c₁x + c₂x² + ..."""
    total: Operand = float(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient)
    return total


def _is(x: Node, value: Operand) -> Node:
    return f("eq", x, value)


def _signed(x: Node, size: Node) -> Node:
    return where(x < 0, -size, size)


def _nearest(x: Node) -> Node:
    below = f("floor", x)
    return where(x - below < 0.5, below, below + 1)


def _expm1(x: Node) -> Node:
    """Kahan's: dividing by log(u) in place of x cancels the rounding of u."""
    u = f("exp", x)
    return where(f("abs", x) < 1, where(_is(u, 1), x, (u - 1) * (x / f("log", u))), u - 1)


def _log1p(x: Node) -> Node:
    u = 1 + x
    return where(_is(u, 1), x, where(_is(u, math.inf), u, f("log", u) * (x / (u - 1))))


def _hypot(x: Node, y: Node) -> Node:
    x, y = f("abs", x), f("abs", y)
    large, small = where(x < y, y, x), where(x < y, x, y)
    result = where(_is(x + y, 0), 0, large * f("sqrt", 1 + (small / large) * (small / large)))
    return where(f("or", _is(x, math.inf), _is(y, math.inf)), math.inf, result)


def _sigmoid_slope(x: Node) -> Node:
    tail = f("exp", -f("abs", x))
    return tail / ((1 + tail) * (1 + tail))


def _half_exp(x: Node) -> Node:
    """exp(x)/2, which is finite a little further than exp(x)."""
    root = f("exp", x / 2)
    return root / 2 * root


def _sinh(x: Node) -> Node:
    return where(f("abs", x) < 1, (f("expm1", x) - f("expm1", -x)) / 2, _half_exp(x) - _half_exp(-x))


def _asinh(x: Node) -> Node:
    size = f("abs", x)
    near = f("log1p", size + size * size / (1 + f("sqrt", 1 + size * size)))
    return _signed(x, where(size > 1e9, f("log", size) + math.log(2), near))


def _acosh(x: Node) -> Node:
    return where(x > 1e9, f("log", x) + math.log(2), f("log1p", (x - 1) + f("sqrt", x - 1) * f("sqrt", x + 1)))


def _atan(x: Node) -> Node:
    """Halve the angle twice, and the Taylor series is short."""
    size = f("abs", x)
    t = where(size > 1, 1 / size, size)
    u = t / (1 + f("sqrt", 1 + t * t))
    v = u / (1 + f("sqrt", 1 + u * u))
    angle = 4 * v * _polynomial(v * v, [(-1) ** k / (2 * k + 1) for k in range(12)])
    return _signed(x, where(size > 1, math.pi / 2 - angle, angle))


def _atan2(y: Node, x: Node) -> Node:
    """The reciprocal tells the sign of a zero."""
    height, width = f("abs", y), f("abs", x)
    angle = f("atan", where(_is(height, width), f("sign", height), height / width))
    return _signed(y + 1 / y, where(x + 1 / x < 0, math.pi - angle, angle))


def _gaussian(x: Node, scale: float) -> Node:
    """exp(-scale x²), for a power of two. The square of x's leading bits is exact."""
    size = where(f("abs", x) > 64, 64, f("abs", x))
    head = f("floor", size * 16) / 16
    return f("exp", -scale * head * head) * f("exp", -scale * (size - head) * (size + head))


@cache
def _erfcx_coefficients(dtype: str) -> list[float]:
    """Of (1 + 2x) exp(x²) erfc(x), which stays between 1 and 1.3."""

    def scaled(t: Any) -> Any:
        x = ERFC_CENTRE * (1 + t) / (1 - t)
        return (1 + 2 * x) * special.erfcx(x)

    return list(chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, ERFC_DEGREE[dtype])))


def _erfc(x: Node, gaussian: Node, dtype: str) -> Node:
    size = f("abs", x)
    tail = (
        gaussian * _polynomial(1 - 2 * ERFC_CENTRE / (size + ERFC_CENTRE), _erfcx_coefficients(dtype)) / (1 + 2 * size)
    )
    return where(x < 0, 2 - tail, tail)


def _erf(x: Node) -> Node:
    series = [(-1) ** k * 2 / (math.sqrt(math.pi) * math.factorial(k) * (2 * k + 1)) for k in range(13)]
    return where(f("abs", x) < 0.5, x * _polynomial(x * x, series), _signed(x, 1 - f("erfc", f("abs", x))))


def _loggamma(x: Node) -> Node:
    """From the Taylor series at 2 by the recurrence, by Stirling's series, and by reflection."""
    size = f("abs", x)
    d = size - _nearest(size)
    taylor = [1 - np.euler_gamma, *((-1) ** k * special.zetac(k) / k for k in range(2, 27))]
    rising = math.prod((where(size >= k + 1.5, size - k, 1) for k in range(1, 7)), start=where(size < 0.5, size, 1))
    steps = where(size < 0.5, -1, 1) * f("log", rising) - where(size < 1.5, f("log1p", d), 0)
    log = f("log", size)
    stirling = [float(sp.bernoulli(k)) / (k * (k - 1)) for k in range(2, 18, 2)]
    far = (size - 0.5) * (log - 1) + (math.log(2 * math.pi) - 1) / 2 + _polynomial(1 / (size * size), stirling) / size
    positive = where(size < STIRLING_FROM, d * _polynomial(d, taylor) + steps, far)
    reflected = math.log(math.pi) - log - f("log", f("abs", f("sin", math.pi * d))) - positive
    return where(_is(size, math.inf), size, where(x < 0, reflected, positive))


def _polygamma(order: Node, x: Node) -> Node:
    """By the recurrence up to where the asymptotic series converges, and by reflection."""
    n = int(order.legacy_attr)
    size, steps, sign = where(x < 0, 1 - x, x), 10 + n, (-1) ** (n + 1)
    r = 1 / (size + steps)
    series = [float(sp.bernoulli(k)) * math.factorial(k + n - 1) / math.factorial(k) for k in range(2, 20, 2)]
    lead = float(math.factorial(n - 1)) * r**n if n else -f("log", size + steps)
    far = lead + r ** (n + 1) * (math.factorial(n) / 2 + r * _polynomial(r * r, series))
    positive = sign * (far + float(math.factorial(n)) * sum((1 / (size + k)) ** (n + 1) for k in range(steps)))
    slope = Polynomial([0, math.pi])  # The n-th derivative of π cot(πx), as a polynomial in cot(πx).
    for _ in range(n):
        slope = slope.deriv() * Polynomial([-math.pi, 0, -math.pi])
    cotangent = 1 / f("tan", math.pi * (x - _nearest(x)))
    return where(x < 0, -sign * positive - _polynomial(cotangent, list(slope.coef)), positive)


def _floordiv(x: Node, y: Node) -> Node:
    """From the exact remainder, because x / y may round up to a whole number."""
    rest = f("mod", x, y)
    return where(_is(y, 0), x / y, where(_is(rest, y), _nearest(x / y) - 1, _nearest((x - rest) / y)))


def formulas(dtype: str) -> dict[str, Callable[..., Node]]:
    """For real operands."""
    table: dict[str, Callable[..., Node]] = {
        "expm1": _expm1,
        "log1p": _log1p,
        "hypot": _hypot,
        "floordiv": _floordiv,
        "sigmoid": lambda x: 1 / (1 + f("exp", -x)),  # Runtimes' own Sigmoid has no correct digits in the left tail.
        "sigmoid_slope": _sigmoid_slope,
        "softplus": lambda x: where(x <= 0, 0, x) + f("log1p", f("exp", -f("abs", x))),
        "sech2": lambda x: 4 * _sigmoid_slope(2 * x),
        "erfc": lambda x: _erfc(x, _gaussian(x, 1), dtype),
        "normal_cdf": lambda x: _erfc(x * -math.sqrt(0.5), _gaussian(x, 0.5), dtype) / 2,
        "normal_pdf": lambda x: _gaussian(x, 0.5) / math.sqrt(2 * math.pi),
        "tan": lambda x: f("sin", x) / f("cos", x),
        "asin": lambda x: f("atan", x / f("sqrt", (1 - x) * (1 + x))),
        "acos": lambda x: 2 * f("atan", f("sqrt", (1 - x) / (1 + x))),
        "atan2": _atan2,
        "sinh": _sinh,
        "cosh": lambda x: _half_exp(x) + _half_exp(-x),
        "asinh": _asinh,
        "acosh": _acosh,
        "atanh": lambda x: _signed(x, f("log1p", 2 * f("abs", x) / (1 - f("abs", x))) / 2),
        "loggamma": _loggamma,
        "polygamma": _polygamma,
    }
    return table if dtype == "float32" else table | {"erf": _erf, "atan": _atan}
