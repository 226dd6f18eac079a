"""Plain sympy is imported as it stands, and none of its traps changes a result silently."""

import os
import subprocess
import sys

import mpmath
import numpy as np
import pytest
import sympy as sp
from sympy.codegen import cfunctions

import symnet.frontend as sn
from symnet.errors import ShapeError, SymnetError
from symnet.frontend import lift
from symnet.ir import find_nodes, fn, ops, topological_sort
from tests.language_helpers import assert_close, value

a, b, c = sp.symbols("a b c")
i, j = sp.symbols("i j", integer=True)
RNG = np.random.default_rng(0)

ONE_ARGUMENT = (
    "exp log sqrt cbrt Abs sign floor ceiling frac Heaviside sin cos tan sec csc cot sinc asin acos atan asec acsc "
    "acot sinh cosh tanh sech csch coth asinh acosh atanh asech acsch acoth erf erfc gamma factorial loggamma digamma "
    "trigamma re im arg conjugate"
)
FORMULAS = [
    *(getattr(sp, name)(a) for name in ONE_ARGUMENT.split()),
    *(getattr(cfunctions, name)(a) for name in ("expm1", "log1p", "exp2", "log2", "log10")),
    *(f(a, b) for f in (sp.atan2, sp.beta, sp.binomial, sp.rf, sp.ff, sp.Mod, sp.erf2, sp.log, sp.Pow)),
    sp.Max(a, b, 1) - sp.Min(a, b, 1),
    sp.polygamma(2, a),
    sp.Piecewise((a, (a > 1) & (b <= 2)), (b, sp.Or(sp.Eq(a, 0.3), ~(a >= -1))), (7, True)),
    sp.Piecewise((1, sp.Xor(a > 0, b > 1)), (2, sp.Implies(a > 1, sp.Ne(b, 2))), (3, True)),
    sp.Sum(sp.Sum(a**i * (b + j), (j, 0, i)), (i, 0, 3)) + sp.Product(a + i, (i, 1, 3)),
    -a / (3 * b) - sp.sqrt(2) * a / sp.sqrt(b) + 1 / a**2 - sp.pi - (a - b) ** 3 / 7,
    -a - b - 1,
]


@pytest.mark.parametrize("formula", FORMULAS, ids=str)
def test_real_functions_have_sympys_values(formula):
    checked = 0
    for point in (-2.6, -1.3, -0.4, 0.3, 0.8, 1.7, 6.5):
        expected = formula.subs({a: point, b: 1.45}).doit().evalf(30)
        if expected.is_real:
            assert_close(value(formula, {a: point, b: 1.45}), float(expected), 1e-11)
            checked += 1
    assert checked >= 2


@pytest.mark.parametrize(
    ("formula", "point", "oracle"),
    [
        (sp.sinc(a), 1e-9, mpmath.sinc),
        (sp.sinc(a), 0.0, mpmath.sinc),
        (sp.sech(a), 800.0, mpmath.sech),
        (sp.sech(a), 0.0, mpmath.sech),
        (sp.csch(a), -800.0, mpmath.csch),
        (sp.gamma(a), -1.5, mpmath.gamma),
        (sp.log(sp.gamma(a)), 500.0, mpmath.loggamma),
        (sp.log(sp.factorial(a)), 500.0, lambda x: mpmath.loggamma(x + 1)),
        (sp.binomial(a, 2, evaluate=False), 900.0, lambda x: mpmath.binomial(x, 2)),
    ],
    ids=lambda value: None if callable(value) and not isinstance(value, sp.Basic) else str(value),
)
def test_defined_functions_are_right_at_awkward_points(formula, point, oracle):
    with mpmath.workdps(50):
        expected = [float(mpmath.diff(oracle, point, order)) for order in (0, 1)]
    actual = [value(expr, {a: point}, prepared=True) for expr in (formula, sn.grad(formula, a))]
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-40)


def test_differences_quotients_and_roots_are_rebuilt():
    x, y = lift(a), lift(b)
    assert lift(a - b) is x - y
    assert lift(1 - a) is 1 - x
    assert lift(a - 1) is x - 1
    assert lift(-a) is -x
    assert lift(a / b) is x / y
    assert lift(-a / 2) is -(x / 2)
    assert lift(b - 3 * a / b**2) is y - 3 * x / y**2
    assert lift(a / sp.sqrt(b)) is x / fn.sqrt(y)


def test_constants_stay_exact():
    assert lift(sp.sqrt(2) / 3 * a).args[0].legacy_attr == sp.sqrt(2) / 3
    assert 0 < lift(sp.exp(a - 800.0)).args[0].legacy_attr < sp.Float("1e-347")
    assert value(sn.Tensor(a) * 0.1, {a: 3.0}) == 3.0 * 0.1


@pytest.mark.parametrize(
    ("expr", "words"),
    [
        (sp.Function("mystery")(a), "mystery"),
        (sp.Function("sin")(a), "sin, which has no definition"),
        (sp.Function("mystery")(2), "mystery"),
        (sp.Integral(sp.exp(-(a**2)), (a, 0, b)), "Integral"),
        (sp.besselj(0, a), "besselj"),
        (sp.exp(sp.I * a), "complex"),
        (a * sp.Integer(-8) ** sp.Rational(1, 3), "complex"),
        (sp.Symbol("z", imaginary=True), "'z'"),
        (a / 0, "divides by 0"),
        (sp.Sum(a**i, (i, 0, sp.oo)), "Sum"),
        (sp.polygamma(b, a), "polygamma"),
        (sp.MatrixSymbol("A", 2, 2).I, "Inverse"),
        (sp.Determinant(sp.MatrixSymbol("A", 2, 2)), "Determinant"),
    ],
    ids=str,
)
def test_the_rest_is_refused_by_name(expr, words):
    with pytest.raises(SymnetError, match=words):
        lift(expr)


def test_matrix_expressions():
    W, S, x, y = (sp.MatrixSymbol(*spec) for spec in [("W", 3, 4), ("S", 3, 3), ("x", 4, 1), ("y", 3, 1)])
    data = {m: RNG.normal(size=m.shape) for m in (W, S, x, y)}
    w, s, u, v = data.values()
    error = (W * x).applyfunc(sp.tanh) - y
    for expr, expected in [
        (sp.Trace(error.T * error), ((np.tanh(w @ u) - v) ** 2).sum()),
        (sp.Trace(S) + 2 * sp.Trace(W.T * W), s.trace() + 2 * (w**2).sum()),
        (error.T * S * error, (np.tanh(w @ u) - v).T @ s @ (np.tanh(w @ u) - v)),
        (sp.Trace(S * S) + sp.Trace(-a * S.T * S), (s @ s).trace() - 1.5 * (s**2).sum()),
        (sp.Trace(y * x.T * W.T + 2 * S), (v @ u.T @ w.T + 2 * s).trace()),
        ((S.T * W - W).T * (S.T * W - W), (s.T @ w - w).T @ (s.T @ w - w)),
        (sp.tanh(W * x), np.tanh(w @ u)),
        (-sp.tanh(W * x) / 2, -np.tanh(w @ u) / 2),
        (sp.tanh(W * x) * sp.sin(y), np.tanh(w @ u) * np.sin(v)),
        (a * S * W * x - y / 2, 1.5 * s @ w @ u - v / 2),
        (y.applyfunc(sp.Lambda(b, sp.Max(b, 0) * a)), np.maximum(v, 0) * 1.5),
        (sp.HadamardProduct(y, W * x), v * (w @ u)),
        (sp.HadamardPower(y, 2), v**2),
        (S**5 + 2 * sp.Identity(3) + sp.OneMatrix(3, 3), np.linalg.matrix_power(s, 5) + 2 * np.eye(3) + 1),
        (W[1, 2] * (W * x)[0, 0], w[1, 2] * (w @ u)[0, 0]),
        (W[1:, ::2], w[1:, ::2]),
        (sp.Matrix([[a, 1, 0], [2, a**2, 3]]) * y, np.array([[1.5, 1, 0], [2, 2.25, 3]]) @ v),
        (sp.Matrix([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        (sp.Array([a, 2]), [1.5, 2]),
        (sp.BlockMatrix([[W, y], [x.T, y.T * y]]), np.block([[w, v], [u.T, v.T @ v]])),
        (sp.DiagMatrix(y), np.diag(v[:, 0])),
        (sp.KroneckerProduct(y, W), np.kron(v, w)),
        (sp.Sum(y[i, 0] ** 2, (i, 0, 2)), (v**2).sum()),
    ]:
        assert_close(value(expr, {**data, a: 1.5}), expected)


def test_the_trace_of_a_product_is_one_contraction():
    node = lift(sp.Trace(sp.MatrixSymbol("A", 3, 4) * sp.MatrixSymbol("B", 4, 3)))
    assert isinstance(node.op, ops.Contract) and [arg.legacy_op for arg in node.args] == ["symbol", "symbol"]


def test_a_matrix_symbol_times_a_tensor_is_a_matrix_product_or_an_error():
    S, t = sp.MatrixSymbol("S", 3, 3), sn.Input("t", 3)
    data = {S: RNG.normal(size=(3, 3)), t: RNG.normal(size=3)}
    assert_close(value(sn.Tensor(S) @ t, data), data[S] @ data[t])
    for product in (sp.Matrix(data[S]) @ t, sp.Matrix(data[S]) * t):
        assert_close(value(product, data), data[S] @ data[t])
    assert_close(value(t @ S, data), data[t] @ data[S])
    assert_close(value(S * t[0], data), data[S] * data[t][0])
    for product in (S @ t, S @ sp.tanh(t)):
        with pytest.raises(SymnetError, match="scalar factor"):
            lift(product)
    with pytest.raises(SymnetError, match="ambiguous"):
        t * S


def test_sympy_functions_apply_to_tensors():
    x, values = sn.Input("x", 4), np.array([-2, -0.5, 0.5, 3])
    for expr, expected in [
        (sp.Max(x, 0), np.maximum(values, 0)),
        (sp.Piecewise((x**2, x > 0), (sp.exp(x), True)), np.where(values > 0, values**2, np.exp(values))),
        (sp.Piecewise((1, (x > 0) & (x < 1)), (2, x == 3), (0, True)), [0, 0, 1, 2]),
        (sp.Piecewise((1, sp.And(x > 0, sp.tanh(x) < 0.9)), (2, sp.Not(x > -1)), (0, True)), [2, 0, 1, 0]),
        (sp.Piecewise((1, (sp.sin(x) > 0) & (x > 1)), (0, sp.Eq(x, x))), [0, 0, 0, 1]),
        (sp.Piecewise((x, sp.Abs(x) < 1)), [np.nan, -0.5, 0.5, np.nan]),
        (sp.tanh(x) * x - a + sp.cos(x), np.tanh(values) * values - 2 + np.cos(values)),
        (sp.tanh(x) @ x, np.tanh(values) @ values),
        (sp.sin(x) < x, np.sin(values) < values),
        (sp.exp(x - 800.0) + sp.E**x, np.exp(values)),
        (sn.tanh(x) - sn.tanh(x), np.zeros(4)),
    ]:
        assert_close(value(expr, {x: values, a: 2.0}), expected)
    mask = sn.Input("mask", 4, dtype=bool)
    assert_close(value(sp.Piecewise((x, mask), (0, True)), {x: values, mask: values > 0}), np.maximum(values, 0))
    with pytest.raises(SymnetError, match="sn.Tensor"):
        sn.sum(sp.tanh(x) * values)


def test_random_formulas_over_tensors_equal_numpys():
    rng, x, y = np.random.default_rng(2), sn.Input("x", 3), sn.Input("x", 2, 1)
    data = {x: rng.normal(size=3), y: rng.normal(size=(2, 1))}
    operations = [
        (lambda p, q: p + q,) * 2,
        (lambda p, q: p - 2 * q,) * 2,
        (lambda p, q: p * q,) * 2,
        (lambda p, q: p / (1 + q**2),) * 2,
        (lambda p, q: sp.tanh(p), lambda p, q: np.tanh(p)),
        (lambda p, q: sp.Abs(p), lambda p, q: np.abs(p)),
        (sp.Max, np.maximum),
    ]
    for _ in range(100):
        pool = list(data.items())
        for _ in range(5):
            (p, u), (q, v) = (pool[k] for k in rng.integers(len(pool), size=2))
            ours, theirs = operations[rng.integers(len(operations))]
            pool.append((ours(p, q), theirs(u, v)))
        assert_close(value(sn.zeros((2, 3)) + pool[-1][0], data), np.zeros((2, 3)) + pool[-1][1], 1e-9)


@pytest.mark.parametrize("name", ["x", "lambda", "50%", "权重", 'a "b"\nc', "W^{(1)}"])
def test_atoms_are_told_apart_by_identity_and_not_by_name(name):
    first, second = sn.Input(name, 2), sn.Input(name, 2)
    assert_close(value(sp.exp(first) - sp.exp(second), {first: [0.0, 1], second: [0.0, 0]}), [0, np.e - 1])
    assert sp.sympify(first) == sp.sympify(first) != sp.sympify(second)
    assert name in str(sp.tanh(first)) and sp.latex(sp.tanh(first))


def test_deep_networks_and_deep_formulas_need_no_recursion():
    h = sn.Input("x", 3)
    for k in range(1000):
        h = h + sp.Max(sn.Param(f"W{k}", 3, 3) @ h, 0) if k % 10 == 0 else h + sp.tanh(h)
    assert len(find_nodes([h.node], ops.Param)) == 100
    formula = a
    for _ in range(1500):
        formula = sp.Expr.__new__(sp.Add, formula, sp.Expr.__new__(sp.sin, formula))
    assert len(topological_sort([lift(formula)])) == 3001


def test_the_graph_does_not_depend_on_hashes_or_on_earlier_declarations():
    program = """if True:
        import sys, sympy as sp, symnet.frontend as sn
        from symnet.ir import dump_graph
        earlier = [sp.tanh(sn.Input("q") + k) for k in range(int(sys.argv[1]))]
        x = sn.Input("x", 3)
        parts = [x * k for k in range(2, 14)]
        print(dump_graph([sn.lift(sp.Max(*parts) + sum(map(sp.sin, parts)) + sp.Mul(*map(sp.cos, parts)))]))"""
    runs = [
        subprocess.run(
            [sys.executable, "-c", program, seed],
            env={**os.environ, "PYTHONHASHSEED": seed},
            capture_output=True,
            check=True,
        )
        for seed in ("0", "95")
    ]
    assert runs[0].stdout == runs[1].stdout


def test_substitution_reaches_across_nodes():
    x, t = sn.Input("x", 2), sn.Input("t")
    u, data = sn.sum(x * t) + a, {x: [1.0, 2], t: 2.0, a: 0.5}
    assert value(u.subs(t, 3), data) == 9.5
    assert value(u.subs({x: [5, 5], a: t}), data) == 22
    assert value(u.subs([(a, t), (t, 1)]), data) == 4
    for replaced in (
        sp.exp(u).subs(t, 0),
        sp.exp(u).xreplace({sp.sympify(t): 0}),
        sp.exp(u).subs({t: 0}, simultaneous=True),
    ):
        assert_close(value(replaced, data), np.exp(0.5))
    with pytest.raises(ShapeError, match="substitute shape"):
        u.subs(t, x)
    with pytest.raises(SymnetError, match="size of an axis"):
        sn.Input("y", c).sum().subs(c, 3)


def test_a_polygamma_whose_factorial_overflows_is_refused():
    with pytest.raises(SymnetError, match="from 0 to 170"):
        sn.Tensor(sp.polygamma(171, sp.Symbol("t")))
