"""Each primitive in ONNX operators. The plain evaluator walks the graph, and these methods write, not run."""

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from typing import Any

from symnet.export import scalars
from symnet.export.formulas import formulas
from symnet.export.protos import Protos, Value, onnx
from symnet.ir import IndexMap, Kind, Node, Shape, Size, build, fn, ops
from symnet.ir.bounds import require_condition
from symnet.ir.interpreter import Interpreter, get_loop_parts, get_max_identity
from symnet.ir.shapes import count_elements, get_dense_strides, normalize_size

BEFORE_THE_START = -(2**63)  # Where a backward slice ends.
ALWAYS_IN_RANGE = ("counter", "iota")


class Writer(Interpreter):
    integer_bits = 64

    def __init__(self, protos: Protos) -> None:
        self.protos, self.formulas = protos, formulas(protos.types["real"].name)

    def convert(self, value: Any, kind: Kind) -> Value:
        return self.protos.cast(value, kind) if isinstance(value, Value) else self.protos.constant(value, kind)

    def is_skipped(self, node: Node, known: Any) -> bool:
        return False  # `guard_short_axes` has put that decision into the graph.

    def instead(self, other: Node, node: Node, operands: Sequence[Value]) -> Value:
        """Write another graph over the node's operands."""
        return self.run([other], dict(zip(node.args, operands)))[0]

    def visit_size(self, node: Node) -> Value:
        return self.protos.size(node.legacy_attr)

    def visit_iota(self, node: Node) -> Value:
        return self.protos.op("Range", *map(self.protos.size, (0, *node.shape, 1)))

    def visit_check(self, node: Node, *operands: Value) -> Value:
        """ONNX has no assertion, so an overflow becomes an index out of range."""
        return self.instead(require_condition(*node.args), node, operands)

    def visit_map(self, node: Node, *operands: Value) -> Value:
        kinds, zero = node.op.get_operand_kinds(node), build.const(0)
        if node.legacy_attr in self.formulas and kinds[0] == "real":
            reals = [x if x.kind == "real" or isinstance(x.op, ops.Const) else fn.real(x) for x in node.args]
            return self.instead(self.formulas[node.legacy_attr](*reals), node, operands)
        if node.kind == "real" and node.legacy_attr == "where" and node.args[:2] == (node.args[2] <= zero, zero):
            return self.protos.op("Relu", self.convert(operands[2], "real"))
        return scalars.applied(self.protos, node.legacy_attr, list(map(self.convert, operands, kinds)))

    def visit_contract(self, node: Node, a: Value, b: Value) -> Value:
        protos, (a_axes, b_axes, out) = self.protos, node.legacy_attr
        sizes = dict(zip(a_axes + b_axes, node.args[0].shape + node.args[1].shape))
        batch = [k for k in out if k in a_axes and k in b_axes]
        if next((k for k in out if k not in batch), None) in b_axes:  # In this order the result needs no transpose.
            a, a_axes, b, b_axes = b, b_axes, a, a_axes
        left, right = [k for k in out if k not in b_axes], [k for k in out if k not in a_axes]
        summed = [k for k in a_axes if k not in out]

        def merged(*groups: list[int]) -> Shape:
            return (*(sizes[k] for k in batch), *(count_elements(sizes[k] for k in group) for group in groups))

        def matrices(x: Value, axes: tuple[int, ...], rows: list[int], columns: list[int]) -> Value:
            x = protos.transposed(self.convert(x, node.kind), [axes.index(k) for k in batch + rows + columns])
            return protos.reshaped(x, [sizes[k] for k in batch + rows + columns], merged(rows, columns))

        operands = matrices(a, a_axes, left, summed), matrices(b, b_axes, summed, right)
        order = batch + left + right
        product = protos.op("MatMul" if summed else "Mul", *operands)
        product = protos.reshaped(product, merged(left, right), [sizes[k] for k in order])
        return protos.transposed(product, [order.index(k) for k in out])

    def visit_reduce(self, node: Node, x: Value) -> Value:
        protos, (how, axes), x = self.protos, node.legacy_attr, self.convert(x, node.kind)

        def reduced(op: str, values: Value) -> Value:
            return protos.op(op, values, protos.constant(axes), keepdims=0)

        if how == "sum" and node.kind == "int":  # ONNX Runtime's ReduceSum rounds integers to doubles, and saturates.
            ones = build.broadcast_to(build.const(1), tuple(node.args[0].shape[axis] for axis in axes))
            labels = range(len(node.args[0].shape))
            kept = [axis for axis in labels if axis not in axes]
            return self.instead(build.contract(node.args[0], labels, ones, axes, kept), node, [x])
        return (
            reduced("ReduceSum", x)
            if how == "sum"
            else self._with_nan(reduced("ReduceMax", x), x, partial(reduced, "ReduceSum"))
        )

    def _with_nan(self, largest: Value, x: Value, summed: Callable[[Value], Value]) -> Value:
        """A runtime's maximum may pass over a NaN, but its sum does not."""
        if x.kind != "real":
            return largest
        protos = self.protos
        nans = protos.op("Where", protos.op("IsNaN", x, kind="bool"), x, protos.constant(0, "real"), kind="real")
        return protos.op("Add", largest, summed(nans))

    def visit_reshape(self, node: Node, x: Value) -> Value:
        return self.protos.reshaped(x, None, node.shape)

    def visit_view(self, node: Node, x: Value) -> Value:
        """Axis by axis: a slice, or a gather for windows. Then the axes are put in order, and repeated."""
        protos, source, shape = self.protos, node.args[0], node.shape
        users = _users(node.legacy_attr)
        order = [k for axes in users for k in axes]
        if len(set(order)) < len(order):  # A diagonal.
            flat = protos.reshaped(x, source.shape, [count_elements(source.shape)])
            return protos.op("Gather", flat, self.run([_positions(node.legacy_attr, shape, source.shape)], {})[0])
        for axis in reversed(range(len(users))):  # From the last, because a gather changes the rank.
            (offset, steps), axes = node.legacy_attr[axis], users[axis]
            extents = tuple(shape[k] for k in axes)
            if len(axes) != 1:
                index = _positions(((offset, tuple(steps[k] for k in axes)),), extents, (source.shape[axis],))
                x = protos.op("Gather", x, self.run([index], {})[0], axis=axis)
            elif (offset, steps[axes[0]], *extents) != (0, 1, source.shape[axis]):
                x = self._sliced(x, axis, offset, steps[axes[0]], extents[0])
        x = protos.transposed(x, sorted(range(len(order)), key=order.__getitem__))
        if new := [k for k in range(len(shape)) if k not in order]:
            x = protos.op("Unsqueeze", x, protos.constant(new))
        return protos.op("Expand", x, protos.vector(shape)) if any(shape[k] != 1 for k in new) else x

    def _sliced(self, x: Value, axis: int, offset: Size, step: int, length: Size) -> Value:
        """Always forwards, because Slice counts a negative start or end from the back."""
        start = offset if step > 0 else offset + step * (length - 1)
        operands = [normalize_size(start)], [normalize_size(start + abs(step) * length)], [axis], [abs(step)]
        x = self.protos.op("Slice", x, *map(self.protos.vector, operands))
        return x if step > 0 else self._reversed(x, axis)

    def _reversed(self, x: Value, axis: int) -> Value:
        return self.protos.op("Slice", x, *map(self.protos.vector, ([-1], [BEFORE_THE_START], [axis], [-1])))

    def visit_place(self, node: Node, x: Value) -> Value:
        """Padding where that is all it is, and else a scatter."""
        protos, source, users, x = self.protos, node.args[0], _users(node.legacy_attr), self.convert(x, node.kind)
        order = [k for axes in users for k in axes]
        is_block = all(len(axes) == sum(steps) <= 1 for axes, (_, steps) in zip(users, node.legacy_attr))
        if not (node.shape and is_block and sorted(order) == list(range(len(source.shape)))):
            positions = self.run([_positions(node.legacy_attr, source.shape, node.shape)], {})[0]
            return self._scattered(
                node, "sum", x, positions, (count_elements(source.shape), 1), count_elements(node.shape)
            )
        block = [source.shape[axes[0]] if axes else 1 for axes in users]
        x = protos.reshaped(protos.transposed(x, order), [source.shape[k] for k in order], block)
        before = [offset for offset, _ in node.legacy_attr]
        after = [normalize_size(whole - start - part) for whole, start, part in zip(node.shape, before, block)]
        return protos.op("Pad", x, protos.vector(before + after))

    def visit_gather(self, node: Node, x: Value, *indices: Value) -> Value:
        shape = node.args[0].shape
        lead, rest = shape[: len(indices)], shape[len(indices) :]
        table = self.protos.reshaped(x, shape, (count_elements(lead), *rest))
        return self.protos.op("Gather", table, self.instead(_checked(node.args[1:], lead), node, (x, *indices)))

    def visit_scatter(self, node: Node, x: Value, *indices: Value) -> Value:
        lead, rest = node.shape[: len(indices)], node.shape[len(indices) :]
        positions = self.instead(_checked(node.args[1:], lead), node, (x, *indices))
        matrix = (count_elements(node.args[1].shape), count_elements(rest))
        return self._scattered(
            node, node.legacy_attr, self.convert(x, node.kind), positions, matrix, count_elements(lead)
        )

    def _scattered(self, node: Node, how: str, x: Value, positions: Value, matrix: Shape, rows: Size) -> Value:
        """ScatterElements, because ScatterND may be run on threads that race where an index repeats."""
        protos = self.protos
        positions = protos.op("Expand", protos.reshaped(positions, None, (matrix[0], 1)), protos.vector(matrix))
        x = protos.reshaped(x, None, matrix)

        def scattered(reduction: str, start: float, values: Value) -> Value:
            empty = protos.filled(start, node.kind, (rows, matrix[1]))
            return protos.op("ScatterElements", empty, positions, values, reduction=reduction)

        summed = partial(scattered, "add", 0)
        least = get_max_identity(node.kind, self.integer_bits)
        result = summed(x) if how == "sum" else self._with_nan(scattered("max", least, x), x, summed)
        return protos.reshaped(result, (rows, matrix[1]), node.shape)

    def run_loop(self, reader: Node, readers: list[Node], known: MutableMapping[Node, Any]) -> None:
        protos, scan = self.protos, reader.args[0]
        loop, (readers, stacks, roots, variables) = scan.legacy_attr, get_loop_parts(scan, readers, known)
        finals = [build.final(scan, k) for k in range(len(scan.args) // 2)]
        turn, going, *carries = map(protos.fresh, ["int", "bool", *(final.kind for final in finals)])
        with protos.writing_to([]) as body:
            step = {n: self.convert(carries[n.legacy_attr[1]], n.kind) for n in variables}
            step[build.counter(loop)] = protos.op("Sub", protos.size(loop.length - 1), turn) if loop.reverse else turn
            results = map(self.convert, self.run(roots, ChainMap(step, known)), [n.kind for n in finals + stacks])
            ends = [protos.op("Identity", value) for value in (going, *results)]
        ranks = [len(n.shape) for n in roots]
        inputs = [protos.info(v, [None] * rank) for v, rank in zip([turn, going, *carries], [0, 0, *ranks])]
        outputs = [protos.info(v, [None] * rank) for v, rank in zip(ends, [0, *ranks])]
        firsts = [self.convert(known[first], final.kind) for first, final in zip(scan.args, finals)]
        values = {n: protos.fresh(n.kind) for n in finals + stacks}
        graph = onnx.helper.make_graph(protos.needed(body, outputs), f"body of {turn.name}", inputs, outputs)
        protos.add(
            "Loop", [protos.size(loop.length), protos.constant(True, "bool"), *firsts], values.values(), body=graph
        )
        for n in stacks:  # With no steps, a runtime cannot tell the shape of one.
            values[n] = protos.reshaped(values[n], None, n.shape)
            if loop.reverse:
                values[n] = self._reversed(values[n], 0)
        known.update({n: values[n] for n in readers})


def _users(index_map: IndexMap) -> list[list[int]]:
    """For each axis that is indexed, the components of the index that move along it."""
    return [[k for k, step in enumerate(steps) if step] for _, steps in index_map]


def _positions(index_map: IndexMap, domain: Shape, target: Shape) -> Node:
    """The flat position in `target` of each index in `domain`."""
    strides = get_dense_strides(target)
    positions = build.size(sum(stride * offset for stride, (offset, _) in zip(strides, index_map)))
    for k, extent in enumerate(domain):
        step = build.size(sum(stride * steps[k] for stride, (_, steps) in zip(strides, index_map)))
        positions = positions + build.insert_axes(build.iota(extent) * step, range(1, len(domain) - k))
    return positions


def _checked(indices: Sequence[Node], bounds: Shape) -> Node:
    """The flat positions. ONNX would wrap a negative one round, so any that is wrong is sent past the end, to fail."""
    if len(indices) == 1 and indices[0].legacy_op in ALWAYS_IN_RANGE:
        return indices[0]
    positions, inside = build.const(0), build.const(True)
    for index, bound in zip(indices, map(build.size, bounds)):
        positions = positions * bound + (index if index.kind == "int" else fn.int(index))
        inside = fn.and_(inside, fn.and_(index >= 0, index < bound))
    return build.where(inside, positions, build.size(count_elements(bounds)))
