"""A line search for the weak Wolfe conditions, which suit losses with kinks too, along a path clipped to the bounds."""

import sys
from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from symnet.solvers.objective import Iterate, Objective

# The fraction of the linear decrease that a step must achieve. The usual 1e-4 would accept a jump onto a plateau.
SUFFICIENT_DECREASE = 0.1
CURVATURE = 0.9  # A step is too short while the derivative keeps more than this fraction of its initial value.
MAX_TRIALS = 40


class Sample(NamedTuple):
    """The loss's change from the start, and its derivative along the path, after a step of `length`."""

    length: float
    change: float
    derivative: float


def search_line(objective: Objective, start: Iterate, direction: np.ndarray) -> Iterate | None:
    """A point with a sufficiently lower loss along `direction`, or None. The first trial is the full step."""
    search = objective.search
    if search.is_bounded:
        direction = _project_direction(objective, start.x, direction)
    lower = initial = Sample(0.0, 0.0, float(start.gradient @ direction))
    if not -inf < initial.derivative < 0:
        return None
    upper: Sample | None = None
    best: Iterate | None = None
    length = 1.0
    factor = 4.0  # It limits extrapolation and grows with each use, so that a few trials cover any scale.
    for _ in range(MAX_TRIALS):
        x = objective.round_point(search.clip(start.x + length * direction))
        if np.array_equal(x, start.x):
            lower = initial._replace(length=length)
        else:
            trial = objective.evaluate(x)
            tangent = _project_direction(objective, trial.x, direction) if search.is_bounded else direction
            sample = Sample(length, -start.measure_decrease(trial), float(trial.gradient @ tangent))
            linear_change = float(start.gradient @ (trial.x - start.x))
            if not trial.is_finite:
                upper = Sample(length, inf, inf)
            elif sample.change < min(SUFFICIENT_DECREASE * linear_change, 0):
                lower = sample
                best = trial
                if sample.derivative >= CURVATURE * initial.derivative:
                    break
            else:
                upper = sample
        if upper is None:
            length = min(_extrapolate(initial, lower, factor), sys.float_info.max)
        elif not lower.length:
            length *= min(max(_minimize_cubic(lower, upper), factor**-2), factor**-0.5)
        elif upper.length > 100 * lower.length:
            length = sqrt(lower.length) * sqrt(upper.length)
        elif upper.length > lower.length * (1.001 if best else 4):
            fraction = _minimize_cubic(lower, upper) or 0.5
            length = lower.length + (upper.length - lower.length) * min(max(fraction, 0.1), 0.9)
        else:
            break
        factor = min(factor * factor, 1e20)
    return best


def _project_direction(objective: Objective, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """`direction`, with 0 for each element that it would move out of its bounds."""
    search = objective.search
    return np.where(np.where(direction < 0, x <= search.low, x >= search.high), 0, direction)


def _extrapolate(initial: Sample, latest: Sample, factor: float) -> float:
    """The secant estimate of where the derivative is 0, at most `factor` times the latest length."""
    remaining = 1 - latest.derivative / initial.derivative
    return latest.length * (min(1 / remaining, factor) if remaining > 0 else factor)


def _minimize_cubic(lower: Sample, upper: Sample) -> float:
    """The minimizer of the cubic through both samples, as a fraction of the way to `upper`. 0 if there is none."""
    width = upper.length - lower.length
    # In units of the linear change over the bracket, the cubic is -t + quadratic t² + cubic t³.
    unit = np.float64(-lower.derivative * width)
    excess = (upper.change - lower.change) / unit + 1
    cubic = upper.derivative * width / unit + 1 - 2 * excess
    quadratic = excess - cubic
    fraction = float(1 / (quadratic + np.sqrt(quadratic * quadratic + 3 * cubic)))
    return fraction if 0 < fraction < inf else 0.0
