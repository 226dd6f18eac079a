"""The two sweeps. Each visits a node once, and reads its derivative from the table of rules."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from symnet.autodiff import loops
from symnet.autodiff.chains import chain_slopes, is_parameter, labelled
from symnet.autodiff.flow import Flow, whole
from symnet.autodiff.linear import Linear, pull, push
from symnet.autodiff.rules import elementwise, is_differentiable, linearise
from symnet.ir import Label, Loop, Node, ops, topological_sort
from symnet.ir.debug_info import get_label, inherit_location, set_label


def reverse(y: Node, adjoint: Flow, wrt: Sequence[Node], label: bool = False) -> list[Node]:
    """Pull an adjoint of y back to each leaf of `wrt`. With `label`, name the adjoints and slopes of named values."""
    adjoints = Sweep([y], set(wrt), find_active([y], wrt), y.loops, label).backward([(y, adjoint)])
    return [whole(adjoints, x) for x in wrt]


def forward(ys: Sequence[Node], tangents: Mapping[Node, Flow]) -> list[Node]:
    """Push tangents of some leaves on to each of ys."""
    open_loops = frozenset(loop for y in ys for loop in y.loops)
    found = Sweep(ys, set(tangents), find_active(ys, tangents), open_loops).forward(tangents.items())
    return [whole(found, y) for y in ys]


def find_active(roots: Sequence[Node], variables: Iterable[Node]) -> set[Any]:
    """The nodes that vary with the variables. A (Loop, k) in it says that carry k does."""
    users: dict[Any, list[Any]] = defaultdict(list)
    for node in topological_sort(roots):
        sources: Sequence[Any] = node.args
        if isinstance(node.op, ops.Scan):
            for k, pair in enumerate(ops.get_carry_pairs(node)):
                for value in pair:
                    users[value].append((node.legacy_attr, k))
            continue
        if isinstance(node.op, ops.Carry | ops.Final):
            sources = [
                node.legacy_attr if isinstance(node.op, ops.Carry) else (node.args[0].legacy_attr, node.legacy_attr)
            ]
        if is_differentiable(node):
            for source in sources:
                users[source].append(node)
    return set(topological_sort(variables, users.__getitem__))


class Sweep:
    """The active nodes between some inputs and some roots: a whole graph, or one loop's body. A loop is one step."""

    def __init__(
        self,
        roots: Sequence[Node],
        inputs: Collection[Node],
        active: set[Any],
        open_loops: frozenset[Loop],
        label: bool = False,
    ) -> None:
        self.inputs, self.active, self.open_loops, self.label = inputs, active, open_loops, label
        readers = defaultdict(list)
        for node in topological_sort(roots, self._operands):
            if (
                isinstance(node.op, ops.LoopResult)
                and node in active
                and node not in inputs
                and node.loops <= open_loops
            ):
                readers[node.args[0]].append(node)
        self.bodies = {scan: loops.Body(scan, group, active, open_loops) for scan, group in readers.items()}
        self.order = topological_sort([root for root in roots if root in active], self._steps_before)
        self.slopes = chain_slopes(
            (n for n in self.order if isinstance(n.op, ops.Elementwise) and n not in inputs), active
        )

    def _operands(self, node: Node) -> list[Node]:
        return [] if node in self.inputs else [x for x in node.args if x in self.active or isinstance(x.op, ops.Scan)]

    def _steps_before(self, node: Node) -> Sequence[Node]:
        if isinstance(node.op, ops.Scan):
            return self.bodies[node].operands
        return (
            node.args[:1] if isinstance(node.op, ops.LoopResult) and node not in self.inputs else self._operands(node)
        )

    def _inside(self, body: loops.Body) -> Sweep:
        inputs = {*body.captured, *body.carries.values()}
        return Sweep(body.roots, inputs, self.active, self.open_loops | {body.loop}, self.label)

    def _edges(self, node: Node, name_slope: bool = False) -> Iterator[tuple[Node, list[Linear]]]:
        """The nodes that this one varies with, each with the derivative by it."""
        if name_slope and isinstance(node.op, ops.Label) and node.args[0] in self.slopes:
            slopes = self.slopes[node.args[0]]
            main = [x for x in slopes if not is_parameter(x)]
            if len(main) == 1 and isinstance(main[0].op, ops.Label) and main[0].shape == node.shape:
                slopes = {**slopes, main[0]: labelled(node.op.name, slopes[main[0]])}
        elif node in self.slopes:
            slopes = self.slopes[node]
        else:
            for k, x in enumerate(node.args):
                if x in self.active and (maps := linearise(node, k)) is not None:
                    yield x, maps
            return
        for x, slope in slopes.items():
            yield x, elementwise(slope, x.shape)

    def forward(self, seeds: Iterable[tuple[Node, Flow]]) -> dict[Node, Flow]:
        """The tangent of every node, given those of the inputs. One that is missing is 0."""
        tangents = dict(seeds)
        for node in self.order:
            if isinstance(node.op, ops.Scan):
                body = self.bodies[node]
                tangents.update(loops.forward(body, tangents, self._inside(body).forward))
            elif node not in self.inputs and not isinstance(node.op, ops.LoopResult):
                edges = ((x, maps) for x, maps in self._edges(node) if x in tangents)
                _add(tangents, ((node, _blame(push(maps, tangents[x]), node)) for x, maps in edges))
        return tangents

    def backward(self, seeds: Iterable[tuple[Node, Flow]]) -> dict[Node, Flow]:
        """The adjoint of every input, given those of the roots. One that is missing is 0."""
        adjoints: dict[Node, Flow] = {}
        _add(adjoints, seeds)
        for node in reversed(self.order):
            if isinstance(node.op, ops.Scan):
                body = self.bodies[node]
                _add(adjoints, loops.backward(body, adjoints, self._inside(body).backward))
            elif node in adjoints and node not in self.inputs and not isinstance(node.op, ops.LoopResult):
                adjoint = adjoints[node]
                if value_label := get_label(node):
                    set_label(adjoint.whole(), Label(value_label.name, role="adjoint"))
                label = (
                    self.label
                    and isinstance(node.op, ops.Label)
                    and (not isinstance(adjoint.value.op, ops.Const) or bool(adjoint.guard))
                )
                if label and node.op.role == "value":
                    value = Label(node.op.name, role="adjoint")(adjoint.whole())
                    adjoint = Flow(value, node.shape, (), adjoint.guard)
                _add(adjoints, ((x, _blame(pull(maps, adjoint), node)) for x, maps in self._edges(node, label)))
        return adjoints


def _blame(flow: Flow, node: Node) -> Flow:
    """Point a derivative's new nodes to the user's line that the node came from."""
    inherit_location(flow.value, node)
    return flow


def _add(flows: dict[Node, Flow], terms: Iterable[tuple[Node, Flow]]) -> None:
    for node, term in terms:
        flows[node] = flows[node].plus(term) if node in flows else term
