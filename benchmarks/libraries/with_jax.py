"""The networks in JAX, in the layouts that XLA prefers: weights are (inputs, outputs), and channels come last."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks import networks
from benchmarks.workloads import LEARNING_RATE, Workload

Params = Sequence[Array]
Batch = dict[str, Array]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "gelu": lambda x: x * (1 + lax.erf(x * 0.5**0.5)) / 2,  # Faster than jax.nn.gelu, which goes through erfc.
}


def pairs(params: Params) -> list[tuple[Array, Array]]:
    return list(zip(params[::2], params[1::2]))


def dense(params: Params, x: Array, activation: str = "relu") -> Array:
    *hidden, (weight, bias) = pairs(params)
    for w, b in hidden:
        x = ACTIVATIONS[activation](x @ w + b)
    return x @ weight + bias


def mlp(net: networks.MLP, params: Params, batch: Batch) -> Array:
    return dense(params, batch["x"], net.activation)


def residual(net: networks.Residual, params: Params, batch: Batch) -> Array:
    h = batch["x"]
    for w, b in pairs(params[:-2]):
        h = h + jnp.tanh(h @ w + b) * (1 / net.depth)
    return dense(params[-2:], h)


def lstm(net: networks.LSTM, params: Params, batch: Batch) -> Array:
    w, u, b, d, *head = params

    def step(state: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], None]:
        h, c = state
        i, f, g, o = jnp.split(drive + h @ u, 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    zeros = jnp.zeros((len(batch["x"]), net.units), w.dtype)
    (h, _), _ = lax.scan(step, (zeros, zeros), batch["x"].swapaxes(0, 1) @ w + (b + d))
    return dense(head, h)


def pinn(net: networks.PINN, params: Params, batch: Batch) -> Array:
    t, x, ones = batch["t"], batch["x"], jnp.ones_like(batch["x"])

    def field(t: Array, x: Array) -> Array:
        return dense(params, jnp.stack([t, x], axis=1), "tanh")[:, 0]

    def with_slope(x: Array) -> tuple[Array, Array]:
        return jax.jvp(partial(field, t), (x,), (ones,))

    (u, u_x), (_, u_xx) = jax.jvp(with_slope, (x,), (ones,))
    _, u_t = jax.jvp(partial(field, x=x), (t,), (ones,))
    return u_t + u * u_x - networks.VISCOSITY * u_xx


def attention(net: networks.Attention, params: Params, batch: Batch) -> Array:
    def normalised(x: Array, gain: Array, bias: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        return gain * centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) + bias

    x, heads = batch["x"].reshape(-1, net.width), (-1, net.tokens, net.heads, net.width // net.heads)
    n = normalised(x, *params[:2])
    q, k, v = ((n @ w + b).reshape(heads).swapaxes(1, 2) for w, b in pairs(params[2:8]))
    mixed = jax.nn.softmax(q @ k.swapaxes(2, 3) * heads[-1] ** -0.5) @ v
    x = x + dense(params[8:10], mixed.swapaxes(1, 2).reshape(x.shape))
    x = x + dense(params[12:16], normalised(x, *params[10:12]), "gelu")
    return dense(params[16:], x.reshape(batch["x"].shape).mean(1))


def lenet(net: networks.LeNet, params: Params, batch: Batch) -> Array:
    h, split = batch["x"].transpose(0, 2, 3, 1), 2 * (len(net.channels) - 1)
    for kernel, bias in pairs(params[:split]):
        h = lax.conv_general_dilated(h, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        side = h.shape[1] // 2
        h = jax.nn.relu(h + bias)[:, : 2 * side, : 2 * side].reshape(len(h), side, 2, side, 2, -1).max((2, 4))
    return dense(params[split:], h.transpose(0, 3, 1, 2).reshape(len(h), -1))


def gcn(net: networks.GCN, params: Params, batch: Batch) -> Array:
    def spread(h: Array) -> Array:
        messages = taken(h, batch["senders"]) * batch["weights"][:, None]
        return jax.ops.segment_sum(messages, batch["receivers"], net.nodes, True, mode="promise_in_bounds")

    w1, b1, w2, b2 = params
    return spread(jax.nn.relu(spread(batch["x"] @ w1) + b1) @ w2) + b2


def formula(net: networks.Formula, params: Params, batch: Batch) -> Array:
    return networks.curve(jnp.exp, batch["x"], *params)


KINDS: dict[str, Callable[..., Array]] = {
    kind.__name__: kind for kind in (mlp, residual, lstm, pinn, attention, lenet, gcn, formula)
}


def taken(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def loss(net: networks.Network, params: Params, batch: Batch) -> Array:
    output, y = KINDS[net.kind](net, params, batch), batch.get("y", jnp.zeros((), params[0].dtype))
    if jnp.issubdtype(y.dtype, jnp.floating):
        return jnp.mean((output - y) ** 2)
    chosen = jax.nn.one_hot(y, output.shape[1], dtype=output.dtype)
    return jnp.mean(jax.nn.logsumexp(output, 1) - (chosen * output).sum(1))


def adam_step(net: networks.Network, data: Batch, state: Any, rows: Array | None) -> tuple[Any, Array]:
    params, means, squares, count = state
    batch = data if rows is None else {name: taken(array, rows) for name, array in data.items()}
    value, gradients = jax.value_and_grad(loss, 1)(net, params, batch)
    count = count + 1
    rate, scale = LEARNING_RATE / (1 - 0.9**count), lax.rsqrt(1 - 0.999**count)
    means = [0.9 * m + 0.1 * g for m, g in zip(means, gradients)]
    squares = [0.999 * v + 0.001 * g * g for v, g in zip(squares, gradients)]
    params = [p - rate * m / (jnp.sqrt(v) * scale + 1e-8) for p, m, v in zip(params, means, squares)]
    return (params, means, squares, count), value


def laid_out(values: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [np.array(value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T, order="C") for value in values]


class Trainer:
    """The form "scan" runs a whole lap in one call, and "step" calls a jitted step from Python. Both donate buffers."""

    def __init__(
        self, workload: Workload, data: networks.Arrays, values: Sequence[np.ndarray] | None, form: str = "scan"
    ) -> None:
        jax.config.update("jax_enable_x64", workload.dtype == "float64")
        self.workload, self.form, self.rng = workload, form, np.random.default_rng(0)
        params = laid_out(values or workload.values())
        means, squares = ([np.zeros_like(param) for param in params] for _ in range(2))
        self.state = jax.device_put((params, means, squares, np.zeros((), workload.dtype)))
        self.data = jax.device_put(networks.with_adjacency(data))
        step = partial(adam_step, workload.network)

        def lap(data: Batch, state: Any, order: Array | None) -> tuple[Any, Array]:
            return lax.scan(partial(step, data), state, order, length=workload.lap_steps)

        self.step, self.lap = jax.jit(step, donate_argnums=1), jax.jit(lap, donate_argnums=1)
        self.output = jax.jit(partial(KINDS[workload.network.kind], workload.network))
        self.mean_loss = jax.jit(partial(loss, workload.network))
        self.loss_and_gradients = jax.jit(jax.value_and_grad(partial(loss, workload.network)))

    def train(self, laps: int, shuffle: bool = True) -> np.ndarray:
        """The mean loss of each epoch."""
        workload, losses = self.workload, []
        for _ in range(laps):
            order = None if workload.steps == 1 else workload.lap_order(self.rng if shuffle else None)
            if self.form == "scan":
                self.state, value = self.lap(self.data, self.state, order)
                losses.append(value)
            else:
                for rows in [None] * workload.lap_steps if order is None else order:
                    self.state, value = self.step(self.data, self.state, rows)
                    losses.append(value)
        return np.array([np.asarray(value) for value in losses], float).reshape(-1, workload.steps).mean(1)

    def first_step(self) -> float:
        self.state, value = jax.block_until_ready(self.step(self.data, self.state, None))
        return float(value)

    def predict(self, data: networks.Arrays) -> np.ndarray:
        return np.asarray(self.output(self.state[0], data))

    def loss(self, data: networks.Arrays) -> float:
        return float(self.mean_loss(self.state[0], data))

    def value_and_grad(self, data: networks.Arrays) -> tuple[float, list[np.ndarray]]:
        value, gradients = self.loss_and_gradients(self.state[0], data)
        return float(value), [np.asarray(gradient).T for gradient in gradients]
