"""Buffers, and references into them. Views, reshapes and affine gathers are new references, and cost nothing."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from symnet.ir import IndexMap, Kind, Shape, Size
from symnet.ir.shapes import count_elements, normalize_size

LINE = 16  # Words in a cache line, and in the widest vector, when a word is 4 bytes.
WORKSPACES = ("shared", "private", "sums")  # Of a call, of one thread, and of one part of a step.


@dataclass(eq=False)
class Buffer:
    """`words` words of memory, `offset` words after the start of its home.

    The homes in WORKSPACES are planned. Two others are no memory at all: a "literal" holds `number` everywhere, and
    a "position" holds each address itself. Any other is a pair (role, key), for an array that the runtime supplies.
    """

    home: Hashable
    words: Size = 0
    offset: Size = 0
    exact: bool = False  # It may end with its last element. All others may be read a few vectors past their end.
    number: float = 0


POSITION = Buffer("position")


class Lookup(NamedTuple):
    """A term index * stride of an address. The index is read from `source`, and checked against any `bound`."""

    source: Ref
    stride: Size
    bound: Size | None


@dataclass(frozen=True)
class Ref:
    """Element i is at offset + strides · i + lookups. The last axis is the example in a block: stride 0 if shared."""

    buffer: Buffer
    offset: Size
    strides: Shape
    lookups: tuple[Lookup, ...] = ()

    def parts(self) -> list[Ref]:
        return [self, *(lookup.source for lookup in self.lookups)]

    def aligned(self, axes: Sequence[int | None]) -> Ref:
        """The same elements over other axes: axis k was axis axes[k], or is a new one that they repeat along."""
        strides = tuple(0 if axis is None else self.strides[axis] for axis in axes)
        lookups = tuple(lookup._replace(source=lookup.source.aligned(axes)) for lookup in self.lookups)
        return Ref(self.buffer, self.offset, strides, lookups)

    def broadcast(self, shape: Shape, wider: Shape) -> Ref:
        kept = [k if extent != 1 else None for k, extent in enumerate(shape)]
        return self.aligned([*[None] * (len(wider) - len(shape)), *kept, -1])

    def viewed(self, index_map: IndexMap, rank: int) -> Ref:
        offset = self.offset + sum(start * stride for (start, _), stride in zip(index_map, self.strides))
        strides = (sum(c[k] * stride for (_, c), stride in zip(index_map, self.strides)) for k in range(rank))
        return Ref(self.buffer, normalize_size(offset), (*map(normalize_size, strides), self.strides[-1]))

    def shifted(self, words: Size) -> Ref:
        return replace(self, offset=normalize_size(self.offset + words))

    def row(self, k: Size) -> Ref:
        """Element k of the first axis."""
        return Ref(self.buffer, normalize_size(self.offset + k * self.strides[0]), self.strides[1:])

    def reshaped(self, shape: Shape, new: Shape) -> Ref | None:
        """None if the elements are not evenly spaced along the new axes."""
        runs: list[tuple[Size, Size]] = []  # The size and stride of each evenly spaced run of axes, innermost first.
        for extent, stride in zip(shape[::-1], self.strides[-2::-1]):
            if runs and stride == count_elements(runs[-1]):
                runs[-1] = (count_elements((runs[-1][0], extent)), runs[-1][1])
            elif extent != 1:
                runs.append((extent, stride))
        strides, covered = [self.strides[-1]], 1
        for extent in new[::-1]:
            if not runs and extent != 1:
                return None
            strides.append(count_elements((covered, runs[0][1])) if runs else 0)
            covered = count_elements((covered, extent))
            if runs and covered == runs[0][0]:
                runs, covered = runs[1:], 1
        return None if runs else Ref(self.buffer, self.offset, tuple(strides[::-1]))


def literal(number: float, kind: Kind) -> Ref:
    return Ref(Buffer("literal", number=float(number) if kind == "real" else int(number)), 0, (0,))


def layout(shape: Shape, block: int = 0, padded: bool = True) -> tuple[Shape, Size]:
    """The strides and the size of a row-major array, with the examples of a block innermost if there is a block."""
    strides, room = [1 if block else 0], block or 1
    for depth, extent in enumerate(shape[::-1]):
        if padded and not block and depth == 1 and isinstance(room, int) and room > LINE:
            room = pitch(room)
        strides.append(room)
        room = count_elements((room, extent))
    return tuple(strides[::-1]), room


def pitch(words: Size) -> Size:
    """Room for a row: whole cache lines, and not a multiple of 16 lines, which would crowd into a few cache sets."""
    if not isinstance(words, int):
        return words
    words = -(-words // LINE) * LINE
    return words + LINE if words % (16 * LINE) == 0 else words
