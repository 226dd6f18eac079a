"""Fashion-MNIST as a user feels it: 784-256-128-10, Adam, batch 128, from a fresh process with an empty cache."""

import gzip
import sys
import time
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.networks import Arrays
from benchmarks.race import Contender, once, peak_bytes
from benchmarks.training import WIDE_VECTORS, imported_trainer
from benchmarks.workloads import WORKLOADS

EPOCHS, MOST_EPOCHS, GOAL = 10, 20, 0.88
CONTENDERS = {"symnet": {}, "JAX": {}, "JAX, 512 bits": WIDE_VECTORS, "PyTorch": {}}

METHOD = f"""\
Seconds from before the library is imported, with the test set scored after each epoch. symnet and PyTorch start from
their default initial values; JAX has none, and gets LeCun's. The peers skip the short last batch. The epoch that first
reaches {GOAL:.0%} depends on the seed, so compare the times for {EPOCHS} epochs too.
"""


@dataclass
class Run:
    imports: float
    seconds: list[float]  # At the end of each epoch.
    accuracies: list[float]
    peak_bytes: int


def images(folder: Path, part: str) -> Arrays:
    pixels, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return {"x": np.divide(pixels.reshape(len(labels), -1), 255, dtype=np.float32), "y": labels.astype(np.int32)}


def trained(library: str, folder: Path) -> Run:
    train, test = images(folder, "train"), images(folder, "t10k")
    workload = replace(WORKLOADS["mnist"], steps=len(train["y"]) // WORKLOADS["mnist"].batch)
    began = time.perf_counter()
    make = imported_trainer(library)
    imports, trainer = time.perf_counter() - began, make(workload, train, None)
    seconds: list[float] = []
    accuracies: list[float] = []
    while len(seconds) < EPOCHS or (max(accuracies) < GOAL and len(seconds) < MOST_EPOCHS):
        trainer.train(1)
        accuracies.append(np.mean(trainer.predict({"x": test["x"]}).argmax(1) == test["y"]))
        seconds.append(time.perf_counter() - began)
    return Run(imports, seconds, accuracies, peak_bytes())


def run(options: Namespace) -> None:
    if not options.data.is_dir():
        sys.exit(f"there is no folder {options.data}: install Debian's dataset-fashion-mnist, or pass --data")
    rows = []
    for name, environment in report.chosen(CONTENDERS, options.only):
        library = name.partition(",")[0]
        with TemporaryDirectory() as cache:
            cold = environment | {"SYMNET_CACHE_DIR": cache}
            rows.append(row(name, once(Contender(library, f"{__name__}:trained", (library, options.data), cold))))
    report.heading("Fashion-MNIST from a cold start", "jax", "torch")
    print(METHOD)
    report.table(rows)


def row(name: str, result: Run) -> dict[str, Any]:
    reached = [epoch for epoch, accuracy in enumerate(result.accuracies) if accuracy >= GOAL]
    return {
        "Library": name,
        "Imports": result.imports,
        "1 epoch": result.seconds[0],
        f"{EPOCHS} epochs": result.seconds[EPOCHS - 1],
        "Test accuracy then": f"{result.accuracies[EPOCHS - 1]:.2%}",
        f"To {GOAL:.0%}": result.seconds[reached[0]] if reached else "–",
        "In epoch": reached[0] + 1 if reached else f"not by {MOST_EPOCHS}",
        "Peak MB": report.megabytes(result.peak_bytes),
    }
