"""The scalar functions that a map may apply, one row each. Readers know those here by name."""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy as sp

from symnet.ir import ops
from symnet.ir.functions.gamma import compute_gamma
from symnet.ir.functions.stable import ERF_SCALE, lowered
from symnet.ir.functions.table import HALF, POSITIVE, UNIT, f, special, standard
from symnet.ir.node import Node, require
from symnet.ir.ops import Elementwise

HIGHEST_POLYGAMMA = 170  # n! overflows beyond it.


def _cheap(formula: Callable[..., Any], slopes: Any, name: str, result: Any = "number") -> Elementwise:
    return Elementwise(formula, slopes, standard(name), result=result, is_costly=False)


def _larger(x: Node, y: Node) -> Node:
    """The share of max(x, y) that x has. A tie shares equally."""
    return f("where", x > y, 1, f("where", x < y, 0, HALF))


def _logistic(x: Any) -> Any:
    return 1 / (1 + sp.exp(-x))


def _normal_cdf(x: Any) -> Any:
    return (1 + sp.erf(x / sp.sqrt(2))) / 2


def _normal_pdf(x: Any) -> Any:
    return sp.exp(-(x**2) / 2) / sp.sqrt(2 * sp.pi)


def _check_polygamma(order: Node, x: Node) -> None:
    is_valid = isinstance(order.op, ops.Const) and order.kind == "int" and 0 <= order.op.value <= HIGHEST_POLYGAMMA
    require(is_valid, f"the order of polygamma is not a constant from 0 to {HIGHEST_POLYGAMMA}")


def mix(key: Any, number: Any) -> Any:
    """Hash two integers to 31 bits. It works alike on arrays and on vector registers, of 32 or 64 bits."""
    bits = 0x7FFFFFFF
    h = (key ^ (number * 0x1E3779B1 + 0x3C6EF372)) & bits
    h = ((h ^ (h >> 16)) * 0x7FEB352D) & bits
    h = ((h ^ (h >> 15)) * 0x046CA68B + key) & bits
    h = ((h ^ (h >> 15)) * 0x2C1B3C6D) & bits
    return h ^ (h >> 16)


STANDARD_FUNCTIONS: dict[str, Elementwise] = {
    # Arithmetic
    "add": _cheap(operator.add, lambda x, y: (1, 1), "add"),
    "sub": _cheap(operator.sub, lambda x, y: (1, -1), "subtract"),
    "mul": _cheap(operator.mul, lambda x, y: (y, x), "multiply"),
    "div": _cheap(operator.truediv, lambda x, y: (1 / y, -(x / y) / y), "divide", "real"),
    "neg": _cheap(operator.neg, lambda x: (-1,), "negative"),
    "abs": _cheap(sp.Abs, lambda x: (f("sign", x),), "abs"),
    "max": _cheap(sp.Max, lambda x, y: (_larger(x, y), _larger(y, x)), "maximum"),
    "min": _cheap(sp.Min, lambda x, y: (_larger(y, x), _larger(x, y)), "minimum"),
    "sign": _cheap(sp.sign, None, "sign"),
    "floor": _cheap(sp.floor, None, "floor"),
    "ceil": _cheap(sp.ceiling, None, "ceil"),
    "mod": Elementwise(sp.Mod, lambda x, y: (1, -f("floordiv", x, y)), standard("remainder"), result="number"),
    # Powers and logarithms
    "pow": Elementwise(
        operator.pow,
        lambda x, y: (y * x ** lowered(y, x), f("xlogy", x**y, x)),
        standard("pow"),
        domain=(POSITIVE,),
    ),
    "sqrt": Elementwise(sp.sqrt, lambda x: (HALF / f("sqrt", x),), standard("sqrt"), domain=(POSITIVE,)),
    "exp": Elementwise(sp.exp, lambda x: (f("exp", x),), standard("exp")),
    "log": Elementwise(sp.log, lambda x: (1 / x,), standard("log"), domain=(POSITIVE,)),
    # Sigmoids
    "sigmoid": Elementwise(_logistic, lambda x: (f("sigmoid_slope", x),), special("expit")),
    "softplus": Elementwise(
        lambda x: sp.log(1 + sp.exp(x)), lambda x: (f("sigmoid", x),), lambda xp, x: xp.logaddexp(xp.zeros_like(x), x)
    ),
    "tanh": Elementwise(sp.tanh, lambda x: (f("sech2", x),), standard("tanh")),
    "erf": Elementwise(sp.erf, lambda x: (f("exp", -(x**2)) * ERF_SCALE,), special("erf")),
    "erfc": Elementwise(sp.erfc, lambda x: (f("exp", -(x**2)) * -ERF_SCALE,), special("erfc")),
    "normal_cdf": Elementwise(  # By erfc, because PyTorch's ndtr is 0 in the left tail.
        _normal_cdf, lambda x: (f("normal_pdf", x),), lambda xp, x: special("erfc")(xp, x * -math.sqrt(0.5)) / 2
    ),
    "normal_pdf": Elementwise(
        _normal_pdf, lambda x: (-x * f("normal_pdf", x),), lambda xp, x: xp.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    ),
    # Circular and hyperbolic
    "sin": Elementwise(sp.sin, lambda x: (f("cos", x),), standard("sin")),
    "cos": Elementwise(sp.cos, lambda x: (-f("sin", x),), standard("cos")),
    "tan": Elementwise(sp.tan, lambda x: (1 + f("tan", x) ** 2,), standard("tan")),
    "asin": Elementwise(sp.asin, lambda x: (1 / f("sqrt", (1 - x) * (1 + x)),), standard("asin"), domain=(UNIT,)),
    "acos": Elementwise(sp.acos, lambda x: (-1 / f("sqrt", (1 - x) * (1 + x)),), standard("acos"), domain=(UNIT,)),
    "atan": Elementwise(sp.atan, lambda x: (1 / (1 + x**2),), standard("atan")),
    "atan2": Elementwise(
        sp.atan2,
        lambda y, x: tuple(f("xdivy", f("xdivy", v, f("hypot", x, y)), f("hypot", x, y)) for v in (x, -y)),
        standard("atan2"),
    ),
    "sinh": Elementwise(sp.sinh, lambda x: (f("cosh", x),), standard("sinh")),
    "cosh": Elementwise(sp.cosh, lambda x: (f("sinh", x),), standard("cosh")),
    "asinh": Elementwise(sp.asinh, lambda x: (1 / f("hypot", x, 1),), standard("asinh")),
    "acosh": Elementwise(
        sp.acosh, lambda x: (1 / (f("sqrt", x - 1) * f("sqrt", x + 1)),), standard("acosh"), domain=((1.05, 6),)
    ),
    "atanh": Elementwise(sp.atanh, lambda x: (1 / ((1 - x) * (1 + x)),), standard("atanh"), domain=(UNIT,)),
    # Gamma. Below 0, where sympy's loggamma is complex, this one is log|Γ|. polygamma's order is a whole constant.
    "gamma": Elementwise(
        sp.gamma,
        lambda x: (f("gamma", x) * f("polygamma", 0, x),),
        definition=compute_gamma,
    ),
    "loggamma": Elementwise(sp.loggamma, lambda x: (f("polygamma", 0, x),), special("gammaln"), domain=(POSITIVE,)),
    "polygamma": Elementwise(
        sp.polygamma,
        lambda n, x: (0, f("polygamma", n.legacy_attr + 1, x)),
        lambda xp, n, x: special("polygamma")(xp, int(n), x),
        domain=((1, 1), POSITIVE),
        check_operands=_check_polygamma,
    ),
    # Logic
    "lt": _cheap(sp.Lt, None, "less", "bool"),
    "le": _cheap(sp.Le, None, "less_equal", "bool"),
    "eq": _cheap(sp.Eq, None, "equal", "bool"),
    "ne": _cheap(sp.Ne, None, "not_equal", "bool"),
    "and": _cheap(sp.And, None, "logical_and", "bool"),
    "or": _cheap(sp.Or, None, "logical_or", "bool"),
    "not": _cheap(sp.Not, None, "logical_not", "bool"),
    "where": _cheap(
        lambda c, x, y: sp.Piecewise((x, c), (y, True)),
        lambda c, x, y: (0, f("where", c, 1, 0), f("where", c, 0, 1)),
        "where",
        "same",
    ),
    # Conversions and noise
    "int": Elementwise(sp.floor, None, standard("floor"), result="int", is_costly=False),
    "stop_gradient": Elementwise(lambda x: x, None, definition=lambda x: x, result="same", is_costly=False),
    "mix": Elementwise(sp.Function("mix"), None, lambda xp, key, number: mix(key, number), result="int"),
    "unit": Elementwise(
        lambda h: sp.Function("unit")(h),
        None,
        lambda xp, h: (xp.astype(h >> 8, xp.float32) + 0.5) / 2**23,
        is_costly=False,
    ),
}
