"""Declare a network in sympy, read its gradients as LaTeX, and train it in compiled CPU kernels."""

from symnet import composites, frontend, nn, optim
from symnet.composites import *  # noqa: F403
from symnet.errors import DataError, DivergedError, IndexRangeError, ShapeError, SymnetError
from symnet.frontend import *  # noqa: F403
from symnet.model import History, Model, compile
from symnet.optim import SGD, Adam, AdamW, UpdateRule, step
from symnet.serialization import load
from symnet.solvers import LBFGS, FitWarning, LeastSquares
from symnet.ways import Tape, contrast

__all__ = [
    "LBFGS",
    "SGD",
    "Adam",
    "AdamW",
    "DataError",
    "DivergedError",
    "FitWarning",
    "History",
    "IndexRangeError",
    "LeastSquares",
    "Model",
    "ShapeError",
    "SymnetError",
    "Tape",
    "UpdateRule",
    "compile",
    "contrast",
    "load",
    "nn",
    "optim",
    "step",
]
__all__ += frontend.__all__
__all__ += composites.__all__
