"""Rerolling: thousands of scalar operations of one structure become a few vector operations.

A Fourier series in plain symbols has a term for each coefficient. Compiling each term alone takes minutes, so the
nodes are grouped into classes of isomorphic trees, as superword-level parallelism does, and each class is one vector.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from symnet.ir import Reduction, build, fn, graph_pass, legacy, ops
from symnet.ir.constants import needs_split
from symnet.ir.node import Node
from symnet.ir.traversal import topological_sort
from symnet.transforms.recurrences import Chain, find_chains

MIN_SCALAR_NODES = 1000  # A smaller formula compiles quickly, and runs fastest with its values in registers.
MIN_VECTOR_LENGTH = 16
STRUCTURAL_CONSTANTS = ("polygamma", "norm_root")  # Their constant operands must stay scalars.

type Term = tuple[Node, bool]  # A term of a sum, and whether it is subtracted.


def is_worth_rerolling(order: Iterable[Node]) -> bool:
    """Return whether the nodes of `order` include very many scalar operations, or pack very many scalars."""
    return (
        sum(len(node.args) if isinstance(node.op, ops.Pack) else _is_scalar_op(node) for node in order)
        >= MIN_SCALAR_NODES
    )


@graph_pass
def reroll(roots: Sequence[Node], groups: Mapping[Node, Hashable]) -> list[Node]:
    """Return equal `roots` in which isomorphic scalar operations are vectors. Nodes of different `groups` never mix."""
    order = topological_sort(roots)
    use_counts = Counter([*roots, *(operand for node in order for operand in node.args)])
    sums = _find_long_sums(order, use_counts)
    reroller = Reroller(sums, find_chains(order, use_counts, sums), groups)
    for members in reroller.classify(topological_sort(roots, reroller.get_operands)):
        reroller.rebuild_class(members)
    return [reroller.new[root] for root in roots]


def get_element(vector: Node, index: int) -> Node:
    """Return `vector[index]`."""
    return legacy.make_node("view", (vector,), ((index, ()),), (), vector.kind)


def _is_scalar_op(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise | ops.Label | ops.BatchMean) and not node.shape and not node.loops


def _is_element(node: Node) -> bool:
    return (
        isinstance(node.op, ops.View)
        and not node.shape
        and len(node.args[0].shape) == 1
        and isinstance(node.legacy_attr[0][0], int)
    )


def _find_long_sums(order: Sequence[Node], use_counts: Mapping[Node, int]) -> dict[Node, list[Term]]:
    """Return the terms of each long chain of additions whose partial sums have no other use."""

    def is_sum(node: Node) -> bool:
        is_addition = _is_scalar_op(node) and node.legacy_attr in ("add", "sub") and node.kind == "real"
        return is_addition and not any(map(needs_split, node.args))

    sums: dict[Node, list[Term]] = {}
    partial_sums: set[Node] = set()
    for node in reversed(order):
        if not is_sum(node) or node in partial_sums:
            continue
        terms, pending = [], [(node, False)]
        while pending:
            term, is_negative = pending.pop()
            if term is node or (is_sum(term) and use_counts[term] == 1):
                partial_sums.add(term)
                pending += [(term.args[1], is_negative != (term.legacy_attr == "sub")), (term.args[0], is_negative)]
            else:
                terms.append((term, is_negative))
        if len(terms) >= MIN_VECTOR_LENGTH:
            sums[node] = terms
    return sums


class Reroller:
    def __init__(
        self, sums: Mapping[Node, list[Term]], chains: Mapping[Node, Chain], groups: Mapping[Node, Hashable]
    ) -> None:
        self.sums, self.chains, self.groups = sums, chains, groups
        self.classes: dict[Node, int] = {}
        self.new: dict[Node, Node] = {}

    def get_operands(self, node: Node) -> Sequence[Node]:
        if node in self.chains:
            return self.chains[node].get_operands()
        return [term for term, _ in self.sums[node]] if node in self.sums else node.args

    def _is_single_op(self, node: Node) -> bool:
        return _is_scalar_op(node) and node not in self.sums and node not in self.chains

    def classify(self, order: Sequence[Node]) -> list[list[Node]]:
        """Return the classes, each after those of its operands. A class has one height, so none depends on itself."""
        heights: dict[Node, int] = {}
        numbers: dict[Hashable, int] = {}
        members: dict[int, list[Node]] = defaultdict(list)
        for node in order:
            heights[node] = 1 + max((heights[operand] for operand in self.get_operands(node)), default=0)
            key = (heights[node], node.kind, self.groups.get(node), self._get_structure(node))
            self.classes[node] = numbers.setdefault(key, len(numbers))
            members[self.classes[node]].append(node)
        return sorted(members.values(), key=lambda nodes: heights[nodes[0]])

    def _get_structure(self, node: Node) -> Hashable:
        if isinstance(node.op, ops.Const):
            value = float(node.legacy_attr)
            fits_array = math.isfinite(value) and (value != 0 or node.legacy_attr.is_zero) and not needs_split(node)
            return "const" if fits_array else node
        if self._is_single_op(node):
            is_structural = node.legacy_attr in STRUCTURAL_CONSTANTS
            operands = (x if is_structural and isinstance(x.op, ops.Const) else self.classes[x] for x in node.args)
            return (node.legacy_op, None if isinstance(node.op, ops.Label) else node.legacy_attr, *operands)
        return node if node.shape or node.loops or isinstance(node.op, ops.Scan | ops.RuntimeScalar) else "scalar"

    def rebuild_class(self, members: Sequence[Node]) -> None:
        first = members[0]
        if len(members) >= MIN_VECTOR_LENGTH and self._is_single_op(first):
            operands = [self._get_vector(column) for column in zip(*(node.args for node in members))]
            if isinstance(first.op, ops.Elementwise):
                vector = legacy.apply(first.legacy_attr, *operands)
            else:
                vector = (
                    build.batch_mean(operands[0], first.legacy_attr)
                    if isinstance(first.op, ops.BatchMean)
                    else operands[0]
                )
            vector = build.broadcast_to(vector, (len(members),))
            self.new.update((node, get_element(vector, index)) for index, node in enumerate(members))
            return
        for node in members:
            if node in self.sums:
                self.new[node] = self._add_terms(self.sums[node])
            elif chain := self.chains.get(node):
                self.new[node] = chain.build_loop(self.new[chain.get_operands()[0]], self._get_vector)
            elif isinstance(node.op, ops.Pack):
                self.new[node] = build.broadcast_to(self._get_vector(node.args), node.shape)
            else:
                self.new[node] = build.rebuild(node, [self.new[operand] for operand in node.args])

    def _add_terms(self, terms: Sequence[Term]) -> Node:
        columns: dict[tuple[int, bool], list[Node]] = defaultdict(list)
        for term, is_negative in terms:
            columns[self.classes[term], is_negative].append(term)
        total = build.const(0.0)
        for (_, is_negative), column in columns.items():
            parts = [self.new[term] for term in column]
            if len(column) >= MIN_VECTOR_LENGTH:
                vector = build.broadcast_to(self._get_vector(column), (len(column),))
                parts = [build.reduce(Reduction.SUM, vector if vector.kind == "real" else fn.real(vector), [0])]
            for part in parts:
                total = total - part if is_negative else total + part
        return total

    def _get_vector(self, old_nodes: Sequence[Node]) -> Node:
        return gather_scalars([self.new[node] for node in old_nodes])


def gather_scalars(scalars: Sequence[Node]) -> Node:
    """Return a node that broadcasts to the vector of `scalars`, read from the vectors that they are elements of."""
    first = scalars[0]
    if all(scalar is first for scalar in scalars):
        return first
    if all(isinstance(scalar.op, ops.Const) and scalar.kind == first.kind for scalar in scalars):
        convert = {"real": float, "int": int, "bool": bool}[first.kind]
        return build.array(np.array([convert(scalar.legacy_attr) for scalar in scalars]))
    loose = {scalar: None for scalar in scalars if not _is_element(scalar)}
    packed = build.pack(list(loose)) if loose else first
    locations = {scalar: (packed, index) for index, scalar in enumerate(loose)}
    sources: dict[Node, list[tuple[int, int]]] = defaultdict(list)
    for position, scalar in enumerate(scalars):
        source, index = locations.get(scalar) or (scalar.args[0], scalar.legacy_attr[0][0])
        sources[source].append((position, index))
    if len(sources) == 1:
        [(source, pairs)] = sources.items()
        return _take(source, [index for _, index in pairs])
    if len(sources) * MIN_VECTOR_LENGTH > len(scalars) or first.kind == "bool":
        return build.pack(scalars)
    parts = []
    for source, pairs in sources.items():
        positions, indices = zip(*pairs)
        parts.append(
            build.scatter(Reduction.SUM, _take(source, indices), [build.array(np.array(positions))], (len(scalars),))
        )
    return sum(parts[1:], parts[0])


def _take(vector: Node, indices: Sequence[int]) -> Node:
    strides = set(np.diff(indices).tolist()) or {0}
    if len(strides) == 1:
        return build.view(vector, ((indices[0], (strides.pop(),)),), (len(indices),))
    return build.gather(vector, build.array(np.array(indices)))
