"""What LeastSquares counts as an observation, and whether its standard errors are right."""

from functools import partial

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy import optimize, stats

import symnet as sn

pytestmark = pytest.mark.filterwarnings("error")

a, b, k, t, y, z = sp.symbols("a b k t y z")
CURVE = a * sp.exp(-k * t)
START = {a: 1.0, k: 0.5}
TIGHT = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14}
f, target = sn.Tensor(CURVE), sn.Tensor(y)
valid, weight, sigma = sn.Input("valid", dtype=bool), sn.Input("weight"), sn.Input("sigma")


def make_decay(row_count=40, seed=0):
    times = np.linspace(0, 4, row_count)
    return times, 2.5 * np.exp(-1.3 * times) + np.random.default_rng(seed).normal(0, 0.05, row_count)


def check_against_curve_fit(result, times, targets):
    expected, covariance = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), times, targets, [1, 0.5], **TIGHT)
    assert result.converged and result.observations == len(times)
    assert_allclose(result.estimates, expected, rtol=1e-6)
    assert_allclose(result.covariance, covariance, rtol=1e-5)


def fit_loss(loss, data, params=START, **options):
    return sn.compile(loss, params=params).fit(data, optimizer=sn.LeastSquares(**options))


# Terms with their own rows


@pytest.mark.parametrize("row_count", [100, 3000])
def test_terms_match_curve_fit_on_concatenated_rows(row_count):
    first, second = make_decay(row_count), make_decay(10, seed=1)
    loss = {"many": (CURVE - y) ** 2, "few": (a * sp.exp(-k * b) - z) ** 2}
    result = fit_loss(loss, dict(zip((t, y, b, z), (*first, *second))))
    check_against_curve_fit(result, *np.concatenate([first, second], axis=1))


@pytest.mark.parametrize("absolute_sigma", [False, True])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_interval_coverage_with_unequal_terms(reduction, absolute_sigma):
    model = sn.compile({"many": (a * t - y) ** 2, "few": (a + b - z) ** 2, "edge": (a - k) ** 2}, params=[a, b])
    solver = sn.LeastSquares(absolute_sigma, reduction=reduction)
    rng = np.random.default_rng(0)
    times = np.linspace(0, 1, 1000)
    trial_count = 250
    covered = np.zeros(2)
    for _ in range(trial_count):
        data = {t: times, y: rng.normal(2 * times), z: rng.normal(5, 1, 10), k: rng.normal(2, 1, 10)}
        result = model.fit(data, optimizer=solver)
        half_widths = stats.t.ppf(0.975, result.degrees_of_freedom) * np.sqrt(np.diag(result.covariance))
        covered += np.abs(result.estimates - [2, 3]) <= half_widths
    low, high = stats.binom.interval(0.999, trial_count, 0.95)
    assert np.all((low <= covered) & (covered <= high)), covered / trial_count


@pytest.mark.parametrize("row_count", [50, 3000])
def test_mean_reduction_has_the_variance_of_two_averaged_means(row_count):
    rng = np.random.default_rng(0)
    data = {y: rng.normal(size=row_count), z: rng.normal(size=10)}
    result = fit_loss({"y": (a - y) ** 2, "z": (a - z) ** 2}, data, [a], absolute_sigma=True, reduction="mean")
    assert_allclose(result.estimates, (data[y].mean() + data[z].mean()) / 2)
    assert_allclose(result.covariance, (1 / row_count + 1 / 10) / 4)
    assert_allclose(result.chi_squared, np.sum((np.r_[data[y], data[z]] - result.estimates) ** 2))


CONSTRAINTS = {
    "dict": {"data": (a - y) ** 2, "constraint": (a - 10) ** 2},
    "sum": (a - y) ** 2 + (a - 10) ** 2,
    "scalar input": (a - y) ** 2 + (a - z) ** 2,
    "hypot": sn.hypot(a - y, a - 10) ** 2,
    "stack": sn.sum(sn.stack([a - y, a - 10]) ** 2),
    "norm of stack": np.linalg.norm(sn.stack([a - y, a - 10])) ** 2,
    "expanded": sp.expand((a - y) ** 2 + (a - 10) ** 2),
}


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_constraint_is_one_observation(name):
    result = fit_loss(CONSTRAINTS[name], {y: np.zeros(9), z: 10.0}, {a: 0.0}, absolute_sigma=True)
    assert result.observations == 10
    assert_allclose([*result.estimates, result.stderr[a], result.chi_squared], [1, 10**-0.5, 90])


# Masks

MASKS = {
    "where square": sn.where(valid, (f - y) ** 2, 0),
    "where residual": sn.where(valid, f - y, 0) ** 2,
    "where negated": sn.where(~valid, 0, f - y) ** 2,
    "where both sides": (sn.where(valid, f, 0) - sn.where(valid, y, 0)) ** 2,
    "where fills the target": (f - sn.where(valid, y, f)) ** 2,
    "where with weight": sn.where(valid, ((f - y) / sigma) ** 2, 0),
    "where of abs": sn.where(valid, abs(f - y), 0) ** 2,
    "where of hypot": sn.where(valid, sn.hypot(f - y, 0), 0) ** 2,
    "where in stack": sn.sum(sn.stack([sn.where(valid, f - y, 0), 0]) ** 2),
    "Piecewise": sp.Piecewise((CURVE - y, weight > 0), (0, True)) ** 2,
    "weight": weight * (f - y) ** 2,
    "boolean factor": (valid * (f - y)) ** 2,
    "real factor": (weight * (f - y)) ** 2,
    "distributed factor": (weight * f - weight * y) ** 2,
    "infinite sigma": ((f - y) / sigma) ** 2,
    "blend": (valid * f + (1 - valid) * target - y) ** 2,
}


def make_masked_data(row_count=40, fill=7.0):
    times, targets = make_decay(row_count)
    mask = np.arange(row_count) % 3 > 0
    data = {t: times, y: np.where(mask, targets, fill), valid: mask, weight: mask * 1.0}
    return data | {sigma: np.where(mask, 1, np.inf)}, times[mask], targets[mask]


@pytest.mark.parametrize("name", MASKS)
def test_masked_rows_are_not_observations(name):
    data, times, targets = make_masked_data()
    check_against_curve_fit(fit_loss(MASKS[name], data), times, targets)


@pytest.mark.parametrize("row_count", [40, 3000])
@pytest.mark.parametrize("name", ["where square", "where residual", "where with weight"])
def test_masked_nan_reaches_no_residual_or_derivative(name, row_count):
    data, times, targets = make_masked_data(row_count, fill=np.nan)
    data |= {leaf: np.where(data[valid], data[leaf], np.nan) for leaf in (t, sigma)}
    check_against_curve_fit(fit_loss(MASKS[name], data), times, targets)


def test_masked_nan_behind_matrix_product():
    rng = np.random.default_rng(0)
    design, targets, mask = rng.normal(size=(20, 3)), rng.normal(size=20), np.arange(20) % 4 > 0
    c, x = sn.Param("c", 3), sn.Input("x", 3)
    data = {x: np.where(mask[:, None], design, np.nan), y: targets, valid: mask}
    result = fit_loss(sn.where(valid, (c @ x - y) ** 2, 0), data, None)
    assert_allclose(result.estimates, np.linalg.lstsq(design[mask], targets[mask])[0])


def test_data_point_at_origin_is_an_observation():
    result = fit_loss((a * t - y) ** 2, {t: [0, 1, 2, 3], y: [0, 1.1, 1.9, 3.2]}, [a])
    assert result.observations == 4


# Vectors

n = sp.Symbol("n")
e = a * sn.exp(-k * sn.Input("t", n)) - sn.Input("y", n)
keep = sn.Input("keep", n, dtype=bool)
masked = sn.where(keep, e, 0)
VECTORS = {
    "sum": sn.sum(masked**2),
    "dot": masked @ masked,
    "norm": np.linalg.norm(masked) ** 2,
    "norm times norm": np.linalg.norm(masked) * np.linalg.norm(masked),
    "scaled norm": (np.linalg.norm(e * keep) / 3) ** 2,
    "root": sn.sqrt(sn.sum(masked**2)) ** 2,
    "half power": (sn.sum(masked * masked) ** 0.5) ** 2,
    "reversed": sn.sum(masked[::-1] ** 2),
    "padded": sn.sum(sn.pad(masked, 2) ** 2),
    "concatenated": sn.sum(sn.concat([masked[:3], (e * keep)[3:]]) ** 2),
    "scan of squares": sn.scan(lambda total, x: (total + x**2, None), 0.0, masked)[0],
    "mask in scan": sn.scan(lambda total, x: (total + sn.where(x[0], x[1], 0) ** 2, None), 0.0, (keep, e))[0],
    "mask in scan output": sn.sum(sn.scan(lambda c, x: (c, sn.where(x[0], x[1], 0)), 0.0, (keep, e))[1] ** 2),
}


@pytest.mark.parametrize("name", VECTORS)
def test_masked_vector_in_ragged_rows(name):
    data, times, targets = make_masked_data()
    rows = {key: np.split(data[leaf], [5, 20]) for key, leaf in [("t", t), ("y", y), ("keep", valid)]}
    check_against_curve_fit(fit_loss(VECTORS[name], rows), times, targets)


def test_masked_quadratic_form():
    data, times, targets = make_masked_data(12)
    loss = masked @ sn.Input("W", n, n) @ masked
    result = fit_loss(loss, {"t": data[t], "y": data[y], "keep": data[valid], "W": np.eye(12)})
    check_against_curve_fit(result, times, targets)


def test_norms_along_an_axis_count_each_component():
    x, center = sn.Input("x", 20, 2), sn.Param("center", 2)
    points = np.random.default_rng(0).normal(size=(20, 2))
    result = fit_loss(sn.sum(np.linalg.norm(x - center, axis=1) ** 2), {x: points}, None)
    assert_allclose(result.stderr[center], np.sqrt(np.sum((points - points.mean(axis=0)) ** 2) / 38 / 20))


def test_distance_residual_is_one_observation():
    angles = np.linspace(0, 6, 12)
    result = fit_loss((sn.hypot(t - a, y) - b) ** 2, {t: 1 + 2 * np.cos(angles), y: 2 * np.sin(angles)}, [a, b])
    assert result.observations == 12
    assert_allclose(result.estimates, [1, 2])


# Other spellings


@pytest.mark.parametrize("factor", [1, 0.37, 1 / sp.Symbol("c") ** 2], ids=str)
def test_expanded_square(factor):
    times, targets = make_decay()
    result = fit_loss(sp.expand(factor * (CURVE - y) ** 2), {t: times, y: targets, "c": 3.0})
    check_against_curve_fit(result, times, targets)


def test_expanded_square_of_vectors():
    times, targets = make_decay()
    prediction, observed = a * sn.exp(-k * sn.Input("t", n)), sn.Input("y", n)
    result = fit_loss(sn.sum(prediction**2 - 2 * prediction * observed + observed**2), {"t": times, "y": targets})
    check_against_curve_fit(result, times, targets)


NOT_SQUARES = [
    CURVE**2 - 3 * CURVE * y + y**2,
    CURVE**2 - 2 * CURVE * y + y**2 + sp.sin(a),
    (sn.Tensor((CURVE - y) ** 2) + 1) / a,
    (CURVE - y) ** 2 / (1 + abs(CURVE - y)),
    np.linalg.norm(sn.stack([CURVE - y, a])),
]


@pytest.mark.parametrize("loss", NOT_SQUARES, ids=range(len(NOT_SQUARES)))
def test_near_squares_are_refused(loss):
    with pytest.raises(sn.SymnetError, match="sum of squares"):
        fit_loss(loss, dict(zip((t, y), make_decay())))


@pytest.mark.parametrize("curve", [CURVE, a * (t + 1) ** -k, a / (1 + k * t), a / sp.sqrt(1 + k * t)], ids=str)
@pytest.mark.parametrize("power", [1, sp.S.Half], ids=["relative", "Pearson"])
def test_weight_that_depends_on_parameters(curve, power):
    times = np.linspace(0, 4, 40)
    predict = partial(sp.lambdify([t, a, k], curve), times)
    targets = predict(2, 0.8) * np.random.default_rng(0).normal(1, 0.02, 40)
    result = fit_loss(((curve - y) / curve**power) ** 2, {t: times, y: targets})
    expected = optimize.least_squares(
        lambda p: (predict(*p) - targets) / predict(*p) ** float(power), [1, 0.5], **TIGHT
    )
    assert_allclose(result.estimates, expected.x, rtol=1e-6)
    assert_allclose(result.covariance, np.linalg.inv(expected.jac.T @ expected.jac) * 2 * expected.cost / 38, rtol=1e-4)


def test_sum_of_squares_over_a_parameter():
    times, targets = make_decay()
    data = {"t": times, "y": targets}
    expected = fit_loss(sn.sum((e / a) ** 2), data)
    for loss in (sn.sum(e**2) / a**2, (np.linalg.norm(e) / a) ** 2):
        assert_allclose(fit_loss(loss, data).covariance, expected.covariance, rtol=1e-6)


# Convergence


@pytest.mark.parametrize("row_count", [51, 2501])
@pytest.mark.parametrize("solver", [sn.LeastSquares(), sn.LBFGS()], ids=repr)
def test_start_on_a_cusp(solver, row_count):
    temperatures = 10 + 50 * np.arange(row_count) / (row_count - 1)
    model = sn.compile((a * sp.Max(1 - t / b, 0) ** k - y) ** 2, params={a: 2.0, b: 50.0, k: 0.5})
    model.fit({t: temperatures, y: 3 * np.maximum(1 - temperatures / 45.51, 0) ** 0.7}, optimizer=solver)
    assert_allclose([model.params[p] for p in (a, b, k)], [3, 45.51, 0.7], rtol=1e-6)


@pytest.mark.parametrize("solver", [sn.LeastSquares(), sn.LBFGS()], ids=repr)
@pytest.mark.parametrize(("start", "observed", "expected"), [(0.0, 2.0, 4.0), (1.0, -2.0, 0.0)])
def test_infinite_derivative_on_a_bound(solver, start, observed, expected):
    model = sn.compile((sp.sqrt(a) - y) ** 2, params={a: start}, bounds={a: (0, None)})
    assert model.fit({y: [observed - 1, observed + 1]}, optimizer=solver).converged
    assert_allclose(model.params[a], expected, rtol=1e-7, atol=1e-20)


def test_start_on_a_saddle():
    times, targets = make_decay()
    result = fit_loss((a**2 * sp.exp(-k * t) - y) ** 2, {t: times, y: targets}, {a: 0.0, k: 1.0})
    expected = fit_loss((CURVE - y) ** 2, {t: times, y: targets}).estimates
    assert_allclose([result.estimates[0] ** 2, result.estimates[1]], expected, rtol=1e-6)


@pytest.mark.parametrize("bounds", [{}, {k: (0, 1.29)}], ids=["free", "bounded"])
@pytest.mark.parametrize("solver", [sn.LeastSquares, sn.LBFGS])
def test_good_fits_converge_at_any_tolerance(solver, bounds):
    model = sn.compile((CURVE - y) ** 2, params=START, bounds=bounds)
    for seed in range(6):
        data = dict(zip((t, y), make_decay(seed=seed)))
        losses = {}
        for tolerance in (0, 1e-12, 1e-6, 1e-3, 1e-2, 0.1):
            model.params = START
            assert model.fit(data, optimizer=solver(tolerance=tolerance)).converged
            losses[tolerance] = model.loss(data)
        assert all(loss <= losses[0] * (1 + 2 * tolerance + 1e-12) for tolerance, loss in losses.items())


def test_matrix_parameter_is_fitted_in_float64():
    table = sn.Param("table", init=np.array([[4, 2460000.4]]))
    times = 2460000 + np.linspace(0, 1, 50)
    model = sn.compile((table[0, 0] * sn.exp(-(((t - table[0, 1]) / 0.2) ** 2)) - y) ** 2)
    model.fit({t: times, y: 5 * np.exp(-(((times - 2460000.45) / 0.2) ** 2))}, optimizer=sn.LeastSquares())
    assert model.dtype == "float64"
    assert_allclose(model.params[table], [[5, 2460000.45]], rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (429228004229950.0, 17, "429228004229950"),
        (429228000000000.0, 17, "429228000000000"),
        (2460000.45, 2e-5, "2460000.450000"),
        (-1.234567891234e-20, 3e-31, "-1.234567891234e-20"),
        (2.5, 0.125, "2.5000000"),
    ],
)
def test_summary_prints_the_significant_digits(value, error, text):
    result = fit_loss((a - y) ** 2, {y: [1.0, 2.0]}, [a])
    result.estimates = np.array([value])
    result.covariance = np.array([[error**2]])
    assert result.summary().splitlines()[1].split()[1] == text
    assert f"<td>{text}</td>" in result._repr_html_()
