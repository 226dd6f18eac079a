"""Run each method under the same clock, budget and reference."""

import math
import tracemalloc
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from numbers import Real
from statistics import median
from typing import Any

import numpy as np

from symnet.errors import SymnetError
from symnet.model import Model
from symnet.model.names import ByName, listing
from symnet.ways.differences import Differences, best_step
from symnet.ways.forward import ForwardMode
from symnet.ways.meter import Meter, Stopped
from symnet.ways.problem import Method, Problem
from symnet.ways.reference import Reference, reference
from symnet.ways.results import Row
from symnet.ways.static import Static, start_compiler
from symnet.ways.symbolic import Symbolic, start_sympy
from symnet.ways.table import Contrast
from symnet.ways.tape import TapeMode

METHODS: dict[str, Callable[..., Method]] = {
    "forward differences": partial(Differences, central=False),
    "central differences": partial(Differences, central=True),
    "naive symbolic": Symbolic,
    "forward mode": ForwardMode,
    "tape": TapeMode,
    "static, unsimplified": partial(Static, simplify=False),
    "static": partial(Static, simplify=True),
}

BUDGET = 3.0  # Seconds for a method's set-up, and again for one gradient.
REFERENCE_BUDGETS = 10  # Without the reference no error is known, so it may take longer.
REPEAT_FOR = 0.05  # Seconds. A quicker gradient is timed again, and the median taken.


def contrast(
    model: Model,
    data: Any = None,
    *,
    methods: str | Iterable[str] = tuple(METHODS),
    step: float | Iterable[float] | None = None,
    budget: float = BUDGET,
) -> Contrast:
    """Compute the gradient of a model's loss in each way, and tabulate the error and the costs.

    `step` is the step of the differences; several give a row each. `budget` is the seconds that a method may take
    to set up, and again to compute one gradient. The model is left as it was.
    """
    names = [methods] if isinstance(methods, str) else list(methods)
    steps = list(step) if isinstance(step, Iterable) else [step]
    if not names or any(name not in METHODS for name in names):
        raise SymnetError(f"methods must be among {listing(METHODS)}, not {listing(names)}")
    if step is not None and not (steps and all(isinstance(h, Real) and 0 < float(h) < math.inf for h in steps)):
        raise SymnetError(f"step must be a positive number, or a list of them, not {step!r}")
    if not isinstance(budget, Real) or not budget > 0:
        raise SymnetError(f"budget must be a positive number of seconds, not {budget!r}")

    problem, rows = Problem(model, data), []
    for name in names:
        if name.endswith("differences"):
            default = best_step(problem.dtype, central=name.startswith("central"))
            rows += [Row(name, float(h or default)) for h in steps]
        else:
            rows.append(Row(name))
    with np.errstate(all="ignore"):
        try:
            truth = reference(problem, Meter(REFERENCE_BUDGETS * max(budget, BUDGET)))
            precision, failure = truth.precision, ""
        except Stopped as reason:
            truth, precision, failure = None, None, str(reason)
        for row in rows:
            _fill(row, problem, truth, budget)
    static = next((row for row in rows if row.method == "static"), None)
    for row in rows:
        row.payoff = payoff(static, row) if static and row is not static else None
    counts = [group.rows for group in problem.groups.values()]
    return Contrast(rows, precision, problem.count, counts, problem.dtype, failure)


def measure(model: Model, data: Any, method: str, *, step: float | None = None, budget: float = BUDGET) -> Row:
    """One method on its own: its gradient, error and costs."""
    if not isinstance(method, str) or isinstance(step, Iterable):
        raise SymnetError("`measure` takes one method and one step: use sn.contrast for several")
    return contrast(model, data, methods=method, step=step, budget=budget)[0]


def payoff(static: Row, other: Row) -> float | None:
    """The fewest calls from which on the static graph has taken no longer in all than the other method."""
    if static.setup is None or static.time is None or other.setup is None or other.time is None:
        return None
    if other.time <= static.time:
        return math.inf
    return max(1, math.ceil((static.setup - other.setup) / (other.time - static.time)))


def _fill(row: Row, problem: Problem, truth: Reference | None, budget: float) -> None:
    if row.method.startswith("static"):
        start_compiler()
    elif row.method == "naive symbolic":
        start_sympy()
    meter = Meter(budget)
    try:
        method = METHODS[row.method](problem, meter, **({} if row.step is None else {"step": row.step}))
    except Stopped as reason:
        row.stopped = f"set-up {reason}"
        return
    row.setup = meter.seconds
    row.nodes = method.nodes if isinstance(method, Static | Symbolic) else None

    meter.restart(budget)
    try:
        gradient = method.gradient()
    except Stopped as reason:
        row.stopped = f"{reason}, with {meter.done:.2%} of one gradient done"
        if meter.done:
            row.estimated, (row.time, row.operations) = True, meter.projected()
            row.memory = _peak_memory(method, meter, one_piece=True)
        return
    first = meter.seconds
    row.operations = method.operations() if isinstance(method, Static) else meter.operations
    row.time = _steady_time(method, meter, first)
    row.memory = _peak_memory(method, meter, one_piece=isinstance(method, Differences))  # Its pieces are all alike.
    row.gradient = ByName({param.op.name: value for param, value in problem.split(gradient).items()})
    row.error = truth.error(gradient) if truth else None


def _steady_time(method: Method, meter: Meter, first: float) -> float:
    """The first call also warms caches, so it stands only if it was too long for that to matter."""
    times: list[float] = []
    while first < 10 * REPEAT_FOR and sum(times) < REPEAT_FOR:
        meter.restart(math.inf)
        method.gradient()
        times.append(meter.seconds)
    return median(times or [first])


def _peak_memory(method: Method, meter: Meter, one_piece: bool) -> int:
    """In a call of its own, as tracing slows Python down. NumPy reports its arrays, and kernels use only those."""
    if isinstance(method, Static):
        method.release()
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        meter.restart(math.inf, one_piece)
        with suppress(Stopped):
            method.gradient()
        return tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()
