"""A graph written out as one scalar sympy expression: no arrays, no loops and no names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy as sp

from symnet.ir import FUNCTIONS, Kind, Node, Reduction, build, topological_sort
from symnet.ir.interpreter import Array, get_max_identity
from symnet.ways.machine import Machine
from symnet.ways.meter import Meter, Stopped

MOST_NODES = 500_000  # sympy cannot be stopped in the middle of a walk over a tree, so trees are kept this small.


class Flat(sp.Function):
    """A function of the table whose slopes are 0. sympy's own give Dirac deltas, or no derivative at all."""

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        return sp.S.Zero

    def _eval_is_real(self) -> bool:
        return True


class Where(sp.Function):
    """x where c is not 0, else y. Piecewise would fold the branches inside c into cases, and often fails to."""

    @classmethod
    def eval(cls, c: sp.Expr, x: sp.Expr, y: sp.Expr) -> sp.Expr | None:
        if c.is_Number:
            return y if c.is_zero else x
        return x if x == y else None

    def _eval_derivative(self, symbol: sp.Symbol) -> sp.Expr:
        c, x, y = self.args
        return Where(c, x.diff(symbol), y.diff(symbol))


FLAT = {name: type(f"flat_{name}", (Flat,), {}) for name, function in FUNCTIONS.items() if function.derivatives is None}

# Truth values are the numbers 0 and 1, as in the graph. sympy's Abs and Mod need more assumptions than it can prove.
FORMULAS: dict[str, Callable[..., Any]] = {name: function.formula for name, function in FUNCTIONS.items()} | {
    **{name: flat for name, flat in FLAT.items() if name not in ("shift", "scale")},
    "with_slope": lambda value, x, slope: value + (x - FLAT["held"](x)) * FLAT["held"](slope),
    "abs": lambda x: x * FLAT["sign"](x),
    "mod": lambda x, y: x - y * FLAT["floordiv"](x, y),
    "max": lambda x, y: sp.Max(x, y, evaluate=False),
    "min": lambda x, y: sp.Min(x, y, evaluate=False),
    "where": Where,
}


class TreeSizes(dict[sp.Basic, int]):
    """How many nodes an expression has when it is written out, found without writing it out."""

    def of(self, expression: sp.Basic) -> int:
        for part in topological_sort([expression], lambda e: () if e in self else e.args):  # type: ignore[arg-type]
            if part not in self:
                self[part] = 1 + sum(self[arg] for arg in part.args)
        return self[expression]


def check_size(nodes: int, what: str) -> None:
    if nodes > MOST_NODES:
        raise Stopped(f"stopped at the limit of {MOST_NODES:,} nodes: {what} would have at least {nodes:,}")


class Expander(Machine):
    """An evaluator on arrays of sympy expressions. Whatever has met no symbol stays an array of numbers."""

    def __init__(self, sizes: Mapping[sp.Symbol, int], meter: Meter) -> None:
        super().__init__("float64", sizes, meter)
        self.tree_sizes = TreeSizes()

    def convert(self, value: Any, kind: Kind) -> Array:
        value = np.asarray(value)
        return value if value.dtype == object else super().convert(value, kind)

    def visit_const(self, node: Node) -> Array:
        return node.legacy_attr if node.kind == "real" else super().visit_const(node)

    def made(self, formula: Callable[..., Any], *operands: Any) -> sp.Expr:
        self.meter.check()
        expression = formula(*(sp.sympify(int(x) if isinstance(x, bool) else x) for x in operands))
        check_size(self.tree_sizes.of(expression), "the loss")
        return expression

    def each(self, formula: Callable[..., Any], *operands: Array) -> Array:
        return np.asarray(np.frompyfunc(lambda *xs: self.made(formula, *xs), len(operands), 1)(*operands), object)

    def visit_map(self, node: Node, *operands: Array) -> Array:
        if node.kind != "real" and all(x.dtype != object for x in operands):
            return super().visit_map(node, *operands)
        return self.each(FORMULAS[node.legacy_attr], *operands)

    def combined(self, how: str, terms: Sequence[Any], kind: Kind = "real") -> sp.Expr:
        if how == "sum":
            return self.made(sp.Add, *terms)
        if how == "logsumexp":
            return sp.log(self.combined("sum", [self.made(sp.exp, term) for term in terms]))
        return self.made(lambda *xs: sp.Max(*xs, evaluate=False), *(terms or [get_max_identity(kind, 64)]))

    def visit_reduce(self, node: Node, x: Array) -> Array:
        if node.kind != "real" and x.dtype != object:
            return super().visit_reduce(node, x)
        how, axes = node.legacy_attr
        x, result = np.moveaxis(x, axes, range(-len(axes), 0)), np.empty(self.shape(node), object)
        for index in np.ndindex(result.shape):
            result[index] = self.combined(how, x[index].ravel().tolist(), node.kind)
        return result

    def visit_contract(self, node: Node, a: Array, b: Array) -> Array:
        a_axes, b_axes, out = node.legacy_attr
        extents = dict(zip(a_axes + b_axes, node.args[0].shape + node.args[1].shape))
        shape = tuple(extents[axis] for axis in range(len(extents)))
        left, right = (build.placeholder(sp.Integer(k), x.shape, x.kind) for k, x in enumerate(node.args))
        products = build.broadcast_in_dim(left, a_axes, shape) * build.broadcast_in_dim(right, b_axes, shape)
        return self.run([build.reduce(Reduction.SUM, products, range(len(out), len(shape)))], {left: a, right: b})[0]

    def checked(self, indices: Sequence[Array], bounds: tuple[int, ...]) -> Array:
        if all(index.dtype != object for index in indices):
            return super().checked(indices, bounds)
        positions = 0
        for index, bound in zip(indices, bounds):
            positions = positions * bound + index.reshape(-1)
        return positions

    def chosen(self, position: Any, k: int, value: Any, otherwise: Any) -> sp.Expr:
        return self.made(lambda p, x, y: Where(FLAT["eq"](p, k), x, y), position, value, otherwise)

    def visit_gather(self, node: Node, x: Array, *indices: Array) -> Array:
        """An index that comes from the data is a sum over every element that it could pick."""
        positions = self.checked(indices, x.shape)
        if positions.dtype != object:
            return super().visit_gather(node, x, *indices)
        columns = x.reshape(np.prod(x.shape[: len(indices)]), -1).T.tolist()
        picks = [[self.chosen(p, k, value, 0) for k, value in enumerate(c)] for p in positions for c in columns]
        return self.visit_reshape(node, np.array([self.combined("sum", terms) for terms in picks], object))

    def collect(self, node: Node, how: str, x: Array, positions: Array, count: int) -> Array:
        if x.dtype != object and positions.dtype != object:
            return super().collect(node, how, x, positions, count)
        result, nothing = np.empty((count, x.shape[1]), object), 0 if how == "sum" else get_max_identity(node.kind, 64)
        for k, column in np.ndindex(result.shape):
            if positions.dtype == object:
                terms = [self.chosen(p, k, value, nothing) for p, value in zip(positions, x[:, column].tolist())]
            else:
                terms = x[positions == k, column].tolist()
            result[k, column] = self.combined(how, terms, node.kind)
        return self.visit_reshape(node, result)
