"""The vector routines against mpmath and NumPy, compiled for CPUs with and without wide vectors and FMA."""

import ctypes
import math
import platform
import re
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import mpmath as mp
import numpy as np
import pytest

from symnet.codegen import vector_math
from symnet.codegen.assembly import Module, current
from symnet.codegen.vector import Vec, constant
from symnet.codegen.vector_math import fitting
from symnet.codegen.vector_math.coefficients import COEFFICIENTS
from symnet.ir.functions import FUNCTIONS

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

HOST = [name for name, present in llvm.get_host_cpu_features().items() if present]
CPUS = {"host": (llvm.get_host_cpu_name(), HOST), "generic": ("generic", [])}
if "avx512f" in HOST:
    CPUS["avx2"] = ("haswell", ["avx2", "fma"])
ELEMENTS = {"float32": "float", "float64": "double", "int32": "i32", "int64": "i64"}
RENAMED = {"abs": "absolute", "max": "maximum", "min": "minimum", "pow": "power", "int": "to_whole"}
OPERATORS = {"add", "sub", "mul", "div", "neg", "lt", "le", "eq", "ne", "and", "or", "not", "where", "real"}
SAMPLES = {"float32": 20_000, "float64": 150}  # For each range. Doubles are checked against mpmath, which is slow.

reals = pytest.mark.parametrize("dtype", ["float32", "float64"])
integers = pytest.mark.parametrize("dtype", ["int32", "int64"])


def routine(name):
    if name.startswith("polygamma"):
        return lambda x: vector_math.polygamma(constant(int(name[9:]), x.element), x)
    return getattr(vector_math, RENAMED.get(name, name))


def plain(name, *operands):
    with np.errstate(all="ignore"):
        if name.startswith("polygamma"):
            return FUNCTIONS["polygamma"].array_function(np, int(name[9:]), *operands)
        return FUNCTIONS[name].array_function(np, *operands)


def write_loop(function, dtype, cpu, count, scalars=()):
    """The module, and the result's type, of a loop over `count` arrays. Those in `scalars` are loaded as scalars."""
    features, size = CPUS[cpu][1], np.dtype(dtype).itemsize
    lanes = (64 if "avx512f" in features else 32 if "avx2" in features else 16) // size
    module = Module(ELEMENTS[f"float{8 * size}"], f"i{8 * size}", lanes, frozenset(features))
    parameters = ["i64 %n", "ptr %out", *(f"ptr %in{k}" for k in range(count))]
    with (
        module.define("run", parameters, '"min-legal-vector-width"="512"', "external"),
        current().loop("0", "%n", 1 if len(scalars) == count else lanes) as i,
    ):
        operands = []
        for k in range(count):
            x = Vec("", ELEMENTS[dtype], 0 if k in scalars else lanes)
            address = current().compute(f"getelementptr {x.element}, ptr %in{k}, i64 {i}")
            operands.append(Vec(current().load(f"load {x.type}, ptr {address}, align 4"), x.element, x.lanes))
        result = function(*operands)
        address = current().compute(f"getelementptr {result.element}, ptr %out, i64 {i}")
        current().store(f"store {result}, ptr {address}, align 4")
    return module, next(name for name, element in ELEMENTS.items() if element == result.element)


def machine(cpu):
    name, features = CPUS[cpu]
    flags = ",".join(f"+{feature}" for feature in features)
    return llvm.Target.from_default_triple().create_target_machine(cpu=name, features=flags, jit=True)


def compiled(function, dtype, cpu, count=1, scalars=()):
    module, result_type = write_loop(function, dtype, cpu, count, scalars)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    engine = llvm.create_mcjit_compiler(parsed, machine(cpu))
    engine.finalize_object()

    def run(*operands):
        n = len(operands[0])
        arrays = [np.empty(n + 16, result_type), *(np.pad(np.asarray(x, dtype), (0, 16), "edge") for x in operands)]
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(arrays))
        signature(engine.get_function_address("run"))(n, *(array.ctypes.data for array in arrays))
        return arrays[0][:n]

    return run


@cache
def kernel(name, dtype, cpu):
    return compiled(routine(name), dtype, cpu, 2 if name in BINARY else 1)


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def clipped(function):
    """mpmath is slow on arguments that are far past where the result has overflowed or settled."""
    return lambda x: function(max(min(x, mp.mpf(2000)), mp.mpf(-2000)))


BINARY = ("pow", "hypot", "atan2", "mod", "floordiv", "max", "min", "mix")
EXACT = {
    **{name: getattr(mp, name) for name in ["log", "log1p", "sqrt", "hypot", "sin", "cos", "tan", "atan2"]},
    **{name: getattr(mp, name) for name in ["asin", "acos", "atan", "asinh", "acosh", "atanh"]},
    **{name: clipped(getattr(mp, name)) for name in ["exp", "expm1", "sinh", "cosh", "tanh", "erf", "erfc"]},
    **{f"polygamma{n}": lambda x, n=n: mp.polygamma(n, x) for n in (0, 1, 2, 3, 4, 8)},
    "pow": mp.power,
    "sigmoid": clipped(logistic),
    "sigmoid_slope": clipped(lambda x: logistic(x) * logistic(-x)),
    "softplus": lambda x: max(x, 0) + clipped(lambda y: mp.log1p(mp.exp(-abs(y))))(x),
    "sech2": clipped(lambda x: mp.sech(x) ** 2),
    "normal_cdf": clipped(mp.ncdf),
    "normal_pdf": clipped(mp.npdf),
    "loggamma": lambda x: mp.loggamma(x).real,
}


@cache
def documented_bounds():
    """The manual's table is the one that is tested: (name, dtype, with FMA) -> ulps."""
    text, bounds = (Path(__file__).parents[1] / "docs" / "vector-maths.md").read_text(encoding="utf-8"), {}
    columns = [("float32", True), ("float32", False), ("float64", True), ("float64", False)]
    for names, cells in re.findall(r"^\| (`[^|]*) ((?:\| [\d.]+ ){4})\|$", text, re.MULTILINE):
        for name in re.findall(r"`(.*?)`", names):
            for column, cell in zip(columns, cells.split("|")[1:]):
                bounds[re.sub(r"\((\d+), x\)", r"\1", name), *column] = float(cell)
    return bounds


def bound(name, dtype, cpu):
    return documented_bounds()[name, dtype, not {"fma", "neon"}.isdisjoint(CPUS[cpu][1])]


def arguments(name, dtype, count, seed=0):
    """Points of the function's domain, at every scale and near its zeros and ends."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    reach = math.log(info.max)

    def draw():
        signs = rng.choice([-1, 1], count)
        everywhere = np.exp(rng.uniform(math.log(info.smallest_subnormal), reach, count))
        near = signs * 2 ** rng.uniform(-info.nmant, 0, count)
        turns = np.floor(2 ** rng.uniform(0, 32, count)) * (np.pi / 2)
        ranges = [rng.uniform(-end, end, count) for end in (1, 3, 10, math.sqrt(2.4 * reach), 1.2 * reach)]
        return np.concatenate([*ranges, signs * everywhere, near, signs * (rng.integers(1, 3, count) + near), turns])

    x = draw().astype(dtype)
    if name == "pow":  # Results of all sizes, from bases near 1 and far from it.
        x = np.abs(x[(x != 0) & (np.abs(x) != 1)])
        return x, (rng.uniform(-1.2, 1.05, len(x)) * reach / np.log(x.astype(float))).astype(dtype)
    if name in BINARY:
        y = draw().astype(dtype)
        return np.tile(x, 2), np.concatenate([y, rng.permutation(y)])
    if "gamma" in name or name in ("log", "sqrt", "acosh"):
        return (np.abs(x[x != 0]) + (name == "acosh"),)
    return (x[np.abs(x) < 1] if name in ("asin", "acos", "atanh") else x[x > -1] if name == "log1p" else x,)


def exactly(name, *operands):
    """The true values, as doubles and what their rounding left over."""
    with mp.workdps(30):
        values = [EXACT[name](*(mp.mpf(float(x)) for x in point)) for point in zip(*operands)]
        return np.array([float(v) for v in values]), np.array([float(v - float(v)) for v in values])


def ulps(got, true, rest=0.0):
    """Errors, in units of the last place of the true value. An infinity or NaN is either right or infinitely wrong."""
    with np.errstate(all="ignore"):
        rounded = true.astype(got.dtype)
        unit = np.spacing(np.minimum(np.abs(rounded), np.finfo(got.dtype).max * 0.75))
        errors = np.abs((got - true) - rest) / unit
    same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    return np.where(np.isfinite(got) & np.isfinite(rounded), errors, np.where(same, 0, np.inf))


def worst_errors(name, dtype, count, seed=0):
    """For each CPU, the largest error and its operands."""
    operands = arguments(name, dtype, count, seed)
    true = exactly(name, *operands) if dtype == "float64" else [plain(name, *(x.astype(float) for x in operands))]
    for cpu in CPUS:
        errors = ulps(kernel(name, dtype, cpu)(*operands), *true)
        yield cpu, errors.max(), [x[errors.argmax()] for x in operands]


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-30, 0.5, 1, 2, 2.5, 3, 2.0**info.nmant + 1, 1e30, info.max]
    return np.array([*sizes, np.inf, *(-float(size) for size in sizes), -np.inf, np.nan], dtype)


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def assert_close(got, true, limit, *operands):
    wrong = ulps(got, true.astype(float)) > limit
    wrong |= (true == 0) & (np.signbit(got) != np.signbit(true))
    assert not wrong.any(), np.column_stack([*operands, got, true])[wrong][:10].tolist()


def test_every_row_has_a_routine():
    rows = {name for name, row in FUNCTIONS.items() if row.definition is None} - OPERATORS
    assert {RENAMED.get(name, name) for name in rows} == set(vector_math.__all__)


@reals
@pytest.mark.parametrize("name", EXACT)
def test_accuracy(name, dtype):
    for cpu, error, operands in worst_errors(name, dtype, SAMPLES[dtype] // (5 if "gamma" in name else 1)):
        assert error <= bound(name, dtype, cpu), (cpu, operands)


@reals
@pytest.mark.parametrize("name", EXACT)
def test_edges(name, dtype):
    x = edges(dtype)
    if "gamma" in name:
        x = x[~np.signbit(x)]
    operands = pairs(x) if name in BINARY else (x,)
    true = plain(name, *(x.astype(float) for x in operands))
    if name == "loggamma":  # SciPy overflows at the least subnormal.
        true[1] = -math.log(x[1])
    for cpu in CPUS:  # SciPy's own error in doubles is a few ulps.
        assert_close(kernel(name, dtype, cpu)(*operands), true, bound(name, dtype, cpu) + 4, *operands)


@reals
@pytest.mark.parametrize("name", [name for name in EXACT if "gamma" in name])
def test_gamma_of_negative_numbers(name, dtype):
    x = -np.concatenate([np.random.default_rng(0).uniform(0, 30, 60), [1e-3, 0.5, 1.5, 3.001, 2.999, 200.25]])
    x = x.astype(dtype)
    true, _ = exactly(name, x)
    poles = np.array([-1, -2, -7, -1000], dtype)
    # loggamma and the even orders have zeros here, near which only the absolute error is small.
    order = int(name[9:] or 0)
    scale = np.maximum(np.abs(true), 0 if order % 2 else math.factorial(order))
    for cpu in CPUS:
        errors = np.abs(kernel(name, dtype, cpu)(x) - true) / scale / np.finfo(dtype).eps
        assert errors.max() <= 4 * bound(name, dtype, cpu), (cpu, x[errors.argmax()])
        np.testing.assert_array_equal(kernel(name, dtype, cpu)(poles), plain(name, poles))


@reals
@pytest.mark.parametrize("name", ["abs", "sign", "floor", "ceil", "max", "min", "mod", "floordiv"])
def test_exact_functions_of_reals(name, dtype):
    special = np.concatenate([edges(dtype), np.array([0.1, -0.1, 0.3, 6, -6, 7], dtype)])
    special = pairs(special) if name in BINARY else (special,)
    operands = [np.concatenate(parts) for parts in zip(special, arguments(name, dtype, 500))]
    for cpu in CPUS:
        got, true = kernel(name, dtype, cpu)(*operands), plain(name, *operands)
        if name in ("max", "min"):  # NumPy does not say which of two zeros is the larger.
            got, true = got + 0, true + 0
        assert_close(got, true, 0, *operands)


@integers
@pytest.mark.parametrize("name", ["abs", "sign", "floor", "ceil", "max", "min", "mod", "floordiv", "mix"])
def test_functions_of_integers(name, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array(
        [low, low + 1, high - 1, high, *range(-7, 8), *np.random.default_rng(0).integers(low, high, 20)], dtype
    )
    operands = pairs(x) if name in BINARY else (x,)
    for cpu in CPUS:
        np.testing.assert_array_equal(kernel(name, dtype, cpu)(*operands), plain(name, *operands))


@pytest.mark.parametrize(
    ("name", "dtype", "values"),
    [
        ("mod", "int32", [0, -1, 3, -7]),
        ("floordiv", "int32", [0, -1, 3, -7]),
        ("max", "float32", [0.0, np.nan]),
        ("min", "float64", [1.0, np.nan]),
    ],
)
def test_constant_operands(name, dtype, values):
    x = np.array([-(2**31), *range(-9, 9)], dtype) if dtype == "int32" else edges(dtype)
    for value in values:
        after = compiled(lambda x, value=value: routine(name)(x, constant(value, x.element)), dtype, "host")
        before = compiled(lambda x, value=value: routine(name)(constant(value, x.element), x), dtype, "host")
        np.testing.assert_array_equal(after(x), plain(name, x, np.full_like(x, value)))
        np.testing.assert_array_equal(before(x), plain(name, np.full_like(x, value), x))


@reals
@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 8, 9, -1, -2, -3, -8, 0.5, -0.5, 1.5, -1.5, -2.5, 0.3, np.inf])
def test_constant_exponents(exponent, dtype):
    x = np.concatenate([edges(dtype), *arguments("sin", dtype, 2000)])
    got = compiled(lambda x: vector_math.power(x, constant(exponent, x.element)), dtype, "host")(x)
    true = plain("pow", x.astype(float), np.full_like(x, exponent).astype(float))
    if -8 <= exponent < 0:  # As the manual says, these may give 0 for a subnormal.
        true = np.where((got == 0) & (np.abs(true) < np.finfo(dtype).tiny), np.copysign(0, true), true)
    assert_close(got, true, min(abs(exponent), 8) + 2, x)


@reals
def test_powers_that_fit_are_exact(dtype):
    points = [(x, y) for x in range(-100, 101) for y in range(54) if abs(x**y) < 2 ** np.finfo(dtype).nmant]
    for cpu in CPUS:
        np.testing.assert_array_equal(kernel("pow", dtype, cpu)(*zip(*points)), [x**y for x, y in points])


@reals
def test_values_that_people_check_by_eye(dtype):
    known = {"exp": 1, "sigmoid": 0.5, "sigmoid_slope": 0.25, "sech2": 1, "normal_cdf": 0.5, "erfc": 1, "cosh": 1}
    for cpu in CPUS:
        assert {name: kernel(name, dtype, cpu)([0])[0] for name in known} == known
        x = np.concatenate([np.linspace(-50, 50, 200_001), [np.inf]])
        for name in ("tanh", "sech2", "sigmoid", "normal_cdf", "erf"):
            assert np.abs(kernel(name, dtype, cpu)(x)).max() == 1, (name, cpu)
        assert np.abs(kernel("tanh", dtype, cpu)(x[np.abs(x) > 20])).min() == 1


@reals
def test_to_whole(dtype):
    for cpu in CPUS:
        run = kernel("int", dtype, cpu)
        assert run([0, -0.0, 0.9, 1, 7.5, -0.1, -3, 2**30]).tolist() == [0, 0, 0, 1, 7, -1, -3, 2**30]
        assert (run([np.nan, np.inf, -np.inf, 1e30, -1e30, 2.0 ** (8 * np.dtype(dtype).itemsize - 1)]) < 0).all()


@pytest.mark.parametrize("dtype", ELEMENTS)
def test_unit(dtype):
    h = np.array([0, 255, 256, 12345678, 2**31 - 256, 2**31 - 1]).astype(dtype)
    got = kernel("unit", dtype, "host")(h)
    np.testing.assert_array_equal(got, plain("unit", np.minimum(h.astype(np.int64), 2**31 - 1)))
    assert got.min() > 0 and got.max() < 1


@pytest.mark.parametrize("name", [*EXACT, "mod", "floordiv", "max"])
def test_scalars_give_what_vectors_do(name):
    x = np.repeat(np.array([-1e30, -3.3, -0.4, 0, 0.7, 1.9, 12, 1e30, np.nan], "float32"), 16)
    operands = (x, np.roll(x, 32)) if name in BINARY else (x,)
    expected = kernel(name, "float32", "host")(*operands)
    for scalars in [(0,), (1,), (0, 1)] if name in BINARY else [(0,)]:
        got = compiled(routine(name), "float32", "host", len(operands), scalars)(*operands)
        assert ulps(got, expected.astype(float)).max() <= 2


@cache
def flag_switch():
    """A function that turns x86's flushing of subnormal arguments and results on, or off again."""

    def switch(x):
        slot = current().slot("i32")
        current().store(current().call("void", "llvm.x86.sse.stmxcsr", ("ptr", slot)))
        flags = Vec(current().load(f"load i32, ptr {slot}"), "i32")
        current().store(f"store {flags ^ 0x8040}, ptr {slot}")
        current().store(current().call("void", "llvm.x86.sse.ldmxcsr", ("ptr", slot)))
        return x

    return compiled(switch, "int32", "host", scalars=(0,))


def flushed(run, *operands):
    flag_switch()([0])
    try:
        return run(*operands)
    finally:
        flag_switch()([0])


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="sets the flags of x86")
@pytest.mark.parametrize("name", EXACT)
def test_flushing_subnormals_changes_only_tiny_results(name):
    assert flushed(kernel("exp", "float32", "host"), [-100]) == 0 < kernel("exp", "float32", "host")([-100])
    operands = arguments(name, "float32", 500)
    normal = np.all(np.abs(operands) > np.finfo("float32").tiny, axis=0)
    operands = [x[normal] for x in operands]
    for cpu in CPUS:
        run = kernel(name, "float32", cpu)
        np.testing.assert_allclose(flushed(run, *operands), run(*operands), rtol=1e-6, atol=1e-36)


@pytest.mark.parametrize(
    ("first", "second", "extra"),
    [
        ("tanh", "sech2", 4),
        ("sigmoid", "sigmoid_slope", 1),
        ("sigmoid", "softplus", 12),
        ("normal_cdf", "normal_pdf", 1),
    ],
)
def test_pairs_share_their_instructions(first, second, extra):
    alone = str(write_loop(routine(first), "float32", "host", 1)[0])
    both = str(write_loop(lambda x: [routine(second)(x), routine(first)(x)][1], "float32", "host", 1)[0])
    assert both.count("\n") - alone.count("\n") <= extra
    assert both.count("fdiv") == 1 and "then" not in both


def test_sin_and_cos_share_their_polynomials():
    alone = str(write_loop(vector_math.sin, "float32", "host", 1)[0])
    both = str(write_loop(lambda x: vector_math.sin(x) + vector_math.cos(x), "float32", "host", 1)[0])
    assert both.count("fmuladd") == alone.count("fmuladd") > 0


def test_the_coefficients_are_those_that_the_fitter_finds():
    with mp.workdps(fitting.DIGITS):
        p, _, error = fitting.minimax(fitting.FITS["atanh"], 1)
    assert [float(c) for c in p] == COEFFICIENTS["atanh", "double"]
    assert error < 2.0**-56
