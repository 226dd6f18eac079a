"""The record of a call of `fit`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from symnet.extras import require


class History:
    """Each list has one mean for each epoch. Those of training are taken as it goes, before each step's update."""

    def __init__(self, terms: Sequence[str], metrics: Sequence[str]) -> None:
        self.loss: list[float] = []
        self.terms: dict[str, list[float]] = {name: [] for name in terms}
        self.metrics: dict[str, list[float]] = {name: [] for name in metrics}
        self.validation_loss: list[float] = []
        self.validation_terms: dict[str, list[float]] = {name: [] for name in terms}
        self.validation_metrics: dict[str, list[float]] = {name: [] for name in metrics}
        self.best_epoch: int | None = None  # With `patience`: the index of the best epoch, if this call trained it.
        self.stopped_early = False

    def record(self, means: np.ndarray, validation: bool = False) -> None:
        """Add epochs: a row for each, of the terms and then the metrics."""
        loss, terms, metrics = (
            (self.validation_loss, self.validation_terms, self.validation_metrics)
            if validation
            else (self.loss, self.terms, self.metrics)
        )
        loss += np.cumsum(means, axis=1)[:, len(terms) - 1].tolist()
        for series, column in zip([*terms.values(), *metrics.values()], means.T):
            series += column.tolist()

    def latest(self) -> dict[str, float]:
        series = {"loss": self.loss, **self.metrics, "validation loss": self.validation_loss}
        series |= {f"validation {name}": values for name, values in self.validation_metrics.items()}
        return {name: values[-1] for name, values in series.items() if values}

    def __repr__(self) -> str:
        figures = "".join(f", {name} {value:.4g}" for name, value in self.latest().items())
        return f"<History of {len(self.loss)} epochs{figures}>"

    def plot(self) -> Any:
        """A matplotlib figure: a panel for the loss, and one for each metric."""
        pyplot, ticker = require("matplotlib.pyplot", "plot"), require("matplotlib.ticker", "plot")
        terms = self.terms if len(self.terms) > 1 else {}
        panels = [("loss", [("training", self.loss), ("validation", self.validation_loss), *terms.items()])]
        for name, values in self.metrics.items():
            panels.append((name, [("training", values), ("validation", self.validation_metrics[name])]))
        figure, axes = pyplot.subplots(1, len(panels), figsize=(5 * len(panels), 3.5), squeeze=False, layout="tight")
        for axis, (title, curves) in zip(axes[0], panels):
            curves = [(label, values) for label, values in curves if values]
            lines = [axis.plot(range(1, len(v) + 1), v, marker="." if len(v) <= 30 else None)[0] for _, v in curves]
            if self.best_epoch is not None:
                axis.axvline(self.best_epoch + 1, color="grey", linestyle=":")
            everything = [value for _, values in curves for value in values]
            if everything and 0 < 30 * min(everything) < max(everything):
                axis.set_yscale("log")
            axis.set(xlabel="epoch", ylabel=_literal(title))
            axis.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
            axis.legend(lines, [_literal(label) for label, _ in curves], frameon=False)
        return figure


def _literal(name: str) -> str:
    """matplotlib would read text between dollars as mathematics."""
    return str(name).replace("$", r"\$")
