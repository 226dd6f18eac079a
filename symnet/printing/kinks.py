"""The slopes of max and min, which share a tie equally. The graph spells that out in guards and cases."""

from symnet.ir import Node, build, fn, legacy, ops, topological_sort, transform
from symnet.ir.functions.table import HALF

MOST_FACTORS = 24  # Of a product that is searched for the slope of a maximum.


def with_steps(test: Node, product: Node) -> Node | None:
    """𝟙[a ≤ b] {1 if a < b; ½ otherwise} is one step, of height ½ at a = b. The test may have further conditions."""
    conditions = [x for x in topological_sort([test], _conjuncts) if not _conjuncts(x)]
    guards = {x: x.args for x in conditions if x.op is fn.le}
    if not guards:
        return None
    parts = [product]
    for part in parts:
        parts += _factors(part) if len(parts) < MOST_FACTORS else ()
    table = {x: x for part in parts for x in part.args if x not in parts}
    for guard, (low, high) in guards.items():
        whole, cases = step(low, high), build.where(low < high, 1, HALF)
        if cases in parts or whole in parts:
            table |= {cases: whole, whole: whole}
            conditions.remove(guard)
    if all(guard in conditions for guard in guards):
        return None
    [product] = transform([product], lambda node: None, table)
    for condition in conditions:
        product = build.where(condition, product, 0)
    return product


def step(low: Node, high: Node) -> Node:
    """In a clip, max(z, 0) < 1 only says that z < 1."""
    if low.op is fn.max and isinstance(high.op, ops.Const):
        low = next((x for x, floor in (low.args, low.args[::-1]) if _is_below(floor, high)), low)
    if high.op is fn.min and isinstance(low.op, ops.Const):
        high = next((x for x, ceiling in (high.args, high.args[::-1]) if _is_below(low, ceiling)), high)
    return legacy.make_node("step", (low, high), None, (low < high).shape, "real")


def _is_below(a: Node, b: Node) -> bool:
    return isinstance(a.op, ops.Const) and isinstance(b.op, ops.Const) and float(a.legacy_attr) < float(b.legacy_attr)


def _conjuncts(test: Node) -> tuple[Node, ...]:
    return test.args if test.op is fn.and_ else ()


def _factors(node: Node) -> tuple[Node, ...]:
    """The operands that make it 0 where they are 0."""
    if isinstance(node.op, ops.Label):
        return node.args if node.op.role == "slope" else ()
    if not isinstance(node.op, ops.Elementwise):
        return ()
    if node.legacy_attr == "where":
        return node.args[1:2] if node.args[2] in (build.const(0), build.const(0.0)) else ()
    return node.args if node.legacy_attr in ("mul", "neg") else node.args[:1] if node.legacy_attr == "div" else ()
