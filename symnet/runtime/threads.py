"""The threads that run kernels. They are Python's own, so they are safe beside a fork and beside each other."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from math import ceil
from pathlib import Path
from queue import SimpleQueue

from symnet.errors import SymnetError

SHORTEST_SAMPLE, LONGEST_PAUSE = 0.003, 4.0  # Seconds. See `Crowding`.


def thread_limit() -> int:
    """The cores that this process may use, or SYMNET_NUM_THREADS if that is fewer."""
    cores = os.process_cpu_count() or 1
    cap = os.environ.get("SYMNET_NUM_THREADS", "").strip() or str(cores)
    if not cap.isdecimal() or int(cap) < 1:
        raise SymnetError(f"SYMNET_NUM_THREADS must be a whole number of at least 1, not {cap!r}")
    return min(int(cap), cores, _quota() or cores)


@cache
def _quota() -> int | None:
    """A container's share of the CPU, in cores."""
    limit = container_limit("cpu.max") or container_limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return ceil(limit[0] / limit[1]) if limit else None


def container_limit(*files: str) -> list[int]:
    """The numbers in these files of Linux's control groups, or none if there is no such limit."""
    try:
        numbers = [int(word) for file in files for word in Path("/sys/fs/cgroup", file).read_text().split()]
    except OSError, ValueError:
        return []
    return numbers if min(numbers, default=0) > 0 else []


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@cache
def give_way() -> int:
    """The address of the system's function that lets another thread have this core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = _libc().sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Worker:
    def __init__(self) -> None:
        self.jobs: SimpleQueue[tuple[Callable[[int], None], int, threading.Event]] = SimpleQueue()
        self.thread = threading.Thread(target=self.serve, name="symnet", daemon=True)
        self.thread.start()

    def serve(self) -> None:
        while True:
            work, number, finished = self.jobs.get()
            work(number)
            del work  # It holds the data.
            _idle.append(self)
            finished.set()

    def start(self, work: Callable[[int], None], number: int, finished: threading.Event) -> None:
        if sys.platform == "linux" and (others := os.sched_getaffinity(0) - {_libc().sched_getcpu()}):
            # Linux tends to wake a thread on its waker's core, and two that keep yielding to each other stay there.
            with suppress(OSError):
                os.sched_setaffinity(self.thread.native_id or 0, others)
        self.jobs.put((work, number, finished))


_idle: list[Worker] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _worker() -> Worker:
    try:
        return _idle.pop()
    except IndexError:
        return Worker()


class Crowding:
    """Threads that meet at barriers crawl when other programs take their cores. Then, for a while, fewer are used.

    Results do not change: sums are grouped by the parts of a step, however many threads take those parts.
    """

    def __init__(self) -> None:
        self.cores, self.until, self.pause = 1, 0.0, 0.0

    def allows(self, threads: int) -> int:
        return min(threads, self.cores) if time.monotonic() < self.until else threads

    def observe(self, threads: int, seconds: float, cpu_seconds: float) -> None:
        if threads == 1 or seconds < SHORTEST_SAMPLE:
            return
        if cpu_seconds > (threads - 0.6) * seconds:
            self.pause /= 4
            return
        self.pause = min(2 * max(self.pause, seconds), LONGEST_PAUSE)
        self.cores, self.until = max(1, int(cpu_seconds / seconds)), time.monotonic() + self.pause


crowding = Crowding()


def run_together(work: Callable[[int], None], threads: int, abort: Callable[[], None]) -> None:
    """Call work(0) here, and work(1), ... on other threads. `abort` must release any that wait for this one."""
    finished = {thread: threading.Event() for thread in range(1, threads)}
    entered, spent, began, cancelled = set(), [], time.monotonic(), False

    def timed(thread: int) -> None:
        entered.add(thread)  # Before it looks: so either it sees the cancellation, or the caller waits for it.
        if not cancelled:
            before = time.thread_time()
            work(thread)
            spent.append(time.thread_time() - before)

    try:
        for thread, event in finished.items():
            _worker().start(timed, thread, event)
        timed(0)
        for event in finished.values():
            event.wait()
    except BaseException:  # Ctrl-C, say. No thread may still be writing when the caller hears of it.
        cancelled = True
        abort()
        for thread, event in finished.items():
            if thread in entered:
                event.wait()
        raise
    crowding.observe(threads, time.monotonic() - began, sum(spent))
