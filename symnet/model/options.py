"""The keywords of `fit`, checked."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from symnet.errors import SymnetError
from symnet.frontend import Tensor
from symnet.ir import Node, Reduction, build
from symnet.ir.shapes import count_elements
from symnet.model.declaration import Declaration, refuse_constant_boolean
from symnet.model.names import name_of
from symnet.model.optimizer_state import OptimizerStates, get_last_optimizer
from symnet.model.step import CLIP_NORM, CLIP_VALUE
from symnet.optim import Adam, Solver, UpdateRule
from symnet.optim.spec import OptimizerSpec, RuleSpec, create_spec

DEFAULT_EPOCHS = 10
DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Options:
    optimizer: UpdateRule | Solver | None
    epochs: int | None
    batch_size: int | None
    shuffle: bool
    validation: Any
    frozen: Any
    progress: bool | None
    metrics: Mapping[str, Any] | None
    callbacks: Sequence[Callable[..., Any]]
    clip_norm: float | None
    clip_value: float | None
    patience: int | None
    min_delta: float
    checkpoint: str | os.PathLike | None = None
    checkpoint_every: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, UpdateRule | Solver | None):
            raise SymnetError(f"optimizer must be one such as sn.Adam(1e-3), not {self.optimizer!r}")
        for name, least in (("epochs", 0), ("batch_size", 1), ("patience", 1)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise SymnetError(f"{name} must be a whole number, {least} or more, not {value!r}")
        for name in ("clip_norm", "clip_value", "min_delta"):
            value = getattr(self, name)
            is_off = value is None and name != "min_delta"
            if not is_off and not (isinstance(value, Real) and 0 <= float(value) <= math.inf):
                raise SymnetError(f"{name} must be a number, 0 or more, not {value!r}")
        if not isinstance(self.shuffle, Integral | np.bool_):
            raise SymnetError(f"shuffle must be True or False, not {self.shuffle!r}")
        if not isinstance(self.checkpoint, str | os.PathLike | None) or self.checkpoint == "":
            raise SymnetError(f"checkpoint must be the path of a file, not {self.checkpoint!r}")
        if not (isinstance(self.checkpoint_every, Integral) and self.checkpoint_every >= 1):
            raise SymnetError(f"checkpoint_every must be a whole number, 1 or more, not {self.checkpoint_every!r}")
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise SymnetError("callbacks must be a list of functions of (model, history)")
        if not isinstance(self.metrics, Mapping | None):
            raise SymnetError('metrics must map names to expressions, such as {"accuracy": sn.argmax(p) == y}')

    def choose_optimizer(self, states: OptimizerStates, trained: Sequence[Node], needs_rule: bool) -> OptimizerSpec:
        """Return the optimizer that was passed, or else the one that last trained the model, or else Adam.

        A solver is not reused if `needs_rule` is true, or if some keyword applies only to an update rule.
        """
        if self.optimizer is not None:
            return create_spec(self.optimizer)
        last = get_last_optimizer(states, trained)
        if isinstance(last, RuleSpec):
            return create_spec(Adam()) if ("lr", 0.0) in last.hyperparameters else last
        has_batch_options = self.batch_size not in (None, DEFAULT_BATCH_SIZE) or not self.shuffle
        if last is None or needs_rule or has_batch_options or self._list_loop_options():
            return create_spec(Adam())
        return last

    def check_solver_options(self, solver_name: str) -> None:
        """Refuse the keywords that only an update rule takes."""
        if names := self._list_loop_options():
            raise SymnetError(f"{solver_name} runs its own loop, so it takes no {names[0]}")

    def _list_loop_options(self) -> list[str]:
        return [
            name
            for name in ("validation", "metrics", "callbacks", "clip_norm", "clip_value", "patience", "checkpoint")
            if getattr(self, name) is not None and (name != "callbacks" or self.callbacks)
        ]

    @property
    def clips(self) -> dict[Node, float]:
        limits = {CLIP_VALUE: self.clip_value, CLIP_NORM: self.clip_norm}
        return {leaf: float(limit) for leaf, limit in limits.items() if limit is not None}

    def trained(self, declaration: Declaration) -> list[Node]:
        is_one = isinstance(name_of(self.frozen), str) or isinstance(self.frozen, Tensor)
        keys = self.frozen if isinstance(self.frozen, Iterable) and not is_one else [self.frozen]
        frozen = {declaration.param_named[key] for key in keys if key is not None}
        if not declaration.params:
            raise SymnetError("the model has no parameters to train: plain symbols are inputs unless `params` has them")
        if len(frozen) == len(declaration.params):
            raise SymnetError("every parameter is frozen, so there is nothing to train")
        return [param for param in declaration.params if param not in frozen]

    def measured(self, declaration: Declaration) -> tuple[Node, ...]:
        """Each metric as a scalar: the mean of its elements."""
        for name, metric in (self.metrics or {}).items():
            refuse_constant_boolean(metric, f"the metric {name!r}")
            if isinstance(metric, Real):  # As 100 * (a == b) of sympy expressions is.
                raise SymnetError(
                    f"the metric {name!r} is the constant {metric}: `==` on sympy expressions compares formulas, so "
                    f"write sp.Eq. If the constant is intended, write sn.Tensor({metric})"
                )
        nodes = [declaration.over_steps(declaration.adopt(metric)) for metric in (self.metrics or {}).values()]
        return tuple(
            build.reduce(Reduction.SUM, n, range(len(n.shape))) / build.size(count_elements(n.shape)) for n in nodes
        )
