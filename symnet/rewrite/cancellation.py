"""Rules against cancellation, and for smooth functions that are written with kinks."""

from itertools import product

import sympy as sp

from symnet.ir import Node, build, legacy, ops
from symnet.ir.functions.taylor import CURVES
from symnet.rewrite.exponentials import SIGNED_GROWTH, is_normalised, is_positive_constant, split
from symnet.rewrite.fingerprint import fingerprint
from symnet.rewrite.overflow import unit_term
from symnet.rewrite.parts import ONE, factors, leaves, plus, terms, times, without_factors, without_terms
from symnet.rewrite.peek import core, head, opened
from symnet.rewrite.rule import (
    DEFINED,
    FINITE,
    Rule,
    c,
    f,
    find_terms,
    functions_in_factors,
    identity,
    in_product,
    in_sum,
    procedure,
    x,
    y,
    z,
)

HALF, ROOT_2 = sp.Rational(1, 2), build.const(sp.sqrt(2))
ZERO_AT_ZERO = ("neg", "log1p", "expm1", "tanh", "sinh", "asinh", "sin", "atan", "erf")


@procedure(["log"], f.log(1 + x + y), f.log1p(x + y), DEFINED)
def log1p(node: Node) -> Node | None:
    one = unit_term(node.args[0])
    return f.log1p(without_terms(node.args[0], [one])) if one else None


def _less_one(base: Node, exponent: Node) -> Node | None:
    """Not x² - 1, which is no worse than the x that it is given, nor what the rules for overflow need to see."""
    if is_positive_constant(base):
        return f.expm1(f.log(base) * exponent)
    if split(base):
        return None
    if one := unit_term(base):
        return f.pow1pm1(without_terms(base, [one]), exponent)
    return (
        None
        if all(isinstance(core(part.node).op, ops.Const) for part in leaves(factors(exponent)))
        else f.powm1(base, exponent)
    )


@procedure(["add", "sub"], (1 + x) ** y - 1, f.pow1pm1(x, y))
def power_less_one(node: Node) -> Node | None:
    for term in leaves(terms(node)):
        functions = functions_in_factors(term.node)
        for power in (*functions.get("pow", ()), *functions.get("pow1p", ())):
            base, exponent = opened(power.node).args
            base = 1 + base if core(power.node).legacy_attr == "pow1p" else base
            if abs(power.weight) == 1 and (less_one := _less_one(base, exponent if power.weight > 0 else -exponent)):
                common = without_factors(term.node, [power])
                if found := find_terms(node, common, -term.weight, term):
                    return plus(without_terms(node, [term, *found]), times(common, less_one), term.weight)
    return None


@procedure(["sub"], f.exp(x) - f.exp(y), f.exp_difference(x, y))
def difference_of_exponentials(node: Node) -> Node | None:
    """Not of a softmax, whose exponent has been rounded already."""
    if any(head(core(arg)) != "exp" or is_normalised(core(arg).args[0]) for arg in node.args):
        return None
    return f.exp_difference(*(opened(arg).args[0] for arg in node.args))


@procedure(["sub"], 3 * f.erf(x) - 3 * f.erf(y), 3 * f.erf_difference(x, y))
def difference_in_a_tail(node: Node) -> Node | None:
    """The probability of an interval, as in a binned likelihood or an ordered probit model."""
    for name, difference in (("erf", f.erf_difference), ("normal_cdf", f.normal_difference)):
        for a, b in product(*(functions_in_factors(arg).get(name, ()) for arg in node.args)):
            common, other = without_factors(node.args[0], [a]), without_factors(node.args[1], [b])
            if a.weight == b.weight == 1 and fingerprint(common) == fingerprint(other):
                return times(common, difference(*opened(a.node).args, *opened(b.node).args))
    return None


@procedure(["mul", "div"], f.tanh(x * y) / y, f.tanh_over(x, y), DEFINED)
def over_a_factor_of_the_argument(node: Node) -> Node | None:
    """As in (1 - exp(-k t))/k. An exponential below the line is left to the rules for overflow."""
    found = functions_in_factors(node)
    for name, curve in ((g, part) for g in CURVES for part in found.get(g, ())):
        if curve.weight != 1 and (curve.weight != -1 or name in SIGNED_GROWTH):
            continue
        (argument,) = opened(curve.node).args
        for own, other in product(leaves(factors(argument)), leaves(factors(node))):
            opposed = (
                own.weight == 1
                and other.weight == -curve.weight
                and not isinstance(core(own.node).op, ops.Const | ops.SizeValue)
            )
            if opposed and fingerprint(own.node) == fingerprint(other.node):
                ratio = legacy.apply(f"{name}_over", without_factors(argument, [own]), own.node)
                return times(without_factors(node, [curve, other]), ratio, curve.weight)
    return None


@procedure(["erfc"], f.erfc(x / ROOT_2), 2 * f.normal_cdf(-x))
def erfc_as_normal_cdf(node: Node) -> Node | None:
    constants = functions_in_factors(node.args[0]).get("const", ())
    if any(core(part.node).legacy_attr.has(ROOT_2.legacy_attr) for part in constants):
        return 2 * f.normal_cdf(-(ROOT_2 * node.args[0]))
    return None


def _guard_complement(quotient: Node, share: Node, others: Node) -> Node:
    """Return `quotient`, which is 1 - share / (share + others), made right where `others` is infinite."""
    return f.unless_infinite(quotient, 1 - f.held(share) / f.held(others), others)


@procedure(["add", "sub"], 1 - x / (x + y), _guard_complement(y / (x + y), x, y), DEFINED)
def complementary_share(node: Node) -> Node | None:
    """This is also what the quotient rule leaves of x / (x + y)."""
    for term in leaves(terms(node)):
        parts = factors(term.node)
        for whole in (part for part in parts if part.weight == -1 and head(core(part.node)) == "add"):
            for share in leaves(terms(whole.node)):
                value = fingerprint(share.node)
                above = [part for part in parts if part.weight == 1 and not part.overlaps(whole)]
                above = [part for part in above if fingerprint(part.node) == value][:1]
                if share.weight < 0 or not (above or value == 1):
                    continue
                common = without_factors(term.node, [whole, *above])
                if found := find_terms(node, common, -term.weight, term):
                    others = without_terms(whole.node, [share])
                    rest = others / whole.node
                    if not isinstance(core(others).op, ops.Const):
                        rest = _guard_complement(rest, share.node, others)
                    return plus(without_terms(node, [term, *found]), times(common, rest), -term.weight)
    return None


def _smoothed(node: Node, magnitude: int, depth: int = 6) -> Node | None:
    """If the node is 0 where this magnitude is, the node with the magnitude given slope 1 there."""
    name = head(core(node))
    if not depth or name not in (*ZERO_AT_ZERO, "abs", "mul", "div", "min"):
        return None
    node = opened(node)
    if name == "abs":
        return f.where(node.args[0] < 0, -node.args[0], node.args[0]) if fingerprint(node) == magnitude else None
    for k, arg in enumerate(node.args[:1] if name == "div" else node.args):
        if (name != "min" or is_positive_constant(node.args[1 - k])) and (new := _smoothed(arg, magnitude, depth - 1)):
            return build.rebuild(node, [*node.args[:k], new, *node.args[k + 1 :]])
    return None


@procedure(["mul"], f.sign(x) * f.log1p(f.abs(x)), f.where(x < 0, -1, 1) * f.log1p(f.where(x < 0, -x, x)), FINITE)
def odd_extension(node: Node) -> Node | None:
    """sign(x) g(|x|), where g(0) = 0, has slope g′(0) at 0."""
    for sign in functions_in_factors(node).get("sign", ()):
        (operand,) = opened(sign.node).args
        if sign.weight == 1 and (rest := _smoothed(without_factors(node, [sign]), fingerprint(f.abs(operand)))):
            return f.where(operand < 0, -1, 1) * rest
    return None


RULES: list[Rule] = [
    identity("asinh", f.log(f.hypot_excess(x, 1)), -f.asinh(x)),
    identity("atanh", f.log((1 + x) / (1 - x)), 2 * f.atanh(x), DEFINED),
    identity("atanh of tanh", f.atanh(f.tanh(x)), x),
    identity("asinh of sinh", f.asinh(f.sinh(x)), x),
    log1p,
    in_sum("expm1", f.exp(x) - 1, f.expm1(x)),
    in_sum("expm1 plus one", f.expm1(x) + 1, f.exp(x)),
    in_sum("sinh", f.exp(x) - f.exp(-x), 2 * f.sinh(x)),
    difference_of_exponentials,
    power_less_one,
    in_sum("log cosh", f.logaddexp(x, -x) - sp.log(2), f.logcosh(x)),
    in_sum("log of neighbours", f.log1p(x) - f.log(x), f.log1p(1 / x), DEFINED),
    in_sum("sigmoid's complement", f.sigmoid(x) - 1, -f.sigmoid(-x)),
    in_sum("complementary sigmoids", f.sigmoid(x) + f.sigmoid(-x), ONE),
    in_sum("sigmoid less its square", f.sigmoid(x) ** 2 - f.sigmoid(x), -f.sigmoid_slope(x)),
    in_sum("centred sigmoid", f.sigmoid(x) - HALF, f.tanh(x / 2) / 2),
    identity("difference of sigmoids", f.sigmoid(x) - f.sigmoid(y), f.sigmoid_difference(x, y)),
    in_sum("tanh plus one", f.tanh(x) + 1, 2 * f.sigmoid(2 * x)),
    in_sum("tanh less one", f.tanh(x) - 1, -2 * f.sigmoid(-2 * x)),
    in_sum("tanh's slope", f.tanh(x) ** 2 - 1, -f.sech2(x)),
    in_sum("tanh's slope less one", f.sech2(x) - 1, -(f.tanh(x) ** 2)),
    in_sum("erf plus one", f.erf(x) + 1, 2 * f.normal_cdf(ROOT_2 * x)),
    in_sum("erf less one", f.erf(x) - 1, -f.erfc(x)),
    in_sum("erfc less one", f.erfc(x) - 1, -f.erf(x)),
    in_sum("erfc less two", f.erfc(x) - 2, -f.erfc(-x)),
    in_sum("normal cdf's complement", f.normal_cdf(x) - 1, -f.normal_cdf(-x)),
    in_sum("centred normal cdf", f.normal_cdf(x) - HALF, f.erf(x / ROOT_2) / 2),
    erfc_as_normal_cdf,
    difference_in_a_tail,
    complementary_share,
    identity("log of a guarded value", f.log(f.unless_infinite(x, y, z)), f.unless_infinite(f.log(x), f.log(y), z)),
    in_sum("cos less one", f.cos(x) - 1, -2 * f.sin(x / 2) ** 2),
    in_sum("squared cos less one", f.cos(x) ** 2 - 1, -(f.sin(x) ** 2)),
    in_sum("squared sin less one", f.sin(x) ** 2 - 1, -(f.cos(x) ** 2)),
    in_sum("cosh less one", f.cosh(x) - 1, 2 * f.sinh(x / 2) ** 2),
    in_sum("cosh less sinh", f.cosh(x) - f.sinh(x), f.exp(-x)),
    in_sum("cosh plus sinh", f.cosh(x) + f.sinh(x), f.exp(x)),
    in_sum("hyperbolic Pythagoras", f.cosh(x) ** 2 - f.sinh(x) ** 2, ONE),
    in_sum("hypotenuse less a side", f.hypot(x, y) - x, f.hypot_excess(x, y)),
    in_sum("hypotenuse plus a side", f.hypot(x, y) + x, f.hypot_excess(-x, y)),
    in_sum("root less one", f.sqrt(1 + x) - 1, f.expm1(f.log1p(x) / 2), DEFINED),
    in_sum("falling root less one", f.sqrt(1 - x) - 1, f.expm1(f.log1p(-x) / 2), DEFINED),
    in_sum("neighbouring roots", f.sqrt(x + c) - f.sqrt(x), c / (f.sqrt(x + c) + f.sqrt(x)), DEFINED),
    in_product("sharp softplus", f.softplus(x * y) / y, f.sharp_softplus(x, y), DEFINED),
    in_product("tempered softplus", f.softplus(x / y) * y, f.sharp_softplus(x, 1 / y), DEFINED),
    in_product("log1p over its argument", f.log1p(x) / x, f.log1p_ratio(x), DEFINED),
    in_product("direction", f.hypot(x, y) / x, 1 / f.direction(x, y), DEFINED),
    in_product("sinc", f.sin(x) / x, f.sinc(x), DEFINED),
    over_a_factor_of_the_argument,
    *(in_sum(f"{g} less its argument", legacy.apply(g, x) - x, legacy.apply(f"{g}_less_x", x)) for g in CURVES),
    identity("guarded sinc", f.where(f.eq(x, 0), 1, f.sinc(x)), f.sinc(x)),
    identity("sinc unless zero", f.where(f.ne(x, 0), f.sinc(x), 1), f.sinc(x)),
    # Kinks that cancel. As written, a ramp with slope 0 at 0, or any second derivative, would be wrong there.
    in_sum("maximum plus minimum", f.max(x, y) + f.min(x, y), x + y),
    in_sum("opposite ramps", f.max(x, 0) - f.max(-x, 0), x),
    in_sum("softplus by a ramp", f.max(x, 0) + f.softplus(-f.abs(x)), f.softplus(x)),
    in_sum("log sigmoid by a ramp", f.min(x, 0) - f.softplus(-f.abs(x)), -f.softplus(-x)),
    in_sum("logaddexp by a maximum", f.max(x, y) + f.softplus(-f.abs(x - y)), f.logaddexp(x, y), FINITE),
    in_sum("log cosh by a magnitude", f.abs(x) + f.softplus(-2 * f.abs(x)), f.logaddexp(x, -x)),
    in_product("sign times magnitude", f.sign(x) * f.abs(x), x),
    in_product("sign times value", f.sign(x) * x, f.abs(x)),
    odd_extension,
    identity("cos of magnitude", f.cos(f.abs(x)), f.cos(x)),
    identity("cosh of magnitude", f.cosh(f.abs(x)), f.cosh(x)),
]
