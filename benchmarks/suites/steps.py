"""A training step of the twelve workloads, beside JAX and PyTorch."""

from argparse import Namespace
from statistics import geometric_mean
from typing import Any

from benchmarks import report
from benchmarks.race import Contender, disagreement, fastest, once
from benchmarks.training import MODULES, Comparison, compare
from benchmarks.workloads import WORKLOADS

TARGETS = {
    "tiny": 6,
    "digits": 3,
    "tabular": 2.5,
    "deep": 3,
    "mnist": 1.5,
    "wide": 1.25,
    "lstm": 3,
    "pinn": 5,
    "attention": 2.2,
    "lenet": 7,
    "gcn": 2.2,
    "formula": 6,
}


def run(options: Namespace) -> None:
    comparisons = {name: compare(workload, options) for name, workload in report.chosen(WORKLOADS, options.only)}
    peak = once(Contender("peak", "benchmarks.peak:flops", (8 * options.turns,)))
    libraries = ["symnet"] if options.alone else list(MODULES)
    report.heading("A training step", *(() if options.alone else ("jax", "torch")))
    print(f"Microseconds a step: the best of {options.turns} turns, in each library's fastest form.")
    print(f"The measured FMA peak is {peak / 1e9:.0f} GFLOP/s; symnet's share of it counts contractions only.\n")
    report.table(speed(name, comparison, libraries, peak) for name, comparison in comparisons.items())
    if options.alone:
        return
    ratios = {name: comparison.ratio for name, comparison in comparisons.items()}
    print(f"Geometric mean of the ratios: **{report.times(geometric_mean(ratios.values()))}**.\n")
    print("Peak MB of the whole process, compiling included, and the largest relative difference in the losses.\n")
    report.table(details(name, comparison) for name, comparison in comparisons.items())
    if options.forms:
        report.table(
            {"Workload": name, "Form": result.contender, "µs": 1e6 * result.seconds / comparison.workload.lap_steps}
            for name, comparison in comparisons.items()
            for result in comparison.results
        )
    report.require_agreement({name: comparison.agrees for name, comparison in comparisons.items()})
    if options.chart:
        from benchmarks.chart import draw

        draw(ratios, TARGETS, options.chart)


def speed(name: str, comparison: Comparison, libraries: list[str], peak: float) -> dict[str, Any]:
    row: dict[str, Any] = {"Workload": name, "Network": comparison.workload}
    row |= {library: comparison.microseconds(library) for library in libraries}
    if len(libraries) > 1:
        row |= {"Ratio": report.times(comparison.ratio), "Target": f"{TARGETS[name]}x"}
    share = comparison.workload.flops / (row["symnet"] / 1e6) / peak
    return row | {"Share of peak": f"{share:.0%}" if share else "–"}


def details(name: str, comparison: Comparison) -> dict[str, Any]:
    results = comparison.results
    return {
        "Workload": name,
        "Fastest peer": fastest(results).contender,
        **{library: report.megabytes(fastest(results, library).peak_bytes) for library in MODULES},
        "Losses differ by": f"{disagreement(results):.0e}",
    }
