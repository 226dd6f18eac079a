"""Recurrent layers, with the weights, gate order and initial values of PyTorch's."""

from typing import Any

from symnet.errors import ShapeError
from symnet.frontend import Tensor, scan, sigmoid, tanh, zeros
from symnet.frontend.tensor import Value
from symnet.nn.layer import Activation, Layer, uniform_within


class Recurrent(Layer):
    """A subclass gives the number of its gates, and its `step`."""

    gates = 1

    def __init__(self, name: str | int, inputs: int, units: int) -> None:
        super().__init__(name)
        self.units, rows, init = units, self.gates * units, uniform_within(max(units, 1) ** -0.5)
        self.weight_ih = self.param("W", rows, inputs, init=init)
        self.weight_hh = self.param("U", rows, units, init=init)
        self.bias_ih = self.param("b", rows, init=init)
        self.bias_hh = self.param("d", rows, init=init)

    def __call__(self, xs: Value, state: Any = None, reverse: bool = False) -> tuple[Tensor, Any]:
        """(steps, inputs) gives the outputs, of shape (steps, units), and the last state."""
        xs = self.checked(xs, "steps", self.weight_ih.shape[1])
        state, outputs = scan(self.step, self.start() if state is None else self._given(state), xs, reverse=reverse)
        return outputs, state

    def start(self) -> Any:
        return zeros(self.units)

    def _given(self, state: Any) -> Any:
        return self.checked(state, self.units, what="a state of shape")

    def step(self, state: Any, x: Value) -> tuple[Any, Tensor]:
        """The next state and the output, as `scan` wants them."""
        raise NotImplementedError

    def _from_input(self, x: Value) -> Tensor:
        return self.weight_ih @ x + self.bias_ih

    def _drive(self, h: Value, x: Value) -> Tensor:
        """All that does not need the state comes first, so that it can move out of the loop."""
        return self.define("z", self._from_input(x) + self.bias_hh + self.weight_hh @ h)

    def _split(self, z: Tensor) -> list[Tensor]:
        return [z[k * self.units : (k + 1) * self.units] for k in range(self.gates)]


class RNN(Recurrent):
    def __init__(self, name: str | int, inputs: int, units: int, activation: Activation = tanh) -> None:
        super().__init__(name, inputs, units)
        self.activation = activation or Tensor

    def step(self, state: Value, x: Value) -> tuple[Tensor, Tensor]:
        h = self.define("h", self.activation(self._drive(state, x)))
        return h, h


class LSTM(Recurrent):
    """Its state is the pair (h, c)."""

    gates = 4

    def start(self) -> tuple[Tensor, Tensor]:
        return zeros(self.units), zeros(self.units)

    def _given(self, state: Any) -> tuple[Tensor, ...]:
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise ShapeError(f"{self.title} takes a pair (h, c) for its state")
        return tuple(map(super()._given, state))

    def step(self, state: tuple[Value, Value], x: Value) -> tuple[tuple[Tensor, Tensor], Tensor]:
        h, c = state
        parts = zip("ifgo", (sigmoid, sigmoid, tanh, sigmoid), self._split(self._drive(h, x)))
        i, f, g, o = (self.define(letter, squash(z)) for letter, squash, z in parts)
        c = self.define("c", f * c + i * g)
        h = self.define("h", o * tanh(c))
        return (h, c), h


class GRU(Recurrent):
    gates = 3

    def step(self, state: Value, x: Value) -> tuple[Tensor, Tensor]:
        p = self._split(self.define("p", self._from_input(x)))
        q = self._split(self.define("q", self.weight_hh @ state + self.bias_hh))
        r, z = self.define("r", sigmoid(p[0] + q[0])), self.define("z", sigmoid(p[1] + q[1]))
        n = self.define("n", tanh(p[2] + r * q[2]))
        h = self.define("h", n + z * (state - n))
        return h, h
