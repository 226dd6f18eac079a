"""ONNX Runtime gives the outputs that the plain evaluator and the kernels give."""

import itertools
import sys

import numpy as np
import onnx
import pytest
import sympy as sp

import symnet as sn
from symnet import nn
from symnet.extras import require
from symnet.ir import FUNCTIONS, build, evaluate, legacy, ops
from tests.export_cases import FAMILIES, expected_outputs, family, n, random_case
from tests.test_functions import NAMES, exact, operands

onnxruntime = pytest.importorskip("onnxruntime", reason="ONNX Runtime has no build for Python 3.15")

TOLERANCE = {"float64": 1e-11, "float32": 2e-5}
RNG = np.random.default_rng(0)


@pytest.fixture
def exported(tmp_path):
    def session(model, **keywords):
        path = tmp_path / "model.onnx"
        model.export_onnx(path, **keywords)
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    return session


def run(session, data):
    return session.run(None, {entry.name: np.asarray(data[entry.name]) for entry in session.get_inputs()})


def assert_all_close(found, expected, tolerance=1e-11):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(exported, name, dtype):
    model, data, sizes = family(name, dtype)
    found = run(exported(model, key="key"), data | {"key": 7})
    assert_all_close(found, expected_outputs(model, data, sizes, 7), TOLERANCE[dtype])


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(exported, seed):
    dtype = "float64" if seed % 4 else "float32"
    model, data, sizes = random_case(seed, dtype)
    found = run(exported(model, key="key"), data | {"key": seed})
    assert_all_close(found, expected_outputs(model, data, sizes, seed), TOLERANCE[dtype])


@pytest.mark.parametrize("name", ["mlp", "lstm", "rbm", "gat"])
def test_the_kernels_agree(exported, name):
    model, data, _ = family(name)
    key = model.next_key()
    model.counters.calls -= 1
    assert_all_close(run(exported(model, key="key"), data | {"key": key}), [model.predict(data)])


def test_noise_is_fresh_for_each_row_and_run(exported):
    session = exported(sn.compile(output=sn.Input("x") + sn.random.normal()))
    first, second = (run(session, {"x": np.zeros(4000)})[0] for _ in range(2))
    assert abs(first.mean()) < 0.1 and abs(first.std() - 1) < 0.1 and abs(np.corrcoef(first, second)[0, 1]) < 0.1


def scalar_function(exported, name, nodes, columns, dtype):
    nodes = [x if isinstance(x.op, ops.Const) else ops.Input(f"x{k}")() for k, x in enumerate(nodes)]
    session = exported(sn.compile(output=sn.Tensor(legacy.apply(name, *nodes)), dtype=dtype))
    return run(session, {f"x{k}": np.asarray(column, dtype) for k, column in enumerate(columns)})[0]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", NAMES)
def test_each_function_against_mpmath(exported, name, dtype):
    nodes, columns = operands(name)
    found = scalar_function(exported, name, nodes, columns, dtype)
    np.testing.assert_allclose(found, exact(name, columns), rtol={"float64": 1e-12, "float32": 3e-5}[dtype])


SIZES = [
    0,
    1e-30,
    1e-9,
    1e-4,
    0.3,
    0.75,
    1 - 2**-20,
    1,
    1 + 2**-20,
    1.5,
    2,
    2.0625,
    5.25,
    8.75,
    12.25,
    25.5,
    80.5,
    1e30,
]
EDGES = np.float32([*SIZES, np.inf, *np.negative(SIZES[1:]), -np.inf, np.nan]).astype(float)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", [name for name in NAMES if FUNCTIONS[name].array_function and name != "int"])
def test_each_function_at_the_edges(exported, name, dtype):
    nodes, _ = operands(name)
    points = EDGES
    if name in ("loggamma", "polygamma"):  # Not at the poles, nor next to 1, where SciPy's digits run out.
        points = EDGES[((EDGES > 0) | (np.round(EDGES) != EDGES)) & (np.abs(EDGES - 1) != 2**-20)]
    columns = np.array(
        list(itertools.product(*([int(x.legacy_attr)] if isinstance(x.op, ops.Const) else points for x in nodes)))
    ).T
    leaves = [x if isinstance(x.op, ops.Const) else build.placeholder(x.legacy_attr, columns[0].shape) for x in nodes]
    [expected] = evaluate(
        [legacy.apply(name, *leaves)], {x: c for x, c in zip(leaves, columns) if not isinstance(x.op, ops.Const)}
    )
    with np.errstate(over="ignore"):
        expected = expected.astype(dtype)
    found = scalar_function(exported, name, nodes, columns, dtype)
    np.testing.assert_allclose(found, expected, {"float64": 1e-12, "float32": 3e-6}[dtype], np.finfo(dtype).tiny)


@pytest.mark.parametrize("order", range(4))
def test_polygamma_of_each_order(exported, order):
    columns = [np.full(6, float(order)), np.array([1e-3, 0.4, 3.0, 250.0, -0.3, -7.6])]
    found = scalar_function(exported, "polygamma", [build.const(order), build.iota(1)], columns, "float64")
    np.testing.assert_allclose(found, exact("polygamma", columns), rtol=1e-12)


def test_loggamma_next_to_its_zeros(exported):
    columns = [np.array([1 - 2**-20, 1 + 2**-20, 2 - 2**-20, 2 + 2**-20])]
    found = scalar_function(exported, "loggamma", [build.iota(1)], columns, "float64")
    np.testing.assert_allclose(found, exact("loggamma", columns), rtol=1e-14)


def test_integers_and_truth_values(exported):
    i, j = sn.Input("i", dtype=int), sn.Input("j", dtype=int)
    outputs = (i // j, i % j, abs(i) * j, i != j, sn.where(i > 0, j > 0, j < 0), sn.one_hot(abs(j), 4), i / 2)
    a, b = np.array([7, -7, 7, -7, 5, 3]), np.array([2, 2, -2, -2, 0, 3])
    found = run(exported(sn.compile(output=outputs)), {"i": a, "j": b})
    with np.errstate(divide="ignore"):
        expected = [a // b, a % b, abs(a) * b, a != b, np.where(a > 0, b > 0, b < 0), np.eye(4)[abs(b)], a / 2]
    assert_all_close(found, expected)
    assert [x.dtype for x in found[2:5]] == [np.int64, bool, bool]


def test_softmax_of_huge_and_masked_logits(exported):
    z = sn.Input("z", 3)
    session = exported(sn.compile(output=(sn.softmax(z), sn.logsumexp(z), sn.argmax(z)), dtype="float32"))
    found = run(session, {"z": np.float32([[1e6, 1e6 + 1, -np.inf]])})
    assert_all_close(found, [[[1 / (1 + np.e), 1 / (1 + 1 / np.e), 0]], [1e6 + np.log1p(np.e)], [1]], 1e-6)


def test_names_are_any_text_and_the_batch_axis_is_free(exported):
    names = ["v0", "output", 'say "权重"\n', "batch"]
    x, y, z, shared = *(sn.Input(name, 2) for name in names[:3]), sn.Input(names[3], 2, shared=True)
    session = exported(sn.compile(output={"output": x + y * z + shared, "same": x, 3: shared * 2}))
    assert [entry.name for entry in session.get_inputs()] == names
    assert [entry.name for entry in session.get_outputs()] == ["output_", "same", "3"]
    for rows in (0, 1, 4):
        values = [*RNG.normal(size=(3, rows, 2)), RNG.normal(size=2)]
        expected = [values[0] + values[1] * values[2] + values[3], values[0], 2 * values[3]]
        assert_all_close(run(session, dict(zip(names, values))), expected)


def test_sizes_come_from_axes_or_else_are_inputs(exported):
    x, steps = sn.Input("x", 2 * n + 1), sp.Symbol("steps")
    doubled, history = sn.scan(lambda c, _: (2 * c, c), x[1::2], length=steps)
    session = exported(sn.compile(output=(doubled, history, x[::-2], x[1::2][::2])), batch=False)
    for length, count in [(1, 2), (7, 0), (9, 3)]:
        v = RNG.normal(size=length)
        expected = [v[1::2] * 2**count, 2.0 ** np.arange(count)[:, None] * v[1::2], v[::-2], v[1::2][::2]]
        assert_all_close(run(session, {"x": v, "steps": count}), expected)


def test_diagonals_hessians_and_empty_segments(exported):
    m, ids = sn.Input("m", 3, 3), sn.Input("ids", 3, dtype=int)
    trace = sn.einsum("ii->", m)
    outputs = (sn.grad(trace**2, m), sn.hessian(trace**3, m), sn.segment_max(m, ids, 4))
    model, data = sn.compile(output=outputs), {"m": RNG.normal(size=(3, 3, 3)), "ids": RNG.integers(4, size=(3, 3))}
    assert_all_close(run(exported(model), data), expected_outputs(model, data, {}))


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_maximum_keeps_nan(exported, dtype):
    x, values = sn.Input("x", 3), np.where(np.eye(4, 3), np.nan, [1, 3, 2]).astype(dtype)
    model = sn.compile(output=(sn.max(x), sn.segment_max(x, np.zeros(3, int), 1)[0], sp.Max(x, 2)), dtype=dtype)
    assert_all_close(run(exported(model), {"x": values}), [values.max(1), values.max(1), np.maximum(values, 2)])


@pytest.mark.parametrize("length", [1, 2, 5])
def test_slices_of_a_symbolic_axis(exported, length):
    def slices(x):
        return x[1:], x[:-1][::-1], x[1:][::-2], x[::-3], x[-1]

    values = RNG.normal(size=length)
    session = exported(sn.compile(output=slices(sn.Input("x", n))), batch=False)
    assert_all_close(run(session, {"x": values}), slices(values))


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_fails(exported, index):
    x, i = sn.Input("x", 3), sn.Input("i", dtype=int)
    for output in (x[i], sn.segment_sum(x[:1], i[None], 3)):
        with pytest.raises(Exception, match="out of data bounds"):
            run(exported(sn.compile(output=output)), {"x": np.zeros((2, 3)), "i": [index, 1]})


def test_a_dense_network_is_only_products_sums_and_activations(tmp_path):
    sn.compile(sp.S.One, output=nn.MLP([3, 4, 2])(sn.Input("x", 3))).export_onnx(tmp_path / "mlp.onnx")
    operators = {node.op_type for node in onnx.load(tmp_path / "mlp.onnx").graph.node}
    assert operators <= {"MatMul", "Transpose", "Add", "Relu", "Identity"}


def test_a_refused_export_leaves_the_file_alone(tmp_path):
    path, x = tmp_path / "model.onnx", sn.Input("x")
    path.write_bytes(b"before")
    with pytest.raises(sn.SymnetError, match="no output"):
        sn.compile(x**2).export_onnx(path)
    with pytest.raises(sn.SymnetError, match="key must be a name"):
        sn.compile(output=x).export_onnx(path, key="x")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"before"]


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(sn.SymnetError, match=r'pip install "\.\[onnx\]"'):
        require("onnx", "onnx")
