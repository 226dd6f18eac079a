"""The network and the objective that an estimator declares, and the compiled models that estimators share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from sklearn.utils._param_validation import InvalidParameterError

import symnet as sn
from symnet import nn
from symnet.model import Model

ACTIVATIONS = {"identity": None, "logistic": nn.logistic, "tanh": nn.tanh, "relu": nn.relu, "gelu": nn.gelu}

# The objective's inputs beside x and y.
SAMPLE_WEIGHT = sn.Input("sample_weight")
LOSS_SCALE = sn.Input("loss_scale", shared=True)  # Turns the mean over a batch into a weighted mean.
L2_SCALE = sn.Input("l2_scale", shared=True)  # alpha, divided by the total sample weight of the batch.
MAX_LOG_LOSS = sn.Input("max_log_loss", shared=True)


class straight_through(sp.Function):
    """The value of `reported` with the gradient of `loss`. scikit-learn reports one loss and descends on another."""

    @staticmethod
    def definition(loss: sp.Expr, reported: sp.Expr) -> sp.Expr:
        return reported

    def fdiff(self, argindex: int = 1) -> int:
        return 1 if argindex == 1 else 0


def compute_poisson_loss(z: sn.Tensor, y: sn.Tensor) -> sn.Tensor:
    """Return half the Poisson deviance of each count `y` from the rate exp(z)."""
    return sn.exp(z) - y * z + (sn.xlogy(y, y) - y)


def clip_log_loss(losses: sn.Tensor) -> sn.Tensor:
    return sn.minimum(losses, MAX_LOG_LOSS)


class Head(NamedTuple):
    """An output activation, and the loss that goes with it."""

    activation: Callable[[sn.Tensor], sn.Tensor]
    losses: Callable[[sn.Tensor, sn.Tensor], sn.Tensor]  # Of z and y. Training descends on their sum.
    report: Callable[[sn.Tensor], sn.Tensor]  # Maps those losses to what `loss_` sums.


HEADS = {
    "softmax": Head(nn.softmax, nn.cross_entropy, clip_log_loss),
    "logistic": Head(nn.logistic, lambda z, y: nn.binary_cross_entropy(z, y, "none"), clip_log_loss),
    "identity": Head(sn.Tensor, lambda z, y: (z - y) ** 2 / 2, lambda losses: losses / losses.size),
    "exp": Head(sn.exp, compute_poisson_loss, sn.Tensor),
}


class Structure(NamedTuple):
    """All that determines a model's code. Pickles of earlier releases refer to this class and its fields."""

    sizes: tuple[int, ...]
    activation: Any
    head: str
    dtype: str

    def declare_network(self) -> tuple[sn.Tensor, sn.Tensor, nn.MLP]:
        """Return one example's losses, the last layer's z, and the network."""
        network = nn.MLP(self.sizes, resolve_activation(self.activation), init=0)
        z = network(sn.Input("x", self.sizes[0]))
        y = sn.Input("y", dtype=int) if self.head == "softmax" else sn.Input("y", self.sizes[-1])
        return HEADS[self.head].losses(z, y), z, network

    def compile_objective(self) -> Model:
        """Return a model whose loss is scikit-learn's, with sample weights and penalty, and whose output is z."""
        losses, z, network = self.declare_network()
        loss = sn.Tensor(straight_through(losses, HEADS[self.head].report(losses))).sum()
        penalty = nn.l2(*(layer.weight for layer in network.layers)) / 2
        # With the penalty first, it is computed before the weights are updated, which saves a copy and a barrier.
        objective = L2_SCALE * penalty + LOSS_SCALE * SAMPLE_WEIGHT * loss
        return sn.compile(objective, output=z, params=network.params, dtype=self.dtype)


class Dataset(NamedTuple):
    """Validated training data."""

    x: np.ndarray
    y: np.ndarray  # Class indices for a softmax, and otherwise one column for each output.
    sample_weight: np.ndarray  # In float64.
    max_log_loss: float  # scikit-learn clips probabilities at the machine epsilon of the caller's X.

    def select_rows(self, indices: np.ndarray) -> Dataset:
        return Dataset(self.x[indices], self.y[indices], self.sample_weight[indices], self.max_log_loss)


def resolve_activation(activation: Any) -> Any:
    """Return the function that the `activation` setting stands for, or None for the identity."""
    if isinstance(activation, str) and activation in ACTIVATIONS:
        return ACTIVATIONS[activation]
    if isinstance(activation, sp.Expr) and len(activation.free_symbols) == 1:
        activation = sp.Lambda(tuple(activation.free_symbols), activation)
    if not callable(activation) or (isinstance(activation, sp.Basic) and activation.free_symbols):
        raise InvalidParameterError(
            f"activation must be one of {', '.join(ACTIVATIONS)}, a function, "
            f"or a sympy expression in one symbol, got {activation!r}"
        )
    return activation


def assign_params(model: Model, params: Sequence[np.ndarray]) -> None:
    """Assign `params`, which are in the model's order: each layer's weights, then its biases."""
    model.params = dict(zip(model.params, params, strict=True))


def are_finite(params: Sequence[np.ndarray]) -> bool:
    return all(np.isfinite(param).all() for param in params)


class PooledModel(NamedTuple):
    model: Model
    train_steps: dict[Any, Any]  # The steps compiled from its objective, by update rule.


@lru_cache(maxsize=32)
def _get_pool(structure: Structure) -> list[PooledModel]:
    return []


@contextmanager
def acquire_model(structure: Structure) -> Iterator[PooledModel]:
    """Take a compiled model from the pool for exclusive use, or create one if the pool is empty."""
    pool = _get_pool(structure)
    try:
        pooled = pool.pop()
    except IndexError:
        pooled = PooledModel(structure.compile_objective(), {})
    try:
        yield pooled
    finally:
        pool.append(pooled)
