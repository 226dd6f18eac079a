"""Derivatives as expressions, by `sn.grad`, by `sp.diff`, and of a user's own functions."""

import numpy as np
import pytest
import sympy as sp

import symnet
import symnet.frontend as sn
from symnet.errors import ShapeError, SymnetError
from tests.language_helpers import assert_close, value

a, b = sp.symbols("a b")
AT = {a: 0.7, b: -0.4}


def derived(expr, data):
    return value(expr, data, prepared=True)


@pytest.mark.parametrize("orders", [(0,), (0, 0), (0, 1), (1, 0, 0), (0, 0, 0, 0)], ids=str)
@pytest.mark.parametrize("outside", [lambda u: u, sp.sin, lambda u: sp.exp(u) * sp.cos(u)])
@pytest.mark.parametrize("plain", [False, True])
def test_diff_to_any_order(orders, outside, plain):
    variables = x, t = (a, b) if plain else (sn.Input("x"), sn.Input("t"))
    u = sn.sum(sn.tanh(sn.Tensor([1.0, 2.0]) * x + sn.Tensor(t) * x))
    expected = sp.diff(outside(sp.tanh(a + a * b) + sp.tanh(2 * a + a * b)), *((a, b)[k] for k in orders))
    actual = sp.diff(outside(u), *(variables[k] for k in orders))
    assert_close(derived(actual, {x: AT[a], t: AT[b]}), float(expected.subs(AT)), 1e-10)


def test_spellings_of_a_derivative():
    t = sn.Input("t")
    u = sn.Tensor([1, 2]) * t**3
    for second in (sp.diff(u, t, 2), sp.diff(u, (t, 2)), u.diff(t).diff(t), sp.Derivative(u, t, 2)):
        assert_close(derived(second, {t: 2.0}), [12, 24])
    assert_close(derived(sp.diff(u, sn.Input("unused")), {t: 2.0}), [0, 0])


def test_a_derivative_can_be_taken_at_a_point():
    x, t = sn.Input("x"), sn.Input("t")
    slope = sp.diff(sn.sin(2 * x + 3 * t), x)
    assert_close(derived(slope.subs({x: 0, t: 0}), {}), 2)
    assert_close(derived(slope.subs(x, t), {t: 0.1}), 2 * np.cos(0.5))


def test_gradient_jacobian_and_hessian():
    x, w, values = sn.Input("x", 3), sn.Param("w"), np.array([1.0, 2, 3])
    data, z = {x: values, w: 2.0}, w * x
    y = sn.sum(z**3)
    assert_close(derived(sn.grad(y, z), data), 12 * values**2)
    assert_close(derived(sn.grad(y, [x, w])[1], data), 12 * (values**3).sum())
    assert_close(derived(sn.jacobian(z[:2] ** 2, x), data), np.diag(8 * values)[:2])
    assert_close(derived(sn.hessian(y, x), data), np.diag(48 * values))
    assert_close(derived(sn.grad(sn.stop_gradient(x) @ x, x), data), values)


def test_an_element_of_an_input_is_a_variable_wherever_the_input_is_used():
    x = sn.Input("x", 2)
    u = x @ x + x[1] ** 3
    assert_close(derived(sp.diff(u, x[1]), {x: [1.0, 2]}), 16)
    assert_close(derived(sp.diff(u, x[1], 2), {x: [1.0, 2]}), 14)


def test_nothing_differentiates_silently_to_zero():
    t, x = sn.Input("t"), sn.Input("x", 3)
    u = sn.sum(x * t)
    for namesake in (sp.Symbol("t"), sp.Symbol("t", real=True), sp.Symbol("t", positive=True), sn.Input("t")):
        for expr in (u, sp.tanh(u), sp.tanh(t)):
            with pytest.raises(SymnetError, match="another variable named 't'"):
                sp.diff(expr, namesake)
    for wrt in (x, x[0], x * t):
        with pytest.raises(SymnetError, match="sn.grad"):
            sp.diff(sp.tanh(u), wrt)
    with pytest.raises(SymnetError, match="not computed from it"):
        sn.grad(u, 2 * x)
    with pytest.raises(SymnetError, match="not a real variable"):
        sn.grad(u, sn.Input("label", dtype=int))
    with pytest.raises(ShapeError, match="sn.jacobian"):
        sn.grad(x, x)


class bump(sp.Function):
    @staticmethod
    def definition(x, width):
        return sp.exp(-((x / width) ** 2))


class expanded(sp.Function):
    def _eval_expand_func(self, **hints):
        return sp.exp(-((self.args[0] / self.args[1]) ** 2))


class with_slope(bump):
    def fdiff(self, argindex=1):
        if argindex != 1:
            raise sp.core.function.ArgumentIndexError(self, argindex)
        x, width = self.args
        return -2 * x / width**2 * self


class straight_through(sp.Function):
    definition = sp.Lambda(a, sp.floor(a))

    def fdiff(self, argindex=1):
        return sp.cos(self.args[0])


@pytest.mark.parametrize("function", [bump, expanded, with_slope])
@pytest.mark.parametrize("by", [(), (a,), (b,), (a, b), (a, a, a)], ids=str)
def test_own_functions(function, by):
    expected, actual = bump.definition(a, b), sn.Tensor(function(a, b))
    for variable in by:
        expected, actual = expected.diff(variable), actual.diff(variable)
    assert_close(derived(actual, AT), float(expected.subs(AT)), 1e-11)


def test_an_own_slope_decides_every_derivative_and_leaves_the_value_exact():
    x, values = sn.Input("x", 3), np.array([-1.5, 0.25, 1e6 + 0.5])
    y = sn.Tensor(straight_through(x))
    assert (derived(y, {x: values}) == np.floor(values)).all()
    assert derived(y, {x: [np.inf, 0, 0]})[0] == np.inf
    for expected in (np.cos(values), -np.sin(values), -np.cos(values)):
        y = sn.grad(y.sum(), x)
        assert_close(derived(y, {x: values}), expected)


def test_sympy_may_differentiate_an_own_function_first():
    t = sn.Input("t")
    assert_close(derived(sp.diff(bump(2 * a, 1), a), {a: 0.5}), -4 / np.e)
    assert_close(derived(sp.diff(with_slope(2 * t, 1), t), {t: 0.5}), -4 / np.e)
    assert_close(derived(sp.diff(bump(2 * t, 1), t), {t: 0.5}), -4 / np.e)


class product(sp.Function):
    """Its slopes disagree with its definition, and one calls the function itself."""

    definition = sp.Lambda((a, b), a * b)

    def fdiff(self, argindex=1):
        return sp.exp(2 * self.args[0]) if argindex == 1 else 3 * self


@pytest.mark.parametrize("order", [1, 2, 9])
def test_an_own_slope_is_exact_at_any_order(order):
    y = sn.Tensor(product(a, b))
    for _ in range(order):
        y = y.diff(a)
    assert_close(derived(y, AT), 2 ** (order - 1) * np.exp(2 * AT[a]), 1e-14)


def test_an_own_slope_that_calls_its_function_gets_the_own_slopes_again():
    y = sn.Tensor(product(a, b))
    assert_close(derived(y.diff(b).diff(b).diff(b), AT), 27 * AT[a] * AT[b], 1e-14)
    assert_close(derived(y.diff(b).diff(a), AT), 3 * np.exp(2 * AT[a]), 1e-14)


def test_the_gradient_reads_as_the_users_own_slope():
    model = symnet.compile(straight_through(a) * b, params={a: 1.0, b: 2.0})
    assert (model.gradients[a], model.gradients[b]) == (b * sp.cos(a), sp.floor(a))


@pytest.mark.parametrize("formula", [sp.gamma(a), sp.gamma(a) / sp.gamma(b), sp.beta(a, b)], ids=str)
def test_plain_gradients_where_gamma_is_negative(formula):
    at = {a: -0.5, b: 1.25}
    model, expected = symnet.compile(formula, params=at), float(formula.diff(a).subs(at))
    assert_close(float(model.gradients[a].subs(at)), expected, 1e-12)
    assert_close(model.value_and_grad({})[1][a], expected, 1e-12)


@pytest.mark.parametrize("x", [sn.Input("x"), sp.Symbol("x")])
def test_sympy_does_not_take_a_tensor_for_a_constant(x):
    u = sn.sin(x) + x**3
    with pytest.raises(symnet.SymnetError, match="Integral"):
        sp.integrate(u, (x, 0, 1))
    with pytest.raises(symnet.SymnetError, match="limit or a series"):
        sp.limit(u, x, 0)
    with pytest.raises(symnet.SymnetError, match="limit or a series"):
        sp.series(sp.exp(u), sp.sympify(x), 0, 3)
    assert symnet.compile(output=sp.exp(u).xreplace({x: 0})).predict({}) == 1


def test_a_gradient_by_a_formula_that_sympy_merges_is_refused():
    v = sn.Input("v", 3)
    h = sp.exp(v)
    with pytest.raises(symnet.SymnetError, match="sympy merges"):
        sn.grad(sn.sum(h**2 + h), h)
