"""A user's own `sympy.Function`: its definition gives the value, and its `fdiff`, if it has one, the slope."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy as sp
from sympy.core.function import ArgumentIndexError

from symnet.errors import SymnetError
from symnet.frontend.atom import to_sympy
from symnet.ir import Node, fn, ops

Lift = Callable[[Any], Node]


def _call(function: Any, args: Sequence[Node]) -> Any:
    return sp.Expr.__new__(function, *map(to_sympy, args))  # The call itself, whatever `eval` would make of it.


def defined_value(function: Any, lift: Lift, *args: Node) -> Node:
    call = _call(function, args)
    if hasattr(call, "definition"):
        return lift(call.definition(*call.args))
    for expanded in (call.doit(deep=False), sp.expand_func(call, deep=False)):  # sympy's own ways to define one.
        if not (isinstance(expanded, sp.Basic) and expanded.has(function)):
            return lift(expanded)
    raise SymnetError(
        f"cannot compile the function {function.__name__}, which has no definition: subclass sympy.Function and "
        "give it a method `definition` that returns its formula"
    )


def has_own_slope(function: Any) -> bool:
    return function.fdiff is not sp.Function.fdiff


def with_own_slope(function: Any, lift: Lift, lift_slope: Lift, *args: Node) -> Node:
    """An operand for which `fdiff` has no answer is differentiated through the definition."""
    slopes = {k: lift_slope(slope) for k in range(len(args)) if (slope := _slope(function, args, k)) is not None}
    value = defined_value(function, lift, *(fn.held(x) if k in slopes else x for k, x in enumerate(args)))
    for k, slope in slopes.items():
        value = fn.with_slope(value, args[k], slope)
    return value


def _slope(function: Any, args: Sequence[Node], k: int) -> sp.Expr | None:
    try:
        return (
            None if isinstance(args[k].op, ops.Const) else sp.sympify(_call(function, args).fdiff(k + 1), strict=True)
        )
    except ArgumentIndexError:
        return None
