"""Numerical differences: move one parameter a little, and evaluate the whole loss again."""

import numpy as np

from symnet.ways.machine import Machine
from symnet.ways.meter import Meter
from symnet.ways.problem import Problem


def best_step(dtype: str, central: bool) -> float:
    """Truncation grows as h (or h²) and rounding as ε/h. They balance at the square (or cube) root of ε."""
    return float(np.finfo(dtype).eps) ** (1 / 3 if central else 1 / 2)


class Differences:
    """Parameter θ moves by step · max(1, |θ|)."""

    def __init__(self, problem: Problem, meter: Meter, step: float, central: bool) -> None:
        self.meter, self.step, self.central = meter, step, central
        self.point = np.concatenate(list(problem.params.values()), axis=None)
        machines = [Machine(problem.dtype, part.sizes, meter) for part in problem.parts]
        params = problem.split(self.point)
        self.runs = [(m, part.loss, problem.load(part, m) | params) for m, part in zip(machines, problem.parts)]

    def loss(self) -> float:
        return sum(float(machine.run([loss], dict(values))[0]) for machine, loss, values in self.runs)

    def moved(self, k: int, distance: float) -> tuple[np.float64, float]:
        """Where element k lands after rounding, and the loss there."""
        centre = self.point[k]
        try:
            self.point[k] += distance
            return np.float64(self.point[k]), self.loss()
        finally:
            self.point[k] = centre

    def gradient(self) -> np.ndarray:
        result = np.empty(self.point.size)
        here = 0.0 if self.central else self.loss()
        for k, centre in enumerate(self.point):
            distance = self.step * max(1.0, abs(float(centre)))
            right, above = self.moved(k, distance)
            left, below = self.moved(k, -distance) if self.central else (centre, here)
            result[k] = (above - below) / (right - left) if right != left else 0  # A step can be lost to rounding.
            self.meter.reached((k + 1) / result.size)
        return result
