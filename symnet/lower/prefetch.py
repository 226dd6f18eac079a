"""What a stage should fetch ahead, so that memory far away, or held by another core, arrives while it computes."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, prod

from symnet.lower.access import LINE, Ref
from symnet.lower.plan import PARTS, Prefetch, Stage, Target, Value, written
from symnet.lower.tiling import CACHE, nominal

WORTH_PREFETCHING = 2000  # Cycles. What a smaller stage reads is in cache, or is too little to matter.
AHEAD = 16 * LINE  # Words, in a stage that does little but read them.


def prefetches(stage: Stage, block: int, target: Target, in_scan: bool) -> Iterator[Prefetch]:
    if stage.cycles < WORTH_PREFETCHING or not stage.summed:
        return
    sizes, changed = {axis.source: nominal(axis.extent, block) for axis in stage.loops + stage.sums}, written(stage)
    for statement in stage.statements():
        ref = statement.ref
        if ref is None or ref.lookups or ref.buffer.home in ("literal", "position"):
            continue
        words = prod(size for k, size in sizes.items() if ref.strides[k] != 0)
        is_far = words * target.word >= CACHE
        if stage.vector is None:
            if PARTS in stage.domain and isinstance(statement, Value) and words > AHEAD:  # Other cores wrote the parts.
                yield Prefetch(ref.shifted(AHEAD), statement in stage.inner, ref.buffer in changed)
        elif statement in stage.outer:
            # Other cores hold copies of weights and of partial sums, which they must give up.
            is_contended = ref.buffer in changed and ref.buffer.home != "private"
            if (isinstance(statement, Value) or statement.combine) and (is_far or is_contended):
                yield Prefetch(ref, False, ref.buffer in changed)
        elif stage.sums and ref.strides[stage.vector] == 0:  # The operand that is read one element at a time.
            step = nominal(ref.strides[stage.sums[-1].source])
            is_weight = isinstance(ref.buffer.home, tuple) and ref.buffer.home[0] == "memory"
            if step > 4 * LINE and is_far:  # It is read down its columns.
                words = prod(axis.tile for axis in stage.loops if ref.strides[axis.source] == 1)
                line = 64 // target.word
                yield from (Prefetch(ref.shifted(2 * LINE + k), True, False) for k in range(0, words, line))
            elif step == 1 and is_weight and not in_scan:  # Other cores have just updated it.
                yield from _later_rows(stage, ref)


def _later_rows(stage: Stage, ref: Ref) -> Iterator[Prefetch]:
    """A tile's rows of a matrix lie together. While it is summed, sweep over those of the tile after next."""
    if len(stage.sums) == 1 and len(stage.loops) == 2 and ref.strides[(rows := stage.loops[1]).source] != 0:
        (turn,), words = stage.sums, rows.tile * ref.strides[rows.source]
        pace = ceil(nominal(words) / max(nominal(turn.extent), 1))
        strides = [pace if k == turn.source else stride for k, stride in enumerate(ref.strides)]
        yield Prefetch(replace(ref, strides=tuple(strides)).shifted(2 * words), True, False)
