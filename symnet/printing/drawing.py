"""The static graph as SVG. Values flow down on the left, and their gradients flow back up on the right."""

from collections import defaultdict
from dataclasses import dataclass, field
from html import escape

import sympy as sp

from symnet.ir import ops
from symnet.printing.forms import Element, Partial, show, spelling_of
from symnet.printing.layout import columns
from symnet.printing.sheet import BACKWARD, WHERE, Sheet

ROW, HEIGHT, GAP, MARGIN, LETTER = 62, 30, 22, 40, 9  # Pixels.


@dataclass(eq=False)
class Box:
    subject: sp.Expr
    kind: str  # input, param, value, adjoint or gradient: its class in the style sheet.
    tip: str
    sources: list[Box] = field(default_factory=list)
    level: int = 0
    x: float = 0
    y: float = 0

    @property
    def backward(self) -> bool:
        return self.kind in ("adjoint", "gradient")

    @property
    def width(self) -> int:
        return LETTER * columns(show(self.subject, False).replace("^", "").replace("_", "")) + 24


def drawing(sheet: Sheet) -> str:
    boxes = _boxes(sheet)
    halves = [[box for box in boxes if box.backward == side] for side in (False, True)]
    depth = max(box.level for box in boxes)
    width: float = MARGIN
    for half in filter(None, halves):
        width = _arrange(half, width, depth) + 2 * MARGIN
    edges = "".join(_edge(source, box) for box in boxes for source in box.sources)
    height = depth * ROW + 2 * MARGIN
    return (
        f'<svg role="img" aria-label="The static graph" width="{width - MARGIN:.0f}" height="{height}">'
        '<marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto">'
        f'<path d="M0 0L8 4L0 8z"/></marker>{edges}{"".join(map(_box, boxes))}</svg>'
    )


def _boxes(sheet: Sheet) -> list[Box]:
    """One for each leaf and each symbol that a line defines. A box's level is its place within its half."""
    boxes = {
        symbol.name: Box(symbol.name, "param" if isinstance(node.op, ops.Param) else "input", f"shape {node.shape}")
        for node, symbol in sheet.leaves.items()
    }
    used: dict[sp.Expr, dict[sp.Basic, None]] = defaultdict(dict)
    for line in (line for line in sheet.lines if line.section != WHERE):
        subject = (
            Partial(line.left.args[0], _array(line.left.args[1]))
            if isinstance(line.left, Partial)
            else _array(line.left)
        )
        kind = "gradient" if isinstance(subject, Partial) else "adjoint" if line.section == BACKWARD else "value"
        boxes.pop(subject, None)  # A state goes where its recurrence is, not where it starts.
        boxes[subject] = Box(subject, kind, f"{show(line.left, False)} = {show(line.right, False)}")
        used[subject].update(dict.fromkeys(sp.preorder_traversal(line.right)))
    readers: dict[Box, list[Box]] = defaultdict(list)
    placed: set[Box] = set()
    for subject, box in boxes.items():
        box.sources = [boxes[x] for x in used[subject] if x.is_Symbol and x in boxes and x != subject]
        before = [x for x in box.sources if x in placed and x.backward == box.backward]
        box.level = max((x.level + 1 for x in before), default=0)
        placed.add(box)
        for source in before:
            readers[source].append(box)
    for box, later in readers.items():
        if not box.sources:  # A leaf sits just above its first use.
            box.level = min(reader.level for reader in later) - 1
    return list(boxes.values())


def _array(x: sp.Expr) -> sp.Expr:
    return x.args[0] if isinstance(x, Element) else x


def _arrange(half: list[Box], left: float, depth: int) -> float:
    """Place one half, with the main line of its computation beside the other half. Gives its right edge."""
    rows: dict[int, list[Box]] = defaultdict(list)
    for box in sorted(half, key=lambda box: box.kind in ("input", "param", "gradient")):
        rows[box.level].append(box)
    span = max(sum(box.width + GAP for box in row) for row in rows.values())
    column = max(row[0].width for row in rows.values())
    backward, last = half[0].backward, max(rows)
    for level, row in rows.items():
        offset = (column - row[0].width) / 2
        for box in row:
            centre, offset = offset + box.width / 2, offset + box.width + GAP
            box.x = left + (centre if backward else span + column / 2 - centre)
            down = level * depth / max(last, 1)
            box.y = MARGIN + ROW * (depth - down if backward else down)
    return left + span + column / 2


def _edge(source: Box, target: Box) -> str:
    if source.backward != target.backward:
        x0, x1 = source.x + source.width / 2, target.x - target.width / 2
        middle = (x0 + x1) / 2
        kind, points = "across", (x0, source.y, middle, source.y, middle, target.y, x1, target.y)
    elif target.level == source.level + 1:
        step = HEIGHT / 2 if target.y > source.y else -HEIGHT / 2
        kind, points = (
            "along",
            (
                source.x,
                source.y + step,
                source.x,
                source.y + 1.6 * step,
                target.x - (target.x - source.x) / 4,
                target.y - 2 * step,
                target.x - (target.x - source.x) / 8,
                target.y - step,
            ),
        )
    else:  # Round the boxes in between. One that leads back is the step from t to t ± 1.
        side = -1 if source.backward else 1
        x0, x1 = source.x + side * source.width / 2, target.x + side * target.width / 2
        bulge = side * min(24 + 6 * abs(target.level - source.level), 70)
        kind, points = (
            "along" if target.level > source.level else "again",
            (x0, source.y, x0 + bulge, source.y, x1 + bulge, target.y, x1, target.y),
        )
    return '<path class="{}" d="M{:.0f} {:.0f}C{:.0f} {:.0f} {:.0f} {:.0f} {:.0f} {:.0f}"/>'.format(kind, *points)


def _box(box: Box) -> str:
    symbols = box.subject.args if isinstance(box.subject, Partial) else [box.subject]
    label = "/".join("∂" * (len(symbols) > 1) + _label(symbol) for symbol in symbols)
    return (
        f'<g class="{box.kind}" transform="translate({box.x:.0f} {box.y:.0f})"><title>{escape(box.tip)}</title>'
        f'<rect x="{-box.width / 2}" y="{-HEIGHT / 2}" width="{box.width}" height="{HEIGHT}" rx="8"/>'
        f'<text y="5">{label}</text></g>'
    )


def _label(symbol: sp.Symbol) -> str:
    base, sub, sup = spelling_of(symbol)
    scripts = [(shift, text.plain) for shift, text in (("sub", sub), ("super", sup)) if text.plain]
    return escape(base.plain) + "".join(f'<tspan baseline-shift="{s}">{escape(text)}</tspan>' for s, text in scripts)
