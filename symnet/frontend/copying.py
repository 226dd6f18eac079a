"""Pickling and deep copies of graphs. Neither recurses, so a graph may have any depth."""

import copy
from typing import Any

from symnet.ir import Node, Op, find_nodes, ops, substitute, topological_sort

type Record = tuple[Op | str, list[int]]  # An op, or the name of a shared one, and the indices of earlier records.

_RUNTIME_SCALARS = {node.op.name: node.op for node in (ops.PRNG_KEY, ops.IS_TRAINING)}


class PickledNode:
    """A wrapper that `pickle` and `copy.deepcopy` turn back into a node.

    Both keep a memo of the declarations and loops that they have copied, so Tensors that are copied together still
    share their variables.
    """

    def __init__(self, node: Node) -> None:
        self.node = node

    def __reduce__(self) -> tuple[Any, ...]:
        indices = {node: index for index, node in enumerate(topological_sort([self.node]))}
        records = [
            (node.op.name if isinstance(node.op, ops.RuntimeScalar) else node.op, [indices[x] for x in node.args])
            for node in indices
        ]
        return _build_graph, (records,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Node:
        """Copy each parameter. An input has no state, so the copy reads the same data."""
        params = find_nodes([self.node], ops.Param)
        copies = {param: copy.deepcopy(param.op, memo)() for param in params}
        return substitute([self.node], copies)[0]


def _build_graph(records: list[Record]) -> Node:
    nodes: list[Node] = []
    for op, operands in records:
        nodes.append(Node(_RUNTIME_SCALARS[op] if isinstance(op, str) else op, tuple(map(nodes.__getitem__, operands))))
    return nodes[-1]
