"""Contenders take turns. Each has a process of its own, which is idle while another is timed."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import ceil, inf
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

SETTLE_SECONDS = 0.05  # Thread pools spin for a while after their last job.


@dataclass(frozen=True)
class Contender:
    """`setup` is "module:function", so that only the contender's own process imports its library."""

    library: str
    setup: str
    arguments: tuple[Any, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    one_core: bool = False
    form: str = ""  # What sets it apart from the library's other contenders.

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.library, self.form, "one core" * self.one_core]))


@dataclass
class Task:
    """What a setup returns: an answer that all contenders must share, and a way to do the work so many times."""

    answer: Any
    repeat: Callable[[int], Any]


def calling(function: Callable[[], Any], summary: Callable[[Any], Any] = np.asarray) -> Task:
    """The task of calling a function. Its answer is a summary of the first result."""

    def repeat(count: int) -> None:
        for _ in range(count):
            function()

    return Task(summary(function()), repeat)


@dataclass
class Result:
    contender: Contender
    answer: Any
    seconds: float = inf  # For doing the work once, in the best turn.
    peak_bytes: int = 0


def race(contenders: Sequence[Contender], turns: int, seconds: float) -> list[Result]:
    """Each contender gets so many turns of about so many seconds."""
    with ExitStack() as stack:
        workers = [stack.enter_context(process(contender)) for contender in contenders]
        results = [Result(c, call(_prepare, c)) for c, call in zip(contenders, workers)]
        counts = [call(_calibrate, seconds) for call in workers]
        for _ in range(turns):
            for result, call, count in zip(results, workers, counts):
                time.sleep(SETTLE_SECONDS)
                result.seconds = min(result.seconds, call(_seconds, count) / count)
                result.peak_bytes = call(peak_bytes)
    return results


def once(contender: Contender) -> Any:
    """What the setup returns in a fresh process."""
    with process(contender) as call:
        return call(_set_up, contender)


def disagreement(results: Sequence[Result]) -> float:
    """The largest difference from the first contender's answer, relative to that answer's largest element."""
    answers = np.array([np.ravel(result.answer) for result in results], float)
    return float(abs(answers - answers[0]).max() / abs(answers[0]).max())


def fastest(results: Sequence[Result], *libraries: str) -> Result:
    """Of these libraries' contenders, or with none named, of all the peers'. symnet is always the first."""
    chosen = [result for result in results if result.contender.library in libraries] if libraries else results[1:]
    return min(chosen, key=lambda result: result.seconds)


def peak_bytes() -> int:
    """Of this process alone: `getrusage` would count what its parent had."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


@contextmanager
def process(contender: Contender) -> Iterator[Callable[..., Any]]:
    with ProcessPoolExecutor(1, get_context("spawn"), _configure, (contender,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


# The rest runs in a contender's process.

_task: Task


def _configure(contender: Contender) -> None:
    os.environ.update(contender.environment)
    if contender.one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        os.environ["OMP_NUM_THREADS"] = "1"


def _set_up(contender: Contender) -> Any:
    return resolve_name(contender.setup)(*contender.arguments)


def _prepare(contender: Contender) -> Any:
    global _task
    _task = _set_up(contender)
    return _task.answer


def _seconds(count: int) -> float:
    began = time.perf_counter()
    _task.repeat(count)
    return time.perf_counter() - began


def _calibrate(seconds: float) -> int:
    """How many repeats fill a turn."""
    count = 1
    while (taken := _seconds(count)) < seconds / 8:
        count *= 4
    return ceil(count * seconds / taken)
