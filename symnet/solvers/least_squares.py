"""Nonlinear least squares on the compiled Jacobian, and the uncertainty of its estimates."""

from collections.abc import Sequence
from math import nan, prod

import numpy as np

from symnet.errors import SymnetError
from symnet.ir import Node
from symnet.model import Model
from symnet.model.batch import Batch
from symnet.model.names import ByName
from symnet.model.watchers import Progress
from symnet.optim import Solver
from symnet.solvers.linear import Linearised
from symnet.solvers.residuals import Residuals
from symnet.solvers.results import FitResult
from symnet.solvers.search import Search, check_tolerance, emit_warning
from symnet.solvers.trust_region import ATTEMPTS, MAX_ITERATIONS, TrustRegion

MAX_PARAMETERS = 5000  # Each iteration takes the SVD of a square matrix of that size.


class LeastSquares(Solver):
    """Minimizes a weighted sum of squares, and estimates standard errors. `fit`'s `epochs` limits its iterations.

    The covariance is scaled by the reduced χ², unless `absolute_sigma` says that each weight is 1/σ² exactly.
    It stops when a full step would change the residuals, or each parameter, by less than the fraction `tolerance`.
    With `reduction="sum"`, each residual of each term counts once. `reduction="mean"` minimizes `model.loss`, in
    which each term is averaged over its own rows.
    """

    requires_float64 = True

    def __init__(self, absolute_sigma: bool = False, tolerance: float = 1e-9, *, reduction: str = "sum") -> None:
        if not isinstance(absolute_sigma, bool | np.bool_):
            raise SymnetError(f"absolute_sigma must be True or False, got {absolute_sigma!r}")
        if not (isinstance(reduction, str) and reduction in ("sum", "mean")):
            raise SymnetError(f'reduction must be "sum" or "mean", got {reduction!r}')
        self.absolute_sigma = bool(absolute_sigma)
        self.tolerance = check_tolerance(tolerance)
        self.reduction = reduction

    def __repr__(self) -> str:
        settings = f"absolute_sigma={self.absolute_sigma}, tolerance={self.tolerance}, reduction={self.reduction!r}"
        return f"LeastSquares({settings})"

    def solve(
        self, model: Model, batch: Batch, trained: Sequence[Node], iterations: int | None, progress: bool | None
    ) -> FitResult:
        if (size := sum(prod(param.shape) for param in trained)) > MAX_PARAMETERS:
            raise SymnetError(f"LeastSquares takes at most {MAX_PARAMETERS:,} parameters, got {size:,}: use sn.LBFGS()")
        result = FitResult(list(model.declaration.terms), self.absolute_sigma)
        bar = Progress(progress, ATTEMPTS * MAX_ITERATIONS if iterations is None else iterations, result)
        with Search(model, batch, trained, result, bar) as search, np.errstate(all="ignore"):
            residuals = Residuals(search, self.reduction)
            trust_region = TrustRegion(residuals, self.tolerance, iterations)
            result.conclude(trust_region.run())
            _fill_result(result, residuals, trust_region.best)
        if doubts := result.doubts:
            emit_warning(f"LeastSquares: {' '.join(doubts)}")
        return result


def _fill_result(result: FitResult, residuals: Residuals, best: Linearised) -> None:
    search = residuals.search
    result.observations = best.point.observations
    result.degrees_of_freedom = max(result.observations - best.rank, 0)
    result.chi_squared = best.point.chi_squared
    result.reduced_chi_squared = result.chi_squared / result.degrees_of_freedom if result.degrees_of_freedom else nan
    result.covariance = _estimate_covariance(result, residuals, best)
    result.estimates = x = best.point.x
    result.names = list(map(search.get_element_name, range(len(x))))
    errors = {param: np.zeros(param.shape) for param in search.model.declaration.params}
    errors |= search.unflatten(np.sqrt(np.diag(result.covariance)))
    result.stderr = ByName({param.op.name: error for param, error in errors.items()})
    names = np.array(result.names, object)
    result.unidentifiable = names[best.undetermined].tolist()
    result.at_bound = names[(x <= search.low) | (x >= search.high)].tolist()


def _estimate_covariance(result: FitResult, residuals: Residuals, best: Linearised) -> np.ndarray:
    """σ² (JᵀJ)⁻¹, if each residual has variance σ². An undetermined parameter has an infinite variance.

    The weights W of `reduction="mean"` are not inverse variances. The covariance is then the sandwich estimator
    σ² A⁻¹ JᵀW²J A⁻¹ with A = JᵀWJ, and χ² has a larger expected value than its degrees of freedom.
    """
    root = best.inverse_root  # root rootᵀ = A⁻¹
    variance = result.reduced_chi_squared
    if np.any(residuals.weights != 1):
        jacobians = residuals.factorize_squares(best.point)[:, :, 1:] * (best.low < best.high) @ root
        unweighted = np.concatenate(jacobians)
        weighted = np.concatenate(jacobians * residuals.weights[:, None, None])
        middle = np.linalg.qr(weighted, "r")
        root = root @ middle.T
        variance = result.chi_squared / (result.observations - 2 * best.rank + np.sum((unweighted @ middle.T) ** 2))
    variance = 1 if result.absolute_sigma else variance if result.degrees_of_freedom else nan
    root = root * np.sqrt(variance)
    covariance = root @ root.T
    is_unknown = best.undetermined | np.isnan(variance)
    covariance[is_unknown] = covariance[:, is_unknown] = np.nan
    covariance[is_unknown, is_unknown] = np.inf
    return covariance
