"""Apply the rules from the leaves up, until none applies."""

import gc
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakSet

from symnet.ir import Node, build, graph_pass, legacy, ops, topological_sort
from symnet.ir.debug_info import inherit_debug_info, inherit_location
from symnet.locks import COMPILER_LOCK
from symnet.rewrite import algebra, cancellation, gamma, overflow, powers, tensors, zeros
from symnet.rewrite.peek import MEMOS, core, head
from symnet.rewrite.rule import Rule, functions_in_factors, functions_in_terms

RULES = [rule for table in (tensors, algebra, powers, gamma, overflow, cancellation, zeros) for rule in table.RULES]

_BY_HEAD: dict[str, list[Rule]] = {}
for _rule in RULES:
    for _head in _rule.heads:
        _BY_HEAD.setdefault(_head, []).append(_rule)

_FINISHED: WeakSet[Node] = WeakSet()  # No rule applies in or below these, so later runs need not look again.

STEPS_PER_NODE = 200  # Should rules ever feed each other for good, they stop here. Each step leaves an equal graph.


class Step(NamedTuple):
    rule: str
    before: Node
    after: Node


@graph_pass
def stabilise(roots: Sequence[Node], log: list[Step] | None = None) -> list[Node]:
    """Equal graphs, of the same shapes, to which no rule applies. Each step is appended to `log`."""
    with COMPILER_LOCK:  # Runs share the memos.
        collecting = gc.isenabled()
        gc.disable()  # The memos hold no cycles, and scanning them as they grow costs as much as the rules do.
        try:
            return _normalise(roots, [] if log is None else log)
        finally:
            for memo in MEMOS:
                memo.cache_clear()
            if collecting:
                gc.enable()


@graph_pass
def simplify(roots: Sequence[Node], log: list[Step] | None = None) -> list[Node]:
    """`stabilise`, and then call each value that has a name among the roots by that name wherever it is used."""
    return _prefer_names(stabilise(roots, log))


def _normalise(roots: Sequence[Node], log: list[Step]) -> list[Node]:
    normal: dict[Node, Node] = {}
    last_step = len(log) + STEPS_PER_NODE * len(topological_sort(roots, lambda n: () if n in _FINISHED else n.args))
    # A node to visit; or a node and the replacement whose normal form it takes, once that is known.
    stack: list[tuple[Node, Node | None]] = [(root, None) for root in reversed(roots)]
    while stack:
        node, replacement = stack.pop()
        if replacement is not None:
            normal[node] = result = normal[replacement]
            inherit_debug_info(result, node)
        elif node in normal or node in _FINISHED:
            normal.setdefault(node, node)
        elif waiting := [(arg, None) for arg in reversed(node.args) if arg not in normal]:
            stack += [(node, None), *waiting]
        else:
            normal[node] = node
            rebuilt = build.rebuild(node, [normal[arg] for arg in node.args])
            if rebuilt is node and len(log) > last_step:
                continue
            if replacement := (_rewrite(node, log) if rebuilt is node else rebuilt):
                inherit_location(replacement, node)
                stack += [(node, replacement), (replacement, None)]
            elif all(arg in _FINISHED for arg in node.args):
                _FINISHED.add(node)
    return [normal[root] for root in roots]


def _rewrite(node: Node, log: list[Step]) -> Node | None:
    functions = functions_in_terms if head(node) in ("add", "sub") else functions_in_factors
    # A reduction by "max" and the function "max" share a head, but no rule.
    for rule in (
        _BY_HEAD.get(head(node), ()) if not isinstance(node.op, ops.Reduce) or node.legacy_attr[0] != "max" else ()
    ):
        if rule.needs and rule.needs not in functions(node):
            continue
        result = rule.rewrite(node)
        if result is None or (node.kind, result.kind) == ("int", "real") and not isinstance(core(result).op, ops.Const):
            continue  # Whole numbers stay whole: n n is exact, and n² is rounded.
        if (result := _conform(result, node)) is not node:
            log.append(Step(rule.name, node, result))
            return result
    return None


def _conform(result: Node, node: Node) -> Node:
    """Give a rule's result the shape of the node, and keep real arithmetic from turning into integer arithmetic."""
    if result.kind != node.kind and node.kind != "bool" and not isinstance(core(result).op, ops.Const | ops.Scatter):
        result = legacy.apply(node.kind, result)
    return build.broadcast_to(result, node.shape)


def _prefer_names(roots: list[Node]) -> list[Node]:
    order = topological_sort(roots)
    names: dict[Node, Node] = {}
    for node in order:
        if (
            isinstance(node.op, ops.Label)
            and node.op.role == "value"
            and node.args[0].args
            and not isinstance(node.args[0].op, ops.Label)
        ):
            names.setdefault(node.args[0], node)
    bare: dict[Node, Node] = {}  # Each node with its operands called by name,
    called: dict[Node, Node] = {}  # and what its users should call it.
    for node in order:
        own = isinstance(node.op, ops.Label) and node.op.role == "value"
        called[node] = bare[node] = build.rebuild(node, [(bare if own else called)[arg] for arg in node.args])
        inherit_debug_info(bare[node], node)
        if node in names:
            called[node] = names[node].legacy_attr(bare[node])
            inherit_location(called[node], names[node])
    return [called[root] for root in roots]
