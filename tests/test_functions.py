"""Each row of the table of functions against mpmath: its value, and its slopes to the second order."""

import inspect

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

from symnet.ir import FUNCTIONS, build, evaluate, legacy, ops
from symnet.ir.functions.table import ANY
from tests.exact import exact_function

# The logic has its own test, the noise has no formula, and a shift, a scale or a guard is a free choice.
NOT_NUMERICAL = {
    "and",
    "or",
    "not",
    "where",
    "mix",
    "unit",
    "shift",
    "shared_shift",
    "weight_exponent",
    "scale",
    "live",
    "leads",
    "reflects",
}
NOT_NUMERICAL |= {"with_slope", "log_of_product", "log_complement", "gamma_product"}  # Dependent operands.
NOT_NUMERICAL |= {"unless_infinite"}
NOT_NUMERICAL |= {"sine_ratio", "unreflected_sign"}  # Parts of a ratio of gammas, which is tested whole.
NAMES = [name for name in FUNCTIONS if name not in NOT_NUMERICAL]
INF = float("inf")


def operands(name):
    """A node for each operand, and values for them. A domain of one point is a constant."""
    row, rng = FUNCTIONS[name], np.random.default_rng(0)
    arity = next(n for n in (1, 2, 3) if _accepts(row, n))
    nodes, columns = [], []
    for k, (low, high) in enumerate((*row.domain, ANY, ANY)[:arity]):
        nodes.append(build.const(low) if low == high else build.placeholder(sp.Symbol(f"x{k}"), (12,)))
        columns.append(rng.uniform(low, high, 12).astype(np.float32).astype(float))
    return nodes, columns


def _accepts(row, arity):
    if row.derivatives is not None:
        return len(inspect.signature(row.derivatives).parameters) == arity
    try:
        row.formula(*sp.symbols(f"x:{arity}"))
    except TypeError:
        return False
    return True


def computed(node, nodes, columns, dtype="float64"):
    values = {leaf: column for leaf, column in zip(nodes, columns) if isinstance(leaf.op, ops.Placeholder)}
    return np.broadcast_to(evaluate([build.as_node(node)], values, dtype=dtype)[0], columns[0].shape)


def exact(name, columns, orders=None):
    function = exact_function(name, len(columns))
    with mp.workdps(90):
        points = [[mp.mpf(value) for value in point] for point in zip(*columns)]
        return [float(mp.diff(function, point, orders) if orders else function(*point)) for point in points]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 3e-5)])
@pytest.mark.parametrize("name", NAMES)
def test_the_value_is_the_formula(name, dtype, tolerance):
    nodes, columns = operands(name)
    found = computed(legacy.apply(name, *nodes), nodes, columns, dtype)
    np.testing.assert_allclose(found, exact(name, columns), rtol=tolerance)


@pytest.mark.parametrize("name", [name for name in NAMES if FUNCTIONS[name].derivatives])
def test_the_slopes_are_the_formulas_derivatives(name):
    nodes, columns = operands(name)
    for k, slope in enumerate(FUNCTIONS[name].derivatives(*nodes)):
        if not isinstance(nodes[k].op, ops.Const):
            expected = exact(name, columns, [int(j == k) for j in range(len(nodes))])
            np.testing.assert_allclose(computed(slope, nodes, columns), expected, rtol=1e-11, atol=1e-60)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_computed_in_one_way(name):
    assert (FUNCTIONS[name].array_function is None) != (FUNCTIONS[name].definition is None)


@pytest.mark.parametrize(
    ("name", "arguments", "value"),
    [
        ("and", (True, False), False),
        ("or", (True, False), True),
        ("not", (False,), True),
        ("where", (False, INF, 2), 2),
        ("xlogy", (0, 0), 0),
        ("xlog1py", (0, -1), 0),
        ("xexpy", (0, 900), 0),
        ("xdivy", (0, 0), 0),
        ("tame", (-INF, 0), 0),
        ("tame", (-INF, 1), -INF),
        ("tame", (3, 0), 3),
        ("gap", (-INF, -INF), 0),
        ("logaddexp", (-INF, -INF), -INF),
        ("logaddexp", (INF, INF), INF),
        ("shift", (-INF,), 0),
        ("shift", (3,), 3),
        ("scale", (0,), 1),
        ("scale", (INF,), 1),
        ("scale", (3,), 3),
        ("sinc", (0,), 1),
        ("sinc_slope", (0,), 0),
        ("bernoulli", (0,), 1),
        ("bernoulli_slope", (0,), -0.5),
        ("log_normal_cdf", (-INF,), -INF),
        ("log_normal_cdf", (INF,), 0),
        ("logcosh", (-INF,), INF),
    ],
)
def test_special_values(name, arguments, value):
    assert evaluate([legacy.apply(name, *arguments)], {})[0] == value
