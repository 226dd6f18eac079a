"""Lower the two kinds of loop: a scan over its steps, and a step over its blocks of examples."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod

import sympy as sp

from symnet.ir import Node, Shape, build, fn, ops, topological_sort
from symnet.ir.shapes import count_elements, find_symbols, normalize_size
from symnet.lower.access import POSITION, Buffer, Lookup, Ref, layout, literal
from symnet.lower.order import operands
from symnet.lower.plan import FIRST, PART, PART_WORDS, PARTS, ROWS, Batch, Blocks, Repeat, Target, variable
from symnet.lower.scope import Context, Scope
from symnet.lower.tiling import nominal


def run(scope: Scope, readers: list[Node]) -> None:
    (run_scan if isinstance(readers[0].op, ops.Final | ops.Stack) else run_blocks)(scope, readers)


def run_scan(scope: Scope, readers: list[Node]) -> None:
    scan, laned = readers[0].args[0], scope.block > 0
    loop, pairs, t = scan.legacy_attr, ops.get_carry_pairs(scan), variable("t")
    stacks = [reader for reader in readers if isinstance(reader.op, ops.Stack)]
    roots = [*(following for _, following in pairs), *(reader.args[1] for reader in stacks)]
    inside = topological_sort(roots, lambda node: node.args if loop in node.loops else ())
    kinds = {
        node.legacy_attr[1]: node.kind
        for node in inside
        if isinstance(node.op, ops.Carry) and node.legacy_attr[0] is loop
    }

    body = Scope(scope.context, scope)
    body.define(build.counter(loop), Ref(POSITION, t, (0,)))
    carries = [scope.allocate(first.shape, laned) for first, _ in pairs]
    for k, ((first, following), ref) in enumerate(zip(pairs, carries)):
        kinds[k] = kinds.get(k, build.final(scan, k).kind)
        value = scope.fuser.converted(scope.join([first], first.shape, laned)[1][0], kinds[k])
        scope.fuser.store(value, ref)
        scope.fuser.close(scope.fuser.sites[value][0])
        body.define(build.carry(loop, k, following.shape, kinds[k]), ref)
    results = {reader: scope.allocate(reader.shape, laned) for reader in stacks}
    for reader in stacks:
        body.wanted[reader.args[1]] = results[reader].row(t)

    nexts = [_as_kind(following, kinds[k]) for k, (_, following) in enumerate(pairs)]
    body.lower([*nexts, *roots[len(pairs) :]])
    for reader in sorted(stacks, key=lambda reader: reader.args[1] in body.values):
        x, slot = reader.args[1], results[reader].row(t)
        if x in body.values and x not in body.refs and body.room_for(x) == slot:
            body.fuser.store(body.values[x], slot)  # Its stage stays open, to write the carries too.
            body.refs[x] = slot
        elif body.refs.get(x) != slot:
            body.copy(x, slot)
    body.overwrite(list(zip(nexts, carries)))
    scope.fuser.steps.append(Repeat(t, loop.length, loop.reverse, body.fuser.steps))
    for reader in readers:
        ref = results[reader] if isinstance(reader.op, ops.Stack) else carries[reader.legacy_attr]
        if isinstance(reader.op, ops.Stack) or reader.kind == kinds[reader.legacy_attr]:
            scope.define(reader, ref)
        else:
            value = scope.fuser.load(
                scope.fuser.begin(scope.domain(reader.shape, laned)), ref, kinds[reader.legacy_attr]
            )
            scope.values[reader], scope.laned[reader] = scope.fuser.converted(value, reader.kind), laned


def _as_kind(node: Node, kind: str) -> Node:
    return fn.real(node) if kind == "real" != node.kind else node


def run_blocks(scope: Scope, readers: list[Node]) -> None:
    context, group = scope.context, readers[0].legacy_attr
    batch = context.batches[group]
    roots = [node for reader in readers for node in operands(reader)]
    inside = [n for n in topological_sort(roots, lambda n: n.args if n in context.owner else ()) if n in context.owner]
    block, granule = (0, 1) if batch.by_row else _block_size(inside, context.target)
    body = BlockScope(context, scope, batch, group, block)
    body.load_inputs([node for node in inside if node.legacy_op in ("input", "row")])

    targets = {}
    for total in (reader for reader in readers if reader.legacy_op == "total"):
        strides, words = layout(total.shape)
        targets[total] = Ref(Buffer("sums", words), 0, (PART_WORDS, *strides))

    waiting = {reader: {node for node in operands(reader) if node in context.owner} for reader in readers}
    waiters = defaultdict(list)
    for reader in readers:
        for node in waiting[reader]:
            waiters[node].append(reader)

    def hand_over(node: Node) -> None:
        """Each result leaves the block as soon as it can, while its operands are in cache."""
        for reader in waiters.pop(node, ()):
            waiting[reader].remove(node)
            if waiting[reader]:
                continue
            if reader.legacy_op == "total":
                body.total(reader, targets[reader].row(PART))
            elif reader.legacy_op == "collect":
                scope.define(reader, results := _room_for_all_rows(scope, reader, block))
                body.export(reader.args[0], results.row(FIRST), results.strides[0])
            else:
                scope.define(reader, Ref(context.outputs[reader], 0, (0,)))
                body.export(reader.args[0], *body.rows_of(reader, context.outputs[reader], batch.start + FIRST))

    for node in list(body.laned):
        hand_over(node)
    body.lower(roots, hand_over)
    body.fuser.close_all()
    per_row = (*batch.ragged, *body.starts)
    scope.fuser.steps.append(Blocks(batch, block or 1, granule, per_row, body.fuser.steps))

    for total, ref in targets.items():  # Add up the parts. Whatever uses the result fuses with that.
        rank = len(total.shape)
        site = scope.fuser.begin((*total.shape, PARTS, 1))
        ref = ref.aligned([*range(1, rank + 1), 0, -1])
        parts = scope.fuser.load(site, ref, "real")
        # Clear them for the next step, while this core holds them. A new workspace is all zeros.
        scope.fuser.store(scope.fuser.load(site, literal(0, "real").aligned([None] * (rank + 2)), "real"), ref)
        scope.values[total], scope.laned[total] = scope.fuser.reduce(parts, "sum", [rank]), False


def _room_for_all_rows(scope: Scope, collected: Node, block: int) -> Ref:
    if not block or collected not in scope.context.along_rows:
        return scope.allocate(collected.shape, laned=False)
    # Blocks are stored whole. With an even number of them, a tile's rows could crowd into a few cache sets.
    rows, *shape = collected.shape
    strides, words = layout(
        (*shape, normalize_size(block * (2 * sp.floor((rows + block - 1) / (2 * block)) + 1))), padded=False
    )
    return Ref(Buffer(scope.home, words), 0, (1, *strides[:-2], 0))


def _block_size(nodes: Sequence[Node], target: Target) -> tuple[int, int]:
    """The examples in a block, and the fewest that it pays to take together."""
    sizes = [prod(map(nominal, node.shape)) for node in nodes if not isinstance(node.op, ops.View | ops.Scan)]
    products = [node for node in nodes if isinstance(node.op, ops.Contract)]
    if any(isinstance(node.op, ops.Scan) for node in nodes) or any(
        len({*node.legacy_attr[0], *node.legacy_attr[1]}) > 2 for node in products
    ):
        return target.lanes, target.lanes  # Large examples: keep a block in cache, and tile over their own axes.
    if products:
        return 2 * target.lanes, 2 * target.lanes  # Each weight that is loaded serves two vectors.
    # A formula: spread the cost of each call, as far as its values stay in cache.
    return target.lanes * (64 if max(sizes) == 1 else 16 if max(sizes) <= 4 else 2), target.lanes


class BlockScope(Scope):
    """The work on one block: it begins with rows of the data, and ends in sums or in rows of a result."""

    def __init__(self, context: Context, parent: Scope, batch: Batch, group: int, block: int) -> None:
        super().__init__(context, parent, block)
        self.batch, self.group = batch, group
        self.sources: dict[Node, Ref] = {}  # The inputs, where they lie in the data.
        self.starts: list = []

    def rows_of(self, node: Node, buffer: Buffer, row: object) -> tuple[Ref, object]:
        """One row of an array with a row for each example, and the distance to the next."""
        strides, words = layout(node.shape, padded=False)
        if set(self.batch.ragged).isdisjoint(find_symbols(node.shape)):
            return Ref(buffer, normalize_size(row * words), strides), words
        self.starts.append(self.context.ragged_starts.setdefault(node, variable("at")))
        return Ref(buffer, self.starts[-1], strides), 0

    def load_inputs(self, nodes: Sequence[Node]) -> None:
        position, laned = self.batch.start + FIRST, self.block > 0
        row_numbers = Buffer(("order", self.group))
        for node in nodes:
            if node.legacy_op == "row":
                self.define(node, Ref(POSITION, FIRST, (int(laned),)))
                continue
            ref, distance = self.rows_of(
                node, Buffer(("input", node), exact=True), 0 if self.batch.ordered else position
            )
            if self.batch.ordered and distance != 0:
                order = Ref(row_numbers, position, (*[0] * len(node.shape), int(laned)))
                ref = Ref(ref.buffer, 0, ref.strides, (Lookup(order, distance, None),))
            elif laned:
                ref = Ref(ref.buffer, ref.offset, (*ref.strides[:-1], distance))
            self.sources[node], self.laned[node] = ref, laned
            if not laned and not ref.lookups:
                self.refs[node] = ref
                continue
            self.values[node] = self.fuser.load(
                site := self.fuser.begin(self.domain(node.shape, laned)), ref, node.kind
            )
            if count_elements(node.shape) != 1:
                self.fuser.close(site[0])  # Alone, it is a transposition.

    def export(self, node: Node, first: Ref, distance: object) -> None:
        """Copy a value to an array with a row for each example."""
        target = Ref(first.buffer, first.offset, (*first.strides[:-1], distance if self.block else 0))
        domain: Shape = (*node.shape, ROWS if self.block else 1)
        in_data = self.sources.get(node) if distance != 1 else None  # Whichever needs no transposition.
        self.fuser.copy(in_data or self.ref(node), target, domain, node.kind)

    def total(self, total: Node, target: Ref) -> None:
        laned = self.block > 0
        for term in total.args:
            if isinstance(term.op, ops.ViewTranspose | ops.Scatter):
                value = self.put(term, target, total, "add", laned)
            else:
                x, axes = term.args[0], term.legacy_attr[1] if isinstance(term.op, ops.Reduce) else ()
                if isinstance(term.op, ops.Contract):
                    value = self.contract(term, laned, over_rows=True)
                else:
                    value = self.reduce(x, "sum", (*axes, len(x.shape)) if laned else axes, "real")
                kept = target.aligned(range(len(term.shape) + (not laned)))
                self.fuser.store(self.fuser.converted(value, "real"), kept, "add")
            stage = self.fuser.sites[value][0]
            stage.notes += self.context.notes.get(total, ())
            if total.shape:
                self.fuser.close(stage)
