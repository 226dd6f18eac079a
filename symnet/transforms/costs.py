"""Rough sizes, for choosing between forward and reverse mode, and between storing and computing again."""

from symnet.ir import Loop, Node, Shape, ops
from symnet.ir.shapes import count_elements, find_symbols, resolve_size

TYPICAL_SIZE = 100  # What a symbolic size is taken to be.
LONGEST_ROW = 4096  # A longer vector that a step makes from something smaller is taken to be weights, not activations.


def elements(shape: Shape) -> int:
    return resolve_size(count_elements(shape), dict.fromkeys(find_symbols(shape), TYPICAL_SIZE))


def swells(node: Node, loop: Loop) -> bool:
    """Whether each step makes a matrix out of less, as an outer product or a mask on weights does.

    Such a value is never kept for every step.
    """
    if not isinstance(
        node.op, ops.Elementwise | ops.Contract | ops.ViewTranspose | ops.Gather | ops.Scatter | ops.Uniform
    ):
        return False
    varying = [x for x in node.args if loop in x.loops]
    if isinstance(node.op, ops.Contract):  # Multiplying by an outer matrix is what a layer does, whatever its width.
        a_axes, b_axes, out = node.legacy_attr
        if len(varying) == 1 and set(a_axes + b_axes) > set(out):
            return False
    size = elements(node.shape)
    if size <= max(elements(_stored(x).shape) for x in varying):
        return False
    return sum(extent != 1 for extent in node.shape) > 1 or size > LONGEST_ROW


def _stored(node: Node) -> Node:
    """The array behind a broadcast."""
    while isinstance(node.op, ops.View) and elements(node.shape) > elements(node.args[0].shape):
        node = node.args[0]
    return node
