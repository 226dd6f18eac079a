"""A memory network answers "where is the ball?", which takes two facts: who has it, and where that person last went.

Two training questions in three ask where a person is. They teach the second hop alone; without them, training stalls
near 45%. All test questions take two facts.
"""

import numpy as np

import symnet as sn
from benchmarks.families.results import at_least

PEOPLE, THINGS, PLACES = np.arange(0, 4), np.arange(4, 8), np.arange(8, 14)
TOOK, WENT, WHERE, IS, VOCABULARY = range(14, 19)
SENTENCES = 10


def story(rng, facts):
    """Each person takes one thing and goes somewhere, and there are two more moves. They are told in any order."""
    movers = np.concatenate([PEOPLE, rng.choice(PEOPLE, 2)])
    takings = [(person, TOOK, thing) for person, thing in zip(PEOPLE, rng.permutation(THINGS))]
    moves = [(person, WENT, place) for person, place in zip(movers, rng.choice(PLACES, len(movers)))]
    sentences = rng.permutation(takings + moves)
    holder, _, thing = takings[rng.integers(len(takings))]
    answer = [place for person, verb, place in sentences if person == holder and verb == WENT][-1]
    return sentences, (WHERE, IS, thing if facts == 2 else holder), answer


def stories(rows, facts, seed):
    rng = np.random.default_rng(seed)
    columns = zip(*(story(rng, count) for count in np.resize(facts, rows)))
    return dict(zip(("story", "question", "answer"), map(np.array, columns)))


def answerer(width=20, hops=3, seed=0):
    sentences, question = sn.Input("story", SENTENCES, 3, dtype=int), sn.Input("question", 3, dtype=int)
    logits = sn.nn.MemoryNetwork("", VOCABULARY, width, SENTENCES, hops)(sentences, question)
    return sn.compile(sn.nn.cross_entropy(logits, sn.Input("answer", dtype=int)), output=sn.argmax(logits), seed=seed)


def trained_accuracy(model, rows, epochs):
    optimizer = sn.Adam(sn.optim.cosine_decay(5e-3, steps=epochs * rows // 32))
    model.fit(stories(rows, facts=[1, 1, 2], seed=0), optimizer=optimizer, epochs=epochs, clip_norm=5, progress=False)
    test = stories(1000, facts=[2], seed=1)
    return np.mean(model.predict(test) == test["answer"])


def run():
    accuracies = [trained_accuracy(answerer(seed=seed), rows=10_000, epochs=20) for seed in range(5)]
    yield at_least("Two-fact questions, 3 hops: test accuracy, worst of 5 seeds", min(accuracies), 0.95)
