"""A sympy operation on a variable inside a Tensor gives what it gives on the plain formula, or raises."""

import numpy as np
import pytest
import sympy as sp

import symnet.frontend as sn
from symnet.errors import SymnetError
from tests.language_helpers import assert_close, value

y, s = sp.symbols("y s")
f, g = sp.symbols("f g", cls=sp.Function)

# Each takes a variable x and a formula u in x.
SUPPORTED = {
    "lambda_call": lambda x, u: sp.Lambda(x, u)(1),
    "lambda_swap": lambda x, u: sp.Lambda((x, y), sp.sin(u) * y)(y, x),
    "lambda_subs": lambda x, u: (f(1) - f(0)).subs(f, sp.Lambda(x, u)),
    "lambda_replace": lambda x, u: (f(1) - f(0)).replace(f, sp.Lambda(x, u)),
    "lambda_boundary_derivative": lambda x, u: f(x).diff(x, 2).subs(x, 0).subs(f, sp.Lambda(x, u)).doit(),
    "lambda_chain_rule": lambda x, u: (f(2 * x) - f(3 * x)).diff(x).subs(f, sp.Lambda(x, u)),
    "two_functions": lambda x, u: (f(x).diff(x) + g(x).diff(x, 2)).subs({f(x): u, g(x): u * u}),
    "two_functions_simultaneous": lambda x, u: (f(x).diff(x) * g(x)).subs({f(x): u, g(x): u * u}, simultaneous=True),
    "two_functions_xreplace": lambda x, u: (f(x).diff(x) * g(x)).xreplace({f(x): u, g(x): u * u}),
    "swap": lambda x, u: sp.sin(u * y).subs({x: y, y: x}, simultaneous=True),
    "replace": lambda x, u: sp.sin(u).replace(x, 1),
    "xreplace": lambda x, u: sp.sin(u).xreplace({x: 1}),
    "subs_object": lambda x, u: sp.Subs(sp.Derivative(u, x), x, 1).doit(),
    "subs_object_derivative": lambda x, u: sp.Subs(sp.sin(u), x, y**2).diff(y),
    "subs_objects_differ": lambda x, u: sp.Subs(s**2, s, u) - sp.Subs(s**2, s, u + 1),
    "sum": lambda x, u: sp.Sum(sp.sin(u), (x, 0, 3)),
    "sum_doit": lambda x, u: sp.Sum(sp.sin(u), (x, 0, 3)).doit(),
    "product_doit": lambda x, u: sp.product(u, (x, 1, 3)),
    "riemann_sum": lambda x, u: sp.Integral(sp.sin(u), (x, 0, 1)).as_sum(4),
    "integrate_other_variable": lambda x, u: sp.integrate(sp.sin(u) * y, (y, 0, 1)),
    "limit_other_variable": lambda x, u: sp.limit(sp.sin(u) * sp.sin(y) / y, y, 0),
    "solve_other_variable": lambda x, u: sp.solve(sp.log(u) * y - 1, y)[0],
    "as_independent": lambda x, u: (sp.sin(u) * y).as_independent(x)[0],
    "constant_coefficient": lambda x, u: (sp.sin(u) + y).coeff(x, 0),
    "jacobian": lambda x, u: sp.Matrix([sp.sin(u)]).jacobian([x])[0],
    "simplify": lambda x, u: sp.simplify(sp.sin(u) ** 2 + sp.cos(u) ** 2 + sp.exp(u)),
    "derivative_captures_nothing": lambda x, u: sp.diff(u * y, x).subs(y, x),
    "nested_derivatives_at_a_point": lambda x, u: sp.diff(u * sp.diff(u, x).subs(x, 0), x).subs(x, 0),
}

REJECTED = {
    "integrate": lambda x, u: sp.integrate(sp.sin(u), (x, 0, 1)),
    "antiderivative": lambda x, u: sp.integrate(sp.sin(u), x),
    "integrate_condition": lambda x, u: sp.integrate(sp.Piecewise((1, u > 1.5), (0, True)), (x, 0, 1)),
    "limit": lambda x, u: sp.limit(sp.sin(u), x, 0),
    "limit_at_infinity": lambda x, u: sp.limit(sp.exp(-u), x, sp.oo),
    "series": lambda x, u: sp.series(sp.sin(u), sp.sympify(x), 1, 3),
    "solve": lambda x, u: sp.solve(sp.log(u) - 1, x),
    "lambdify": lambda x, u: sp.lambdify(sp.sympify(x), sp.sin(u)),
    "coeff": lambda x, u: sp.sympify(u).coeff(x),
    "laplace_transform": lambda x, u: sp.laplace_transform(sp.sin(u), sp.sympify(x), s, noconds=True),
}


@pytest.fixture(params=[sp.Symbol, sn.Input], ids=["symbol", "input"])
def x(request):
    return request.param("x")


@pytest.mark.parametrize("name", SUPPORTED)
def test_operation_matches_plain_sympy(x, name):
    w, plain = sn.Param("w"), sp.Symbol("plain", real=True)
    expected = SUPPORTED[name](plain, 2 + sp.sin(2 * plain) + plain**3).doit().subs({plain: 0.7, y: 0.3})
    actual = SUPPORTED[name](x, 2 + sn.sin(w * x) + x**3)
    assert_close(value(actual, {x: 0.7, w: 2.0, y: 0.3}, prepared=True), float(expected))


@pytest.mark.parametrize("name", REJECTED)
def test_operation_raises(x, name):
    with pytest.raises(SymnetError):
        sn.Tensor(REJECTED[name](x, 1 + sn.sin(x) ** 2))


def test_free_symbols_are_exact(x):
    w = sn.Param("w", 2)
    expression = sp.sin(sn.sum(w * x))
    assert expression.free_symbols == {sp.sympify(x), sp.sympify(w)}
    assert expression.has(x) and expression.has(w) and expression.has(w[0]) and not expression.has(y)
    with pytest.raises(sp.PolynomialError):
        sp.Poly(expression, sp.sympify(x))


def test_evalf_with_substitution(x):
    w = sn.Param("w")
    assert_close(float(sp.exp(sn.sin(w * x)).evalf(subs={x: 1, w: 2})), np.exp(np.sin(2)))


def test_sum_over_an_index():
    v, i, k = sn.Input("v", 3), sp.Symbol("i", integer=True), sp.Symbol("k")
    total = sp.Sum(sp.exp(v[i]), (i, 0, 2))
    for spelling in (total, total.doit()):
        assert_close(value(spelling, {v: [1.0, 2, 3]}), np.exp([1, 2, 3]).sum())
    with pytest.raises(SymnetError, match="size of an axis"):
        sn.Tensor(sp.summation(v[k : k + 2].sum(), (k, 0, 1)))


def test_substitution_for_arrays():
    v, matrix, values = sn.Input("v", 2), sp.MatrixSymbol("M", 2, 2), np.array([[1.0, 2], [3, 4]])
    expression = sp.sin(sn.Tensor(matrix) @ v)
    substituted = sp.Lambda(v, expression)(2 * v).subs(matrix, sp.ImmutableMatrix(values))
    assert_close(value(substituted, {v: [1.0, 0.5]}), np.sin(values @ [2, 1]))
    assert_close(value(sp.transpose(sn.Tensor(matrix)), {matrix: values}), values.T)
    with pytest.raises(SymnetError, match="sn.grad"):
        sp.diff(sp.sin(expression @ v), matrix)


def test_substitution_for_a_slice():
    v = sn.Input("v", 3)
    u, data = v @ v * v[1], {v: [1.0, 2, 3]}
    assert_close(value(u.subs(v[1], 5), data), 35 * 5)
    assert_close(value(u.subs({v[0]: 0, v[1:]: [4, 5]}), data), 41 * 4)
    assert_close(value(sp.log(u).subs(v[1], 5), data), np.log(175))
    assert_close(value(sp.log(u).xreplace({v[1]: 5}), data), np.log(175))
    assert_close(value(sp.diff(u, v[1]).subs(v[1], 5), data, prepared=True), 10 + 3 * 25)
    with pytest.raises(SymnetError, match="limit"):
        sp.limit(sp.log(u), v[1], 0)


def test_substitution_for_an_intermediate_value():
    t = sn.Input("t")
    z = sn.define("z", 2 * t)
    u = sn.sin(z) + t
    assert_close(value(sp.exp(u).subs(z, 1), {t: 3.0}), np.exp(np.sin(1) + 3))
    assert_close(value(sn.grad(u, z).subs(z, 1), {t: 3.0}, prepared=True), np.cos(1))
    with pytest.raises(SymnetError, match="inside a derivative"):
        u.diff(t).subs(z, 1)


def test_substitution_rejects_duplicate_name():
    t = sn.Input("t")
    with pytest.raises(SymnetError, match="another variable named 't'"):
        sn.sin(t).subs(sp.Symbol("t"), 0)
    assert_close(value(sn.sin(t).subs(sp.Symbol("t"), t), {t: 1.0}), np.sin(1))
