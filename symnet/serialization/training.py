"""A model's training state as a JSON record and tensors, and back."""

from dataclasses import asdict
from itertools import groupby
from typing import Any

import numpy as np

from symnet.ir import Node
from symnet.model import Model
from symnet.model.arrays import all_finite
from symnet.model.declaration import Declaration
from symnet.model.optimizer_state import OptimizerState
from symnet.model.state import Counters, EarlyStoppingState, PartialEpoch, Snapshot, TrainingState
from symnet.serialization.container import Tensors
from symnet.serialization.fields import entry, fields, require, typed, whole
from symnet.serialization.optimizers import read_optimizer, write_optimizer

BEST = "best/"  # The prefix of the tensors of early stopping's best model.


def _format_tensor_name(prefix: str, param: Node, slot: int | None = None) -> str:
    return f"{prefix}param/{param.op.name}" if slot is None else f"{prefix}state/{slot}/{param.op.name}"


# Writing. Losses are written as strings, since JSON has no infinity or NaN.


def write_training_state(snapshot: Snapshot, prefix: str = "") -> tuple[dict[str, Any], Tensors]:
    """Return the record of `snapshot` and its tensors, whose names start with `prefix`."""
    params = snapshot.declaration.params
    states = snapshot.optimizer_states
    tensors = {}
    for param in params:
        slot_count = len(states[param].slot_names) if param in states else 0
        for slot in (None, *range(slot_count)):
            tensors[_format_tensor_name(prefix, param, slot)] = np.array(snapshot.get_view(param, slot), order="C")
    tensors |= {f"{prefix}unrounded/{param.op.name}": value for param, value in snapshot.unrounded_values.items()}

    indices = {param: index for index, param in enumerate(params)}
    record: dict[str, Any] = {
        "counters": asdict(snapshot.counters),
        "groups": [
            _write_group(state, [indices[p] for p in group]) for state, group in groupby(states, states.__getitem__)
        ],
        "partial_epoch": None,
        "early_stopping": None,
    }
    if (epoch := snapshot.partial_epoch) is not None:
        sums = list(map(repr, epoch.sums))
        record["partial_epoch"] = {"run": epoch.run_digest, "steps": epoch.step_count, "sums": sums}
    if (stopping := snapshot.early_stopping) is not None:
        best, best_tensors = (None, {}) if stopping.best is None else write_training_state(stopping.best, BEST)
        tensors |= best_tensors
        record["early_stopping"] = {
            "monitor": stopping.monitor_digest,
            "run": stopping.run_digest,
            "best_loss": repr(stopping.best_loss),
            "reference_loss": repr(stopping.reference_loss),
            "wait": stopping.wait_count,
            "best": best,
        }
    return record, tensors


def _write_group(state: OptimizerState, indices: list[int]) -> dict[str, Any]:
    return {
        "params": indices,
        "kind": state.kind,
        "optimizer": write_optimizer(state.optimizer),
        "slots": state.slot_names,
        "updates": state.update_count,
        "schedule_steps": state.schedule_steps,
    }


# Reading


def read_training_state(record: Any, tensors: Tensors, declared: Declaration, prefix: str = "") -> Model:
    """Check `record`, and return a model of `declared` in that state. The tensors that it uses are removed."""
    counters, groups, epoch, stopping = fields(record, "counters", "groups", "partial_epoch", "early_stopping")
    model = Model(declared, {p.op.name: _pop_tensor(tensors, declared, prefix, p) for p in declared.params})
    state = model.training_state
    state.counters = Counters(*map(whole, fields(counters, "epochs", "steps", "calls")))
    state.unrounded_values = _read_unrounded_values(tensors, declared, prefix)
    _read_groups(groups, tensors, state, prefix)
    if epoch is not None:
        run_digest, step_count, sums = fields(epoch, "run", "steps", "sums")
        sums = tuple(map(_read_loss, typed(sums, list)))
        state.partial_epoch = PartialEpoch(typed(run_digest, str), whole(step_count, 1), sums)
    if stopping is not None:
        state.early_stopping = _read_early_stopping(stopping, tensors, declared, prefix)
    return model


def _pop_tensor(tensors: Tensors, declared: Declaration, prefix: str, param: Node, slot: int | None = None) -> Any:
    """Memory is allocated only for what the file really holds, whatever shapes it claims."""
    name = _format_tensor_name(prefix, param, slot)
    require(name in tensors, f"the tensor {name!r} is missing")
    values = tensors.pop(name)
    require((values.shape, values.dtype) == (param.shape, declared.dtype), f"{name!r} has the wrong shape or type")
    return values


def _read_unrounded_values(tensors: Tensors, declared: Declaration, prefix: str) -> dict[Node, np.ndarray]:
    unrounded = {}
    for param in declared.params if declared.is_promotable else ():
        name = f"{prefix}unrounded/{param.op.name}"
        if (values := tensors.pop(name, None)) is not None:
            is_valid = values.shape in (param.shape, ()) and values.dtype == np.float64
            require(is_valid, f"{name!r} has the wrong shape or type")
            unrounded[param] = np.array(values)
    return unrounded


def _read_groups(groups: Any, tensors: Tensors, state: TrainingState, prefix: str) -> None:
    declared = state.declaration
    states: dict[Node, OptimizerState] = {}
    for group in typed(groups, list):
        indices, kind, optimizer, slots, updates, schedule_steps = fields(
            group, "params", "kind", "optimizer", "slots", "updates", "schedule_steps"
        )
        slot_names = tuple(typed(name, str) for name in typed(slots, list))
        require(len(set(slot_names)) == len(slot_names), "the optimizer state has a duplicate slot name")
        steps = {name: whole(step) for name, step in typed(schedule_steps, dict).items()}
        shared = OptimizerState(kind, read_optimizer(optimizer, typed(kind, str)), slot_names, whole(updates), steps)
        for index in typed(indices, list):
            param = entry(declared.params, index)
            require(param not in states, f"parameter {param.op.name!r} has two optimizer states")
            states[param] = shared
            values = [_pop_tensor(tensors, declared, prefix, param, slot) for slot in range(len(slot_names))]
            require(all(map(all_finite, values)), "the optimizer state is not finite")
            for slot, value in zip(state.allocate_slots(len(values)), values):
                slot[slot.leaves[param]][...] = value
    state.optimizer_states = states


def _read_early_stopping(record: Any, tensors: Tensors, declared: Declaration, prefix: str) -> EarlyStoppingState:
    monitor_digest, run_digest, best_loss, reference_loss, wait_count, best = fields(
        record, "monitor", "run", "best_loss", "reference_loss", "wait", "best"
    )
    if best is not None:
        require(prefix != BEST, "the best model has a best model of its own")
        best = read_training_state(best, tensors, declared, BEST).training_state.take_snapshot()
    losses = _read_loss(best_loss), _read_loss(reference_loss)
    return EarlyStoppingState(typed(monitor_digest, str), typed(run_digest, str), *losses, whole(wait_count), best)


def _read_loss(text: Any) -> float:
    return float(typed(text, str))
