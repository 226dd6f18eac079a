"""`==` and `!=` on sympy expressions, which compare formulas and give Python's True or False.

sympy has no hook for `sp.floor(t) == 0`, so this module wraps the two methods of `Basic`. The truth value of a
comparison never changes, and neither does any result that sympy's or symnet's own code gets.
"""

import sys
from collections.abc import Callable
from functools import cached_property, wraps
from numbers import Number
from typing import Any

import numpy as np
import sympy as sp
from sympy.logic.boolalg import Boolean

from symnet.frontend.atom import contains_tensor
from symnet.frontend.source_locations import LIBRARIES
from symnet.frontend.sympy_guards import record_comparison
from symnet.frontend.tensor import Condition, Tensor
from symnet.ir import Node

_OPERAND_TYPES = (sp.Expr, Boolean, Number, np.ndarray, np.generic, list)
_LIBRARY_PREFIXES = tuple(f"{package}." for package in LIBRARIES)


class Comparison(Condition):
    """An elementwise condition. Its truth value is sympy's comparison of the formulas, which `in` and `dict` need."""

    _operands: tuple[str, Any, Any]
    _truth_value: bool

    def __new__(cls, name: str, left: Any, right: Any, truth_value: bool) -> Comparison:
        comparison = Boolean.__new__(cls)
        comparison._operands = (name, left, right)
        comparison._truth_value = truth_value
        return comparison

    @cached_property
    def node(self) -> Node:  # type: ignore[override]
        """Built on demand, since formulas that cannot be compiled can still be compared."""
        name, left, right = self._operands
        return (Tensor(left) == right if name == "eq" else Tensor(left) != right).node

    @classmethod
    def _wrap(cls, node: Node) -> Any:
        return Condition._wrap(node)

    def __bool__(self) -> bool:
        return self._truth_value

    def __repr__(self) -> str:
        return f"Comparison(formulas: {self._truth_value})"


def _wrap_comparison(name: str, compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @wraps(compare)
    def compare_values(left: Any, right: Any) -> Any:
        caller = sys._getframe().f_back
        if caller is None or caller.f_globals.get("__name__", "").startswith(_LIBRARY_PREFIXES):  # A hot path.
            return compare(left, right)
        if isinstance(right, Tensor):
            return NotImplemented  # Python then calls the Tensor's method.
        result = compare(left, right)
        if isinstance(left, _OPERAND_TYPES) and isinstance(right, _OPERAND_TYPES):
            truth_value = result is True
            if contains_tensor(left) or contains_tensor(right):
                return Comparison(name, left, right, truth_value)
            record_comparison(caller, truth_value)
        return result

    return compare_values


sp.Basic.__eq__ = _wrap_comparison("eq", sp.Basic.__eq__)
sp.Basic.__ne__ = _wrap_comparison("ne", sp.Basic.__ne__)
