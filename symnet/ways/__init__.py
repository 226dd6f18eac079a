"""The ways to differentiate, side by side."""

from symnet.ways.measuring import METHODS, contrast, measure
from symnet.ways.results import Row
from symnet.ways.table import Contrast
from symnet.ways.tape import Tape

__all__ = ["METHODS", "Contrast", "Row", "Tape", "contrast", "measure"]
