"""Every way to differentiate gives the gradient, within its budget, and is judged by a finer arithmetic."""

import math
import tracemalloc

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import symnet as sn
from symnet.ir import FUNCTIONS, build, evaluate, legacy
from symnet.runtime import cache
from symnet.ways import METHODS, Contrast, Row, measure, measuring, reference, scalars
from symnet.ways import meter as meters
from symnet.ways import problem as problems
from symnet.ways.meter import Meter
from symnet.ways.problem import Problem

A, K, T, Y = sp.symbols("a k t y")
INTERPRETED = [method for method in METHODS if not method.startswith("static")]


@pytest.fixture(autouse=True)
def no_repeats(monkeypatch):
    monkeypatch.setattr(measuring, "REPEAT_FOR", 0)


def random_model(loss, dtype="float64"):
    model, rng = sn.compile(loss, dtype=dtype), np.random.default_rng(1)
    model.params = {name: rng.normal(size=value.shape) / 2 for name, value in model.params.items()}
    return model


def decay(rng, rows=7):
    data = {T: rng.random(rows), Y: rng.random(rows)}
    return sn.compile((A * sp.exp(-K * T) - Y) ** 2, params={A: 1.3, K: 0.6}), data


def classifier(rng, sizes=(2, 2, 2), rows=5, dtype="float64"):
    x, y = sn.Input("x", sizes[0]), sn.Input("y", dtype=int)
    hidden = sp.Max(sn.Param("W", sizes[1], sizes[0]) @ x + sn.Param("b", sizes[1]), 0)
    loss = -sp.log(sn.softmax(sn.Param("V", sizes[2], sizes[1]) @ hidden)[y])
    return random_model(loss, dtype), {x: rng.normal(size=(rows, sizes[0])), y: rng.integers(0, sizes[2], rows)}


def ragged_scan(rng):
    ids, table, w = sn.Input("ids", sp.Symbol("n"), dtype=int), sn.Param("E", 3), sn.Param("w")
    last, states = sn.scan(lambda h, x: (sp.tanh(w * h + x), h), 0, table[ids])
    return random_model(last**2 + sn.mean(states)), {ids: [rng.integers(0, 3, n) for n in (2, 1, 2, 3)]}


def nested_scans(rng):
    x, w = sn.Input("x", 2), sn.Param("w")

    def outer(carry, value):
        h, count = carry
        return (sn.scan(lambda g, _: (sp.sin(w * g + value), g), h, length=2)[0], count + 1), h * count

    (last, _), states = sn.scan(outer, (w, 1), x)
    return random_model(last + sn.sum(states)), {x: rng.normal(size=(3, 2))}


def physics(rng):
    t, edge, w, v = sn.Input("t"), sn.Input("edge"), sn.Param("w", 2), sn.Param("v", 2)
    u = sn.sum(v * sp.tanh(w * t))
    terms = {"inside": (sp.diff(u, t, 2) + u) ** 2, "edge": sn.sum(v * edge) ** 2, "penalty": sn.sum(w**2)}
    return random_model(terms), {t: rng.random(5), edge: rng.random(2)}


def one_graph(rng):
    x, source, target = sn.Input("x", 3), sn.Input("source", 4, dtype=int), sn.Input("target", 4, dtype=int)
    messages = sn.segment_sum((x * sn.Param("w", 3))[source], target, 3)
    return random_model(sn.max(sp.erf(messages))), {x: rng.normal(size=3), source: [0, 1, 2, 2], target: [1, 1, 0, 2]}


def indices_by_row(rng):
    ids, scale, w = sn.Input("ids", 2, dtype=int), sn.Input("scale", 2, shared=True), sn.Param("w", 2)
    loss = sn.logsumexp(sn.segment_sum(w * scale, ids, 2) * sn.concat([w[::-1][:1], abs(w[:1])]))
    return random_model(loss), {ids: rng.integers(0, 2, (4, 2)), scale: [0.5, 2.0]}


def convolution(rng):
    x = sn.Input("x", 1, 2, 2)
    features = sn.conv2d(x, sn.Param("K", 1, 1, 2, 2), stride=2, padding=1)
    return random_model(sn.sum(sn.max_pool2d(features, 2))), {x: rng.normal(size=(3, 1, 2, 2))}


def branches_in_conditions(rng):
    x = sn.Input("x", 2)
    z = sn.nn.leaky_relu(x * sn.Param("w", 2))
    return random_model(sn.sum(sn.where(z > -0.001, z**2, sp.exp(z)))), {x: rng.normal(size=(6, 2))}


def no_data(rng):
    return sn.compile((A - 2) ** 2 * sp.floor(A + 1) + sp.Mod(A, 1), params={A: 1.3, K: 1.0}), {}


def flat(gradient):
    return np.concatenate(list(gradient.values()), axis=None)


CASES = [decay, classifier, ragged_scan, nested_scans, physics, one_graph, indices_by_row, convolution]
CASES += [branches_in_conditions, no_data]


@pytest.mark.parametrize("case", CASES)
def test_every_method_finds_the_gradient(case):
    model, data = case(np.random.default_rng(0))
    before = dict(model.params)
    table = sn.contrast(model, data, budget=60)
    expected = flat(table["central differences"].gradient)  # It uses no rule of differentiation.
    np.testing.assert_allclose(flat(model.value_and_grad(data)[1]), expected, atol=1e-8)
    assert [row.method for row in table] == list(METHODS)
    for row in table:
        tolerance = {"forward differences": 1e-5, "central differences": 1e-8}.get(row.method, 1e-14)
        assert row.error < tolerance, row
        np.testing.assert_allclose(flat(row.gradient), expected, atol=max(tolerance, 1e-8))
        assert row.setup > 0 and row.time > 0 and row.operations > 0 and row.memory > 0 and not row.estimated
    np.testing.assert_array_equal(flat(model.params), flat(before))


def test_all_methods_see_the_same_noise():
    x, w = sn.Input("x"), sn.Param("w", 2)
    model = random_model(sn.sum(sn.random.bernoulli(sn.Tensor(np.full(2, 0.5))) * (w * x) ** 2))
    table = sn.contrast(model, {x: np.arange(1.0, 9)}, budget=60)
    assert all(row.error < 1e-6 for row in table), table
    assert model.counters.calls == 0


def test_rows_may_be_cut_into_parts(monkeypatch):
    monkeypatch.setattr(problems, "MOST_OPERATIONS", 20)
    model, data = decay(np.random.default_rng(0))
    assert len(Problem(model, data).parts) > 2
    for row in sn.contrast(model, data, methods=INTERPRETED):
        np.testing.assert_allclose(flat(row.gradient), flat(model.value_and_grad(data)[1]), rtol=1e-5)


def test_a_stopped_gradient_is_not_differentiated():
    model = sn.compile(A * sn.stop_gradient(A**2), params={A: 3.0})
    for method in ("naive symbolic", "forward mode", "tape"):
        assert measure(model, {}, method).gradient[A] == 9


def test_the_error_of_differences_falls_and_rises_with_the_step():
    model, data = decay(np.random.default_rng(0))
    table = sn.contrast(model, data, methods=INTERPRETED[:2], step=[1e-2, 1e-3, 1e-14, 1e-20])
    forward, central = np.reshape([row.error for row in table], (2, 4))
    assert forward[0] / forward[1] == pytest.approx(10, rel=0.05)
    assert central[0] / central[1] == pytest.approx(100, rel=0.05)
    assert central[2] > 100 * central[1] and central[3] == 1


def test_only_the_simplified_graph_survives_overflow():
    table = sn.contrast(sn.compile(sp.log(1 + sp.exp(A)), params={A: 1000.0}), {})
    assert table["static"].error < 1e-15
    assert all(math.isnan(table[method].error) for method in ("tape", "naive symbolic", "static, unsimplified"))
    assert "not finite" in repr(table)


# The reference


@pytest.mark.parametrize(("most", "name", "tolerance"), [(10**6, "mpmath", 1e-40), (0, "long double", 2e-18)])
def test_the_reference_is_finer_than_float64(monkeypatch, most, name, tolerance):
    if name == "long double" and reference.LONG_BITS <= 53:
        pytest.skip("long double is float64 here")
    monkeypatch.setattr(reference, "MOST_FOR_MPMATH", most)
    loss = sp.erf(A * T) * sp.exp(A / 3) + sp.pi * sp.loggamma(A + T) + sp.tanh(A) + sp.log(sp.exp(A) + sp.exp(T))
    points = [0.3, 0.9, 1.7]
    found = reference.reference(Problem(sn.compile(loss, params={A: 0.7}), {T: points}), Meter())
    assert found.precision.startswith(name)
    with mp.workdps(60):
        slope = sp.lambdify((A, T), loss.diff(A), "mpmath")
        expected = sum(slope(mp.mpf(0.7), mp.mpf(t)) for t in points) / 3
        assert abs(reference._to_mpf(found.gradient)[0] / expected - 1) < tolerance


@pytest.mark.parametrize("name", [name for name, f in FUNCTIONS.items() if f.derivatives is not None])
def test_each_function_works_in_each_arithmetic(name):
    function = FUNCTIONS[name]
    arity = function.derivatives.__code__.co_argcount
    domains = [*function.domain, *[(-4, 4)] * arity][:arity]
    leaves = [build.placeholder(symbol, (3,)) for symbol in sp.symbols(f"x:{arity}")]
    values = {leaf: np.random.default_rng(k).uniform(*domains[k], 3) for k, leaf in enumerate(leaves)}
    node = legacy.apply(name, *([build.const(1), leaves[1]] if name == "polygamma" else leaves))
    found = []
    for machine in (reference.Multiprecision({}, Meter()), reference.LongDouble({}, Meter())):
        with mp.workdps(50):
            [result] = machine.run([node], {leaf: machine.convert(x, "real") for leaf, x in values.items()})
            found.append(reference._to_mpf(result))
        np.testing.assert_allclose(result.astype(float), evaluate([node], values)[0], rtol=1e-11)
    assert max(abs(found[0] - found[1])) <= 16 * 2.0**-reference.LONG_BITS * max(1, *abs(found[0]))


def test_the_reference_is_right_in_the_tails_and_at_limits():
    for loss, point, slope in [(sp.tanh(A), 100.0, 4 * math.exp(-200)), (A + sp.sin(A) / A, 0.0, 1)]:
        found = reference.reference(Problem(sn.compile(loss, params={A: point}), {}), Meter())
        assert float(found.gradient[0]) == pytest.approx(slope, rel=1e-15, abs=0)


def test_with_no_finite_reference_no_error_is_claimed():
    table = sn.contrast(sn.compile(sp.sqrt(A), params={A: -1.0}), methods="tape")
    assert table[0].error is None and "reference found no finite gradient" in repr(table)


def test_float32_is_judged_as_float32():
    model, data = classifier(np.random.default_rng(0), (30, 20, 4), 40, "float32")
    table = sn.contrast(model, data, methods=["forward mode", "tape"], budget=60)
    assert table.reference.startswith("float64")
    assert all(1e-9 < row.error < 1e-5 for row in table)


# Costs and budgets


def test_operations_are_counted():
    x, w = sn.Input("x", 50), sn.Param("w", 50)
    model = random_model(sp.sin(w @ x))
    table = sn.contrast(model, {x: np.ones((8, 50))}, budget=60)
    loss = 8 * 99 + 8 + 7 + 1  # The products, the sines and the mean.
    assert table["forward differences"].operations == 51 * loss
    assert table["central differences"].operations == 100 * loss
    for method in ("tape", "static"):
        assert table[method].operations == pytest.approx(2 * loss, rel=0.1)
    assert table["forward mode"].operations == pytest.approx(50 * loss, rel=0.1)


def test_naive_expressions_swell_where_the_graph_grows_linearly():
    def nodes(depth):
        x = sn.Tensor(A)
        for _ in range(depth):
            x = sp.sin(x) * x
        return [row.nodes for row in sn.contrast(sn.compile(x, params={A: 1.0}), methods=["naive symbolic", "static"])]

    (tree, graph), (deep_tree, deep_graph) = nodes(3), nodes(6)
    assert deep_tree > 8 * tree and deep_graph <= 2.2 * graph


@pytest.fixture
def ticking(monkeypatch):
    """A clock that moves by a millisecond whenever it is read."""
    ticks = iter(range(10**9))
    monkeypatch.setattr(meters, "perf_counter", lambda: next(ticks) / 1000)
    monkeypatch.setattr(measuring, "REFERENCE_BUDGETS", 1000)


def test_a_method_stops_at_its_budget_and_estimates_the_rest(ticking):
    model, data = classifier(np.random.default_rng(0), (6, 5, 3))
    whole = measure(model, data, "central differences", budget=100)
    table = sn.contrast(model, data, methods=["central differences", "naive symbolic"], budget=0.3)
    part, symbolic = table
    assert part.estimated and part.gradient is None and part.error is None and "budget of 0.3 s" in part.stopped
    assert part.operations == whole.operations and part.time == pytest.approx(whole.time, rel=0.02)
    assert symbolic.stopped == "set-up stopped at the budget of 0.3 s" and symbolic.time is None
    assert "~" in repr(table).splitlines()[4] and "estimate" in repr(table)


def test_sympy_is_stopped_inside_one_derivative(ticking):
    x = sn.Tensor(A)
    for _ in range(9):
        x = sp.sin(x) * x
    assert "budget" in measure(sn.compile(x, params={A: 1.0}), {}, "naive symbolic", budget=0.5).stopped


def test_swell_stops_at_its_limit(monkeypatch):
    monkeypatch.setattr(scalars, "MOST_NODES", 5000)
    x = sn.Tensor(A)
    for _ in range(60):
        x = sp.sin(x) * x
    assert "limit of 5,000 nodes" in measure(sn.compile(x, params={A: 1.0}), {}, "naive symbolic", budget=60).stopped


def test_the_static_graph_is_compiled_every_time(monkeypatch, tmp_path):
    model, data = decay(np.random.default_rng(0))
    measure(model, data, "static", budget=60)
    compiled, real = [], cache.compile_module
    monkeypatch.setenv("SYMNET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "compile_module", lambda *args: compiled.append(args) or real(*args))
    measure(model, data, "static", budget=60)
    assert len(compiled) == 1 and not list(tmp_path.iterdir())


def test_payoff():
    static = Row("static", setup=10.0, time=1.0)
    assert measuring.payoff(static, Row("tape", setup=1.0, time=3.0)) == 5
    assert measuring.payoff(static, Row("tape", setup=20.0, time=3.0)) == 1
    assert measuring.payoff(static, Row("tape", setup=1.0, time=0.5)) == math.inf
    assert measuring.payoff(static, Row("tape")) is None


def test_a_tape_holds_every_step_in_memory(ticking):
    w = sn.Param("w", 1000)
    model = random_model(sn.sum(sn.scan(lambda h, _: (sp.sin(h), 0), w, length=50)[0]))
    tape, differences = sn.contrast(model, methods=["tape", "forward differences"], budget=1)
    assert tape.memory > 50 * 8000 > differences.memory
    assert not tracemalloc.is_tracing()


# The tape on its own


def test_a_tape_runs_a_loop_until_it_converges():
    lengths = []
    for value in (2.0, 1e6):
        tape, root = sn.Tape({A: value}), sn.Tensor(A)
        while abs(tape.value(root**2 / A - 1)) > 1e-15:
            root = (root + A / root) / 2
        assert tape.gradient(root)[A] == pytest.approx(0.5 / math.sqrt(value), rel=1e-12)
        lengths.append(len(tape))
    assert lengths[0] < lengths[1]


def test_a_tape_recurses_over_a_tree():
    torch = pytest.importorskip("torch")
    rng, tree = np.random.default_rng(0), ((0, (1, 2)), (2, 0))
    values = {"W": rng.normal(size=(3, 6)), "E": rng.normal(size=(3, 3))}

    def encode(tree, w, e, library, join):
        if isinstance(tree, int):
            return e[tree]
        return library.tanh(w @ join([encode(child, w, e, library, join) for child in tree]))

    w, e = sn.Param("W", 3, 6), sn.Param("E", 3, 3)
    found = sn.Tape({w: values["W"], e: values["E"]}).gradient(sn.sum(encode(tree, w, e, sn, sn.concat)))
    theirs = {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}
    encode(tree, *theirs.values(), torch, torch.cat).sum().backward()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(found[name], tensor.grad.numpy(), atol=1e-14)


def test_a_tape_takes_sizes_derivatives_and_unused_values():
    x, w = sn.Input("x", sp.Symbol("n")), sn.Param("w")
    tape = sn.Tape({x: [1, 2, 3], w: 2, K: 5})
    assert dict(tape.gradient(sn.grad(sn.mean(sn.nn.dropout(x, 0.5)) * w**3, w))) == {"w": 24, "k": 0}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sn.Tape({A: 1}).value(A * K), "no value for 'k'"),
        (lambda: sn.Tape({"a": 1}), "'a' is none"),
        (lambda: sn.Tape({A: "one"}), "value for 'a'"),
        (lambda: sn.Tape({A: [1, 2]}), "has shape"),
        (lambda: sn.Tape({A: 1}).gradient(A * sn.arange(2)), "one element"),
        (lambda: sn.Tape({(x := sn.Input("x", sp.Symbol("n"))): [1, 2]}).value(x[5]), "index 5 is out of range"),
        (lambda: sn.Tape({A: 0.5}).value(sn.random.bernoulli(A)), "random"),
        (lambda: sn.contrast(A**2, {}), "sn.compile"),
        (lambda: sn.contrast(sn.compile(T**2), {T: 1}), "no parameters"),
        (lambda: sn.contrast(sn.compile(A * T, params=[A]), {}), "no input 't'"),
        (lambda: sn.contrast(*no_data(None), methods=["magic"]), "magic"),
        (lambda: sn.contrast(*no_data(None), step=0), "step"),
        (lambda: sn.contrast(*no_data(None), budget=math.nan), "budget"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(sn.SymnetError, match=message):
        call()


# The table


def test_the_table_prints_and_plots():
    rows = [
        Row("central differences", 1e-5, None, 1e-4, 7200.0, 2 * 10**12, 999_600, 1, estimated=True, stopped="x < y"),
        Row("naive symbolic", stopped="too large"),
        Row("static", None, 0.0, 0.25, 2e-5, 950, 4000),
    ]
    table = Contrast(rows, "mpmath", 2, [5], "float64")
    lines = [" ".join(line.split()) for line in repr(table).splitlines()]
    assert lines[4] == "central differences, h=1e-05 stopped 100 µs ~2 h ~2 T ~1 MB ~1 call"
    assert lines[6] == "static 0 250 ms 20 µs 950 4 kB –"
    assert table._repr_html_().count("<tr>") == 4 and "x &lt; y" in table._repr_html_()
    pytest.importorskip("matplotlib").use("Agg")
    figure = table.plot()
    figure.canvas.draw()
    assert [line.get_xdata()[0] for line in figure.axes[2].lines] == [7200.0, 2e-5]
