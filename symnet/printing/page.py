"""A derivation as one HTML file. Browsers typeset MathML themselves, so it needs no script and no network."""

import re
from collections.abc import Sequence
from html import escape

from latex2mathml.converter import convert

from symnet.ir import Node, ops
from symnet.printing.drawing import drawing
from symnet.printing.forms import show
from symnet.printing.layout import right_side, sections
from symnet.printing.sheet import BACKWARD, FORWARD, Line, Sheet
from symnet.printing.symbols import Symbol

NOTES = {
    FORWARD: "For one example. Training averages the loss over a batch.",
    BACKWARD: "δ is the gradient of the loss by a named value. "
    "Functions, powers and quotients apply element by element.",
}

STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #657085; --rule: #d9dee7; --paper: #fff; --shade: #f5f7fa }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e4e8f0; --faint: #98a2b6; --rule: #39414f; --paper: #151920; --shade: #1e242e }
}
body { font: 16px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { border-bottom: 1px solid var(--rule); margin-top: 2rem; font-size: 1.2rem }
p, th { color: var(--faint); font-weight: normal }
.wide { overflow-x: auto }
td, th { padding: .3rem .15rem; white-space: nowrap; text-align: left; vertical-align: baseline }
.formulas td:first-child { text-align: right }
.leaves td, .leaves th { padding: .1rem 2rem .1rem 0 }
math { font: 1.15rem "Latin Modern Math", "STIX Two Math", "Cambria Math", math;
       display: inline math; math-style: normal }
mtd { text-align: left; padding: .15em .4em }
[mathvariant="bold"] { font-weight: bold }
munder mtd { padding: 0 }
pre { background: var(--shade); padding: 1rem; font-size: 13px }
svg { display: block; margin: auto }
svg text { font: italic 16px serif; text-anchor: middle; fill: var(--ink) }
svg tspan { font-size: 11px }
svg rect { stroke: var(--hue); fill: color-mix(in srgb, var(--hue) 14%, var(--paper)) }
svg > path { fill: none; stroke: var(--faint); marker-end: url(#arrow) }
marker { fill: var(--faint) }
.across { opacity: .35 } .again { stroke-dasharray: 4 3 }
.input { --hue: #7a8496 } .param { --hue: #1f9d6b } .value { --hue: #3478d8 }
.adjoint { --hue: #dd8a1c } .gradient { --hue: #d4483b }
span[class] { color: var(--hue) }
"""

KEY = (
    '<span class="input">Inputs</span> and <span class="param">parameters</span> flow down through '
    '<span class="value">values</span> to the loss; <span class="adjoint">adjoints</span> flow back up to '
    '<span class="gradient">gradients</span>. A dashed arrow comes from the previous step of a loop.'
)


def page(sheet: Sheet, source: str) -> str:
    parts = [_section("Inputs and parameters", "", _leaves(sheet))]
    parts += [_section(title, NOTES.get(title, ""), _formulas(lines)) for title, lines in sections(sheet.lines)]
    parts += [_section("Graph", KEY, drawing(sheet)), _section("Source", "", f"<pre>{escape(source)}</pre>")]
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"/>\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1"/>\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'"/>\n"""
        f"<title>symnet derivation</title><style>{STYLE}</style></head>\n"
        f"<body><h1>Derivation</h1>\n{''.join(parts)}</body></html>\n"
    )


def _section(title: str, note: str, content: str) -> str:
    return f'<h2>{title}</h2>{note and f"<p>{note}</p>"}<div class="wide">{content}</div>\n'


def _formulas(lines: Sequence[Line]) -> str:
    return _table(
        "formulas",
        [(convert(show(line.left, True)), convert("{} = " + right_side(line), display="block")) for line in lines],
    )


def _place_in_table(leaf: tuple[Node, Symbol]) -> tuple[bool, list[int]]:
    """Inputs first; then by the numbers in their names, so that layer 1 comes before layer 2."""
    node, symbol = leaf
    return isinstance(node.op, ops.Param), [int(number) for number in re.findall("[0-9]+", symbol.name.name)]


def _leaves(sheet: Sheet) -> str:
    rows = []
    for node, symbol in sorted(sheet.leaves.items(), key=_place_in_table):
        role = (
            "parameter" if isinstance(node.op, ops.Param) else "input" if node.kind == "real" else f"input, {node.kind}"
        )
        rows.append((convert(show(symbol.name, True)), role, escape(" × ".join(map(str, node.shape)) or "scalar")))
    return _table("leaves", rows)


def _table(kind: str, rows: Sequence[Sequence[str]]) -> str:
    cells = ("".join(f"<td>{cell}</td>" for cell in row) for row in rows)
    return f'<table class="{kind}">' + "".join(f"<tr>{row}</tr>\n" for row in cells) + "</table>"
