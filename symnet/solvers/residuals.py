"""The compiled residuals r and Jacobian J of a squared loss, reduced to a small triangular factor.

If [r J] = QR, then |r + J step| = |R (1, step)| for every step. So R, whatever the number of rows, has all that a
solver needs. Everything here is in float64, whatever the model's type.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from math import prod
from typing import Any

import numpy as np

from symnet import autodiff
from symnet.errors import SymnetError
from symnet.ir import Node, Reduction, build, fn, ops, topological_sort
from symnet.ir.shapes import count_elements
from symnet.model import Model
from symnet.model.batch import Batch
from symnet.model.compiler import total
from symnet.model.declaration import size_symbols
from symnet.runtime import Memory, Program
from symnet.runtime.memory import check_room
from symnet.solvers.search import EPS, Point, Search, get_magnitudes, widen_batch
from symnet.solvers.squares import Square, find_squares
from symnet.transforms.decomposition import decompose

MIN_GRAM_ROWS = 2000  # With fewer, the QR of J costs less than the Python around it.
MAX_GRAM_PARAMETERS = 16  # With more, a kernel for each pair of them takes too long to compile.
MAX_GRAM_CONDITION = 1e5  # JᵀJ squares the condition number, so this leaves six digits in steps and covariances.

type RowGroup = int | None  # The group of rows that a square is summed over. None for a constraint, which has no rows.


class Programs:
    """What is compiled for one model, one choice of trained parameters and one grouping of the terms."""

    def __init__(self, model: Model, batch: Batch, trained: Sequence[Node]) -> None:
        self.memory = Memory(model.declaration.params, "float64")
        self.grouping = batch.grouping
        self.terms = decompose(model.compiler.in_mode(model.compiler.terms, False))
        self.squares: list[Square] = []
        self.groups: list[int] = []
        for name, term, group in zip(model.declaration.terms, self.terms, batch.grouping):
            squares = find_squares(name, term, trained)
            self.squares += squares
            self.groups += [group] * len(squares)
        if not self.squares:
            raise SymnetError("the loss does not depend on any parameter that is trained")
        self.blocks = [_build_block(square, trained) for square in self.squares]
        graphs = [topological_sort([square.error, square.weight]) for square in self.squares]
        # For each square, the leaves and sizes through which it may vary by row.
        self.variables = [{*(node for node in graph if not node.args), *size_symbols(graph)} for graph in graphs]
        self.gram_programs: dict[tuple[RowGroup, ...], Program] = {}

    def create_program(self, outputs: Sequence[Node]) -> Program:
        return Program(outputs, [self.memory], "float64")

    @cached_property
    def values(self) -> Program:
        """The mean of each term. Then, for each square, its mean, and how many of its weights are above and below 0."""
        roots = [*self.terms, *(_sum_elements(block[0] ** 2) for block in self.blocks)]
        roots += [_sum_elements(build.where(square.weight > 0, 1.0, 0.0)) for square in self.squares]
        roots += [_sum_elements(build.where(square.weight < 0, 1.0, 0.0)) for square in self.squares]
        return self.create_program(
            list(map(build.batch_mean, autodiff.prepare(roots), [*self.grouping, *self.groups * 3]))
        )

    @cached_property
    def prepared(self) -> list[list[Node]]:
        parts = iter(autodiff.prepare([part for block in self.blocks for part in block]))
        return [[next(parts) for _ in block] for block in self.blocks]

    @cached_property
    def rows(self) -> Program:
        outputs = [
            build.batch_output(part, group) for block, group in zip(self.prepared, self.groups) for part in block
        ]
        return self.create_program(outputs)

    def get_gram_program(self, row_groups: tuple[RowGroup, ...]) -> Program:
        """`values`, then for each distinct row group the upper half of the mean of [r J]ᵀ[r J], by pairs of parts.

        J never reaches memory.
        """
        if row_groups not in self.gram_programs:
            means: dict[RowGroup, list[list[Node]]] = {row_group: [] for row_group in row_groups}
            for block, group, row_group in zip(self.prepared, self.groups, row_groups):
                pairs = combinations_with_replacement(block, 2)
                means[row_group].append(
                    [build.batch_mean(_contract(a, b, len(block[0].shape)), group) for a, b in pairs]
                )
            entries = [total(entry) for blocks in means.values() for entry in zip(*blocks)]
            self.gram_programs[row_groups] = self.create_program([*self.values.outputs, *entries])
        return self.gram_programs[row_groups]


@dataclass
class Trial(Point):
    norm: float  # |r|, with each square weighted as the reduction says.
    chi_squared: float  # The sum of squares with each residual counted once.
    observations: int
    has_negative_weight: bool
    gram: list[np.ndarray]  # Empty if the rows are few.


class Residuals:
    """The programs, bound to data."""

    def __init__(self, search: Search, reduction: str) -> None:
        self.search = search
        self.batch = batch = widen_batch(search.batch, in_memory=True)
        self.programs = programs = search.get_cached(Programs, lambda: Programs(search.model, batch, search.trained))
        search.load_frozen_params(programs.memory)
        varying = {leaf for group in batch.feed.groups for leaf in (*group, ops.PRNG_KEY)}
        varying |= {symbol for symbol, size in batch.feed.sizes.items() if np.ndim(size)}
        self.row_groups = tuple(
            group if variables & varying else None for group, variables in zip(programs.groups, programs.variables)
        )
        self.row_counts = np.array([1 if group is None else batch.counts[group] for group in self.row_groups])
        # What each square's residuals are multiplied by in the objective, squared.
        self.weights = batch.rows / self.row_counts if reduction == "mean" else np.ones(len(self.row_counts))
        ends = np.cumsum([0, 1, *search.sizes])
        self.width = int(ends[-1])
        self.columns = list(map(slice, ends, ends[1:]))
        uses_gram = batch.rows >= MIN_GRAM_ROWS and len(search.trained) <= MAX_GRAM_PARAMETERS
        self.program = programs.get_gram_program(self.row_groups) if uses_gram else programs.values
        self.start = self.evaluate(search.start)
        if self.start.has_negative_weight:
            raise SymnetError(
                "LeastSquares needs a sum of squares, but the loss has a negative weight, "
                "or a matrix of weights with a negative eigenvalue"
            )

    def evaluate(self, x: np.ndarray) -> Trial:
        self.search.result.evaluations += 1
        results = self.search.run_program(self.program, self.batch, x)
        term_count, value_count = len(self.programs.terms), len(self.programs.values.outputs)
        means = np.array(results[:value_count], np.float64)
        sums, positive_counts, negative_counts = means[term_count:].reshape(3, -1) * self.row_counts
        return Trial(
            x,
            means[:term_count],
            norm=float(np.sqrt(sums @ self.weights)),
            chi_squared=float(sums.sum()),
            observations=round(positive_counts.sum()),
            has_negative_weight=bool(negative_counts.any()),
            gram=results[value_count:],
        )

    def compute_r_factor(self, trial: Trial) -> np.ndarray:
        """R, which is not finite if r or J is not."""
        r_factor = self._factorize_gram(trial.gram) if trial.gram else None
        if r_factor is not None:
            return r_factor
        factors = self.factorize_squares(trial) * np.sqrt(self.weights)[:, None, None]
        return factors[0] if len(factors) == 1 else _factorize_qr(np.concatenate(factors))

    def factorize_squares(self, trial: Trial) -> np.ndarray:
        """The R of each square's own [r J], stacked along the first axis."""
        check_room(2 * trial.observations * self.width, "float64", "the Jacobian")
        matrices = self._evaluate_matrices(trial.x)
        if not all(np.isfinite(matrix).all() for matrix in matrices):
            self._replace_singular_derivatives(trial.x, matrices)
        return np.array(list(map(_factorize_qr, matrices)))

    def _evaluate_matrices(self, x: np.ndarray) -> list[np.ndarray]:
        """[r J] for each square, in column-major order."""
        results = iter(self.search.run_program(self.programs.rows, self.batch, x))
        matrices = []
        for block, row_count in zip(self.programs.blocks, self.row_counts):
            parts = [_to_matrix(next(results), node, row_count, part) for node, part in zip(block, self.columns)]
            matrices.append(np.concatenate([part.T for part in parts], dtype=np.float64).T)
        return matrices

    def _replace_singular_derivatives(self, x: np.ndarray, matrices: list[np.ndarray]) -> None:
        """Overwrite each element of J that is not finite, as on a cusp, with a one-sided difference quotient."""
        is_singular = np.any([~np.isfinite(matrix[:, 1:]).all(axis=0) for matrix in matrices], axis=0)
        for index in np.flatnonzero(is_singular):
            for sign in (1, -1):  # One side may be outside the bounds or the formula's domain.
                shifted = x.copy()
                shifted[index] += sign * np.sqrt(EPS) * get_magnitudes(x[index])
                shifted = self.search.clip(shifted)
                for matrix, neighbor in zip(matrices, self._evaluate_matrices(shifted)):
                    quotients = (neighbor[:, 0] - matrix[:, 0]) / (shifted[index] - x[index])
                    np.copyto(matrix[:, 1 + index], quotients, where=~np.isfinite(matrix[:, 1 + index]))
        for matrix in matrices:
            matrix[:, 1:][:, self.search.low == self.search.high] = 0

    def _factorize_gram(self, entries: Sequence[np.ndarray]) -> np.ndarray | None:
        """R from the outputs of the Gram program. None if it would be inaccurate."""
        gram = np.zeros((self.width, self.width))
        remaining = iter(entries)
        for scale in dict(zip(self.row_groups, self.row_counts * self.weights)).values():
            for rows, columns in combinations_with_replacement(self.columns, 2):
                gram[rows, columns] += scale * next(remaining).reshape(gram[rows, columns].shape)
        lengths = np.sqrt(np.diag(gram)[1:])
        if not (np.isfinite(gram).all() and lengths.min() > 1e-100):
            return None
        values, vectors = np.linalg.eigh(gram[1:, 1:] / np.outer(lengths, lengths), "U")
        if values[0] * MAX_GRAM_CONDITION**2 < values[-1]:
            return None
        root = np.zeros_like(gram)  # rootᵀ root = gram
        root[1:, 1:] = np.sqrt(values)[:, None] * vectors.T * lengths
        root[1:, 0] = projection = (gram[0, 1:] / lengths) @ vectors / np.sqrt(values)
        root[0, 0] = np.sqrt(max(gram[0, 0] - projection @ projection, 0))
        return _factorize_qr(root)


def _build_block(square: Square, trained: Sequence[Node]) -> list[Node]:
    """The flattened residuals of `square`, and their derivatives with respect to each parameter.

    An element of weight 0 is 0 in all of them, even if its error or a derivative is not finite.
    """
    shape = (count_elements(square.error.shape),) if square.error.shape else ()
    is_observed = build.reshape(fn.ne(square.weight, 0), shape)
    residual = build.reshape(fn.sqrt(square.weight) * square.error, shape)
    block = [build.where(is_observed, residual, 0)]
    for param in trained:
        columns = (prod(param.shape),) if param.shape else ()
        derivative = build.reshape(build.derivative(block[0], param), shape + columns)
        block.append(build.where(build.reshape(is_observed, shape + (1,) * len(columns)), derivative, 0))
    return block


def _factorize_qr(matrix: np.ndarray) -> np.ndarray:
    """The square R of the QR of `matrix`, whose first element is not negative. `matrix` is overwritten."""
    from scipy.linalg.lapack import dgeqrf

    r_factor = np.zeros((matrix.shape[1],) * 2)
    if len(matrix):
        r_factor[: len(matrix)] = np.triu(dgeqrf(matrix, overwrite_a=True)[0][: len(r_factor)])
    r_factor[0] *= np.copysign(1, r_factor[0, 0])
    return r_factor


def _to_matrix(result: Any, node: Node, row_count: int, columns: slice) -> np.ndarray:
    """A row for each residual. A derivative may have simplified to one value for all rows of the data."""
    if isinstance(result, list):
        result = np.concatenate(result)
    elif result.ndim == len(node.shape):
        result = np.broadcast_to(result, (row_count, *result.shape))
    return result.reshape(-1, columns.stop - columns.start)


def _sum_elements(x: Node) -> Node:
    return build.reduce(Reduction.SUM, x, range(len(x.shape)))


def _contract(a: Node, b: Node, rank: int) -> Node:
    """aᵀb, where the first `rank` axes run over the residuals."""
    a, b = (x if x.kind == "real" else fn.real(x) for x in (a, b))
    if not a.shape and not b.shape:
        return a * b
    shared, own_a, own_b = ["r"] * rank, ["a"] * (len(a.shape) - rank), ["b"] * (len(b.shape) - rank)
    return build.contract(a, shared + own_a, b, shared + own_b, own_a + own_b)
