"""How long a plan takes for given sizes, and so how many threads it pays to use, and in which way."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from math import ceil, prod

from symnet.ir import Size
from symnet.lower.plan import PARTS, ROWS, Barrier, Blocks, Plan, Repeat, Stage, Step
from symnet.lower.tiling import nominal

BARRIER = 6500  # Cycles, with the cache misses that follow it.
LARGE_EXAMPLE = 200_000  # Cycles for a block of them.
WAKING = 300_000  # Cycles for a call to start other threads and see them finish.


class Workload:
    """Cycles by loop over blocks (if any), by who spends them, and by the sizes that they grow with."""

    def __init__(self, plan: Plan, lanes: int) -> None:
        self.cycles: dict[tuple[Blocks | None, str, tuple[Size, ...]], float] = defaultdict(float)
        self.add(plan.steps, None, ())
        # Whether an example is much work, with axes of its own that could fill the lanes, as an image has.
        # Symbolic sizes count as small, so that the data's never decide it.
        self.has_large_examples = (
            sum(
                cycles * prod(size if isinstance(size, int) else lanes for size in sizes)
                for (loop, who, sizes), cycles in self.cycles.items()
                if loop and loop.block == lanes and who != "barriers"
            )
            > LARGE_EXAMPLE
        )

    def add(self, steps: Sequence[Step], loop: Blocks | None, repeats: tuple[Size, ...]) -> None:
        for step in steps:
            if isinstance(step, Barrier):
                self.cycles[loop, "barriers", repeats] += BARRIER
            elif isinstance(step, Blocks):
                self.add(step.body, step, repeats)
            elif isinstance(step, Repeat):
                self.add(step.body, loop, (*repeats, step.length))
            elif isinstance(step, Stage):
                sizes = tuple(size for size in step.domain if not isinstance(size, int) and size is not ROWS)
                who = "all" if step.split else "one"
                self.cycles[loop, who, (*repeats, *sizes)] += step.cycles / prod(map(nominal, sizes))

    def best_team(self, value: Callable[[Size], float], limit: int, calls_per_step: float) -> tuple[int, bool]:
        """The number of threads, and whether they cooperate on each block rather than take blocks of their own."""
        sized = [
            (loop, who, PARTS in sizes, cycles * prod(value(size) for size in sizes if size is not PARTS))
            for (loop, who, sizes), cycles in self.cycles.items()
        ]

        def cycles(team: tuple[int, bool]) -> float:
            threads, cooperate = team
            crews, total = 1 if cooperate else threads, (threads > 1) * WAKING * calls_per_step
            for loop, who, by_part, each in sized:
                together = threads // crews if loop else threads
                each *= {"all": 1 / together, "one": 1, "barriers": (together > 1) * (1 + together / 8)}[who]
                if loop:
                    each *= ceil(value(loop.batch.count) / loop.granule / crews) * loop.granule / loop.block
                total += each * (crews if by_part else 1)
            return total

        return min(product(range(1, limit + 1), (False, True)), key=cycles)
