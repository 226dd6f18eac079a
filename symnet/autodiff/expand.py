"""Expands `derivative` nodes into ordinary graph, by whichever sweep is cheaper."""

from collections import defaultdict
from collections.abc import Sequence

from symnet.autodiff.flow import ONE, Flow
from symnet.autodiff.idioms import make_idioms_explicit
from symnet.autodiff.masking import mask_unused
from symnet.autodiff.rules import DERIVATIVE_RULES
from symnet.autodiff.sweep import forward, reverse
from symnet.errors import SymnetError
from symnet.ir import Loop, Node, Shape, build, find_nodes, fn, graph_pass, ops, substitute, topological_sort, transform
from symnet.ir.shapes import count_elements
from symnet.rewrite import Step, stabilise
from symnet.transforms.costs import elements
from symnet.transforms.decomposition import decompose
from symnet.transforms.labels import remove_labels

LEAVES = ("input", "param", "symbol", "setting")
VARIABLES = (*LEAVES, "carry")


class Nudge(ops.Param):
    """The ε of `nudged`."""


@graph_pass
def expand(roots: Sequence[Node], log: list[Step] | None = None, printable: bool = False) -> list[Node]:
    """Make a variable of each expression that is differentiated by, outermost first; then sweep, innermost first.

    Labels are removed in between, unless the result must be `printable`.
    """
    derivatives = find_nodes(roots, ops.Derivative)
    for node in derivatives:
        check(node.args[0], node.args[1:])
    while derivatives and (outermost := _find_outermost(roots)):
        roots = substitute(roots, {n: build.derivative(*nudged(n.args[0], n.args[1])) for n in outermost})
    roots = decompose(roots if printable else remove_labels(roots), keep=DERIVATIVE_RULES.__contains__)
    roots = make_idioms_explicit(roots)

    def change(node: Node) -> Node | None:
        if not isinstance(node.op, ops.Derivative):
            return None
        y, x = node.args
        result = _jacobian(mask_unused(stabilise([y], log), [x])[0], x)
        result = result if result.kind == "real" else fn.real(result)
        return substitute([result], {x: build.zeros(x.shape)})[0] if isinstance(x.op, Nudge) else result

    return transform(roots, change) if derivatives else roots


def _find_outermost(roots: Sequence[Node]) -> list[Node]:
    return list(filter(_needs_nudge, topological_sort(roots, lambda node: () if _needs_nudge(node) else node.args)))


def _needs_nudge(node: Node) -> bool:
    return isinstance(node.op, ops.Derivative) and node.args[1].legacy_op not in VARIABLES


def nudged(y: Node, x: Node, loops: Sequence[Loop] = ()) -> tuple[Node, Node]:
    """y with x + ε for x, and the new variable ε, which has a value for each step of `loops`.

    dy/dx is dy/dε at 0. No rewriting can bypass ε, as log(softmax(z)) → z - logsumexp(z) bypasses the softmax.
    """
    nudge = step = Nudge("ε", (*(loop.length for loop in loops), *x.shape))()
    for loop in loops:
        step = build.gather(step, build.counter(loop))
    return substitute([y], {x: x + step})[0], nudge


def check(y: Node, wrt: Sequence[Node], through_loops: bool = False) -> None:
    """Refuse each derivative that would come out as 0 by mistake."""
    nodes = topological_sort([y])
    used, namesakes = set(nodes), defaultdict(list)
    for node in nodes:
        if node.legacy_op in LEAVES and not isinstance(node.op, ops.RuntimeScalar) and not isinstance(node.op, Nudge):
            namesakes[_name(node)].append(node)
    for x in wrt:
        subject = f"cannot differentiate by {_name(x)!r}" if _name(x) else "cannot differentiate by this expression"
        if x.kind != "real":
            raise SymnetError(f"{subject}: it holds {'integers' if x.kind == 'int' else 'truth values'}, not reals")
        if isinstance(x.op, ops.Const):
            raise SymnetError(f"cannot differentiate by the constant {x.legacy_attr}")
        if x.legacy_op in LEAVES and any(other is not x for other in namesakes[_name(x)]):
            raise SymnetError(f"{subject}: the expression uses a different symbol of the same name")
        if x.legacy_op not in VARIABLES and x not in used:
            raise SymnetError(
                f"{subject}: the expression is not computed from it. "
                "Differentiate by an input or a parameter, and index the result if you need a part"
            )
        if x in used and not x.loops <= y.loops and not (through_loops and x.legacy_op not in VARIABLES):
            raise SymnetError(f"{subject} outside the loop that it belongs to")


def _name(node: Node) -> str:
    if isinstance(node.op, ops.Placeholder):
        return str(getattr(node.legacy_attr, "name", node.legacy_attr))
    return node.op.name if node.legacy_op in (*LEAVES, "named") else ""


def _jacobian(y: Node, x: Node) -> Node:
    """One sweep for each element of the smaller of the two. Several sweeps are a loop, which `hoist` vectorises."""
    by_columns = elements(x.shape) <= elements(y.shape)
    basis = x.shape if by_columns else y.shape
    loop = Loop(count_elements(basis))
    seed = _unit(basis, loop)
    [part] = forward([y], {x: seed}) if by_columns else reverse(y, seed, [x])
    if loop.length != 1:
        part = build.stack(build.scan(loop, [], []), part)
        if by_columns:
            part = build.transpose(part, [*range(1, len(part.shape)), 0])
    return build.reshape(part, y.shape + x.shape)


def _unit(shape: Shape, loop: Loop) -> Flow:
    """1 at the element that the loop has reached, and 0 elsewhere."""
    if loop.length == 1:
        return Flow(ONE, shape)
    return Flow(ONE, shape, (fn.eq(build.reshape(build.iota(loop.length), shape), build.counter(loop)),))
