"""Everything but `fit`'s step, each beside its best peer. NumPy arrays go in and come out on every side."""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import report
from benchmarks.networks import MLP, Formula
from benchmarks.race import Contender, Result, disagreement, fastest, race
from benchmarks.training import WIDE_VECTORS
from benchmarks.workloads import WORKLOADS, Workload

FRAMEWORKS = ("JAX", "PyTorch")
RUNTIMES = ("ONNX Runtime", *FRAMEWORKS)


@dataclass
class Case:
    about: str
    task: str  # A function of benchmarks.calls. It takes the library's name, and then the arguments.
    arguments: tuple[Any, ...]
    peers: tuple[str, ...]
    tolerance: float = 1e-3

    def contenders(self) -> list[Contender]:
        plain = [Contender(name, f"benchmarks.calls:{self.task}", (name, *self.arguments)) for name in self.peers]
        wide = [replace(c, environment=WIDE_VECTORS, form="512 bits") for c in plain if "JAX" in c.library]
        return [replace(plain[0], library="symnet", arguments=("symnet", *self.arguments)), *plain, *wide]


def on_rows(task: str, name: str, rows: int, peers: tuple[str, ...]) -> Case:
    workload = replace(WORKLOADS[name], batch=rows, steps=1)
    return Case(f"{workload.network}, {rows:,} row{'s' * (rows > 1)}", task, (workload,), peers)


def estimator(workload: Workload, epochs: int) -> Case:
    """The two draw their own initial values, so their scores can only be close."""
    about = f"{workload}, {workload.rows:,} rows, {epochs} epochs"
    return Case(about, "estimator", (workload, epochs), ("scikit-learn",), tolerance=0.05)


def importing(statement: str) -> Case:
    statements = {"symnet": statement, "JAX": "import jax", "PyTorch": "import torch"}
    return Case(f"`{statement}`", "importing", (statements,), FRAMEWORKS)


def cases(folder: Path) -> dict[str, Case]:
    points = Workload(Formula(2), 100_000, 1, "float64")
    network = Workload(MLP((8, 32, 32, 1), "tanh"), 2000, 1, "float64")
    saved = replace(WORKLOADS["mnist"], batch=1, steps=1)
    return {
        "predict-one": on_rows("predict", "digits", 1, RUNTIMES),
        "predict-one-large": on_rows("predict", "mnist", 1, RUNTIMES),
        "predict-few": on_rows("predict", "digits", 32, RUNTIMES),
        "predict-many": on_rows("predict", "mnist", 10_000, RUNTIMES),
        "loss-few": on_rows("loss", "digits", 32, FRAMEWORKS),
        "loss-many": on_rows("loss", "mnist", 10_000, FRAMEWORKS),
        "value_and_grad-few": on_rows("value_and_grad", "digits", 32, FRAMEWORKS),
        "value_and_grad-many": on_rows("value_and_grad", "mnist", 10_000, FRAMEWORKS),
        "LeastSquares": Case("8 parameters, 100,000 points", "least_squares", (points, False), ("curve_fit",), 1e-6),
        "LeastSquares-jacobian": Case(
            "The same; the peer gets an exact Jacobian", "least_squares", (points, True), ("curve_fit",), 1e-6
        ),
        "LBFGS-formula": Case("8 parameters, 100,000 points", "lbfgs", (points, None), ("SciPy on JAX",), 1e-6),
        "LBFGS-network": Case(f"{network}, to a loss of 0.01", "lbfgs", (network, 0.01), ("SciPy on JAX",)),
        "classifier": estimator(Workload(MLP((64, 100, 10), "relu"), 200, 50), epochs=50),
        "classifier-small": estimator(Workload(MLP((8, 100, 3), "relu"), 50, 4), epochs=100),
        "regressor": estimator(Workload(MLP((16, 64, 64, 1), "relu"), 64, 100), epochs=30),
        "load": Case(f"{saved.network}, to the first prediction", "load", (saved, folder), ("ONNX Runtime",)),
        "latex": Case("A formula of 8 parameters, from its declaration", "latex", (points,), ("sympy",)),
        "import": importing("import symnet"),
        "import-compiler": importing("from symnet import compile"),
    }


def run(options: Namespace) -> None:
    rows, agreement = [], {}
    with TemporaryDirectory() as folder:
        for name, case in report.chosen(cases(Path(folder)), options.only):
            results = race(case.contenders(), options.turns, options.seconds)
            rows.append((fastest(results).seconds / results[0].seconds, row(name, case, results)))
            agreement[name] = disagreement(results) <= case.tolerance
    report.heading("Interfaces", "jax", "torch", "onnxruntime", "scipy", "scikit-learn")
    print(f"The time of one call, once compiled: the best of {options.turns} turns. The worst ratio is first.\n")
    report.table(cells for _, cells in sorted(rows, key=lambda pair: pair[0]))
    report.require_agreement(agreement)


def row(name: str, case: Case, results: list[Result]) -> dict[str, Any]:
    ours, peer = results[0], fastest(results)
    return {
        "Call": name,
        "On": case.about,
        "symnet": report.duration(ours.seconds),
        "Peer": report.duration(peer.seconds),
        "Fastest peer": peer.contender,
        "Ratio": report.times(peer.seconds / ours.seconds),
        "Results differ by": f"{disagreement(results):.0e}",
    }
