"""A model's formulas: as sympy, as LaTeX, as Unicode and as a page."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import sympy as sp

from symnet.ir import Node
from symnet.printing import layout
from symnet.printing.plain import plain
from symnet.printing.sheet import Sheet
from symnet.printing.twins import in_declared_terms


class Derivation:
    """The forward definitions, the loss and its gradients, for one example. Nothing is worked out until asked for.

    `loss`, `gradients` and `outputs` are the compiled graphs. `declared` is the loss terms and then the outputs as
    the user wrote them; if given, the forward part shows those. `term_names` tell several terms apart.
    """

    def __init__(
        self,
        loss: Node | None,
        gradients: Mapping[Node, Node],
        outputs: Sequence[Node] = (),
        declared: Sequence[Node] = (),
        term_names: Sequence[str] = (),
    ) -> None:
        self._forward = list(declared) or [*([] if loss is None else [loss]), *outputs]
        terms = 0 if loss is None else len(self._forward) - len(outputs)
        self._term_names = [str(name) for name in term_names or range(1, terms + 1)]
        self._gradients = dict(gradients)
        self._sheets: dict[bool, Sheet] = {}

    def gradient(self, param: Node) -> sp.Expr:
        """Plain sympy if the model was written in it; otherwise the right side of the parameter's equation."""
        theirs = getattr(param.legacy_attr, "symbol", None) is not None
        formula = plain(self._gradients[param]) if theirs else None
        return self._sheet(True).gradients[param] if formula is None else formula

    def equations(self, expand: bool = True) -> list[sp.Eq]:
        """Without `expand`, the slopes of activations stay f′(z)."""
        return [sp.Eq(line.left, line.right, evaluate=False) for line in self._sheet(expand).lines]

    def latex(self, expand: bool = True, ascii: bool = False) -> str:
        """An `aligned` block, for math mode. `ascii` writes names such as 权重 as code points, for plain pdflatex."""
        tex = layout.latex(self._sheet(expand).lines)
        return re.sub(r"[^\0-\x7f]", lambda match: f"[U+{ord(match[0]):04X}]", tex) if ascii else tex

    def text(self, expand: bool = True) -> str:
        return layout.text(self._sheet(expand).lines)

    def page(self, source: str) -> str:
        """One HTML file that needs no network: the formulas, a drawing of the graph, and the source."""
        from symnet.printing.page import page

        return page(self._sheet(True), source)

    @cached_property
    def _graphs(self) -> tuple[list[Node], list[Node]]:
        return in_declared_terms(self._forward, list(self._gradients.values()))

    def _sheet(self, expand: bool) -> Sheet:
        if expand not in self._sheets:
            forward, backward = self._graphs
            terms, outputs = dict(zip(self._term_names, forward)), forward[len(self._term_names) :]
            self._sheets[expand] = Sheet(terms, outputs, dict(zip(self._gradients, backward)), expand)
        return self._sheets[expand]
