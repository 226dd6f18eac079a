"""SciPy's trust-region method, with Gauss-Newton steps for long valleys and for the last digits."""

from contextlib import suppress
from math import inf

import numpy as np

from symnet.solvers.linear import RESOLVED, Linearised
from symnet.solvers.residuals import Residuals, Trial
from symnet.solvers.results import Status
from symnet.solvers.search import EPS, get_magnitudes

ATTEMPTS = 3
MAX_ITERATIONS = 2000  # In each attempt.
LEAP_EVERY = 8  # Iterations.
LEAP_STEPS = 12
SADDLE_PROBE_DISTANCES = (1e-2, 1.0) * 4  # Relative to each element's magnitude. Each has its own random direction.


class Finished(Exception):
    """Ends SciPy's loop. Its own tests for stopping depend on the units of the parameters and of the loss."""


class TrustRegion:
    def __init__(self, residuals: Residuals, tolerance: float, iterations: int | None) -> None:
        self.residuals = residuals
        self.search = search = residuals.search
        self.tolerance = tolerance
        self.iterations = iterations
        self.free = search.low < search.high  # SciPy refuses bounds that leave no room.
        start = self.linearised(self.residuals.start)
        if start is None:
            raise search.diagnose_start()
        self.start = self.here = self.best = start
        self.limit = 0

    def linearised(self, trial: Trial) -> Linearised | None:
        """None where the loss or the Jacobian is not finite."""
        if not np.isfinite(trial.loss + trial.norm):
            return None
        r_factor = self.residuals.compute_r_factor(trial)
        return Linearised(trial, r_factor, self.search.low, self.search.high) if np.isfinite(r_factor).all() else None

    def run(self) -> Status:
        """Minimize, and leave the result in `best`."""
        self.run_attempts()
        for _ in range(ATTEMPTS):
            if self.is_spent or not (escaped := self.escape_saddle()):
                break
            self.move(escaped)
            self.start = escaped
            self.run_attempts()
        if not self.search.result.loss and self.limit:
            self.search.accept(self.best.point)
        if self.best.has_converged(self.tolerance):
            return Status.CONVERGED
        return Status.ITERATION_LIMIT if self.is_spent else Status.STALLED

    def escape_saddle(self) -> Linearised | None:
        """A lower point, if one is near. J cannot tell a saddle, such as that of a*b at 0, from a minimum."""
        best = self.best
        if not best.undetermined.any():
            return None
        rng = np.random.default_rng(0)
        for distance in SADDLE_PROBE_DISTANCES:
            step = distance * get_magnitudes(best.point.x) * best.undetermined * rng.uniform(-1, 1, len(best.point.x))
            for sign in (1, -1):
                trial = self.residuals.evaluate(self.search.clip(best.point.x + sign * step))
                if trial.norm < best.norm and (probe := self.linearised(trial)) and probe.is_below(best):
                    return probe
        return None

    def run_attempts(self) -> None:
        """A region's shape decides which valley it follows. If one ends badly, the next starts from the beginning.

        The shapes: each parameter relative to its start, by its effect on the residuals, and as it is.
        """
        search, result = self.search, self.search.result
        sizes = [np.abs(self.start.point.x[part]).max(initial=0) for part in search.slices]
        units = np.repeat(np.ldexp(0.5, np.frexp(get_magnitudes(np.array(sizes)))[1]), search.sizes)  # Powers of 2.
        for shape in (1.0, "jac", 1 / units[self.free]):
            self.here = self.start
            self.limit = result.iterations + MAX_ITERATIONS if self.iterations is None else self.iterations
            with suppress(Finished):
                self.descend(units, shape)
            self.polish()
            if self.is_sound(self.best):
                break

    def is_sound(self, there: Linearised) -> bool:
        return there.has_converged(self.tolerance) and not there.undetermined.any()

    @property
    def is_spent(self) -> bool:
        return self.search.result.iterations >= self.limit

    def move(self, there: Linearised) -> None:
        """The model follows an attempt only once it is ahead of those before it."""
        if self.best is self.here or there.is_below(self.best):
            self.best = there
        self.here = there
        self.search.accept(self.best.point)

    def stop_if_finished(self) -> None:
        if self.is_spent or self.here.is_within(max(self.tolerance, RESOLVED)):
            raise Finished

    def descend(self, units: np.ndarray, shape: float | str | np.ndarray) -> None:
        """SciPy sees the residuals turned by Q: the first is their norm, the rest are 0, and the Jacobian is R's."""
        from scipy.optimize import least_squares

        self.stop_if_finished()
        search, free, size = self.search, self.free, self.start.norm
        first = np.eye(1, len(self.start.anchored))[0] / size
        latest: Linearised | None = None  # The last point that SciPy will have accepted.

        def residuals(scaled: np.ndarray) -> np.ndarray:
            nonlocal latest
            if not np.isfinite(scaled).all():  # On a plateau, SciPy's step can underflow to 0/0.
                raise Finished
            x = self.start.point.x.copy()
            x[free] = scaled * units[free]
            if np.array_equal(x, self.here.point.x):
                latest = self.here
                return first * latest.norm
            trial = self.residuals.evaluate(np.clip(x, search.low, search.high))
            if latest and trial.norm >= latest.norm:
                return first * trial.norm
            found = self.linearised(trial)
            if not (found or latest):  # SciPy has moved a start that was on a bound.
                raise Finished
            latest = found or latest
            return first * (found.norm if found else inf)

        def jacobian(_: np.ndarray) -> np.ndarray:
            if latest and latest is not self.here:
                self.move(latest)
                self.stop_if_finished()
                if search.result.iterations % LEAP_EVERY == 0:
                    self.leap()
            return (self.here.anchored * (self.here.lengths * units / size))[:, free]

        low, start, high = ((values / units)[free] for values in (search.low, self.start.point.x, search.high))
        limits = {"ftol": None, "gtol": None, "xtol": EPS, "max_nfev": 100 * self.limit}
        least_squares(residuals, start, jacobian, (low, high), x_scale=shape, **limits)

    def stepped(self, here: Linearised) -> Linearised | None:
        return self.linearised(self.residuals.evaluate(here.target))

    def leap(self) -> None:
        """A trust region crawls along a curved valley, and towards a bound. Full steps cut the corner.

        The first may go uphill. They count only if they go on to converge, at a lower loss and with no change of sign:
        that may have been a jump over a pole, into another valley.
        """
        there, offset = self.stepped(self.here), inf
        for _ in range(LEAP_STEPS):
            if there is None or there.offset >= offset or np.any(there.point.x * self.here.point.x < 0):
                return
            if there.is_below(self.here) and self.is_sound(there):
                self.move(there)
                raise Finished
            offset, there = there.offset, self.stepped(there)

    def polish(self) -> None:
        """Rounding hides the last digits from the loss, but not from the gradient: take steps while they shrink it."""
        while not (self.is_spent or self.here.is_settled(self.tolerance)):
            there = self.stepped(self.here)
            if there is None or there.offset >= self.here.offset or self.here.is_below(there):
                return
            self.move(there)
