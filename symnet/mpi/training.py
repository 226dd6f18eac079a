"""The ordinary training loop, with the few decisions that the ranks must take together."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from symnet.errors import SymnetError
from symnet.ir import Node, ops, topological_sort
from symnet.model.batch import Batch
from symnet.model.digests import digest_batch, digest_values
from symnet.model.fit import choose_precision
from symnet.model.history import History
from symnet.model.names import name_of
from symnet.model.options import Options
from symnet.model.training import Training
from symnet.mpi.ranks import Ranks
from symnet.mpi.steps import Shard, SharedStepper
from symnet.optim.spec import RuleSpec
from symnet.serialization.training import read_training_state, write_training_state

if TYPE_CHECKING:
    from symnet.model import Model

AGREED = ("epochs", "batch_size", "shuffle", "clip_norm", "clip_value", "patience", "min_delta")


def fit(model: Model, data: Any, settings: Sequence[Any], comm: Any) -> History:
    """`settings` are the fields of `Options`. They are checked here, where the other ranks hear of a mistake."""
    ranks = Ranks(comm)
    state = model.training_state
    with ranks.together(), state.claim_for_fit():
        options = Options(*settings)
        declared = model.declaration
        trained = options.trained(declared)
        ranks.agree(
            {
                "the model": _outline([*declared.params, *model.compiler.terms, *options.measured(declared)]),
                "the model's type, seed and bounds": (declared.dtype, declared.seed, _bounds(model)),
                "the parameters that are trained": list(map(name_of, trained)),
                "whether there is validation data": options.validation is not None,
                **{name: str(getattr(options, name)) for name in AGREED},
            }
        )
        _copy_first_state(ranks, model)
        rule = options.choose_optimizer(state.optimizer_states, trained, needs_rule=True)
        if not isinstance(rule, RuleSpec):
            raise SymnetError(f"{rule.kind} runs in one process, so it takes no comm")
        ranks.agree({"optimizer": str(rule)})
        if ranks.rank:
            options = replace(options, progress=False, checkpoint=None)
        with choose_precision(model, requires_float64=False):
            ranks.agree({"the model's type": model.dtype})
            return SharedTraining(ranks, model, rule, trained, options).run(data)


class SharedTraining(Training):
    def __init__(self, ranks: Ranks, model: Model, rule: RuleSpec, trained: Sequence[Node], options: Options) -> None:
        super().__init__(model, rule, trained, options, partial(SharedStepper, ranks))
        self.ranks = ranks

    def _opened(self, data: Any) -> Shard:
        batch = self._bind(data)
        if batch.on_disk:
            batch = batch.take([np.arange(batch.rows)])
        groups = [list(map(name_of, group)) for group in batch.feed.groups]
        self.ranks.agree({"which inputs have rows": groups, "which terms use which rows": batch.grouping})
        row_counts, digests = zip(*self.ranks.exchange("the rows", (batch.counts, digest_batch(batch))))
        counts = np.array(row_counts, int)
        starts, totals = counts[: self.ranks.rank].sum(axis=0), counts.sum(axis=0)
        return Shard(**vars(batch), starts=starts.tolist(), totals=totals.tolist(), digest=digest_values(*digests))

    def _digest_batch(self, batch: Batch) -> str:
        assert isinstance(batch, Shard)
        return batch.digest

    def _is_watched(self) -> bool:
        return True  # Another rank may have callbacks.

    def _stops(self, verdicts: Sequence[Any]) -> bool:
        ours = (super()._stops(verdicts), bool(self.options.callbacks))
        stops, has_callbacks = zip(*self.ranks.exchange("the end of an epoch", ours))
        if any(has_callbacks):  # They may have assigned parameters.
            with self.state.transaction():
                self.ranks.synchronize([self.state.memory.flat])
        return any(stops)

    def _validated(self, source: Shard) -> np.ndarray:
        shares = np.array(source.shares(max(source.grouping) + 1, self.ranks.size))[list(source.grouping)]
        return np.sum(self.ranks.exchange("validation", super()._validated(source) * shares), axis=0)


def _copy_first_state(ranks: Ranks, model: Model) -> None:
    """Take rank 0's training state. The others' may differ: Ctrl-C can stop them a few steps apart."""
    state = model.training_state
    record, tensors = write_training_state(state.take_snapshot()) if ranks.rank == 0 else ({}, {})
    shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    text, shapes = ranks.exchange("the training state", (json.dumps(record), shapes))[0]
    if ranks.rank:
        tensors = {name: np.empty(shape, dtype) for name, (shape, dtype) in shapes.items()}
    ranks.copy_from_first(list(tensors.values()))
    if ranks.rank:
        state.restore(read_training_state(json.loads(text), tensors, model.declaration).training_state.take_snapshot())


def _outline(roots: Sequence[Node]) -> str:
    """A digest that tells graphs apart, and is the same in every process."""
    numbers = {node: k for k, node in enumerate(topological_sort(roots))}
    digest = hashlib.sha256()
    for node in numbers:
        detail = (
            node.legacy_attr
            if isinstance(
                node.op,
                ops.Const | ops.ConstArray | ops.Elementwise | ops.Reduce | ops.Contract | ops.View | ops.ViewTranspose,
            )
            else None
        )
        digest.update(repr((node.legacy_op, detail, node.shape, [numbers[arg] for arg in node.args])).encode())
    return f"graph {digest.hexdigest()[:12]}"


def _bounds(model: Model) -> dict[str, tuple[float, float]]:
    return {name_of(param): ends for param, ends in model.declaration.bounds.items()}
