"""Values and gradients where op-by-op differentiation overflows, cancels or gives NaN."""

import json
from functools import cache
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
import sympy as sp

import symnet as sn
from symnet.autodiff import gradients
from symnet.frontend import lift
from symnet.ir import Label, Reduction, build, evaluate, ops, substitute, transform
from tests.edge_formulas import FORMULAS

FILES = ("edge_cases.json", "more_edge_cases.json")
STORED = [case for name in FILES for case in json.loads(Path(__file__).with_name(name).read_text())]
CASES = [case for case in STORED if set(case["at"]) <= {"x", "y"}]
X, Y = sp.symbols("x y", real=True)
TOLERANCE = {"float64": 1e-11, "float32": 2e-4}


def parse(text):
    t = sp.Dummy()
    return sp.parse_expr(text, {"x": X, "y": Y, "S": sp.Lambda(t, 1 / (1 + sp.exp(-t)))})


@cache
def truth(text, x, y):
    """The value and both slopes by differences with 1,000 digits. Where the formula has no value, its limit."""
    function = sp.lambdify((X, Y), sp.nsimplify(parse(text), rational=True, rational_conversion="exact"), "mpmath")
    with mp.workdps(1000):
        h = mp.mpf(10) ** -150
        x, y = mp.mpf(x) + h**2, mp.mpf(y) + h**2
        slopes = (function(x + h, y) - function(x - h, y), function(x, y + h) - function(x, y - h))
        return [float(mp.re(value)) for value in (function(x, y), slopes[0] / (2 * h), slopes[1] / (2 * h))]


@cache
def scalar_graphs(text):
    leaves = [lift(X), lift(Y)]
    loss, slopes = gradients(lift(parse(text)), leaves)
    return leaves, [loss, *slopes]


@cache
def tensor_graphs(text):
    """The mean of the formula over a row, with each value in it named and reshaped."""
    leaves = [build.placeholder(symbol, (1, 2)) for symbol in (X, Y)]

    def hide(node):
        if (
            isinstance(node.op, ops.Elementwise)
            and node.shape
            and node.legacy_attr not in ("add", "sub", "mul", "neg")
            and node.kind == "real"
        ):
            return build.reshape(Label("t")(build.reshape(node, (2,))), (1, 2))

    wide = substitute([lift(parse(text))], dict(zip((lift(X), lift(Y)), leaves)))
    loss, slopes = gradients(build.reduce(Reduction.SUM, transform(wide, hide)[0], (0, 1)), leaves)
    return leaves, [loss / 2, *slopes]


def check(graphs, point, expected, dtype):
    leaves, roots = graphs
    results = evaluate(roots, {leaf: np.full(leaf.shape, at) for leaf, at in zip(leaves, point)}, dtype=dtype)
    floor = {"float64": 1e-70, "float32": 1e-37}[dtype]
    found = [float(np.ravel(result)[0]) for result in results]
    assert found == pytest.approx(expected, rel=TOLERANCE[dtype], abs=floor)


@pytest.mark.parametrize("form", [scalar_graphs, tensor_graphs])
@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_published_kinds(case, form):
    point = [case["at"].get(name, 0) for name in "xy"]
    expected = [case["value"], *(case["grad"].get(name, 0) for name in "xy")]
    for dtype in ("float64", "float32"):
        if dtype == "float64" or fits_float32(point, expected):
            check(form(case["expr"]), point, expected, dtype)


def fits_float32(point, expected):
    in_range = all(at == 0 or 1e-37 < abs(at) < 1e38 for at in point) and max(map(abs, expected)) < 1e38
    return in_range and np.allclose(np.float32(point), point, rtol=0, atol=1e-6)


@pytest.mark.parametrize("case", STORED[::12] + [c for c in STORED if c not in CASES], ids=lambda case: case["id"])
def test_in_compiled_kernels_with_plain_symbols(case):
    symbols = {name: sp.Symbol(name) for name in case["at"]}
    params = {symbols[name]: at for name, at in case["at"].items()}
    value, slopes = sn.compile(sp.parse_expr(case["expr"], symbols), params=params).value_and_grad({})
    found, expected = [value, *(slopes[name] for name in symbols)], [case["value"], *case["grad"].values()]
    assert found == pytest.approx(expected, rel=1e-11, abs=1e-300)


@pytest.mark.parametrize("form", [scalar_graphs, tensor_graphs])
@pytest.mark.parametrize("case", FORMULAS, ids=str)
def test_against_mpmath(case, form):
    text, *point = (*case, 0)[:3]
    point = [float(np.float32(at)) for at in point]
    for dtype in ("float64", "float32"):
        check(form(text), point, truth(text, *point), dtype)


@pytest.mark.parametrize(("likelihood", "slope"), [("(1 - x)**(1 - y)", 0), ("x**y*(1 - x)**(1 - y)", 1)])
def test_a_certain_outcome_has_a_log_likelihood_of_zero(likelihood, slope):
    loss, slopes = sn.compile(sp.log(parse(likelihood)), params={X: 1}).value_and_grad({Y: 1})
    assert (loss, slopes[X]) == (0, slope)


@pytest.mark.parametrize("text", ["log(y*sqrt(x))", "log(y*x**y)", "log(y*(1 + x)**y)", "log(x*y)"])
def test_the_logarithm_of_a_product_stays_undefined_outside_its_domain(text):
    leaves, (loss, *_) = scalar_graphs(text)
    assert np.isnan(evaluate([loss], dict(zip(leaves, (-2.0, 0.5))))[0])


@pytest.mark.parametrize(
    "text", ["sqrt(x*y)", "sqrt(y/x)", "(x*y)**(1/3)", "1 - exp(-(y/x)**(x/4))", "y**x/(2**x + y**x)"]
)
def test_a_curve_through_the_origin_is_flat_there_in_its_parameter(text):
    rate, time = sn.Param("rate", init=0.5), sn.Input("time")
    (curve,) = substitute([lift(parse(text))], {lift(X): lift(rate), lift(Y): lift(time)})
    for _ in range(2):
        _, (curve,) = gradients(curve, [lift(rate)])
        assert evaluate([curve], {lift(rate): 0.5, lift(time): 0.0})[0] == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("logits", [(60, 0, 1), (0, 60, 1), (0.5, 0, 1), (-200, 3, 3)])
def test_the_complement_of_a_softmax(logits, dtype):
    z = sn.Param("z", 3, init=np.array(logits, float))
    value, slopes = sn.compile(-sn.sum(sp.log(1 - sn.softmax(z))), dtype=dtype).value_and_grad({})

    def exact(*u):
        return -sum(mp.log(1 - mp.exp(one) / sum(map(mp.exp, u))) for one in u)

    with mp.workdps(100):
        expected = [float(mp.diff(exact, logits, order)) for order in ((0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1))]
    assert [value, *slopes["z"]] == pytest.approx(expected, rel=TOLERANCE[dtype], abs=1e-37)
