"""Epochs in compiled code, over the mini-batches that scikit-learn draws.

`Model.fit` cannot run them: it draws its own row order, has no input that varies by step, and reports no loss by step.
So the step is compiled here from the model's gradient, and updates a `Memory` of its own.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from symnet.ir import Node, ops, substitute
from symnet.model import Model
from symnet.runtime import Feed, Memory, Program, storage_type
from symnet.sklearn import networks
from symnet.sklearn.networks import Dataset
from symnet.sklearn.optimizers import Rule
from symnet.sklearn.settings import Settings

AUTO_BATCH_SIZE = 200

# Work is counted in rows times parameters, of which a core does about 10,000 in a microsecond.
MAX_CALL_WORK = 500_000_000  # Compiled code does not see Ctrl-C.
CALL_OVERHEAD_WORK = 500_000
MIN_STEP_ROWS = 32  # A step with fewer rows takes about as long, for its vector lanes and its update.
MAX_CALL_BYTES = 1 << 25  # Limits the data of a call of several epochs.

# The objective's shared inputs, as runtime scalars.
LOSS_SCALE, L2_SCALE, MAX_LOG_LOSS = (ops.RuntimeScalar(name)() for name in ("loss_scale", "l2_scale", "max_log_loss"))


class TrainStep:
    """One update of all parameters by `rule`, and the memory that holds them and the rule's state."""

    def __init__(self, model: Model, rule: Rule) -> None:
        [loss], gradients = model.compiler.objective((0,), True)
        scalars = {
            networks.LOSS_SCALE.node: LOSS_SCALE,
            networks.L2_SCALE.node: L2_SCALE,
            networks.MAX_LOG_LOSS.node: MAX_LOG_LOSS,
        }
        loss, *step_gradients = substitute([loss, *gradients.values()], scalars)
        self.params = list(gradients)
        self.state: list[Node] = []
        updates: dict[Node, Node] = {}
        for param, gradient in zip(self.params, step_gradients):
            state = [ops.Param(f"{param.op.name} {k}", param.shape)() for k in range(rule.state_count)]
            updates.update(zip([param, *state], rule.update(param, gradient, *state), strict=True))
            self.state += state
        self.memory = Memory([*self.params, *self.state], model.dtype)
        self.program = Program([loss], [self.memory], model.dtype, updates)
        self.parameter_count = sum(math.prod(param.shape) for param in self.params)
        self.is_noisy = model.compiler.is_noisy

    def load(self, params: Sequence[np.ndarray], state: Sequence[Any]) -> None:
        """Copy in the parameters and the optimizer's state. An empty `state` stands for zeros."""
        for leaf, value in zip([*self.params, *self.state], [*params, *(state or [0] * len(self.state))], strict=True):
            self.memory[leaf][...] = value

    def copy_params(self) -> list[np.ndarray]:
        return [self.memory[leaf].copy() for leaf in self.params]

    def copy_state(self) -> list[np.ndarray]:
        return [self.memory[leaf].copy() for leaf in self.state]


class EpochRunner:
    """Runs `step` over `data`, for at most `max_epochs` epochs in a call. `rng` shuffles the rows.

    Short epochs share a call, which the kernel runs as one pass over the concatenation of their row orders. A row of
    weight 0 then pads each epoch to a multiple of the batch size.
    """

    def __init__(
        self, step: TrainStep, data: Dataset, settings: Settings, max_epochs: int, rng: np.random.RandomState
    ) -> None:
        self.step = step
        self.settings = settings
        self.rng = rng
        self.max_log_loss = data.max_log_loss
        self.row_count = row_count = len(data.x)
        self.order = np.arange(row_count)
        batch_size = min(AUTO_BATCH_SIZE if settings.batch_size == "auto" else int(settings.batch_size), row_count)
        self.batch_starts = np.arange(0, row_count, batch_size)
        self.batch_rows = np.minimum(batch_size, row_count - self.batch_starts)
        self.steps_per_epoch = len(self.batch_starts)
        self.steps_per_call = max(1, MAX_CALL_WORK // (max(batch_size, MIN_STEP_ROWS) * step.parameter_count))

        self.epochs_per_call = 1
        padded_rows = self.steps_per_epoch * batch_size
        if (padded_rows - row_count) * step.parameter_count < CALL_OVERHEAD_WORK:
            limits = self.steps_per_call // self.steps_per_epoch, MAX_CALL_BYTES // (data.x.nbytes + data.y.nbytes)
            self.epochs_per_call = max(1, min(max_epochs, *limits))
        is_padded = self.epochs_per_call > 1
        self.kernel_batch_rows = batch_size if is_padded else self.batch_rows
        call_rows = self.epochs_per_call * padded_rows if is_padded else row_count

        # The kernel gets weights of at most 1, which float32 holds whatever their unit.
        self.weight_unit = np.abs(data.sample_weight).max() or 1.0
        self.weights = data.sample_weight / self.weight_unit
        self.is_weighted = not np.all(self.weights == 1)
        self.uniform_scales = self._compute_scales(self.batch_rows)
        feed = self._create_feed(data, call_rows)
        self.trainer = step.program.trainer(feed, batch_size, shuffle=False)
        self.call_order = self.trainer.orders[0][:call_rows].reshape(self.epochs_per_call, -1)
        self.call_order[:, row_count:] = row_count

    def _create_feed(self, data: Dataset, call_rows: int) -> Feed:
        """A pass covers as many row indices as the feed has rows, so the arrays are extended to `call_rows`."""
        sources = {"x": data.x, "y": data.y, "sample_weight": self.weights}
        arrays = {}
        for leaf in self.step.program.inputs:
            source = sources[leaf.op.name]
            dtype = storage_type(leaf.kind, self.step.program.dtype)
            if call_rows == self.row_count:
                arrays[leaf] = np.require(source, dtype, ["C_CONTIGUOUS", "ALIGNED"])
                continue
            arrays[leaf] = np.zeros((call_rows, *source.shape[1:]), dtype)
            arrays[leaf][: self.row_count] = source
            if source is not self.weights:  # The padding row is a real example, so that its loss is finite.
                arrays[leaf][self.row_count] = source[0]
        return Feed(arrays, (tuple(arrays),), {})

    def _compute_scales(self, batch_weights: np.ndarray) -> np.ndarray:
        """Return the loss scale and the L2 scale of each batch. Both are 0 for a batch of total weight 0."""
        inverses = np.divide(1.0, batch_weights, out=np.zeros(len(batch_weights)), where=batch_weights != 0)
        return np.array([self.kernel_batch_rows * inverses, self.settings.alpha / self.weight_unit * inverses])

    def run_epochs(self, epoch_count: int, optimizer_scalars: Mapping[Node, Any]) -> list[float]:
        """Train for `epoch_count` epochs, at most `epochs_per_call`, and return the mean loss of each."""
        scales = np.empty((2, epoch_count, self.steps_per_epoch))
        scales[...] = self.uniform_scales[:, None]
        for epoch in range(epoch_count):
            if self.settings.shuffle:
                self.rng.shuffle(self.order)
            self.call_order[epoch, : self.row_count] = self.order
            if self.is_weighted:
                scales[:, epoch] = self._compute_scales(np.add.reduceat(self.weights[self.order], self.batch_starts))
        step_count = epoch_count * self.steps_per_epoch
        scalars = {LOSS_SCALE: scales[0].ravel(), L2_SCALE: scales[1].ravel(), MAX_LOG_LOSS: self.max_log_loss}
        scalars |= optimizer_scalars
        if self.step.is_noisy:
            scalars[ops.PRNG_KEY] = self.rng.randint(2**31 - 1, size=step_count)

        losses = np.empty(step_count)
        for start in range(0, step_count, self.steps_per_call):
            stop = min(start + self.steps_per_call, step_count)
            sliced = {leaf: v[start:stop] if isinstance(v, np.ndarray) else v for leaf, v in scalars.items()}
            losses[start:stop] = self.trainer.run(0, start, stop - start, 0, sliced)[:, 0]
        return (losses.reshape(epoch_count, -1) @ self.batch_rows / self.row_count).tolist()
