"""Derivatives as expressions. They stay unexpanded until the model is compiled."""

from typing import Any

import sympy as sp

from symnet.errors import ShapeError, SymnetError
from symnet.frontend import variables
from symnet.frontend.lifting import lift
from symnet.frontend.tensor import Tensor, Value
from symnet.ir import fn


def jacobian(t: Value, wrt: Value) -> Any:
    """Of shape t.shape + wrt.shape. A list or tuple of variables gives a tuple of results."""
    if isinstance(wrt, list | tuple):
        return tuple(jacobian(t, x) for x in wrt)
    if isinstance(wrt, sp.Add | sp.Mul | sp.Pow | sp.exp):  # exp(x)**2 has become exp(2x), with no exp(x) in it.
        raise SymnetError(
            f"cannot differentiate by {wrt}, which sympy merges into the formulas that use it: "
            "wrap it in sn.define or sn.Tensor before it is used"
        )
    return Tensor(variables.derivative(lift(t), lift(wrt)))


def _scalar(t: Value) -> Tensor:
    t = Tensor(t)
    if t.size != 1:
        raise ShapeError(f"a gradient is that of one element, not of shape {t.shape}: sum it, or use sn.jacobian")
    return t.reshape(())


def grad(scalar: Value, wrt: Value) -> Any:
    """Of the shape of `wrt`, which is a variable or any value that `scalar` is computed from."""
    return jacobian(_scalar(scalar), wrt)


def hessian(scalar: Value, wrt: Value) -> Any:
    """Of shape wrt.shape + wrt.shape. A list or tuple of variables gives a tuple of tuples of blocks."""
    slopes = grad(scalar, wrt)
    return tuple(jacobian(slope, wrt) for slope in slopes) if isinstance(slopes, tuple) else jacobian(slopes, wrt)


def stop_gradient(t: Value) -> Tensor:
    """The same value, which derivatives take for a constant."""
    return Tensor(fn.stop_gradient(lift(t)))
