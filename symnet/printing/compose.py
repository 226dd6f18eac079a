"""Putting forms together: sums and products stay flat, with signs and constants in front."""

from collections import Counter
from collections.abc import Sequence
from functools import partial, reduce
from itertools import filterfalse

import sympy as sp

from symnet.printing.forms import Big, Cases, Form, Minus, Operation, Over, Plus, Power, Times, Transposed, is_constant


def negated(x: sp.Expr) -> sp.Expr:
    if isinstance(x, Plus) and len(x.args) == 2 and isinstance(x.args[1], Minus):
        return plus(x.args[1].args[0], negated(x.args[0]))
    return x.args[0] if isinstance(x, Minus) else Minus(x)


def number(value: sp.Expr) -> sp.Expr:
    if value.is_Float and abs(value) < 1e6 and float(value).is_integer():
        value = sp.Integer(value)
    return Minus(-value) if not value.is_Add and value.could_extract_minus_sign() else value


def plus(left: sp.Expr, right: sp.Expr) -> sp.Expr:
    # p - y reads better than -y + p, and 1 + Σ x better than Σ x + 1.
    if not isinstance(right, Minus) and (isinstance(left, Minus) or (isinstance(left, Big) and is_constant(right))):
        left, right = right, left
    return Plus(*_parts(Plus, left), *_parts(Plus, right))


def minus(left: sp.Expr, right: sp.Expr) -> sp.Expr:
    return plus(left, right.args[0] if isinstance(right, Minus) else Minus(right))


def product(kind: type[Form], left: sp.Expr, right: sp.Expr) -> sp.Expr:
    """Times, Hadamard or Over, with signs and constant factors brought to the front."""
    negative = isinstance(left, Minus) != isinstance(right, Minus)
    left, right = (x.args[0] if isinstance(x, Minus) else x for x in (left, right))
    if kind is Over:
        result = Over(left, right)
    else:
        sides = [_parts(Times, x) for x in (left, right)]
        constants = [x for side in sides for x in side if is_constant(x) and x != 1]
        rests = [_several(Times, rest) for side in sides if (rest := list(filterfalse(is_constant, side)))]
        factors = [factor for rest in rests for factor in _parts(kind, rest)]
        guards = list(filter(None, map(_guard, factors)))
        factors = [x for x in factors if x not in guards]
        if kind is not Times:  # A power is element by element, so h ⊙ h is h², but W W is not W².
            factors = [Power(x, sp.Integer(n)) if n > 1 else x for x, n in Counter(factors).items()]
        result = _several(Times, constants + (factors if kind is Times else [_several(kind, factors)]))
    return Minus(result) if negative else result


def _guard(x: sp.Expr) -> sp.Expr | None:
    """Beside 𝟙_½[a > b], 𝟙[a ≥ b] says nothing. A loop stores the two apart, so they meet only here."""
    if not isinstance(x, Operation) or x.key not in ("step", "step_down"):
        return None
    high, low = x.args[1:]
    return Operation.of(
        "indicator", Operation.of("ge", high, low) if x.key == "step" else Operation.of("le", low, high)
    )


def _several(kind: type[Form], factors: Sequence[sp.Expr]) -> sp.Expr:
    return kind(*factors) if len(factors) > 1 else factors[0] if factors else sp.S.One


def transposed(x: sp.Expr) -> sp.Expr:
    if isinstance(x, Minus):
        return Minus(transposed(x.args[0]))
    if isinstance(x, Times) and is_constant(x.args[0]):
        return product(Times, x.args[0], transposed(_several(Times, x.args[1:])))
    return x.args[0] if isinstance(x, Transposed) else Transposed(x)


def cases(yes: sp.Expr, condition: sp.Expr, no: sp.Expr) -> sp.Expr:
    return Cases(yes, condition, *_parts(Cases, no))


def chained(key: str, operands: Sequence[sp.Expr]) -> sp.Expr:
    return reduce(partial(Operation.of, key), operands)


def _parts(kind: type[Form], x: sp.Expr) -> tuple[sp.Expr, ...]:
    return x.args if isinstance(x, kind) else (x,)
