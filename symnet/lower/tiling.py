"""How a contraction uses the registers: its vector axis and its tile, both chosen by estimated cycles."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from math import ceil, prod

from symnet.ir import Size
from symnet.lower.access import LINE, Ref
from symnet.lower.plan import PARTS, ROWS, Stage, Target

NOMINAL = 960  # Stands in for a symbolic size. Most tile sizes divide it, so it favours none.
PER_CYCLE, LATENCY = 2, 4  # Loads or multiply-adds that start each cycle, and the cycles that a multiply-add takes.
ACROSS_LANES = 5  # Cycles to add up the lanes of a vector.
SCATTERED = 2  # Cycles for each lane of an access that is not contiguous.
TRANSPOSED = 5  # Cycles for each vector of a transposed copy.
FETCHED = 10  # Cycles for a vector that comes from beyond the cache.
CACHE = 2**20  # Bytes that a core can keep near it.
PIECE = 48  # Terms of a sum that is taken in pieces.
WIDEST_TILE = 4  # Vectors. A buffer may be read this far past its end.


def nominal(size: Size, block: int = 0) -> int:
    return size if isinstance(size, int) else block if size is ROWS else 2 if size is PARTS else NOMINAL


def choose_vector_axis(
    stage: Stage, refs: Sequence[Ref], hoisted: Sequence[bool], natural: int | None, block: int, target: Target
) -> int | None:
    """`natural` is the axis along which the result is contiguous. A hoisted operand is packed outside the loop."""
    last = len(stage.domain) - 1
    if natural == last:
        return natural
    extents = tuple(nominal(size, block) for size in stage.domain)
    uses = tuple(tuple(stride != 0 for stride in ref.strides) for ref in refs)
    cells = prod(extent for k, extent in enumerate(extents) if k not in stage.summed)

    def cycles(axis: int) -> float:
        total = best_tile(extents, uses, stage.summed, axis, (), target)[0]
        for ref, used, free in zip(refs, uses, hoisted):
            if ref.strides[axis] not in (0, 1) and not free:
                total += TRANSPOSED * _vectors([n if u else 1 for n, u in zip(extents, used)], axis, target.lanes)
            elif ref.strides[axis] == 1 and axis not in stage.summed and sum(used) > 1:
                # Read down its columns from beyond the cache, it arrives late. Single elements can be prefetched.
                words = prod(n for n, u in zip(extents, used) if u)
                total += (words * target.word > 4 * CACHE) * FETCHED * words / target.lanes
        if axis in stage.summed:
            return total + ACROSS_LANES * cells * (ceil(extents[axis] / target.lanes) if axis == last else 1)
        return total + (axis != natural) * SCATTERED * cells

    return min((k for k, extent in enumerate(extents) if extent > 1), key=cycles, default=None)


def reads_long_columns(stage: Stage, refs: Sequence[Ref], block: int, target: Target) -> bool:
    """Whether each tile would read down the columns of a large matrix, and push them out of cache for the next."""
    extents = [nominal(size, block) for size in stage.domain]
    summed = [k for k in stage.summed if extents[k] > 1]
    return (
        len(summed) == 1
        and stage.vector is not None
        and stage.vector not in summed
        and extents[summed[0]] >= 5 * PIECE
        and any(
            ref.strides[stage.vector] == 0
            and nominal(ref.strides[summed[0]]) > 4 * LINE
            and prod(n for n, stride in zip(extents, ref.strides) if stride != 0) * target.word >= CACHE
            for ref in refs
        )
    )


def _vectors(extents: Sequence[int], vector: int | None, lanes: int) -> int:
    return prod(ceil(extent / lanes) if k == vector else extent for k, extent in enumerate(extents))


@lru_cache(maxsize=1024)
def best_tile(
    extents: tuple[int, ...],
    uses: tuple[tuple[bool, ...], ...],
    summed: tuple[int, ...],
    vector: int | None,
    symbolic: tuple[int, ...],
    target: Target,
) -> tuple[float, dict[int, int]]:
    """The cycles, and the tile's size along one or two axes. The operand of the second is kept in registers."""
    units = [ceil(extent / target.lanes) if k == vector else extent for k, extent in enumerate(extents)]
    kept = [k for k, n in enumerate(units) if k not in summed and n > 1]
    depth = prod(units[k] for k in summed)
    # A tile of an axis with a symbolic size or stride keeps a pointer for each of its rows.
    most = {k: min(units[k], WIDEST_TILE if k == vector else 8 if k in symbolic else 24) for k in kept}
    tiles: list[dict[int, int]] = [{}, *({k: n} for k in kept for n in range(2, most[k] + 1))]
    for pair in combinations(kept, 2):
        for first, second in (pair, pair[::-1]):
            for held in range(2, min(most[second], 5) + 1):
                rows = min(most[first], (target.registers - held - 1) // held)
                tiles += [{first: n, second: held} for n in range(2, rows + 1)]

    def cycles(tile: dict[int, int]) -> float:
        sums = prod(tile.values())
        if sums > target.registers - 2:
            return float("inf")
        loads = [prod(n for k, n in tile.items() if used[k]) for used in uses]
        wide = sum(n for n, used in zip(loads, uses) if vector is not None and used[vector])
        # Loads are not quite free even while they keep up, least of all whole vectors, which stream from further away.
        turn = max(sums / PER_CYCLE, sum(loads) / PER_CYCLE, LATENCY + 0.6) + 0.03 * sum(loads) + 0.05 * wide + 0.1
        number = prod(ceil(units[k] / tile.get(k, 1)) for k in kept)
        return number * (depth * turn + sums + 2 * LATENCY)

    tile = min(tiles, key=cycles)
    return cycles(tile), tile
