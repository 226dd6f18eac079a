"""An optimizer's settings as JSON, and back. Equations and schedules are graphs, as the model is: none is parsed."""

import json
import math
from functools import lru_cache
from typing import Any

from symnet.errors import SymnetError
from symnet.ir import Node, find_nodes, ops, substitute
from symnet.optim import g, step, t, w
from symnet.optim.spec import OptimizerSpec, RuleSpec, Schedule, SolverSpec
from symnet.optim.template import Template, get_variable
from symnet.serialization.fields import fields, items, require, typed
from symnet.serialization.formulas import FormulaReader
from symnet.serialization.reader import MALFORMED, GraphReader
from symnet.serialization.writer import GraphWriter


def write_optimizer(optimizer: OptimizerSpec | None) -> dict[str, Any] | None:
    if isinstance(optimizer, SolverSpec):
        return {"arguments": optimizer.arguments}
    return None if optimizer is None else _write_rule(optimizer)


def read_optimizer(record: Any, kind: str) -> OptimizerSpec | None:
    """Check `record`, and return the settings that it holds for an optimizer of this `kind`."""
    if record is None:
        return None
    if "arguments" not in typed(record, dict):
        return _read_rule(json.dumps(record), kind)
    (arguments,) = fields(record, "arguments")
    for value in () if arguments is None else typed(arguments, dict).values():
        is_number = isinstance(value, int | float) and math.isfinite(value)
        require(is_number or isinstance(value, str | None), "a solver's argument is not a finite number or a string")
    return SolverSpec(kind, arguments)


@lru_cache(maxsize=64)
def _write_rule(rule: RuleSpec) -> dict[str, Any]:
    template = rule.template
    formulas = [formula for _, formula in template.hosted] + [value.formula for value in rule.schedules.values()]
    roots = [*template.updates, *formulas]
    inputs = {symbol: ops.Input(symbol.op.name)() for symbol in find_nodes(roots, ops.Placeholder)}
    stored = substitute(roots, inputs)
    graph = GraphWriter(stored)
    indices = {root: graph.numbers[node] for root, node in zip(roots, stored)}
    record = {
        "nodes": graph.nodes,
        "slots": list(template.state),
        "updates": [indices[update] for update in template.updates],
        "scalars": {name: indices[formula] for name, formula in template.hosted},
        "hyperparameters": {
            name: [value.text, indices[value.formula]] if isinstance(value, Schedule) else value
            for name, value in rule.hyperparameters
        },
        "limits": {name: limit if math.isfinite(limit) else None for name, limit in rule.limits},
    }
    try:
        read_optimizer(record, rule.kind)
    except MALFORMED as error:
        raise SymnetError(f"the optimizer cannot be stored, because it could not be loaded again: {error}") from None
    return record


@lru_cache(maxsize=64)
def _read_rule(text: str, kind: str) -> RuleSpec:
    """`text` is the record as JSON, so that it can be the key of a cache."""
    nodes, slots, updates, scalars, hyperparameters, limits = fields(
        json.loads(text), "nodes", "slots", "updates", "scalars", "hyperparameters", "limits"
    )
    graph = GraphReader(FormulaReader([]), {}, [], nodes)
    is_elementwise = all(
        isinstance(node.op, ops.Input | ops.Const | ops.Elementwise) and not node.shape for node in graph.nodes
    )
    require(is_elementwise, "an update rule is not a formula of scalars")

    def read_formula(index: Any, names: set[str]) -> Node:
        root = graph.root(index)
        inputs = find_nodes([root], ops.Input)
        is_defined = all(leaf.op.name in names and leaf.kind == "real" for leaf in inputs)
        require(is_defined, "an update rule uses a symbol that has no value")
        return substitute([root], {leaf: get_variable(leaf.op.name) for leaf in inputs})[0]

    def read_hyperparameter(value: Any) -> float | Schedule:
        if isinstance(value, list):
            schedule_text, index = items(value, 2)
            return Schedule(typed(schedule_text, str), read_formula(index, {step.name}))
        return _read_finite(value)

    host_names = {t.name, *typed(hyperparameters, dict)}
    names = [w.name, g.name, *(typed(name, str) for name in typed(slots, list)), *typed(scalars, dict)]
    require(len(set(names)) == len(names), "an update rule has a duplicate name")
    template = Template(
        tuple(slots),
        tuple(read_formula(index, set(names)) for index in items(updates, 1 + len(slots))),
        tuple((name, read_formula(index, host_names)) for name, index in scalars.items()),
    )
    return RuleSpec(
        kind,
        template,
        tuple((name, read_hyperparameter(value)) for name, value in hyperparameters.items()),
        tuple(
            (name, math.inf if limit is None else _read_finite(limit)) for name, limit in typed(limits, dict).items()
        ),
    )


def _read_finite(value: Any) -> float:
    require(type(value) in (int, float) and math.isfinite(value), "an optimizer's setting is not a finite number")
    return float(value)
