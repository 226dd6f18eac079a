"""A neural Turing machine learns to copy: it reads some words of bits, then a mark, and writes the words back."""

import numpy as np
import sympy as sp

import symnet as sn
from benchmarks.families.results import under


def copier(bits, units, slots, width, seed=0):
    length = sp.Symbol("n")
    words = sn.Input("words", length, bits)
    tape = sn.concat([sn.pad(words, ((0, 0), (0, 1))), sn.one_hot(bits, bits + 1)[None], sn.zeros((length, bits + 1))])
    logits = sn.nn.NeuralTuringMachine("", bits + 1, bits, units, slots, width)(tape)[length + 1 :]
    return sn.compile(sn.nn.binary_cross_entropy(logits, words, "mean"), output=logits > 0, seed=seed)


def batches(count, rows, lengths, bits, seed):
    """Chunks of data. The rows of one chunk are equally long, so that they share vectors."""
    rng = np.random.default_rng(seed)
    return [{"words": rng.integers(2, size=(rows, rng.choice(lengths), bits))} for _ in range(count)]


def bit_errors(model, lengths, bits):
    tests = [chunk for length in lengths for chunk in batches(1, 64, [length], bits, seed=[1, length])]
    return np.concatenate([(model.predict(chunk) != chunk["words"]).ravel() for chunk in tests]).mean()


def train(model, lengths, bits, steps, lr):
    optimizer = sn.Adam(sn.optim.cosine_decay(lr, steps=steps))
    data = batches(steps, 32, lengths, bits, seed=0)
    model.fit(data, optimizer=optimizer, epochs=1, batch_size=32, clip_norm=1, progress=False)


def run():
    model, lengths = copier(bits=8, units=64, slots=32, width=12), range(1, 11)
    train(model, lengths, bits=8, steps=3000, lr=1e-2)
    yield under("Copying 1 to 10 words of 8 bits: bit errors", bit_errors(model, lengths, 8), 0.01, ".2%")
