"""Inputs that index an axis (labels, tokens, edges) are checked against its size before any kernel runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from symnet.autodiff.demand import get_indices
from symnet.autodiff.idioms import make_idioms_explicit
from symnet.autodiff.masking import mask_unused
from symnet.errors import IndexRangeError
from symnet.ir import Node, Size, build, evaluate, find_nodes, fn, ops, topological_sort
from symnet.model.arrays import position
from symnet.model.sizes import Extent, at_row, extent_of
from symnet.rewrite import stabilise


@dataclass(frozen=True)
class IndexUse:
    input: Node
    index: Node  # Some of the input's elements, rearranged, and perhaps joined to others.
    bound: Size

    def check(self, array: Any, batched: bool, sizes: Mapping[sp.Symbol, Extent]) -> None:
        """One quick pass; only rows with a number out of range are asked whether it is one that indexes."""
        bound = extent_of(self.bound, sizes)
        for row in _suspects(array if batched else array[None], bound):
            example = np.asarray(array[row] if batched else array)
            used = _positions(self, example.shape, tuple((s, at_row(size, row)) for s, size in sizes.items()))
            limit = at_row(bound, row) if batched else int(np.min(bound))
            values = example.reshape(-1)[used]
            if (wrong := (values < 0) | (values >= limit)).any():
                element = tuple(map(int, np.unravel_index(used[wrong][0], example.shape)))
                raise IndexRangeError(
                    f"input {self.input.op.name!r}{position((row,) * batched + element, batched)} has "
                    f"{values[wrong][0]}, but it indexes an axis of size {limit}, so it must be from 0 to {limit - 1}"
                )


def index_uses(nodes: Sequence[Node]) -> list[IndexUse]:
    """An index that a `where` may exclude is left to the kernel, which checks it only where it is used."""
    indexing = [node for node in nodes if get_indices(node)]
    operands = {operand for node in nodes for operand in node.args}
    roots = [node for node in nodes if node not in operands]
    masked = _find_masked_inputs(roots) if indexing and any(node.kind == "bool" for node in nodes) else set()
    indices = dict.fromkeys(pair for node in indexing for pair in get_indices(node))
    return [
        IndexUse(x, index, bound)
        for index, bound in indices
        for x in topological_sort([index], _copied)
        if isinstance(x.op, ops.Input) and x not in masked
    ]


def _find_masked_inputs(roots: Sequence[Node]) -> set[Node]:
    """Return the inputs of the indices that are masked. Rewriting first turns products with masks into selections."""
    maps = find_nodes(mask_unused(stabilise(make_idioms_explicit(roots))), ops.Elementwise)
    masked = [node for node in maps if node.legacy_attr == "masked"]
    return set(find_nodes([node.args[0] for node in masked], ops.Input))


def _copied(node: Node) -> tuple[Node, ...]:
    """The operands whose elements a node only picks, rearranges or joins, in a way that no data decides."""
    if isinstance(node.op, ops.Label | ops.Reshape | ops.View | ops.ViewTranspose | ops.Gather):
        return () if find_nodes(node.args[1:], ops.Input, ops.Param, ops.Carry, ops.RuntimeScalar) else node.args[:1]
    return (
        node.args if _is_sum(node) and all(isinstance(x.op, ops.ViewTranspose) or _is_sum(x) for x in node.args) else ()
    )


def _is_sum(node: Node) -> bool:
    return node.op is fn.add


def _with_others(use: IndexUse, filling: int) -> Node:
    """The index, with this number for each element that it copies from anything but the input."""
    new: dict[Node, Node] = {}
    for node in topological_sort([use.index], _copied):
        if operands := [new[x] for x in _copied(node)]:
            new[node] = build.rebuild(node, [*operands, *node.args[len(operands) :]])
        else:
            new[node] = node if node is use.input else build.broadcast_to(build.const(filling), node.shape)
    return new[use.index]


def _suspects(rows: Any, bound: Extent) -> list[int]:
    if isinstance(rows, list):
        flat = np.concatenate([row.reshape(-1) for row in rows])
        owners = np.repeat(np.arange(len(rows)), [row.size for row in rows])
        limits = bound[owners] if isinstance(bound, np.ndarray) else bound
        return np.unique(owners[(flat < 0) | (flat >= limits)]).tolist()
    least = bound.min() if isinstance(bound, np.ndarray) else bound
    if rows.size == 0 or (rows.min() >= 0 and rows.max() < least):
        return []
    within = tuple(range(1, rows.ndim))
    limits = bound if np.shape(bound) == (len(rows),) else least
    return np.flatnonzero((rows.min(within) < 0) | (rows.max(within) >= limits)).tolist()


@lru_cache(maxsize=64)
def _positions(use: IndexUse, shape: tuple[int, ...], sizes: tuple[tuple[sp.Symbol, int], ...]) -> np.ndarray:
    """The flat positions in the input that the index reads, over all steps of the loops that it is in."""

    def read(values: np.ndarray, filling: int) -> np.ndarray:
        index = _with_others(use, filling)
        for counter in find_nodes([index], ops.Counter):
            index = build.stack(build.scan(counter.legacy_attr, (), ()), index)
        return evaluate([index], {use.input: values}, dict(sizes))[0]

    numbers = read(1 + np.arange(np.prod(shape, dtype=int)).reshape(shape), 0)
    alone = read(np.ones(shape, int), 1) == 1  # Where parts overlap, the index is computed, and the kernel checks it.
    return np.unique(numbers[alone & (numbers > 0)]).astype(np.int64) - 1
