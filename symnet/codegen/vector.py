"""Registers. Arithmetic on one writes an instruction; a scalar that meets a vector is copied to every lane."""

import struct
from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any

import numpy as np

from symnet.codegen.assembly import current

BITS = {"i1": 1, "i32": 32, "i64": 64, "float": 32, "double": 64}
type Value = Any  # A Vec, or a Python number, which takes the type of the Vec that it meets.


class Vec:
    """`lanes` values of an LLVM type, or a scalar if `lanes` is 0. `number` is its value, if it is a constant."""

    __slots__ = ("name", "element", "lanes", "number")

    def __init__(self, name: str, element: str, lanes: int = 0, number: float | None = None) -> None:
        self.name, self.element, self.lanes, self.number = name, element, lanes, number

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def suffix(self) -> str:
        """Its type, as the names of LLVM's intrinsics spell it."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{'f' if self.is_real else 'i'}{self.bits}"

    @property
    def bits(self) -> int:
        return BITS[self.element]

    @property
    def is_real(self) -> bool:
        return self.element in ("float", "double")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no value while the kernel is being written")

    def like(self, instruction: str, element: str | None = None) -> Vec:
        """The result of an instruction that has as many lanes."""
        return Vec(current().compute(instruction), element or self.element, self.lanes)

    def spread(self, lanes: int) -> Vec:
        if self.lanes == lanes:
            return self
        if self.number is not None:
            return constant(self.number, self.element, lanes)
        first = current().compute(f"insertelement <1 x {self.element}> poison, {self}, i32 0")
        return Vec(first, self.element, 1).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Vec | None = None) -> Vec:
        """Lanes picked from this vector followed by the other."""
        instruction = f"shufflevector {self}, {other if other is not None else self}, {numbers(picks, 'i32')}"
        return Vec(current().compute(instruction), self.element, len(picks))

    def lane(self, k: int) -> Vec:
        return Vec(current().compute(f"extractelement {self}, i32 {k}"), self.element)

    def _binary(self, for_reals: str, for_integers: str, other: Value, swap: bool = False) -> Vec:
        if not isinstance(other, Vec | int | float):
            return NotImplemented
        a, b = alike(other, self) if swap else alike(self, other)
        # "contract" allows a fused multiply-add and nothing else: NaN, infinity and the order of sums are kept.
        operation = f"{for_reals} contract" if a.is_real else for_integers
        return a.like(f"{operation} {a}, {b.name}")

    def _compare(self, for_reals: str, for_integers: str, other: Value) -> Vec:
        a, b = alike(self, other)
        return a.like(f"fcmp {for_reals} {a}, {b.name}" if a.is_real else f"icmp {for_integers} {a}, {b.name}", "i1")

    __add__ = __radd__ = partialmethod(_binary, "fadd", "add")
    __mul__ = __rmul__ = partialmethod(_binary, "fmul", "mul")
    __sub__ = partialmethod(_binary, "fsub", "sub")
    __rsub__ = partialmethod(_binary, "fsub", "sub", swap=True)
    __truediv__ = partialmethod(_binary, "fdiv", "sdiv")  # Of integers, it rounds towards zero.
    __rtruediv__ = partialmethod(_binary, "fdiv", "sdiv", swap=True)
    __and__ = __rand__ = partialmethod(_binary, "", "and")
    __or__ = __ror__ = partialmethod(_binary, "", "or")
    __xor__ = __rxor__ = partialmethod(_binary, "", "xor")
    __lshift__ = partialmethod(_binary, "", "shl")
    __rshift__ = partialmethod(_binary, "", "ashr")
    __lt__ = partialmethod(_compare, "olt", "slt")
    __le__ = partialmethod(_compare, "ole", "sle")
    __gt__ = partialmethod(_compare, "ogt", "sgt")
    __ge__ = partialmethod(_compare, "oge", "sge")
    __eq__ = partialmethod(_compare, "oeq", "eq")  # type: ignore[assignment]
    __ne__ = partialmethod(_compare, "une", "ne")  # type: ignore[assignment]

    def __neg__(self) -> Vec:
        return self.like(f"fneg {self}") if self.is_real else 0 - self

    def __invert__(self) -> Vec:
        return self ^ -1

    def to(self, element: str) -> Vec:
        """The same number in another type. A real that becomes an integer is cut towards zero, and must fit."""
        result = Vec("", element, self.lanes)
        if element == self.element:
            return self
        if element == "i1":
            return self != 0
        if self.is_real and not result.is_real:
            return self.like(f"freeze {self.like(f'fptosi {self} to {result.type}', element)}", element)
        if result.is_real and not self.is_real:
            operation = "uitofp" if self.bits == 1 else "sitofp"
        elif result.bits < self.bits:
            operation = "fptrunc" if self.is_real else "trunc"
        else:
            operation = "fpext" if self.is_real else "zext" if self.bits == 1 else "sext"
        return self.like(f"{operation} {self} to {result.type}", element)

    def reinterpreted(self) -> Vec:
        """A real's bits as an integer, or an integer's as a real."""
        element = {"float": "i32", "double": "i64", "i32": "float", "i64": "double"}[self.element]
        return self.like(f"bitcast {self} to {Vec('', element, self.lanes).type}", element)

    def any(self) -> Vec:
        if not self.lanes:
            return self
        bits = current().compute(f"bitcast {self} to i{self.lanes}")
        return Vec(current().compute(f"icmp ne i{self.lanes} {bits}, 0"), "i1")


class Variable:
    """A register that may be assigned again, in a loop or a branch."""

    def __init__(self, first: Vec) -> None:
        self.first, self.slot = first, current().slot(first.type)
        self.set(first)

    def get(self) -> Vec:
        return Vec(current().assign(f"load {self.first.type}, ptr {self.slot}"), self.first.element, self.first.lanes)

    def set(self, value: Value) -> None:
        current().lines.append(f"store {alike(value, self.first)[0]}, ptr {self.slot}")


def _literal(number: float, element: str) -> str:
    if element == "i1":
        return "true" if number else "false"
    if element.startswith("i"):
        half = 1 << BITS[element] - 1
        return str((int(number) + half) % (2 * half) - half)
    with np.errstate(over="ignore"):
        rounded = np.float32(number) if element == "float" else number
    return f"0x{struct.pack('>d', rounded).hex()}"  # In hexadecimal, a constant keeps every bit.


def constant(number: float, element: str, lanes: int = 0) -> Vec:
    text = _literal(number, element)
    return Vec(f"splat ({element} {text})" if lanes else text, element, lanes, number)


def numbers(values: Sequence[float], element: str) -> Vec:
    """A constant that differs from lane to lane."""
    return Vec(f"<{', '.join(f'{element} {_literal(v, element)}' for v in values)}>", element, len(values))


def alike(*values: Value, lanes: int = 0) -> list[Vec]:
    """Registers of one type. At least one value is a Vec already, and all that are have one element type."""
    registers = [value for value in values if isinstance(value, Vec)]
    element, lanes = registers[0].element, max(lanes, *(register.lanes for register in registers))
    return [v.spread(lanes) if isinstance(v, Vec) else constant(v, element, lanes) for v in values]


def real(x: Value) -> Vec:
    return x.to(current().module.real) if isinstance(x, Vec) else constant(x, current().module.real)


def double(x: Value) -> Vec:
    return x.to("double") if isinstance(x, Vec) else constant(x, "double")


def whole(x: Value) -> Vec:
    return x.to(current().module.whole) if isinstance(x, Vec) else constant(x, current().module.whole)


def truth(x: Value) -> Vec:
    return x.to("i1") if isinstance(x, Vec) else constant(x, "i1")


def where(condition: Vec, yes: Value, no: Value) -> Vec:
    yes, no = alike(yes, no, lanes=condition.lanes)
    return yes.like(f"select {condition}, {yes}, {no}")


def intrinsic(name: str, *operands: Value) -> Vec:
    """One of LLVM's element-by-element operations, such as "sqrt", "fabs", "floor", "copysign" or "smax"."""
    registers = alike(*operands)
    first = registers[0]
    return first.like(current().call(first.type, f"llvm.{name}.{first.suffix}", *((r.type, r.name) for r in registers)))


def fma(a: Value, b: Value, c: Value) -> Vec:
    """a * b + c, rounded once where the CPU can, and twice where it cannot."""
    return intrinsic("fmuladd", a, b, c)


def rarely(condition: Vec, exception: Callable[[], Vec], usual: Vec) -> Vec:
    """where(condition, exception(), usual), at the cost of one test when no lane needs the exception."""
    result = Variable(usual)
    with current().branch(condition.any().name, rare=True):
        result.set(where(condition, exception(), usual))
    return result.get()
