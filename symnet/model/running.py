"""Running a program over data outside training: means over all rows, or a result for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from symnet.errors import IndexRangeError
from symnet.ir import Node
from symnet.model import diagnose
from symnet.model.batch import Batch, Grouping
from symnet.model.compiler import Roots
from symnet.runtime import Program

if TYPE_CHECKING:
    from symnet.model.model import Model

ProgramFor = Callable[[Grouping], Program]


def means(model: Model, roots: Roots, program: ProgramFor, parts: Iterable[Batch], key: int | None = None) -> list:
    """Each part counts by its rows."""
    sums: list[Any] = []
    rows = 0
    for number, part in enumerate(parts):
        results = _evaluate(model, roots, program, part, key)
        if number == 0:
            first, rows = results, part.rows
            continue
        sums = sums or [rows * result.astype(np.float64) for result in first]
        sums = [held + part.rows * result.astype(np.float64) for held, result in zip(sums, results)]
        rows += part.rows
    return [np.asarray(held / rows, result.dtype) for held, result in zip(sums, first)] if sums else first


def rows(model: Model, roots: Roots, program: ProgramFor, parts: Iterable[Batch], wrt: Roots = ()) -> list:
    """A result for each root, or for each of `wrt` if the program takes the roots' gradients."""
    nodes = wrt or roots
    pieces: list[list[_Piece]] = [[] for _ in nodes]
    for part in parts:
        has_rows = [any(part.has_rows)] * len(wrt) or part.has_rows
        counts = [part.counts[k] if part.counts else 1 for k in [0] * len(wrt) or part.grouping]
        for k, result in enumerate(_evaluate(model, roots, program, part, None)):
            pieces[k].append(_Piece(result, has_rows[k] or part.is_records, counts[k], part.chunk))
    return [as_declared(_join_pieces(own, node), node) for own, node in zip(pieces, nodes)]


class _Piece(NamedTuple):
    """The result of one root on one part of the data."""

    result: Any
    has_rows: bool
    row_count: int
    chunk: int | None


def _join_pieces(pieces: Sequence[_Piece], node: Node) -> Any:
    """A result has no batch axis only if no piece has one, and all chunks give the same value."""
    first = pieces[0]
    others = (piece.result for piece in pieces if piece.chunk != first.chunk)
    has_rows = any(piece.has_rows for piece in pieces)
    if not has_rows and all(np.array_equal(result, first.result, equal_nan=True) for result in others):
        return first.result
    return _joined([with_rows(piece.result, node, True, piece.row_count) for piece in pieces])


def as_declared(result: Any, node: Node) -> Any:
    """Kernels store truth values as integers."""
    if node.kind != "bool":
        return result
    return [row.astype(bool) for row in result] if isinstance(result, list) else result.astype(bool)


def _evaluate(model: Model, roots: Roots, program: ProgramFor, part: Batch, key: int | None) -> list:
    if key is None:
        key = model.next_key() if model.compiler.binder(roots).is_noisy else 0
    try:
        return program(part.grouping).evaluate(part.feed, key)
    except IndexRangeError as error:
        raise diagnose.failed_index(model, roots, program(part.grouping), part, key) or error from None


def with_rows(result: Any, node: Node, has_rows: bool, count: int) -> Any:
    """Simplifying may have shown a result to be the same for all rows. The caller still gets one for each."""
    if has_rows and not isinstance(result, list) and result.ndim == len(node.shape):
        return np.repeat(result[None], count, axis=0)
    return result


def _joined(pieces: Sequence[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if any(isinstance(piece, list) or piece.shape[1:] != pieces[0].shape[1:] for piece in pieces):
        return [row for piece in pieces for row in piece]
    return np.concatenate(pieces)
