"""What flows along an edge of the graph in a sweep: an adjoint or a tangent, with the branches that it lives in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from symnet.autodiff.proofs import always_holds, are_independent, is_finite, is_steep
from symnet.ir import FUNCTIONS, Node, Shape, build, fn, ops, skip_labels

type Guard = tuple[Node, ...]  # Conditions that must all hold.

ONE = build.const(1)
LONGEST_GUARD = 4  # Longer ones are folded into one condition, or a chain of n branches would cost n².


class Flow(NamedTuple):
    """An array of this shape: `value` where every condition holds, and an exact 0 elsewhere, whatever multiplies it.

    The value and the conditions are broadcast only when something needs the whole array.
    """

    value: Node
    shape: Shape
    pending: Guard = ()  # Not yet applied: where one of these fails, the value may be anything, NaN included.
    settled: Guard = ()  # Where one of these fails, the value is 0 already.
    unit: Node | None = None  # In a vector, a condition that is known to hold at exactly one place.
    products: tuple[tuple[Node, Node], ...] = ()  # An (x, y) for each x y or y / x that it has crossed by way of x.

    @property
    def guard(self) -> Guard:
        return self.pending + self.settled

    def settle(self) -> Flow:
        return Flow(select(self.pending, self.value), self.shape, (), self.guard, self.unit)

    def whole(self) -> Node:
        return build.broadcast_to(self.settle().value, self.shape)

    def moved(self, move: Callable[[Node], Node], shape: Shape) -> Flow:
        """Rearrange the value and the conditions alike. A scalar is the same everywhere, and stays as it is."""
        value, *guard = (move(node) if node.shape else node for node in (self.value, *self.guard))
        return Flow(value, shape, tuple(guard[: len(self.pending)]), tuple(guard[len(self.pending) :]))

    def times(self, factor: Flow) -> Flow:
        pending = [*self.pending, *factor.pending]
        settled: list[Node] = []
        for own, other in ((self, factor), (factor, self)):
            if own.settled and is_finite(other.value):
                settled += own.settled
            else:  # 0 · ∞ is NaN, so the zeros have to be selected again.
                pending += [condition for condition in own.settled if not always_holds(condition)]
        settled = [condition for condition in settled if condition not in pending]
        value = _product(self._beside(factor.value), factor._beside(self.value))
        products = (self.products + factor.products)[-LONGEST_GUARD:]
        return Flow(value, self.shape, _short(pending), _short(settled), self.unit, products)

    def _beside(self, other: Node) -> Node:
        """A value that is about to multiply this one. Where t is 0, √(D t) is 0 for every D, however steep the root."""
        if self.products and is_steep(other):
            for varied, fixed in self.products:
                if are_independent(varied, fixed) and not are_independent(other, self.value):
                    other = fn.tame_slope(other, fixed)
        return other

    def plus(self, other: Flow) -> Flow:
        common = tuple(condition for condition in self.guard if condition in other.guard)
        pending = tuple(condition for condition in common if condition in self.pending + other.pending)
        settled = without(common, pending)
        mine, theirs = without(self.guard, common), without(other.guard, common)
        if len(mine) == len(theirs) == 1 and negation(mine[0]) is theirs[0]:
            return Flow(_choice(mine[0], self.value, other.value), self.shape, pending, settled)
        if mine and theirs:
            settled += (fn.or_(conjunction(mine), conjunction(theirs)),)
        first, second = (select(without(flow.pending, common), flow.value) for flow in (self, other))
        return Flow(_sum(first, second), self.shape, pending, settled)


def whole(flows: Mapping[Node, Flow], node: Node) -> Node:
    """A node's flow as a real array of the node's shape. One that is missing is 0."""
    value = flows[node].settle().value if node in flows else build.const(0)
    is_real = value.kind == "real" or (isinstance(value.op, ops.Const) and value.kind == "int")
    return build.broadcast_to(value if is_real else fn.real(value), node.shape)


def slope_flow(slope: Node, shape: Shape) -> Flow | None:
    """A slope from the table of functions, with each branch that is 0 turned into a guard. None if it is 0."""
    if isinstance(slope.op, ops.Const) and slope.legacy_attr == 0:
        return None
    if slope.op is not fn.where:
        return Flow(slope, shape)
    condition, yes, no = slope.args[0], slope_flow(slope.args[1], shape), slope_flow(slope.args[2], shape)
    condition = condition if condition.kind == "bool" else fn.ne(condition, 0)
    if (
        isinstance(condition.op, ops.Elementwise)
        and all(isinstance(arg.op, ops.Const) for arg in condition.args)
        and condition.legacy_attr == "eq"
    ):
        return yes if FUNCTIONS["sub"].formula(*(arg.legacy_attr for arg in condition.args)).is_zero else no
    if yes is None or no is None:
        taken, condition = (no, negation(condition)) if yes is None else (yes, condition)
        return taken and taken._replace(pending=(condition, *taken.pending))
    if no.guard and not yes.guard:  # As in max, whose other branch is a tie or 0. The two tests exclude each other.
        either = no.guard if _implies(condition, no.guard) else (fn.or_(condition, conjunction(no.guard)),)
        return Flow(build.where(condition, yes.value, no.value), shape, either)
    return Flow(slope, shape)


def negation(condition: Node) -> Node:
    return condition.args[0] if _is(condition, "not") else fn.not_(condition)


def live(condition: Node) -> Node:
    """Mark a settled condition that says only where an adjoint has reached, so that formulas leave it out."""
    return fn.live(condition)


def conjunction(guard: Iterable[Node]) -> Node:
    return reduce(lambda a, b: fn.and_(a, b), guard)


def select(guard: Guard, value: Node) -> Node:
    if guard and isinstance(value.op, ops.Const) and value.legacy_attr < 0:
        return -select(guard, build.const(-value.legacy_attr))  # So that a sum reads p - e_y.
    return _choice(conjunction(guard), value, build.const(0)) if guard else value


def _choice(condition: Node, yes: Node, no: Node) -> Node:
    return build.where(condition.args[0], no, yes) if _is(condition, "not") else build.where(condition, yes, no)


def _implies(condition: Node, guard: Guard) -> bool:
    """Whether it is x < y, and the guard is that y < x fails."""
    return _is(condition, "lt") and guard == (negation(condition.args[1] < condition.args[0]),)


def _product(slope: Node, value: Node) -> Node:
    if all(isinstance(x.op, ops.Const) and x.legacy_attr.is_finite for x in (slope, value)):
        return build.const(slope.legacy_attr * value.legacy_attr)
    for a, b in ((slope, value), (value, slope)):
        if a is ONE:
            return b
        if isinstance(a.op, ops.Const) and a.legacy_attr == -1:
            return b.args[0] if _is(b, "neg") else -b
    for a, b in ((slope, value), (value, slope)):
        if is_steep(a) and are_independent(a, b):  # Where y is 0, y √x is 0 for every x. Not so x √x or √x √x.
            if _is(a, "div") and isinstance(a.args[0].op, ops.Const):
                return a.args[0] * fn.xdivy(b, a.args[1])
            return b * fn.tame_slope(a, b)
    if _is(slope, "div") and slope.args[0] is ONE:
        return value / slope.args[1]  # One rounding, and no overflow in the reciprocal.
    if "real" not in (slope.kind, value.kind) and "const" not in (slope.legacy_op, value.legacy_op):
        value = fn.real(value)  # A product of integers could overflow.
    return slope * value


def _sum(a: Node, b: Node) -> Node:
    if _is(b, "neg"):
        return a - b.args[0]
    return b - a.args[0] if _is(a, "neg") else a + b


def _is(node: Node, function: str) -> bool:
    return isinstance(node.op, ops.Elementwise) and node.legacy_attr == function


def without(guard: Guard, others: Sequence[Node]) -> Guard:
    return tuple(condition for condition in guard if condition not in others)


def _short(conditions: Iterable[Node]) -> Guard:
    guard = tuple({skip_labels(condition): condition for condition in conditions}.values())
    return guard if len(guard) <= LONGEST_GUARD else (conjunction(guard),)
