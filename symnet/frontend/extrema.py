"""Maxima, minima and their indices, in terms of the graph's one reduction by maximum."""

from symnet.errors import ShapeError
from symnet.frontend.indexing import index
from symnet.ir import Node, Reduction, build, fn


def compute_max(x: Node, axes: tuple[int, ...], keepdims: bool) -> Node:
    """Reduce `x` over `axes`. As in NumPy, an empty axis is an error: for a symbolic size, when the model runs."""
    if any(x.shape[axis] == 0 for axis in axes):
        raise ShapeError(f"an empty axis of shape {x.shape} has no largest or smallest element")
    if not all(isinstance(x.shape[axis], int) for axis in axes):
        first = index(x, [0 if axis in axes else slice(None) for axis in range(len(x.shape))])
        x = fn.nonempty(x, build.insert_axes(first, sorted(axes)) if first.shape else first)
    return build.reduce(Reduction.MAX, x, axes, keepdims)


def compute_min(x: Node, axes: tuple[int, ...], keepdims: bool) -> Node:
    return reverse_order(compute_max(reverse_order(x), axes, keepdims))


def reverse_order(x: Node) -> Node:
    """Apply a decreasing function that is its own inverse. Negating the most negative integer would overflow."""
    return -x if x.kind == "real" else -1 - x


def compute_argmax(x: Node, axis: int, keepdims: bool) -> Node:
    """Find the least index along `axis` whose element is not below the maximum. `notation` matches this pattern."""
    rank, size = len(x.shape), x.shape[axis]
    indices = build.insert_axes(build.iota(size), range(1, rank - axis))
    is_below = fn.below_maximum(x, compute_max(x, (axis,), keepdims=rank > 1))
    candidates = build.where(is_below, build.size(size - 1), indices)
    return -build.reduce(Reduction.MAX, -candidates, [axis], keepdims)
