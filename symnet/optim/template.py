"""An update rule as a graph. What is the same for all elements is left to the host, which passes it as settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import sympy as sp

from symnet.errors import SymnetError
from symnet.frontend import lift
from symnet.ir import Node, build, evaluate, find_nodes, ops, substitute
from symnet.optim.rules import Equations, g, t, w
from symnet.rewrite import simplify


@dataclass(frozen=True)
class Template:
    """The update of one element, over `symbol` nodes."""

    state: tuple[str, ...]  # The names of the slots that are kept between steps, beside the parameter.
    updates: tuple[Node, ...]  # The next parameter, then the next value of each slot, as the equations state them.
    hosted: tuple[
        tuple[str, Node], ...
    ]  # Each symbol that the host supplies, and its formula in t and hyperparameters.

    @cached_property
    def results(self) -> list[Node]:
        return simplify(list(self.updates))

    def new_settings(self) -> dict[str, Node]:
        return {name: ops.RuntimeScalar(name)() for name, _ in self.hosted}

    def apply(self, param: Node, gradient: Node, others: Mapping[str, Node]) -> list[Node]:
        """The results for a whole parameter. `others` has its state and the settings."""
        values = {w.name: param, g.name: gradient, **others}
        results = substitute(
            self.results, {node: values[node.op.name] for node in find_nodes(self.results, ops.Placeholder)}
        )
        return [build.broadcast_to(result, param.shape) for result in results]

    def host_values(self, hyperparameters: Mapping[str, Any], update_count: int, count: int) -> list[np.ndarray]:
        """Compute each hosted formula in float64, for the `count` updates that follow `update_count` others."""
        counts = np.arange(update_count + 1, update_count + 1 + count, dtype=np.float64)
        values = {get_variable(name): value for name, value in hyperparameters.items()}
        results = evaluate([formula for _, formula in self.hosted], values | {get_variable(t.name): counts})
        return [np.full(counts.shape, result, np.float64) for result in results]


@lru_cache(maxsize=64)
def template(equations: Equations, hyperparameters: tuple[str, ...]) -> Template:
    """Symbols are told apart by name alone, so a user's own `w` is the parameter too."""
    if not all(isinstance(left, sp.Symbol) for left, _ in equations):
        raise SymnetError("each equation of an update rule must assign to a symbol")
    assigned = [left.name for left, _ in equations]
    on_host = {t.name, *hyperparameters}
    if w.name not in assigned:
        raise SymnetError(f"an update rule must assign to the parameter, {w}")
    if clashes := sorted(on_host & {g.name, *assigned}):
        raise SymnetError(f"an update rule cannot assign to {clashes[0]}, nor have it as a hyperparameter")

    hosted: dict[sp.Expr, sp.Symbol] = {}
    latest: dict[Node, Node] = {}
    for left, right in equations:
        if unknown := sorted({s.name for s in right.free_symbols} - {g.name, *assigned, *on_host}):
            raise SymnetError(f"the update rule uses {unknown[0]}, which has no value: pass {unknown[0]}=...")
        latest[get_variable(left.name)] = substitute([lift_formula(_split(right, on_host, hosted))], latest)[0]

    read = {node.op.name for node in find_nodes(latest.values(), ops.Placeholder)}
    state = tuple(name for name in assigned if name in read and name not in (w.name, g.name))
    updates = tuple(latest[get_variable(name)] for name in (w.name, *state))
    return Template(state, updates, tuple((symbol.name, lift_formula(formula)) for formula, symbol in hosted.items()))


def _split(expression: sp.Basic, on_host: set[str], hosted: dict[sp.Expr, sp.Symbol]) -> sp.Basic:
    """Replace each maximal subexpression of the host's symbols by a symbol, which is noted in `hosted`."""

    def is_hosted(part: sp.Basic) -> bool:
        return all(symbol.name in on_host for symbol in part.free_symbols)

    if isinstance(expression, sp.Expr) and expression.free_symbols and is_hosted(expression):
        return hosted.setdefault(expression, sp.Symbol(f"setting {len(hosted)}", real=True))
    parts = list(expression.args)
    if expression.is_Add or expression.is_Mul:
        ours, rest = sp.sift(parts, is_hosted, binary=True)
        parts = [expression.func(*ours), *rest]
    return expression.func(*(_split(part, on_host, hosted) for part in parts)) if parts else expression


def lift_formula(expression: sp.Basic) -> Node:
    """Convert `expression` to a graph whose symbols are distinguished by name alone."""
    node = lift(expression)
    return substitute([node], {symbol: get_variable(symbol.op.name) for symbol in find_nodes([node], ops.Placeholder)})[
        0
    ]


@lru_cache(maxsize=256)
def get_variable(name: str) -> Node:
    return build.placeholder(sp.Symbol(name, real=True))
