"""The solver "lbfgs": SciPy's L-BFGS-B with scikit-learn's options, whose stopping rules `sn.LBFGS` does not have."""

import math
from itertools import count

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from sklearn.utils.parallel import _get_threadpool_controller

from symnet.model import Model
from symnet.sklearn.networks import L2_SCALE, LOSS_SCALE, MAX_LOG_LOSS, SAMPLE_WEIGHT, Dataset, assign_params
from symnet.sklearn.settings import Settings


def run_lbfgs(
    model: Model, params: list[np.ndarray], data: Dataset, settings: Settings
) -> tuple[list[np.ndarray], OptimizeResult]:
    """Minimize the model's objective on `data` from `params`. Return the final parameters and SciPy's result."""
    total_weight = data.sample_weight.sum()
    inputs = {
        "x": data.x,
        "y": data.y,
        SAMPLE_WEIGHT: data.sample_weight / total_weight,
        LOSS_SCALE: len(data.x),
        L2_SCALE: settings.alpha / total_weight,
        MAX_LOG_LOSS: data.max_log_loss,
    }
    ends = np.cumsum([param.size for param in params]).tolist()
    iterations = count(1)

    def unpack_params(vector: np.ndarray) -> list[np.ndarray]:
        return [vector[end - p.size : end].reshape(p.shape).astype(model.dtype) for p, end in zip(params, ends)]

    def evaluate_objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        if not np.all(np.abs(vector) <= np.finfo(model.dtype).max):  # The model refuses such parameters.
            return math.nan, np.full_like(vector, math.nan)
        assign_params(model, unpack_params(vector))
        loss, gradients = model.value_and_grad(inputs)
        return loss, np.concatenate(list(gradients.values()), axis=None, dtype=np.float64)

    def print_iteration(intermediate_result: OptimizeResult) -> None:
        print(f"Iteration {next(iterations)}, loss = {intermediate_result.fun:.8f}")

    def minimize_from(start: np.ndarray, max_iter: int, max_fun: int) -> OptimizeResult:
        options = {"maxiter": max_iter, "maxfun": max_fun, "gtol": settings.tol}
        callback = print_iteration if settings.verbose else None
        # SciPy's matrices are too small for BLAS threads, which would compete with the kernels' threads.
        with _get_threadpool_controller().limit(limits=1, user_api="blas"):
            return minimize(evaluate_objective, start, method="L-BFGS-B", jac=True, callback=callback, options=options)

    result = minimize_from(np.concatenate(params, axis=None, dtype=np.float64), settings.max_iter, settings.max_fun)
    if result.nit < settings.max_iter and result.nfev < settings.max_fun:
        # Where the log loss is clipped it disagrees with its gradient, so the line search fails far from a minimum.
        clipped_loss, _ = evaluate_objective(result.x)
        inputs[MAX_LOG_LOSS] = math.inf
        if evaluate_objective(result.x)[0] > clipped_loss:
            iteration_count = result.nit
            result = minimize_from(result.x, settings.max_iter - result.nit, settings.max_fun - result.nfev)
            result.nit += iteration_count
    return unpack_params(result.x), result
