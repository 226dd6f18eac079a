"""Time symnet beside its peers, and print a report in Markdown. Needs Linux, and a machine that is otherwise idle."""

import argparse
import os
from importlib import import_module
from pathlib import Path

SUITES = {
    "steps": "a training step of twelve workloads (the default)",
    "start": "the wait for the first step, cold and cached",
    "unseen": "a training step at shapes drawn from a seed",
    "interfaces": "predict, loss, the solvers, the estimators, load, latex and import",
    "fashion": "Fashion-MNIST, from a cold start to 88%%",
    "scaling": "memory over many calls of fit, and ten times the data",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suite", nargs="?", default="steps", choices=SUITES, help="; ".join(map(": ".join, SUITES.items())))
    add("--only", nargs="+", metavar="NAME", help="run these cases of the suite")
    add("--turns", type=int, default=5, help="each contender's number of turns, of which the best counts (default: 5)")
    add("--seconds", type=float, default=0.25, help="the length of a turn (default: 0.25)")
    add("--quick", action="store_true", help="steps, unseen: try only the form of each peer that usually wins")
    add("--alone", action="store_true", help="steps, start: time symnet with no peers")
    add("--forms", action="store_true", help="steps: list the time of every form of every peer")
    add("--chart", type=Path, metavar="FILE.svg", help="steps: draw the ratios")
    add("--seed", type=int, default=0, help="unseen: draws the shapes (default: 0)")
    add("--data", type=Path, default="/usr/share/datasets/fashion-mnist", help="fashion: the folder of .gz files")
    options = parser.parse_args()
    if options.turns < 1 or not options.seconds > 0:
        parser.error("--turns and --seconds must be positive")
    if options.alone and options.suite not in ("steps", "start"):
        parser.error("--alone is for steps and start")
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # They would tie the peers' BLAS to an older CPU.
        os.environ.pop(name, None)
    import_module(f"benchmarks.suites.{options.suite}").run(options)


if __name__ == "__main__":
    main()
