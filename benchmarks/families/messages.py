"""Message passing with edge features, on many small graphs of different sizes.

Atoms of three kinds are joined by bonds of two. The property to learn is the number of double bonds between atoms of
one kind, which neither the atoms nor the bonds give alone.
"""

import numpy as np
import sympy as sp

import symnet as sn
from benchmarks.families.results import at_least

NAMES = ("atoms", "bonds", "senders", "receivers", "y")


def molecule(rng):
    """A random tree of 4 to 14 atoms, with up to two more bonds that close rings."""
    size = rng.integers(4, 15)
    pairs = {(rng.integers(atom), atom) for atom in range(1, size)}
    pairs |= {tuple(np.sort(rng.choice(size, 2, replace=False))) for _ in range(rng.integers(3))}
    first, second = np.array(sorted(pairs)).T
    kinds, double = rng.integers(3, size=size), rng.integers(2, size=len(pairs))
    count = np.sum(double & (kinds[first] == kinds[second]))
    return np.eye(3)[kinds], np.eye(2)[np.tile(double, 2)], np.r_[first, second], np.r_[second, first], count


def molecules(rows, seed):
    rng = np.random.default_rng(seed)
    return dict(zip(NAMES, map(list, zip(*(molecule(rng) for _ in range(rows))))))


def counter(width=16, rounds=2):
    nodes, edges = sp.symbols("N E")
    h, bonds = sn.Input("atoms", nodes, 3), sn.Input("bonds", edges, 2)
    senders, receivers = sn.Input("senders", edges, dtype=int), sn.Input("receivers", edges, dtype=int)
    for k in range(1, rounds + 1):
        h = sn.nn.MPNN(k, h.shape[1], width, edge_features=2)(h, senders, receivers, bonds)
    count = sn.nn.Dense("out", width, 1)(h.sum(axis=0))[0]
    return sn.compile(sn.nn.squared_error(count, sn.Input("y")), output=count)


def trained_accuracy(model, rows, epochs):
    """The share of new graphs whose count is right, once rounded."""
    optimizer = sn.Adam(sn.optim.cosine_decay(5e-3, steps=epochs * rows // 16))
    model.fit(molecules(rows, seed=0), optimizer=optimizer, epochs=epochs, batch_size=16, progress=False)
    test = molecules(500, seed=1)
    return np.mean(np.round(model.predict(test)) == test["y"])


def run():
    yield at_least("MPNN: right counts on new graphs of 4 to 14 nodes", trained_accuracy(counter(), 2000, 20), 0.95)
