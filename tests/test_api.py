"""The public interface as a user meets it: each promise that the reference makes and no other file tests."""

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symnet as sn
from tests.model_cases import W1, a, decay, decaying, k, labelled, network, p, same_params, t, u, x, y


def test_a_formula_is_fitted_from_a_dataframe_and_keyed_by_symbol_or_name():
    model = decay()
    result = model.fit(pd.DataFrame(decaying()).assign(note="unused"), optimizer=sn.LeastSquares())
    assert model.params[k].shape == result.stderr[k].shape == ()
    assert model.params["k"] == pytest.approx(1.5) and result.stderr["k"] == result.stderr[k] < 1e-8
    assert list(model.params) == list(result.stderr) == list(model.gradients) == ["a", "k"]
    assert result.covariance.shape == (2, 2)


def test_a_formulas_gradient_is_plain_sympy():
    gradient, point = decay().gradients[k], {a: 2, k: 0.3, t: 1.5, u: 0.2}
    expected = float(sp.diff((a * sp.exp(-k * t) - u) ** 2, k).subs(point))
    assert float(gradient.subs(point)) == pytest.approx(expected)
    assert sp.lambdify(list(point), gradient)(*point.values()) == pytest.approx(expected)


def test_a_matrix_symbol_has_default_values_and_trains():
    W, v, target = sp.MatrixSymbol("W", 3, 5), sp.MatrixSymbol("x", 5, 1), sp.MatrixSymbol("y", 3, 1)
    e = (W * v).applyfunc(sp.tanh) - target
    model = sn.compile(sp.Trace(e.T * e), params=[W])
    rows = np.random.default_rng(0).normal(size=(64, 5, 1))
    history = model.fit({v: rows, target: np.tanh(rows[:, :3])}, optimizer=sn.Adam(0.05), epochs=100)
    assert model.dtype == "float32" and history.loss[-1] < 1e-3 * history.loss[0]


def test_an_unused_symbol_gets_a_zero_gradient_and_no_inputs_take_an_empty_mapping():
    model = sn.compile((a - 3) ** 2, params={a: 1.0, k: 2.0})
    loss, gradients = model.value_and_grad({})
    assert type(loss) is type(model.loss({})) is float
    assert (loss, gradients[a], gradients[k], model.gradients[k]) == (4, -4, 0, 0)
    model.fit({}, optimizer=sn.LBFGS())
    assert model.params[a] == pytest.approx(3) and model.params[k] == 2


def test_a_penalty_counts_once_against_the_means():
    model = sn.compile({"fit": (a * t - u) ** 2, "penalty": a**2}, params={a: 2.0})
    data = {t: [1, 2, 3], u: [0, 0, 0]}
    assert model.loss(data) == pytest.approx(4 * 14 / 3 + 4)
    assert model.value_and_grad(data)[1][a] == pytest.approx(4 * 14 / 3 + 4)


@pytest.mark.parametrize(
    "rule", [sn.SGD(0.1), sn.SGD(0.1, 0.9), sn.Adam(0.1), sn.AdamW(0.1), sn.LBFGS(), sn.LeastSquares()]
)
def test_bounds_and_signs_hold_under_every_optimiser(rule):
    rate = sp.Symbol("rate", positive=True)
    model = sn.compile((a - t) ** 2 + (rate - t) ** 2, params={a: 1.0, rate: 1.0}, bounds={a: (0.25, None)})
    model.fit({t: [-1, -2, -3]}, optimizer=rule, epochs=200)
    assert model.params[a] == pytest.approx(0.25, abs=1e-6) and model.params[a] >= 0.25
    assert 0 < model.params[rate] < 1e-6


def test_a_calls_own_learning_rate_applies_and_frozen_parameters_stay():
    model = network()
    model.fit(labelled(), optimizer=sn.Adam(0.1), epochs=1)
    before = dict(model.params)
    model.fit(labelled(), optimizer=sn.Adam(0), epochs=1)
    assert same_params(model.params, before)
    model.fit(labelled(), epochs=1, frozen=[W1, "b1"])
    assert [name for name in before if np.array_equal(model.params[name], before[name])] == ["W1", "b1"]


def test_a_sampler_copies_trained_values_and_draws_afresh():
    trained = network()
    sampler = sn.compile(output=sn.random.categorical(sn.log(p)), params=trained.params, dtype="float64")
    row = {x: np.tile(labelled()["x"][0], (4000, 1))}
    draws = sampler.predict(row)
    assert_allclose(np.bincount(draws) / 4000, trained.predict(row)[0], atol=0.03)
    assert not np.array_equal(draws, sampler.predict(row))
    trained.params[W1] = 0
    assert sampler.params[W1].any()


def test_initial_values_depend_only_on_the_declaration_and_the_seed():
    def declared(seed):
        v, scale, bias, W = sn.Input("v", 400), sn.Param("s"), sn.Param("b", 50), sn.Param("W", 50, 400)
        return sn.compile(scale * sn.sum(W @ v + bias), seed=seed).params

    first = declared(0)
    assert same_params(first, declared(0)) and not same_params(first, declared(1))
    assert first["s"] == 1 and not first["b"].any() and first["W"].var() == pytest.approx(1 / 400, rel=0.05)


def test_a_layer_used_twice_shares_its_weights_and_two_of_one_name_do_not():
    layer = sn.nn.Dense("a", 5, 5)
    assert len(sn.compile(sn.sum(layer(layer(x)))).params) == 2
    with pytest.raises(sn.SymnetError, match="two different"):
        sn.compile(sn.sum(layer(sn.nn.Dense("a", 5, 5)(x))))


def test_one_example_has_no_batch_axis_and_an_epoch_is_one_step():
    model, example = network(), {x: np.ones(5), y: 2}
    assert model.predict(example).shape == (3,)
    assert len(model.fit(example, epochs=3, batch_size=1).loss) == model.counters.steps == 3


def test_a_scan_takes_tuples_integers_and_plain_sympy():
    def step(carry, _):
        count, value = carry
        return (count + 1, sp.sin(value) * a), count

    (count, value), counts = sn.scan(step, (0, t), length=3)
    result = sn.compile(output={"count": count, "value": value, "counts": counts}, params={a: 2.0}).predict({t: 1.0})
    assert result["count"] == 3 and result["counts"].dtype.kind == "i"
    assert_array_equal(result["counts"], [0, 1, 2])
    assert result["value"] == pytest.approx(2 * np.sin(2 * np.sin(2 * np.sin(1))))


def test_sympy_differentiates_a_tensor_by_an_input_or_a_symbol():
    w = sn.Param("w", init=3.0)
    for time in (sn.Input("t"), t):
        model = sn.compile(output=sp.diff(sn.sin(w * time), time, 2))
        assert_allclose(model.predict({"t": [0.1, 0.2]}), -9 * np.sin([0.3, 0.6]))


def test_a_notebook_shows_the_latex_and_the_source_is_a_module():
    model = network()
    assert model.latex() in model._repr_latex_()
    assert "f'" in model.latex(expand=False) and "f'" not in model.latex()
    assert all(isinstance(line, sp.Eq) for line in model.derivation)
    assert "njit" in model.source and compile(model.source, "module", "exec")


def test_every_public_error_is_a_symnet_error():
    errors = [getattr(sn, name) for name in sn.__all__ if name.endswith("Error")]
    assert len(errors) > 1 and all(issubclass(error, sn.SymnetError) for error in errors)
