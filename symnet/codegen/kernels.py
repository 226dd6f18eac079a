"""A stage, written as the source of a kernel."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import isfinite
from string import ascii_uppercase

import sympy as sp

from symnet.errors import ShapeError
from symnet.ir import Kind, Size
from symnet.ir.shapes import count_elements, find_symbols, normalize_size
from symnet.lower.access import Buffer, Lookup, Ref
from symnet.lower.plan import PARTS, ROWS, Axis, Stage, Statement, Store, Value, written

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
INFIX |= {"and": "&", "or": "|"}
PREFIX = {"neg": "-", "not": "~"}
RENAMED = {"abs": "absolute", "max": "maximum", "min": "minimum", "pow": "power", "int": "to_whole"}
CONVERSIONS = {"real": "real", "int": "whole", "bool": "truth"}
ARRAYS = {(True, False): "Reals", (False, False): "Integers", (True, True): "RealData", (False, True): "IntegerData"}
LONGEST_EXPRESSION = 60
SHORT_EPILOGUE = 6  # Statements. These are written out for each register of a tile; more go in a loop.
LONG_SUM = 2**14  # Terms. A running total of more would lose its third or fourth digit in float32.


def size_text(size: Size, name: Callable[[sp.Symbol], str]) -> str:
    if isinstance(size, int) or size.is_Integer:
        return str(size)
    if size.is_Symbol:
        return name(size)
    if isinstance(size, sp.floor | sp.ceiling):
        top, bottom = size.args[0].as_numer_denom()
        top = top if isinstance(size, sp.floor) else top + bottom - 1
        return f"quotient({size_text(top, name)}, {size_text(bottom, name)})"
    if size.as_numer_denom()[1] != 1:
        return size_text(sp.floor(size, evaluate=False), name)
    if isinstance(size, sp.Mod):
        return size_text(size.args[0] - size.args[1] * sp.floor(size.args[0] / size.args[1]), name)
    if isinstance(size, sp.Abs):
        return size_text(sp.Max(size.args[0], -size.args[0]), name)
    if not (isinstance(size, sp.Add | sp.Mul | sp.Max | sp.Min) or size.is_Pow and size.exp.is_Integer):
        raise ShapeError(f"a size may use sums, products, floor, ceiling, Mod, Abs, Min and Max, but not {size}")
    texts = [size_text(arg, name) for arg in ([size.base] * int(size.exp) if size.is_Pow else size.args)]
    if isinstance(size, sp.Max | sp.Min):
        call = "greatest" if isinstance(size, sp.Max) else "least"
        return "".join(f"{call}({text}, " for text in texts[:-1]) + texts[-1] + ")" * (len(texts) - 1)
    return f"({' + '.join(texts)})" if size.is_Add else "*".join(texts)


class Kernel:
    """`lines` is the body, and `parameters` pairs each parameter's declaration with what the caller passes.

    Addresses and sizes are all parameters, so that stages of one structure have one text, and share a kernel.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.parameters: list[tuple[str, tuple[Buffer, Size] | Size | str]] = []
        self.arrays: dict[tuple[Buffer, bool], list[tuple[Size, str]]] = {}
        self.sizes: dict[Size, str] = {}
        self.lines: list[str] = []
        self.depth = 0
        self.indices: dict[Lookup, str] = {}
        self.texts: dict[Value, str] = {}
        self.uses = Counter(arg for s in stage.statements() for arg in ((s.value,) if isinstance(s, Store) else s.args))
        self.temporaries, self.written = 0, written(stage)
        letters = iter([*"ijklmpqrsuvw", *(f"i{k}_" for k in range(len(stage.domain)))])
        self.axes = {axis.source: "e" if axis.extent is ROWS else next(letters) for axis in stage.loops + stage.sums}
        if stage.split:
            self.parameters += [("thread: int", "thread"), ("threads: int", "threads")]
        if stage.has_checks or any(lookup.bound is not None for ref in stage.refs() for lookup in ref.lookups):
            self.parameters.append(("fault: Pointer", "fault"))
        for s in stage.statements() if stage.prefetches else ():  # An array begins where it is used, not fetched.
            if s.ref and any(fetch.ref.buffer is s.ref.buffer for fetch in stage.prefetches):
                self.element(s.ref, "real")
        self.write_transposition() if stage.transposes else self.write()

    @property
    def kind(self) -> str:
        """What to call it."""
        stage = self.stage
        if stage.summed or stage.transposes:
            return "transpose" if stage.transposes else "reduce" if stage.vector is None else "contract"
        return "copy" if len(stage.inner) == 2 else "map"

    # Loops

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)
        self.depth += text.endswith(":")

    def open(self, axis: Axis, tiled: bool = False) -> None:
        name, how = self.axes[axis.source], [self.size(axis.extent)]
        if axis.by_target:
            index, _, bound = axis.by_target
            how += [*self.element(index.aligned([None] * len(index.strides)), "int"), self.size(bound)]
            how += ["share=(thread, threads)"]
            return self.line(f"for {name} in by_target({', '.join(how)}):")
        if self.is_worth_peeling(axis):
            return self.line(f"for {name} in peeled({axis.extent}):")
        how += [str(axis.tile)] * (axis.tile > 1 and not tiled) + ["vector=True"] * (axis.vector or tiled)
        how += ["padded=True"] * axis.padded + ["share=(thread, threads)"] * axis.split
        self.line(
            f"for {name}_tile in tiles({', '.join(how)}):"
            if axis.tile > 1
            else f"for {name} in loop({', '.join(how)}):"
        )

    def is_worth_peeling(self, axis: Axis) -> bool:
        """In a row that is little more than copied, the masks would cost as much as the work."""
        stage = self.stage
        is_light = not (stage.summed or stage.transposes or stage.is_costly) and len(stage.inner) <= SHORT_EPILOGUE
        has_tail = isinstance(axis.extent, int) and axis.extent > stage.lanes and axis.extent % stage.lanes != 0
        return is_light and has_tail and axis.vector and not axis.split

    def write(self) -> None:
        stage = self.stage
        for axis in (*(axis for axis in stage.sums if axis.tile > 1), *stage.loops):
            if not stage.summed and axis is stage.loops[-1]:
                self.look_up_before(axis)
            self.open(axis)
        if not stage.summed:
            return self.statements(stage.inner)
        # The operand that varies along the innermost tile stays in registers, so that tile should be the smaller.
        tiled = sorted((axis for axis in stage.loops if axis.tile > 1), key=lambda axis: -axis.tile)
        totals = {s: self.temporary() for s in stage.outer if isinstance(s, Value) and s.op in ("sum", "largest")}
        self.write_sums(totals, tiled)
        self.write_epilogue(totals, tiled)

    def look_up_before(self, axis: Axis) -> None:
        """An index that stays the same throughout a loop is read and checked once, unless the loop may be empty."""
        if not (isinstance(axis.extent, int) and axis.extent > 0):
            return
        for ref in self.stage.refs():
            for lookup in ref.lookups:
                is_fixed = lookup.source.strides[axis.source] == 0 and lookup.source.buffer not in self.written
                if is_fixed and lookup not in self.indices:
                    self.line(f"{(name := self.temporary())} = {self.looked_up(lookup)}")
                    self.indices[lookup] = name

    def write_sums(self, totals: dict[Value, str], tiled: list[Axis]) -> None:
        """The summed loops, which keep a running total for each cell of the tile."""
        stage, names = self.stage, [self.axes[axis.source] for axis in tiled]
        cell, depth = ", ".join(names) or "()", self.depth
        vector = next((axis for axis in stage.loops + stage.sums if axis.vector), None)
        # A tile has no registers to spare for wider totals.
        wide = [s for s in totals if s.op == "sum" and s.kind == "real" and not tiled and _is_long(stage.sums)]
        for value, total in totals.items():
            how = ["double" if value in wide else CONVERSIONS[value.kind], *(f"{name}_tile" for name in names)]
            how += ["lanes=True"] * (vector is not None) + ["masked=True"] * (vector in stage.sums)
            self.line(f"{total} = {value.op.title()}({', '.join(how)})")
        self.prefetch(tiled, each_turn=False)
        for axis in stage.sums:
            name = self.axes[axis.source]
            self.line(f"for {name} in cells({name}_tile):") if axis.tile > 1 else self.open(axis)
        self.prefetch(tiled, each_turn=True)
        for name in names:
            self.line(f"for {name} in unrolled({name}_tile):")
        self.statements(stage.inner)
        for value, total in totals.items():
            term = self.texts[value.args[0]]
            result = f"{total}.across_lanes(({cell}))" if self.sums_across_lanes else f"{total}[{cell}]"
            if value in wide:
                term, result = f"double({_bare(term)})", f"real({result})"
            self.accumulate(f"{total}[{cell}]", "add" if value.op == "sum" else "max", term)
            self.texts[value] = result
        self.depth = depth

    def write_epilogue(self, totals: dict[Value, str], tiled: list[Axis]) -> None:
        """The outer statements, for each cell of the tile: written out if they are short, and else as a loop."""
        stage = self.stage
        written_out = len(stage.outer) <= SHORT_EPILOGUE and not self.sums_across_lanes and not stage.is_costly
        if tiled and not written_out:
            for total in totals.values():
                self.line(f"{total}.spill()")
        for axis in tiled:
            name = self.axes[axis.source]
            self.line(f"for {name} in {'fresh' if written_out or axis.padded else 'cells'}({name}_tile):")
        self.statements([s for s in stage.outer if s not in totals])

    @property
    def sums_across_lanes(self) -> bool:
        return any(axis.vector and axis.source in self.stage.summed for axis in self.stage.loops + self.stage.sums)

    def prefetch(self, tiled: list[Axis], each_turn: bool) -> None:
        depth, names = self.depth, self.axes
        wanted = [fetch for fetch in self.stage.prefetches if fetch.each_turn == each_turn]
        if each_turn:
            self.axes = names | {axis.source: f"{names[axis.source]}_tile.first" for axis in tiled}
        elif wanted:
            for axis in tiled:
                self.line(f"for {names[axis.source]} in unrolled({names[axis.source]}_tile):")
        for fetch in wanted:
            array, index = self.element(fetch.ref, "real")
            self.line(f"{array}.prefetch({index}{', to_write=True' * fetch.to_write})")
        self.depth, self.axes = depth, names

    def write_transposition(self) -> None:
        source, store = self.stage.inner
        assert isinstance(source, Value) and source.ref is not None and store.ref is not None
        for axis in self.stage.loops:
            self.open(axis, tiled=axis.tile > 1)
        square = sorted(self.stage.loops[-2:], key=lambda axis: store.ref.strides[axis.source] == 1)  # type: ignore
        i, j = (self.axes[axis.source] for axis in square)
        kind: Kind = "real" if source.kind == "real" else "int"
        (target, index), read = self.element(store.ref, kind), self.load(source.ref, kind)
        self.line(f"transpose({i}_tile, {j}_tile, lambda {i}, {j}: {read}, {target}, lambda {i}, {j}: {index})")

    # Statements

    def statements(self, statements: Sequence[Statement]) -> None:
        loads: dict[Hashable, list[Value]] = defaultdict(list)
        for s in statements:
            if isinstance(s, Value) and s.ref is not None and s.ref.buffer not in self.written:
                loads[s.ref, s.kind].append(s)
        for s in statements:
            if isinstance(s, Store):
                self.accumulate("{}[{}]".format(*self.element(s.ref, s.value.kind)), s.combine, self.texts[s.value])
                continue
            if s in self.texts:
                continue
            same = loads.get((s.ref, s.kind), [s])  # Read once: then a function and its slope share their work.
            text = self.load(s.ref, s.kind) if s.ref is not None else self.application(s)
            overwritten = s.ref is not None and s.ref.buffer in self.written  # It must be read now, not where used.
            alone = sum(map(self.uses.__getitem__, same)) == 1 and len(text) < LONGEST_EXPRESSION and not overwritten
            if not alone and not _is_literal(s):
                self.line(f"{(name := self.temporary())} = {_bare(text)}")
                text = name
            self.texts |= dict.fromkeys(same, text)

    def accumulate(self, target: str, combine: str | None, text: str) -> None:
        text = f"vector_math.maximum({target}, {_bare(text)})" if combine == "max" else _bare(text)
        self.line(f"{target} {'+=' if combine == 'add' else '='} {text}")

    def application(self, value: Value) -> str:
        texts = [self.texts[arg] for arg in value.args]
        typed = [f"{CONVERSIONS[a.kind]}({t})" if _is_literal(a) else t for a, t in zip(value.args, texts)]
        if value.op == "check":
            return f"check_overflow({', '.join(map(_bare, typed))}, fault)"
        if value.op in INFIX:
            left = typed[0] if all(map(_is_literal, value.args)) else texts[0]
            return f"({left} {INFIX[value.op]} {texts[1]})"
        if value.op in PREFIX:
            return f"({PREFIX[value.op]}{typed[0]})"
        name = {"where": "where", "convert": CONVERSIONS[value.kind]}.get(value.op)
        return f"{name or 'vector_math.' + RENAMED.get(value.op, value.op)}({', '.join(map(_bare, typed))})"

    def temporary(self) -> str:
        self.temporaries += 1
        return f"t{self.temporaries}"

    # Accesses

    def load(self, ref: Ref, kind: Kind) -> str:
        if ref.buffer.home == "literal":
            number = ref.buffer.number
            return repr(number) if isfinite(number) else f'float("{number}")'
        if ref.buffer.home == "position":
            return f"position({self.index(ref, self.size(ref.offset, whole=True))})"
        text = "{}[{}]".format(*self.element(ref, kind))
        return f"truth({text})" if kind == "bool" else text

    def element(self, ref: Ref, kind: Kind) -> tuple[str, str]:
        """The array and the index. Accesses a fixed distance apart share one parameter."""
        known = self.arrays.setdefault((ref.buffer, kind == "real"), [])
        for start, name in known:
            if isinstance(distance := normalize_size(ref.offset - start), int):
                return name, self.index(ref, str(distance))
        number = sum(map(len, self.arrays.values()))
        known.append((ref.offset, name := ascii_uppercase[number] if number < 26 else f"A{number}"))
        self.parameters.append((f"{name}: {ARRAYS[kind == 'real', ref.buffer.exact]}", (ref.buffer, ref.offset)))
        return name, self.index(ref, "0")

    def index(self, ref: Ref, start: str) -> str:
        terms = [(name, ref.strides[k]) for k, name in self.axes.items()]
        terms += [(self.indices.get(lookup) or self.looked_up(lookup), lookup.stride) for lookup in ref.lookups]
        return _total([*(t if s == 1 else f"{self.size(s, whole=True)}*{t}" for t, s in terms if s != 0), start])

    def looked_up(self, lookup: Lookup) -> str:
        text = self.load(lookup.source, "int")
        text = f"whole({text})" if lookup.source.buffer.home == "literal" else text
        return f"as_index({text})" if lookup.bound is None else f"checked({text}, {self.size(lookup.bound)}, fault)"

    def size(self, size: Size, whole: bool = False) -> str:
        """A size in terms of parameters: one for each of its symbols, or one for the `whole` of it."""
        if isinstance(size, int):
            return str(size)
        for part in [size] if whole else find_symbols([size]):
            if part not in self.sizes:
                self.sizes[part] = "rows" if part is ROWS else f"n{len(self.sizes)}"
                self.parameters.append((f"{self.sizes[part]}: int", part))
        return self.sizes[size] if whole else size_text(size, self.sizes.__getitem__)


def _is_long(sums: Sequence[Axis]) -> bool:
    """Whether they may have very many terms. A block's rows and a step's parts are always few."""
    terms = count_elements(axis.extent for axis in sums if axis.extent not in (ROWS, PARTS))
    return not isinstance(terms, int) or terms > LONG_SUM


def _is_literal(value: Value) -> bool:
    return value.ref is not None and value.ref.buffer.home == "literal"


def _total(terms: Iterable[str]) -> str:
    return re.sub(r"\+ -(\d+)$", r"- \1", " + ".join(term for term in terms if term != "0")) or "0"


def _bare(text: str) -> str:
    """Without its outer parentheses. An expression that begins with one is always enclosed by it."""
    return text[1:-1] if text.startswith("(") else text
