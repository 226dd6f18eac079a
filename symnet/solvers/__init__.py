"""Full-batch solvers: L-BFGS and nonlinear least squares, on compiled derivatives."""

from symnet.solvers.lbfgs import LBFGS
from symnet.solvers.least_squares import LeastSquares
from symnet.solvers.results import FitResult, Solution
from symnet.solvers.search import FitWarning

__all__ = ["LBFGS", "FitResult", "FitWarning", "LeastSquares", "Solution"]
