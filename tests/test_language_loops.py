"""`scan`, and random values in and out of loops."""

from collections import namedtuple

import numpy as np
import pytest
import scipy.stats
import sympy as sp

import symnet.frontend as sn
from symnet.errors import ShapeError, SymnetError
from symnet.ir import find_nodes, ops
from tests.language_helpers import assert_close, value

n = sp.Symbol("n")
VALUES = np.array([0.5, 1.25, -2.0, 3.5])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_carry_that_starts_as_an_integer_becomes_real_in_one_trace(reverse):
    xs, calls = sn.Input("xs", n), []

    def step(carry, x):
        total, before, count = carry
        calls.append(x)
        return (total + x, total, count + 1), before

    (total, _, count), ys = sn.scan(step, (0, 0, 0), xs, reverse=reverse)
    assert len(calls) == 1
    assert [t.node.kind for t in (total, ys, count)] == ["real", "real", "int"]
    order = slice(None, None, -1 if reverse else 1)
    assert_close(value(ys, {xs: VALUES}, {n: 4})[order], [0, 0, *np.cumsum(VALUES[order])[:2]])
    assert value(count, {xs: VALUES}, {n: 4}) == 4


def test_trees_and_plain_sympy_results():
    State = namedtuple("State", "h pair")

    def step(state, x):
        h = sp.tanh(state.h + x["a"])
        return State(h, {"last": x["b"][1], "none": None}), [sp.exp(h), 1]

    state, (ys, ones) = sn.scan(step, State(0.0, {"none": None, "last": 0}), {"a": VALUES, "b": np.eye(4)[:, 2:]})
    expected = [0.0]
    for x in VALUES:
        expected.append(np.tanh(expected[-1] + x))
    assert_close(value(ys), np.exp(expected[1:]))
    assert_close(value(ones), np.ones(4))
    assert value(state.pair["last"]) == 1 and state.pair["none"] is None


def test_an_inner_loop_follows_its_outer_carry_to_the_reals():
    def outer(total, x):
        doubled, _ = sn.scan(lambda c, _: (2 * c, None), total, length=2)
        return doubled + x, None

    assert value(sn.scan(outer, 0, VALUES)[0]) == VALUES @ [64, 16, 4, 1]


def test_a_loop_needs_no_carry_and_may_take_no_step():
    assert_close(value(sn.scan(lambda _, x: (None, x * x), None, VALUES)[1]), VALUES**2)
    assert value(sn.scan(lambda c, _: (c + 1, None), 5, length=0)[0]) == 5


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((lambda c, x: ((c[0], c[1] + sn.ones(3)), x), (0, 0), VALUES), ShapeError, r"carry\[1\].*\(\).*\(3,\)"),
        ((lambda c, x: (c[0], x), (0, 0), VALUES), ShapeError, "its step returns"),
        ((lambda c, x: c + x, 0, VALUES), SymnetError, "pair"),
        ((lambda c, x: (c, x), 0), SymnetError, "xs or a length"),
        ((lambda c, x: (c, x), 0, VALUES, 3), ShapeError, "length has 3, xs has 4"),
        ((lambda c, x: (c, x), 0, 1.0), ShapeError, "scalar"),
        ((lambda c, x: (c + x, sn.Tensor(VALUES)[c]), 0, VALUES), SymnetError, "index"),
    ],
)
def test_mistakes_in_a_loop_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        sn.scan(*arguments)


def test_draws_have_their_distributions():
    count = 20_000
    assert scipy.stats.kstest(value(sn.random.normal(1, 2, count)), scipy.stats.norm(1, 2).cdf).pvalue > 1e-3
    assert scipy.stats.kstest(value(sn.random.uniform(-1, 3, count)), "uniform", (-1, 4)).pvalue > 1e-3
    assert_close(value(sn.random.bernoulli([0, 0.3, 1], (count, 3))).mean(0), [0, 0.3, 1], 0.01)
    logits = sn.broadcast_to([np.log(0.2), -np.inf, np.log(0.8)], (count, 3))
    shares = np.bincount(value(sn.random.categorical(logits))) / count
    assert_close(shares, [0.2, 0, 0.8], 0.01)
    assert shares[1] == 0


def test_draws_are_fresh_for_each_use_step_and_key():
    def inner(_, __):
        return None, sn.random.uniform()

    draws = sn.scan(lambda _, __: sn.scan(inner, None, length=4), None, length=3)[1]
    assert len({*value(draws, key=1).flat, *value(draws, key=2).flat}) == 24
    assert value(sn.random.normal() - sn.random.normal()) != 0
    assert value(sn.random.normal()) == value(sn.random.normal())


def test_a_step_that_fails_leaves_no_loop_open():
    with pytest.raises(ZeroDivisionError):
        sn.scan(lambda c, x: 1 / 0, 0, length=2)
    assert not find_nodes([sn.random.normal().node], ops.Counter)
