"""When data-parallel training pays: the time of a step in one process, and on several ranks.

Run `python -m benchmarks.mpi` on an idle machine. It starts `mpiexec` itself, and prints a table in Markdown.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import sympy as sp

import symnet as sn

CASES = [((64, 32, 10), 32), ((64, 32, 10), 4096), *(((784, 256, 128, 10), size) for size in (128, 1024, 8192))]
STEPS = 16  # In an epoch, unless that would take more than MOST_ROWS.
MOST_ROWS = 32768


def network(widths):
    value, label = sn.Input("x", widths[0]), sn.Input("y", dtype=int)
    for layer, (before, after) in enumerate(zip(widths, widths[1:])):
        value = sn.nn.relu(value) if layer else value
        value = sn.Param(f"W{layer}", after, before) @ value + sn.Param(f"b{layer}", after)
    return sn.compile(-sp.log(sn.softmax(value)[label]))


def step_seconds(widths, batch_size, comm, seconds):
    """The best of three calls of `fit`, each of about that many seconds, all overheads included."""
    rank, ranks = (comm.rank, comm.size) if comm else (0, 1)
    steps = min(STEPS, MOST_ROWS // batch_size)
    rng, rows = np.random.default_rng(rank), len(range(rank, steps * batch_size, ranks))
    data = {"x": rng.standard_normal((rows, widths[0]), np.float32), "y": rng.integers(0, widths[-1], rows)}
    model = network(widths)

    def timed(epochs):
        began = time.perf_counter()
        model.fit(data, epochs=epochs, batch_size=batch_size, progress=False, comm=comm)
        elapsed = time.perf_counter() - began
        return comm.bcast(elapsed) if comm else elapsed

    epochs = 1
    timed(epochs)  # It compiles.
    while timed(epochs) < seconds / 2:
        epochs *= 2
    return min(timed(epochs) for _ in range(3)) / (epochs * steps)


def measure(mode, seconds):
    comm = None
    if mode == "ranks":
        from mpi4py.MPI import COMM_WORLD as comm
    times = [step_seconds(widths, batch_size, comm, seconds) for widths, batch_size in CASES]
    if not comm or comm.rank == 0:
        print(json.dumps(times))


def launched(launcher, mode, threads, seconds):
    environment = os.environ | {"SYMNET_NUM_THREADS": str(threads)}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    command = [*launcher, "-m", "benchmarks.mpi", "--measure", mode, "--seconds", str(seconds)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="each has one thread (default: 2)")
    parser.add_argument("--seconds", type=float, default=0.5, help="about how long a timed call is (default: 0.5)")
    parser.add_argument("--measure", choices=["alone", "ranks"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options.seconds)

    count, python = options.ranks, sys.executable
    columns = [
        launched([python], "alone", 1, options.seconds),
        launched([python], "alone", count, options.seconds),
        launched(["mpiexec", "-n", str(count), python, "-m", "mpi4py"], "ranks", 1, options.seconds),
    ]
    print(f"| Network | Global batch | 1 thread, µs | {count} threads, µs | {count} ranks, µs | Ranks' speed-up |")
    print("|---|--:|--:|--:|--:|--:|")
    for (widths, batch_size), *times in zip(CASES, *columns):
        cells = ["-".join(map(str, widths)), f"{batch_size:,}", *(f"{1e6 * seconds:,.1f}" for seconds in times)]
        print(f"| {' | '.join(cells)} | {times[0] / times[2]:.2f}x |")


if __name__ == "__main__":
    main()
