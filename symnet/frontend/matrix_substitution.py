"""A Tensor that replaces a sympy matrix stays a matrix.

sympy takes a Tensor for a scalar, and would turn `(K*B).subs({K: A, B: C})` into the elementwise product. It has no
hook for the new value, so this module wraps its methods of substitution.
"""

from collections.abc import Mapping
from functools import wraps
from typing import Any

import sympy as sp

from symnet.errors import ShapeError
from symnet.frontend.atom import contains_tensor, to_sympy
from symnet.frontend.lifting import lift
from symnet.frontend.matrices import TensorMatrix
from symnet.frontend.tensor import Tensor
from symnet.ir import Node, build

_subs, _replace, _xreplace = sp.Basic.subs, sp.Basic.replace, sp.Basic._xreplace


def _convert_replacement(old: Any, new: Any) -> Any:
    """Return `new` as a matrix expression if `old` is one and `new` is a Tensor with axes, or a function of one."""
    if not isinstance(old, sp.MatrixExpr) or getattr(new, "is_Matrix", False):
        return new
    if not (isinstance(new, Tensor) or contains_tensor(new)) or not (node := lift(new)).shape:
        return new
    if len(node.shape) == 1 and 1 in old.shape:
        node = _add_matrix_axis(node, is_column=old.cols == 1)
    if len(node.shape) != 2:
        raise ShapeError(f"cannot substitute shape {node.shape} for the matrix {old}, of shape {old.shape}")
    return TensorMatrix(to_sympy(node), *node.shape)


def _add_matrix_axis(vector: Node, is_column: bool) -> Node:
    """Unlike `insert_axes`, this view does not mark a column as meant for broadcasting."""
    return build.view(vector, ((0, (1, 1)),), (*vector.shape, 1) if is_column else (1, *vector.shape))


@wraps(_subs)
def _subs_with_matrices(self: Any, arg1: Any, arg2: Any = None, **options: Any) -> Any:
    if arg2 is not None:
        arg2 = _convert_replacement(arg1, arg2)
    elif isinstance(arg1, Mapping | sp.Dict):
        arg1 = {old: _convert_replacement(old, new) for old, new in arg1.items()}
    elif sp.utilities.iterables.iterable(arg1):
        pairs = [(old, _convert_replacement(old, new)) for old, new in arg1]
        arg1 = set(pairs) if isinstance(arg1, set) else pairs
    return _subs(self, arg1, arg2, **options)


@wraps(_replace)
def _replace_with_matrices(self: Any, query: Any, value: Any, *args: Any, **options: Any) -> Any:
    return _replace(self, query, _convert_replacement(query, value), *args, **options)


def _xreplace_matrix(self: Any, rule: Any) -> tuple[Any, bool]:
    new, is_changed = _xreplace(self, rule)
    return _convert_replacement(self, new), is_changed


sp.Basic.subs = _subs_with_matrices
sp.Basic.replace = _replace_with_matrices
sp.MatrixExpr._xreplace = _xreplace_matrix
