"""The scalar functions that are ONNX operators, or a few of them. `formulas` has the others."""

from collections.abc import Callable

from symnet.export.protos import Protos, Value
from symnet.ir.functions.standard import mix

SAME_NAME = "add sub mul div neg abs max min sign floor ceil pow sqrt exp log tanh erf sin cos atan and or not"
OPERATORS = {name: name.capitalize() for name in SAME_NAME.split()}
COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}


class _Bits:
    """Integers with the operators that the hash of random numbers is written in."""

    def __init__(self, protos: Protos, value: Value) -> None:
        self.protos, self.value = protos, value

    def _with(self, op: str, other: _Bits | int) -> _Bits:
        operand = other.value if isinstance(other, _Bits) else self.protos.constant(other)
        return _Bits(self.protos, self.protos.op(op, self.value, operand))

    def __add__(self, other: _Bits | int) -> _Bits:
        return self._with("Add", other)

    def __mul__(self, other: int) -> _Bits:
        return self._with("Mul", other)

    def __and__(self, other: int) -> _Bits:
        return self._with("BitwiseAnd", other)

    def __xor__(self, other: _Bits) -> _Bits:
        return self._with("BitwiseXor", other)

    def __rshift__(self, places: int) -> _Bits:
        return self._with("Div", 2**places)  # BitShift takes no signed type, and these are never negative.


def _unit(protos: Protos, bits: Value) -> Value:
    centred = protos.op("Add", protos.cast((_Bits(protos, bits) >> 8).value, "real"), protos.constant(0.5, "real"))
    return protos.op("Mul", centred, protos.constant(2**-23, "real"))


def _where(protos: Protos, condition: Value, yes: Value, no: Value) -> Value:
    if yes.kind != "bool":
        return protos.op("Where", condition, yes, no, kind=yes.kind)
    return protos.op("Or", protos.op("And", condition, yes), protos.op("And", protos.op("Not", condition), no))


def _divide_integers(protos: Protos, divide: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    """Divisors of 0 and -1 can trap, so they never reach `divide`. Division by 0 gives 0, as in NumPy."""
    by_zero, by_minus_one = (protos.op("Equal", y, protos.constant(value), kind="bool") for value in (0, -1))
    dividend = _where(protos, by_minus_one, protos.op("Neg", x), x)
    divisor = _where(protos, protos.op("Or", by_zero, by_minus_one), protos.constant(1), y)
    return _where(protos, by_zero, protos.constant(0), divide(dividend, divisor))


def _mod(protos: Protos, x: Value, y: Value) -> Value:
    """With the sign of y. ONNX gives a real remainder that of x."""
    if x.kind == "int":
        return _divide_integers(protos, lambda a, b: protos.op("Mod", a, b), x, y)
    rest = protos.op("Mod", x, y, fmod=1)
    opposed = protos.op("Less", protos.op("Mul", rest, protos.op("Sign", y)), protos.constant(0, "real"), kind="bool")
    return _where(protos, opposed, protos.op("Add", rest, y), rest)


COMPOSED: dict[str, Callable[..., Value]] = {
    "ne": lambda protos, x, y: protos.op("Not", protos.op("Equal", x, y, kind="bool")),
    "where": _where,
    "mod": _mod,
    "floordiv": lambda protos, x, y: _divide_integers(protos, protos.floor_divide, x, y),
    "real": lambda protos, x: x,
    "int": lambda protos, x: protos.op("Floor", x),
    "mix": lambda protos, key, number: mix(_Bits(protos, key), _Bits(protos, number)).value,
    "unit": _unit,
}


def applied(protos: Protos, name: str, operands: list[Value]) -> Value:
    if name in ("floor", "ceil", "int") and operands[0].kind == "int":
        return operands[0]
    if name in COMPOSED:
        return COMPOSED[name](protos, *operands)
    if name in COMPARISONS:
        return protos.op(COMPARISONS[name], *operands, kind="bool")
    return protos.op(OPERATORS[name], *operands)
