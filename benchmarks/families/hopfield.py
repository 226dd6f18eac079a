"""A Hopfield network. Its dynamics are derived: each unit takes the sign of -dE/ds."""

import numpy as np

import symnet as sn
from benchmarks.families.results import at_least


def recaller(patterns):
    network = sn.nn.Hopfield("", patterns.shape[1], patterns)
    cue = sn.Input("cue", patterns.shape[1])
    state = network.recall(cue, steps=10)
    return sn.compile(output={"state": state, "fall": network.energy(cue) - network.energy(state)})


def corrupted(patterns, flips, rng):
    """Each row with exactly that many of its bits flipped."""
    signs = np.where(np.arange(patterns.shape[1]) < flips, -1, 1)
    return patterns * rng.permuted(np.tile(signs, (len(patterns), 1)), axis=1)


def run():
    rng = np.random.default_rng(0)
    patterns = rng.choice([-1, 1], size=(10, 200))
    wanted = np.repeat(patterns, 100, axis=0)
    recalled = recaller(patterns).predict({"cue": corrupted(wanted, 20, rng)})["state"]
    exact = np.mean((recalled == wanted).all(axis=1))
    yield at_least("10 patterns of 200 bits, a tenth flipped: exact recalls of 1,000", exact, 0.99)
