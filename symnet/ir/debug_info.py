"""Side tables of one model: the label and the source location of its nodes.

Nodes are interned, and so shared between models. What a user called a value, and where it was written, is kept here.
A pass that replaces a node calls `inherit_debug_info`, which updates the tables that are active.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from symnet.ir.node import Node
from symnet.ir.ops import Label


class SourceLocation(NamedTuple):
    filename: str
    line: int


@dataclass
class DebugInfo:
    labels: dict[Node, Label] = field(default_factory=dict)
    locations: dict[Node, SourceLocation] = field(default_factory=dict)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make passes on this thread update these tables, until the block ends."""
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)


_ACTIVE: ContextVar[DebugInfo | None] = ContextVar("debug_info", default=None)


def get_label(node: Node) -> Label | None:
    info = _ACTIVE.get()
    return info.labels.get(node) if info else None


def set_label(node: Node, label: Label) -> None:
    """Label `node`, unless it has a label already or is a leaf, which prints as itself."""
    if node.args and (info := _ACTIVE.get()):
        info.labels.setdefault(node, label)


def inherit_debug_info(new: Node, old: Node) -> None:
    """Record that `new` replaces `old`, and has the same value."""
    info = _ACTIVE.get()
    if info is None or new is old:
        return
    if old in info.labels:
        set_label(new, info.labels[old])
    inherit_location(new, old)


def inherit_location(new: Node, old: Node) -> None:
    """Give the location of `old` to `new`, and to the nodes under it that have none."""
    info = _ACTIVE.get()
    location = info and info.locations.get(old)
    pending = [new]
    while info and location and pending:
        node = pending.pop()
        if node.args and node not in info.locations:
            info.locations[node] = location
            pending.extend(node.args)
