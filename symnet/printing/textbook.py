"""Respell a graph as a textbook would. The result is equal over the reals, and is only ever printed.

It may hold these ops beside the graph's own, and reductions by "min" and "argmax":

    softmax     x          axes    exp(x - logsumexp(x)) along the axes
    onehot      ids                a new last axis, with 1 at each id
    concat      parts...   axis    the parts, end to end
    step        low, high          1 where low < high, ½ where they are equal, else 0
    activation  z, arrays  Name    a function that has a line of its own, such as f′
    argument                       a value that is written as a symbol, whatever it is
"""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from math import inf

from symnet.ir import Loop, Node, Reduction, Size, build, legacy, ops, skip_labels, topological_sort, transform
from symnet.ir.functions.stable import STAND_INS
from symnet.ir.legacy import apply
from symnet.ir.shapes import normalize_size
from symnet.printing.kinks import with_steps
from symnet.rewrite.exponentials import softmax_axes

# For each function, the constant operand that changes nothing. Only a commutative one may have it on the left.
NEUTRAL = {"add": 0, "mul": 1, "and": 1, "or": 0, "sub": 0, "div": 1}
COMMUTATIVE = ("add", "mul", "and", "or")

MOST_PARTS = 12  # A longer concatenation stays a sum, which can be spread over lines.
Piece = tuple[Size, Node]  # Where a part of a concatenation starts, and the part.


def textbook(roots: Sequence[Node]) -> list[Node]:
    pieces: dict[Node, tuple[int, list[Piece]]] = {}

    def respell(node: Node) -> Node | None:
        if is_map(node, *STAND_INS):
            formula = build.as_node(STAND_INS[node.legacy_attr].formula(*node.args))
            return build.broadcast_to(transform([formula], respell, {x: x for x in node.args})[0], node.shape)
        if isinstance(node.op, ops.ViewTranspose) and (piece := _piece(node)):
            pieces[node] = piece
        if is_map(node, "add") and (whole := _concatenation(node, pieces)):
            return whole
        rules = RULES.get(node.legacy_attr if isinstance(node.op, ops.Elementwise) else node.legacy_op, ())
        result = next(filter(None, (rule(node) for rule in rules)), None)
        return result and build.broadcast_to(result, node.shape)

    return transform(roots, respell)


def unlabelled(roots: Sequence[Node], adjoints: Container[str]) -> list[Node]:
    """Without the names of slopes, and of all adjoints but these."""

    def bare(node: Node) -> Node | None:
        if not isinstance(node.op, ops.Label) or node.op.role == "value":
            return None
        return None if node.op.role == "adjoint" and node.op.name in adjoints else node.args[0]

    return transform(roots, bare)


def is_map(node: Node, *functions: str) -> bool:
    return isinstance(node.op, ops.Elementwise) and node.legacy_attr in functions


def is_number(node: Node, value: float) -> bool:
    node = _unspread(node)
    return isinstance(node.op, ops.Const) and float(node.legacy_attr) == value


def _unspread(node: Node) -> Node:
    """Through whatever leaves a constant as it is."""
    while isinstance(node.op, ops.View | ops.Reshape | ops.Gather) or (
        isinstance(node.op, ops.Reduce) and node.legacy_attr[0] == "max"
    ):
        node = node.args[0]
    return node


# Arithmetic


def _neutral(node: Node) -> Node | None:
    for x, other in (node.args, node.args[::-1]) if node.legacy_attr in COMMUTATIVE else (node.args,):
        if is_number(other, NEUTRAL[node.legacy_attr]):
            return x
        if node.legacy_attr in ("and", "or") and is_number(other, 1 - NEUTRAL[node.legacy_attr]):
            return other
    return None


def _of_no_shift(node: Node) -> Node | None:
    """-0 and exp(0), which are left where a shift is shown as 0."""
    return build.const(int(node.legacy_attr == "exp")) if is_number(node.args[0], 0) else None


def _of_zeros(node: Node) -> Node | None:
    """A product with 0 or a sum of zeros, which is left where a branch is not shown."""
    vanishes = any(is_number(x, 0) for x in node.args) and (
        isinstance(node.op, ops.Elementwise) or node.legacy_attr[0] != "logsumexp"
    )
    return build.const(0) if vanishes else None


def _from_zero(node: Node) -> Node | None:
    return -node.args[1] if is_number(node.args[0], 0) else None


def _square(node: Node) -> Node | None:
    return node.args[0] ** 2 if node.args[0] is node.args[1] else None


def _double(node: Node) -> Node | None:
    return 2 * node.args[0] if node.args[0] is node.args[1] else None


def _log_of_one(node: Node) -> Node | None:
    return build.const(0) if is_number(node.args[0], 1) else None


def _reshaped_once(node: Node) -> Node | None:
    """flatten(A) ⊙ flatten(B) is flatten(A ⊙ B)."""
    arrays = [x for x in node.args if x.shape]
    if (
        len(arrays) < 2
        or any(not isinstance(x.op, ops.Reshape) for x in arrays)
        or len({(x.shape, x.args[0].shape) for x in arrays}) > 1
    ):
        return None
    return build.reshape(build.rebuild(node, [x.args[0] if x.shape else x for x in node.args]), node.shape)


def _either_way(node: Node) -> Node | None:
    a, b = node.args
    return build.const(True) if is_map(a, "le") and is_map(b, "le") and a.args == b.args[::-1] else None


def _power(node: Node) -> Node | None:
    base, exponent = node.args
    if is_number(exponent, 0):
        return build.const(1)
    if is_number(base, 1) or is_number(exponent, 1):
        return base
    return apply("sqrt", base) if is_number(exponent, 0.5) else None


def _lowered(node: Node) -> Node | None:
    """The n - 1 in the slope of a constant power."""
    n, one = node.args
    return build.const(n.legacy_attr - 1) if isinstance(n.op, ops.Const) and is_number(one, 1) else None


def _whole(node: Node) -> Node:
    return apply("floor", node.args[0]) if node.args[0].kind == "real" else node.args[0]


def _one_first(node: Node) -> Node | None:
    """1 + exp(x), which sympy keeps the other way round."""
    x, one = node.args
    return one + x if is_map(x, "exp", "erf", "tanh") and is_number(one, 1) else None


def _settled(node: Node) -> Node | None:
    """A comparison whose outcome is known: every real is finite, and a truth value is its own test."""
    low, high = node.args
    if is_number(low, -inf) or is_number(high, inf):
        return build.const(node.legacy_attr != "eq")
    if is_number(low, inf) or is_number(high, -inf):
        return build.const(node.legacy_attr == "ne")
    if node.legacy_attr == "lt" and is_number(low, 0):
        return high if high.kind == "bool" else build.const(True) if is_number(high, 1) else None
    return low if node.legacy_attr == "ne" and low.kind == "bool" and is_number(high, 0) else None


def _negation(node: Node) -> Node | None:
    (x,) = node.args
    if is_map(x, "lt", "le"):
        return apply("le" if x.legacy_attr == "lt" else "lt", *x.args[::-1])
    return build.const(is_number(x, 0)) if isinstance(_unspread(x).op, ops.Const) else None


def _choice(node: Node) -> Node | None:
    test, yes, no = node.args
    if isinstance(_unspread(test).op, ops.Const):
        return no if is_number(test, 0) else yes
    if is_number(yes, 0) and is_number(no, 0):
        return no
    if test.kind != "bool":
        return build.where(apply("ne", test, 0), yes, no)
    if is_map(test, "lt", "le") and test.args == (no, yes):  # x if x > 0, else 0.
        return apply("max", *((no, yes) if isinstance(yes.op, ops.Const) else (yes, no)))
    if is_number(yes, 0) and not is_number(no, 0) and (opposite := _negation(apply("not", test))):
        test, yes, no = opposite, no, yes
    if not is_number(no, 0):
        return None
    return yes if _is_zero_unless(test, yes) else with_steps(test, yes) or build.where(test, yes, no)


def _is_zero_unless(test: Node, x: Node) -> bool:
    """Whether x, or a factor of it, makes the same test again."""
    for factor in x.args if is_map(x, "mul") else (x,):
        factor = skip_labels(factor)
        if (
            is_map(factor, "where")
            and skip_labels(factor.args[0]) is skip_labels(test)
            and is_number(factor.args[2], 0)
        ):
            return True
    return False


# Softmax, one-hot vectors and minima


def _softmax(node: Node) -> Node | None:
    axes = softmax_axes(node.args[0])
    return (
        None
        if axes is None
        else legacy.make_node("softmax", node.args[0].args[:1], axes, node.args[0].args[0].shape, "real")
    )


def _compared_with_positions(node: Node) -> Node | None:
    for positions, ids in (node.args, node.args[::-1]):
        if isinstance(positions.op, ops.Iota) and ids.kind == "int" and ids.shape[-1:] in ((), (1,)):
            return legacy.make_node("onehot", (build.reshape(ids, ids.shape[:-1]),), None, node.shape, "bool")
    return None


def _position_at(node: Node) -> Node | None:
    """arange(n)[i] is i, with a check of its range."""
    return node.args[1] if isinstance(node.args[0].op, ops.Iota) else None


def _scattered_along_rows(node: Node) -> Node | None:
    """The adjoint of p[rows, labels] has one entry in each row."""
    x, *rows, ids = node.args
    if node.legacy_attr != "sum" or node.shape[:-1] != ids.shape or x.shape != ids.shape:
        return None
    for axis, row in enumerate(rows):
        positions = build.iota(ids.shape[axis])
        trailing = build.broadcast_to(build.insert_axes(positions, range(1, len(rows) - axis)), ids.shape)
        if row not in (trailing, build.broadcast_in_dim(positions, [axis], ids.shape)):
            return None
    onehot = legacy.make_node("onehot", (ids,), None, node.shape, "bool")
    weight = _unspread(x) if not _unspread(x).shape else build.insert_axes(x, [len(rows)])
    return onehot if is_number(x, 1) else weight * onehot


def _reduced_onehot(node: Node) -> Node | None:
    (x,), (how, axes) = node.args, node.legacy_attr
    weight, onehot = x.args if is_map(x, "mul") and how == "sum" else (build.const(1), x)
    if (
        onehot.legacy_op == "onehot"
        and how != "logsumexp"
        and axes == (len(x.shape) - 1,)
        and weight.shape[-1:] in ((), (1,))
    ):
        return build.reshape(weight, weight.shape[:-1])
    return None


def _minimum(node: Node) -> Node | None:
    """The graph has only maxima, and finds an argmax as the least position that is not below the maximum."""
    (top,) = node.args
    if not isinstance(top.op, ops.Reduce) or top.legacy_attr[0] != "max" or not is_map(top.args[0], "neg"):
        return None
    x, axes = top.args[0].args[0], top.legacy_attr[1]
    if len(axes) == 1 and is_map(x, "where") and is_map(x.args[0], "lt"):
        values, rank = x.args[0].args[0], len(x.shape)
        positions = build.insert_axes(build.iota(x.shape[axes[0]]), range(1, rank - axes[0]))
        below = values.shape == x.shape and values < build.reduce(Reduction.MAX, values, axes, keepdims=rank > 1)
        if x.args == (below, build.size(x.shape[axes[0]] - 1), positions):
            return legacy.make_node("reduce", (values,), ("argmax", axes), node.shape, "int")
    return legacy.make_node("reduce", (x,), ("min", axes), node.shape, node.kind)


# Concatenations


def _piece(place: Node) -> tuple[int, list[Piece]] | None:
    """The axis that a place moves its operand along, if that is all it does."""
    x, rank = place.args[0], len(place.shape)
    moved = [k for k in range(rank) if len(x.shape) == rank and x.shape[k] != place.shape[k]]
    if len(moved) != 1:
        return None
    for axis, (_, coefficients) in enumerate(place.legacy_attr):
        if any(c != int(k == axis) and x.shape[k] != 1 for k, c in enumerate(coefficients)):
            return None
    return moved[0], [(place.legacy_attr[moved[0]][0], x)]


def _concatenation(total: Node, pieces: dict[Node, tuple[int, list[Piece]]]) -> Node | None:
    """A sum of places that fill an axis between them."""
    left, right = (pieces.get(arg) if arg.shape == total.shape else None for arg in total.args)
    if not left or not right or left[0] != right[0] or len(left[1]) + len(right[1]) > MOST_PARTS:
        return None
    axis, placed = pieces[total] = left[0], left[1] + right[1]
    starts, parts, end = dict(placed), [], 0
    while end in starts:
        parts.append(starts.pop(end))
        end = normalize_size(end + parts[-1].shape[axis])
    filled = end == total.shape[axis] and len(parts) == len(placed)
    return legacy.make_node("concat", tuple(parts), axis, total.shape, total.kind) if filled else None


# By function or op. The first that gives a result applies.
RULES: dict[str, Sequence[Callable[[Node], Node | None]]] = {
    **dict.fromkeys(("mean", "rows"), (lambda node: node.args[0],)),
    **dict.fromkeys(("div", "and"), (_neutral,)),
    "sub": (_neutral, _lowered, _from_zero),
    **dict.fromkeys(("lt", "le", "ne"), (_settled,)),
    "or": (_neutral, _either_way),
    "add": (_neutral, _one_first, _double),
    "mul": (_neutral, _of_zeros, _square, _reshaped_once),
    "log": (_log_of_one,),
    "eq": (_settled, _compared_with_positions),
    "pow": (_power,),
    "int": (_whole,),
    "not": (_negation,),
    "where": (_reshaped_once, _choice),
    "exp": (_softmax, _of_no_shift),
    "neg": (_minimum, _of_no_shift),
    "gather": (_position_at,),
    "scatter": (_scattered_along_rows,),
    "reduce": (_of_zeros, _reduced_onehot),
}


def sums_over_steps(roots: Sequence[Node]) -> list[Node]:
    """A carry that only adds something up is a sum over t."""
    nodes = topological_sort(roots)
    uses = Counter(arg for node in nodes for arg in node.args)
    carries: dict[tuple[Loop, int], Node] = {node.legacy_attr: node for node in nodes if isinstance(node.op, ops.Carry)}
    totals = {}
    for node in (node for node in nodes if isinstance(node.op, ops.Final)):
        following, carry = (
            ops.get_carry_pairs(node.args[0])[node.legacy_attr][1],
            carries.get((node.args[0].legacy_attr, node.legacy_attr)),
        )
        if carry and is_map(following, "add") and carry in following.args and uses[carry] == uses[following] == 1:
            totals[node.args[0].legacy_attr, node.legacy_attr] = int(following.args[0] is carry)

    def summed(node: Node) -> Node | None:
        if (
            not isinstance(node.op, ops.Final)
            or (side := totals.get((node.args[0].legacy_attr, node.legacy_attr))) is None
        ):
            return None
        first, following = ops.get_carry_pairs(node.args[0])[node.legacy_attr]
        if not is_map(following, "add"):
            return None
        total = build.reduce(
            Reduction.SUM, build.stack(node.args[0], build.broadcast_to(following.args[side], node.shape)), [0]
        )
        return total if is_number(first, 0) else first + total

    return transform(roots, summed)
