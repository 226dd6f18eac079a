"""Elementwise chains, such as GELU. A sweep crosses one in a single step, f'(z) ⊙ g, as a textbook does."""

from collections.abc import Container, Iterable

from symnet.autodiff.flow import ONE, Flow, conjunction
from symnet.autodiff.rules import slopes
from symnet.ir import Label, Node, ops

type Slopes = dict[Node, Flow]  # A map's derivative by each node that its chain starts from.

MOST_SOURCES = 4


def chain_slopes(maps: Iterable[Node], active: Container[Node]) -> dict[Node, Slopes]:
    """The slopes of each of these maps, which come in topological order."""
    found: dict[Node, Slopes] = {}
    chains: set[Node] = set()
    for node in maps:
        partials = [(x, slope) for x, slope in zip(node.args, slopes(node)) if x in active and slope is not None]
        starts = {x: found[x] if x in chains else {x: Flow(ONE, x.shape)} for x, _ in partials}
        if _is_chain(node, {source for start in starts.values() for source in start}):
            chains.add(node)
        else:
            starts = {x: {x: Flow(ONE, x.shape)} for x in starts}
        total = found.setdefault(node, {})
        for x, slope in partials:
            for source, inner in starts[x].items():
                term = inner._replace(shape=node.shape).times(slope)
                total[source] = total[source].plus(term) if source in total else term
    return found


def _is_chain(node: Node, sources: set[Node]) -> bool:
    """Whether it is a function of one array, or of one named array and a few parameters (a PReLU's slope, say)."""
    if len(sources) > MOST_SOURCES:
        return False
    main = sources if len(sources) == 1 else {x for x in sources if not is_parameter(x)}
    return len(main) == 1 and all(
        x.shape == node.shape and (len(sources) == 1 or isinstance(x.op, ops.Label)) for x in main
    )


def is_parameter(node: Node) -> bool:
    while isinstance(node.op, ops.View | ops.Reshape | ops.Gather):
        node = node.args[0]
    return isinstance(node.op, ops.Param | ops.Placeholder)


def labelled(name: str, slope: Flow) -> Flow:
    """The same slope, under the name of the value that it is the slope of. A ReLU's is a condition."""
    label = Label(name, role="slope")
    if slope.value is ONE and slope.pending:
        return Flow(ONE, slope.shape, (label(conjunction(slope.pending)),))
    if isinstance(slope.value.op, ops.Const) and not slope.guard:
        return slope
    slope = slope.settle()
    return slope._replace(value=label(slope.value))
