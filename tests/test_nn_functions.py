"""Each activation and loss has PyTorch's value and gradient."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import symnet.frontend as sn
from symnet import nn
from symnet.errors import ShapeError, SymnetError
from tests.language_helpers import assert_close, value

RNG = np.random.default_rng(0)
POINTS = np.array([[-30, -3.1, -1.5, -0.4], [0, 0.3, 1.7, 25], [-0.9, 0.8, 2.2, -2.1], [4, -6, 0.1, -0.1]])
TARGETS, LABELS = RNG.uniform(size=(4, 4)), np.array([3, 0, 0, 2])
COUNTS, SLOPES = np.round(9 * TARGETS), np.array([0.1, -0.2, 0.3, 0.4])
T = torch.tensor

CASES = {
    "logistic": (nn.logistic, torch.sigmoid),
    "tanh": (nn.tanh, torch.tanh),
    "hard_logistic": (nn.hard_logistic, lambda x: (x / 4 + 0.5).clamp(0, 1)),
    "hard_tanh": (nn.hard_tanh, F.hardtanh),
    "relu": (nn.relu, F.relu),
    "leaky_relu": (nn.leaky_relu, F.leaky_relu),
    "prelu shared": (lambda x: nn.prelu(x, 0.3), lambda x: F.leaky_relu(x, 0.3)),
    "prelu each": (lambda x: nn.prelu(x, SLOPES, -1), lambda x: F.prelu(x, T(SLOPES))),
    "prelu groups": (lambda x: nn.prelu(x, SLOPES[:2]), lambda x: F.prelu(x[None], T(SLOPES[:2].repeat(2)))[0]),
    "elu": (lambda x: nn.elu(x, 1.5), lambda x: F.elu(x, 1.5)),
    "softplus": (nn.softplus, lambda x: F.softplus(x, threshold=99)),
    "swish": (nn.swish, F.silu),
    "swish beta": (lambda x: nn.swish(x, 2), lambda x: F.silu(2 * x) / 2),
    "mish": (nn.mish, F.mish),
    "gelu": (nn.gelu, F.gelu),
    "gelu mu sigma": (lambda x: nn.gelu(x, 0.5, 2), lambda x: x * torch.special.ndtr((x - 0.5) / 2)),
    "gelu_tanh": (nn.gelu_tanh, lambda x: F.gelu(x, approximate="tanh")),
    "gelu_sigmoid": (nn.gelu_sigmoid, lambda x: x * torch.sigmoid(1.702 * x)),
    "maxout": (lambda x: nn.maxout(x, 2), lambda x: F.max_pool1d(x, 2)),
    "squared_error": (lambda x: nn.squared_error(x, TARGETS), lambda x: F.mse_loss(x, T(TARGETS), reduction="sum")),
    "mse": (lambda x: nn.mse(x, TARGETS), lambda x: F.mse_loss(x, T(TARGETS))),
    "absolute_error": (lambda x: nn.absolute_error(x, TARGETS, "mean"), lambda x: F.l1_loss(x, T(TARGETS))),
    "huber": (lambda x: nn.huber(x, TARGETS, 1.5, "none"), lambda x: F.huber_loss(x, T(TARGETS), "none", 1.5)),
    "binary_cross_entropy": (
        lambda x: nn.binary_cross_entropy(30 * x, TARGETS, "mean"),
        lambda x: F.binary_cross_entropy_with_logits(30 * x, T(TARGETS)),
    ),
    "one label": (lambda x: nn.cross_entropy(40 * x[1], 0), lambda x: F.cross_entropy(40 * x[1], T(0))),
    "labels": (lambda x: nn.cross_entropy(x, LABELS, "mean"), lambda x: F.cross_entropy(x, T(LABELS))),
    "labels in a grid": (
        lambda x: nn.cross_entropy(x.reshape(2, 2, 4), LABELS.reshape(2, 2)),
        lambda x: F.cross_entropy(x, T(LABELS), reduction="sum"),
    ),
    "probabilities": (lambda x: nn.cross_entropy(x, TARGETS, "mean"), lambda x: F.cross_entropy(x, T(TARGETS))),
    "gaussian_nll": (
        lambda x: nn.gaussian_nll(x, TARGETS, abs(x[0]), "none"),
        lambda x: -torch.distributions.Normal(x, x[0].abs()).log_prob(T(TARGETS)),
    ),
    "poisson_nll": (
        lambda x: nn.poisson_nll(x, COUNTS, "none"),
        lambda x: -torch.distributions.Poisson(x.exp()).log_prob(T(COUNTS)),
    ),
    "penalties": (lambda x: nn.l1(x, x[0]) + nn.l2(x), lambda x: x.abs().sum() + x[0].abs().sum() + (x**2).sum()),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name):
    ours, theirs = CASES[name]
    x, points = sn.Input("x", 4, 4), T(POINTS, requires_grad=True)
    expected = theirs(points)
    expected.sum().backward()
    assert_close(value(ours(x), {x: POINTS}), expected.detach().numpy(), 1e-10)
    assert_close(value(sn.grad(ours(x).sum(), x), {x: POINTS}, prepared=True), points.grad.numpy(), 1e-10)


@pytest.mark.parametrize(("activation", "corner", "slope"), [(nn.hard_tanh, 1, 1), (nn.hard_logistic, 2, 0.25)])
def test_hard_activations_are_flat_at_their_corners(activation, corner, slope):
    x = sn.Input("x", 3)
    slopes = value(sn.grad(activation(x).sum(), x), {x: [-corner, 0.0, corner]}, prepared=True)
    assert_close(slopes, [0, slope, 0])


@pytest.mark.parametrize("activation", [nn.relu, nn.leaky_relu, nn.elu, nn.hard_logistic, nn.hard_tanh, nn.gelu])
def test_nan_is_not_hidden(activation):
    x = sn.Input("x")
    assert np.isnan(value(activation(x), {x: np.nan}, prepared=True))


def test_a_masked_class_adds_nothing():
    z, y = sn.Input("z", 3), sn.Input("y", 3)
    loss, data = nn.cross_entropy(z, y), {z: [0, -np.inf, 0], y: [1.0, 0, 0]}
    assert_close(value(loss, data, prepared=True), math.log(2))
    assert_close(value(sn.grad(loss, z), data, prepared=True), [-0.5, 0, 0.5])


@pytest.mark.parametrize(
    "name",
    [
        "squared_error",
        "mse",
        "absolute_error",
        "huber",
        "binary_cross_entropy",
        "cross_entropy",
        "gaussian_nll",
        "poisson_nll",
    ],
)
@pytest.mark.parametrize("shape", [(3, 1), (1,), ()])
def test_no_loss_broadcasts_its_target(name, shape):
    with pytest.raises(ShapeError, match=r"\(3, 3\)"):
        getattr(nn, name)(sn.Input("p", 3, 3), sn.Input("y", *shape))


def test_dropout_acts_in_training_only_and_alike_in_both_directions():
    x = sn.Input("x", 10_000)
    data, dropped = {x: np.ones(10_000)}, nn.dropout(x, 0.2)
    assert_close(value(dropped, data), data[x])
    kept = value(dropped, data, training=True)
    assert set(kept) == {0, 1.25} and abs(kept.mean() - 1) < 0.02
    assert_close(value(sn.grad(dropped.sum(), x), data, training=True, prepared=True), kept)
    assert value(abs(dropped - nn.dropout(x, 0.2)).sum(), data, training=True) > 0
    with pytest.raises(SymnetError, match="rate"):
        nn.dropout(x, 1)
