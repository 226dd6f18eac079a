"""The few linear maps that every derivative is made of. Each has a `forward`, and its transpose as `backward`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from symnet.autodiff.flow import ONE, Flow, conjunction, live, without
from symnet.ir import IndexMap, Node, Op, Reduction, Shape, build, fn, ops
from symnet.ir.bounds import reduce_any
from symnet.ir.shapes import count_elements

LONGEST_SELECT = 256  # A parameter vector up to this long takes a looked-up element's adjoint by a select.


class Linear(Protocol):
    def forward(self, flow: Flow) -> Flow: ...

    def backward(self, flow: Flow) -> Flow: ...


def push(maps: Sequence[Linear], tangent: Flow) -> Flow:
    for linear in maps:
        tangent = linear.forward(tangent)
    return tangent


def pull(maps: Sequence[Linear], adjoint: Flow) -> Flow:
    for linear in reversed(maps):
        adjoint = linear.backward(adjoint)
    return adjoint


@dataclass
class Transposed:
    inner: Linear

    def forward(self, flow: Flow) -> Flow:
        return self.inner.backward(flow)

    def backward(self, flow: Flow) -> Flow:
        return self.inner.forward(flow)


@dataclass
class Scale:
    """Multiply element by element, and select where the slope has a guard."""

    slope: Flow

    def forward(self, flow: Flow) -> Flow:
        return flow.times(self.slope)

    backward = forward


@dataclass
class LinearOp:
    """A linear op of one operand, given with its `transpose`. Guards end here."""

    op: Op
    transpose: Op

    def forward(self, flow: Flow) -> Flow:
        result = self.op(flow.whole())
        return Flow(result, result.shape)

    def backward(self, flow: Flow) -> Flow:
        return LinearOp(self.transpose, self.op).forward(flow)


class Forget:
    """The identity, at which guards end."""

    def forward(self, flow: Flow) -> Flow:
        return Flow(flow.settle().value, flow.shape)

    backward = forward


@dataclass
class Spread:
    """Axis k becomes axis axes[k] (None for one of size 1), and the value repeats along the rest. Backward, a sum."""

    axes: Sequence[int | None]
    source: Shape
    shape: Shape

    @staticmethod
    def broadcast(source: Shape, shape: Shape) -> Spread:
        lead = len(shape) - len(source)
        return Spread([None if size == 1 else lead + k for k, size in enumerate(source)], source, shape)

    def forward(self, flow: Flow) -> Flow:
        def move(x: Node) -> Node:
            return _arrange(x, {k: self.axes[axis] for axis, k in _varying(x, self.source).items()}, self.shape)

        return flow.moved(move, self.shape)

    def backward(self, flow: Flow) -> Flow:
        summed = [axis for axis, size in enumerate(self.shape) if axis not in self.axes and size != 1]

        def collect(how: str, x: Node) -> Node:
            varying = _varying(x, self.shape)
            dropped = [k for axis, k in varying.items() if axis in summed]
            kept = [k for k in range(len(x.shape)) if k not in dropped]
            moves = {kept.index(k): self.axes.index(axis) for axis, k in varying.items() if axis not in summed}
            return _arrange(build.reduce(how, x, dropped), moves, self.source)

        mixed = [c for c in flow.guard if any(axis in summed for axis in _varying(c, self.shape))]
        if mixed == [flow.unit] and not flow.value.shape:  # The sum of g e_y is g.
            return Flow(flow.value, self.source, without(flow.pending, mixed), without(flow.settled, mixed))
        if any(c in mixed for c in flow.pending):
            flow = flow.settle()
        pending, settled = ([collect("max", c) for c in g if c not in mixed] for g in (flow.pending, flow.settled))
        if mixed:
            settled.append(collect("max", conjunction(mixed)) > 0)
        total = Flow(collect("sum", flow.value), self.source, tuple(pending), tuple(settled))
        copies = count_elements(self.shape[axis] for axis in summed if axis not in _varying(flow.value, self.shape))
        return total if copies == 1 else total.times(Flow(build.size(copies), self.source))


@dataclass
class Reshape:
    source: Shape
    shape: Shape

    def forward(self, flow: Flow) -> Flow:
        return flow.moved(lambda x: build.reshape(build.broadcast_to(x, self.source), self.shape), self.shape)

    def backward(self, flow: Flow) -> Flow:
        return Reshape(self.shape, self.source).forward(flow)


@dataclass
class View:
    index_map: IndexMap
    source: Shape
    shape: Shape
    conditions: Sequence[Node] = ()  # Those that mask the access: see `graph/bounds.py`.

    def forward(self, flow: Flow) -> Flow:
        def move(x: Node) -> Node:
            return build.view(self._mask(x, self.source), self.index_map, self.shape)

        return flow.moved(move, self.shape)

    def backward(self, flow: Flow) -> Flow:
        def put(x: Node) -> Node:
            return build.view_transpose(self._mask(x, self.shape), self.index_map, self.source)

        return _deposit(flow, put)

    def _mask(self, x: Node, shape: Shape) -> Node:
        for condition in self.conditions:
            x = fn.masked(x, reduce_any(condition))
        return build.broadcast_to(x, shape)


@dataclass
class Gather:
    table: Node  # Only its shape, op and loops matter.
    indices: Sequence[Node]

    def forward(self, flow: Flow) -> Flow:
        shape = self.indices[0].shape + self.table.shape[len(self.indices) :]

        def move(x: Node) -> Node:
            if len(x.shape) <= len(self.table.shape) - len(self.indices):
                return x  # It is the same in every row.
            return build.gather(build.broadcast_to(x, self.table.shape), *self.indices)

        return flow.moved(move, shape)

    def backward(self, flow: Flow) -> Flow:
        table, index = self.table, self.indices[0]
        if self._is_one_hot():
            chosen = fn.eq(build.iota(table.shape[0]), index)
            return flow._replace(shape=table.shape, pending=(*flow.pending, chosen), unit=chosen)
        sizes, rest = table.shape[: len(self.indices)], table.shape[len(self.indices) :]

        def put(x: Node) -> Node:
            return build.scatter(Reduction.SUM, build.broadcast_to(x, flow.shape), self.indices, sizes)

        if flow.guard:
            deposited = _deposit(flow, put)
            return deposited._replace(settled=tuple(map(live, deposited.settled)))
        if (
            isinstance(index.op, ops.Counter)
            and index.legacy_attr not in table.loops
            and sizes == (index.op.loop.length,)
        ):
            return Flow(put(flow.value), table.shape)  # The loop reads every row.
        reads = build.scatter(Reduction.SUM, build.broadcast_to(build.const(True), index.shape), self.indices, sizes)
        return Flow(put(flow.value), table.shape, (), (live(build.reshape(reads > 0, sizes + (1,) * len(rest))),))

    def _is_one_hot(self) -> bool:
        """Whether to select rather than scatter: kernels run across examples, so a scatter is far slower."""
        table, index = self.table, self.indices[0]
        if len(table.shape) != 1 or index.shape or index.loops - table.loops:
            return False
        return not isinstance(table.op, ops.Param) or (
            isinstance(table.shape[0], int) and table.shape[0] <= LONGEST_SELECT
        )


@dataclass
class Contract:
    """A contraction with one operand held fixed. It follows IEEE: guards end here."""

    fixed: Node
    fixed_axes: Sequence[int]
    source_axes: Sequence[int]
    axes: Sequence[int]
    source: Shape
    shape: Shape
    fixed_first: bool

    def forward(self, flow: Flow) -> Flow:
        return self._apply(flow, self.source_axes, self.axes, self.shape)

    def backward(self, flow: Flow) -> Flow:
        return self._apply(flow, self.axes, self.source_axes, self.source)

    def _apply(self, flow: Flow, axes: Sequence[int], out: Sequence[int], shape: Shape) -> Flow:
        x = flow.settle().value
        if x.shape != flow.shape:  # Leave out the axes along which it only repeats.
            varying = _varying(x, flow.shape)
            x, axes = build.reshape(x, tuple(flow.shape[axis] for axis in varying)), [axes[axis] for axis in varying]
        kept = [axis for axis in out if axis in axes or axis in self.fixed_axes]
        if not axes:
            fixed = build.reduce(
                Reduction.SUM, self.fixed, [k for k, axis in enumerate(self.fixed_axes) if axis not in out]
            )
            result, kept = fixed if x is ONE else x * fixed, [axis for axis in self.fixed_axes if axis in out]
        elif self.fixed_first:
            result = build.contract(self.fixed, self.fixed_axes, x, axes, kept)
        else:
            result = build.contract(x, axes, self.fixed, self.fixed_axes, kept)
        if kept != list(out):
            result = _arrange(result, {k: out.index(axis) for k, axis in enumerate(kept)}, shape)
        return Flow(result, shape)


def _deposit(flow: Flow, put: Callable[[Node], Node]) -> Flow:
    """Add a flow into zeros. The guard of the result holds wherever a live element arrives."""
    value = put(flow.settle().value)
    return Flow(value, value.shape, (), (put(conjunction(flow.guard) if flow.guard else ONE) > 0,))


def _varying(x: Node, shape: Shape) -> dict[int, int]:
    """The axes of `shape` along which x is not broadcast, each with its position in x."""
    lead = len(shape) - len(x.shape)
    return {lead + k: k for k, size in enumerate(x.shape) if size != 1}


def _arrange(x: Node, moves: Mapping[int, int | None], shape: Shape) -> Node:
    """Move axis k of x to axis moves[k] of `shape`, in as small an array as broadcasts to it. Others have size 1."""
    targets = {k: axis for k, axis in moves.items() if axis is not None}
    lead = len(shape) - len(x.shape)
    if lead >= 0 and all(axis == lead + k for k, axis in targets.items()):
        return x
    first = min(targets.values(), default=len(shape))
    small = tuple(shape[axis] if axis in targets.values() else 1 for axis in range(first, len(shape)))
    return build.broadcast_in_dim(x, [targets[k] - first if k in targets else None for k in range(len(x.shape))], small)
