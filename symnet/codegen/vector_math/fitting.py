"""Fits the polynomials of `coefficients.py`. `python -m symnet.codegen.vector_math.fitting` rewrites that file."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

DIGITS, POINTS, ROUNDS = 90, 160, 20


@dataclass(frozen=True)
class Fit:
    function: Callable[[Any], Any]
    low: float
    high: float
    degrees: tuple[int, int]  # Of the numerator: for float, and for double.
    start: tuple[str, ...] = ()  # The numerator's first coefficients, where they must be exact.
    below: tuple[int, int] = (0, 0)  # The degrees of the denominator, which starts with 1.
    float_high: float = mp.inf  # Where the range ends for float, if that is sooner.


def _of_square(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """An odd function is x p(x²). This is p."""
    return lambda z: function(mp.sqrt(z)) / mp.sqrt(z)


def _log_gamma_without_zeros(t: Any) -> Any:
    return mp.loggamma(1 + t) / (t * (t - 1))


def _digamma_without_zero_and_pole(x: Any) -> Any:
    return x * mp.digamma(x) / (x - mp.findroot(mp.digamma, 1.46))


FITS = {
    "expm1": Fit(lambda r: mp.expm1(r) / r, -0.347, 0.347, (5, 11), ("1",)),
    "sinh": Fit(_of_square(mp.sinh), 0, 1, (3, 7), ("1",)),
    "atanh": Fit(_of_square(mp.atanh), 0, 0.0295, (3, 7), ("1",)),
    "long_atanh": Fit(_of_square(mp.atanh), 0, 0.0295, (5, 9), ("1", "1/3")),
    "log1p": Fit(lambda x: mp.log1p(x) / x, 0, 1, (9, 21), ("1",)),
    "sin": Fit(_of_square(mp.sin), 0, 0.625, (3, 6), ("1",)),
    "cos": Fit(lambda z: mp.cos(mp.sqrt(z)), 0, 0.625, (4, 7), ("1", "-1/2")),
    "atan": Fit(_of_square(mp.atan), 0, 1, (8, 20), ("1",)),
    "erf": Fit(_of_square(mp.erf), 0, 1, (6, 12)),
    "normal_tail": Fit(lambda x: mp.ncdf(-x) * mp.exp(x * x / 2), 0, 39, (4, 9), ("1/2",), (5, 10), 14.6),
    "loggamma": Fit(_log_gamma_without_zeros, 0, 7, (4, 9), (), (4, 9)),
    "digamma": Fit(_digamma_without_zero_and_pole, 0, 8, (4, 9), (), (5, 9)),
}


def minimax(fit: Fit, precision: int) -> tuple[list[Any], list[Any], Any]:
    """The p and q for which p/q has nearly the least relative error, and that error. Precision 0 is float, 1 double.

    Each round solves p - f q = 0 by least squares at Chebyshev points, then gives more weight to the points whose
    error is large (Lawson's method).
    """
    high = fit.high if precision else min(fit.high, fit.float_high)
    xs = [fit.low + (high - fit.low) * mp.sinpi(mp.mpf(2 * k + 1) / (4 * POINTS)) ** 2 for k in range(POINTS)]
    ys = [fit.function(x) for x in xs]
    start = [mp.mpf(text) for text in fit.start]
    above, below = range(len(start), fit.degrees[precision] + 1), range(1, fit.below[precision] + 1)
    rows = [[x**k for k in above] + [-y * x**k for k in below] for x, y in zip(xs, ys)]
    targets = [y - _value(start, x) for x, y in zip(xs, ys)]
    weights, q = [mp.mpf(1)] * POINTS, [mp.mpf(1)]
    for _ in range(ROUNDS):
        scales = [mp.sqrt(w) / (y * _value(q, x)) for w, x, y in zip(weights, xs, ys)]
        matrix = mp.matrix([[scale * entry for entry in row] for scale, row in zip(scales, rows)])
        solution = list(mp.lu_solve(matrix, [scale * target for scale, target in zip(scales, targets)]))
        p, q = start + solution[: len(above)], [mp.mpf(1), *solution[len(above) :]]
        errors = [abs(_value(p, x) / _value(q, x) / y - 1) for x, y in zip(xs, ys)]
        weights = [w * error / max(errors) for w, error in zip(weights, errors)]
    return p, q, max(errors)


def _value(coefficients: list[Any], x: Any) -> Any:
    return mp.polyval(coefficients[::-1], x)


def main() -> None:
    lines = ['"""Coefficients, from the constant term up. Written by `fitting.py`: do not edit."""', ""]
    lines += ["# fmt: off", "COEFFICIENTS: dict[tuple[str, str], list[float]] = {"]
    for name, fit in FITS.items():
        for precision, (element, rounded) in enumerate([("float", np.float32), ("double", np.float64)]):
            with mp.workdps(DIGITS):
                p, q, error = minimax(fit, precision)
            lines.append(f"    # Relative error {float(error):.1e}")
            for key, values in {name: p, f"{name}_below": q}.items():
                if len(values) > 1:
                    entry = f'("{key}", "{element}"): [{", ".join(str(rounded(float(v))) for v in values)}],'
                    lines += textwrap.wrap(entry, 120, initial_indent=" " * 4, subsequent_indent=" " * 8)
    Path(__file__).with_name("coefficients.py").write_text("\n".join([*lines, "}", "# fmt: on", ""]))


if __name__ == "__main__":
    main()
