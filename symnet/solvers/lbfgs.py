"""L-BFGS with bounds. The exact Hessian rescales it where it is slow, and tests the point where it ends."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import inf, prod
from numbers import Integral

import numpy as np
from threadpoolctl import ThreadpoolController

from symnet.errors import SymnetError
from symnet.ir import Node
from symnet.model import Model
from symnet.model.batch import Batch
from symnet.model.watchers import Progress
from symnet.optim import Solver
from symnet.runtime.memory import check_room
from symnet.solvers.curvature import Curvature, DenseCurvature, KrylovCurvature
from symnet.solvers.line_search import search_line
from symnet.solvers.objective import Iterate, Objective
from symnet.solvers.optimality import OptimalityTest
from symnet.solvers.results import Solution, Status
from symnet.solvers.search import Search, check_tolerance, emit_warning, get_magnitudes

DEFAULT_TOLERANCE = 1e-15
MAX_ITERATIONS = 10_000
MAX_TESTS = 50
WINDOW = 10  # Progress is judged over this many iterations: a single one may gain next to nothing.
FIRST_RESCALING = 200  # The iteration of the first test without a stall. Each later one is at twice the count.
MAX_GRADIENT_SPREAD = 1e4  # A larger ratio between the elements' gradients suggests that their scales are unlike.
DENSE_SIZES = (64, 1000)  # The Hessian is always stored up to the first number of elements, and never above the second.
ITERATIONS_PER_COLUMN = 8  # In between, it is stored once it costs little beside the iterations so far.
WORKING_VECTORS = 24  # Besides the history, a solve holds at most about this many vectors of the parameters' size.


class LBFGS(Solver):
    """A quasi-Newton method for any loss. `fit`'s `epochs` limits its iterations.

    It remembers `history` steps. It has converged when neither its iterations nor a test with the exact Hessian can
    lower the loss by the fraction `tolerance`. By default it goes on until rounding hides its progress.
    """

    def __init__(self, history: int = 50, tolerance: float = DEFAULT_TOLERANCE) -> None:
        if not (isinstance(history, Integral) and 1 <= history <= 1000):
            raise SymnetError(f"history must be an integer from 1 to 1000, got {history!r}")
        self.history: int = int(history)
        self.tolerance: float = check_tolerance(tolerance)

    def __repr__(self) -> str:
        return f"LBFGS(history={self.history}, tolerance={self.tolerance})"

    def solve(
        self, model: Model, batch: Batch, trained: Sequence[Node], iterations: int | None, progress: bool | None
    ) -> Solution:
        capacity = _limit_history(self.history, sum(prod(param.shape) for param in trained))
        limit = MAX_ITERATIONS if iterations is None else iterations
        result = Solution(list(model.declaration.terms))
        with (
            Search(model, batch, trained, result, Progress(progress, limit, result)) as search,
            np.errstate(all="ignore"),
            _get_thread_pools().limit(limits=1, user_api="blas"),  # Idle BLAS threads would spin beside the kernels.
        ):
            descent = Descent(search, capacity, self.tolerance, limit)
            while (status := descent.terminate()) is None:
                descent.step()
            if not result.loss and limit:
                search.accept(descent.current)
            result.conclude(status)
        if not result.converged and (iterations is None or status is not Status.ITERATION_LIMIT):
            emit_warning(f"LBFGS {result.message}")
        return result


@dataclass
class InverseHessian:
    """The L-BFGS approximation: a preconditioner, updated by the latest pairs of a step and its change of gradient."""

    pairs: deque[tuple[np.ndarray, np.ndarray, float]]  # (s, y, s·y)
    preconditioner: Curvature | None = None
    factor: float = 1.0  # Scales the preconditioner to the curvature along the latest step.

    def precondition(self, vector: np.ndarray) -> np.ndarray:
        return self.preconditioner.unwhiten(self.preconditioner.whiten(vector)) if self.preconditioner else vector

    def update(self, step: np.ndarray, gradient_change: np.ndarray) -> None:
        curvature = float(step @ gradient_change)
        norm = np.abs(gradient_change).max()  # Dividing by it first avoids overflow in the square.
        normalized = gradient_change / norm
        factor = curvature / norm / norm / (normalized @ self.precondition(normalized))
        if 0 < factor < inf:
            self.pairs.append((step, gradient_change, curvature))
            self.factor = float(factor)

    def multiply(self, gradient: np.ndarray) -> np.ndarray:
        """The two-loop recursion."""
        from scipy.linalg.blas import daxpy, ddot

        size = len(gradient)
        vector = gradient.copy()
        coefficients = []
        for step, gradient_change, curvature in reversed(self.pairs):
            coefficients.append(ddot(step, vector) / curvature)
            vector = daxpy(gradient_change, vector, size, -coefficients[-1])
        vector = self.factor * self.precondition(vector)
        for step, gradient_change, curvature in self.pairs:
            vector = daxpy(step, vector, size, coefficients.pop() - ddot(gradient_change, vector) / curvature)
        return vector


class Descent:
    """The state of one solve. Call `step` until `terminate` returns a status."""

    def __init__(self, search: Search, capacity: int, tolerance: float, limit: int) -> None:
        self.search = search
        self.tolerance = tolerance
        self.limit = limit
        self.objective = Objective(search, search.model.dtype)
        self.current = self._evaluate_start()
        self.inverse_hessian = InverseHessian(deque(maxlen=capacity))
        self.decreases: list[float] = []  # Of the loss, in each iteration since the last test.
        self.is_blocked = False  # Whether the last line search found no lower point.
        self.test_count = 0
        self.next_test_evaluations = 0  # Tests are costly, so each waits for more evaluations than the one before.
        self.next_rescaling = FIRST_RESCALING

    def step(self) -> None:
        """One iteration. An element that a bound holds takes no part in it."""
        current, inverse = self.current, self.inverse_hessian
        is_free = self.objective.find_free_elements(current) if self.search.is_bounded else True
        direction = -inverse.multiply(current.gradient * is_free) * is_free
        if not (inverse.pairs or inverse.preconditioner) and direction.any():
            direction /= np.abs(direction).max()
            direction /= np.linalg.norm(direction)
        following = search_line(self.objective, current, direction)
        self.is_blocked = following is None
        if following:
            inverse.update(following.x - current.x, (following.gradient - current.gradient) * is_free)
            self._accept(following)

    def terminate(self) -> Status | None:
        """How the solve ends, or None if it continues."""
        iterations = self.search.result.iterations
        if iterations >= self.limit:
            return Status.ITERATION_LIMIT
        has_stalled = self._has_stalled()
        if not has_stalled:
            if iterations < self.next_rescaling:
                return None
            self.next_rescaling = 2 * iterations
            if not (self._can_store_hessian() or self._has_unlike_scales()):
                return None
        dtype = self.objective.dtype
        self._set_dtype("float64")  # float32 cannot resolve the curvature of correlated parameters.
        status = self._test_optimality(has_stalled) if self.current.is_finite else Status.NOT_FINITE
        if not has_stalled:
            self._set_dtype(dtype)
        self.next_test_evaluations = self.search.result.evaluations + WINDOW * self.test_count
        if status is None and self.search.result.iterations >= self.limit:
            return Status.ITERATION_LIMIT
        return Status.STALLED if status is None and self.test_count >= MAX_TESTS else status

    def _evaluate_start(self) -> Iterate:
        """The starting point, or one beside it if it lies on a cusp, where only the gradient is not finite."""
        search = self.search
        start = self.objective.evaluate(search.start)
        if not start.is_finite and np.isfinite(start.loss):
            shift = np.sqrt(self.objective.eps) * get_magnitudes(start.x) * ~np.isfinite(start.gradient)
            neighbors = (self.objective.evaluate(search.clip(start.x + sign * shift)) for sign in (1, -1))
            start = next((neighbor for neighbor in neighbors if neighbor.is_finite), start)
        if not start.is_finite:
            raise search.diagnose_start()
        return start

    def _set_dtype(self, dtype: str) -> None:
        if dtype != self.objective.dtype:
            self.objective = Objective(self.search, dtype)
            self.current = self.objective.evaluate(self.current.x)

    def _accept(self, point: Iterate) -> None:
        self.decreases.append(self.current.measure_decrease(point))
        self.current = point
        self.search.accept(point)

    def _has_stalled(self) -> bool:
        decreases = self.decreases
        if self.is_blocked or not decreases or self.search.result.evaluations < self.next_test_evaluations:
            return self.is_blocked
        current = self.current
        if decreases[-1] <= current.rounding + self.objective.eps * (np.abs(current.gradient) @ np.abs(current.x)):
            return True
        return len(decreases) >= WINDOW and sum(decreases[-WINDOW:]) <= self.tolerance * abs(current.loss)

    def _can_store_hessian(self) -> bool:
        affordable = self.search.result.iterations // ITERATIONS_PER_COLUMN
        return len(self.current.x) <= np.clip(affordable, *DENSE_SIZES)

    def _has_unlike_scales(self) -> bool:
        changes = sum(np.abs(gradient_change) for _, gradient_change, _ in self.inverse_hessian.pairs)
        changes = np.extract(changes, changes)
        return bool(changes.size) and changes.max() > MAX_GRADIENT_SPREAD * np.quantile(changes, 0.25)

    def _test_optimality(self, has_stalled: bool) -> Status | None:
        """End the solve, or else move to a lower point if there is one and restart with the exact curvature."""
        curvature = (DenseCurvature if self._can_store_hessian() else KrylovCurvature)(self.objective, self.current)
        test = OptimalityTest(curvature, self.tolerance)
        # In a network, steps scaled by the curvature drive the weights of saturated units further into saturation.
        is_network_like = bool(test.nonconvex_directions) and not self._has_unlike_scales()
        if is_network_like and not has_stalled:
            return None
        preconditioner = None if is_network_like and isinstance(curvature, KrylovCurvature) else curvature
        self.inverse_hessian = InverseHessian(deque(maxlen=self.inverse_hessian.pairs.maxlen), preconditioner)
        # A stall counts only if it has lasted through a restart with the exact curvature.
        decrease = sum(self.decreases) if has_stalled and self.test_count else inf
        self.test_count += 1
        self.decreases = []
        self.is_blocked = False
        if test.is_quadratic:
            points, has_converged = test.take_newton_steps()
            remaining = self.limit - self.search.result.iterations
            for point in points[:remaining]:
                self._accept(point)
            if points or has_converged:
                return Status.CONVERGED if has_converged and len(points) <= remaining else None
        return self._examine_point(test, decrease)

    def _examine_point(self, test: OptimalityTest, decrease: float) -> Status | None:
        """For a point where the loss is not a convex quadratic. `decrease` is the progress since the last test."""
        lower = test.search_second_order()
        if test.has_grown.any() and self.tolerance > DEFAULT_TOLERANCE:
            self.tolerance = DEFAULT_TOLERANCE  # A loose one would accept any point of an endless valley.
            decrease = inf
        decrease = max(decrease, self.current.measure_decrease(lower) if lower else 0)
        if decrease <= max(test.threshold, self.current.rounding):
            outcome = test.examine()
            if isinstance(outcome, Iterate):
                lower = outcome
                self.inverse_hessian.preconditioner = None  # The point may be far from where it was measured.
            elif decrease <= test.threshold:
                return outcome
        if lower:
            self._accept(lower)
        return None


def _limit_history(history: int, size: int) -> int:
    """As many of `history` steps as fit in half of the memory, for `size` parameters. It raises if none fits."""
    check_room((WORKING_VECTORS + 2) * size, "float64", f"LBFGS on {size:,} parameters")
    while history > 1:
        try:
            check_room(2 * (WORKING_VECTORS + 2 * history) * size, "float64", "the history")
            break
        except SymnetError:
            history //= 2
    return history


@cache
def _get_thread_pools() -> ThreadpoolController:
    """Finding the pools is slow, and finds only libraries that are loaded."""
    import scipy.linalg.blas  # noqa: F401

    return ThreadpoolController()
