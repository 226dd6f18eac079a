"""The loop around the compiled steps: epochs, chunks, validation and callbacks."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from symnet.errors import DataError
from symnet.ir import Node
from symnet.model import diagnose, running
from symnet.model.batch import Batch
from symnet.model.checkpoint import Checkpoint
from symnet.model.chunks import chunks, is_chunked
from symnet.model.digests import digest_batch, digest_values
from symnet.model.early_stopping import EarlyStopping
from symnet.model.epoch_sums import EpochSums
from symnet.model.history import History
from symnet.model.labels import AxisLabels, check_label_order, rename_sources
from symnet.model.names import name_of
from symnet.model.optimizer_state import get_schedule_steps
from symnet.model.options import DEFAULT_EPOCHS, Options
from symnet.model.state import CALLS, PartialEpoch, random_key
from symnet.model.stepper import Pass, Stepper
from symnet.model.watchers import Progress
from symnet.optim.spec import RuleSpec

if TYPE_CHECKING:
    from symnet.model.model import Model


def training_batch(model: Model, roots: tuple[Node, ...], data: Any, needs_variation: bool = True) -> Batch:
    batch = model.compiler.binder(roots).bind(data, needs_variation)
    diagnose.require_trainable(model, batch, roots)
    return batch


class Training:
    """One call of `fit` with an update rule."""

    def __init__(
        self,
        model: Model,
        rule: RuleSpec,
        trained: Sequence[Node],
        options: Options,
        stepper: Callable[..., Stepper] = Stepper,
    ) -> None:
        self.model = model
        self.state = model.training_state
        self.options = options
        metrics = options.measured(model.declaration)
        self.roots = (*model.compiler.terms, *metrics)
        self.epochs = DEFAULT_EPOCHS if options.epochs is None else int(options.epochs)
        self.stepper = stepper(model, rule, trained, options.clips, metrics)
        self.history = History(list(model.declaration.terms), list(options.metrics or ()))
        self.progress = Progress(options.progress, self.epochs, self.history)
        self.stopping = EarlyStopping(self.state, options.patience, options.min_delta) if options.patience else None
        self.source: Any = None  # The training data and the validation data, as `_opened` returns them.
        self.validation: Any = None
        self.first_chunk_digest: str | None = None
        self.first_labels: list[AxisLabels] = []
        self.has_seen_variation = False

    def run(self, data: Any) -> History:
        options = self.options
        self.source = self._opened(data)
        has_seen_variation, self.has_seen_variation = self.has_seen_variation, True  # Validation data needs none.
        try:
            self.validation = None if options.validation is None else self._opened(options.validation)
        except DataError as error:
            raise type(error)(f"validation: {error}") from None
        self.has_seen_variation = has_seen_variation
        checkpoint = None if options.checkpoint is None else Checkpoint(self.model, options.checkpoint)
        if self.stopping:
            self._resume_early_stopping(self.stopping)
        self._check_schedule()
        try:
            self.progress.show()
            is_stopped = self._run_epochs(checkpoint)
        finally:
            self.progress.close()
        self.history.stopped_early = is_stopped and len(self.history.loss) < self.epochs
        if self.stopping:
            self.stopping.finish(is_resumable=checkpoint is not None)
        if checkpoint:
            checkpoint.save(is_final=True)
        return self.history

    def _check_schedule(self) -> None:
        """Warn if this call continues a learning rate schedule that has reached 0, and so trains nothing."""
        rule = self.stepper.rule
        next_step = get_schedule_steps(self.state.optimizer_states, self.stepper.trained, rule).get("lr")
        if next_step and self.epochs and not self.state.partial_epoch and rule.schedules["lr"].has_ended(next_step):
            message = (
                f"this fit trains nothing: it continues the schedule lr = {rule.schedules['lr']} at step {next_step}, "
                "where it has fallen to 0. Pass a different schedule, or repeat this one with "
                f"schedule.subs(sn.step, sn.step % {next_step})"
            )
            warnings.warn(message, RuntimeWarning, skip_file_prefixes=(str(Path(__file__).parents[1]) + os.sep,))

    def _run_epochs(self, checkpoint: Checkpoint | None) -> bool:
        """Train, and return whether early stopping or a callback ended the run."""
        if self.stopping and self.stopping.should_stop:
            return True
        for _ in self._train_epochs(singly=self._is_watched()):
            if checkpoint and len(self.history.loss) % self.options.checkpoint_every == 0:
                checkpoint.save(is_final=False)
            verdicts = [callback(self.model, self.history) for callback in self.options.callbacks]
            if self._stops([*verdicts, self.stopping and self.stopping.should_stop]):
                return True
        return False

    def _is_watched(self) -> bool:
        """Whether anything must happen between one epoch and the next."""
        options = self.options
        return bool(options.callbacks or options.patience or options.checkpoint) or options.validation is not None

    def _stops(self, verdicts: Sequence[Any]) -> bool:
        return any(verdict is True or verdict is np.True_ for verdict in verdicts)

    def _bind(self, data: Any) -> Batch:
        # Once some rows have shown enough variation, a few others may well be close together.
        batch = training_batch(self.model, self.roots, data, needs_variation=not self.has_seen_variation)
        self.has_seen_variation |= batch.rows > 1
        if self.first_labels:
            check_label_order([*self.first_labels, *batch.axis_labels])
        else:
            self.first_labels = rename_sources(batch.axis_labels, "the data that was read first")
        return batch

    def _opened(self, data: Any) -> Any:
        """A checked Batch, or else chunks. Those that are already in memory are checked before training too."""
        if not is_chunked(data):
            return self._bind(data)
        if isinstance(data, Iterator) and self.epochs > 1:
            batches = chunks(data, self._bind)
            if (batch := next(batches)).is_records and next(batches, None) is None:
                return batch
            raise DataError(
                f"an iterator can be read once, not for {self.epochs} epochs: pass a function that returns a new one"
            )
        if isinstance(data, list | tuple):
            for batch in chunks(data, self._bind):
                if batch.is_records and batch.rows == len(data):
                    return batch
        return data

    def _batches(self, source: Any) -> Iterable[Batch]:
        return [source] if isinstance(source, Batch) else chunks(source, self._bind)

    # Recognizing an earlier run

    @cached_property
    def data_digest(self) -> str:
        if isinstance(self.source, Batch):
            return self._digest_batch(self.source)
        return self.first_chunk_digest or self._digest_batch(next(chunks(self.source, self._bind)))

    def _digest_batch(self, batch: Batch) -> str:
        return digest_batch(batch)

    @cached_property
    def run_digest(self) -> str:
        """Identifies the training data and the settings of the steps."""
        options = self.options
        settings = (options.batch_size, bool(options.shuffle), options.clip_norm, options.clip_value, self.stepper.rule)
        return digest_values(self.data_digest, *settings, list(options.metrics or ()), self._list_trained())

    @cached_property
    def monitor_digest(self) -> str:
        """Identifies what early stopping monitors. Validation data is recognized by its loss instead."""
        return digest_values(self.data_digest if self.validation is None else "validation", self._list_trained())

    def _list_trained(self) -> list[str]:
        return list(map(name_of, self.stepper.trained))

    def _resume_early_stopping(self, stopping: EarlyStopping) -> None:
        """Continue an interrupted run that monitored the same loss, or a finished one that was the same in all."""
        record = self.state.early_stopping
        if record is None or isinstance(self.source, Iterator) or isinstance(self.validation, Iterator):
            return  # An iterator cannot be read once more for the comparison.
        is_finished = record.best is None
        if record.monitor_digest == self.monitor_digest and (not is_finished or record.run_digest == self.run_digest):
            stopping.resume(record, None if self.validation is None else self._compute_validation_loss)

    def _compute_validation_loss(self) -> float:
        return float(self._validated(self.validation)[0, : len(self.model.declaration.terms)].sum())

    # Epochs

    def _train_epochs(self, singly: bool) -> Iterator[None]:
        """Train, and yield after each epoch if `singly`. The state is then committed, and callbacks may change it."""
        source = self.source
        if not isinstance(source, Batch) or source.on_disk:
            for _ in range(self.epochs):
                means = self._train_epoch_in_parts()
                with self.state.transaction():
                    self.state.counters.epochs += 1
                    self._end_epochs(means)
                self.progress.show()
                yield
            return
        size = self._batch_size(source)
        sums = EpochSums(source.rows, size, len(self.roots))
        length = len(sums.weights)
        interrupted = self.state.partial_epoch
        if interrupted and interrupted.run_digest == self.run_digest:
            sums.resume(interrupted.step_count, interrupted.sums)
        run = self.stepper.begin(source, size, self.options.shuffle)
        run.on_steps = partial(self._record_steps, sums)
        spans = ((epoch, epoch + 1) for epoch in range(self.epochs)) if singly else [(0, self.epochs)]
        for first, last in spans:
            for _ in self._take_steps(run, size, first * length + sums.step_count, last * length):
                self.progress.show(sums.step_count / length)
            yield

    def _record_steps(self, sums: EpochSums, results: np.ndarray) -> None:
        """Account for a stretch inside its transaction, so that no interrupt or copy separates the two."""
        self._end_epochs(sums.add(results) / self.source.rows)
        if sums.step_count:
            self.state.partial_epoch = PartialEpoch(self.run_digest, sums.step_count, tuple(sums.partial_sums.tolist()))

    def _end_epochs(self, means: np.ndarray) -> None:
        """Record the epochs that have ended, a row of `means` for each. There is at most one if they are watched."""
        history = self.history
        if len(means):
            history.record(means)
            if self.validation is not None:
                history.record(self._validated(self.validation), validation=True)
            loss = (history.validation_loss or history.loss)[-1]
            if self.stopping and self.stopping.observe(loss, self.monitor_digest, self.run_digest):
                history.best_epoch = len(history.loss) - 1
        self._store_early_stopping()

    def _store_early_stopping(self) -> None:
        """Each stretch clears the record of any earlier run, so this run stores its own again."""
        if self.stopping:
            self.state.early_stopping = self.stopping.record

    def _train_epoch_in_parts(self) -> np.ndarray:
        """Train on each chunk, or each window of a memory map, and return the epoch's means."""
        total = np.zeros((1, len(self.roots)))
        row_count = 0
        for number, batch in enumerate(self._batches(self.source)):
            if self.stopping and self.first_chunk_digest is None:
                self.first_chunk_digest = self._digest_batch(batch)
            size, shuffle, order = self._batch_size(batch), self.options.shuffle, None
            if batch.on_disk and shuffle:  # Its windows follow the order that the rows would have in memory.
                shuffle, order = False, self.stepper.order(batch, size, number)
            for part in batch.windows(size, order):
                sums = EpochSums(part.rows, size, len(self.roots))
                run = self.stepper.begin(part, size, shuffle, number)
                run.on_steps = lambda _: self._store_early_stopping()
                for results in self._take_steps(run, size, 0, len(sums.weights)):
                    total += sums.add(results).sum(axis=0)
                    self.progress.show()
            row_count += batch.rows
        return total / row_count

    def _batch_size(self, batch: Batch) -> int:
        return min(int(self.options.batch_size or batch.rows), batch.rows)

    def _take_steps(self, run: Pass, batch_size: int, start: int, stop: int) -> Iterator[np.ndarray]:
        return self.stepper.stretches(run, start, stop, (batch_size, *_extents(run.batch)))

    def _validated(self, source: Any) -> np.ndarray:
        model, roots = self.model, self.roots
        parts = (part for batch in self._batches(source) for part in batch.windows())
        key = random_key(model.declaration.seed, CALLS, -1)  # The same noise each time, so that epochs compare.
        return np.array([running.means(model, roots, lambda g: model.compiler.means(roots, g), parts, key)], np.float64)


def _extents(batch: Batch) -> list[int]:
    """With the batch size, what a step's time depends on."""
    return [int(np.max(size)) for size in batch.feed.sizes.values()]
