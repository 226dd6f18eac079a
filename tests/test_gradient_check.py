"""`check_gradients` passes right gradients and fails wrong ones, at an optimum as elsewhere."""

import numpy as np
import pytest
import sympy as sp

import symnet as sn

a, b, k, t, y = sp.symbols("a b k t y")
TIMES = np.linspace(0, 4, 40)
DECAY = (a * sp.exp(-k * t) + b - y) ** 2


def scale_gradient(value, factor):
    """`value`, with a gradient that is `factor` times the right one."""
    value = sn.Tensor(value)
    return factor * value - (factor - 1) * sn.stop_gradient(value)


def make_decay(noise, seed=0, amplitude=1.0):
    errors = np.random.default_rng(seed).normal(0, noise, 40)
    return {t: TIMES, y: amplitude * (2.5 * np.exp(-1.3 * TIMES) + errors)}


def fit_decay(data, amplitude=1.0):
    model = sn.compile(DECAY, params={a: amplitude, b: 0.0, k: 1.0})
    assert model.fit(data, optimizer=sn.LeastSquares(tolerance=0)).converged
    return model


@pytest.mark.parametrize("amplitude", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("noise", [0, 1e-8, 0.1])
def test_right_gradient_passes_at_optimum(noise, amplitude):
    data = make_decay(noise, amplitude=amplitude)
    assert fit_decay(data, amplitude).check_gradients(data)


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("factor", [0, -1, 1.001, 2])
def test_scaled_gradient_fails_at_optimum(noise, factor):
    data = make_decay(noise)
    optimum = dict(fit_decay(data).params)
    loss = (a * sn.exp(-scale_gradient(k, factor) * t) + b - y) ** 2
    check = sn.compile(loss, params={s: optimum[s.name] for s in (a, b, k)}).check_gradients(data)
    assert not check and check.errors[k] > 5e-4


def test_biased_gradient_fails_at_optimum():
    data = make_decay(0.1)
    optimum = dict(fit_decay(data).params)
    loss = DECAY + 1e-8 * (b - sn.stop_gradient(b))
    check = sn.compile(loss, params={s: optimum[s.name] for s in (a, b, k)}).check_gradients(data)
    assert check.errors[b] > check.tolerance > check.errors[a]


@pytest.mark.parametrize("value", [0.0, 1e-17])
def test_optimum_at_zero(value):
    assert sn.compile(a**2 + a**3 + 1, params={a: value}).check_gradients({})
    assert not sn.compile(a * sn.stop_gradient(a) + 1, params={a: value}).check_gradients({})


@pytest.mark.parametrize("offset", [0.0, 0.05])
def test_narrow_peak_at_large_coordinate(offset):
    times = 2460000 + np.linspace(0, 1, 50)
    data = {t: times, y: np.exp(-(((times - 2460000.45) / 0.2) ** 2))}
    for factor in (1, 1.01):
        loss = (sn.exp(-(((t - scale_gradient(b, factor)) / 0.2) ** 2)) - y) ** 2
        assert bool(sn.compile(loss, params={b: 2460000.45 + offset}).check_gradients(data)) == (factor == 1)


def test_matrix_parameter_passes_at_optimum():
    rng = np.random.default_rng(0)
    W, x, target = sn.Param("W", 2, 3), sn.Input("x", 3), sn.Input("target", 2)
    data = {x: rng.normal(size=(50, 3)), target: rng.uniform(-0.5, 0.5, (50, 2))}
    model = sn.compile(sn.sum((sn.tanh(W @ x) - target) ** 2), dtype="float64")
    assert model.fit(data, optimizer=sn.LBFGS()).converged
    assert model.check_gradients(data)


def test_unused_parameter_passes_and_kink_differs():
    check = sn.compile(sn.where(a > 0, a, 0) + 1, params={a: 0.0, b: 2.0}).check_gradients({})
    assert check.errors[a] > 0.1 and check.errors[b] == 0
