"""Matrix notation: what may stand beside what. Whatever a reader could take for something else is Unfit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy as sp
from sympy.core.symbol import Str

from symnet.ir import Shape
from symnet.printing import compose, forms
from symnet.printing.forms import Hadamard, Operation, Over, Times
from symnet.printing.indexing import COLUMNS, ROWS, Index, Span, Unfit, is_whole, natural, slots_of, turned
from symnet.printing.symbols import Namespace

MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}
OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
LOGICAL = ("and", "or", "not")


class Term(NamedTuple):
    """A formula, and the directions in which it extends. A scalar has none; it repeats along any that it lacks."""

    form: sp.Expr
    slots: tuple[int, ...] = ()


def lies_turned(index: Index) -> bool:
    return slots_of(index) in ((COLUMNS,), (COLUMNS, ROWS))


def transposed(term: Term) -> Term:
    return Term(compose.transposed(term.form), tuple(1 - slot for slot in term.slots)) if term.slots else term


def vector(column: sp.Expr, span: Span) -> Term:
    if span.slot > COLUMNS:
        raise Unfit
    return Term(column if span.slot == ROWS else compose.transposed(column), (span.slot,))


def unit(position: sp.Expr, span: Any, names: Namespace) -> Term:
    """The one-hot vector."""
    length = sp.S(span.length)
    return vector(
        Operation.of("onehot", position, length) if names.uses("e") else forms.UnitVector(position, length), span
    )


def part(array: sp.Expr, steps: Sequence[sp.Expr], shape: Shape, index: Index) -> Term:
    """Part of an array that has a symbol: an element, a row, a slice or all of it, perhaps transposed."""
    axes = [(entry, size) for entry, size in zip(index, shape) if size != 1]
    fixed = [entry for entry, _ in axes if not isinstance(entry, Span)]
    if slots_of(entry for entry, _ in axes[: len(fixed)]):
        raise Unfit
    while axes and is_whole(*axes[-1]):
        axes.pop()
    subscripts = [*steps, *(_slice(entry, size) if isinstance(entry, Span) else entry for entry, size in axes)]
    term = Term(forms.Element(array, *subscripts) if subscripts else array, slots_of(natural(shape, fixed)))
    if term.slots == slots_of(index):
        return term
    if term.slots == slots_of(turned(index)):
        return transposed(term)
    raise Unfit


def _slice(span: Span, size: Any) -> sp.Expr:
    return (
        Operation.of("everything")
        if is_whole(span, size)
        else Operation.of("slice", span.start, span.start + span.length)
    )


def filled(term: Term, index: Index) -> sp.Expr:
    """The formula, with its repetition made explicit by vectors of ones."""
    missing = [span for span in index if isinstance(span, Span) and span.slot not in term.slots]
    for span in missing if term.form != 0 else ():
        term = multiply(term, vector(Operation.of("ones", span.length), span))
    return term.form


def multiply(a: Term, b: Term) -> Term:
    """Element by element: a multiple, a Hadamard product or an outer product."""
    if (a.slots and not b.slots) or (a.slots, b.slots) == ((COLUMNS,), (ROWS,)):
        a, b = b, a
    if not a.slots or (a.slots, b.slots) == ((ROWS,), (COLUMNS,)):
        return Term(compose.product(Times, a.form, b.form), a.slots + b.slots)
    return Term(compose.product(Hadamard, a.form, b.form), common([a, b]))


def big(how: str, term: Term, ranges: Sequence[tuple], conditions: Sequence[sp.Expr]) -> Term:
    if ranges:
        negative = how == "sum" and isinstance(term.form, forms.Minus)
        body = term.form.args[0] if negative else term.form
        total = forms.Big(Str(how), body, sp.Tuple(*(sp.Tuple(*r) for r in ranges)), sp.Tuple(*conditions))
        return Term(compose.negated(total) if negative else total, term.slots)
    if not conditions:
        return Term(sp.S.Zero) if how == "argmax" else term
    test = compose.chained("and", conditions)
    if how == "sum" and all(condition.args[0] == Str("eq") for condition in conditions):
        return multiply(Term(_indicator(test)), term)
    return Term(compose.cases(term.form, test, sp.S.Zero if how == "sum" else compose.number(-sp.oo)), term.slots)


def apply(function: str, operands: Sequence[Term], index: Index, names: Namespace) -> Term:
    """A scalar function of broadcast operands. A truth value is written as its indicator."""
    if function == "mul":
        return multiply(*operands)
    if function in ("add", "sub") and {x.slots for x in operands} > {(COLUMNS,)} and len(slots_of(index)) == 2:
        operands = [Term(filled(x, index), slots_of(index)) if x.slots == (COLUMNS,) else x for x in operands]
    return Term(_scalar(function, [x.form for x in operands], names), common(operands))


def _scalar(function: str, x: list[sp.Expr], names: Namespace) -> sp.Expr:
    if function in ("add", "sub"):
        return compose.plus(*x) if function == "add" else compose.minus(*x)
    if function == "neg":
        return compose.negated(x[0])
    if function == "div":
        return compose.product(Over, *x)
    if function == "pow":
        return forms.Power(*x)
    if function == "sqrt":
        return forms.Power(x[0], sp.S.Half)
    if function in MIRRORED:
        constant = forms.is_constant(x[0]) or x[0].is_Add  # z > 0 and t = T − 1 read best this way round.
        return _indicator(Operation.of(MIRRORED[function], *x[::-1]) if constant else Operation.of(function, *x))
    if function == "and" and (interval := _interval(*map(_test, x)) or _interval(*map(_test, x[::-1]))):
        return _indicator(interval)
    if function in LOGICAL:
        return _indicator(_denied(_test(x[0])) if function == "not" else Operation.of(function, *map(_test, x)))
    if function in forms.TEMPLATES:
        return Operation.of(function, *x)
    return forms.Applied(names.function(function), Str(function), *x)


def choice(masks: bool, condition: Term, yes: Term, no: Term) -> Term:
    """Cases; but if it `masks`, as it does for an array, a choice of 0 is a product with an indicator."""
    test = _test(condition.form)
    if yes.form == 0:
        test, yes, no = _denied(test), no, yes
        condition = condition._replace(form=_indicator(test))
    if no.form == 0 and (masks or yes.form == 1):
        return multiply(condition, yes)
    return Term(compose.cases(yes.form, test, no.form), common([condition, yes, no]))


def common(operands: Sequence[Term]) -> tuple[int, ...]:
    extents = {tuple(sorted(x.slots)) for x in operands if x.slots}
    if len(extents) > 1:
        raise Unfit
    return extents.pop() if extents else ()


def equal(left: sp.Expr, right: sp.Expr) -> sp.Expr:
    return Operation.of("eq", *((right, left) if forms.is_constant(left) else (left, right)))


def _indicator(test: sp.Expr) -> sp.Expr:
    return Operation.of("indicator", test)


def _test(truth: sp.Expr) -> sp.Expr:
    return truth.args[1] if isinstance(truth, Operation) and truth.key == "indicator" else Operation.of("ne", truth, 0)


def _interval(above: Any, below: Any) -> sp.Expr | None:
    """z > a ∧ z < b is a < z < b."""
    if (above.key, below.key) == ("gt", "lt") and above.args[1] == below.args[1]:
        return Operation.of("inside", above.args[2], *below.args[1:])
    return None


def _denied(test: Any) -> sp.Expr:
    return Operation.of(OPPOSITE[test.key], *test.args[1:]) if test.key in OPPOSITE else Operation.of("not", test)
