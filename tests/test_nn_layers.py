"""Each layer computes what PyTorch's does, or what its paper's formulas give in NumPy."""

import itertools

import numpy as np
import pytest
import sympy as sp
import torch
from scipy.special import expit, logsumexp, softmax

import symnet.frontend as sn
from symnet import nn
from symnet.errors import ShapeError
from symnet.ir import find_nodes, ops
from tests.language_helpers import assert_close, value

RNG = np.random.default_rng(0)
n, e = sp.symbols("n e")


def random_weights(*layers):
    return {param: RNG.normal(size=param.shape) / 2 for layer in layers for param in layer.params}


def loaded(module, arrays):
    module = module.double().requires_grad_(False)
    for theirs, ours in zip(module.parameters(), arrays, strict=True):
        theirs.copy_(torch.tensor(ours))
    return module


def dense(layer, weights, x):
    return x @ weights[layer.weight].T + weights[layer.bias]


@pytest.mark.parametrize(
    ("layer", "module", "shape"),
    [
        (nn.Dense(1, 3, 2, sp.tanh), torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh()), (3,)),
        (nn.Dense(1, 3, 2, bias=False), torch.nn.Linear(3, 2, bias=False), (4, 5, 3)),
        (nn.MLP([3, 4, 2]), torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2)), (3,)),
        (nn.Conv2d(1, 2, 3, (3, 2), stride=2, padding=1), torch.nn.Conv2d(2, 3, (3, 2), 2, 1), (2, 6, 5)),
        (nn.LayerNorm(1, 5), torch.nn.LayerNorm(5), (5,)),
        (nn.LayerNorm(1, (4, 5)), torch.nn.LayerNorm((4, 5)), (3, 4, 5)),
        (nn.PReLU(1, 3, axis=1), torch.nn.PReLU(3), (2, 3, 4)),
    ],
    ids=lambda case: type(case).__name__,
)
def test_feed_forward_layers(layer, module, shape):
    x, values, weights = sn.Input("x", shape), RNG.normal(size=shape), random_weights(layer)
    expected = loaded(module, weights.values())(torch.tensor(values))
    assert_close(value(layer(x), {x: values, **weights}), expected.numpy())


def test_embedding():
    layer = nn.Embedding(1, 5, 3)
    weights = random_weights(layer)
    assert_close(value(layer([4, 0, 4]), weights), weights[layer.weight][[4, 0, 4]])


def test_names_come_from_the_layer_alone():
    x = sn.Input("x", 3)
    for _ in range(2):
        names = [node.op.name for node in find_nodes([nn.MLP([3, 4, 2])(x).node], ops.Param, ops.Label)]
        assert sorted(names) == ["W^{(1)}", "W^{(2)}", "a^{(1)}", "b^{(1)}", "b^{(2)}", "z^{(1)}", "z^{(2)}"]
    with pytest.raises(ShapeError, match=r"'first' takes shape \(..., 4\), not \(3,\)"):
        nn.Dense("first", 4, 2)(x)


@pytest.mark.parametrize(
    "layer",
    [nn.TransformerBlock(1, 4, 2, 6), nn.NeuralTuringMachine(1, 2, 2), nn.MemoryNetwork(1, 5, 3, 4), nn.MPNN(1, 2, 3)],
    ids=lambda layer: type(layer).__name__,
)
def test_the_parts_of_a_layer_have_distinct_names(layer):
    assert len({param.name for param in layer.params}) == len(layer.params) > 4


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
def test_recurrent_layers_have_pytorchs_values_and_gradients(kind):
    layer, xs, values = getattr(nn, kind)(1, 3, 4), sn.Input("xs", n, 3), RNG.normal(size=(6, 3))
    weights = random_weights(layer)
    module = loaded(getattr(torch.nn, kind)(3, 4), weights.values()).requires_grad_(True)
    expected, last = module(torch.tensor(values))
    (expected**2).sum().backward()
    (outputs, state), data = layer(xs), {xs: values, **weights}
    assert_close(value(outputs, data, {n: 6}), expected.detach().numpy())
    assert_close(value(state, data, {n: 6}), (torch.cat(last) if kind == "LSTM" else last[0]).detach().numpy())
    for ours, theirs in zip(sn.grad((outputs**2).sum(), layer.params), module.parameters(), strict=True):
        assert_close(value(ours, data, {n: 6}, prepared=True), theirs.grad.numpy(), 1e-10)


@pytest.mark.parametrize("causal", [False, True])
def test_transformer_block(causal):
    block, x, values = nn.TransformerBlock(1, 6, 2, 5, causal), sn.Input("x", n, 6), RNG.normal(size=(4, 6))
    weights, attention = random_weights(block), block.attention
    packed = [
        np.concatenate([weights[getattr(part, name)] for part in (attention.query, attention.key, attention.value)])
        for name in ("weight", "bias")
    ]
    rest = [weights[p] for part in (attention.output, block.mlp, block.norm1, block.norm2) for p in part.params]
    module = loaded(torch.nn.TransformerEncoderLayer(6, 2, 5, 0.0, "gelu", norm_first=True), packed + rest)
    expected = module(torch.tensor(values), torch.ones(4, 4, dtype=bool).triu(1) if causal else None)
    assert_close(value(block(x), {x: values, **weights}, {n: 4}), expected.numpy())


SENDERS, RECEIVERS, FEATURES = np.array([0, 1, 2, 3, 3, 0]), np.array([1, 0, 0, 0, 2, 2]), RNG.normal(size=(5, 3))
LOOPED = np.eye(5)
LOOPED[RECEIVERS, SENDERS] = 1


def on_the_graph(layer, weights, *edges):
    graph = sn.Input("x", n, 3), sn.Input("s", e, dtype=int), sn.Input("r", e, dtype=int)
    extra = {sn.Input("edges", e, 2): features for features in edges}
    data = {**dict(zip(graph, (FEATURES, SENDERS, RECEIVERS))), **extra, **weights}
    return value(layer(*graph, *extra), data, {n: 5, e: 6})


def test_gcn():
    layer, scale = nn.GCN(1, 3, 2), np.diag(LOOPED.sum(1) ** -0.5)
    weights = random_weights(layer)
    assert_close(on_the_graph(layer, weights), dense(layer, weights, scale @ LOOPED @ scale @ FEATURES))


def test_gat():
    layer = nn.GAT(1, 3, 4, heads=2, dropout=0.5)
    weights, heads = random_weights(layer), []
    for w, u, v in zip(np.split(weights[layer.weight], 2), weights[layer.sending], weights[layer.receiving]):
        h = FEATURES @ w.T
        scores = (h @ v)[:, None] + h @ u
        heads.append(softmax(np.where(LOOPED, np.maximum(scores, 0.2 * scores), -np.inf), 1) @ h)
    assert_close(on_the_graph(layer, weights), np.hstack(heads) + weights[layer.bias])


def test_mpnn():
    layer, edges, received = nn.MPNN(1, 3, 4, edge_features=2), RNG.normal(size=(6, 2)), np.zeros((5, 4))
    weights = random_weights(layer)

    def mlp(part, *inputs):
        return dense(part.layers[1], weights, np.maximum(dense(part.layers[0], weights, np.hstack(inputs)), 0))

    for s, r, edge in zip(SENDERS, RECEIVERS, edges):
        received[r] += mlp(layer.message, FEATURES[s], FEATURES[r], edge)
    assert_close(on_the_graph(layer, weights, edges), mlp(layer.update, FEATURES, received))


def test_hopfield_recalls_damaged_patterns():
    rng = np.random.default_rng(0)
    patterns, probe = rng.choice([-1, 1], (10, 200)), sn.Input("probe", 200)
    recalled = nn.Hopfield(1, 200, patterns).recall(probe, 5)
    weights = sn.initial_values(find_nodes([recalled.node], ops.Param), [recalled.node], 0)
    for pattern in patterns:
        damaged = pattern * np.where(rng.permutation(200) < 20, -1, 1)
        assert_close(value(recalled, {probe: damaged, **weights}, prepared=True), pattern)


def states(units):
    return np.array(list(itertools.product([0.0, 1.0], repeat=units)))


@pytest.mark.parametrize("kind", ["RBM", "BoltzmannMachine"])
def test_gibbs_sampling_visits_states_as_their_energy_says(kind):
    machine = nn.RBM(1, 2, 3) if kind == "RBM" else nn.BoltzmannMachine(1, 2)
    weights = {param: 2 * np.cos(np.arange(param.size) + 0.5).reshape(param.shape) for param in machine.params}
    energy = machine.free_energy if kind == "RBM" else machine.energy
    expected = softmax([-value(energy(state), weights) for state in states(2)])
    chain = value(sn.scan(lambda s, _: (machine.gibbs(s),) * 2, sn.zeros(2), length=600)[1], weights)
    assert_close(np.bincount((chain @ [2, 1]).astype(int), minlength=4) / 600, expected, 0.06)


def test_the_free_energy_sums_out_the_hidden_units():
    rbm, visible = nn.RBM(1, 4, 3), np.array([1.0, 0, 1, 1])
    weights = random_weights(rbm)
    w, b, c = weights.values()
    energies = -states(3) @ (w @ visible + c) - b @ visible
    assert_close(value(rbm.energy(visible, states(3)[5]), weights), energies[5])
    assert_close(value(rbm.free_energy(visible), weights), -logsumexp(-energies))
    sample = value(rbm.gibbs(visible, 2), weights, key=3)
    slope = value(sn.grad(rbm.contrastive_divergence(visible, 2), rbm.weight), weights, key=3, prepared=True)
    assert (sample != visible).any()
    assert_close(slope, np.outer(expit(w @ sample + c), sample) - np.outer(expit(w @ visible + c), visible))


def test_clamped_units_stay():
    machine = nn.BoltzmannMachine(1, 2, 2)
    weights = {machine.weight: np.zeros((4, 4)), machine.bias: np.full(4, 50.0)}
    assert_close(value(machine.gibbs(np.zeros(4), clamped=2), weights), [0, 0, 1, 1])
    assert_close(value(machine.contrastive_divergence(np.zeros(2)), weights), 100)


def test_neural_turing_machine():
    ntm, xs = nn.NeuralTuringMachine(1, 2, 3, units=4, slots=5, width=3), RNG.normal(size=(4, 2))
    weights = random_weights(ntm)
    cell = loaded(torch.nn.LSTMCell(5, 4), [weights[param] for param in ntm.controller.params])

    def address(head, h, memory, previous):
        key, (strength, gate), shift, sharpness = np.split(dense(head.controls, weights, h), [3, 5, 8])
        key = np.tanh(key)
        cosine = memory @ key / np.sqrt(((memory**2).sum(1) + 1e-6) * (key @ key + 1e-6))
        w = expit(gate) * softmax(np.logaddexp(0, strength) * cosine) + expit(-gate) * previous
        w = sum(share * np.roll(w, k) for k, share in zip((-1, 0, 1), softmax(shift))) ** (
            1 + np.logaddexp(0, sharpness)
        )
        return w / w.sum()

    state, memory, writing, reading, expected = None, np.zeros((5, 3)), np.eye(5)[0], np.eye(5)[0], []
    for x in xs:
        state = cell(torch.tensor(np.hstack([x, reading @ memory])), state)
        h = state[0].numpy()
        writing = address(ntm.writer, h, memory, writing)
        memory = memory * (1 - np.outer(writing, expit(dense(ntm.erase, weights, h))))
        memory = memory + np.outer(writing, np.tanh(dense(ntm.add, weights, h)))
        reading = address(ntm.reader, h, memory, reading)
        expected.append(dense(ntm.output, weights, np.hstack([h, reading @ memory])))
    assert_close(value(ntm(xs), weights), expected, 1e-9)


def test_memory_network():
    network, story, ids = (
        nn.MemoryNetwork(1, 7, 4, sentences=6, hops=2),
        sn.Input("story", n, 3, dtype=int),
        RNG.integers(7, size=(5, 3)),
    )
    weights, question = random_weights(network), np.array([6, 1, 2])
    order = 1 + 4 * np.outer(np.array([-1, 0, 1]) / 3, np.array([-3, -1, 1, 3]) / 8)
    memories = [(order * weights[w][ids]).sum(1) + weights[t][4::-1] for w, t in zip(network.words, network.ages)]
    u = (order * weights[network.words[0]][question]).sum(0)
    for keys, values in itertools.pairwise(memories):
        u = u + softmax(keys @ u) @ values
    assert_close(value(network(story, question), {story: ids, **weights}, {n: 5}), weights[network.answer.weight] @ u)


def test_runge_kutta_is_of_fourth_order_and_differentiable():
    k, times, grid = sn.Param("k"), sn.Input("times", n), np.array([0, 0.3, 0.5, 1.2])
    data, exact = {k: 1.5, times: grid}, np.outer(np.exp(-1.5 * grid**2 / 2), [1, 2])
    solutions = [nn.odeint(lambda y, t: -k * t * y, [1, 2], times, substeps) for substeps in (1, 8, 16)]
    errors = [np.abs(value(solution, data, {n: 4}) - exact).max() for solution in solutions]
    assert errors[0] < 0.01 and 14 < errors[1] / errors[2] < 19
    slope = value(sn.jacobian(solutions[2], k), data, {n: 4}, prepared=True)
    assert_close(slope, -(grid[:, None] ** 2) / 2 * exact, 1e-6)
