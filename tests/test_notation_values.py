"""The printed formulas, read as a mathematician would read them, have the values of the graph."""

import itertools
from functools import cache, reduce

import numpy as np
import pytest
import scipy.special
import sympy as sp

import symnet as sn
from symnet import nn
from symnet.autodiff import gradients, prepare
from symnet.frontend import lift
from symnet.ir import evaluate, find_nodes, ops
from symnet.printing import Derivation, forms
from symnet.printing.writer import LARGEST_LITERAL
from tests.random_graphs import random_graph


def derive(loss, *outputs):
    """The derivation, and the graph of each parameter's gradient."""
    declared = [lift(sn.sum(loss)), *map(lift, outputs)]
    params = find_nodes(declared, ops.Param)
    prepared, results = gradients(declared[0], params, printable=True)
    found = dict(zip(params, results))
    return Derivation(prepared, found, prepare(declared[1:], printable=True), declared), found


def mlp(activation=sp.tanh, sizes=(5, 4, 3), name=sn.define):
    a, y = sn.Input("x", sizes[0]), sn.Input("y", dtype=int)
    for k, (inputs, units) in enumerate(itertools.pairwise(sizes), 1):
        W, b = sn.Param(f"W^{{({k})}}", units, inputs), sn.Param(f"b^{{({k})}}", units)
        z = name(f"z^{{({k})}}", W @ a + b)
        a = name(f"a^{{({k})}}", activation(z))
    return -sp.log(name("p", sn.softmax(z))[y])


def anonymous(name, value):
    return sn.Tensor(value)


def logistic_regression():
    x, y = sn.Input("x", 4), sn.Input("y")
    z = sn.define("z", sn.Param("w", 4) @ x + sn.Param("b"))
    p = sn.define(r"\hat{y}", 1 / (1 + sp.exp(-z)))
    return -y * sp.log(p) - (1 - y) * sp.log(1 - p)


def curve():
    t, y = sn.Input("t"), sn.Input("y")
    a, k, c, mu, sigma = map(sn.Param, ["a", "k", "c", "mu", "sigma"])
    return (a * sp.exp(-k * t) + c * sp.exp(-((t - mu) ** 2) / (2 * sigma**2)) - y) ** 2


def regression():
    return nn.squared_error(nn.MLP([3, 4, 1], nn.tanh)(sn.Input("x", 3)), sn.Input("y", 1))


def rnn():
    x, y = sn.Input("x", 6, 3), sn.Input("y", 6, dtype=int)
    W, U, V, b = sn.Param("W", 4, 4), sn.Param("U", 4, 3), sn.Param("V", 5, 4), sn.Param("b", 4)

    def step(h, item):
        h = sn.define("h", sp.tanh(sn.define("z", W @ h + U @ item[0] + b)))
        return h, -sp.log(sn.define("p", sn.softmax(sn.define("o", V @ h)))[item[1]])

    return sn.sum(sn.scan(step, sn.zeros(4), (x, y))[1])


def recurrent(cell, reverse=False):
    states, _ = cell(1, 3, 4)(sn.Input("x", 6, 3), reverse=reverse)
    return nn.cross_entropy(nn.Dense(2, 4, 5)(states[0 if reverse else -1]), sn.Input("y", dtype=int))


def nested_loops():
    W, x = sn.Param("W", 3, 3), sn.Input("x", 4, 3)

    def outer(h, row):
        return sn.scan(lambda s, _: (sn.tanh(W @ s + row), None), h, length=2)[0], None

    return sn.sum(sn.scan(outer, sn.Param("h_0", 3), x)[0] ** 2)


def swapped_carries():
    a, b = sn.scan(lambda c, _: ((c[1], c[0] * c[1]), None), (sn.Param("a"), sn.Param("b")), length=4)[0]
    return a + b**2


def convolution(stride=1, padding=0):
    x = sn.Input("x", 2, 7, 7)
    a = sn.define("a", nn.relu(sn.define("z", sn.conv2d(x, sn.Param("K", 3, 2, 2, 2)))))
    m = sn.define("m", sn.max_pool2d(a, 2))
    c = sn.define("c", sn.conv2d(m, sn.Param("F", 2, 3, 2, 2), stride, padding)).reshape(-1)
    return nn.cross_entropy(sn.define("o", sn.Param("W", 3, c.shape[0]) @ c), sn.Input("y", dtype=int))


def attention():
    X = sn.Input("X", 5, 4)
    Q, K, V = (sn.define(name, X @ sn.Param(f"W_{name}", 4, 3)) for name in "QKV")
    A = sn.define("A", sn.softmax(sn.define("S", Q @ K.T / sp.sqrt(3))))
    return sn.sum((sn.define("O", A @ V) - sn.Input("Y", 5, 3)) ** 2)


def transformer():
    x = nn.Embedding(0, 7, 4)(sn.Input("ids", 3, dtype=int))
    return nn.cross_entropy(nn.TransformerBlock(1, 4, 2, 6, causal=True)(x), sn.Input("y", 3, dtype=int))


def graph_network(layer):
    edges = sn.Input("s", 7, dtype=int), sn.Input("r", 7, dtype=int)
    hidden = sn.tanh(layer(1, 3, 4)(sn.Input("X", 5, 3), *edges))
    return nn.cross_entropy(layer(2, 4, 2)(hidden, *edges), sn.Input("y", 5, dtype=int))


def pinn():
    x, t = sn.Input("x"), sn.Input("t")
    z = sn.define("z", sn.Param("W", 4, 2) @ sn.stack([x, t]) + sn.Param("b", 4))
    u = sn.define("u", sn.Param("v", 4) @ sn.define("a", sp.tanh(z)))
    return sn.define("r", sp.diff(u, t) + u * sp.diff(u, x) - sp.diff(u, x, 2) / 100) ** 2


def rearranged():
    A, B, v = sn.Param("A", 4, 6), sn.Param("B", 2, 3, 4), sn.Param("v", 6)
    joined = sn.concat([A[1:3, ::2], B[:, :, 0] ** 2, v[::-1].reshape(2, 3)], axis=1)
    mixed = sn.einsum("abc,cd->dba", B, A).reshape(4, 9)
    table = sn.Tensor(np.arange(9.0) / 9)
    return sn.sum(sn.sin(mixed @ joined.T)) + sn.max(mixed * table) + sn.sum(sn.pad(A, 1) ** 3) + A[2, 3] * v[-1]


def branches():
    z = sn.Param("W", 4, 3) @ sn.Input("x", 3)
    cases = sp.Piecewise((z**2, z < -1), (sp.sin(z), z < 0.5), (sp.exp(-z), True))
    return nn.huber(cases, sn.Input("y", 4)) + nn.l1(z) + sn.logsumexp(z) + sn.one_hot(sn.argmax(z), 4) @ z


def channel_prelu():
    z = sn.define("z", sn.conv2d(sn.Input("x", 2, 4, 4), sn.Param("K", 3, 2, 2, 2)))
    return nn.l2(sn.define("a", nn.prelu(z, sn.Param("alpha", 3))))


PRELUS = ("prelu", "grouped prelu", "channel prelu")
ACTIVATIONS = (
    "logistic tanh hard_logistic hard_tanh relu leaky_relu elu softplus swish gelu gelu_tanh gelu_sigmoid mish"
)
MODELS = {
    **{name: lambda name=name: mlp(getattr(nn, name), (5, 4, 4, 3)) for name in ACTIVATIONS.split()},
    "prelu": lambda: mlp(lambda z: nn.prelu(z, sn.Param(f"alpha_{z.shape[0]}", z.shape[0]))),
    "grouped prelu": lambda: mlp(lambda z: nn.prelu(z, sn.Param(f"alpha_{z.shape[0]}", 2)), (5, 6, 4)),
    "channel prelu": channel_prelu,
    "clip": lambda: mlp(lambda z: sp.Max(0, sp.Min(1, z + sp.S.Half))),
    "maximum": lambda: mlp(lambda z: sp.Max(z, z / 10) + sp.Min(z, 0) ** 2),
    "maxout": lambda: nn.l2(sn.define("a", nn.maxout(sn.define("z", sn.Param("W", 6, 2) @ sn.Input("x", 2)), 2))),
    "unnamed": lambda: mlp(lambda z: 1 / (1 + sp.exp(-z)), (5, 4, 4, 4, 3), anonymous),
    "namesakes": lambda: mlp(nn.gelu, (4, 4, 4, 4), lambda name, value: sn.define(name[0], value)),
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU, reverse=True),
    "strided": lambda: convolution(2, 1),
    "gcn": lambda: graph_network(nn.GCN),
    "gat": lambda: graph_network(nn.GAT),
    **{f.__name__: f for f in (logistic_regression, curve, regression, rnn, nested_loops, swapped_carries)},
    **{f.__name__: f for f in (convolution, attention, transformer, pinn, rearranged, branches)},
}

OPERATIONS = {
    **{"abs": np.abs, "floor": np.floor, "ceil": np.ceil, "mod": np.mod, "norm": np.linalg.norm},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.isclose, "ne": np.not_equal, "and": np.logical_and, "or": np.logical_or, "not": np.logical_not},
    "between": lambda low, x, high: low <= x < high,
    "indicator": lambda test: np.asarray(test, float),
    "step": lambda high, low: np.heaviside(high - low, 0.5),
    "step_down": lambda high, low: np.heaviside(high - low, 0.5),
    "inside": lambda low, x, high: (low < x) & (x < high),
    "ones": lambda n: np.ones((int(n), 1)),
    "onehot": lambda k, n: np.eye(int(n))[:, [int(k)]],
    "slice": lambda start, stop: slice(int(start), int(stop)),
    "everything": lambda: slice(None),
}
CALLS = {
    **{
        name: getattr(np, name)
        for name in ("exp", "log", "tanh", "sin", "cos", "sign", "arctan", "arcsinh", "sinh", "cosh")
    },
    **{"max": np.maximum, "min": np.minimum, "erf": scipy.special.erf, "erfc": scipy.special.erfc},
    "softmax": scipy.special.softmax,
    "softmax_rows": lambda x: scipy.special.softmax(x, axis=1),
    "flatten": lambda x: x.reshape(-1, 1),
    "stopgrad": lambda x: x,
}


def on_the_page(array, keep=False):
    """A vector is a column, unless it is a whole matrix of one row. One element is a scalar."""
    array = np.asarray(array)
    if array.size == 1:
        return array.reshape(())
    array = array if keep and array.ndim == 2 else array.squeeze()
    return array[:, None] if array.ndim == 1 else array


class Reader:
    """Evaluates equations by the rules of matrix and index notation, with no broadcasting but of scalars."""

    def __init__(self, equations, shapes, known):
        self.shapes, self.known, self.lines, self.functions = shapes, known, {}, {}
        self.array = cache(self.array)
        for left, right in (equation.args for equation in equations):
            subject, *indices = left.args if isinstance(left, forms.Element) else [left]
            if isinstance(subject, forms.Call):
                self.functions[subject.args[0]] = subject.args[1 + isinstance(subject, forms.Applied) :], right
            elif not isinstance(subject, forms.Partial):
                self.lines.setdefault(subject, []).append((indices, right))

    def array(self, name, steps):
        if name in self.known:
            return self.known[name]
        for indices, right in self.lines[name]:  # An initial value comes before its recurrence.
            if all(not index.is_number or index == step for index, step in zip(indices, steps)):
                return self.build(self.shapes[name][1], indices[len(steps) :], right, dict(zip(indices, steps)))

    def build(self, shape, indices, right, bound):
        result = np.empty([size for size in shape if size != 1])
        for position in np.ndindex(result.shape[: len(indices)]):
            value = self.read(right, bound | dict(zip(indices, position)))
            expected = on_the_page(result[position] if indices else result.reshape(shape), keep=not indices).shape
            assert np.shape(value) == expected or (not np.ndim(value) and value in (0, -np.inf))  # An empty sum.
            result[position] = np.squeeze(value)
        return result.reshape(shape)

    def element(self, subject, indices, bound):
        entries = [e if isinstance(e, slice) else int(e) for e in (self.read(index, bound) for index in indices)]
        steps = self.shapes[subject][0] if subject in self.shapes and subject not in bound else 0
        if subject in self.shapes and subject not in bound:
            array = self.array(subject, tuple(entries[:steps]))
        else:
            array = self.read(subject, bound)
        entries = entries[steps:]
        assert all(isinstance(entry, slice) or entry >= 0 for entry in entries)
        part = np.squeeze(array)[tuple(entries)]
        if np.ndim(array) == 2 and all(isinstance(entry, slice) for entry in entries):
            return on_the_page(part.reshape(1, -1) if array.shape[0] == 1 else part, keep=True)
        return on_the_page(part)

    def read(self, x, bound):
        if x.is_Symbol:
            return bound[x] if x in bound else self.element(x, [], bound)
        if x.is_number:
            return float(x)
        if isinstance(x, forms.Element):
            return self.element(x.args[0], x.args[1:], bound)
        if isinstance(x, forms.Big):
            return self.big(*x.args, bound)
        if isinstance(x, forms.Cases):
            test = self.read(x.args[1], bound)
            rest = forms.Cases(*x.args[2:]) if len(x.args) > 3 else x.args[2]
            if not np.ndim(test):
                return self.read(x.args[0] if test else rest, bound)
            return alike(np.where, test, self.read(x.args[0], bound), self.read(rest, bound))
        if isinstance(x, forms.Blocks):
            rows = [[np.atleast_2d(self.read(block, bound)) for block in row] for row in x.args]
            return on_the_page(np.block(rows), keep=True)
        if isinstance(x, forms.Call):
            return self.call(x.args[0], [self.read(a, bound) for a in x.args[1 + isinstance(x, forms.Applied) :]])
        if isinstance(x, forms.Operation):
            return alike(OPERATIONS[x.key], *(self.read(arg, bound) for arg in x.args[1:]))
        if isinstance(x, forms.Partial):
            return self.known[x]
        operands = [self.read(arg, bound) for arg in x.args]
        if isinstance(x, forms.Times | sp.Mul):
            return reduce(lambda a, b: on_the_page(a @ b, True) if np.ndim(a) and np.ndim(b) else a * b, operands)
        simple = {
            forms.Minus: np.negative,
            forms.Over: np.divide,
            forms.Power: np.power,
            forms.Transposed: np.transpose,
        }
        simple |= {forms.UnitVector: OPERATIONS["onehot"], forms.Hadamard: lambda *a: reduce(np.multiply, a)}
        return alike(simple[type(x)] if not isinstance(x, forms.Plus | sp.Add) else lambda *a: sum(a), *operands)

    def call(self, name, operands):
        if str(name).replace("′", "") != str(name):
            f = next(f for f in self.functions if str(f) == str(name).replace("′", ""))
            z, *rest = operands
            return (self.call(f, [z + 1e-6, *rest]) - self.call(f, [z - 1e-6, *rest])) / 2e-6
        if name in self.functions:
            variables, right = self.functions[name]
            return alike(np.vectorize(lambda *x: self.read(right, dict(zip(variables, x))), otypes=[float]), *operands)
        return alike(CALLS[str(name)], *operands)

    def big(self, how, body, ranges, conditions, bound):
        terms = []
        for position in np.ndindex(*(int(extent) for _, extent, _ in ranges)):
            inner = bound | {index: k for (index, _, _), k in zip(ranges, position)}
            if all(self.read(condition, inner) for condition in conditions):
                terms.append(self.read(body, inner))
        if how.name in ("min", "argmax"):
            return getattr(np, how.name)(terms, axis=0)
        return sum(terms) if how.name == "sum" else reduce(np.maximum, terms, -np.inf)


def alike(function, *operands):
    assert len({np.shape(operand) for operand in operands} - {()}) <= 1
    return function(*operands)


def check(loss, expand=True, values=None):
    loss = lift(loss)
    derivation, graphs = derive(loss)
    sheet, rng = derivation._sheet(expand), np.random.default_rng(0)
    values = values or {
        x: rng.normal(size=x.shape) * 0.7 if x.kind == "real" else rng.integers(2, size=x.shape)
        for x in find_nodes([loss], ops.Input, ops.Param)
    }
    known = {symbol.name: values[leaf] for leaf, symbol in sheet.leaves.items()}
    for node, symbol in sheet.symbols.items():
        if isinstance(node.op, ops.ConstArray) and (node.op.values.size > LARGEST_LITERAL or len(node.shape) > 2):
            known[symbol.name] = node.op.values
    for node, shown in zip(find_nodes([loss], ops.Derivative), find_nodes(derivation._graphs[0], ops.Derivative)):
        known[sheet.writer.form(shown, (), sheet.writer.enter(()))] = evaluate(prepare([node]), values)[0]
    shapes = {symbol.name: (len(symbol.loops), node.shape) for node, symbol in sheet.symbols.items()}
    for states in sheet.outline.states.values():
        shapes |= {sheet.states[s].name: (len(sheet.states[s].loops), first.shape) for s, (first, _) in states.items()}
    equations = derivation.equations(expand)
    reader = Reader(equations, shapes, known)

    printed = {eq.lhs.args[1]: eq.rhs for eq in equations if isinstance(eq.lhs, forms.Partial)}
    assert len(printed) == len(graphs)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(reader.read(sheet.loss, {}), evaluate(prepare([loss]), values)[0], rtol=1e-9)
        for left, right in printed.items():
            name, *indices = left.args if isinstance(left, forms.Element) else [left]
            param = next(param for param in graphs if sheet.symbols[param].name == name)
            expected = evaluate([graphs[param]], values)[0]
            np.testing.assert_allclose(reader.build(param.shape, indices, right, {}), expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("model", MODELS)
def test_formulas_have_the_values_of_the_graph(model):
    check(MODELS[model]())


@pytest.mark.parametrize("model", [*ACTIVATIONS.split(), *PRELUS, "clip", "maximum", "rnn", "lstm", "convolution"])
def test_unexpanded_slopes_are_the_derivatives_of_their_functions(model):
    check(MODELS[model](), expand=False)


@pytest.mark.parametrize("activation", [sp.Max, sp.Min, lambda z, low: sn.clip(z, low, 1)])
def test_formulas_share_ties_as_the_graph_does(activation):
    w = sn.Param("w", 5)
    a = sn.define("a", activation(sn.define("z", 2 * w), 0))
    check(sn.sum(sn.exp(a)), values={lift(w): np.array([-1, 0, 0.25, 0.5, 1])})


@pytest.mark.parametrize("seed", range(40))
def test_formulas_of_random_graphs(seed):
    graph = random_graph(seed, steps=8, symbolic=False, extents=(1, 2, 3))
    check(graph.loss, values=graph.values)
