"""A model's derived graphs give the same numbers on each array library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy as sp
import torch

import symnet as sn
from symnet import nn
from symnet.ir import evaluate, legacy, ops
from tests.export_cases import FAMILIES, expected_outputs, family, n, random_case, row_by_row
from tests.test_functions import NAMES, operands

ARRAY_TYPES = {np: np.ndarray, torch: torch.Tensor, jnp: jax.Array}
RNG = np.random.default_rng(0)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def assert_close(found, expected, tolerance=1e-11):
    assert tuple(found.shape) == np.shape(expected)
    found = found.cpu() if isinstance(found, torch.Tensor) else found
    np.testing.assert_allclose(np.asarray(found), expected, rtol=tolerance, atol=tolerance)


def assert_same_as_row_by_row(library, model, data, sizes, device=None):
    portable, tolerance = model.on(library, device), {"float64": 1e-11, "float32": 2e-5}[model.dtype]
    model.next_key = lambda: 5
    outputs = portable.predict(data)
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    groups = model.compiler.binder(model.declaration.outputs).bind(data).grouping
    for found, expected in zip(outputs, expected_outputs(model, data, sizes, 5, groups), strict=True):
        assert isinstance(found, ARRAY_TYPES[library])
        assert_close(found, expected, tolerance)
    loss, gradients = portable.value_and_grad(data)
    root, slopes, _ = model.compiler.derived(model.compiler.terms, False)
    expected = row_by_row(model, [root, *slopes], data, sizes, 5)
    for found, rows in zip([loss, *gradients.values()], expected, strict=True):
        assert isinstance(found, ARRAY_TYPES[library])
        assert device is None or found.device.type == device
        assert_close(found, rows.mean(0), tolerance)


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(name, library):
    assert_same_as_row_by_row(library, *family(name))


@pytest.mark.parametrize(("name", "dtype"), [("mlp", "float64"), ("rnn", "float32"), ("rbm", "float32")])
def test_jax(name, dtype):
    with jax.enable_x64(dtype == "float64"):
        assert_same_as_row_by_row(jnp, *family(name, dtype))


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs(seed):
    assert_same_as_row_by_row(torch if seed % 2 else np, *random_case(seed))


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_on_a_gpu(name, dtype):
    assert_same_as_row_by_row(torch, *family(name, dtype), "cuda")


@needs_gpu
@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_on_a_gpu(seed):
    assert_same_as_row_by_row(torch, *random_case(seed), "cuda")


@pytest.mark.parametrize(
    ("library", "device"),
    [(torch, None), (jnp, None), pytest.param(torch, "cuda", marks=needs_gpu)],
    ids=["torch", "jax", "gpu"],
)
def test_every_scalar_function(library, device):
    with jax.enable_x64(True):
        xp = sn.compile(output=sn.Input("x")).on(library).xp
        for name in NAMES:
            nodes, columns = operands(name)
            root, values = (
                legacy.apply(name, *nodes),
                {x: c for x, c in zip(nodes, columns) if not isinstance(x.op, ops.Const)},
            )
            (found,) = evaluate([root], values, xp=xp, device=device)
            found = found.cpu() if device else found
            np.testing.assert_allclose(found, evaluate([root], values)[0], 1e-9, 0, True, name)


def test_pytorchs_own_gradient_of_the_loss_is_ours():
    model, data, _ = family("lstm")
    portable = model.on(torch, "cpu")
    params = {name: (2 * value).requires_grad_() for name, value in portable.params.items()}
    portable.loss(data, params).backward()
    for name, gradient in portable.value_and_grad(data, {k: v.detach() for k, v in params.items()})[1].items():
        assert_close(gradient, params[name].grad.numpy())


def test_ragged_rows_shared_inputs_and_separate_terms_agree_with_the_kernels():
    xs, scale, point, k = sn.Input("xs", n), sn.Input("scale", 2, shared=True), sn.Input("point"), sn.Param("k", 2)
    wave = sn.sin(xs[:, None] * k * scale)
    model = sn.compile({"waves": sn.sum(wave), "point": (k[0] - point) ** 2, "penalty": nn.l2(k)}, output=(wave, k))
    model.params[k] = [0.3, -1.2]
    data = {xs: [RNG.normal(size=length) for length in (2, 0, 3)], scale: [1, 2], point: RNG.normal(size=5)}
    (loss, gradients), expected = model.on(torch).value_and_grad(data), model.value_and_grad(data)
    assert_close(loss, expected[0])
    assert_close(gradients[k], expected[1][k])
    waves, weights = model.on(torch).predict(data)
    assert_close(weights, model.params[k])
    for found, row in zip(waves, data[xs], strict=True):
        assert_close(found, np.sin(np.outer(row, [0.3, -2.4])))


def test_one_example_has_no_batch_axis():
    a, t = sp.symbols("a t")
    portable = sn.compile((a * t) ** 2, output=a * t, params={a: 3.0}).on(torch)
    assert_close(portable.predict({t: 2}), 6)
    assert_close(portable.value_and_grad({t: 2})[1][a], 24)


def test_mistakes_are_named():
    model, data, _ = family("mlp")
    with pytest.raises(sn.SymnetError, match="array library"):
        model.on("torch")
    with jax.enable_x64(False), pytest.raises(sn.SymnetError, match="jax_enable_x64"):
        model.on(jnp)
    with pytest.raises(sn.ShapeError, match=r"has shape \(5,\), but its value has \(1,\)"):
        model.on(np).loss(data, {"b^{(1)}": [0.0]})
    with pytest.raises(sn.DataError, match="'x'"):
        model.on(np).predict({})
