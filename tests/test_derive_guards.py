"""A branch that is not taken gives no NaN, in either mode; and ties share equally."""

import numpy as np
import pytest
import sympy as sp

from symnet.autodiff import Flow, forward, gradients
from symnet.ir import Reduction, build, evaluate
from tests.derive_tools import data, define, element, f, matvec, nodes, param, part, scan, softmax, total

where, INF = build.where, np.inf
X = param("x", 4)
AT = [4.0, 0.0, -1.0, 1.0]


def root(x):
    return f("sqrt", x)


def indices(*values):
    return build.array(np.array(values))


def square(x):
    return build.reshape(x, (2, 2))


def masked_loop(x):
    roots = root(x)
    return scan(lambda t, s: ([s + where(build.gather(x, t) > 0, build.gather(roots, t), 0)], s), [element(x, 0)], 4)


CASES = {
    "where": (where(X > 0, root(X), 3 * X), AT, [0.25, 3, 3, 0.5]),
    "names": (where(X > 0, define("b", 2 * define("a", root(X))), 0), AT, [0.5, 0, 0, 1]),
    "reshape": (where(square(X) > 0, square(root(X)), 0), AT, [0.25, 0, 0, 0.5]),
    "transpose": (
        where(build.transpose(square(X), [1, 0]) > 0, build.transpose(root(square(X)), [1, 0]), 0),
        AT,
        [0.25, 0, 0, 0.5],
    ),
    "shared": (
        where(X > 0, (log := define("l", f("log", X))) ** 2, 0) + where(X > 2, log, X),
        AT,
        [np.log(2) + 0.25, 1, 1, 1],
    ),
    "nested": (where(X > 0, where(X > 2, f("log", X - 2), root(X)), -X), AT, [0.5, -1, -1, 0.5]),
    "inside": (root(define("r", f("max", X, 0))), [4.0, -3.0, -1.0, 1.0], [0.25, 0, 0, 0.5]),
    "outside": (f("max", define("r", root(X)), 0.5), [4.0, 0.0, 0.0, 1.0], [0.25, 0, 0, 0.5]),
    "overflow": (where(X < 5, f("exp", X), X), [900.0, 0.0, 0.0, 6.0], [1, 1, 1, 1]),
    "slice": (part(root(X), 3, 1), AT, [0, 0, 0, 0.5]),
    "two slices": (element(root(X), 0) * element(root(X), 3), AT, [0.25, 0, 0, 1]),
    "slice in a branch": (where(part(X, 0, 3) > 0, part(root(X), 0, 3), 0), AT, [0.25, 0, 0, 0]),
    "gather": (build.gather(root(X), indices(0, 3, 0)), AT, [0.5, 0, 0, 0.5]),
    "gather rows": (build.gather(root(square(X)), indices(0)), [4.0, 1.0, -1.0, 0.0], [0.25, 0.5, 0, 0]),
    "label": (build.gather(root(X), f("int", element(X, 1))), AT, [0.25, 0, 0, 0]),
    "padding": (root(build.view_transpose(part(X, 0, 1), ((1, (1,)),), (3,))), AT, [0.25, 0, 0, 0]),
    "norm": (where(total(X**2) > 0, X / root(total(X**2)), X), [0.0] * 4, [1, 1, 1, 1]),
    "broadcast": (where(X > 5, X * root(element(X, 1)), X), AT, [1, 1, 1, 1]),
    "max": (build.reduce(Reduction.MAX, root(X), [0]), [4.0, 0.0, 4.0, 1.0], [0.125, 0, 0.125, 0]),
    "tie": (f("max", X, 1), AT, [1, 0, 0, 0.5]),
    "segment max": (
        f("max", build.scatter(Reduction.MAX, root(X), [indices(0, 0, 0, 2)], (3,)), 0),
        [4.0, 0.0, 4.0, 1.0],
        [0.125, 0, 0.125, 0.5],
    ),
    "masked logits": (build.reduce(Reduction.LOGSUMEXP, X, [0]), [1.0, -INF, 1.0, -INF], [0.5, 0, 0.5, 0]),
    "masked row": (
        build.reduce(Reduction.LOGSUMEXP, build.reduce(Reduction.LOGSUMEXP, square(X), [1]), [0]),
        [1.0, 1.0, -INF, -INF],
        [0.5, 0.5, 0, 0],
    ),
    "all masked": (build.reduce(Reduction.LOGSUMEXP, where(X > 9, X, -sp.oo), [0]), AT, [0, 0, 0, 0]),
    "in a loop": (masked_loop(X)[0][0], AT, [1.25, 0, 0, 0.5]),
    "round a loop": (
        where(X > 0, scan(lambda t, h: ([root(h)], h), [X], 2)[0][0], 0),
        [16.0, 0, -1, 1],
        [1 / 32, 0, 0, 0.25],
    ),
    "across steps": (
        scan(lambda t, h: ([root(h) - 2], where(h > 0, h, 0)), [X], 2)[1],
        [16.0, 0.0, -1.0, 1.0],
        [1.125, 0, 0, 1],
    ),
    "unused carry": (scan(lambda t, h, s: ([2 * h, s + root(h)], h), [X, X], 2)[0][0], AT, [4, 4, 4, 4]),
}


@pytest.mark.parametrize("case", CASES)
def test_reverse(case):
    y, at, expected = CASES[case]
    np.testing.assert_allclose(evaluate(gradients(total(y), [X])[1], {X: at})[0], expected)


@pytest.mark.parametrize("case", CASES)
def test_forward(case):
    y, at, expected = CASES[case]
    direction = np.array([1.0, 10.0, 100.0, 1000.0])
    slope = forward([total(y)], {X: Flow(build.array(direction), X.shape)})
    np.testing.assert_allclose(evaluate(slope, {X: at})[0], direction @ expected)


def test_a_guard_holds_in_the_second_derivative():
    [slope] = gradients(total(where(X > 0, X * root(X), X * X)), [X])[1]
    np.testing.assert_allclose(evaluate(gradients(total(slope), [X])[1], {X: AT})[0], [0.375, 2, 2, 0.75])


def test_an_infinite_slope_on_the_branch_that_is_taken_is_not_hidden():
    [slope] = evaluate(gradients(total(where(X >= 0, root(X), 0)), [X])[1], {X: AT})
    np.testing.assert_array_equal(slope, [0.25, INF, 0, 0.5])


def test_no_guard_where_it_is_provably_idle():
    w, x = param("W", 4, 4), data("x", 4)
    z = matvec(w, x)
    for y in (part(f("tanh", z), 0, 2), part(softmax(z), 0, 2), part(f("exp", z), 0, 2) * part(f("exp", z), 2, 2)):
        assert not nodes(gradients(total(y), [w])[1], "where")


def scaled_by_degree(extra):
    degree = build.scatter(Reduction.SUM, build.broadcast_to(build.const(1), (2,)), [data("ids", 2, kind="int")], (4,))
    return total(build.gather(X * (1 / root(degree + extra)), indices(0)))


def test_a_count_that_cannot_be_zero_needs_no_guard():
    assert not nodes(gradients(scaled_by_degree(1), [X])[1], "where")


@pytest.mark.parametrize("extra", [0, -1])
def test_a_count_that_can_be_zero_keeps_its_guard(extra):
    loss = scaled_by_degree(extra)
    [found] = evaluate(gradients(loss, [X])[1], {X: np.array(AT), nodes([loss], "input")[0]: np.array([0, 0])})
    np.testing.assert_allclose(found, [(2 + extra) ** -0.5, 0, 0, 0])


@pytest.mark.parametrize("make", [param, data])
@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_a_logsumexp_of_nothing_but_masked_logits_has_no_slope(make, shape):
    logits = make("u", *shape)
    loss = total(f("exp", build.reduce(Reduction.LOGSUMEXP, logits, [len(shape) - 1])))
    value, [slope] = gradients(loss, [logits])
    found = evaluate([value, slope], {logits: np.full(shape, -INF)})
    assert found[0] == 0
    np.testing.assert_array_equal(found[1], np.zeros(shape))


def test_only_an_independent_zero_hides_an_infinite_slope():
    x, y = param("x"), param("y")
    assert evaluate(gradients(y * root(x), [x])[1], {x: 0, y: 0})[0] == 0
    assert evaluate(gradients(y * root(x), [x])[1], {x: 0, y: 1})[0] == INF
    assert evaluate(gradients(f("sin", root(x)) * root(x), [x])[1], {x: 0})[0] != 0  # It is 1.
