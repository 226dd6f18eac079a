"""The test of whether a point is a local minimum. Where it is not, the test usually finds a lower one."""

from math import inf, sqrt

import numpy as np

from symnet.solvers.curvature import Curvature, DenseCurvature
from symnet.solvers.line_search import search_line
from symnet.solvers.objective import MIN_DECREASE, Iterate
from symnet.solvers.probes import Probes
from symnet.solvers.results import Status
from symnet.solvers.search import get_magnitudes

MODEL_RADIUS = 100  # The quadratic model is tested at this many times the length of the Newton step.
MAX_MODEL_ERROR = 0.1
MAX_NEWTON_STEPS = 8
MIN_RUNAWAY_GROWTH = 1e3  # An element that has grown by this factor may be following a valley to infinity.
EDGE_DISTANCE = 1e-6  # Relative. If the loss is not finite this far downhill, the point is at its domain's edge.
KINK_RANGE = 1e4  # Without curvature, a step may be this many times that which would take the whole loss away.
MAX_BUNDLE_WORK = 1e9  # Bounds elements × gradients³, which is the time that the search at a kink takes.


class OptimalityTest:
    """Tests `curvature.point`. A decrease of the loss is negligible below the fraction `tolerance`."""

    def __init__(self, curvature: Curvature, tolerance: float) -> None:
        self.curvature = curvature
        self.objective = curvature.objective
        self.search = curvature.objective.search
        self.point = point = curvature.point
        self.tolerance = tolerance = max(tolerance, self.objective.parameter_eps)
        self.has_grown = np.abs(point.x) > MIN_RUNAWAY_GROWTH * np.maximum(np.abs(self.search.start), 1)
        self.predicted_decrease = -float(curvature.gradient @ curvature.newton_step) / 2
        # How the loss changes if each element changes by its own value. A constant in the loss does not affect these.
        linear = float(np.abs(curvature.gradient) @ np.abs(point.x))
        is_curved = curvature.is_free & ~curvature.is_flat
        quadratic = float(np.sum((point.x[is_curved] / curvature.scales[is_curved]) ** 2))
        eps = self.objective.parameter_eps
        self.resolution = max(eps * (linear + eps * quadratic), MIN_DECREASE)  # The effect of rounding the parameters.
        self.threshold = max(tolerance * min(abs(point.loss), linear + quadratic), self.resolution)
        self.nonconvex_directions = curvature.find_nonconvex_directions()
        self.model_errors, self.is_interior = self._measure_model_errors()

    # A minimum with a positive definite Hessian

    @property
    def is_quadratic(self) -> bool:
        """Whether the loss follows a strictly convex quadratic to well beyond the minimum of that quadratic."""
        is_convex = not (self.nonconvex_directions or self.curvature.is_flat.any())
        is_accurate = self.is_interior and bool(np.all(self.model_errors <= MAX_MODEL_ERROR))
        return is_convex and is_accurate and self.curvature.is_step_exact

    def _measure_model_errors(self) -> tuple[np.ndarray, bool]:
        """For each whitened coordinate, the relative error of the Hessian's prediction of a nearby gradient.

        Also returns whether that point was reached: a bound or an overflow leaves the errors without meaning.
        """
        curvature, point = self.curvature, self.point
        radius = MODEL_RADIUS * sqrt(max(2 * self.predicted_decrease, self.resolution))
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(curvature.whiten(point.gradient)))
        x = point.x + curvature.unwhiten(radius * signs)
        neighbor = self.objective.evaluate(self.search.clip(x))
        error = neighbor.gradient - point.gradient - curvature.multiply(neighbor.x - point.x)
        errors = np.nan_to_num(np.abs(curvature.whiten(np.where(curvature.is_free, error, 0))) / radius, nan=np.inf)
        return errors, np.array_equal(self.search.clip(x), x) and bool(np.isfinite(neighbor.x).all())

    def take_newton_steps(self) -> tuple[list[Iterate], bool]:
        """Full steps, while they shrink. Also returns whether the decrease that remains is negligible."""
        points = [self.point]
        step, predicted = self.curvature.newton_step, self.predicted_decrease
        while len(points) <= MAX_NEWTON_STEPS and predicted > 0:
            trial = self.objective.evaluate(self.search.clip(points[-1].x + step))
            is_released = self.objective.find_free_elements(trial) & ~self.curvature.is_free
            if not trial.is_finite or is_released.any():
                break
            if predicted <= self.threshold and not isinstance(self.curvature, DenseCurvature):  # A solve is costly.
                return [*points[1:], trial] if points[-1].measure_decrease(trial) > 0 else points[1:], True
            step = self.curvature.solve(trial.gradient)
            remaining = -float(trial.gradient @ step) / 2
            if not remaining < predicted / 4:
                break
            points.append(trial)
            predicted = remaining
            if predicted <= self.threshold and np.all(np.abs(step) <= sqrt(self.tolerance) * np.abs(trial.x)):
                break
        return points[1:], predicted <= min(self.threshold, max(self.tolerance * abs(points[-1].loss), self.resolution))

    # Any other point

    def search_second_order(self) -> Iterate | None:
        """The lower of the points that line searches find along the Newton step and along negative curvature."""
        directions = [self.curvature.newton_step]
        for direction in self.nonconvex_directions[:1]:
            length = sqrt(max(self.predicted_decrease, self.threshold))
            directions.append(-np.copysign(length, direction @ self.point.gradient) * direction)
        points = filter(None, (search_line(self.objective, self.point, direction) for direction in directions))
        return max(points, key=self.point.measure_decrease, default=None)

    def examine(self) -> Iterate | Status:
        """A point that is lower by more than `threshold`, or else the verdict on this one."""
        verdict = Status.CONVERGED
        if not self.threshold < inf:
            return Status.NOT_FINITE
        if not self.predicted_decrease <= self.threshold:
            beyond = self.point.x - EDGE_DISTANCE * np.abs(self.point.x) * np.sign(self.curvature.gradient)
            if not self.objective.evaluate(self.search.clip(beyond)).is_finite:
                return Status.NOT_FINITE
            outcome = self._search_kink()
            if isinstance(outcome, Iterate):
                return outcome
            verdict = outcome
        elif not self.curvature.is_step_exact:
            verdict = Status.STALLED
        # Rounding huge parameters, as in float32, can block a valley that goes on falling. An exact fit cannot fall.
        if self.has_grown.any() and 100 * self.resolution < abs(self.point.loss) < 1e6 * self.resolution:
            verdict = Status.STALLED
        probes = Probes(self.curvature, self.threshold, self.threshold / sqrt(self.tolerance), self.has_grown)
        outcome = probes.run(self.nonconvex_directions, self.model_errors / MAX_MODEL_ERROR)
        return verdict if outcome is Status.CONVERGED else outcome

    def _search_kink(self) -> Iterate | Status:
        """Gradient sampling. On a kink, the loss falls along the shortest convex combination of the nearby gradients.

        If that combination is 0, the point is a minimum.
        """
        from scipy.optimize import nnls

        curvature, point = self.curvature, self.point
        negligible = max(self.threshold, 25 * self.resolution)
        target = 4 * negligible  # The decrease that the next step aims at.
        smooth_roots = np.where(curvature.is_flat, 0, 1 / curvature.scales)
        bundle = [point.gradient]
        for _ in range(int(min(2 * len(point.x) + 10, (MAX_BUNDLE_WORK / len(point.x)) ** (1 / 3)))):
            kink_roots = np.abs(bundle).max(axis=0) / (KINK_RANGE * sqrt(curvature.loss_scale))
            roots = np.maximum(smooth_roots, kink_roots)
            scales = np.where(roots > 0, 1 / roots, get_magnitudes(point.x))
            gradients = np.array(bundle) * scales
            matrix = np.vstack([gradients.T / np.abs(gradients).max(), np.ones(len(bundle))])
            if not np.isfinite(matrix).all():
                break
            weights = nnls(matrix, np.eye(1, len(matrix), len(scales))[0], maxiter=100 * len(bundle))[0]
            shortest = weights @ gradients / weights.sum()
            if shortest @ shortest <= negligible:
                return Status.CONVERGED
            step = -scales * shortest * target / (shortest @ shortest)
            trial = self.objective.evaluate(self.search.clip(point.x + step))
            if trial.is_finite and point.measure_decrease(trial) > target / 4:
                return search_line(self.objective, trial, step) or trial
            if trial.gradient @ step < -target / 2:  # The step has crossed no kink, but rounding hides its decrease.
                target *= 100
            else:
                bundle.append(trial.gradient)
        return Status.STALLED
