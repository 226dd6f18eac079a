"""Train each family of network, and print a Markdown table. The exit status is 1 if a target is missed."""

import argparse
import sys
import time
from importlib import import_module

from benchmarks.families.datasets import MissingDataError

FAMILIES = "recurrent hopfield boltzmann turing memory citations messages lenet transformer ode burgers".split()  # noqa: SIM905


def report(family: str) -> bool:
    """Print a row for each result, with the time since the last. Were all targets met?"""
    met, began = True, time.perf_counter()
    try:
        for result in import_module(f"benchmarks.families.{family}").run():
            value = f"{result.value:{result.style}}{'' if result.met else ' (missed)'}"
            target = f"{'≥' if result.at_least else '<'} {result.target:{result.style}}"
            print(
                f"| {family} | {result.measure} | {value} | {target} | {time.perf_counter() - began:.1f} |", flush=True
            )
            met, began = met and result.met, time.perf_counter()
    except MissingDataError as error:
        print(f"| {family} | Skipped: {error} | | | |", flush=True)
    return met


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.families",
        description=__doc__,
        epilog="FASHION_MNIST names the folder of that data set's .gz files, and CORA the file cora.npz.",
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(FAMILIES)} (default: all)")
    names = parser.parse_args(arguments).names or FAMILIES
    if unknown := [name for name in names if name not in FAMILIES]:
        parser.error(f"there is no family {unknown[0]!r}: choose from {', '.join(FAMILIES)}")
    print("| Family | Measure | Result | Target | Seconds |\n|---|---|--:|--:|--:|", flush=True)
    missed = [name for name in names if not report(name)]
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
