"""LBFGS reaches the minimum at any scale, and reports convergence nowhere else."""

import tracemalloc
import warnings
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy import optimize

import symnet as sn

pytestmark = pytest.mark.filterwarnings("error")

a, b, c, k, t, y = sp.symbols("a b c k t y")
DAYS = np.arange(30.0)
READINGS = 5 + 0.2 * DAYS + np.random.default_rng(0).normal(0, 0.1, 30)


def minimize(loss, params, data=None, tolerance=1e-15, **options):
    """The parameters at which LBFGS has converged."""
    model = sn.compile(loss, params=params, **options)
    assert model.fit(data or {}, optimizer=sn.LBFGS(tolerance=tolerance)).converged
    return np.concatenate(list(model.params.values()), axis=None)


def make_regression(size):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(2 * size + 50, size))
    w, x = sn.Param("w", size, init=0.0), sn.Input("x", size)
    return w, (w @ x - y) ** 2, design, design @ rng.normal(size=size) + rng.normal(0, 0.1, len(design))


# Scales


@pytest.mark.parametrize("tolerance", [1e-15, 1e-3])
@pytest.mark.parametrize(("interval", "dtype"), [(86400, "float64"), (1, "float64"), (86400, "float32")])
def test_line_against_unix_time(interval, dtype, tolerance):
    data = {t: 1.7e9 + interval * DAYS, y: READINGS}
    _, slope = minimize((a + b * t - y) ** 2, {a: 0.0, b: 0.0}, data, tolerance, dtype=dtype)
    assert_allclose(slope * interval, np.polyfit(DAYS, READINGS, 1)[0], rtol=1e-6 if tolerance < 1e-6 else 1e-3)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("amplitude", "duration"), [(1e9, 1), (1e9, 1e9), (1e-9, 1e9), (1e-9, 1e-9)])
def test_decay_from_zero_at_any_scale(amplitude, duration, dtype):
    times = np.linspace(0, 4, 40)
    data = {t: duration * times, y: amplitude * (2 * np.exp(-1.3 * times) + 0.5)}
    actual = minimize((a * sp.exp(-k * t) + c - y) ** 2, {a: 0.0, k: 0.0, c: 0.0}, data, dtype=dtype)
    assert_allclose(actual, [2 * amplitude, 1.3 / duration, 0.5 * amplitude], rtol=1e-5)


@pytest.mark.parametrize("size", [10, 100])
@pytest.mark.parametrize("is_bounded", [False, True])
def test_vector_with_unlike_scales(size, is_bounded):
    w, loss, design, targets = make_regression(size)
    scales = np.logspace(-9, 9, size)
    actual = minimize(loss, None, {"x": design * scales, y: targets}, bounds={w: (0, None)} if is_bounded else None)
    expected = (optimize.nnls if is_bounded else np.linalg.lstsq)(design, targets)[0]
    assert_allclose(actual * scales, expected, atol=1e-6)


def test_unix_time_among_many_features():
    _, loss, design, targets = make_regression(100)
    design[:, 0] = 1
    expected = np.linalg.lstsq(design, targets)[0]
    design[:, 1] = 1.7e9 + 1e6 * design[:, 1]
    assert_allclose(minimize(loss, None, {"x": design, y: targets})[1] * 1e6, expected[1], rtol=1e-6)


@pytest.mark.parametrize(("offset", "dtype"), [(1e12, "float64"), (-1e20, "float64"), (1e6, "float32")])
def test_large_loss_offset(offset, dtype):
    loss = 100 * (b - a**2) ** 2 + (1 - a) ** 2 + c
    assert_allclose(minimize(loss, {a: -1.2, b: 1.0}, {c: offset}, dtype=dtype), 1, rtol=1e-6)


# Stationary points


@pytest.mark.parametrize("loss", [(a * b - 1) ** 2 + c**2, (a * b * c - 1) ** 2, 1 + sp.cos(a) + b**4 + c**2], ids=str)
def test_leaves_a_saddle_at_zero(loss):
    actual = minimize(loss, {a: 0.0, b: 0.0, c: 0.0})
    assert loss.subs(dict(zip((a, b, c), actual))) < 1e-14


def test_leaves_a_maximum_for_the_nearest_minimum():
    assert_allclose(abs(minimize(sp.cos(a), {a: 0.0})), np.pi)


def test_leaves_a_saddle_among_many_parameters():
    w = sn.Param("w", 300, init=0.0)
    assert_allclose(abs(minimize(sn.sum(w[1:] ** 2) + (w[0] ** 2 - 1) ** 2, None)[0]), 1)


@pytest.mark.parametrize("center", [6.0, 12.0, 26.0, 40.0, 1000.0])
def test_plateau_is_left_or_reported(center):
    p, times = sn.Param("p", init=np.array([1, center, 0])), np.linspace(-1, 1, 20)
    model = sn.compile((p[0] * sn.exp(-((t - p[1]) ** 2)) + p[2] - y) ** 2)
    with warnings.catch_warnings(action="ignore", category=sn.FitWarning):
        result = model.fit({t: times, y: np.exp(-(times**2))}, optimizer=sn.LBFGS(), epochs=300)
    assert result.converged == (result.loss[-1] < 1e-20)


@pytest.mark.parametrize("loss", [sp.exp(-a) + 1, 1 / a + 1, 1 - sp.exp(-((a - 500) ** 2))], ids=str)
@pytest.mark.parametrize("start", [0.1, 1.0])
def test_asymptote_is_not_a_minimum(loss, start):
    model = sn.compile(loss + (b - 1) ** 2, params={a: start, b: 0.0}, bounds={a: (0, None)})
    with pytest.warns(sn.FitWarning, match="plateau"):
        assert not model.fit({}, optimizer=sn.LBFGS()).converged


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("function", [sp.atan, sp.tanh])
def test_asymptote_at_loose_tolerance(function, dtype):
    model = sn.compile(function(a) + (b - 1) ** 2, params={a: 1.0, b: 0.0}, dtype=dtype)
    with pytest.warns(sn.FitWarning, match="not converged"):
        model.fit({}, optimizer=sn.LBFGS(tolerance=1e-4))


@pytest.mark.parametrize("prediction", [a + b, a * b, a + b * t, a], ids=str)
def test_redundant_parameter_converges(prediction):
    actual = minimize((prediction - y) ** 2, {a: 1.0, b: 2.0}, {t: 0 * DAYS, y: READINGS})
    assert_allclose(float(prediction.subs({a: actual[0], b: actual[1], t: 0})), READINGS.mean())


def test_separable_logistic_regression_has_no_minimum():
    model = sn.compile(sp.log(1 + sp.exp(-y * (a + b * t))), params={a: 0.0, b: 0.0})
    with pytest.warns(sn.FitWarning, match="plateau"):
        model.fit({t: DAYS, y: np.sign(DAYS - 10.5)}, optimizer=sn.LBFGS())


def test_softmax_does_not_drift_along_its_redundant_direction():
    rng = np.random.default_rng(0)
    loss = sn.nn.cross_entropy(sn.nn.Dense(1, 4, 3)(sn.Input("x", 4)), sn.Input("label", dtype=int))
    data = {"x": rng.normal(size=(300, 4)), "label": rng.integers(0, 3, 300)}
    assert np.abs(minimize(loss, None, data, dtype="float64")).max() < 2


# Kinks


def test_least_absolute_deviations_match_linear_program():
    constraints = np.c_[np.ones(30), DAYS, np.eye(30), -np.eye(30)]
    bounds = [(None, None)] * 2 + [(0, None)] * 60
    expected = optimize.linprog(np.r_[0, 0, np.ones(60)], A_eq=constraints, b_eq=READINGS, bounds=bounds).x[1]
    _, slope = minimize(abs(a + b * t - y), {a: 0.0, b: 0.0}, {t: 1.7e9 + 86400 * DAYS, y: READINGS})
    assert_allclose(slope * 86400, expected, rtol=1e-6)


def test_follows_a_curved_kink():
    assert_allclose(minimize(8 * abs(b - a**2) + (1 - a) ** 2, {a: -1.2, b: 1.0}), 1, rtol=1e-5)


def test_hinge_at_zero_loss_converges():
    assert minimize(sp.Max(0, 1 - a), {a: 0.0}) >= 1


def test_relu_network_converges_at_loose_tolerance():
    inputs = np.random.default_rng(0).normal(size=(100, 2))
    data = {"x": inputs, y: np.abs(inputs[:, 0]) + inputs[:, 1]}
    network = sn.nn.MLP([2, 20, 1], sn.nn.relu)
    loss = (network(sn.Input("x", 2))[0] - y) ** 2 + 1e-3 * sn.nn.l2(*network.params)
    result = sn.compile(loss).fit(data, optimizer=sn.LBFGS(tolerance=1e-4))
    assert result.converged and result.loss[-1] < 0.01 * data[y].var()


# Memory


@pytest.mark.slow
def test_memory_follows_the_iterations_taken():
    size = 1_100_000  # 2 × history × size exceeds 2³¹.
    w = sn.Param("w", size, init=0.0)
    model = sn.compile(sn.sum((w - 3) ** 2))
    tracemalloc.start()
    result = model.fit({}, optimizer=sn.LBFGS(history=1000))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.converged and peak_bytes < 32 * 8 * size
    assert_allclose(model.params[w], 3)


def test_model_beyond_memory_is_refused(monkeypatch):
    model = sn.compile(sn.sum(sn.Param("w", 2_000_000, init=1.0) ** 2))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**28))
    with pytest.raises(sn.SymnetError, match="LBFGS on 2,000,000 parameters would take"):
        model.fit({}, optimizer=sn.LBFGS())
