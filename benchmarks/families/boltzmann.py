"""Boltzmann machines, trained by contrastive divergence, and small enough for the exact likelihood."""

import itertools

import numpy as np
from scipy.special import logsumexp

import symnet as sn
from benchmarks.families.results import at_least


def states(units):
    return np.array(list(itertools.product([0.0, 1.0], repeat=units)))


def noisy_prototypes(units, prototypes=3, flip=0.1):
    """The probability of each state, where a sample is one of a few patterns with some bits flipped."""
    patterns = np.random.default_rng(0).integers(2, size=(prototypes, units))
    return np.where(states(units)[:, None] == patterns, 1 - flip, flip).prod(axis=2).mean(axis=1)


def samples(probabilities, rows):
    chosen = np.random.default_rng(1).choice(len(probabilities), size=rows, p=probabilities)
    return states(int(np.log2(len(probabilities))))[chosen]


def restricted(visible, hidden, steps):
    """The loss is F(v) - F(v'), where v' comes of Gibbs sampling. The output is F, for the likelihood."""
    machine, v = sn.nn.RBM("", visible, hidden), sn.Input("v", visible)
    return sn.compile(machine.contrastive_divergence(v, steps), output=machine.free_energy(v))


def fully_connected(visible, hidden, steps):
    """The same, but its free energy has no closed form, so it is summed over all hidden states."""
    machine, v = sn.nn.BoltzmannMachine("", visible, hidden), sn.Input("v", visible)
    _, energies = sn.scan(lambda _, h: (None, machine.energy(sn.concat([v, h]))), None, states(hidden))
    return sn.compile(machine.contrastive_divergence(v, steps), output=-sn.logsumexp(-energies))


def log_likelihood(model, probabilities):
    """Exact, and averaged over the true distribution, whose negative entropy is therefore the optimum."""
    energies = model.predict({"v": states(int(np.log2(len(probabilities))))}).astype(float)
    return probabilities @ (-energies - logsumexp(-energies))


def gap_closed(model, probabilities, rows, epochs):
    """Train, and return how much of the way to the optimum the likelihood has come."""
    before, optimum = log_likelihood(model, probabilities), probabilities @ np.log(probabilities)
    optimizer = sn.Adam(sn.optim.cosine_decay(0.03, steps=epochs * rows // 64))
    model.fit({"v": samples(probabilities, rows)}, optimizer=optimizer, epochs=epochs, batch_size=64, progress=False)
    return (log_likelihood(model, probabilities) - before) / (optimum - before)


def run():
    probabilities = noisy_prototypes(10)
    for name, model in ("RBM 10-6", restricted(10, 6, steps=10)), ("Full 10-3", fully_connected(10, 3, steps=10)):
        closed = gap_closed(model, probabilities, rows=16_000, epochs=30)
        yield at_least(f"{name}: exact log likelihood, from its start (0%) to the optimum (100%)", closed, 0.95)
