"""Schedules: sympy expressions of the step, for any hyperparameter."""

from typing import Any

import sympy as sp

step = sp.Symbol("step", real=True)  # The number of steps taken with this schedule: 0 in the first.


def exponential_decay(start: float, rate: float, steps: int) -> sp.Expr:
    """Falls smoothly, by a factor of `rate` every `steps` steps."""
    return start * sp.Float(rate) ** (step / steps)


def step_decay(start: float, rate: float, steps: int) -> sp.Expr:
    """Drops by a factor of `rate` after every `steps` steps."""
    return start * sp.Float(rate) ** sp.floor(step / steps)


def cosine_decay(start: float, steps: int, end: float = 0) -> sp.Expr:
    """Half a cosine from `start` to `end`, where it stays."""
    return end + (start - end) * sp.cos(sp.pi * sp.Min(step / steps, 1) / 2) ** 2


def warmup(schedule: Any, steps: int) -> sp.Expr:
    """A number or a schedule, scaled by a ramp that reaches 1 in step number `steps`."""
    return schedule * sp.Min((step + 1) / steps, 1)
