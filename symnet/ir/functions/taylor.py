"""Stand-ins for the functions g that follow the line y = x through 0, where g(x) - x and the slope of g(x)/x cancel.

Near 0 they are computed by g's Taylor series. Each g gets three rows:

    g_less_x(x)          g(x) - x
    g_over(x, y)         g(x y)/y, which is x at y = 0
    g_over_slope(x, y)   its slope by y
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import sympy as sp

from symnet.ir.functions.table import UNIT, f
from symnet.ir.node import Node, Operand
from symnet.ir.ops import Elementwise

NEAR = 0.25  # Beyond it, the plain formulas lose at most 7 bits.
ORDER = 30  # The slowest of the series, log1p's, has converged in float64 by then.


class Curve(NamedTuple):
    slope: Callable[[Any], Any]
    slope_less_one: Callable[[Any], Any]
    curvature: Callable[[Any], Any]
    coefficient: Callable[[int], Any]  # Of xᵏ.


def _taylor(function: Any) -> Callable[[int], Any]:
    return lambda k: function.taylor_term(k, sp.S.One)


CURVES = {
    "sin": Curve(lambda x: f("cos", x), lambda x: f("cos", x) - 1, lambda x: -f("sin", x), _taylor(sp.sin)),
    "atan": Curve(
        lambda x: 1 / (1 + x**2),
        lambda x: -(f("direction", x, 1) ** 2),
        lambda x: -2 * x / (1 + x**2) ** 2,
        _taylor(sp.atan),
    ),
    "sinh": Curve(lambda x: f("cosh", x), lambda x: f("cosh", x) - 1, lambda x: f("sinh", x), _taylor(sp.sinh)),
    "tanh": Curve(
        lambda x: f("sech2", x),
        lambda x: -(f("tanh", x) ** 2),
        lambda x: -2 * f("tanh", x) * f("sech2", x),
        _taylor(sp.tanh),
    ),
    "expm1": Curve(lambda x: f("exp", x), lambda x: f("expm1", x), lambda x: f("exp", x), _taylor(sp.exp)),
    "log1p": Curve(
        lambda x: 1 / (1 + x),
        lambda x: -x / (1 + x),
        lambda x: -1 / (1 + x) ** 2,
        lambda k: sp.Rational((-1) ** (k + 1), k),
    ),
}


@cache
def _coefficients(name: str) -> dict[int, float]:
    """Those of x² and above that matter near 0."""
    found = {k: float(CURVES[name].coefficient(k)) for k in range(2, ORDER)}
    return {k: c for k, c in found.items() if abs(c) * NEAR ** (k - 3) > 1e-18}


def _polynomial(x: Node, coefficients: dict[int, float]) -> Operand:
    """By Horner's rule. The powers ascend, and are at most 2 apart."""
    power, *lower = sorted(coefficients, reverse=True)
    total: Operand = coefficients[power]
    for k in lower:
        total = total * (x if power - k == 1 else x * x) + coefficients[k]
        power = k
    for _ in range(power):
        total = total * x
    return total


def _rows(name: str, curve: Curve) -> dict[str, Elementwise]:
    over, over_slope = f"{name}_over", f"{name}_over_slope"

    def less_x(x: Node) -> Node:
        return f("where", f("abs", x) < NEAR, _polynomial(x, _coefficients(name)), f(name, x) - x)

    def slope_formula(x: Any, y: Any) -> Any:
        return (x * curve.slope(x * y) - f(name, x * y) / y) / y

    def slope(x: Node, y: Node) -> Node:
        series = _polynomial(x * y, {k - 2: (k - 1) * c for k, c in _coefficients(name).items()})
        return f("where", f("abs", x * y) < NEAR, x * series * x, slope_formula(x, y))

    def curvature(x: Node, y: Node) -> Node:
        quotient = (x**2 * curve.curvature(x * y) - 2 * f(over_slope, x, y)) / y
        return f("where", f("eq", y, 0), 2 * curve.coefficient(3) * x**3, quotient)

    return {
        f"{name}_less_x": Elementwise(
            lambda x: f(name, x) - x, lambda x: (curve.slope_less_one(x),), definition=less_x, domain=(UNIT,)
        ),
        over: Elementwise(
            lambda x, y: f(name, x * y) / y,
            lambda x, y: (curve.slope(x * y), f(over_slope, x, y)),
            definition=lambda x, y: f("where", f("eq", x * y, 0), x, f(name, x * y) / y),
            domain=(UNIT, UNIT),
        ),
        over_slope: Elementwise(
            slope_formula,
            lambda x, y: (x * curve.curvature(x * y), curvature(x, y)),
            definition=slope,
            domain=(UNIT, UNIT),
        ),
    }


TANGENTS = {row: function for name, curve in CURVES.items() for row, function in _rows(name, curve).items()}
