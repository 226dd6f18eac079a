"""One use of a compiled plan: its sizes, its threads, its workspace, and the table that tells the kernels of them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, isqrt, prod
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy as sp

from symnet.codegen.arrays import NO_FAULT, OVERFLOW_FAULT
from symnet.codegen.team import ABORTED, ARRIVALS, CONTROL_WORDS, FAULT, SHUFFLED
from symnet.errors import DataError, IndexRangeError, IntegerOverflowError, ShapeError, SymnetError
from symnet.ir import Node, Size, ops
from symnet.ir.build import MAX_INT
from symnet.ir.shapes import count_elements, resolve_size
from symnet.lower.access import LINE, WORKSPACES
from symnet.lower.plan import PART_WORDS, PARTS, Arena, Blocks
from symnet.runtime.memory import aligned_zeros, check_room, storage_type
from symnet.runtime.threads import crowding, give_way, run_together, thread_limit

if TYPE_CHECKING:
    from symnet.runtime.program import Variant

MOST_ROWS = 2**30 - 1  # Row numbers are 32-bit integers, and a list of them is twice as long as the data.
BLOCKS_IN_A_SUM = 256  # More would let a float32 sum lose digits, so a long step is cut into more parts.


@dataclass
class Feed:
    """Checked data: contiguous arrays of their `storage_type`."""

    arrays: dict[Node, Any]  # An array for each input, or a list of them if a size varies by row.
    groups: tuple[tuple[Node, ...], ...]  # The inputs with a batch axis. Those of a group have equally many rows.
    sizes: dict[sp.Symbol, Any]  # An int, or an array if the size varies by row.

    def rows(self) -> list[int]:
        return [len(self.arrays[group[0]]) if group else 1 for group in self.groups]


def resolve_by_row(size: sp.Expr, sizes: Mapping[sp.Symbol, Any]) -> Any:
    """Return the value of `size`: an array, if one of its symbols has an array in `sizes`."""
    varying = [symbol for symbol in size.free_symbols if np.ndim(sizes[symbol])]
    if not varying:
        return resolve_size(size, sizes)
    cases, which = np.unique(np.stack([sizes[symbol] for symbol in varying], 1), axis=0, return_inverse=True)
    return np.array([resolve_size(size, {**sizes, **dict(zip(varying, case))}) for case in cases.tolist()])[
        which.ravel()
    ]


class Launch:
    def __init__(self, variant: Variant, feed: Feed, batch_size: int | None) -> None:
        """With no batch size, there is one step, of all rows."""
        self.variant, plan = variant, variant.plan
        self.slots = {key: k for k, key in enumerate(variant.source.slots)}
        self.table = np.zeros(len(self.slots), np.int64)
        self.address = self.table.ctypes.data
        self.held: dict[Hashable, np.ndarray] = {}  # The arrays that the table points to.
        self.control = aligned_zeros(CONTROL_WORDS, "int64", "")
        self.control[[FAULT, SHUFFLED]] = -1

        self.rows, most = feed.rows(), max(feed.rows(), default=1)
        if most > MOST_ROWS:
            raise DataError(f"one call takes at most {MOST_ROWS:,} rows, not {most:,}; pass the data in chunks")
        self.batch_size = min(batch_size or most, most) or 1
        self.steps_per_epoch = ceil(most / self.batch_size)
        self.sizes = {symbol: size for symbol, size in feed.sizes.items() if np.ndim(size) == 0}
        self.ragged = {symbol: size for symbol, size in feed.sizes.items() if np.ndim(size) != 0}
        self.sizes |= {batch.count: min(self.batch_size, rows) for batch, rows in zip(plan.batches, self.rows)}
        self.check_limits()

        # The count must not depend on how many steps a call takes, or neither would the bits.
        calls_per_step = 1 if batch_size is None else 0.01
        self.threads, cooperate = variant.workload.best_team(self.typical, thread_limit(), calls_per_step)
        crews = 1 if cooperate else self.threads
        loops = [step for step in plan.steps if isinstance(step, Blocks)]
        blocks = max((self.sizes[loop.batch.count] // loop.block // crews for loop in loops), default=0)
        self.sizes[PARTS] = crews * min(ceil(blocks / BLOCKS_IN_A_SUM) or 1, isqrt(blocks) // 8 + 1)
        self.fill(self.sizes)
        for loop in loops:  # Room for whole blocks.
            self.sizes[loop.batch.count] = ceil(self.sizes[loop.batch.count] / loop.block) * loop.block

        # A gap, so that a prefetcher running ahead of one thread does not take lines from the next.
        shared, private, sums = (self.words_of(plan.arenas[name]) + 16 * LINE for name in WORKSPACES)
        words = shared + private * crews
        workspace = aligned_zeros(words + sums * self.sizes[PARTS], variant.dtype, "the values of one batch")
        self.point({"shared": workspace, "private": workspace[shared:], "sums": workspace[words:]})
        self.point({"control": self.control})
        self.fill({PART_WORDS: sums})
        self.fill({"threads": self.threads, "private_words": private, "give_way": give_way(), "most_rows": most})
        self.fill({"batch_size": self.batch_size, "steps_per_epoch": self.steps_per_epoch, "cooperate": cooperate})
        self.fill({("rows", group): rows for group, rows in enumerate(self.rows)})
        self.point({("each", symbol): np.ascontiguousarray(size, np.int64) for symbol, size in self.ragged.items()})
        self.point({("each", start): self.starts(node) for node, start in plan.ragged_starts.items()})
        self.point(variant.fixed)

    # Sizes

    def by_row(self, size: Size) -> Any:
        """A size's value: an array, if it varies by row."""
        return size if isinstance(size, int) else resolve_by_row(size, self.sizes | self.ragged)

    def typical(self, size: Size) -> float:
        return size if isinstance(size, int) else float(np.mean(self.by_row(size)))

    def starts(self, node: Node) -> np.ndarray:
        """Where each row begins in one flat array of them all, and where the last ends."""
        return np.concatenate([[0], np.cumsum(self.by_row(count_elements(node.shape)))]).astype(np.int64)

    def check_limits(self) -> None:
        for size in self.variant.extents:
            if (longest := np.max(self.by_row(size))) > MAX_INT:
                raise ShapeError(f"an axis or a loop has length {longest:,}, and the limit is {MAX_INT:,}")
        for node, margin, elements in self.variant.plan.limits:
            if np.any(wrong := (self.by_row(margin) < 0) & (self.by_row(elements) != 0)):
                row = int(np.argmax(wrong))
                sizes = {s: np.ravel(self.by_row(s))[row * (s in self.ragged)] for s in sp.sympify(margin).free_symbols}
                values = ", ".join(sorted(f"{symbol} = {size}" for symbol, size in sizes.items())) or "no elements"
                place = f" in row {row}" if np.ndim(wrong) else ""
                location = self.variant.debug_info.locations.get(node)
                line = " written at {}:{}".format(*location) if location else ""
                raise IndexRangeError(f"with {values}{place}, an axis is too short for the indexing{line}")

    def words_of(self, arena: Arena) -> int:
        end = arena.fixed
        for offset, words in arena.variable:
            self.fill({offset: end})
            end += ceil(int(np.max(self.by_row(words))) / LINE) * LINE
        return end

    # The table

    def fill(self, values: Mapping[Any, int]) -> None:
        for key, value in values.items():
            if key in self.slots:
                self.table[self.slots[key]] = value

    def point(self, arrays: Mapping[Hashable, np.ndarray]) -> None:
        self.held.update(arrays)
        self.fill({key: array.ctypes.data for key, array in arrays.items() if key in self.slots})

    def take_inputs(self, feed: Feed) -> None:
        arrays = {leaf: feed.arrays[leaf] for leaf in self.variant.inputs}
        flat = {leaf: np.concatenate(rows, axis=None) for leaf, rows in arrays.items() if isinstance(rows, list)}
        self.point({("input", leaf): array for leaf, array in (arrays | flat).items()})

    def take_settings(self, settings: Mapping[Node, Any], steps: int) -> dict[Node, np.ndarray]:
        """Returns the columns of the table that it fills."""
        leaves, dtype = self.variant.plan.settings, self.variant.dtype
        table = np.empty((steps, len(leaves)), dtype)
        columns = {leaf: table.view(storage_type(leaf.kind, dtype))[:, k] for k, leaf in enumerate(leaves)}
        for leaf, column in columns.items() if steps else ():
            column[:] = settings[leaf]
        self.point({("settings", 0): table})
        return columns

    def new_outputs(self, steps: int | None = None) -> list[np.ndarray]:
        """Fresh arrays for the kernels to write: flat where rows differ in size, and by step if there are steps."""
        arrays: dict[Node, np.ndarray] = {}
        for k, node in enumerate(self.variant.outputs):
            if node in arrays:
                continue
            lead = (
                (self.rows[node.legacy_attr],)
                if isinstance(node.op, ops.BatchOutput)
                else ()
                if steps is None
                else (steps,)
            )
            ragged = node in self.variant.plan.ragged_starts
            shape = self.starts(node)[-1:] if ragged else lead + tuple(resolve_size(n, self.sizes) for n in node.shape)
            check_room(prod(shape), self.variant.dtype, "the result")
            arrays[node] = np.empty(shape, storage_type(node.kind, self.variant.dtype))
            self.point({("output", k): arrays[node]})
        return [arrays[node] for node in self.variant.outputs]

    def finished(self, outputs: Sequence[np.ndarray]) -> list[Any]:
        """The outputs as the caller gets them: each an array of its own, or a list of rows."""
        results: list[Any] = []
        for k, (node, array) in enumerate(zip(self.variant.outputs, outputs)):
            array = array != 0 if node.kind == "bool" else array.copy() if node in self.variant.outputs[:k] else array
            if node in self.variant.plan.ragged_starts:
                shapes = zip(*np.broadcast_arrays(*map(self.by_row, node.shape)))
                results.append(
                    [row.reshape(shape) for row, shape in zip(np.split(array, self.starts(node)[1:]), shapes)]
                )
            else:
                results.append(array)
        return results

    def let_go(self) -> None:
        """Keep the workspace, but not the caller's data."""
        self.held = {k: v for k, v in self.held.items() if not (isinstance(k, tuple) and k[0] in ("input", "output"))}

    def go(self, first: int, last: int) -> None:
        run, control = self.variant.run, self.control
        if self.threads == 1:
            run(self.address, 0, first, last)
        else:
            control[ARRIVALS], threads = 0, crowding.allows(self.threads)
            self.fill({"threads": threads})
            run_together(lambda thread: run(self.address, thread, first, last), threads, self.abort)
        if control[FAULT] != NO_FAULT:
            code, control[FAULT] = control[FAULT], NO_FAULT
            raise self.create_error(code)

    def create_error(self, fault_code: int) -> SymnetError:
        if fault_code != OVERFLOW_FAULT:
            return IndexRangeError(f"an index is out of range for an axis of size {fault_code}")
        integer_type = storage_type("int", self.variant.dtype)
        wider = 'compile with dtype="float64" for 64-bit integers, or ' if self.variant.dtype == "float32" else ""
        return IntegerOverflowError(
            f"an integer output, or an operand of %, does not fit in {integer_type}: "
            f"{wider}convert the operands with .astype(float)"
        )

    def abort(self) -> None:
        self.control[ARRIVALS] = ABORTED
