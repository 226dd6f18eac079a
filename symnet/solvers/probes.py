"""Evaluating the loss at finite distances from a point whose Hessian is singular, or describes it poorly.

That tells a degenerate minimum (x⁴) from a saddle (x³), and a redundant parameter (a + b) from a plateau (exp(-x)).
"""

from collections.abc import Iterator
from math import sqrt

import numpy as np

from symnet.solvers.curvature import Curvature, DenseCurvature
from symnet.solvers.objective import ROUNDING_ULPS, Iterate
from symnet.solvers.results import Status
from symnet.solvers.search import EPS, get_magnitudes

MAX_PROBED_AXES = 8  # For a Hessian that is not stored.
RANDOM_PROBES = 4
PROBE_GROWTH = 4
PROBE_RANGE = 1e9  # A probe moves by 1/this to this times the parameters' magnitudes.
MAX_RETREATS = 30
ASYMPTOTE_DISTANCE = 7.389  # Times the distance moved. An integer would land on another minimum of a periodic loss.


class Probes:
    """Probes around `curvature.point`.

    A change of the loss below `threshold` is negligible. An element whose effect on the loss is below `min_effect` is
    redundant. `has_grown` marks the elements that are far larger than at the start.
    """

    def __init__(self, curvature: Curvature, threshold: float, min_effect: float, has_grown: np.ndarray) -> None:
        self.curvature = curvature
        self.objective = curvature.objective
        self.search = curvature.objective.search
        self.point = curvature.point
        self.threshold = threshold
        self.min_effect = min_effect
        self.has_grown = has_grown
        self.lowest = curvature.point  # Of the points visited so far.
        self.rng = np.random.default_rng(0)

    def run(self, nonconvex_directions: list[np.ndarray], model_errors: np.ndarray) -> Iterate | Status:
        """A lower point, or else the verdict. Each direction is followed both ways, until the loss rises.

        With a stored Hessian, those are all its eigenvectors and all the axes. Otherwise they are
        `nonconvex_directions`, and the axes with the largest `model_errors` above 1.
        """
        curvature, x = self.curvature, self.point.x
        is_level = curvature.is_flat & (curvature.gradient == 0)
        # For each element, a side on which the loss is not known to rise, or 0.
        flat_sides = is_level * self.rng.choice([-1, 1], len(x))
        for index, direction in self._iterate_directions(is_level, nonconvex_directions, model_errors):
            rises_forwards, rises_backwards = self._probe_ray(direction), self._probe_ray(-direction)
            if index is not None:
                flat_sides[index] = 1 if not rises_forwards else 0 if rises_backwards else -1
            if index is not None and flat_sides[index]:
                self._probe_towards(index, self.search.start[index])
                self._probe_towards(index, np.clip(0, self.search.low[index], self.search.high[index]))
        if self.point.measure_decrease(self.lowest) > self.threshold:
            return self.lowest
        if self._is_running_away():
            return Status.PLATEAU
        for origin in (self.search.start, np.zeros(len(x))):
            if self._is_asymptote(origin):
                flat_sides = np.sign(x - origin)
        if not flat_sides.any():
            return Status.CONVERGED
        # A flat axis is harmless if its element is redundant, and a plateau if only saturation hides its effect.
        nearby = self.search.clip(x + 1e-8 * get_magnitudes(x) * flat_sides)
        effects = np.abs(self.objective.compute_unsaturated_gradient(nearby)) * np.maximum(np.abs(x), 1)
        is_redundant = effects[flat_sides != 0] <= self.min_effect
        return Status.CONVERGED if is_redundant.all() else Status.PLATEAU

    def _probe_towards(self, index: int, origin: float) -> None:
        """Update `lowest` with points at which element `index` is ever closer to `origin`. It may have overshot."""
        x = self.point.x.copy()
        for _ in range(MAX_RETREATS if x[index] != origin else 0):
            x[index] = origin + (x[index] - origin) / PROBE_GROWTH
            self._visit(x.copy())

    def _visit(self, x: np.ndarray) -> Iterate:
        """Evaluate `x`, and update `lowest`. Far along a redundant direction, cancellation can fake a decrease."""
        trial = self.objective.evaluate(x)
        is_free = self.curvature.is_free
        scaled_size = np.sum(np.abs(x[is_free]) / self.curvature.scales[is_free])
        cancellation = ROUNDING_ULPS * EPS * scaled_size * sqrt(abs(trial.loss))
        if trial.is_finite and self.point.measure_decrease(trial) > cancellation:
            self.lowest = max(self.lowest, trial, key=self.point.measure_decrease)
        return trial

    def _is_asymptote(self, origin: np.ndarray) -> bool:
        """Whether the loss falls from `origin` to the point, and is level far beyond it on that line."""
        point = self.point
        beyond = self.search.clip(point.x + ASYMPTOTE_DISTANCE * (point.x - origin))
        is_level = not np.array_equal(beyond, point.x) and abs(self._measure_increase(beyond)) <= self.threshold
        return is_level and self._measure_increase(self.search.clip(origin)) > self.threshold

    def _measure_increase(self, x: np.ndarray) -> float:
        return -self.point.measure_decrease(self.objective.evaluate(x))

    def _is_running_away(self) -> bool:
        """Whether some elements have grown hugely, and doubling them does not raise the loss either."""
        point = self.point
        doubled = self.search.clip(np.where(self.has_grown, 2 * point.x, point.x))
        return not np.array_equal(doubled, point.x) and self._measure_increase(doubled) <= self.min_effect

    def _iterate_directions(
        self, is_level: np.ndarray, nonconvex_directions: list[np.ndarray], model_errors: np.ndarray
    ) -> Iterator[tuple[int | None, np.ndarray]]:
        """Each direction to probe, with the element's index if it is an axis."""
        curvature = self.curvature
        if isinstance(curvature, DenseCurvature):
            yield from ((None, direction) for direction in curvature.directions)
            axes = np.flatnonzero(curvature.is_free)
        else:
            yield from ((None, direction) for direction in nonconvex_directions)
            errors = np.where(curvature.is_flat, np.where(is_level, 0, np.inf), model_errors)
            axes = np.argsort(-errors)[: min(MAX_PROBED_AXES, np.sum(errors > 1))]
        for index in axes:
            yield int(index), np.eye(1, len(is_level), index)[0] * curvature.scales[index]
        for _ in range(RANDOM_PROBES if is_level.sum() > 1 else 0):  # For a saddle such as that of a*b*c at 0.
            yield None, is_level * curvature.scales * self.rng.standard_normal(len(is_level))

    def _probe_ray(self, direction: np.ndarray) -> bool:
        """Whether the loss rises along the ray. It updates `lowest`. `direction` has a scaled length of about 1."""
        point = self.point
        min_length = 1 / (PROBE_RANGE * np.max(np.abs(direction) / get_magnitudes(point.x)))
        max_length = PROBE_RANGE / np.max(np.abs(direction) / np.maximum(np.abs(point.x), 1))
        length = min_length
        if not self.curvature.is_flat[direction != 0].any():
            length = max(min_length, min(4 * sqrt(self.threshold), 1e6 * min_length))
        previous = point.x
        largest_decrease = 0.0
        while length < max_length:
            x = self.search.clip(point.x + length * direction)
            if np.array_equal(x, previous):
                return True  # A bound confines it.
            trial = self._visit(x)
            if not trial.is_finite:
                return previous is point.x
            decrease = point.measure_decrease(trial)
            is_uphill = trial.gradient @ (x - point.x) > self.threshold
            if is_uphill and -decrease > self.threshold:
                return True
            has_fallen = min(largest_decrease, point.measure_decrease(self.lowest)) > self.threshold
            if has_fallen and (is_uphill or decrease < largest_decrease):
                return True  # It has passed the nearest minimum on the ray.
            largest_decrease = max(largest_decrease, decrease)
            previous = x
            length *= PROBE_GROWTH
        return False
