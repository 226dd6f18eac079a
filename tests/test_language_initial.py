"""Default initial values follow use, and depend only on the declaration and the seed."""

import numpy as np
import pytest
import sympy as sp

import symnet.frontend as sn
from symnet.errors import ShapeError, SymnetError
from symnet.frontend import initial_values, lift
from symnet.ir import find_nodes, ops
from tests.language_helpers import value

x, ids = sn.Input("x", 50), sn.Input("ids", 7, dtype=int)


def initial(param, expr, seed=0):
    return initial_values([param.node], [lift(expr)], seed)[param.node]


@pytest.mark.parametrize(
    ("shape", "use", "fan_in"),
    [
        ((200, 50), lambda w: w @ x, 50),
        ((50, 200), lambda w: x @ w, 50),
        ((50, 200), lambda w: sn.define("V", w.T) @ x + sn.sum(w**2), 50),
        ((10000,), lambda w: w.reshape(200, 50) @ x, 50),
        ((5, 200, 10), lambda w: sn.einsum("aob,ab->o", w, x.reshape(5, 10)), 50),
        ((300, 2, 3, 3), lambda w: sn.conv2d(x.reshape(2, 5, 5), w), 18),
        ((4, 50, 50), lambda w: sn.scan(lambda h, layer: (sp.tanh(layer @ h), None), x, w)[0], 50),
        ((200, 50), lambda w: (w * np.tri(200, 50)) @ x, 50),
        ((200, 50), lambda w: sn.sum(w * x, axis=1), 50),
        ((200, 50), lambda w: w @ sn.sum(w[ids], 0), 50),
        ((10000,), lambda w: sp.tanh(w * x[0]), 1),
        ((200, 50), lambda w: w[ids], 1),
        ((200, 50), lambda w: sn.sum((x - w) ** 2, 1), 1),
    ],
)
def test_weights_are_scaled_by_fan_in(shape, use, fan_in):
    w = sn.Param("w", *shape)
    assert initial(w, use(w)).var() == pytest.approx(1 / fan_in, rel=0.06)


@pytest.mark.parametrize(
    ("shape", "use", "expected"),
    [
        ((50,), lambda p: sn.Param("W", 3, 50) @ (x + p), 0),
        ((50,), lambda p: sn.sum(x + p) + sn.Param("decay") * (p @ p + sn.sum(p * p)), 0),
        ((2, 1, 1), lambda p: x.reshape(2, 5, 5) + p, 0),
        ((50, 1), lambda p: x[:, None] + p, 0),
        ((9,), lambda p: x[0] + p[ids], 0),
        ((50,), lambda p: sn.scan(lambda h, _: (h * x, None), p, length=3)[0], 0),
        ((50,), lambda p: x / sp.exp(p), 0),
        ((50,), lambda p: p * x + sn.Param("b", 50), 1),
        ((50,), lambda p: (x / p) ** 2 + sp.log(p), 1),
        ((), lambda p: p * x, 1),
        ((), lambda p: p + x, 1),
    ],
)
def test_biases_start_at_0_and_gains_at_1(shape, use, expected):
    p = sn.Param("p", *shape)
    assert np.array_equal(initial(p, use(p)), np.full(shape, expected))


def test_values_depend_on_the_name_and_the_seed_alone():
    first, again, other = sn.Param("W", 4, 50), sn.Param("W", 4, 50), sn.Param("V", 4, 50)
    values = initial(first, first @ x)
    both = initial_values([other.node, again.node], [(other @ x + again @ x).node], 0)
    assert np.array_equal(values, both[again.node])
    assert not np.array_equal(values, both[other.node])
    assert not np.array_equal(values, initial(first, first @ x, seed=1))


def test_a_signal_survives_a_deep_tanh_network():
    h = x
    for k in range(30):
        h = sn.tanh(sn.Param(f"W{k}", 50, 50) @ h + sn.Param(f"b{k}", 50))
    values = initial_values(find_nodes([h.node], ops.Param), [h.node], 0)
    assert 0.03 < value(h, {x: np.random.default_rng(0).normal(size=50), **values}).std() < 0.5


def test_given_initial_values():
    def made(*shape, init):
        p = sn.Param("p", *shape, init=init)
        return initial(p, p)

    source = np.array([1, 2])
    kept = sn.Param("p", init=source)
    source[0] = 9
    assert initial(kept, kept).tolist() == [1, 2]
    assert made(2, init=sp.Rational(1, 2)).tolist() == [0.5, 0.5]
    assert (made(9, init=lambda rng, shape: rng.uniform(3, 4, shape)) >= 3).all()
    assert made(100, 200, init="he").var() == pytest.approx(2 / 200, rel=0.05)
    assert made(100, 200, init="glorot").var() == pytest.approx(2 / 300, rel=0.05)
    assert made(40, 20, 3, 3, init="glorot").var() == pytest.approx(2 / (180 + 360), rel=0.05)
    q = made(3, 5, init="orthogonal")
    np.testing.assert_allclose(q @ q.T, np.eye(3), atol=1e-12)
    with pytest.raises(ShapeError, match=r"'p' has shape \(2,\), but its init has shape \(3,\)"):
        made(2, init=lambda rng, shape: np.zeros(3))


@pytest.mark.parametrize(
    "init", [np.zeros((3, 2)), np.zeros(3), np.nan, 1j, "unheard of", sp.Symbol("a"), [1, [2]]], ids=str
)
def test_a_bad_init_is_refused_at_the_declaration(init):
    with pytest.raises(SymnetError, match="'W'"):
        sn.Param("W", 2, 3, init=init)
