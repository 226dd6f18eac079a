"""The terms of a sum and the factors of a product, however they are associated."""

import operator
from collections.abc import Iterable
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import sympy as sp

from symnet.ir import Node, build, legacy, ops
from symnet.rewrite.fingerprint import fraction
from symnet.rewrite.peek import core, memoised, opened

SUMS, PRODUCTS = ("add", "sub", "neg"), ("mul", "div", "neg", "pow", "sqrt")
MOST_PARTS = 24  # Looking no further than this from any node keeps a pass linear in the size of the graph.
MOST_NAMES = 3  # On the way to one part. A residual network is one long sum, seen through its names.
ZERO, ONE, MINUS_ONE = build.const(0), build.const(1), build.const(-1)

_WEIGHTS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "mul": (1, 1), "div": (1, -1), "sqrt": (Fraction(1, 2),)}


class Part(NamedTuple):
    node: Node
    weight: Any  # A term's sign, or a factor's exponent.
    path: tuple[int, ...]  # Which operand to take at each step down from the whole.
    leaf: bool  # False for a partial sum or product, whose own parts are listed too.

    def overlaps(self, other: Part) -> bool:
        return all(a == b for a, b in zip(self.path, other.path))


@memoised
def terms(node: Node, deep: bool = True) -> list[Part]:
    """Every term and partial sum, outermost first. With `deep`, also those behind names and moves."""
    return _parts(node, SUMS, deep)


@memoised
def factors(node: Node, deep: bool = True) -> list[Part]:
    """Likewise for a product. A negation is the factor -1, and a constant power multiplies its base's exponents."""
    return _parts(node, PRODUCTS, deep)


def _parts(whole: Node, functions: tuple[str, ...], deep: bool) -> list[Part]:
    parts: list[Part] = []
    queue: list[tuple[Node, Any, tuple[int, ...], int]] = [(whole, 1, (), 0)]
    for node, weight, path, names in queue:
        inner = core(node) if deep else node
        names += inner is not node
        operands: list[tuple[Node, Any]] = []
        near = len(queue) < MOST_PARTS and names <= MOST_NAMES
        # A root does not distribute: √(xy) is not √x √y where both are negative.
        if (
            near
            and isinstance(inner.op, ops.Elementwise)
            and inner.legacy_attr in functions
            and weight.denominator == 1
        ):
            operands = _operands(node if inner is node else opened(node), functions is PRODUCTS)
        parts.append(Part(node, weight, path, not operands))
        for k, (arg, own) in enumerate(operands):
            queue.append((arg, weight * own, (*path, k), names))
    return parts


def _operands(node: Node, product: bool) -> list[tuple[Node, Any]]:
    if node.legacy_attr == "pow":
        exponent = fraction(core(node.args[1]))
        return [(node.args[0], exponent)] if exponent else []
    if node.legacy_attr == "neg" and product:
        return [(node.args[0], 1), (MINUS_ONE, 1)]
    return list(zip(node.args, _WEIGHTS[node.legacy_attr]))


def leaves(parts: list[Part]) -> list[Part]:
    """The parts that have none of their own, in the order in which they are written."""
    return sorted((part for part in parts if part.leaf), key=operator.attrgetter("path"))


def without_terms(whole: Node, parts: Iterable[Part]) -> Node:
    return _without(whole, [part.path for part in parts], ZERO)


def without_factors(whole: Node, parts: Iterable[Part]) -> Node:
    return _without(whole, [part.path for part in parts], ONE)


def without_constants(whole: Node) -> tuple[Node, Node]:
    """A product without its constant factors, and their product."""
    found = [part for part in factors(whole) if isinstance(core(part.node).op, ops.Const)]
    return without_factors(whole, found), reduce(lambda total, part: times(total, part.node, part.weight), found, ONE)


def _without(node: Node, paths: list[tuple[int, ...]], unit: Node) -> Node:
    """Take parts out, and leave the rest associated, shared and named as it was."""
    if not paths or () in paths:
        return unit if paths else node
    node = opened(node)
    args = [_without(arg, [path[1:] for path in paths if path[0] == k], unit) for k, arg in enumerate(node.args)]
    if node.legacy_attr == "neg" and (1,) in paths:
        return args[0]
    if all(arg is unit for arg in args) and not (node.legacy_attr == "neg" and unit is ONE):
        return unit
    if node.legacy_attr in ("add", "mul", "sub", "div") and args[1] is unit:
        return args[0]
    if node.legacy_attr in ("add", "mul") and args[0] is unit:
        return args[1]
    return unit if node.legacy_attr == "pow" and args[0] is unit else build.rebuild(node, args)


def number(value: Fraction | int) -> Node:
    """A constant: a ratio if it is a simple one, else the float that it came from."""
    exact = sp.Rational(value.numerator, value.denominator)
    return build.const(exact if value.denominator <= 2**20 else sp.Float(exact, precision=53))


def plus(a: Node, b: Node, sign: int = 1) -> Node:
    if b is ZERO:
        return a
    if a is ZERO:
        return b if sign > 0 else -b
    return a + b if sign > 0 else a - b


def times(a: Node, b: Node, exponent: Any = 1) -> Node:
    if b is ONE or exponent == 0:
        return a
    power = b if abs(exponent) == 1 else b ** number(abs(exponent))
    return a / power if exponent < 0 else power if a is ONE else a * power


def fold(function: str, nodes: Iterable[Node]) -> Node:
    return reduce(lambda a, b: legacy.apply(function, a, b), nodes)
