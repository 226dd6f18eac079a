"""Reductions over axes and over segments, and the functions that are built on them."""

from functools import partial
from typing import Any

import sympy as sp

from symnet.errors import ShapeError
from symnet.frontend import extrema
from symnet.frontend.calculus import stop_gradient
from symnet.frontend.elementwise import exp
from symnet.frontend.indexing import checked
from symnet.frontend.lifting import lift
from symnet.frontend.scalar_reductions import tag_reduction
from symnet.frontend.shapes import as_axis, as_size
from symnet.frontend.tensor import Tensor, Value
from symnet.ir import Node, Reduction, build


def sum(t: Value, axis: Any = None, keepdims: bool = False) -> Tensor:
    if isinstance(t, sp.Number) and not t.is_zero:  # The result depends on an element count that sympy has dropped.
        raise ShapeError(
            f"the operand of sn.sum is sympy's number {t}. If terms cancelled, as in sp.exp(x) / sp.exp(x), sympy "
            f"dropped their axes: use symnet's functions, such as sn.exp. For the scalar, write sn.Tensor({t})"
        )
    return Tensor(t).sum(axis, keepdims)


def mean(t: Value, axis: Any = None, keepdims: bool = False) -> Tensor:
    return Tensor(t).mean(axis, keepdims)


def max(t: Value, axis: Any = None, keepdims: bool = False) -> Tensor:
    return Tensor(t).max(axis, keepdims)


def min(t: Value, axis: Any = None, keepdims: bool = False) -> Tensor:
    return Tensor(t).min(axis, keepdims)


def logsumexp(t: Value, axis: Any = None, keepdims: bool = False) -> Tensor:
    return Tensor(t)._reduce("logsumexp", partial(build.reduce, "logsumexp"), axis, keepdims)


def log_softmax(t: Value, axis: Any = -1) -> Tensor:
    return Tensor(t)._reduce("softmax", _compute_log_softmax, axis, keepdims=True)


def _compute_log_softmax(x: Node, axes: tuple[int, ...], keepdims: bool) -> Node:
    return x - build.reduce(Reduction.LOGSUMEXP, x, axes, keepdims and len(axes) < len(x.shape))


def softmax(t: Value, axis: Any = -1) -> Tensor:
    return exp(log_softmax(t, axis))


def argmax(t: Value, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the index of the first maximum of `t` along `axis`, or of the first NaN, as NumPy does."""
    tag_reduction("argmax", x := lift(t))
    return _find_first_maximum(x, axis, keepdims)


def argmin(t: Value, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the index of the first minimum of `t` along `axis`, or of the first NaN, as NumPy does."""
    tag_reduction("argmin", x := lift(t))
    return _find_first_maximum(extrema.reverse_order(x), axis, keepdims)


def _find_first_maximum(x: Node, axis: int | None, keepdims: bool) -> Tensor:
    if axis is not None:
        return Tensor(extrema.compute_argmax(x, as_axis(axis, x.shape), keepdims))
    index = Tensor(extrema.compute_argmax(Tensor(x).flatten().node, 0, keepdims=False))
    return index.reshape((1,) * len(x.shape) if keepdims else ())


def _segments(how: str, values: Value, ids: Value, count: Any) -> Tensor:
    count = as_size(count, "the count of segments")
    return Tensor(build.scatter(how, lift(values), [checked(lift(ids), count)], (count,)))


def segment_sum(values: Value, ids: Value, count: Any) -> Tensor:
    """result[k] is the sum of the values[i] with ids[i] == k."""
    return _segments("sum", values, ids, count)


def segment_max(values: Value, ids: Value, count: Any) -> Tensor:
    """result[k] is the largest of the values[i] with ids[i] == k, or -inf if there is none."""
    return _segments("max", values, ids, count)


def segment_softmax(values: Value, ids: Value, count: Any) -> Tensor:
    """A softmax over each set of values that share an id."""
    ids = Tensor(ids)
    weights = exp(Tensor(values) - segment_max(stop_gradient(values), ids, count)[ids])
    return weights / segment_sum(weights, ids, count)[ids]
