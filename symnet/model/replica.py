"""Running a model on one thread while another trains it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from symnet.model.model import Model


@contextmanager
def borrow_replica(model: Model) -> Iterator[Model]:
    """Yield a model of the same declaration that holds the parameters of `model` after one whole step."""
    snapshot = model.training_state.read_snapshot()
    idle = model.compiler.idle_replicas  # They are kept, since each has compiled programs of its own.
    try:
        replica = idle.pop()
    except IndexError:
        replica = None
    if replica is None or replica.declaration is not snapshot.declaration:
        values = {name: snapshot.get_view(param) for name, param in snapshot.declaration.param_named.items()}
        replica = type(model)(snapshot.declaration, values)
        replica.next_key = model.next_key  # type: ignore[method-assign]
    replica.params.memory.flat[...] = snapshot.arrays[0]
    yield replica
    idle.append(replica)
