"""Models, with data, that every back end must run as the kernels and the plain evaluator do."""

import numpy as np
import sympy as sp

import symnet as sn
from symnet import nn
from symnet.ir import evaluate, ops
from symnet.ir.functions.standard import mix
from symnet.ir.shapes import resolve_size
from tests.random_graphs import random_graph

n, e = sp.symbols("n e")
SIZES, ROWS = {n: 5, e: 7}, 3
RATE = sn.Param("k")


def _graph(layer, *edges):
    return layer(sn.Input("x", n, 3), sn.Input("s", e, dtype=int), sn.Input("r", e, dtype=int), *edges)


def _lenet():
    features = sn.max_pool2d(nn.Conv2d(1, 2, 3, 3, nn.relu, padding=1)(sn.Input("x", 2, 8, 6)), 2)
    return nn.Dense(3, 8, 2)(nn.Conv2d(2, 3, 4, (2, 3), nn.elu, stride=2)(features).reshape(-1))


def _transformer():
    tokens = nn.Embedding(0, 5, 4)(sn.Input("ids", n, dtype=int))
    return nn.TransformerBlock(1, 4, 2, 6, causal=True)(tokens)


def _burgers_residual():
    t, x = sn.Input("t"), sn.Input("x")
    u = nn.MLP([2, 4, 1], sp.tanh)(sn.stack([t, x]))[0]
    return sp.diff(u, t) + u * sp.diff(u, x) - 0.01 * sp.diff(u, x, 2)


def _gradient_through_a_loop():
    xs = sn.Input("xs", n, 3)
    return sn.grad(sn.sum(nn.GRU(1, 3, 2)(xs)[0] ** 2), xs)


FAMILIES = {
    "mlp": lambda: sn.softmax(nn.dropout(nn.MLP([3, 5, 4, 2], nn.gelu)(sn.Input("x", 3)), 0.5)),
    "rnn": lambda: nn.RNN(1, 3, 4)(sn.Input("xs", n, 3), reverse=True)[0],
    "lstm": lambda: nn.LSTM(1, 3, 4)(sn.Input("xs", n, 3))[1][0],
    "gru": _gradient_through_a_loop,
    "hopfield": lambda: nn.Hopfield(1, 6, np.array([[1, -1, 1, 1, -1, -1]])).recall(sn.Input("probe", 6), 3),
    "boltzmann": lambda: nn.BoltzmannMachine(1, 4).gibbs(sn.Input("state", 4), 2),
    "rbm": lambda: nn.RBM(1, 6, 3).gibbs(sn.Input("visible", 6), 2),
    "turing": lambda: nn.NeuralTuringMachine(1, 2, 3, units=4, slots=5, width=3)(sn.Input("xs", n, 2)),
    "memory": lambda: nn.MemoryNetwork(1, 5, 4, 6, 2)(sn.Input("story", n, 3, dtype=int), sn.Input("q", 3, dtype=int)),
    "gcn": lambda: _graph(nn.GCN(1, 3, 2)),
    "gat": lambda: _graph(nn.GAT(1, 3, 4, heads=2)),
    "mpnn": lambda: _graph(nn.MPNN(1, 3, 4, edge_features=2), sn.Input("edges", e, 2)),
    "lenet": _lenet,
    "transformer": _transformer,
    "ode": lambda: nn.odeint(lambda y, t: -RATE * t * y, sn.Input("y", 2), sn.Input("times", n), 2),
    "pinn": _burgers_residual,
}


def family(name, dtype="float64"):
    """The model, with a loss on its output, and a batch."""
    output, rng = sn.Tensor(FAMILIES[name]()), np.random.default_rng(0)
    model = sn.compile(sn.sum(sn.sin(output)), output=output, dtype=dtype)
    model.params = {key: rng.normal(size=value.shape) / 2 for key, value in model.params.items()}
    data = {}
    for leaf in model.declaration.inputs:
        shape = (ROWS, *(resolve_size(size, SIZES) for size in leaf.shape))
        data[leaf.op.name] = rng.integers(5, size=shape) if leaf.kind == "int" else rng.random(shape).astype(dtype)
    return model, data, SIZES


def random_case(seed, dtype="float64"):
    graph, rng = random_graph(seed, draws=True), np.random.default_rng(seed)
    params = {param.op.name: graph.values[param] for param in graph.params}
    outputs = tuple(map(sn.Tensor, graph.outputs))
    model = sn.compile(sn.Tensor(graph.loss), output=outputs, params=params, dtype=dtype)
    examples = [graph.example(rng) for _ in range(ROWS)]
    data = {
        leaf.op.name: np.array([example[leaf] for example in examples], dtype if leaf.kind == "real" else np.int64)
        for leaf in graph.inputs
    }
    return model, data | {symbol.name: size for symbol, size in graph.sizes.items()}, graph.sizes


def row_by_row(model, roots, data, sizes, key=0, group=0):
    """Derived roots by the plain evaluator in float64, one example at a time, each with its own key."""
    params, rows = {param: model.params[param] for param in model.declaration.params}, []
    for row in range(ROWS):
        inputs = {leaf: data[leaf.op.name][row] for leaf in model.declaration.inputs}
        rows.append(evaluate(roots, params | inputs | {ops.PRNG_KEY: mix(mix(key, -1 - group), row)}, sizes))
    return [np.array(values) for values in zip(*rows)]


def expected_outputs(model, data, sizes, key=0, groups=None):
    """An output that uses no input has no batch axis."""
    outputs, compiler = model.declaration.outputs, model.compiler
    shared = {param: model.params[param] for param in model.declaration.params} | {ops.PRNG_KEY: key}
    return [
        row_by_row(model, [root], data, sizes, key, group)[0]
        if compiler.binder((output,)).inputs
        else evaluate([root], shared, sizes)[0]
        for output, root, group in zip(outputs, compiler.prepared(outputs, False), groups or [0] * len(outputs))
    ]
