"""Formulas as sympy expressions that stay as they were written.

Sympy's own Add and Mul would reorder matrices, cancel terms and take time. These classes evaluate nothing until
`doit`. Each has one method, `write`, from which come its LaTeX, `str` and `pretty` forms.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy as sp
from sympy.core.symbol import Str
from sympy.printing.latex import LatexPrinter
from sympy.printing.pretty.stringpict import prettyForm
from sympy.printing.str import StrPrinter

from symnet.ir import FUNCTIONS
from symnet.printing.spelling import Spelling, Text, joined, script, spell

# How tightly a formula binds. An operand that binds less tightly than its place asks for gets brackets.
LOGIC, RELATION, SUM, BIG, HADAMARD, FRACTION, PRODUCT, POWER, ATOM = range(9)
Written = tuple[str, int]

_FRACTIONS = {sp.Rational(1, 2): "½", sp.Rational(1, 3): "⅓", sp.Rational(1, 4): "¼"}
_RAISED = str.maketrans("0123456789−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")


def show(formula: sp.Basic, tex: bool, least: int = LOGIC) -> str:
    """A formula as LaTeX or as one line of Unicode, in brackets if it binds less tightly than `least`."""
    text, level = _write(formula, tex)
    return text if level >= least else _bracketed(text, tex)


def _bracketed(text: str, tex: bool) -> str:
    tall = tex and re.search(r"\\(frac|sum|begin|sqrt|left)", text)
    return rf"{{\left({text}\right)}}" if tall else f"({text})"


def _write(formula: sp.Basic, tex: bool) -> Written:
    if isinstance(formula, Form):
        return formula.write(tex)
    if isinstance(formula, sp.Symbol):
        return spelling_of(formula).tex if tex else spelling_of(formula).plain, ATOM
    if not tex and formula.is_Rational and formula in _FRACTIONS:
        return _FRACTIONS[formula], PRODUCT
    if formula.is_Float:
        return _decimal(float(formula), tex)
    if formula.is_Mul and formula.is_number and formula.has(1 / sp.sqrt(sp.pi)) and formula.is_positive:
        above, below = (formula**2).as_numer_denom()
        if above.is_Integer and above != 1 and not sp.sqrt(above).is_Integer:  # Sympy splits √(2/π) in two.
            return Power(Over(above, below), sp.S.Half).write(tex)
    text = _Tex().doprint(formula) if tex else _Plain().doprint(formula).replace("*", "").replace("-", "−")
    if formula.is_Add or formula.could_extract_minus_sign():
        return text, SUM
    if formula.is_Pow and formula.exp == sp.S.Half:
        return text, POWER
    if formula.is_Mul or formula.is_Pow or (formula.is_Rational and not formula.is_Integer):
        return text, PRODUCT if tex else FRACTION
    return text, ATOM


def _decimal(value: float, tex: bool) -> Written:
    short = f"{value:.6g}"
    looks_exact = len(re.sub(r"e.*|\D", "", short).strip("0")) < 4
    number, _, exponent = (repr(value) if looks_exact and float(short) != value else short).partition("e")
    if not exponent:
        return number, ATOM if value >= 0 else SUM
    power = f"10^{{{int(exponent)}}}" if tex else "10" + str(int(exponent)).replace("-", "−").translate(_RAISED)
    return (power, POWER) if number == "1" else (number + (r" \cdot " if tex else "·") + power, PRODUCT)


class _Tex(LatexPrinter):
    """For the plain sympy inside a formula: numbers, sizes and index arithmetic."""

    def _print_Symbol(self, symbol: sp.Symbol, style: str = "plain") -> str:
        return spell(symbol.name).tex


class _Plain(StrPrinter):
    def _print_Symbol(self, symbol: sp.Symbol) -> str:
        return spell(symbol.name).plain

    def _print_Pow(self, power: sp.Pow, rational: bool = False) -> str:
        return show(Power(*power.args), False)

    def _print_Mul(self, product: sp.Mul) -> str:
        return re.sub(r"(?<=\D)\*|\*(?=\d)", " ", super()._print_Mul(product))

    def _print_Pi(self, _: sp.Expr) -> str:
        return "π"

    def _print_Exp1(self, _: sp.Expr) -> str:
        return "e"

    def _print_Infinity(self, _: sp.Expr) -> str:
        return "∞"

    def _print_NegativeInfinity(self, _: sp.Expr) -> str:
        return "−∞"


class _Printable:
    """The hooks that sympy's printers look for."""

    def _latex(self, printer: Any) -> str:
        return show(self, True)

    def _sympystr(self, printer: Any) -> str:
        return show(self, False)

    def _pretty(self, printer: Any) -> prettyForm:
        return prettyForm(show(self, False))


class Name(_Printable, sp.Symbol):
    """A symbol with a spelling. If `bracketed`, its elements are x[1], because x_1 is another value's name."""

    spelling: Spelling
    bracketed: bool

    def __new__(cls, spelling: Spelling, bracketed: bool = False) -> Name:
        name = sp.Symbol.__xnew__(cls, spelling.plain)
        name.spelling, name.bracketed = spelling, bracketed
        return name

    def __getnewargs_ex__(self) -> tuple[tuple, dict]:
        return (self.spelling, self.bracketed), {}

    def _hashable_content(self) -> tuple:
        return (self.name, self.spelling.tex)


def spelling_of(symbol: sp.Symbol) -> Spelling:
    return symbol.spelling if isinstance(symbol, Name) else spell(symbol.name)


class Form(_Printable, sp.Expr):
    is_number = False
    is_commutative = True  # To sympy a form is opaque; the order within it is its own affair.

    def write(self, tex: bool) -> Written:
        raise NotImplementedError

    def scalar(self, *operands: Any) -> Any:
        """The same in plain sympy, if the operands are scalars."""
        return self.func(*operands)

    def doit(self, **hints: Any) -> Any:
        if any(isinstance(part, Name) for part in self.free_symbols):  # A name may stand for a matrix.
            return self
        return self.scalar(*(arg.doit(**hints) for arg in self.args))

    def _eval_evalf(self, precision: int) -> Any:
        value = self.doit()
        return None if value.has(Form) else value._eval_evalf(precision)


class Plus(Form):
    def write(self, tex: bool) -> Written:
        text = show(self.args[0], tex, SUM)
        for term in self.args[1:]:
            text += (
                (" - " if tex else " − ") + show(term.args[0], tex, BIG)
                if isinstance(term, Minus)
                else " + " + show(term, tex, BIG)
            )
        return text, SUM

    def scalar(self, *terms: Any) -> Any:
        return sp.Add(*terms)


class Minus(Form):
    def write(self, tex: bool) -> Written:
        return ("-" if tex else "−") + show(self.args[0], tex, BIG), SUM

    def scalar(self, *operands: Any) -> Any:
        return -operands[0]


class Times(Form):
    """Factors side by side: scalars, and matrices in order."""

    def write(self, tex: bool) -> Written:
        text = ""
        *leading, last = self.args
        # Some last factors mean the same whether or not the reader takes the others into them.
        bare = isinstance(last, Big | Over) or (isinstance(last, Hadamard) and all(map(is_constant, leading)))
        ending, level = _write(last, tex) if bare else (show(last, tex, PRODUCT), PRODUCT)
        for shown in [*(show(factor, tex, PRODUCT) for factor in leading), ending]:
            if text:
                numeric = re.match(r"[0-9½⅓¼]|(\\frac|\{\\text)\{[0-9]", shown)
                text += (r" \cdot " if tex else "·") if numeric else r" \, " if tex else " "
            text += shown
        return text, level

    def scalar(self, *factors: Any) -> Any:
        return sp.Mul(*factors)


class Hadamard(Form):
    def write(self, tex: bool) -> Written:
        factors = (show(factor, tex, POWER if isinstance(factor, Times) else PRODUCT) for factor in self.args)
        return (r" \odot " if tex else " ⊙ ").join(factors), HADAMARD


class Over(Form):
    def write(self, tex: bool) -> Written:
        above, below = self.args
        if tex:
            return rf"\frac{{{show(above, tex)}}}{{{show(below, tex)}}}", PRODUCT
        if above.is_Integer and below.is_Integer and below and above / below in _FRACTIONS:
            return _write(above / below, tex)
        return f"{show(above, tex, PRODUCT)}/{show(below, tex, POWER)}", FRACTION

    def scalar(self, *operands: Any) -> Any:
        return operands[0] / operands[1]


class Power(Form):
    """Element by element."""

    def write(self, tex: bool) -> Written:
        base, exponent = self.args
        if exponent == sp.S.Half:
            return rf"\sqrt{{{show(base, tex)}}}" if tex else "√" + show(base, tex, ATOM), POWER
        if tex:
            return _raised(base, show(exponent, tex), merge=False), POWER
        shown = show(exponent, tex)
        raised = shown.translate(_RAISED) if re.fullmatch(r"−?\d+", shown) else "^" + show(exponent, tex, ATOM)
        return show(base, tex, ATOM) + raised, POWER

    def scalar(self, *operands: Any) -> Any:
        return operands[0] ** operands[1]


class Transposed(Form):
    def write(self, tex: bool) -> Written:
        return _raised(self.args[0], r"\top", merge=True) if tex else show(self.args[0], tex, ATOM) + "ᵀ", POWER


def _raised(base: sp.Basic, exponent: str, merge: bool) -> str:
    """TeX allows one superscript, and a name may have its own."""
    text, subject = show(base, True, ATOM), base.args[0] if isinstance(base, Element) else base
    own = spelling_of(subject).sup.tex if isinstance(subject, sp.Symbol) else ""
    if own and merge and own.endswith(")") and text.endswith(f"^{{{own}}}"):
        return f"{text[:-1]}{exponent}}}"
    return f"({text})^{{{exponent}}}" if own else f"{text}^{{{exponent}}}"


class Call(Form):
    """(function's name, arguments...)"""

    def write(self, tex: bool) -> Written:
        head, *arguments = self.args
        inside, spelling = ", ".join(show(argument, tex) for argument in arguments), spelling_of(head)
        name = spelling.tex.replace(r"\mathrm", r"\operatorname", 1) if tex else spelling.plain
        return name + _bracketed(inside, tex), ATOM


class Applied(Call):
    """(function's name, its key in the table of functions, arguments...)"""

    def write(self, tex: bool) -> Written:
        return Call(self.args[0], *self.args[2:]).write(tex)

    @property
    def free_symbols(self) -> set[sp.Basic]:
        return sp.Tuple(*self.args[2:]).free_symbols

    def scalar(self, *operands: Any) -> Any:
        return FUNCTIONS[operands[1].name].formula(*operands[2:])


class Template(NamedTuple):
    tex: str
    plain: str
    level: int = ATOM
    operands: int = LOGIC
    scalar: Callable[..., Any] | None = None


def _infix(tex: str, plain: str, level: int, scalar: Callable[..., Any]) -> Template:
    return Template(f"{{0}} {tex} {{1}}", f"{{0}} {plain} {{1}}", level, SUM if level == RELATION else RELATION, scalar)


def _inside(low: sp.Expr, x: sp.Expr, high: sp.Expr) -> sp.Basic:
    return sp.And(low < x, x < high)


def _step(high: sp.Expr, low: sp.Expr) -> sp.Expr:
    return sp.Heaviside(high - low)


TEMPLATES = {
    "abs": Template(r"\left|{0}\right|", "|{0}|", scalar=sp.Abs),
    "floor": Template(r"\left\lfloor {0}\right\rfloor", "⌊{0}⌋", scalar=sp.floor),
    "ceil": Template(r"\left\lceil {0}\right\rceil", "⌈{0}⌉", scalar=sp.ceiling),
    "mod": Template(r"{0} \bmod {1}", "{0} mod {1}", RELATION, PRODUCT, sp.Mod),
    "lt": _infix("<", "<", RELATION, sp.Lt),
    "le": _infix(r"\le", "≤", RELATION, sp.Le),
    "gt": _infix(">", ">", RELATION, sp.Gt),
    "ge": _infix(r"\ge", "≥", RELATION, sp.Ge),
    "eq": _infix("=", "=", RELATION, sp.Eq),
    "ne": _infix(r"\ne", "≠", RELATION, sp.Ne),
    "between": Template(r"{0} \le {1} < {2}", "{0} ≤ {1} < {2}", RELATION, SUM),
    "inside": Template("{0} < {1} < {2}", "{0} < {1} < {2}", RELATION, SUM, _inside),
    "and": _infix(r"\land", "∧", LOGIC, sp.And),
    "or": _infix(r"\lor", "∨", LOGIC, sp.Or),
    "not": Template(r"\lnot {0}", "¬{0}", RELATION, ATOM, sp.Not),
    "indicator": Template(
        r"\mathbf{{1}}{{\left[{0}\right]}}", "𝟙[{0}]", scalar=lambda c: sp.Piecewise((1, c), (0, True))
    ),
    "step": Template(r"\mathbf{{1}}_{{1/2}}{{\left[{0} > {1}\right]}}", "𝟙_½[{0} > {1}]", ATOM, SUM, _step),
    "step_down": Template(r"\mathbf{{1}}_{{1/2}}{{\left[{1} < {0}\right]}}", "𝟙_½[{1} < {0}]", ATOM, SUM, _step),
    "norm": Template(r"\left\|{0}\right\|", "‖{0}‖"),
    "ones": Template(r"\mathbf{{1}}", "𝟏"),  # Its operand is its length.
    "onehot": Template(r"\operatorname{{onehot}}({0})", "onehot({0})"),  # e_y, where the user has taken the letter e.
    "steps": Template(r"{0} = {1}, \ldots, {2}", "{0} = {1}, …, {2}", RELATION),
    "slice": Template("{0}{{:}}{1}", "{0}:{1}"),
    "everything": Template("{{:}}", ":"),
    "constant": Template(r"\text{{a constant array of shape }}({0})", "a constant array of shape ({0})"),
    "by": Template(r"{0} \times {1}", "{0} × {1}"),
}


class Operation(Form):
    """(a key of TEMPLATES, operands...)"""

    @staticmethod
    def of(key: str, *operands: Any) -> Operation:
        return Operation(Str(key), *map(sp.sympify, operands))

    @property
    def key(self) -> str:
        return self.args[0].name

    def write(self, tex: bool) -> Written:
        template = TEMPLATES[self.key]
        operands = (show(operand, tex, template.operands) for operand in self.args[1:])
        return (template.tex if tex else template.plain).format(*operands), template.level

    def scalar(self, *operands: Any) -> Any:
        plain = TEMPLATES[self.key].scalar
        return plain(*operands[1:]) if plain else self.func(*operands)


class UnitVector(Form):
    """(position, length)"""

    def write(self, tex: bool) -> Written:
        position = show(self.args[0], tex)
        return f"e_{{{position}}}" if tex else "e" + script("_", position), ATOM


class Element(Form):
    """(array, indices...). The steps of its loops come first; axes of size 1 have no index; the rest stay whole."""

    def write(self, tex: bool) -> Written:
        array, *indices = self.args
        shown = [show(index, tex) for index in indices]
        if not tex:
            return f"{show(array, tex, ATOM)}[{', '.join(shown).replace(' − ', '−').replace(' + ', '+')}]", ATOM
        subscript = ("" if all(re.fullmatch("[a-z]", index) for index in shown) else ",").join(shown)
        if not isinstance(array, Name):
            return f"{show(array, tex, ATOM)}_{{{subscript}}}", ATOM
        if array.bracketed:
            return f"{array.spelling.tex}[{', '.join(shown)}]", ATOM
        return array.spelling._replace(sub=joined(array.spelling.sub, Text(subscript, "index"))).tex, ATOM


class Big(Form):
    """(how, body, ranges, conditions). A range is an index, its extent, and whether the body leaves that unsaid."""

    def write(self, tex: bool) -> Written:
        how, body, ranges, conditions = self.args
        limits = any(unsaid for _, _, unsaid in ranges)
        under = ",".join(show(i, tex) + (f"<{show(n, tex)}" if limits else "") for i, n, _ in ranges)
        wanted = [show(condition, tex) for condition in conditions]
        if not tex:
            under = script("_", f"{under}: {', '.join(wanted)}" if wanted else under)
            return f"{'∑' if how.name == 'sum' else how.name}{under} {show(body, tex, BIG)}", BIG
        if len(wanted) == 1 and len(ranges) == 1:
            under = rf"{under} \,:\, {wanted[0]}"
        elif wanted:
            under = rf"\substack{{{under} \\ " + r" \\ ".join(wanted) + "}"
        head = r"\operatorname*{argmax}" if how.name == "argmax" else "\\" + how.name
        return rf"{head}_{{{under}}} {show(body, tex, BIG)}", BIG


class Cases(Form):
    """(value, condition, value, condition, ..., the value otherwise), element by element."""

    def write(self, tex: bool) -> Written:
        pairs = [(show(v, tex), show(c, tex)) for v, c in zip(self.args[::2], self.args[1::2])]
        last = show(self.args[-1], tex)
        if not tex:
            return "{" + "".join(f"{v} if {c}; " for v, c in pairs) + f"{last} otherwise}}", ATOM
        rows = "".join(rf"{v} & \text{{if }} {c} \\ " for v, c in pairs)
        return rf"\begin{{cases}} {rows}{last} & \text{{otherwise}} \end{{cases}}", BIG

    def scalar(self, *operands: Any) -> Any:
        return sp.Piecewise(*zip(operands[::2], (*operands[1::2], True)))


class Blocks(Form):
    """A matrix, given as rows of numbers or of smaller matrices."""

    def write(self, tex: bool) -> Written:
        rows = [(" & " if tex else ", ").join(show(block, tex) for block in row) for row in self.args]
        return r"\begin{bmatrix} " + r" \\ ".join(rows) + r" \end{bmatrix}" if tex else f"[{'; '.join(rows)}]", ATOM


class Partial(Form):
    """(y, x...): the derivative of y by each x in turn."""

    def write(self, tex: bool) -> Written:
        y, *by = self.args
        counted = [x if by.count(x) == 1 else Power(x, sp.Integer(by.count(x))) for x in dict.fromkeys(by)]
        order = "" if len(by) == 1 else f"^{{{len(by)}}}" if tex else str(len(by)).translate(_RAISED)
        if tex:
            below = r" \, ".join(r"\partial " + show(x, tex, POWER) for x in counted)
            return rf"\frac{{\partial{order} {show(y, tex, ATOM)}}}{{{below}}}", PRODUCT
        return f"∂{order}{show(y, tex, ATOM)}/" + "".join("∂" + show(x, tex, POWER) for x in counted), FRACTION


def is_constant(x: sp.Expr) -> bool:
    return is_constant(x.args[0]) if isinstance(x, Minus) else not isinstance(x, Form) and x.is_number
