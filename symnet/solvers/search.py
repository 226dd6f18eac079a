"""What the solvers share: the trained parameters as one vector, and the record of accepted points."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from numbers import Real
from typing import Any

import numpy as np

from symnet.errors import SymnetError
from symnet.ir import Node
from symnet.model import Model, diagnose, running
from symnet.model.batch import Batch
from symnet.model.state import CALLS, random_key
from symnet.model.watchers import Progress
from symnet.runtime import Memory, Program, storage_type
from symnet.solvers.results import Solution

EPS = float(np.finfo(np.float64).eps)


class FitWarning(UserWarning):
    """A fit that has not converged, or whose parameters the data does not determine."""


@dataclass
class Point:
    """The trained parameters `x`, and the mean of each loss term there."""

    x: np.ndarray
    terms: np.ndarray

    @property
    def loss(self) -> float:
        return sum(self.terms.tolist())


class Search:
    """One call of `fit`. However its `with` block ends, the last accepted point is then assigned to the model."""

    def __init__(self, model: Model, batch: Batch, trained: Sequence[Node], result: Solution, bar: Progress) -> None:
        self.model = model
        self.batch = batch
        self.trained = tuple(trained)
        self.result = result
        self.bar = bar
        self.key = random_key(model.declaration.seed, CALLS, -1)  # The same noise each time, so that points compare.
        self.sizes = [prod(param.shape) for param in trained]
        self.slices = [slice(end - size, end) for end, size in zip(np.cumsum(self.sizes), self.sizes)]
        bounds = [model.declaration.bounds.get(param, (-inf, inf)) for param in trained]
        self.low, self.high = np.repeat(np.transpose(bounds), self.sizes, axis=1)
        self.is_bounded = bool(np.isfinite(bounds).any())
        self.start = flatten_arrays([model.params.memory[param] for param in trained])
        self.accepted: np.ndarray | None = None

    def __enter__(self) -> Search:
        self.bar.show()
        return self

    def __exit__(self, *_: Any) -> None:
        self.bar.close()
        if self.accepted is not None:
            self.model.params.update(self.unflatten(self.accepted))

    def accept(self, point: Point) -> None:
        """Record `point` as one iteration."""
        self.accepted = point.x
        self.result.record(point.terms[None])
        self.bar.show()

    def unflatten(self, x: np.ndarray) -> dict[Node, np.ndarray]:
        return {param: x[part].reshape(param.shape) for param, part in zip(self.trained, self.slices)}

    def clip(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.low, self.high) if self.is_bounded else x

    def get_element_name(self, index: int) -> str:
        """The name of element `index` of the vector, such as 'W[0, 2]'."""
        param, part = next((param, part) for param, part in zip(self.trained, self.slices) if index < part.stop)
        position = [int(k) for k in np.unravel_index(index - part.start, param.shape)]
        return f"{param.op.name}{position or ''}"

    def get_cached[Value](self, key: Any, create: Callable[[], Value]) -> Value:
        """What a solver compiles is kept with the model, for the next fit of the same parameters."""
        cache = self.model.compiler.made
        key = (key, self.batch.grouping, self.trained)
        if key not in cache:
            cache[key] = create()
        return cache[key]

    def load_frozen_params(self, memory: Memory) -> None:
        for param in self.model.declaration.params:
            if param not in self.trained:
                memory[param][...] = self.model.params.memory[param]

    def run_program(self, program: Program, batch: Batch, x: np.ndarray) -> list[Any]:
        """The outputs at `x` of a program whose first memory is the solver's own copy of the parameters."""
        for param, value in self.unflatten(x).items():
            program.memories[0][param][...] = value
        return running.means(self.model, self.model.compiler.terms, lambda _: program, batch.windows(), self.key)

    def diagnose_start(self) -> SymnetError:
        """The error that names the row and the formula that are not finite at the starting values."""
        all_rows = self.batch.take([np.arange(count) for count in self.batch.counts])
        return diagnose.failed_step(self.model, all_rows, self.trained, (), self.key, "at the starting values", ())


def widen_batch(batch: Batch, in_memory: bool) -> Batch:
    """`batch` for float64 kernels. Unless `in_memory`, memory-mapped rows stay on disk and are converted by window."""
    on_disk = batch.on_disk and not in_memory
    deferred = batch.feed.groups[0] if on_disk else ()
    arrays = {leaf: array if leaf in deferred else _widen(array, leaf) for leaf, array in batch.feed.arrays.items()}
    return replace(batch, feed=replace(batch.feed, arrays=arrays), dtype="float64", on_disk=on_disk)


def _widen(array: Any, leaf: Node) -> Any:
    if isinstance(array, list):
        return [_widen(row, leaf) for row in array]
    return np.require(array, storage_type(leaf.kind, "float64"), ["C", "A"])


def check_tolerance(tolerance: Any) -> float:
    if not (isinstance(tolerance, Real) and 0 <= float(tolerance) < 1):
        raise SymnetError(f"tolerance must be a number in [0, 1), got {tolerance!r}")
    return float(tolerance)


def get_magnitudes(x: np.ndarray) -> np.ndarray:
    """The absolute value of each element of `x`, or 1 where that is too close to 0 to serve as a scale."""
    return np.where(np.abs(x) > 1e-100, np.abs(x), 1.0)


def flatten_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays, axis=None, dtype=np.float64)


def emit_warning(message: str) -> None:
    warnings.warn(message, FitWarning, stacklevel=5)  # The user's call of `fit`.
