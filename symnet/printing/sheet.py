"""A derivation's lines: a symbol for each value of the outline, and the equation that defines it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import sympy as sp

from symnet.ir import Label, Loop, Node, build, legacy, ops, topological_sort
from symnet.ir.shapes import find_symbols
from symnet.printing import forms
from symnet.printing.activations import LEGEND, argument, keep_slopes
from symnet.printing.kinks import step
from symnet.printing.outline import LEAVES, Outline, State
from symnet.printing.spelling import Spelling, Text, joined, spell
from symnet.printing.symbols import Namespace, Symbol, given_name, user_spellings
from symnet.printing.textbook import sums_over_steps, unlabelled
from symnet.printing.writer import Scope, Writer

FORWARD, BACKWARD, WHERE = "Forward", "Backward", "Functions"
LOSS, OUTPUT = ("L", "J", "ell", "loss"), (r"\hat{y}", "o", "output")


class Line(NamedTuple):
    section: str
    left: sp.Expr
    right: sp.Expr
    steps: sp.Expr | None = None  # For a recurrence, the values that t takes.


class Sheet:
    """Takes textbook graphs in which the gradients share the declared nodes."""

    def __init__(
        self, terms: Mapping[str, Node], outputs: Sequence[Node], gradients: Mapping[Node, Node], expand: bool
    ) -> None:
        nodes = topological_sort([*terms.values(), *outputs, *gradients, *gradients.values()])
        deltas = _deltas(nodes)
        self.names = Namespace([*user_spellings(nodes), *deltas.values()])
        self.symbols: dict[Node, Symbol] = {}
        self.states: dict[State, Symbol] = {}
        self.defined: dict[Node, Symbol] = {}  # Each node whose formula is a line.
        self._name_leaves(nodes)
        self.leaves = dict(self.symbols)

        forward = [*self._titled_outputs([x for x in outputs if x not in terms.values()]), *self._titled_loss(terms)]
        backward, activations = list(gradients.values()), dict[Node, sp.Symbol]()
        if not expand:
            backward, activations = keep_slopes(backward, forward, self.names)
        roots = sums_over_steps([*forward, *unlabelled(backward, deltas)])
        forward, backward = roots[: len(forward)], roots[len(forward) :]

        slopes = [node.legacy_attr for node in nodes if isinstance(node.op, ops.Label) and node.op.role == "slope"]
        passing = {Label(slope.name, role="adjoint") for slope in slopes}  # ∂L/∂a is only a step on the way to δ.
        self.outline = Outline(forward, backward, passing)
        levels = self.outline.levels()
        results = sorted(zip(gradients, backward), key=lambda pair: levels[pair[1]])
        order = list(self.outline.order([*forward, *(gradient for _, gradient in results)]))
        self._name_values(order, deltas)
        self._name_states()

        self.writer = Writer(self.names, self.symbols, self.states)
        self.gradients: dict[Node, sp.Expr] = {}
        self.loss = self.symbols[forward[-1]].name if terms else None
        self.lines = list(self._lines(order, results))
        self.lines += self._legend(activations)

    # Symbols

    def _name_leaves(self, nodes: Sequence[Node]) -> None:
        for size in find_symbols(size for node in nodes for size in node.shape):
            self.names.claim(spell(size.name))
        for node in nodes:
            if node.legacy_op in LEAVES:
                name = self.names.claim(spell(given_name(node)))
                plain = (
                    getattr(node.op, "symbol", None)
                    if isinstance(node.op, ops.Input | ops.Param | ops.RuntimeScalar)
                    else node.legacy_attr
                )
                theirs = isinstance(plain, sp.Symbol) and spell(plain.name) == name.spelling
                self.symbols[node] = Symbol(plain if theirs else name)

    def _titled_loss(self, terms: Mapping[str, Node]) -> list[Node]:
        """The loss as one named node, if there is one."""
        parts = [
            _titled(term, f"{self.names.unused(*LOSS)}_{key}") if len(terms) > 1 else term
            for key, term in terms.items()
        ]
        return [_titled(sum(parts[1:], parts[0]), self.names.unused(*LOSS))] if parts else []

    def _titled_outputs(self, outputs: Sequence[Node]) -> list[Node]:
        numbers = [f"_{k + 1}" for k in range(len(outputs))] if len(outputs) > 1 else [""]
        return [_titled(output, self.names.unused(*OUTPUT) + number) for output, number in zip(outputs, numbers)]

    def _name_values(self, order: Sequence[Node], deltas: Mapping[str, Spelling]) -> None:
        """A name also stands for its body, wherever else that is used."""
        outline = self.outline
        for node in order:
            if isinstance(node.op, ops.Label) and node in outline.own_line:
                body, name, role = node.args[0], node.op.name, node.op.role
                self.symbols[node] = symbol = self._symbol(node, spell(name) if role == "value" else deltas[name])
                fresh = body not in self.symbols and not isinstance(
                    body.op, ops.Label | ops.Const | ops.SizeValue | ops.Counter | ops.Carry
                )
                owns = fresh and (body in outline.forward) == (node in outline.forward)
                self.defined[body if owns else node] = self.symbols[body if owns else node] = symbol
        nexts = {x for states in outline.states.values() for _, x in states.values()}
        for node in order:
            if node in outline.own_line and node not in self.symbols:
                name = self.names.numbered(*self._letters(node, node in nexts))
                self.defined[node] = self.symbols[node] = Symbol(name, outline.loops_of(node.loops))

    def _name_states(self) -> None:
        """A carry is its next value, one step earlier."""
        outline = self.outline
        for loop, states in outline.states.items():
            scan = outline.scans[loop]
            for state, (_, following) in states.items():
                taken = self.symbols.get(following) in [self.states.get(other) for other in states]
                if outline.is_state(following, scan) and not taken:
                    self.states[state] = self.symbols[following]
                else:
                    name = self.names.numbered(*self._letters(scan, True))
                    self.states[state] = Symbol(name, outline.loops_of([loop]))

    def _symbol(self, node: Node, spelling: Spelling) -> Symbol:
        if node.loops and spelling.sub.plain.partition("(")[0] == "t":  # The step is added as an index.
            spelling = spelling._replace(sub=Text(spelling.sub.tex[1:], spelling.sub.plain[1:]))
        return Symbol(self.names.claim(spelling), self.outline.loops_of(node.loops))

    def _letters(self, node: Node, state: bool) -> tuple[str, ...]:
        if isinstance(node.op, ops.ConstArray | ops.Uniform):
            return ("C", "K", "M") if isinstance(node.op, ops.ConstArray) else ("varepsilon", "xi", "zeta")
        if node not in self.outline.forward:
            return ("g", "gamma", "eta")
        return ("s", "h", "chi") if state else ("u", "v", "w", "omega")

    # Equations

    def _lines(self, order: Sequence[Node], results: Sequence[tuple[Node, Node]]) -> Iterator[Line]:
        """Each gradient comes as soon as all that it needs is defined."""
        outline, waiting, done = self.outline, list(results[::-1]), set()
        recurrences = {symbol: state[0] for state, symbol in self.states.items()}
        for node in order:
            section = FORWARD if node in outline.forward else BACKWARD
            while section == BACKWARD and waiting and waiting[-1][1] in done:
                yield self._gradient(*waiting.pop())
            if isinstance(node.op, ops.Scan):
                yield from self._states(node, section)
            elif symbol := self.defined.get(node):
                scope = self.writer.enter(symbol.loops)
                steps = _steps(loop, scope) if (loop := recurrences.get(symbol)) else None
                yield Line(section, *self.writer.equation(symbol, node, scope), steps)
            done.add(node)
        yield from (self._gradient(*result) for result in waiting[::-1])

    def _states(self, scan: Node, section: str) -> Iterator[Line]:
        """Where each state starts; and how it goes on, if no other line says so."""
        loop = scan.legacy_attr
        for state, (first, following) in self.outline.states[loop].items():
            symbol = self.states[state]
            scope = self.writer.enter(symbol.loops)
            start = scope.at(loop, sp.S(loop.length if loop.reverse else -1))
            yield Line(section, *self.writer.equation(symbol, first, start, opened=False))
            if symbol != self.symbols.get(following):
                yield Line(section, *self.writer.equation(symbol, following, scope, opened=False), _steps(loop, scope))

    def _gradient(self, param: Node, gradient: Node) -> Line:
        left, right = self.writer.equation(self.symbols[param], gradient, self.writer.enter(()), opened=False)
        self.gradients[param] = right
        return Line(BACKWARD, forms.Partial(self.loss, left), right)

    def _legend(self, activations: Mapping[Node, sp.Symbol]) -> list[Line]:
        """The functions that have appeared, and that not every reader knows."""
        if not activations and not any(function in LEGEND for function in self.writer.functions):
            return []
        lines, x, scope = [], argument(0), Scope({}, {})
        self.symbols[x] = Symbol(self.names.claim(self.names.letter("x", "xi", "zeta")))
        for body, name in activations.items():
            arguments = sorted(
                (x for x in topological_sort([body]) if x.legacy_op == "argument"), key=lambda node: node.legacy_attr
            )
            for other in (node for node in arguments if node not in self.symbols):
                self.symbols[other] = Symbol(self.names.claim(self.names.letter("c", "kappa", "lambda")))
            left = forms.Call(name, *(self.symbols[node].name for node in arguments))
            lines.append(Line(WHERE, left, self.writer.form(body, (), scope)))
        for function in [function for function in LEGEND if function in self.writer.functions]:
            call = step(build.const(0), x) if function == "step" else legacy.apply(function, x)
            sides = (self.writer.form(side, (), scope) for side in (call, LEGEND[function](x)))
            lines.append(Line(WHERE, *sides))
        return lines


def _titled(node: Node, name: str) -> Node:
    return node if isinstance(node.op, ops.Label) else Label(name)(node)


def _steps(loop: Loop, scope: Scope) -> sp.Expr:
    ends = (loop.length - 1, 0) if loop.reverse else (0, loop.length - 1)
    return forms.Operation.of("steps", scope.steps[loop], *ends)


def _deltas(nodes: Sequence[Node]) -> dict[str, Spelling]:
    """The symbol of each named value's adjoint. That of z^(2) is δ^(2), and that of any other h^(2) is δ^h(2).

    Where values have not been `numbered_apart`, nothing tells whose adjoint is whose, and they get no δ.
    """
    labels = Counter(node.legacy_attr for node in nodes if isinstance(node.op, ops.Label))
    adjoints = {
        name: spell(name)
        for name in (label.name for label in labels if label.role == "adjoint")
        if labels[Label(name)] <= 1
    }
    bases = {spelling.base for name, spelling in adjoints.items() if Label(name, role="slope") not in labels}
    usual = bases.pop() if len(bases) == 1 else spell("z").base
    deltas = {}
    for name, (base, sub, sup) in adjoints.items():
        marked = sup if base == usual else joined(base, sup, comma=not sup.plain.startswith("("))
        deltas[name] = Spelling(spell("delta").base, sub, marked)
    return deltas
