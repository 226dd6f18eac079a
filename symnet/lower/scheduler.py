"""Give a stage its loops: their order, the one that runs in lanes, the one that threads share, and the tiles."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, inf, prod

from symnet.ir.shapes import count_elements
from symnet.lower.access import POSITION, Lookup, Ref
from symnet.lower.plan import ROWS, Axis, Stage, Store, Target, Value
from symnet.lower.tiling import ACROSS_LANES, PIECE, SCATTERED, TRANSPOSED, best_tile, nominal

WORTH_SHARING = 1500  # Cycles. A stage that takes fewer is left to one thread.
HEAVY = 12_000  # Cycles. Within a block, it takes this many to pay for two barriers.
WORTH_NARROWING = 3000  # Cycles. It takes this many to pay for compiling a second kernel, for a short block.
OVERLAPPED = 128  # Bytes of each value in a long chain of arithmetic, to keep a core busy while each link waits.
COSTLY = 8  # Cycles for a vector of exponentials, or the like.


def schedule(stage: Stage, block: int, target: Target) -> None:
    """`block` is the number of examples that the stage takes at once, or 0 if it is no part of the work on a block."""
    Scheduler(stage, block, target).run(HEAVY if block else WORTH_SHARING)
    has_two_vectors = block > target.lanes and stage.vector == len(stage.domain) - 1 not in stage.summed
    if has_two_vectors and stage.cycles >= min(HEAVY, WORTH_NARROWING):
        stage.narrow = replace(stage, notes=[])
        Scheduler(stage.narrow, target.lanes, target).run(0 if stage.split else inf)


class Scheduler:
    def __init__(self, stage: Stage, block: int, target: Target) -> None:
        self.stage, self.block, self.target = stage, block, target
        self.refs = [ref for ref in stage.refs() if ref.buffer.home != "literal"]
        self.clashing = {k for store in stage.stores() for k in store.clashing}
        exact = any(ref.buffer.exact or ref.lookups for ref in self.refs)
        self.padded = not exact and not stage.has_checks and len(stage.domain) - 1 not in stage.summed
        self.axes = self.coalesced()
        self.sizes = {k: nominal(axis.extent, block) for k, axis in self.axes.items()}

    def coalesced(self) -> dict[int, Axis]:
        """The axes that need a loop. Neighbours that every access steps through evenly become one."""
        stage, axes = self.stage, list[Axis]()
        for k in reversed(range(len(stage.domain))):
            if stage.domain[k] == 1:
                continue
            inner = axes[-1] if axes else None
            if (
                inner
                and inner.extent is ROWS
                and self.padded
                and not stage.summed
                and self.block <= 2 * self.target.lanes
            ):
                inner = inner._replace(extent=self.block)  # A small block may as well be taken whole.
            if (
                inner is not None
                and inner.extent is not ROWS
                and stage.vector != k
                and all((k in group) == (inner.source in group) for group in (stage.summed, self.clashing))
                and all(
                    ref.strides[k] == count_elements((ref.strides[inner.source], inner.extent)) for ref in self.refs
                )
            ):
                axes[-1] = inner._replace(extent=count_elements((inner.extent, stage.domain[k])))
            else:
                axes.append(Axis(k, stage.domain[k]))
        return {axis.source: axis for axis in reversed(axes)}

    def run(self, worth_sharing: float) -> None:
        stage, lanes = self.stage, self.target.lanes
        kept = [k for k in self.axes if k not in stage.summed]
        sums = [k for k in self.axes if k in stage.summed]
        tile: dict[int, int] = {}
        if square := self.square():
            stage.transposes, vector, tile = True, None, dict.fromkeys(square, lanes)
            kept = [k for k in kept if k not in square] + sorted(square, key=lambda k: self.axes[k].extent is not ROWS)
            stage.cycles = TRANSPOSED * prod(self.sizes.values()) / lanes
        elif stage.vector is not None:
            vector = stage.vector
            stage.cycles, best = self.tile(vector)
            tile = dict(best)
            kept, sums = self.order_for_reuse(kept, sums, vector)
            tile |= dict.fromkeys(sums[-1:] if stage.in_pieces else (), PIECE)
        else:
            vector = min([*filter(self.may_be_vector, self.axes), None], key=self.preference)
            stage.cycles = self.cycles(vector)
            # Examples go outermost, as that loop is the shortest; any other vector axis goes innermost.
            for group in (kept, sums):
                group.sort(key=lambda k: (k == vector) * (-1 if self.axes[k].extent is ROWS else 1))
        stage.lanes = self.width(vector, tile)
        split, by_target = None, None
        if stage.cycles >= worth_sharing:
            split, by_target = self.scattering_axis(vector) or (self.split_axis(kept, tile, vector), None)

        def loop(k: int) -> Axis:
            axis = self.axes[k]
            padding = self.padded and axis.extent is ROWS and (k == vector or stage.transposes)
            axis = axis._replace(tile=tile.get(k, 1), vector=k == vector, padded=padding)
            return axis._replace(split=True, by_target=by_target) if k == split else axis

        stage.loops, stage.sums = tuple(map(loop, kept)), tuple(map(loop, sums))

    def width(self, vector: int | None, tile: dict[int, int]) -> int:
        """The lanes of the stage's vectors: fewer for a short axis, and more to overlap long chains of arithmetic."""
        stage, lanes = self.stage, self.target.lanes
        if vector is None:
            return lanes
        if self.sizes[vector] < lanes:
            return max(2, 1 << (self.sizes[vector] - 1).bit_length())
        contiguous = all(ref.strides[vector] in (0, 1) for ref in self.refs)
        if not (stage.is_costly and contiguous):
            return lanes
        if stage.vector is None:
            size, widths = self.sizes[vector], (k * lanes for k in (4, 2) if k * lanes * self.target.word <= OVERLAPPED)
            return next((width for width in widths if size % width == 0 or size > 6 * width), lanes)
        if tile.get(vector, 1) % 2 or self.target.has_few_registers:
            return lanes
        tile[vector] //= 2
        return 2 * lanes

    def square(self) -> tuple[int, int] | None:
        """For a plain copy, the axes along which its source and its target are contiguous, if they differ."""
        match self.stage.statements():
            case [Value(op="load", ref=Ref() as source), Store(combine=None) as store] if source in self.refs:
                read = next((k for k in self.axes if source.strides[k] == 1 and not _looked_up(source, k)), None)
                write = next((k for k in self.axes if store.ref.strides[k] == 1), None)
                checked = any(lookup.bound is not None for lookup in source.lookups)
                if read is not None and write is not None and read != write and not checked:
                    return (read, write) if min(self.sizes[read], self.sizes[write]) > 1 else None
        return None

    def may_be_vector(self, k: int) -> bool:
        """Whether the lanes of every store go to different addresses."""
        stage = self.stage
        stores = [s for s in (stage.inner if k in stage.summed else stage.statements()) if isinstance(s, Store)]
        is_example = self.axes[k].extent is ROWS
        return all(s.ref.strides[k] != 0 and (is_example or not _looked_up(s.ref, k)) for s in stores)

    def cycles(self, vector: int | None) -> float:
        """An estimate for a stage without tiles."""
        stage, lanes = self.stage, self.target.lanes

        def level(statements: Sequence[Value | Store], axes: Sequence[int]) -> float:
            turns = prod(ceil(self.sizes[k] / lanes) if k == vector else self.sizes[k] for k in axes)
            total = 0.5
            for s in statements:
                if s.ref is None:
                    assert isinstance(s, Value)
                    total += COSTLY if s.is_costly else 0.4
                elif vector in axes and s.ref.buffer.home not in ("literal", "position"):
                    assert vector is not None
                    apart = s.ref.strides[vector] not in (0, 1) or _looked_up(s.ref, vector)
                    total += SCATTERED * lanes if apart else 0.8
                else:
                    total += 0.5
            return turns * (total + ACROSS_LANES * (vector in stage.summed and vector not in axes))

        kept = [k for k in self.axes if k not in stage.summed]
        return level(stage.inner, list(self.axes)) + (level(stage.outer, kept) if stage.summed else 0)

    def preference(self, vector: int | None) -> float:
        """Least is best. Spare lanes hold nothing, so a stage of examples stays in lanes if it possibly can."""
        return self.cycles(vector) / (4 if vector is not None and self.axes[vector].extent is ROWS else 1)

    def tile(self, vector: int) -> tuple[float, dict[int, int]]:
        rank = range(len(self.stage.domain))
        operands = [s.ref for s in self.stage.inner if s.ref is not None]
        uses = tuple(tuple(stride != 0 for stride in ref.strides) for ref in operands)
        sizes = {k: (axis.extent, *(ref.strides[k] for ref in operands)) for k, axis in self.axes.items()}
        symbolic = tuple(k for k in sizes if not all(isinstance(size, int) for size in sizes[k]))
        extents = tuple(self.sizes.get(k, 1) for k in rank)
        return best_tile(extents, uses, self.stage.summed, vector, symbolic, self.target)

    def order_for_reuse(self, kept: list[int], sums: list[int], vector: int) -> tuple[list[int], list[int]]:
        """A panel of the operand that is read in whole vectors stays in cache, while the other streams past it."""
        operands = [s.ref for s in self.stage.inner if s.ref is not None]
        wide = [ref for ref in operands if ref.strides[vector] != 0]
        kept = sorted(kept, key=lambda k: -sum(ref.strides[k] != 0 for ref in wide))
        if self.axes[vector].extent is ROWS:  # Outside the sums, spare lanes are masked once and not in every turn.
            return [vector, *(k for k in kept if k != vector)], [k for k in sums if k != vector]
        return kept, sorted(sums, key=lambda k: k == vector)

    def scattering_axis(self, vector: int | None) -> tuple[int, Lookup] | None:
        """The one axis that a scatter's index varies along. Iterations with different indices never meet."""
        scatters = [store for store in self.stage.stores() if store.clashing]
        for lookup in scatters[0].ref.lookups if len(scatters) == 1 and not self.stage.summed else ():
            along = [k for k in self.axes if lookup.source.strides[k] != 0]
            is_list = len(along) == 1 and lookup.source.strides[along[0]] == 1 and lookup.source.buffer is not POSITION
            if is_list and along != [vector]:
                return along[0], lookup
        return None

    def split_axis(self, kept: list[int], tile: dict[int, int], vector: int | None) -> int | None:
        """The outermost axis with enough tiles to share evenly, or else the one with the most."""
        safe = [k for k in kept if k not in self.clashing and self.axes[k].extent is not ROWS]
        units = {k: ceil(self.sizes[k] / tile.get(k, 1) / (self.stage.lanes if k == vector else 1)) for k in safe}
        best = max(safe, key=lambda k: (k != vector and units[k] >= 4, min(units[k], 32)), default=None)
        return best if best is not None and units[best] > 1 else None


def _looked_up(ref: Ref, axis: int) -> bool:
    return any(lookup.source.strides[axis] != 0 for lookup in ref.lookups)
