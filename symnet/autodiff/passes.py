"""The order of the passes, from a declaration to its simplified gradients."""

import operator
from collections.abc import Sequence
from functools import reduce

from symnet.autodiff.expand import LEAVES, check, expand, nudged
from symnet.autodiff.flow import ONE, Flow
from symnet.autodiff.masking import mask_unused
from symnet.autodiff.sweep import reverse
from symnet.errors import ShapeError
from symnet.ir import Label, Node, build, find_dependents, find_nodes, ops, substitute, topological_sort, transform
from symnet.ir.shapes import count_elements
from symnet.rewrite import Step, simplify, stabilise
from symnet.transforms.decomposition import decompose
from symnet.transforms.loop_nesting import enclosing
from symnet.transforms.reroll import get_element, reroll

REACH = 5  # How far below the node that it rewrites a rule is taken to look.


def prepare(roots: Sequence[Node], log: list[Step] | None = None, printable: bool = False) -> list[Node]:
    """Outputs and losses, with their `derivative` nodes expanded, stabilised and simplified."""
    return mask_unused(decompose(simplify(expand(roots, log, printable), log)))


def gradients(
    loss: Node, wrt: Sequence[Node], log: list[Step] | None = None, printable: bool = False
) -> tuple[Node, list[Node]]:
    """The prepared loss of one example, and its gradient by each leaf or named value of `wrt`.

    The gradient by a value of a loop's body has a leading axis for the steps.
    """
    if count_elements(loss.shape) != 1:
        raise ShapeError(f"a loss must have exactly one element, but this one has shape {loss.shape}")
    loss = build.reshape(loss, ())
    check(loss, wrt, through_loops=True)
    leaves = [x for x in wrt if x.legacy_op in LEAVES]
    [expanded] = expand([loss], log, printable)
    steps: list[Step] = []
    stable, *names = stabilise([expanded, *find_nodes([expanded], ops.Label)], steps)
    if log is not None:
        log += steps
    stable, *names = mask_unused([stable], leaves, names)
    found = dict(zip(leaves, _without_partial_adjoints(reverse(stable, Flow(ONE, ()), leaves, label=printable), steps)))
    found |= {x: _by_value(loss, x, log, printable) for x in wrt if x not in found}
    # The names go along, so that a softmax which the loss has bypassed is called p again in p - e_y.
    prepared, *results = decompose(simplify([stable, *(found[x] for x in wrt), *names], log))
    return prepared, results[: len(wrt)]


def compute_rerolled_gradients(terms: Sequence[Node], params: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """Return the prepared `terms`, and the gradient of their sum by each of `params`.

    The terms are formulas of very many scalars. They are rerolled first, over one vector of the scalar `params`.
    """
    scalars = [param for param in params if not param.shape]
    vector = ops.Param("scalar parameters", (len(scalars),))()
    elements = {param: get_element(vector, index) for index, param in enumerate(scalars)}
    roots = substitute(expand([reduce(operator.add, terms), *terms]), elements)
    from_data = find_dependents(topological_sort(roots), find_nodes(roots, ops.Input))
    loss, *values = reroll(roots, dict.fromkeys(from_data, True))
    variables = [param for param in params if param.shape] + ([vector] if scalars else [])
    loss, results = gradients(loss, variables)
    values = [loss] if len(terms) == 1 else prepare(values)
    roots = substitute([*values, *results], {vector: build.pack(scalars)} if scalars else {})
    by_param = dict(zip(variables, roots[len(terms) :]))
    by_param |= {param: get_element(by_param[vector], index) for index, param in enumerate(scalars)}
    return roots[: len(terms)], [by_param[param] for param in params]


def _without_partial_adjoints(roots: list[Node], steps: Sequence[Step]) -> list[Node]:
    """Rewriting 1 - g to σ(-u) leads one use round the name g. What reaches g is then not ∂L/∂g, so it gets no δ."""
    partial = {Label(name, role="adjoint") for step in steps for name in _bypassed(step)}
    if not partial:
        return roots
    return transform(
        roots, lambda node: node.args[0] if isinstance(node.op, ops.Label) and node.legacy_attr in partial else None
    )


def _bypassed(step: Step) -> list[str]:
    kept = _near(step.after, 2 * REACH, set())
    return [node.op.name for node in _near(step.before, REACH, kept) - kept if isinstance(node.op, ops.Label)]


def _near(root: Node, depth: int, ends: set[Node]) -> set[Node]:
    found = level = {root}
    for _ in range(depth):
        level = {x for node in level - ends for x in node.args} - found
        found = found | level
    return found


def _by_value(loss: Node, x: Node, log: list[Step] | None, printable: bool) -> Node:
    """A sweep of its own, so that holding on to x costs the other gradients none of their stable forms."""
    loss, nudge = nudged(loss, x, enclosing([loss], x))
    [stable] = mask_unused(stabilise(expand([loss], log, printable), log), [nudge])
    [result] = substitute(reverse(stable, Flow(ONE, ()), [nudge]), {nudge: build.zeros(nudge.shape)})
    return (
        Label(x.op.name, role="adjoint")(result)
        if printable and isinstance(x.op, ops.Label) and not x.loops
        else result
    )
