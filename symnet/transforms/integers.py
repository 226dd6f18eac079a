"""Integer arithmetic for reals that are integers by construction.

A power, and a constant of more than 32 bits, have the kind "real". That rounds `k**2` and `k + 2**40`, which does no
harm in a formula, but changes a remainder or a comparison. So what such an op reads is computed in integers.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from symnet.ir import build, fn, ops
from symnet.ir.debug_info import inherit_debug_info
from symnet.ir.node import Node
from symnet.ir.traversal import topological_sort

MAX_EXPONENT = 64  # A larger power of any integer but 0 and ±1 overflows.
DISCONTINUOUS_OPS = {"mod", "floordiv", "int", "lt", "le", "eq", "ne"}
CLOSED_OPS = {"add", "sub", "mul", "neg", "abs", "sign", "max", "min", "floor", "ceil", "mod", "floordiv", "where"}
CLOSED_OPS |= {"named", "view", "reshape", "gather", "place", "contract", "sum", "stack", "carry", "final"}


def is_discontinuous(node: Node) -> bool:
    """Return whether rounding an operand of `node` can change its value by much more than the rounding error."""
    return isinstance(node.op, ops.Elementwise) and node.legacy_attr in DISCONTINUOUS_OPS


def use_integer_arithmetic(roots: Sequence[Node], needs_exact_operands: Callable[[Node], bool]) -> list[Node]:
    """Return equal `roots`, in which the nodes that `needs_exact_operands` selects read integers where they can."""
    order = topological_sort(roots)
    readers = [node for node in order if needs_exact_operands(node) and any(x.kind == "real" for x in node.args)]
    converted = _find_convertible(order, readers) if readers else set()
    if not converted:
        return list(roots)
    integers: dict[Node, Node] = {}  # As `new`, but a converted node has the kind "int".
    new: dict[Node, Node] = {}
    for node in order:
        if isinstance(node.op, ops.Scan):
            carries = [(node.legacy_attr, k) for k in range(len(node.args) // 2)] * 2
            operands = [(integers if carry in converted else new)[x] for x, carry in zip(node.args, carries)]
        else:
            operands = [(integers if node in converted else new)[x] for x in node.args]
        is_carry_converted = isinstance(node.op, ops.Carry | ops.Final) and _get_carry_key(node) in converted
        result = _build_integer(node, operands) if node in converted or is_carry_converted else None
        result = integers[node] = result or build.rebuild(node, operands)
        inherit_debug_info(result, node)
        if isinstance(node.op, ops.Const | ops.ConstArray):
            new[node] = node
        else:
            new[node] = result if result.kind == node.kind else fn.real(result)
    return [new[root] for root in roots]


def _find_convertible(order: Sequence[Node], readers: Sequence[Node]) -> set[Any]:
    """Return the `readers` whose real operands are all integers, with those operands' nodes and (loop, k) carries."""
    sources: dict[Any, list[Any]] = {}
    for node in order:
        if isinstance(node.op, ops.Scan):
            sources |= {(node.legacy_attr, k): _select_reals(pair) for k, pair in enumerate(ops.get_carry_pairs(node))}
        elif isinstance(node.op, ops.Carry | ops.Final):
            sources[node] = [_get_carry_key(node)]
        else:
            sources[node] = _select_reals(get_value_operands(node))
    users: dict[Any, list[Any]] = defaultdict(list)
    for user, operands in sources.items():
        for operand in operands if isinstance(user, tuple) or user.kind == "real" else ():
            users[operand].append(user)
    fractional = [node for node in order if node.kind == "real" and not _preserves_integers(node)]
    inexact = set(topological_sort([*fractional, *(key for key in users if key not in sources)], users.__getitem__))
    return set(topological_sort([node for node in readers if inexact.isdisjoint(sources[node])], sources.__getitem__))


def _select_reals(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.kind == "real"]


def _get_carry_key(node: Node) -> tuple:
    return node.legacy_attr if isinstance(node.op, ops.Carry) else (node.args[0].legacy_attr, node.legacy_attr)


def _preserves_integers(node: Node) -> bool:
    """Return whether the real `node` is an integer if its operands are."""
    if isinstance(node.op, ops.Const):
        return bool(node.legacy_attr.is_Integer)
    if isinstance(node.op, ops.ConstArray):
        return is_integer_array(node)
    if get_operation(node) == "pow":
        exponent = node.args[1]
        return (
            isinstance(exponent.op, ops.Const) and exponent.kind == "int" and 0 < exponent.legacy_attr <= MAX_EXPONENT
        )
    return get_operation(node) in CLOSED_OPS and not (isinstance(node.op, ops.Scatter) and node.legacy_attr == "max")


def _build_integer(node: Node, operands: Sequence[Node]) -> Node:
    if get_operation(node) == "pow":
        return reduce(operator.mul, [operands[0]] * int(operands[1].legacy_attr))
    if isinstance(node.op, ops.Const | ops.ConstArray | ops.Carry):
        return replace(node.op, kind="int")()
    return build.rebuild(node, operands)


def is_integer_array(node: Node) -> bool:
    """Return whether the constant array `node` was given as integers, whatever its kind."""
    return node.op.values.dtype.kind == "i"


def get_operation(node: Node) -> str:
    """Return the function of a map, the combining operation of a scatter or a reduction, or else the op."""
    return (
        node.legacy_attr
        if isinstance(node.op, ops.Elementwise | ops.Scatter)
        else node.legacy_attr[0]
        if isinstance(node.op, ops.Reduce)
        else node.legacy_op
    )


def get_value_operands(node: Node) -> Sequence[Node]:
    """Return the operands whose values `node` takes: not its indices, its conditions or its loop."""
    if isinstance(node.op, ops.Gather | ops.Scatter) or (node.op is fn.masked):
        return node.args[:1]
    return node.args[1:] if isinstance(node.op, ops.Stack) or (node.op is fn.where) else node.args
