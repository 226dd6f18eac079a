"""sympy's scalar functions, by the name of their class, in terms of the graph's."""

from collections.abc import Callable
from functools import partial, reduce

import sympy as sp

from symnet.errors import SymnetError
from symnet.ir import Node, ops
from symnet.ir.build import broadcast_to, const, where
from symnet.ir.functions.standard import HIGHEST_POLYGAMMA
from symnet.ir.legacy import apply


def _row(name: str) -> Callable[..., Node]:
    return partial(apply, name)


def _chain(name: str) -> Callable[..., Node]:
    return lambda *operands: reduce(_row(name), operands)


def _extremum(name: str, *operands: Node) -> Node:
    """Nested in pairs, a tie of three would share as ¼, ¼ and ½."""
    if len(operands) < 3 or all(x.kind != "real" or isinstance(x.op, ops.Const) for x in operands):
        return reduce(_row(name), operands)
    best = result = reduce(_row(name), [x if isinstance(x.op, ops.Const) else apply("held", x) for x in operands])
    wins = [x >= best if name == "max" else x <= best for x in operands]
    share = 1 / reduce(_row("add"), wins)
    for x, win in zip(operands, wins):
        result = result if isinstance(x.op, ops.Const) else apply("with_slope", result, where(win, x, 0), share)
    return result


def _inverse_of(name: str) -> Callable[..., Node]:
    return lambda x: 1 / apply(name, x)


def _of_inverse(name: str) -> Callable[..., Node]:
    return lambda x: apply(name, 1 / x)


def _zero(x: Node, *_: Node) -> Node:
    return broadcast_to(const(0), x.shape)


def _heaviside(x: Node, at_zero: Node) -> Node:
    return where(x > 0, 1, where(x < 0, 0, at_zero))


def _polygamma(order: Node, x: Node) -> Node:
    if not isinstance(order.op, ops.Const) or order.kind != "int" or not 0 <= order.legacy_attr <= HIGHEST_POLYGAMMA:
        raise SymnetError(f"the order of polygamma must be a constant whole number, from 0 to {HIGHEST_POLYGAMMA}")
    return apply("polygamma", order, x)


_SAME_NAME = (
    "exp expm1 log1p hypot logaddexp sign floor sin cos tan sinc asin acos atan atan2 sinh cosh tanh asinh acosh "
    "atanh erf erfc gamma loggamma"
)

SCALARS: dict[str, Callable[..., Node]] = {
    **{name: _row(name) for name in _SAME_NAME.split()},
    # Steps and kinks
    "Abs": _row("abs"),
    "Max": partial(_extremum, "max"),
    "Min": partial(_extremum, "min"),
    "Mod": _row("mod"),
    "ceiling": _row("ceil"),
    "frac": lambda x: x - apply("floor", x),
    "Heaviside": _heaviside,
    "DiracDelta": _zero,
    "KroneckerDelta": lambda i, j: where(apply("eq", i, j), 1, 0),
    # Powers and logarithms
    "log": lambda x, base=None: apply("log", x) if base is None else apply("log", x) / apply("log", base),
    "log2": lambda x: apply("log", x) / sp.log(2),
    "log10": lambda x: apply("log", x) / sp.log(10),
    "exp2": lambda x: apply("pow", 2, x),
    # Circular and hyperbolic
    "sec": _inverse_of("cos"),
    "csc": _inverse_of("sin"),
    "cot": _inverse_of("tan"),
    "sech": lambda x: 2 * apply("exp", -apply("logaddexp", x, -x)),  # 1/cosh has the slope inf/inf in its tails.
    "csch": lambda x: 2 * apply("exp", -apply("logaddexp", x, -x)) / apply("tanh", x),
    "coth": _inverse_of("tanh"),
    "asec": _of_inverse("acos"),
    "acsc": _of_inverse("asin"),
    "acot": lambda x: where(x < 0, -apply("atan2", 1, -x), apply("atan2", 1, x)),
    "asech": _of_inverse("acosh"),
    "acsch": _of_inverse("asinh"),
    "acoth": _of_inverse("atanh"),
    # Gamma and its family
    "factorial": lambda x: apply("gamma", x + 1),
    "beta": _row("beta"),
    "binomial": _row("binomial"),
    "RisingFactorial": _row("rising_factorial"),
    "FallingFactorial": _row("falling_factorial"),
    "polygamma": _polygamma,
    "erf2": lambda x, y: apply("erf", y) - apply("erf", x),
    # What sympy leaves standing when it does not know that a symbol is real
    "re": lambda x: x,
    "conjugate": lambda x: x,
    "im": _zero,
    "arg": lambda x: where(x < 0, sp.pi, 0),
    "UnevaluatedExpr": lambda x: x,
    # Logic
    "StrictLessThan": _row("lt"),
    "LessThan": _row("le"),
    "StrictGreaterThan": lambda x, y: x > y,
    "GreaterThan": lambda x, y: x >= y,
    "Equality": _row("eq"),
    "Unequality": _row("ne"),
    "And": _chain("and"),
    "Or": _chain("or"),
    "Not": _row("not"),
    "Xor": _chain("ne"),
    "Implies": lambda p, q: apply("or", apply("not", p), q),
    "Equivalent": lambda p, *others: reduce(_row("and"), [apply("eq", p, q) for q in others]),
    "ITE": where,
}
