"""Gradients of models written in plain sympy, as plain sympy in the user's own symbols."""

from typing import Any

import sympy as sp

from symnet.ir import FUNCTIONS, Node, fn, ops, topological_sort

# With no temporaries a formula is a tree, which sympy walks by recursion.
LARGEST_TREE, DEEPEST_TREE = 200_000, 150
MATRIX_COST = 20  # Each matrix operator walks its operands again.


class _NotPlain(Exception):
    """Sympy has no way to say it."""


def plain(root: Node) -> sp.Basic | None:
    """The value in sympy's own classes, or None if it has no such form of a workable size."""
    nodes = topological_sort([root])
    sizes: dict[Node, int] = {}
    depths: dict[Node, int] = {}
    for node in nodes:
        sizes[node] = min((MATRIX_COST if node.shape else 1) + sum(sizes[arg] for arg in node.args), LARGEST_TREE)
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
    if sizes[root] >= LARGEST_TREE or depths[root] > DEEPEST_TREE:
        return None
    try:
        values: dict[Node, Any] = {}
        factors: dict[Node, list[Any]] = {}
        for node in nodes:
            operands = [values[arg] for arg in node.args]
            if node.op in (fn.mul, fn.neg) and not any(map(_is_matrix, operands)):
                # Multiplied all at once, as sp.diff does. Two at a time, 2 (a - b) c would become (2a - 2b) c.
                factors[node] = [x for arg in node.args for x in factors.get(arg, [_number(values[arg])])]
                factors[node] += [sp.S.NegativeOne] * (node.legacy_attr == "neg")
                values[node] = sp.Mul(*factors[node])
            else:
                values[node] = _convert(node, operands)
        return _number(values[root])
    except _NotPlain:
        return None


def _convert(node: Node, operands: list[Any]) -> Any:
    """A value with one element is a scalar; any other is a matrix expression, with a vector as a column."""
    if len(node.shape) > 2 or node.legacy_op not in _RULES:
        raise _NotPlain
    return _RULES[node.legacy_op](node, *operands)


def _matrix_shape(node: Node) -> tuple[Any, ...]:
    return (*node.shape, 1, 1)[:2]


def _fitted(node: Node, value: Any) -> Any:
    return value[0, 0] if _is_matrix(value) and value.shape == (1, 1) else value


def _is_matrix(value: Any) -> bool:
    return isinstance(value, sp.MatrixExpr)


def _number(value: Any) -> Any:
    is_truth = isinstance(value, sp.logic.boolalg.Boolean) and not isinstance(value, sp.Symbol)
    return sp.Piecewise((1, value), (0, True)) if is_truth else value


def _truth(value: Any) -> Any:
    return value if _number(value) is not value else sp.Ne(value, 0)


def _leaf(node: Node) -> Any:
    symbol = node.legacy_attr if isinstance(node.op, ops.Placeholder) else node.legacy_attr.symbol
    if symbol is None:
        raise _NotPlain
    return _fitted(node, symbol)


def _scalar_function(node: Node, operands: list[Any]) -> Any:
    tests = {"where": 1, "and": 2, "or": 2, "not": 1}.get(node.legacy_attr, 0)
    return FUNCTIONS[node.legacy_attr].formula(*map(_truth, operands[:tests]), *map(_number, operands[tests:]))


def _map(node: Node, *operands: Any) -> Any:
    matrices = list(dict.fromkeys(filter(_is_matrix, operands)))
    if not matrices:
        return _scalar_function(node, list(operands))
    if len(node.shape) == 2:
        operands = tuple(x.T if len(arg.shape) == 1 and _is_matrix(x) else x for x, arg in zip(operands, node.args))
    full = [_repeated(x, node) for x in operands]
    scaled = not all(map(_is_matrix, operands))
    if node.legacy_attr in ("add", "sub", "neg"):
        return FUNCTIONS[node.legacy_attr].formula(*full)
    if node.legacy_attr == "mul":
        return _scaled(*map(_number, operands)) if scaled else _hadamard(*full)
    if node.legacy_attr == "div":
        return (
            operands[0] / operands[1]
            if not _is_matrix(operands[1])
            else sp.HadamardProduct(full[0], full[1].applyfunc(lambda x: 1 / x))
        )
    if node.legacy_attr == "where":
        return sp.HadamardProduct(full[0], full[1]) + sp.HadamardProduct(full[0].applyfunc(lambda c: 1 - c), full[2])
    if len(matrices) > 1:
        raise _NotPlain
    x = sp.Dummy("x", real=True)
    formula = _number(_scalar_function(node, [x if _is_matrix(operand) else operand for operand in operands]))
    return next(whole for whole, part in zip(full, operands) if _is_matrix(part)).applyfunc(sp.Lambda(x, formula))


def _scaled(a: Any, b: Any) -> Any:
    """Unevaluated, so that 2 (A - B) is not multiplied out."""
    return sp.MatMul(*((b, a) if _is_matrix(a) else (a, b)))


def _hadamard(a: Any, b: Any) -> Any:
    """With scalar factors in front."""
    (p, a), (q, b) = (x.as_coeff_matrices() if isinstance(x, sp.MatMul) else (1, [x]) for x in (a, b))
    return p * q * sp.HadamardProduct(*(sp.MatMul(*x) if len(x) > 1 else x[0] for x in (a, b)))


def _repeated(value: Any, node: Node) -> Any:
    rows, columns = _matrix_shape(node)
    if (rows, columns) == (1, 1):
        return value
    if not _is_matrix(value):
        return _number(value) * sp.OneMatrix(rows, columns) if value != 0 else sp.ZeroMatrix(rows, columns)
    value = value if value.rows == rows else sp.OneMatrix(rows, 1) * value
    return value if value.cols == columns else value * sp.OneMatrix(1, columns)


def _oriented(value: Any, node: Node, labels: tuple, rows: Any, columns: Any) -> Any:
    """The matrix whose axes have these two labels."""
    own = (*labels, None, None)[:2]
    long = [label if size != 1 else None for label, size in zip(own, _matrix_shape(node))]
    if all(label in (None, wanted) for label, wanted in zip(long, (rows, columns))):
        return value
    if all(label in (None, wanted) for label, wanted in zip(long, (columns, rows))):
        return value.T
    raise _NotPlain


def _contract(node: Node, *values: Any) -> Any:
    out = node.legacy_attr[2]
    rows, columns = (*out, None, None)[:2]
    sides = list(zip(values, node.args, node.legacy_attr))
    long = [[label for label, size in zip(labels, x.shape) if size != 1] for _, x, labels in sides]
    summed = [label for label in long[0] if label not in out]
    if len(summed) == 2:
        a, b = (_oriented(*side, *summed) for side in sides)
        return sp.Trace(a.T * b)
    if not summed and set(long[0]) == set(long[1]) and long[0]:
        return sp.HadamardProduct(*(_oriented(*side, rows, columns) for side in sides))
    if not all(long):
        a, b = (_oriented(*side, rows, columns) for side in sides)
        return _number(a) * _number(b)
    left, right = sides[::-1] if rows in long[1] or columns in long[0] else sides
    inner = summed[0] if summed else None
    return _fitted(node, _oriented(*left, rows, inner) * _oriented(*right, inner, columns))


def _reduce(node: Node, value: Any) -> Any:
    how, axes = node.legacy_attr
    if not _is_matrix(value):
        return value
    if how == "max":
        raise _NotPlain
    value = value.applyfunc(sp.exp) if how == "logsumexp" else value
    value = value * sp.OneMatrix(value.cols, 1) if 1 in axes and value.cols != 1 else value
    value = _fitted(node, (sp.OneMatrix(1, value.rows) * value).T if 0 in axes else value)
    return value if how == "sum" else value.applyfunc(sp.log) if _is_matrix(value) else sp.log(value)


def _reshape(node: Node, value: Any) -> Any:
    if _is_matrix(value) and 1 not in (value.shape if 1 in _matrix_shape(node) else ()):
        raise _NotPlain
    return value.T if _is_matrix(value) and value.shape != _matrix_shape(node) else value


def _steps(node: Node, small: Node) -> list[tuple[Any, int | None]]:
    """For the rows and the columns that a view or place indexes: where they start, and the axis that they follow."""
    steps: list[tuple[Any, int | None]] = []
    for offset, coefficients in node.legacy_attr:
        axes = [k for k, c in enumerate(coefficients) if c and small.shape[k] != 1]
        if len(axes) > 1 or any(coefficients[k] != 1 for k in axes):
            raise _NotPlain
        steps.append((offset, axes[0] if axes else None))
    return [*steps, (0, None), (0, None)][:2]


def _picker(large: Node, small: Node, steps: list[tuple[Any, int | None]], side: int) -> Any:
    """The columns of the identity that pick the small array's rows (or columns) out of the large one's."""
    size, (start, axis) = _matrix_shape(large)[side], steps[side]
    count = 1 if axis is None else small.shape[axis]
    if count == size:
        return sp.Identity(size)
    if not all(isinstance(n, int) for n in (size, start, count)):
        raise _NotPlain
    return sp.ImmutableSparseMatrix(size, count, {(start + k, k): 1 for k in range(count)})


def _view(node: Node, value: Any) -> Any:
    if not _is_matrix(value):
        return _repeated(value, node)
    (top, down), (left, across) = steps = _steps(node, node)
    if down is None and across is None:
        return _repeated(value[top, left], node)
    if down == across:
        return _diagonal(value, node, node.args[0]) * sp.OneMatrix(value.cols, 1)
    part = _picker(node.args[0], node, steps, 0).T * value * _picker(node.args[0], node, steps, 1)
    return _repeated(part.T if down == 1 or across == 0 else part, node)


def _place(node: Node, value: Any) -> Any:
    (x,) = node.args
    (_, down), (_, across) = steps = _steps(node, x)
    if down == across is not None:
        return _diagonal(_repeated(value, node), x, node)
    if any(size != 1 and axis not in (down, across) for axis, size in enumerate(x.shape)):
        raise _NotPlain
    part = value.T if down == 1 or across == 0 else value
    return _fitted(node, sp.MatMul(_picker(node, x, steps, 0), part, _picker(node, x, steps, 1).T).doit(deep=False))


def _diagonal(matrix: Any, vector: Node, square: Node) -> Any:
    """The matrix, with zeros off its diagonal. Sympy's DiagMatrix would call a SAT solver at each use."""
    if len(vector.shape) != 1 or square.shape != 2 * vector.shape:
        raise _NotPlain
    return sp.HadamardProduct(matrix, sp.Identity(matrix.rows))


_RULES: dict[str, Any] = {
    "const": lambda node: sp.S(bool(node.legacy_attr)) if node.kind == "bool" else node.legacy_attr,
    "size": lambda node: node.legacy_attr,
    "input": _leaf,
    "param": _leaf,
    "symbol": _leaf,
    "named": lambda node, value: value,
    "mean": lambda node, value: value,
    "map": _map,
    "contract": _contract,
    "reduce": _reduce,
    "reshape": _reshape,
    "view": _view,
    "place": _place,
}
