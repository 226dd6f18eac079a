"""Backpropagation through time, and moving work out of loops."""

import numpy as np
import pytest
import sympy as sp
import torch

from symnet.autodiff import gradients, prepare
from symnet.errors import SymnetError
from symnet.ir import Label, build, evaluate, find_nodes, ops, substitute, topological_sort
from symnet.transforms import draws
from symnet.transforms.hoisting import hoist
from tests.derive_tools import data, define, f, gradient_values, matvec, nodes, param, part, random_values, scan, total

T = sp.Symbol("T", integer=True, positive=True)


def lstm(length):
    xs, w, u, b = data("xs", length, 2), param("W", 12, 2), param("U", 12, 3), param("b", 12)

    def step(t, h, c):
        z = define("z", matvec(w, build.gather(xs, t)) + matvec(u, h) + b)
        i, forget, g, o = (part(z, 3 * k, 3) for k in range(4))
        c = f("sigmoid", forget) * c + f("sigmoid", i) * f("tanh", g)
        h = define("h", f("sigmoid", o) * f("tanh", c))
        return [h, c], h

    (_, c), hs = scan(step, [build.zeros((3,))] * 2, length)
    return total(hs**2) + total(c), xs, [w, u, b]


def in_loops(roots, name):
    return [node for node in nodes(roots, name) if node.loops]


def largest_stack(roots):
    return max(np.prod(node.shape[1:]) for node in topological_sort(roots) if node.shape[:1] == (T,))


@pytest.mark.parametrize("length", [1, 7])
def test_an_lstm_matches_pytorch(length):
    loss, xs, params = lstm(T)
    values = {**random_values(*params), xs: np.random.default_rng(1).normal(size=(length, 2))}
    layer = torch.nn.LSTM(2, 3).double()
    tensors = [layer.weight_ih_l0, layer.weight_hh_l0, layer.bias_ih_l0]
    for tensor, value in zip([*tensors, layer.bias_hh_l0], [*(values[p] for p in params), np.zeros(12)]):
        tensor.data = torch.tensor(value)
    hs, (_, c) = layer(torch.tensor(values[xs]))
    expected = torch.autograd.grad((hs**2).sum() + c.sum(), tensors)
    for ours, theirs in zip(evaluate(hoist(gradients(loss, params)[1]), values, {T: length}), expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-14)


def test_each_loop_of_an_lstm_keeps_one_contraction_and_the_reverse_one_no_costly_function():
    loss, _, params = lstm(T)
    grads = hoist(gradients(loss, params, printable=True)[1])
    first, second = (node.legacy_attr for node in find_nodes(grads, ops.Scan))
    assert (first.reverse, second.reverse) == (False, True)
    assert [node.loops for node in in_loops(grads, "contract")] == [{first}, {second}]
    assert {node.legacy_attr for node in find_nodes(grads, ops.Elementwise) if second in node.loops} == {"add", "mul"}
    assert [
        node.args[1].legacy_attr for node in find_nodes(grads, ops.Stack) if node.args[0].legacy_attr is second
    ] == [Label("z", role="adjoint")]
    assert largest_stack(grads) == 12


def test_the_graph_does_not_grow_with_the_steps():
    sizes = [len(topological_sort(hoist(gradients(loss, params)[1]))) for loss, _, params in (lstm(10), lstm(10_000))]
    assert sizes[0] == sizes[1]


def test_weights_that_change_each_step_are_never_stacked():
    xs, w, first = data("xs", T, 4), param("W", 4, 4), param("h", 4)

    def step(t, h):
        gated = define("G", f("tanh", w * build.gather(xs, t)))
        return [f("tanh", matvec(gated, h) + matvec(gated, build.gather(xs, t)))], h

    loss = total(scan(step, [first], T)[0][0])
    grads = hoist(gradients(loss, [w])[1])
    assert largest_stack(grads) == 4
    values = {**random_values(w, first), xs: np.random.default_rng(0).normal(size=(3, 4))}
    above, below = (evaluate([loss], {**values, w: values[w] + h}, {T: 3})[0] for h in (1e-6, -1e-6))
    np.testing.assert_allclose(evaluate(grads, values, {T: 3})[0].sum(), (above - below) / 2e-6, rtol=1e-6)


def test_an_embedding_read_in_a_loop_gets_one_scatter_outside_it():
    ids, table = data("ids", T, kind="int"), param("E", 50, 2)
    [h], _ = scan(lambda t, h: ([h / 2 + build.gather(table, build.gather(ids, t))], h), [build.zeros((2,))], T)
    grads = hoist(gradients(total(h), [table])[1])
    assert not in_loops(grads, "scatter") and largest_stack(grads) == 2
    [grad] = evaluate(grads, {ids: [7, 3, 7], table: np.zeros((50, 2))}, {T: 3})
    assert (grad[7, 0], grad[3, 1], grad.sum()) == (1.25, 0.5, 3.5)


def test_the_reverse_loop_sees_the_same_noise():
    x = param("x", 3)
    [h], _ = scan(lambda t, h: ([h * draws.make_uniform(0, (3,), [t])], h), [x], 4)
    loss, [grad] = gradients(total(h), [x])
    value, slope = evaluate(hoist([h, grad]), {x: np.ones(3), ops.PRNG_KEY: 5})
    np.testing.assert_allclose(slope, value)


def test_a_loop_with_no_carries_becomes_no_loop_and_keeps_its_noise():
    xs, w = data("xs", 5, 2), param("W", 3, 2)
    _, ys = scan(lambda t: ([], f("tanh", matvec(w, build.gather(xs, t))) * draws.make_uniform(0, (3,), [t])), [], 5)
    values = {**random_values(xs, w), ops.PRNG_KEY: 1}
    assert not find_nodes(hoist([ys]), ops.Scan)
    np.testing.assert_allclose(evaluate(hoist([ys]), values), evaluate([ys], values))


def test_unused_carries_go():
    x = param("x")
    finals, _ = scan(lambda t, a, b, c: ([a + b, b * c, c + 1], a), [x, x, x], 3)
    [kept] = hoist([finals[1]])
    assert len(ops.get_carry_pairs(kept.args[0])) == 2
    assert evaluate([kept], {x: 2.0}) == [2 * 2 * 3 * 4]


def test_two_versions_of_one_loop_get_a_loop_each():
    x, a, b = param("x"), param("a"), param("b")
    [y], _ = scan(lambda t, h: ([scan(lambda s, g: ([g * a + h], g), [h], 2)[0][0]], h), [x], 2)
    both = hoist([y, *substitute([y], {a: b})])
    assert len({node.legacy_attr for node in find_nodes(both, ops.Scan)}) == len(find_nodes(both, ops.Scan)) == 4
    assert evaluate(both, {x: 1.0, a: 1.0, b: 2.0}) == [9, 49]


def test_a_step_may_differentiate_by_its_carry():
    x, k = param("x", 2), param("k")
    [h], _ = scan(lambda t, h: ([h - build.derivative(k * total(h**2) / 2, h)], h), [x], 3)
    by_x, by_k = gradient_values(total(h), [x, k], {x: [1.0, 2.0], k: 0.25})
    np.testing.assert_allclose([*by_x, by_k], [0.75**3, 0.75**3, -3 * 3 * 0.75**2])


def test_the_gradient_by_a_value_of_the_body_has_a_row_for_each_step():
    x, names = param("x"), []

    def step(t, h):
        names.append(define("h", 2 * h))
        return names, h

    [last], _ = scan(step, [x], 3)
    np.testing.assert_array_equal(gradient_values(last, names, {x: 1.0})[0], [4, 2, 1])
    with pytest.raises(SymnetError, match="outside the loop"):
        prepare([build.derivative(last, names[0])])


def test_a_loop_of_no_steps_passes_its_adjoint_through():
    x, w = param("x", 2), param("W", 2, 2)
    [h], _ = scan(lambda t, h: ([f("tanh", matvec(w, h))], h), [x], 0)
    by_x, by_w = gradient_values(total(h), [x, w], random_values(x, w))
    assert by_x.tolist() == [1, 1] and not by_w.any()
