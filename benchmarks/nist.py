"""Fit NIST's 27 nonlinear regression problems from both starts, and count the digits that match the certified values.

python -m benchmarks.nist DIRECTORY    # It holds the .dat files of NIST's Statistical Reference Datasets.
"""

import argparse
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import sympy as sp
from scipy import optimize

import symnet as sn

VALUE_DIGITS, ERROR_DIGITS, CERTIFIED_DIGITS = 6, 3, 11

Fitted = tuple[np.ndarray, np.ndarray]  # The values, and their standard errors.


@dataclass
class Problem:
    name: str
    response: sp.Expr
    formula: sp.Expr
    params: list[sp.Symbol]
    data: dict[str, np.ndarray]
    starts: np.ndarray
    values: np.ndarray
    errors: np.ndarray

    @cached_property
    def model(self) -> sn.Model:
        return sn.compile((self.formula - self.response) ** 2, params=self.params)

    def function(self, expression: sp.Expr) -> Callable[[np.ndarray], np.ndarray]:
        """The expression on each row, as a NumPy function of the parameters."""
        compute = sp.lambdify([*self.params, *sp.symbols(list(self.data))], expression)
        return lambda values: np.broadcast_to(compute(*values, *self.data.values()), self.data["y"].shape)


def read(path: Path) -> Problem:
    text = path.read_text()
    equation = re.search(r"^ *(y|log\[y\]) += (.*?)\+ +e *$", text, re.MULTILINE | re.DOTALL)
    assert equation, f"{path} states no model"
    spelling = str.maketrans("[]\n", "() ")
    response, formula = (sp.sympify(side.translate(spelling), {"arctan": sp.atan}) for side in equation.groups())
    lines = re.findall(r"^ *(b\d+) *=(.*)$", text, re.MULTILINE)
    table = np.array([numbers.split() for _, numbers in lines], float).T
    heading, *rows = text.rsplit("Data:", 1)[1].strip().splitlines()
    data = dict(zip(heading.split(), np.loadtxt(rows).T))
    return Problem(path.stem, response, formula, [sp.Symbol(name) for name, _ in lines], data, table[:2], *table[2:])


def digits(found: np.ndarray, certified: np.ndarray) -> float:
    """The fewest correct digits in any element: NIST's log relative error."""
    worst = np.nan_to_num(np.abs(found / certified - 1), nan=1).max()
    return -float(np.log10(np.clip(worst, 10.0**-CERTIFIED_DIGITS, 1))) + 0


def by_symnet(problem: Problem, start: np.ndarray) -> Fitted:
    model = problem.model
    model.params = dict(zip(problem.params, start))
    result = model.fit(problem.data, optimizer=sn.LeastSquares())
    return np.array([model.params[b] for b in problem.params]), np.array([result.stderr[b] for b in problem.params])


def by_curve_fit(problem: Problem, start: np.ndarray) -> Fitted:
    """With its default settings."""
    formula, response = problem.function(problem.formula), problem.function(problem.response)(start)
    try:
        values, covariance = optimize.curve_fit(lambda _, *values: formula(values), response, response, start)
    except RuntimeError:
        return start * np.nan, start * np.nan
    return values, np.sqrt(np.diag(covariance))


def by_least_squares(problem: Problem, start: np.ndarray) -> Fitted:
    """Tuned: the exact Jacobian, tolerances of 1e-15, and as many evaluations as it needs."""
    residuals = problem.function(problem.formula - problem.response)
    columns = [problem.function(problem.formula.diff(b)) for b in problem.params]

    def jacobian(values: np.ndarray) -> np.ndarray:
        return np.stack([column(values) for column in columns], axis=1)

    found = optimize.least_squares(residuals, start, jacobian, ftol=1e-15, xtol=1e-15, gtol=1e-15, max_nfev=100_000)
    root = np.linalg.inv(np.linalg.qr(found.jac, "r"))
    return found.x, np.linalg.norm(root, axis=1) * np.sqrt(2 * found.cost / (len(found.fun) - len(start)))


SOLVERS = {"symnet": by_symnet, "curve_fit": by_curve_fit, "least_squares": by_least_squares}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    paths = sorted(parser.parse_args().directory.glob("*.dat"))
    if not paths:
        parser.error("the directory has no .dat files")
    warnings.simplefilter("ignore")
    print(f"{'digits: values / errors':<24}" + "".join(f"{name:>15}" for name in SOLVERS))
    scores = []
    for problem in map(read, paths):
        for number, start in enumerate(problem.starts, 1):
            fits = [solve(problem, start) for solve in SOLVERS.values()]
            scores.append([(digits(values, problem.values), digits(errors, problem.errors)) for values, errors in fits])
            cells = "".join(f"{values:8.1f} / {errors:4.1f}" for values, errors in scores[-1])
            print(f"{f'{problem.name}, start {number}':<24}{cells}")
    passed = (np.array(scores) >= (VALUE_DIGITS, ERROR_DIGITS)).sum(axis=0).T
    for title, counts in zip([f"values to {VALUE_DIGITS} digits", f"errors to {ERROR_DIGITS} digits"], passed):
        print(f"{title:<24}" + "".join(f"{f'{count} of {len(scores)}':>15}" for count in counts))


if __name__ == "__main__":
    main()
