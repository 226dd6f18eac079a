"""Rewrites that expose the squares in a loss: of a squared norm, and of a square that has been multiplied out."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np

from symnet import autodiff
from symnet.ir import Node, build, evaluate, find_nodes, fn, ops, substitute, topological_sort
from symnet.solvers.patterns import MOVEMENT_OPS, get_concatenated_parts, get_operation, is_shift

ARITHMETIC = ("named", "add", "sub", "neg", "mul", "div", "pow", "exp", "sqrt")
MAX_EXPANDED_NODES = 2000
SAMPLE_COUNT = 32
IDENTITY_TOLERANCE = 1e-11  # Relative to the sum of the squares.


def distribute_square(error: Node, dependent: set[Node]) -> Node | None:
    """`error`², in terms of the squares of its components. None if `error` is a single residual.

    A norm has components, and so has a concatenation of residuals with data and constraints without.
    """

    def get_operands(node: Node) -> Sequence[Node]:
        operation = get_operation(node)
        if node not in dependent:
            return ()
        if operation in ("mul", "div"):
            return node.args
        if operation in ("where", "stack"):
            return node.args[1:]
        if operation in (*MOVEMENT_OPS, "neg", "abs", "gather") or is_shift(node):
            return node.args[:1]
        return get_concatenated_parts(node)

    squares: dict[Node, Node] = {}
    for node in topological_sort([error], get_operands):
        operation, operands = get_operation(node), get_operands(node)
        if node in dependent and (radicand := _get_radicand(node)):
            squares[node] = radicand
        elif any(x in squares for x in operands) or (operation == "add" and _has_constraint(operands, dependent)):
            squared = {x: squares.get(x) or _square(x) for x in operands}
            if operation in ("add", "neg", "abs"):
                squares[node] = reduce(add, squared.values())
            else:
                first = 1 if operation in ("where", "stack") else 0
                others = [squared.get(x, x) for x in node.args[first:]]
                squares[node] = build.rebuild(node, [*node.args[:first], *others])
    return squares.get(error)


def _square(node: Node) -> Node:
    """Padding stays outside the square, where it has no weight."""
    return build.rebuild(node, [node.args[0] ** 2]) if is_shift(node) else fn.real(node) ** 2


def _get_radicand(node: Node) -> Node | None:
    operation = get_operation(node)
    if operation == "hypot":
        return node.args[0] ** 2 + node.args[1] ** 2
    is_root = operation == "pow" and isinstance(node.args[1].op, ops.Const) and float(node.args[1].legacy_attr) == 0.5
    return node.args[0] if operation == "sqrt" or is_root else None


def _has_constraint(parts: Sequence[Node], dependent: set[Node]) -> bool:
    """Whether some of `parts` read rows of data and others do not."""
    has_rows = {
        any(not leaf.op.shared for leaf in find_nodes([part], ops.Input)) for part in parts if part in dependent
    }
    return len(has_rows) == 2


def complete_squares(total: Node, dependent: set[Node]) -> Node | None:
    """The elementwise sum `total` as Σ w r², such as (f - y)² for f² - 2fy + y². None if it has no such form.

    If a sum T is quadratic in an operand y, then T = w r² + remainder with w = T''/2 and r = T'/T''. That is repeated
    on the remainder until it is 0. Each identity is tested at random values of the operands.
    """
    nodes = topological_sort([total], lambda node: node.args if get_operation(node) in ARITHMETIC else ())
    if len(nodes) > MAX_EXPANDED_NODES:
        return None
    operands = [node for node in nodes if get_operation(node) not in (*ARITHMETIC, "const")]
    operands.sort(key=dependent.__contains__)  # Data comes first: it identifies each residual.
    variables = {operand: ops.Param(f"operand {k}")() for k, operand in enumerate(operands)}
    rng = np.random.default_rng(0)
    samples = {variable: rng.uniform(0.5, 1.5, SAMPLE_COUNT) for variable in variables.values()}
    [formula] = substitute([total], variables)
    remainder = formula
    squares: list[Node] = []
    for variable in variables.values():
        first = build.derivative(remainder, variable)
        first, second = autodiff.prepare([first, build.derivative(first, variable)])
        varying = [variable, *(variables[operand] for operand in operands if operand in dependent)]
        if not _is_positive_constant(second, varying, samples):
            continue
        # The weight must not vary with a parameter, even where that dependence cancels.
        [second] = substitute([second], dict.fromkeys(varying, build.const(1.0)))
        squares.append(second / 2 * (first / second) ** 2)
        [remainder] = substitute([remainder - squares[-1]], {variable: build.const(1.0)})
        completed = reduce(add, squares)
        if _are_close(*evaluate([formula, completed], samples)):
            [result] = substitute([completed], {variable: operand for operand, variable in variables.items()})
            return build.broadcast_to(result, total.shape)
    return None


def _is_positive_constant(formula: Node, varying: Sequence[Node], samples: dict[Node, np.ndarray]) -> bool:
    """Whether `formula` is positive, and independent of the variables in `varying`."""
    [values] = evaluate([formula], samples)
    [permuted] = evaluate([formula], samples | {variable: samples[variable][::-1] for variable in varying})
    return not np.any(values <= 0) and _are_close(permuted, values)


def _are_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Samples outside the formula's domain are ignored."""
    actual, expected = np.broadcast_arrays(actual, expected)
    is_finite = np.isfinite(actual) & np.isfinite(expected)
    errors = np.abs(actual[is_finite] - expected[is_finite])
    return bool(errors.size) and errors.max() <= IDENTITY_TOLERANCE * np.abs(expected[is_finite]).max()
