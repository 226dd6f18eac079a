"""Cheap proofs that a guard is not needed. Each looks at a few nodes only, and answers False when in doubt."""

from collections.abc import Callable
from math import prod

from symnet.ir import Node, evaluate, fn, ops, topological_sort

LAYOUT = ("named", "view", "reshape")
BOUNDED = ("sigmoid", "sigmoid_slope", "tanh", "sech2", "erf", "erfc", "normal_cdf", "normal_pdf", "sign")
ROOTS, POWERS = ("sqrt", "hill_slope"), ("pow", "pow1p")
LARGEST_PROOF = 64  # In nodes. It keeps a sweep linear in the graph.
LARGEST_PATTERN = 2**16  # In elements.


def _frontier(node: Node, through: Callable[[Node], tuple[Node, ...]]) -> list[Node] | None:
    """Where a walk down from the node ends. None if it goes on for long."""
    ends: list[Node] = []
    todo = [node]
    for _ in range(LARGEST_PROOF):
        if not todo:
            return ends
        operands = through(node := todo.pop())
        todo += operands
        ends += [] if operands else [node]
    return None


def _operands_of(*names: str) -> Callable[[Node], tuple[Node, ...]]:
    """Steps through layout, through the branches of a choice, and through these ops and functions."""

    def through(node: Node) -> tuple[Node, ...]:
        name = node.legacy_attr if isinstance(node.op, ops.Elementwise) else node.legacy_op
        if node.kind != "real":
            return ()
        return node.args[1:] if name == "where" else node.args if name in names or name in LAYOUT else ()

    return through


_SUM = _operands_of("add", "sub", "neg")
_POLYNOMIAL = _operands_of("add", "sub", "neg", "mul")
_PRODUCT = _operands_of("mul", "div", "neg", "tame", "tame_slope", "xdivy")
_LOGITS = _operands_of("add", "sub", "neg", "mul", "div", "max", "min", "gather", "place", "reduce", "stop_gradient")


def _is_finite_constant(node: Node) -> bool:
    if isinstance(node.op, ops.ConstArray):
        return bool((abs(node.op.values) < float("inf")).all())
    return node.kind != "real" or (isinstance(node.op, ops.Const) and bool(node.legacy_attr.is_finite))


def is_stored_finite(node: Node) -> bool:
    """Whether it holds integers, or only rearranges a finite constant or a parameter, which training keeps finite."""
    while node.legacy_op in (*LAYOUT, "gather"):
        node = node.args[0]
    return isinstance(node.op, ops.Param) or _is_finite_constant(node)


def _is_affine(node: Node) -> bool:
    """Whether it is like Wx + b. That is taken for a number: a contraction follows IEEE, so no guard could help it."""
    ends = _frontier(node, _SUM)
    return ends is not None and all(isinstance(n.op, ops.Contract | ops.Param) or _is_finite_constant(n) for n in ends)


def is_finite(slope: Node) -> bool:
    """Whether it is a polynomial in constants and bounded functions, so that 0 times it is 0."""
    ends = _frontier(slope, _POLYNOMIAL)
    return ends is not None and all(_is_finite_constant(n) or _is_bounded(n) or _is_share(n) for n in ends)


def _is_share(node: Node) -> bool:
    """Whether it is like 1/√(degree + 1): a constant over a count, or its root, that cannot be 0."""
    if node.op is not fn.div or not _is_finite_constant(node.args[0]):
        return False
    terms, counted = _frontier(node.args[1], _terms), _frontier(node.args[1], _counted)
    if terms is None or counted is None:
        return False
    return any(map(_is_at_least_one, terms)) and all(n.kind == "bool" or _is_at_least_one(n) for n in counted)


def _terms(node: Node) -> tuple[Node, ...]:
    return node.args if node.legacy_op in LAYOUT or (node.op in (fn.add, fn.sqrt, fn.real)) else ()


def _counted(node: Node) -> tuple[Node, ...]:
    """Also steps through sums that may be empty."""
    is_sum = (isinstance(node.op, ops.Reduce) and node.legacy_attr[0] == "sum") or (
        isinstance(node.op, ops.Scatter) and node.legacy_attr == "sum"
    )
    return node.args[:1] if is_sum or isinstance(node.op, ops.Gather) else _terms(node)


def _is_at_least_one(node: Node) -> bool:
    return isinstance(node.op, ops.Const) and bool(node.legacy_attr.is_finite and node.legacy_attr >= 1)


def _is_bounded(node: Node) -> bool:
    if not isinstance(node.op, ops.Elementwise):
        return False
    x = node.args[0]
    if node.legacy_attr == "exp" and x.op is fn.sub:  # A softmax?
        logits, total = x.args[0], x.args[1].args[0] if isinstance(x.args[1].op, ops.View) else x.args[1]
        return (
            isinstance(total.op, ops.Reduce)
            and total.legacy_attr[0] == "logsumexp"
            and total.args[0] is logits
            and _is_affine(logits)
        )
    return node.legacy_attr in BOUNDED and _is_affine(x)


def is_steep(slope: Node) -> bool:
    """Whether it is a product with a root in it, which may be infinite where the function itself is not."""
    maps = [n for n in _frontier(slope, _PRODUCT) or () if isinstance(n.op, ops.Elementwise)]
    return any(n.legacy_attr in ROOTS or (n.legacy_attr in POWERS and n.args[1].kind == "real") for n in maps)


def are_independent(a: Node, b: Node) -> bool:
    """Whether both are small formulas that vary, and no variable is in both."""
    first, second = (
        {n for n in _frontier(x, lambda n: n.args) or () if not isinstance(n.op, ops.Const)} for x in (a, b)
    )
    return bool(first and second) and first.isdisjoint(second) and not a.loops and not b.loops


def may_be_all_masked(logits: Node) -> bool:
    """Whether every logit of a logsumexp may be -inf by design: through a mask, a logarithm or a recursion.

    A parameter counts unless it is just the bias of a contraction.
    """
    ends = _frontier(logits, _LOGITS) or []
    plain = {"contract", "stack", "final", "map"}
    if any(isinstance(n.op, ops.Contract) for n in ends):
        plain |= {"param", "symbol"}
    logarithm = any(n.op in (fn.log, fn.log1p, fn.logaddexp) for n in ends)
    return logarithm or any(n.legacy_op not in plain and not _is_finite_constant(n) for n in ends)


def always_holds(condition: Node) -> bool:
    """Whether it only says which elements some slices reach, and together they reach them all."""

    def pattern(node: Node) -> tuple[Node, ...]:
        fixed = all(isinstance(size, int) for size in node.shape)
        structural = isinstance(node.op, ops.View | ops.Reshape | ops.ViewTranspose) or (
            node.op in (fn.lt, fn.or_, fn.and_)
        )
        return node.args if fixed and structural else ()

    ends = _frontier(condition, pattern)
    if ends is None or any(not isinstance(n.op, ops.Const) for n in ends):
        return False
    for node in topological_sort([condition]):
        if isinstance(node.op, ops.View | ops.ViewTranspose) and not all(
            isinstance(offset, int) for offset, _ in node.legacy_attr
        ):
            return False
        if prod(node.shape) > LARGEST_PATTERN:
            return False
    return bool(evaluate([condition], {})[0].all())
