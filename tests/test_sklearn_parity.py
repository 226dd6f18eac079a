"""In float64, the estimators give the attributes, warnings and errors of MLPClassifier and MLPRegressor."""

import inspect
import pickle
import warnings

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.datasets import load_iris
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.preprocessing import scale

from symnet.sklearn import SymnetClassifier, SymnetRegressor, epochs

X, Y = load_iris(return_X_y=True)
X = scale(X)
WEIGHTS = np.random.default_rng(0).uniform(0.1, 3, len(X))
TARGETS = {
    "multiclass": Y,
    "binary": np.array(["no", "yes"], object)[Y % 2],
    "one class": np.full(len(X), 5),
    "multilabel": np.stack([Y == 0, Y < 2], axis=1),
    "regression": X[:, 0] ** 2,
    "multioutput": X[:, :2] ** 2,
    "poisson": np.random.default_rng(0).poisson(np.exp(X[:, :2])).astype(float),
}


def create_pair(target, **settings):
    """Return symnet's estimator and scikit-learn's."""
    settings = {"hidden_layer_sizes": 7, "learning_rate_init": 0.02, "max_iter": 25, "random_state": 0} | settings
    if target == "poisson":
        settings["loss"] = "poisson"
    if TARGETS[target].dtype == float:
        return SymnetRegressor(**settings, dtype="float64"), MLPRegressor(**settings)
    return SymnetClassifier(**settings, dtype="float64"), MLPClassifier(**settings)


def record_warnings(method, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's overflows.
        method(*args, **kwargs)
    return [warning.category for warning in caught]


def get_fitted_attributes(estimator):
    attributes = {name: value for name, value in vars(estimator).items() if name.endswith("_")}
    return attributes | {name: np.concatenate(attributes[name], axis=None) for name in ("coefs_", "intercepts_")}


def assert_same_training(pair, method, features, *args, **kwargs):
    actual, expected = (record_warnings(getattr(estimator, method), features, *args, **kwargs) for estimator in pair)
    assert actual == expected
    actual, expected = map(get_fitted_attributes, pair)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if value is None or name in ("classes_", "out_activation_"):
            np.testing.assert_array_equal(actual[name], value, err_msg=name, strict=True)
        else:
            np.testing.assert_allclose(actual[name], value, rtol=1e-8, atol=1e-10, err_msg=name)
    if hasattr(pair[1], "predict_proba"):
        np.testing.assert_array_equal(*(estimator.predict(features) for estimator in pair), strict=True)
        np.testing.assert_allclose(*(estimator.predict_proba(features) for estimator in pair), atol=1e-8, strict=True)
    else:
        np.testing.assert_allclose(*(estimator.predict(features) for estimator in pair), atol=1e-8, strict=True)


@pytest.mark.parametrize("classes", [(SymnetClassifier, MLPClassifier), (SymnetRegressor, MLPRegressor)])
@pytest.mark.parametrize("method", ["__init__", "fit", "partial_fit"])
def test_signature(classes, method):
    actual, expected = (inspect.signature(getattr(cls, method)).parameters.values() for cls in classes)
    assert [(p.name, p.kind, p.default) for p in actual if p.name != "dtype"] == [
        (p.name, p.kind, p.default) for p in expected
    ]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"early_stopping": True, "validation_fraction": 0.3}, {"solver": "lbfgs", "max_iter": 10}],
    ids=["adam", "early stopping", "lbfgs"],
)
def test_fit_and_warm_start(target, weights, settings):
    pair = create_pair(target, batch_size=40, alpha=0.3, tol=3e-3, n_iter_no_change=3, warm_start=True, **settings)
    for _ in range(2):
        assert_same_training(pair, "fit", X, TARGETS[target], sample_weight=weights)


@pytest.mark.parametrize(
    "settings",
    [
        {"epsilon": 0.01, "beta_1": 0.5, "beta_2": 0.9, "learning_rate": "adaptive", "tol": 0.05},
        {"shuffle": False, "batch_size": 64, "n_iter_no_change": np.inf},
        {"batch_size": 1000},
        {"batch_size": 1, "max_iter": 2},
        {"hidden_layer_sizes": (5, 3), "activation": "logistic"},
        {"hidden_layer_sizes": ()},
        {"solver": "sgd", "momentum": 0, "activation": "tanh"},
        {"solver": "sgd", "nesterovs_momentum": False, "learning_rate": "invscaling", "power_t": 0.2, "batch_size": 32},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.01, "n_iter_no_change": 2, "max_iter": 200},
        {"solver": "sgd", "learning_rate": "adaptive", "early_stopping": True, "n_iter_no_change": 1},
        {"solver": "lbfgs", "max_fun": 4},
        {"solver": "lbfgs", "tol": 0.05},
    ],
    ids=str,
)
def test_settings(settings):
    pair = create_pair("multiclass", **settings)
    assert_same_training(pair, "fit", X, Y)
    for estimator in pair:
        estimator.set_params(warm_start=True)
    assert_same_training(pair, "fit", X, Y)


@pytest.mark.parametrize(("name", "value"), [("CALL_OVERHEAD_WORK", 0), ("MAX_CALL_WORK", 4000)])
def test_epochs_without_padding_or_split_across_calls(monkeypatch, name, value):
    monkeypatch.setattr(epochs, name, value)
    assert_same_training(create_pair("multiclass", batch_size=32, alpha=0.3), "fit", X, Y, sample_weight=WEIGHTS)


def test_shared_random_state_is_consumed_equally():
    pair = create_pair("binary", tol=0.02, batch_size=32, max_iter=200)
    for estimator in pair:
        estimator.set_params(random_state=np.random.RandomState(3))
    for _ in range(2):
        assert_same_training(pair, "fit", X, TARGETS["binary"])


def test_log_loss_is_clipped_on_unscaled_features():
    assert_same_training(create_pair("multiclass", max_iter=3), "fit", X * 300, Y)


def test_sparse_features():
    assert_same_training(create_pair("multiclass"), "fit", csr_array(np.maximum(X, 0)), Y)


def test_column_vector_target():
    assert_same_training(create_pair("regression"), "fit", X, X[:, :1])


def test_default_dtype_keeps_variation_beside_an_offset():
    actual, expected = create_pair("multiclass", activation="identity", max_iter=3)
    assert_same_training((actual.set_params(dtype="auto"), expected), "fit", X + [0, 0, 0, 1e9], Y)


def test_early_stopping_restores_weights_after_divergence():
    pair = create_pair("regression", solver="sgd", learning_rate_init=1e100, early_stopping=True, batch_size=10)
    assert_same_training(pair, "fit", X, TARGETS["regression"])


@pytest.mark.parametrize("target", ["multiclass", "binary", "multilabel", "poisson"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"solver": "sgd", "learning_rate": "invscaling"}, {"solver": "sgd", "learning_rate": "adaptive"}],
    ids=["adam", "invscaling", "adaptive"],
)
def test_partial_fit_across_pickles(target, settings):
    pair = create_pair(target, batch_size=16, n_iter_no_change=1, **settings)
    y = TARGETS[target]
    classes = {} if target == "poisson" else {"classes": [0, 1] if target == "multilabel" else np.unique(y)}
    for rows in [slice(0, 50), slice(50, 100), slice(100, 150)] * 2:  # Each chunk has one class.
        assert_same_training(pair, "partial_fit", X[rows], y[rows], sample_weight=WEIGHTS[rows], **classes)
        pair = pickle.loads(pickle.dumps(pair))


def test_partial_fit_resumes_the_optimizer_of_fit():
    pair = create_pair("multiclass")
    assert_same_training(pair, "fit", X, Y)
    for estimator in pair:
        estimator.set_params(learning_rate_init=1, alpha=0.5)  # Only alpha takes effect.
        estimator.coefs_ = [weights / 2 for weights in estimator.coefs_]
    assert_same_training(pair, "partial_fit", X, Y)
    assert_same_training(pair, "fit", X, Y)


INVALID_CALLS = {
    "unfitted": lambda e: e.predict(X),
    "activation": lambda e: e.set_params(activation="swoosh").fit(X, Y),
    "learning_rate": lambda e: e.set_params(learning_rate="cyclic").fit(X, Y),
    "max_fun": lambda e: e.set_params(max_fun=0).fit(X, Y),
    "max_iter type": lambda e: e.set_params(max_iter="many").fit(X, Y),
    "layer size": lambda e: e.set_params(hidden_layer_sizes=(3, 0)).fit(X, Y),
    "validation size": lambda e: e.set_params(early_stopping=True, validation_fraction=0.001).fit(X, Y),
    "continuous y": lambda e: e.fit(X, X[:, 0]),
    "multioutput y": lambda e: e.fit(X, np.c_[Y, Y]),
    "weight count": lambda e: e.fit(X, Y, sample_weight=WEIGHTS[1:]),
    "zero weights": lambda e: e.fit(X, Y, sample_weight=0 * WEIGHTS),
    "divergence": lambda e: e.set_params(solver="sgd", learning_rate_init=1e300).fit(X, Y),
    "warm_start classes": lambda e: e.set_params(warm_start=True).fit(X, Y).fit(X, Y % 2),
    "warm_start features": lambda e: e.set_params(warm_start=True).fit(X, Y).fit(X[:, 1:], Y),
    "partial_fit solver": lambda e: e.set_params(solver="lbfgs").partial_fit,
    "partial_fit early_stopping": lambda e: e.set_params(early_stopping=True).partial_fit(X, Y, classes=Y[::50]),
    "missing classes": lambda e: e.partial_fit(X, Y),
    "changed classes": lambda e: e.fit(X, Y).partial_fit(X, Y, classes=[0, 1, 2, 3]),
    "unknown class": lambda e: e.partial_fit(X, Y, classes=[0, 1]),
    "unknown class type": lambda e: e.fit(X, Y).partial_fit(X, Y.astype(str)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", INVALID_CALLS)
def test_error_type(name):
    actual, expected = create_pair("multiclass", max_iter=3)
    with pytest.raises((ValueError, AttributeError)) as error:
        INVALID_CALLS[name](expected)
    with pytest.raises(error.type):
        INVALID_CALLS[name](actual)
