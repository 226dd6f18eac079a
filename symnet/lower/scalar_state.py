"""Rerolling for a whole step. Runs of scalar parameters, and of their optimizer state, are addressed as vectors."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from symnet.ir import Node, build, ops, substitute, topological_sort
from symnet.lower.access import Buffer, Ref
from symnet.lower.batching import owners
from symnet.lower.plan import Batch
from symnet.transforms.reroll import MIN_VECTOR_LENGTH, get_element, is_worth_rerolling, reroll


class StepGraph(NamedTuple):
    outputs: Sequence[Node]
    updates: Mapping[Node, Node]  # The next value of each leaf that the step changes.
    state: Mapping[Node, Ref]  # The address of each leaf.


def reroll_step(step: StepGraph, batches: Sequence[Batch]) -> StepGraph:
    """Return an equal step in which isomorphic scalar operations, the updates included, are vectors."""
    if not is_worth_rerolling(topological_sort([*step.outputs, *step.updates.values()])):
        return step
    updates, state = dict(step.updates), dict(step.state)
    elements: dict[Node, Node] = {}
    for run in _find_runs(step):
        first, second = (state[leaf].buffer for leaf in run[:2])
        vector = ops.Param("scalar parameters", (len(run),))()
        state[vector] = Ref(Buffer(first.home, offset=first.offset), 0, (second.offset - first.offset, 0))
        elements.update((leaf, get_element(vector, index)) for index, leaf in enumerate(run))
        if run[0] in updates:
            updates[vector] = build.pack([updates.pop(leaf) for leaf in run])
    roots = substitute([*step.outputs, *updates.values()], elements)
    roots = reroll(roots, owners(roots, batches))
    return StepGraph(roots[: len(step.outputs)], dict(zip(updates, roots[len(step.outputs) :])), state)


def _find_runs(step: StepGraph) -> Iterator[list[Node]]:
    """Yield long runs of scalar leaves that are evenly spaced in one memory, and are all updated or all constant."""
    columns: dict[tuple, list[Node]] = defaultdict(list)
    for leaf, ref in step.state.items():
        if not leaf.shape:
            columns[ref.buffer.home, leaf in step.updates].append(leaf)
    for leaves in columns.values():
        offsets = [step.state[leaf].buffer.offset for leaf in leaves]
        start = 0
        for end in range(2, len(leaves) + 1):
            is_last = end == len(leaves)
            if is_last or offsets[end] - offsets[end - 1] != offsets[end - 1] - offsets[end - 2]:
                if end - start >= MIN_VECTOR_LENGTH:
                    yield leaves[start:end]
                    start = end
                else:
                    start = max(start, end - 1)
