"""Telling in constant time whether two nodes are equal, however their sums and products are written.

A node's fingerprint is its value modulo a large prime, with arithmetic done exactly and every other operation
replaced by a random function. Unequal polynomials agree with a chance of about their degree in 2¹²⁷ (the
Schwartz-Zippel lemma), so no result depends on which random numbers were drawn.
"""

import random
from collections.abc import Hashable
from fractions import Fraction

import sympy as sp

from symnet.ir import Node, build, ops, skip_labels, topological_sort
from symnet.rewrite.peek import as_extremum, composed, core, memoised, shrunk

PRIME = 0x9E3779B97F4A7C15F39CC0605CEDC839  # Far from a power of 2, which floats are made of.
COMMUTATIVE = ("add", "mul", "max", "min", "hypot", "logaddexp", "eq", "ne", "and", "or")
EVEN = ("abs", "cos", "cosh")

_RANDOM = random.Random(0)


@memoised
def _drawn(key: Hashable) -> int:
    return _RANDOM.randrange(1, PRIME)


@memoised
def _known() -> dict[Node, int]:
    return {}


@memoised
def _split_constant(node: Node) -> tuple[Fraction, sp.Expr]:
    """A constant as an exact fraction, times whatever is irrational or infinite in it."""
    ratio, rest = node.legacy_attr.as_coeff_Mul()
    if not ratio.is_finite:
        return Fraction(-1 if ratio == -sp.oo else 1), abs(node.legacy_attr)
    ratio = sp.Rational(ratio)
    return Fraction(ratio.p, ratio.q), rest


def fraction(node: Node) -> Fraction | None:
    """The exact value of a rational or floating-point constant, so that 2.0 is 2."""
    if not isinstance(node.op, ops.Const):
        return None
    ratio, rest = _split_constant(node)
    return ratio if rest is sp.S.One else None


def quotient(top: int, bottom: int) -> int:
    return top * pow(bottom, -1, PRIME) % PRIME if bottom % PRIME else _drawn(("pole", top))


def fingerprint(node: Node) -> int:
    """Equal for nodes that are equal once they are broadcast together, wherever both are finite."""
    known = _known()
    if node not in known:
        for below in topological_sort([node], lambda n: () if n in known else n.args):
            if below not in known:
                known[below] = _combine(below, [known[arg] for arg in below.args]) % PRIME
    return known[node]


def _combine(node: Node, args: list[int]) -> int:
    if isinstance(node.op, ops.Elementwise):
        return _combine_map(node, args)
    if isinstance(node.op, ops.Label):
        return args[0]
    if isinstance(node.op, ops.Const):
        ratio, rest = _split_constant(node)
        return quotient(ratio.numerator, ratio.denominator) * (1 if rest is sp.S.One else _drawn(rest))
    if isinstance(node.op, ops.View | ops.Reshape):
        return _combine_move(node)
    shapes = tuple(arg.shape for arg in node.args)  # A fingerprint does not tell x from a broadcast of x.
    return _drawn((node.legacy_op, node.legacy_attr, node.shape, node.kind, shapes, *args))


def _combine_move(node: Node) -> int:
    """Moves of one kind are taken as one, also across names, so that a round trip changes nothing."""
    kind = node.legacy_op
    for _ in range(4):
        inner = skip_labels(node.args[0])
        if inner.legacy_op != kind:
            break
        joined = composed(build.rebuild(node, [inner])) or build.reshape(inner.args[0], node.shape)
        if joined is inner.args[0]:
            return _known()[joined]
        node = joined
    x, small = node.args[0], shrunk(node)
    lead = len(x.shape) - len(node.shape)
    if kind == "view" and x.shape == (1,) * lead + node.shape:  # Broadcasting would put the leading axes back.
        small = shrunk(composed(build.broadcast_to(node, x.shape)) or node) if lead else small
    return _known()[x] if small is x else _drawn((kind, small.legacy_attr, small.shape, x.shape, _known()[x]))


def _combine_map(node: Node, args: list[int]) -> int:
    match node.legacy_attr:
        case "add":
            return args[0] + args[1]
        case "sub":
            return args[0] - args[1]
        case "mul":
            return args[0] * args[1]
        case "div":
            return quotient(*args)
        case "neg":
            return -args[0]
        case "real":
            return args[0]
        case "pow" if (n := fraction(core(node.args[1]))) and n.denominator == 1 and abs(n) < 64:
            power = pow(args[0], abs(int(n)), PRIME)
            return power if n > 0 else quotient(1, power)
        case "where" if as_extremum(node) is not node:
            return _drawn((as_extremum(node).legacy_attr, *sorted(args[1:])))
        case name if name in EVEN:
            return _drawn((name, min(args[0], PRIME - args[0])))
    return _drawn((node.legacy_attr, *(sorted(args) if node.legacy_attr in COMMUTATIVE else args)))
