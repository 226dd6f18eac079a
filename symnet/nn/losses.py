"""Losses of one example. A target has its prediction's shape exactly: none is ever broadcast.

Each adds up its elements, or with `reduction` "mean" or "none" averages or keeps them.
"""

import sympy as sp

from symnet.errors import ShapeError, SymnetError
from symnet.frontend import Tensor, arange, broadcast_to, exp, log, log_softmax, loggamma, where
from symnet.frontend.scalar_reductions import tag_reduction
from symnet.frontend.tensor import Value, wrap_tagged
from symnet.ir import fn


def _paired(prediction: Value, target: Value) -> tuple[Tensor, Tensor]:
    prediction, target = Tensor(prediction), Tensor(target)
    if prediction.shape != target.shape:
        raise ShapeError(
            f"the prediction has shape {prediction.shape}, but the target has shape {target.shape}: "
            "a loss never broadcasts, so reshape or index one of them"
        )
    return prediction, target


def _error(prediction: Value, target: Value) -> Tensor:
    prediction, target = _paired(prediction, target)
    return prediction - target


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("sum", "mean", "none"):
        raise SymnetError(f'reduction must be "sum", "mean" or "none", not {reduction!r}')
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum() if losses.shape else losses
    return losses.mean() if losses.size != 1 else wrap_tagged(losses.sum().node, tag_reduction("mean", losses.node))


def squared_error(prediction: Value, target: Value, reduction: str = "sum") -> Tensor:
    return _reduced(_error(prediction, target) ** 2, reduction)


def mse(prediction: Value, target: Value) -> Tensor:
    return squared_error(prediction, target, "mean")


def absolute_error(prediction: Value, target: Value, reduction: str = "sum") -> Tensor:
    return _reduced(abs(_error(prediction, target)), reduction)


def huber(prediction: Value, target: Value, delta: Value = 1, reduction: str = "sum") -> Tensor:
    error, delta = _error(prediction, target), Tensor(delta)
    return _reduced(where(abs(error) <= delta, error**2 / 2, delta * (abs(error) - delta / 2)), reduction)


def binary_cross_entropy(logits: Value, target: Value, reduction: str = "sum") -> Tensor:
    """From logits. The target is 0, 1 or a probability."""
    z, y = _paired(logits, target)
    return _reduced(Tensor(fn.logistic_loss(z.node, y.node)), reduction)


def cross_entropy(logits: Value, target: Value, reduction: str = "sum") -> Tensor:
    """From logits, with the classes along the last axis. The target is whole labels, or probabilities."""
    logits, target = Tensor(logits), Tensor(target)
    log_p = log_softmax(logits)
    if target.shape == logits.shape:
        return _reduced(-(target * log_p).sum(-1), reduction)
    if target.shape != logits.shape[:-1]:
        raise ShapeError(
            f"logits of shape {logits.shape} take labels of shape {logits.shape[:-1]} or probabilities of their own "
            f"shape, not a target of shape {target.shape}"
        )
    places = [arange(size)[(..., *(None,) * (target.ndim - 1 - k))] for k, size in enumerate(target.shape)]
    return _reduced(-log_p[(*places, target)], reduction)


def gaussian_nll(mean: Value, target: Value, std: Value = 1, reduction: str = "sum") -> Tensor:
    """The negative log density of a normal distribution, constant included."""
    error, std = _error(mean, target), Tensor(std)
    broadcast_to(std, error.shape)  # One std may serve all elements, but must not multiply them.
    return _reduced((error / std) ** 2 / 2 + log(std) + sp.log(2 * sp.pi) / 2, reduction)


def poisson_nll(log_rate: Value, counts: Value, reduction: str = "sum") -> Tensor:
    """The negative log probability of the counts, log(counts!) included."""
    z, k = _paired(log_rate, counts)
    return _reduced(exp(z) - k * z + loggamma(k + 1), reduction)


def l1(*tensors: Value) -> Tensor:
    """The sum of the absolute values of all elements."""
    return _total([abs(Tensor(t)).sum() for t in tensors])


def l2(*tensors: Value) -> Tensor:
    """The sum of the squares of all elements."""
    return _total([(Tensor(t) ** 2).sum() for t in tensors])


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0]) if terms else Tensor(0.0)
