"""RNN, LSTM and GRU: sequences of unequal length, and Fashion-MNIST read row by row."""

import numpy as np
import sympy as sp

import symnet as sn
from benchmarks.families.datasets import fashion
from benchmarks.families.results import at_least, under

CELLS = (sn.nn.RNN, sn.nn.LSTM, sn.nn.GRU)


def classifier(cell, features, units, classes, dtype=None):
    """Reads a sequence of any length, and classifies it by the last output."""
    x, y = sn.Input("x", sp.Symbol("T"), features), sn.Input("y", dtype=int)
    outputs, _ = cell(1, features, units)(x)
    logits = sn.nn.Dense(2, units, classes)(outputs[-1])
    return sn.compile(sn.nn.cross_entropy(logits, y), output=sn.argmax(logits), dtype=dtype)


def first_symbols(rows, seed, symbols=4, longest=12):
    """Sequences of 2 to `longest` symbols, each labelled with its first."""
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(symbols, size=length) for length in rng.integers(2, longest + 1, size=rows)]
    return {"x": [np.eye(symbols)[ids] for ids in sequences], "y": np.array([ids[0] for ids in sequences])}


def difference_from_torch(model, cell, data):
    """The largest difference in the loss, or in any element of a gradient."""
    import torch

    weights = {name: torch.tensor(value, requires_grad=True) for name, value in model.params.items()}
    names = {"weight_ih_l0": "W", "weight_hh_l0": "U", "bias_ih_l0": "b", "bias_hh_l0": "d"}
    recurrent = {theirs: weights[letter + "^{(1)}"] for theirs, letter in names.items()}
    peer = getattr(torch.nn, cell.__name__)(data["x"][0].shape[1], weights["U^{(1)}"].shape[1]).double()
    last = torch.stack([torch.func.functional_call(peer, recurrent, torch.tensor(x))[0][-1] for x in data["x"]])
    expected = torch.nn.functional.cross_entropy(
        last @ weights["W^{(2)}"].T + weights["b^{(2)}"], torch.tensor(data["y"])
    )
    expected.backward()
    loss, gradients = model.value_and_grad(data)
    differences = [np.abs(gradients[name] - weight.grad.numpy()).max() for name, weight in weights.items()]
    return np.max([abs(loss - expected.item()), *differences])


def accuracy(model, data):
    return np.mean(model.predict(data) == data["y"])


def run():
    for cell in CELLS:
        model = classifier(cell, 4, 21, 4, "float64")
        difference = difference_from_torch(model, cell, first_symbols(37, seed=0))
        yield under(f"{cell.__name__}: difference from PyTorch's gradients", difference, 1e-10)
        model.fit(first_symbols(2000, seed=1), optimizer=sn.Adam(5e-3), epochs=15, clip_norm=1, progress=False)
        recalled = accuracy(model, first_symbols(1000, seed=2))
        yield at_least(f"{cell.__name__}: recall of the first of 2 to 12 symbols", recalled, 0.99)

    model = classifier(sn.nn.LSTM, 28, 64, 10)
    optimizer = sn.Adam(sn.optim.cosine_decay(5e-3, steps=10 * 60_000 // 64))
    model.fit(fashion("train", 28, 28), optimizer=optimizer, epochs=10, batch_size=64, progress=False)
    yield at_least("LSTM of 64: Fashion-MNIST by rows, 10 epochs", accuracy(model, fashion("t10k", 28, 28)), 0.86)
