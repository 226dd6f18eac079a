"""Rules for views, broadcasts, sums and contractions."""

from symnet.ir import FUNCTIONS, Node, Reduction, build, ops, skip_labels
from symnet.ir.shapes import count_elements
from symnet.rewrite.fingerprint import fraction
from symnet.rewrite.peek import MOVES, composed, head, repeated_axes, shrunk, squeezed, tidy_view
from symnet.rewrite.rule import FINITE, Rule, f, i, procedure, u, v, x


def total(node: Node) -> Node:
    return build.reduce(Reduction.SUM, node, range(len(node.shape)))


def _stretch(node: Node, start: int, length: int) -> Node:
    return build.view(node, ((start, (1,)),), (length,))


def _filling(node: Node) -> Node | None:
    """The scalar that every element is."""
    small = shrunk(node)
    return None if small.shape else small


_XS, _PADDED = build.broadcast_to(x, (3,)), build.view_transpose(u, ((1, (1,)),), (5,))
_ONE_HOT = build.scatter(Reduction.SUM, build.const(1), [i], (3,))


@procedure(list(FUNCTIONS), f.sin(_XS), build.broadcast_to(f.sin(x), (3,)))
def map_of_broadcast(node: Node) -> Node | None:
    for arg in node.args:
        if isinstance(arg.op, ops.View) and shrunk(arg) is not arg:
            return build.rebuild(node, [shrunk(arg) for arg in node.args])
    return None


@procedure(["view"], _stretch(_stretch(u, 1, 2), 1, 1), build.view(u, ((2, (0,)),), (1,)))
def view_of_view(node: Node) -> Node | None:
    return composed(node) or tidy_view(node.args[0], node.legacy_attr, node.shape)


_TABLE = build.insert_axes(u, [1]) * build.iota(2)


@procedure(["reshape"], build.reshape(build.reshape(_TABLE, (2, 3)), (6,)), build.reshape(_TABLE, (6,)))
def reshape_of_reshape(node: Node) -> Node | None:
    return build.reshape(node.args[0].args[0], node.shape) if isinstance(node.args[0].op, ops.Reshape) else None


@procedure(["reshape"], build.reshape(u, (3, 1)), build.insert_axes(u, [1]))
def reshape_as_view(node: Node) -> Node | None:
    """One that only adds or drops axes of size 1, or one of a broadcast scalar."""
    (inner,) = node.args
    if scalar := _filling(inner):
        return scalar
    if [n for n in inner.shape if n != 1] != [n for n in node.shape if n != 1]:
        return None
    axes = (k for k, n in enumerate(node.shape) if n != 1)
    return build.broadcast_in_dim(inner, [None if n == 1 else next(axes) for n in inner.shape], node.shape)


def _corner(index_map: tuple, shape: tuple) -> list[int] | None:
    """Where a map puts index 0, if it only shifts a box of known size."""
    offsets, rank = [offset for offset, _ in index_map], len(shape)
    if len(offsets) != rank or not all(isinstance(n, int) for n in (*offsets, *shape)):
        return None
    steps = ((row[k], k == axis) for axis, (_, row) in enumerate(index_map) for k in range(rank) if shape[k] != 1)
    return offsets if all(step == own for step, own in steps) else None


@procedure(["view"], _stretch(_PADDED, 2, 2), _stretch(u, 1, 2))
def view_of_place(node: Node) -> Node | None:
    """A slice that lies wholly inside what was placed, or wholly outside."""
    (place,) = node.args
    if not isinstance(place.op, ops.ViewTranspose):
        return None
    (inner,) = place.args
    read, written = _corner(node.legacy_attr, node.shape), _corner(place.legacy_attr, inner.shape)
    if read is None or written is None:
        return None
    spans = [(r - w, r - w + n, size) for r, w, n, size in zip(read, written, node.shape, inner.shape)]
    if any(stop <= 0 or start >= size for start, stop, size in spans):
        return build.const(0)
    if all(start >= 0 and stop <= size for start, stop, size in spans):
        return build.view(inner, tuple((span[0], row) for span, (_, row) in zip(spans, node.legacy_attr)), node.shape)
    return None


@procedure([*MOVES, "sum"], total(-u), -total(u))
def linear_in_sign(node: Node) -> Node | None:
    inner = node.args[0]
    return -build.rebuild(node, [inner.args[0], *node.args[1:]]) if head(inner) == "neg" else None


@procedure(["place", "scatter", "contract"], build.contract(u, "i", build.zeros((3,)), "i", ""), build.const(0), FINITE)
def linear_in_zero(node: Node) -> Node | None:
    operands = node.args if isinstance(node.op, ops.Contract) else node.args[:1]
    zero = any(fraction(shrunk(arg)) == 0 for arg in operands)
    return build.const(0) if zero and node.legacy_attr != "max" else None


@procedure(["sum"], total(_XS), 3 * x)
def sum_of_broadcast(node: Node) -> Node | None:
    (inner,), axes = node.args, node.legacy_attr[1]
    repeated = [k for k in repeated_axes(inner) if k in axes]
    if not repeated:
        return None
    left = [k - sum(r < k for r in repeated) for k in axes if k not in repeated]
    return build.size(count_elements(inner.shape[k] for k in repeated)) * build.reduce(
        Reduction.SUM, squeezed(inner, repeated), left
    )


@procedure(["contract"], build.contract(u, "i", _XS, "i", ""), x * total(u), FINITE)
def contraction_with_broadcast(node: Node) -> Node | None:
    *labels, out = node.legacy_attr
    for side in (0, 1):
        operand, own, other, others = node.args[side], labels[side], node.args[1 - side], labels[1 - side]
        if not operand.shape:
            return operand * build.broadcast_in_dim(other, [out.index(label) for label in others], node.shape)
        if repeated := repeated_axes(operand):
            own = [label for k, label in enumerate(own) if k not in repeated]
            kept = [label for label in out if label in own or label in others]
            smaller = build.contract(squeezed(operand, repeated), own, other, others, kept)
            return build.broadcast_in_dim(smaller, [out.index(label) for label in kept], node.shape)
    return None


@procedure(["scatter"], build.scatter(Reduction.SUM, build.const(-1), [i], (3,)), -_ONE_HOT)
def scaled_one_hot(node: Node) -> Node | None:
    values = node.args[0]
    scalar = _filling(values)
    if (
        node.legacy_attr != "sum"
        or scalar is None
        or not isinstance(scalar.op, ops.Const | ops.Elementwise)
        or scalar is build.const(1)
    ):
        return None
    ones = build.broadcast_to(build.const(1), values.shape)
    return scalar * build.scatter(Reduction.SUM, ones, node.args[1:], node.shape[: len(node.args) - 1])


@procedure(["sum"], total(x * _ONE_HOT), x, "where the indices are in range")
def sum_of_one_hot(node: Node) -> Node | None:
    """Summing over an axis forgets where along it each value was put."""
    inner, axes, scale = skip_labels(node.args[0]), node.legacy_attr[1], build.const(1)
    if head(inner) == "neg":
        inner, scale = inner.args[0], build.const(-1)
    elif head(inner) == "div":
        inner, scale = inner.args[0], 1 / inner.args[1]
    elif head(inner) == "mul":
        scale, inner = sorted(inner.args, key=lambda arg: len(arg.shape))
    while head(inner) in ("named", "real"):
        inner = inner.args[0]
    if not isinstance(inner.op, ops.Scatter) or inner.legacy_attr != "sum" or scale.shape:
        return None
    values, *indices = inner.args
    if axes[-1] >= len(indices):
        return None
    kept = [k for k in range(len(indices)) if k not in axes]
    if not kept:
        return scale * build.reduce(Reduction.SUM, values, range(len(indices[0].shape)))
    return scale * build.scatter(Reduction.SUM, values, [indices[k] for k in kept], tuple(inner.shape[k] for k in kept))


@procedure(["scatter"], build.scatter(Reduction.SUM, v, [build.iota(3)], (3,)), v)
def scatter_in_order(node: Node) -> Node | None:
    values, *indices = node.args
    return values if len(indices) == 1 and isinstance(indices[0].op, ops.Iota) and values.shape == node.shape else None


RULES: list[Rule] = [
    map_of_broadcast,
    view_of_view,
    view_of_place,
    reshape_of_reshape,
    reshape_as_view,
    linear_in_sign,
    linear_in_zero,
    sum_of_broadcast,
    contraction_with_broadcast,
    scatter_in_order,
    scaled_one_hot,
    sum_of_one_hot,
]
