"""What lowering produces: stages, loops and barriers over planned memory. It knows nothing of numba."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy as sp

from symnet.ir import FUNCTIONS, Kind, Node, Shape, Size
from symnet.lower.access import Buffer, Lookup, Ref


def variable(name: str) -> sp.Symbol:
    """A size that is known only when the kernels run."""
    return sp.Dummy(name, integer=True)


ROWS = variable("rows")  # The examples in this block.
FIRST = variable("first")  # The block's first example, counted from the start of the step.
PART, PARTS = variable("part"), variable("parts")  # A step's rows are cut into parts, each with sums of its own.
PART_WORDS = variable("part_words")  # From one part's sums to the next one's.
SLOT = variable("slot")  # The steps that this call has taken so far.


class Target(NamedTuple):
    """The CPU, for one floating-point type."""

    lanes: int
    registers: int
    word: int  # Bytes.

    @property
    def has_few_registers(self) -> bool:
        return self.registers < 32


@dataclass(frozen=True, eq=False)
class Batch:
    """A group of inputs with equally many rows. A step takes `count` of them, beginning at `start`."""

    inputs: tuple[Node, ...]
    ragged: tuple[sp.Symbol, ...]  # The sizes that vary by row.
    by_row: bool  # Rows are taken one by one, with vectors along their own axes. Ragged ones always are.
    ordered: bool  # The rows are taken through a list of row numbers.
    start: sp.Symbol = field(default_factory=lambda: variable("start"))
    count: sp.Symbol = field(default_factory=lambda: variable("count"))


@dataclass(eq=False)
class Value:
    """A statement that computes a value: "load", a scalar function's name, or "sum" or "largest" over summed axes."""

    op: str
    kind: Kind
    args: tuple[Value, ...] = ()
    ref: Ref | None = None

    @property
    def is_costly(self) -> bool:
        return self.op in FUNCTIONS and FUNCTIONS[self.op].is_costly


@dataclass(eq=False)
class Store:
    """A statement that writes a value: as it is, or combined with the old one by "add" or "max"."""

    ref: Ref
    value: Value
    combine: str | None = None
    clashing: frozenset[int] = frozenset()  # Axes along which two iterations may write one address.


type Statement = Value | Store


class Axis(NamedTuple):
    """One loop of a stage's schedule. Accesses step along it by their stride for axis `source` of the domain."""

    source: int
    extent: Size
    tile: int = 1  # Iterations that are held in registers together, or that make one piece of a sum.
    vector: bool = False
    padded: bool = False  # Spare lanes may be read and written, so it needs no mask.
    split: bool = False  # Threads share it.
    by_target: Lookup | None = None  # Of a scatter: each thread takes the iterations whose index is in its range.


class Prefetch(NamedTuple):
    ref: Ref
    each_turn: bool  # In each turn of the sum, for a tile's first row; or else before the sum, for the whole tile.
    to_write: bool


@dataclass(eq=False)
class Stage:
    """One loop nest, and one kernel:

    for kept axes:
        for summed axes:
            inner statements, which feed the reductions
        outer statements, which read them
    """

    domain: Shape  # The last axis is the example in a block, of extent ROWS or 1.
    summed: tuple[int, ...] = ()
    inner: list[Statement] = field(default_factory=list)
    outer: list[Statement] = field(default_factory=list)
    notes: list[Node] = field(default_factory=list)  # The user's formulas that it computes.
    vector: int | None = None  # For a contraction, the axis that its operands were laid out for.
    in_pieces: bool = False  # A contraction that goes through all its tiles for each piece of its sum, adding up.
    # The schedule:
    loops: tuple[Axis, ...] = ()
    sums: tuple[Axis, ...] = ()
    lanes: int = 1
    prefetches: tuple[Prefetch, ...] = ()
    transposes: bool = False  # A copy, in squares that are turned in registers: the last two loops.
    narrow: Stage | None = None  # The same, scheduled for a block that fills one vector at most.
    cycles: float = 0  # An estimate, with nominal values for symbolic sizes.

    def statements(self) -> list[Statement]:
        return self.inner + self.outer

    def stores(self) -> list[Store]:
        return [s for s in self.statements() if isinstance(s, Store)]

    @property
    def is_costly(self) -> bool:
        """Whether it computes exponentials, or the like."""
        return any(isinstance(s, Value) and s.is_costly for s in self.statements())

    @property
    def has_checks(self) -> bool:
        return any(isinstance(s, Value) and s.op == "check" for s in self.statements())

    def refs(self) -> list[Ref]:
        return [part for s in self.statements() if s.ref for part in s.ref.parts()]

    @property
    def split(self) -> bool:
        return any(axis.split for axis in self.loops)


@dataclass(eq=False)
class Repeat:
    """A scan."""

    counter: sp.Symbol
    length: Size
    reverse: bool
    body: list[Step]


@dataclass(eq=False)
class Blocks:
    """Each thread takes its rows through the body, `block` at a time: one example to a lane, or else one by one."""

    batch: Batch
    block: int
    granule: int  # Threads share the rows in multiples of this.
    per_row: tuple[sp.Symbol, ...]  # Sizes and offsets that are read from a table for each row.
    body: list[Step]


class Barrier:
    """Threads wait for each other."""


type Step = Stage | Repeat | Blocks | Barrier


def stages(steps: Sequence[Step]) -> Iterator[Stage]:
    for step in steps:
        if isinstance(step, Stage):
            yield step
        elif not isinstance(step, Barrier):
            yield from stages(step.body)


def written(step: Step) -> dict[Buffer, None]:
    """An ordered set."""
    return {store.ref.buffer: None for stage in stages([step]) for store in stage.stores()}


def touched(step: Step) -> dict[Buffer, None]:
    return {ref.buffer: None for stage in stages([step]) for ref in stage.refs()}


@dataclass
class Arena:
    """A workspace: the buffers of fixed size, and then those whose offsets the runtime works out."""

    fixed: int = 0
    variable: list[tuple[sp.Symbol, Size]] = field(default_factory=list)  # An offset, and the words there.


@dataclass
class Plan:
    """One step of a program."""

    steps: list[Step]
    batches: tuple[Batch, ...]
    settings: list[Node]  # The columns of the table that has a row for each step.
    arenas: dict[str, Arena]
    ragged_starts: dict[Node, sp.Symbol]  # Where a row begins, in each input or output whose rows differ in size.
    limits: list[tuple[Node, Size, Size]]  # See `regions.limits`.
