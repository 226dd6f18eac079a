"""`@` and einsum, as contractions of two operands at a time."""

import re
from collections.abc import Hashable, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

from symnet.errors import ShapeError
from symnet.ir import Node, Reduction, Size, build

_TERM = re.compile(r"([^\W\d_]*)(\.\.\.)?([^\W\d_]*)")
_TYPICAL_SIZE = 100  # Stands in for a symbolic size when orders of contraction are compared.


class _Factor(NamedTuple):
    node: Node
    labels: Sequence[Hashable]


def matmul(a: Node, b: Node) -> Node:
    if not a.shape or not b.shape:
        raise ShapeError(f"@ needs an axis on each side, but the shapes are {a.shape} and {b.shape}; scale with *")
    inner = b.shape[-2 if len(b.shape) > 1 else 0]
    if a.shape[-1] != inner:
        raise ShapeError(f"shapes {a.shape} and {b.shape} do not fit in @: {a.shape[-1]} is not {inner}")
    rows, columns = "i" if len(a.shape) > 1 else "", "k" if len(b.shape) > 1 else ""
    return einsum(f"...{rows}j,...j{columns}->...{rows}{columns}", [a, b])


def einsum(spec: str, operands: Sequence[Node]) -> Node:
    inputs, out = _parse(spec, operands)
    sizes: dict[Hashable, Size] = {}
    for x, labels in zip(operands, inputs):
        for label, size in zip(labels, x.shape):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                shapes = " and ".join(str(x.shape) for x in operands)
                raise ShapeError(f"shapes {shapes} do not fit in {spec!r}: {sizes[label]} is not {size}")
    factors = [_distinct_axes(x, labels, sizes) for x, labels in zip(operands, inputs)]
    if len(factors) == 1:
        only = factors[0]
        kept = [label for label in only.labels if label in out]
        x = build.reduce(Reduction.SUM, only.node, [k for k, label in enumerate(only.labels) if label not in out])
        return build.transpose(x, [kept.index(label) for label in out])
    while len(factors) > 2:
        factors = _contract_best_pair(factors, out, sizes)
    return build.contract(*factors[0], *factors[1], out)


def _parse(spec: str, operands: Sequence[Node]) -> tuple[list[list[Hashable]], list[Hashable]]:
    """The labels of each operand's axes and of the result's. Those under an ellipsis are ..., -2, -1."""
    left, arrow, right = str(spec).replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ShapeError(f"{spec!r} names {len(terms)} operands, but {len(operands)} were given")

    def labels(term: str, hidden: int) -> list[Hashable]:
        parts = _TERM.fullmatch(term)
        if parts is None:
            raise ShapeError(f"cannot read {term!r} in {spec!r}: use letters and at most one '...'")
        return [*parts[1], *(range(-hidden, 0) if parts[2] else ()), *parts[3]]

    hidden = [len(x.shape) - len(term.replace("...", "")) for x, term in zip(operands, terms)]
    inputs = [labels(term, count) for term, count in zip(terms, hidden)]
    for x, term, found in zip(operands, terms, inputs):
        if len(found) != len(x.shape):
            raise ShapeError(f"{term!r} in {spec!r} does not have one letter for each axis of shape {x.shape}")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    out = labels(right, max(hidden))
    if len(set(out)) < len(out) or not set(out) <= {label for found in inputs for label in found}:
        raise ShapeError(f"each letter of the result in {spec!r} must appear there once, and in an operand")
    if max(hidden) and "..." not in right:
        raise ShapeError(f"the result in {spec!r} needs a '...' for the axes that the operands have under theirs")
    return inputs, out


def _distinct_axes(x: Node, labels: Sequence[Hashable], sizes: dict[Hashable, Size]) -> _Factor:
    """Take the diagonal of axes with one label, and drop the axes of size 1 that broadcast."""
    full = [label if size == sizes[label] else None for label, size in zip(labels, x.shape)]
    kept = [label for label in dict.fromkeys(full) if label is not None]
    axes = [None if label is None else kept.index(label) for label in full]
    return _Factor(build.broadcast_in_dim(x, axes, tuple(sizes[label] for label in kept)), kept)


def _contract_best_pair(factors: list[_Factor], out: list[Hashable], sizes: dict[Hashable, Size]) -> list[_Factor]:
    """Greedily: of the pairs that share an axis, the one with the least work, then the smallest result."""

    def volume(labels: Sequence[Hashable]) -> int:
        return prod(sizes[label] if isinstance(sizes[label], int) else _TYPICAL_SIZE for label in labels)

    choices = []
    for i, j in combinations(range(len(factors)), 2):
        both = list(dict.fromkeys([*factors[i].labels, *factors[j].labels]))
        needed = {*out, *(label for k, other in enumerate(factors) if k not in (i, j) for label in other.labels)}
        kept = [label for label in both if label in needed]
        apart = set(factors[i].labels).isdisjoint(factors[j].labels)
        choices.append((apart, volume(both), volume(kept), i, j, kept))
    *_, i, j, kept = min(choices)
    merged = _Factor(build.contract(*factors[i], *factors[j], kept), kept)
    return [merged if k == i else factor for k, factor in enumerate(factors) if k != j]
