"""Taking steps in compiled code, a stretch at a time. Each stretch is kept whole or undone whole."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from symnet.errors import IndexRangeError
from symnet.ir import Node, ops
from symnet.model import diagnose
from symnet.model.arrays import all_finite
from symnet.model.batch import Batch, Grouping
from symnet.model.compiler import Roots
from symnet.model.optimizer_state import OptimizerState, get_schedule_steps, get_update_count, replace_states
from symnet.model.promotion import discard_unrounded_values
from symnet.model.state import ORDER, STEPS, random_key
from symnet.model.step import CompiledStep, Recipe, compile_step
from symnet.optim.spec import RuleSpec
from symnet.runtime.memory import check_room

if TYPE_CHECKING:
    from symnet.model.model import Model

STRETCH_SECONDS = 0.15  # Compiled code does not see Ctrl-C.
LONGEST_STRETCH_SECONDS = 0.5  # A large model's stretches are longer, to keep its snapshots' share of the time small.
SECONDS_PER_BYTE = 2e-8  # About 50 times what it takes to copy and check one.
GROWTH = 32  # A few steps tell little about the time of many.
MOST_STEPS = 1 << 16  # Each step of a stretch has a row of settings and a row of results.


@dataclass
class Pass:
    """The rows of one batch, in the order in which they are trained on."""

    batch: Batch
    step: CompiledStep
    trainer: Any
    seed: int
    first_epoch: int
    ends_epochs: bool  # False for one of the chunks that make up an epoch.
    on_steps: Callable[[np.ndarray], None] | None = None  # Gets the results of each stretch, inside its transaction.


class Stepper:
    """Trains a model with one rule, on whatever batches it is given."""

    def __init__(
        self, model: Model, rule: RuleSpec, trained: Sequence[Node], clips: Mapping[Node, float], metrics: Roots
    ) -> None:
        self.model = model
        self.state = state = model.training_state
        self.rule = rule
        self.trained = trained
        self.clips = clips
        slot_count = len(rule.template.state)
        copy_count = 2 * (1 + slot_count)  # The parameters and the rule's slots, and a snapshot of both.
        check_room(copy_count * state.memory.flat.size, model.dtype, f"training with {rule.kind:.60}")
        self.slots = state.allocate_slots(slot_count)
        self.arrays = [memory.flat for memory in (state.memory, *self.slots)]
        cohorts: dict[int, list[Node]] = {}
        for param in trained:
            cohorts.setdefault(get_update_count(state.optimizer_states, param, rule), []).append(param)
        self.recipe = Recipe(rule.template, tuple(map(tuple, cohorts.values())), tuple(clips), metrics)
        self.is_noisy = model.compiler.binder((*model.compiler.terms, *metrics)).is_noisy
        self.steps_ended_at = 0.0  # When the last stretch's steps had been taken and checked.

    def compiled(self, grouping: Grouping) -> CompiledStep:
        compiler = self.model.compiler
        key = (self.recipe, grouping)
        if key not in compiler.steps:
            compiler.steps[key] = compile_step(compiler, self.slots, self.recipe, grouping)
        return compiler.steps[key]

    def begin(self, batch: Batch, batch_size: int, shuffle: bool, chunk: int | None = None) -> Pass:
        step = self.compiled(batch.grouping)
        self.model.compiler.last_step = step.program
        seed = random_key(self.model.declaration.seed, ORDER, chunk or 0)
        trainer = step.program.trainer(batch.feed, batch_size, shuffle)
        return Pass(batch, step, trainer, seed, self.model.counters.epochs, chunk is None)

    def order(self, batch: Batch, batch_size: int, chunk: int) -> np.ndarray:
        """The row numbers of a batch of one group, as this epoch shuffles them. No kernel reads its data."""
        run = self.begin(batch, batch_size, True, chunk)
        run.trainer.rows(run.first_epoch, 0, run.seed)
        return run.trainer.orders[0][: batch.rows]

    def stretches(self, run: Pass, start: int, stop: int, pace_key: tuple) -> Iterator[np.ndarray]:
        """Take steps `start` to `stop` of a pass, and yield the terms and metrics of each, a stretch at a time."""
        aim = sum(array.nbytes for array in self.arrays) * SECONDS_PER_BYTE
        aim = min(max(aim, STRETCH_SECONDS), LONGEST_STRETCH_SECONDS)
        while start < stop:
            pace = run.step.pace.get(pace_key, 1)
            count = min(pace, stop - start)
            began = time.perf_counter()
            results = self._attempt(run, start, count)
            if results is None:
                self._explain(run, start, count)
            seconds = self.steps_ended_at - began
            fitting = int(min(max(count * aim / seconds, 1), GROWTH * count, MOST_STEPS))
            run.step.pace = {pace_key: fitting if count == pace or seconds > aim else max(fitting, pace)}
            start += count
            yield results

    def _attempt(self, run: Pass, start: int, count: int) -> np.ndarray | None:
        """Take `count` steps and return their results. If a step fails, roll all of them back and return None."""
        schedule_steps = get_schedule_steps(self.state.optimizer_states, self.trained, self.rule)
        with self.state.transaction() as before:
            results = self._run(run, start, count, schedule_steps)
            if results is None or not self._check_results(results):
                self.state.restore(before)
                return None
            self._record_steps(run, start, count, schedule_steps)
            self.steps_ended_at = time.perf_counter()
            if run.on_steps is not None:
                run.on_steps(results)
            return results

    def _run(self, run: Pass, start: int, count: int, schedule_steps: dict[str, int]) -> np.ndarray | None:
        """Run the kernels. Return None if an index is out of range."""
        settings = self._compute_settings(run.step, count, schedule_steps)
        states = self.state.optimizer_states
        if starting := {p for p in self.trained if p not in states or not states[p].is_continued_by(self.rule)}:
            for slot in self.slots:
                slot.clear(starting)
        epochs, step = divmod(start, run.trainer.steps_per_epoch)
        try:
            return run.trainer.run(run.first_epoch + epochs, step, count, run.seed, settings)
        except IndexRangeError:
            return None

    def _check_results(self, results: np.ndarray) -> bool:
        """Return whether the loss of each step, the parameters and the slots are all finite."""
        losses = results[:, : len(self.model.declaration.terms)]
        return bool(np.isfinite(losses).all()) and all(map(all_finite, self.arrays))

    def _record_steps(self, run: Pass, start: int, count: int, schedule_steps: dict[str, int]) -> None:
        state = self.state
        rule = self.rule
        next_steps = {name: step + count for name, step in schedule_steps.items()}
        updated: dict[Node, OptimizerState] = {}
        for cohort in self.recipe.cohorts:
            update_count = get_update_count(state.optimizer_states, cohort[0], rule) + count
            updated |= dict.fromkeys(
                cohort, OptimizerState(rule.kind, rule, rule.template.state, update_count, next_steps)
            )
        state.optimizer_states = replace_states(state.optimizer_states, updated)
        state.partial_epoch = state.early_stopping = None
        discard_unrounded_values(state, self.trained)
        state.counters.steps += count
        if run.ends_epochs:
            state.counters.epochs = run.first_epoch + (start + count) // run.trainer.steps_per_epoch

    def _compute_settings(self, step: CompiledStep, count: int, schedule_steps: dict[str, int]) -> dict[Node, Any]:
        settings = {leaf: np.full(count, limit) for leaf, limit in self.clips.items()}
        for leaves, cohort in zip(step.settings, self.recipe.cohorts):
            update_count = get_update_count(self.state.optimizer_states, cohort[0], self.rule)
            settings.update(zip(leaves, self.rule.compute_scalars(update_count, schedule_steps, count)))
        if self.is_noisy:
            settings[ops.PRNG_KEY] = self._keys(count)
        return settings

    def _keys(self, count: int) -> np.ndarray:
        taken = self.model.counters.steps
        return random_key(self.model.declaration.seed, STEPS, np.arange(taken, taken + count))

    def _explain(self, run: Pass, start: int, count: int) -> NoReturn:
        """Replay up to the first step that fails, by halving, and raise the error that says why it does."""
        while count > 1:
            half = count // 2
            if self._attempt(run, start, half) is None:
                count = half
            else:
                start, count = start + half, count - half
        epochs, step = divmod(start, run.trainer.steps_per_epoch)
        rows = run.batch.take(run.trainer.rows(run.first_epoch + epochs, step, run.seed))
        trained = [param for cohort in self.recipe.cohorts for param in cohort]
        when = f"in step {self.model.counters.steps + 1} (epoch {self.model.counters.epochs + 1})"
        non_finite = self._find_non_finite(run, start)
        raise diagnose.failed_step(
            self.model, rows, trained, self.recipe.metrics, int(self._keys(1)[0]), when, non_finite
        )

    def _find_non_finite(self, run: Pass, start: int) -> list[Node]:
        """Return a named leaf for each parameter and slot that one step would leave non-finite."""
        state = self.state
        with state.transaction() as before:
            leaves = []
            schedule_steps = get_schedule_steps(state.optimizer_states, self.trained, self.rule)
            if self._run(run, start, 1, schedule_steps) is not None:
                leaves = [param for param in state.declaration.params if not all_finite(state.memory[param])]
                leaves += [
                    ops.Param(f"{name} of {param.op.name}")()
                    for param in self.trained
                    for name, slot in zip(self.rule.template.state, self.slots)
                    if not all_finite(slot[slot.leaves[param]])
                ]
            state.restore(before)
        return leaves
