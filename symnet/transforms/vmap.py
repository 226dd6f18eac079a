"""One node for all of a loop's steps at once: the same operation, with a leading axis for the step."""

from collections.abc import Callable, Sequence

from symnet.ir import IndexMap, Loop, Node, Shape, Size, build, legacy, ops


def is_row(node: Node, loop: Loop) -> bool:
    """Whether it is xs[t], of an outer array with one row for each step."""
    if not isinstance(node.op, ops.Gather) or node.args[1:] != (build.counter(loop),):
        return False
    return loop not in node.args[0].loops and node.args[0].shape[0] == loop.length


def with_steps(node: Node, args: Sequence[Node], length: Size) -> Node:
    """`args` are the node's operands, each either as it is or with the leading axis. At least one has it."""
    return RULES[node.legacy_op](node, args, length)


def _has_steps(old: Node, new: Node) -> bool:
    return len(new.shape) > len(old.shape)


def _stepped(old: Node, new: Node, length: Size) -> Node:
    return new if _has_steps(old, new) else build.broadcast_to(new, (length, *old.shape))


def _map(node: Node, args: Sequence[Node], length: Size) -> Node:
    operands = [
        build.insert_axes(new, range(1, 1 + len(node.shape) - len(old.shape))) if _has_steps(old, new) else new
        for old, new in zip(node.args, args)
    ]
    return legacy.apply(node.legacy_attr, *operands)


def _contract(node: Node, args: Sequence[Node], length: Size) -> Node:
    a_axes, b_axes = (
        ["t"] * _has_steps(old, new) + list(axes) for old, new, axes in zip(node.args, args, node.legacy_attr)
    )
    return build.contract(args[0], a_axes, args[1], b_axes, ["t", *node.legacy_attr[2]])


def _reduce(node: Node, args: Sequence[Node], length: Size) -> Node:
    how, axes = node.legacy_attr
    return build.reduce(how, args[0], [axis + 1 for axis in axes])


def _widened(index_map: IndexMap, domain: Shape) -> IndexMap:
    return ((0, (1,) + (0,) * len(domain)), *((offset, (0, *coefficients)) for offset, coefficients in index_map))


def _indices(node: Node, args: Sequence[Node], length: Size) -> list[Node]:
    """The step as one more index, and then the node's own."""
    indices = [_stepped(old, new, length) for old, new in zip(node.args[1:], args[1:])]
    return [build.broadcast_in_dim(build.iota(length), [0], indices[0].shape), *indices]


def _gather(node: Node, args: Sequence[Node], length: Size) -> Node:
    indices = _indices(node, args, length)
    return build.gather(args[0], *(indices if _has_steps(node.args[0], args[0]) else indices[1:]))


def _scatter(node: Node, args: Sequence[Node], length: Size) -> Node:
    sizes = (length, *node.shape[: len(args) - 1])
    return build.scatter(node.legacy_attr, _stepped(node.args[0], args[0], length), _indices(node, args, length), sizes)


RULES: dict[str, Callable[[Node, Sequence[Node], Size], Node]] = {
    "named": lambda node, args, length: args[0],
    "map": _map,
    "contract": _contract,
    "reduce": _reduce,
    "reshape": lambda node, args, length: build.reshape(args[0], (length, *node.shape)),
    "view": lambda node, args, length: build.view(
        args[0], _widened(node.legacy_attr, node.shape), (length, *node.shape)
    ),
    "place": lambda node, args, length: build.view_transpose(
        args[0], _widened(node.legacy_attr, node.args[0].shape), (length, *node.shape)
    ),
    "gather": _gather,
    "scatter": _scatter,
}
