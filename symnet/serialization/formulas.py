"""sympy's symbols, constants and sizes as JSON trees. Heads come from a table: no text is ever parsed as a formula."""

import json
import math
from typing import Any

import numpy as np
import sympy as sp
from mpmath.libmp import from_man_exp

from symnet.errors import FormatError, SymnetError
from symnet.frontend.shapes import is_size
from symnet.ir import Shape, Size, build
from symnet.ir.shapes import normalize_size
from symnet.serialization.fields import entry, fields, items, one_of, require, typed, whole

# sympy computes exactly, so a few characters, such as 9**9**9 or (a + b + c)**999, could occupy it for ever.
MOST_BITS = 2**13  # That working a formula out exactly might need.
MOST_CHARACTERS = 2**13
CONSTANT_DEPTH, SIZE_DEPTH = 10, 48  # Each level of a constant doubles the time to evaluate it.
MOST_FLOAT_EXPONENT = 2**20
MOST_AXES = 32
MOST_TERMS = 1024  # Of the product of a shape's sizes.

ATOMS = {str(atom): atom for atom in (sp.pi, sp.E, sp.EulerGamma, sp.Catalan, sp.GoldenRatio, sp.oo, -sp.oo, sp.nan)}
GROWING = ("exp", "sinh", "cosh", "gamma", "loggamma")
MILD = ("log", "sin", "cos", "tan", "asin", "acos", "atan", "tanh", "asinh", "acosh", "atanh", "erf", "erfc")

# Each head, and the most operands that it may have.
CONSTANT_HEADS = {"Add": 32, "Mul": 32, "Pow": 2} | dict.fromkeys(GROWING + MILD, 1)
SIZE_HEADS = {"Add": 256, "Mul": 32, "Pow": 2, "floor": 1, "ceiling": 1, "Abs": 1, "Mod": 2, "Max": 4, "Min": 4}


class FormulaWriter:
    def __init__(self) -> None:
        self.symbols: list[dict[str, Any]] = []
        self._numbers: dict[sp.Basic, int] = {}

    def symbol(self, symbol: Any) -> int:
        """Its number in the table of symbols."""
        if symbol not in self._numbers:
            if isinstance(symbol, sp.MatrixSymbol):
                record = {"name": symbol.name, "shape": self.shape(symbol.shape)}
            else:
                facts = dict(sorted(symbol.assumptions0.items()))
                record = {"name": symbol.name, "assumptions": facts, "dummy": getattr(symbol, "dummy_index", None)}
            self._numbers[symbol] = len(self.symbols)
            self.symbols.append(record)
        return self._numbers[symbol]

    def constant(self, number: sp.Expr) -> Any:
        """Exactly, if the reader will take it so. Any other is stored to 40 digits."""
        tree = self._tree(number)
        try:
            if (
                number.is_Float
                or number.is_Integer
                and abs(number) < 2**64
                or FormulaReader([]).constant(tree) == number
            ):
                return tree
        except ValueError:
            pass
        return self._tree(number.evalf(40))

    def size(self, size: Size) -> Any:
        return size if type(size) is int else self._tree(size)

    def shape(self, shape: Shape) -> list[Any]:
        return list(map(self.size, shape))

    def key(self, key: Any) -> Any:
        """The name of a column, of a loss term or of an output."""
        key = key.item() if isinstance(key, np.number | np.bool_) else key
        if isinstance(key, tuple):
            return list(map(self.key, key))
        if type(key) in (sp.Symbol, sp.Dummy, sp.MatrixSymbol):
            return {"symbol": self.symbol(key)}
        if key is None or isinstance(key, str | int) or isinstance(key, float) and math.isfinite(key):
            return key
        raise SymnetError(f"cannot store the key {key!r}: use text, a number, a sympy symbol or a tuple of them")

    def _tree(self, formula: Any) -> Any:
        if formula.is_Rational:
            return int(formula) if formula.is_Integer else ["Rational", int(formula.p), int(formula.q)]
        if formula.is_Float:
            sign, mantissa, exponent, _ = formula._mpf_
            return ["Float", int(-mantissa if sign else mantissa), int(exponent), formula._prec]
        if formula.is_Symbol:
            return ["Symbol", self.symbol(formula)]
        return [type(formula).__name__, *map(self._tree, formula.args)] if formula.args else str(formula)


class FormulaReader:
    def __init__(self, symbols: Any) -> None:
        self.symbols: list[Any] = []
        self._sizes: dict[str, Size] = {}
        for record in typed(symbols, list):
            self.symbols.append(self._symbol(record))

    def _symbol(self, record: Any) -> sp.Basic:
        if "shape" in typed(record, dict):
            name, shape = fields(record, "name", "shape")
            return sp.MatrixSymbol(typed(name, str), *self.shape(items(shape, 2)))
        name, assumptions, dummy = fields(record, "name", "assumptions", "dummy")
        facts = {fact: typed(holds, bool) for fact, holds in typed(assumptions, dict).items()}
        require(not facts.keys() & {"cls", "name", "dummy_index"}, "a symbol has an assumption that is none")
        if dummy is None:
            return sp.Symbol(typed(name, str), **facts)
        return sp.Dummy(typed(name, str), dummy_index=whole(dummy), **facts)

    def constant(self, tree: Any) -> sp.Expr:
        number = self._formula(tree, CONSTANT_HEADS)
        require(number.is_Number or number.is_number and number.evalf().is_Number, "a constant is not a real number")
        return number

    def size(self, tree: Any, least: int = 0) -> Size:
        if type(tree) is int:
            return whole(tree, least, build.MAX_INT)
        text = json.dumps(tree)
        if text not in self._sizes:
            size = normalize_size(self._formula(tree, SIZE_HEADS))
            require(not isinstance(size, int) and is_size(size), "a size is not a whole formula of symbols")
            self._sizes[text] = size
        return self._sizes[text]

    def shape(self, trees: Any) -> Shape:
        return checked_shape(tuple(map(self.size, typed(trees, list))))

    def key(self, tree: Any) -> Any:
        if isinstance(tree, dict):
            return entry(self.symbols, *fields(tree, "symbol"))
        return tuple(map(self.key, tree)) if isinstance(tree, list) else tree

    def _formula(self, tree: Any, heads: dict[str, int]) -> sp.Expr:
        require(type(tree) is not list or len(json.dumps(tree)) <= MOST_CHARACTERS, "a formula is too long")
        return self._built(tree, heads, CONSTANT_DEPTH if heads is CONSTANT_HEADS else SIZE_DEPTH)[0]

    def _built(self, tree: Any, heads: dict[str, int], depth: int) -> tuple[sp.Expr, int]:
        """A formula and a bound on its bits. The bound is checked before sympy sees the formula."""
        require(depth > 0, "a formula is nested too deeply")
        if type(tree) is str and heads is CONSTANT_HEADS:
            return ATOMS[one_of(tree, ATOMS)], 2
        record: list[Any] = ["Rational", tree, 1] if type(tree) is int else typed(tree, list)
        head, *parts = record
        if head == "Rational":
            above, below = (typed(part, int) for part in items(parts, 2))
            require(below > 0, "a fraction's denominator is not positive")
            bits = _affordable(max(above.bit_length(), below.bit_length()))
            return sp.Rational(above, below), bits
        if head == "Float" and heads is CONSTANT_HEADS:
            mantissa, exponent, precision = items(parts, 3)
            require(typed(mantissa, int).bit_length() <= whole(precision, 1, MOST_BITS), "a float has too many bits")
            value = from_man_exp(mantissa, whole(exponent, -MOST_FLOAT_EXPONENT, MOST_FLOAT_EXPONENT))
            return sp.Float._new(value, precision, zero=False), abs(exponent + mantissa.bit_length()) + 1
        if head == "Symbol" and heads is SIZE_HEADS:
            symbol = entry(self.symbols, *items(parts, 1))
            require(isinstance(symbol, sp.Symbol), "a size is a matrix")
            return symbol, build.MAX_INT.bit_length()

        require(1 <= len(parts) <= heads[one_of(head, heads)], f"{head} has the wrong number of operands")
        args, sizes = zip(*(self._built(part, heads, depth - 1) for part in parts))
        if heads is SIZE_HEADS and head in ("Mul", "Pow"):
            is_expanded = not any(arg.is_Add for arg in args) and (head == "Mul" or args[-1].is_Integer)
            require(is_expanded, "a size is not multiplied out")
        bits = _affordable(_bits(head, args, sizes))
        return getattr(sp, head)(*args), bits


def _bits(head: str, args: tuple[sp.Expr, ...], sizes: tuple[int, ...]) -> int:
    if head != "Pow" and head not in GROWING:
        return sum(sizes)
    power = args[-1]
    magnitude = abs(power.p) // power.q + 1 if power.is_Rational else 2 ** sizes[-1]
    return (sizes[0] if head == "Pow" else 2) * magnitude + sizes[-1]


def _affordable(bits: int) -> int:
    if bits > MOST_BITS:
        raise FormatError("a formula is too large to work out")
    return bits


def checked_shape(shape: Shape) -> Shape:
    require(len(shape) <= MOST_AXES, f"a value has more than {MOST_AXES} axes")
    elements = math.prod(max(size, 1) for size in shape if isinstance(size, int))
    require(elements < 2**56, "a value has more elements than any memory holds")
    terms = math.prod(len(sp.Add.make_args(size)) for size in shape if not isinstance(size, int))
    require(terms <= MOST_TERMS, "a shape is too large a formula")
    return shape
