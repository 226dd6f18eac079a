"""Reading a loss as a weighted sum of squares.

From a term downwards, every operation must be linear in what depends on the trained parameters, until a product is
reached that is a square or a quadratic form. The weight of each of its elements is then the term's derivative with
respect to that element.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import mul

import sympy as sp

from symnet import autodiff
from symnet.errors import SymnetError
from symnet.ir import Node, Reduction, Shape, build, find_nodes, fn, ops, substitute, topological_sort, transform
from symnet.printing import describe
from symnet.rewrite import simplify
from symnet.solvers.forms import diagonalize_form
from symnet.solvers.masks import build_mask, is_zero
from symnet.solvers.patterns import MOVEMENT_OPS, get_operation, strip_movement_ops
from symnet.solvers.spellings import complete_squares, distribute_square

Factors = list[tuple[Node, sp.Number]]  # Bases and their exponents.

LINEAR = (*MOVEMENT_OPS, "place", "gather", "scatter sum", "reduce sum", "add", "sub", "neg", "real", "where")
POSITIVE = ("exp", "pow", "sqrt", "abs", "hypot", "cosh", "sigmoid", "softplus")


@dataclass(frozen=True)
class Square:
    """It adds the sum of weight * error² to its term. They have one shape, and a masked element has weight 0."""

    error: Node
    weight: Node


@dataclass(frozen=True)
class _Form:
    """A product whose two operands are linear in one error, which each may spell in its own way."""

    value: Node
    sides: tuple[Node, Node]


class _NotSquareError(Exception):
    def __init__(self, node: Node) -> None:
        self.node = node


def find_squares(name: str, term: Node, trained: Sequence[Node]) -> list[Square]:
    """The squares whose sum is `term`, up to a constant. `name` is the term's, for the error message."""
    [term] = transform([term], _fuse_diagonal_of_product)
    with suppress(_NotSquareError):
        return _read_term(term, trained, distributes=True)
    try:
        return _read_term(term, trained, distributes=False)  # In sqrt(a*x)**2, the root is the residual.
    except _NotSquareError as error:
        subject = "the loss" if name == "loss" else f"the loss term {name!r}"
        raise SymnetError(
            f"LeastSquares needs a sum of squares, such as w*(f - y)**2, but {subject} has {describe(error.node)}, "
            "which is not a square of a residual. Write it as one, or use sn.LBFGS(), which takes any smooth loss"
        ) from None


def _read_term(term: Node, trained: Sequence[Node], distributes: bool) -> list[Square]:
    """Rewrite `term` until a pass of the reader finds only squares."""
    while True:
        reader = _Reader(term, trained, distributes)
        try:
            topological_sort([term], reader.visit)
        except _NotSquareError as error:
            if not reader.complete_enclosing_sum(error.node):
                raise
        if not reader.rewrites:
            return reader.collect_squares()
        [term] = substitute([term], reader.rewrites)


def _find_dependent(roots: Sequence[Node], trained: Sequence[Node]) -> set[Node]:
    """The nodes that depend on a trained parameter, or might through a loop's carry."""
    dependent = set(trained)
    for node in topological_sort(roots):
        if (isinstance(node.op, ops.Carry) and node.kind == "real") or not dependent.isdisjoint(node.args):
            dependent.add(node)
    return dependent


class _Reader:
    """One pass over a term. It either finds all the squares, or records `rewrites` that need another pass."""

    def __init__(self, term: Node, trained: Sequence[Node], distributes: bool) -> None:
        self.term = term
        self.trained = trained
        self.distributes = distributes  # Whether a squared norm is split into the squares of its components.
        self.scans = {scan.legacy_attr: scan for scan in find_nodes([term], ops.Scan)}
        self.dependent = _find_dependent([term], trained)
        self.parts: dict[Node, Square | _Form] = {}  # Keyed by the placeholder variable of each.
        self.placeholders: dict[Node, Node] = {}  # Each square of the term, in terms of its variable.
        self.rewrites: dict[Node, Node] = {}
        self.sums: list[Node] = []
        self.errors: list[Node] = []
        self.scaled: dict[Node, Node] = {}  # Each product with a weight that depends on a parameter, and that weight.

    def visit(self, node: Node) -> Sequence[Node]:
        """The operands that `node` is linear in. A square has none: it is recorded."""
        if node not in self.dependent:
            return ()
        operation = get_operation(node)
        if operation in ("add", "sub"):
            self.sums.append(node)
        selectors = (
            node.args[:1]
            if operation == "where"
            else node.args[1:]
            if isinstance(node.op, ops.Gather | ops.Scatter)
            else ()
        )
        if operation in LINEAR and self.dependent.isdisjoint(selectors):
            return node.args
        if operation == "stack":
            return node.args[1:]
        if operation == "final":
            return ops.get_carry_pairs(node.args[0])[node.legacy_attr]
        if operation == "carry":
            return ops.get_carry_pairs(self.scans[node.legacy_attr[0]])[node.legacy_attr[1]]
        if self.has_fixed_factor(node):
            return node.args
        if operation not in ("mul", "div", "pow", "contract"):
            raise _NotSquareError(node)
        if self.record_square(node) or self.record_form(node):
            return ()
        return [self.record_weight(node)]

    def has_fixed_factor(self, node: Node) -> bool:
        operation = get_operation(node)
        is_fixed = [arg not in self.dependent for arg in node.args]
        return operation in ("mul", "div", "contract") and (is_fixed[1] or (is_fixed[0] and operation != "div"))

    def record_square(self, node: Node) -> bool:
        """Whether the product `node` has a squared factor. Its other factors are then the weight."""
        product = _expand_contraction(node) if isinstance(node.op, ops.Contract) else node
        if product is not node:
            self.dependent |= {product, *product.args}
        fixed, dependent = self.split_factors(product)
        errors = [base for base, exponent in dependent if exponent == 2]
        others = [(base, exponent) for base, exponent in dependent if exponent != 2]
        # A weight that is computed from the error, as in r²/(1 + r²), makes a robust loss and not a square.
        if set(topological_sort(base for base, _ in others)).issuperset(errors) or len(product.loops) > 1:
            return False
        summed_axes = range(len(node.shape), len(product.shape))
        weight = _multiply([*fixed, *others], product.shape)
        error = reduce(mul, errors)
        if self.distributes and (square := distribute_square(error, _find_dependent([error], self.trained))):
            self.rewrites[node] = build.reduce(Reduction.SUM, weight * square, summed_axes)
            return True
        self.errors += map(strip_movement_ops, errors)
        for loop in product.loops:
            error = build.stack(self.scans[loop], error)
            weight = build.stack(self.scans[loop], weight)
        variable = self.create_placeholder(Square(error, weight), error.shape)
        square = build.gather(variable, *map(build.counter, product.loops)) if product.loops else variable
        self.placeholders[node] = build.reduce(Reduction.SUM, square, summed_axes)
        return True

    def record_form(self, node: Node) -> bool:
        """Whether `node` is a product such as eᵀ(We)."""
        if get_operation(node) in ("mul", "contract") and not node.loops:
            left, right = ({simplify([part])[0]: part for part in self.iterate_unscaled(arg)} for arg in node.args)
            for error in left:
                if error in right:
                    form = _Form(node, (left[error], right[error]))
                    self.placeholders[node] = self.create_placeholder(form, node.shape)
                    return True
        return False

    def record_weight(self, node: Node) -> Node:
        """For a product such as sum(e²)/a², the operand that is not the weight."""
        operation = get_operation(node)
        for operand, weight in {"div": [node.args], "mul": [node.args, node.args[::-1]]}.get(operation, []):
            _, factors = self.split_factors(weight)
            if operand in self.dependent and (operation == "div" or all(_is_weight(*factor) for factor in factors)):
                self.scaled[node] = weight
                return operand
        raise _NotSquareError(node)

    def complete_enclosing_sum(self, node: Node) -> bool:
        """Record a rewrite of the outermost sum around `node` that is a multiplied-out square, if there is one."""
        tried: set[Node] = set()
        for total in self.sums:
            if total in tried or node not in topological_sort([total]):
                continue
            if completed := complete_squares(total, self.dependent):
                self.rewrites[total] = completed
                return True
            tried.update(topological_sort([total], lambda n: n.args if get_operation(n) in ("add", "sub") else ()))
        return False

    def collect_squares(self) -> list[Square]:
        if not self.parts:
            return []
        zeros = {variable: build.zeros(variable.shape) for variable in self.parts}
        for node, weight in self.scaled.items():
            [remainder] = substitute(substitute([node], self.placeholders), zeros)
            if not is_zero(remainder) or not set(topological_sort([weight])).isdisjoint(self.errors):
                raise _NotSquareError(node)
        [linear] = substitute([self.term], self.placeholders)
        _, weights = autodiff.gradients(linear, list(self.parts))
        return [self.apply_weight(part, weight) for part, weight in zip(self.parts.values(), weights)]

    def apply_weight(self, part: Square | _Form, weight: Node) -> Square:
        error = part.error if isinstance(part, Square) else part.sides[0]
        mask = build_mask(error, _find_dependent([error], self.trained))
        if isinstance(part, _Form):
            return Square(*diagonalize_form(part.value, weight, part.sides, mask))
        # Where an element is excluded, the square's own weight may be NaN or infinite.
        is_observed = fn.and_(mask, fn.ne(weight, 0))
        return Square(error, build.where(is_observed, weight * part.weight, 0))

    def iterate_unscaled(self, node: Node) -> Iterator[Node]:
        """`node`, and each node that it is computed from by movement ops and by products with fixed factors."""
        yield node
        while node.legacy_op in MOVEMENT_OPS or get_operation(node) == "neg" or self.has_fixed_factor(node):
            [node] = self.dependent.intersection(node.args)
            yield node

    def create_placeholder(self, part: Square | _Form, shape: Shape) -> Node:
        variable = ops.Param(f"square {len(self.parts)}", shape)()
        self.parts[variable] = part
        return variable

    def split_factors(self, product: Node) -> tuple[Factors, Factors]:
        """The fixed factors, and the dependent ones with equal bases merged. Each base has the product's shape."""
        fixed: Factors = []
        dependent: dict[Node, sp.Number] = {}
        spellings: dict[Node, Node] = {}  # The two sides of eᵀe are different views, until these are simplified.
        pending: list[tuple[Node, sp.Number, tuple[Node, ...]]] = [(product, sp.S.One, ())]
        while pending:
            node, exponent, outer = pending.pop()
            is_dependent = node in self.dependent
            if is_dependent and (factors := _get_factors(node, exponent)):
                pending += [(factor, exponent * power, (node, *outer)) for factor, power in factors]
                continue
            base = reduce(_move_like, outer, node)
            if is_dependent:
                base = spellings.setdefault(simplify([base])[0], base)
                dependent[base] = dependent.get(base, sp.S.Zero) + exponent
            else:
                fixed.append((base, exponent))
        return fixed, list(dependent.items())


def _is_weight(base: Node, exponent: sp.Number) -> bool:
    """Whether a factor is a divisor, or cannot be negative."""
    return bool(exponent < 0) or exponent % 2 == 0 or get_operation(strip_movement_ops(base)) in POSITIVE


def _get_factors(node: Node, exponent: sp.Number) -> Factors:
    """The factors of `node`, which is raised to `exponent`, if it has any."""
    operation, one = get_operation(node), sp.S.One
    if operation in ("mul", "div"):
        return [(node.args[0], one), (node.args[1], one if operation == "mul" else -one)]
    if operation == "neg":
        return [(build.const(-1), one), (node.args[0], one)]
    if operation in (*MOVEMENT_OPS, "real") or (operation == "abs" and exponent % 2 == 0):
        return [(node.args[0], one)]
    if operation == "pow" and isinstance(node.args[1].op, ops.Const) and float(node.args[1].legacy_attr).is_integer():
        return [(node.args[0], sp.Integer(int(node.args[1].legacy_attr)))]
    return []


def _move_like(factor: Node, outer: Node) -> Node:
    """Apply to `factor` the movement op, or the broadcast, of `outer`."""
    is_moved = isinstance(outer.op, ops.Reshape | ops.View)
    return build.rebuild(outer, [factor]) if is_moved else build.broadcast_to(factor, outer.shape)


def _multiply(factors: Factors, shape: Shape) -> Node:
    powers = [base if exponent == 1 else fn.real(base) ** exponent for base, exponent in factors]
    return build.broadcast_to(reduce(mul, powers) if powers else build.const(1), shape)


def _expand_contraction(contraction: Node) -> Node:
    """The products that a contraction adds up. Its own axes come first."""
    (a, b), (a_axes, b_axes, _) = contraction.args, contraction.legacy_attr
    sizes = dict(zip([*a_axes, *b_axes], a.shape + b.shape))
    shape = tuple(sizes[axis] for axis in range(len(sizes)))
    return build.broadcast_in_dim(a, a_axes, shape) * build.broadcast_in_dim(b, b_axes, shape)


def _fuse_diagonal_of_product(node: Node) -> Node | None:
    """diag(AB), as in a trace, is a contraction that never forms the other elements."""
    if (
        not isinstance(node.op, ops.View)
        or node.legacy_attr != build.make_axis_map([0, 0], 1)
        or not isinstance(node.args[0].op, ops.Contract)
    ):
        return None
    (a, b), (a_axes, b_axes, _) = node.args[0].args, node.args[0].legacy_attr
    if {0, 1} <= {*a_axes} or {0, 1} <= {*b_axes} or node.args[0].shape != node.shape * 2:
        return None
    merged: list[list[Hashable]] = [[0 if axis == 1 else axis for axis in axes] for axes in (a_axes, b_axes)]
    return build.contract(a, merged[0], b, merged[1], [0])
