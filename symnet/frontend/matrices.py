"""sympy's matrix expressions, imported by structure: its own matrix calculus is never asked."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symnet.errors import ShapeError, SymnetError
from symnet.frontend import shapes
from symnet.frontend.indexing import index
from symnet.frontend.products import einsum, matmul
from symnet.ir import Node, Reduction, build, fn, ops

# Of a square matrix, each of these is commonly read as a power series of matrices.
MATRIX_FUNCTIONS = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "Pow", "sin", "cos", "tan", "sinh", "cosh")


class TensorMatrix(sp.MatrixExpr):
    """`TensorMatrix(expression, rows, columns)` is a Tensor with two axes, as an operand of sympy's matrix algebra."""

    @property
    def shape(self) -> tuple[sp.Expr, ...]:
        return self.args[1:]

    def _entry(self, i: Any, j: Any, **hints: Any) -> sp.Expr:
        return MatrixElement(self, i, j)


def reject_matrix_function(expr: Any) -> None:
    """Raise SymnetError for a function such as `sp.exp(K)` of a square matrix K."""
    name = type(expr).__name__
    for arg in expr.args if name in MATRIX_FUNCTIONS else ():
        if arg.is_Matrix and arg.rows == arg.cols != 1:
            raise SymnetError(
                f"{name} of a square matrix of shape {arg.shape} is ambiguous. To apply it to each element, write "
                f"K.applyfunc(...) or use sn.Tensor(K). The matrix function is not compiled: write it out, as a series "
                "in K**n or with sympy's methods of an explicit Matrix, such as sp.Matrix(...).exp()"
            )


def identity(rows: Any, columns: Any) -> Node:
    return fn.real(fn.eq(build.insert_axes(build.iota(rows), [1]), build.iota(columns)))


def _factors(expr: Any) -> list[Any]:
    """sympy multiplies a transpose out, as in tanh(xᵀ Wᵀ). Putting it back outside shows e and eᵀ to be one value."""
    factors = list(expr.args) if isinstance(expr, sp.MatMul) else [expr]
    for k, factor in enumerate(factors):
        if factor.is_Matrix and not isinstance(factor, sp.MatrixSymbol | TensorMatrix | sp.Transpose):
            mirrors = [x for x in factors if type(x) is type(factor) and x.shape == factor.shape[::-1]]
            if _is_turned(factor):
                factors[k] = sp.Transpose(factor.T)
            elif twins := [x for x in mirrors if x is not factor and not _is_turned(x) and factor == x.T]:
                factors[k] = sp.Transpose(twins[0])
    return factors


def _is_turned(expr: Any) -> bool:
    """Whether each matrix symbol in it is transposed."""
    pending, turned = [expr], False
    while pending:
        part = pending.pop()
        if isinstance(part, sp.MatrixSymbol | TensorMatrix):
            return False
        turned |= isinstance(part, sp.Transpose)
        pending += [] if isinstance(part, sp.Transpose) else [x for x in part.args if isinstance(x, sp.MatrixExpr)]
    return turned


def _transposed(x: Node) -> Node:
    undoes = isinstance(x.op, ops.View) and len(x.args[0].shape) == 2 and x is build.transpose(x.args[0], [1, 0])
    return x.args[0] if undoes else build.transpose(x, [1, 0])


def _product(expr: Any, *factors: Node, trace: bool = False) -> Node:
    scalars = [x for arg, x in zip(expr.args, factors) if not arg.is_Matrix]
    matrices = [x for arg, x in zip(expr.args, factors) if arg.is_Matrix]
    if any(x.shape for x in scalars):
        raise SymnetError(
            "sympy took a value that has axes for a scalar factor of a matrix: write V * z.applyfunc(sp.tanh), "
            "or lift the matrix first, as in sn.Tensor(V) @ t"
        )
    while len(matrices) > 2 and matrices[-1].shape[1] == 1:  # A (B x) needs no product of two matrices.
        matrices[-2:] = [matmul(*matrices[-2:])]
    if len(matrices) > 1 and (trace or expr.shape == (1, 1)):
        whole = build.reshape(_trace_of_product(reduce(matmul, matrices[:-1]), matrices[-1]), () if trace else (1, 1))
    else:
        whole = einsum("ii", matrices) if trace else reduce(matmul, matrices)
    terms = [*scalars, whole]
    return -reduce(operator.mul, terms[1:]) if terms[0] is build.const(-1) else reduce(operator.mul, terms)


def _trace_of_product(a: Node, b: Node) -> Node:
    """One contraction, which never forms A B. That of eᵀe is a sum of squares."""
    if _transposed(a) is b:
        return build.reduce(Reduction.SUM, (a if isinstance(b.op, ops.View) else b) ** 2, [0, 1])
    return einsum("ij,ji", [a, b])


def _traced(expr: Any) -> Any:
    """The trace of a sum is taken term by term, and that of a product from its factors."""
    return [sp.Add(*map(sp.Trace, expr.arg.args))] if isinstance(expr.arg, sp.MatAdd) else _factors(expr.arg)


def _trace(expr: Any, *parts: Node) -> Node:
    if isinstance(expr.arg, sp.MatMul):
        return _product(expr.arg, *parts, trace=True)
    return parts[0] if isinstance(expr.arg, sp.MatAdd) else einsum("ii", parts)


def _power(expr: Any, x: Node) -> Node:
    if not (expr.exp.is_Integer and expr.exp >= 0):
        raise SymnetError(f"cannot compile the matrix power {expr.exp}: only whole powers from 0 up are supported")
    result = x if expr.exp else identity(*x.shape)
    for bit in bin(expr.exp)[3:]:
        result = matmul(result, result)
        result = matmul(result, x) if bit == "1" else result
    return result


def _element(expr: Any, x: Node, *position: Node) -> Node:
    return index(x, [int(k.legacy_attr) if isinstance(k.op, ops.Const) and k.kind == "int" else k for k in position])


def _slice(expr: Any, x: Node) -> Node:
    return index(x, [slice(*expr.rowslice), slice(*expr.colslice)])


def _explicit(expr: Any, *elements: Node) -> Node:
    if any(x.shape for x in elements):
        raise ShapeError("the elements of a sympy Matrix must be scalars: join Tensors with sn.stack or sn.concat")
    flat = shapes.stack(list(elements))
    if expr.shape[1:] == (1,):  # A reshape would mark the column as meant for broadcasting.
        return build.view(flat, ((0, (1, 1)),), expr.shape)
    return build.reshape(flat, expr.shape)


def _blocks(expr: Any, *blocks: Node) -> Node:
    width = expr.blockshape[1]
    return shapes.concat([shapes.concat(list(blocks[k : k + width]), 1) for k in range(0, len(blocks), width)], 0)


def _diagonal(expr: Any, x: Node) -> Node:
    return build.view_transpose(build.reshape(x, expr.shape[:1]), ((0, (1,)), (0, (1,))), expr.shape)


def _kronecker(a: Node, b: Node) -> Node:
    return build.reshape(einsum("ij,kl->ikjl", [a, b]), (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]))


def _first(expr: Any) -> Any:
    return expr.args[:1]


def _all(expr: Any) -> Any:
    return expr.args


def _none(expr: Any) -> Any:
    return ()


# For each class: the operands that are lifted first, and (expression, lifted operands...) -> node.
MATRICES: dict[str, tuple[Callable[[Any], Any], Callable[..., Node]]] = {
    "MatrixSymbol": (_none, lambda m: build.placeholder(m, m.shape)),
    "Identity": (_none, lambda m: identity(*m.shape)),
    "ZeroMatrix": (_none, lambda m: build.broadcast_to(build.const(0.0), m.shape)),
    "OneMatrix": (_none, lambda m: build.broadcast_to(build.const(1.0), m.shape)),
    "ImmutableDenseMatrix": (list, _explicit),
    "ImmutableSparseMatrix": (list, _explicit),
    "ImmutableDenseNDimArray": (lambda m: m.args[0], _explicit),
    "BlockMatrix": (lambda m: list(m.blocks), _blocks),
    "MatMul": (_factors, _product),
    "MatPow": (_first, _power),
    "Transpose": (_all, lambda _, x: _transposed(x)),
    "Adjoint": (_all, lambda _, x: _transposed(x)),
    "Trace": (_traced, _trace),
    "DotProduct": (_all, lambda _, a, b: matmul(shapes.reshape(a, -1), shapes.reshape(b, -1))),
    "HadamardProduct": (_all, lambda _, *factors: reduce(operator.mul, factors)),
    "HadamardPower": (_all, lambda _, x, y: x**y),
    "KroneckerProduct": (_all, lambda _, *factors: reduce(_kronecker, factors)),
    "DiagMatrix": (_all, _diagonal),
    "MatrixElement": (_all, _element),
    "MatrixSlice": (_first, _slice),
}
