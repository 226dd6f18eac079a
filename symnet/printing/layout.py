"""Lines, set one under another."""

import unicodedata
from collections.abc import Sequence
from itertools import groupby

from symnet.printing.forms import show
from symnet.printing.sheet import Line


def sections(lines: Sequence[Line]) -> list[tuple[str, list[Line]]]:
    return [(title, list(group)) for title, group in groupby(lines, lambda line: line.section)]


def latex(lines: Sequence[Line]) -> str:
    blocks = [
        " \\\\[0.5ex]\n".join(f"{show(line.left, True)} &= {right_side(line)}" for line in group)
        for _, group in sections(lines)
    ]
    return "\\begin{aligned}\n" + " \\\\[3ex]\n".join(blocks) + "\n\\end{aligned}"


def right_side(line: Line) -> str:
    return show(line.right, True) + (rf", \qquad {show(line.steps, True)}" if line.steps is not None else "")


def text(lines: Sequence[Line]) -> str:
    blocks = []
    for _, group in sections(lines):
        lefts = [show(line.left, False) for line in group]
        margin = max(map(columns, lefts))
        rows = [
            " " * (margin - columns(left))
            + f"{left} = {show(line.right, False)}"
            + (f",   {show(line.steps, False)}" if line.steps is not None else "")
            for left, line in zip(lefts, group)
        ]
        blocks.append("\n".join(rows))
    return "\n\n".join(blocks)


def columns(text: str) -> int:
    """How wide a terminal shows it."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
