"""Writing a value as weight · exp(exponent), so that its logarithm, and ratios of such values, cannot overflow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import sympy as sp

from symnet.ir import Node, Reduction, build, ops, skip_labels
from symnet.ir.functions.gamma import RATIOS
from symnet.rewrite.fingerprint import fingerprint, fraction
from symnet.rewrite.parts import (
    ONE,
    PRODUCTS,
    ZERO,
    Part,
    factors,
    fold,
    leaves,
    number,
    plus,
    terms,
    times,
    without_factors,
)
from symnet.rewrite.peek import core, head, memoised, opened, through
from symnet.rewrite.rule import f

DEEPEST = 8  # Of sums within products within sums.
GAMMAS = ("gamma", "gamma_product", *RATIOS)
NOTHING = build.const(-sp.oo)  # The exponent of 0.

# Functions that grow exponentially but change sign, as a tanh times an exponential. `split` leaves one that is alone.
SIGNED_GROWTH = {"sinh": lambda t: f.tanh(t) * f.cosh(t), "expm1": lambda t: f.tanh(t / 2) * f.exp(f.softplus(t))}


class Exponential(NamedTuple):
    weight: Node  # Of any sign.
    exponent: Node
    bounded: bool = False  # Like a probability, it may underflow but cannot overflow.
    summed: bool = False


@memoised
def split(node: Node, depth: int = DEEPEST) -> Exponential | None:
    """None if there is nothing exponential in the node."""
    inner = core(node)
    splitter = _SPLITTERS.get(head(inner)) if depth else None
    found = splitter(inner, depth - 1) if splitter else None
    if found is None:
        return None
    return found._replace(weight=through(node, found.weight), exponent=through(node, found.exponent))


def is_positive_constant(node: Node) -> bool:
    parts = [core(part.node) for part in leaves(factors(node))]
    return all(
        isinstance(part.op, ops.SizeValue) or (isinstance(part.op, ops.Const) and part.legacy_attr.is_positive)
        for part in parts
    )


def is_normalised(exponent: Node) -> bool:
    """Whether it is the logarithm of a softmax."""
    inner = core(exponent)
    return head(inner) == "sub" and head(core(inner.args[1])) == "logsumexp"


def softmax_axes(difference: Node) -> tuple[int, ...] | None:
    """If it is exactly u - logsumexp(u), the axes of that sum."""
    if head(difference) != "sub":
        return None
    u, spread = difference.args
    total = spread.args[0] if isinstance(spread.op, ops.View | ops.Reshape) else spread
    if head(total) != "logsumexp" or skip_labels(total.args[0]) is not skip_labels(u):
        return None
    axes = total.legacy_attr[1]
    kept, others = build.insert_axes(total, axes), [axis for axis in range(len(u.shape)) if axis not in axes]
    aligned = [kept, build.reshape(total, kept.shape), build.broadcast_in_dim(total, others, u.shape)]
    if axes == tuple(range(len(axes))):
        aligned.append(total)
    return axes if spread in aligned or not total.shape else None


def _is_shifted(exponent: Node) -> bool:
    """Whether the user has already subtracted a maximum."""
    inner = core(exponent)
    if head(inner) != "sub":
        return False
    top = core(inner.args[1])
    top = core(top.args[0]) if head(top) in ("stop_gradient", "shift") else top
    return head(top) == "max" or (isinstance(top.op, ops.Scatter) and top.legacy_attr == "max")


def _absorbed(value: Exponential) -> Exponential:
    """With a positive constant weight moved into the exponent."""
    if value.weight is ONE or not is_positive_constant(value.weight):
        return value
    return value._replace(weight=ONE, exponent=plus(value.exponent, f.log(value.weight)))


def _plain(node: Node) -> Exponential:
    if fraction(core(node)) == 0:
        return Exponential(ONE, NOTHING, bounded=True)
    return Exponential(node, ZERO, bounded=True)


def _signed(node: Node, depth: int) -> Exponential | None:
    spelling = SIGNED_GROWTH.get(head(core(node)))
    return split(spelling(opened(node).args[0]), depth) if spelling else None


def _weighed(value: Exponential) -> Node:
    """The exponent as a candidate for the largest: a term of tiny or zero weight must not make others underflow."""
    if all(isinstance(core(part.node).op, ops.Const) for part in leaves(factors(value.weight))):
        return value.exponent
    return f.where(f.eq(value.weight, 0), NOTHING, value.exponent + f.weight_exponent(value.weight))


def exponential_factors(node: Node, depth: int = DEEPEST) -> list[tuple[Part, Exponential]]:
    return [(part, value) for part in leaves(factors(node)) if part.path and (value := split(part.node, depth))]


def multiplied(node: Node, found: list[tuple[Part, Exponential]]) -> Exponential:
    """A product, with these of its factors merged into one exponent."""
    weight, exponent = without_factors(node, [part for part, _ in found]), ZERO
    for part, value in sorted(found, key=lambda pair: pair[0].weight < 0):
        weight = times(weight, value.weight, part.weight)
        exponent = plus(exponent, times(number(abs(part.weight)), value.exponent), 1 if part.weight > 0 else -1)
    bounded = all(value.bounded and part.weight > 0 for part, value in found)
    return Exponential(weight, exponent, bounded, any(value.summed for _, value in found))


def _product(node: Node, depth: int) -> Exponential | None:
    if node.legacy_attr == "pow" and fraction(core(node.args[1])) is None:
        return _power(node, depth)
    found = exponential_factors(node, depth)
    return multiplied(node, found) if found else None


def _power(node: Node, depth: int) -> Exponential | None:
    base, power = node.args
    if isinstance(core(base).op, ops.Const) and float(core(base).legacy_attr) > 1:
        return Exponential(ONE, f.log(core(base)) * power)
    if (value := split(base, depth)) and (value := _absorbed(value)).weight is ONE:
        return Exponential(ONE, power * value.exponent, value.bounded, value.summed)
    return None


def _sum(node: Node, depth: int) -> Exponential | None:
    parts = leaves(terms(node))
    found = [split(part.node, depth) for part in parts]
    bounded = all(value.bounded for value in found if value)
    if bounded and not all(found):  # Such as p + ε, which is safe as it stands.
        return None
    values = [value or _signed(part.node, depth) or _plain(part.node) for part, value in zip(parts, found)]
    values = [v if part.weight > 0 else v._replace(weight=-v.weight) for part, v in zip(parts, values)]
    if len({fingerprint(value.weight) for value in values}) > 1:
        values = [_absorbed(value) for value in values]
    if len({fingerprint(value.weight) for value in values}) == 1:
        return Exponential(values[0].weight, fold("logaddexp", (value.exponent for value in values)), bounded, True)
    top = f.shift(fold("max", map(_weighed, values)))
    return Exponential(fold("add", (f.xexpy(v.weight, v.exponent - top) for v in values)), top, bounded, True)


def _difference(node: Node, depth: int) -> Exponential | None:
    if any(head(core(part.node)) == "shift" for part in terms(node.args[0])):
        return None  # It is the weight that an earlier split left.
    top = f.shift(f.max(*node.args))
    return Exponential(f.exp_difference(*(arg - top for arg in node.args)), top)


def _selection(node: Node, depth: int) -> Exponential | None:
    condition, *branches = node.args
    found = [split(branch, depth) for branch in branches]
    if not any(found) or any(
        value is None and not isinstance(core(b).op, ops.Const) for value, b in zip(found, branches)
    ):
        return None
    yes, no = (_absorbed(value or _plain(branch)) for value, branch in zip(found, branches))
    weight = ONE if yes.weight is ONE is no.weight else f.where(condition, yes.weight, no.weight)
    exponent = f.where(condition, yes.exponent, no.exponent)
    return Exponential(weight, exponent, yes.bounded and no.bounded, yes.summed or no.summed)


def _reduction(node: Node, depth: int) -> Exponential | None:
    (operand,), axes = node.args, node.legacy_attr[1]
    if (value := split(operand, depth)) is None:
        return None
    if not value.weight.shape:
        exponent = build.reduce(Reduction.LOGSUMEXP, build.broadcast_to(value.exponent, operand.shape), axes)
        return Exponential(value.weight, exponent, value.bounded, True)
    top = f.shift(build.reduce(Reduction.MAX, build.broadcast_to(_weighed(value), operand.shape), axes))
    shifted = f.xexpy(value.weight, value.exponent - build.insert_axes(top, axes))
    return Exponential(
        build.reduce(Reduction.SUM, build.broadcast_to(shifted, operand.shape), axes), top, value.bounded, True
    )


def as_sum(node: Node) -> Node | None:
    """A dot product, as a sum of products."""
    a_axes, b_axes, out = node.legacy_attr
    if a_axes != b_axes or list(out) != [axis for axis in a_axes if axis in out] or len(out) == len(a_axes):
        return None
    return build.reduce(
        Reduction.SUM, node.args[0] * node.args[1], [k for k, axis in enumerate(a_axes) if axis not in out]
    )


def _choose_shared_shift(node: Node, side: int, exponents: Node, axes: list[int]) -> Node:
    """Return a shift of the `exponents` of the contraction's operand at `side`, over its summed `axes`.

    It serves all rows of the other operand. One may weigh only the smallest exponent, and none may overflow.
    """
    labels, matrix, matrix_labels = node.legacy_attr[side], node.args[1 - side], node.legacy_attr[1 - side]
    columns = build.reduce(
        Reduction.SUM, f.abs(matrix), [k for k, label in enumerate(matrix_labels) if label not in labels]
    )
    columns = build.broadcast_in_dim(
        columns, [labels.index(label) for label in matrix_labels if label in labels], exponents.shape
    )
    largest = build.reduce(Reduction.LOGSUMEXP, exponents + f.shift(f.log(f.max(columns, 1))), axes)
    smallest = -build.reduce(Reduction.MAX, f.where(exponents > NOTHING, -exponents, NOTHING), axes)
    return f.shared_shift(largest, smallest)


def _contraction(node: Node, depth: int) -> Exponential | None:
    *labels, out = node.legacy_attr
    for side, operand in enumerate(node.args):
        if (value := split(operand, depth)) is None:
            continue
        if dot := as_sum(node):
            return _reduction(dot, depth)
        if value.bounded or _is_shifted(value.exponent):
            continue
        axes = [k for k, label in enumerate(labels[side]) if label not in out]
        top = f.shift(_choose_shared_shift(node, side, build.broadcast_to(_weighed(value), operand.shape), axes))
        shifted = f.xexpy(value.weight, value.exponent - build.insert_axes(top, axes))
        args = [node.args[0], shifted] if side else [shifted, node.args[1]]
        top = build.broadcast_in_dim(top, [out.index(label) for label in labels[side] if label in out], node.shape)
        return Exponential(build.rebuild(node, args), top, summed=True)
    return None


def _segment_sum(node: Node, depth: int) -> Exponential | None:
    operand, *indices = node.args
    value = split(operand, depth) if node.legacy_attr == "sum" else None
    if value is None or value.bounded or _is_shifted(value.exponent):
        return None
    candidates = build.broadcast_to(_weighed(value), operand.shape)
    top = f.shift(build.scatter(Reduction.MAX, candidates, indices, node.shape[: len(indices)]))
    shifted = f.xexpy(value.weight, value.exponent - build.gather(top, *indices))
    return Exponential(build.rebuild(node, [shifted, *indices]), top, summed=True)


def _split_gamma_ratio(node: Node, depth: int) -> Exponential:
    ratio = RATIOS[node.legacy_attr](*node.args)
    return Exponential(ratio.compute_weight(), ratio.compute_exponent())


def _function(logarithm: Callable[[Node], Node], bounded: bool, weight: Any = 1) -> Callable[..., Exponential]:
    return lambda node, depth: Exponential(build.const(weight), logarithm(node.args[0]), bounded)


_SPLITTERS: dict[str, Callable[[Node, int], Exponential | None]] = {
    "exp": lambda node, depth: Exponential(ONE, node.args[0], is_normalised(node.args[0])),
    "sigmoid": _function(lambda x: -f.softplus(-x), bounded=True),
    "cosh": _function(f.logcosh, bounded=False),
    "sigmoid_slope": _function(lambda x: -2 * f.logcosh(x / 2), bounded=True, weight=sp.Rational(1, 4)),
    "sech2": _function(lambda x: -2 * f.logcosh(x), bounded=True),
    "normal_pdf": _function(lambda x: -(x**2) / 2, bounded=True, weight=1 / sp.sqrt(2 * sp.pi)),
    "normal_cdf": _function(f.log_normal_cdf, bounded=True),
    "erfc": _function(lambda x: f.log_normal_cdf(x * -sp.sqrt(2)), bounded=True, weight=2),
    **dict.fromkeys(PRODUCTS, _product),
    "gamma": lambda node, depth: Exponential(f.gamma_sign(*node.args), f.log_abs_gamma(*node.args)),
    **dict.fromkeys(RATIOS, _split_gamma_ratio),
    "gamma_product": lambda node, depth: split(node.args[0], depth + 1),
    "exp_difference": _difference,
    "add": _sum,
    "sub": _sum,
    "where": _selection,
    "sum": _reduction,
    "contract": _contraction,
    "scatter": _segment_sum,
}
