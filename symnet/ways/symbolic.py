"""Naive symbolic differentiation: `sympy.diff` of the expanded loss, by each parameter in turn, with no sharing."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import sympy as sp
from sympy.core.cache import clear_cache
from sympy.printing.numpy import SciPyPrinter

from symnet.ir import FUNCTIONS, Node, find_nodes, ops
from symnet.ways.batching import with_rows
from symnet.ways.meter import Meter, Stopped
from symnet.ways.problem import ROWS, Part, Problem, demands
from symnet.ways.scalars import FLAT, Expander, TreeSizes, check_size


class Variable(sp.Symbol):
    """A symbol that looks at the clock. Differentiating and printing keep coming back to the leaves."""

    meter: Meter

    @property
    def free_symbols(self) -> set[sp.Basic]:
        self.meter.check()
        return {self}

    def _numpycode(self, printer: Any) -> str:
        self.meter.check()
        return self.name


class Formulas:
    """The gradient of one example of given sizes, as one NumPy function that takes a column for each data symbol."""

    def __init__(self, problem: Problem, part: Part, meter: Meter) -> None:
        self.problem, self.meter, loss = problem, meter, part.group.example
        check_size(demands(loss, part.sizes)[0] + problem.count, "the loss")
        self.variable = type("Variable", (Variable,), {"meter": meter})
        leaves = find_nodes([loss], ops.Input, ops.RuntimeScalar)
        # Indices that all rows share, such as a graph's edges, are a part of the formula.
        self.inputs = [leaf for leaf in leaves if leaf.kind == "real" or leaf in part.group.batched]
        expander = Expander(part.sizes, meter)
        known = {leaf: expander.convert(part.values[leaf], leaf.kind) for leaf in leaves if leaf not in self.inputs}
        symbols = []
        for k, leaf in enumerate([*problem.params, *self.inputs]):
            known[leaf] = self._symbols(k, expander.shape(leaf))
            symbols += known[leaf].ravel().tolist()
        expression = sp.sympify(expander.run([loss], known)[0].item() * 1)

        derivatives, sizes, self.nodes = [], expander.tree_sizes, 0
        for symbol in symbols[: problem.count]:
            derivatives.append(sp.diff(expression, symbol))
            self.nodes += sizes.of(derivatives[-1])
            check_size(self.nodes, "the gradient")
        self.operations = _operations(derivatives, sizes)
        self.function = _lambdified(symbols, derivatives)

    def _symbols(self, number: int, shape: tuple[int, ...]) -> np.ndarray:
        symbols = np.empty(shape, object)
        for k in range(symbols.size):
            self.meter.check()
            symbols.flat[k] = self.variable(f"v{number}_{k}", real=True)
        return symbols

    def share(self, part: Part) -> np.ndarray:
        rows = part.sizes[ROWS]
        columns = [x for value in self.problem.params.values() for x in value.flat]
        for leaf in self.inputs:
            columns += list(self._columns(leaf, part))
        self.meter.operations += rows * (self.operations + self.problem.count)
        return np.array([np.broadcast_to(slope, rows).sum() for slope in self.function(*columns)]) / part.group.rows

    def _columns(self, leaf: Node, part: Part) -> np.ndarray:
        if leaf not in part.group.batched:
            return part.values[leaf].ravel()
        return np.ascontiguousarray(part.values[with_rows(leaf, ROWS)].reshape(part.sizes[ROWS], -1).T)


def _operations(expressions: list[sp.Expr], sizes: TreeSizes) -> int:
    """Of the written-out trees. `sizes` holds each of their parts after its operands."""
    counts: dict[sp.Basic, int] = {}
    for part in sizes:
        own = len(part.args) - 1 if isinstance(part, sp.Add | sp.Mul | sp.Max | sp.Min | sp.Tuple) else 1
        counts[part] = own + sum(counts[arg] for arg in part.args) if part.args else 0
    return sum(counts[expression] for expression in expressions)


def _flat(name: str, *operands: Any) -> Any:
    plain = FUNCTIONS[name].array_function
    if plain is None:
        return operands[0]  # stop_gradient
    kind = np.int64 if name in ("mix", "unit") else None
    return plain(np, *(np.asarray(x, kind) for x in operands)) * 1


def _lambdified(symbols: list[sp.Symbol], expressions: list[sp.Expr]) -> Callable[..., list]:
    flat = {function.__name__: partial(_flat, name) for name, function in FLAT.items()} | {"Where": np.where}
    settings = {"order": "none", "fully_qualified_modules": False, "user_functions": {name: name for name in flat}}
    modules = [flat, "scipy", "numpy"]
    function = sp.lambdify(symbols, expressions, modules, SciPyPrinter(settings), use_imps=False, docstring_limit=0)
    # Tracing memory looks up a line number for each allocation, by a search through the whole of this long function.
    function.__code__ = function.__code__.replace(co_linetable=b"")
    return function


@cache
def start_sympy() -> None:
    """The imports that sympy puts off until its first use are no part of a set-up."""
    x = sp.Symbol("x")
    _lambdified([x], [sp.diff(sp.exp(x) * x, x)])


class Symbolic:
    def __init__(self, problem: Problem, meter: Meter) -> None:
        clear_cache()  # Or a second run would find its derivatives there.
        self.meter, self.runs = meter, []
        made: dict[tuple, Formulas] = {}
        for part in problem.parts:
            key = (part.group, *(size for symbol, size in part.sizes.items() if symbol != ROWS))
            try:
                made[key] = made.get(key) or Formulas(problem, part, meter)
            except RecursionError, SyntaxError, MemoryError:  # The last two are how Python's parser says so.
                raise Stopped("stopped: the expression is nested too deeply for Python") from None
            except (ValueError, TypeError, KeyError, NotImplementedError) as error:  # Such as for a constant 1/0.
                raise Stopped(f"stopped: sympy cannot handle this formula ({type(error).__name__})") from error
            self.runs.append((made[key], part))
        self.nodes = sum(formulas.nodes for formulas in made.values())

    def gradient(self) -> np.ndarray:
        shares = []
        for formulas, part in self.runs:
            self.meter.check()
            shares.append(formulas.share(part))
            self.meter.reached(len(shares) / len(self.runs))
        return np.sum(shares, axis=0)
