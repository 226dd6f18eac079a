"""The forms in which each library trains a workload, and the race between them."""

from argparse import Namespace
from dataclasses import dataclass
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.race import Contender, Result, Task, disagreement, fastest, race
from benchmarks.workloads import Workload

SETUP = "benchmarks.training:task"
MODULES = {"symnet": "with_symnet", "JAX": "with_jax", "PyTorch": "with_torch"}
WIDE_VECTORS = {"XLA_FLAGS": "--xla_cpu_prefer_vector_width=512"}
SMALL = 20e6  # Flops in a step. Below this, one core may beat several.
TOLERANCES = {"float32": 2e-3, "float64": 1e-8}  # Rounding errors grow over the hundreds of steps that are compared.


def imported_trainer(library: str) -> Any:
    return import_module(f"benchmarks.libraries.{MODULES[library]}").Trainer


def task(library: str, workload: Workload, *form: str) -> Task:
    """Its work is a lap. Its answer is the mean loss of each epoch in the first two laps, which are not shuffled."""
    trainer = imported_trainer(library)(workload, workload.data(), workload.values(), *form)
    return Task(trainer.train(2, shuffle=False), trainer.train)


def in_jax(workload: Workload, form: str, wide: bool, one_core: bool = False) -> Contender:
    label = form + ", 512 bits" * wide
    return Contender("JAX", SETUP, ("JAX", workload, form), WIDE_VECTORS if wide else {}, one_core, label)


def peers(workload: Workload, quick: bool) -> list[Contender]:
    """Every form of each peer, or if `quick`, the one that usually wins on such a workload."""
    cores = [False, True] if workload.flops < SMALL else [False]
    if quick:
        one_core = 0 < workload.flops < SMALL / 10
        jax = [in_jax(workload, "step" if workload.network.kind == "lenet" else "scan", True, one_core)]
        return [*jax, Contender("PyTorch", SETUP, ("PyTorch", workload), one_core=one_core)]
    return [
        *(in_jax(workload, "scan", wide, one_core) for one_core in cores for wide in (False, True)),
        *(in_jax(workload, "step", wide) for wide in (False, True)),
        *(Contender("PyTorch", SETUP, ("PyTorch", workload), one_core=one_core) for one_core in cores),
    ]


@dataclass
class Comparison:
    workload: Workload
    results: list[Result]

    def microseconds(self, *libraries: str) -> float:
        """Of a step, in the fastest form of these libraries, or of any peer."""
        return 1e6 * fastest(self.results, *libraries).seconds / self.workload.lap_steps

    @property
    def ratio(self) -> float:
        return self.microseconds() / self.microseconds("symnet")

    @property
    def agrees(self) -> bool:
        return disagreement(self.results) <= TOLERANCES[self.workload.dtype]


def compare(workload: Workload, options: Namespace) -> Comparison:
    others = [] if options.alone else peers(workload, options.quick)
    with TemporaryDirectory() as cache:  # Empty, so that symnet's peak memory includes compiling, as JAX's does.
        ours = Contender("symnet", SETUP, ("symnet", workload), {"SYMNET_CACHE_DIR": cache})
        return Comparison(workload, race([ours, *others], options.turns, options.seconds))
