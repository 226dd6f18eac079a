"""Checks of the values that are used as conditions."""

import numpy as np

from symnet.errors import SymnetError
from symnet.ir import Node, fn, ops, topological_sort


def convert_to_condition(mask: Node) -> Node:
    """Return `mask` as booleans. Floats are accepted only if they are built from 0 and 1."""
    if mask.kind == "real" and not is_indicator(mask):
        raise SymnetError(
            "a condition must hold booleans, not floats. For a mask of 0.0 and 1.0, write mask != 0 or declare it with "
            "dtype=bool; for an additive mask of 0 and -inf, write mask == 0"
        )
    return mask if mask.kind == "bool" else fn.ne(mask, 0)


def is_indicator(mask: Node) -> bool:
    """Whether it is built from booleans and constants of 0 and 1, as `one_hot`, `bernoulli` and `1 - m * k` are."""
    return all(node.kind == "bool" or _has_only_values(node, (0, 1)) for node in _find_sources(mask))


def is_constant_zero(mask: Node) -> bool:
    """Whether it is built from numeric constants of 0 alone."""
    return all(node.kind != "bool" and _has_only_values(node, (0,)) for node in _find_sources(mask))


def _find_sources(mask: Node) -> list[Node]:
    return [node for node in topological_sort([mask], _get_indicator_operands) if not _get_indicator_operands(node)]


def _get_indicator_operands(node: Node) -> tuple[Node, ...]:
    """The operands from which the node copies or counts. A count is not an additive mask either."""
    if node.kind == "bool":
        return ()
    if isinstance(node.op, ops.Label | ops.View | ops.Reshape | ops.Gather | ops.ViewTranspose) or (
        node.legacy_op,
        node.legacy_attr,
    ) == ("scatter", "sum"):
        return node.args[:1]
    if isinstance(node.op, ops.Contract) or (isinstance(node.op, ops.Reduce) and node.legacy_attr[0] != "logsumexp"):
        return node.args
    if not isinstance(node.op, ops.Elementwise):
        return node.args[1:] if isinstance(node.op, ops.Stack) else ()
    if node.legacy_attr in ("real", "int", "add", "mul", "max", "min", "stop_gradient", "held"):
        return node.args
    if node.legacy_attr == "where":
        return node.args[1:]
    is_complement = node.legacy_attr == "sub" and _is_constant_one(node.args[0])
    return node.args if is_complement else ()


def _is_constant_one(node: Node) -> bool:
    while isinstance(node.op, ops.View):
        node = node.args[0]
    return _has_only_values(node, (1,))


def _has_only_values(node: Node, allowed: tuple[int, ...]) -> bool:
    """Whether it is a constant whose every element is in `allowed`."""
    if not isinstance(node.op, ops.Const | ops.ConstArray):
        return False
    return bool(
        np.isin(node.op.values if isinstance(node.op, ops.ConstArray) else float(node.legacy_attr), allowed).all()
    )
