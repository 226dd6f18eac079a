"""Maxima, minima and their indices follow NumPy at NaN, at the ends of the integers and on empty rows."""

import numpy as np
import pytest
import sympy as sp

import symnet as sn
from tests.language_helpers import value

NAMES = ("max", "min", "argmax", "argmin")
n = sp.Symbol("n")


@pytest.mark.parametrize("size", [5, n], ids=str)
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_nan_and_infinity(size, axis):
    x = sn.Input("x", 2, size)
    values = np.random.default_rng(0).choice([np.nan, np.inf, -np.inf, 0, 1, 1, 2], (60, 2, 5))
    model = sn.compile(output=[getattr(sn, name)(x, axis) for name in NAMES])
    for name, actual in zip(NAMES, model.predict({x: values})):
        np.testing.assert_array_equal(actual, [getattr(np, name)(row, axis) for row in values])


@pytest.mark.parametrize("name", NAMES)
def test_integer_limits(name):
    x, limits = sn.Input("x", 4, dtype=int), np.iinfo(np.int64)
    values = np.array([limits.min + 1, limits.max, limits.min, limits.max - 1])
    assert value(getattr(sn, name)(x), {x: values}, prepared=True) == getattr(np, name)(values)


@pytest.mark.parametrize("name", NAMES)
def test_empty_row_raises(name):
    x = sn.Input("x", n)
    model = sn.compile(output=getattr(sn, name)(x))
    for data in (np.zeros(0), [np.ones(2), np.zeros(0)]):
        for predict in (model.predict, model.on(np).predict):
            with pytest.raises(sn.IndexRangeError, match="size 0"):
                predict({x: data})


def test_gradient_over_symbolic_axis():
    x = sn.Input("x", n)
    gradient = value(sn.grad(sn.max(x), x), {x: [3.0, 1, 3]}, {n: 3}, prepared=True)
    assert gradient.tolist() == [0.5, 0, 0.5]
