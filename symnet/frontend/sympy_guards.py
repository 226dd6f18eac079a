"""Errors for the sympy algorithms that would give a wrong result for a Tensor without calling any hook of it.

Most guards run in a property that the algorithm reads, and find the algorithm's arguments in its stack frame. The
package depends on one minor version of sympy, and the tests cover each guard.
"""

import dis
import sys
import threading
from collections.abc import Iterable
from itertools import islice
from types import CodeType, FrameType
from typing import NoReturn

import sympy as sp

from symnet.errors import SymnetError
from symnet.frontend.source_locations import find_user_frame

_thread_state = threading.local()


def reject_variable(description: str) -> NoReturn:
    raise SymnetError(
        f"sympy cannot differentiate or integrate its own expression with respect to {description}, only a scalar "
        "Input, Param or symbol: use sn.grad or sn.jacobian, or lift the expression with sn.Tensor first"
    )


def reject_limit() -> NoReturn:
    """sympy assumes that an undefined function is continuous, and a Tensor may have a jump or a 0/0 at the point."""
    raise SymnetError(
        "sympy cannot take a limit or a series of a Tensor: compute it in plain symbols, and substitute Tensors "
        "afterwards"
    )


def guard_variable(description: str) -> None:
    """For `_diff_wrt` of an invalid variable. Raise if the user named it, but not if sympy only probes it."""
    if sys._getframe(2).f_code.co_qualname in ("Derivative.__new__", "_process_limits"):
        reject_variable(description)


def guard_derivative(symbols: Iterable[sp.Basic]) -> None:
    """For `free_symbols`. `sp.diff` gives 0 for a matrix, and for another variable with the name of one of these."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in ("free_symbols", "<genexpr>"):
        frame = frame.f_back
    if frame.f_code.co_qualname != "Derivative.__new__":
        return
    for variable, _ in frame.f_locals.get("variable_count", ()):
        if not variable.is_symbol or variable.is_Dummy:
            continue
        for symbol in symbols:
            if symbol == variable and symbol.is_Matrix:
                reject_variable(repr(symbol.name))
            if symbol != variable and symbol.name == variable.name and not symbol.is_Dummy:
                raise SymnetError(
                    f"the expression uses another variable named {symbol.name!r} than the one it is differentiated by"
                )


def record_comparison(frame: FrameType, result: bool) -> None:
    """Record that the user's `frame` compared sympy expressions with no Tensor in them, and got a Python bool."""
    if frame.f_code.co_code[frame.f_lasti] == dis.opmap["COMPARE_OP"]:  # Not a lookup in a dict or a list.
        _thread_state.comparison = (frame.f_code, frame.f_lasti, result)


def guard_python_bool(value: bool) -> None:
    """Raise if `value` is from the last recorded comparison, as in `sn.where(symbol == 0, a, b)`."""
    code, offset, result = getattr(_thread_state, "comparison", (None, 0, None))
    if result is not value or (frame := find_user_frame()).f_code is not code:
        return
    start, end = _get_source_span(code, frame.f_lasti)
    comparison_start, comparison_end = _get_source_span(code, offset)
    if start <= comparison_start and comparison_end <= end:
        del _thread_state.comparison
        raise SymnetError(
            f"== or != on plain sympy symbols compared the formulas, not their values, and gave {value}. For a "
            "condition, write sp.Eq(symbol, value) or sp.Ne. For a constant flag, assign it to a variable first"
        )


def _get_source_span(code: CodeType, offset: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the (line, column) of the start and the end of the expression that the instruction at `offset` ends."""
    line, end_line, column, end_column = next(islice(code.co_positions(), offset // 2, None))
    return (line or 0, column or 0), (end_line or 0, end_column or 0)


def guard_limit(call: sp.Basic) -> None:
    """For `args`, which `sp.limit` reads of every part of an expression before it evaluates parts at the point."""
    frame = sys._getframe(2)
    if frame.f_code.co_qualname == "Limit.doit.<locals>.set_signs" and call.has(frame.f_locals["z"]):
        reject_limit()
