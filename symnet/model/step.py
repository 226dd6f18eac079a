"""A training step as a graph: the terms and metrics as outputs, and the update rule applied to each parameter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from symnet.ir import Node, Reduction, build, fn, ops
from symnet.model.batch import Grouping
from symnet.model.compiler import Compiler, Roots, total
from symnet.model.state import SlotMemory
from symnet.optim.template import Template
from symnet.runtime import Memory, Program
from symnet.transforms.reroll import get_element, is_worth_rerolling

CLIP_NORM = ops.RuntimeScalar("clip_norm")()
CLIP_VALUE = ops.RuntimeScalar("clip_value")()


class Recipe(NamedTuple):
    """All that decides a step's code. Numbers, such as the learning rate, are no part of it."""

    rule: Template
    cohorts: tuple[Roots, ...]  # The trained parameters, grouped by how many updates they have had.
    clips: Roots  # Which of CLIP_VALUE and CLIP_NORM apply.
    metrics: Roots


@dataclass
class CompiledStep:
    program: Program
    settings: list[list[Node]]  # For each cohort, a leaf for each formula that the rule leaves to the host.
    pace: dict[tuple, int] = field(default_factory=dict)  # Steps between returns to Python, for the data last seen.


def compile_step(compiler: Compiler, slots: Sequence[SlotMemory], recipe: Recipe, grouping: Grouping) -> CompiledStep:
    return applying(compiler, slots, recipe, *measuring(compiler, recipe, grouping))


def measuring(compiler: Compiler, recipe: Recipe, grouping: Grouping) -> tuple[list[Node], dict[Node, Node]]:
    """The means of the terms and metrics, and the gradient for each trained parameter."""
    count = len(compiler.terms)
    values, gradients = compiler.objective(grouping[:count], True)
    metrics = map(build.batch_mean, compiler.prepared(recipe.metrics, True), grouping[count:])
    return [*values, *metrics], {param: gradients[param] for cohort in recipe.cohorts for param in cohort}


def applying(
    compiler: Compiler,
    slots: Sequence[SlotMemory],
    recipe: Recipe,
    outputs: list[Node],
    gradients: dict[Node, Node],
    *memories: Memory,
) -> CompiledStep:
    """The step that these gradients drive. `memories` hold any further leaves that they read."""
    declaration, gradients = compiler.declaration, _clipped(gradients, recipe.clips)
    updates, settings = {}, []
    for cohort in recipe.cohorts:
        hosted = recipe.rule.new_settings()
        settings.append(list(hosted.values()))
        rows = [[param, gradients[param], *(slot.leaves[param] for slot in slots)] for param in cohort]
        for (param, _, *leaves), (moved, *kept) in zip(rows, _apply_rule(recipe.rule, rows, hosted)):
            updates[param] = _projected(moved, *declaration.bounds.get(param, (-math.inf, math.inf)))
            updates.update(zip(leaves, kept))
    if _is_worth_packing(outputs):
        outputs = [build.pack([build.reshape(output, ()) for output in outputs])]
    program = Program(outputs, [compiler.memory, *slots, *memories], declaration.dtype, updates, declaration.debug_info)
    return CompiledStep(program, settings)


def _apply_rule(rule: Template, rows: Sequence[list[Node]], settings: dict[str, Node]) -> list[list[Node]]:
    """Return the next parameter and slots for each of `rows`, which hold a parameter, its gradient and its slots."""

    def apply(param: Node, gradient: Node, *slots: Node) -> list[Node]:
        return rule.apply(param, gradient, settings | dict(zip(rule.state, slots, strict=True)))

    scalar_rows = [row for row in rows if not row[0].shape]
    results: dict[Node, list[Node]] = {}
    if _is_worth_packing([row[0] for row in scalar_rows]):
        vectors = apply(*map(build.pack, zip(*scalar_rows)))
        results = {row[0]: [get_element(vector, k) for vector in vectors] for k, row in enumerate(scalar_rows)}
    return [results.get(row[0]) or apply(*row) for row in rows]


def _is_worth_packing(scalars: Sequence[Node]) -> bool:
    """Return whether there are so many `scalars` that lowering would reroll the vector of them."""
    return bool(scalars) and is_worth_rerolling([build.pack(scalars)])


def _clipped(gradients: dict[Node, Node], clips: Roots) -> dict[Node, Node]:
    """As `torch.nn.utils.clip_grad_value_`, then `clip_grad_norm_`."""
    if CLIP_VALUE in clips:
        gradients = {p: fn.min(fn.max(g, -CLIP_VALUE), CLIP_VALUE) for p, g in gradients.items()}
    if CLIP_NORM in clips and gradients:
        norm = fn.sqrt(total([build.reduce(Reduction.SUM, g * g, range(len(g.shape))) for g in gradients.values()]))
        # A norm that overflows must stop the run, not scale the gradient to 0.
        scale = build.where(norm < math.inf, fn.min(CLIP_NORM / (norm + 1e-6), 1), norm)
        gradients = {param: gradient * scale for param, gradient in gradients.items()}
    return gradients


def _projected(value: Node, low: float, high: float) -> Node:
    """The nearest value within the bounds. What is not finite stays so, to be noticed."""
    inside = build.where(value < low, low, value) if low > -math.inf else value
    inside = build.where(value > high, high, inside) if high < math.inf else inside
    return value if inside is value else build.where(fn.abs(value) < math.inf, inside, value)
