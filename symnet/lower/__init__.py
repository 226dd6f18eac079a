"""Batching, fusion, layout and the memory plan: from a graph of one example to the stages of one step."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from symnet.ir import Node, ops, topological_sort
from symnet.ir.shapes import count_elements
from symnet.lower import loops, regions
from symnet.lower.access import Buffer, Ref, layout
from symnet.lower.batching import noise_by_row, owners, push_means, read_along_rows
from symnet.lower.expand import Notes, expand
from symnet.lower.fuse import align
from symnet.lower.memory import place_buffers, with_barriers
from symnet.lower.plan import SLOT, Batch, Blocks, Plan, Repeat, Stage, Step, Target
from symnet.lower.prefetch import prefetches
from symnet.lower.scalar_state import StepGraph, reroll_step
from symnet.lower.scheduler import schedule
from symnet.lower.scope import Context, Scope
from symnet.transforms.decomposition import decompose
from symnet.transforms.hoisting import hoist
from symnet.transforms.overflow import guard_overflow


def lower(
    outputs: Sequence[Node],
    updates: Mapping[Node, Node],
    state: Mapping[Node, Ref],
    batches: Sequence[Batch],
    target: Target,
) -> tuple[Plan, list[Node]]:
    """The plan, and the outputs as they were lowered. Output k is written to the array ("output", k)."""
    notes: Notes = defaultdict(list)
    roots = noise_by_row(hoist(decompose([*outputs, *updates.values()])), len(batches))
    step = StepGraph(roots[: len(outputs)], dict(zip(updates, roots[len(outputs) :])), state)
    outputs, updates, state = reroll_step(step, batches)
    roots = expand(guard_overflow([*outputs, *updates.values()], 8 * target.word), notes)
    roots = push_means(roots, batches, notes, collect=bool(updates))
    results, nexts = roots[: len(outputs)], roots[len(outputs) :]

    context = Context(target, batches, owners(roots, batches), notes, loops.run, read_along_rows(roots))
    scope = Scope(context)
    for leaf, ref in state.items():
        scope.define(leaf, ref)
    destinations = []
    for k, node in enumerate(results):
        buffer = context.outputs.setdefault(node, Buffer(("output", k), exact=True))
        if not isinstance(node.op, ops.BatchOutput) and buffer.home == ("output", k):
            destinations.append(
                (node, Ref(buffer, SLOT * count_elements(node.shape), layout(node.shape, padded=False)[0]))
            )
    order = topological_sort(roots)
    settings, table = [node for node in order if isinstance(node.op, ops.RuntimeScalar)], Buffer(("settings", 0))
    for k, node in enumerate(settings):
        scope.define(node, Ref(table, SLOT * len(settings) + k, (0,)))
    _lower_step_constants(scope, order)
    scope.lower(roots)
    scope.overwrite([*destinations, *zip(nexts, (state[leaf] for leaf in updates))])

    steps = scope.fuser.steps
    _schedule(steps, target)
    steps = with_barriers(steps)
    arenas, limits = place_buffers(steps), regions.limits(order)
    return Plan(steps, tuple(batches), settings, arenas, context.ragged_starts, limits), results


def _lower_step_constants(scope: Scope, order: Sequence[Node]) -> None:
    """Scalars such as 1 / batch size go first, where they need no barrier of their own."""
    constants: dict[Node, None] = {}
    for node in order:
        simple = (
            isinstance(node.op, ops.Const | ops.SizeValue | ops.RuntimeScalar)
            or isinstance(node.op, ops.Elementwise)
            and all(a in constants for a in node.args)
        )
        if simple and node not in scope.context.owner:
            constants[node] = None
    scope.lower(constants)
    scope.fuser.close_all()


def _schedule(steps: Sequence[Step], target: Target, block: int = 0, in_scan: bool = False) -> None:
    for step in steps:
        if isinstance(step, Blocks):
            _schedule(step.body, target, step.block)
        elif isinstance(step, Repeat):
            _schedule(step.body, target, block, in_scan=True)
        elif isinstance(step, Stage):
            align(step)
            schedule(step, block, target)
            for version in filter(None, (step, step.narrow)):
                version.prefetches = tuple(prefetches(version, block, target, in_scan))
