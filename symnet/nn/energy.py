"""Networks that are defined by an energy."""

from typing import Any

import numpy as np

from symnet.errors import ShapeError
from symnet.frontend import (
    Tensor,
    arange,
    concat,
    eye,
    grad,
    random,
    scan,
    sigmoid,
    sign,
    softplus,
    stop_gradient,
    where,
)
from symnet.frontend.tensor import Value
from symnet.nn.layer import Layer, uniform_within

_SMALL = uniform_within(0.1)


class Pairwise(Layer):
    """E(s) = -sᵀJs / 2 - bᵀs, where J is the symmetric part of the weights, with no diagonal."""

    def __init__(self, name: str | int, units: int, init: Any) -> None:
        super().__init__(name)
        self.weight = self.param("W", units, units, init=init)
        self.bias = self.param("b", units, init=0)
        self.couplings = self.define("J", (self.weight + self.weight.T) / 2 * (1 - eye(units)))
        self.units = units

    def energy(self, state: Value) -> Tensor:
        s = self.checked(state, self.units)
        return -(s @ (self.couplings @ s)) / 2 - self.bias @ s


class Hopfield(Pairwise):
    """Units of ±1. Given `patterns`, of shape (count, units), it starts with them stored by Hebb's rule."""

    def __init__(self, name: str | int, units: int, patterns: Any = None) -> None:
        stored = np.zeros((0, units)) if patterns is None else np.asarray(patterns, float)
        if stored.shape[1:] != (units,):
            raise ShapeError(f"the patterns of {units} units must have shape (count, {units}), not {stored.shape}")
        super().__init__(name, units, stored.T @ stored / units)

    def field(self, state: Value) -> Tensor:
        """The direction in which the energy falls."""
        s = self.define("s", Tensor(state).astype(float))
        return self.define("h", grad(-self.energy(s), s))

    def recall(self, state: Value, steps: Any = 10) -> Tensor:
        """In each step every unit takes the sign of its field, or stays as it is where that is 0."""

        def step(s: Tensor, _: None) -> tuple[Tensor, None]:
            field = self.field(s)
            return where(field == 0, s, sign(field)), None

        return scan(step, Tensor(state).astype(float), length=steps)[0]


class BoltzmannMachine(Pairwise):
    """Units of 0 or 1, all connected. A state has the visible units first, then the hidden ones."""

    def __init__(self, name: str | int, visible: int, hidden: int = 0) -> None:
        super().__init__(name, visible + hidden, _SMALL)
        self.visible, self.hidden = visible, hidden

    def gibbs(self, state: Value, steps: Any = 1, clamped: int = 0) -> Tensor:
        """In each step, draw every unit after the first `clamped` in turn, given all the others."""
        if not 0 <= clamped <= self.units:
            raise ShapeError(f"{self.title} cannot clamp {clamped} of its {self.units} units")

        def draw(s: Tensor, i: Tensor) -> tuple[Tensor, None]:
            unit = random.bernoulli(sigmoid(self.couplings[i] @ s + self.bias[i]))
            return where(arange(self.units) == i, unit, s), None

        def sweep(s: Tensor, _: None) -> tuple[Tensor, None]:
            return scan(draw, s, arange(clamped, self.units))

        return stop_gradient(scan(sweep, self.checked(state, self.units).astype(float), length=steps)[0])

    def contrastive_divergence(self, visible: Value, steps: Any = 1) -> Tensor:
        """A loss whose gradient estimates that of the negative log likelihood. Its value measures no fit."""
        data = self.checked(visible, self.visible)
        if self.hidden:
            data = self.gibbs(concat([data, random.bernoulli(shape=self.hidden)]), steps, clamped=self.visible)
            data = self.define("s_{data}", data)
        return self.energy(data) - self.energy(self.define("s_{model}", self.gibbs(data, steps)))


class RBM(Layer):
    """A restricted Boltzmann machine, of units that are 0 or 1: E(v, h) = -hᵀWv - bᵀv - cᵀh."""

    def __init__(self, name: str | int, visible: int, hidden: int) -> None:
        super().__init__(name)
        self.weight = self.param("W", hidden, visible, init=_SMALL)
        self.visible_bias = self.param("b", visible, init=0)
        self.hidden_bias = self.param("c", hidden, init=0)

    def _drive(self, visible: Value) -> Tensor:
        return self.weight @ self.checked(visible, *self.visible_bias.shape) + self.hidden_bias

    def energy(self, visible: Value, hidden: Value) -> Tensor:
        return -(self._drive(visible) @ hidden) - self.visible_bias @ visible

    def free_energy(self, visible: Value) -> Tensor:
        """-log of the sum of exp(-E) over all hidden states."""
        return -softplus(self._drive(visible)).sum() - self.visible_bias @ visible

    def hidden_probabilities(self, visible: Value) -> Tensor:
        return sigmoid(self._drive(visible))

    def visible_probabilities(self, hidden: Value) -> Tensor:
        return sigmoid(self.weight.T @ self.checked(hidden, *self.hidden_bias.shape) + self.visible_bias)

    def gibbs(self, visible: Value, steps: Any = 1) -> Tensor:
        """In each step, draw the hidden units from the visible ones, and then those from these."""

        def step(v: Tensor, _: None) -> tuple[Tensor, None]:
            h = self.define("h", random.bernoulli(self.hidden_probabilities(v)))
            return random.bernoulli(self.visible_probabilities(h)), None

        return stop_gradient(scan(step, Tensor(visible).astype(float), length=steps)[0])

    def contrastive_divergence(self, visible: Value, steps: Any = 1) -> Tensor:
        """A loss whose gradient estimates that of the negative log likelihood. Its value measures no fit."""
        return self.free_energy(visible) - self.free_energy(self.define("v_{model}", self.gibbs(visible, steps)))
