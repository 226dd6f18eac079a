"""Traversals. None recurses, so a graph may be of any depth, and none depends on ids or hashes for its order."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from symnet.ir import ops
from symnet.ir.build import rebuild
from symnet.ir.debug_info import inherit_debug_info
from symnet.ir.node import Node, Op
from symnet.ir.shapes import Size


def topological_sort[Item](
    roots: Iterable[Item], get_operands: Callable[[Any], Iterable[Item]] = lambda node: node.args
) -> list[Item]:
    """Return every item that `roots` depend on, each after its operands."""
    order: list[Item] = []
    visited: set[Item] = set()
    path: list[Item] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in visited:
                visited.add(item)
                path.append(item)
                pending.append(iter(get_operands(item)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def transform(
    roots: Sequence[Node], rewrite: Callable[[Node], Node | None], replacements: Mapping[Node, Node] | None = None
) -> list[Node]:
    """Rebuild `roots` from the leaves up. `rewrite` sees each node with its new operands, and may replace it."""
    new = dict(replacements or {})
    for node in topological_sort(roots, lambda node: () if node in new else node.args):
        if node not in new:
            rebuilt = rebuild(node, [new[operand] for operand in node.args])
            inherit_debug_info(rebuilt, node)
            new[node] = rewrite(rebuilt) or rebuilt
            inherit_debug_info(new[node], rebuilt)
    return [new[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Return `roots` with each key of `replacements` replaced by its value."""
    return transform(roots, lambda node: None, replacements)


def find_nodes(roots: Iterable[Node], *op_types: type[Op]) -> list[Node]:
    """Return the nodes under `roots` whose op is of one of `op_types`, in topological order."""
    return [node for node in topological_sort(roots) if isinstance(node.op, op_types)]


def find_dependents(
    order: Iterable[Node], sources: Iterable[Any], propagates: Callable[[Node], bool] = lambda node: True
) -> set[Any]:
    """Dependence analysis: return the nodes of `order` that vary with `sources`.

    The result also has the (loop, index) of each carry that varies at any step. Nothing passes through a node for
    which `propagates` is false.
    """
    users: dict[Any, list[Any]] = defaultdict(list)
    for node in order:
        op = node.op
        if isinstance(op, ops.Scan):
            for index, pair in enumerate(ops.get_carry_pairs(node)):
                for value in pair:
                    users[value].append((op.loop, index))
        elif not propagates(node):
            continue
        elif isinstance(op, ops.Carry):
            users[op.loop, op.index].append(node)
        elif isinstance(op, ops.Final):
            users[node.args[0].op.loop, op.index].append(node)
        else:
            for operand in node.args:
                users[operand].append(node)
    return set(topological_sort(sources, users.__getitem__))


def get_outer_operands(node: Node) -> Sequence[Node]:
    """Return what must be computed before `node`. For a loop's result, that is all that the loop reads from outside."""
    if not isinstance(node.op, ops.LoopResult):
        return node.args
    scan = node.args[0]
    loop = scan.op.loop
    body = topological_sort([*scan.args, *node.args[1:]], lambda x: get_outer_operands(x) if loop in x.loops else ())
    return [x for x in body if loop not in x.loops]


def get_node_sizes(node: Node) -> tuple[Size, ...]:
    """Return the sizes in the shape and the attributes of `node`."""
    return (*node.shape, *node.op.get_sizes())


def skip_labels(node: Node) -> Node:
    """Return the value under any labels of `node`."""
    while isinstance(node.op, ops.Label):
        node = node.args[0]
    return node
