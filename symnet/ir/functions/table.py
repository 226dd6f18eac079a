"""Helpers for writing the rows of the function tables."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import sympy as sp

from symnet.ir.node import Node
from symnet.ir.ops.elementwise import FUNCTIONS

HALF = sp.Rational(1, 2)
ANY, POSITIVE, UNIT = (-4, 4), (0.05, 6), (-0.95, 0.95)


def f(name: str, *operands: Any) -> Any:
    """Apply the function `name`: as a node if an operand is one, and otherwise as its formula in sympy."""
    function = FUNCTIONS[name]
    return function(*operands) if any(isinstance(x, Node) for x in operands) else function.formula(*operands)


def standard(name: str) -> Callable[..., Any]:
    return lambda xp, *operands: getattr(xp, name)(*operands)


def special(name: str) -> Callable[..., Any]:
    """The array API has no special functions, but each library has a module that copies SciPy's names."""
    homes = {"torch": "torch.special", "jax": "jax.scipy.special"}

    def call(xp: Any, *operands: Any) -> Any:
        library = xp.__name__.removeprefix("array_api_compat.").split(".")[0]
        return getattr(import_module(homes.get(library, "scipy.special")), name)(*operands)

    return call
