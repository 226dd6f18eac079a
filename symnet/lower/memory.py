"""The static memory plan, and the barriers that threads need between stages."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from symnet.ir import Size
from symnet.lower.access import LINE, WORKSPACES, Buffer
from symnet.lower.plan import Arena, Barrier, Blocks, Repeat, Stage, Step, stages, touched, variable, written


def place_buffers(steps: Sequence[Step]) -> dict[str, Arena]:
    """Give every buffer of the workspace its offset. A thread's own are used again, so that they stay in cache."""
    planner = Planner(steps)
    planner.run(steps)
    return planner.arenas


class Planner:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.arenas = {home: Arena() for home in WORKSPACES}
        self.uses = _uses(steps)
        self.placed: set[Buffer] = set()
        self.free: dict[Size, list[Size]] = defaultdict(list)  # The offsets of spare private buffers, by size.

    def run(self, steps: Sequence[Step]) -> None:
        """A buffer belongs to the innermost list of steps that has all its uses: a loop counts as one step."""
        remaining = _uses(steps)
        own = {buffer for buffer, number in remaining.items() if number == self.uses[buffer]} - self.placed
        for step in steps:
            used = _uses([step])
            inside = {b for b in used if not isinstance(step, Stage) and used[b] == self.uses[b]}
            for buffer in used:
                if buffer in own and buffer not in inside and buffer not in self.placed:
                    self.place(buffer)
            if isinstance(step, Repeat | Blocks):
                self.run(step.body)
            remaining.subtract(used)
            for buffer in used:
                if buffer in own and buffer not in inside and not remaining[buffer] and buffer.home == "private":
                    self.free[buffer.words].append(buffer.offset)

    def place(self, buffer: Buffer) -> None:
        self.placed.add(buffer)
        arena = self.arenas[str(buffer.home)]
        if buffer.home == "private" and self.free[buffer.words]:
            buffer.offset = self.free[buffer.words].pop()
        elif isinstance(buffer.words, int):
            buffer.offset = arena.fixed
            arena.fixed += -(-buffer.words // LINE) * LINE
        else:
            buffer.offset = variable("at")
            arena.variable.append((buffer.offset, buffer.words))


def _uses(steps: Sequence[Step]) -> Counter[Buffer]:
    return Counter(b for stage in stages(steps) for b in touched(stage) if b.home in WORKSPACES)


def is_shared(step: Step) -> bool:
    """Whether all threads work on it. The first thread does any other step alone."""
    return isinstance(step, Blocks) or any(stage.split for stage in stages([step]))


def with_barriers(steps: Sequence[Step]) -> list[Step]:
    """Put a barrier before each step that touches what another thread may be writing, or the reverse, and one last."""
    result: list[Step] = []
    reads: dict[bool, set[Buffer]] = defaultdict(set)  # Since the last barrier, by shared steps and by the others.
    writes: dict[bool, set[Buffer]] = defaultdict(set)
    for step in steps:
        shared = is_shared(step)
        if shared and isinstance(step, Repeat):
            step.body = with_barriers(step.body)
        if isinstance(step, Blocks):
            step.body = _fenced(step.body)
        used, changed = ({b for b in buffers if b.home != "private"} for buffers in (touched(step), written(step)))
        if any(used & writes[other] or changed & reads[other] for other in {True, not shared}):
            result.append(Barrier())
            reads.clear()
            writes.clear()
        reads[shared] |= used
        writes[shared] |= changed
        result.append(step)
    return [*result, Barrier()]


def _fenced(steps: Sequence[Step]) -> list[Step]:
    """A block's buffers are used again and again, so threads that share one of its stages meet before and after."""
    result: list[Step] = []
    for step in steps:
        if not is_shared(step):
            result.append(step)
        elif isinstance(step, Repeat):
            step.body = _fenced(step.body)
            result.append(step)
        else:
            result += [step, Barrier()] if result and isinstance(result[-1], Barrier) else [Barrier(), step, Barrier()]
    return result
