"""Bounds the memory that sympy's global cache keeps alive.

The cache holds the arguments of a thousand calls of each function, and with them the graphs of deleted models.
"""

from weakref import WeakSet

import numpy as np
from sympy.core.cache import clear_cache

from symnet.ir import Node, ops, topological_sort

MAX_NEW_BYTES = 8 * 2**20  # Of the graphs that sympy has been given since its cache was last cleared.
NODE_BYTES = 500  # An estimate, with the node's entry in the intern table.

_counted_nodes: WeakSet[Node] = WeakSet()
_new_bytes = 0


def limit_sympy_cache(root: Node) -> None:
    """Count the nodes of `root` that sympy is given for the first time, and clear its cache at `MAX_NEW_BYTES`."""
    global _new_bytes
    for node in topological_sort([root], lambda n: () if n in _counted_nodes else n.args):
        if node not in _counted_nodes:
            _counted_nodes.add(node)
            _new_bytes += _estimate_bytes(node)
    if _new_bytes > MAX_NEW_BYTES:
        _new_bytes = 0
        clear_cache()


def _estimate_bytes(node: Node) -> int:
    values = (
        node.op.values
        if isinstance(node.op, ops.ConstArray)
        else node.op.init
        if isinstance(node.op, ops.Param)
        else None
    )
    return NODE_BYTES + (values.nbytes if isinstance(values, np.ndarray) else 0)
