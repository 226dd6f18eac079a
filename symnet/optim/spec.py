"""An optimizer's settings as immutable data, which a model keeps so that `fit` can continue with them."""

import inspect
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import numpy as np
import sympy as sp

from symnet.errors import SymnetError
from symnet.ir import Node, evaluate, substitute
from symnet.optim.rules import UpdateRule
from symnet.optim.schedules import step
from symnet.optim.solver import BUILTIN_SOLVERS, Solver
from symnet.optim.template import Template, get_variable, lift_formula, template

type OptimizerSpec = RuleSpec | SolverSpec

BLOCK_UPDATES = 64  # Short calls share one evaluation of a rule's scalars, which costs more than a small model's step.
SAMPLED_STEP_COUNT = 64
MAX_SAMPLED_STEP = 1e6
ZERO_TOLERANCE = 1e-12  # A schedule that falls to 0 may round to a value just beside it.


@dataclass(frozen=True)
class Schedule:
    """A hyperparameter as a function of the step. `text` identifies it, and is never parsed."""

    text: str
    formula: Node = field(compare=False)

    def __str__(self) -> str:
        return self.text

    def evaluate(self, steps: np.ndarray) -> np.ndarray:
        """Compute the value at each of `steps`."""
        return np.broadcast_to(evaluate([self.formula], {get_variable(step.name): steps})[0], steps.shape)

    def has_ended(self, next_step: int) -> bool:
        """Whether the value has fallen to 0 before `next_step`, and stays there, judging by a sample of steps."""
        distances = np.ceil(np.geomspace(1, MAX_SAMPLED_STEP, SAMPLED_STEP_COUNT))
        earlier = np.floor(np.linspace(0, next_step, SAMPLED_STEP_COUNT))
        past, future = np.abs(self.evaluate(np.stack([earlier, next_step - 1 + distances])))
        return bool(future.max() < ZERO_TOLERANCE * past.max())


@lru_cache(maxsize=64)
def create_schedule(expression: sp.Expr) -> Schedule:
    """Convert `expression`, whose only symbol is read as the step."""
    (symbol,) = expression.free_symbols
    (formula,) = substitute([lift_formula(expression)], {get_variable(symbol.name): get_variable(step.name)})
    return Schedule(str(expression.xreplace({symbol: step})), formula)


@dataclass(frozen=True)
class RuleSpec:
    """An update rule, with its equations and schedules as graphs."""

    kind: str
    template: Template
    hyperparameters: tuple[tuple[str, float | Schedule], ...]
    limits: tuple[tuple[str, float], ...]  # The hyperparameters that must stay in [0, limit).

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(f'{name}={value}' for name, value in self.hyperparameters)})"

    @property
    def schedules(self) -> dict[str, Schedule]:
        return {name: value for name, value in self.hyperparameters if isinstance(value, Schedule)}

    def compute_scalars(self, update_count: int, schedule_steps: dict[str, int], count: int) -> list[np.ndarray]:
        """Compute each hosted formula for the `count` updates that follow `update_count` others.

        `schedule_steps` has the step that each schedule is at.
        """
        offset = update_count % BLOCK_UPDATES
        if not schedule_steps and offset + count <= BLOCK_UPDATES:
            return [values[offset : offset + count] for values in _compute_block(self, update_count - offset)]
        values: dict[str, Any] = dict(self.hyperparameters)
        for name, first_step in schedule_steps.items():
            values[name] = values[name].evaluate(np.arange(first_step, first_step + count, dtype=np.float64))
            self._check_schedule(name, values[name], first_step)
        return self.template.host_values(values, update_count, count)

    def _check_schedule(self, name: str, values: np.ndarray, first_step: int) -> None:
        is_invalid = ~np.isfinite(values)
        expected = "finite"
        limit = dict(self.limits).get(name)
        if limit is not None and not is_invalid.any():
            is_invalid = (values < -ZERO_TOLERANCE) | (values >= limit)
            expected = f"in [0, {limit})"
        if is_invalid.any():
            failed_step = first_step + int(np.argmax(is_invalid))
            raise SymnetError(f"the schedule {name} = {self.schedules[name]} is not {expected} at step {failed_step}")


@lru_cache(maxsize=4)
def _compute_block(rule: RuleSpec, update_count: int) -> list[np.ndarray]:
    return rule.template.host_values(dict(rule.hyperparameters), update_count, BLOCK_UPDATES)


@dataclass(frozen=True)
class SolverSpec:
    """A solver's class name and constructor arguments. `arguments` is None for a class that a file cannot name."""

    kind: str
    arguments: dict[str, Any] | None
    instance: Solver | None = field(default=None, compare=False)  # None in a model that was loaded.

    def get_solver(self) -> Solver:
        if self.instance is not None:
            return self.instance
        solver_class = BUILTIN_SOLVERS.get(self.kind)
        if solver_class and self.arguments is not None and self.arguments.keys() <= set(_get_keywords(solver_class)):
            return solver_class(**self.arguments)
        raise SymnetError(f"this model was last trained by {self.kind}, which a file cannot restore: pass optimizer=")


def create_spec(optimizer: UpdateRule | Solver) -> OptimizerSpec:
    """Record the settings of `optimizer`."""
    if isinstance(optimizer, Solver):
        return SolverSpec(type(optimizer).__name__, _get_arguments(optimizer), optimizer)
    return create_rule_spec(optimizer)


def create_rule_spec(rule: UpdateRule) -> RuleSpec:
    hyperparameters = tuple(
        (name, value if isinstance(value, float) else create_schedule(value))
        for name, value in rule.hyperparameters.items()
    )
    rule_template = template(rule.equations, tuple(rule.hyperparameters))
    return RuleSpec(rule.kind, rule_template, hyperparameters, tuple(rule.limits.items()))


def _get_arguments(solver: Solver) -> dict[str, Any] | None:
    """A built-in solver keeps each constructor argument, a JSON scalar, in an attribute of the same name."""
    solver_class = type(solver)
    if BUILTIN_SOLVERS.get(solver_class.__name__) is not solver_class:
        return None
    return {name: getattr(solver, name) for name in _get_keywords(solver_class)}


@cache
def _get_keywords(solver_class: type) -> tuple[str, ...]:
    return tuple(inspect.signature(solver_class).parameters)
