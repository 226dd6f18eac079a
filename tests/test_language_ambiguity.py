"""An ambiguous spelling raises an error that gives both meanings, and the unambiguous ones keep working."""

import copy

import numpy as np
import pytest
import sympy as sp

import symnet as sn
from tests.language_helpers import assert_close, value

RNG = np.random.default_rng(0)
n = sp.Symbol("n")
K = sp.MatrixSymbol("K", 2, 2)


@pytest.mark.parametrize("function", [sp.exp, sp.log, sp.sin, sp.cosh])
@pytest.mark.parametrize("matrix", [K, -n * K, K * K.T + K, sp.MatrixSymbol("S", n, n)], ids=str)
def test_matrix_function_is_rejected(function, matrix):
    with pytest.raises(sn.SymnetError, match="applyfunc.*matrix function"):
        sn.Tensor(function(matrix))


def test_elementwise_matrix_spellings():
    values = RNG.normal(size=(2, 2))
    for spelling in (K.applyfunc(sp.exp), sn.exp(K), sp.exp(sn.Tensor(K))):
        assert_close(value(spelling, {K: values}), np.exp(values))
    assert_close(value(sp.tanh(K), {K: values}), np.tanh(values))
    assert_close(value(sp.exp(K[:, :1]), {K: values}), np.exp(values[:, :1]))


X, y, column = sn.Input("X", 3, 2), sn.Input("y", 3), sn.Input("column", 3, 1)
ids, dense = sn.Input("ids", 3, dtype=int), sn.nn.Dense(1, 2, 1, sn.nn.relu)

DECLARED_COLUMNS = {
    "input": column,
    "product": X @ sn.Param("W", 2, 1),
    "dense": dense(X),
    "scaled": sp.tanh(dense(X)) * y[:, None],
    "embedding": sn.Param("E", 5, 1)[ids],
    "scan": sn.scan(lambda carry, row: (carry, dense(row)), 0, X)[1],
    "stack": sn.stack([dense(row) for row in X]),
    "transpose": sn.Input("row", 1, 3).T,
    "slice": X[:, :1],
    "index_list": X[:, [0]],
    "reduction": sn.Input("cube", 3, 4, 1).sum(1),
    "segment_sum": sn.segment_sum(column, ids, 3),
    "gradient": sn.grad(sn.sum(column**2), column),
    "matrix_symbol": sn.Tensor(sp.MatrixSymbol("v", 3, 1)),
    "matrix": sn.Tensor(sp.Matrix(sp.symbols("a b c"))),
}


@pytest.mark.parametrize("name", DECLARED_COLUMNS)
def test_declared_column_is_rejected(name):
    with pytest.raises(sn.ShapeError, match=r"\[\.\.\., 0\].*\[None\]"):
        DECLARED_COLUMNS[name] - y
    assert (DECLARED_COLUMNS[name][..., 0] - y).shape == (3,)
    assert (DECLARED_COLUMNS[name] - y[None]).shape == (3, 3)
    assert (DECLARED_COLUMNS[name].reshape(-1, 1) - y).shape == (3, 3)


@pytest.mark.parametrize(
    "combine",
    [
        lambda c, v: v * c,
        lambda c, v: c == v,
        lambda c, v: c < np.arange(3),
        lambda c, v: sn.where(v > 0, c, 0),
        lambda c, v: np.maximum(c, v),
        lambda c, v: sp.sin(c) - sp.cos(v),
        lambda c, v: sp.Max(c, v),
        lambda c, v: sp.Piecewise((c, v > 0), (0, True)),
        lambda c, v: sp.sin(c) < sp.sin(v),
        lambda c, v: X[v.astype(int), c.astype(int)],
    ],
)
def test_column_check_covers_each_operation(combine):
    with pytest.raises(sn.ShapeError, match="all pairs"):
        sn.Tensor(combine(column, y))
    assert sn.Tensor(combine(y[:, None], y)).shape == (3, 3)


def test_column_check_with_symbolic_size():
    with pytest.raises(sn.ShapeError, match="all pairs"):
        dense(sn.Input("X", n, 2)) - sn.Input("y", n)


def test_deliberate_broadcasting():
    scale = sn.Param("scale", 1, 1)
    for deliberate in (
        X.sum(1, keepdims=True),
        sn.define("d", sp.exp(y[:, None]) * scale),
        y[None].T,
        sn.stack([y], axis=1),
        np.arange(3.0)[:, None],
        sn.zeros((3, 1)),
    ):
        assert (deliberate - y).shape == (3, 3)
    assert (column - sn.Input("other", 4)).shape == (3, 4)
    assert (column - sn.Input("one", 1)).shape == (3, 1)
    assert (scale - y).shape == (1, 3)


x, t, w = sn.Input("x"), sn.Input("t"), sn.Param("w", init=2.0)
residual, plain, single = w * x - t, sp.Symbol("plain"), sn.Input("single", 1)

BATCH_STATISTICS = {
    "mean": lambda: x.mean(),
    "mean_over_axis": lambda: x.mean(0),
    "sum": lambda: x / np.sum(x),
    "norm": lambda: x / np.linalg.norm(x),
    "std": lambda: np.std(residual),
    "max": lambda: sn.max(abs(residual)),
    "min": lambda: residual.min(),
    "argmax": lambda: sn.argmax(residual),
    "softmax": lambda: sn.softmax(residual),
    "logsumexp": lambda: sn.logsumexp(residual),
    "centered": lambda: residual - residual.mean(),
    "centered_symbol": lambda: plain - sn.mean(plain),
    "centered_single_element": lambda: single - single.mean(),
    "normalized": lambda: sn.exp(x) / sn.exp(x).sum(),
    "ratio_of_sums": lambda: sn.sum(x * t) / sn.sum(x**2),
    "weighted_mean": lambda: sn.sum(t * residual**2) / sn.sum(t),
    "rmse": lambda: sn.sqrt(sn.define("L", sn.mean(residual**2)) + 1e-8),
    "rmse_of_loss": lambda: sn.nn.mse(w * x, t) ** 0.5,
    "rmse_in_sympy": lambda: sp.sqrt(sn.mean(residual**2)),
    "covariance": lambda: sn.mean(x * residual) - sn.mean(2 * x) * sn.mean(residual),
}


@pytest.mark.parametrize("name", BATCH_STATISTICS)
def test_batch_statistic_is_rejected(name):
    with pytest.raises(sn.ShapeError, match="over all rows.*each row's own value"):
        sn.Tensor(BATCH_STATISTICS[name]())


def test_harmless_scalar_reductions():
    square = residual**2
    for spelling, expected in [
        (sn.sum(square), 25),
        (w * sn.sum(x), 6),
        (sn.nn.mse(w * x, t) + 0.5 * sn.nn.l2(w), 27),
        (sn.mean(square) / w**2 - sn.mean(abs(residual)) * t, 1.25),
        (sp.Add(sn.mean(square), sn.mean(residual)), 30),
        (sn.where(x > 0, sn.mean(square), 0), 25),
        (sn.exp(-sn.sum(square)) + np.linalg.norm(residual), np.exp(-25) + 5),
        (sn.nn.squared_error(x, t) / sn.nn.absolute_error(x, t), 2),
        (sn.sqrt(sn.mean(w**2)) + sn.max(w), 4),
        (x.max(axis=()), 3),
        (sn.mean(single) ** 2, 16),
    ]:
        assert_close(value(spelling, {x: 3.0, t: 1.0, w: 2.0, single: [4.0]}), expected)


@pytest.mark.parametrize("z", [residual, sn.Param("V", 1, 3) @ y], ids=["scalar", "one_element"])
@pytest.mark.parametrize(
    "center",
    [
        lambda z: z - z.mean(),
        lambda z: -sn.mean(z) + z,
        lambda z: 3 * z - 3 * sn.mean(z),
        lambda z: (z + 1) / w + z.mean() * -1 / w,
    ],
)
def test_scaled_centering_is_rejected(center, z):
    with pytest.raises(sn.ShapeError, match="over all rows"):
        center(z)


def test_centering_in_sympy_is_rejected():
    with pytest.raises(sn.ShapeError, match="over all rows"):
        sn.Tensor((3 * n - 3 * plain).subs({n: residual, plain: sn.mean(residual)}))


def test_harmless_reductions_beside_their_operand():
    data, z = {x: 3.0, t: 1.0, w: 2.0, single: [4.0]}, w * single
    assert_close(value(sn.nn.squared_error(x, t) + 0.5 * sn.nn.mse(x, t), data), 6)
    assert_close(value(sn.sqrt(sn.mean(z**2)) + z, data), [16])
    for centered in (z - z.mean(-1), z - sn.logsumexp(z), z - z.max(), z / z.sum() - 1):
        assert_close(value(centered, data), [0])


def test_constant_column_against_a_prediction():
    weights, target = sn.Param("weights", 2), np.array([[1.0], [2], [3]])
    prediction = X @ weights
    for column in (target, target.tolist(), sn.Tensor(target) / 2, np.arange(3.0).reshape(-1, 1)):
        with pytest.raises(sn.ShapeError, match="all pairs"):
            prediction - column
        assert (prediction[None] - column).shape == (3, 3)
    for deliberate in (np.arange(3.0)[:, None], sn.Tensor(target).reshape(-1, 1)):
        assert (prediction - deliberate).shape == (3, 3)
    assert (y - target).shape == (3, 3)


def test_column_scaling_is_accepted():
    gain, square = sn.Param("gain", 3), sn.Input("square", 3, 3)
    data = {column: [[1.0], [2], [0]], gain: [1.0, 2, 4], square: np.eye(3), y: [5.0, 6, 7]}
    assert_close(value(column * gain, data), np.outer([1, 2, 0], [1, 2, 4]))
    assert_close(value(sp.Abs(column) / sp.Abs(gain), data), np.outer([1, 2, 0], [1, 0.5, 0.25]))
    assert_close(value(sn.where(column > 0, square, y), data), [[1, 0, 0], [0, 1, 0], [5, 6, 7]])
    for ambiguous in (lambda: column - gain, lambda: column * (np.ones((3, 3)) @ gain), lambda: column * (gain * y)):
        with pytest.raises(sn.ShapeError, match="all pairs"):
            ambiguous()


@pytest.mark.parametrize(
    ("compare", "expected"),
    [
        (lambda: sp.sign(y) == t, [False, True, True]),
        (lambda: sp.sign(y) != t, [True, False, False]),
        (lambda: sp.sign(y) == sp.sign(t), [False, True, True]),
        (lambda: sp.floor(y) == 0, [False, True, False]),
        (lambda: 0.0 != sp.floor(y), [True, False, True]),  # noqa: SIM300
        (lambda: 2 * sp.floor(y) == plain + 5, [False, False, True]),
        (lambda: sp.sign(y) == np.array([-1, 0, 0]), [True, False, False]),
        (lambda: (sp.sign(y) > 0) == (sp.sign(t) > 0), [False, True, True]),
    ],
)
def test_sympy_comparison_is_a_condition(compare, expected):
    data, expected = {y: [-2.0, 0.5, 3], t: 1.0, plain: 1.0}, np.array(expected)
    assert value(compare(), data).tolist() == expected.tolist()
    assert_close(value(sn.mean(compare()), data), expected.mean())
    assert_close(value(100 * compare() + t, data), 100 * expected + 1)
    assert value((t > 0) & ~compare(), data).tolist() == (~expected).tolist()
    assert_close(value(sp.Piecewise((2, compare()), (3, True)), data), 3 - expected)
    assert value(copy.deepcopy(compare()), data).tolist() == expected.tolist()


def test_sympy_comparison_keeps_its_truth_value():
    assert sp.sign(y) == sp.sign(y)
    assert sp.sign(y) != sp.Function("undefined")(y)
    assert [sp.floor(y), 0, sp.sign(y)].index(sp.sign(y)) == 2
    assert (plain + 1 == n) is False


def test_plain_symbol_comparison_is_rejected():
    for use in (
        lambda: sn.where(plain == 0, 1, sp.sin(plain) / plain + t),
        lambda: (sp.floor(plain) != n) * y,
        lambda: (y > 0) & (plain == 0),
        lambda: sn.mean(plain == n),
    ):
        with pytest.raises(sn.SymnetError, match="compared the formulas.*constant flag"):
            use()


@pytest.mark.parametrize("mode", ["on", "off"])
def test_python_flag_is_a_constant(mode):
    flag = plain == (plain if mode == "on" else n)
    for spelling in (flag * t, t * flag, sn.where(flag, t, 0), (mode == "on") * t):
        assert_close(value(spelling, {t: 2.0}), 2 * (mode == "on"))


def test_sum_of_cancelled_formula_is_rejected():
    with pytest.raises(sn.ShapeError, match="dropped their axes"):
        sn.sum(sp.exp(y) / sp.exp(y))
    assert_close(value(sn.sum(sp.exp(y) - sp.exp(y))), 0)


def test_float_condition_is_rejected():
    for mask in (y, np.array([0, 0, -1e9]), (y > 0) * -1e9):
        with pytest.raises(sn.SymnetError, match="mask != 0.*mask == 0"):
            sn.where(mask, 1, 2)


def test_indicator_conditions():
    indicator = (y > 0).astype(float)
    joined = [
        sn.pad(sn.ones(2), (1, 0)),
        sn.pad(sn.zeros(1), (0, 2), 1.0),
        sn.concat([sn.zeros(1), indicator[1:]]),
        sn.ones(3) - sn.eye(3)[0],
        sn.one_hot([1, 2], 3).sum(0),
    ]
    for mask in (indicator, 1 - sn.one_hot(0, 3) * (1 - indicator), np.array([0.0, 1, 1]), ids, *joined):
        assert_close(value(sn.where(mask, 1, 2), {y: [-1.0, 1, 2], ids: [0, 1, 7]}), [2, 1, 1])


B, v = sp.MatrixSymbol("B", 2, 2), sp.MatrixSymbol("v", 2, 1)
SUBSTITUTIONS = {
    "mapping": lambda formula, rule: formula.subs(rule),
    "pairs": lambda formula, rule: formula.subs(zip(rule, rule.values())),
    "in_turn": lambda formula, rule: formula.subs(K, rule[K]).subs(B, rule[B]).subs(v, rule[v]),
    "xreplace": lambda formula, rule: formula.xreplace(rule),
    "replace": lambda formula, rule: formula.replace(K, rule[K]).replace(B, rule[B]).replace(v, rule[v]),
}


@pytest.mark.parametrize("name", SUBSTITUTIONS)
def test_tensor_replaces_matrix_symbol(name):
    left, right, vector = sn.Input("left", 2, 2), sn.Input("right", 2, 2), sn.Input("vector", 2)
    a, b, c = RNG.normal(size=(2, 2)), RNG.normal(size=(2, 2)), RNG.normal(size=2)
    rule, data = {K: left, B: sp.Abs(right), v: 2 * vector}, {left: a, right: b, vector: c}
    b, c = abs(b), 2 * c[:, None]
    for formula, expected in [
        (K * B, a @ b),
        (K.T * B + K**2, a.T @ b + a @ a),
        (sp.Trace(K * B) + K[0, 1], np.trace(a @ b) + a[0, 1]),
        ((K * v).applyfunc(sp.tanh), np.tanh(a @ c)),
    ]:
        assert_close(value(SUBSTITUTIONS[name](formula, rule), data), expected)
    with pytest.raises(sn.SymnetError, match="matrix function"):
        sn.Tensor(SUBSTITUTIONS[name](sp.exp(K), rule))


def test_matrix_lambda_takes_tensors():
    left, right = sn.Input("left", 2, 2), sn.Input("right", 2, 2)
    a, b = RNG.normal(size=(2, 2, 2))
    assert_close(value(sp.Lambda((K, B), K * B)(left, right), {left: a, right: b}), a @ b)
