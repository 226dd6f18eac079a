"""The things that have names: inputs, parameters and defined values."""

from collections.abc import Iterable
from typing import Any

from symnet.errors import ShapeError, SymnetError
from symnet.frontend.initial import checked_init
from symnet.frontend.shapes import as_shape
from symnet.frontend.tensor import Condition, Tensor, Value, as_kind, wrap_tagged
from symnet.ir import Label, ops


def _checked(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise SymnetError(f"a name comes first, and must be text that is not empty, not {name!r}")
    return name


class _Declared(Tensor):
    @property
    def name(self) -> str:
        return self.node.op.name


class Input(_Declared):
    """One example's data. A size may be a sympy symbol, which the data binds.

    `dtype=int` is for labels and indices. With `shared=True` one value serves the whole batch.
    `columns` makes a vector of a table's named columns.
    """

    def __new__(
        cls, name: str, *shape: Any, dtype: Any = float, shared: bool = False, columns: Iterable[Any] | None = None
    ) -> Input:
        sizes = as_shape(shape, f"each size of the input {_checked(name)!r}", least=1)
        if columns is not None:
            columns = (columns,) if isinstance(columns, str) else tuple(columns)
            if not columns or sizes not in ((), (len(columns),)):
                raise ShapeError(f"the input {name!r} has shape {sizes}, but its columns make ({len(columns)},)")
            sizes = (len(columns),)
        node = ops.Input(name, sizes, shared=bool(shared), columns=columns, kind=as_kind(dtype))()
        return (_InputCondition if node.kind == "bool" else cls)._wrap(node)


class _InputCondition(Input, Condition):  # type: ignore[misc]
    """An input of truth values, which `sp.Piecewise` takes as a condition."""


class Param(_Declared):
    """A trained value. `init` is a number, an array, an initialiser's name or a function (rng, shape) -> array."""

    def __new__(cls, name: str, *shape: Any, init: Any = None) -> Param:
        sizes = as_shape(shape, f"each size of the parameter {_checked(name)!r}", least=1)
        if not all(isinstance(size, int) for size in sizes):
            raise ShapeError(f"the parameter {name!r} needs fixed sizes, but its shape is {sizes}")
        init, sizes = checked_init(name, init, sizes)
        return cls._wrap(ops.Param(name, sizes, init=init)())


def define(name: str, expr: Value) -> Tensor:
    """Name a value. Formulas stop at names."""
    label, value = Label(_checked(name)), Tensor(expr)
    return wrap_tagged(label(value.node), value._reduction)
