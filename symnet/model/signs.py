"""Data is held to the sign that its symbol assumes, since sympy may have simplified with it: |t| to t, say."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import sympy as sp

from symnet.ir import Node
from symnet.model.arrays import blocks
from symnet.model.exclusion import InvalidElements


@dataclass(frozen=True)
class Sign:
    """Zero always passes: people declare a time as positive, and measure from 0."""

    input: Node
    is_upward: bool

    def is_violated(self, array: np.ndarray) -> bool:
        return any(self._find_violations(block).any() for _, block in blocks(array))

    def describe_violations(self, array: np.ndarray) -> InvalidElements:
        side = "negative" if self.is_upward else "positive"
        problem = f"a {side} value, but its symbol was declared never to be {side}"
        return InvalidElements(self.input, np.asarray(self._find_violations(array)), problem, is_missing=False)

    def _find_violations(self, array: np.ndarray) -> np.ndarray:
        return array < 0 if self.is_upward else array > 0


def signs(inputs: Iterable[Node]) -> list[Sign]:
    symbols = {leaf: leaf.legacy_attr.symbol for leaf in inputs if isinstance(leaf.legacy_attr.symbol, sp.Symbol)}
    upward = [Sign(leaf, True) for leaf, symbol in symbols.items() if symbol.is_extended_nonnegative]
    return upward + [Sign(leaf, False) for leaf, symbol in symbols.items() if symbol.is_extended_nonpositive]
