"""How a consumer of the graph, such as a derivative or a printer, finds its rule for an op."""

from collections.abc import Callable
from typing import Any

from symnet.ir.node import Op


class RuleTable[Rule: Callable[..., Any]]:
    """Rules by op type. A rule for a trait serves every op that has the trait and no rule of its own."""

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        self.rules: dict[type[Op], Rule] = {}

    def register[Function: Callable[..., Any]](self, *op_types: type[Op]) -> Callable[[Function], Function]:
        """Return a decorator that makes a function the rule for each of `op_types`."""

        def decorate(rule: Any) -> Any:
            self.rules.update(dict.fromkeys(op_types, rule))
            return rule

        return decorate

    def find(self, op_type: type[Op]) -> Rule | None:
        """Return the rule for `op_type`, or None."""
        return next((self.rules[base] for base in op_type.__mro__ if base in self.rules), None)

    def __contains__(self, op: Op) -> bool:
        return self.find(type(op)) is not None

    def __getitem__(self, op: Op) -> Rule:
        rule = self.find(type(op))
        if rule is None:
            raise NotImplementedError(f"{type(op).__name__} has no rule for {self.purpose}")
        return rule
