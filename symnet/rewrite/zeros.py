"""Rules against 0 · ∞: for powers, norms and weighted logarithms."""

from fractions import Fraction

from symnet.ir import Node, Reduction, build, ops
from symnet.rewrite.exponentials import as_sum, is_positive_constant, split
from symnet.rewrite.fingerprint import fingerprint, fraction
from symnet.rewrite.parts import MINUS_ONE, ONE, factors, fold, leaves, number, terms, times, without_factors
from symnet.rewrite.peek import core, head, opened, through
from symnet.rewrite.rule import DEFINED, Rule, c, f, functions_in_factors, identity, procedure, u, v, x, y, z
from symnet.rewrite.tensors import total

HALF = number(Fraction(1, 2))
LOGARITHMS = ("log", "log1p", "logsumexp", "log_of_product")
ZERO_WINS = "wherever the left side is defined; and it takes 0 · log 0 to be 0"


def _as_power(node: Node, heads: tuple[str, ...] = ("sqrt", "pow")) -> tuple[Node, Fraction] | None:
    """The base and exponent of a constant power."""
    inner = core(node)
    if head(inner) not in heads:
        return None
    exponent = Fraction(1, 2) if inner.legacy_attr == "sqrt" else fraction(core(inner.args[1]))
    return (opened(node).args[0], exponent) if exponent else None


def _is_even(exponent: Fraction) -> bool:
    return exponent % 2 == 0


@procedure(["pow", "sqrt"], f.sqrt(x**2) ** 3, f.abs(x) ** 3, DEFINED)
def power_of_power(node: Node) -> Node | None:
    outer = _as_power(node)
    inner = _as_power(outer[0], ("sqrt", "pow", "norm_root")) if outer else None
    if not outer or not inner or inner[1].denominator == outer[1].denominator == 1:
        return None
    return (f.abs(inner[0]) if _is_even(inner[1]) else inner[0]) ** number(inner[1] * outer[1])


@procedure(["pow"], f.hypot(x, y) ** 2, x**2 + y**2)
def even_power_of_length(node: Node) -> Node | None:
    base, exponent = _as_power(node) or (node, Fraction(1))
    if not _is_even(exponent):
        return None
    inner = core(base)
    if head(inner) == "abs":
        return opened(base).args[0] ** node.args[1]
    if head(inner) == "hypot" and exponent > 0:
        return fold("add", (side**2 for side in opened(base).args)) ** number(exponent / 2)
    found = functions_in_factors(base)
    if "norm_root" in found and "scale" in found:
        root, scale = found["norm_root"][0], found["scale"][0]
        squares = core(core(root.node).args[0])
        scaled = core(squares.args[0]).args[0] if head(squares) == "sum" else squares
        if root.weight == scale.weight == 1 and head(scaled) == "div" and core(scaled.args[1]) is core(scale.node):
            plain = through(root.node, build.rebuild(squares, [scaled.args[0] ** 2]))
            return without_factors(base, [root, scale]) ** node.args[1] * plain ** number(exponent / 2)
    return None


def _side(term: Node) -> Node | None:
    """What a term is plainly the square of, up to sign."""
    side = ONE
    for part in leaves(factors(term)):
        if not _is_even(part.weight) and not is_positive_constant(part.node):
            return None
        side = times(side, part.node, Fraction(part.weight, 2))
    return side


def _length(squares: Node) -> Node | None:
    """The square root of a sum of squares."""
    sides = []
    for term in leaves(terms(squares)):
        if term.weight < 0 or (side := _side(term.node)) is None:
            return None
        sides.append(side)
    if all(map(is_positive_constant, sides)):
        return None
    return fold("hypot", sides) if len(sides) > 1 else f.abs(sides[0])


@procedure(["pow", "sqrt"], f.sqrt(x**2 + y**2 + z**2), f.hypot(f.hypot(x, y), z))
def hypot(node: Node) -> Node | None:
    base, exponent = _as_power(node) or (node, Fraction(1))
    if exponent.denominator == 1 or head(core(base)) not in ("add", "mul", "div"):
        return None
    length = _length(base)
    return length ** number(2 * exponent) if length else None


@procedure(["log"], f.log(x**2 + y**2), 2 * f.log(f.hypot(x, y)), DEFINED)
def log_of_squares(node: Node) -> Node | None:
    length = _length(node.args[0]) if head(core(node.args[0])) == "add" else None
    return 2 * f.log(length) if length else None


_LARGEST = f.scale(build.reduce(Reduction.MAX, f.abs(u), [0]))


@procedure(["pow", "sqrt"], f.sqrt(total(u**2)), _LARGEST * f.norm_root(total((u / _LARGEST) ** 2), HALF))
def norm(node: Node) -> Node | None:
    """Scaled by the largest element, so that no square overflows or underflows."""
    base, exponent = _as_power(node) or (node, Fraction(1))
    parts = [part for part in leaves(factors(base)) if not is_positive_constant(part.node)]
    if exponent.denominator == 1 or len(parts) != 1 or parts[0].weight != 1:
        return None
    inner = core(parts[0].node)
    if isinstance(inner.op, ops.Contract) and inner.args[0] is inner.args[1] and (dot := as_sum(inner)):
        values, axes = inner.args[0], dot.legacy_attr[1]
    elif head(inner) == "sum" and (side := _side(inner.args[0])):
        values, axes = build.broadcast_to(side, inner.args[0].shape), inner.legacy_attr[1]
    else:
        return None
    scale = f.scale(build.reduce(Reduction.MAX, f.abs(values), axes))
    length = scale * f.norm_root(
        build.reduce(Reduction.SUM, (values / build.insert_axes(scale, axes)) ** 2, axes), HALF
    )
    return without_factors(base, parts) ** number(exponent) * through(parts[0].node, length) ** number(2 * exponent)


def _flatness(node: Node, depth: int = 3) -> Fraction:
    """For a sum of powers of magnitudes, the least of the terms' degrees. Otherwise 0."""
    degrees = []
    for term in leaves(terms(node)):
        powers = []
        for part in leaves(factors(term.node)):
            inner = core(part.node)
            if head(inner) == "sum" and depth:
                powers.append(part.weight * _flatness(inner.args[0], depth - 1))
            elif not is_positive_constant(inner):
                powers.append(part.weight if head(inner) == "abs" or _is_even(part.weight) else 0)
        degrees.append(sum(powers) if term.weight > 0 and all(power > 0 for power in powers) else 0)
    return Fraction(min(degrees))


_CUBES, _THIRD = total(f.abs(u) ** 3), number(Fraction(1, 3))


@procedure(["pow", "sqrt"], _CUBES**_THIRD, f.norm_root(_CUBES, _THIRD))
def other_norm(node: Node) -> Node | None:
    base, exponent = _as_power(node) or (node, Fraction(1))
    steep = 0 < exponent < 1 and head(core(base)) != "abs"
    return f.norm_root(base, number(exponent)) if steep and _flatness(base) * exponent > 0.999 else None


@procedure(["log"], f.log(x**2), 2 * f.log(f.abs(x)), DEFINED)
def log_of_power(node: Node) -> Node | None:
    (operand,) = node.args
    if power := _as_power(operand):
        return number(power[1]) * f.log(f.abs(power[0]) if _is_even(power[1]) else power[0])
    if head(core(operand)) == "pow":
        base, exponent = opened(operand).args
        return exponent * f.log(f.abs(base))
    return None


@procedure(["log"], f.log(x * y**2), f.log_of_product(x * y**2, f.log_abs(x) + 2 * f.log_abs(y)), DEFINED)
def log_of_product(node: Node) -> Node | None:
    parts = [part for part in leaves(factors(node.args[0])) if core(part.node) is not MINUS_ONE]
    if sum(not is_positive_constant(part.node) for part in parts) < 2:
        return None
    logarithms = (number(part.weight) * (f.log if part.weight % 1 else f.log_abs)(part.node) for part in parts)
    return f.log_of_product(node.args[0], fold("add", logarithms))


def _is_constant(node: Node) -> bool:
    return all(isinstance(core(part.node).op, ops.Const | ops.SizeValue) for part in leaves(factors(node)))


def _is_log_ratio(node: Node) -> bool:
    """Whether it is a sum that a probability of 0 makes infinite."""
    return head(core(node)) in ("add", "sub") and any(head(core(t.node)) in LOGARITHMS for t in terms(node))


@procedure(["mul"], x * f.log(y) * z, f.xlogy(x * z, y), ZERO_WINS)
def weighted_log(node: Node) -> Node | None:
    # A bare logarithm goes first: in log(y) xlogy(x, y), the x has to reach both.
    for part in sorted(leaves(factors(node)), key=lambda part: head(core(part.node)) in ("xlogy", "xlog1py")):
        name = head(core(part.node))
        is_logarithm = name in ("log", "log1p", "log_of_product", "xlogy", "xlog1py")
        if part.weight != 1 or not (is_logarithm or _is_log_ratio(part.node)):
            continue
        weight = without_factors(node, [part])
        if _is_constant(weight):
            continue
        if not is_logarithm:
            return weight * f.tame(part.node, weight)
        *own, operand = opened(part.node).args[: 1 if name == "log_of_product" else 2]
        return (f.xlog1py if "1p" in name else f.xlogy)(fold("mul", [*own, weight]), operand)
    return None


_DECAY = f.exp(-f.exp(x))


@procedure(["mul"], _DECAY * f.expm1(x), _DECAY * f.tame(f.expm1(x), _DECAY))
def double_exponential(node: Node) -> Node | None:
    """exp(-exp(x)) reaches 0 long before exp(x) overflows, and the product is 0 from there on."""
    found = functions_in_factors(node)
    for growth in found.get("expm1", ()):
        argument = opened(growth.node).args[0]
        rivals = {fingerprint(f.exp(argument)), fingerprint(f.cosh(argument))}
        for decay in found.get("exp", ()):
            inner = (part.node for term in terms(opened(decay.node).args[0]) for part in factors(term.node))
            if growth.weight == decay.weight == 1 and any(fingerprint(opened(part)) in rivals for part in inner):
                return without_factors(node, [growth]) * f.tame(growth.node, decay.node)
    return None


_FLAT = f.exp(-(1 / x))


@procedure(["mul", "div"], _FLAT / x**2, _FLAT * f.tame(1 / x**2, _FLAT), DEFINED)
def flat_exponential(node: Node) -> Node | None:
    """exp(-1/x) reaches 0 long before any power of 1/x overflows."""
    for decay in functions_in_factors(node).get("exp", ()):
        parts = [
            part
            for part in leaves(factors(opened(decay.node).args[0]))
            if not isinstance(core(part.node).op, ops.Const)
        ]
        if decay.weight == 1 and len(parts) == 1 and parts[0].weight < 0:
            pole = fingerprint(parts[0].node)
            if any(part.weight < 0 and fingerprint(part.node) == pole for part in factors(node)):
                return decay.node * f.tame(without_factors(node, [decay]), decay.node)
    return None


@procedure(["contract"], build.contract(u, "i", f.log(v), "i", ""), total(f.xlogy(u, v)), ZERO_WINS)
def dot_with_log(node: Node) -> Node | None:
    if node.legacy_attr[0] != node.legacy_attr[1]:
        return None  # As for nearly every contraction.
    parts = (part.node for arg in node.args for part in leaves(factors(arg)))
    return as_sum(node) if any(head(core(part)) in LOGARITHMS or _is_log_ratio(part) for part in parts) else None


@procedure(["xlogy"], f.xlogy(x, f.exp(y)), x * y)
def xlogy_of_exponential(node: Node) -> Node | None:
    weight, operand = node.args
    return weight * f.log(operand) if split(operand) or isinstance(weight.op, ops.Const) else None


RULES: list[Rule] = [
    power_of_power,
    even_power_of_length,
    hypot,
    norm,
    other_norm,
    log_of_squares,
    log_of_power,
    log_of_product,
    weighted_log,
    dot_with_log,
    double_exponential,
    flat_exponential,
    xlogy_of_exponential,
    identity("xlogy near one", f.xlogy(x, 1 + y), f.xlog1py(x, y)),
    identity("constant multiplier", f.tame(x, c), x, deep=False),
    identity("constant exponent", f.lowered(c, x), c - 1, deep=False),
    identity("constant over", f.xdivy(c, x), c / x, DEFINED, deep=False),
    identity("over itself", f.xdivy(x, x), ONE, DEFINED),
    identity("magnitude of magnitude", f.abs(f.abs(x)), f.abs(x)),
]
