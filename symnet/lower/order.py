"""The order in which a scope's nodes are lowered, and which of them run together in one loop."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from symnet.ir import FUNCTIONS, Node, ops, topological_sort
from symnet.ir.traversal import get_outer_operands

BATCH_READERS = ("total", "collect", "rows")


def operands(node: Node) -> Sequence[Node]:
    """What must be lowered first. The terms of a sum are not: they are written straight into the sum."""
    if node.legacy_op in ("assemble", "total"):
        return [arg for term in node.args for arg in term.args]
    return get_outer_operands(node)


class Order:
    """`nodes` are those that are not yet known, in order. `runs` gives each result of a loop all its fellows."""

    def __init__(self, roots: Iterable[Node], known: Callable[[Node], bool], owner: dict[Node, int]) -> None:
        self.roots, self.known = list(roots), known
        self.needs: dict[Node, Sequence[Node]] = {}
        self.runs: dict[Node, list[Node]] = {}
        batches: dict[int, list[Node]] = defaultdict(list)
        for node in topological_sort(self.roots, lambda n: () if known(n) or n.legacy_op in BATCH_READERS else n.args):
            if node.legacy_op in BATCH_READERS and not known(node):
                batches[node.legacy_attr].append(node)
        for readers in batches.values():  # They need the shared values that their rows take in.
            inside = topological_sort(
                readers, lambda n: operands(n) if n in owner or n.legacy_op in BATCH_READERS else ()
            )
            self.join(readers, [n for n in inside if n not in owner and n.legacy_op not in BATCH_READERS])
        scans: dict[Node, list[Node]] = defaultdict(list)
        for node in (x for x in self.reachable(self.roots) if isinstance(x.op, ops.LoopResult)):
            scans[node.args[0]].append(node)
        for readers in scans.values():  # One run serves them all, except any that needs the result of another.
            together = [
                r for r in readers if len(readers) > 1 and set(readers).isdisjoint(self.reachable(self.needs[r]))
            ]
            self.join(together, list(dict.fromkeys(node for reader in together for node in self.needs[reader])))
        self.nodes = self.reachable(self.roots)
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for arg in () if node in self.runs else dict.fromkeys(self.needs[node]):
                self.users[arg].append(node)

    def reachable(self, roots: Iterable[Node]) -> list[Node]:
        return [node for node in topological_sort(roots, self.needed_by) if not self.known(node)]

    def needed_by(self, node: Node) -> Sequence[Node]:
        if self.known(node):
            return ()
        if node not in self.needs:
            self.needs[node] = operands(node)
        return self.needs[node]

    def join(self, readers: list[Node], needs: list[Node]) -> None:
        for reader in readers:
            self.needs[reader], self.runs[reader] = needs if reader is readers[0] else readers[:1], readers

    def companions(self, node: Node) -> list[Node]:
        """Other costly functions of a map's operand, such as sech² beside tanh. Together they share instructions."""
        if not _is_costly(node):
            return []
        return [user for user in self.users[node.args[0]] if user is not node and _is_costly(user)]

    def sole_user(self, node: Node, done: Callable[[Node], bool]) -> Node | None:
        """A map that can be computed at once, and stored in the node's stead."""
        users = self.users[node]
        if len(users) == 1 and isinstance(users[0].op, ops.Elementwise) and users[0].shape == node.shape:
            return users[0] if all(done(arg) or isinstance(arg.op, ops.Const) for arg in users[0].args) else None
        return None


def _is_costly(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise) and len(node.args) == 1 and FUNCTIONS[node.legacy_attr].is_costly
