"""The plain evaluator on NumPy alone, metered, and with NumPy's own indexing in place of the portable kind."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import sympy as sp

from symnet.errors import IndexRangeError
from symnet.ir import FUNCTIONS, IndexMap, Node, ops
from symnet.ir.interpreter import Array, Interpreter, get_max_identity
from symnet.ir.shapes import resolve_size
from symnet.ways.meter import Meter, operations


class Machine(Interpreter):
    def __init__(self, dtype: str, sizes: Mapping[sp.Symbol, int], meter: Meter) -> None:
        super().__init__(np, dtype, sizes)
        self.meter = meter
        self.shape = cache(self.shape)  # type: ignore[method-assign]
        self.admit = cache(self._admit)

    def _admit(self, node: Node) -> int:
        """Refuse a node that would reach outside an array, and return the operations of any other."""
        if isinstance(node.op, ops.View | ops.ViewTranspose):
            domain, target = (node, node.args[0]) if isinstance(node.op, ops.View) else (node.args[0], node)
            self._check_map(node.legacy_attr, self.shape(domain), self.shape(target))
        is_spelled_out = isinstance(node.op, ops.Elementwise) and FUNCTIONS[node.legacy_attr].definition is not None
        return 0 if is_spelled_out else operations(node, self.shape)

    def _check_map(self, index_map: IndexMap, domain: tuple[int, ...], target: tuple[int, ...]) -> None:
        for (offset, steps), bound in zip(index_map, target) if all(domain) else ():
            for pick in (min, max):
                index = resolve_size(offset, self.sizes) + sum(
                    pick(0, step * (n - 1)) for step, n in zip(steps, domain)
                )
                if not 0 <= index < bound:
                    raise IndexRangeError(f"index {index} is out of range for an axis of size {bound}")

    def compute(self, node: Node, operands: Sequence[Array]) -> Array:
        self.meter.check()
        self.meter.operations += self.admit(node)
        return super().compute(node, operands)

    def visit_view(self, node: Node, x: Array) -> Array:
        shape = self.shape(node)
        if x.dtype == object or 0 in shape:
            return super().visit_view(node, x)
        corner = x[(*(slice(resolve_size(offset, self.sizes), None) for offset, _ in node.legacy_attr), ...)]
        strides = [
            sum(steps[k] * stride for (_, steps), stride in zip(node.legacy_attr, x.strides)) for k in range(len(shape))
        ]
        return np.lib.stride_tricks.as_strided(corner, shape, strides, writeable=False)

    def visit_gather(self, node: Node, x: Array, *indices: Array) -> Array:
        self.checked(indices, x.shape)
        return x[(*(self.convert(index, "int") for index in indices), ...)]

    def collect(self, node: Node, how: str, x: Array, positions: Array, count: int) -> Array:
        result = self.convert(
            np.full((count, x.shape[1]), 0 if how == "sum" else get_max_identity(node.kind, 64)), node.kind
        )
        (np.add if how == "sum" else np.maximum).at(result, positions, self.convert(x, node.kind))
        return self.visit_reshape(node, result)
