"""What a family's `run` yields."""

from typing import NamedTuple


class Result(NamedTuple):
    measure: str
    value: float
    target: float
    at_least: bool  # Otherwise the value must be under the target.
    style: str

    @property
    def met(self) -> bool:
        return bool(self.value >= self.target if self.at_least else self.value < self.target)


def at_least(measure: str, value: float, target: float, style: str = ".1%") -> Result:
    return Result(measure, float(value), target, True, style)


def under(measure: str, value: float, target: float, style: str = ".1e") -> Result:
    return Result(measure, float(value), target, False, style)
