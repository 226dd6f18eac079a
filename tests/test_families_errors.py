"""In every family, a bad index, sizes that disagree and a carry that changes shape are refused by name."""

import numpy as np
import pytest
import sympy as sp

import symnet as sn
from benchmarks.families import citations, lenet, memory, messages, ode, recurrent, transformer

GRAPH = {
    "x": np.ones((6, 5)),
    "senders": np.arange(6),
    "receivers": np.arange(6)[::-1],
    "chosen": np.array([0, 2]),
    "y": np.array([1, 0]),
}
CASES = {
    "lstm": lambda: (recurrent.classifier(sn.nn.LSTM, 4, 8, 4), recurrent.first_symbols(5, seed=0)),
    "memory": lambda: (memory.answerer(), memory.stories(5, facts=[2], seed=0)),
    "gcn": lambda: (citations.node_classifier(citations.gcn, 5, 2), GRAPH),
    "gat": lambda: (citations.node_classifier(citations.gat, 5, 2), GRAPH),
    "mpnn": lambda: (messages.counter(), messages.molecules(5, seed=0)),
    "lenet": lambda: (lenet.lenet(), {"x": np.zeros((5, 1, 28, 28)), "y": np.zeros(5, int)}),
    "transformer": lambda: (
        transformer.learner(transformer.Transformer(5, 7, 8, 2, 1), 4),
        {"prompt": np.zeros((5, 4), int)},
    ),
    "ode": lambda: (ode.rate_finder(), ode.experiments(5, noise=0.1)),
}


def with_item(data, name, position, item):
    items = list(data[name])
    items[position] = item(items[position])
    return data | {name: items}


@pytest.mark.parametrize("wrong", [-1, 99])
@pytest.mark.parametrize(
    ("family", "name", "place"),
    [
        ("lstm", "y", "row 1"),
        ("memory", "story", "row 1"),
        ("memory", "question", "row 1"),
        ("gcn", "senders", r"element \[1\]"),
        ("gcn", "chosen", r"element \[1\]"),
        ("gat", "senders", r"element \[1\]"),
        ("gat", "receivers", r"element \[1\]"),
        ("mpnn", "receivers", "row 1"),
        ("lenet", "y", "row 1"),
        ("transformer", "prompt", "row 1"),
    ],
)
def test_an_index_out_of_range_is_named_before_training(family, name, place, wrong):
    model, data = CASES[family]()
    with pytest.raises(sn.IndexRangeError, match=f"input '{name}', {place}.* has {wrong}"):
        model.fit(with_item(data, name, 1, lambda ids: np.full_like(ids, wrong)))


def test_only_the_parts_of_a_concatenation_that_index_are_checked():
    a, b, table = sn.Input("a", 2, dtype=int), sn.Input("b", 2, dtype=int), sn.Tensor([10.0, 20.0, 30.0])
    joined = sn.compile(output=table[sn.concat([a, b, sn.arange(2)])[1:]])
    assert joined.predict({a: [99, 2], b: [1, 0]}).tolist() == [30, 20, 10, 10, 20]
    with pytest.raises(sn.IndexRangeError, match=r"input 'b', element \[0\], has 3"):
        joined.predict({a: [99, 2], b: [3, 0]})
    overlapping = sn.compile(output=table[sn.pad(a, (0, 1)) + sn.pad(b, (1, 0))])
    assert overlapping.predict({a: [0, -5], b: [6, 2]}).tolist() == [10, 20, 30]
    with pytest.raises(sn.IndexRangeError, match=r"input 'a', element \[0\], has -5"):
        overlapping.predict({a: [-5, -5], b: [6, 2]})


@pytest.mark.parametrize(
    ("family", "name", "symbol"), [("gcn", "senders", "E"), ("gat", "y", "K"), ("ode", "times", "n")]
)
def test_sizes_that_disagree_are_named(family, name, symbol):
    model, data = CASES[family]()
    with pytest.raises(sn.DataError, match=f"the size {symbol} is .* input '{name}'"):
        model.fit(data | {name: data[name][1:]})


def test_sizes_that_disagree_in_one_graph_name_its_row():
    model, data = CASES["mpnn"]()
    with pytest.raises(sn.DataError, match=r"the size E is \d+ for input '\w+' in row 3"):
        model.fit(with_item(data, "bonds", 3, lambda bonds: bonds[1:]))


def test_an_empty_sequence_has_no_last_output():
    model, data = CASES["lstm"]()
    with pytest.raises(sn.IndexRangeError, match=r"index -1 .* axis of size 0.* row 3"):
        model.predict(with_item(data, "x", 3, lambda x: x[:0]))


def test_a_story_may_be_shorter_than_the_memory_but_not_longer():
    story, question = sn.Input("story", sp.Symbol("S"), 2, dtype=int), sn.Input("question", 2, dtype=int)
    model = sn.compile(sn.nn.MemoryNetwork("", 5, 4, sentences=3, hops=1)(story, question)[0])
    assert np.isfinite(model.loss({story: [[1, 2]] * 2, question: [0, 1]}))
    with pytest.raises(sn.IndexRangeError, match="T_0.* axis of size 3"):
        model.loss({story: [[1, 2]] * 4, question: [0, 1]})


XS, IDS = sn.Input("xs", 5, 4), sn.Input("ids", 4, 2, dtype=int)


def halved(z):
    return sn.nn.maxout(z, 2)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: sn.nn.RNN(1, 4, 8, halved)(XS), r"carry \('h\^{\(1\)}'\) starts with shape \(8,\).* \(4,\)"),
        (lambda: sn.nn.GRU(1, 4, 8)(XS, sn.zeros(7)), r"GRU layer '1' takes a state of shape \(8,\), not \(7,\)"),
        (lambda: sn.nn.LSTM(1, 4, 8)(XS, (sn.zeros(8), 0)), r"a state of shape \(8,\), not \(\)"),
        (lambda: sn.nn.LSTM(1, 4, 8)(XS, sn.zeros(8)), r"a pair \(h, c\)"),
        (lambda: sn.nn.odeint(lambda y, t: y[:1], XS[0], [0, 1]), r"state has shape \(4,\).* slope of shape \(1,\)"),
        (lambda: sn.nn.Hopfield("", 5).recall(XS[0]), r"the Hopfield layer takes shape \(5,\), not \(4,\)"),
        (lambda: sn.nn.RBM("", 5, 2).gibbs(XS[0]), r"the RBM layer takes shape \(5,\), not \(4,\)"),
        (lambda: sn.nn.BoltzmannMachine("", 4).gibbs(XS[0], clamped=5), "cannot clamp 5 of its 4 units"),
        (lambda: sn.nn.MemoryNetwork("", 5, 4, 3)(IDS, IDS[0]), "at most 3 sentences, not 4"),
        (lambda: sn.nn.MPNN(1, 4, 4, edge_features=2)(XS, IDS[0], IDS[1]), "fourth argument"),
    ],
)
def test_a_state_of_the_wrong_shape_is_refused_where_it_is_written(declare, message):
    with pytest.raises(sn.ShapeError, match=message):
        declare()
