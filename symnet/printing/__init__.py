"""Graphs back to formulas: sympy, LaTeX, Unicode and a page."""

from symnet.printing.derivation import Derivation
from symnet.printing.describe import RewriteLog, describe
from symnet.printing.symbols import numbered_apart

__all__ = ["Derivation", "RewriteLog", "describe", "numbered_apart"]
