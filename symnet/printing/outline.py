"""Which values get a line of their own, and in what order.

A value gets one if it has a name, if it is used twice and is not tiny, or if its user's line would be too long. So
every line is short, and all of them together are no longer than the graph.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from symnet.ir import Label, Loop, Node, fn, ops, topological_sort
from symnet.printing.indexing import merges_axes, regroups

# Widths, roughly in symbols.
LONGEST_LINE = 24
LONGEST_REPEAT = 4.5
LONGEST_REPEATED_TEST = 9  # A condition reads better in place than as a symbol.
WIDTHS = {
    "view": 0.2,
    "reshape": 0.2,
    "stack": 0.2,
    "named": 0.2,
    "gather": 0.5,
    "contract": 2.6,
    "reduce": 2.6,
    "scatter": 3,
    "softmax": 3.6,
}

LEAVES = ("input", "param", "symbol", "setting")
State = tuple[Loop, int]


def operands(node: Node) -> Sequence[Node]:
    """What appears in a node's formula. A loop's states and a random draw appear as symbols."""
    return () if isinstance(node.op, ops.Final | ops.Uniform) else node.args[isinstance(node.op, ops.Stack) :]


def state_of(node: Node) -> State | None:
    return (
        node.legacy_attr
        if isinstance(node.op, ops.Carry)
        else (node.args[0].legacy_attr, node.legacy_attr)
        if isinstance(node.op, ops.Final)
        else None
    )


def width(node: Node) -> float:
    if node.op in (fn.mul, fn.neg, fn.where):
        return 2 if node.legacy_attr == "where" else 0.5
    return WIDTHS.get(node.legacy_op, 1)


class Outline:
    """A value whose label is `optional` is written in place where that is short enough."""

    def __init__(self, forward: Sequence[Node], backward: Sequence[Node], optional: Collection[Label]) -> None:
        roots = [*forward, *backward]
        self.scans: dict[Loop, Node] = {}
        pairs: dict[State, tuple[Node, Node]] = {}
        for scan in (node for node in topological_sort(roots) if isinstance(node.op, ops.Scan)):
            self.scans.setdefault(
                scan.legacy_attr, scan
            )  # Rewritten copies of a loop have the same values as the first.
            for k, pair in enumerate(ops.get_carry_pairs(scan)):
                pairs.setdefault((scan.legacy_attr, k), pair)
        live = topological_sort(roots, lambda n: pairs[state] if (state := state_of(n)) else operands(n))
        self.states: dict[Loop, dict[State, tuple[Node, Node]]] = defaultdict(dict)  # The first and next values.
        for state in sorted(filter(None, map(state_of, live)), key=lambda state: state[1]):
            self.states[state[0]][state] = pairs[state]

        self._nesting = {loop: (len(self._enclosing([loop])), -k) for k, loop in enumerate(self.scans)}
        self.nodes = topological_sort(roots, self.needs)
        self.forward = set(topological_sort(forward, self.needs))
        self.own_line: set[Node] = set()
        self._choose(roots, optional)

    def needs(self, node: Node) -> Sequence[Node]:
        if isinstance(node.op, ops.Scan):
            return [value for pair in self.states[node.legacy_attr].values() for value in pair]
        return (
            (self.scans[node.args[0].legacy_attr], *operands(node))
            if isinstance(node.op, ops.Final | ops.Stack)
            else operands(node)
        )

    def loops_of(self, loops: Collection[Loop]) -> tuple[Loop, ...]:
        """These loops and those around them, outermost first."""
        return tuple(sorted(self._enclosing(loops), key=self._nesting.__getitem__))

    def _enclosing(self, loops: Collection[Loop]) -> set[Loop]:
        found = set(loops)
        while more := {outer for loop in found for outer in self.scans[loop].loops} - found:
            found |= more
        return found

    def _choose(self, roots: Sequence[Node], optional: Collection[Label]) -> None:
        uses = Counter(
            [*roots, *(arg for node in self.nodes if not isinstance(node.op, ops.Scan) for arg in operands(node))]
        )
        for node in self.nodes:
            if isinstance(node.op, ops.Scan):
                uses.update(self.needs(node))
                self.own_line.update(x for _, x in self.states[node.legacy_attr].values() if self.is_state(x, node))
            elif isinstance(node.op, ops.ConstArray | ops.Uniform) or (
                isinstance(node.op, ops.Label) and not _in_place(node, optional)
            ):
                self.own_line.add(node)
            self.own_line.update(x for x in _to_set_apart(node) if operands(x))

        widths: dict[Node, float] = {}
        bodies = {node.args[0] for node in self.own_line if isinstance(node.op, ops.Label)}
        for node in self.nodes:
            parts = list(operands(node)) if not isinstance(node.op, ops.Scan) else []
            while (total := width(node) + sum(widths[x] for x in parts)) > LONGEST_LINE:
                longest = max(parts, key=widths.__getitem__)
                if widths[longest] <= 2:
                    break
                self.own_line.add(longest)
                widths[longest] = 1
            if uses[node] > 1 and total > (LONGEST_REPEATED_TEST if node.kind == "bool" else LONGEST_REPEAT):
                self.own_line.add(node)
            widths[node] = 1 if node in self.own_line or node in bodies else total

    def is_state(self, following: Node, scan: Node) -> bool:
        """Whether a carry's next value has a symbol that can stand for the carry."""
        return self.loops_of(following.loops) == self.loops_of([scan.legacy_attr]) and bool(operands(following))

    def order(self, roots: Sequence[Node]) -> Iterator[Node]:
        """Nodes, each after what it needs. A loop's body is kept together, after its scan."""
        bodies: dict[Loop, list[Node]] = defaultdict(list)  # Of the outermost loops.
        for node in topological_sort(roots, self.needs):
            if isinstance(node.op, ops.Scan):
                body = bodies[self.loops_of([node.legacy_attr])[0]]
                body.insert(next((k for k, x in enumerate(body) if node.legacy_attr in x.loops), len(body)), node)
            elif node.loops:
                bodies[self.loops_of(node.loops)[0]].append(node)
            else:
                yield from (
                    bodies.pop(node.args[0].legacy_attr, ()) if isinstance(node.op, ops.Final | ops.Stack) else ()
                )
                yield node
        yield from (node for body in bodies.values() for node in body)

    def levels(self) -> dict[Node, int]:
        """How many lines lie on the longest path to each node."""
        levels: dict[Node, int] = {}
        for node in self.nodes:
            levels[node] = max((levels[x] for x in self.needs(node)), default=0) + (node in self.own_line)
        return levels


def _to_set_apart(node: Node) -> Sequence[Node]:
    """The operands that read well only as symbols."""
    if isinstance(node.op, ops.Derivative):
        return [x for x in node.args if not isinstance(x.op, ops.Derivative) or x.args[0].shape]
    if isinstance(node.op, ops.Reshape) and regroups(node.shape, node.args[0].shape):
        return node.args
    if node.legacy_op == "concat":
        return [x for x in node.args if sum(bool(operands(arg)) for arg in operands(x)) > 1 or x.legacy_op == "concat"]
    indices = (
        [x for x in node.args[1:] if x.legacy_op == "concat"] if isinstance(node.op, ops.Gather | ops.Scatter) else []
    )
    return [*indices, *(x for x in operands(node) if _is_awkward(x) and not isinstance(node.op, ops.Label))]


def _in_place(named: Node, optional: Collection[Label]) -> bool:
    return named.legacy_attr in optional and not _is_awkward(named.args[0])


def _is_awkward(node: Node) -> bool:
    """Whether its elements need cases or index arithmetic: a padding, say, or two axes merged."""
    if isinstance(node.op, ops.ViewTranspose):
        return len(node.args[0].shape) >= len(node.shape) > 1
    return isinstance(node.op, ops.Reshape) and len(node.shape) > 1 and merges_axes(node.shape, node.args[0].shape)
