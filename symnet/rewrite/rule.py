"""Rules, and the patterns that most are written in. A pattern is an ordinary graph over the variables below."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import sympy as sp

from symnet.ir import FUNCTIONS, Node, build, legacy, ops, substitute
from symnet.rewrite.fingerprint import COMMUTATIVE, PRIME, fingerprint
from symnet.rewrite.parts import (
    ONE,
    Part,
    factors,
    leaves,
    plus,
    terms,
    times,
    without_constants,
    without_factors,
    without_terms,
)
from symnet.rewrite.peek import core, head, memoised, opened

Rewrite = Callable[[Node], Node | None]
Bindings = dict[Node, Node]

f = SimpleNamespace(**{name: partial(legacy.apply, name) for name in FUNCTIONS})
x, y, z = (build.placeholder(sp.Dummy(name)) for name in "xyz")  # Each matches anything,
c = build.placeholder(sp.Dummy("c"))  # this one only a constant,
p = build.placeholder(sp.Dummy("p"), kind="bool")  # and this one only a truth value.
u, v = (build.placeholder(sp.Dummy(name), (3,)) for name in "uv")  # Vectors and an index, for examples.
i = build.placeholder(sp.Dummy("i"), kind="int")

ALWAYS, FINITE, DEFINED = "always", "where the operands are finite", "wherever the left side is defined"


@dataclass(frozen=True)
class Rule:
    name: str
    before: Node  # A pattern; or, for a rule that is a procedure, an example.
    after: Node
    holds: str  # When the two are equal over the reals.
    heads: Sequence[str]  # It is tried on nodes that have one of these heads.
    rewrite: Rewrite  # Gives a node that broadcasts to the same value, or None.
    needs: str | None = None  # It is tried only on sums and products that have this function among their parts.


def procedure(heads: Sequence[str], before: Node, after: Node, holds: str = ALWAYS) -> Callable[[Rewrite], Rule]:
    """Make a rule of a function, and name it after the function."""
    return lambda rewrite: Rule(rewrite.__name__.replace("_", " "), before, after, holds, heads, rewrite)


def identity(name: str, before: Node, after: Node, holds: str = ALWAYS, deep: bool = True) -> Rule:
    """Replace what matches `before`. With `deep`, it may lie behind names and moves."""

    def rewrite(node: Node) -> Node | None:
        for bindings in _match_operands(before, node, {}, deep):
            return _fill(after, bindings)
        return None

    return Rule(name, before, after, holds, [head(before)], rewrite)


def in_sum(name: str, before: Node, after: Node, holds: str = ALWAYS) -> Rule:
    """Replace a ± b among the terms of any sum, also with a common factor: k a + ... ± k b becomes ... + k `after`.

    `a` is a function of all the variables, or a variable times such a function.
    """
    anchor, partner = before.args[0], before.args[1] if before.legacy_attr == "add" else -before.args[1]
    scale, function = anchor.args if anchor.legacy_attr == "mul" else (None, anchor)

    @memoised
    def readings(term: Node, factor: Part) -> list[tuple[Node, Node, Bindings]]:
        """Each way to read a term as k a: k, and the b that goes with it."""
        found = _match_factors(scale, function, term, factor)
        return [(without_factors(term, used), _fill(partner, bindings), bindings) for bindings, used in found]

    def rewrite(node: Node) -> Node | None:
        for term, factor in functions_in_terms(node).get(function.legacy_attr, ()):
            for common, wanted, bindings in readings(term.node, factor):
                if others := find_terms(node, wanted, term.weight * fingerprint(common), term):
                    return plus(
                        without_terms(node, [term, *others]), times(common, _fill(after, bindings)), term.weight
                    )
        return None

    return Rule(name, before, after, holds, ["add", "sub"], rewrite, function.legacy_attr)


def in_product(name: str, before: Node, after: Node, holds: str = ALWAYS) -> Rule:
    """Replace a b, or a / b, among the factors of any product. `a` is a function of all the variables."""
    (anchor, partner), side = before.args, 1 if before.legacy_attr == "mul" else -1

    def rewrite(node: Node) -> Node | None:
        for factor in functions_in_factors(node).get(anchor.legacy_attr, ()):
            for bindings in match(anchor, factor.node, {}):
                wanted, scale = without_constants(_fill(partner, bindings))
                for other in factors(node):
                    fits = other.weight * side * factor.weight > 0 and not other.overlaps(factor)
                    whole = min(abs(factor.weight), abs(other.weight)) >= 1
                    if fits and whole and fingerprint(wanted) in _prints(other.node):
                        n = 1 if factor.weight > 0 else -1
                        rest = times(without_factors(node, [factor, other]), factor.node, factor.weight - n)
                        rest = times(times(rest, other.node, other.weight - n * side), scale, -n * side)
                        return times(rest, _fill(after, bindings), n)
        return None

    return Rule(name, before, after, holds, ["mul", "div"], rewrite, anchor.legacy_attr)


def match(pattern: Node, node: Node, bindings: Bindings, deep: bool = True) -> Iterator[Bindings]:
    """Each way of extending the bindings so that the pattern equals the node."""
    inner = core(node) if deep else node
    if pattern in bindings:
        if fingerprint(bindings[pattern]) == fingerprint(node):
            yield bindings
    elif isinstance(pattern.op, ops.Placeholder):
        if (pattern is not c or isinstance(inner.op, ops.Const)) and (pattern is not p or node.kind == "bool"):
            yield {**bindings, pattern: node}
    elif isinstance(pattern.op, ops.Const):
        if isinstance(inner.op, ops.Const) and fingerprint(inner) == fingerprint(pattern):
            yield bindings
    elif isinstance(inner.op, ops.Elementwise) and inner.legacy_attr in (pattern.legacy_attr, "where"):
        node = opened(node) if deep else node
        if node.legacy_attr == pattern.legacy_attr:
            yield from _match_operands(pattern, node, bindings, deep)


def _match_operands(pattern: Node, node: Node, bindings: Bindings, deep: bool) -> Iterator[Bindings]:
    for args in (node.args, node.args[::-1]) if node.legacy_attr in COMMUTATIVE else (node.args,):
        found = [bindings]
        for part, arg in zip(pattern.args, args):
            found = [more for some in found for more in match(part, arg, some, deep)]
        yield from found


def _match_factors(scale: Node | None, function: Node, term: Node, factor: Part) -> Iterator[tuple[Bindings, list]]:
    for bindings in match(function, factor.node, {}):
        if scale is None:
            yield bindings, [factor]
        else:
            others = [other for other in factors(term) if other.weight == 1 and not other.overlaps(factor)]
            yield from (({**bindings, scale: other.node}, [factor, other]) for other in others)


def _fill(pattern: Node, bindings: Bindings) -> Node:
    return bindings.get(pattern) or substitute([pattern], bindings)[0]


@memoised
def _prints(node: Node) -> set[int]:
    """Fingerprints do not see through moves, so also that of the node opened, and that of its factors opened."""
    product = ONE
    for part in leaves(factors(node)):
        product = times(product, opened(part.node), part.weight)
    return {fingerprint(node), fingerprint(opened(node)), fingerprint(product)}


@memoised
def _terms_by_value(whole: Node) -> dict[int, list[Part]]:
    found: dict[int, list[Part]] = {}
    for part in terms(whole):
        for value in _prints(part.node):
            found.setdefault(part.weight * value % PRIME, []).append(part)
    return found


@memoised
def _spellings(wanted: Node) -> list[list[int]]:
    """The values to look for: the whole, or else each of its terms."""
    pieces = [part.weight * fingerprint(part.node) for part in leaves(terms(wanted))]
    return [[fingerprint(wanted)], pieces] if len(pieces) > 1 else [pieces]


def find_terms(whole: Node, wanted: Node, scale: int, taken: Part) -> list[Part] | None:
    """The parts of a sum, apart from one that is taken, that add up to `wanted` times a fingerprint."""
    for values in _spellings(wanted):
        found = [taken]
        for value in values:
            equal = _terms_by_value(whole).get(value * scale % PRIME, ())
            free = [part for part in equal if not any(map(part.overlaps, found))]
            if not free:
                break
            found.append(free[0])
        else:
            return found[1:]
    return None


@memoised
def functions_in_factors(node: Node) -> dict[str, list[Part]]:
    """The factors of a product, by head."""
    found: dict[str, list[Part]] = {}
    for factor in factors(node):
        inner = core(factor.node)
        found.setdefault(head(opened(inner) if inner.legacy_attr == "where" else inner), []).append(factor)
    return found


@memoised
def functions_in_terms(node: Node) -> dict[str, list[tuple[Part, Part]]]:
    """Each term of a sum with each of its plain factors, by the factor's head."""
    found: dict[str, list[tuple[Part, Part]]] = {}
    for term in leaves(terms(node)):
        for name, group in functions_in_factors(term.node).items():
            found.setdefault(name, []).extend((term, factor) for factor in group if factor.weight == 1)
    return found
