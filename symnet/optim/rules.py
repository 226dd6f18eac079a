"""Optimisers as sympy equations, applied to each element of each parameter in the order in which they are written."""

import math
from collections.abc import Mapping
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
import sympy as sp

from symnet.errors import SymnetError

w = sp.Symbol("w", real=True)  # The parameter.
g = sp.Symbol("g", real=True)  # Its gradient.
t = sp.Symbol("t", real=True)  # The number of this update of it, from 1.

type Equations = tuple[tuple[sp.Symbol, sp.Expr], ...]
type Hyperparameter = Any  # A number, or a schedule: a sympy expression of the step.


class UpdateRule:
    """An optimiser. Each equation assigns to a symbol, and the later ones see the new value.

    A symbol that is read before it is assigned is state, which starts at 0. The keywords give the other symbols
    their values, by name; changing those never recompiles.
    """

    def __init__(self, equations: Mapping[sp.Symbol, Any], **hyperparameters: Hyperparameter) -> None:
        try:
            self.equations: Equations = tuple((key, sp.sympify(equations[key], strict=True)) for key in equations)
        except TypeError, sp.SympifyError:
            raise SymnetError(f"an update rule maps symbols to sympy expressions, unlike {equations!r}") from None
        self.hyperparameters = {name: _checked(name, value) for name, value in hyperparameters.items()}
        self.limits: dict[str, float] = {}

    @property
    def kind(self) -> str:
        """A parameter keeps its optimizer state for as long as rules of one kind train it."""
        return _spelled(self.equations) if type(self) is UpdateRule else type(self).__name__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in self.hyperparameters.items())})"

    def _repr_latex_(self) -> str:
        lines = r" \\ ".join(rf"{sp.latex(left)} &\leftarrow {sp.latex(right)}" for left, right in self.equations)
        return rf"$$\begin{{aligned}} {lines} \end{{aligned}}$$"

    def require(self, name: str, below: float = math.inf) -> None:
        """Refuse a hyperparameter outside [0, below): a constant now, and a schedule when it gets there."""
        value, self.limits[name] = self.hyperparameters[name], below
        if isinstance(value, float) and not 0 <= value < below:
            raise SymnetError(f"{type(self).__name__}: {name} must be in [0, {below}), not {value}")


@lru_cache(maxsize=64)
def _spelled(equations: Equations) -> str:
    return "; ".join(f"{left} = {right}" for left, right in equations)


def _checked(name: str, value: Hyperparameter) -> Hyperparameter:
    if isinstance(value, sp.Expr) and len(value.free_symbols) == 1:
        return value
    is_number = isinstance(value, Real) or (isinstance(value, sp.Expr) and value.is_number and value.is_real)
    if not is_number or not math.isfinite(value):
        raise SymnetError(f"{name} must be a finite number or a sympy expression of the step alone, not {value!r}")
    return float(value)


m, v, lr, mu, beta1, beta2, eps, decay = sp.symbols("m v lr momentum beta1 beta2 eps weight_decay", real=True)

_PENALTY = {g: g + decay * w}
_PLAIN = {w: w - lr * g}
_MOMENTUM = {m: mu * m + g, w: w - lr * m}
_NESTEROV = {m: mu * m + g, w: w - lr * (g + mu * m)}

# Both bias corrections are moved on to lr and eps, which leaves each element one square root and one division.
_MOMENTS = {m: beta1 * m + (1 - beta1) * g, v: beta2 * v + (1 - beta2) * g**2}
_ADAM_STEP = lr * sp.sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sp.sqrt(v) + eps * sp.sqrt(1 - beta2**t))
_ADAM = _MOMENTS | {w: w - _ADAM_STEP}
_ADAMW = _MOMENTS | {w: (1 - lr * decay) * w - _ADAM_STEP}


class SGD(UpdateRule):
    """Stochastic gradient descent, as `torch.optim.SGD`."""

    def __init__(
        self,
        lr: Hyperparameter = 1e-2,
        momentum: Hyperparameter = 0,
        weight_decay: Hyperparameter = 0,
        nesterov: bool = False,
    ) -> None:
        descent = _PLAIN if not momentum else _NESTEROV if nesterov else _MOMENTUM
        equations = _PENALTY | descent if weight_decay else descent
        super().__init__(equations, lr=lr, momentum=momentum, weight_decay=weight_decay)
        for name in self.hyperparameters:
            self.require(name)


class _Adaptive(UpdateRule):
    def __init__(self, equations: Mapping[sp.Symbol, Any], betas: tuple[Any, Any], **others: Hyperparameter) -> None:
        if np.shape(betas) != (2,):
            raise SymnetError(f"{type(self).__name__}: betas must be a pair, such as (0.9, 0.999), not {betas!r}")
        super().__init__(equations, **others, beta1=betas[0], beta2=betas[1])
        for name in self.hyperparameters:
            self.require(name, math.inf if name in others else 1)


class Adam(_Adaptive):
    """Adam, as `torch.optim.Adam`: `weight_decay` is an L2 penalty."""

    def __init__(
        self,
        lr: Hyperparameter = 1e-3,
        betas: tuple[Hyperparameter, Hyperparameter] = (0.9, 0.999),
        eps: Hyperparameter = 1e-8,
        weight_decay: Hyperparameter = 0,
    ) -> None:
        super().__init__(_PENALTY | _ADAM if weight_decay else _ADAM, betas, lr=lr, eps=eps, weight_decay=weight_decay)


class AdamW(_Adaptive):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""

    def __init__(
        self,
        lr: Hyperparameter = 1e-3,
        betas: tuple[Hyperparameter, Hyperparameter] = (0.9, 0.999),
        eps: Hyperparameter = 1e-8,
        weight_decay: Hyperparameter = 1e-2,
    ) -> None:
        super().__init__(_ADAMW, betas, lr=lr, eps=eps, weight_decay=weight_decay)
