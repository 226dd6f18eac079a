"""The estimators keep scikit-learn's contract. test_sklearn_parity.py compares their results with its own."""

import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sympy as sp
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_limits

import symnet as sn
from symnet.runtime import cache
from symnet.sklearn import SymnetClassifier, SymnetRegressor
from symnet.sklearn.networks import Structure

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = load_iris(return_X_y=True)
X = StandardScaler().fit_transform(X)
z = sp.Symbol("z")


@parametrize_with_checks([SymnetClassifier(), SymnetRegressor()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_digits_are_classified_as_well_as_by_scikit_learn():
    images, labels = load_digits(return_X_y=True)
    train, test, known, hidden = train_test_split(images / 16, labels, random_state=0)
    with threadpool_limits(1, "blas"):
        ours, theirs = (
            kind(max_iter=60, random_state=0).fit(train, known).score(test, hidden)
            for kind in (SymnetClassifier, MLPClassifier)
        )
    assert ours > 0.95 and abs(ours - theirs) < 0.015


def test_lbfgs():
    assert SymnetClassifier(solver="lbfgs", random_state=0).fit(X, Y).score(X, Y) > 0.99


def test_lbfgs_continues_past_a_clipped_log_loss():
    """On these unscaled features, MLPClassifier stops after 2 iterations with an accuracy of 0.4."""
    features, labels = load_wine(return_X_y=True)
    estimator = SymnetClassifier(solver="lbfgs", random_state=0).fit(features, labels)
    assert estimator.score(features, labels) > 0.9
    assert estimator.n_iter_ <= estimator.max_iter


def test_a_grid_of_sympy_activations_in_a_pipeline_on_two_processes():
    pipeline = make_pipeline(StandardScaler(), SymnetClassifier(7, learning_rate_init=0.02, random_state=0))
    grid = {"symnetclassifier__activation": [sp.tanh, z / (1 + abs(z))], "symnetclassifier__alpha": [1e-4, 1e4]}
    search = GridSearchCV(pipeline, grid, n_jobs=2, cv=2, error_score="raise").fit(*load_iris(return_X_y=True))
    assert search.best_score_ > 0.93 and search.best_params_["symnetclassifier__alpha"] == 1e-4


def test_a_sympy_activation_is_the_one_that_is_used():
    fitted = SymnetRegressor(hidden_layer_sizes=7, activation=z / (1 + abs(z)), max_iter=5).fit(X, Y)
    (first, second), (bias, last) = fitted.coefs_, fitted.intercepts_
    hidden = X @ first + bias
    expected = hidden / (1 + abs(hidden)) @ second + last
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fitted)).predict(X), expected.ravel(), atol=1e-12)
    np.testing.assert_allclose(fitted.to_model().on(np).predict({"x": X}), expected, atol=1e-5)


def test_other_settings_and_rows_compile_nothing(monkeypatch):
    SymnetClassifier(max_iter=2).fit(X, Y).predict(X)
    monkeypatch.setattr(cache, "load", pytest.fail)
    other = SymnetClassifier(alpha=0, learning_rate_init=0.03, batch_size=11, beta_1=0.8, random_state=3)
    assert other.fit(X[::2], Y[::2]).score(X[1::2], Y[1::2]) > 0.9


def test_fits_that_share_a_model_leave_each_other_alone():
    def curve(seed):
        return SymnetClassifier(batch_size=32, max_iter=20, random_state=seed).fit(X, Y).loss_curve_

    first = SymnetClassifier(max_iter=5, random_state=0).fit(X, Y)
    before, curves = first.predict_proba(X), [curve(0), curve(1)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(curve, [1, 0, 0, 1])) == curves[::-1] + curves
    assert curves[0] != curves[1]
    np.testing.assert_array_equal(first.predict_proba(X), before)


def test_warm_start_goes_on_from_the_weights():
    estimator = SymnetClassifier(max_iter=20, warm_start=True, random_state=0)
    with pytest.warns(ConvergenceWarning):
        reached = estimator.fit(X, Y).loss_
    assert estimator.fit(X, Y).loss_curve_[20] < reached == estimator.loss_curve_[19]
    assert (estimator.n_iter_, estimator.t_) == (20, 40 * len(X))
    with pytest.raises(ValueError, match="classes"):
        estimator.fit(X, Y + 1)


def test_a_fit_that_fails_leaves_the_estimator_as_it_was():
    estimator = SymnetClassifier(max_iter=5, random_state=0).fit(X, Y)
    before = estimator.predict(X)
    with pytest.raises(sn.DivergedError):
        estimator.set_params(learning_rate_init=1e30).fit(X, Y + 5)
    np.testing.assert_array_equal(estimator.predict(X), before)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "swoosh"},
        {"activation": z * sp.Symbol("a")},
        {"solver": "newton"},
        {"alpha": -1},
        {"hidden_layer_sizes": (3, 0)},
        {"batch_size": 0},
        {"dtype": "float16"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        SymnetClassifier(**settings).fit(X, Y)


@pytest.mark.parametrize("early_stopping", [False, True])
def test_sigint_leaves_a_usable_estimator(early_stopping):
    estimator = SymnetClassifier(max_iter=2, n_iter_no_change=np.inf, early_stopping=early_stopping, random_state=0)
    estimator.set_params(learning_rate_init=0.02).fit(X, Y)  # Compiles.
    timer = threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    timer.start()
    try:
        with pytest.warns(UserWarning, match="interrupted"):
            estimator.set_params(max_iter=10**9).fit(X, Y)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous_handler)
    assert estimator.n_iter_ == len(estimator.loss_curve_) > 2
    assert estimator.score(X, Y) > 0.8


def test_interrupt_while_compiling_keeps_initial_weights():
    def interrupt_once(value):
        if not calls:
            calls.append(value)
            raise KeyboardInterrupt
        return value

    calls = []
    with pytest.warns(UserWarning, match="interrupted"):
        estimator = SymnetClassifier(3, interrupt_once).fit(X, Y)
    assert estimator.n_iter_ == 0
    assert estimator.predict(X).shape == Y.shape


def test_failed_partial_fit_keeps_optimizer_state():
    estimator = SymnetRegressor(random_state=0).partial_fit(X, Y)
    expected = pickle.loads(pickle.dumps(estimator)).partial_fit(X, Y)
    with pytest.raises(ValueError, match="non-finite"):
        estimator.partial_fit(X * 1e300, Y)
    assert estimator.partial_fit(X, Y).loss_curve_ == expected.loss_curve_
    np.testing.assert_array_equal(estimator.coefs_[0], expected.coefs_[0])


def test_clone_drops_optimizer_state():
    estimator = SymnetRegressor(random_state=0).partial_fit(X, Y)
    expected = estimator.predict(X)
    fresh = clone(estimator.partial_fit(X, Y))
    with pytest.raises(NotFittedError):
        fresh.predict(X)
    np.testing.assert_array_equal(fresh.partial_fit(X, Y).predict(X), expected)


@pytest.mark.parametrize(
    ("features", "targets", "settings", "expected"),
    [
        (X, X[:, 0], {}, "float32"),
        (np.c_[X[:, :3], np.full(len(X), 5.0)], X[:, 0], {}, "float32"),
        (X + [0, 0, 0, 1e5], X[:, 0], {}, "float64"),
        (X * 1e12, X[:, 0], {}, "float64"),
        (X, X[:, 0] + 1e5, {}, "float64"),
        (X, Y + 10**9, {}, "float64"),
        (X[:20], X[:20, 0], {}, "float64"),
        (X[:20].astype("float32"), X[:20, 0], {}, "float32"),
        (X, Y, {"solver": "lbfgs"}, "float64"),
        (X, Y, {"loss": "poisson"}, "float64"),
        (X + 1e5, X[:, 0], {"dtype": "float32"}, "float32"),
    ],
)
def test_dtype_selection(features, targets, settings, expected):
    assert SymnetRegressor(max_iter=1, **settings).fit(features, targets).coefs_[0].dtype == expected


def test_partial_fit_promotes_to_float64_only_if_needed():
    estimator = SymnetRegressor().partial_fit(X, Y)
    dtypes = [estimator.partial_fit(part, Y[: len(part)]).coefs_[0].dtype for part in (X[:5], X + 1e5, X)]
    assert dtypes == ["float32", "float64", "float64"]


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_sample_weight_unit_does_not_matter_in_float32(unit):
    estimator = SymnetRegressor(alpha=0, batch_size=40, max_iter=5, random_state=0)
    expected = estimator.fit(X, Y, sample_weight=Y + 1.0).loss_curve_
    np.testing.assert_allclose(estimator.fit(X, Y, sample_weight=(Y + 1.0) * unit).loss_curve_, expected, rtol=1e-6)


def test_batch_of_zero_weight_has_no_gradient():
    estimator = SymnetRegressor(solver="sgd", momentum=0, batch_size=50, shuffle=False, max_iter=3, random_state=0)
    expected = estimator.fit(X[:100], Y[:100]).coefs_[0]
    actual = estimator.fit(X, Y, sample_weight=np.arange(150) < 100).coefs_[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_poisson_loss_refuses_negative_targets():
    with pytest.raises(ValueError, match="y >= 0"):
        SymnetRegressor("poisson").fit(X, Y - 1)


def test_dropout_activation_is_seeded_and_only_in_training():
    def apply_dropout(value):
        return sn.nn.dropout(value, 0.5)

    estimator = SymnetClassifier(7, apply_dropout, learning_rate_init=1e-12, shuffle=False, max_iter=3, random_state=0)
    curve = estimator.fit(X, Y).loss_curve_
    assert np.abs(np.diff(curve)).min() > 1e-4
    assert estimator.fit(X, Y).loss_curve_ == curve
    np.testing.assert_array_equal(estimator.predict_proba(X), estimator.predict_proba(X))


def test_pickle_state_without_optimizer_resumes():
    """The state that was pickled before the estimators had `partial_fit`."""
    fitted = SymnetRegressor(max_iter=3, dtype="float32").fit(X, Y)
    absent = {"loss", "learning_rate", "power_t", "max_fun", "_optimizer", "_no_improvement_count"}
    state = {name: value for name, value in vars(fitted).items() if name not in absent}
    loaded = SymnetRegressor.__new__(SymnetRegressor)
    loaded.__setstate__(state | {"_structure": Structure((4, 100, 1), "relu", "identity", "float32")})
    assert loaded.get_params() == fitted.get_params()
    np.testing.assert_array_equal(loaded.predict(X), fitted.predict(X))
    assert loaded.partial_fit(X, Y).loss_ < fitted.loss_
