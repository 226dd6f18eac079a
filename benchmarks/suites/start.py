"""The wait from a declaration to the end of the first step, in fresh processes, beside JAX."""

import sys
import time
from argparse import Namespace
from dataclasses import dataclass, replace
from math import isclose
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import report
from benchmarks.networks import Residual
from benchmarks.race import Contender, once
from benchmarks.training import imported_trainer
from benchmarks.workloads import WORKLOADS, Workload

CASES = {name: replace(workload, steps=1) for name, workload in WORKLOADS.items()}
CASES |= {f"residual{depth}": Workload(Residual(depth, 32, 10), batch=32, steps=1) for depth in (50, 500)}
ENOUGH_SECONDS = 5  # A case that has taken this long gets no more turns.

METHOD = """\
Seconds, in a fresh process that has NumPy and the data: the best of up to {turns}. "Cold" has an empty cache, and
"cached" has the cache that the cold run left (for JAX, its persistent compilation cache). JAX compiles one jitted step,
its quickest form to compile. Both sides write a deep network layer by layer, with no `scan`.
"""
IMPORTS = """\
The table above leaves out `import jax`, and `import symnet` with the compiler and numba. It includes the start of each
backend, and any module that is imported late: these are counted below. The totals leave out nothing.
"""


@dataclass
class Start:
    imports: float
    first_step: float
    late_modules: int
    loss: float

    @property
    def total(self) -> float:
        return self.imports + self.first_step


def started(library: str, workload: Workload) -> Start:
    data, values = workload.data(), workload.values()
    began = time.perf_counter()
    trainer = imported_trainer(library)
    imported, modules = time.perf_counter(), len(sys.modules)
    loss = trainer(workload, data, values).first_step()
    return Start(imported - began, time.perf_counter() - imported, len(sys.modules) - modules, loss)


def caching_in(folder: str) -> dict[str, str]:
    return {
        "SYMNET_CACHE_DIR": folder,
        "JAX_COMPILATION_CACHE_DIR": folder,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def measure(workload: Workload, libraries: list[str], turns: int) -> dict[str, Start]:
    tries: dict[str, list[Start]] = {f"{library} {cache}": [] for cache in ("cold", "cached") for library in libraries}
    for _ in range(turns):
        for library in libraries:
            with TemporaryDirectory() as folder:
                contender = Contender(library, f"{__name__}:started", (library, workload), caching_in(folder))
                for cache in ("cold", "cached"):
                    tries[f"{library} {cache}"].append(once(contender))
        if sum(start.first_step for starts in tries.values() for start in starts) > ENOUGH_SECONDS:
            break
    return {label: min(starts, key=lambda start: start.total) for label, starts in tries.items()}


def run(options: Namespace) -> None:
    libraries = ["symnet"] if options.alone else ["symnet", "JAX"]
    cases = {name: measure(case, libraries, options.turns) for name, case in report.chosen(CASES, options.only)}
    report.heading("From the declaration to the end of the first step", "jax")
    print(METHOD.format(turns=options.turns))
    report.table(waits(name, starts) for name, starts in cases.items())
    print(IMPORTS)
    report.table(totals(name, starts, libraries) for name, starts in cases.items())
    report.require_agreement({name: agree(list(starts.values())) for name, starts in cases.items()})


def agree(starts: list[Start]) -> bool:
    return all(isclose(start.loss, starts[0].loss, rel_tol=1e-4) for start in starts)


def waits(name: str, starts: dict[str, Start]) -> dict[str, Any]:
    seconds = {label: start.first_step for label, start in starts.items()}
    pairs = [("cold", "cold"), ("cached", "cached"), ("cached", "cold")] if "JAX cold" in starts else []
    ratios = {f"JAX {b} ÷ symnet {a}": report.times(seconds[f"JAX {b}"] / seconds[f"symnet {a}"]) for a, b in pairs}
    return {"Workload": name, **seconds, **ratios}


def totals(name: str, starts: dict[str, Start], libraries: list[str]) -> dict[str, Any]:
    return {
        "Workload": name,
        **{f"{library} imports": starts[f"{library} cold"].imports for library in libraries},
        **{f"{library} late modules": starts[f"{library} cold"].late_modules for library in libraries},
        **{f"{label}, total": start.total for label, start in starts.items()},
    }
