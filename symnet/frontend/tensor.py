"""`Tensor`, the handle through which a user writes a graph."""

import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import sympy as sp
from sympy.core.sympify import _sympy_converter
from sympy.logic.boolalg import Boolean

from symnet.errors import ShapeError, SymnetError
from symnet.frontend import extrema, shapes, variables
from symnet.frontend.atom import to_sympy
from symnet.frontend.broadcasting import check_broadcast, has_new_axis, is_declared_column
from symnet.frontend.copying import PickledNode
from symnet.frontend.indexing import index
from symnet.frontend.lifting import lift, power
from symnet.frontend.products import matmul
from symnet.frontend.scalar_reductions import ScalarMean, ScalarReduction, propagate_tag, tag_reduction
from symnet.frontend.source_locations import Provenance, get_package, mark_used, record_provenance
from symnet.ir import Kind, Node, Reduction, Shape, Size, build, fn, legacy
from symnet.ir.shapes import count_elements, find_symbols

Value = Any  # Whatever `lift` takes: a Tensor, a sympy expression, a number, an array or a list.
Method = Callable[["Tensor", Value], "Tensor"]


def apply_elementwise(name: str, combine: Callable[..., Node], operands: Sequence[Value]) -> Tensor:
    """Apply `combine`, the function called `name`, to the nodes of `operands`, unless the spelling is ambiguous."""
    nodes = list(map(lift, operands))
    check_broadcast(nodes, is_scaling=name in ("mul", "div"), check_constants=not any(map(has_new_axis, operands)))
    tags = [operand._reduction if isinstance(operand, Tensor) else None for operand in operands]
    return wrap_tagged(combine(*nodes), propagate_tag(name, nodes, tags) if any(tags) else None)


def wrap_tagged(node: Node, reduction: ScalarReduction | None) -> Tensor:
    """Return a new Tensor for `node`, with the tag of `scalar_reductions`."""
    tensor = Tensor(node)
    tensor._reduction = reduction
    return tensor


def _operator(name: str, combine: Callable[[Node, Node], Node] | None = None) -> tuple[Method, Method]:
    """Return the method and the reflected method for a binary function of the graph."""
    combine = combine or partial(legacy.apply, name)
    return (
        lambda self, other: apply_elementwise(name, combine, (self, self._operand(other))),
        lambda self, other: apply_elementwise(name, combine, (self._operand(other), self)),
    )


def _logic(name: str, *operands: Node) -> Node:
    if any(x.kind != "bool" for x in operands):
        raise SymnetError("&, |, ^ and ~ take conditions: put each comparison in brackets, as in (x > 0) & (x < 1)")
    return legacy.apply(name, *operands)


def as_kind(dtype: Any) -> Kind:
    kinds: dict[str, Kind] = {"f": "real", "i": "int", "u": "int", "b": "bool"}
    try:
        return kinds[np.dtype(dtype).kind]
    except KeyError, TypeError:
        raise SymnetError(f"dtype must be float, int or bool, not {dtype!r}") from None


class Tensor:
    """A value of one example, with NumPy's operators. `Tensor(x)` lifts a sympy expression, a number or an array.

    It is not a sympy object. sympy sees an undefined function of its variables, so `sp.tanh(t)` is a small formula.
    """

    _provenance: Provenance
    _reduction: ScalarReduction | None = None  # On the handle, since the sum of a scalar is the scalar's own node.
    _op_priority = 100.0  # sympy's operators defer to ours,
    __array_priority__ = 100.0  # and so do those of NumPy's matrices and masked arrays
    __pandas_priority__ = 5000  # and pandas's.
    _iterable = False  # Or sympy would take whatever has `__getitem__` for a list.
    _diff_wrt = True  # sympy asks this of a variable of integration before it converts it.
    __hash__ = object.__hash__

    def __new__(cls, value: Value) -> Tensor:
        if isinstance(value, Tensor):
            return value
        node = lift(value)
        return (Condition if node.kind == "bool" else Tensor)._wrap(node)

    @classmethod
    def _wrap(cls, node: Node) -> Any:
        tensor = super().__new__(cls)
        tensor._provenance = record_provenance(node)
        return tensor

    @property
    def node(self) -> Node:
        mark_used(self._provenance)
        return self._provenance.nodes[0]

    def __repr__(self) -> str:
        name = variables.name_of(self.node)
        return f"{type(self).__name__}({'' if name is None else f'{name!r}, '}shape={self.shape})"

    __str__ = __repr__

    def __copy__(self) -> Tensor:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Return the same formula over new Params, so that a copy of a layer has its own weights."""
        node = PickledNode(self.node).__deepcopy__(memo)
        return self if node is self.node else self._wrap(node)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self._wrap, (PickledNode(self.node),)

    # Python must not mistake it for a value.

    def __bool__(self) -> bool:
        raise SymnetError("a Tensor has no truth value until the model runs: use sn.where, sn.maximum, & and |")

    def __array__(self, *args: Any, **keywords: Any) -> Any:
        raise SymnetError("a Tensor has no values until the model runs: use symnet's functions on it, not NumPy's")

    def __float__(self) -> float:
        raise _NoNumber("a Tensor has no value until the model runs: use symnet's functions on it, not those of math")

    # NumPy's functions build the graph too.

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **keywords: Any) -> Tensor:
        return _numpy_call(function.__name__ + f".{method}".removesuffix(".__call__"), args, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Tensor:
        return _numpy_call(function.__name__, args, keywords)

    # Shape

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return count_elements(self.shape)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def transpose(self, *axes: Any) -> Tensor:
        order = shapes.as_axes(axes, self.shape) if axes else range(self.ndim)[::-1]
        if len(order) != self.ndim:
            raise ShapeError(f"{axes} is not an order of all the axes of shape {self.shape}")
        return Tensor(build.transpose(self.node, order))

    def reshape(self, *shape: Any) -> Tensor:
        node = shapes.reshape(self.node, shape)
        if node is self.node and is_declared_column(node, True):  # Leave a reshape in the graph, to allow broadcasting.
            node = build.reshape(shapes.reshape(node, -1), node.shape)
        return Tensor(node)

    def flatten(self) -> Tensor:
        return self.reshape(self.size)

    def astype(self, dtype: Any) -> Tensor:
        """As in NumPy, a real becomes an int by dropping its fraction."""
        x, kind = self.node, as_kind(dtype)
        if kind == x.kind:
            return self
        if kind == "int" and x.kind == "real":
            x = build.where(x < 0, fn.ceil(x), x)
        return self != 0 if kind == "bool" else Tensor(legacy.apply(kind, x))

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise _NoLength(f"a Tensor of shape {self.shape} has no fixed length: use .shape, or loop with sn.scan")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return Tensor(index(self.node, [self._key(item) for item in (key if isinstance(key, tuple) else (key,))]))

    def _key(self, item: Any) -> Any:
        if item is None or item is Ellipsis or isinstance(item, slice):
            return item
        if shapes.is_whole(item) or self._is_own_size(item):
            return item
        return lift(np.zeros(0, int) if isinstance(item, list) and not item else item)

    def _is_own_size(self, value: Value) -> bool:
        """Whether it is a formula in the sizes of this Tensor's axes, and so whole even without integer=True."""
        sizes = set(find_symbols(self.shape)) if isinstance(value, sp.Expr) else set()
        return bool(sizes) and value.free_symbols <= sizes and shapes.is_size(value)

    def _operand(self, value: Value) -> Value:
        return build.size(value) if self._is_own_size(value) else value

    # Reductions

    def sum(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return self._reduce("sum", partial(build.reduce, "sum"), axis, keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return self._reduce("mean", _compute_mean, axis, keepdims)

    def max(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return self._reduce("max", extrema.compute_max, axis, keepdims)

    def min(self, axis: Any = None, keepdims: bool = False) -> Tensor:
        return self._reduce("min", extrema.compute_min, axis, keepdims)

    def _reduce(self, name: str, reduce: Callable[..., Node], axis: Any, keepdims: bool) -> Tensor:
        """Apply `reduce(node, axes, keepdims)`. Reducing a scalar over `axis=()` is explicit, and is not checked."""
        is_explicit = isinstance(axis, tuple) and not axis
        reduction = None if is_explicit else tag_reduction(name, self.node, axis)
        return wrap_tagged(reduce(self.node, shapes.as_axes(axis, self.shape), keepdims), reduction)

    # What sympy's expressions can do

    def diff(self, *by: Any, **hints: Any) -> Tensor:
        """What `sp.diff(u, t, 2, x)` and `sp.diff(u, (t, 2))` call."""
        items = [part for item in by for part in (item if isinstance(item, tuple) else (item,))]
        if not items or shapes.is_whole(items[0]):
            raise SymnetError("name the variable to differentiate by, as in sp.diff(u, t) or sp.diff(u, t, 2)")
        result = self.node
        for item, following in zip(items, [*items[1:], 1]):
            if shapes.is_whole(item):
                continue
            order, x = following if shapes.is_whole(following) else 1, lift(item)
            if order < 0:
                raise SymnetError(f"the order of a derivative cannot be {order}")
            for _ in range(order):
                if result.shape and x.shape:
                    raise ShapeError(f"to differentiate shape {result.shape} by shape {x.shape}, use sn.jacobian")
                result = variables.derivative(result, x)
        return Tensor(result)

    def _eval_Integral(self, *limits: Any, **hints: Any) -> Any:
        """What `sp.integrate` and `sp.Integral` call."""
        raise SymnetError("cannot compile the Integral of a Tensor: sum it over points, or use sn.nn.odeint")

    def subs(self, *args: Any, simultaneous: bool = False) -> Tensor:
        """Substitute for variables, slices of them or intermediate values.

        `args` is `old, new`; a list of such pairs, which are applied in turn unless `simultaneous`; or a mapping, which
        is applied all at once.
        """
        pairs = args[0] if len(args) == 1 else [args]
        if isinstance(pairs, Mapping):
            pairs, simultaneous = pairs.items(), True
        values = [(lift(old), lift(new)) for old, new in pairs]
        result = self.node
        for group in [values] if simultaneous else ([pair] for pair in values):
            result = variables.replace(result, dict(group))
        return Tensor(result)

    # Operators

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __truediv__, __rtruediv__ = _operator("div")
    __floordiv__, __rfloordiv__ = _operator("floordiv")
    __mod__, __rmod__ = _operator("mod")
    __pow__, __rpow__ = _operator("pow", power)
    __lt__, __gt__ = _operator("lt")
    __le__, __ge__ = _operator("le")
    __and__, __rand__ = _operator("and", partial(_logic, "and"))
    __or__, __ror__ = _operator("or", partial(_logic, "or"))
    __xor__, __rxor__ = _operator("ne", partial(_logic, "ne"))

    def __matmul__(self, other: Value) -> Tensor:
        return Tensor(matmul(self.node, lift(other)))

    def __rmatmul__(self, other: Value) -> Tensor:
        return Tensor(matmul(lift(other), self.node))

    def __mul__(self, other: Value) -> Tensor:
        if self.shape and _is_matrix(other):
            raise SymnetError("Tensor * sympy matrix is ambiguous: write t @ m, or t * sn.Tensor(m) for elements")
        return apply_elementwise("mul", operator.mul, (self, self._operand(other)))

    def __rmul__(self, other: Value) -> Tensor:
        """After a sympy Matrix, `*` keeps its meaning there: the matrix product."""
        if self.shape and _is_matrix(other):
            return Tensor(other) @ self
        return apply_elementwise("mul", operator.mul, (self._operand(other), self))

    def __eq__(self, other: Value) -> Tensor:  # type: ignore[override]
        return self._compare("eq", other)

    def __ne__(self, other: Value) -> Tensor:  # type: ignore[override]
        return self._compare("ne", other)

    def _compare(self, name: str, other: Value) -> Any:
        """Build a condition for the user. For sympy's own code, which may hold a Tensor, compare the formulas."""
        if other is None or isinstance(other, str):
            return NotImplemented
        caller = sys._getframe(2)
        if get_package(caller) != "sympy":
            return apply_elementwise(name, partial(legacy.apply, name), (self, self._operand(other)))
        if caller.f_code.co_name == "__ne__" and get_package(caller.f_back) != "sympy":
            raise SymnetError(
                "sympy's != gives True or False, not a condition: write sn.Tensor(expression) != t, or t != expression"
            )
        is_equal = self.node is other.node if isinstance(other, Tensor) else to_sympy(self.node) == other
        return is_equal == (name == "eq")

    def __neg__(self) -> Tensor:
        return apply_elementwise("neg", operator.neg, (self,))

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return apply_elementwise("abs", partial(legacy.apply, "abs"), (self,))

    def __invert__(self) -> Tensor:
        return Tensor(_logic("not", self.node))


class Condition(Tensor, Boolean):  # type: ignore[misc]
    """A Tensor of truth values.

    `sp.Piecewise` examines a condition before it converts it: it asks `has`, and requires a Boolean.
    """

    __sympy__ = None  # So that sympy still converts it to an atom.

    def has(self, *patterns: Any) -> bool:
        return False


def _convert_to_sympy(tensor: Tensor) -> sp.Basic:
    expression = to_sympy(tensor.node)
    reduction = tensor._reduction
    if reduction is None or reduction.name != "mean" or reduction.operand.shape:
        return expression
    return ScalarMean(expression, to_sympy(reduction.operand))


# With a `_sympy_` method or a public converter, `sp.sign(t) == y` would compare two formulas and give False.
# With this one, sympy's `==` defers to the Tensor's.
_sympy_converter[Tensor] = _convert_to_sympy


def _compute_mean(x: Node, axes: tuple[int, ...], keepdims: bool) -> Node:
    return build.reduce(Reduction.SUM, x, axes, keepdims) / build.size(count_elements(x.shape[k] for k in axes))


class _NoLength(ShapeError, TypeError):
    """Python and NumPy expect a TypeError from an object that has no length."""


class _NoNumber(SymnetError, TypeError):
    """Likewise from an object that is not a number."""


def _numpy_call(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    from symnet.frontend.numpy_calls import call  # Whose functions make Tensors.

    return call(name, args, keywords)


def _is_matrix(value: Any) -> bool:
    return isinstance(value, sp.MatrixExpr | sp.MatrixBase)
