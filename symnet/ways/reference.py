"""The gradient in a higher precision than the model's, to judge the methods by."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import mpmath
import numpy as np
import sympy as sp

from symnet import autodiff
from symnet.ir import FUNCTIONS, Kind, Node, build, evaluate, legacy
from symnet.ir.interpreter import Array
from symnet.rewrite import stabilise
from symnet.ways.machine import Machine
from symnet.ways.meter import Meter, Stopped
from symnet.ways.problem import Problem, demands

DIGITS = 50
CAREFUL_DIGITS = 1000  # For one function far from 1, where its formula may cancel, as 1 - tanh² does.
MOST_FOR_MPMATH = 20_000  # Operations in the loss.
LONG_BITS = np.finfo(np.longdouble).nmant + 1

# NumPy has these in long double. The rest of the costly functions go through mpmath.
NATIVE = {"div", "pow", "sqrt", "hypot", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "sech2"}
NATIVE |= {"sigmoid", "sigmoid_slope", "softplus", "logistic_loss", "logistic_error", "xlogy", "xexpy", "norm_root"}


@dataclass(frozen=True)
class Reference:
    gradient: np.ndarray
    precision: str

    def error(self, gradient: np.ndarray) -> float:
        """The largest error, relative to the reference's largest element (or absolute, if that is 0)."""
        if not np.isfinite(gradient).all():
            return np.nan
        with mpmath.workdps(DIGITS):
            gaps = np.abs(self.gradient - (_to_mpf(gradient) if self.gradient.dtype == object else gradient))
            return float(np.max(gaps) / (np.max(np.abs(self.gradient)) or 1))


def reference(problem: Problem, meter: Meter) -> Reference:
    """It is stabilised first, since a few more bits would not survive the cancellation in a formula as written."""
    graphs = {
        group: autodiff.gradients(group.summed(*stabilise([group.example])), list(problem.params))[1]
        for group in problem.groups.values()
    }
    machine, precision = _arithmetic(problem)
    result: Any = 0
    with mpmath.workdps(DIGITS):
        for part in problem.parts:
            evaluator = machine(part.sizes, meter)
            shares = evaluator.run(graphs[part.group], problem.load(part, evaluator))
            result = result + np.concatenate([evaluator.convert(share, "real") for share in shares], axis=None)
        if not np.all(np.abs(result) < np.inf):
            raise Stopped("found no finite gradient at these parameters")
    return Reference(result, precision)


def _arithmetic(problem: Problem) -> tuple[Callable[..., Machine], str]:
    """The widest that is affordable."""
    if sum(demands(part.loss, part.sizes)[0] for part in problem.parts) + problem.count > MOST_FOR_MPMATH:
        if problem.dtype == "float32":
            return partial(Machine, "float64"), "float64 (53 bits, against float32's 24)"
        if LONG_BITS > 53:
            return LongDouble, f"long double ({LONG_BITS} bits, against float64's 53)"
    return Multiprecision, f"mpmath ({DIGITS} digits)"


def _to_mpf(x: Array) -> Array:
    """Exactly, from long double too, as the sum of two doubles."""
    x = np.asarray(x)
    if x.dtype == object:
        return x
    head = x.astype(np.float64)
    tail = np.subtract(x, head, where=np.isfinite(head), out=np.zeros_like(head))
    return np.asarray(np.frompyfunc(lambda a, b: mpmath.mpf(a) + b, 2, 1)(head, tail), object)


@cache
def _function(name: str, arity: int) -> Callable[..., Any]:
    """A function of the table on mpmath's numbers, by its formula."""
    symbols = sp.symbols(f"x:{arity}")
    formula = sp.lambdify(symbols, FUNCTIONS[name].formula(*symbols), "mpmath")
    leaves = [build.placeholder(symbol) for symbol in symbols]

    def at(*operands: Any) -> Any:
        xs = [mpmath.mpf(x) for x in operands]
        if all(mpmath.mag(x) < 1024 for x in xs):
            with suppress(ZeroDivisionError, ValueError, OverflowError):
                y = formula(*xs)
                if name not in ("div", "pow", "sqrt", "exp", "log") and not all(1e-8 < abs(v) < 30 for v in (y, *xs)):
                    with mpmath.workdps(CAREFUL_DIGITS):
                        y = formula(*xs)
                if mpmath.isfinite(y) and (not mpmath.im(y) or name == "loggamma"):
                    return mpmath.re(y)
        # The formula has no value here. The table's own, a limit such as sinc(0) or an infinity, is exact.
        return mpmath.mpf(float(evaluate([legacy.apply(name, *leaves)], dict(zip(leaves, map(float, xs))))[0]))

    return at


class Precise(Machine):
    """A machine that takes each function, unless it is `native`, from mpmath."""

    native: set[str] = set()

    def visit_map(self, node: Node, *operands: Array) -> Array:
        is_exact = node.kind != "real" or not (FUNCTIONS[node.legacy_attr].is_costly or node.legacy_attr == "div")
        if is_exact or node.legacy_attr in self.native:
            return super().visit_map(node, *operands)
        function = _function(node.legacy_attr, len(operands))

        def metered(*xs: Any) -> Any:
            self.meter.check()
            return function(*xs)

        return np.frompyfunc(metered, len(operands), 1)(*map(_to_mpf, operands))

    def visit_const(self, node: Node) -> Array:
        return (
            mpmath.mpf(node.legacy_attr.evalf(DIGITS))
            if node.kind == "real" and node.legacy_attr.is_finite
            else super().visit_const(node)
        )


class LongDouble(Precise):
    native = NATIVE

    def __init__(self, sizes: Mapping[sp.Symbol, int], meter: Meter) -> None:
        super().__init__("longdouble", sizes, meter)

    def convert(self, value: Any, kind: Kind) -> Array:
        value = np.asarray(value)
        if value.dtype == object:
            head = value.astype(np.float64)
            tail = np.where(np.isfinite(head), value - _to_mpf(head), 0).astype(np.float64)
            value = head.astype(np.longdouble) + tail
        return super().convert(value, kind)


class Multiprecision(Precise):
    def __init__(self, sizes: Mapping[sp.Symbol, int], meter: Meter) -> None:
        super().__init__("float64", sizes, meter)

    def convert(self, value: Any, kind: Kind) -> Array:
        return _to_mpf(value) if kind == "real" else super().convert(value, kind)

    def visit_reduce(self, node: Node, x: Array) -> Array:
        how, axes = node.legacy_attr
        if how != "logsumexp":
            return super().visit_reduce(node, x)
        exp, log = (np.frompyfunc(function, 1, 1) for function in (mpmath.exp, mpmath.log))
        return log(np.sum(exp(self.convert(x, "real")), axis=axes))  # mpmath's exponents do not overflow.
