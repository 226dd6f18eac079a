"""The other kind of optimiser: one that takes all the data at once and runs its own loop."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from symnet.ir import Node

BUILTIN_SOLVERS: dict[str, type[Solver]] = {}  # The only classes that a saved model can name.


class Solver(ABC):
    """A full-batch solver. `fit` checks the data and then hands over."""

    requires_float64 = False  # If true, `fit` first converts a model whose dtype is the default to float64.

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("symnet."):
            BUILTIN_SOLVERS[cls.__name__] = cls

    @abstractmethod
    def solve(
        self, model: Any, batch: Any, trained: Sequence[Node], iterations: int | None, progress: bool | None
    ) -> Any:
        """Move the `trained` parameters of a Model to a minimum on a checked Batch; return what `fit` returns."""
