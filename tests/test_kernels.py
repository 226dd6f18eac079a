"""Kernels against the plain evaluator, on random graphs, in every way that data can be batched."""

import re

import numpy as np
import pytest
import sympy as sp

import symnet as sn
from symnet import autodiff
from symnet.codegen.jit import target
from symnet.ir import Reduction, build, evaluate, ops
from symnet.ir.shapes import find_symbols
from symnet.lower import batching, scheduler, tiling, workload
from symnet.lower.workload import Workload
from symnet.runtime import Feed, Memory, Program, program, storage_type
from symnet.runtime.threads import Crowding
from tests.random_graphs import N, random_graph

TOLERANCE = {"float32": 3e-4, "float64": 1e-10}
WIDE = (1, 3, 8, 17, 33)


@pytest.fixture
def team(monkeypatch):
    """Sets the number of threads, however busy the machine is."""
    monkeypatch.setattr(Crowding, "allows", lambda self, threads: threads)
    return lambda number, cooperate: monkeypatch.setattr(Workload, "best_team", lambda *args: (number, cooperate))


@pytest.fixture
def threads(team, monkeypatch):
    """Sets the number of threads, and shares out even the smallest stage."""

    def use(number, cooperate=False):
        team(number, cooperate)
        monkeypatch.setattr(scheduler, "WORTH_SHARING", 0)
        monkeypatch.setattr(scheduler, "HEAVY", 0 if cooperate else scheduler.HEAVY)

    return use


def filled_memory(graph, dtype):
    memory = Memory(graph.params, dtype)
    for leaf in graph.params:
        memory[leaf][...] = graph.values[leaf]
    return memory


def stored(leaf, value, dtype):
    return np.array(value, storage_type(leaf.kind, dtype), order="C")


def batch_of(graph, rng, rows, dtype, ragged):
    """A feed, and each row's inputs and sizes."""
    ragged = ragged and any(find_symbols(leaf.shape) for leaf in graph.inputs)
    sizes = [{N: int(rng.integers(2, 21))} if ragged else graph.sizes for _ in range(rows)]
    examples = [graph.example(rng, row) for row in sizes]
    arrays = {leaf: [stored(leaf, example[leaf], dtype) for example in examples] for leaf in graph.inputs}
    arrays = {leaf: rows if ragged and find_symbols(leaf.shape) else np.stack(rows) for leaf, rows in arrays.items()}
    feed = Feed(arrays, (tuple(graph.inputs),), {N: np.array([row[N] for row in sizes])} if ragged else graph.sizes)
    return feed, examples, sizes


def assert_close(found, expected, dtype):
    scale = max(1, np.max(np.abs(expected), initial=0))
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE[dtype] * scale)


def case(seed, **options):
    extents = {"extents": WIDE} if seed % 3 == 0 else {}
    return (
        random_graph(seed, **extents, **options),
        ("float32", "float64")[seed // 2 % 2],
        1 + seed % 2 + (seed % 7 == 0),
    )


@pytest.mark.parametrize("seed", range(24))
def test_one_example(seed, threads):
    graph, dtype, number = case(seed, draws=True)
    threads(number)
    loss, gradients = autodiff.gradients(graph.loss, graph.params)
    roots = [loss, *gradients, *autodiff.prepare(graph.outputs)]
    feed = Feed({leaf: stored(leaf, graph.values[leaf], dtype) for leaf in graph.inputs}, (), graph.sizes)
    found = Program(roots, [filled_memory(graph, dtype)], dtype).evaluate(feed, graph.values.get(ops.PRNG_KEY, 0))
    for result, expected in zip(found, graph.evaluate(roots), strict=True):
        assert result.shape == expected.shape
        assert_close(result, expected, dtype)


@pytest.mark.parametrize("seed", range(100, 136))
def test_batch(seed, threads):
    graph, dtype, number = case(seed)
    threads(number, cooperate=seed % 4 == 3)
    rng = np.random.default_rng(seed)
    loss, gradients = autodiff.gradients(graph.loss, graph.params)
    means, outputs = [loss, *gradients], autodiff.prepare(graph.outputs)
    compiled = Program(
        [*map(build.batch_mean, means), *map(build.batch_output, outputs)], [filled_memory(graph, dtype)], dtype
    )
    for rows in (int(rng.integers(1, 9)), int(rng.integers(33, 40))):
        feed, examples, sizes = batch_of(graph, rng, rows, dtype, ragged=seed % 5 < 2)
        by_row = [evaluate([*means, *outputs], graph.values | row, n) for row, n in zip(examples, sizes)]
        for k, result in enumerate(compiled.evaluate(feed)):
            if k < len(means):
                assert_close(result, np.mean([row[k] for row in by_row], axis=0), dtype)
                continue
            has_rows = isinstance(result, list) or result.ndim > by_row[0][k].ndim
            for number, row in enumerate(by_row):
                assert_close(result[number] if has_rows else result, row[k], dtype)


@pytest.mark.parametrize("seed", range(200, 224))
def test_training_steps(seed, threads, monkeypatch):
    graph, dtype, number = case(seed)
    threads(number, cooperate=seed % 6 == 3)
    monkeypatch.setattr(batching, "ROWS_WORTH_COLLECTING", seed % 4 // 2 * 1000)
    loss, gradients = autodiff.gradients(graph.loss, graph.params)
    memory = filled_memory(graph, dtype)
    updates = {leaf: leaf - 0.1 * build.batch_mean(gradient) for leaf, gradient in zip(graph.params, gradients)}
    feed, examples, sizes = batch_of(graph, np.random.default_rng(seed), 23, dtype, ragged=seed % 5 == 0)
    trainer = Program([build.batch_mean(loss)], [memory], dtype, updates).trainer(feed, 19, shuffle=True)
    losses, values = trainer.run(0, 0, 3, seed, {}), {leaf: graph.values[leaf] for leaf in graph.params}
    for step in range(3):
        (rows,) = trainer.rows(*divmod(step, 2), seed)
        assert len(rows) == (19, 4)[step % 2]
        by_row = [evaluate([loss, *gradients], values | examples[row], sizes[row]) for row in rows]
        mean, *slopes = (np.mean(column, axis=0) for column in zip(*by_row))
        assert_close(losses[step, 0], mean, dtype)
        values = {leaf: values[leaf] - 0.1 * slope for leaf, slope in zip(graph.params, slopes)}
    for leaf in graph.params:
        assert_close(memory[leaf], values[leaf], dtype)


@pytest.mark.parametrize("seed", range(300, 308))
def test_a_few_large_examples_go_row_by_row(seed, threads, monkeypatch):
    monkeypatch.setattr(workload, "LARGE_EXAMPLE", -1)
    monkeypatch.setattr(program, "FEW_ROWS", 0)
    test_training_steps(seed, threads, monkeypatch)


@pytest.mark.parametrize(("check", "seed"), [*((test_one_example, k) for k in (3, 6, 9)), (test_batch, 111)])
def test_any_sum_may_be_taken_in_pieces(check, seed, threads, monkeypatch):
    for name in ("CACHE", "LINE", "PIECE"):
        monkeypatch.setattr(tiling, name, 0)
    monkeypatch.setattr(scheduler, "PIECE", 2)
    check(seed, threads)


@pytest.mark.parametrize("number", [1, 3])
def test_a_product_down_long_columns(number, threads):
    threads(number)
    rng, n = np.random.default_rng(0), sp.Symbol("n")
    a, b = sn.Input("a", n, 1001), sn.Input("b", n, 16)
    twice, _ = sn.scan(lambda total, k: (total + a.T @ (b * k), None), np.zeros((1001, 16)), np.array([1.0, 2.0]))
    model = sn.compile(output=twice, dtype="float64")
    for rows in (1, 48, 49, 1000):
        data = {"a": rng.normal(size=(rows, 1001)), "b": rng.normal(size=(rows, 16))}
        assert_close(model.predict(data), 3 * data["a"].T @ data["b"], "float64")
    assert f"tiles(n0, {tiling.PIECE})" in model.source


@pytest.mark.parametrize(("number", "cooperate"), [(1, False), (2, False), (3, True)])
def test_a_large_layer_takes_batches_of_any_size(number, cooperate, team):
    team(number, cooperate)
    rng, w, b = np.random.default_rng(0), sn.Param("w", 301, 203), sn.Param("b", 301)
    model = sn.compile(sn.sum((w @ sn.Input("x", 203) + b) ** 2) / 2, dtype="float64")
    x = rng.normal(size=(150, 203))
    for size in (7, 32, 47, 149):
        weights, bias = model.params[w], model.params[b]
        for rows in np.split(x, range(size, len(x), size)):
            z = rows @ weights.T + bias
            weights, bias = weights - 0.01 * z.T @ rows / len(rows), bias - 0.01 * z.mean(0)
        model.fit({"x": x}, optimizer=sn.SGD(0.01), epochs=1, batch_size=size, shuffle=False, progress=False)
        assert_close(model.params[w], weights, "float64")
        assert_close(model.params[b], bias, "float64")


def test_a_function_and_its_slope_read_their_argument_once():
    x = sn.Param("x", 128)
    model = sn.compile(sn.sum(sn.Param("w", 3, 64) @ (sp.tanh(x[:64]) * sn.Input("u", 64))) ** 2)
    model.value_and_grad({"u": np.ones(64)})
    (argument,) = re.findall(r"vector_math\.tanh\((\w+)\)", model.source)
    assert f"vector_math.sech2({argument})" in model.source


def test_cooperating_threads_take_a_light_block_once(team):
    team(3, cooperate=True)
    x, a = sn.Input("x"), sn.Param("a", init=2.0)
    loss, gradients = sn.compile((a * x) ** 2).value_and_grad({x: np.arange(5.0)})
    assert (loss, gradients[a]) == pytest.approx((24, 24))


def test_cooperating_threads_take_a_short_block_once(team):
    """The product has two tiles to share when the block is full, and only one when it is half full."""
    team(5, cooperate=True)
    rng, outputs = np.random.default_rng(0), target("float64").registers - 4
    weights, rows = rng.normal(size=(3000, outputs)), rng.normal(size=(3, outputs + 1))
    x, W = sn.Input("x", outputs + 1), sn.Param("W", *weights.shape, init=weights)
    slope = sn.grad(sn.sum((W @ x[1:]) ** 2) + sn.sum(x[:-1] ** 2), x)
    expected = np.zeros_like(rows)
    expected[:, 1:] += 2 * rows[:, 1:] @ weights.T @ weights
    expected[:, :-1] += 2 * rows[:, :-1]
    assert_close(sn.compile(output=slope, dtype="float64").predict({x: rows}), expected, "float64")


@pytest.mark.parametrize(("shape", "rows"), [((N,), 2_000_000), ((N, 16), 200_000), ((200_000, 3), 200_000)])
def test_a_long_float32_sum_keeps_its_digits(shape, rows):
    x = sn.Input("x", *shape)
    model = sn.compile(output=sn.mean(x, axis=0), dtype="float32")
    np.testing.assert_allclose(model.predict({x: np.full((rows, *shape[1:]), 0.1, "float32")}), 0.1, rtol=1e-6)


def test_the_mean_of_an_integer_product_does_not_overflow():
    i = sn.Input("i", 4, dtype=int)
    assert sn.compile(i @ i, dtype="float32").loss({i: np.full((640, 4), 20_000)}) == pytest.approx(1.6e9, rel=1e-5)


@pytest.mark.parametrize(
    "formula",
    [
        lambda v, xp: xp.mean(v * v),
        lambda v, xp: xp.mean(v),
        lambda v, xp: (v[0] + v[1]) * 0.5,
        lambda v, xp: (v @ v) / 2,
        lambda v, xp: xp.sqrt(xp.max(v[::-1] * v)),
        lambda v, xp: (v[0] - v[1]) * 0.5,  # Reals alone would lose the difference.
        lambda v, xp: xp.where(v[0] * v[1] > v[2], 1.5, 2.5),
        lambda v, xp: xp.where(v[0] + 1 == v[1], 1.5, 2.5),
    ],
)
def test_whole_numbers_do_not_wrap_on_their_way_into_a_formula(formula):
    v, rows = sn.Input("v", 3, dtype=int), [[1, -2, 3], [100_000, 100_001, 7], [2**30 - 9, 2**30 - 8, 2_000_000_000]]
    rows.append([2_000_000_000, 2_000_000_000, 5])
    found = sn.compile(output=formula(v, sn), dtype="float32").predict({v: rows})
    np.testing.assert_allclose(found, [formula(np.array(row, float), np) for row in rows], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_numbers_are_put_in_order_as_if_they_had_not_wrapped(dtype):
    def formulas(v, xp):
        product, other = v[0] * v[1], v[1] * v[2]
        wholes = [xp.max(v * v), xp.max(-(v * v)), abs(product), xp.sign(product), product // 3]
        wholes += [xp.maximum(product, 5), xp.minimum(product, other), abs(product) - abs(other)]
        return xp.stack([whole * 0.5 for whole in [*wholes, xp.maximum(v[2] + 1, 0) - v[2]]])

    v = sn.Input("v", 3, dtype=int)
    rows = [[1, -2, 3], [55_000, 55_000, 60_000], [55_000, -44_000, 7], [65_536, 3, 4], [0, 0, 2**30]]
    rows.append([-(2**31) + 1, 2**31 - 1, 2**29])
    found = sn.compile(output=formulas(v, sn), dtype=dtype).predict({v: rows})
    np.testing.assert_allclose(found, [formulas(np.array(row), np) for row in rows], rtol=1e-6)


def test_axes_that_merge_into_one_loop_may_have_more_than_32_bits_of_elements():
    x, n = ops.Input("x", ())(), 46_341
    total = Program([build.reduce(Reduction.SUM, build.broadcast_to(x, (N, N)), [0, 1])], [], "float32")
    assert total.evaluate(Feed({x: np.ones((), "float32")}, (), {N: n})) == [np.float32(n * n)]


def test_large_weights_may_be_sliced_by_a_symbolic_size():
    rng = np.random.default_rng(0)
    weights, rows = rng.normal(size=(64, 300)), rng.normal(size=(50, 200))
    x, W = sn.Input("x", N), sn.Param("W", *weights.shape, init=weights)
    assert_close(sn.compile(output=W[:, :N] @ x).predict({x: rows}), rows @ weights[:, :200].T, "float32")


@pytest.mark.parametrize("width", [(), (3,), (40,)])
def test_threads_share_a_scatter_by_its_targets_and_change_no_bit(width, threads):
    rng, x, ids = np.random.default_rng(0), sn.Input("x", N, *width), sn.Input("ids", N, dtype=int)
    data = {x: rng.normal(size=(1003, *width)).astype("float32"), ids: rng.integers(1, 8, 1003)}
    expected = np.zeros((7, *width), "float32")
    np.add.at(expected, data[ids] - 1, data[x])
    for number in (1, 3, 9):
        threads(number)
        model = sn.compile(output=sn.segment_sum(x, ids - 1, 7), dtype="float32")
        np.testing.assert_array_equal(model.predict(data), expected)
        with pytest.raises(sn.IndexRangeError):
            model.predict(data | {ids: np.where(np.arange(1003) == 1001, 8, data[ids])})
    assert "in by_target" in model.source


def test_a_whole_square_is_exact():
    n = sn.Input("n", dtype=int)
    assert sn.compile(output=n * n, dtype="float32").predict({n: [4097, 46_339]}).tolist() == [4097**2, 46_339**2]


def test_a_scan_of_no_steps_may_read_an_empty_slice():
    x = sn.Input("x", N, 3)
    total, _ = sn.scan(lambda carry, row: (sn.sin(carry) + row, carry), x[0], x[1:])
    found = sn.compile(output=total).predict({x: [np.ones((1, 3)), np.ones((2, 3))]})
    np.testing.assert_allclose(found, [[1] * 3, [np.sin(1) + 1] * 3])


def test_an_index_that_selects_nothing_is_not_checked():
    a, j = sn.Input("a", N, N), sn.Input("j", dtype=int)
    model = sn.compile(output=a[sn.arange(N), j] * 2)
    found = model.predict({a: [np.zeros((0, 0)), np.eye(2)], j: [0, 1]})
    assert [row.tolist() for row in found] == [[], [0, 2]]
    with pytest.raises(sn.IndexRangeError):
        model.predict({a: np.eye(2), j: 2})


def test_a_size_is_computed_rightly_or_refused():
    x = sn.Input("x", N)
    assert sn.compile(output=x[: sp.Abs(N - 9)] * 2).predict({x: np.arange(7.0)}).tolist() == [0, 2]
    with pytest.raises(sn.SymnetError, match="sign"):
        sn.compile(output=x[: 2 + sp.sign(N - 9)] * 2).predict({x: np.arange(7.0)})


def test_loops_nested_too_deeply_are_refused():
    x = sn.Input("x", *[2] * 20)
    with pytest.raises(sn.SymnetError, match="at most 19 loops"):
        sn.compile(output=x.T + x).predict({x: np.zeros(x.shape)})
