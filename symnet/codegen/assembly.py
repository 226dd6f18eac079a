"""LLVM's assembly language, written as text: a module, its functions, and their control flow."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any

_CURRENT: ContextVar[Function] = ContextVar("function")


def current() -> Function:
    """The function that is being written."""
    return _CURRENT.get()


@dataclass
class Module:
    real: str  # The type of a real number: "float" or "double".
    whole: str  # The type of an integer, which is as wide.
    lanes: int
    features: frozenset[str]  # The CPU's.
    definitions: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def define(self, name: str, parameters: list[str], attributes: str, linkage: str = "internal") -> Iterator[None]:
        function = Function(self)
        token = _CURRENT.set(function)
        try:
            yield
        finally:
            _CURRENT.reset(token)
        head = f"define {linkage} void @{name}({', '.join(parameters)}) nounwind {attributes} {{"
        self.definitions[name] = "\n".join([head, "entry:", *function.slots, *function.lines, "ret void", "}"])

    def __str__(self) -> str:
        return "\n".join([*self.definitions.values(), '!0 = !{!"branch_weights", i32 1, i32 1000}'])


class Function:
    """A list of instructions. One that is repeated where its first result still holds is written only once."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lanes = module.lanes  # Of its vectors. LLVM splits one that is wider than a register.
        self.lines: list[str] = []
        self.slots: list[str] = []
        self.block = "entry"
        self.results: ChainMap[str, str] = ChainMap()  # A map for each nested block: only enclosing ones dominate.
        self.loads: dict[str, str] = {}
        self.numbers = count()
        self.mask: Any = None  # The lanes that hold elements, here; None if all do.
        self.tail: int | None = None  # How many those are, if they are neither all nor none, and that is known.

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self.numbers)}"

    def compute(self, instruction: str) -> str:
        """An instruction with no side effect."""
        register = self.results.get(instruction)
        if register is None:
            register = self.results[instruction] = self.assign(instruction)
        return register

    def load(self, instruction: str) -> str:
        if instruction not in self.loads:
            self.loads[instruction] = self.assign(instruction)
        return self.loads[instruction]

    def store(self, instruction: str) -> None:
        self.loads.clear()
        self.lines.append(instruction)

    def assign(self, instruction: str) -> str:
        register = self.name("%v")
        self.lines.append(f"{register} = {instruction}")
        return register

    def slot(self, type_: str) -> str:
        """Room on the stack. LLVM turns it into a register, unless it is indexed at run time."""
        register = self.name("%slot")
        self.slots.append(f"{register} = alloca {type_}, align 64")
        return register

    def call(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        """The text of a call to one of LLVM's intrinsics, each argument a type and a value."""
        self.module.definitions[name] = f"declare {result} @{name}({', '.join(type_ for type_, _ in arguments)})"
        return f"call {result} @{name}({', '.join(map(' '.join, arguments))})"

    def begin(self, block: str, jump: str) -> None:
        self.lines += [jump, f"{block}:"]
        self.block = block
        self.loads.clear()

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.results = self.results.new_child()
        yield
        self.results = self.results.parents

    @contextmanager
    def branch(self, condition: str, rare: bool = False) -> Iterator[None]:
        taken, after = self.name("then"), self.name("after")
        self.begin(taken, f"br i1 {condition}, label %{taken}, label %{after}{', !prof !0' if rare else ''}")
        with self.nested():
            yield
        self.begin(after, f"br label %{after}")

    @contextmanager
    def loop(self, start: str, stop: str, step: int) -> Iterator[str]:
        body, after, counter, following = (self.name(prefix) for prefix in ("loop", "after", "%i", "%next"))
        before, enter = self.block, self.compute(f"icmp slt i64 {start}, {stop}")
        self.begin(body, f"br i1 {enter}, label %{body}, label %{after}")
        position = len(self.lines)
        with self.nested():
            yield counter
        self.lines.insert(position, f"{counter} = phi i64 [{start}, %{before}], [{following}, %{self.block}]")
        self.lines.append(f"{following} = add nsw i64 {counter}, {step}")
        again = self.assign(f"icmp slt i64 {following}, {stop}")
        self.begin(after, f"br i1 {again}, label %{body}, label %{after}")
