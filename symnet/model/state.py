"""Everything in a model that training changes. It is plain data, from which training resumes bit for bit.

Kernels update the parameters in place, with no lock. Before they start, `fit` publishes the snapshot that it would roll
back to, and other threads read that. So a reader sees one whole step, and neither side waits for more than a copy.
"""

import copy
import os
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from symnet.errors import SymnetError
from symnet.ir import Node, ops
from symnet.ir.functions.standard import mix
from symnet.model.declaration import Declaration
from symnet.model.optimizer_state import OptimizerStates
from symnet.runtime import Memory

STEPS, CALLS, ORDER = range(3)  # The independent streams of random numbers that one seed gives.


def random_key(seed: int, stream: int, number: Any) -> Any:
    """A key of 31 bits for each number, which may be an array of them."""
    key = stream
    for shift in range(0, max(seed.bit_length(), 1), 31):
        key = mix(key, (seed >> shift) & 0x7FFFFFFF)
    return mix(key, number)


@dataclass
class Counters:
    """With the seed, these are the model's whole random state."""

    epochs: int = 0  # Completed. It decides the order of the rows.
    steps: int = 0  # Taken. It decides the noise in training.
    calls: int = 0  # Outside training, that drew noise.


class PartialEpoch(NamedTuple):
    """The completed steps of an epoch that has not ended."""

    run_digest: str  # Only a `fit` with the same data and settings continues the epoch.
    step_count: int
    sums: tuple[float, ...]  # Of each term and metric, over the rows so far.


class EarlyStoppingState(NamedTuple):
    """The best model of a run with `patience`, and the count of epochs without improvement."""

    monitor_digest: str  # Identifies the monitored loss and the trained parameters.
    run_digest: str
    best_loss: float
    reference_loss: float  # The last loss that improved by `min_delta`.
    wait_count: int
    best: Snapshot | None  # None once the run has finished: the model itself is then the best.


class Snapshot(NamedTuple):
    """A copy of a TrainingState, whose attributes have the same meanings. Nothing in it is mutated."""

    declaration: Declaration
    layout: Memory  # Only its offsets and strides are used.
    arrays: list[np.ndarray]  # The flat parameters, then each flat slot that is in use.
    counters: Counters
    optimizer_states: OptimizerStates
    unrounded_values: Mapping[Node, np.ndarray]
    partial_epoch: PartialEpoch | None
    early_stopping: EarlyStoppingState | None

    def get_view(self, param: Node, slot: int | None = None) -> np.ndarray:
        """Return the value of `param`, or of its slot with this index."""
        memory = copy.copy(self.layout)
        memory.flat = self.arrays[0 if slot is None else 1 + slot]
        return memory[param]


class SlotMemory(Memory):
    """One slot of optimizer state for every parameter, in the same layout as the parameters."""

    def __init__(self, index: int, declaration: Declaration) -> None:
        self.leaves = {
            param: ops.Param(f"slot {index} of {param.op.name}", param.shape)() for param in declaration.params
        }
        super().__init__(list(self.leaves.values()), declaration.dtype)

    def clear(self, params: Collection[Node]) -> None:
        """Zero the slots of `params`, with their padding, which kernels compute on too."""
        starts = [self.places[leaf][0] for leaf in self.leaves.values()]
        for param, start, end in zip(self.leaves, starts, [*starts[1:], None]):
            if param in params:
                self.flat[start:end] = 0


class TrainingState:
    """The mutable state of one model. Its mappings are replaced, never mutated, so that snapshots can share them."""

    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        self.memory = Memory(declaration.params, declaration.dtype)
        # A parameter has the state of one rule at a time, so all rules share these: Adam's m and v are slots 0 and 1.
        self.slots: list[SlotMemory] = []
        self.counters = Counters()
        self.optimizer_states: OptimizerStates = {}
        self.unrounded_values: Mapping[Node, np.ndarray] = {}  # Values as the user gave them: see promotion.py.
        self.partial_epoch: PartialEpoch | None = None
        self.early_stopping: EarlyStoppingState | None = None

        self.lock = threading.RLock()  # Held only to copy or to assign: never around a kernel or a compilation.
        self.version = 0  # Incremented whenever the parameters may change.
        self.checked_version = -1  # The last one whose values were searched for a need of float64.
        self.fit_thread: int | None = None
        self.published: Snapshot | None = None  # What readers get while `fit` is writing.
        _states.add(self)

    def allocate_slots(self, count: int) -> list[SlotMemory]:
        """Return the first `count` slots. They are never freed, since compiled steps point to them."""
        while len(self.slots) < count:
            self.slots.append(SlotMemory(len(self.slots), self.declaration))
        return self.slots[:count]

    # Snapshots

    def take_snapshot(self) -> Snapshot:
        """Copy the live state. While `fit` runs, only its own thread may call this."""
        slot_count = max((len(state.slot_names) for state in self.optimizer_states.values()), default=0)
        counters = self.counters
        return Snapshot(
            self.declaration,
            self.memory,
            [memory.flat.copy() for memory in (self.memory, *self.slots[:slot_count])],
            Counters(counters.epochs, counters.steps, counters.calls),
            self.optimizer_states,
            self.unrounded_values,
            self.partial_epoch,
            self.early_stopping,
        )

    def read_snapshot(self) -> Snapshot:
        """Return the state after a whole step. Any thread, or a signal handler, may call this at any time."""
        with self.lock:
            return self.published or self.take_snapshot()

    def read_values(self, params: Collection[Node]) -> list[np.ndarray]:
        """Copy the values of `params`, all from one step."""
        with self.lock:
            snapshot = self.published
            if snapshot is None or self.fit_thread == threading.get_ident():  # A solver reads what it has written.
                return [np.array(self.memory[param], order="C") for param in params]
        return [np.array(snapshot.get_view(param), order="C") for param in params]

    def restore(self, snapshot: Snapshot) -> None:
        """Load `snapshot`. `counters.calls` is kept, so that no noise outside training repeats."""
        with self.lock:
            self.version += 1
            self.allocate_slots(len(snapshot.arrays) - 1)
            for index, memory in enumerate((self.memory, *self.slots)):
                memory.flat[...] = snapshot.arrays[index] if index < len(snapshot.arrays) else 0
            self.counters.epochs = snapshot.counters.epochs
            self.counters.steps = snapshot.counters.steps
            self.optimizer_states = snapshot.optimizer_states
            self.unrounded_values = snapshot.unrounded_values
            self.partial_epoch = snapshot.partial_epoch
            self.early_stopping = snapshot.early_stopping

    # Writing

    def check_writable(self) -> None:
        """Refuse an assignment that a step on another thread would overwrite. The caller holds the lock."""
        if self.fit_thread not in (None, threading.get_ident()):
            raise SymnetError(
                "cannot assign to model.params while another thread runs fit on this model: assign in a callback"
            )

    @contextmanager
    def claim_for_fit(self) -> Iterator[None]:
        """Make the calling thread the only writer."""
        is_claimed = False
        try:
            with self.lock:
                if self.fit_thread is not None:
                    raise SymnetError(
                        "fit is already running on this model: wait for it, or fit a copy.deepcopy(model)"
                    )
                is_claimed = True
                self.fit_thread = threading.get_ident()
            yield
        finally:
            if is_claimed:
                self.published = None
                self.fit_thread = None

    @contextmanager
    def hide_writes(self) -> Iterator[Snapshot]:
        """Until the block ends, readers get the snapshot that this yields."""
        outer = self.published
        try:
            with self.lock:
                before = self.take_snapshot()
                self.published = outer or before
                self.version += 1
            yield before
        finally:
            with self.lock:
                self.version += 1
                self.published = outer

    @contextmanager
    def transaction(self) -> Iterator[Snapshot]:
        """As `hide_writes`, and an exception, such as Ctrl-C, rolls all of the block's writes back."""
        with self.hide_writes() as before:
            try:
                yield before
            except BaseException:
                self.restore(before)
                raise

    def recover_after_fork(self) -> None:
        """A forked child has only the forking thread, so no other will release the lock or finish its step."""
        self.lock = threading.RLock()
        if self.fit_thread not in (None, threading.get_ident()):
            if self.published is not None:
                self.restore(self.published)
            self.published = None
            self.fit_thread = None


_states: WeakSet[TrainingState] = WeakSet()


def _recover_states() -> None:
    for state in list(_states):
        state.recover_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recover_states)
