"""Rewritten sums and shares are right wherever the formula as written is, and also where that overflows."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import symnet as sn

SCALES = {"float32": 1, "float64": 8}  # Of the exponents.
ROW_SUMS = {
    "matrix": lambda A, u: A @ sn.exp(u),
    "transposed": lambda A, u: sn.exp(u) @ A.T,
    "sum": lambda A, u: sn.sum(A * sn.exp(u), axis=1),
    "scalars": lambda A, u: A[:, 0] * sn.exp(u[0]) + A[:, 1] * sn.exp(u[1]),
    "segments": lambda A, u: sn.segment_sum((A * sn.exp(u)).reshape(-1), np.array([0, 0, 1, 1]), 2),
}
POINTS = [  # The logarithms of the weights, and the exponents.
    ([[0, -np.inf], [-np.inf, -25]], [60, -60]),
    ([[0, -np.inf], [-np.inf, 0]], [85, -85]),
    ([[-85, 85], [-85, 85]], [80, -60]),
    ([[-80, -np.inf], [-np.inf, -80]], [60, 0]),
    ([[10, 10], [-np.inf, 0]], [85, 0]),
    ([[0, 0], [-np.inf, 0]], [1000, 900]),
    ([[0, 0], [-np.inf, 0]], [-900, -1000]),
]


@pytest.mark.parametrize("dtype", SCALES)
@pytest.mark.parametrize("compute_sums", ROW_SUMS.values(), ids=ROW_SUMS)
def test_log_of_weighted_sum_matches_mpmath(compute_sums, dtype):
    A, u = sn.Input("A", 2, 2), sn.Param("u", 2, init=0.0)
    logarithms = sn.log(compute_sums(A, u))
    model = sn.compile(output=(logarithms, sn.grad(sn.sum(logarithms), u)), dtype=dtype)
    for log_weights, exponents in POINTS:
        weights, model.params[u] = np.exp(SCALES[dtype] * np.array(log_weights)), SCALES[dtype] * np.array(exponents)
        terms = weights.astype(object) * np.array([mp.exp(float(x)) for x in model.params[u]])
        value, gradient = model.predict({A: weights})
        assert_allclose(value, [float(mp.log(total)) for total in terms.sum(1)], rtol=1e-5, atol=1e-5)
        assert_allclose(gradient, (terms / terms.sum(1)[:, None]).sum(0).astype(float), atol=1e-4)


def test_gradient_of_reciprocal_of_matrix_product():
    u = sn.Param("u", init=np.array([40.0, -40]))
    model = sn.compile(sn.sum(1 / (np.eye(2) @ sn.exp(u))), dtype="float32")
    assert_allclose(model.value_and_grad({})[1][u], -np.exp([-40, 40]), rtol=1e-5)


def test_complementary_share_at_infinity():
    x, y = sn.Input("x"), sn.Input("y")
    share = 1 - x / (x + y)
    value, slope = sn.compile(output=(share, sn.grad(share, x))).predict(
        {x: [1, 1, np.nan], y: [np.inf, 1e-30, np.inf]}
    )
    assert_allclose(value, [1, 1e-30, np.nan])
    assert_allclose(slope[:2], [0, -1e-30])
    logarithm = sn.log(share)
    value, slope = sn.compile(output=(logarithm, sn.grad(logarithm, x))).predict({x: [1, 2], y: [np.inf, 0]})
    assert [*value, *slope] == [0, -np.inf, 0, -0.5]
