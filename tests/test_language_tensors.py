"""Tensors behave as NumPy's arrays do."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import scipy.special
import sympy as sp
import torch

import symnet.frontend as sn
from symnet.errors import IndexRangeError, ShapeError, SymnetError
from symnet.frontend.numpy_calls import CALLS
from symnet.frontend.source_locations import find_locations
from symnet.ir import find_nodes, ops, topological_sort
from tests.language_helpers import assert_close, value

RNG = np.random.default_rng(0)
n, m = sp.symbols("n m")


def declared(*shape):
    return sn.Input("x", *shape), RNG.normal(size=shape)


def random_key(rng, shape):
    """A key for NumPy, the same key with some of its index arrays as Inputs, and their data."""
    key, ours, data = [], [], {}
    for size in shape:
        kind = rng.choice(["slice", "slice", "int", "array", "input", "label"])
        if kind == "slice":
            start, stop = (rng.choice([None, *range(-7, 8)]) for _ in range(2))
            item = mine = slice(start, stop, rng.choice([None, 1, 2, 3, -1, -2]))
        elif kind == "int":
            item = mine = int(rng.integers(-size, size))
        elif kind == "array":
            item = mine = rng.integers(-size, size, [(2,), (3, 1)][rng.integers(2)])
        else:
            item = rng.integers(size, size=(2,) if kind == "input" else ())
            mine = sn.Input("i", item.shape, dtype=int)
            data[mine] = item
        key.append(item), ours.append(mine)
    if rng.random() < 0.5:
        start = rng.integers(len(key) + 1)
        stop = rng.integers(start, len(key) + 1)
        key[start:stop] = ours[start:stop] = [...]
    for _ in range(rng.integers(3)):
        at = rng.integers(len(key) + 1)
        key.insert(at, None), ours.insert(at, None)
    return tuple(key), tuple(ours), data


def test_random_keys_index_as_in_numpy():
    rng = np.random.default_rng(1)
    x, values = declared(4, 5, 3, 6)
    for _ in range(600):
        key, ours, data = random_key(rng, values.shape)
        assert x[ours].shape == values[key].shape, key
        assert_close(value(x[ours], {x: values, **data}), values[key])


@pytest.mark.parametrize(
    "key",
    [-1, 0, np.s_[1:], np.s_[:-1], np.s_[::2], np.s_[1::3], np.s_[::-1], np.s_[-2::-2], np.s_[-3:], np.s_[:2], [0, -1]],
    ids=str,
)
def test_a_symbolic_axis_is_indexed_for_any_length(key):
    x = sn.Input("x", n, 2)
    for length in (3, 4, 8):
        values = RNG.normal(size=(length, 2))
        assert_close(value(x[key], {x: values}, {n: length}), values[key])


def test_sizes_serve_as_positions_and_bounds():
    x, (table, rows) = sn.Input("x", n), declared(9, 2)
    data, sizes = {x: np.arange(4.0), table: rows}, {n: 4}
    assert value(x[n - 2], data, sizes) == 2
    assert_close(value(table[:n], data, sizes), rows[:4])
    assert_close(value(table[-n:], data, sizes), rows[-4:])
    assert_close(value(x[: n + 5], data, sizes), data[x])
    assert_close(value(sn.arange(1, n, 2), data, sizes), [1, 3])
    assert_close(value(x[n - 1 - sn.arange(n)], data, sizes), [3, 2, 1, 0])
    assert_close(value(x / n, data, sizes), data[x] / 4)
    assert_close(value(x.mean(), data, sizes), 1.5)
    assert sn.Input("y", n, 6).reshape(-1, 2).shape == (3 * n, 2)


def test_constant_masks_and_empty_lists_select():
    x, values = declared(3, 4)
    for key in (values > 0, np.s_[:, np.array([True, False, True, True])], [], [True, False, True]):
        assert_close(value(x[key], {x: values}), values[key])


@pytest.mark.parametrize(
    ("write", "error", "words"),
    [
        (lambda x: x[3], IndexRangeError, "3 is out of range"),
        (lambda x: x[:, [0, -5]], IndexRangeError, "-5 is out of range"),
        (lambda x: x[0, 0, 0], ShapeError, "too many"),
        (lambda x: x[..., ...], ShapeError, "ellipsis"),
        (lambda x: x[::0], ShapeError, "step"),
        (lambda x: x[1.0], SymnetError, "must be whole"),
        (lambda x: x[sn.Input("y")], SymnetError, "dtype=int"),
        (lambda x: x[x > 0], SymnetError, "sn.where"),
        (lambda x: x[np.array([True, False])], ShapeError, "mask of size 2"),
        (lambda x: x[sn.Input("y", dtype=int) :], ShapeError, "sn.arange"),
        (lambda x: x + x.T, ShapeError, r"\(3, 4\) and \(4, 3\)"),
        (lambda x: x @ x, ShapeError, r"\(3, 4\) and \(3, 4\)"),
        (lambda x: x @ np.ones(1), ShapeError, r"\(3, 4\) and \(1,\)"),
        (lambda x: x @ 2, ShapeError, "scale with"),
        (lambda x: x.reshape(5, -1), ShapeError, r"\(3, 4\) to \(5, -1\)"),
        (lambda x: x.reshape(-1, -1), ShapeError, "cannot reshape"),
        (lambda x: sn.Input("y", n).reshape(2, -1), ShapeError, "whole"),
        (lambda x: x.transpose(0), ShapeError, "order"),
        (lambda x: sn.sum(x, 2), ShapeError, "no axis 2"),
        (lambda x: sn.sum(x, (0, -2)), ShapeError, "twice"),
        (lambda x: sn.max(x[:0]), ShapeError, "empty"),
        (lambda x: sn.concat([x, x.T]), ShapeError, r"\(3, 4\) and \(4, 3\)"),
        (lambda x: sn.stack([x, x[0]]), ShapeError, r"\(3, 4\) and \(4,\)"),
        (lambda x: sn.pad(x, -1), ShapeError, "cannot pad"),
        (lambda x: sn.einsum("ij,ij", x, x.T), ShapeError, r"\(3, 4\) and \(4, 3\)"),
        (lambda x: sn.einsum("i->i", x), ShapeError, "one letter for each axis"),
        (lambda x: sn.einsum("ij->k", x), ShapeError, "result"),
        (lambda x: sn.one_hot(4, 4), IndexRangeError, "out of range"),
        (lambda x: sn.segment_sum(x, [0, -1, 1], 2), IndexRangeError, "-1"),
        (lambda x: sn.conv2d(x[None], np.ones((2, 1, 4, 4))), ShapeError, "does not fit"),
        (lambda x: sn.conv2d(x[None], np.ones((2, 3, 1, 1))), ShapeError, r"\(1, 3, 4\) and \(2, 3, 1, 1\)"),
        (lambda x: bool(x[0, 0] > 0), SymnetError, "truth value"),
        (lambda x: bool(x == x), SymnetError, "truth value"),
        (lambda x: x & (x > 0), SymnetError, "brackets"),
        (lambda x: np.asarray(x), SymnetError, "no values"),
        (lambda x: math.exp(x[0, 0]), SymnetError, "no value"),
        (lambda x: np.sinc(x), SymnetError, "NumPy's sinc"),
        (lambda x: np.add.reduce(x), SymnetError, "NumPy's add.reduce"),
        (lambda x: np.var(x, ddof=1), SymnetError, "ddof"),
        (lambda x: np.linalg.norm(x, 1), SymnetError, "NumPy's norm"),
        (lambda x: operator.iadd(np.ones(4), x), SymnetError, "'out'"),
        (lambda x: list(sn.Input("y", n)), ShapeError, "sn.scan"),
        (lambda x: x + 1j, SymnetError, "complex"),
        (lambda x: x + "1", SymnetError, "expected"),
        (lambda x: x + None, SymnetError, "expected"),
        (lambda x: x + [[1], [1, 2]], ShapeError, "equal lengths"),
        (lambda x: sn.Input("y", 2.5), ShapeError, "'y'"),
        (lambda x: sn.Input("y", -1), ShapeError, "'y'"),
        (lambda x: sn.Input("y", dtype=complex), SymnetError, "dtype"),
        (lambda x: sn.Input("y", 3, columns=["a"]), ShapeError, "columns"),
        (lambda x: sn.Input(3), SymnetError, "name"),
        (lambda x: sn.Param("W", n), ShapeError, "fixed sizes"),
    ],
)
def test_mistakes_fail_where_they_are_written(write, error, words):
    with pytest.raises(error, match=words):
        write(sn.Input("x", 3, 4))


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne"]
)
def test_operators_take_anything_on_either_side(name):
    combine, x, values = getattr(operator, name), sn.Input("x", 2, 3), np.array([[0.5, 1, 2], [3, 1.5, 4]])
    for other in (2, 1.5, np.float32(1.5), np.int8(2), np.array([1.0, 2, 3]), np.array([[1], [3]]), [1, 2.0, 3]):
        assert_close(value(combine(x, other), {x: values}), combine(values, other))
        assert_close(value(combine(other, x), {x: values}), combine(other, values))
    for other in (Fraction(3, 2), sp.Rational(3, 2)):
        assert_close(value(combine(x, other), {x: values}), combine(values, 1.5))


UFUNCS = [vars(np).get(name) or vars(scipy.special).get(name) for name in CALLS]


@pytest.mark.parametrize("ufunc", [u for u in UFUNCS if isinstance(u, np.ufunc)], ids=lambda u: u.__name__)
def test_ufuncs_give_what_they_give_on_arrays(ufunc):
    x, values = sn.Input("x", 2, 2), np.array([[0.2, 0.9], [0.5, 0.4]]) + (ufunc is np.arccosh)

    def write(x):
        operands = (x, values.T)[: ufunc.nin]
        return ufunc(*(t > 0.45 for t in operands) if "d" not in "".join(ufunc.types) else operands)

    assert_close(value(write(x), {x: values}), write(values))


def test_numpys_functions_give_what_they_give_on_arrays():
    x, values = declared(3, 4)
    for write in (
        lambda x: np.sum(x, 1, keepdims=True) * np.mean(x, axis=0) + np.max(x) - np.min(x, 0),
        lambda x: np.argmax(x, 1) + np.argmin(x) + np.size(x) + np.ndim(x) + np.shape(x)[0],
        lambda x: np.var(x, 0) + np.std(x, 1, keepdims=True) + np.linalg.norm(x) + np.linalg.norm(x, axis=0),
        lambda x: np.dot(values.T, x) + np.dot(x[0], x[1]) + np.dot(2, x[2]) + np.outer(x[0], x[1]),
        lambda x: np.concatenate([x, values], axis=1),
        lambda x: np.stack([np.ravel(x), np.reshape(np.transpose(x), 12), np.ravel(np.transpose(x, (0, 1)))], 1),
        lambda x: np.where(values > 0, np.clip(x, None, 0.5), np.clip(x, -0.1, None)) + np.broadcast_to(x[0], (3, 4)),
        lambda x: np.einsum("ij,kj->ik", x, values),
    ):
        assert_close(value(write(x), {x: values}), write(values))


def test_conditions_combine_count_and_convert():
    x, values = sn.Input("x", 4), np.array([-1.5, 0, 0.5, 2.5])
    for write in (
        lambda x: (x > -1) & ~(x > 1) | (x == 2.5),
        lambda x: (x > 0) ^ (x > 1),
        lambda x: (x > 0).sum(),
        lambda x: (x > 0)[::-1] * x,
        lambda x: x.astype(int),
        lambda x: x.astype(bool),
    ):
        assert_close(value(write(x), {x: values}), write(values))


@pytest.mark.parametrize(
    "shapes",
    [
        ((3,), (3,)),
        ((2, 3), (3,)),
        ((3,), (3, 2)),
        ((2, 3), (3, 4)),
        ((5, 2, 3), (3,)),
        ((3,), (5, 3, 2)),
        ((5, 1, 2, 3), (4, 3, 2)),
        ((1, 1), (1, 1)),
    ],
    ids=str,
)
def test_matmul_in_all_ranks(shapes):
    (a, left), (b, right) = (declared(*shape) for shape in shapes)
    for product in (a @ b, left @ b, a @ right):
        assert_close(value(product, {a: left, b: right}), left @ right)


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("ii", [(3, 3)]),
        ("iij->ji", [(3, 3, 2)]),
        ("ba", [(2, 3)]),
        ("i,j", [(2,), (3,)]),
        (",i->i", [(), (3,)]),
        ("ij,jk->", [(2, 3), (3, 4)]),
        ("ij,ij->ij", [(2, 1), (2, 3)]),
        ("...i,...i", [(4, 1, 3), (2, 3)]),
        ("i...j, j... -> ...i", [(2, 5, 3), (3, 5)]),
        ("ij,jk,kl,l->i", [(2, 3), (3, 4), (4, 5), (5,)]),
        ("bi,bj,bk,ijj->bk", [(2, 3), (2, 4), (2, 5), (3, 4, 4)]),
    ],
)
def test_einsum(spec, shapes):
    data = dict(declared(*shape) for shape in shapes)
    assert_close(value(sn.einsum(spec, *data), data), np.einsum(spec, *data.values()))


def test_einsum_never_multiplies_two_matrices_for_a_vector():
    result = sn.einsum("ij,jk,k->i", sn.Input("A", 9, 9), sn.Input("B", 9, 9), sn.Input("v", 9))
    assert [node.shape for node in find_nodes([result.node], ops.Contract)] == [(9,), (9,)]


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions(axis, keepdims):
    x, values = declared(2, 3, 4)
    for name in ("sum", "mean", "max", "min", "logsumexp"):
        oracle = getattr(scipy.special if name == "logsumexp" else np, name)
        assert_close(value(getattr(sn, name)(x, axis, keepdims), {x: values}), oracle(values, axis, keepdims=keepdims))
    for name in ("softmax", "log_softmax"):
        assert_close(
            value(getattr(sn, name)(x, axis), {x: 900 * values}), getattr(scipy.special, name)(900 * values, axis)
        )


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_argmax_takes_the_first_of_ties(axis):
    x, values = sn.Input("x", 3, 4, 5), RNG.integers(3, size=(3, 4, 5))
    assert sn.argmax(x, axis).node.kind == "int"
    assert_close(value(sn.argmax(x, axis), {x: values}), values.argmax(axis))
    assert_close(value(sn.argmin(x, axis, True), {x: values}), values.argmin(axis, keepdims=True))


def test_making_and_joining():
    x, values = declared(2, 3)
    for write in (
        lambda xp, x: xp.concat([x, 2 * x, x[:, :1]], axis=-1),
        lambda xp, x: xp.concat([x, x[0]], axis=None),
        lambda xp, x: xp.concat([x > 0, x < 0]),
        lambda xp, x: xp.stack([x, -x, x * x], axis=1),
        lambda xp, x: xp.stack([x[0, 0], 1.5]),
        lambda xp, x: xp.pad(x, ((1, 0), (2, 3))),
        lambda xp, x: xp.pad(x, 1),
        lambda xp, x: xp.where(x > 0, x, xp.arange(3)),
        lambda xp, x: xp.outer(x[0], x[:, 0]) + xp.zeros((3, 2)) - xp.ones(2),
        lambda xp, x: xp.arange(9, 0, -4) @ xp.eye(3) + xp.arange(0, 1.1, 0.5),
        lambda xp, x: xp.clip(x.T.reshape(-1, 3), -0.5, 0.5),
    ):
        assert_close(value(write(sn, x), {x: values}), write(np, values))
    assert_close(value(sn.pad(x, 1, -np.inf), {x: values}), np.pad(values, 1, constant_values=-np.inf))
    assert_close(value(sn.one_hot([[2, 0]], 3)), np.eye(3)[[[2, 0]]])
    assert_close(value(sn.Tensor([[x[0, 0], 1], [2, 3]]), {x: values}), [[values[0, 0], 1], [2, 3]])


def test_segments():
    x, ids = sn.Input("x", n, 2), sn.Input("ids", n, dtype=int)
    values, labels = 500 * RNG.normal(size=(6, 2)), np.array([2, 0, 2, 2, 3, 0])
    data, sizes = {x: values, ids: labels}, {n: 6, m: 4}
    groups = [values[labels == k] for k in range(4)]
    assert_close(value(sn.segment_sum(x, ids, m), data, sizes), [g.sum(0) for g in groups])
    assert_close(value(sn.segment_max(x, ids, m), data, sizes), [g.max(0, initial=-np.inf) for g in groups])
    weights = value(sn.segment_softmax(x, ids, m), data, sizes)
    for k in (0, 2, 3):
        assert_close(weights[labels == k], scipy.special.softmax(groups[k], 0))


@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2, "padding": 1}, {"stride": (3, 1), "padding": (0, 2), "dilation": 2}, {"padding": "same"}],
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_convolution_and_pooling(options):
    (_, image), (kernel, weights), x = declared(2, 9, 8), declared(3, 2, 3, 2), sn.Input("x", 2, n, 8)
    data, functional = {x: image, kernel: weights}, torch.nn.functional
    expected = functional.conv2d(torch.tensor(image), torch.tensor(weights), **options)
    assert_close(value(sn.conv2d(x, kernel, **options), data, {n: 9}), expected.numpy())
    for name in ("max_pool2d", "avg_pool2d"):
        expected = getattr(functional, name)(torch.tensor(image), (2, 3), options.get("stride"))
        assert_close(value(getattr(sn, name)(x, (2, 3), options.get("stride")), data, {n: 9}), expected.numpy())


def test_every_node_knows_the_users_line():
    x = sn.Input("x", 3)
    first = sn.softmax(x)
    second = sn.define("y", sp.log(first) * 2)
    locations = find_locations([second.node])
    line = x._provenance.location.line
    assert locations[first.node] == (__file__, line + 1)
    assert locations[second.node] == (__file__, line + 2)
    assert all(node in locations for node in topological_sort([second.node]) if node.args)
