"""Saving the model during `fit`."""

from __future__ import annotations

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from symnet.errors import DiskError

if TYPE_CHECKING:
    from symnet.model.model import Model

REPLACE_TIMEOUT_SECONDS = 2.0  # How long a save waits for readers to close the file.


class FileInUseError(DiskError, PermissionError):
    """A file that could not be replaced. Windows refuses that while any process has the file open."""


class Checkpoint:
    """Saves `model` to `path`, or while that file is in use, to a file beside it."""

    def __init__(self, model: Model, path: str | os.PathLike) -> None:
        self.model = model
        self.path = Path(path)
        self.uses_fallback = False
        if os.path.isdir(path) or not os.access(os.path.dirname(os.path.realpath(path)), os.W_OK):
            model.save(path)  # It fails with the reason now, and not after hours of training.

    @property
    def fallback_path(self) -> Path:
        return self.path.with_name(f"{self.path.stem}.new{self.path.suffix}")

    def save(self, is_final: bool) -> None:
        """A reader that stays delays only the first save that meets it, and the one that `is_final`."""
        timeout = REPLACE_TIMEOUT_SECONDS if is_final or not self.uses_fallback else 0
        try:
            self.model._write_file(self.path, timeout)
        except FileInUseError as error:
            outcome = self._save_fallback()
            if is_final or not self.uses_fallback:
                warnings.warn(
                    f"{error}. {outcome}", RuntimeWarning, skip_file_prefixes=(str(Path(__file__).parents[1]),)
                )
            self.uses_fallback = True
        else:
            if self.uses_fallback:
                with suppress(OSError):
                    self.fallback_path.unlink()
            self.uses_fallback = False

    def _save_fallback(self) -> str:
        try:
            self.model._write_file(self.fallback_path, 0)
        except DiskError as error:
            return f"The latest model is only in memory: {error}"
        return f"The latest checkpoint is in {str(self.fallback_path)!r}"
