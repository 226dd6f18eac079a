"""Attention masks: their types, rows with no key, and padding that is not finite."""

import numpy as np
import pytest
import sympy as sp

import symnet as sn

n = sp.Symbol("n")
TOKENS = np.random.default_rng(0).normal(size=(4, 4))
LAYERS = {
    "attention": sn.nn.MultiHeadAttention("a", 4, 2),
    "causal": sn.nn.MultiHeadAttention("a", 4, 2, causal=True),
    "block": sn.nn.TransformerBlock("b", 4, 2, 3),
}


@pytest.mark.parametrize("name", ["attention", "block"])
@pytest.mark.parametrize(
    "mask",
    [np.array([0, 0, 0, -1e9]), np.array([0, 0, 0, -(10**9)]), np.zeros((4, 4)), sn.Input("mask", 4)],
    ids=["additive", "additive_integers", "zeros", "input"],
)
def test_float_mask_is_rejected(name, mask):
    with pytest.raises(sn.SymnetError, match="mask != 0.*mask == 0"):
        LAYERS[name](sn.Input("x", 4, 4), mask=mask)


def test_float_indicator_mask_is_boolean():
    x, layer = sn.Input("x", 4, 4), LAYERS["attention"]
    allowed = np.tril(np.ones((4, 4)))
    outputs = [layer(x, mask=mask) for mask in (allowed != 0, allowed, sn.Tensor(allowed.T).T)]
    expected, *actual = sn.compile(sn.sum(outputs[0]), output=outputs, dtype="float64").predict({x: TOKENS})
    np.testing.assert_allclose(actual, [expected] * 2)


@pytest.mark.parametrize("name", LAYERS)
def test_additive_integer_input_is_rejected(name):
    x, mask = sn.Input("x", 4, 4), sn.Input("mask", 4, dtype=int)
    model = sn.compile(sn.sum(LAYERS[name](x, mask=mask)))
    with pytest.raises(sn.IndexRangeError, match="'mask'.*-10000.*from 0 to 1"):
        model.loss({x: TOKENS, mask: [0, 0, 0, -10000]})


@pytest.mark.parametrize("hides_queries", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_padding_changes_no_gradient(name, hides_queries):
    x, valid = sn.Input("x", n, 4), sn.Input("valid", n, dtype=bool)
    output = LAYERS[name](x, mask=valid[:, None] & valid[None, :] if hides_queries else valid)
    model = sn.compile(sn.sum(sn.where(valid[:, None], output**2, 0)), dtype="float64")
    expected_loss, expected = sn.compile(sn.sum(LAYERS[name](x) ** 2), dtype="float64").value_and_grad({x: TOKENS[1:3]})
    for padding in (1.0, np.nan, np.inf):
        tokens = TOKENS.copy()
        tokens[[0, 3]] = padding
        loss, gradients = model.value_and_grad({x: tokens, valid: [False, True, True, False]})
        np.testing.assert_allclose(loss, expected_loss, rtol=1e-12)
        for param in expected:
            np.testing.assert_allclose(gradients[param], expected[param], atol=1e-12, equal_nan=False)


def test_row_with_no_key_gives_zero():
    """Under a causal mask, the left padding hides every key of the first query."""
    x, valid, layer = sn.Input("x", n, 4), sn.Input("valid", n, dtype=int), LAYERS["causal"]
    output = layer(x, mask=valid)
    model = sn.compile(sn.sum(output**2), output=output, dtype="float64")
    unmasked = sn.compile(sn.sum(layer(x) ** 2), output=layer(x), dtype="float64")
    data = {x: TOKENS, valid: [0, 1, 1, 1]}
    np.testing.assert_allclose(model.predict(data), [np.zeros(4), *unmasked.predict({x: TOKENS[1:]})], atol=1e-12)
    gradients, expected = model.value_and_grad(data)[1], unmasked.value_and_grad({x: TOKENS[1:]})[1]
    for param in expected:
        np.testing.assert_allclose(gradients[param], expected[param], atol=1e-12, equal_nan=False)
