"""The networks in symnet, through its public interface. Each gives its loss, its output and its parameters."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import sympy as sp

import symnet as sn
from benchmarks import networks
from benchmarks.workloads import LEARNING_RATE, Workload
from symnet import compile, nn

Declared = tuple[Any, Any, list[Any]]


def supervised(output: sn.Tensor, *layers: nn.Layer) -> Declared:
    if output.shape == (1,):
        loss = nn.squared_error(output, sn.Input("y", 1))
    else:
        loss = nn.cross_entropy(output, sn.Input("y", *output.shape[:-1], dtype=int), "mean")
    return loss, output, [param for layer in layers for param in layer.params]


def mlp(net: networks.MLP) -> Declared:
    layers = nn.MLP(net.sizes, getattr(nn, net.activation))
    return supervised(layers(sn.Input("x", net.sizes[0])), layers)


def residual(net: networks.Residual) -> Declared:
    layers = [nn.Dense(k, net.width, net.width, nn.tanh) for k in range(net.depth)]
    head, h = nn.Dense("out", net.width, net.classes), sn.Tensor(sn.Input("x", net.width))
    for layer in layers:
        h = h + layer(h) * (1 / net.depth)
    return supervised(head(h), *layers, head)


def lstm(net: networks.LSTM) -> Declared:
    cell, head = nn.LSTM(1, net.features, net.units), nn.Dense(2, net.units, net.classes)
    _, (h, _) = cell(sn.Input("x", net.steps, net.features))
    return supervised(head(h), cell, head)


def pinn(net: networks.PINN) -> Declared:
    t, x, layers = sn.Input("t"), sn.Input("x"), nn.MLP([2, *net.hidden, 1], nn.tanh)
    u = layers(sn.stack([t, x]))[0]
    return (sp.diff(u, t) + u * sp.diff(u, x) - networks.VISCOSITY * sp.diff(u, x, 2)) ** 2, u, list(layers.params)


def attention(net: networks.Attention) -> Declared:
    block, head = nn.TransformerBlock(1, net.width, net.heads, net.hidden), nn.Dense(2, net.width, net.classes)
    return supervised(head(block(sn.Input("x", net.tokens, net.width)).mean(0)), block, head)


def lenet(net: networks.LeNet) -> Declared:
    convolutions = [nn.Conv2d(f"c{k}", *pair, net.kernel, nn.relu) for k, pair in enumerate(pairwise(net.channels))]
    head, h = nn.MLP(net.sizes), sn.Tensor(sn.Input("x", net.channels[0], net.side, net.side))
    for convolution in convolutions:
        h = sn.max_pool2d(convolution(h), 2)
    return supervised(head(h.reshape(-1)), *convolutions, head)


def gcn(net: networks.GCN) -> Declared:
    features, hidden, classes = net.sizes
    first, second = nn.GCN(1, features, hidden, nn.relu), nn.GCN(2, hidden, classes)
    edges = [sn.Input(end, net.edges - net.nodes, dtype=int) for end in ("senders", "receivers")]
    return supervised(second(first(sn.Input("x", net.nodes, features), *edges), *edges), first, second)


def formula(net: networks.Formula) -> Declared:
    x, y, *params = sp.symbols(f"x y p:{len(net.shapes())}")
    fitted = networks.curve(sp.exp, x, *params)
    return (fitted - y) ** 2, fitted, params


KINDS: dict[str, Callable[[Any], Declared]] = {
    kind.__name__: kind for kind in (mlp, residual, lstm, pinn, attention, lenet, gcn, formula)
}


class Trainer:
    """With no `values`, the parameters get their default ones."""

    def __init__(self, workload: Workload, data: networks.Arrays, values: Sequence[np.ndarray] | None) -> None:
        loss, output, self.params = KINDS[workload.network.kind](workload.network)
        given = dict(zip(self.params, values, strict=True)) if values else None
        self.workload, self.data = workload, data
        self.model = model = compile(loss, output=output, params=given, dtype=workload.dtype)
        self.predict, self.loss = model.predict, model.loss

    def fit(self, epochs: int, shuffle: bool = True) -> np.ndarray:
        adam, batch = sn.Adam(LEARNING_RATE), self.workload.batch
        history = self.model.fit(
            self.data, optimizer=adam, epochs=epochs, batch_size=batch, shuffle=shuffle, progress=False
        )
        return np.array(history.loss)

    def train(self, laps: int, shuffle: bool = True) -> np.ndarray:
        """The mean loss of each epoch."""
        return self.fit(laps * self.workload.lap_epochs, shuffle)

    def first_step(self) -> float:
        return self.fit(1)[0]

    def value_and_grad(self, data: networks.Arrays) -> tuple[float, list[np.ndarray]]:
        value, gradients = self.model.value_and_grad(data)
        return value, [gradients[param] for param in self.params]
