"""Aligned memory for kernels: a model's state, and the workspace of a call."""

from collections.abc import Sequence

import numpy as np
import psutil

from symnet.errors import SymnetError
from symnet.ir import Kind, Node
from symnet.lower.access import LINE, Buffer, Ref, layout
from symnet.lower.tiling import WIDEST_TILE
from symnet.runtime.threads import container_limit

ALIGNMENT = 64  # Bytes.
SLACK = WIDEST_TILE * LINE  # Words that a kernel may read past the last buffer.


def storage_type(kind: Kind, dtype: str) -> np.dtype:
    """Integers and truth values are as wide as reals, so that they fill the same lanes."""
    return np.dtype(dtype if kind == "real" else "int32" if dtype == "float32" else "int64")


def check_room(words: int, dtype: np.dtype | str, purpose: str) -> None:
    size = words * np.dtype(dtype).itemsize
    if size < 2**28:
        return
    limits = container_limit("memory.max") + container_limit("memory/memory.limit_in_bytes")
    if size > (total := min([psutil.virtual_memory().total, *limits])):
        raise SymnetError(
            f"{purpose} would take {size / 2**30:,.1f} GiB of memory, and this machine has {total / 2**30:.1f}"
        )


def aligned_zeros(words: int, dtype: np.dtype | str, purpose: str) -> np.ndarray:
    check_room(words, dtype, purpose)
    size = np.dtype(dtype).itemsize
    block = np.zeros(words + SLACK + ALIGNMENT // size, dtype)
    start = -block.ctypes.data % ALIGNMENT // size
    return block[start : start + words]


class Memory:
    """One block that holds `param` leaves, laid out as the kernels want them."""

    def __init__(self, leaves: Sequence[Node], dtype: str) -> None:
        self.places: dict[Node, tuple[int, tuple[int, ...]]] = {}
        end = 0
        for leaf in leaves:
            strides, words = layout(leaf.shape)
            self.places[leaf] = (end, strides)
            end += -(-words // LINE) * LINE
        self.flat = aligned_zeros(end, dtype, "the parameters")

    def __getitem__(self, leaf: Node) -> np.ndarray:
        start, strides = self.places[leaf]
        size = self.flat.itemsize
        return np.ndarray(leaf.shape, self.flat.dtype, self.flat, start * size, [s * size for s in strides[:-1]])

    def refs(self, number: int) -> dict[Node, Ref]:
        """For `lower`, where this is a program's memory of that number."""
        home = ("memory", number)
        return {leaf: Ref(Buffer(home, offset=start), 0, strides) for leaf, (start, strides) in self.places.items()}
