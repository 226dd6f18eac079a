"""The plain evaluator: one array operation for each node, on any array-API library.

It is the tests' oracle, the debugger, and the road to other devices. It takes one example at a time.
"""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from math import prod
from typing import Any

import numpy as np
import sympy as sp

from symnet.errors import IndexRangeError, IntegerOverflowError
from symnet.ir import build, ops
from symnet.ir.bounds import find_unproven_margins, get_access_conditions
from symnet.ir.constants import Epsilons, split_sum
from symnet.ir.functions import FUNCTIONS
from symnet.ir.node import Node
from symnet.ir.range_analysis import span
from symnet.ir.shapes import get_dense_strides, resolve_size
from symnet.ir.traversal import get_outer_operands, topological_sort
from symnet.ir.types import Kind

Array = Any


def evaluate(
    roots: Sequence[Node],
    values: Mapping[Node, Any],
    sizes: Mapping[sp.Symbol, int] | None = None,
    dtype: str = "float64",
    xp: Any = np,
    device: Any = None,
) -> list[Array]:
    """The value of each root, given those of the leaves and of the symbolic sizes."""
    evaluator = Interpreter(xp, dtype, sizes or {}, device)
    with np.errstate(all="ignore"):
        return evaluator.run(roots, {node: evaluator.convert(value, node.kind) for node, value in values.items()})


class Interpreter:
    """The method `visit_<mnemonic>` computes an op from its operands' values. A composite op needs none."""

    def __init__(self, xp: Any, dtype: str, sizes: Mapping[sp.Symbol, int], device: Any = None) -> None:
        self.xp, self.sizes, self.device = xp, sizes, device
        whole = xp.__array_namespace_info__().default_dtypes(device=device)["integral"]  # JAX's has 32 bits.
        self.integer_bits = xp.iinfo(whole).bits
        self.types = {"bool": xp.bool, "int": whole, "real": getattr(xp, dtype)}

    def convert(self, value: Any, kind: Kind) -> Array:
        if self.xp is not np and isinstance(value, np.ndarray | np.generic):
            value = np.array(value)  # Other libraries refuse read-only arrays.
        elif self.xp is not np and hasattr(value, "dtype"):
            return self.xp.astype(value, self.types[kind], copy=False)
        return self.xp.asarray(value, dtype=self.types[kind], device=self.device)

    def shape(self, node: Node) -> tuple[int, ...]:
        return tuple(resolve_size(size, self.sizes) for size in node.shape)

    def run(self, roots: Sequence[Node], known: MutableMapping[Node, Array]) -> list[Array]:
        """Add the roots, and all that they need, to `known`."""
        readers = [
            node
            for node in topological_sort(roots, lambda n: () if n in known else n.args)
            if isinstance(node.op, ops.LoopResult)
        ]
        epsilons: Epsilons = {}
        for node in topological_sort(roots, lambda n: () if n in known else get_outer_operands(n)):
            if node in known:
                continue
            if isinstance(node.op, ops.LoopResult):
                self.run_loop(node, readers, known)
            elif split := split_sum(node, epsilons):
                known[node] = self.run([split], known)[0]
            elif self.is_skipped(node, known):
                known[node] = self.convert(np.zeros(self.shape(node)), node.kind)
            else:
                known[node] = self.compute(node, [known[arg] for arg in node.args])
        return [known[root] for root in roots]

    def is_skipped(self, node: Node, known: Mapping[Node, Array]) -> bool:
        """Return whether `node` accesses an axis that is too short, and is masked everywhere."""
        conditions = get_access_conditions(node)
        if not conditions or all(resolve_size(margin, self.sizes) >= 0 for margin in find_unproven_margins(node)):
            return False
        return not all(self.xp.any(known[condition]) for condition in conditions if condition in known)

    def compute(self, node: Node, operands: Sequence[Array]) -> Array:
        visit = getattr(self, f"visit_{node.op.mnemonic}", self.visit_composite)
        return self.convert(visit(node, *operands), node.kind)

    def stacked(self, steps: Sequence[Array]) -> Array:
        return self.xp.stack(steps)

    def run_loop(self, reader: Node, readers: list[Node], known: MutableMapping[Node, Array]) -> None:
        """Run a scan once, for this reader and all others of it whose operands are ready."""
        scan = reader.args[0]
        loop, pairs = scan.legacy_attr, ops.get_carry_pairs(scan)
        readers, stacks, roots, variables = get_loop_parts(scan, readers, known)
        carries, history = [known[first] for first, _ in pairs], []
        for t in range(resolve_size(loop.length, self.sizes))[:: -1 if loop.reverse else 1]:
            step = {n: self.convert(carries[n.legacy_attr[1]], n.kind) for n in variables}
            step[build.counter(loop)] = self.convert(t, "int")
            results = self.run(roots, ChainMap(step, known))
            carries = results[: len(pairs)]
            history.append(results[len(pairs) :])
        for r in readers:
            if isinstance(r.op, ops.Final):
                value = carries[r.legacy_attr]
            elif history:
                value = self.stacked([ys[stacks.index(r)] for ys in history[:: -1 if loop.reverse else 1]])
            else:
                value = np.zeros(self.shape(r))
            known[r] = self.convert(value, r.kind)

    def visit_const(self, node: Node) -> Array:
        if node.kind == "real":
            return float(node.legacy_attr)
        limit = 2 ** (self.integer_bits - 1)  # Only a graph without `guard_overflow` has a constant beyond it.
        return min(max(int(node.legacy_attr), -limit), limit - 1)

    def visit_array(self, node: Node) -> Array:
        return node.op.values

    def visit_size(self, node: Node) -> Array:
        return resolve_size(node.legacy_attr, self.sizes)

    def visit_iota(self, node: Node) -> Array:
        return self.xp.arange(*self.shape(node), device=self.device)

    def visit_composite(self, node: Node, *operands: Array) -> Array:
        return self.run([node.op.decompose(*node.args)], dict(zip(node.args, operands)))[0]

    def visit_named(self, node: Node, x: Array) -> Array:
        return x

    visit_mean = visit_rows = visit_named  # Of one example.

    def visit_check(self, node: Node, x: Array, is_valid: Array) -> Array:
        if not self.xp.all(is_valid):
            raise IntegerOverflowError(
                f"an integer output, or an operand of %, does not fit in int{self.integer_bits}: "
                "convert the operands with .astype(float)"
            )
        return x

    def visit_map(self, node: Node, *operands: Array) -> Array:
        function = FUNCTIONS[node.legacy_attr]
        if function.definition is not None:
            return self.run([function.definition(*node.args)], dict(zip(node.args, operands)))[0]
        assert function.array_function is not None
        return function.array_function(
            self.xp, *(self.convert(x, kind) for x, kind in zip(operands, node.op.get_operand_kinds(node)))
        )

    def visit_contract(self, node: Node, a: Array, b: Array) -> Array:
        xp, (a_axes, b_axes, out) = self.xp, node.legacy_attr
        sizes = dict(zip(a_axes + b_axes, (*a.shape, *b.shape)))
        batch = [k for k in out if k in a_axes and k in b_axes]
        left, right = [k for k in out if k not in b_axes], [k for k in out if k not in a_axes]
        summed = [k for k in a_axes if k not in out]

        def matrices(x: Array, axes: tuple[int, ...], *groups: list[int]) -> Array:
            x = xp.permute_dims(self.convert(x, node.kind), tuple(axes.index(k) for group in groups for k in group))
            return xp.reshape(x, tuple(prod(sizes[k] for k in group) for group in groups))

        product = xp.matmul(matrices(a, a_axes, batch, left, summed), matrices(b, b_axes, batch, summed, right))
        order = batch + left + right
        return xp.permute_dims(xp.reshape(product, tuple(sizes[k] for k in order)), tuple(order.index(k) for k in out))

    def visit_reduce(self, node: Node, x: Array) -> Array:
        xp, (how, axes), x = self.xp, node.legacy_attr, self.convert(x, node.kind)
        if how == "sum":
            return xp.sum(x, axis=axes)
        if 0 in x.shape:
            return np.full(self.shape(node), get_max_identity(node.kind, self.integer_bits))
        top = xp.max(x, axis=axes, keepdims=True)
        if how == "logsumexp":
            top = xp.where(xp.isfinite(top), top, xp.zeros_like(top))
            top = top + xp.log(xp.sum(xp.exp(x - top), axis=axes, keepdims=True))
        return xp.reshape(top, self.shape(node))

    def visit_pack(self, node: Node, *scalars: Array) -> Array:
        return self.xp.stack([self.convert(scalar, node.kind) for scalar in scalars])

    def visit_reshape(self, node: Node, x: Array) -> Array:
        return self.xp.reshape(x, self.shape(node))

    def visit_view(self, node: Node, x: Array) -> Array:
        positions = self.mapped(node.legacy_attr, self.shape(node), tuple(x.shape))
        return self.visit_reshape(node, self.xp.take(self.xp.reshape(x, (-1,)), positions))

    def visit_place(self, node: Node, x: Array) -> Array:
        positions = self.mapped(node.legacy_attr, tuple(x.shape), self.shape(node))
        return self.collect(node, "sum", self.xp.reshape(x, (-1, 1)), positions, prod(self.shape(node)))

    def visit_gather(self, node: Node, x: Array, *indices: Array) -> Array:
        lead, rest = tuple(x.shape[: len(indices)]), tuple(x.shape[len(indices) :])
        table = self.xp.reshape(x, (prod(lead), prod(rest)))
        return self.visit_reshape(node, self.xp.take(table, self.checked(indices, lead), axis=0))

    def visit_scatter(self, node: Node, x: Array, *indices: Array) -> Array:
        lead, rest = self.shape(node)[: len(indices)], self.shape(node)[len(indices) :]
        positions = self.checked(indices, lead)
        return self.collect(
            node, node.legacy_attr, self.xp.reshape(x, (positions.shape[0], prod(rest))), positions, prod(lead)
        )

    def mapped(self, index_map: Any, domain: tuple[int, ...], target: tuple[int, ...]) -> Array:
        """The flat position in `target` of each index in `domain`."""
        for (least, most), size in zip(span(index_map, domain) if all(domain) else (), target):
            self.checked([np.array([resolve_size(least, self.sizes), resolve_size(most, self.sizes)])], (size,))
        positions, grid = np.zeros(domain, np.int64), np.indices(domain, sparse=True)
        for (offset, coefficients), stride in zip(index_map, get_dense_strides(target)):
            positions += stride * (resolve_size(offset, self.sizes) + sum(c * i for c, i in zip(coefficients, grid)))
        return self.convert(positions.reshape(-1), "int")

    def checked(self, indices: Sequence[Array], bounds: tuple[int, ...]) -> Array:
        positions = 0
        for index, bound in zip(indices, bounds):
            index = self.xp.reshape(self.convert(index, "int"), (-1,))
            wrong = (index < 0) | (index >= bound)
            if self.xp.any(wrong):
                raise IndexRangeError(f"index {int(index[wrong][0])} is out of range for an axis of size {bound}")
            positions = positions * bound + index
        return positions

    def collect(self, node: Node, how: str, x: Array, positions: Array, count: int) -> Array:
        """Combine the rows of x that have one position. The array API has no scatter, so sort and scan by doubling."""
        xp, empty = (
            self.xp,
            self.convert(0 if how == "sum" else get_max_identity(node.kind, self.integer_bits), node.kind),
        )
        if x.shape[0] == 0:
            return xp.broadcast_to(empty, self.shape(node))
        order = xp.argsort(positions)
        positions, x = xp.take(positions, order), xp.take(self.convert(x, node.kind), order, axis=0)
        combine, reach = xp.add if how == "sum" else xp.maximum, 1
        while reach < x.shape[0] and xp.any(same := positions[:-reach] == positions[reach:]):
            head = xp.where(same[:, None], combine(x[:-reach, :], x[reach:, :]), x[:-reach, :])
            x, reach = xp.concat([head, x[-reach:, :]]), 2 * reach
        wanted = xp.arange(count, device=self.device)
        first = xp.clip(xp.searchsorted(positions, wanted), 0, x.shape[0] - 1)
        found = xp.take(positions, first) == wanted
        return self.visit_reshape(node, xp.where(found[:, None], xp.take(x, first, axis=0), empty))


def get_loop_parts(scan: Node, readers: list[Node], known: Mapping[Node, Array]) -> tuple[list[Node], ...]:
    """The scan's readers that are ready; the stacks among them; what a step computes; and the carries it reads."""
    readers = [r for r in readers if r.args[0] is scan and all(n in known for n in get_outer_operands(r))]
    stacks = [r for r in readers if isinstance(r.op, ops.Stack)]
    roots = [following for _, following in ops.get_carry_pairs(scan)] + [r.args[1] for r in stacks]
    body = topological_sort(roots, lambda n: n.args if scan.legacy_attr in n.loops else ())
    return (
        readers,
        stacks,
        roots,
        [n for n in body if isinstance(n.op, ops.Carry) and n.legacy_attr[0] is scan.legacy_attr],
    )


def get_max_identity(kind: Kind, integer_bits: int) -> float:
    """The maximum of no elements."""
    return -np.inf if kind == "real" else -(2 ** (integer_bits - 1))
