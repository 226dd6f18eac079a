"""A bar for each workload's ratio, with a mark at its target."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def draw(ratios: Mapping[str, float], targets: Mapping[str, float], path: Path) -> None:
    figure = Figure(figsize=(7, 1 + 0.3 * len(ratios)), layout="constrained")
    axes, names = figure.subplots(), list(ratios)
    axes.barh(names, list(ratios.values()), 0.65, color="#4c8bc9", label="measured")
    axes.scatter([targets[name] for name in names], names, 220, "#222222", marker="|", label="target")
    axes.axvline(1, color="#888888", linestyle=":", label="fastest peer")
    axes.secondary_yaxis("right").set_ticks(range(len(names)), [f"{ratio:.1f}×" for ratio in ratios.values()])
    axes.set_xlabel("Speed of a training step, relative to the faster of JAX and PyTorch")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "symnet"}):
        figure.savefig(path, metadata={"Date": None})
