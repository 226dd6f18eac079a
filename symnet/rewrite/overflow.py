"""Rules against overflow and underflow in exponentials and their logarithms."""

from itertools import product

import sympy as sp

from symnet.ir import Node, Reduction, build, ops
from symnet.rewrite.exponentials import (
    GAMMAS,
    NOTHING,
    SIGNED_GROWTH,
    Exponential,
    exponential_factors,
    multiplied,
    softmax_axes,
    split,
)
from symnet.rewrite.fingerprint import fingerprint, fraction
from symnet.rewrite.parts import (
    ONE,
    ZERO,
    Part,
    factors,
    fold,
    leaves,
    plus,
    terms,
    times,
    without_factors,
    without_terms,
)
from symnet.rewrite.peek import composed, core, head, opened, repeated_axes, shrunk, squeezed, through
from symnet.rewrite.rule import (
    DEFINED,
    FINITE,
    Rule,
    f,
    find_terms,
    functions_in_factors,
    functions_in_terms,
    identity,
    in_product,
    in_sum,
    procedure,
    u,
    x,
    y,
    z,
)
from symnet.rewrite.tensors import total

GROWING = ("exp", "cosh", "pow", *GAMMAS)
MOST_CLASSES = 8  # In a softmax of scalars, up to which each class gets differences of its own.


def logsumexp(node: Node) -> Node:
    return build.reduce(Reduction.LOGSUMEXP, node, [0])


@procedure(["log"], f.log(y * total(f.exp(u))), logsumexp(u) + f.log(y), DEFINED)
def log_of_exponential(node: Node) -> Node | None:
    (operand,) = node.args
    if (value := split(operand)) is None:
        return None
    if value.weight is ONE:
        return value.exponent
    result = value.exponent + f.log(value.weight)
    if one := unit_term(operand):  # Where nothing needs a shift, the other terms may be far smaller than 1.
        return f.where(f.eq(value.exponent, 0), f.log1p(without_terms(operand, [one])), result)
    return result


def unit_term(node: Node) -> Part | None:
    """The 1 of 1 + x. Not that of (1 - x) + ε, whose other terms would lose the ε."""
    parts = terms(node)[1:]
    constants = [part for part in parts if isinstance(core(part.node).op, ops.Const)]
    for part in constants:
        alone = len(constants) == 1 and all(other.weight > 0 for other in parts)
        if fraction(core(part.node)) == part.weight and (len(part.path) == 1 or alone):
            return part
    return None


def _is_difference(node: Node) -> bool:
    return any(part.weight < 0 for part in terms(node))


def _is_slope(factor: Part) -> bool:
    """Whether it is an activation's slope, which stays a factor of its own unless its argument may be infinite."""
    inner = core(factor.node)
    return factor.weight > 0 and head(inner) in ("sigmoid_slope", "sech2", "normal_pdf") and not split(inner.args[0])


def _worth_merging(found: list[tuple[Part, Exponential]]) -> list[tuple[Part, Exponential]]:
    """The factors to merge, if one might overflow while the whole does not."""
    if len(found) == 1 or not any(part.weight < 0 and value.weight is ONE for part, value in found):
        found = [(part, value) for part, value in found if not (value.summed and value.bounded)]
    if len(found) > 1:
        found = [(part, value) for part, value in found if not _is_slope(part)]
    if not any(part.weight < 0 for part, _ in found):  # A weighted sum costs a shift, which only a ratio repays.
        found = [(part, value) for part, value in found if not value.summed or value.weight is ONE]
    if len({fingerprint(part.node) for part, _ in found}) > 1:
        return found if any(part.weight < 0 or not value.bounded for part, value in found) else []
    for part, value in found:
        root = abs(part.weight) < 1 and not (value.summed and value.weight is not ONE)
        if root or (value.summed and part.weight < 0 and not _is_difference(part.node)):
            return found
    return []


@procedure(["mul", "div", "pow", "sqrt"], y * f.exp(u) / total(f.exp(u)), y * f.exp(u - logsumexp(u)), DEFINED)
def merge_exponentials(node: Node) -> Node | None:
    if all(part.weight >= 1 and head(core(part.node)) not in GROWING for part in leaves(factors(node))):
        return None  # As for most products of a network.
    found = _worth_merging(exponential_factors(node))
    if not found:
        return None
    merged = multiplied(node, found)
    shifted = [
        (part, value) for part, value in found if value.summed and not isinstance(core(value.weight).op, ops.Const)
    ]
    if not shifted:
        return times(merged.weight, f.exp(merged.exponent))
    # The shift leaves out the terms of weight 0, so here too such a weight must hide an overflow.
    result = f.xexpy(without_factors(node, [part for part, _ in found]), merged.exponent)
    for part, value in found:
        result = times(result, value.weight, part.weight)
    return result


@procedure(["mul", "div"], f.sinh(x) / f.cosh(y), f.tanh(x) * f.exp(f.logcosh(x) - f.logcosh(y)))
def signed_growth(node: Node) -> Node | None:
    """Beside something that may undo its overflow. A product with expm1 is left, as that is nearly always a decay."""
    found = functions_in_factors(node)
    for name, spelling in SIGNED_GROWTH.items():
        for part in found.get(name, ()):
            rivals = (other for kind in ("exp", "cosh", *SIGNED_GROWTH) for other in found.get(kind, ()))
            rivals = (other for other in rivals if fingerprint(other.node) != fingerprint(part.node))
            if any(
                other.weight * part.weight < 0 or (name, core(other.node).legacy_attr) == ("sinh", "exp")
                for other in rivals
            ):
                return times(without_factors(node, [part]), spelling(opened(part.node).args[0]), part.weight)
    return None


@procedure(["pow"], (1 + f.exp(x)) ** y, f.exp(y * f.softplus(x)))
def power_of_exponential(node: Node) -> Node | None:
    base, power = map(core, node.args)
    value = split(node) if "const" not in (base.legacy_op, power.legacy_op) else None
    return f.exp(value.exponent) if value and (not value.bounded or head(base) == "sigmoid") else None


@procedure(["mul", "div"], f.exp(x) * sp.exp(-40), f.exp(x + -40))
def constant_into_exponent(node: Node) -> Node | None:
    """sympy turns exp(x - 800.0) into 3.7e-348 exp(x)."""
    found = functions_in_factors(node)
    for power in found.get("exp", ()):
        for constant in found.get("const", ()):
            value = core(constant.node).legacy_attr
            if power.weight == 1 and value.is_finite and value != 0 and not 1e-12 <= abs(float(value)) <= 1e12:
                sign = build.const(sp.sign(value) ** constant.weight)
                exponent = opened(power.node).args[0] + sp.log(abs(value)) * constant.weight
                return sign * without_factors(node, [power, constant]) * f.exp(exponent)
    return None


def _classes(node: Node) -> list[Node]:
    """The operands of a nest of logaddexp."""
    found: list[Node] = []
    pending = [node]
    while pending and len(found) + len(pending) <= MOST_CLASSES:
        node = pending.pop()
        if head(core(node)) == "logaddexp":
            pending += opened(node).args[::-1]
        elif head(core(node)) == "softplus":
            pending += [opened(node).args[0], ZERO]
        else:
            found.append(node)
    return found + pending


@procedure(
    ["add", "sub"], f.logaddexp(f.logaddexp(x, y), z) - y, f.softplus(f.logaddexp(f.gap(x, y), f.gap(z, y))), FINITE
)
def log_softmax_of_scalars(node: Node) -> Node | None:
    functions = functions_in_terms(node)
    for term, factor in (*functions.get("logaddexp", ()), *functions.get("softplus", ())):
        classes = _classes(term.node) if not factor.path else []
        for k, own in enumerate(classes):
            if own is not ZERO and (found := find_terms(node, own, -term.weight, term)):
                others = classes[:k] + classes[k + 1 :]
                gaps = [others[0] - own] if len(others) == 1 else [f.gap(other, own) for other in others]
                return plus(without_terms(node, [term, *found]), f.softplus(fold("logaddexp", gaps)), term.weight)
    return None


@procedure(["add", "sub"], f.logaddexp(x, y) - f.shift(z), f.logaddexp(x - f.shift(z), y - f.shift(z)), FINITE)
def shift_before_rounding(node: Node) -> Node | None:
    """At 1000, logaddexp has already rounded away the digits that the difference needs."""
    functions = functions_in_terms(node)
    for (term, whole), (top, shift) in product(functions.get("logaddexp", ()), functions.get("shift", ())):
        if term.weight != top.weight and not whole.path and not shift.path:
            shifted = fold("logaddexp", (own - top.node for own in _classes(term.node)))
            return plus(without_terms(node, [term, top]), shifted, term.weight)
    return None


@procedure(["add", "sub"], (u - x) - logsumexp(u - x), u - logsumexp(u), FINITE)
def needless_shift(node: Node) -> Node | None:
    """Users subtract the maximum themselves, and logsumexp would do it again."""
    for term, factor in functions_in_terms(node).get("logsumexp", ()):
        reduction = core(factor.node)
        operand, axes = reduction.args[0], list(reduction.legacy_attr[1])
        if factor.path or head(core(operand)) != "sub":
            continue
        values, top = opened(operand).args
        wide = build.broadcast_to(top, operand.shape)
        wide = composed(wide) or wide
        if values.shape != operand.shape or not set(axes) <= set(repeated_axes(wide)):
            continue
        if found := find_terms(node, through(term.node, shrunk(squeezed(wide, axes))), term.weight, term):
            plain = through(term.node, build.reduce(Reduction.LOGSUMEXP, values, axes))
            return plus(without_terms(node, [term, *found]), plain, term.weight)
    return None


def _without_leader(log_p: Node, axes: tuple[int, ...]) -> Node:
    """The logarithm of the sum of a softmax's other elements."""
    return build.reduce(Reduction.LOGSUMEXP, f.where(f.leads(log_p), NOTHING, log_p), axes)


_LOG_P = u - logsumexp(u)


@procedure(["log1mexp"], f.log1mexp(_LOG_P), f.log_complement(_LOG_P, _without_leader(_LOG_P, (0,))))
def complement_of_softmax(node: Node) -> Node | None:
    """In float32, a lead of 17 rounds p to 1."""
    (operand,) = node.args
    if not (axes := softmax_axes(log_p := core(operand))):
        return None
    return f.log_complement(operand, through(operand, build.insert_axes(_without_leader(log_p, axes), axes)))


@procedure(["add", "sub"], f.softplus(x) - x * y, f.logistic_loss(x, y))
def cross_entropy_of_logit(node: Node) -> Node | None:
    for term, factor in functions_in_terms(node).get("softplus", ()):
        logit, scale = opened(factor.node).args[0], without_factors(term.node, [factor])
        if any(not isinstance(core(part.node).op, ops.Const) for part in leaves(factors(scale))):
            continue
        for other in leaves(terms(node)):
            for part in factors(other.node)[1:]:
                if part.weight == 1 and other.weight != term.weight and fingerprint(part.node) == fingerprint(logit):
                    loss = f.logistic_loss(logit, without_factors(other.node, [part]) / scale)
                    return plus(without_terms(node, [term, other]), scale * loss, term.weight)
    return None


RULES: list[Rule] = [
    identity("log1mexp", f.log(-f.expm1(x)), f.log1mexp(x), DEFINED),
    identity("log1p of minus exp", f.log1p(-f.exp(x)), f.log1mexp(x), DEFINED),
    identity("log of expm1", f.log(f.expm1(x)), x + f.log1mexp(-x), DEFINED),
    identity("log of difference", f.log(f.exp_difference(x, y)), x + f.log1mexp(y - x), DEFINED),
    identity(
        "log of sigmoids' difference",
        f.log(f.sigmoid_difference(x, y)),
        f.log1mexp(y - x) - f.softplus(-x) - f.softplus(y),
        DEFINED,
    ),
    identity("log of sinh", f.log(f.sinh(x)), x + f.log1mexp(-2 * x) - sp.log(2), DEFINED),
    identity("log of tanh", f.log(f.tanh(x)), f.log1mexp(-2 * x) - f.softplus(-2 * x), DEFINED),
    identity("log of extreme value's cdf", f.log1mexp(-f.exp(x)), f.log_extreme_cdf(x)),
    identity("log of softplus", f.log(f.softplus(x)), f.log_softplus(x)),
    identity("log1p of exp", f.log1p(f.exp(x)), f.softplus(x)),
    identity("log1p of minus sigmoid", f.log1p(-f.sigmoid(x)), -f.softplus(x)),
    identity("log1p of expm1", f.log1p(f.expm1(x)), x),
    log_of_exponential,
    identity("exp of log", f.exp(f.log(x)), x, DEFINED),
    identity("expm1 of log1p", f.expm1(f.log1p(x)), x, DEFINED),
    identity("expm1 of softplus", f.expm1(f.softplus(x)), f.exp(x)),
    identity("sigmoid", f.exp(-f.softplus(x)), f.sigmoid(-x)),
    identity("softplus", f.logaddexp(x, 0), f.softplus(x)),
    in_product("tanh of sinh and cosh", f.sinh(x) / f.cosh(x), f.tanh(x)),
    in_product("tanh of sinh and exps", f.sinh(x) * f.exp(-f.logaddexp(x, -x)), f.tanh(x) / 2),
    in_product("tanh of expm1", f.expm1(x) * f.sigmoid(-x), f.tanh(x / 2)),
    in_product("exp over expm1", f.exp(x) / f.expm1(x), -1 / f.expm1(-x), DEFINED),
    in_product("Bernoulli's function", f.expm1(x) / x, 1 / f.bernoulli(x), DEFINED),
    in_product("Bernoulli's function times exp", f.bernoulli(x) * f.exp(x), f.bernoulli(-x)),
    in_product("expm1 times exp", f.expm1(x) * f.exp(-x), -f.expm1(-x)),
    in_product("sigmoid's slope", f.sigmoid(x) * f.sigmoid(-x), f.sigmoid_slope(x)),
    signed_growth,
    merge_exponentials,
    power_of_exponential,
    constant_into_exponent,
    in_sum("softplus less its argument", f.softplus(x) - x, f.softplus(-x)),
    log_softmax_of_scalars,
    shift_before_rounding,
    needless_shift,
    complement_of_softmax,
    in_sum("difference of softpluses", f.softplus(x) - f.softplus(-x), x),
    in_sum("cross entropy", y * f.softplus(x) + (1 - y) * f.softplus(-x), f.logistic_loss(-x, y)),
    in_sum("cross entropy's slope", y * f.sigmoid(x) - (1 - y) * f.sigmoid(-x), -f.logistic_error(-x, y)),
    cross_entropy_of_logit,
    identity("other class's loss", f.logistic_loss(x, 1 - y), f.logistic_loss(-x, y), deep=False),
    identity("other class's error", f.logistic_error(x, 1 - y), -f.logistic_error(-x, y), deep=False),
]
