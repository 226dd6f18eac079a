"""Differential equations, solved in a loop that can be differentiated."""

from collections.abc import Callable
from typing import Any

from symnet.errors import ShapeError
from symnet.frontend import Tensor, arange, concat, define, scan
from symnet.frontend.shapes import as_size
from symnet.frontend.tensor import Value

Slope = Callable[[Tensor, Tensor], Value]


def rk4_step(f: Slope, y: Value, t: Value, h: Value) -> Tensor:
    """y(t + h) from y(t), where y' = f(y, t), by the classical Runge-Kutta method."""
    y, t, h = Tensor(y), Tensor(t), Tensor(h)

    def slope(stage: int, state: Tensor, time: Tensor) -> Tensor:
        k = define(f"k_{stage}", f(state, time))
        if k.shape != y.shape:
            raise ShapeError(f"the state has shape {y.shape}, but the equation gives a slope of shape {k.shape}")
        return k

    k1 = slope(1, y, t)
    k2 = slope(2, y + h / 2 * k1, t + h / 2)
    k3 = slope(3, y + h / 2 * k2, t + h / 2)
    k4 = slope(4, y + h * k3, t + h)
    return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def odeint(f: Slope, y0: Value, times: Value, substeps: int = 1) -> Tensor:
    """The solution of y' = f(y, t) at each time, from y0 at the first, with `substeps` steps between two times."""
    y0, times, substeps = Tensor(y0).astype(float), Tensor(times), as_size(substeps, "substeps", least=1)
    if times.ndim != 1:
        raise ShapeError(f"the times of odeint must be a vector, not of shape {times.shape}")

    def interval(y: Tensor, ends: Any) -> tuple[Tensor, Tensor]:
        start, h = ends[0], (ends[1] - ends[0]) / substeps

        def substep(y: Tensor, k: Tensor) -> tuple[Tensor, None]:
            return rk4_step(f, y, start + k * h, h), None

        y = rk4_step(f, y, start, h) if substeps == 1 else scan(substep, y, arange(substeps))[0]
        return y, y

    return concat([y0[None], scan(interval, y0, (times[:-1], times[1:]))[1]])
