"""Anything that a user may write, as a node: Tensors, numbers, arrays, lists and plain sympy."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from numbers import Rational
from typing import Any

import numpy as np
import sympy as sp

from symnet.errors import ShapeError, SymnetError
from symnet.frontend import custom, matrices, shapes, variables
from symnet.frontend.atom import NodeSymbol, TensorCall, to_sympy
from symnet.frontend.broadcasting import check_broadcast
from symnet.frontend.scalar_reductions import ScalarMean, ScalarReduction, make_batch_error, reject_centering
from symnet.frontend.scalars import SCALARS
from symnet.frontend.sympy_guards import guard_python_bool
from symnet.ir import Node, build, fn, ops
from symnet.ir.constants import MAX_EPSILON

MOST_TERMS = 10_000  # Of a sympy Sum or Product, which is written out.
DEEPEST_SLOPE = 6  # Of an `fdiff` within an `fdiff` within ...

_ELEMENTWISE = (sp.Add, sp.Mul, sp.Pow, sp.core.function.Application, sp.core.relational.Relational)

Calls = dict[tuple, Node]  # Users' functions that have been lifted already.
Plan = tuple[Sequence[Any], Callable[..., Node]]  # The operands to lift first, and how to combine their nodes.


def lift(value: Any, depth: int = 0, calls: Calls | None = None) -> Node:
    """`depth` and `calls` matter only within a user's `fdiff`: see `_own_function`."""
    node = getattr(value, "node", value)
    if isinstance(node, Node):
        return node
    if isinstance(value, bool):
        guard_python_bool(value)
    if isinstance(value, bool | int | float):
        return build.const(value)
    if isinstance(value, sp.MatrixBase | sp.NDimArray):
        value = value.as_immutable()
    if isinstance(value, sp.Basic):
        return _import(value, depth, {} if calls is None else calls)
    if isinstance(value, Rational) and not isinstance(value, np.generic):
        return build.const(sp.Rational(value.numerator, value.denominator))
    if isinstance(value, list | tuple) and not _all_numbers(value):
        return shapes.stack([lift(item) for item in value])
    return _array(value)


def _all_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_all_numbers, value))
    return isinstance(value, int | float | np.generic | np.ndarray)


def _array(value: Any) -> Node:
    try:
        values = np.asarray(value)
    except ValueError:
        raise ShapeError("the rows of a constant array must have equal lengths") from None
    if values.dtype == object and values.ndim and values.size:
        elements = [lift(item) for item in values.flat]
        if any(element.shape for element in elements):
            raise SymnetError(
                "NumPy took a sympy function of a Tensor for a scalar: write sn.Tensor(expression) or sn.tanh(...) "
                "before combining it with an array"
            )
        return build.reshape(shapes.stack(elements), values.shape)
    if values.dtype.kind == "c":
        raise SymnetError("cannot compile a complex value: symnet computes with real numbers only")
    if values.dtype.kind not in "biuf" or np.ma.is_masked(value):
        raise SymnetError(f"expected a Tensor, a sympy expression, a number or an array of numbers, not {value!r:.80}")
    return build.array(values)


def _import(root: sp.Basic, depth: int, calls: Calls) -> Node:
    """Operands first, with no recursion. Keyed by identity, since sympy compares deep trees in exponential time."""
    done: dict[int, Node] = {}
    plans: dict[int, Plan] = {}  # These keep every operand alive, and so its id its own.
    pending = [root]
    while pending:
        expr = pending[-1]
        if id(expr) not in plans:
            plans[id(expr)] = _plan(expr, depth, calls)
            pending.extend(operand for operand in reversed(plans[id(expr)][0]) if id(operand) not in done)
            continue
        pending.pop()
        if id(expr) not in done:
            operands, combine = plans[id(expr)]
            nodes = [done[id(operand)] for operand in operands]
            _reject_ambiguity(expr, nodes)
            done[id(expr)] = _number(expr) if _is_number(expr, nodes) else combine(*nodes)
    return done[id(root)]


def _reject_ambiguity(expr: Any, operands: list[Node]) -> None:
    """Make the checks of a Tensor's operators, for those that sympy applied."""
    if isinstance(expr, TensorCall) or not isinstance(expr, _ELEMENTWISE):
        return
    check_broadcast(operands, is_scaling=isinstance(expr, sp.Mul))
    matrices.reject_matrix_function(expr)
    for arg, operand in zip(expr.args, operands):
        if isinstance(arg, ScalarMean) and not isinstance(expr, sp.Add | sp.Mul):
            raise make_batch_error(ScalarReduction("mean", operand))
        for factor in sp.Mul.make_args(arg) if isinstance(expr, sp.Add) else ():
            if isinstance(factor, ScalarMean):
                others = [other for other in operands if other is not operand]
                reject_centering(ScalarReduction("mean", lift(factor.args[1])), operand, others)


def _plan(expr: Any, depth: int, calls: Calls) -> Plan:
    head = type(expr)
    name = head.__name__ if _is_sympys(head) else ""
    if isinstance(expr, NodeSymbol):
        return (), lambda: expr.node
    if isinstance(expr, TensorCall):
        substitutions = expr.substitutions
        return [*substitutions, *substitutions.values()], partial(_at_point, expr.body.node)
    if isinstance(expr, ScalarMean | matrices.TensorMatrix):
        return expr.args[:1], lambda x: x
    if isinstance(expr, sp.Symbol):
        return (), partial(_symbol, expr)
    if name in ("BooleanTrue", "BooleanFalse"):
        return (), partial(build.const, expr)
    if isinstance(expr, sp.Expr) and not expr.args and expr.is_number:
        return (), partial(_number, expr)
    if name in SCALARS:
        return expr.args, SCALARS[name]
    if name in matrices.MATRICES:
        operands, combine = matrices.MATRICES[name]
        return operands(expr), partial(combine, expr)
    if name in _ARITHMETIC:
        return expr.args, partial(_ARITHMETIC[name], expr)
    if name == "Pow":
        return expr.args, power
    if name == "Piecewise":
        return [part for pair in expr.args for part in pair.args], _piecewise
    if name == "ElementwiseApplyFunction":
        return [expr.expr], lambda x: build.broadcast_to(lift(expr.function(to_sympy(x)), depth, calls), x.shape)
    if name in ("Sum", "Product"):
        return _terms(expr), partial(_fold, *((operator.add, 0) if name == "Sum" else (operator.mul, 1)))
    if name == "Derivative":
        by = [variable for variable, order in expr.variable_count for _ in range(order)]
        return [expr.expr, *by], lambda *nodes: reduce(variables.derivative, nodes)
    if name == "Subs":
        return [expr.expr, *expr.variables, *expr.point], _at_point
    if isinstance(expr, sp.Function) and not name:
        return expr.args, partial(_own_function, head, depth, calls)
    raise SymnetError(f"cannot compile {head.__name__}: it is not among the sympy functions that symnet supports")


def _own_function(function: Any, depth: int, calls: Calls, *args: Node) -> Node:
    """An `fdiff` may call its own function, whose `fdiff` calls it again: the definition ends that at some depth."""
    key = (function, depth, *args)
    if key not in calls:
        here, deeper = (partial(lift, depth=level, calls=calls) for level in (depth, depth + 1))
        if depth < DEEPEST_SLOPE and custom.has_own_slope(function):
            calls[key] = custom.with_own_slope(function, here, deeper, *args)
        else:
            calls[key] = custom.defined_value(function, here, *args)
    return calls[key]


def _is_sympys(head: type) -> bool:
    return (head.__module__ or "").startswith("sympy.") and not issubclass(head, sp.core.function.AppliedUndef)


def _symbol(symbol: sp.Symbol) -> Node:
    if symbol.is_extended_real is False:
        raise SymnetError(f"cannot compile the symbol {symbol.name!r}: it is declared not to be real")
    return build.placeholder(symbol, (), "int" if symbol.is_integer else "real")


def _is_number(expr: Any, operands: list[Node]) -> bool:
    """Whether it is a constant such as sqrt(2), which stays exact."""
    constant = bool(operands) and all(isinstance(node.op, ops.Const) for node in operands)
    return constant and _is_sympys(type(expr)) and isinstance(expr, sp.Expr) and expr.is_number


def _number(expr: sp.Expr) -> Node:
    if expr is sp.zoo:
        raise SymnetError("cannot compile zoo, sympy's complex infinity: the formula divides by 0 or takes log(0)")
    if not expr.is_Number and not expr.evalf().is_Number:
        raise SymnetError(f"cannot compile the complex value {expr}: symnet computes with real numbers only")
    return build.const(expr)


def _fold(combine: Callable[[Node, Node], Node], empty: int, *nodes: Node) -> Node:
    return reduce(combine, nodes) if nodes else build.const(empty)


def _sum(expr: Any, *terms: Node) -> Node:
    """sympy writes a - b as a + (-1)b. Its number, which it puts first, goes last: (x - y) + c cancels least."""
    signed = [_signed(arg, term) for arg, term in zip(expr.args, terms)]
    signed.sort(key=lambda pair: (isinstance(pair[1].op, ops.Const), pair[0], _is_epsilon(pair[1])))
    first = next((k for k, (negative, _) in enumerate(signed) if not negative), 0)
    negative, total = signed.pop(first)
    total = -total if negative else total
    for negative, term in signed:
        total = total - term if negative else total + term
    return total


def _is_epsilon(term: Node) -> bool:
    """Whether it is a small constant, which goes after another, as in pi - x + 1e-8."""
    return isinstance(term.op, ops.Const) and abs(float(term.legacy_attr)) < MAX_EPSILON


def _signed(arg: Any, term: Node) -> tuple[bool, Node]:
    """Whether a term is subtracted, and the term without that sign."""
    if isinstance(term.op, ops.Const) and term.legacy_attr.is_extended_negative:
        return True, build.const(-term.legacy_attr)
    if isinstance(arg, sp.Mul) and term.op is fn.neg:
        return True, term.args[0]
    return False, term


def _product(expr: Any, *factors: Node) -> Node:
    """sympy writes a / b as a b^-1, and -a as (-1)a."""
    number = sp.Mul(*(x.legacy_attr for x in factors if isinstance(x.op, ops.Const)))
    negative = bool(number.is_extended_negative)
    above, below = _fraction(-number if negative else number)
    for arg, x in zip(expr.args, factors):
        if not isinstance(x.op, ops.Const) and arg.is_Pow and x.legacy_attr == "div" and x.args[0] is build.const(1):
            below.append(x.args[1])
        elif not isinstance(x.op, ops.Const):
            above.append(x)
    result = _fold(operator.mul, 1, *above)
    result = result / reduce(operator.mul, below) if below else result
    return -result if negative else result


def _fraction(number: sp.Expr) -> tuple[list[Node], list[Node]]:
    """The factors above and below the line, so that x/3 stays a division."""
    if not number.is_Rational or max(number.p, number.q) > build.MAX_INT:
        return [build.const(number)], []
    return [build.const(number.p)] * (number.p != 1), [build.const(number.q)] * (number.q != 1)


def power(base: Node, exponent: Node) -> Node:
    """sympy's spellings of exp, sqrt and division get their own functions."""
    if base is build.const(sp.E):
        return fn.exp(exponent)
    if not isinstance(exponent.op, ops.Const) or not exponent.legacy_attr.is_Rational:
        return base**exponent
    size = abs(exponent.legacy_attr)
    result = base if size == 1 else fn.sqrt(base) if size == sp.S.Half else base**size
    return 1 / result if exponent.legacy_attr < 0 else result


_ARITHMETIC: dict[str, Callable[..., Node]] = {"Add": _sum, "MatAdd": _sum, "Mul": _product}


def _piecewise(*parts: Node) -> Node:
    """Values and conditions, in turn. As in sympy, it is NaN where no condition holds."""
    result = build.const(sp.nan)
    for value, condition in reversed(list(zip(parts[::2], parts[1::2]))):
        result = value if condition is build.const(True) else build.where(condition, value, result)
    return result


def _terms(expr: Any) -> list[sp.Expr]:
    """A Sum or Product, written out over its outermost index."""
    *inner, (index, low, high) = expr.limits
    if not (low.is_Integer and high.is_Integer and 0 <= high - low + 1 <= MOST_TERMS):
        raise SymnetError(
            f"cannot compile a {type(expr).__name__} from {low} to {high}: its bounds must be whole numbers at most "
            f"{MOST_TERMS:,} apart. Use sn.sum over sn.arange, or sn.scan"
        )
    body = expr.func(expr.function, *inner) if inner else expr.function
    return [body.subs(index, k) for k in range(low, high + 1)]


def _at_point(body: Node, *nodes: Node) -> Node:
    half = len(nodes) // 2
    return variables.replace(body, dict(zip(nodes[:half], nodes[half:]))) if nodes else body
