"""The exact Hessian at one point, on the elements that no bound holds: as a matrix, or through conjugate gradients.

Each element is first scaled by its own curvature, so that nothing here depends on the parameters' units.
"""

from abc import ABC, abstractmethod

import numpy as np

from symnet.solvers.objective import Iterate, Objective
from symnet.solvers.search import EPS, get_magnitudes

MIN_EIGENVALUE = 1e-14  # Of the scaled Hessian. A smaller one is rounding.
EQUILIBRATION_ROUNDS = 12
EQUILIBRATION_SAMPLES = 4
MAX_CG_ITERATIONS = 2000
MAX_SADDLE_ITERATIONS = 200
CG_TOLERANCE = 1e-7  # The residual's norm, relative to that of the right-hand side.


class Curvature(ABC):
    """`whiten` and `unwhiten` are Wᵀ and W, where W Wᵀ approximates the inverse of the Hessian's absolute value."""

    scales: np.ndarray  # For each element, a change that alters the loss by about 1. It is 0 where a bound holds it.
    is_flat: np.ndarray  # The free elements whose row of the Hessian is 0.
    newton_step: np.ndarray
    is_step_exact = True  # False if an iterative solver stopped before it had found the Newton step.

    def __init__(self, objective: Objective, point: Iterate) -> None:
        self.objective = objective
        self.point = point
        self.is_free = objective.find_free_elements(point)
        self.gradient = point.gradient * self.is_free
        # The most that the loss may plausibly fall. It limits steps where there is a gradient but no curvature.
        self.loss_scale = max(abs(point.loss), float(np.abs(self.gradient) @ np.abs(point.x))) or np.inf

    def multiply(self, vector: np.ndarray) -> np.ndarray:
        return self.objective.multiply_hessian(self.point.x, vector) * self.is_free

    def set_scales(self, diagonal: np.ndarray) -> None:
        """`diagonal` has the magnitude of each element's curvature."""
        self.is_flat = self.is_free & (diagonal == 0)
        roots = np.maximum(np.sqrt(diagonal), np.abs(self.gradient) / (4 * np.sqrt(self.loss_scale)))
        self.scales = np.where(roots > 1e-150, 1 / roots, get_magnitudes(self.point.x)) * self.is_free

    def whiten(self, gradient: np.ndarray) -> np.ndarray:
        return self.scales * gradient

    def unwhiten(self, vector: np.ndarray) -> np.ndarray:
        return self.scales * vector

    @abstractmethod
    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """The Newton step for `gradient`. It points downhill even if the Hessian is indefinite."""

    @abstractmethod
    def find_nonconvex_directions(self) -> list[np.ndarray]:
        """Directions whose curvature is negative, or not known to be positive."""


class DenseCurvature(Curvature):
    """It takes one Hessian-vector product for each free element."""

    def __init__(self, objective: Objective, point: Iterate) -> None:
        super().__init__(objective, point)
        hessian = np.zeros((len(point.x),) * 2)
        for index in np.flatnonzero(self.is_free):
            hessian[index] = self.multiply(np.eye(1, len(point.x), index)[0])
        hessian = hessian / 2 + hessian.T / 2
        self.set_scales(_equilibrate(hessian))
        free = np.flatnonzero(self.is_free)
        scaled = (hessian * self.scales * self.scales[:, None])[np.ix_(free, free)]
        self.eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(scaled, posinf=0, neginf=0))
        self.directions = np.zeros((len(free), len(point.x)))
        self.directions[:, free] = vectors.T * self.scales[free]
        damping = (self.directions @ self.gradient) ** 2 / (16 * self.loss_scale)
        magnitudes = np.maximum(np.maximum(np.abs(self.eigenvalues), damping), EPS)
        # Where the gradient is rounding too, as along a redundant direction, the step is kept short.
        magnitudes[(np.abs(self.eigenvalues) <= MIN_EIGENVALUE) & (damping <= MIN_EIGENVALUE**2)] = 1
        self.whitener = self.directions / np.sqrt(magnitudes)[:, None]
        self.newton_step = self.solve(self.gradient)

    def whiten(self, gradient: np.ndarray) -> np.ndarray:
        return self.whitener @ gradient

    def unwhiten(self, vector: np.ndarray) -> np.ndarray:
        return vector @ self.whitener

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        return -self.unwhiten(self.whiten(gradient))

    def find_nonconvex_directions(self) -> list[np.ndarray]:
        return list(self.directions[self.eigenvalues <= MIN_EIGENVALUE])


class KrylovCurvature(Curvature):
    """It stores a few vectors, and never the Hessian."""

    def __init__(self, objective: Objective, point: Iterate) -> None:
        super().__init__(objective, point)
        self.rng = np.random.default_rng(0)
        self.negative_direction: np.ndarray | None = None
        self.set_scales(self._estimate_diagonal())
        self.newton_step = self.solve(self.gradient)

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        target = -self.whiten(gradient)
        solution, self.is_step_exact = self._run_conjugate_gradients(target, CG_TOLERANCE, MAX_CG_ITERATIONS)
        return self.unwhiten(solution)

    def find_nonconvex_directions(self) -> list[np.ndarray]:
        if self.negative_direction is None:  # On a saddle, the gradient has no component in such a direction.
            random_vector = self.rng.standard_normal(len(self.scales)) * (self.is_free & ~self.is_flat)
            # The residual cannot fall below the vector's component in such a direction without revealing it.
            self._run_conjugate_gradients(random_vector, 1e-3 / np.sqrt(len(self.scales)), MAX_SADDLE_ITERATIONS)
        return [] if self.negative_direction is None else [self.negative_direction]

    def _estimate_diagonal(self) -> np.ndarray:
        """Ruiz's equilibration, with the norm of each row estimated from products with random vectors."""
        scales = self.is_free.astype(np.float64)
        for _ in range(EQUILIBRATION_ROUNDS):
            norms = np.zeros(len(scales))
            for _ in range(EQUILIBRATION_SAMPLES):
                # Random signs estimate a dominant diagonal well. The jitter keeps equal elements from cancelling.
                jitter = self.rng.uniform(-0.2, 0.2, len(scales))
                norms += np.abs(self.multiply(scales * (jitter + np.copysign(0.9, jitter))))
            norms *= scales / EQUILIBRATION_SAMPLES
            is_curved = norms > 0
            scales[is_curved] /= np.sqrt(norms[is_curved])
            if not is_curved.any() or norms.max() < 100 * norms[is_curved].min():
                break
        return np.where(is_curved, scales**-2, 0)

    def _run_conjugate_gradients(self, target: np.ndarray, tolerance: float, limit: int) -> tuple[np.ndarray, bool]:
        """Solve (scaled Hessian) solution = `target`. Also returns whether it ended within `limit` iterations.

        It ends early at a direction of negative curvature, which it stores.
        """
        solution = np.zeros(len(target))
        norm = float(np.linalg.norm(target))
        if not 0 < norm < np.inf:
            return solution, norm == 0
        residual = direction = target / norm
        squared_norm = 1.0
        for iteration in range(limit):
            product = self.whiten(self.multiply(self.unwhiten(direction)))
            product += np.where(self.is_flat, 1, MIN_EIGENVALUE) * direction
            curvature = float(direction @ product)
            if not curvature > 0:
                self.negative_direction = self.unwhiten(direction / np.linalg.norm(direction))
                return solution * norm if iteration else target, True
            solution += squared_norm / curvature * direction
            residual = residual - squared_norm / curvature * product
            previous, squared_norm = squared_norm, float(residual @ residual)
            if squared_norm <= tolerance**2:
                return solution * norm, True
            direction = residual + squared_norm / previous * direction
        return solution * norm, False


def _equilibrate(hessian: np.ndarray) -> np.ndarray:
    """A vector d with |hessian[i, j]| about sqrt(d[i] d[j]) at most. It is the diagonal, if that matrix is definite."""
    magnitudes = np.abs(hessian)
    is_curved = magnitudes.any(axis=0)
    roots = np.sqrt(np.diag(magnitudes))
    roots[roots == 0] = 1
    for _ in range(EQUILIBRATION_ROUNDS):
        roots *= np.sqrt(np.where(is_curved, (magnitudes / roots / roots[:, None]).max(axis=0), 1))
    return np.where(is_curved, roots**2, 0)
