"""NIST's certified nonlinear regressions, with the default settings."""

from pathlib import Path

import pytest

from benchmarks import nist

FILES = sorted((Path(__file__).parents[2] / "shared" / "data" / "nist").glob("*.dat"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", FILES, ids=[path.stem for path in FILES])
def test_both_starts_reach_the_certified_values(path):
    problem = nist.read(path)
    # Lanczos1's residuals are near 1e-13, so rounding its data to float64 already moves its errors' fourth digit.
    error_digits = 3 if problem.name == "Lanczos1" else 7
    for start in problem.starts:
        values, errors = nist.by_symnet(problem, start)
        assert nist.digits(values, problem.values) >= 7
        assert nist.digits(errors, problem.errors) >= error_digits
