"""Rules for powers that overflow on the way to a share of 1 or a logarithm, or whose base has been rounded to 1."""

from fractions import Fraction

from symnet.ir import Node, ops
from symnet.rewrite.exponentials import is_positive_constant, split
from symnet.rewrite.fingerprint import fingerprint, fraction
from symnet.rewrite.overflow import unit_term
from symnet.rewrite.parts import ONE, factors, leaves, number, terms, times, without_factors, without_terms
from symnet.rewrite.peek import core, head, opened
from symnet.rewrite.rule import DEFINED, Rule, f, functions_in_factors, identity, in_sum, procedure, x, y, z

LOW_POWER = 16  # A constant power up to this magnifies its base's rounding too little to be worth a logarithm.


def _exponent(term: Node) -> Node | None:
    """The n of a term that may be an n-th power. Squares are left: they are cheap, and overflow last."""
    parts = [part for part in leaves(factors(term)) if not is_positive_constant(part.node)]
    if not parts:
        return None
    if head(core(parts[0].node)) == "pow":
        return opened(parts[0].node).args[1]
    size = abs(parts[0].weight)
    return number(size) if size > 2 or (size == 1 and any(part.weight < 0 for part in parts)) else None


def _root(term: Node, exponent: Node) -> tuple[Node, Node] | None:
    """The a and b with which the term is (a/b) to this power."""
    sides, constant = {1: ONE, -1: ONE}, fraction(core(exponent))
    for part in leaves(factors(term)):
        base, weight = part.node, Fraction(part.weight)
        if fraction(core(base)) == 1:
            continue
        if constant and (abs(weight) == constant or is_positive_constant(base)):
            weight /= constant
        elif abs(weight) == 1 and head(core(base)) == "pow" and not constant:
            base, own = opened(base).args
            if fingerprint(own) != fingerprint(exponent):
                return None
        else:
            return None
        if split(base):
            return None
        side = 1 if weight > 0 else -1
        if head(core(base)) == "div":
            base, below = opened(base).args
            sides[-side] = times(sides[-side], below, abs(weight))
        sides[side] = times(sides[side], base, abs(weight))
    return sides[1], sides[-1]


def _hill(own: Node, other: Node) -> Node | None:
    """own / (own + other), if they are like powers."""
    exponent = _exponent(other) or _exponent(own)
    a, b = (exponent and _root(term, exponent) for term in (own, other))
    if not a or not b or all(map(is_positive_constant, (*a, *b))):
        return None
    return f.hill(times(a[0], b[1]), times(b[0], a[1]), exponent)


@procedure(["mul", "div"], x**z / (y**z + x**z), f.hill(x, y, z), DEFINED)
def share_of_powers(node: Node) -> Node | None:
    """Hill's equation and the log-logistic curve, whose data often has a dose of 0."""
    for whole in functions_in_factors(node).get("add", ()):
        pair = opened(whole.node).args
        if whole.weight != -1 or len(leaves(terms(whole.node))) != 2:
            continue
        for own, other in sorted((pair, pair[::-1]), key=lambda both: isinstance(both[0].op, ops.Const)):
            above = [part for part in factors(node) if part.weight == 1 and not part.overlaps(whole)]
            above = [part for part in above if fingerprint(part.node) == fingerprint(own)][:1]
            if (above or fraction(core(own)) == 1) and (share := _hill(own, other)):
                return times(without_factors(node, [whole, *above]), share)
    return None


@procedure(["pow"], (1 + x) ** y, f.pow1p(x, y))
def power_near_one(node: Node) -> Node | None:
    base, exponent = node.args
    constant = fraction(core(exponent))
    if (constant is not None and abs(constant) <= LOW_POWER) or split(base) or not (one := unit_term(base)):
        return None
    return f.pow1p(without_terms(base, [one]), exponent)


RULES: list[Rule] = [
    share_of_powers,
    in_sum("complementary share of powers", f.hill(x, y, z) - 1, -f.hill(y, x, z)),
    power_near_one,
    identity("log of a power near one", f.log(f.pow1p(x, y)), f.xlog1p_abs(y, x), DEFINED),
    # The factors of a density, such as Poisson's or the binomial, whose logarithm is taken.
    identity("log of a factor near one", f.log_abs(f.pow1p(x, y)), f.xlog1p_abs(y, x), DEFINED),
    identity("log of a factor that is a power", f.log_abs(x**y), f.xlog_abs(y, x), DEFINED),
]
