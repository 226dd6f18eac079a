"""The loop over epochs of the solvers "adam" and "sgd", with scikit-learn's stopping rules."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from symnet.model import Model
from symnet.sklearn.epochs import EpochRunner, TrainStep
from symnet.sklearn.networks import Dataset, Structure, acquire_model, are_finite, assign_params
from symnet.sklearn.optimizers import RULES, Optimizer
from symnet.sklearn.settings import Settings


@dataclass
class Descent:
    """One call of `fit` or `partial_fit`. The counters start from those of the call that it resumes."""

    settings: Settings
    optimizer: Optimizer
    params: list[np.ndarray]
    validation: Dataset | None
    score_last_layer: Callable[[np.ndarray, Dataset], float]
    sample_count: int
    no_improvement_count: int
    best_score: float  # The best validation score, or else the negated best loss.
    best_params: list[np.ndarray] | None  # What early stopping restores; None keeps the last parameters.
    losses: list[float] = field(default_factory=list)
    validation_scores: list[float] = field(default_factory=list)

    def run(self, structure: Structure, data: Dataset, max_epochs: int, rng: np.random.RandomState) -> bool:
        """Train for at most `max_epochs` epochs, and return whether the stopping rule was met.

        `params` and the optimizer's state are up to date after a KeyboardInterrupt too.
        """
        rule = self.optimizer.rule
        max_epochs_per_call = 1 if self.validation else int(min(max_epochs, self.settings.n_iter_no_change + 1))
        with acquire_model(structure) as (model, train_steps):
            if rule not in train_steps:
                train_steps[rule] = TrainStep(model, RULES[rule])
            step = train_steps[rule]
            step.load(self.params, self.optimizer.state)
            runner = EpochRunner(step, data, self.settings, max_epochs_per_call, rng)
            try:
                return self._run_epochs(model, runner, max_epochs)
            finally:
                self.params = step.copy_params()
                self.optimizer.state = step.copy_state()

    def _run_epochs(self, model: Model, runner: EpochRunner, max_epochs: int) -> bool:
        limit = self.settings.n_iter_no_change
        while len(self.losses) < max_epochs:
            # No plateau can be detected before the last of these epochs, so they may share a call.
            epochs_to_plateau = max(1, limit + 1 - self.no_improvement_count)
            epoch_count = int(min(epochs_to_plateau, runner.epochs_per_call, max_epochs - len(self.losses)))
            sample_counts = self.sample_count + runner.row_count * np.arange(1, epoch_count + 1)
            for loss in runner.run_epochs(epoch_count, self.optimizer.advance(sample_counts, runner.steps_per_epoch)):
                self._record_loss(loss, runner.row_count)
                if self.validation:
                    self._record_score(self._score_params(model, runner.step.copy_params(), self.validation))
                else:
                    self._record_score(-loss)
            if self.no_improvement_count > limit and not self._handle_plateau():
                return True
            # Parameters that are not finite stay so. Early stopping goes on, since it has finite ones to restore.
            if not (self.validation or math.isfinite(self.losses[-1]) or are_finite(runner.step.copy_params())):
                break
        return False

    def _record_loss(self, loss: float, row_count: int) -> None:
        self.losses.append(loss)
        self.sample_count += row_count
        if self.settings.verbose:
            print(f"Iteration {len(self.losses)}, loss = {loss:.8f}")

    def _record_score(self, score: float) -> None:
        is_stalled = score < self.best_score + self.settings.tol
        self.no_improvement_count = self.no_improvement_count + 1 if is_stalled else 0
        if score > self.best_score:
            self.best_score = score

    def _score_params(self, model: Model, params: list[np.ndarray], validation: Dataset) -> float:
        """Return the validation score of `params`, and keep them if it is the best so far."""
        if are_finite(params):
            assign_params(model, params)
            z = model.predict({"x": validation.x})
        else:  # The model refuses such parameters.
            z = np.full((len(validation.x), len(params[-1])), math.nan)
        score = self.score_last_layer(z, validation)
        self.validation_scores.append(score)
        if score > self.best_score:
            self.best_params = params
        if self.settings.verbose:
            print(f"Validation score: {score:f}")
        return score

    def _handle_plateau(self) -> bool:
        """Reduce the learning rate if the schedule allows it, and return whether training continues."""
        is_reduced = self.optimizer.reduce_rate()
        if self.settings.verbose:
            metric = "Validation score" if self.validation else "Training loss"
            plateau = f"{metric} did not improve by tol={self.settings.tol} in {self.no_improvement_count} epochs."
            print(plateau, f"Setting learning rate to {self.optimizer.rate:g}" if is_reduced else "Stopping.")
        if is_reduced:
            self.no_improvement_count = 0
        return is_reduced
