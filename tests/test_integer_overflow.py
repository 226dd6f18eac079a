"""Integers are exact, or are taken as reals, or raise. They never wrap in silence."""

import math
import operator

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symnet as sn
from symnet.errors import IntegerOverflowError

BITS = {"float32": 32, "float64": 64}
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sn.maximum, max),
    (sn.minimum, min),
    (lambda a, b: abs(a) - b, lambda a, b: abs(a) - b),
    (lambda a, b: a // 7 + b, lambda a, b: a // 7 + b),
    (lambda a, b: a % 11 - b, lambda a, b: a % 11 - b),
    (lambda a, b: sn.where(a < b, a + 1, -b), lambda a, b: a + 1 if a < b else -b),
    (lambda a, b: sn.min(sn.stack([a, b])), min),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_integer_output_is_exact_or_raises(seed):
    rng, dtype = np.random.default_rng(seed), ("float32", "float64")[seed % 2]
    program = [(rng.integers(len(OPERATIONS)), *rng.integers(3 + k, size=2)) for k in range(4)]

    def run(values, side):
        for operation, first, second in program:
            values = [*values, OPERATIONS[operation][side](values[first], values[second])]
        return values[-1] + values[-2]

    v = sn.Input("v", 3, dtype=int)
    model, exact_count = sn.compile(output=run(list(v), 0), dtype=dtype), 0
    for _ in range(60):
        row = [
            int(rng.integers(-(2**bits), 2**bits))
            for bits in rng.choice([3, BITS[dtype] // 2, BITS[dtype] - 1], 3).tolist()
        ]
        try:
            assert int(model.predict({v: row})) == run(row, 1)
            exact_count += 1
        except IntegerOverflowError:
            assert max(map(abs, row)) > 8
    assert exact_count


@pytest.mark.parametrize("dtype", BITS)
def test_extremes_are_exact(dtype):
    limit = 2 ** (BITS[dtype] - 1)
    v, segments = sn.Input("v", 3, dtype=int), np.array([0, 1, 1])
    model = sn.compile(output=(sn.min(v), sn.max(v), sn.argmin(v), sn.segment_max(v, segments, 2)), dtype=dtype)
    for row in ([limit - 1, limit - 3, limit - 2], [2 - limit, 1 - limit, 3 - limit]):
        actual = [array.tolist() for array in model.predict({v: row})]
        assert actual == [min(row), max(row), 1, [row[0], max(row[1:])]]


def test_sums_of_positions_and_products_of_sizes():
    n = sp.Symbol("n")
    x = sn.Input("x", n)
    model = sn.compile(output=(sn.mean(sn.arange(n)), x[:1] + sn.sum(x) / n**2, x * n**2), dtype="float32")
    mean, _, scaled = model.predict({x: np.ones(100_000)})
    assert_allclose([mean, scaled[0]], [49_999.5, 1e10], rtol=1e-5)
    with pytest.raises(IntegerOverflowError, match="int32.*float64"):
        sn.compile(output=sn.sum(sn.arange(n)), dtype="float32").predict({n: 100_000})


@pytest.mark.parametrize("dtype", BITS)
def test_carry_that_overflows(dtype):
    n = sp.Symbol("n")
    factorial, _ = sn.scan(lambda product, k: (product * k, None), 1, sn.arange(1, n + 1))
    assert_allclose(sn.compile(output=sn.log(factorial), dtype=dtype).predict({n: 30}), math.lgamma(31), rtol=1e-6)
    model = sn.compile(output=factorial, dtype=dtype)
    assert model.predict({n: 12}) == math.factorial(12)
    with pytest.raises(IntegerOverflowError):
        model.predict({n: 30})


def test_index_that_overflows_is_out_of_range():
    i, table = sn.Input("i", dtype=int), sn.Tensor(np.arange(3.0))
    with pytest.raises(sn.IndexRangeError):
        sn.compile(output=table[i * i], dtype="float32").predict({i: [1, 65_536]})
    model = sn.compile(output=sn.where(i < 2, table[i * i], -1), dtype="float32")
    assert model.predict({i: [1, 65_536]}).tolist() == [1, -1]


def test_remainder_and_conversion_that_overflow():
    i, x = sn.Input("i", dtype=int), sn.Input("x")
    with pytest.raises(IntegerOverflowError):
        sn.compile(output=(i * i % 7) / 2, dtype="float32").predict({i: [3, 100_000]})
    with pytest.raises(IntegerOverflowError):
        sn.compile(output=x.astype(int), dtype="float32").predict({x: [1e10]})


def test_nanosecond_timestamps_keep_their_digits_beside_a_constant():
    t, origin = sn.Input("t", dtype=int), 1_700_000_000_000_000_000
    actual = sn.compile(output=(t - origin, t > origin + 1, t % 10**10)).predict({t: [origin + 1, origin + 2]})
    assert [array.tolist() for array in actual] == [[1, 2], [False, True], [1, 2]]


def make_predictor(output, backend, tmp_path, dtype="float64"):
    """Return a function from data with a batch axis to the output."""
    model = sn.compile(output=output, dtype=dtype)
    if backend != "onnx":
        return (model if backend == "kernels" else model.on(pytest.importorskip(backend))).predict
    onnxruntime = pytest.importorskip("onnxruntime")
    model.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

    def predict(data):
        try:
            return session.run(None, {name: np.array(values) for name, values in data.items()})[0]
        except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument as error:
            raise IntegerOverflowError(str(error)) from None

    return predict


each_backend = pytest.mark.parametrize("backend", ["kernels", "numpy", "torch", "onnx"])


@each_backend
def test_sum_that_overflows(backend, tmp_path):
    t, origin = sn.Input("t", 6, dtype=int), 17 * 10**17
    assert_allclose(make_predictor(sn.mean(t), backend, tmp_path)({"t": [[origin] * 6]}), [1.7e18])
    predict = make_predictor(sn.sum(t), backend, tmp_path)
    assert predict({"t": [[origin + 1, origin, 0, 0, 0, 2]]}).tolist() == [2 * origin + 3]
    with pytest.raises(IntegerOverflowError):
        predict({"t": [[0] * 6, [origin] * 6]})


@each_backend
def test_fibonacci_carry(backend, tmp_path):
    k = sn.Input("k", dtype=int)
    (value, _), _ = sn.scan(lambda pair, _: ((pair[1], pair[0] + pair[1]), None), (k, k), length=100)
    assert_allclose(make_predictor(value / 1, backend, tmp_path)({"k": [1]}), [float(sp.fibonacci(101))])


@each_backend
def test_large_constants_keep_their_digits(backend, tmp_path):
    t, origin = sn.Input("t", dtype=int), 17 * 10**17
    output = (t - origin) + (t - np.array([origin + 1, origin - 1]))
    assert make_predictor(output, backend, tmp_path)({"t": [origin + 2]}).tolist() == [[3, 5]]


@each_backend
def test_division_at_the_limits(backend, tmp_path):
    a, b = sn.Input("a", dtype=int), sn.Input("b", dtype=int)
    pairs = [(x, y) for x in (-(2**63), 1 - 2**63, 2**63 - 1, -7, 7) for y in (-1, -2, 7, -(2**63))][1:]
    data = dict(zip("ab", map(list, zip(*pairs))))
    predict = make_predictor(a // b, backend, tmp_path)
    assert predict(data).tolist() == [x // y for x, y in pairs]
    assert make_predictor(a % b, backend, tmp_path)(data).tolist() == [x % y for x, y in pairs]
    extreme = {"a": [-(2**63)], "b": [-1]}
    with pytest.raises(IntegerOverflowError):
        predict(extreme)
    assert make_predictor(a // b / 2 + a % b, backend, tmp_path)(extreme).tolist() == [2.0**62]
    assert make_predictor(a // -1 / 2, backend, tmp_path)({"a": extreme["a"]}).tolist() == [2.0**62]


EXACT_FORMULAS = {  # Each with an operand at which it fits in 64 bits, and whether it also fits in 32.
    "square": (lambda k: k**2 % 10, 4097, True),
    "large square": (lambda k: (k**2 - 1) % 10, 2**30 + 1, False),
    "quotient": (lambda k: (k + 1) ** 3 // 2 % 1000, 1200, True),
    "comparison": (lambda k: k**2 == k * k - 1, 4097, True),
    "two operations": (lambda k: (k * 10**10 + 1) % 7, 12345678, False),
    "offset": (lambda k: (k + 2**40) % 7, 3, False),
    "cancelled offset": (lambda k: (k + 2**40 - (2**40 - 1)) % 7, 2**30 + 1, True),
    "array": (lambda k: (k * np.array([10**17 + 1, 3]))[0] % 7, 11, False),
}


@pytest.mark.parametrize("dtype", BITS)
@pytest.mark.parametrize(("formula", "operand", "fits_32_bits"), EXACT_FORMULAS.values(), ids=EXACT_FORMULAS)
def test_powers_and_large_constants_are_exact_or_raise(formula, operand, fits_32_bits, dtype):
    model = sn.compile(output=formula(sn.Input("k", dtype=int)), dtype=dtype)
    if fits_32_bits or dtype == "float64":
        assert model.predict({"k": operand}) == formula(operand)
    else:
        with pytest.raises(IntegerOverflowError):
            model.predict({"k": operand})


def test_excluded_remainder_may_overflow():
    k = sn.Input("k", dtype=int)
    model = sn.compile(output=sn.where(k < 10**5, k**2 % 7 / 2, 0), dtype="float32")
    assert model.predict({k: [3, 10**6]}).tolist() == [1, 0]
    with pytest.raises(IntegerOverflowError):
        model.predict({k: 10**5 - 1})


def test_constant_beyond_64_bits():
    k = sn.Input("k", dtype=int)
    assert sn.compile(output=k < 10**20).predict({k: 2**63 - 1})
    with pytest.raises(IntegerOverflowError):
        sn.compile(output=(k + 10**20) % 7).predict({k: 1})


def test_linear_congruential_generator():
    def advance(state):
        return (1103515245 * state + 12345) % 2**31

    last, states = sn.scan(lambda state, _: (advance(state), state), sn.Input("seed", dtype=int), length=20)
    expected = [42]
    for _ in range(20):
        expected.append(advance(expected[-1]))
    actual = sn.compile(output=(states, last)).predict({"seed": 42})
    assert [*actual[0], actual[1]] == expected


def test_large_constant_array_is_saved_exactly(tmp_path):
    t, origin = sn.Input("t", dtype=int), 17 * 10**17 + 1
    sn.compile(output=t - np.array([origin])).save(tmp_path / "model.safetensors")
    assert sn.load(tmp_path / "model.safetensors").predict({"t": origin + 1}).tolist() == [1]
