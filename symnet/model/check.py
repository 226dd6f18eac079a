"""A model's compiled gradients against finite differences of its compiled loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from symnet.ir import Node
from symnet.model import running
from symnet.model.names import ByName

if TYPE_CHECKING:
    from symnet.model.model import Model

# Relative. The later ones are for a kink close by, a loss that is flat or noisy, and a narrow feature far from 0.
STEPS = (1e-5, 1e-7, 1e-3, 1e-9, 1e-11, 1e-13)
EPS = float(np.finfo(np.float64).eps)
ROUNDING = 16 * EPS
CENTRAL_WEIGHTS = np.array([-1, 9, -45, 0, 45, -9, 1]) / 60
MAX_ROUGHNESS = 1e-4  # The high-order differences of a smooth loss, relative to its change over the seven points.
NOISE_MARGIN = 10


@dataclass(frozen=True)
class GradientCheck:
    """True if it passed. Each error is relative to the parameter's largest gradient."""

    errors: ByName[float]
    tolerance: float

    @property
    def max_error(self) -> float:
        return float(np.max([0, *self.errors.values()]))

    def __bool__(self) -> bool:
        return self.max_error <= self.tolerance

    def __repr__(self) -> str:
        width = max(map(len, self.errors), default=0)
        lines = [f"{k:{width}}  {v:.1e}{'' if v <= self.tolerance else '  differs'}" for k, v in self.errors.items()]
        verdict = "agree with" if self else "DIFFER from"
        return "\n".join([f"The gradients {verdict} finite differences (tolerance {self.tolerance:g}).", *lines])


def check_gradients(model: Model, data: Any, elements: int, tolerance: float) -> GradientCheck:
    """In float64, on a copy of the model without bounds, and with fixed random draws."""
    reference = type(model)(replace(model.declaration, dtype="float64", bounds={}), model.params.copy())
    compiler, terms = reference.compiler, reference.compiler.terms
    batch = compiler.binder(terms).bind(data)

    def compute_loss() -> float:
        return float(sum(running.means(reference, terms, partial(compiler.means, terms), batch.windows(), 0)))

    def compute_gradients() -> dict[Node, np.ndarray]:
        results = running.means(reference, terms, lambda g: compiler.value_and_grad(g, False), batch.windows(), 0)
        return dict(zip(reference.declaration.params, results[len(terms) :]))

    rng = np.random.default_rng(0)
    errors = {}
    for param, gradient in compute_gradients().items():
        magnitudes = np.abs(gradient).reshape(-1)
        largest = np.argsort(magnitudes)[::-1][
            : elements // 2
        ]  # A table's gradient is mostly zeros: they prove little.
        element_errors = [0.0]
        for flat_index in np.union1d(largest, rng.permutation(gradient.size)[: elements - elements // 2]):
            index = np.unravel_index(flat_index, gradient.shape)
            element = _Element(reference.params.memory[param], index, compute_loss, tolerance)
            with np.errstate(all="ignore"):
                error, step = element.compare(gradient)
                if step and error <= tolerance:
                    # Any multiple of a gradient of 0 is 0 too, so only a nearby point can show that it is wrong.
                    element.values[index] += step
                    error = max(element.compare(compute_gradients()[param])[0], error)
                    element.values[index] = element.original
            element_errors.append(error)
        errors[param.op.name] = float(np.max(element_errors))
    return GradientCheck(ByName(errors), tolerance)


class _Difference(NamedTuple):
    """A finite-difference derivative, with a bound on its error."""

    uncertainty: float
    derivative: float
    step: float


class _Element:
    """Element `index` of the parameter whose memory is `values`."""

    def __init__(self, values: np.ndarray, index: tuple, compute_loss: Callable[[], float], tolerance: float) -> None:
        self.values = values
        self.index = index
        self.original = float(values[index])
        self.compute_loss = compute_loss
        self.tolerance = tolerance

    def compare(self, gradient: np.ndarray) -> tuple[float, float]:
        """The relative error of this element of `gradient`, and a step to a point where it is easier to check.

        The step is 0 unless the element is too small to resolve, as at an optimum. Such an element is held to the
        uncertainty of the finite differences.
        """
        actual = float(gradient[self.index])
        largest = np.abs(gradient).max()
        center = float(self.values[self.index])
        # The element's own magnitude is no guide to its scale if it is close to 0 by chance.
        scales = dict.fromkeys([max(abs(center), 1), abs(center) or 1])
        steps = [step for scale in scales for relative in STEPS if (step := (center + relative * scale) - center)]
        errors = []
        for step in steps:
            below, above = self._sample_losses([-step, step])
            expected = (above - below) / (2 * step)
            errors.append(abs(expected - actual) / np.maximum(largest, abs(expected)))
            if errors[-1] <= self.tolerance:
                return float(errors[-1]), 0
        differences = list(filter(None, map(self._differentiate, steps)))
        # A step that is too small to change the loss at all counts only if every step is like that.
        best = min(differences, key=lambda d: (d.uncertainty == 0, d.uncertainty, -d.step), default=None)
        if best is None:
            return float(np.fmin.reduce(errors, initial=np.nan)), 0
        uncertainty = best.uncertainty or ROUNDING * abs(self.compute_loss()) / best.step
        scale = max(largest, abs(best.derivative), uncertainty / max(self.tolerance, EPS), np.finfo(np.float64).tiny)
        return float(abs(best.derivative - actual) / scale), max(d.step for d in differences)

    def _differentiate(self, step: float) -> _Difference | None:
        """A central difference over seven points. None if the loss is not smooth over them, as at a kink."""
        losses = self._sample_losses(step * np.arange(-3, 4))
        changes = losses - losses[3]
        if not changes.any():
            return _Difference(0, 0, step)
        rounding = ROUNDING * np.abs(losses).max()
        # What a polynomial of degree 4 cannot explain is truncation error, or noise in the loss.
        noise = max(np.abs(np.diff(changes, 5)).max(), np.abs(np.diff(changes, 6)).max())
        if not noise <= MAX_ROUGHNESS * np.abs(changes).max() + 4 * rounding:
            return None
        curvature = abs(changes[2] + changes[4]) / step / step
        uncertainty = (NOISE_MARGIN * noise + rounding) / step + ROUNDING * curvature * abs(self.values[self.index])
        return _Difference(uncertainty, changes @ CENTRAL_WEIGHTS / step, step)

    def _sample_losses(self, offsets: Iterable[float]) -> np.ndarray:
        center = float(self.values[self.index])
        losses = []
        for offset in offsets:
            self.values[self.index] = center + offset
            losses.append(self.compute_loss())
        self.values[self.index] = center
        return np.array(losses)
