"""The derivative of a scan is another scan: the same way for tangents, the other way for adjoints.

Neither runs the first loop again. Both read its values from stacks (see `residuals.py`).
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from symnet.autodiff.flow import Flow, conjunction, live, whole
from symnet.autodiff.linear import Gather
from symnet.autodiff.proofs import always_holds
from symnet.autodiff.residuals import replay
from symnet.autodiff.totals import Totals, series
from symnet.ir import Loop, Node, build, ops, topological_sort

type Flows = Mapping[Node, Flow]  # One that is missing is 0.
type Seeds = Sequence[tuple[Node, Flow]]


class Body:
    """What varies in a loop and matters to these readers of its results."""

    def __init__(self, scan: Node, readers: Sequence[Node], active: Container[Any], outer: frozenset[Loop]) -> None:
        self.scan, self.loop, self.outer = scan, scan.legacy_attr, outer
        self.finals = [reader for reader in readers if isinstance(reader.op, ops.Final)]
        self.stacks = [reader for reader in readers if isinstance(reader.op, ops.Stack)]
        pairs = ops.get_carry_pairs(scan)

        def operands(node: Node) -> list[Node]:
            args = pairs[node.legacy_attr[1]][1:] if self._is_carry(node) else node.args if self.holds(node) else ()
            return [x for x in args if x in active or isinstance(x.op, ops.Scan)]

        results = [pairs[final.legacy_attr][1] for final in self.finals] + [stack.args[1] for stack in self.stacks]
        varying = topological_sort([x for x in results if x in active], operands)
        self.captured = [node for node in varying if not self.holds(node)]
        found = {node.legacy_attr[1]: node for node in varying if self._is_carry(node)}
        needed = sorted({*found, *(final.legacy_attr for final in self.finals)})
        self.carries = {k: found.get(k) or build.carry(self.loop, k, pairs[k][0].shape) for k in needed}
        self.firsts, self.nexts = ({k: pairs[k][side] for k in needed} for side in (0, 1))
        self.roots = [*self.nexts.values(), *(stack.args[1] for stack in self.stacks)]
        self.operands = [first for first in self.firsts.values() if first in active] + self.captured

    def holds(self, node: Node) -> bool:
        return isinstance(node.op, ops.Scan) or not node.loops <= self.outer

    def _is_carry(self, node: Node) -> bool:
        return isinstance(node.op, ops.Carry) and node.legacy_attr[0] is self.loop


class Recurrence:
    """A sweep over a body as a loop of its own. Flow k starts as starts[k], and goes from entries[k] to exits[k]."""

    def __init__(
        self,
        body: Body,
        loop: Loop,
        sweep: Callable[[Seeds], Flows],
        seeds: Seeds,
        starts: Mapping[int, Flow],
        entries: Mapping[int, Node],
        exits: Mapping[int, Node],
    ) -> None:
        self.body, self.loop, self.seeds, self.exits = body, loop, seeds, exits
        self.guarded: list[int] = []  # The flows whose guard goes from step to step too, in a carry of its own.

        def step() -> Flows:
            return sweep([*((entries[k], self._flow(k, self._carry)) for k in entries), *seeds])

        self.flows = step()
        ends = [self.flows[x] for x in exits.values() if x in self.flows]
        if len(starts) < len(exits) or any(map(_is_guarded, [*starts.values(), *(seed for _, seed in seeds), *ends])):
            kept = list(exits)  # Keep the guards that last through a step. A contraction ends them, so most do not.
            while kept != self.guarded:
                self.guarded = kept
                self.flows = step()
                kept = [k for k in kept if exits[k] not in self.flows or _is_guarded(self.flows[exits[k]])]
        self.firsts = self._state({body.carries[k]: flow for k, flow in starts.items()}, body.carries)

    def replay(self, outputs: Iterable[Node]) -> tuple[list[Node], dict[Node, list[Node]]]:
        """In the new loop: the next values of its carries, and the `_parts` of the flow at each output that has one."""
        nexts = self._state(self.flows, self.exits)
        parts = {x: _parts(self.flows[x]) for x in outputs if x in self.flows}
        roots = nexts + [node for group in parts.values() for node in group]
        primal = set(topological_sort(self.body.roots, lambda n: n.args if self.body.holds(n) else ()))
        given = {node for _, seed in self.seeds for node in (seed.value, *seed.guard)}
        new = dict(zip(roots, replay(self.body.scan, primal, self.body.outer, self.loop, roots, given)))
        return [new[node] for node in nexts], {x: [new[node] for node in group] for x, group in parts.items()}

    def final(self, scan: Node, k: int) -> Flow:
        return self._flow(k, lambda j, *_: build.final(scan, j))

    def _carry(self, j: int, shape: Any, kind: Any) -> Node:
        return build.carry(self.loop, j, shape, kind)

    def _flow(self, k: int, read: Callable[..., Node]) -> Flow:
        shape = self.exits[k].shape
        guard = (live(read(len(self.exits) + self.guarded.index(k), shape, "bool")),) if k in self.guarded else ()
        return Flow(read(list(self.exits).index(k), shape, "real"), shape, (), guard)

    def _state(self, flows: Flows, at: Mapping[int, Node]) -> list[Node]:
        """A value for each carry of the new loop."""
        guards = []
        for x in (at[k] for k in self.guarded):
            guard = conjunction(flows[x].guard) if x in flows and flows[x].guard else build.const(x in flows)
            guards.append(build.broadcast_to(guard, x.shape))
        return [whole(flows, x) for x in at.values()] + guards


def forward(body: Body, tangents: Flows, sweep: Callable[[Seeds], Flows]) -> Seeds:
    """The tangents of a loop's results."""
    loop = Loop(body.loop.length, body.loop.reverse)
    seeds = [(x, tangents[x]) for x in body.captured if x in tangents]
    starts = {k: tangents[first] for k, first in body.firsts.items() if first in tangents}
    recurrence = Recurrence(body, loop, sweep, seeds, starts, body.carries, body.nexts)
    nexts, parts = recurrence.replay(stack.args[1] for stack in body.stacks)
    scan = build.scan(loop, recurrence.firsts, nexts)

    results = [(final, recurrence.final(scan, final.legacy_attr)) for final in body.finals]
    for stack in body.stacks:
        if stack.args[1] in parts:
            value, *guard = (series(scan, node) for node in parts[stack.args[1]])
            results.append((stack, Flow(value, stack.shape, (), tuple(guard))))
    return results


def backward(body: Body, adjoints: Flows, sweep: Callable[[Seeds], Flows]) -> Seeds:
    """What a loop adds to the adjoints of its first carries, and of the outer values that its body uses."""
    loop = Loop(body.loop.length, not body.loop.reverse)
    stacks = [stack for stack in body.stacks if stack in adjoints]
    seeds = [(stack.args[1], Gather(stack, [build.counter(loop)]).forward(adjoints[stack])) for stack in stacks]
    starts = {final.legacy_attr: adjoints[final] for final in body.finals if final in adjoints}
    if not seeds and not starts:
        return []
    recurrence = Recurrence(body, loop, sweep, seeds, starts, body.nexts, body.carries)
    nexts, parts = recurrence.replay(body.captured)
    totals = Totals(loop, recurrence.firsts, nexts, [value for value, *_ in parts.values()])

    results = [(first, recurrence.final(totals.scan, k)) for k, first in body.firsts.items()]
    for x, (value, *guard) in parts.items():
        results.append((x, Flow(totals.sums[value], x.shape, (), tuple(map(totals.any, guard)))))
    return results


def _is_guarded(flow: Flow) -> bool:
    return not all(map(always_holds, flow.guard))


def _parts(flow: Flow) -> list[Node]:
    """The whole array, and then its guard as one condition of the same rank, if it has one."""
    if not flow.guard:
        return [flow.whole()]
    condition = conjunction(flow.guard)
    return [flow.whole(), build.insert_axes(condition, range(len(flow.shape) - len(condition.shape)))]
