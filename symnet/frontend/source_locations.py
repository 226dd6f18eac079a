"""Where in the user's program each node of a Tensor was written.

Equal expressions are one node, wherever they were written. So the location belongs to the Tensor: each has a
Provenance, which links to those of the Tensors that it was computed from.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from weakref import WeakValueDictionary

from symnet.ir import Node, topological_sort
from symnet.ir.debug_info import SourceLocation

LIBRARIES = ("symnet", "sympy")


@dataclass(eq=False, repr=False)
class Provenance:
    location: SourceLocation
    nodes: list[Node]  # Those that were made at that location. The first is the Tensor's own.
    parents: list[Provenance]


# For each node, the Provenance of the Tensor that last supplied it. An operation reads its operands just before it
# makes its result, so these are the right parents of that result.
_LAST_USED: WeakValueDictionary[Node, Provenance] = WeakValueDictionary()


def get_package(frame: FrameType | None) -> str:
    """Return the name of the top-level package whose code `frame` runs."""
    return frame.f_globals.get("__name__", "").partition(".")[0] if frame else ""


def find_user_frame() -> FrameType:
    """Return the innermost stack frame that is outside symnet and sympy."""
    frame = sys._getframe(1)
    while frame.f_back and get_package(frame) in LIBRARIES:
        frame = frame.f_back
    return frame


def mark_used(provenance: Provenance) -> None:
    """Record that an operation has read the node of `provenance`."""
    _LAST_USED[provenance.nodes[0]] = provenance


def get_last_used(node: Node) -> Provenance | None:
    return _LAST_USED.get(node)


def record_provenance(node: Node) -> Provenance:
    """Attribute `node`, and the nodes between it and its operands' Tensors, to the user's current line."""
    frame = find_user_frame()
    provenance = Provenance(SourceLocation(frame.f_code.co_filename, frame.f_lineno), [node], [])
    visited = {node}
    for new_node in provenance.nodes:
        for operand in new_node.args:
            if operand not in visited and operand.args:
                visited.add(operand)
                if parent := _LAST_USED.get(operand):
                    provenance.parents.append(parent)
                else:
                    provenance.nodes.append(operand)
    mark_used(provenance)
    return provenance


def find_locations(roots: Iterable[Node]) -> dict[Node, SourceLocation]:
    """Return the location of each node under `roots`, which have just been read from their Tensors."""
    provenances = [get_last_used(root) or record_provenance(root) for root in roots]
    order = topological_sort(provenances, lambda provenance: provenance.parents)
    return {node: provenance.location for provenance in reversed(order) for node in provenance.nodes if node.args}
