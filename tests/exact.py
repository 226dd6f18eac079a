"""Graphs and sympy formulas evaluated by mpmath, with as many digits as the caller sets."""

from functools import cache

import mpmath as mp
import numpy as np
import sympy as sp

from symnet.ir import FUNCTIONS
from symnet.ir.interpreter import Interpreter

_BY_HAND = {
    "and": lambda a, b: bool(a) and bool(b),
    "or": lambda a, b: bool(a) or bool(b),
    "not": lambda a: not a,
    "where": lambda condition, a, b: a if condition else b,
    "mod": lambda a, b: a - b * mp.floor(a / b),
}


@cache
def exact_function(name, arity):
    operands = sp.symbols(f"x:{arity}", real=True)
    return _BY_HAND.get(name) or sp.lambdify(operands, FUNCTIONS[name].formula(*operands), "mpmath")


class Exact(Interpreter):
    """The plain evaluator on arrays of mpmath's numbers, with each function computed from its formula."""

    def __init__(self):
        super().__init__(np, "float64", {})

    def convert(self, value, kind):
        return np.asarray(value, dtype={"real": object, "int": np.int64, "bool": bool}[kind])

    def visit_const(self, node):
        if node.kind != "real":
            return int(node.legacy_attr)
        return mp.mpf(float(node.legacy_attr) if abs(node.legacy_attr) == sp.oo else sp.N(node.legacy_attr, mp.mp.dps))

    def visit_map(self, node, *operands):
        function = exact_function(node.legacy_attr, len(operands))
        return np.frompyfunc(lambda *xs: function(*map(_number, xs)), len(operands), 1)(*operands)

    def visit_reduce(self, node, x):
        how, axes = node.legacy_attr
        if how == "logsumexp":
            return np.frompyfunc(mp.log, 1, 1)(np.sum(np.frompyfunc(mp.exp, 1, 1)(x), axis=axes))
        return getattr(np, how)(x, axis=axes)


def _number(value):
    return value if isinstance(value, mp.mpf | mp.mpc) else mp.mpf(float(value))


def exactly(node, values):
    evaluator = Exact()
    known = {leaf: evaluator.convert(np.frompyfunc(_number, 1, 1)(value), leaf.kind) for leaf, value in values.items()}
    return evaluator.run([node], known)[0]
