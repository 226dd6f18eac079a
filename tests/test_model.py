"""Compiling, parameters, running and formulas."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symnet as sn
from tests.model_cases import W1, Twin, a, b1, decay, decaying, k, labelled, network, p, same_params, t, u, x, y, z2


def test_importing_leaves_heavy_libraries_alone():
    heavy = {"scipy.linalg", "onnx", "sklearn", "pandas", "tqdm", "matplotlib"}
    code = f"import sys, symnet; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_every_exported_name_exists():
    assert [name for name in sn.__all__ if not hasattr(sn, name)] == []


@pytest.mark.parametrize("threads", ["1", "2"])
@pytest.mark.parametrize("rows", [1, 37, 50_021])
def test_loss_gradients_and_predictions_equal_pytorch(monkeypatch, threads, rows):
    monkeypatch.setenv("SYMNET_NUM_THREADS", threads)
    model, data = network(), labelled(rows)
    twin = Twin(model)
    expected = twin.losses(data).mean()
    expected.backward()
    loss, gradients = model.value_and_grad(data)
    assert loss == pytest.approx(expected.item(), rel=1e-10) == model.loss(data)
    for name, value in twin.params.items():
        assert_allclose(gradients[name], value.grad, rtol=1e-10, atol=1e-14)
    assert_allclose(model.predict({x: data["x"]}), twin.z2.softmax(1).detach(), rtol=1e-10)


def test_plain_symbols_become_parameters_and_inputs():
    unused = sp.Symbol("unused")
    loss = (a * sp.exp(-k * t) - u) ** 2
    model, data = sn.compile(loss, params={a: 1.0, k: 0.5, unused: 3}), decaying()
    value, gradients = model.value_and_grad(data)
    assert model.dtype == "float64" and list(model.params) == ["a", "k", "unused"] and model.params[k].shape == ()
    assert value == pytest.approx(np.mean((np.exp(-0.5 * data["t"]) - data["u"]) ** 2), rel=1e-12)
    slope = sp.lambdify((a, k, t, u), loss.diff(k))(1, 0.5, data["t"], data["u"])
    assert gradients[k] == pytest.approx(slope.mean(), rel=1e-12) and gradients[unused] == 0
    assert sp.simplify(model.gradients[k] - loss.diff(k)) == 0 == model.gradients[unused]


def test_matrix_symbols():
    W, v, target = sp.MatrixSymbol("W", 3, 5), sp.MatrixSymbol("v", 5, 1), sp.MatrixSymbol("target", 3, 1)
    error = (W * v).applyfunc(sp.tanh) - target
    model, rng = sn.compile(sp.Trace(error.T * error), params=[W]), np.random.default_rng(0)
    vs, targets = rng.normal(size=(9, 5, 1)), rng.normal(size=(9, 3, 1))
    out = np.tanh(model.params[W] @ vs)
    expected = np.mean(2 * (out - targets) * (1 - out**2) * vs.transpose(0, 2, 1), axis=0)
    assert model.dtype == "float32"
    assert_allclose(model.value_and_grad({v: vs, target: targets})[1][W], expected, rtol=1e-4, atol=1e-6)


def test_each_term_is_averaged_over_its_own_rows():
    c = sp.Symbol("c")  # One number for both terms, which does not tie their rows together.
    model = sn.compile({"inside": (a * t - c) ** 2, "edge": (a * u + c) ** 2, "penalty": 3 * a**2}, params={a: 2.0})
    ts, us = np.arange(7.0), np.array([1.0, -2.0, 5.0])
    loss, gradients = model.value_and_grad({t: ts, u: us, c: 0.5})
    assert loss == pytest.approx(np.mean((2 * ts - 0.5) ** 2) + np.mean((2 * us + 0.5) ** 2) + 12)
    assert gradients[a] == pytest.approx(np.mean(2 * (2 * ts - 0.5) * ts) + np.mean(2 * (2 * us + 0.5) * us) + 12)
    with pytest.raises(sn.DataError, match="rows"):
        model.loss({t: ts, u: us, c: np.ones(7)})


def test_outputs_come_as_declared_and_each_row_gets_one():
    slope = sn.grad(3 * t, t)  # It simplifies to a constant.
    model = sn.compile(output={"slope": slope, "big": sn.Tensor(t) > a, "a": a}, params={a: 1.5})
    for times in ([1.0, 2.0], [2.0], 2.0):
        result = model.predict({t: times})
        assert list(result) == ["slope", "big", "a"] and result["a"].shape == ()
        assert_array_equal(result["slope"], np.full(np.shape(times), 3.0), strict=True)
        assert_array_equal(result["big"], np.array(times) > 1.5, strict=True)


def test_one_example_takes_the_same_data_as_a_batch():
    model, features = network(), labelled()["x"]
    expected = model.predict({x: features})
    for row in range(3):
        for example in (features[row], features[row].tolist(), np.asfortranarray(features)[row]):
            assert_allclose(model.predict({x: example}), expected[row], rtol=1e-12, strict=True)
    assert_allclose(model.predict({"x": features[:1]}), expected[:1], rtol=1e-12, strict=True)
    assert_allclose(model.predict({x: features[:5]}), expected[:5], rtol=1e-12, strict=True)
    for bad in (features[0, :4], features[0] + 1j, np.ma.masked_less(features[0], 9)):
        model.predict({x: features[0]})
        with pytest.raises(sn.DataError, match="'x'"):
            model.predict({x: bad})


def test_threads_predict_on_one_model_at_once():
    model, features = network(), labelled(200)["x"]
    picks = [slice(row, row + 9) if row % 2 else row for row in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pick: model.predict({x: features[pick]}), picks))
    expected = model.predict({x: features})
    for pick, result in zip(picks, results):
        assert_allclose(result, expected[pick], rtol=1e-12)


def test_noise_is_fresh_for_each_row_and_call_and_follows_the_seed():
    def draws(seed):
        model = sn.compile(output=sn.random.normal(t, 1.0), seed=seed)
        return np.concatenate([model.predict({t: np.zeros(4)}) for _ in range(2)])

    assert len({*draws(0), *draws(1), *draws(2**40)}) == 24
    assert_array_equal(draws(0), draws(0))


def test_parameters_are_owned_copied_by_name_and_assignable():
    model = network(seed=1)
    assert same_params(model.params, network(seed=1).params) and not same_params(model.params, network().params)
    sampler = sn.compile(output=sn.Param("W1", 7, 5) @ x, params=model.params, dtype="float64")
    held = model.params[W1]
    model.params[W1] += 1
    model.params["b1"] = 2
    assert_array_equal(sampler.params["W1"], held)
    assert_array_equal(model.params["W1"], held + 1)
    assert_array_equal(model.params[b1], np.full(7, 2.0))
    assert W1 in model.params and "W3" not in model.params
    assert sn.compile(output=a * t, params=decay().params).params[a] == 1


@pytest.mark.parametrize(
    "key, value, message",
    [("W3", 0, "'W3' is not among"), (b1, np.ones(6), r"\(7,\).*\(6,\)"), (b1, np.nan, "nan"), (b1, "1", "text")],
)
def test_bad_assignments_change_nothing(key, value, message):
    model = network()
    with pytest.raises(sn.SymnetError, match=message):
        model.params = {W1: 0, key: value}
    assert same_params(model.params, network().params)


def test_bounds_apply_to_initial_and_assigned_values():
    rate, drift = sp.Symbol("rate", positive=True), sp.Symbol("drift", negative=True)
    model = sn.compile((rate + drift + a) ** 2, params=[rate, drift, a], bounds={a: (0.1, 0.3)}, dtype="float32")
    assert (model.params[rate], model.params[drift]) == (1, -1) and 0.299 < float(model.params[a]) <= 0.3
    for edge in (0.1, 0.3):
        model.params[a] = edge
        assert 0.1 <= float(model.params[a]) <= 0.3
    for key, value in ((rate, 0), (drift, 1), (a, 0.31)):
        with pytest.raises(sn.SymnetError, match="bounds"):
            model.params[key] = value


n = sp.Symbol("n")
REFUSED = [
    ({}, "nothing to compile"),
    ({"loss": z2}, r"shape \(3,\)"),
    ({"loss": {"fine": z2[0], "wide": z2}}, "'wide'"),
    ({"loss": sn.sum(b1 * sn.Param("b1", 7))}, "named 'b1'"),
    ({"loss": z2[y] + sp.Symbol("y")}, "named 'y'"),
    ({"loss": a * t, "params": {sp.Symbol("a", positive=True): 1}}, "named 'a'"),
    ({"loss": a * t, "params": {"A": 1}}, "none of them"),
    ({"loss": a * t, "params": {a: 1, "T": 1}}, "'T', which is not among 'a'"),
    ({"loss": z2[y], "params": {"b1": 0, "x": 1}}, "'x', which is not among"),
    ({"loss": a * t, "params": {a: 1, "K": decay().params[k]}}, "'K', which is not among"),
    ({"loss": a * t, "params": [a], "bounds": [(0, 1)]}, "bounds must map"),
    ({"loss": sp.sign(t) == u}, r"the loss is the constant False.*sp\.Eq.*sn\.sign"),
    ({"loss": {"errors": sp.sign(t) != u}}, "'errors' is the constant True"),
    ({"output": sp.Eq(t, t)}, "the output is the constant True"),
    ({"output": (t, np.False_)}, "output 1 is the constant False"),
    ({"output": {"hit": sp.sign(t) == u}}, "'hit' is the constant False"),
    ({"loss": z2[y], "params": [x]}, "'x' is neither"),
    ({"loss": sn.sum(sn.Input("s", n)) * n, "params": [n]}, "is a size"),
    ({"output": p}, "has no value"),
    ({"loss": a * t, "params": [a], "bounds": {t: (0, 1)}}, "'t' is not among"),
    ({"loss": a * t, "params": [a], "bounds": {a: (1, 0)}}, "within its bounds"),
    ({"loss": a * t, "params": [a], "bounds": {a: 0}}, "low, high"),
    ({"loss": a * t, "params": {a: -1}, "bounds": {a: (0, None)}}, "outside its bounds"),
    ({"loss": a * t, "dtype": "float16"}, "dtype"),
    ({"loss": a * t, "seed": 0.5}, "seed"),
]


@pytest.mark.parametrize("arguments, message", REFUSED)
def test_bad_declarations_are_refused(arguments, message):
    with pytest.raises(sn.SymnetError, match=message):
        sn.compile(**arguments)


def test_constant_boolean_metric_is_refused_and_its_fixes_work():
    w, v, label = sn.Param("w", init=1.0), sn.Input("v"), sn.Input("label")
    model = sn.compile((w * v - label) ** 2)
    data = {v: [-2.0, 3.0], label: [-1, -1]}
    for call in (lambda e: model.fit(data, metrics={"accuracy": e}), lambda e: model.value(e, data)):
        with pytest.raises(sn.SymnetError, match=r"constant False.*sp\.Eq.*sn\.sign"):
            call(sp.sign(t) == u)
    metrics = {"eq": sp.Eq(sp.sign(w * v), label), "tensor": sp.sign(w * v) == label, "constant": sn.Tensor(True)}
    history = model.fit(data, optimizer=sn.SGD(0), epochs=1, metrics=metrics)
    assert history.metrics == {"eq": [0.5], "tensor": [0.5], "constant": [1]}


@pytest.mark.parametrize("convert", [lambda params: params, lambda params: params.copy(), dict])
def test_params_of_a_larger_model_are_accepted(convert):
    assert dict(sn.compile(output=a * t, params=convert(decay().params)).params) == {"a": 1}


def test_a_missing_loss_or_output_is_named():
    with pytest.raises(sn.SymnetError, match="no output"):
        decay().predict(decaying())
    with pytest.raises(sn.SymnetError, match="no loss"):
        sn.compile(output=t**2).fit({t: [1.0]})


def test_formulas_summary_and_report(tmp_path):
    model = network()
    assert all(isinstance(equation, sp.Eq) for equation in model.derivation) and list(model.gradients) == [
        *model.params
    ]
    assert r"\delta" in model.latex() and model.latex() in model._repr_latex_() and "δ" in model.text()
    assert model.latex(expand=False) != model.latex()
    assert "66 parameters in float64" in model.summary() and "(7, 5)" in model.summary()
    assert "numba" in model.source and compile(model.source, "source", "exec")
    assert "<svg" in model.report(tmp_path / "page.html").read_text(encoding="utf-8")


def test_any_name_works():
    names = ["lambda", "np", 'it\'s "a"\nname']
    weight, first, second = map(sp.Symbol, names)
    model = sn.compile((weight * first - second) ** 2, params={weight: 2.0})
    assert model.value_and_grad({"np": [1.0, 2.0], names[2]: [0.0, 0.0]})[1]["lambda"] == 10


def test_every_gradient_has_the_models_type():
    _, gradients = sn.compile(a**2, params={a: 1.0, k: 2.0}).value_and_grad({})
    assert [gradient.dtype for gradient in gradients.values()] == [np.float64, np.float64]


def test_repeated_calls_of_one_shape_see_new_data_and_parameters():
    model, data = network(), labelled()
    for rows in (slice(0, 5), slice(5, 10), slice(3, 4)):
        model.params[W1] = model.params[W1] * 1.5
        few = {key: values[rows] for key, values in data.items()}
        loss, gradients = model.value_and_grad(few)
        expected_loss, expected = model.value_and_grad([few])  # Chunks go the long way.
        assert loss == pytest.approx(expected_loss) == model.loss(few)
        np.testing.assert_allclose(gradients[W1], expected[W1])
        np.testing.assert_allclose(model.predict(few), model.predict([few]))


def test_a_product_of_whole_numbers_does_not_wrap_on_its_way_to_a_real():
    n, k, table = sn.Input("n", dtype=int), sp.Symbol("k", integer=True), sn.Tensor(np.arange(5.0))
    pairs = sn.define("pairs", n * (n - 1))
    model = sn.compile(output=(pairs / 2, sp.sqrt(k * (k + 1) + 1), table[n * 0 + k * 0 + 2]), dtype="float32")
    results = model.predict({n: [3, 100_000], k: [1, 70_000]})
    np.testing.assert_allclose(results, [[3, 4_999_950_000], [3**0.5, 70_000.5], [2, 2]], rtol=1e-6)


def test_a_value_cannot_leave_a_step_by_a_side_door():
    kept = []
    sn.scan(lambda held, item: (kept.append(held) or held + item, None), 0.0, sn.Input("xs", 3))
    for declare in (sn.compile, lambda held: sn.compile(output={"held": held})):
        with pytest.raises(sn.SymnetError, match="inside a scan's step"):
            declare(kept[0])


def test_an_equation_is_not_a_loss():
    a, t, y = sp.symbols("a t y")
    with pytest.raises(sn.SymnetError, match="equation"):
        sn.compile(sp.Eq(a * t, y), params=[a])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_gradients_copy_as_a_plain_mapping(duplicate):
    scale, value = sp.symbols("scale value")
    assert duplicate(sn.compile(scale * value, params={scale: 1.0}).gradients)[scale] == value
    gradients = network().gradients
    assert str(duplicate(gradients)) == str(gradients)
