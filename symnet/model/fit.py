"""The start of `fit`: choosing the optimizer and the precision, and handing over to a solver or the training loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from symnet.ir import Node
from symnet.model.chunks import may_have_chunks
from symnet.model.optimizer_state import OptimizerState, replace_states
from symnet.model.options import Options
from symnet.model.promotion import discard_unrounded_values, has_large_values, promote_to_float64
from symnet.model.state import TrainingState
from symnet.model.training import Training, training_batch
from symnet.optim.spec import RuleSpec, SolverSpec

if TYPE_CHECKING:
    from symnet.model.model import Model


def fit(model: Model, data: Any, options: Options) -> Any:
    state = model.training_state
    with state.claim_for_fit():
        terms = model.compiler.terms
        trained = options.trained(model.declaration)
        needs_rule = options.optimizer is None and may_have_chunks(data, model.compiler.binder(terms).ranks)
        optimizer = options.choose_optimizer(state.optimizer_states, trained, needs_rule)
        if isinstance(optimizer, RuleSpec):
            with choose_precision(model, requires_float64=False):
                return Training(model, optimizer, trained, options).run(data)
        options.check_solver_options(optimizer.kind)
        solver = optimizer.get_solver()
        with choose_precision(model, solver.requires_float64), _track_solver(state, optimizer, trained):
            batch = training_batch(model, terms, data)
            return solver.solve(model, batch, trained, options.epochs, options.progress)


def choose_precision(model: Model, requires_float64: bool) -> AbstractContextManager[None]:
    """Return a context in which `model` has the dtype that this `fit` needs."""
    if model.declaration.is_promotable and (requires_float64 or has_large_values(model.training_state)):
        return promote_to_float64(model)
    return nullcontext()


@contextmanager
def _track_solver(state: TrainingState, spec: SolverSpec, trained: Sequence[Node]) -> Iterator[None]:
    """Hide a solver's trial points from readers, and record `spec` as the last optimizer of `trained`."""
    with state.hide_writes() as before:
        has_returned = False
        try:
            yield
            has_returned = True
        finally:  # A solver that is interrupted keeps its progress.
            if has_returned or not np.array_equal(state.memory.flat, before.arrays[0]):
                updated = dict.fromkeys(trained, OptimizerState(spec.kind, spec))
                state.optimizer_states = replace_states(state.optimizer_states, updated)
                state.partial_epoch = state.early_stopping = None
                discard_unrounded_values(state, trained)
