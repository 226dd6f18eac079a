"""The networks in PyTorch's own layers, with fused Adam, flushed denormals and channels last."""

import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import networks
from benchmarks.workloads import LEARNING_RATE, Workload

Batch = dict[str, Tensor]
Built = tuple[Callable[[Batch], Tensor], list[Tensor]]  # The output of a batch, and the parameters.

ACTIVATIONS: dict[str, nn.Module] = {"tanh": nn.Tanh(), "relu": nn.ReLU(inplace=True), "gelu": nn.GELU()}


def dense(sizes: Sequence[int], activation: str = "relu") -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), ACTIVATIONS[activation])]
    return nn.Sequential(*layers[:-1])


def mlp(net: networks.MLP, data: Batch) -> Built:
    layers = dense(net.sizes, net.activation)
    return lambda batch: layers(batch["x"]), list(layers.parameters())


def lstm(net: networks.LSTM, data: Batch) -> Built:
    cell, head = nn.LSTM(net.features, net.units, batch_first=True), nn.Linear(net.units, net.classes)

    def output(batch: Batch) -> Tensor:
        _, (h, _) = cell(batch["x"])
        return head(h[0])

    return output, [*cell.parameters(), *head.parameters()]


def pinn(net: networks.PINN, data: Batch) -> Built:
    layers = dense([2, *net.hidden, 1], "tanh")

    def residual(batch: Batch) -> Tensor:
        t, x = (batch[name].detach().requires_grad_() for name in "tx")
        u = layers(torch.stack([t, x], 1))[:, 0]
        u_t, u_x = torch.autograd.grad(u.sum(), (t, x), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        return u_t + u * u_x - networks.VISCOSITY * u_xx

    return residual, list(layers.parameters())


def attention(net: networks.Attention, data: Batch) -> Built:
    projections = [nn.Linear(net.width, net.width) for _ in "QKVO"]
    norm1, norm2, head = nn.LayerNorm(net.width), nn.LayerNorm(net.width), nn.Linear(net.width, net.classes)
    feed = dense([net.width, net.hidden, net.width], "gelu")

    def output(batch: Batch) -> Tensor:
        x, n = batch["x"], norm1(batch["x"])
        q, k, v = (project(n).unflatten(2, (net.heads, -1)).transpose(1, 2) for project in projections[:3])
        x = x + projections[3](nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return head((x + feed(norm2(x))).mean(1))

    return output, list(nn.ModuleList([norm1, *projections, norm2, feed, head]).parameters())


def lenet(net: networks.LeNet, data: Batch) -> Built:
    layers = nn.Sequential()
    for pair in pairwise(net.channels):
        layers += nn.Sequential(nn.Conv2d(*pair, net.kernel), ACTIVATIONS["relu"], nn.MaxPool2d(2))
    layers += nn.Sequential(nn.Flatten(), dense(net.sizes))
    layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return lambda batch: layers(batch["x"].to(memory_format=torch.channels_last)), list(layers.parameters())


class SparseProduct(torch.autograd.Function):
    """PyTorch's own backward pass would transpose the matrix in every step."""

    @staticmethod
    def forward(context: Any, matrix: Tensor, transposed: Tensor, h: Tensor) -> Tensor:
        context.transposed = transposed
        return matrix @ h

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        return None, None, context.transposed @ gradients[0]


def gcn(net: networks.GCN, data: Batch) -> Built:
    first, second = (nn.Linear(*pair) for pair in pairwise(net.sizes))
    ends = torch.stack([data["receivers"], data["senders"]])
    adjacency = torch.sparse_coo_tensor(ends, data["weights"], (net.nodes, net.nodes), check_invariants=True)
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    matrices = adjacency.to_sparse_csr(), adjacency.t().to_sparse_csr()

    def convolved(layer: nn.Linear, h: Tensor) -> Tensor:
        return SparseProduct.apply(*matrices, nn.functional.linear(h, layer.weight)) + layer.bias

    def output(batch: Batch) -> Tensor:
        return convolved(second, convolved(first, batch["x"]).relu())

    return output, [*first.parameters(), *second.parameters()]


def formula(net: networks.Formula, data: Batch) -> Built:
    params = [torch.ones((), requires_grad=True) for _ in net.shapes()]
    return lambda batch: networks.curve(torch.exp, batch["x"], *params), params


KINDS: dict[str, Callable[..., Built]] = {
    kind.__name__: kind for kind in (mlp, lstm, pinn, attention, lenet, gcn, formula)
}


def tensors(data: networks.Arrays) -> Batch:
    return {name: torch.from_numpy(a if a.dtype.kind == "f" else a.astype(np.int64)) for name, a in data.items()}


class Trainer:
    def __init__(self, workload: Workload, data: networks.Arrays, values: Sequence[np.ndarray] | None) -> None:
        torch.set_flush_denormal(True)
        torch.set_default_dtype(getattr(torch, workload.dtype))
        torch.manual_seed(0)
        self.workload, self.rng, self.data = workload, np.random.default_rng(0), tensors(networks.with_adjacency(data))
        self.output, self.params = KINDS[workload.network.kind](workload.network, self.data)
        for param, value in zip(self.params, values or ()):
            param.data.copy_(torch.from_numpy(value))
        self.adam = torch.optim.Adam(self.params, LEARNING_RATE, fused=True)

    def mean_loss(self, batch: Batch) -> Tensor:
        output = self.output(batch)
        if "y" not in batch:
            return output.square().mean()
        loss = nn.functional.mse_loss if batch["y"].is_floating_point() else nn.functional.cross_entropy
        return loss(output, batch["y"])

    def step(self, rows: Tensor | None) -> float:
        batch = self.data if rows is None else {name: a.index_select(0, rows) for name, a in self.data.items()}
        self.adam.zero_grad()
        loss = self.mean_loss(batch)
        loss.backward(inputs=self.params)
        self.adam.step()
        return loss.item()

    def train(self, laps: int, shuffle: bool = True) -> np.ndarray:
        """The mean loss of each epoch."""
        workload, losses = self.workload, []
        for _ in range(laps):
            if workload.steps == 1:
                losses += [self.step(None) for _ in range(workload.lap_steps)]
            else:
                losses += map(self.step, torch.from_numpy(workload.lap_order(self.rng if shuffle else None)))
        return np.reshape(losses, (-1, workload.steps)).mean(1)

    def predict(self, data: networks.Arrays) -> np.ndarray:
        with torch.inference_mode():
            return self.output(tensors(data)).numpy()

    def loss(self, data: networks.Arrays) -> float:
        with torch.inference_mode():
            return self.mean_loss(tensors(data)).item()

    def value_and_grad(self, data: networks.Arrays) -> tuple[float, list[np.ndarray]]:
        loss = self.mean_loss(tensors(data))
        return loss.item(), [gradient.numpy() for gradient in torch.autograd.grad(loss, self.params)]
