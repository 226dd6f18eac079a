"""One node as one line of Unicode, for comments in generated code, error messages and the rewrite log."""

from collections import deque
from collections.abc import Iterable

import sympy as sp

from symnet.ir import Node, legacy, ops, topological_sort, transform
from symnet.printing.forms import Element, Name, show
from symnet.printing.outline import LEAVES, operands
from symnet.printing.spelling import Spelling, Text, spell
from symnet.printing.symbols import Namespace, Symbol, given_name, user_spellings
from symnet.printing.textbook import textbook
from symnet.printing.writer import Writer
from symnet.rewrite import Step

MOST_NODES = 40  # Of the formula as a tree. What lies deeper is left out.
OMITTED = Name(Spelling(Text(r"\ldots", "…")))
STAND_INS = {"array": "constant", "uniform": "noise", "final": "final", "row": "row"}


def describe(node: Node, verbatim: bool = False) -> str:
    """Its formula, as far as the nearest names. If `verbatim`, it opens no name and respells no function."""
    if isinstance(node.op, ops.Scan):
        return f"a loop of {show(sp.S(node.op.loop.length), False)} steps"
    titled = isinstance(node.op, ops.Label) and not verbatim and _spelling(node)
    stops = _stops(node, bool(titled))
    stand_ins = {x: legacy.make_node("argument", (), k, x.shape, x.kind) for k, x in enumerate(stops)}
    [short] = transform([node], lambda n: None, stand_ins)
    names = Namespace(user_spellings([node, *stops]))
    claimed: dict[Node, Name] = {x: names.claim(spelling) if (spelling := _spelling(x)) else OMITTED for x in stops}
    [short] = [short] if verbatim else textbook([short])
    nodes = topological_sort([short], operands)
    bound = {x.args[0].legacy_attr for x in nodes if isinstance(x.op, ops.Stack)}
    loops = list(
        dict.fromkeys(x.legacy_attr for x in nodes if isinstance(x.op, ops.Counter) and x.legacy_attr not in bound)
    )

    writer = Writer(names, {stand_ins[x]: Symbol(name) for x, name in claimed.items()}, {})
    title = Symbol(names.claim(titled) if titled else OMITTED)
    left, right = writer.equation(title, short, writer.enter(loops), opened=False)
    if titled:
        return f"{show(left, False)} = {show(right, False)}"
    indices = ", ".join(show(index, False) for index in left.args[1:]) if isinstance(left, Element) else ""
    return (f"[{indices}] ↦ " if indices else "") + show(right, False)


def _stops(root: Node, titled: bool) -> list[Node]:
    """The nodes that are written as symbols, or not at all."""
    stops: dict[Node, None] = {}
    queue, opened = deque([root]), 0
    while queue:
        node = queue.popleft()
        symbolic = _spelling(node) and not (node is root and titled)
        if symbolic or (node.args and opened >= MOST_NODES):
            stops[node] = None
        elif node.args:
            opened += 1
            queue += operands(node)
    return list(stops)


def _spelling(node: Node) -> Spelling | None:
    if isinstance(node.op, ops.Label) and node.op.role != "value":
        name = spell(node.op.name)
        return Spelling(Text(name.tex, f"δ[{name.plain}]" if node.op.role == "adjoint" else f"{name.plain}′"))
    if node.legacy_op in (*LEAVES, "named"):
        return spell(given_name(node))
    return (
        spell(f"carry_{node.legacy_attr[1]}")
        if isinstance(node.op, ops.Carry)
        else spell(STAND_INS[node.legacy_op])
        if node.legacy_op in STAND_INS
        else None
    )


class RewriteLog(list[Step]):
    """Steps that print as rule, before and after. It keeps those that change a formula, and each of them once."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        super().__init__(step for step in dict.fromkeys(steps) if len(set(_sides(step))) > 1)

    def __repr__(self) -> str:
        return "\n".join(
            "{}. {}\n     {}\n   → {}".format(k, step.rule, *_sides(step)) for k, step in enumerate(self, 1)
        )


def _sides(step: Step) -> tuple[str, str]:
    """Stable functions keep their own names, or a step to one of them would show no change."""
    before, after = (describe(node, verbatim=True) for node in (step.before, step.after))
    return before, after
