"""The tasks of the `interfaces` suite. Each runs in a contender's process, and imports its own library there."""

import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.networks import MLP, Arrays, curve
from benchmarks.race import Task, calling
from benchmarks.training import imported_trainer
from benchmarks.workloads import LEARNING_RATE, Workload

MAX_TARGET_ITERATIONS = 200


def ready(library: str, workload: Workload) -> tuple[Any, Arrays]:
    data = workload.data()
    return imported_trainer(library)(workload, data, workload.values()), data


def predict(library: str, workload: Workload) -> Task:
    x = workload.data()["x"]
    if library == "ONNX Runtime":
        from benchmarks.libraries.with_onnx import serialised, session

        return calling(partial(session(serialised(workload.values())).run, None, {"x": x}))
    one_example = library == "symnet" and len(x) == 1
    return calling(partial(ready(library, workload)[0].predict, {"x": x[0] if one_example else x}))


def loss(library: str, workload: Workload) -> Task:
    trainer, data = ready(library, workload)
    return calling(partial(trainer.loss, data))


def value_and_grad(library: str, workload: Workload) -> Task:
    trainer, data = ready(library, workload)
    return calling(partial(trainer.value_and_grad, data), lambda result: np.concatenate(result[1], axis=None))


def run_solver(solve: Callable[[int | None], list[float]], target_loss: float | None) -> Task:
    """`solve` takes a limit on its iterations, and returns the loss after each. The answer is the last loss.

    With a `target_loss`, the task is the fewest iterations that reach it, and a lower loss counts as that target.
    """
    if target_loss is None:
        return calling(partial(solve, None), lambda losses: losses[-1])
    iterations = 1 + int(np.argmax(np.array(solve(MAX_TARGET_ITERATIONS)) <= target_loss))
    return calling(partial(solve, iterations), lambda losses: max(losses[-1], target_loss))


def run_symnet_solver(workload: Workload, solver: str, target_loss: float | None = None) -> Task:
    """From the initial values each time."""
    import symnet as sn

    trainer, data = ready("symnet", workload)
    model, start = trainer.model, dict(trainer.model.params)

    def solve(iterations: int | None) -> list[float]:
        model.params = start
        return model.fit(data, optimizer=getattr(sn, solver)(), epochs=iterations, progress=False).loss

    return run_solver(solve, target_loss)


def curve_jacobian(x: np.ndarray, start: float, rate: float, *peaks: float) -> np.ndarray:
    decay = np.exp(-rate * x)
    columns = [decay, -start * x * decay]
    for height, centre, width in zip(peaks[::3], peaks[1::3], peaks[2::3]):
        u = (x - centre) / width
        bell = np.exp(-(u**2))
        by_centre = 2 * height / width * u * bell
        columns += [bell, by_centre, by_centre * u]
    return np.array(columns)


def least_squares(library: str, workload: Workload, with_jacobian: bool) -> Task:
    if library == "symnet":
        return run_symnet_solver(workload, "LeastSquares")
    from scipy.optimize import curve_fit

    data, formula = workload.data(), partial(curve, np.exp)
    options = {"jac": curve_jacobian, "col_deriv": True} if with_jacobian else {}
    fit = partial(curve_fit, formula, data["x"], data["y"], workload.values(), **options)
    return calling(fit, lambda result: np.mean((formula(data["x"], *result[0]) - data["y"]) ** 2))


def lbfgs(library: str, workload: Workload, target_loss: float | None) -> Task:
    """The peer is SciPy's L-BFGS-B on a jitted gradient, with symnet's history and tolerance."""
    if library == "symnet":
        return run_symnet_solver(workload, "LBFGS", target_loss)
    import jax
    from jax.flatten_util import ravel_pytree
    from scipy.optimize import minimize

    trainer, _ = ready("JAX", workload)
    start, unravel = ravel_pytree(trainer.state[0])
    gradient = jax.jit(jax.value_and_grad(lambda flat, data: trainer.mean_loss(unravel(flat), data)))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = gradient(flat, trainer.data)
        return float(value), np.asarray(slope)

    def solve(iterations: int | None) -> list[float]:
        losses = []

        def record_loss(intermediate_result: Any) -> None:
            losses.append(intermediate_result.fun)

        options = {"maxcor": 50, "ftol": 1e-15, "gtol": 0, "maxiter": iterations or 10_000}
        minimize(objective, np.asarray(start), jac=True, method="L-BFGS-B", callback=record_loss, options=options)
        return losses

    return run_solver(solve, target_loss)


def estimator(library: str, workload: Workload, epochs: int) -> Task:
    """A whole `fit` of a new estimator, with no penalty and no early end. The answer is its score on that data."""
    from sklearn.exceptions import ConvergenceWarning

    warnings.simplefilter("ignore", ConvergenceWarning)
    assert isinstance(workload.network, MLP)
    data, hidden = workload.data(), workload.network.sizes[1:-1]
    x, y, role = data["x"], data["y"].ravel(), "Regressor" if workload.network.sizes[-1] == 1 else "Classifier"
    settings = {"hidden_layer_sizes": hidden, "batch_size": workload.batch, "alpha": 0, "random_state": 0}
    if library == "symnet":
        import symnet.sklearn

        make = partial(getattr(symnet.sklearn, f"Symnet{role}"), **settings)
    else:
        from sklearn import neural_network

        make = partial(getattr(neural_network, f"MLP{role}"), **settings)
    make = partial(make, learning_rate_init=LEARNING_RATE, max_iter=epochs, n_iter_no_change=epochs)
    return calling(lambda: make().fit(x, y), lambda fitted: fitted.score(x, y))


def load(library: str, workload: Workload, folder: Path) -> Task:
    """From a file to the first prediction, in a process that has done so before."""
    data, path = {"x": workload.data()["x"]}, str(folder / library)
    if library == "symnet":
        import symnet as sn

        ready(library, workload)[0].model.save(path)
        return calling(lambda: sn.load(path).predict(data))
    from benchmarks.libraries.with_onnx import serialised, session

    Path(path).write_bytes(serialised(workload.values()))
    return calling(lambda: session(path).run(None, data))


def latex(library: str, workload: Workload) -> Task:
    """From a formula to its gradients in LaTeX. The two write them differently, so both just have to name each one."""
    import sympy as sp

    import symnet as sn

    x, y, *params = sp.symbols(f"x y p:{len(workload.values())}")
    error = (curve(sp.exp, x, *params) - y) ** 2
    writers: dict[str, Callable[[], str]] = {
        "symnet": lambda: sn.compile(error, params=params).latex(),
        "sympy": lambda: "".join(sp.latex(sp.Eq(sp.Derivative(sp.Symbol("L"), p), error.diff(p))) for p in params),
    }

    def write() -> str:
        sp.core.cache.clear_cache()
        return writers[library]()

    return calling(write, lambda text: sum(sp.latex(param) in text for param in params))


def importing(library: str, statements: dict[str, str]) -> Task:
    """A whole run of Python."""
    command = [sys.executable, "-c", statements[library]]
    return calling(partial(subprocess.run, command), lambda result: result.check_returncode() is None)
