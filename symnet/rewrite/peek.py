"""Looking through names and moves. A move is a view, a reshape or a gather: it commutes with every map."""

from collections.abc import Callable
from functools import cache
from typing import Any, cast

from symnet.ir import Node, build, fn, legacy, ops, skip_labels

MOVES = ("view", "reshape", "gather")
MEMOS: list[Any] = []  # The driver empties these after each run, so that they keep no graph alive.


def memoised[Pure: Callable[..., Any]](function: Pure) -> Pure:
    MEMOS.append(cache(function))
    return cast(Pure, MEMOS[-1])


def head(node: Node) -> str:
    """What rules are filed under: a map's function, a reduction's kind, or else the op."""
    return (
        node.legacy_attr
        if isinstance(node.op, ops.Elementwise)
        else node.legacy_attr[0]
        if isinstance(node.op, ops.Reduce)
        else node.legacy_op
    )


def _is_wrapper(node: Node) -> bool:
    return isinstance(node.op, ops.Label) or node.legacy_op in MOVES or (node.op is fn.real)


def core(node: Node) -> Node:
    """The node that computes these elements."""
    while _is_wrapper(node):
        node = node.args[0]
    return node


def through(node: Node, x: Node) -> Node:
    """x, which broadcasts against core(node), taken through the moves that lead from there to the node."""
    moves = []
    while _is_wrapper(node):
        if node.legacy_op in MOVES:
            moves.append(node)
        node = node.args[0]
    negated = bool(moves) and head(x) == "neg"  # Signs stay outside, where they can cancel.
    x = x.args[0] if negated else x
    for move in reversed(moves):
        if x.shape:
            x = build.rebuild(move, [build.broadcast_to(x, move.args[0].shape), *move.args[1:]])
            x = shrunk(composed(x) or x)
    return -x if negated else x


@memoised
def opened(node: Node) -> Node:
    """An equal node with its map on top, if it has one: exp(z)[y] is opened to exp(z[y])."""
    inner = core(node)
    if not isinstance(inner.op, ops.Elementwise):
        return inner if isinstance(inner.op, ops.Const) else skip_labels(node)
    inner = as_extremum(inner)
    return build.rebuild(inner, [through(node, arg) for arg in inner.args])


def as_extremum(node: Node) -> Node:
    """A maximum or minimum that is written as a selection, as that. The two differ only in their slope at a tie."""
    if node.legacy_attr != "where" or node.args[0].op not in (fn.lt, fn.le):
        return node
    (low, high), branches = node.args[0].args, node.args[1:]
    if build.const(0) in (low, high) and any(head(branch) == "neg" for branch in branches):
        low, high = (side if side is build.const(0) else -side for side in (high, low))
    name = {(high, low): "max", (low, high): "min"}.get((branches[0], branches[1]))
    return legacy.apply(name, *branches) if name else node


def composed(outer: Node) -> Node | None:
    """A view of a view, as one view."""
    if not isinstance(outer.op, ops.View) or not isinstance(outer.args[0].op, ops.View):
        return None
    inner, index_map = outer.args[0], []
    for offset, weights in inner.legacy_attr:
        start = offset + sum(weight * row[0] for weight, row in zip(weights, outer.legacy_attr))
        steps = (
            sum(weight * row[1][k] for weight, row in zip(weights, outer.legacy_attr)) for k in range(len(outer.shape))
        )
        index_map.append((start, tuple(steps)))
    return build.view(inner.args[0], tuple(index_map), outer.shape)


def repeated_axes(node: Node) -> list[int]:
    """The axes along which a view repeats its elements."""
    if not isinstance(node.op, ops.View):
        return []
    return [k for k in range(len(node.shape)) if not any(steps[k] for _, steps in node.legacy_attr)]


def squeezed(view: Node, axes: list[int]) -> Node:
    """A view without some of its repeated axes."""
    if not axes:
        return view
    kept = [k for k in range(len(view.shape)) if k not in axes]
    index_map = tuple((offset, tuple(steps[k] for k in kept)) for offset, steps in view.legacy_attr)
    return tidy_view(view.args[0], index_map, tuple(view.shape[k] for k in kept))


def tidy_view(x: Node, index_map: Any, shape: tuple) -> Node:
    """A view in its one spelling: an axis of size 1 takes no steps, and a view that changes nothing is x."""
    index_map = tuple((offset, tuple(s * (n != 1) for s, n in zip(steps, shape))) for offset, steps in index_map)
    unchanged = build.make_axis_map((None if n == 1 else k for k, n in enumerate(shape)), len(shape))
    return x if shape == x.shape and index_map == unchanged else build.view(x, index_map, shape)


@memoised
def shrunk(node: Node) -> Node:
    """The smallest view that broadcasts to this one."""
    axes = repeated_axes(node)
    if not axes:
        return node
    x, shape = node.args[0], tuple(1 if k in axes else n for k, n in enumerate(node.shape))
    lead = len(shape) - len(x.shape)
    if lead >= 0 and shape[:lead] == (1,) * lead:
        aligned = tuple((offset, steps[lead:]) for offset, steps in node.legacy_attr)
        if tidy_view(x, aligned, shape[lead:]) is x:
            return x
    return squeezed(tidy_view(x, node.legacy_attr, shape), [k for position, k in enumerate(axes) if position == k])
