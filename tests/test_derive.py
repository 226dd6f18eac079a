"""Derivatives against finite differences, each other and PyTorch; and the form that they take."""

import numpy as np
import pytest
import sympy as sp
import torch

from symnet.autodiff import Flow, forward, gradients, linearise, prepare, pull, push
from symnet.errors import ShapeError, SymnetError
from symnet.ir import Label, Reduction, build, evaluate, find_nodes, ops, skip_labels, topological_sort
from symnet.ir.debug_info import DebugInfo
from symnet.transforms import draws
from symnet.transforms.hoisting import hoist
from tests.derive_tools import (
    data,
    define,
    element,
    f,
    gradient_values,
    matvec,
    nodes,
    param,
    part,
    random_values,
    softmax,
    total,
)
from tests.random_graphs import random_graph

d = build.derivative


def directions(graph, seed):
    rng = np.random.default_rng(seed)
    return {p: rng.normal(size=p.shape) for p in graph.params}


def difference(graph, y, direction, h=1e-6):
    above, below = (graph.evaluate([y], {p: graph.values[p] + s * v for p, v in direction.items()})[0] for s in (h, -h))
    return (above - below) / (2 * h)


def along(direction, grads):
    return sum((total(g * build.array(v)) for g, v in zip(grads, direction.values())), build.const(0))


def tangent(y, direction):
    return forward([y], {p: Flow(build.array(v), p.shape) for p, v in direction.items()})[0]


@pytest.mark.parametrize("seed", range(80))
def test_both_modes_match_differences_on_random_graphs(seed):
    graph = random_graph(seed, draws=True)
    direction = directions(graph, seed)
    loss, grads = gradients(graph.loss, graph.params)
    assert [g.shape for g in grads] == [p.shape for p in graph.params]
    slopes = [along(direction, grads), tangent(graph.loss, direction)]
    found = graph.evaluate(slopes) + graph.evaluate(hoist(slopes))
    np.testing.assert_allclose(found, difference(graph, graph.loss, direction), rtol=1e-5, atol=1e-8)
    np.testing.assert_allclose(found, found[0], rtol=1e-10, atol=1e-13)
    np.testing.assert_allclose(graph.evaluate(hoist([loss])), graph.evaluate([graph.loss]), rtol=1e-10)


@pytest.mark.parametrize("seed", range(100, 124))
def test_second_and_third_derivatives_in_every_mix_of_modes(seed):
    graph = random_graph(seed, steps=6, draws=True)
    y = graph.loss
    for order in range(3):
        direction = directions(graph, 10 * seed + order)
        backwards = seed >> order & 1
        slope = along(direction, gradients(y, graph.params)[1]) if backwards else tangent(y, direction)
        np.testing.assert_allclose(
            graph.evaluate(hoist([slope])), difference(graph, y, direction), rtol=1e-4, atol=1e-7
        )
        y = slope


@pytest.mark.parametrize("seed", range(20))
def test_pull_is_the_transpose_of_push(seed):
    graph, rng = random_graph(seed, loops=0, symbolic=False), np.random.default_rng(seed)
    rules = [(node, x, linearise(node, k)) for node in topological_sort([graph.loss]) for k, x in enumerate(node.args)]
    for node, x, maps in (rule for rule in rules if rule[2] is not None):
        u, v = rng.normal(size=x.shape), rng.normal(size=node.shape)
        flows = push(maps, Flow(build.array(u), x.shape)), pull(maps, Flow(build.array(v), node.shape))
        pushed, pulled = graph.evaluate([flow.whole() for flow in flows])
        assert (pushed.shape, pulled.shape) == (node.shape, x.shape)
        np.testing.assert_allclose(np.sum(pushed * v), np.sum(u * pulled), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("seed", range(200, 230))
def test_jacobians_match_differences(seed):
    graph = random_graph(seed, steps=6)
    x, y = graph.params[0] if graph.params else graph.inputs[0], graph.outputs[-1]
    v = np.random.default_rng(seed).normal(size=graph.values[x].shape)
    [jacobian] = graph.evaluate(hoist(prepare([d(y, x)])))
    np.testing.assert_allclose(np.tensordot(jacobian, v, v.ndim), difference(graph, y, {x: v}), rtol=1e-5, atol=1e-7)


def network(activations):
    x, y = data("x", 5), data("y", kind="int")
    a, params = x, []
    for k, activation in enumerate([*activations, None]):
        params += [param(f"W{k}", 5, 5), param(f"b{k}", 5)]
        z = define(f"z{k}", matvec(params[-2], a) + params[-1])
        a = define(f"a{k}", activation(z)) if activation else z
    return -f("log", build.gather(define("p", softmax(z)), y)), params, x, y


def labels(roots):
    return {node.legacy_attr: node.args[0] for node in find_nodes(roots, ops.Label)}


def test_a_network_matches_pytorch():
    loss, params, x, y = network([lambda z: build.where(z > 0, z, 0), lambda z: z * f("normal_cdf", z)])
    values = random_values(*params, x)
    w0, b0, w1, b1, w2, b2 = tensors = [torch.tensor(values[p], requires_grad=True) for p in params]
    logits = w2 @ torch.nn.functional.gelu(w1 @ torch.relu(w0 @ torch.tensor(values[x]) + b0) + b1) + b2
    expected = torch.autograd.grad(-torch.log_softmax(logits, 0)[3], tensors)
    for ours, theirs in zip(gradient_values(loss, params, {**values, y: 3}), expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-14)


def test_backpropagation_comes_out_in_its_textbook_form():
    loss, params, _, y = network([lambda z: build.where(z > 0, z, 0), lambda z: z * f("normal_cdf", z)])
    grads = gradients(loss, params, printable=True)[1]
    named = labels(grads)
    output, gelu, relu = (named[Label(f"z{k}", role="adjoint")] for k in (2, 1, 0))
    assert output.legacy_attr == "sub" and output.args[0].legacy_attr == Label("p")
    assert nodes([output.args[1]], "eq") == [f("eq", build.iota(5), y)]
    assert gelu.legacy_attr == "mul" and [arg.legacy_attr for arg in gelu.args] == [
        Label("a1", role="slope"),
        Label("a1", role="adjoint"),
    ]
    assert relu.legacy_attr == "where" and [arg.legacy_attr for arg in relu.args] == [
        Label("a0", role="slope"),
        Label("a0", role="adjoint"),
        0,
    ]
    assert len(nodes(grads, "contract")) == 3 + 2 + 3
    assert not find_nodes(grads, ops.Scatter, ops.ViewTranspose, ops.View)


def test_an_activation_with_a_parameter_is_factored_too():
    beta = param("beta")
    loss, params, *_ = network([lambda z: z * f("sigmoid", beta * z)])
    delta = labels(gradients(loss, [*params, beta], printable=True)[1])[Label("z0", role="adjoint")]
    assert [arg.legacy_attr for arg in delta.args] == [Label("a0", role="slope"), Label("a0", role="adjoint")]


def test_a_thousand_layers_give_a_graph_of_linear_size():
    def sizes(depth):
        h, weights = data("x", 2), [param(f"W{k}", 2, 2) for k in range(depth)]
        for k, w in enumerate(weights):
            h = h + define(f"a{k}", f("tanh", define(f"z{k}", matvec(w, h))))
        return len(topological_sort(gradients(total(h), weights)[1]))

    assert sizes(1000) <= 10.5 * sizes(100)


def test_a_long_chain_of_branches_stays_linear_and_right():
    h = x = param("x", 2)
    for k in range(300):
        h = define(f"h{k}", build.where(h > 0, h * 1.001, 0))
    [grad] = gradients(total(h), [x])[1]
    assert len(topological_sort([grad])) < 300 * 20
    np.testing.assert_allclose(evaluate([grad], {x: [1.0, -1.0]})[0], [1.001**300, 0])


def test_burgers_residual_takes_four_contractions_a_layer():
    t, x, first, second, last = data("t"), data("x"), param("w", 2, 4), param("W", 4, 4), param("v", 4)
    point = build.view_transpose(t, ((0, ()),), (2,)) + build.view_transpose(x, ((1, ()),), (2,))
    hidden = f("tanh", matvec(second, f("tanh", build.contract(point, "i", first, "ij", "j"))))
    u = build.contract(last, "i", hidden, "i", "")
    residual = d(u, t) + u * d(u, x) - d(d(u, x), x) / 100
    [prepared] = prepare([residual])
    assert sum(second in node.args for node in nodes([prepared], "contract")) == 4

    values = random_values(t, x, first, second, last)
    tt, xx, *weights = (torch.tensor(values[leaf], requires_grad=True) for leaf in values)
    uu = weights[2] @ torch.tanh(weights[1] @ torch.tanh(torch.stack([tt, xx]) @ weights[0]))
    u_t, u_x = torch.autograd.grad(uu, (tt, xx), create_graph=True)
    [u_xx] = torch.autograd.grad(u_x, xx, create_graph=True)
    expected = torch.autograd.grad((u_t + uu * u_x - u_xx / 100) ** 2, weights)
    for ours, theirs in zip(gradient_values(residual**2, [first, second, last], values), expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-14)


def test_a_hessian_is_not_unrolled():
    def hessian(n):
        x = param("x", n)
        return x, hoist(prepare([d(d(build.reduce(Reduction.LOGSUMEXP, x, [0]), x), x)]))

    (x, small), (_, large) = hessian(3), hessian(300)
    assert len(topological_sort(small)) == len(topological_sort(large)) and not find_nodes(small, ops.Scan)
    p = np.exp([1.0, 2.0, 0.5]) / np.exp([1.0, 2.0, 0.5]).sum()
    np.testing.assert_allclose(evaluate(small, {x: [1.0, 2.0, 0.5]})[0], np.diag(p) - np.outer(p, p))


def test_a_value_that_stabilising_bypasses_still_has_its_gradient():
    z, y, scale = param("z", 3), data("y", kind="int"), param("s")
    p = define("p", softmax(z))
    loss = -scale * f("log", build.gather(p, y))
    values = {z: np.log([0.2, 0.3, 0.5]), y: 1, scale: 2.0}
    by_p, by_z = gradient_values(loss, [p, z], values)
    np.testing.assert_allclose(by_p, [0, -2 / 0.3, 0])
    np.testing.assert_allclose(by_z, [0.4, -1.4, 1.0])
    nested = evaluate(prepare([d(loss, p), d(d(loss, scale), p), d(d(loss, p), p)]), values)
    np.testing.assert_allclose(nested[0], by_p)
    np.testing.assert_allclose(nested[1], by_p / 2)
    np.testing.assert_allclose(nested[2], np.diag([0, 2 / 0.3**2, 0]))


def test_derivatives_by_slices_and_by_expressions_of_each_other():
    v = data("v", 2)
    a, b = element(v, 0), element(v, 1)
    square = a * a
    y = f("sin", square) * b
    found = evaluate(prepare([d(d(y, a), b), d(d(y, square), a)]), {v: [0.7, 3.0]})
    np.testing.assert_allclose(found, [1.4 * np.cos(0.49), -3 * 1.4 * np.sin(0.49)])


def test_stop_gradient_holds_at_every_order():
    x = param("x")
    y = f("stop_gradient", x) * x**2
    assert evaluate(prepare([d(y, x), d(d(y, x), x)]), {x: 3.0}) == [18, 6]


def test_an_unused_leaf_has_a_zero_gradient():
    x, unused = param("x"), param("w", 2)
    np.testing.assert_array_equal(gradient_values(x * x, [unused], {x: 1.0})[0], [0, 0])


def test_slopes_that_are_integers_multiply_as_reals():
    w, k = param("w"), data("k", kind="int")
    [grad] = gradients(w * k * k, [w])[1]
    assert all(skip_labels(node).kind == "real" for node in topological_sort([grad]) if node.args)
    assert evaluate([grad], {w: 1.0, k: 100_000}) == [1e10]


X = data("x", 3)


@pytest.mark.parametrize(
    ("y", "x", "message"),
    [
        (total(X) * (K := data("k", kind="int")), K, "'k'.*integers"),
        (total(X), data("x", 3), "'x'.*same name"),
        (build.placeholder(sp.Symbol("t")) ** 2, build.placeholder(sp.Symbol("t", positive=True)), "'t'.*same name"),
        (total(X), part(X, 0, 2), "not computed from it"),
        (total(X), define("h", X * 2), "'h'.*not computed from it"),
        (total(X) * 2.5, build.const(2.5), "constant"),
    ],
)
def test_nothing_differentiates_silently_to_zero(y, x, message):
    with pytest.raises(SymnetError, match=message):
        prepare([d(y, x)])
    with pytest.raises(SymnetError, match=message):
        gradients(y, [x])


def test_a_loss_has_one_element():
    with pytest.raises(ShapeError, match=r"\(3,\)"):
        gradients(X, [X])


def test_a_parameter_may_share_its_name_with_a_setting():
    key = param("key")
    [grad] = gradient_values(key * draws.make_uniform(0, ()), [key], {key: 1.0, ops.PRNG_KEY: 0})
    assert 0 < grad < 1


def test_a_derivative_points_to_the_line_of_what_it_differentiates():
    x = param("x")
    y = f("sqrt", x)
    debug_info = DebugInfo(locations={y: ("model.py", 7)})
    with debug_info.activate():
        [gradient] = gradients(y, [x])[1]
    assert debug_info.locations[gradient] == ("model.py", 7)


def test_an_adjoint_is_named_only_if_it_is_the_whole_derivative():
    """1 - g becomes σ(-u), which leads one of the two uses round the name g."""
    w = param("w", 3)
    u = define("u", 2 * w)
    g = define("g", f("sigmoid", u))
    loss = total((1 - g) * w + g * f("sin", w))
    values = random_values(w)
    adjoints = [n for n in nodes(gradients(loss, [w], printable=True)[1], "named") if n.op.role == "adjoint"]
    assert "u" in [adjoint.op.name for adjoint in adjoints]
    for adjoint in adjoints:
        [whole] = gradients(loss, [{"u": u, "g": g}[adjoint.op.name]])[1]
        np.testing.assert_allclose(*evaluate([adjoint, whole], values))
