"""`scan`: a loop whose body is traced once, and never unrolled."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from symnet.errors import ShapeError, SymnetError
from symnet.frontend.lifting import lift
from symnet.frontend.shapes import as_size
from symnet.frontend.tensor import Tensor
from symnet.frontend.variables import name_of
from symnet.ir import Loop, Node, Size, build, find_nodes, ops, substitute
from symnet.ir.types import KINDS

TRACING: ContextVar[tuple[Loop, ...]] = ContextVar("tracing", default=())  # The loops whose steps are being written.

Tree = Any  # A value, None, or a tuple, list or dict of trees.


def scan(
    step: Callable[[Tree, Tree], tuple[Tree, Tree]],
    init: Tree,
    xs: Tree = None,
    length: Any = None,
    reverse: bool = False,
) -> tuple[Tree, Tree]:
    """Run `step(carry, x) -> (carry, y)` over the first axis of `xs`; give the last carry and the stacked ys."""
    firsts, sequences = _flatten(init, "carry"), _flatten(xs, "xs")
    loop = Loop(_length(sequences, length), bool(reverse))
    carries = {path: build.carry(loop, k, x.shape, x.kind) for k, (path, x) in enumerate(firsts.items())}
    items = {path: build.gather(x, build.counter(loop)) for path, x in sequences.items()}
    token = TRACING.set((*TRACING.get(), loop))
    try:
        result = step(_unflatten(init, "carry", carries), _unflatten(xs, "xs", items))
    finally:
        TRACING.reset(token)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise SymnetError("a scan's step must return a pair (carry, y); y may be None")
    nexts, ys = _flatten(result[0], "carry"), _flatten(result[1], "y")
    _check_carries(firsts, nexts)
    node = build.scan(loop, list(firsts.values()), [nexts[path] for path in firsts])
    roots = [node, *ys.values()]
    if any(KINDS.index(nexts[path].kind) > KINDS.index(x.kind) for path, x in firsts.items()):
        roots = _widen_carries(roots)
    node = roots[0]
    finals = {path: build.final(node, k) for k, path in enumerate(firsts)}
    stacks = {path: build.stack(node, y) for path, y in zip(ys, roots[1:])}
    return _unflatten(init, "carry", finals), _unflatten(result[1], "y", stacks)


def _children(tree: Tree, path: str) -> dict[str, Tree] | None:
    if isinstance(tree, dict):
        return {f"{path}[{key!r}]": item for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return {f"{path}[{k}]": item for k, item in enumerate(tree)}
    return {} if tree is None else None


def _flatten(tree: Tree, path: str) -> dict[str, Node]:
    """Each value, under the Python expression that selects it."""
    children = _children(tree, path)
    if children is None:
        return {path: lift(tree)}
    return {leaf: node for inner, child in children.items() for leaf, node in _flatten(child, inner).items()}


def _unflatten(like: Tree, path: str, nodes: dict[str, Node]) -> Tree:
    children = _children(like, path)
    if children is None:
        return Tensor(nodes[path])
    items = [_unflatten(child, inner, nodes) for inner, child in children.items()]
    if isinstance(like, dict):
        return dict(zip(like, items))
    return None if like is None else getattr(like, "_make", type(like))(items)


def _length(sequences: dict[str, Node], length: Any) -> Size:
    lengths = {} if length is None else {"length": as_size(length, "a scan's length")}
    for path, x in sequences.items():
        if not x.shape:
            raise ShapeError(f"a scan runs over the first axis of {path}, which is a scalar (a list is several xs)")
        lengths[path] = x.shape[0]
    if not lengths:
        raise SymnetError("a scan needs xs or a length")
    if len(set(lengths.values())) > 1:
        raise ShapeError("a scan's lengths differ: " + ", ".join(f"{path} has {n}" for path, n in lengths.items()))
    return next(iter(lengths.values()))


def _check_carries(firsts: dict[str, Node], nexts: dict[str, Node]) -> None:
    if firsts.keys() != nexts.keys():
        raise ShapeError(
            f"a scan starts with {', '.join(firsts) or 'no carry'}, but its step returns {', '.join(nexts) or 'none'}"
        )
    for path, first in firsts.items():
        if first.shape != nexts[path].shape:
            name = name_of(nexts[path]) or name_of(first)
            raise ShapeError(
                f"a scan's {path}{f' ({name!r})' if name else ''} starts with shape {first.shape}, "
                f"but a step gives it shape {nexts[path].shape}"
            )


def _widen_carries(roots: list[Node]) -> list[Node]:
    """A carry that starts as 0 and is given a real is a real all along, as are those that it feeds, in any loop."""
    while True:
        nodes = find_nodes(roots, ops.Scan, ops.Carry, ops.Gather, ops.Scatter)
        scans = {node.legacy_attr: node for node in nodes if isinstance(node.op, ops.Scan)}
        wider = {}
        for node in nodes:
            if isinstance(node.op, ops.Carry) and node.legacy_attr[0] in scans:
                kind = build.final(scans[node.legacy_attr[0]], node.legacy_attr[1]).kind
                if KINDS.index(kind) > KINDS.index(node.kind):
                    wider[node] = build.carry(node.legacy_attr[0], node.legacy_attr[1], node.shape, kind)
            elif isinstance(node.op, ops.Gather | ops.Scatter) and any(ids.kind == "real" for ids in node.args[1:]):
                raise SymnetError("a scan's carry is used as an index, but a step gives it a real value")
        if not wider:
            return roots
        roots = substitute(roots, wider)
