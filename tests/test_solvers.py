"""LBFGS and LeastSquares, against SciPy's and NumPy's own fits and against answers worked out by hand."""

import warnings

import numpy as np
import pytest
import sympy as sp
from scipy.optimize import curve_fit, nnls

import symnet as sn
from symnet.model.watchers import Progress

pytestmark = pytest.mark.filterwarnings("error")
both = pytest.mark.parametrize("solver", [sn.LBFGS(), sn.LeastSquares()], ids=["LBFGS", "LeastSquares"])

a, b, k, t, y, s, w = sp.symbols("a b k t y s w")
r = a * sp.exp(-k * t) - y
TIGHT = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14}


def decaying(rows=40):
    rng = np.random.default_rng(0)
    times, sigma = np.linspace(0, 4, rows), rng.uniform(0.02, 0.1, rows)
    return {"t": times, "y": 2.5 * np.exp(-1.3 * times) + sigma * rng.normal(size=rows), "s": sigma, "w": sigma**-2}


def decay(loss=r**2, **options):
    return sn.compile(loss, params={a: 1.0, k: 0.5}, **options)


def reference(data, **options):
    return curve_fit(lambda t, a, k: a * np.exp(-k * t), data["t"], data["y"], [1, 0.5], **options, **TIGHT)


def linear(rows=30, width=4, outputs=()):
    rng = np.random.default_rng(1)
    inputs = rng.normal(size=(rows, width))
    return inputs, inputs @ rng.normal(size=(width, *outputs)) + 0.1 * rng.normal(size=(rows, *outputs))


def values(model):
    return np.concatenate(list(model.params.values()), axis=None)


def close(found, expected, tolerance=1e-6):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * 1e-3 * np.abs(expected).max())


# Both solvers


@both
def test_the_minimum_and_its_history(solver):
    data, model = decaying(), decay()
    result = model.fit(data, optimizer=solver)
    close(values(model), reference(data)[0])
    assert result.converged and result.iterations == len(result.loss) > 2
    assert result.loss[-1] == pytest.approx(model.loss(data), rel=1e-12)
    assert np.all(np.diff(result.loss) <= 1e-12)
    assert model.fit(data, optimizer=solver).loss[-1] == pytest.approx(result.loss[-1], rel=1e-12)


@both
def test_a_bound_is_reached_exactly(solver):
    data, model = decaying(), decay(bounds={k: (0, 0.9)})
    assert model.fit(data, optimizer=solver).converged
    shape = np.exp(-0.9 * data["t"])
    assert model.params[k] == 0.9
    close(model.params[a], shape @ data["y"] / (shape @ shape))


@both
@pytest.mark.parametrize("start", [0.0, 1.0])
def test_many_bounds_at_once(solver, start):
    inputs, targets = linear(width=8)
    c, x = sn.Param("c", 8, init=start), sn.Input("x", 8)
    model = sn.compile((c @ x - y) ** 2, bounds={c: (0, None)})
    assert model.fit({x: inputs, y: targets}, optimizer=solver).converged
    expected = nnls(inputs, targets)[0]
    close(model.params[c], expected)
    assert np.array_equal(model.params[c] == 0, expected == 0) and not expected.all()


@both
def test_a_sign_assumption_is_a_bound(solver):
    p = sp.Symbol("p", positive=True)
    model = sn.compile((p - y) ** 2, params={p: 1.0})
    assert model.fit({y: [-1.0, -2.0]}, optimizer=solver).converged
    assert 0 < model.params[p] < 1e-300


@both
@pytest.mark.parametrize(("declared", "called"), [({}, {"frozen": [k]}), ({"bounds": {k: (0.5, 0.5)}}, {})])
def test_a_parameter_can_be_held(solver, declared, called):
    data, model = decaying(), decay(**declared)
    model.fit(data, optimizer=solver, **called)
    shape = np.exp(-0.5 * data["t"])
    close(values(model), [shape @ data["y"] / (shape @ shape), 0.5])


@pytest.mark.parametrize("solver", [sn.LBFGS(), sn.LeastSquares(reduction="mean")], ids=repr)
def test_mean_reduction_minimizes_model_loss(solver):
    model = sn.compile({"left": (a - y) ** 2, "right": 3 * (a - t) ** 2, "ridge": a**2 / 2 + 7}, params=[a])
    result = model.fit({y: [1.0, 2, 6], t: np.arange(11.0)}, optimizer=solver)
    best = (3 + 3 * 5) / (1 + 3 + 0.5)
    close(model.params[a], best)
    assert result.terms["ridge"][-1] == pytest.approx(best**2 / 2 + 7)
    assert result.loss[-1] == pytest.approx(sum(series[-1] for series in result.terms.values()))


@both
def test_explicit_float32_layer(solver):
    inputs, targets = linear(outputs=[3])
    W, bias, x, target = sn.Param("W", 3, 4), sn.Param("bias", 3), sn.Input("x", 4), sn.Input("target", 3)
    model = sn.compile(sn.nn.mse(W @ x + bias, target), dtype="float32")
    assert model.fit({x: inputs, target: targets}, optimizer=solver).converged
    expected = np.linalg.lstsq(np.c_[inputs, np.ones(30)], targets)[0].T
    assert model.params[W].dtype == np.float32
    np.testing.assert_allclose(np.c_[model.params[W], model.params[bias]], expected, atol=2e-4)


@both
@pytest.mark.parametrize("scale", [1e-30, 1e100])
def test_the_size_of_the_loss_does_not_matter(solver, scale):
    data, model = decaying(), decay(w * r**2)
    model.fit(data | {"w": scale}, optimizer=solver)
    close(values(model), reference(data)[0])


@both
def test_parameters_in_very_different_units(solver):
    data = decaying()
    model = sn.compile(r**2, params={a: 1e9, k: 5e-13})
    model.fit({t: data["t"] * 1e12, y: data["y"] * 1e9}, optimizer=solver)
    close(values(model) / [1e9, 1e-12], reference(data)[0])


@both
def test_a_trial_point_that_is_not_finite_is_stepped_back_from(solver):
    model = sn.compile((sp.log(a - 0.9) - y) ** 2, params={a: 1.5})
    assert model.fit({y: [-7.0, -9.0]}, optimizer=solver).converged
    close(model.params[a] - 0.9, np.exp(-8))


@both
def test_a_start_that_is_not_finite_is_explained(solver):
    model = sn.compile((sp.log(t - a) - y) ** 2, params={a: 1.5})
    with pytest.raises(sn.DivergedError, match=r"starting values.*row 1.*log"):
        model.fit({t: [2.0, 1.0, 3.0], y: [0.0, 0.0, 0.0]}, optimizer=solver)
    assert model.params[a] == 1.5


@both
def test_an_interrupt_leaves_the_last_accepted_point(solver, monkeypatch):
    seen = []

    def interrupt(bar, fraction=0):
        seen[:] = bar.history.loss
        if len(seen) == 2:
            raise KeyboardInterrupt

    data, model = decaying(), decay()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "show", interrupt)
        model.fit(data, optimizer=solver)
    assert model.loss(data) == pytest.approx(seen[-1], rel=1e-12)
    model.fit(data, optimizer=solver)
    close(values(model), reference(data)[0])


@both
@pytest.mark.parametrize("epochs", [0, 2])
def test_epochs_limit_the_iterations(solver, epochs):
    model = decay()
    with warnings.catch_warnings(action="ignore", category=sn.FitWarning):
        result = model.fit(decaying(), optimizer=solver, epochs=epochs)
    assert (result.iterations, result.converged) == (epochs, False) and "limit" in result.message
    assert (model.params[a] == 1) == (epochs == 0)


@pytest.mark.parametrize(
    ("solver", "option"),
    [
        (sn.LBFGS, {"history": 0}),
        (sn.LBFGS, {"tolerance": -1}),
        (sn.LeastSquares, {"absolute_sigma": "yes"}),
        (sn.LeastSquares, {"reduction": "none"}),
    ],
)
def test_bad_settings_are_refused_by_name(solver, option):
    with pytest.raises(sn.SymnetError, match=next(iter(option))):
        solver(**option)


# LBFGS


def test_lbfgs_takes_any_smooth_loss():
    sample = np.random.default_rng(0).normal(3, 0.01, 50)
    model = sn.compile((y - a) ** 2 / (2 * b**2) + sp.log(b), params={a: 0.0, b: 1.0})
    assert model.fit({y: sample}, optimizer=sn.LBFGS()).converged
    close(values(model), [sample.mean(), sample.std()])


@pytest.mark.parametrize("seed", range(4))
def test_lbfgs_does_not_search_among_rounding_errors(seed):
    rng, w = np.random.default_rng(seed), sn.Param("w", 4)
    data = {"x": rng.normal(size=(5000, 4)), "y": rng.normal(size=5000)}
    model = sn.compile((w @ sn.Input("x", 4) - sn.Input("y")) ** 2, dtype="float64")
    result = model.fit(data, optimizer=sn.LBFGS())
    np.testing.assert_allclose(model.params[w], np.linalg.lstsq(data["x"], data["y"])[0], atol=1e-7)
    assert result.converged and result.evaluations <= result.iterations + 15


@pytest.mark.parametrize("tolerance", [1e-4, 1e-2])
def test_lbfgs_follows_a_narrow_valley_whatever_its_tolerance(tolerance):
    a, b = sn.Param("a", init=1.0), sn.Param("b", init=1.0)
    model = sn.compile(1e6 * (a - b) ** 2 + (a + 2 * b - 30) ** 2 + 1, dtype="float64")
    assert model.fit({}, optimizer=sn.LBFGS(tolerance=tolerance)).converged
    close(values(model), [10, 10])


def test_lbfgs_does_not_stop_early_on_a_small_float32_loss():
    x = sn.Param("x", 20, init=-1.0)
    model = sn.compile(1e-6 * sn.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2), dtype="float32")
    assert model.fit({}, optimizer=sn.LBFGS()).converged
    close(model.params[x], np.ones(20), 1e-4)


@pytest.mark.parametrize("loss", [-(a**2), sp.log(a)], ids=str)
def test_lbfgs_says_when_there_is_no_minimum(loss):
    model = sn.compile(loss, params={a: 1.0})
    with pytest.warns(sn.FitWarning, match="no longer finite"):
        assert not model.fit({}, optimizer=sn.LBFGS()).converged
    assert np.isfinite(model.loss({}))


# LeastSquares: finding the residual

R = sn.Tensor(r)
SPELLINGS = {
    "r*r": (R * R, False),
    "named": (sn.define("L", sn.define("e", R) * R), False),
    "abs": (abs(R) ** 2, False),
    "half": (r**2.0 / 2, False),
    "library": (sn.nn.squared_error(a * sp.exp(-k * t), y), False),
    "w r**2": (w * r**2, True),
    "(w r) r": ((R * w) * R, True),
    "(r/s)**2": ((R / s) ** 2, True),
    "likelihood": (r**2 / (2 * s**2) + sp.log(s), True),
    "negated": (-(-(R**2) / s**2 - 1), True),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_fit_and_covariance_of_curve_fit(name):
    loss, weighted = SPELLINGS[name]
    data, model = decaying(), decay(loss)
    result = model.fit(data, optimizer=sn.LeastSquares())
    expected, covariance = reference(data, sigma=data["s"] if weighted else None)
    close(values(model), expected)
    close(result.covariance, covariance, 1e-5)


def vector_losses():
    n = sp.Symbol("n")
    times, targets, weights = (sn.Input(name, n) for name in "tyw")
    e = a * sn.exp(-k * times) - targets
    running, squares = sn.scan(lambda sum_, x: (sum_ + x[0] * x[1] ** 2, x[1] ** 2), 0.0, (weights, e))
    return {
        "sum": sn.sum(weights * e**2),
        "mean": sn.mean(e * weights * e),
        "dot": e @ (weights * e),
        "weights dot": weights @ e**2,
        "carried": running,
        "stacked": weights @ squares,
    }


@pytest.mark.parametrize("name", vector_losses())
def test_a_vector_of_residuals(name):
    data, model = decaying(), decay(vector_losses()[name])
    result = model.fit(data, optimizer=sn.LeastSquares())
    close(result.covariance, reference(data, sigma=data["s"])[1], 1e-5)
    assert result.observations == 40


def test_rows_of_different_lengths():
    data, model = decaying(), decay(vector_losses()["sum"])
    result = model.fit({name: np.split(data[name], [3, 20]) for name in "tyw"}, optimizer=sn.LeastSquares())
    close(result.covariance, reference(data, sigma=data["s"])[1], 1e-5)


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("rows", [30, 2400])
def test_the_trace_of_a_matrix_product(columns, rows):
    W, x, target = sp.MatrixSymbol("W", 3, 4), sp.MatrixSymbol("x", 4, columns), sp.MatrixSymbol("y", 3, columns)
    inputs, targets = linear(rows, outputs=[3])
    data = {name: v.reshape(-1, columns, v.shape[1]).swapaxes(1, 2) for name, v in [("x", inputs), ("y", targets)]}
    e = W * x - target
    model = sn.compile(sp.Trace(e.T * e), params=[W], dtype="float64")
    result = model.fit(data, optimizer=sn.LeastSquares())
    expected, squares, *_ = np.linalg.lstsq(inputs, targets)
    close(model.params[W], expected.T)
    variances = np.diag(np.linalg.inv(inputs.T @ inputs)) * squares.sum() / (3 * rows - 12)
    close(result.stderr[W], np.tile(np.sqrt(variances), (3, 1)))


def test_a_matrix_product_is_a_square_only_if_its_sides_are_one_value():
    W, V, X, Y = (sp.MatrixSymbol(name, 2, 2) for name in "WVXY")
    data = dict(zip("VXY", np.random.default_rng(0).normal(size=(3, 20, 2, 2))))
    for e in (V * W * X - Y, X * W.T - Y, (X.T * W).applyfunc(sp.tanh) - Y / 4):
        model = sn.compile(sp.Trace(e.T * e), params=[W], dtype="float64")
        model.fit(data, optimizer=sn.LeastSquares())
        np.testing.assert_allclose(model.value_and_grad(data)[1][W], 0, atol=1e-6)
        with pytest.raises(sn.SymnetError, match="sum of squares"):
            sn.compile(sp.Trace(e * e), params=[W]).fit(data, optimizer=sn.LeastSquares())


def quadratic_form():
    n = sp.Symbol("n")
    e, W = a * sn.exp(-k * sn.Input("t", n)) - sn.Input("y", n), sn.Input("W", n, n)
    return e @ W @ e


@pytest.mark.parametrize("rank", [40, 25])
def test_correlated_errors_give_the_fit_and_covariance_of_the_whitened_ones(rank):
    root = np.random.default_rng(2).normal(size=(rank, 40))
    data, model = decaying(), decay(quadratic_form())
    skew = np.eye(40, k=1) - np.eye(40, k=-1)  # It adds nothing to the form.
    result = model.fit(data | {"W": root.T @ root + skew}, optimizer=sn.LeastSquares())
    whitened = curve_fit(lambda t, a, k: root @ (a * np.exp(-k * t)), data["t"], root @ data["y"], [1, 0.5], **TIGHT)
    close(values(model), whitened[0])
    close(result.covariance, whitened[1], 1e-5)
    assert result.observations == rank


@pytest.mark.parametrize("weights", [[[1, 2], [2, 1]], [[0, 1], [1, 0]]])
def test_a_form_that_can_be_negative_is_refused(weights):
    with pytest.raises(sn.SymnetError, match="negative eigenvalue"):
        decay(quadratic_form()).fit(decaying(2) | {"W": weights}, optimizer=sn.LeastSquares())


def test_each_row_may_have_its_own_matrix_of_weights():
    c, X, Y, L = (sp.MatrixSymbol(name, *shape) for name, shape in zip("cXYL", [(2, 1), (3, 2), (3, 1), (3, 3)]))
    rng = np.random.default_rng(0)
    data = {m: rng.normal(size=(9, *m.shape)) for m in (X, Y, L)}
    e = L * (X * c - Y)
    model = sn.compile(e.T * e, params=[c], dtype="float64")
    result = model.fit(data, optimizer=sn.LeastSquares(absolute_sigma=True))
    design, targets = (np.concatenate(data[L] @ data[m]) for m in (X, Y))
    close(model.params[c], np.linalg.lstsq(design, targets)[0])
    close(result.covariance, np.linalg.inv(design.T @ design))


@pytest.mark.parametrize("rows", [30, 2400])
def test_ridge_penalty_in_the_term_counts_once(rows):
    inputs, targets = linear(rows)
    c, x = sn.Param("c", 4), sn.Input("x", 4)
    model = sn.compile((c @ x - y) ** 2 + 0.3 * sn.sum(c**2))
    result = model.fit({x: inputs, y: targets}, optimizer=sn.LeastSquares(absolute_sigma=True))
    covariance = np.linalg.inv(inputs.T @ inputs + 0.3 * np.eye(4))
    close(model.params[c], covariance @ inputs.T @ targets)
    close(result.covariance, covariance)
    assert result.observations == rows + 4


def test_masked_rows_are_no_observations():
    data = decaying()
    model = sn.compile(sp.Piecewise(((a * sp.log(t) - y) ** 2, t > 0), (0, True)), params=[a])
    result = model.fit(data, optimizer=sn.LeastSquares())
    expected, covariance = curve_fit(lambda t, a: a * np.log(t), data["t"][1:], data["y"][1:])
    close([model.params[a], result.stderr[a]], [expected[0], np.sqrt(covariance[0, 0])])
    assert result.observations == 39


def test_a_variance_that_depends_on_the_parameters():
    counts = np.array([3.0, 5, 10])
    model = sn.compile(((y - a) / sp.sqrt(a)) ** 2, params=[a])
    model.fit({y: counts}, optimizer=sn.LeastSquares())
    close(model.params[a], np.sqrt(np.mean(counts**2)))


OTHERS = [abs(r), r**4, r**3, r, r**2 + abs(a), sp.log(1 + r**2), r**2 / (1 + r**2), r * (r + 1), sp.sqrt(r**2 + 1)]


@pytest.mark.parametrize("loss", [*OTHERS, sp.Piecewise((r**2, r < 1), (1, True)), -(r**2), (t - 1) * r**2], ids=str)
def test_other_losses_are_refused(loss):
    model = decay(loss)
    with pytest.raises(sn.SymnetError, match="sum of squares"):
        model.fit(decaying(), optimizer=sn.LeastSquares())
    assert values(model).tolist() == [1, 0.5]


def test_too_many_parameters_are_refused():
    with pytest.raises(sn.SymnetError, match="at most 5,000"):
        sn.compile(sn.sum(sn.Param("W", 100, 100) ** 2)).fit({}, optimizer=sn.LeastSquares())


# LeastSquares: what it reports


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("rows", [40, 5000])
def test_the_covariance_is_that_of_curve_fit(absolute, rows):
    data, model = decaying(rows), decay((r / s) ** 2)
    result = model.fit(data, optimizer=sn.LeastSquares(absolute_sigma=absolute))
    expected, covariance = reference(data, sigma=data["s"], absolute_sigma=absolute)
    close(values(model), expected)
    close(result.covariance, covariance, 1e-5)
    close([result.stderr[a], result.stderr["k"]], np.sqrt(np.diag(covariance)), 1e-5)
    assert result.names == list(result.stderr) == ["a", "k"]
    assert result.reduced_chi_squared == pytest.approx(model.loss(data) * rows / (rows - 2))


def test_many_ill_conditioned_rows_keep_their_accuracy():
    times = np.linspace(10, 11, 5000)
    targets = np.sin(3 * times) + 1e-3 * np.random.default_rng(0).normal(size=5000)
    c = sp.symbols("c:5")
    model = sn.compile((sum(c[n] * t**n for n in range(5)) - y) ** 2, params=list(c))
    assert model.fit({t: times, y: targets}, optimizer=sn.LeastSquares()).converged
    close(values(model), np.polynomial.Polynomial.fit(times, targets, 4).convert().coef)


def test_exact_data_converges():
    model = decay()
    times = np.linspace(0, 4, 3000)
    result = model.fit({t: times, y: 2 * np.exp(-3 * times)}, optimizer=sn.LeastSquares())
    close(values(model), [2, 3], 1e-13)
    assert result.converged and result.stderr[k] < 1e-13


@pytest.mark.parametrize("rows", [40, 5000])
def test_parameters_that_cannot_be_told_apart_are_named(rows):
    data = decaying(rows)
    model = sn.compile((a * b * sp.exp(-k * t) - y) ** 2, params={a: 1.0, b: 2.0, k: 0.5})
    with pytest.warns(sn.FitWarning, match="Not identifiable: 'a', 'b'") as caught:
        result = model.fit(data, optimizer=sn.LeastSquares())
    assert caught[0].filename == __file__
    assert result.converged and result.stderr[a] == result.stderr[b] == np.inf
    close(result.stderr[k], np.sqrt(reference(data)[1][1, 1]), 1e-5)
    assert "not identifiable" in str(result)


@pytest.mark.parametrize("bounds", [{}, {k: (0, 0.9)}])
def test_an_unused_parameter_stays_where_it_was(bounds):
    model = sn.compile(r**2, params={a: 1.0, b: 3.0, k: 0.5}, bounds=bounds)
    with pytest.warns(sn.FitWarning, match="Not identifiable: 'b' "):
        assert model.fit(decaying(), optimizer=sn.LeastSquares()).converged
    assert model.params[b] == pytest.approx(3, abs=1e-9)


def test_a_bound_can_settle_what_the_data_cannot():
    data = decaying()
    model = sn.compile((a * b * sp.exp(-k * t) - y) ** 2, params={a: 1.0, b: 2.0, k: 0.5}, bounds={b: (2, 2)})
    result = model.fit(data, optimizer=sn.LeastSquares())
    close(2 * result.stderr[a], np.sqrt(reference(data)[1][0, 0]), 1e-5)
    assert result.stderr[b] < 1e-15


def test_as_many_parameters_as_points_leave_no_errors():
    model = decay()
    with pytest.warns(sn.FitWarning, match="no more observations"):
        result = model.fit({t: [0.0, 1.0], y: [2.0, 1.0]}, optimizer=sn.LeastSquares())
    close(values(model), [2, np.log(2)])
    assert result.stderr[a] == np.inf


@pytest.mark.parametrize("centre", [12.0, 16.0, 20.0, 26.0, 40.0])
def test_a_start_on_a_plateau_ends_soon_and_claims_nothing(centre):
    times = np.linspace(-1, 1, 20)
    model = sn.compile((a * sp.exp(-((t - b) ** 2)) - y) ** 2, params={a: 1.0, b: centre})
    with warnings.catch_warnings(action="ignore", category=sn.FitWarning):
        result = model.fit({t: times, y: np.exp(-(times**2))}, optimizer=sn.LeastSquares(), epochs=100)
    assert result.evaluations < 1000 and np.isfinite(values(model)).all()
    assert bool(result.doubts) == (result.loss[-1] > 1e-20)


def test_an_unfinished_fit_says_so():
    with pytest.warns(sn.FitWarning, match="has not converged"):
        result = decay().fit(decaying(), optimizer=sn.LeastSquares(), epochs=1)
    assert "has not converged" in str(result) and "has not converged" in result._repr_html_()


def test_the_summary_shows_bounds_and_keeps_names_as_text():
    odd = sp.Symbol("<b>{0}")
    model = sn.compile((odd * sp.exp(-k * t) + b - y) ** 2, params={odd: 1.0, k: 0.5, b: 0.0}, bounds={k: (0, 0.9)})
    result = model.fit(decaying(), optimizer=sn.LeastSquares(), frozen=b)
    lines = [line.split() for line in result.summary().splitlines()]
    assert lines[1][0] == odd.name and float(lines[1][1]) == pytest.approx(model.params[odd])
    assert float(lines[1][2]) == pytest.approx(result.stderr[odd], rel=1e-3)
    assert lines[2][-3:] == ["on", "a", "bound"] and result.at_bound == ["k"]
    assert result.stderr[b] == 0 and result.covariance.shape == (2, 2)
    assert "<b>" not in result._repr_html_() and "&lt;b&gt;{0}" in result._repr_html_()
