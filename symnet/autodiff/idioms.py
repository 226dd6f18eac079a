"""Spellings whose meaning the rewrite rules would lose. They are made explicit before any rule runs."""

from collections.abc import Sequence
from typing import NamedTuple

import sympy as sp

from symnet.autodiff.flow import ONE, conjunction, negation
from symnet.autodiff.proofs import is_stored_finite
from symnet.ir import Node, build, fn, legacy, ops, skip_labels, topological_sort, transform
from symnet.rewrite.peek import MOVES, core
from symnet.transforms.integers import get_operation, is_discontinuous, use_integer_arithmetic

MAX_STEP_DEPTH = 2  # Of nested selections between constants, as in Heaviside.


class Selection(NamedTuple):
    """A product with a condition among its factors: `value` where `condition` holds, and 0 elsewhere."""

    condition: Node
    value: Node


def make_idioms_explicit(roots: Sequence[Node]) -> list[Node]:
    """Return equal `roots` with products that mask as selections, and with exact tests for NaN and on integers."""
    roots = use_integer_arithmetic(roots, is_discontinuous)
    order = topological_sort(roots)
    if not any(node.kind == "bool" for node in order):
        return roots
    return transform(roots, IdiomRewriter().rewrite)


class IdiomRewriter:
    """Visits operands before their users."""

    def __init__(self) -> None:
        self.selections: dict[Node, Selection] = {}
        self.random: set[Node] = set()
        self.per_row: set[Node] = set()

    def rewrite(self, node: Node) -> Node:
        result = node
        selection = self.selections.get(node.args[0]) if node.args else None
        if get_operation(node) == "ne" and selection and selection.value is ONE and _is_constant(node.args[1], 0):
            result = build.broadcast_to(selection.condition, node.shape)  # A product of conditions, as a condition.
        elif get_operation(node) in ("eq", "ne", "lt", "le"):
            result = build.rebuild(node, [_keep_nan(operand) for operand in node.args])
        elif isinstance(node.op, ops.Contract):
            result = self._mask_contraction(node)
        elif node.kind != "bool" and (selection := self._find_selection(node)):
            if get_operation(node) in ("mul", "div") and not self._is_handled_by_rules(node):
                result = _select(selection, node)
            self.selections[result] = selection
        if isinstance(node.op, ops.Uniform) or not self.random.isdisjoint(node.args):
            self.random.add(result)
        if (isinstance(node.op, ops.Input) and not node.op.shared) or not self.per_row.isdisjoint(node.args):
            self.per_row.add(result)
        return result

    def _get_selection(self, node: Node) -> Selection | None:
        if node.kind == "bool" and self._is_mask(node):
            return Selection(node, ONE)
        return self.selections.get(node)

    def _is_mask(self, condition: Node) -> bool:
        """Dropout excludes nothing for sure. A one-hot vector or an identity matrix is a value, with its own rules."""
        condition = core(condition)
        is_one_hot = get_operation(condition) in ("eq", "ne") and any(
            isinstance(core(x).op, ops.Iota) for x in condition.args
        )
        return not is_one_hot and not isinstance(condition.op, ops.Const) and condition not in self.random

    def _find_selection(self, node: Node) -> Selection | None:
        operation = get_operation(node)
        if operation == "where":
            return self._find_step(node)
        if operation not in ("mul", "div", "sub", "neg", "real", "int", "named", *MOVES):
            return None
        found = [self._get_selection(operand) for operand in node.args]
        if operation == "sub":
            is_complement = _is_constant(node.args[0], 1) and found[1] and found[1].value is ONE
            return Selection(negation(found[1].condition), ONE) if is_complement and found[1] else None
        if operation != "mul":
            found[1:] = [None] * len(found[1:])
        if not any(found):
            return None
        condition = conjunction(dict.fromkeys(selection.condition for selection in found if selection))
        values = [selection.value if selection else operand for selection, operand in zip(found, node.args)]
        if operation == "mul":
            return Selection(condition, _multiply(values[0], values[1], node))
        if operation in MOVES:
            condition = build.rebuild(node, [build.broadcast_to(condition, node.args[0].shape), *node.args[1:]])
        if operation in ("div", "neg"):
            return Selection(condition, build.rebuild(node, values))
        return Selection(condition, ONE if values[0] is ONE and operation != "named" else node)

    def _find_step(self, node: Node) -> Selection | None:
        """Return the selection for a `where` between constants of which one is 0."""
        condition, on_true, on_false = node.args
        levels = _get_levels(node)
        if not all(isinstance(level.op, ops.Const) for level in levels) or not self._is_mask(condition):
            return None
        if len(levels) == 2 and condition.kind == "bool" and _is_constant(on_false, 0):
            return Selection(condition, ONE if _is_constant(on_true, 1) else on_true)
        return Selection(fn.ne(node, 0), node) if any(_is_constant(x, 0) for x in levels) else None

    def _is_handled_by_rules(self, product: Node) -> bool:
        """Return whether the only condition of `product` is a bare operand, which a rewrite rule makes a selection."""
        first, *others = filter(self._get_selection, product.args)
        is_step = get_operation(first) == "where" and all(
            isinstance(level.op, ops.Const) for level in _get_levels(first)
        )
        is_bare = first.kind == "bool" or (is_step and build.const(0) in _get_levels(first))
        return product.legacy_attr == "mul" and is_bare and not others

    def _mask_contraction(self, node: Node) -> Node:
        """Mask an operand by the other's condition, as in `valid @ x`, if it has all the axes of that condition."""
        operands = list(node.args)
        for position, operand in enumerate(node.args):
            mask, mask_labels, labels = (
                node.args[1 - position],
                node.legacy_attr[1 - position],
                node.legacy_attr[position],
            )
            selection = self._get_selection(mask)
            if not selection or is_stored_finite(operand):
                continue
            condition = selection.condition
            if mask in self.per_row and operand not in self.per_row:  # It would copy a shared operand for each row.
                continue
            own = mask_labels[len(mask_labels) - len(condition.shape) :]
            if all(label in labels or size == 1 for label, size in zip(own, condition.shape)):
                axes = [None if size == 1 else labels.index(label) for label, size in zip(own, condition.shape)]
                operands[position] = build.where(build.broadcast_in_dim(condition, axes, operand.shape), operand, 0)
        return build.rebuild(node, operands)


def _multiply(first: Node, second: Node, product: Node) -> Node:
    if ONE in (first, second):
        return second if first is ONE else first
    return (first if second.kind == product.kind else _convert(first, product)) * second


def _convert(value: Node, like: Node) -> Node:
    return value if value.kind == like.kind else legacy.apply(like.kind, value)


def _select(selection: Selection, product: Node) -> Node:
    return build.broadcast_to(_convert(build.where(selection.condition, selection.value, 0), product), product.shape)


def _is_constant(node: Node, value: int) -> bool:
    return isinstance(node.op, ops.Const) and float(node.legacy_attr) == value


def _get_levels(node: Node, depth: int = MAX_STEP_DEPTH) -> list[Node]:
    """Return the branches of nested selections."""
    if not depth or get_operation(node) != "where":
        return [node]
    return [level for branch in node.args[1:] for level in _get_levels(branch, depth - 1)]


def _keep_nan(operand: Node) -> Node:
    """In a comparison, `x - x` and `0 * x` test whether x is finite, so they must not be simplified to 0."""
    inner = skip_labels(operand)
    if inner.kind != "real" or get_operation(inner) not in ("sub", "mul"):
        return operand
    x, other = sorted(map(skip_labels, inner.args), key=lambda node: isinstance(node.op, ops.Const))
    is_zero = other is x if inner.legacy_attr == "sub" else _is_constant(other, 0)
    return build.where(fn.abs(x) < sp.oo, 0, sp.nan) if is_zero else operand
