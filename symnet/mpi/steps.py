"""A step in two programs: one writes this rank's share of the gradient, and one applies the sum of the shares.

The data is the shards laid end to end. Every rank draws the batches that one process would draw from it, and works on
the rows of each batch that it holds.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from symnet.errors import IndexRangeError, SymnetError
from symnet.ir import Node, build, ops, transform
from symnet.ir.functions.standard import mix
from symnet.model.arrays import all_finite
from symnet.model.batch import Batch, Grouping
from symnet.model.compiler import Compiler, Roots
from symnet.model.state import ORDER, SlotMemory, random_key
from symnet.model.step import Recipe, applying, measuring
from symnet.model.stepper import Pass, Stepper
from symnet.mpi.ranks import Ranks
from symnet.optim.spec import RuleSpec
from symnet.runtime import Feed, Memory, Program

if TYPE_CHECKING:
    from symnet.model import Model

STRETCH = 64  # Steps between checks for NaN. It cannot depend on time, since all ranks must replay the same steps.


@dataclass
class Shard(Batch):
    """One rank's rows, and their place among all the rows."""

    starts: list[int] = field(default_factory=list)  # For each group.
    totals: list[int] = field(default_factory=list)
    digest: str = ""  # Of all the shards, so the same on every rank.

    @property
    def rows(self) -> int:
        return max(self.totals, default=1)

    def shares(self, groups: int, ranks: int) -> list[float]:
        return shares(self.counts, self.totals, groups, ranks)


def shares(own: Sequence[int], whole: Sequence[int], groups: int, ranks: int) -> list[float]:
    """How much this rank's mean over each group counts. With no rows to count, the ranks count equally."""
    return [own[group] / whole[group] if group < len(whole) else 1 / ranks for group in range(groups)]


class SplitStep:
    """The buffer that the ranks add up, and the programs on either side of it."""

    def __init__(self, compiler: Compiler, slots: Sequence[SlotMemory], recipe: Recipe, grouping: Grouping) -> None:
        outputs, gradients = measuring(compiler, recipe, grouping)
        dtype, results = compiler.declaration.dtype, [*outputs, *gradients.values()]
        names = [f"output {k}" for k in range(len(outputs))] + [f"gradient of {p.op.name}" for p in gradients]
        self.slots = [ops.Param(name, node.shape)() for name, node in zip(names, results)]
        self.flag = ops.Param("flag")()
        self.memory = Memory([*self.slots, self.flag], dtype)
        self.shares = [ops.RuntimeScalar(f"share {group}")() for group in range(max(grouping) + 1)]

        weighted = dict(zip(self.slots, transform(results, self._weighted)))
        self.sharing = Program([weighted[self.slots[0]]], [compiler.memory, self.memory], dtype, weighted)
        summed = dict(zip(gradients, self.slots[len(outputs) :]))
        self.applying = applying(compiler, slots, recipe, self.slots[: len(outputs)], summed, self.memory)

    def _weighted(self, node: Node) -> Node | None:
        if not isinstance(node.op, ops.BatchMean):
            return None
        share = self.shares[node.legacy_attr]
        return build.where(share > 0, share * node, 0)


class SharedTrainer:
    """Stands in for a `Trainer`."""

    def __init__(self, ranks: Ranks, step: SplitStep, shard: Shard, batch_size: int, shuffle: bool) -> None:
        self.ranks, self.step, self.shard = ranks, step, shard
        self.own = step.sharing.trainer(shard.feed, batch_size, False)
        # The update reads no data. It is told how many rows there are, so that it shuffles as one process would.
        numbers = {group[0]: range(total) for group, total in zip(shard.feed.groups, shard.totals)}
        self.whole = step.applying.program.trainer(Feed(numbers, tuple((x,) for x in numbers), {}), batch_size, shuffle)
        self.steps_per_epoch = self.whole.steps_per_epoch
        self.latest: tuple[list[np.ndarray], dict[Node, np.ndarray]] = [], {}

    def run(self, epoch: int, step: int, count: int, seed: int, settings: Mapping[Node, np.ndarray]) -> np.ndarray:
        results = []
        for k in range(count):
            epochs, within = divmod(step + k, self.steps_per_epoch)
            own, whole = self._held(epoch + epochs, within, seed)
            current = {leaf: values[k : k + 1] for leaf, values in settings.items()}
            if ops.PRNG_KEY in current:  # Noise goes by a row's place in its rank's part of the batch.
                current[ops.PRNG_KEY] = mix(current[ops.PRNG_KEY], self.ranks.rank)
            parts = shares(list(map(len, own)), whole, len(self.step.shares), self.ranks.size)
            self.latest = own, current | dict(zip(self.step.shares, np.array(parts)[:, None]))
            self.write_share()
            self.ranks.add_up()
            results.append(self.whole.run(epoch + epochs, within, 1, seed, current))
        return np.concatenate(results)

    def write_share(self) -> None:
        rows, settings = self.latest
        memory = self.step.memory
        if rows and not any(map(len, rows)):
            memory.flat[...] = 0
            return
        try:
            self.own.run_on(_not_empty(rows), settings)
        except IndexRangeError:  # A loss of NaN makes every rank look for the step, and this one explain it.
            memory[self.step.slots[0]][...] = np.nan

    def rows(self, epoch: int, step: int, seed: int) -> list[np.ndarray]:
        return _not_empty(self._held(epoch, step, seed)[0])

    def _held(self, epoch: int, step: int, seed: int) -> tuple[list[np.ndarray], list[int]]:
        """The rows of a step that this rank holds, by their numbers here; and how many all ranks hold."""
        drawn = self.whole.rows(epoch, step, seed)
        moved = [rows - start for rows, start in zip(drawn, self.shard.starts)]
        return [rows[(rows >= 0) & (rows < n)] for rows, n in zip(moved, self.shard.counts)], list(map(len, drawn))


def _not_empty(groups: list[np.ndarray]) -> list[np.ndarray]:
    """A kernel needs a row of each group. One that only fills the gap has a share of 0."""
    return [rows if len(rows) else np.zeros(1, int) for rows in groups]


class SharedStepper(Stepper):
    """All ranks see the same sums, so they keep, undo and replay the same steps."""

    def __init__(
        self,
        ranks: Ranks,
        model: Model,
        rule: RuleSpec,
        trained: Sequence[Node],
        clips: Mapping[Node, float],
        metrics: Roots,
    ) -> None:
        super().__init__(model, rule, trained, clips, metrics)
        self.ranks = ranks

    def split(self, grouping: Grouping) -> SplitStep:
        compiler = self.model.compiler
        key = (SplitStep, self.recipe, grouping)
        if key not in compiler.steps:
            compiler.steps[key] = SplitStep(compiler, self.slots, self.recipe, grouping)
        return compiler.steps[key]

    def begin(self, batch: Batch, batch_size: int, shuffle: bool, chunk: int | None = None) -> Pass:
        assert isinstance(batch, Shard)
        step = self.split(batch.grouping)
        self.ranks.begin({"the size of a gradient": step.memory.flat.nbytes}, step.memory.flat, step.memory[step.flag])
        self.model.compiler.last_step = step.sharing
        trainer = SharedTrainer(self.ranks, step, batch, batch_size, shuffle)
        seed = random_key(self.model.declaration.seed, ORDER, 0)
        return Pass(batch, step.applying, trainer, seed, self.model.counters.epochs, True)

    def stretches(self, run: Pass, start: int, stop: int, pace_key: tuple) -> Iterator[np.ndarray]:
        for first in range(start, stop, STRETCH):
            count = min(STRETCH, stop - first)
            results = self._attempt(run, first, count)
            if results is None:
                self._explain(run, first, count)
            yield results

    def _check_results(self, results: np.ndarray) -> bool:
        """Unlike CPUs round an update differently. Take rank 0's values, so that all ranks reach the same verdict."""
        self.ranks.synchronize([results, *self.arrays])
        return super()._check_results(results)

    def _explain(self, run: Pass, start: int, count: int) -> NoReturn:
        """Only a rank whose own share is not finite can name the row, so the others wait to hear from it."""
        try:
            super()._explain(run, start, count)
        except SymnetError:
            if self.ranks.has_failed:
                raise
            run.trainer.write_share()
            is_to_blame = not all_finite(run.trainer.step.memory.flat)
            if any(self.ranks.exchange("a diagnosis", is_to_blame)) and not is_to_blame:
                try:
                    self.ranks.exchange("an explanation")
                except SymnetError as explanation:
                    raise explanation from None
            raise
