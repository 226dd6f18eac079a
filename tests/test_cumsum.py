"""`cumsum` in every consumer of the graph."""

import numpy as np
import pytest
import sympy as sp
import torch
from numpy.testing import assert_allclose

import symnet as sn

RNG = np.random.default_rng(0)
FEATURES, WEIGHTS = RNG.normal(size=(11, 3, 5)), RNG.normal(size=(3, 5))


def build_model(axis=1):
    x, W = sn.Input("x", 3, 5), sn.Param("W", init=WEIGHTS)
    total = sn.cumsum(sn.tanh(W * x), axis)
    return sn.compile(sn.sum(sn.sin(total)), output=total, dtype="float64")


@pytest.mark.parametrize("axis", [0, 1, -1, None])
def test_cumsum_kernels_and_gradient_match_pytorch(axis):
    weights = torch.tensor(WEIGHTS, requires_grad=True)
    values = torch.tanh(weights * torch.tensor(FEATURES))
    expected = values.flatten(1).cumsum(1) if axis is None else values.cumsum(axis % 2 + 1)
    (expected.sin().sum() / len(FEATURES)).backward()
    model = build_model(axis)
    assert_allclose(model.predict({"x": FEATURES}), expected.detach(), atol=1e-14)
    assert_allclose(model.value_and_grad({"x": FEATURES})[1]["W"], weights.grad, atol=1e-14)
    assert_allclose(model.on(np).value_and_grad({"x": FEATURES})[1]["W"], weights.grad, atol=1e-14)


def test_cumsum_hessian():
    x = sn.Input("x", 3)
    lower = np.tril(np.ones((3, 3)))
    hessian = sn.compile(output=sn.hessian(sn.sum(sn.cumsum(x) ** 2), x)).predict({x: [1, 2, 3]})
    assert_allclose(hessian, 2 * lower.T @ lower)


def test_cumsum_of_ragged_integers_inside_a_scan():
    counts = sn.Input("counts", sp.Symbol("n"), dtype=int)
    result, _ = sn.scan(lambda values, _: (sn.cumsum(values), None), counts, length=2)
    rows = sn.compile(output=result).predict({counts: [[1, 2, 3], [], [5]]})
    assert [row.tolist() for row in rows] == [[1, 4, 10], [], [5]]


def test_cumsum_is_saved_and_loaded(tmp_path):
    model = build_model()
    model.save(tmp_path / "model.safetensors")
    loaded = sn.load(tmp_path / "model.safetensors")
    assert np.array_equal(loaded.predict({"x": FEATURES}), model.predict({"x": FEATURES}))
    assert loaded.text() == model.text()


def test_cumsum_exports_to_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    build_model().export_onnx(tmp_path / "model.onnx")
    [actual] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": FEATURES})
    assert_allclose(actual, np.tanh(WEIGHTS * FEATURES).cumsum(2), atol=1e-13)


def test_cumsum_in_the_contrast():
    rows = sn.contrast(build_model(), {"x": FEATURES[:2]}, budget=60)
    assert all(row.error < 1e-5 for row in rows)
