"""Rules that tidy: constants, identities, signs, like terms and conditions. They leave names standing."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from itertools import combinations

import numpy as np
import sympy as sp

from symnet.ir import FUNCTIONS, Node, build, legacy, ops
from symnet.rewrite.fingerprint import fingerprint, fraction, quotient
from symnet.rewrite.parts import (
    ONE,
    ZERO,
    Part,
    factors,
    leaves,
    number,
    plus,
    terms,
    times,
    without_factors,
    without_terms,
)
from symnet.rewrite.peek import core, head, memoised, opened
from symnet.rewrite.rule import DEFINED, FINITE, Rule, f, identity, p, procedure, x, y, z

HALF, TRUE, FALSE = build.const(sp.Rational(1, 2)), build.const(True), build.const(False)
NOT, AND, OR = (partial(legacy.apply, name) for name in ("not", "and", "or"))

# sympy rounds these once. The formula of a function such as softplus would round, and cancel, on the way.
_ROUNDED_ONCE = {"add", "sub", "mul", "div", "neg", "abs", "max", "min", "sign", "floor", "ceil", "int", "real"}
_ROUNDED_ONCE |= {"pow", "sqrt", "exp", "log", "sin", "cos", "stop_gradient"}

tidy = partial(identity, deep=False)


@procedure(list(FUNCTIONS), f.sqrt(8) / 2 * x, build.const(sp.sqrt(2)) * x)
def fold_constants(node: Node) -> Node | None:
    for arg in node.args:
        if not isinstance(arg.op, ops.Const):
            return None
    function, values = FUNCTIONS[node.legacy_attr], [arg.legacy_attr for arg in node.args]
    if function.result == "bool" and function.array_function:
        return build.const(bool(function.array_function(np, *map(float, values))))
    if node.legacy_attr == "pow" and abs(float(values[1])) > 1024:  # An exact 10**10**10 would fill the memory.
        return None
    if any(map(_is_vast, values)):
        return None
    if node.legacy_attr not in _ROUNDED_ONCE and any(value != 0 for value in values):
        return None
    result = sp.sympify(function.formula(*values))
    real = result.is_Rational or result.is_Float or result.is_extended_real
    return build.const(result) if real and (node.legacy_attr in _ROUNDED_ONCE or result.is_Rational) else None


def _is_vast(value: sp.Expr) -> bool:
    """Whether it has so many digits that exact arithmetic on it, squaring it again and again say, might never end."""
    if value.is_Rational:
        return max(value.p.bit_length(), value.q.bit_length()) > 2**13
    if value.is_Float:
        return abs(value._mpf_[2]) > 2**13
    return bool(value.args) and (any(map(_is_vast, value.args)) or math.isinf(float(value)))


@procedure(["mul", "div", "neg"], 2 * x * (y / 6), build.const(sp.Rational(1, 3)) * (x * y))
def collect_constants(node: Node) -> Node | None:
    """Not out of powers, which may be shared, and not into a number that float32 cannot hold."""
    parts = factors(node, False)
    powers = [part for part in parts if head(part.node) in ("pow", "sqrt")]
    found = [part for part in parts if isinstance(part.node.op, ops.Const) and not any(map(part.overlaps, powers))]
    if len(found) < 2:
        return None
    total = sp.Mul(*(part.node.legacy_attr**part.weight for part in found))
    if not total.is_finite or not 1e-30 < abs(float(total)) < 1e30:
        return None
    return build.const(total) * without_factors(node, found)


@memoised
def _coefficient(term: Node) -> tuple[Fraction, list[Part], int]:
    """A term's numerical coefficient, the factors that make it up, and the fingerprint of the rest."""
    value, found = Fraction(1), []
    for part in factors(term, False):
        if part.weight in (1, -1) and (ratio := fraction(part.node)):
            value *= ratio**part.weight
            found.append(part)
    rest = fingerprint(term)
    return value, found, quotient(rest * value.denominator, value.numerator) if found else rest


@procedure(["add", "sub"], x * y + z + 2 * (x * y), z + 3 * (x * y), FINITE)
def collect_terms(node: Node) -> Node | None:
    """Terms leave a difference only to vanish: (x - y) + (x - z) is accurate where 2x - y - z is not."""
    parts = terms(node, False)[1:]
    groups: dict[int, list[Part]] = {}
    for part in parts:
        groups.setdefault(_coefficient(part.node)[2], []).append(part)
    for a, b in (pair for group in groups.values() for pair in combinations(group, 2)):
        if a.overlaps(b):
            continue
        total = a.weight * _coefficient(a.node)[0] + b.weight * _coefficient(b.node)[0]
        if total == 0:
            return without_terms(node, [a, b])
        movable = len(a.path) == len(b.path) == 1 or all(part.weight > 0 for part in parts)
        if movable and (not isinstance(a.node.op, ops.Const) or a.node.kind == b.node.kind == "int"):
            rest = without_factors(a.node, _coefficient(a.node)[1])
            return plus(without_terms(node, [a, b]), times(number(abs(total)), rest), 1 if total > 0 else -1)
    return None


@procedure(["mul", "div"], x * y * f.sqrt(x) / y, x ** sp.Rational(3, 2), DEFINED)
def collect_factors(node: Node) -> Node | None:
    """Only where that removes a 0/0 or a 0·∞ from the value or the slope: x/y/y is finite where y² overflows."""
    groups: dict[int, list[Part]] = {}
    for part in leaves(factors(node)):
        if not isinstance(core(part.node).op, ops.Const):
            groups.setdefault(fingerprint(opened(part.node)), []).append(part)
    for a, b in (pair for group in groups.values() for pair in combinations(group, 2)):
        if a.weight * b.weight < 0 or (a.weight > 0 and math.lcm(a.weight.denominator, b.weight.denominator) > 1):
            return times(without_factors(node, [a, b]), a.node, a.weight + b.weight)
    return None


@procedure(["neg"], -(x - y), y - x)
def negate_difference(node: Node) -> Node | None:
    """Not u - logsumexp(u), which is computed accurately only as a whole."""
    (inner,) = node.args
    if head(inner) != "sub" or head(core(inner.args[1])) == "logsumexp":
        return None
    return inner.args[1] - inner.args[0]


@procedure(["mul"], x * 2, 2 * x)
def constant_first(node: Node) -> Node | None:
    a, b = node.args
    return b * a if isinstance(b.op, ops.Const) and not isinstance(a.op, ops.Const) else None


@procedure(["where"], f.where(p, x, x), x)
def equal_branches(node: Node) -> Node | None:
    """Only the very same node: of two spellings of one value, each may be the safe one on its own side."""
    return node.args[1] if node.args[1] is node.args[2] else None


def _levels(step: Node, depth: int = 2) -> list[Node]:
    inner = core(step)
    if depth == 0 or head(inner) != "where":
        return [inner]
    return [level for branch in inner.args[1:] for level in _levels(branch, depth - 1)]


def _is_step(node: Node) -> bool:
    """Not a slope that has a name: the sweep has put in any guard that it needs."""
    named_slope = isinstance(node.op, ops.Label) and node.op.role != "value"
    return (
        head(core(node)) == "where"
        and not named_slope
        and all(isinstance(level.op, ops.Const) for level in _levels(node))
    )


def _at_each_level(step: Node, change: Callable[[Node], Node]) -> Node:
    step = opened(step)
    if isinstance(step.op, ops.Const):
        return change(step)
    return f.where(step.args[0], *(_at_each_level(arg, change) for arg in step.args[1:]))


@procedure(["mul"], f.where(p, 1, 0) * x, f.where(p, x, 0))
def times_step(node: Node) -> Node | None:
    for step, other in (node.args, node.args[::-1]):
        if _is_step(step) and ZERO in _levels(step):
            return _at_each_level(step, other.__rmul__)
    return None


@procedure(["sub"], 1 - f.where(p, 1, 0), f.where(p, 0, 1))
def opposite_step(node: Node) -> Node | None:
    """So that (1 - H) x selects as H x does."""
    one, step = node.args
    if fraction(one) != 1:
        return None
    if step.kind == "bool":
        return f.where(step, 0, 1)
    return _at_each_level(step, lambda level: 1 - level) if _is_step(step) else None


@procedure(["real", "int"], f.real(x), x)
def needless_conversion(node: Node) -> Node | None:
    return node.args[0] if node.args[0].kind == node.kind else None


RULES: list[Rule] = [
    fold_constants,
    needless_conversion,
    # Identities
    tidy("add zero", x + 0, x),
    tidy("subtract zero", x - 0, x),
    tidy("subtract from zero", 0 - x, -x),
    tidy("times one", 1 * x, x),
    tidy("times zero", 0 * x, build.const(0), FINITE),
    tidy("times minus one", -1 * x, -x),
    tidy("divide by one", x / 1, x),
    tidy("divide by minus one", x / -1, -x),
    tidy("divide zero", 0 / x, build.const(0), DEFINED),
    tidy("times reciprocal", x * (1 / y), x / y),
    tidy("divide by reciprocal", x / (1 / y), x * y, DEFINED),
    tidy("square", x * x, x**2),
    tidy("first power", x**1, x),
    tidy("zeroth power", x**0, ONE),
    tidy("power of one", ONE**x, ONE),
    tidy("square root", x**HALF, f.sqrt(x)),
    tidy("reciprocal", x**-1, 1 / x),
    tidy("maximum of equals", f.max(x, x), x),
    tidy("minimum of equals", f.min(x, x), x),
    constant_first,
    # Signs move outwards, until a sum or a constant takes them in.
    tidy("double negation", f.neg(-x), x),
    tidy("add negation", x + -y, x - y),
    tidy("subtract negation", x - -y, x + y),
    tidy("subtract from negation", -x - y, -(x + y)),
    negate_difference,
    collect_constants,
    tidy("negated factor", -x * y, -(x * y)),
    tidy("negated numerator", -x / y, -(x / y)),
    tidy("negated denominator", x / -y, -(x / y)),
    tidy("negated square", (-x) ** 2, x**2),
    tidy("negated magnitude", f.abs(-x), f.abs(x)),
    tidy("negated side", f.hypot(-x, y), f.hypot(x, y)),
    tidy("negated tanh", f.tanh(-x), -f.tanh(x)),
    tidy("even sigmoid slope", f.sigmoid_slope(-x), f.sigmoid_slope(x)),
    tidy("even tanh slope", f.sech2(-x), f.sech2(x)),
    collect_terms,
    collect_factors,
    # Conditions
    tidy("true condition", f.where(TRUE, x, y), x),
    tidy("false condition", f.where(FALSE, x, y), y),
    equal_branches,
    tidy("negated condition", f.where(NOT(p), x, y), f.where(p, y, x)),
    tidy("repeated condition", f.where(p, f.where(p, x, y), z), f.where(p, x, z)),
    tidy("excluded condition", f.where(p, x, f.where(p, y, z)), f.where(p, x, z)),
    tidy("double not", NOT(NOT(p)), p),
    tidy("and true", AND(p, TRUE), p),
    tidy("and false", AND(p, FALSE), FALSE),
    tidy("and itself", AND(p, p), p),
    tidy("or true", OR(p, TRUE), TRUE),
    tidy("or false", OR(p, FALSE), p),
    tidy("or itself", OR(p, p), p),
    # A mask selects, so that what it hides may be infinite or undefined.
    tidy("times mask", p * x, f.where(p, x, 0)),
    times_step,
    opposite_step,
]
