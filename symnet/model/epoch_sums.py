"""Adding the results of steps up into epochs."""

import numpy as np


class EpochSums:
    """Sums each term and metric over the rows of each epoch, in one order however the steps are split into calls."""

    def __init__(self, row_count: int, batch_size: int, column_count: int) -> None:
        self.weights = np.minimum(batch_size, np.arange(row_count, 0, -batch_size))[:, None]  # The rows of each step.
        self.step_count = 0  # In the epoch that has not ended.
        self.partial_sums = np.zeros(column_count)

    def resume(self, step_count: int, partial_sums: tuple[float, ...]) -> None:
        """Start after `step_count` steps of an epoch. Values that do not fit it, as a file's may not, are ignored."""
        if step_count < len(self.weights) and len(partial_sums) == len(self.partial_sums):
            self.step_count = step_count
            self.partial_sums = np.array(partial_sums)

    def add(self, results: np.ndarray) -> np.ndarray:
        """Add `results`, a row of means for each step. Return a row of sums for each epoch that they end."""
        length = len(self.weights)
        ended = []
        if self.step_count:
            head_count = length - self.step_count
            self._add_partial(results[:head_count])
            results = results[head_count:]
            if self.step_count == length:
                ended.append(self.partial_sums[None])
                self.step_count = 0
                self.partial_sums = np.zeros_like(self.partial_sums)
        whole_count = len(results) // length * length
        whole_epochs = results[:whole_count].reshape(-1, length, len(self.partial_sums))
        ended.append(np.cumsum(whole_epochs * self.weights, axis=1)[:, -1])
        self._add_partial(results[whole_count:])
        return np.concatenate(ended)

    def _add_partial(self, results: np.ndarray) -> None:
        if len(results):
            weighted = results * self.weights[self.step_count : self.step_count + len(results)]
            weighted[0] += self.partial_sums
            self.partial_sums = np.cumsum(weighted, axis=0)[-1]
            self.step_count += len(results)
