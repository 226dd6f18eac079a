"""Small models that several test files share, so that their kernels are compiled once."""

import numpy as np
import sympy as sp

import symnet as sn

x, y = sn.Input("x", 5), sn.Input("y", dtype=int)
W1, b1, W2, b2 = sn.Param("W1", 7, 5), sn.Param("b1", 7), sn.Param("W2", 3, 7), sn.Param("b2", 3)
z1 = sn.define("z1", W1 @ x + b1)
a1 = sn.define("a1", sp.tanh(z1))
z2 = sn.define("z2", W2 @ a1 + b2)
p = sn.define("p", sn.softmax(z2))

a, k, t, u = sp.symbols("a k t u")


def network(dtype="float64", **options):
    return sn.compile(-sp.log(p[y]), output=p, dtype=dtype, **options)


def labelled(rows=37, seed=0):
    features = np.random.default_rng(seed).normal(size=(rows, 5))
    return {"x": features, "y": features[:, :3].argmax(axis=1)}


def decay(**options):
    return sn.compile((a * sp.exp(-k * t) - u) ** 2, params={a: 1.0, k: 0.5}, **options)


def decaying(rows=21):
    times = np.linspace(0, 3, rows)
    return {"t": times, "u": 2 * np.exp(-1.5 * times)}


def same_params(one, other):
    return list(one) == list(other) and all(np.array_equal(one[name], other[name]) for name in one)


class Twin:
    """The same network in PyTorch."""

    def __init__(self, model):
        import torch

        self.torch = torch
        self.params = {name: torch.tensor(value, requires_grad=True) for name, value in model.params.items()}

    def losses(self, data, rows=slice(None)):
        torch, w = self.torch, self.params
        self.z1 = torch.tensor(data["x"][rows]) @ w["W1"].T + w["b1"]
        self.z2 = torch.tanh(self.z1) @ w["W2"].T + w["b2"]
        return torch.nn.functional.cross_entropy(self.z2, torch.tensor(data["y"][rows]), reduction="none")

    def epoch(self, optimizer, data, batch_size, before_step=lambda: None, after_step=lambda: None):
        total = 0
        for start in range(0, len(data["y"]), batch_size):
            losses = self.losses(data, slice(start, start + batch_size))
            optimizer.zero_grad()
            losses.mean().backward()
            before_step()
            optimizer.step()
            after_step()
            total += losses.sum().item()
        return total / len(data["y"])

    def assert_equals(self, model):
        for name, value in self.params.items():
            np.testing.assert_allclose(model.params[name], value.detach().numpy(), rtol=1e-10, atol=1e-12)
