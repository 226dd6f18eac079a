"""Rejects reductions of a scalar that were meant for the batch, as in `x - x.mean()` of a scalar Input.

A Tensor is one example, so reducing a scalar leaves it as it is. That is harmless for a sum or mean that goes into the
loss linearly, since the loss is averaged over the batch. So such a result is only tagged, and its uses are checked.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy as sp

from symnet.errors import ShapeError
from symnet.frontend.variables import describe, find_variables
from symnet.ir import Node, ops, skip_labels, topological_sort
from symnet.ir.shapes import count_elements


class ScalarReduction(NamedTuple):
    """The tag of a Tensor that is computed from a reduction of one element."""

    name: str
    operand: Node


class ScalarMean(sp.Function):
    """`ScalarMean(value, operand)` is `value`. It carries the tag of the mean of `operand` through sympy."""

    is_real = True

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return sp.S.One if argindex == 1 else sp.S.Zero


def tag_reduction(name: str, operand: Node, axis: Any = None) -> ScalarReduction | None:
    """Return the tag for the reduction `name` of `operand` over `axis`, or raise ShapeError if no use is harmless."""
    is_input = isinstance(operand.op, ops.Input) and not operand.op.shared
    if operand.shape:
        if count_elements(operand.shape) != 1:
            return None
        # Generic code, such as a softmax or a layer norm, may reduce a computed value that happens to have one element.
        is_suspect = is_input or (name == "mean" and axis in (None, 0) and _find_row_variables(operand))
        return ScalarReduction(name, operand) if is_suspect else None
    if not _find_row_variables(operand):
        return None
    reduction = ScalarReduction(name, operand)
    if name == "sum" or (name == "mean" and not is_input):
        return reduction
    raise make_batch_error(reduction)


def propagate_tag(
    function: str, operands: Sequence[Node], tags: Sequence[ScalarReduction | None]
) -> ScalarReduction | None:
    """Return the tag of an elementwise `function`'s result, or raise ShapeError if it needs a batch statistic."""
    result_tags = []
    for index, tag in enumerate(tags):
        if tag is None:
            continue
        others = [operand for operand, other_tag in zip(operands, tags) if other_tag is None]
        if function not in ("add", "mul", "where") and skip_labels(tag.operand) in map(skip_labels, others):
            raise make_batch_error(tag)  # x - mean(x)
        if function in ("add", "sub"):
            reject_centering(tag, operands[index], others, -1 if function == "sub" else 1)
        if tag.operand.shape:
            result_tags += [tag] if function in ("add", "sub", "neg", "mul", "div") else []
            continue
        is_divisor = function == "div" and index == 1
        is_scaled = function in ("mul", "div") and not is_divisor and not all(tags)
        if tag.name == "mean" and not is_scaled and function not in ("add", "sub", "neg", "where"):
            raise make_batch_error(tag)  # sqrt(mean(r**2))
        if is_divisor and _find_row_variables(operands[0]) & _find_row_variables(tag.operand):
            raise make_batch_error(tag)  # sum(x * y) / sum(x**2)
        result_tags.append(tag)
    return max(result_tags, key=lambda tag: (not tag.operand.shape, tag.name == "mean"), default=None)


def reject_centering(tag: ScalarReduction, term: Node, others: Sequence[Node], sign: int = 1) -> None:
    """Raise ShapeError if the reduction in `term` cancels its own operand in `others`, as in `3*z - 3*mean(z)`.

    `sign` is -1 if `others` are subtracted from `term`, or `term` from them.
    """
    cancelling_signs = {-sign * other_sign for other_sign in _find_signs(tag.operand, others)}
    if cancelling_signs and cancelling_signs & _find_signs(tag.operand, [term]):
        raise make_batch_error(tag)


def _find_signs(value: Node, roots: Sequence[Node]) -> set[int]:
    """Return the signs of the coefficients of `value`, where `roots` are linear in it."""
    terms = topological_sort([(root, 1) for root in roots], _get_linear_operands)
    return {sign for node, sign in terms if node is skip_labels(value)}


def _get_linear_operands(term: tuple[Node, int]) -> list[tuple[Node, int]]:
    """The operands in which a node is linear, with their signs. A factor that is not a constant counts as positive."""
    node, sign = term
    match node.legacy_attr if isinstance(node.op, ops.Elementwise) else node.legacy_op:
        case "named" | "add":
            return [(operand, sign) for operand in node.args]
        case "reduce" | "view" | "reshape" if count_elements(node.args[0].shape) == 1:
            return [(node.args[0], sign)]
        case "neg":
            return [(node.args[0], -sign)]
        case "sub":
            return [(node.args[0], sign), (node.args[1], -sign)]
        case "mul" | "div":
            pairs = [node.args, node.args[::-1]] if node.legacy_attr == "mul" else [node.args]
            return [
                (
                    operand,
                    -sign if isinstance(factor.op, ops.Const) and factor.legacy_attr.is_extended_negative else sign,
                )
                for operand, factor in pairs
                if not _find_row_variables(factor)
            ]
    return []


def make_batch_error(reduction: ScalarReduction) -> ShapeError:
    name, operand = reduction
    return ShapeError(
        f"the {name} of {describe(operand)} covers a single element, because a Tensor is one example and cannot see "
        f"the batch. For the {name} over all rows, compute it in NumPy, or declare the data as one vector, as in "
        f"sn.Input('x', sp.Symbol('n')). For each row's own value, leave the {name} out"
    )


def _find_row_variables(node: Node) -> set[Node | sp.Basic]:
    """The variables of `node` that may differ between rows. A plain symbol has no role until `compile`."""
    variables = find_variables(node)
    return {x for x in variables if not isinstance(x, Node) or (isinstance(x.op, ops.Input) and not x.op.shared)}
