"""Graphs, ready to run on data."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from symnet.codegen.jit import target
from symnet.codegen.source import Source
from symnet.codegen.team import SHUFFLED
from symnet.ir import Node, build, find_nodes, ops, topological_sort
from symnet.ir.bounds import find_masked_margins, guard_short_axes, unmask_views
from symnet.ir.debug_info import DebugInfo
from symnet.ir.shapes import find_symbols
from symnet.lower import lower
from symnet.lower.batching import sizes_of
from symnet.lower.plan import Batch, stages
from symnet.lower.workload import Workload
from symnet.printing import describe
from symnet.runtime import cache
from symnet.runtime.launch import MOST_ROWS, Feed, Launch, resolve_by_row
from symnet.runtime.memory import Memory, aligned_zeros, storage_type
from symnet.runtime.threads import thread_limit
from symnet.transforms.labels import attach_labels

FEW_ROWS = 4  # A batch of large examples that fills only one lane in so many is taken row by row instead.
LARGEST_KEPT_WORKSPACE = 2**26  # Bytes. A smaller one is kept for the next call of the same sizes.


class Variant:
    """A program for one way of batching its inputs. Sizes, the batch's too, are no part of it.

    Guards on masked accesses cost time, so only data that `has_short_axes` gets a variant with them.
    """

    def __init__(self, program: Program, batches: Sequence[Batch], has_short_axes: bool) -> None:
        self.dtype, self.inputs, self.training = program.dtype, program.inputs, bool(program.updates)
        state = {leaf: ref for k, memory in enumerate(program.memories) for leaf, ref in memory.refs(k).items()}
        roots, output_count = [*program.outputs, *program.updates.values()], len(program.outputs)
        if program.masked_margins:
            roots = guard_short_axes(roots) if has_short_axes else unmask_views(roots)
        updates = dict(zip(program.updates, roots[output_count:]))
        self.debug_info = program.debug_info
        with program.debug_info.activate():
            self.plan, self.outputs = lower(roots[:output_count], updates, state, batches, target(self.dtype))
        self.source, self.workload = (
            Source(self.plan, self.dtype, self.training),
            Workload(self.plan, target(self.dtype).lanes),
        )
        nodes = topological_sort([*program.outputs, *program.updates.values()])
        sizes = dict.fromkeys(
            size for node in nodes if not isinstance(node.op, ops.SizeValue) for size in sizes_of(node)
        )
        self.extents = [n for n in sizes if not isinstance(n, int) or n > build.MAX_INT]  # Each launch checks them.
        self.fixed: dict[Any, np.ndarray] = {("memory", k): memory.flat for k, memory in enumerate(program.memories)}
        for key in self.source.slots:
            if isinstance(key, tuple) and key[0] == "array":
                with np.errstate(over="ignore"):
                    self.fixed[key] = key[1].op.values.astype(storage_type(key[1].kind, self.dtype))
        self.spare: list[tuple[Any, Launch]] = []

    @cached_property
    def run(self) -> Callable[[int, int, int, int], None]:
        return cache.load(self.source.text)


class Program:
    """Outputs, and next values for leaves of the memories. It compiles on first use, and any thread may run it.

    What depends on a batch reaches an output or an update only through `mean`, or an output through `rows`.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        memories: Sequence[Memory],
        dtype: str,
        updates: Mapping[Node, Node] | None = None,
        debug_info: DebugInfo | None = None,
    ) -> None:
        self.debug_info = debug_info or DebugInfo()
        self.outputs, self.memories, self.dtype, self.updates = outputs, memories, dtype, updates or {}
        nodes = topological_sort([*outputs, *self.updates.values()])
        self.inputs = [node for node in nodes if isinstance(node.op, ops.Input)]
        self.masked_margins = find_masked_margins(nodes)
        self.variants: dict[Any, Variant] = {}
        self.latest: Variant | None = None

    def variant(self, feed: Feed, batch_size: int | None = None) -> Variant:
        variant, rows = self._variant(feed, by_row=False), min([batch_size or MOST_ROWS, max(feed.rows(), default=1)])
        if variant.workload.has_large_examples and FEW_ROWS * rows <= target(self.dtype).lanes:
            variant = self._variant(feed, by_row=True)
        self.latest = variant
        return variant

    def _variant(self, feed: Feed, by_row: bool) -> Variant:
        varying = [symbol for symbol, size in feed.sizes.items() if np.ndim(size)]
        margins = self.masked_margins if feed.sizes else ()
        has_short_axes = any(np.any(resolve_by_row(margin, feed.sizes) < 0) for margin in margins)
        key = (feed.groups, frozenset(varying), by_row, has_short_axes)
        if key not in self.variants:
            batches = []
            for group in feed.groups:
                ragged = tuple(s for s in find_symbols(size for leaf in group for size in leaf.shape) if s in varying)
                batches.append(Batch(group, ragged, by_row or bool(ragged), ordered=bool(self.updates)))
            self.variants[key] = Variant(self, batches, has_short_axes)
        return self.variants[key]

    def source(self) -> str:
        """The module last used, with each step's formula. Before any, inputs that are not shared count as a batch."""
        variant = self.latest
        if variant is None:
            ends = find_nodes([*self.outputs, *self.updates.values()], ops.BatchMean, ops.BatchOutput)
            groups = [
                find_nodes([n for n in ends if n.legacy_attr == g], ops.Input)
                for g in sorted({n.legacy_attr for n in ends})
            ]
            feed = Feed({}, tuple(tuple(leaf for leaf in group if not leaf.op.shared) for group in groups), {})
            variant = self._variant(feed, by_row=False)
        notes = [note for stage in stages(variant.plan.steps) for note in stage.notes]
        labeled = dict(zip(notes, attach_labels(notes, self.debug_info.labels)))
        return Source(variant.plan, self.dtype, variant.training, lambda note: describe(labeled[note])).text

    def evaluate(self, feed: Feed, key: int = 0) -> list[Any]:
        """The outputs, over all rows. The key seeds any noise."""
        variant = self.variant(feed)
        sizes = [size if np.ndim(size) == 0 else size.tobytes() for size in feed.sizes.values()]
        shape, (last_shape, launch) = (feed.rows(), list(feed.sizes), sizes, thread_limit()), _pop(variant.spare)
        if shape != last_shape:
            launch = Launch(variant, feed, None)
        launch.take_inputs(feed)
        launch.take_settings({ops.PRNG_KEY: key}, 1)
        outputs = launch.new_outputs()
        launch.go(0, 1)
        launch.let_go()
        if launch.held["shared"].nbytes < LARGEST_KEPT_WORKSPACE:
            variant.spare.append((shape, launch))
        return launch.finished(outputs)

    def staged(self, like: Feed) -> Callable[[Sequence[np.ndarray], int], list[np.ndarray]]:
        """`evaluate` with the least Python, for arrays of the same order and shapes. They are copied in and out."""
        layouts = {leaf: (array.shape, array.dtype) for leaf, array in like.arrays.items()}
        groups, spare = like.groups, list[tuple[Any, ...]]()

        def prepared() -> tuple[Any, ...]:
            feed = Feed({leaf: np.zeros(*layout) for leaf, layout in layouts.items()}, groups, {})
            launch = Launch(self.variant(feed), feed, None)
            launch.take_inputs(feed)
            keys = launch.take_settings({ops.PRNG_KEY: 0}, 1).get(ops.PRNG_KEY)
            outputs = zip(launch.variant.outputs, launch.new_outputs())
            readers = [partial(array.astype, bool) if node.kind == "bool" else array.copy for node, array in outputs]
            return launch.go, list(feed.arrays.values()), keys, readers

        def run(arrays: Sequence[np.ndarray], key: int) -> list[np.ndarray]:
            try:
                go, inputs, keys, readers = ready = spare.pop()
            except IndexError:
                go, inputs, keys, readers = ready = prepared()
            for room, array in zip(inputs, arrays):
                room[...] = array
            if keys is not None:
                keys[0] = key
            go(0, 1)
            results = [read() for read in readers]
            spare.append(ready)
            return results

        return run

    def trainer(self, feed: Feed, batch_size: int, shuffle: bool) -> Trainer:
        return Trainer(self.variant(feed, batch_size), feed, batch_size, shuffle)


def _pop(spare: list[tuple[Any, Launch]]) -> tuple[Any, Any]:
    try:
        return spare.pop()
    except IndexError:
        return None, None


class Trainer:
    """Takes steps on one set of data. It does not look for NaN: the caller keeps a snapshot, and can replay."""

    def __init__(self, variant: Variant, feed: Feed, batch_size: int, shuffle: bool) -> None:
        self.launch = launch = Launch(variant, feed, batch_size)
        self.steps_per_epoch = launch.steps_per_epoch
        self.shuffles, self.seed = shuffle and self.steps_per_epoch > 1, -1
        whole = storage_type("int", variant.dtype)
        self.orders = [aligned_zeros(2 * rows, whole, "the order of the rows") for rows in launch.rows]
        for order, rows in zip(self.orders, launch.rows):
            if not self.shuffles:
                order.reshape(2, rows)[:] = np.arange(rows, dtype=whole)
        self.epoch_stride = 0 if self.shuffles or self.steps_per_epoch == 1 else max(launch.rows)
        launch.fill({"epoch_stride": self.epoch_stride})
        launch.take_inputs(feed)
        launch.point({("order", group): order for group, order in enumerate(self.orders)})

    def run(self, epoch: int, step: int, count: int, seed: int, settings: Mapping[Node, np.ndarray]) -> np.ndarray:
        """The outputs of `count` steps, a row for each. The order of the data depends on seed and epoch alone."""
        launch, first = self.launch, epoch * self.steps_per_epoch + step
        if seed != self.seed:
            self.seed, launch.control[SHUFFLED] = seed, -1
        launch.fill({"first_step": first, "seed": seed % 2**63 if self.shuffles else -1})
        launch.take_settings(settings, count)
        outputs = launch.new_outputs(count)
        launch.go(first, first + count)
        if not count:
            return np.empty(0)
        return np.concatenate([output.reshape(count, -1) for output in outputs], axis=1, dtype=np.float64)

    def run_on(self, rows: Sequence[np.ndarray], settings: Mapping[Node, np.ndarray]) -> np.ndarray:
        """One step on chosen rows of each group, from one to a batch of them. It spoils the order for `run`."""
        for group, (order, chosen) in enumerate(zip(self.orders, rows)):
            order[: len(chosen)] = chosen
            self.launch.fill({("rows", group): len(chosen)})
        return self.run(0, 0, 1, 0, settings)

    def rows(self, epoch: int, step: int, seed: int) -> list[np.ndarray]:
        """The row numbers that each group takes in a step."""
        self.run(epoch, step, 0, seed, {})
        launch = self.launch
        taken = step * launch.batch_size
        count = min(launch.batch_size, max(launch.rows, default=1) - taken)
        taken += epoch * self.epoch_stride
        return [order[taken % rows :][: min(count, rows)].copy() for order, rows in zip(self.orders, launch.rows)]
