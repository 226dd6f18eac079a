"""The parts of a step that are not arithmetic: its rows, their shuffling, and the threads that share them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy

from symnet.codegen.arrays import Pointer, offset, pointer
from symnet.codegen.assembly import current
from symnet.codegen.loops import counting, least, quotient, share_of
from symnet.codegen.vector import Value, Variable, Vec, constant, where

# The words of the control block that threads share, each on a cache line of its own.
ARRIVALS, FAULT, SHUFFLED, CONTROL_WORDS = 0, 16, 32, 48
ABORTED = 2**62  # With this many arrivals, no barrier holds anyone.
SPINS = 200  # Then yield: a thread that spins on a shared core holds up the one that it waits for.


def remainder(a: Vec, b: Value) -> Vec:
    return a - a / b * b


class Team:
    """One thread's view of all of them. `give_way` is the address of the system's function that yields the core."""

    def __init__(self, thread: Vec, threads: Vec, control: Vec, give_way: Vec) -> None:
        self.thread, self.threads, self.give_way = thread, threads, give_way
        self.control = pointer(control, "i64")
        self.fault = self.control + FAULT
        self.number: Value = 0  # Among the `crews` teams that share out the parts of a step.
        self.crews: Value = 1

    def crew(self, cooperate: Vec) -> Team:
        """The threads that work on one block with this one: all of them if they cooperate, else none."""
        crew, together = copy(self), cooperate != 0
        crew.thread, crew.threads = where(together, self.thread, 0), where(together, self.threads, 1)
        crew.number, crew.crews = where(together, 0, self.thread), where(together, 1, self.threads)
        return crew

    def alone(self) -> AbstractContextManager[None]:
        return when(self.thread == 0)

    def barrier(self) -> None:
        module = current().module
        if "barrier" not in module.definitions:
            with module.define("barrier", ["ptr %arrivals", "i64 %threads", "ptr %give_way"], "noinline"):
                _wait(Vec("%threads", "i64"))
        with when(self.threads > 1):
            arrivals, give_way = (self.control + ARRIVALS).name, pointer(self.give_way).name
            current().store(f"call void @barrier(ptr {arrivals}, {self.threads}, ptr {give_way})")

    def parts(self, parts: Vec, rows: Vec, granule: int) -> Iterator[tuple[Vec, Vec, Vec]]:
        """This crew's parts of a step: the number of each, and where its rows begin and end."""
        for part in counting(*share_of(parts, self.number, self.crews)):
            begin, end = share_of(quotient(rows + (granule - 1), granule), part, parts)
            yield part, begin * granule, least(end * granule, rows)

    def shuffle(self, epoch: Vec, seed: Vec, *orders: tuple[Pointer, Vec]) -> None:
        """Put each list of row numbers in this epoch's order, unless that is done, or the seed is negative."""
        with when(((self.control + SHUFFLED).load() != epoch) & (seed >= 0)):
            self.barrier()
            with self.alone():
                for group, (order, rows) in enumerate(orders):
                    _permute(
                        Pointer(order.name, current().module.whole), rows, _scrambled(_scrambled(seed) + epoch) + group
                    )
                (self.control + SHUFFLED).store(epoch)
            self.barrier()


def _wait(threads: Vec) -> None:
    """Count this arrival, then wait until the count reaches the next multiple of the number of threads."""
    function = current()
    ticket = Vec(function.assign("atomicrmw add ptr %arrivals, i64 1 acq_rel"), "i64")
    wanted = least((ticket / threads + 1) * threads, ABORTED)
    for spins in counting(0, ABORTED):
        arrivals = Vec(function.assign("load atomic i64, ptr %arrivals acquire, align 8"), "i64")
        with when(arrivals >= wanted):
            function.begin(function.name("never"), "ret void")
        if "sse2" in function.module.features:
            function.store(function.call("void", "llvm.x86.sse2.pause"))
        with when(spins > SPINS):
            function.assign("call i32 %give_way()")


def _scrambled(x: Vec) -> Vec:
    """A hash of 64 bits: odd multipliers carry each bit upwards, and shifts bring the high ones back."""
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        x = (x ^ ((x >> 32) & 0xFFFFFFFF)) * multiplier
    return x ^ ((x >> 32) & 0xFFFFFFFF)


def _permute(order: Pointer, rows: Vec, key: Vec) -> None:
    """Fisher and Yates's shuffle, inside out, and then the same order again: a small group's steps wrap round."""
    key = _scrambled(key)
    for i in counting(0, rows):
        j = ((_scrambled(key + i) & 0xFFFFFFFF) * (i + 1)) >> 32
        (order + i).store((order + j).load())
        (order + j).store(i.to(order.element))
    for i in counting(0, rows):
        (order + (rows + i)).store((order + i).load())


def blocks(begin: Vec, end: Vec, block: int) -> Iterator[tuple[Vec, Vec]]:
    """The first row of each block, and how many it has."""
    for first in counting(begin, end, block):
        yield first, least(end - first, block)


def steps(length: Value, reverse: bool = False) -> Iterator[Vec]:
    for t in counting(0, length):
        yield offset(length - 1 - t if reverse else t)


def entry(table: Pointer, k: Value) -> Vec:
    return (Pointer(table.name, "i64") + k).load()


def row_number(order: Pointer, k: Value) -> Vec:
    return offset((Pointer(order.name, current().module.whole) + k).load())


def when(condition: Vec) -> AbstractContextManager[None]:
    return current().branch(condition.name)


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Tiny numbers count as zero. Adam's moments decay into them, and x86 is slow with them."""
    function = current()
    if "sse2" not in function.module.features:
        yield
        return
    flags = Variable(constant(0, "i32"))
    function.store(function.call("void", "llvm.x86.sse.stmxcsr", ("ptr", flags.slot)))
    before = flags.get()

    def set_flags(value: Vec) -> None:
        flags.set(value)
        function.store(function.call("void", "llvm.x86.sse.ldmxcsr", ("ptr", flags.slot)))

    set_flags(before | 0x8040)
    yield
    set_flags(before)
