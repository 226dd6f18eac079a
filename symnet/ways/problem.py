"""One model on one set of data, in the form that every method starts from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, Protocol

import numpy as np
import sympy as sp

from symnet.autodiff.expand import expand
from symnet.errors import SymnetError
from symnet.ir import Node, Reduction, build, ops, topological_sort, transform
from symnet.ir.functions.standard import mix
from symnet.ir.interpreter import Interpreter
from symnet.ir.shapes import resolve_size
from symnet.model import Model
from symnet.model.compiler import total
from symnet.transforms.decomposition import decompose
from symnet.ways.batching import vectorised, with_rows
from symnet.ways.meter import operations

ROWS = sp.Symbol("rows of a part", integer=True, positive=True)
KEY = 0  # Every method sees the same noise.

# A part's rows are limited, so that no one NumPy call outlasts a budget or fills the memory.
MOST_OPERATIONS, MOST_ELEMENTS = 2**27, 2**23


class Method(Protocol):
    """Making one, from a Problem and a Meter, is its set-up."""

    def gradient(self) -> np.ndarray:
        """The gradient by all the parameters, as one flat vector."""


@dataclass(eq=False)
class Group:
    """The loss terms that are averaged over the same rows."""

    written: Node  # Their sum for one example, as the user wrote it.
    example: Node  # The same, with derivatives and noise spelled out.
    batched: tuple[Node, ...]  # The leaves that differ from row to row.
    rows: int

    def summed(self, example: Node) -> Node:
        """A part's share of the mean of a scalar of one example."""
        return build.reduce(Reduction.SUM, vectorised(example, self.batched, ROWS), [0]) / self.rows


@dataclass(eq=False)
class Part:
    """Rows of one group that have the same sizes, and so fit in one array."""

    group: Group
    loss: Node  # Its share of the whole loss.
    values: dict[Node, np.ndarray]  # The data, for the leaves of `loss`.
    sizes: dict[sp.Symbol, int]


class Problem:
    """The loss is the sum of the parts' losses."""

    def __init__(self, model: Model, data: Any) -> None:
        if not isinstance(model, Model):
            raise SymnetError(f"a contrast takes a model from sn.compile, not a {type(model).__name__}")
        compiler, terms = model.compiler, model.compiler.terms
        self.model, self.dtype = model, model.dtype
        self.params = {param: model.params[param].copy() for param in model.declaration.params}
        self.count = sum(value.size for value in self.params.values())
        if not self.count:
            raise SymnetError("this model has no parameters to differentiate by")
        batch = compiler.binder(terms).bind(data)
        batch = batch.take([np.arange(rows) for rows in batch.counts]) if batch.on_disk else batch
        self.feed = batch.feed
        self.groups: dict[int, Group] = {}
        self.parts: list[Part] = []
        for number in sorted(set(batch.grouping)):
            written = total(compiler.in_mode([t for t, k in zip(terms, batch.grouping) if k == number], False))
            [example] = transform(
                decompose(expand([written])),
                lambda n: n.op.decompose(*n.args) if isinstance(n.op, ops.Uniform) else None,
            )
            batched = (*self.feed.groups[number], ops.PRNG_KEY) if self.feed.groups else ()
            self.groups[number] = Group(written, example, batched, batch.counts[number] if batched else 1)
            self.parts += self._parts(number)

    def _parts(self, number: int) -> Iterator[Part]:
        group, feed = self.groups[number], self.feed
        loss = group.summed(group.example)
        keys = mix(mix(KEY, -1 - number), np.arange(group.rows))  # As in the kernels.
        arrays = {**feed.arrays, ops.PRNG_KEY: keys if group.batched else np.asarray(KEY)}
        others = {leaf for leaves in feed.groups for leaf in leaves}
        shared = {leaf: array for leaf, array in arrays.items() if leaf not in others and leaf not in group.batched}
        for sizes, rows in self._alike(group):
            work, elements = demands(group.example, sizes)
            most = max(1, min(MOST_OPERATIONS // (work + 1), MOST_ELEMENTS // (elements + 1)))
            for picked in np.array_split(rows, -(-len(rows) // most)):
                own = {with_rows(leaf, ROWS): _take(arrays[leaf], picked) for leaf in group.batched}
                yield Part(group, loss, shared | own, sizes | {ROWS: len(picked)})

    def _alike(self, group: Group) -> Iterator[tuple[dict[sp.Symbol, int], np.ndarray]]:
        """Each set of sizes that occurs, with the rows that have it."""
        fixed = {symbol: int(size) for symbol, size in self.feed.sizes.items() if not np.ndim(size)}
        used = sp.Tuple(*(size for leaf in group.batched for size in leaf.shape)).free_symbols
        ragged = {symbol: size for symbol, size in self.feed.sizes.items() if np.ndim(size) and symbol in used}
        if not ragged:
            yield fixed, np.arange(group.rows)
        rows = defaultdict(list)
        for row, sizes in enumerate(zip(*ragged.values())):
            rows[sizes].append(row)
        for sizes, picked in rows.items():
            yield fixed | dict(zip(ragged, map(int, sizes))), np.array(picked)

    def load(self, part: Part, machine: Interpreter) -> dict[Node, Any]:
        """The data and the parameters, in a machine's own types."""
        return {leaf: machine.convert(value, leaf.kind) for leaf, value in (part.values | self.params).items()}

    def split(self, flat: np.ndarray) -> dict[Node, np.ndarray]:
        """Views of the last axis of a flat array, one for each parameter."""
        ends = np.cumsum([value.size for value in self.params.values()])
        pieces = zip(self.params, np.split(flat, ends[:-1], axis=-1))
        return {param: piece.reshape(flat.shape[:-1] + param.shape) for param, piece in pieces}


def _take(array: Any, rows: np.ndarray) -> np.ndarray:
    return np.stack([array[row] for row in rows]) if isinstance(array, list) else array[rows]


def repeats(node: Node, sizes: Mapping[sp.Symbol, int]) -> int:
    return prod(resolve_size(loop.length, sizes) for loop in node.loops)


def demands(root: Node, sizes: Mapping[sp.Symbol, int]) -> tuple[int, int]:
    """The operations that computing a root takes, and the elements that it makes."""
    shape, nodes = Interpreter(np, "float64", sizes).shape, [n for n in topological_sort([root]) if n.args]
    work = sum(operations(node, shape) * repeats(node, sizes) for node in nodes)
    return work, sum(prod(shape(node)) * repeats(node, sizes) for node in nodes)
