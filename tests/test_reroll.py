"""Formulas of very many scalars are compiled as vectors, and give what the scalars give."""

import math
from functools import reduce

import numpy as np
import pytest
import sympy as sp
import torch
from numpy.testing import assert_allclose

import symnet as sn
from symnet.transforms import reroll

COUNT = 60


def fourier_series(a, x, y, xp):
    return (sum(a[k] * xp.cos(k * x[0]) - a[k] ** 2 / (k + 1) for k in range(COUNT)) - y) ** 2


def linear_model(a, x, y, xp):
    return (sum(a[k] * x[k] for k in range(COUNT)) - y) ** 2


def rosenbrock(a, x, y, xp):
    return sum((a[k + 1] - a[k] ** 2) ** 2 + (1 - a[k]) ** 2 for k in range(COUNT - 1)) + y


def polynomial(a, x, y, xp):
    return (sum(a[k * 7 % COUNT] * x[0] ** k for k in range(COUNT)) - y) ** 2


def product(a, x, y, xp):
    return (math.prod(1 + a[k] * x[0] / 10 for k in range(COUNT)) - y) ** 2


def horner(a, x, y, xp):
    return (reduce(lambda value, coefficient: value * x[0] + coefficient, a) - y) ** 2


def continued_fraction(a, x, y, xp):
    inner = reduce(lambda value, k: a[k] ** 2 + 1 + x[k] ** 2 / value, range(COUNT), 1 + y**2)
    return reduce(lambda value, coefficient: coefficient - value / 2, a[::-1], inner) * inner


def scalar_network(a, x, y, xp):
    hidden = [xp.tanh(sum(a[(3 * i + j) % COUNT] * x[j] for j in range(17))) for i in range(18)]
    return (sum(a[i] * xp.where(h > 0, h, h / 3) for i, h in enumerate(hidden)) - y) ** 2


@pytest.fixture(autouse=True)
def reroll_small_formulas(monkeypatch):
    monkeypatch.setattr(reroll, "MIN_SCALAR_NODES", 50)


@pytest.mark.parametrize("frozen_stride", [None, 2])
@pytest.mark.parametrize(
    "formula",
    [fourier_series, linear_model, rosenbrock, polynomial, product, horner, continued_fraction, scalar_network],
)
def test_training_matches_pytorch(formula, frozen_stride):
    rng = np.random.default_rng(0)
    initial, features, targets = rng.normal(size=COUNT), rng.uniform(-1, 1, (COUNT, 13)), rng.normal(size=13)
    params = [sn.Param(f"a{k}", init=value) for k, value in enumerate(initial)]
    inputs, y = [sn.Input(f"x{k}") for k in range(COUNT)], sn.Input("y")
    data = {**dict(zip(inputs, features)), y: targets}
    model = sn.compile(formula(params, inputs, y, sn))
    frozen = range(0, COUNT, frozen_stride) if frozen_stride else ()

    reference = [torch.tensor(value, requires_grad=True) for value in initial]
    optimizer = torch.optim.Adam([value for k, value in enumerate(reference) if k not in frozen], 0.01)
    for step in range(3):
        optimizer.zero_grad()
        loss = formula(reference, torch.tensor(features), torch.tensor(targets), torch).mean()
        loss.backward()
        if step == 0:
            actual_loss, gradients = model.value_and_grad(data)
            assert_allclose([actual_loss, model.loss(data)], loss.item())
            assert_allclose([gradients[p] for p in params], [value.grad for value in reference], atol=1e-12)
        optimizer.step()
    model.fit(data, optimizer=sn.Adam(0.01), epochs=3, frozen=[params[k] for k in frozen])
    assert_allclose([model.params[p] for p in params], [value.item() for value in reference], atol=1e-9)


SHAPES = {
    "sum": lambda a, x: (sp.Add(*(c * sp.sin((k + 2) * x) for k, c in enumerate(a))) - x) ** 2,
    "product": lambda a, x: sp.Mul(*(1 + c * x for c in a)) - x,
    "horner": lambda a, x: reduce(lambda value, c: value * x + c, a, sn.Tensor(0.0)),
    "terms": lambda a, x: {f"term{k}": (c - (k + 2) * x) ** 2 for k, c in enumerate(a)},
}


@pytest.mark.parametrize("make_loss", SHAPES.values(), ids=SHAPES)
def test_source_does_not_grow_with_the_number_of_terms(make_loss):
    def count_lines(term_count):
        x, coefficients = sp.Symbol("x"), sp.symbols(f"a0:{term_count}")
        model = sn.compile(make_loss(coefficients, x), params=dict.fromkeys(coefficients, 0.01))
        model.fit({x: [0.1, 0.5]}, epochs=1)
        return model.source.count("\n")

    assert count_lines(400) < 1.5 * count_lines(100)


def test_many_terms_with_bounds():
    x, params = sn.Input("x"), [sn.Param(f"a{k}", init=0.0) for k in range(COUNT)]
    model = sn.compile({f"term{k}": (a - k * x) ** 2 for k, a in enumerate(params)}, bounds={params[7]: (0, 1)})
    history = model.fit({x: [1.0, 3]}, optimizer=sn.SGD(0.25), epochs=1, metrics={"mean": x})
    assert_allclose([history.terms[f"term{k}"][0] for k in range(COUNT)], 5 * np.arange(COUNT) ** 2)
    assert_allclose(history.metrics["mean"], [2])
    assert_allclose([model.params[a] for a in params], [1 if k == 7 else k for k in range(COUNT)])


def test_long_product_of_exponentials_does_not_underflow():
    x, params = sn.Input("x"), [sn.Param(f"a{k}", init=5.0) for k in range(COUNT)]
    loss, gradients = sn.compile(-sn.log(math.prod(sn.exp(-((a - x) ** 2)) for a in params))).value_and_grad({x: 0})
    assert_allclose([loss, gradients[params[3]]], [25 * COUNT, 10])


def test_divergence_names_the_scalar_formula():
    x, params = sn.Input("x"), [sn.Param(f"a{k}", init=1.0 - 2 * (k == 17)) for k in range(COUNT)]
    with pytest.raises(sn.DivergedError, match="a17|a_17|a₁₇"):
        sn.compile(sum(sn.log(a + x) for a in params)).fit({x: [0.5]})
