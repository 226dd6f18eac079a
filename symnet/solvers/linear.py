"""What the linear problem min |r + J step| says of a point: how far the minimum is, and how well it is known."""

from functools import cached_property

import numpy as np

from symnet.solvers.residuals import Trial
from symnet.solvers.search import EPS

RESOLVED = 1e-6  # Below this relative offset, a step changes the loss in little more than its last digits.
DEPENDENT = 1e-12  # Columns of J of length 1 count as dependent if a combination of them is shorter than this.
ANCHOR = 1e-5
INVOLVED = 1e-4  # A parameter with less than this share in such a combination is not affected by it.


class Linearised:
    def __init__(self, point: Trial, r_factor: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        self.point, self.low, self.high = point, low, high
        self.r, self.norm = r_factor[:, 0], float(r_factor[0, 0])
        self.jacobian = r_factor[:, 1:] * (low < high)  # Bounds that leave no room freeze a parameter.
        lengths = np.hypot.reduce(self.jacobian, axis=0)
        self.rounding = EPS * (float(lengths @ np.abs(point.x)) + self.norm)  # About the error in r.
        self.lengths = np.where(lengths > 1e-150, lengths, self.norm or 1)
        self.scaled = self.jacobian / self.lengths  # So that nothing here depends on the parameters' units.
        left, values, right = np.linalg.svd(self.scaled, full_matrices=False)
        kept = values > DEPENDENT
        self.rank, self.null = int(kept.sum()), right[~kept]
        self.inverse_root = right[kept].T / values[kept] / self.lengths[:, None]
        self.free_step = -self.inverse_root @ (self.r @ left[:, kept])

    @cached_property
    def anchored(self) -> np.ndarray:
        """`scaled`, over rows that charge a little for moving where r does not change: else rounding would steer."""
        anchors = np.zeros((len(self.point.x),) * 2)
        anchors[: len(self.null)] = ANCHOR * self.null
        return np.concatenate([self.scaled, anchors])

    @cached_property
    def target(self) -> np.ndarray:
        """Where the Gauss-Newton step leads. It lands exactly on the bounds that stop it."""
        x, low, high = self.point.x, self.low, self.high
        if np.all((low <= x + self.free_step) & (x + self.free_step <= high)):
            return x + self.free_step
        from scipy.optimize import lsq_linear

        unit = self.lengths / self.norm
        bounds = (low - x) * unit, np.maximum((high - x) * unit, np.nextafter((low - x) * unit, np.inf))
        found = lsq_linear(self.anchored, -np.eye(1, len(self.anchored))[0], bounds, "bvls", tol=EPS)
        inside = np.clip(x + found.x / unit, low, high)
        return np.where(found.active_mask < 0, low, np.where(found.active_mask > 0, high, inside))

    @cached_property
    def change(self) -> np.ndarray:
        """What that step adds to r."""
        return self.jacobian @ (self.target - self.point.x)

    @cached_property
    def offset(self) -> float:
        """Over |r|, it is Bates and Watts's relative offset, which is 0 at a minimum."""
        return float(np.hypot.reduce(self.change))

    def is_within(self, tolerance: float) -> bool:
        """Whether the step is negligible beside the residuals, or, once the loss is settled, beside the parameters."""
        if self.offset <= tolerance * self.norm + self.rounding:
            return True
        x = self.point.x
        return self.offset <= RESOLVED * self.norm and bool(np.all(np.abs(self.target - x) <= tolerance * np.abs(x)))

    def is_settled(self, tolerance: float) -> bool:
        """That, and no parameter is still on its way to a bound."""
        arrives = (self.target != self.point.x) & ((self.target == self.low) | (self.target == self.high))
        return self.is_within(tolerance) and not arrives.any()

    @property
    def blur(self) -> float:
        """A change in |r|² that rounding could explain."""
        return 1e-11 * self.norm * self.norm + 10 * self.rounding * (self.norm + self.rounding)

    def is_below(self, other: Linearised) -> bool:
        return (other.norm - self.norm) * (other.norm + self.norm) > other.blur

    def has_converged(self, tolerance: float) -> bool:
        """Whether the step is within `tolerance`, or its predicted decrease of |r|² is within rounding."""
        return self.is_within(tolerance) or -float(self.change @ (2 * self.r + self.change)) <= self.blur

    @property
    def undetermined(self) -> np.ndarray:
        return (np.linalg.norm(self.null, axis=0) > INVOLVED) & (self.low < self.high)
