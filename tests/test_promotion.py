"""A float32 that was only a default becomes float64 when `fit` needs it."""

import copy
import pickle

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose, assert_array_equal

import symnet as sn
from symnet.optim import Solver

START = np.array([[0.1, 246.4]])
LARGE = np.array([[0.1, 2460000.4]])
P = sn.Param("P", 1, 2)


class Probe(Solver):
    """Returns the dtype that it is given the data in."""

    requires_float64 = True

    def solve(self, model, batch, trained, iterations, progress):
        return batch.dtype


class Failing(Solver):
    requires_float64 = True

    def __init__(self, has_progress):
        self.has_progress = has_progress

    def solve(self, model, batch, trained, iterations, progress):
        model.params.memory[trained[0]][...] += self.has_progress
        raise KeyboardInterrupt


def create_model(**options):
    return sn.compile(sn.sum(P) * sn.Input("x"), output=P, **{"params": {P: START}} | options)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
@pytest.mark.parametrize(("dtype", "expected"), [(None, "float64"), ("float32", "float32")])
def test_only_a_default_dtype_is_promoted(duplicate, dtype, expected):
    model = duplicate(create_model(dtype=dtype))
    params = model.params
    assert model.predict({}).dtype == "float32"
    assert model.fit({"x": [1.0]}, optimizer=Probe()) == model.dtype == copy.deepcopy(model).dtype == expected
    assert_array_equal(params[P], START.astype(expected), strict=True)
    assert_array_equal(model.predict({}), START.astype(expected), strict=True)


def test_assigned_values_keep_their_digits():
    Q, offset = sn.Param("Q", 2, 2), sn.Param("offset", 2, init=0.3)
    model = sn.compile(sn.sum(Q) + sn.sum(offset) + sn.sum(P), params={P: START + 0.2})
    model.params[Q] = 0.7
    weights = model.params[Q]
    weights[0, 1] = 1e-60
    model.params[Q] = weights
    model.params[offset] = np.array([0.3, 0.5], np.float32)
    model = copy.deepcopy(model)
    model.fit(optimizer=Probe())
    assert_array_equal(model.params[P], START + 0.2)
    assert_array_equal(model.params[Q], [[0.7, 1e-60], [0.7, 0.7]])
    assert_array_equal(model.params[offset], [0.3, 0.5])


def test_bounds_are_promoted():
    rate = sp.Symbol("rate", positive=True)
    model = copy.deepcopy(sn.compile(sn.sum(P) * rate, params={rate: 1.0, P: START}, bounds={P: (0.1, 246.45)}))
    model.fit(optimizer=Probe())
    assert_array_equal(model.params[P], START)
    model.params = {P: 246.45, rate: 1e-300}
    with pytest.raises(sn.SymnetError, match="bounds"):
        model.params[P] = 246.450001


def test_optimizer_state_is_promoted():
    Q, c = sn.Param("Q", 2, 20, init=0.0), sn.Param("c")
    model = sn.compile(c - sn.sum(Q))
    model.fit(optimizer=sn.SGD(1, momentum=0.5), epochs=1)
    model.fit(optimizer=Probe(), frozen=Q)
    model.fit(epochs=1, frozen=c)
    assert_array_equal(model.params[Q], np.full((2, 20), 2.5), strict=True)


def test_refused_fit_changes_nothing():
    model = create_model()
    model.params[P] = LARGE
    before = pickle.dumps(model)
    with pytest.raises(sn.DataError):
        model.fit({"x": [np.nan]}, optimizer=Probe())
    with pytest.raises(KeyboardInterrupt):
        model.fit({"x": [1.0]}, optimizer=Failing(has_progress=False))
    with pytest.raises(sn.DataError, match="validation"):
        model.fit({"x": [1.0]}, validation={"x": [np.nan]})
    assert pickle.dumps(model) == before and model.dtype == "float32"


def test_interrupted_solver_keeps_float64_progress():
    model = create_model()
    with pytest.raises(KeyboardInterrupt):
        model.fit({"x": [1.0]}, optimizer=Failing(has_progress=True))
    assert_array_equal(model.params[P], START + 1)


@pytest.mark.parametrize("optimizer", [sn.Adam(0.01), sn.SGD(0.1), sn.LBFGS()])
def test_large_assigned_value_is_not_frozen(optimizer):
    model = sn.compile((P[0, 0] - 0.2) ** 2 + (P[0, 1] - 2460000 - sn.Input("x")) ** 2)
    model.params[P] = LARGE
    model.fit({"x": [0.55]}, optimizer=optimizer, epochs=300)
    assert_allclose(model.params[P] - [0, 2460000], [[0.2, 0.55]], atol=1e-5)


@pytest.mark.parametrize(
    "predict", [lambda model: model.predict(), lambda model: model.on(np).predict(), lambda model: model.value(P)]
)
@pytest.mark.parametrize("loss", [None, sn.sum(P)])
def test_large_assigned_value_is_evaluated_in_float64(predict, loss):
    model = sn.compile(loss, output=P, params={P: 0.5})
    assert predict(model).dtype == "float32"
    model.params[P][0, 1] = 2460000.4
    assert_array_equal(predict(copy.deepcopy(model)), [[0.5, 2460000.4]])
    assert_array_equal(predict(model), [[0.5, 2460000.4]])


def test_large_frozen_value_keeps_its_digits():
    shift = sn.Param("shift")
    model = sn.compile((P[0, 1] - 2460000 - shift) ** 2)
    model.params[P] = LARGE
    model.fit(optimizer=sn.SGD(0.5), frozen=P)
    assert model.params[shift] == pytest.approx(0.4)


def test_values_that_training_made_large_stay_float32():
    Q = sn.Param("Q", init=np.full((2, 2), 0.1))
    model = sn.compile(sn.sum(P) - sn.sum(Q))
    for _ in range(2):  # Training makes Q large, which must not tell two calls from one.
        model.fit(optimizer=sn.SGD(1000), frozen=P)
    assert model.dtype == "float32"


@pytest.mark.parametrize("options", [{"params": {P: 1e50}}, {"bounds": {P: (0.1, 0.100000001)}, "params": {P: 0.1}}])
def test_default_is_float64_if_float32_has_no_such_value(options):
    assert create_model(**options).dtype == "float64"
    with pytest.raises(sn.SymnetError, match="float32"):
        create_model(dtype="float32", **options)
