"""What a solver returns."""

from collections.abc import Sequence
from enum import Enum
from html import escape
from math import floor, inf, isfinite, log10, nan

import numpy as np

from symnet.model import History
from symnet.model.names import ByName, listing
from symnet.model.summary import Text

HEADINGS = ("parameter", "value", "standard error", "relative", "")
MAX_LINES = 50
MIN_DIGITS = 8  # Significant digits of a printed value.
ERROR_DIGITS = 2  # A value is printed at least down to this digit of its standard error.
FLOAT64_DIGITS = 17


class Status(Enum):
    """How a solver ended. The value is the reason in the result's message."""

    CONVERGED = ""
    ITERATION_LIMIT = "that is the iteration limit, and a further `fit` continues from here"
    STALLED = "no step lowers the loss measurably, but the point does not test as a minimum"
    NOT_FINITE = "the loss falls until it is no longer finite, so it may need `bounds`"
    PLATEAU = "the loss is on a plateau, so start elsewhere, or add `bounds` or a penalty"


class Solution(History):
    """`loss` and `terms` have an entry for each iteration, at the parameters that the model had after it."""

    def __init__(self, terms: Sequence[str]) -> None:
        super().__init__(terms, ())
        self.converged, self.message, self.evaluations = False, "", 0

    @property
    def iterations(self) -> int:
        return len(self.loss)

    def conclude(self, status: Status) -> None:
        """Set `converged` and `message` from `status`."""
        steps = _format_count(self.iterations, "iteration")
        self.converged = status is Status.CONVERGED
        self.message = f"converged in {steps}" if self.converged else f"has not converged after {steps}: {status.value}"

    def __repr__(self) -> str:
        return f"<Solution: {self.message}{f'; loss {self.loss[-1]:.6g}' if self.loss else ''}>"


class FitResult(Solution):
    """`names`, `estimates` and both axes of `covariance` run over the trained parameters' elements, in order."""

    def __init__(self, terms: Sequence[str], absolute_sigma: bool) -> None:
        super().__init__(terms)
        self.absolute_sigma = absolute_sigma
        self.stderr: ByName[np.ndarray] = ByName({})  # Keyed like `model.params`. A frozen parameter has 0.
        self.names: list[str] = []
        self.estimates, self.covariance = np.empty(0), np.empty((0, 0))
        self.observations = self.degrees_of_freedom = 0
        self.chi_squared = self.reduced_chi_squared = nan
        self.unidentifiable: list[str] = []
        self.at_bound: list[str] = []

    @property
    def correlation(self) -> np.ndarray:
        errors = np.sqrt(np.diag(self.covariance))
        with np.errstate(invalid="ignore"):
            return self.covariance / np.outer(errors, errors)

    @property
    def doubts(self) -> list[str]:
        """Each reason not to trust the values or their errors, as a sentence."""
        doubts = [] if self.converged else [f"The fit {self.message}."]
        if self.unidentifiable:
            doubts.append(
                f"Not identifiable: {listing(self.unidentifiable)} can change without changing the fit. "
                "Freeze or remove a parameter, add data, or start elsewhere."
            )
        if not (self.degrees_of_freedom or self.absolute_sigma):
            doubts.append("There are no more observations than parameters, so the errors cannot be estimated.")
        return doubts

    def _notes(self) -> list[str]:
        scale = "take each weight as 1/σ²" if self.absolute_sigma else "are scaled by the reduced χ²"
        notes = [
            f"{_format_count(self.observations, 'observation')}, "
            f"{_format_count(self.degrees_of_freedom, 'degree')} of freedom, "
            f"χ² = {self.chi_squared:.6g}, reduced χ² = {self.reduced_chi_squared:.6g}",
            f"The fit {self.message}. The errors {scale}." if self.converged else f"The errors {scale}.",
        ]
        if self.at_bound:
            notes.append(f"On a bound: {listing(self.at_bound)}. The errors take no account of that.")
        return notes + self.doubts

    def _lines(self) -> list[tuple[str, ...]]:
        lines: list[tuple[str, ...]] = [HEADINGS]
        errors = np.sqrt(np.diag(self.covariance)).tolist()
        for name, value, error in zip(self.names[:MAX_LINES], self.estimates.tolist(), errors):
            remark = (
                "not identifiable" if name in self.unidentifiable else "on a bound" if name in self.at_bound else ""
            )
            lines.append((name, _format_value(value, error), f"{error:.4g}", _format_relative(value, error), remark))
        if len(self.names) > MAX_LINES:
            lines.append((f"and {len(self.names) - MAX_LINES:,} more", "", "", "", ""))
        return lines

    def summary(self) -> str:
        """A table of the values and their standard errors. The result itself prints as this."""
        lines = self._lines()
        widths = [max(map(len, column)) for column in zip(*lines)]
        table = ["  ".join(map("{:{}{}}".format, line, "<>>><", widths)).rstrip() for line in lines]
        return Text("\n".join([*table, "", *self._notes()]))

    def __repr__(self) -> str:
        return str.__str__(self.summary())

    def _repr_html_(self) -> str:
        rows = [
            "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in line)
            for line in self._lines()
            for tag in ["th" if line is HEADINGS else "td"]
        ]
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{table}</table><p>{'<br>'.join(map(escape, self._notes()))}</p>"


def _format_value(value: float, error: float) -> str:
    """`value`, with every digit that its standard error `error` makes significant."""
    digits = MIN_DIGITS
    if value and isfinite(value) and 0 < error < inf:
        digits = max(digits, floor(log10(abs(value))) - floor(log10(error)) + ERROR_DIGITS)
    if error == 0 or digits >= FLOAT64_DIGITS:
        return repr(value)
    return f"{value:#.{digits}g}".removesuffix(".")


def _format_relative(value: float, error: float) -> str:
    if error < abs(value) * 0.995:
        return f"{100 * error / abs(value):.2g}%"
    return "≥100%" if error > 0 else ""


def _format_count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
