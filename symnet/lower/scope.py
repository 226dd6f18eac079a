"""Turn nodes into stages. A scope is the whole step, the body of a scan, or the work on one block of examples."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import sympy as sp

from symnet.ir import FUNCTIONS, Kind, Node, Shape, ops
from symnet.ir.interpreter import get_max_identity
from symnet.ir.range_analysis import is_index_within
from symnet.ir.shapes import count_elements, normalize_size
from symnet.lower import regions
from symnet.lower.access import POSITION, Buffer, Lookup, Ref, layout, literal, pitch
from symnet.lower.expand import Notes
from symnet.lower.fuse import Fuser, Site
from symnet.lower.order import BATCH_READERS, Order
from symnet.lower.plan import ROWS, Batch, Stage, Target, Value, touched
from symnet.lower.tiling import choose_vector_axis, reads_long_columns


@dataclass
class Context:
    """What all the scopes of a program share."""

    target: Target
    batches: Sequence[Batch]
    owner: dict[Node, int]
    notes: Notes
    run: Callable[[Scope, list[Node]], None]  # Lowers a loop, given its results.
    along_rows: set[Node]  # Collected values that are stored with their rows innermost.
    outputs: dict[Node, Buffer] = field(default_factory=dict)
    ragged_starts: dict[Node, sp.Symbol] = field(default_factory=dict)


class Scope:
    """A node is a value in a stage's registers, or a reference to memory, or both. It is stored only on demand."""

    def __init__(self, context: Context, parent: Scope | None = None, block: int | None = None) -> None:
        self.context, self.parent, self.fuser = context, parent, Fuser()
        self.block: int = block if block is not None else parent.block if parent else 0  # Lanes of examples, or 0.
        self.home: str = "private" if block is not None else parent.home if parent else "shared"
        self.values: dict[Node, Value] = {}
        self.refs: dict[Node, Ref] = {}
        self.laned: dict[Node, bool] = {}  # Every node of this scope, and whether it has an example in each lane.
        self.writers: dict[Node, list[Value]] = {}  # Values on their way into a node's buffer.
        self.wanted: dict[Node, Ref] = {}  # Where a node should be stored, to save a copy.

    # Nodes

    def find(self, node: Node) -> Scope | None:
        scope: Scope | None = self
        while scope is not None and node not in scope.laned:
            scope = scope.parent
        return scope

    def is_laned(self, node: Node) -> bool:
        scope = self.find(node)
        return scope is not None and scope.laned[node]

    def domain(self, shape: Shape, laned: bool) -> Shape:
        return (*shape, ROWS if laned else 1)

    def define(self, node: Node, ref: Ref) -> None:
        self.refs[node], self.laned[node] = ref, ref.strides[-1] != 0

    def lower(self, roots: Iterable[Node], done: Callable[[Node], None] = lambda node: None) -> None:
        order = Order(roots, lambda node: self.find(node) is not None, self.context.owner)
        for node in order.nodes:
            if node not in self.laned and (isinstance(node.op, ops.LoopResult) or node.legacy_op in BATCH_READERS):
                self.context.run(self, order.runs.get(node, [node]))
            elif node not in self.laned:
                self.visit(node)
                for companion in order.companions(node):
                    beside: Node = node
                    follower: Node | None = companion
                    while follower is not None and follower not in self.laned:
                        self.visit(follower, beside)
                        beside, follower = follower, order.sole_user(follower, lambda n: self.find(n) is not None)
            done(node)

    def visit(self, node: Node, beside: Node | None = None) -> None:
        args = [arg for term in node.args for arg in term.args] if node.legacy_op == "assemble" else node.args
        self.laned[node] = laned = any(map(self.is_laned, args))
        domain = self.domain(node.shape, laned)
        match node.legacy_op:
            case "map":
                if laned and FUNCTIONS[node.legacy_attr].is_costly and self.context.target.has_few_registers:
                    self.leave_tiles(node.args)
                site, values = self.join(node.args, node.shape, laned, beside)
                values = [
                    self.fuser.converted(value, kind) for value, kind in zip(values, node.op.get_operand_kinds(node))
                ]
                same = node.legacy_attr == "real"
                self.values[node] = (
                    values[0] if same else self.fuser.compute(site, node.legacy_attr, node.kind, *values)
                )
            case "check":
                site, values = self.join(node.args, node.shape, laned)
                self.values[node] = self.fuser.compute(site, "check", node.kind, *values)
            case "contract":
                self.values[node] = self.contract(node, laned)
            case "reduce":
                self.values[node] = self.reduce(node.args[0], node.legacy_attr[0], node.legacy_attr[1], node.kind)
            case "gather":
                ref = self.indexed(self.ref(node.args[0]), node.args[0].shape, node.args[1:])
                if ref.lookups:
                    self.values[node] = self.fuser.load(self.fuser.begin(domain), ref, node.kind)
                else:
                    self.refs[node] = ref
            case "assemble":
                self.assemble(node, laned)
            case "pack":
                self.refs[node] = target = self.room_for(node)
                for index, scalar in enumerate(node.args):
                    value = self.fuser.converted(self.join([scalar], (), laned)[1][0], node.kind)
                    self.fuser.store(value, target.row(index))
                    self.fuser.close(self.fuser.sites[value][0])
        if node in self.values:
            stage, _ = self.fuser.sites[self.values[node]]
            stage.notes += self.context.notes.get(node, ())
            if stage.in_pieces:
                self.refs[node] = total = self.room_for(node)
                self.fill(total, node, 0)
                self.fuser.store(self.values.pop(node), total, "add")
                self.fuser.close(stage)

    # Memory

    def allocate(self, shape: Shape, laned: bool, padded: bool = True) -> Ref:
        strides, words = layout(shape, self.block if laned else 0, padded)
        return Ref(Buffer(self.home, words), 0, strides)

    def room_for(self, node: Node) -> Ref:
        ref = self.wanted.get(node)
        if ref is not None and (ref.strides[-1] != 0) == self.laned[node]:
            return ref
        return self.allocate(node.shape, self.laned[node])

    def ref(self, node: Node) -> Ref:
        """The node in memory, complete before any stage that is still open or still to come."""
        scope = self.find(node) or self
        if scope is not self:
            return scope.ref(node)
        for value in [*self.writers.pop(node, ()), *([self.values[node]] if node in self.values else ())]:
            self.fuser.close(self.fuser.sites[value][0])
        if node not in self.refs:
            self.refs[node] = self.first_ref(node)
        return self.refs[node]

    def first_ref(self, node: Node) -> Ref:
        if node in self.values:
            self.fuser.store(self.values[node], ref := self.room_for(node))
            return ref
        match node.legacy_op:
            case "const":
                return literal(node.legacy_attr, node.kind)
            case "size":
                return Ref(POSITION, node.legacy_attr, (0,))
            case "iota":
                return Ref(POSITION, 0, (1, 0))
            case "input" | "array":
                return Ref(Buffer((node.legacy_op, node), exact=True), 0, layout(node.shape, padded=False)[0])
            case "view":
                return self.ref(node.args[0]).viewed(node.legacy_attr, len(node.shape))
            case "reshape":
                (x,), laned = node.args, self.laned[node]
                if same := self.ref(x).reshaped(x.shape, node.shape):
                    return same
                self.copy(x, dense := self.allocate(x.shape, laned, padded=False))
                return Ref(dense.buffer, 0, layout(node.shape, self.block if laned else 0, padded=False)[0])
        raise AssertionError(f"{node} should have been replaced before lowering")

    def copy(self, node: Node, target: Ref) -> None:
        source = self.ref(node)
        if source != target:
            self.fuser.copy(source, target, self.domain(node.shape, target.strides[-1] != 0), node.kind)

    def fill(self, target: Ref, node: Node, number: float) -> None:
        source = literal(number, node.kind).broadcast((), node.shape)
        self.fuser.copy(source, target, self.domain(node.shape, self.laned[node]), node.kind)

    def overwrite(self, updates: Sequence[tuple[Node, Ref]]) -> None:
        """End the scope by writing nodes over values that it may have read: in place where that is safe."""
        values = [self.join([node], node.shape, ref.strides[-1] != 0)[1][0] for node, ref in updates]
        self.fuser.close_all()
        last_use = {buffer: step for step in self.fuser.steps for buffer in touched(step)}
        position = {step: k for k, step in enumerate(self.fuser.steps)}
        for value, (node, ref) in zip(values, updates):
            stage, outer = self.fuser.sites[value]
            stage.notes += [note for note in self.context.notes.get(node, ()) if note not in stage.notes]
            beside = stage.outer if outer else stage.inner
            own = ref.broadcast(node.shape, node.shape)
            reads = [s for s in stage.statements() if s.ref and any(p.buffer is ref.buffer for p in s.ref.parts())]
            in_step = all(s in beside and s.ref in (ref, own) for s in reads)
            if in_step and position[last_use.get(ref.buffer, stage)] <= position[stage]:
                self.fuser.store(value, ref)
            else:
                self.fuser.store(value, spare := self.allocate(node.shape, ref.strides[-1] != 0))
                self.fuser.copy(spare, ref, self.domain(node.shape, ref.strides[-1] != 0), node.kind)

    # Operations

    def join(
        self, nodes: Sequence[Node], shape: Shape, laned: bool, beside: Node | None = None
    ) -> tuple[Site, list[Value]]:
        """The nodes as values of one open stage: those that it computes itself, and the rest loaded."""
        domain, fuser = self.domain(shape, laned), self.fuser
        for node in nodes:
            if not (node in self.values and fuser.joinable(self.values[node], domain)):
                self.ref(node)  # First, because it closes stages.
        site = fuser.merge([self.values[node] for node in (*nodes, beside) if node in self.values], domain)
        return site, [
            self.values[node]
            if node in self.values and fuser.sites[self.values[node]] == site
            else fuser.load(site, self.ref(node).broadcast(node.shape, shape), node.kind)
            for node in nodes
        ]

    def leave_tiles(self, nodes: Sequence[Node]) -> None:
        """End the contractions that compute these: a stage of its own overlaps more vectors than a tile's row."""
        for node in nodes:
            if node in self.values and self.fuser.sites[self.values[node]][0].vector is not None:
                self.ref(node)

    def reduce(self, x: Node, how: str, axes: Sequence[int], kind: Kind) -> Value:
        if x in self.values:
            stage, outer = self.fuser.sites[self.values[x]]
            if outer or stage.summed not in ((), tuple(axes)):
                self.fuser.close(stage)
        value = self.join([x], x.shape, self.is_laned(x))[1][0]
        value = self.fuser.converted(value, kind)
        return self.fuser.reduce(value, "sum" if how == "sum" else "largest", axes) if axes else value

    def contract(self, node: Node, laned: bool, over_rows: bool = False) -> Value:
        extents = dict(zip(node.legacy_attr[0] + node.legacy_attr[1], node.args[0].shape + node.args[1].shape))
        rank, kept, target = len(extents), len(node.shape), self.context.target
        domain = self.domain(tuple(extents[k] for k in range(rank)), laned)
        summed = range(kept, rank + (laned and over_rows))
        refs = [
            self.ref(arg).aligned([*(axes.index(k) if k in axes else None for k in range(rank)), -1])
            for arg, axes in zip(node.args, node.legacy_attr)
        ]
        stage, _ = site = self.fuser.begin(domain, summed)
        natural = rank if laned and not over_rows else max((k for k in range(kept) if domain[k] != 1), default=None)
        if collected := all(
            arg.legacy_op == "collect" for arg in node.args
        ):  # A large weight gradient, which its update should follow.
            stage.vector = natural
        elif summed:
            hoisted = [self.find(arg) is not self for arg in node.args]
            stage.vector = choose_vector_axis(stage, refs, hoisted, natural, self.block, target)
        refs = [(self.find(arg) or self).packed(ref, stage, arg) for ref, arg in zip(refs, node.args)]
        factors = [self.fuser.load(site, ref, arg.kind) for ref, arg in zip(refs, node.args)]
        kind: Kind = "real" if over_rows else node.kind  # Integers could overflow in a sum over rows.
        value = self.fuser.compute(site, "mul", kind, *(self.fuser.converted(f, kind) for f in factors))
        value = self.fuser.reduce(value, "sum", summed) if summed else value
        stage.in_pieces = not (over_rows or collected) and reads_long_columns(stage, refs, self.block, target)
        if summed and stage.vector != natural and not (over_rows or stage.in_pieces):
            self.fuser.close(stage)  # What follows would not be vector code in this loop nest.
        return value

    def packed(self, ref: Ref, stage: Stage, node: Node) -> Ref:
        """A copy of a contraction's operand that is contiguous along the vector axis, unless it is already."""
        vector = stage.vector
        if vector is None or ref.strides[vector] in (0, 1):
            return ref
        domain = tuple(extent if stride != 0 else 1 for extent, stride in zip(stage.domain, ref.strides))
        strides, room = [0] * len(domain), 1
        for k in [vector, *(k for k in reversed(range(len(domain))) if k != vector)]:
            if ref.strides[k] != 0:
                strides[k], room = room, count_elements((room, self.block if domain[k] is ROWS else domain[k]))
                room = pitch(room) if k == vector else room
        self.fuser.copy(ref, pack := Ref(Buffer(self.home, room), 0, tuple(strides)), domain, node.kind)
        return pack

    def indexed(self, table: Ref, shape: Shape, indices: Sequence[Node]) -> Ref:
        """The elements of a table that the indices select. A loop's counter, or the like, is only a stride."""
        rank, rest = len(indices[0].shape), table.strides[len(indices) :]
        offset, strides, lookups = table.offset, [0] * rank, []
        for node, stride, bound in zip(indices, table.strides, shape):
            index = self.ref(node)
            if is_index_within(node, bound) and index.buffer is POSITION:
                offset += stride * index.offset
                strides = [total + stride * step for total, step in zip(strides, index.strides)]
            elif is_index_within(node, bound) and index.buffer.home == "literal":
                offset += stride * int(index.buffer.number)
            else:
                lookups.append(Lookup(index.aligned([*range(rank), *[None] * (len(rest) - 1), -1]), stride, bound))
        return Ref(table.buffer, normalize_size(offset), (*map(normalize_size, strides), *rest), tuple(lookups))

    def assemble(self, node: Node, laned: bool) -> None:
        self.refs[node] = target = self.room_for(node)
        combine = None if regions.disjoint(node.args) else "max" if node.args[0].legacy_attr == "max" else "add"
        if combine or not regions.fill(node.args):
            self.fill(
                target, node, get_max_identity(node.kind, 8 * self.context.target.word) if combine == "max" else 0
            )
        self.writers[node] = [self.put(term, target, node, combine, laned) for term in node.args]
        self.fuser.sites[self.writers[node][-1]][0].notes += self.context.notes.get(node, ())

    def put(self, term: Node, target: Ref, result: Node, combine: str | None, laned: bool) -> Value:
        """Write a place or a scatter into a buffer, from the stage that computes its operand if that is open."""
        x, clashing = term.args[0], regions.clashing_axes(term)
        if isinstance(term.op, ops.ViewTranspose):
            target = target.viewed(term.legacy_attr, len(x.shape))
        else:
            target = self.indexed(target, term.shape, term.args[1:])
        domain = self.domain(x.shape, laned)
        if x in self.values and (target.lookups or any(s == 0 and n != 1 for s, n in zip(target.strides, domain))):
            stage = self.fuser.sites[self.values[x]][0]
            if stage.summed or stage.is_costly:  # Such a store leaves fewer axes to lanes and threads.
                self.fuser.close(stage)
        value = self.fuser.converted(self.join([x], x.shape, laned)[1][0], result.kind)
        self.fuser.store(value, target, combine, clashing)
        if combine:
            self.fuser.close(self.fuser.sites[value][0])  # Another term could race with it, in the same stage.
        return value
