"""A causal transformer learns to continue a sequence with its reverse. A second model, a loop, then generates it."""

import numpy as np

import symnet as sn
from benchmarks.families.results import at_least


class Transformer:
    def __init__(self, vocabulary, positions, width, heads, depth):
        self.words, self.places = (
            sn.nn.Embedding("word", vocabulary, width),
            sn.Param("P", positions, width, init="normal"),
        )
        self.blocks = [sn.nn.TransformerBlock(k, width, heads, 2 * width, causal=True) for k in range(1, depth + 1)]
        self.norm, self.head = sn.nn.LayerNorm("last", width), sn.nn.Dense("out", width, vocabulary)

    def __call__(self, tokens):
        """For each position, the logits of the next token."""
        h = self.words(tokens) + self.places
        for block in self.blocks:
            h = block(h)
        return self.head(self.norm(h))


def learner(network, length):
    """It sees the sequence and its reverse at once; the causal mask keeps each answer hidden."""
    prompt = sn.Input("prompt", length, dtype=int)
    tokens = sn.concat([prompt, prompt[::-1]])
    return sn.compile(sn.nn.cross_entropy(network(tokens[:-1])[length - 1 :], tokens[length:], "mean"))


def sampler(network, length, trained):
    """It sees the prompt alone, and draws one token at a time."""

    def step(tokens, t):
        drawn = sn.random.categorical(network(tokens)[t])
        return sn.where(sn.arange(2 * length - 1) == t + 1, drawn, tokens), drawn

    start = sn.pad(sn.Input("prompt", length, dtype=int), ((0, length - 1),))
    _, generated = sn.scan(step, start, sn.arange(length - 1, 2 * length - 1))
    return sn.compile(output=generated, params=trained.params)


def reversed_exactly(vocabulary, length, width, heads, depth, steps):
    """Train, and return the share of new prompts whose generated reverse is right in every token."""
    network, rng = Transformer(vocabulary, 2 * length - 1, width, heads, depth), np.random.default_rng(0)
    model = learner(network, length)
    train, test = (rng.integers(vocabulary, size=(rows, length)) for rows in (32 * steps, 1000))
    model.fit({"prompt": train}, optimizer=sn.Adam(sn.optim.cosine_decay(1e-2, steps=steps)), epochs=1, progress=False)
    generated = sampler(network, length, model).predict({"prompt": test})
    return np.mean((generated == test[:, ::-1]).all(axis=1))


def run():
    exact = reversed_exactly(vocabulary=10, length=10, width=32, heads=4, depth=2, steps=2000)
    yield at_least("Reversing 10 digits: sampled sequences that are wholly right", exact, 0.99)
