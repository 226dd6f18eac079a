"""Early stopping. Its best model and its count are training state, so a resumed run continues them."""

import math
from collections.abc import Callable

from symnet.model.state import EarlyStoppingState, TrainingState

LOSS_TOLERANCE = 1e-5  # Relative. Another CPU or thread count gives the same validation loss to rounding.


class EarlyStopping:
    """Monitors one loss for each epoch, and keeps the model as it was at the lowest."""

    def __init__(self, state: TrainingState, patience: int, min_delta: float) -> None:
        self.state = state
        self.patience = patience
        self.min_delta = min_delta
        self.record: EarlyStoppingState | None = None

    @property
    def should_stop(self) -> bool:
        return self.record is not None and self.record.wait_count >= self.patience

    def resume(self, record: EarlyStoppingState, compute_validation_loss: Callable[[], float] | None) -> None:
        """Continue `record`, unless its best model has another validation loss now: then the data is different."""
        state = self.state
        best = record.best or state.take_snapshot()
        if compute_validation_loss is not None:
            with state.transaction() as before:
                state.restore(best)
                loss = compute_validation_loss()
                state.restore(before)
            if not math.isclose(loss, record.best_loss, rel_tol=LOSS_TOLERANCE):
                return
        self.record = record._replace(best=best)

    def observe(self, loss: float, monitor_digest: str, run_digest: str) -> bool:
        """Account for the epoch that has just ended with `loss`, and return whether it is the best so far."""
        record = self.record or EarlyStoppingState(monitor_digest, run_digest, math.inf, math.inf, 0, None)
        if loss < record.reference_loss - self.min_delta:
            record = record._replace(reference_loss=loss, wait_count=0)
        else:
            record = record._replace(wait_count=record.wait_count + 1)
        is_best = loss < record.best_loss
        if is_best:
            # The snapshot has the record of this moment, so restoring it leaves the record of a finished run.
            record = record._replace(run_digest=run_digest, best_loss=loss, best=None)
            record = record._replace(best=self.state.take_snapshot()._replace(early_stopping=record))
        self.record = record
        return is_best

    def finish(self, is_resumable: bool) -> None:
        """Restore the best model. If `is_resumable`, the same run can later be extended without losing that model."""
        with self.state.transaction():
            best = self.record and self.record.best
            if best is not None:
                self.state.restore(best)
            if best is None or not is_resumable:
                self.state.early_stopping = None
