"""The gamma function and its ratios: exact at integers, and finite with right derivatives where poles cancel."""

import math

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import symnet as sn
from tests.language_helpers import value

x, y = sp.symbols("x y")
RATIOS = {"binomial": sp.binomial, "rf": sp.rf, "ff": sp.ff, "beta": sp.beta}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_factorial_is_exact(dtype):
    actual = sn.compile(output=sp.floor(sp.factorial(x)), dtype=dtype).predict({x: np.arange(172)})
    expected = np.array([float(math.factorial(n)) for n in range(171)] + [np.inf])
    expected[expected > np.finfo(dtype).max] = np.inf
    exact_count = 14 if dtype == "float32" else 23
    np.testing.assert_array_equal(actual[:exact_count], expected[:exact_count])
    np.testing.assert_allclose(actual, expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["binomial", "rf", "ff"])
def test_ratio_is_exact_at_integers(name, dtype):
    counts = range(-3 if name == "binomial" else 0, 62)
    points = [(n, k) for n in (*range(-12, 70), 400, 4000, 100_000) for k in counts]
    model = sn.compile(output=RATIOS[name](x, y), dtype=dtype)
    actual = model.predict(dict(zip((x, y), np.transpose(points))))
    limits = np.finfo(dtype)
    for (n, k), result in zip(points, actual.tolist(), strict=True):
        expected = int(RATIOS[name](n, k))
        if abs(expected) <= 2 ** (limits.nmant + 1):
            assert result == expected
        elif abs(expected) < float(limits.max) / 2:  # The error is that of the logarithms of the gammas.
            assert result == pytest.approx(expected, rel=4 * float(limits.eps) * math.lgamma(abs(n) + k + 2))


def test_reciprocals_are_correctly_rounded():
    for n, k in [(3, 4), (10, 1), (20, 15), (-3, 2), (2, -5)]:
        assert value(sp.beta(x, y), {x: n, y: k}) == float(mp.fdiv(1, round(1 / mp.beta(n, k))))
    assert value(sp.rf(x, y), {x: -2, y: -3}) == -1 / 60
    assert value(sp.ff(x, y), {x: 2, y: -3}) == 1 / 60


def test_quotient_of_factorials_is_exact():
    points = [(n, k) for n in range(23) for k in range(n + 1)]
    model = sn.compile(output=sp.factorial(x) / (sp.factorial(y) * sp.factorial(x - y)))
    assert model.predict(dict(zip((x, y), np.transpose(points)))).tolist() == [math.comb(*point) for point in points]
    assert model.predict({x: 500, y: 2}) == pytest.approx(math.comb(500, 2), rel=1e-11)


@pytest.mark.parametrize(
    "formula",
    [
        sp.binomial(x, 2),
        sp.binomial(x, 3) * sp.exp(x),
        sp.binomial(x, 30),
        sp.binomial(5, x),
        sp.rf(x, 3, evaluate=False),
        sp.ff(x, 3, evaluate=False),
        sp.factorial(x) / sp.factorial(x - 2),
        sp.gamma(x + 3) / sp.gamma(x),
    ],
    ids=str,
)
def test_derivatives_at_cancelling_poles(formula):
    function = sp.lambdify(x, formula, "mpmath")
    points = [-4, -3 + 1e-9, -2.5, -1, 0, 1, 2, 7]
    derivative = sn.Tensor(formula)
    for order in range(3):
        with mp.workdps(60):
            expected = [float(mp.diff(function, mp.mpf(point) + mp.mpf("1e-30"), order)) for point in points]
        actual = [value(derivative, {x: point}, prepared=True) for point in points]
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)
        derivative = derivative.diff(x)


@pytest.mark.parametrize("name", RATIOS)
@pytest.mark.parametrize("point", [(-2.25, 2), (2, -2.25), (-0.75, -1.5), (4.5, 1.25)], ids=str)
def test_mixed_second_derivative(name, point):
    with mp.workdps(40):
        expected = float(mp.diff(getattr(mp, name), point, (1, 1)))
    actual = value(sn.Tensor(RATIOS[name](x, y)).diff(x, y), dict(zip((x, y), point)), prepared=True)
    assert actual == pytest.approx(expected, rel=1e-10)


def test_beta_gradient_at_a_cancelling_pole():
    for formula in (sp.beta(x, y), sp.beta(y, x)):  # Each is 1 / (x (x + 1)) at y = 2.
        assert value(sn.grad(formula, x), {x: -3, y: 2}, prepared=True) == pytest.approx(5 / 36)


def test_log_binomial_does_not_overflow():
    result, gradient = sn.compile(sp.log(sp.binomial(x, y)), params={x: 5000.0}).value_and_grad({y: [2000.0]})
    assert result == pytest.approx(math.log(math.comb(5000, 2000)), rel=1e-12)
    assert gradient[x] == pytest.approx(float(mp.digamma(5001) - mp.digamma(3001)), rel=1e-12)
