"""The verifier. It checks a graph that is loaded from a file, and in the tests the result of each compiler pass."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, wraps
from graphlib import CycleError, TopologicalSorter
from typing import Any, cast

from symnet.errors import VerificationError
from symnet.ir import ops
from symnet.ir.node import Loop, Node, Op, require
from symnet.ir.traversal import topological_sort
from symnet.ir.types import KINDS

VERIFY_PASSES = False  # The tests set it.


def verify_operands(op: Op, operands: Sequence[Node]) -> None:
    """Raise VerificationError if `op` cannot be applied to `operands`, which are taken to be well formed."""
    op_type: Any = type(op)
    try:
        _get_signature(op_type).bind(op, *operands)
    except TypeError:
        raise VerificationError(f"{type(op).__name__} has the wrong number of operands: {len(operands)}") from None
    for position, operand in enumerate(operands):
        expects_scan = position == 0 and isinstance(op, ops.LoopResult)
        require(isinstance(operand.op, ops.Scan) == expects_scan, "a loop is used as a value, or a value as a loop")
    op.verify(*operands)


@cache
def _get_signature(op_type: Any) -> inspect.Signature:
    return inspect.signature(op_type.decompose if issubclass(op_type, ops.Composite) else op_type.infer_type)


def verify_loops(nodes: Sequence[Node]) -> None:
    """Raise VerificationError unless each carry among `nodes` matches its loop, and the loops nest."""
    carries: dict[Loop, list[Node]] = defaultdict(list)
    outer_loops: dict[Loop, set[Loop]] = defaultdict(set)
    for node in nodes:
        if isinstance(node.op, ops.Carry):
            carries[node.op.loop].append(node)
    for node in nodes:
        if isinstance(node.op, ops.Stack):
            outer_loops[node.args[0].op.loop] |= node.loops
        elif isinstance(node.op, ops.Scan):
            outer_loops[node.op.loop] |= node.loops
            pairs = ops.get_carry_pairs(node)
            for carry in carries[node.op.loop]:
                require(carry.op.index < len(pairs), "a loop's body uses a carry that the loop lacks")
                for value in pairs[carry.op.index]:
                    fits = value.shape == carry.shape and KINDS.index(value.kind) <= KINDS.index(carry.kind)
                    require(fits, "a carry's shape or kind is not that of its values")
    try:
        TopologicalSorter(outer_loops).prepare()
    except CycleError:
        raise VerificationError("two loops are each inside the other") from None


def verify_graph(roots: Iterable[Node]) -> None:
    """Raise VerificationError if the graph under `roots` is malformed."""
    nodes = topological_sort(roots)
    for node in nodes:
        try:
            verify_operands(node.op, node.args)
        except VerificationError as error:
            raise VerificationError(f"{node!r}: {error}") from None
    verify_loops(nodes)


def graph_pass[Pass: Callable[..., Sequence[Node]]](function: Pass) -> Pass:
    """Mark a function from roots to equal roots as a compiler pass, whose result is verified under VERIFY_PASSES."""

    @wraps(function)
    def run_pass(*args: Any, **kwargs: Any) -> Sequence[Node]:
        roots = function(*args, **kwargs)
        if VERIFY_PASSES:
            verify_graph(roots)
        return roots

    return cast(Pass, run_pass)
