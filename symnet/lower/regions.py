"""What a view or a place covers: whether it stays in bounds, overlaps itself, or meets another."""

from collections.abc import Sequence
from itertools import combinations, pairwise
from operator import itemgetter

from symnet.ir import Node, Size, ops
from symnet.ir.range_analysis import ACCESS_OPS, compute_margins, get_access_shape, span
from symnet.ir.shapes import count_elements, normalize_size


def limits(nodes: Sequence[Node]) -> list[tuple[Node, Size, Size]]:
    """What keeps every access in bounds: each (node, margin, accesses) has margin >= 0, or else no accesses."""
    found: dict[tuple[Size, Size], Node] = {}
    for node in nodes:
        pairs = [(size, 1) for size in node.shape]
        if node.legacy_op in ACCESS_OPS:
            accesses = count_elements(
                (*get_access_shape(node), *(loop.length for loop in node.loops))
            )  # 0 if there is no step.
            pairs += [(margin, accesses) for margin in compute_margins(node)]
        for pair in pairs:
            if not isinstance(pair[0], int) or pair[0] < 0:
                found.setdefault(pair, node)
    return [(node, *pair) for pair, node in found.items()]


def clashing_axes(term: Node) -> list[int]:
    """The axes of a place's or a scatter's operand along which two elements may land together."""
    domain = term.args[0].shape
    if isinstance(term.op, ops.Scatter):
        return list(range(len(term.args[1].shape)))
    distinct: set[int] = set()
    for _, steps in term.legacy_attr:
        axes = sorted((k for k, step in enumerate(steps) if step and domain[k] != 1), key=lambda k: abs(steps[k]))
        reach: Size = 0
        for k in axes:  # As the digits of a number can be told apart, if each place outweighs all before it.
            if not isinstance(reach, int) or reach >= abs(steps[k]):
                break
            reach += abs(steps[k]) * (domain[k] - 1)
        else:
            distinct.update(axes)
    return [k for k, extent in enumerate(domain) if k not in distinct and extent != 1]


def disjoint(terms: Sequence[Node]) -> bool:
    """Whether no two elements of the terms land together."""
    if any(isinstance(term.op, ops.Scatter) or clashing_axes(term) for term in terms):
        return False
    spans = [span(term.legacy_attr, term.args[0].shape) for term in terms]
    leading = [own[0] for own in spans if own and isinstance(own[0][0], int)]
    if len(leading) == len(spans) and all(_before(*pair) for pair in pairwise(sorted(leading, key=itemgetter(0)))):
        return True  # As in a stack of thousands of scalars, which has too many pairs to compare.
    return all(any(_before(a, b) or _before(b, a) for a, b in zip(*pair)) for pair in combinations(spans, 2))


def fill(terms: Sequence[Node]) -> bool:
    """Whether disjoint terms leave no element out."""
    return normalize_size(sum(count_elements(term.args[0].shape) for term in terms)) == count_elements(terms[0].shape)


def _before(a: tuple[Size, Size], b: tuple[Size, Size]) -> bool:
    gap = normalize_size(b[0] - a[1])
    return isinstance(gap, int) and gap > 0
