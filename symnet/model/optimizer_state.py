"""The optimizer state of each parameter, apart from the values of its slots."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from symnet.ir import Node
from symnet.optim.spec import OptimizerSpec, RuleSpec

ANY_SCHEDULE = "*"  # The key in `schedule_steps` if the rule's settings are unknown, as in format version 1.

type OptimizerStates = Mapping[Node, OptimizerState]  # Ordered by last update. An untrained parameter has no entry.


class OptimizerState(NamedTuple):
    """What the optimizer that last trained a parameter has left. The next one continues it or replaces it."""

    kind: str
    optimizer: OptimizerSpec | None
    slot_names: tuple[str, ...] = ()
    update_count: int = 0
    schedule_steps: Mapping[str, int] = {}  # For each scheduled hyperparameter, the next step of its schedule.

    def is_continued_by(self, rule: RuleSpec) -> bool:
        """Whether `rule` continues from these slots and this update count, instead of from zeros."""
        return self.kind == rule.kind and rule.template.state in ((), self.slot_names)

    def get_schedule_step(self, rule: RuleSpec, name: str) -> int:
        """Return the step that the schedule of `rule` for the hyperparameter `name` has reached here."""
        if not isinstance(self.optimizer, RuleSpec):
            return self.schedule_steps.get(ANY_SCHEDULE, 0) if self.is_continued_by(rule) else 0
        is_same = self.kind == rule.kind and self.optimizer.schedules.get(name) == rule.schedules[name]
        return self.schedule_steps.get(name, 0) if is_same else 0


def get_update_count(states: OptimizerStates, param: Node, rule: RuleSpec) -> int:
    """Return how many updates of `param` the next step of `rule` follows."""
    state = states.get(param)
    return state.update_count if state is not None and state.is_continued_by(rule) else 0


def get_schedule_steps(states: OptimizerStates, trained: Iterable[Node], rule: RuleSpec) -> dict[str, int]:
    """Return the next step of each schedule. A parameter that was frozen joins the others where they are."""
    if not (schedules := rule.schedules):
        return {}
    previous = {id(states[param]): states[param] for param in trained if param in states}.values()
    return {name: max((state.get_schedule_step(rule, name) for state in previous), default=0) for name in schedules}


def get_last_optimizer(states: OptimizerStates, trained: Iterable[Node]) -> OptimizerSpec | None:
    """Return the optimizer that last trained any of `trained`, or else any other parameter."""
    known = [(param, state.optimizer) for param, state in reversed(list(states.items())) if state.optimizer]
    selected = set(trained)
    candidates = [optimizer for param, optimizer in known if param in selected] or [spec for _, spec in known]
    return candidates[0] if candidates else None


def replace_states(states: OptimizerStates, updated: OptimizerStates) -> OptimizerStates:
    """Return a new mapping with `updated` at its end. Snapshots share the old one, so it is never mutated."""
    return {**{param: state for param, state in states.items() if param not in updated}, **updated}
