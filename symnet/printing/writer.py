"""One value as a formula: in matrix notation where that fits, and with as few indices as will do where not."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import sympy as sp

from symnet.ir import Loop, Node, Size
from symnet.printing import compose, forms, indexing, terms
from symnet.printing.forms import Operation
from symnet.printing.indexing import COLUMNS, ROWS, Entry, Index, Span, Unfit, natural, slots_of
from symnet.printing.symbols import AXIS_LETTERS, STEP_LETTERS, Namespace, Symbol
from symnet.printing.terms import Term
from symnet.printing.textbook import is_map, is_number

LARGEST_LITERAL = 12  # Elements of a constant array that are written out.
LETTERED = {"π": (sp.pi,), "e": (sp.E, sp.exp)}  # Constants that become decimals if the user has taken their letter.


class Scope(NamedTuple):
    steps: Mapping[Loop, sp.Expr]  # The step that each loop is at.
    extents: Mapping[sp.Symbol, Size]  # The indices in use, and how far each runs.
    matrices: bool = True  # False in a line that is all index notation.

    def at(self, loop: Loop, step: sp.Expr) -> Scope:
        return self._replace(steps={**self.steps, loop: step})


class Writer:
    """Each method that is named after an op writes a part of its value: (node, index, scope) -> Term."""

    def __init__(self, names: Namespace, symbols: Mapping[Node, Symbol], states: Mapping[tuple[Loop, int], Symbol]):
        self.names, self.symbols, self.states = names, symbols, states
        self.functions: dict[str, None] = {}  # The scalar functions that have appeared, in order.
        self._evident: set[sp.Basic] = set()  # Indices that run along a whole axis, so that their limits go unsaid.
        self._steps: set[sp.Basic] = set()  # Indices that count a loop's steps.
        self._nests = {tuple(loop.length for loop in symbol.loops) for symbol in [*symbols.values(), *states.values()]}

    def equation(self, symbol: Symbol, node: Node, scope: Scope, opened: bool = True) -> tuple[sp.Expr, sp.Expr]:
        """Both sides of symbol = node. Unless `opened`, a node that has a symbol is written as that."""
        sizes = [size for size in node.shape if size != 1]
        fixed: list[sp.Expr] = []
        while True:
            index = natural(node.shape, fixed)
            try:
                right = terms.filled((self.open if opened else self.write)(node, index, scope), index)
                return self.refer(symbol, node, index, scope).form, right
            except Unfit:
                scope = self.bind(scope, sizes[len(fixed)], fixed)._replace(matrices=len(fixed) < len(sizes))

    def enter(self, loops: Sequence[Loop]) -> Scope:
        scope = Scope({}, {})
        for loop in loops:
            step = self.names.index(STEP_LETTERS, scope.extents)
            self._steps.add(step)
            scope = scope.at(loop, step)._replace(extents={**scope.extents, step: loop.length})
        return scope

    def bind(self, scope: Scope, extent: Size, indices: list[sp.Expr]) -> Scope:
        """Add a new index to the scope, and to `indices`."""
        depth = sum(index in self._steps for index in scope.extents)
        timed = any(nest[depth : depth + 1] == (extent,) for nest in self._nests)  # Only the choice of letter.
        index = self.names.index(STEP_LETTERS if timed else AXIS_LETTERS, scope.extents)
        self._steps.update([index] if timed else [])
        self._evident.discard(index)
        indices.append(index)
        return scope._replace(extents={**scope.extents, index: extent})

    def write(self, node: Node, index: Index, scope: Scope) -> Term:
        if node in self.symbols:
            return self.refer(self.symbols[node], node, index, scope)
        return self.open(node, index, scope)

    def open(self, node: Node, index: Index, scope: Scope) -> Term:
        return getattr(self, node.legacy_op)(node, index, scope)

    def form(self, node: Node, index: Index, scope: Scope) -> sp.Expr:
        return terms.filled(self.write(node, index, scope), index)

    def refer(self, symbol: Symbol, node: Node, index: Index, scope: Scope) -> Term:
        # Outside a loop, a value of its body appears only if rewriting has found it to be the same at every step.
        steps = [scope.steps.get(loop, sp.S.Zero) for loop in symbol.loops]
        self._evident.update(e for e, size in zip(index, node.shape) if scope.extents.get(e) == size)
        return terms.part(symbol.name, steps, node.shape, index)

    def over(
        self, how: str, extents: Sequence[Size], scope: Scope, body: Callable[[list, Scope], tuple[Term, list]]
    ) -> Term:
        """A sum or maximum. `body` takes an entry for each extent, and gives a term and the conditions on it."""
        entries: list[sp.Expr] = []
        for extent in extents:
            if extent == 1:
                entries.append(sp.S.Zero)
            else:
                scope = self.bind(scope, extent, entries)
        term, conditions = body(entries, scope)
        ranges = [(i, n, i not in self._evident) for i, n in zip(entries, extents) if n != 1]
        return terms.big(how, term, ranges, conditions)

    # Values without operands

    def const(self, node: Node, index: Index, scope: Scope) -> Term:
        clashes = any(
            node.legacy_attr.has(*constants) and self.names.uses(letter) for letter, constants in LETTERED.items()
        )
        return Term(compose.number(node.legacy_attr.evalf() if clashes else node.legacy_attr))

    def size(self, node: Node, index: Index, scope: Scope) -> Term:
        return Term(node.legacy_attr)

    def iota(self, node: Node, index: Index, scope: Scope) -> Term:
        if slots_of(index):
            raise Unfit
        return Term(index[0])

    def array(self, node: Node, index: Index, scope: Scope) -> Term:
        values = node.op.values
        if values.size > LARGEST_LITERAL or values.ndim > 2 or not values.size:
            sizes = [sp.Integer(size) for size in values.shape]
            return Term(Operation.of("constant", compose.chained("by", sizes)), slots_of(index))
        rows = np.atleast_2d(values + 0).tolist()
        blocks = forms.Blocks(*(sp.Tuple(*(compose.number(sp.S(x)) for x in row)) for row in rows))
        return Term(blocks if values.ndim == 2 else compose.transposed(blocks), slots_of(index))

    def uniform(self, node: Node, index: Index, scope: Scope) -> Term:
        return Term(forms.Call(self.names.function("uniform"), sp.S.Zero, sp.S.One), slots_of(index))

    # Scalar functions

    def named(self, node: Node, index: Index, scope: Scope) -> Term:
        return self.write(node.args[0], index, scope)

    def map(self, node: Node, index: Index, scope: Scope) -> Term:
        if terms.lies_turned(index):  # tanh(z)ᵀ reads better than tanh(zᵀ).
            return terms.transposed(self.map(node, indexing.turned(index), scope))
        if node.legacy_attr == "where":
            return self._cases(node, index, scope, masks=bool(index))
        operands = self._operands(node, index, scope)
        self.functions[node.legacy_attr] = None
        return terms.apply(node.legacy_attr, operands, index, self.names)

    def _cases(self, node: Node, index: Index, scope: Scope, masks: bool) -> Term:
        """Among several cases, one that is 0 stays a case."""
        *leading, rest = ((arg, indexing.broadcast(index, arg.shape), scope) for arg in node.args)
        test, yes = (self.write(*operand) for operand in leading)
        more = is_map(rest[0], "where") and rest[0] not in self.symbols and yes.form != 0
        return terms.choice(masks, test, yes, self._cases(*rest, masks=False) if more else self.write(*rest))

    def step(self, node: Node, index: Index, scope: Scope) -> Term:
        low, high = self._operands(node, index, scope)
        self.functions["step"] = None
        return terms.apply("step_down" if forms.is_constant(high.form) else "step", [high, low], index, self.names)

    def activation(self, node: Node, index: Index, scope: Scope) -> Term:
        operands = self._operands(node, index, scope)
        return Term(forms.Call(node.legacy_attr, *(x.form for x in operands)), terms.common(operands))

    def _operands(self, node: Node, index: Index, scope: Scope) -> list[Term]:
        return [self.write(arg, indexing.broadcast(index, arg.shape), scope) for arg in node.args]

    def onehot(self, node: Node, index: Index, scope: Scope) -> Term:
        entry = index[-1]
        if slots_of(index[:-1]) or (isinstance(entry, Span) and entry.length != node.shape[-1]):
            raise Unfit
        position = self.write(node.args[0], index[:-1], scope)
        if isinstance(entry, Span):
            return terms.unit(position.form, entry, self.names)
        return terms.apply("eq", [Term(entry), position], index, self.names)

    # Sums

    def contract(self, node: Node, index: Index, scope: Scope) -> Term:
        (a, b), (a_axes, b_axes, out) = node.args, node.legacy_attr
        sizes, given = dict(zip(a_axes + b_axes, a.shape + b.shape)), dict(zip(out, index))
        summed = [axis for axis in a_axes if axis not in out]

        def summing(axes: list[int], inner: int | None) -> Term:
            def body(entries: list, scope: Scope) -> tuple[Term, list]:
                known = given | dict(zip(axes, entries))
                if inner is not None:
                    return self._matrix_product(node, known, inner, sizes[inner], scope), []
                factors = [
                    self.write(x, tuple(known[k] for k in own), scope) for x, own in zip(node.args, node.legacy_attr)
                ]
                return terms.multiply(*factors), []

            return self.over("sum", [sizes[axis] for axis in axes], scope, body)

        long = [axis for axis in summed if sizes[axis] != 1]
        if scope.matrices and 0 < len(long) <= (2 if slots_of(index) else 1):
            with suppress(Unfit):
                return summing([axis for axis in summed if axis != long[-1]], long[-1])
        return summing(summed, None)

    def _matrix_product(self, node: Node, known: dict[int, Entry], inner: int, size: Size, scope: Scope) -> Term:
        sides = list(zip(node.args, node.legacy_attr))
        slots = [slots_of(known[k] for k in axes if k != inner) for _, axes in sides]
        if slots[0] == (COLUMNS,) or slots[1] == (ROWS,):
            sides, slots = sides[::-1], slots[::-1]
        if slots[0] not in ((), (ROWS,)) or slots[1] not in ((), (COLUMNS,)):
            raise Unfit
        left, right = (
            self.form(x, tuple(Span(slot, size) if k == inner else known[k] for k in axes), scope)
            for (x, axes), slot in zip(sides, (COLUMNS, ROWS))
        )
        return Term(compose.product(forms.Times, left, right), slots[0] + slots[1])

    def reduce(self, node: Node, index: Index, scope: Scope) -> Term:
        (x,), (how, axes) = node.args, node.legacy_attr
        squares = how == "sum" and x not in self.symbols and is_map(x, "pow") and is_number(x.args[1], 2)
        if squares and scope.matrices and not slots_of(index):
            with suppress(Unfit):
                spans = _inserted(index, axes, natural(tuple(x.shape[axis] for axis in axes)))
                if slots_of(spans):
                    inside = self.form(x.args[0], spans, scope)
                    norm = Operation.of("norm", inside.args[0] if isinstance(inside, forms.Transposed) else inside)
                    return Term(forms.Power(norm, sp.Integer(2)))
        if how != "logsumexp":
            return self._reduced(how, x, axes, index, scope)
        return terms.apply("log", [self._reduced("sum", x, axes, index, scope, "exp")], index, self.names)

    def _reduced(self, how: str, x: Node, axes: Sequence[int], index: Index, scope: Scope, first: str = "") -> Term:
        def body(entries: list, scope: Scope) -> tuple[Term, list]:
            term = self.write(x, _inserted(index, axes, entries), scope)
            return terms.apply(first, [term], index, self.names) if first else term, []

        return self.over(how, [x.shape[axis] for axis in axes], scope, body)

    def softmax(self, node: Node, index: Index, scope: Scope) -> Term:
        (x,), axes = node.args, node.legacy_attr
        others = tuple(entry for axis, entry in enumerate(index) if axis not in axes)
        entry, size = index[axes[0]], x.shape[axes[0]]
        if len(axes) == 1 and size != 1 and not slots_of(others):
            with suppress(Unfit):
                row = self.form(x, _inserted(others, axes, [Span(ROWS, size)]), scope)
                self._evident.update([entry] if scope.extents.get(entry) == size else [])
                return terms.part(forms.Call(self.names.function("softmax"), row), [], (size,), (entry,))
        if len(axes) == 1 and entry == Span(COLUMNS, size) and slots_of(others) == (ROWS,):
            return Term(forms.Call(self.names.function("softmax_rows"), self.form(x, index, scope)), (ROWS, COLUMNS))
        if slots_of(index):
            raise Unfit
        above = terms.apply("exp", [self.write(x, index, scope)], index, self.names)
        return Term(forms.Over(above.form, self._reduced("sum", x, axes, others, scope, "exp").form))

    # Moving elements about

    def view(self, node: Node, index: Index, scope: Scope) -> Term:
        source = tuple(indexing.affine(offset, coefficients, index) for offset, coefficients in node.legacy_attr)
        windows = any(isinstance(e, Span) and not sp.S(e.start).free_symbols.isdisjoint(scope.extents) for e in source)
        if windows or len(set(slots_of(source))) < len(slots_of(source)):
            raise Unfit
        return self.write(node.args[0], source, scope)

    def reshape(self, node: Node, index: Index, scope: Scope) -> Term:
        (x,) = node.args
        if len(node.shape) == 1 and x in self.symbols and indexing.merges_axes(node.shape, x.shape):
            flat = forms.Call(self.names.function("flatten"), self.form(x, natural(x.shape), scope))
            self._evident.update(entry for entry in index if scope.extents.get(entry) == node.shape[0])
            return terms.part(flat, [], node.shape, index)
        return self.write(x, indexing.reshaped(index, node.shape, x.shape), scope)

    def place(self, node: Node, index: Index, scope: Scope) -> Term:
        """Solve the index map for the operand's index. What cannot be solved is summed over."""
        (x,) = node.args
        source: dict[int, Entry] = {k: sp.S.Zero for k, size in enumerate(x.shape) if size == 1}
        conditions, unsolved, units = [], [], []
        for entry, size, (offset, coefficients) in zip(index, node.shape, node.legacy_attr):
            axes = [k for k, c in enumerate(coefficients) if c and x.shape[k] != 1]
            solvable = len(axes) == 1 and abs(coefficients[axes[0]]) == 1 and axes[0] not in source
            if solvable and not isinstance(entry, Span):
                source[axes[0]] = position = (entry - offset) * coefficients[axes[0]]
                if x.shape[axes[0]] != size:
                    conditions += indexing.within(position, x.shape[axes[0]], scope.extents)
            elif solvable and x.shape[axes[0]] == size and coefficients[axes[0]] == 1:
                source[axes[0]] = entry
            elif not axes and indexing.is_whole(entry, size):
                units.append(terms.unit(sp.S(offset), entry, self.names))
            elif isinstance(entry, Span):
                raise Unfit
            elif size != 1:
                unsolved.append((entry, offset, coefficients))
        summed = [k for k in range(len(x.shape)) if k not in source]

        def body(entries: list, scope: Scope) -> tuple[Term, list]:
            known = source | dict(zip(summed, entries))
            inner = tuple(known[k] for k in range(len(x.shape)))
            positions = [indexing.affine(offset, coefficients, inner) for _, offset, coefficients in unsolved]
            if slots_of(positions):
                raise Unfit
            equal = [terms.equal(position, row[0]) for position, row in zip(positions, unsolved)]
            term = self.write(x, inner, scope)
            for unit in units:
                term = terms.multiply(term, unit)
            return term, conditions + equal

        return self.over("sum", [x.shape[k] for k in summed], scope, body)

    def concat(self, node: Node, index: Index, scope: Scope) -> Term:
        axis, entry = node.legacy_attr, index[node.legacy_attr]

        def written(part: Node, inner: Entry) -> sp.Expr:
            inner = sp.S.Zero if part.shape[axis] == 1 else inner
            return self.form(part, (*index[:axis], inner, *index[axis + 1 :]), scope)

        if isinstance(entry, Span):
            if entry.length != node.shape[axis] or max(slots_of(index)) > COLUMNS:
                raise Unfit
            blocks = [written(part, Span(entry.slot, part.shape[axis])) for part in node.args]
            rows = [sp.Tuple(block) for block in blocks] if entry.slot == ROWS else [sp.Tuple(*blocks)]
            return Term(forms.Blocks(*rows), slots_of(index))
        choices, start = [], 0
        for part in node.args:
            choices += [written(part, entry - start), Operation.of("lt", entry, start := start + part.shape[axis])]
        return Term(forms.Cases(*choices[:-1]), slots_of(index))

    def gather(self, node: Node, index: Index, scope: Scope) -> Term:
        x, *indices = node.args
        rank = len(indices[0].shape)
        if slots_of(index[:rank]):
            raise Unfit
        chosen = [sp.S.Zero if n == 1 else self.form(ids, index[:rank], scope) for ids, n in zip(indices, x.shape)]
        return self.write(x, (*chosen, *index[rank:]), scope)

    def scatter(self, node: Node, index: Index, scope: Scope) -> Term:
        x, *indices = node.args
        targets, rest = index[: len(indices)], index[len(indices) :]

        def body(entries: list, scope: Scope) -> tuple[Term, list]:
            term, conditions = self.write(x, (*entries, *rest), scope), []
            for ids, target, size in zip(indices, targets, node.shape):
                position = self.form(ids, tuple(entries), scope)
                if indexing.is_whole(target, size) and node.legacy_attr == "sum" and not any(entries):
                    term = terms.multiply(term, terms.unit(position, target, self.names))
                elif isinstance(target, Span):
                    raise Unfit
                else:
                    conditions.append(terms.equal(position, target))
            return term, conditions

        return self.over(node.legacy_attr, indices[0].shape, scope, body)

    # Loops and derivatives

    def counter(self, node: Node, index: Index, scope: Scope) -> Term:
        return Term(scope.steps[node.legacy_attr])

    def carry(self, node: Node, index: Index, scope: Scope) -> Term:
        loop = node.legacy_attr[0]
        self._evident.add(scope.steps[loop])
        before = scope.steps[loop] + (1 if loop.reverse else -1)
        return self.refer(self.states[node.legacy_attr], node, index, scope.at(loop, before))

    def final(self, node: Node, index: Index, scope: Scope) -> Term:
        loop = node.args[0].legacy_attr
        last = sp.S(0 if loop.reverse else loop.length - 1)
        return self.refer(self.states[loop, node.legacy_attr], node, index, scope.at(loop, last))

    def stack(self, node: Node, index: Index, scope: Scope) -> Term:
        (scan, x), step = node.args, index[0]
        if isinstance(step, Span):
            raise Unfit
        self._evident.update([step] if scope.extents.get(step) == scan.op.loop.length else [])
        return self.write(x, index[1:], scope.at(scan.legacy_attr, step))

    def derivative(self, node: Node, index: Index, scope: Scope) -> Term:
        y, x = node.args
        above, below = index[: len(y.shape)], index[len(y.shape) :]
        if terms.lies_turned(index) or (slots_of(above) and slots_of(below)):
            raise Unfit
        top, bottom = self.form(y, above, scope), self.form(x, below, scope)
        again = isinstance(top, forms.Partial) and not slots_of(above)
        return Term(forms.Partial(*(top.args if again else [top]), bottom), slots_of(index))


def _inserted(index: Index, axes: Sequence[int], entries: Sequence[Entry]) -> Index:
    new, rest = dict(zip(axes, entries)), iter(index)
    return tuple(new[axis] if axis in new else next(rest) for axis in range(len(index) + len(axes)))
