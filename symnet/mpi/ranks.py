"""How the ranks talk, such that one can fail at any moment and none is left waiting.

Every meeting begins with the same all-reduce of one buffer, so a rank that has failed can join whichever meeting the
others reach next. The buffer has a flag, which a rank raises when it has more to say than a sum. Then all gather words.
"""

import signal
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from symnet import errors, extras
from symnet.errors import SymnetError

FAILURE = "failure"


class Ranks:
    def __init__(self, comm: Any) -> None:
        self.mpi = extras.require("mpi4py.MPI", "mpi")
        if not isinstance(comm, self.mpi.Intracomm):
            raise SymnetError(f"comm must be an MPI communicator, such as mpi4py.MPI.COMM_WORLD, not {comm!r}")
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.buffer = self.flag = np.zeros(1)
        self.has_failed = False  # Every rank knows of a failure, so there will be no more meetings.

    def begin(self, facts: Mapping[str, Any], buffer: np.ndarray, flag: np.ndarray) -> None:
        """Change to a buffer that holds the flag, if the ranks have the same facts, which decide its size."""
        with _uninterrupted():
            self.agree(facts)
            self.buffer, self.flag = buffer, flag

    def add_up(self) -> None:
        """Replace the buffer by its sum over the ranks."""
        self._meet("a step", None, speaks=False)

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Each rank's value."""
        return self._meet(topic, value, speaks=True)

    def agree(self, facts: Mapping[str, Any]) -> None:
        first, *others = self.exchange("a comparison", dict(facts))
        for rank, theirs in enumerate(others, 1):
            for name, fact in first.items():
                if theirs.get(name) != fact:
                    self.has_failed = True
                    raise SymnetError(
                        f"the ranks must agree on {name}: rank 0 has {fact!s:.200}, "
                        f"and rank {rank} has {theirs.get(name)!s:.200}"
                    )

    def copy_from_first(self, arrays: list[np.ndarray]) -> None:
        with _uninterrupted():
            self.exchange("a broadcast")
            for array in arrays:
                self.comm.Bcast(array, root=0)

    def synchronize(self, arrays: list[np.ndarray]) -> None:
        """Make `arrays` equal to rank 0's. Only those whose checksums differ are sent."""
        checksums = self.exchange("the checksums", [zlib.crc32(array.data) for array in arrays])
        if different := [array for array, values in zip(arrays, zip(*checksums)) if len(set(values)) > 1]:
            self.copy_from_first(different)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        try:
            yield
            self.exchange("the end")
        except BaseException as error:
            if not self.has_failed:
                with suppress(SymnetError, KeyboardInterrupt):
                    self.exchange(FAILURE, _told(error))
            raise

    def _meet(self, topic: str, value: Any, speaks: bool) -> list[Any]:
        with _uninterrupted():
            self.flag[...] = speaks
            self.comm.Allreduce(self.mpi.IN_PLACE, self.buffer)
            if not self.flag:
                return []
            self.buffer[...] = 0  # What it held meant nothing, and must not pile up.
            topics, values = zip(*self.comm.allgather((topic, value)))
            self.has_failed = FAILURE in topics or len(set(topics)) > 1
            if FAILURE in topics:
                kind, message = values[rank := topics.index(FAILURE)]
                raise kind(f"rank {rank} failed: {message}")
            if self.has_failed:
                raise SymnetError(f"the ranks are out of step: in order, they have reached {', '.join(topics)}")
            return list(values)


def _told(error: BaseException) -> tuple[type[BaseException], str]:
    """What the other ranks raise. Our own errors keep their type, so that one `except` catches them on every rank."""
    if isinstance(error, KeyboardInterrupt):
        return KeyboardInterrupt, "it was interrupted"
    if isinstance(error, SymnetError):
        return next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__), str(error)
    return SymnetError, f"{type(error).__name__}: {error}"


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put Ctrl-C off until the block ends: a rank that left a meeting halfway would leave the others in it."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    caught = []
    handler = signal.signal(signal.SIGINT, lambda *_: caught.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)
