"""scikit-learn's Adam and SGD. They differ from `sn.Adam` in epsilon, and from `sn.SGD` once the rate changes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from symnet.ir import Node, fn, ops

MIN_ADAPTIVE_RATE = 1e-6
ADAPTIVE_RATE_DIVISOR = 5

# Runtime scalars: each has a value for each step, so no hyperparameter causes a compile.
RATE, MOMENTUM, BETA_1, BETA_2, ONE_MINUS_BETA_1, ONE_MINUS_BETA_2, EPSILON = (
    ops.RuntimeScalar(name)()
    for name in ("rate", "momentum", "beta_1", "beta_2", "1 - beta_1", "1 - beta_2", "epsilon")
)


def update_plain(w: Node, g: Node) -> tuple[Node, ...]:
    return (w - RATE * g,)


def update_momentum(w: Node, g: Node, velocity: Node) -> tuple[Node, ...]:
    velocity = MOMENTUM * velocity - RATE * g
    return w + velocity, velocity


def update_nesterov(w: Node, g: Node, velocity: Node) -> tuple[Node, ...]:
    velocity = MOMENTUM * velocity - RATE * g
    return w + (MOMENTUM * velocity - RATE * g), velocity


def update_adam(w: Node, g: Node, m: Node, v: Node) -> tuple[Node, ...]:
    m = BETA_1 * m + ONE_MINUS_BETA_1 * g
    v = BETA_2 * v + ONE_MINUS_BETA_2 * (g * g)
    return w - RATE * m / (fn.sqrt(v) + EPSILON), m, v


class Rule(NamedTuple):
    update: Callable[..., tuple[Node, ...]]  # From a parameter, its gradient and its state to their next values.
    state_count: int


RULES = {
    "plain": Rule(update_plain, 0),
    "momentum": Rule(update_momentum, 1),
    "nesterov": Rule(update_nesterov, 1),
    "adam": Rule(update_adam, 2),
}


@dataclass
class Optimizer:
    """What `partial_fit` resumes from. It is pickled with the estimator, so it holds plain data only."""

    rule: str  # A key of RULES.
    schedule: str  # "constant", "invscaling" or "adaptive".
    initial_rate: float
    power_t: float
    momentum: float
    beta_1: float
    beta_2: float
    epsilon: float
    rate: float  # The learning rate of the next epoch.
    step_count: int = 0
    state: list[np.ndarray] = field(default_factory=list)  # Each parameter's arrays in turn; empty for all zeros.

    def advance(self, sample_counts: np.ndarray, steps_per_epoch: int) -> dict[Node, Any]:
        """Return the runtime scalars of the next epochs. `sample_counts` has the estimator's `t_` after each."""
        first_step = self.step_count + 1
        self.step_count += len(sample_counts) * steps_per_epoch
        if self.rule == "adam":
            steps = np.arange(first_step, self.step_count + 1, dtype=np.float64)
            return {
                RATE: self.rate * np.sqrt(1 - self.beta_2**steps) / (1 - self.beta_1**steps),
                BETA_1: self.beta_1,
                BETA_2: self.beta_2,
                ONE_MINUS_BETA_1: 1 - self.beta_1,
                ONE_MINUS_BETA_2: 1 - self.beta_2,
                EPSILON: self.epsilon,
            }
        if self.schedule != "invscaling":
            return {RATE: self.rate, MOMENTUM: self.momentum}
        rates = np.append(self.rate, self.initial_rate * (sample_counts + 1.0) ** -self.power_t)
        self.rate = float(rates[-1])
        return {RATE: rates[:-1].repeat(steps_per_epoch), MOMENTUM: self.momentum}

    def reduce_rate(self) -> bool:
        """Respond to a plateau. Return False if the rate cannot be reduced, and training must stop."""
        if self.schedule != "adaptive" or self.rate <= MIN_ADAPTIVE_RATE:
            return False
        self.rate /= ADAPTIVE_RATE_DIVISOR
        return True
