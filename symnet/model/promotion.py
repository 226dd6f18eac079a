"""Converting a model whose float32 was only a default to float64, when it needs the digits.

Until a parameter is trained, such a model keeps the value that the user gave, so that the conversion restores it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from symnet.ir import Node
from symnet.model.compiler import Compiler
from symnet.model.rounding import MIN_LARGE_VALUE, find_largest_magnitude
from symnet.model.state import TrainingState

if TYPE_CHECKING:
    from symnet.model.model import Model


def record_unrounded_values(state: TrainingState, values: Mapping[Node, np.ndarray]) -> None:
    """Keep those of `values`, just assigned, that float32 rounds or that are large."""
    if not state.declaration.is_promotable:
        return
    unrounded = dict(state.unrounded_values)
    for param, value in values.items():
        if value.dtype == np.float32 and param in unrounded:  # It may have been read from the model.
            continue
        unrounded.pop(param, None)
        if _needs_float64(state, value):
            unrounded[param] = np.array(value, np.float64, order="C")
    state.unrounded_values = unrounded


def record_unrounded_elements(state: TrainingState, param: Node, indices: np.ndarray, value: np.ndarray) -> None:
    """The same for `value`, just assigned at the flat `indices` of `param`."""
    unrounded = state.unrounded_values.get(param)
    if not state.declaration.is_promotable or (unrounded is None and not _needs_float64(state, value)):
        return
    if unrounded is None or unrounded.shape != param.shape:
        unrounded = get_float64_value(state, param)
        state.unrounded_values = {**state.unrounded_values, param: unrounded}
    unrounded.reshape(-1)[indices] = value


def discard_unrounded_values(state: TrainingState, trained: Iterable[Node]) -> None:
    """Free the values that `trained` had before training."""
    if state.unrounded_values:
        discarded = set(trained)
        state.unrounded_values = {p: value for p, value in state.unrounded_values.items() if p not in discarded}


def get_float64_value(state: TrainingState, param: Node) -> np.ndarray:
    """Return the value of `param`, with all its digits in each element that is still as the user gave it."""
    current = state.memory[param]
    value = np.array(current, np.float64, order="C")
    if (unrounded := state.unrounded_values.get(param)) is not None:
        low, high = state.declaration.bounds.get(param, (-np.inf, np.inf))
        np.copyto(value, unrounded, where=np.clip(unrounded.astype(current.dtype), low, high) == current)
    return value


def has_large_values(state: TrainingState) -> bool:
    """Whether the user gave a parameter a value at which float32 is too coarse."""
    return any(_is_large(state.memory[param]) for param in state.unrounded_values)


def _is_large(value: np.ndarray) -> bool:
    return find_largest_magnitude(value) >= MIN_LARGE_VALUE


def _needs_float64(state: TrainingState, value: np.ndarray) -> bool:
    """A model with no loss is never fitted, so it keeps only the values that cause a conversion."""
    return _is_large(value) or (bool(state.declaration.terms) and not np.array_equal(value, value.astype(np.float32)))


def promote_if_needed(model: Model) -> None:
    """Convert `model` before it is evaluated, if it has been assigned large values and no `fit` is running."""
    state = model.training_state
    with state.lock:
        if state.fit_thread is None:
            if has_large_values(state):
                with promote_to_float64(model):
                    pass
            state.checked_version = state.version


@contextmanager
def promote_to_float64(model: Model) -> Iterator[None]:
    """Convert `model` to float64. If the block raises before it has changed a parameter, undo the conversion."""
    state = model.training_state
    promoted = TrainingState(state.declaration.to_float64())
    for param in state.declaration.params:
        low, high = promoted.declaration.bounds.get(param, (-np.inf, np.inf))
        promoted.memory[param][...] = np.clip(get_float64_value(state, param), low, high)
    for slot, previous_slot in zip(promoted.allocate_slots(len(state.slots)), state.slots):
        for param, leaf in slot.leaves.items():
            slot[leaf][...] = previous_slot[previous_slot.leaves[param]]
    initial = promoted.memory.flat.copy()

    compiler = model.compiler
    before = state.take_snapshot()
    slots = state.slots
    try:
        with state.lock:
            state.version += 1
            state.declaration = promoted.declaration
            state.memory = promoted.memory
            state.slots = promoted.slots
            state.unrounded_values = {}
            state.partial_epoch = state.early_stopping = None
            model.compiler = Compiler(state.declaration, state.memory)
        yield
    except BaseException:
        if np.array_equal(promoted.memory.flat, initial):
            with state.lock:
                state.declaration = before.declaration
                state.memory = before.layout
                state.slots = slots
                state.restore(before)
                model.compiler = compiler
        raise
