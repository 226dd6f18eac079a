"""The driver, and what the rules make of whole losses."""

import sys

import mpmath as mp
import numpy as np
import pytest
import sympy as sp
from scipy import special

import symnet as sn
from symnet.autodiff import Flow, gradients, reverse
from symnet.frontend import lift
from symnet.ir import Label, Reduction, build, evaluate, find_nodes, ops, skip_labels, substitute, topological_sort
from symnet.ir.debug_info import DebugInfo
from symnet.rewrite import driver, simplify, stabilise
from symnet.rewrite.rule import Rule, f
from tests.exact import exactly

Z, W, T = sn.Input("z", 4), sn.Input("w", 4), sn.Input("t", 4)
LABEL = sn.Input("y", dtype=int)
INF = np.inf
both_types = pytest.mark.parametrize("dtype", ["float64", "float32"])


def run(loss, wrt, dtype, **values):
    loss, [slope] = gradients(lift(loss), [lift(wrt)])
    leaves = {leaf: values[leaf.op.name] for leaf in find_nodes([loss, slope], ops.Input)}
    return evaluate([loss, slope], leaves, dtype=dtype)


def assert_close(found, expected, dtype):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol={"float64": 1e-12, "float32": 2e-4}[dtype], equal_nan=False)


def shifted(z):
    e = sn.exp(z - sn.max(z))
    return e / sn.sum(e)


SOFTMAXES = {
    "built in": sn.softmax,
    "ratio": lambda z: sn.exp(z) / sn.sum(sn.exp(z)),
    "reciprocal": lambda z: (1 / sn.sum(sn.exp(z), keepdims=True)) * sn.define("e", sp.exp(z)),
    "mean": lambda z: sn.exp(z) / sn.mean(sn.exp(z)) / 4,
    "dot": lambda z: sn.exp(z) / (sn.ones(4) @ sn.exp(z)),
    "shifted": shifted,
    "reshaped": lambda z: (sn.exp(z).reshape(2, 2) / sn.sum(sn.exp(z))).reshape(4),
}
each_softmax = pytest.mark.parametrize("softmax", SOFTMAXES.values(), ids=SOFTMAXES)
LOGITS = np.array([900, 899, -INF, -900])
P = special.softmax(LOGITS)


@both_types
@each_softmax
def test_cross_entropy_with_a_label(softmax, dtype):
    found = run(-sp.log(sn.define("p", softmax(Z))[LABEL]), Z, dtype, z=LOGITS, y=3)
    assert_close(found, [1800 - np.log(P[0]), P - [0, 0, 0, 1]], dtype)


@both_types
@each_softmax
@pytest.mark.parametrize("weigh", [lambda t, logs: sn.sum(t * logs), lambda t, logs: t @ logs])
def test_soft_labels_may_be_zero_where_logits_are_masked(softmax, weigh, dtype):
    t = np.array([0.25, 0.5, 0, 0])
    found = run(-weigh(T, sn.log(softmax(Z))), Z, dtype, z=LOGITS, t=t)
    assert_close(found, [-t[:2] @ np.log(P[:2]), P * t.sum() - t], dtype)


@both_types
@each_softmax
def test_entropy_with_masked_logits(softmax, dtype):
    p = sn.define("p", softmax(Z))
    entropy = special.entr(P).sum()
    assert_close(run(-sn.sum(p * sp.log(p)), Z, dtype, z=LOGITS), [entropy, special.entr(P) - P * entropy], dtype)


@both_types
@pytest.mark.parametrize("ratio", [lambda t, q: sn.log(t / q), lambda t, q: sn.log(t) - sn.log(q)])
def test_divergence_from_zero_probabilities(ratio, dtype):
    t = np.array([0.25, 0.75, 0, 0])
    found = run(sn.sum(T * ratio(T, sn.softmax(Z))), Z, dtype, z=LOGITS, t=t)
    assert_close(found, [special.rel_entr(t, P).sum(), P - t], dtype)


@both_types
def test_binary_cross_entropy_of_certain_probabilities(dtype):
    loss = -sn.sum(T * sn.log(W) + (1 - T) * sn.log(1 - W))
    assert_close(run(loss, W, dtype, w=[0, 1, 0.5, 1], t=[0, 1, 1, 1]), [np.log(2), [1, -1, -2, -1]], dtype)


@both_types
@pytest.mark.parametrize(
    "total",
    [
        lambda: sn.sum(W * sn.exp(Z)),
        lambda: W @ sn.exp(Z),
        lambda: sn.sum((W > 0) * sn.exp(Z)),
        lambda: sn.sum(sn.where(W > 0, sn.exp(Z), 0)),
        lambda: (sn.stack([T, W]) @ sn.exp(Z + sn.where(W > 0, 0, -2000)))[1],
        lambda: sn.segment_sum(sn.exp(Z), np.array([1, 1, 0, 0]), 2)[1],
    ],
)
def test_weighted_and_masked_logsumexp(total, dtype):
    found = run(sn.log(total()), Z, dtype, z=[900, 899, 2000, 0], w=[1, 1, 0, 0], t=[1, 1, 1, 1])
    assert_close(found, [np.logaddexp(900, 899), P], dtype)


@both_types
def test_softmax_masked_by_weights(dtype):
    e = W * sn.exp(Z)
    found = run((e / sn.sum(e))[0], Z, dtype, z=[900, 899, 2000, 0], w=[1, 1, 0, 0])
    assert_close(found, [P[0], P[0] * ([1, 0, 0, 0] - P)], dtype)


@both_types
@pytest.mark.parametrize("squares", [lambda z: sn.sum(z**2), lambda z: z @ z, lambda z: 4 * sn.mean(z * z)])
@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e30])
def test_norms(squares, size, dtype):
    direction = np.array([0.6, 0, -0.8, 0])
    value, slope = run(sn.sqrt(squares(Z)), Z, dtype, z=size * direction)
    assert_close([value / (size or 1), slope], [size > 0, (size > 0) * direction], dtype)


def test_a_squared_norm_has_no_root():
    [result] = stabilise([lift(sn.sqrt(sn.sum(Z**2)) ** 2)])
    assert result is stabilise([lift(sn.sum(Z**2))])[0]


@pytest.mark.parametrize("softmax", ["built in", "ratio", "shifted"])
def test_the_error_of_a_softmax_is_p_minus_one_hot(softmax):
    z = sn.define("z", sn.Param("W", 4, 4) @ Z)
    p = sn.define("p", SOFTMAXES[softmax](z))
    _, [slope] = gradients(lift(-sp.log(p[LABEL])), [lift(Z)], printable=True)
    [delta] = [skip_labels(n) for n in find_nodes([slope], ops.Label) if n.legacy_attr == Label("z", role="adjoint")]
    assert (delta.legacy_attr, delta.args[0].legacy_attr) == ("sub", Label("p"))
    assert evaluate([delta.args[1]], {lift(LABEL): 2})[0].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("pick", [lambda t: t, lambda t: t[1], lambda t: t.reshape(2, 2).T])
def test_the_error_of_a_logistic_output_is_one_function(pick):
    p, t = pick(sn.define("p", 1 / (1 + sp.exp(-Z)))), pick(T)
    _, [slope] = gradients(lift(-sn.sum(t * sn.log(p) + (1 - t) * sn.log(1 - p))), [lift(Z)])
    assert {node.legacy_attr for node in find_nodes([slope], ops.Elementwise)} == {"logistic_error"}


def test_a_constant_condition_folds_away():
    [loss] = substitute([lift(sn.nn.dropout(Z, 0.5))], {ops.IS_TRAINING: build.const(False)})
    assert simplify([loss]) == [lift(Z)]


def test_differences_are_not_expanded():
    x, y, z = (lift(t) for t in (Z, W, T))
    for node in [(x - y) + (x - z), 3 * (x - y), (x - 1) + 1e-20, (x / y) / y, f.where(x < y, z / y * x, z * x / y)]:
        assert simplify([node]) == [node]


def test_integers_do_not_take_over_real_arithmetic():
    n = lift(LABEL)
    [result] = simplify([(1.0 * n) * (n / 1) * (n + 0.0)])
    assert evaluate([result], {n: 2**30})[0] == 2.0**90


def test_the_log_holds_each_step():
    log, x = [], lift(Z)
    [result] = stabilise([f.log(1 + x * 1)], log)
    assert [(step.rule, step.before, step.after) for step in log] == [
        ("times one", x * 1, x),
        ("log1p", f.log(1 + x), result),
    ]


def test_new_nodes_point_to_the_users_line():
    node = f.log(f.exp(lift(Z) * 17) + f.exp(lift(W)) + f.exp(lift(T)))
    debug_info = DebugInfo(locations={node: ("model.py", 7)})
    with debug_info.activate():
        made = set(topological_sort(stabilise([node]))) - set(topological_sort([node]))
    assert {debug_info.locations[new] for new in made if new.args} == {("model.py", 7)}


@pytest.mark.parametrize(
    "layer",
    [
        lambda h, w: Label("h")(h + f.tanh(w * h)),
        lambda h, w: h * f.sigmoid(h) - w,
        lambda h, w: f.log(f.exp(h) + f.exp(w * h)),
        lambda h, w: h + build.view(h, ((3, (-1,)),), (4,)),
    ],
)
def test_work_is_linear_in_depth(layer):
    def calls(depth):
        h, count = lift(Z), 0
        for _ in range(depth):
            h = layer(h, lift(sn.Param("w", 4)))

        def tally(frame, event, argument):
            nonlocal count
            count += event == "call"

        sys.setprofile(tally)
        try:
            simplify([h])
        finally:
            sys.setprofile(None)
        return count

    assert calls(240) < 2.4 * calls(120)


UNARY = [
    f.exp,
    f.log,
    f.sqrt,
    f.tanh,
    f.sigmoid,
    f.softplus,
    f.abs,
    f.neg,
    f.erf,
    f.cosh,
    f.sinh,
    f.sin,
    f.expm1,
    f.exp,
]
MOVES = [
    lambda a: Label("n")(a),
    lambda a: build.transpose(build.broadcast_to(a, (2, 2)), (1, 0)),
    lambda a: build.gather(build.broadcast_to(a, (2, 2)), build.const(1)),
    lambda a: build.reshape(build.reshape(build.broadcast_to(a, (2, 2)), (4, 1)), (2, 2)),
    lambda a: build.reduce(Reduction.SUM, a, range(len(a.shape))[-1:], keepdims=True),
    lambda a: build.reduce(Reduction.SUM, a, range(len(a.shape))[:1]),
    lambda a: build.reduce(Reduction.LOGSUMEXP, a, range(len(a.shape))[-1:], keepdims=True),
    lambda a: a**2,
    lambda a: a ** sp.Rational(3, 2),
    lambda a: 1 / a,
]
BINARY = [
    *[f.add, f.sub, f.mul, f.div] * 3,
    f.max,
    f.pow,
    lambda a, b: f.where(b > sp.Rational(1, 7), a, 0),
    lambda a, b: build.contract(build.broadcast_to(a, (2, 2)), "ij", build.broadcast_to(b, (2, 2)), "jk", "ik"),
]
LEAVES = [build.placeholder(sp.Symbol(name), shape) for name, shape in [("a", ()), ("b", (2,)), ("c", (2, 2))]]


def random_formula(rng):
    pool = list(LEAVES)
    constants = [build.const(value) for value in (1, 1, -1, 2, sp.Rational(1, 2))]
    for _ in range(rng.integers(4, 10)):
        table = [UNARY, MOVES, BINARY, BINARY][rng.integers(4)]
        args = [pool[-1 - min(rng.geometric(0.5) - 1, len(pool) - 1)]]
        if table is BINARY:
            others = constants if rng.random() < 0.3 else pool
            args.insert(rng.integers(2), others[rng.integers(len(others))])
        pool.append(table[rng.integers(len(table))](*args))
    return build.reduce(Reduction.SUM, pool[-1], range(len(pool[-1].shape)))


def check_random_formula(seed):
    """Whether the formula was defined at the point that was drawn."""
    rng = np.random.default_rng(seed)
    loss = random_formula(rng)
    point = {leaf: rng.uniform(-1, 2, leaf.shape) for leaf in LEAVES}
    plain = [loss, *reverse(loss, Flow(build.const(1), ()), LEAVES)]
    stable, slopes = gradients(loss, LEAVES)
    assert stabilise(once := stabilise(plain)) == once
    if not all(np.all(np.abs(value) < 1e3) for value in evaluate(topological_sort(plain), point)):
        return False
    with mp.workdps(50):
        assert evaluate([stable], point)[0] == pytest.approx(float(exactly(loss, point)), rel=1e-9, abs=1e-11)
    for found, expected in zip(evaluate(slopes, point), evaluate(plain[1:], point)):
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9)
    return True


def test_random_formulas_keep_their_values_and_gradients():
    assert sum(map(check_random_formula, range(300))) > 150


def test_rules_that_feed_each_other_stop_with_an_equal_graph(monkeypatch):
    def grow(node):
        return f.sin(node.args[0] + 2 * sp.pi)

    monkeypatch.setitem(driver._BY_HEAD, "sin", [Rule("period", Z.node, Z.node, "always", ["sin"], grow)])
    angle = sn.Input("angle").node
    [result] = stabilise([f.sin(angle)], log := [])
    assert len(log) > 100
    assert evaluate([result], {angle: 0.5})[0] == pytest.approx(np.sin(0.5))


@pytest.mark.parametrize("dtype, spread", [("float32", 60), ("float32", 78), ("float64", 600)])
@pytest.mark.parametrize("offset", [0, -300, 300])
def test_log_of_matrix_times_exponentials_keeps_rows_with_small_terms(dtype, spread, offset):
    u = sn.Param("u", init=np.array([spread, -spread, -np.finfo(dtype).max if offset == 0 else 0]) + offset)
    model = sn.compile(sn.sum(sn.log(np.eye(3)[:2] @ sn.exp(u))), dtype=dtype)
    loss, gradients = model.value_and_grad()
    np.testing.assert_allclose([loss, *gradients[u]], [2 * offset, 1, 1, 0], atol=1e-4)
