"""Two workloads of each kind, drawn from a seed: odd widths, any batch, few rows and many, float32 and float64."""

from argparse import Namespace
from dataclasses import replace
from math import exp, log
from random import Random
from statistics import geometric_mean

from benchmarks import report
from benchmarks.networks import GCN, LSTM, MLP, PINN, Attention, Formula, LeNet, Network
from benchmarks.race import disagreement, fastest
from benchmarks.training import compare
from benchmarks.workloads import Workload

MOST_STEP_FLOPS = 1.5e9
MOST_EPOCH_FLOPS = 1e10
MOST_NUMBERS = 3e7  # In the data.


def size(rng: Random, least: int, most: int) -> int:
    """Each order of magnitude is as likely."""
    return round(exp(rng.uniform(log(least), log(most))))


def drawn_networks(rng: Random) -> dict[str, Network]:
    def odd(least: int, most: int) -> int:
        return size(rng, least, most) | 1

    def odds(least: int, most: int, count: int) -> tuple[int, ...]:
        return tuple(odd(least, most) for _ in range(count))

    def mlp(*sizes: int) -> MLP:
        return MLP((*sizes, rng.choice([1, classes])), rng.choice(["relu", "tanh", "gelu"]))

    classes, heads, nodes = rng.randint(2, 13), rng.randint(1, 6), size(rng, 100, 10_000)
    return {
        "narrow": mlp(odd(1, 9), *odds(5, 31, rng.randint(1, 3))),
        "medium": mlp(odd(11, 201), *odds(33, 201, rng.randint(1, 3))),
        "wide": mlp(odd(201, 1501), *odds(201, 1101, 2)),
        "deep": MLP((odd(9, 101), *[odd(17, 101)] * rng.randint(8, 20), classes), "tanh"),
        "lstm": LSTM(size(rng, 5, 120), odd(3, 61), odd(11, 151), classes),
        "pinn": PINN((odd(11, 75),) * rng.randint(2, 5)),
        "attention": Attention(odd(7, 75), heads * odd(5, 31), heads, odd(31, 201), classes),
        "lenet": LeNet(
            rng.randint(17, 39), rng.choice([3, 5]), (odd(1, 3), *odds(3, 25, 2)), (*odds(21, 151, 2), classes)
        ),
        "gcn": GCN(nodes, nodes * rng.randint(3, 15), (odd(11, 1001), odd(9, 75), classes)),
        "formula": Formula(rng.randint(1, 4)),
    }


def drawn_workload(rng: Random, network: Network, dtype: str) -> Workload:
    one_row = Workload(network, 1, 1, dtype)
    if isinstance(network, GCN):
        return one_row
    if isinstance(network, Formula):
        return replace(one_row, batch=size(rng, 100, 1_000_000))
    most_rows = min(MOST_EPOCH_FLOPS / one_row.flops, MOST_NUMBERS / one_row.data()["x"].size)
    batch = int(min(size(rng, 1, 4096), MOST_STEP_FLOPS / one_row.flops, most_rows / 2))
    return replace(one_row, batch=batch, steps=int(min(size(rng, 2, 200), most_rows / batch)))


def workloads(seed: int) -> dict[str, Workload]:
    rng = Random(seed)
    return {
        name + dtype.removeprefix("float"): drawn_workload(rng, network, dtype)
        for dtype in ("float32", "float64")
        for name, network in drawn_networks(rng).items()
    }


def run(options: Namespace) -> None:
    cases = {name: compare(case, options) for name, case in report.chosen(workloads(options.seed), options.only)}
    report.heading(f"Shapes drawn from seed {options.seed}", "jax", "torch")
    print("Microseconds a step, worst ratio first. A name ends with the bits of its floating-point type.\n")
    report.table(
        {
            "Name": name,
            "Network": case.workload,
            "Rows": f"{case.workload.rows:,}",
            "symnet": case.microseconds("symnet"),
            "Peer": case.microseconds(),
            "Fastest peer": fastest(case.results).contender,
            "Ratio": report.times(case.ratio),
            "Losses differ by": f"{disagreement(case.results):.0e}",
        }
        for name, case in sorted(cases.items(), key=lambda item: item[1].ratio)
    )
    print(f"Geometric mean of the ratios: **{report.times(geometric_mean(case.ratio for case in cases.values()))}**.\n")
    report.require_agreement({name: case.agrees for name, case in cases.items()})
