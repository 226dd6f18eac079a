"""What was measured of one method."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Row:
    """A figure is None where the method stopped before it could be had."""

    method: str
    step: float | None = None  # Of differences.
    error: float | None = None  # NaN if the gradient is not finite.
    setup: float | None = None  # Seconds.
    time: float | None = None  # Seconds for one gradient.
    operations: int | None = None  # Scalar operations in one gradient.
    memory: int | None = None  # The most bytes in use during one gradient, beside the data and the set-up's own.
    payoff: float | None = None  # The calls after which "static" has repaid its set-up, against this method.
    nodes: int | None = None  # The size of the gradient's expression or graph, where the method makes one.
    estimated: bool = False  # Whether time, operations, memory and payoff come from a part of one gradient.
    stopped: str = ""  # Why there is no gradient.
    gradient: Mapping[Any, np.ndarray] | None = field(default=None, repr=False)

    @property
    def label(self) -> str:
        return self.method if self.step is None else f"{self.method}, h={self.step:.2g}"
