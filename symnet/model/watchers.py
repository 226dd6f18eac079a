"""The progress bar of `fit`."""

import math
import time
from typing import Any

from symnet.model.history import History

QUIET_SECONDS = 2  # By default, only a run that lasts longer shows a bar.


class Progress:
    def __init__(self, wanted: bool | None, epochs: int, history: History) -> None:
        self.epochs, self.history = epochs, history
        self.due = time.monotonic() + (QUIET_SECONDS if wanted is None else -1 if wanted else math.inf)
        self.bar: Any = None

    def show(self, fraction: float = 0) -> None:
        """`fraction` is how much is done of the epoch after those in the history."""
        done = len(self.history.loss) + fraction
        if self.bar is None and time.monotonic() >= self.due:
            from tqdm import tqdm

            layout = "{l_bar}{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]"
            self.bar = tqdm(total=self.epochs, initial=done, bar_format=layout, miniters=0)
        if self.bar is not None:
            self.bar.set_postfix_str(", ".join(f"{k} {v:.4g}" for k, v in self.history.latest().items()), refresh=False)
            self.bar.n = done
            self.bar.update(0)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
