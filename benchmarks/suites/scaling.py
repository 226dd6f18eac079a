"""Memory stays flat over many calls of `fit`, and time and memory grow no faster than the data."""

import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks import report
from benchmarks.race import Contender, once, peak_bytes
from benchmarks.training import imported_trainer
from benchmarks.workloads import WORKLOADS, Workload

CASES = {name: WORKLOADS[name] for name in ("digits", "mnist", "lstm", "formula")}
CALLS = (10, 100, 1000)


def resident() -> int:
    return psutil.Process().memory_info().rss


def over_calls(workload: Workload) -> list[int]:
    """Resident memory after each number of CALLS. Each call gets new arrays, so that keeping them would show."""
    data, sizes = workload.data(), []
    trainer = imported_trainer("symnet")(workload, data, workload.values())
    for call in range(1, CALLS[-1] + 1):
        trainer.data = {name: array.copy() for name, array in data.items()}
        trainer.fit(1)
        if call in CALLS:
            sizes.append(resident())
    return sizes


def one_epoch(workload: Workload, turns: int) -> tuple[float, int, int]:
    """The seconds that it takes, the size of the data, and how far memory rose beyond the data in compiling and all."""
    data, make = workload.data(), imported_trainer("symnet")
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak, which making the data has raised.
    before, trainer, seconds = resident(), make(workload, data, workload.values()), []
    for _ in range(turns + 1):
        began = time.perf_counter()
        trainer.fit(1)
        seconds.append(time.perf_counter() - began)
    return min(seconds[1:]), sum(array.nbytes for array in data.values()), peak_bytes() - before


def grown(workload: Workload, factor: int) -> Workload:
    if workload.steps == 1:
        return replace(workload, batch=factor * workload.batch)
    return replace(workload, steps=factor * workload.steps)


def run(options: Namespace) -> None:
    flat: list[dict[str, Any]] = []
    linear: list[dict[str, Any]] = []
    for name, workload in report.chosen(CASES, options.only):
        sizes = once(Contender("symnet", f"{__name__}:over_calls", (replace(workload, steps=min(workload.steps, 2)),)))
        flat.append({"Workload": name} | {f"{calls:,} calls": f"{n / 1e6:.1f}" for calls, n in zip(CALLS, sizes)})
        for case in (workload, grown(workload, 10)):
            seconds, data, beyond = once(Contender("symnet", f"{__name__}:one_epoch", (case, options.turns)))
            linear.append(
                {
                    "Workload": name,
                    "Rows": f"{case.rows:,}",
                    "An epoch": report.duration(seconds),
                    "A row": report.duration(seconds / case.rows),
                    "Data, MB": data / 1e6,
                    "Peak beyond the data, MB": beyond / 1e6,
                }
            )
    report.heading("Scaling")
    print("Resident memory in MB, after so many calls of `fit` on fresh arrays.\n")
    report.table(flat)
    print("One call of `fit` for one epoch, at ten times the data. The peak includes compiling, but not the imports.\n")
    report.table(linear)
