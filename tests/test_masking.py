"""What a `where` excludes neither stops nor spoils a run."""

import numpy as np
import pytest
import sympy as sp
import torch
from numpy.testing import assert_allclose

import symnet as sn


def assert_same_results(model, dirty, clean):
    (loss, gradients), (expected_loss, expected) = model.value_and_grad(dirty), model.value_and_grad(clean)
    assert np.isfinite(expected_loss) and any(np.any(gradient) for gradient in expected.values())
    assert_allclose(loss, expected_loss, rtol=1e-12)
    for name in expected:
        assert_allclose(gradients[name], expected[name], rtol=1e-10, atol=1e-14, equal_nan=False)


SELECTIONS = {
    "where": lambda valid, loss: sn.where(valid, loss, 0),
    "negated": lambda valid, loss: sn.where(~valid, 0, loss),
    "product": lambda valid, loss: valid * loss,
    "piecewise": lambda valid, loss: sp.Piecewise((loss, valid), (0, True)),
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_ignored_label_matches_pytorch(select):
    rng = np.random.default_rng(0)
    features, labels, weights = rng.normal(size=(9, 4)), rng.integers(-1, 3, 9), rng.normal(size=(3, 4))
    labels[:2] = -100
    x, y, W = sn.Input("x", 4), sn.Input("y", dtype=int), sn.Param("W", init=weights)
    model = sn.compile(select(y >= 0, -sn.log(sn.softmax(W @ x)[y])), dtype="float64")
    reference = torch.tensor(weights, requires_grad=True)
    targets = torch.tensor(np.where(labels < 0, -100, labels))
    expected = torch.nn.functional.cross_entropy(torch.tensor(features) @ reference.T, targets, reduction="sum") / 9
    expected.backward()
    loss, gradients = model.value_and_grad({x: features, y: labels})
    assert_allclose(loss, expected.item())
    assert_allclose(gradients[W], reference.grad, atol=1e-14)


@pytest.mark.parametrize("bad_value", [np.nan, np.inf])
@pytest.mark.parametrize("activation", [sn.tanh, sn.nn.relu, sn.nn.gelu])
def test_excluded_row_does_not_reach_weight_gradients(activation, bad_value):
    x, y, valid = sn.Input("x", 3), sn.Input("y"), sn.Input("valid", dtype=bool)
    hidden = sn.nn.LayerNorm("n", 5)(sn.nn.Dense(0, 3, 5)(x))
    model = sn.compile(sn.where(valid, (sn.nn.MLP([5, 4, 1], activation)(hidden)[0] - y) ** 2, 0), dtype="float64")
    rng = np.random.default_rng(0)
    clean = {x: rng.normal(size=(20, 3)), y: rng.normal(size=20), valid: rng.random(20) < 0.6}
    dirty = {
        **clean,
        x: np.where(clean[valid][:, None], clean[x], bad_value),
        y: np.where(clean[valid], clean[y], np.nan),
    }
    assert_same_results(model, dirty, clean)
    initial = model.params.copy()
    other = sn.compile(model.declaration.terms["loss"], params=initial, dtype="float64")
    assert_allclose(model.fit(dirty, epochs=3).loss, other.fit(clean, epochs=3).loss, rtol=1e-12)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("mask_inside", [False, True])
def test_padding_of_a_sequence_is_ignored(mask_inside, reverse):
    ids, x, length = sn.Input("ids", 6, dtype=int), sn.Input("x", 6, 2), sn.Input("length", dtype=int)
    valid = sn.arange(6) >= 6 - length if reverse else sn.arange(6) < length
    inputs = sn.nn.Embedding("E", 5, 3)(ids) + x @ sn.Param("V", 2, 3)
    U = sn.Param("U", 3, 3)

    def step(state, item):
        updated = sn.tanh(U @ state + item[0])
        return sn.where(item[1], updated, state) if mask_inside else updated, updated

    last, states = sn.scan(step, sn.zeros(3), (inputs, valid), reverse=reverse)
    loss = sn.sum(last**2) if mask_inside else sn.sum(sn.where(valid[:, None], states**2, 0))
    rng = np.random.default_rng(0)
    clean = {ids: rng.integers(5, size=(7, 6)), x: rng.normal(size=(7, 6, 2)), length: np.arange(7)}
    kept = (np.arange(6) < clean[length][:, None])[:, :: -1 if reverse else 1]
    dirty = {**clean, ids: np.where(kept, clean[ids], -1), x: np.where(kept[..., None], clean[x], np.nan)}
    model = sn.compile(loss, dtype="float64")
    assert_same_results(model, dirty, clean)
    assert np.isfinite(model.fit(dirty, epochs=1).loss).all()


def test_excluded_computed_indices():
    x, segments = sn.Input("x", 4), sn.Input("segments", 4, dtype=int)
    position = sn.arange(4)
    shifted = sn.where(position + 1 < 4, x[position + 1], 0)
    _, previous = sn.scan(lambda carry, t: (carry, sn.where(t > 0, x[t - 1], -1)), 0, position)
    sums = sn.segment_sum(sn.where(segments >= 0, x, 0), segments, 2)
    actual = sn.compile(output=(shifted, previous, sums)).predict({x: [1, 2, 3, 4], segments: [1, -1, 0, 1]})
    assert [array.tolist() for array in actual] == [[2, 3, 4, 0], [-1, 1, 2, 3], [3, 5]]


def test_condition_may_itself_index():
    i = sn.Input("i", dtype=int)
    flags, table = sn.Tensor(np.array([True, False, True])), sn.Tensor(np.array([1.0, 2, 3]))
    model = sn.compile(output=sn.where(i >= 0, sn.where(flags[i], table[i], -2), -1))
    assert model.predict({i: [-1, 0, 1, 2]}).tolist() == [-1, 1, -2, 3]


def test_index_that_is_used_is_still_checked():
    y, z = sn.Input("y", dtype=int), sn.Param("z", 3)
    with pytest.raises(sn.IndexRangeError, match="row 2"):
        sn.compile(sn.where(y >= 0, z[y], 0)).loss({y: [-1, 0, 3]})
    with pytest.raises(sn.IndexRangeError, match="row 0"):
        sn.compile(sn.where(y >= 0, z[y], 0) + z[y]).loss({y: [-1, 0]})


@pytest.mark.parametrize("is_present", [lambda y: y == y, lambda y: y > 0, lambda y: abs(y) < np.inf])
def test_fit_accepts_nan_that_its_own_test_excludes(is_present):
    x, y, a = sn.Input("x"), sn.Input("y"), sn.Param("a")
    model = sn.compile(sn.where(is_present(y), a * x - y, 0) ** 2)
    model.fit({x: [1, 2, 3], y: [2, np.nan, 6]}, optimizer=sn.SGD(0.1), epochs=100)
    assert_allclose(model.params[a], 2)


def test_fit_refuses_nan_that_is_used():
    t, y, valid, a = sn.Input("t"), sn.Input("y"), sn.Input("valid", dtype=bool), sn.Param("a")
    data = {t: [1, np.nan, np.nan], y: [1, 2, 3], valid: [True, False, True]}
    with pytest.raises(sn.DataError, match="'t', row 2, has nan"):
        sn.compile(sn.where(valid, (a * t - y) ** 2, 0)).fit(data)
    with pytest.raises(
        sn.DataError, match="'t', row 1, has nan"
    ):  # A threshold would take a missing time for an early one.
        sn.compile((sn.where(t > 0, a * t, 0) + a - y) ** 2).fit(data)


def test_masks_are_not_printed_and_cost_nothing_where_nothing_is_excluded():
    x, y, W = sn.Input("x", 3), sn.Input("y", dtype=int), sn.Param("W", 4, 3)
    p = sn.define("p", sn.softmax(W @ x))
    assert "masked" not in sn.compile(sn.where(y >= 0, -sn.log(p[y]), 0)).text()
    block = sn.nn.TransformerBlock(1, 4, 2, 8, causal=True, activation=sn.nn.relu, dropout=0.1)
    model = sn.compile(sn.sum(block(sn.Input("tokens", 5, 4)) ** 2))
    loss, gradients, _ = model.compiler.derived(model.compiler.terms, True)
    assert not any(node.legacy_attr == "masked" for node in sn.ir.topological_sort([loss, *gradients]))


NAN = np.nan


def predict(output, data, backend, tmp_path, **options):
    """Return the output for each row of `data`, whose rows may differ in size."""
    model = sn.compile(output=output, **options)
    if backend != "onnx":
        return (model if backend == "kernels" else model.on(np)).predict(data)
    onnxruntime = pytest.importorskip("onnxruntime")
    model.export_onnx(tmp_path / "model.onnx", batch=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    rows = [dict(zip(data, map(np.array, row))) for row in zip(*data.values())]
    try:
        return [session.run(None, row)[0] for row in rows]
    except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument as error:
        raise sn.IndexRangeError(str(error)) from None


@pytest.mark.parametrize("source", ["constant", "shared"])
@pytest.mark.parametrize("is_mask_constant", [True, False])
def test_nan_row_of_shared_matrix(source, is_mask_constant):
    values, w = np.array([[1, 2], [NAN, np.inf], [0, 1]]), sn.Param("w", 2, init=1.0)
    X = values if source == "constant" else sn.Input("X", 3, 2, shared=True)
    valid = np.array([True, False, True]) if is_mask_constant else sn.Input("valid", 3, dtype=bool)
    data = ({} if source == "constant" else {X: values}) | ({} if is_mask_constant else {valid: [[1, 0, 1]] * 2})
    model = sn.compile(sn.sum(sn.where(valid, (X @ w) ** 2, 0)))
    loss, gradients = model.value_and_grad(data)
    assert_allclose([loss, *gradients[w]], [10, 6, 14])
    assert np.isfinite(model.fit(data, epochs=1).loss).all()


def test_used_nan_of_shared_matrix_reaches_the_gradient():
    X, valid, w = sn.Input("X", 2, 2, shared=True), sn.Input("valid", 2, dtype=bool), sn.Param("w", 2)
    model = sn.compile(sn.sum(sn.where(valid, X @ w, 0)))
    gradients = model.per_example_gradients({X: [[1, 2], [NAN, NAN]], valid: [[1, 0], [1, 1]]})
    np.testing.assert_array_equal(gradients[w], [[1, 2], [NAN, NAN]])


@pytest.mark.parametrize("is_mask_constant", [True, False])
def test_nan_computed_from_parameters(is_mask_constant):
    w, U = sn.Param("w", init=np.array([[-1.0, 2], [3, 4]])), sn.Param("U", init=np.eye(2))
    valid = np.array([False, True]) if is_mask_constant else sn.Input("valid", 2, dtype=bool)
    model = sn.compile(sn.sum(sn.where(valid, sn.sqrt(w) @ U @ sn.Input("x", 2), 0)), dtype="float64")
    gradients = model.value_and_grad({"x": [1, 1]} | ({} if is_mask_constant else {valid: [False, True]}))[1]
    assert_allclose(gradients[U], np.sqrt([[3, 3], [4, 4]]))
    assert_allclose(gradients[w], [[0, 0], 0.5 / np.sqrt([3, 4])])


@pytest.mark.parametrize("layer_type", [sn.nn.GCN, sn.nn.GAT, sn.nn.MPNN])
def test_excluded_component_of_a_graph(layer_type):
    n, e = sp.symbols("n e")
    x, valid = sn.Input("x", n, 3), sn.Input("valid", n, dtype=bool)
    edges = sn.Input("s", e, dtype=int), sn.Input("r", e, dtype=int)
    output = layer_type(2, 2, 2, activation=sn.tanh)(layer_type(1, 3, 2, activation=sn.tanh)(x, *edges), *edges)
    model = sn.compile(sn.sum(sn.where(valid[:, None], output**2, 0)), dtype="float64")
    clean = {x: np.random.default_rng(0).normal(size=(6, 3)), valid: np.arange(6) < 2}
    clean |= {"s": [0, 1, 2, 3, 0], "r": [1, 0, 1, 4, 3]}
    assert_same_results(model, {**clean, x: np.where(np.arange(6)[:, None] < 3, clean[x], NAN)}, clean)
    with pytest.raises(sn.DataError, match="nan"):
        model.fit({**clean, x: np.where(np.arange(6)[:, None] != 2, clean[x], NAN)})


PRODUCTS = {
    "first": lambda valid, w, x: sn.sum(valid * w * x),
    "float": lambda valid, w, x: sn.sum(valid.astype(float) * (w * x)),
    "int": lambda valid, w, x: sn.sum(-w * valid.astype(int) * -x),
    "normalized": lambda valid, w, x: sn.sum(valid / sn.sum(valid) * (w * x)),
    "dot": lambda valid, w, x: valid @ (w * x),
    "normalized dot": lambda valid, w, x: w * (x @ (valid / sn.sum(valid))),
    "pooling": lambda valid, w, x: (valid @ sn.stack([w * x, x], axis=1))[0],
    "complement": lambda valid, w, x: sn.sum((1 - (~valid).astype(float)) * w * x),
    "step": lambda valid, w, x: sn.sum(sn.where(valid, 1.0, 0.0) * w * x),
    "named": lambda valid, w, x: sn.sum(sn.define("m", valid * w)[:, None] * x[:, None]),
    "quotient": lambda valid, w, x: sn.sum(valid * w / (1 / x)),
    "two conditions": lambda valid, w, x: sn.sum((w > 0) * w * valid * x),
}


@pytest.mark.parametrize("compute_total", PRODUCTS.values(), ids=PRODUCTS)
def test_product_with_condition(compute_total):
    x, valid, w = sn.Input("x", 2), sn.Input("valid", 2, dtype=bool), sn.Param("w", init=3.0)
    model, data = sn.compile(compute_total(valid, w, x)), {x: [2, NAN], valid: [True, False]}
    loss, gradients = model.value_and_grad(data)
    assert_allclose([loss, gradients[w]], [6, 2])
    assert_allclose(model.fit(data, epochs=1).loss, [6])


def test_index_behind_a_product_with_condition():
    k, w, table = sn.Input("k", dtype=int), sn.Param("w", init=2.0), sn.Tensor(np.array([1.0, 3]))
    assert sn.compile((k >= 0) * w * table[k]).loss({k: [1, -1]}) == 3


SHORT_ROWS = {  # The least size that an access needs, the access, and its value for [1, 5, 2].
    "max": (1, sn.max, 5),
    "argmin": (1, sn.argmin, 0),
    "second": (2, lambda x: x[1], 5),
    "last": (1, lambda x: x[-1], 2),
    "slice": (3, lambda x: sn.sum(x[:3] ** 2), 30),
    "flag": (2, lambda x: (x > 2)[1], 1),
    "gather": (1, lambda x: x[sn.argmax(sn.pad(x, (0, 1)))], 5),
    "scatter": (1, lambda x: sn.sum(sn.segment_sum(sn.ones(2), sn.sum(x < 0) * sn.arange(2), x.shape[0]) ** 2), 4),
}


@pytest.mark.parametrize("backend", ["kernels", "numpy", "onnx"])
@pytest.mark.parametrize(("size", "access", "expected"), SHORT_ROWS.values(), ids=SHORT_ROWS)
def test_excluded_access_to_a_short_row(size, access, expected, backend, tmp_path):
    x, is_used = sn.Input("x", sp.Symbol("n")), sn.Input("is_used", dtype=bool)
    output, rows = sn.where(is_used, access(x), -1), [np.array([1.0, 5, 2]), np.ones(size - 1), np.ones(0)]
    actual = predict(output, {"x": rows, "is_used": [True, False, False]}, backend, tmp_path)
    assert_allclose(actual, [expected, -1, -1])
    with pytest.raises(sn.IndexRangeError):
        predict(output, {"x": rows[:2], "is_used": [True, True]}, backend, tmp_path)


@pytest.mark.parametrize("use_numpy", [False, True])
def test_gradient_beside_short_rows(use_numpy):
    n, w = sp.Symbol("n"), sn.Param("w", init=np.array([2.0, 3]))
    x, k = sn.Input("x", n, 2), sn.Input("k", dtype=int)
    h = x * w
    terms = [sn.where(sn.Tensor(n) > 1, sn.sum(h[1]), 0), sn.where(k < n, sn.sum(h[k]), 0)]
    terms += [sn.where(sn.Tensor(n) > 0, sn.max(h), 0), sn.where(sn.Tensor(n) > 10**7, h[10**7, 0], 0)]
    model = sn.compile(sum(terms))
    model = model.on(np) if use_numpy else model
    data = {x: [np.array([[1.0, 2], [3, 4]]), np.array([[5.0, 1]]), np.zeros((0, 2))], k: [0, 1, 0]}
    loss, gradients = model.value_and_grad(data)
    assert_allclose([loss, *gradients[w]], np.array([48, 9, 10]) / 3)
    loss, gradients = model.value_and_grad({x: np.zeros((40, 0, 2)), k: np.zeros(40, int)})
    assert [loss, *gradients[w]] == [0, 0, 0]


def test_training_on_short_rows_inside_a_loop():
    n, w = sp.Symbol("n"), sn.Param("w", init=1.0)
    x = sn.Input("x", 3, n)

    def add_second(total, row):
        return total + sn.where(sn.Tensor(n) > 1, (w * total * row)[1], 1), None

    model = sn.compile(sn.scan(add_second, 1.0, x)[0])
    history = model.fit({x: [np.ones((3, 2)), np.ones((3, 1)), np.ones((3, 0))]}, optimizer=sn.SGD(0.1), epochs=1)
    assert_allclose([history.loss[0], model.params[w]], [(8 + 4 + 4) / 3, 1 - 0.1 * 12 / 3])


def test_short_row_is_blamed_only_where_it_is_used():
    n = sp.Symbol("n")
    x, k, table = sn.Input("x", n), sn.Input("k", dtype=int), sn.Tensor(np.ones(3))
    model = sn.compile(output=sn.where(sn.Tensor(n) > 1, x[1], 0) + table[k + 1])
    with pytest.raises(sn.IndexRangeError, match="index 3 is out of range for an axis of size 3.*row 1"):
        model.predict({x: [[1.0, 2], [3]], k: [0, 2]})
    with pytest.raises(sn.IndexRangeError, match="index 1 is out of range for an axis of size 1.*row 1"):
        sn.compile(output=sn.where(sn.Tensor(n) > 0, x[1], 0)).predict({x: [[1.0, 2], [3]]})


CONDITIONS = {
    "and": lambda k, T: (k >= 0) & (k < 3) & (T[k] > 0),
    "reversed": lambda k, T: (T[k] > 0) & (k < 3) & (k >= 0),
    "or": lambda k, T: ~((k < 0) | (T[k] <= 0) | (k >= 3)),
    "two tables": lambda k, T: (k >= 0) & (T[k] > 0) & (k < 3) & ((2 * T)[k] > 0),
    "product": lambda k, T: (k >= 0) * (k < 3) * (T[k] > 0),
}


@pytest.mark.parametrize("make_condition", CONDITIONS.values(), ids=CONDITIONS)
def test_condition_guards_its_own_index(make_condition):
    k, table = sn.Input("k", dtype=int), sn.Tensor(np.array([1.0, -1, 2]))
    model = sn.compile(output=sn.where(make_condition(k, table), table[k], 0))
    assert model.predict({k: [0, -1, 1, 2, 3]}).tolist() == [1, 0, 0, 2, 0]


def test_tests_of_a_conjunction_do_not_exclude_each_other():
    k, t, a = sn.Input("k", dtype=int), sn.Input("t"), sn.Param("a")
    table = sn.Tensor(np.array([-1.0, 1]))
    with pytest.raises(sn.IndexRangeError):
        sn.compile(output=(table[k] > 0) & ((2 * table)[k] > 0)).predict({k: 5})
    with pytest.raises(sn.DataError, match="has nan"):
        sn.compile((sn.where((t > 0) & (t < 1), a, 0) + a) ** 2).fit({t: [0.5, NAN]})


def test_padded_id_in_segment_max():
    x, ids = sn.Param("x", init=np.array([1.0, 2, 3])), sn.Input("ids", 3, dtype=int)
    for values in (sn.where(ids >= 0, x, -np.inf), sn.where(ids < 0, -np.inf, x)):
        loss, gradients = sn.compile(sn.segment_max(values, ids, 2) @ [1, 10]).value_and_grad({ids: [1, 0, -1]})
        assert [loss, *gradients[x]] == [12, 10, 1, 0]


def test_nan_that_only_a_masked_metric_reads():
    x, y, w = sn.Input("x"), sn.Input("y"), sn.Param("w", init=1.0)
    metrics = {"error": sn.where(y == y, abs(w * x - y), 0)}
    history = sn.compile((w * x) ** 2).fit({x: [1, 2], y: [2, NAN]}, optimizer=sn.SGD(0), epochs=1, metrics=metrics)
    assert_allclose(history.metrics["error"], [0.5])


@pytest.mark.parametrize("is_finite", [lambda y: y - y == 0, lambda y: 0 * y == 0, lambda y: ~(y * 0.0 != 0)])
def test_difference_as_a_test_for_nan(is_finite):
    y, a = sn.Input("y"), sn.Param("a", init=1.0)
    model = sn.compile(sn.where(is_finite(y), a * y, 0))
    assert_allclose(model.fit({y: [3, NAN, np.inf]}, epochs=1).loss, [1])
