"""A constant in a sum keeps the digits that rounding it to the model's type would lose."""

import gc
import weakref

import numpy as np
import pytest
import sympy as sp

import symnet as sn

p, q = sp.symbols("p q")

# A formula, the value of p, and the result. q is 0.25.
CASES = [
    *((1 - p + epsilon, 1, epsilon) for epsilon in (1e-4, 1e-6, 1e-8, 1e-12, 1e-15)),
    (1 - p + sp.Rational(1, 10**20), 1, 1e-20),
    (p - 1 - 1e-8, 1, -1e-8),
    (1 - p - q + 1e-8, 0.75, 1e-8),
    (0.7 - p + 1e-9, 0.7, 1e-9),
    ((1 - p + 1e-8) / 3, 1, 1e-8 / 3),
    (255 - p + 1e-8, 255, 1e-8),
    (sp.pi - p + 1e-8, np.pi, 1e-8),
    (p - 2460000.45, 2460000, -0.45),
    (2460000.3 - p, 2460001, -0.7),
    (p - 1700000123, 1.7e9, -123),
    # Data that equals an ordinary constant still gives exactly 0.
    *((p - constant, constant, 0) for constant in (0.1, 0.999, 0.1 + 0.2, np.pi, 273.15)),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_constant_survives_rounding(dtype):
    points = sn.Input("points", len(CASES))
    outputs = [sn.Tensor(formula).subs({p: points[k], q: sn.Input("q")}) for k, (formula, _, _) in enumerate(CASES)]
    model = sn.compile(output=sn.stack(outputs), dtype=dtype)
    data = {points: np.array([point for _, point, _ in CASES], dtype), "q": 0.25}
    for runner in (model, model.on(np)):
        np.testing.assert_allclose(runner.predict(data), [expected for _, _, expected in CASES], rtol=1e-6)


def test_guarded_logarithm():
    model = sn.compile(-sp.log(1 - p + 1e-8), params={p: 1.0}, dtype="float32")
    loss, gradients = model.value_and_grad({})
    np.testing.assert_allclose([loss, gradients[p]], [-np.log(1e-8), 1e8], rtol=1e-6)
    assert "1.00000001 − p" in model.text()


@pytest.mark.parametrize("declare", [sn.Tensor, lambda values: sn.Param("p", init=values)], ids=["constant", "init"])
def test_sympy_cache_keeps_bounded_memory(declare):
    references = []
    for index in range(40):
        tensor = declare(np.full(2**17, index + 0.5))  # 1 MiB
        references.append(weakref.ref(tensor.node))
        sn.Tensor(sp.tanh(sn.Input("x") * tensor))
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 10
