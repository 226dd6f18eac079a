"""The contrast as a figure."""

import math
from typing import Any

import numpy as np

from symnet.extras import require
from symnet.ways.table import COLUMNS, Contrast, cell, is_estimate


def plot(table: Contrast) -> Any:
    pyplot = require("matplotlib.pyplot", "plot")
    figure, grid = pyplot.subplots(2, 3, figsize=(12, 2.6 + 0.55 * max(len(table), 5)), layout="constrained")
    figure.suptitle(table.title)
    methods = list(dict.fromkeys(row.method for row in table))
    colours = [f"C{methods.index(row.method)}" for row in table]
    for k, (axes, column) in enumerate(zip(grid.flat, ["error", "setup", "time", "operations", "memory"])):
        _dots(axes, table, column, colours)
        axes.set_yticks(range(len(table)), [row.label if k % 3 == 0 else "" for row in table])
    _totals(grid[1, 2], table, colours)
    return figure


def _dots(axes: Any, table: Contrast, column: str, colours: list[str]) -> None:
    """Dots rather than bars, since a logarithmic axis has no 0 for a bar to start from. An estimate is hollow."""
    drawn = []
    for place, (row, colour) in enumerate(zip(table, colours)):
        value, text = getattr(row, column), cell(row, column)
        if value and math.isfinite(value):
            drawn.append(value)
            axes.plot(value, place, "o", color=colour, markerfacecolor="white" if is_estimate(row, column) else colour)
            axes.annotate(text, (value, place), (7, 0), textcoords="offset points", va="center", fontsize=9)
        else:
            text = "stopped" if value is None and row.stopped else text
            axes.text(0.03, place, text, transform=axes.get_yaxis_transform(), va="center", fontsize=9, color="0.4")
    low, high = min(drawn, default=1), max(drawn, default=1)
    limits = (low / 2, high * max(high / low, 10) ** 0.35)  # With room for the last label.
    axes.set(title=COLUMNS[column][0], xscale="log", xlim=limits, ylim=(len(table) - 0.5, -0.5))
    axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes.grid(axis="y", color="0.93")


def _totals(axes: Any, table: Contrast, colours: list[str]) -> None:
    """Compiling has paid off where the static graph's line passes under another."""
    payoffs = [row.payoff for row in table if row.payoff and math.isfinite(row.payoff)]
    calls = np.geomspace(1, 30 * max([100, *payoffs]), 100)
    for row, colour in zip(table, colours):
        if row.setup is not None and row.time is not None:
            axes.plot(calls, row.setup + calls * row.time, "--" if row.estimated else "-", color=colour)
    axes.set(title="set-up and calls together", xlabel="calls", ylabel="seconds", xscale="log", yscale="log")
