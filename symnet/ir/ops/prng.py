"""Random numbers as a hash of key, draw, loop indices and element: there is no state for threads to share."""

from dataclasses import dataclass
from typing import Any

from symnet.ir.node import Node, fn, require
from symnet.ir.ops.leaves import Iota, RuntimeScalar
from symnet.ir.ops.movement import Reshape
from symnet.ir.shapes import Shape, count_elements
from symnet.ir.traits import Composite
from symnet.ir.types import TensorType

PRNG_KEY = RuntimeScalar("key", "int")()  # Fresh for each call or step. `lower` mixes the row in.
IS_TRAINING = RuntimeScalar("training", "bool")()  # True in `fit` only; replaced before lowering.


@dataclass(frozen=True)
class Uniform(Composite, mnemonic="uniform"):
    """A draw from (0, 1). Its operands are the key, and the counters of the loops that it is drawn in."""

    draw: Any  # Keeps two draws apart. `number_draws` makes it depend on the declaration alone.
    shape: Shape

    def infer_type(self, *operands: Node) -> TensorType:
        return TensorType(self.shape, "real")

    def verify(self, key: Node, *counters: Node) -> None:
        require(all(x.kind == "int" and not x.shape for x in (key, *counters)), "a draw's operands are not integers")

    def decompose(self, key: Node, *counters: Node) -> Node:
        key = fn.mix(key, self.draw)
        for counter in counters:
            key = fn.mix(key, counter)
        positions = Iota(count_elements(self.shape))()
        return fn.unit(fn.mix(key, positions if positions.shape == self.shape else Reshape(self.shape)(positions)))
