"""Demand analysis: the condition under which each element of a node can affect the roots.

It runs backwards, as the guards of a reverse sweep do, and errs on the side of "used".
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from symnet.autodiff.flow import ONE, Flow, Guard, conjunction, negation, without
from symnet.autodiff.linear import Linear, Spread, Transposed, View, pull
from symnet.autodiff.rules import RULES
from symnet.ir import (
    Loop,
    Node,
    Reduction,
    Shape,
    Size,
    build,
    evaluate,
    find_dependents,
    find_nodes,
    fn,
    legacy,
    ops,
    substitute,
    topological_sort,
)
from symnet.ir.bounds import find_unproven_margins, reduce_any
from symnet.ir.range_analysis import is_index_within
from symnet.ir.shapes import find_symbols
from symnet.transforms.vmap import is_row

type Demand = Guard  # Conditions that broadcast to a node's shape. An element is used only where all of them hold.

MAX_CONDITIONS = 8  # The innermost ones beyond this are merged, or a chain of n branches would cost n².
MAX_CONSTANT_NODES = 32  # The size of a constant condition that is worth evaluating.


def compute_demands(roots: Sequence[Node], ignored: Container[Node] = ()) -> dict[Node, Demand]:
    """Return the demand for each node that `roots` use. The operands of `ignored` nodes do not count as used."""

    def get_operands(node: Node) -> Sequence[Node]:
        return () if node in ignored else node.args

    order = topological_sort(roots, get_operands)
    random = find_dependents(
        order, [node for node in order if isinstance(node.op, ops.Uniform)]
    )  # Dropout excludes nothing for sure.
    depths = compute_mask_depths(order)
    uses: dict[Node, list[Demand]] = defaultdict(list, {root: [()] for root in roots})
    demands: dict[Node, Demand] = {}
    for node in reversed(order):
        if node not in uses:  # It is a part of a longer conjunction or disjunction.
            continue
        demands[node] = _join_demands(uses.pop(node))
        if _is_map(node, "and", "or") and node not in ignored and node not in random:
            tests = sorted(_flatten_logic(node, node.legacy_attr, ignored), key=depths.__getitem__)
            for test, demand in _short_circuit(node, tests, demands[node]):
                uses[test].append(demand)
            continue
        for position, operand in enumerate(get_operands(node)):
            demand = demands[node]
            if _is_map(node, "where") and position and node.args[0] not in random:
                demand += split_condition(node.args[0], is_true=position == 1)
            uses[operand].append(propagate_demand(node, position, demand))
    return demands


def is_maskable_op(node: Node) -> bool:
    """Return whether masking the operands of `node` can keep it from failing or from spreading a NaN."""
    if isinstance(node.op, ops.Elementwise):
        return node.legacy_attr == "mod" and node.kind == "int"  # It fails if an operand has overflowed.
    return isinstance(node.op, ops.Contract | ops.Gather | ops.Scatter) or (
        isinstance(node.op, ops.View) and bool(find_unproven_margins(node))
    )


def compute_mask_depths(order: Iterable[Node]) -> dict[Node, int]:
    """Return the most maskable ops on a path from a leaf, for each node of the topological `order`."""
    depths: dict[Node, int] = {}
    for node in order:
        depths[node] = max((depths.get(operand, 0) for operand in node.args), default=0) + is_maskable_op(node)
    return depths


def split_condition(condition: Node, is_true: bool) -> Demand:
    """Return conditions that all hold exactly where `condition` has the truth value `is_true`."""
    tests = map(_as_bool, _flatten_logic(condition, "and" if is_true else "or"))
    return tuple(tests if is_true else map(negation, tests))


def _is_map(node: Node, *functions: str) -> bool:
    return isinstance(node.op, ops.Elementwise) and node.legacy_attr in functions


def _as_bool(node: Node) -> Node:
    return node if node.kind == "bool" else fn.ne(node, 0)


def _flatten_logic(node: Node, function: str, ignored: Container[Node] = ()) -> list[Node]:
    """Return the operands of a nest of one logical `function`, from left to right."""
    tests: list[Node] = []
    pending = [node]
    while pending:
        node = pending.pop()
        if _is_map(node, function) and node not in ignored and len(tests) + len(pending) < MAX_CONDITIONS:
            pending += reversed(node.args)
        else:
            tests.append(node)
    return tests


def _short_circuit(node: Node, tests: Sequence[Node], demand: Demand) -> Iterator[tuple[Node, Demand]]:
    """Yield each of the `tests` of a conjunction or disjunction, which is used only where no earlier one decides."""
    for test in tests:
        yield test, propagate_demand(legacy.apply(node.legacy_attr, test, node), 0, demand)
        demand += (_as_bool(test) if node.legacy_attr == "and" else negation(_as_bool(test)),)


def propagate_demand(node: Node, position: int, demand: Demand) -> Demand:
    """Convert the `demand` for `node` into the demand for its operand at `position`."""
    if not demand:
        return ()
    operand = node.args[position]
    if (
        isinstance(node.op, ops.Gather)
        and position == 0
        and isinstance(node.args[1].op, ops.Counter)
        and is_row(node, node.args[1].legacy_attr)
    ):
        loop = node.args[1].legacy_attr
        demand = tuple(_stack_over_steps(c, loop, node) if loop in c.loops or c.shape else c for c in demand)
    else:
        arrays = tuple(condition for condition in demand if condition.shape)
        demand = without(demand, arrays) + (_propagate_arrays(node, position, arrays) if arrays else ())
    loops = operand.loops | {operand.legacy_attr} if isinstance(operand.op, ops.Scan) else operand.loops
    if isinstance(node.op, ops.Gather) and position:  # Even a constant index is used step by step.
        loops |= node.loops
    demand = tuple(dict.fromkeys(condition for condition in demand if condition.loops <= loops))
    if isinstance(node.op, ops.Contract) or (isinstance(node.op, ops.Gather) and position):
        demand = tuple(condition for condition in demand if not _is_constant_true(condition))
    if len(demand) > MAX_CONDITIONS:
        demand = (*demand[: MAX_CONDITIONS - 1], conjunction(demand[MAX_CONDITIONS - 1 :]))
    return demand


def _propagate_arrays(node: Node, position: int, demand: Demand) -> Demand:
    operand = node.args[position]
    if isinstance(node.op, ops.Stack):
        loop, whole = node.args[0].legacy_attr, build.broadcast_to(conjunction(demand), node.shape)
        return (build.gather(whole, build.counter(loop)) if position else _is_later_step_used(whole, loop),)
    maps: Sequence[Linear]
    match node.legacy_op:
        case "map" | "named":
            maps = [Spread.broadcast(operand.shape, node.shape)]
        case "view" if is_maskable_op(node):
            maps = [
                View(node.legacy_attr, operand.shape, node.shape, [build.const(False)])
            ]  # A condition never fails a run.
        case "view" | "reshape" | "place":
            maps = RULES[node.legacy_op](node, position) or []
        case "reduce":
            kept = [axis for axis in range(len(operand.shape)) if axis not in node.legacy_attr[1]]
            maps = [Transposed(Spread(kept, node.shape, operand.shape))]
        case "contract":
            axes = [
                node.legacy_attr[2].index(label) if label in node.legacy_attr[2] else None
                for label in node.legacy_attr[position]
            ]
            maps = [Spread(axes, operand.shape, node.shape)]
        case "gather" if position:
            maps = [Spread(range(len(operand.shape)), operand.shape, node.shape)]
        case "gather":
            return (_scatter_demand(node, conjunction(demand)),)
        case "scatter" if not position:
            return (_gather_demand(node, conjunction(demand)),)
        case _:
            return (reduce_any(conjunction(demand)),)
    return pull(maps, Flow(ONE, node.shape, demand)).guard


def get_indices(node: Node) -> list[tuple[Node, Size]]:
    """Return the operands that `node` uses as indices, each with the size of the axis that it indexes."""
    if not isinstance(node.op, ops.Gather | ops.Scatter):
        return []
    return list(zip(node.args[1:], node.args[0].shape if isinstance(node.op, ops.Gather) else node.shape))


def _mask_invalid_indices(node: Node) -> list[Node]:
    """Return the indices of `node` for use in a condition, which must never fail a run."""
    return [
        index if is_index_within(index, size) else fn.masked(index, fn.and_(index >= 0, index < build.size(size)))
        for index, size in get_indices(node)
    ]


def _reduce_to_rows(condition: Node, shape: Shape, rank: int) -> Node:
    """Return, for the first `rank` axes of `shape`, whether `condition` holds anywhere along the others."""
    condition = build.insert_axes(condition, range(len(shape) - len(condition.shape)))
    return build.broadcast_to(reduce_any(condition, rank), shape[:rank])


def _scatter_demand(gather: Node, condition: Node) -> Node:
    """Return which rows of the table of `gather` are read for an element where `condition` holds."""
    table, indices = gather.args[0], _mask_invalid_indices(gather)
    is_used = _reduce_to_rows(condition, gather.shape, len(indices[0].shape))
    is_read = build.scatter(Reduction.MAX, is_used, indices, table.shape[: len(indices)]) > 0
    return build.insert_axes(is_read, range(len(indices), len(table.shape)))


def _gather_demand(scatter: Node, condition: Node) -> Node:
    """Return which values of `scatter` reach a row with an element where `condition` holds."""
    values, indices = scatter.args[0], _mask_invalid_indices(scatter)
    is_used = build.gather(_reduce_to_rows(condition, scatter.shape, len(indices)), *indices)
    return build.insert_axes(is_used, range(len(is_used.shape), len(values.shape)))


def _is_later_step_used(stack_demand: Node, loop: Loop) -> Node:
    """Return whether the loop's next carries are used, given the demand for a value that is stacked over its steps."""
    sign = -1 if loop.reverse else 1
    steps = build.where(reduce_any(stack_demand, 1), sign * build.iota(loop.length), -build.size(loop.length))
    return sign * build.counter(loop) < build.reduce(Reduction.MAX, steps, [0])


def _stack_over_steps(condition: Node, loop: Loop, row: Node) -> Node:
    """Convert a condition on `row`, which is xs[t], into one on xs. It stays in the loop if it needs a carry."""
    if any(carry.legacy_attr[0] is loop for carry in find_nodes([condition], ops.Carry)):
        return condition
    condition = build.insert_axes(condition, range(len(row.shape) - len(condition.shape)))
    copy = Loop(loop.length)
    [condition] = substitute([condition], {build.counter(loop): build.counter(copy)})
    return build.stack(build.scan(copy, (), ()), condition)


def _join_demands(demands: Iterable[Demand]) -> Demand:
    """Return the disjunction of `demands`. The longest go first, so that the branches of nested selections merge."""
    result, *others = sorted(demands, key=len, reverse=True)
    for other in others:
        common = tuple(condition for condition in result if condition in other)
        first, second = without(result, common), without(other, common)
        is_exhaustive = not first or not second or (len(first) == len(second) == 1 and negation(first[0]) is second[0])
        result = common if is_exhaustive else (*common, fn.or_(conjunction(first), conjunction(second)))
    return result


def _is_constant_true(condition: Node) -> bool:
    """Return whether `condition` holds whatever the data, as "some key is visible" does under a causal mask."""
    nodes: set[Node] = set()
    pending = [condition]
    while pending:
        node = pending.pop()
        sizes = (
            (*node.shape, *(offset for offset, _ in node.legacy_attr))
            if isinstance(node.op, ops.View | ops.ViewTranspose)
            else node.shape
        )
        is_variable = not isinstance(node.op, ops.Const | ops.ConstArray | ops.Iota) and not node.args
        if is_variable or isinstance(node.op, ops.Gather) or find_symbols(sizes) or len(nodes) > MAX_CONSTANT_NODES:
            return False
        nodes.add(node)
        pending += [operand for operand in node.args if operand not in nodes]
    return bool(evaluate([condition], {})[0].all())
