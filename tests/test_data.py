"""Data as it comes, and bad input."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sympy as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal

import symnet as sn
from symnet.model import batch, binder
from symnet.model.fit import training_batch
from tests.model_cases import decay, decaying, labelled, network, same_params, x, y

X = np.random.default_rng(0).integers(0, 4, (9, 5)).astype(np.float64)
Y = np.arange(9) % 3
T = sp.Symbol("T")


@pytest.fixture(scope="module")
def model():
    return network("float32")


def bind(loss, data, **options):
    compiler = sn.compile(loss, **options).compiler
    return compiler.binder(compiler.terms).bind(data)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.astype(np.float32).tobytes(), np.float32, offset=1).reshape(array.shape)


def in_pandas(array, dtype=None):
    return (pd.DataFrame if array.ndim == 2 else pd.Series)(array, index=np.arange(len(array))[::-1]).astype(dtype)


CONTAINERS = {
    "list": lambda v: v.tolist(),
    "list of arrays": list,
    "tuple": tuple,
    "fortran": np.asfortranarray,
    "strided": lambda v: np.repeat(v[::-1], 2, axis=0)[::-2],
    "read-only": read_only,
    "unaligned": unaligned,
    "unmasked": np.ma.masked_array,
    "pandas": in_pandas,
    "nullable int": lambda v: in_pandas(v, "Int16"),
    "nullable float": lambda v: in_pandas(v, "Float32"),
    "categorical": lambda v: in_pandas(v, "category"),
    "tensor": lambda v: torch.tensor(v * 1.0, requires_grad=True),
    "bfloat16": lambda v: torch.tensor(v).bfloat16(),
    **{name: lambda v, name=name: v.astype(name) for name in ("u1", "u8", ">i4", ">f4", "f2", "g", "O")},
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_any_container_gives_the_same_result(model, name):
    assert model.loss({x: CONTAINERS[name](X), "y": CONTAINERS[name](Y), "other": "text"}) == model.loss({x: X, y: Y})


def test_tables_by_column_name():
    data = decaying()
    frame = pd.DataFrame({"note": "text", "u": data["u"], "t": data["t"]}, index=range(50, 29, -1))
    formula = decay()
    assert formula.loss(frame) == formula.loss(data) == formula.loss(frame.to_records())

    point = sn.Input("point", columns=["t", "u"])
    for given in (frame, data, {point: frame}, {"point": frame[["t", "u"]].to_numpy()}):
        assert_array_equal(bind(sn.sum(point), given).feed.arrays[point.node], frame[["t", "u"]])
    with pytest.raises(sn.DataError, match="'point' needs a column 'u'"):
        bind(sn.sum(point), frame[["t"]])
    with pytest.raises(sn.DataError, match="'point', row 1, has text.*column 'u'"):
        bind(sn.sum(point), {"t": [1, 2], "u": [1, "2"]})


def spoilt(array, value, dtype=None):
    array = array.astype(dtype or type(value))
    array[(4, 2)[: array.ndim]] = value
    return array


BAD = [
    ({y: Y}, "no input 'x'"),
    ({x: X, "x": X, y: Y}, "2 entries named 'x'"),
    ({x: X.T, y: Y}, r"'x' must have shape \(5,\), or \(rows, 5\).*\(5, 9\)"),
    ({x: X, y: Y[:, None]}, "'y' must have shape"),
    ({x: X[0], y: Y}, "'x'.*shared=True"),
    ({x: X, y: Y[:8]}, "'y' has 8 rows.*'x' has 9"),
    ({x: X[:0], y: Y[:0]}, "'x' has no rows"),
    ({x: [], y: []}, "'x' has no rows"),
    ({x: [*X[:4].tolist(), [1.0]], y: Y[:5]}, r"'x', row 4, has shape \(1,\)"),
    ({x: spoilt(X, np.nan), y: Y}, "'x', row 4, .*nan"),
    ({x: spoilt(X, np.inf), y: Y}, "'x', row 4, .*inf"),
    ({x: spoilt(X, -np.inf), y: Y}, "'x', row 4, .*-inf"),
    ({x: spoilt(X, 1e39), y: Y}, "'x', row 4, .*too large for float32"),
    ({x: spoilt(X, 10**400, object), y: Y}, "'x', row 4, .*too large"),
    ({x: spoilt(X, 1j), y: Y}, "'x', row 4, .*complex"),
    ({x: spoilt(X, "1", object), y: Y}, "'x', row 4, .*text"),
    ({x: spoilt(X, "1", object).tolist(), y: Y}, "'x', row 4, .*text"),
    ({x: spoilt(X, None, object), y: Y}, "'x', row 4, .*None"),
    ({x: np.ma.masked_invalid(spoilt(X, np.nan)), y: Y}, "'x', row 4, .*masked"),
    ({x: list(np.ma.masked_equal(spoilt(X, 7.0), 7)), y: Y}, "'x', row 4, .*masked"),
    ({x: X, y: pd.array(spoilt(Y, None, object), "Int64")}, "'y', row 4, .*missing"),
    ({x: X, y: Y.astype("M8[s]")}, "'y', row 0, .*date"),
    ({x: X, y: spoilt(Y, -1)}, "'y', row 4, has -1"),
    ({x: X, y: spoilt(Y, 3)}, "'y', row 4, has 3.*0 to 2"),
    ({x: X, y: spoilt(Y, 1.5)}, "'y', row 4, has 1.5"),
    ({x: X, y: spoilt(Y, np.nan)}, "'y', row 4, has nan"),
    ({x: X, y: spoilt(Y, np.inf)}, "'y', row 4, has inf"),
    ({x: X, y: spoilt(Y, 2**32)}, "'y', row 4, has 4294967296"),
    (X, "must map each input"),
    ((X, Y), "must map each input"),
    ([{x: X, y: Y}, {x: X, y: spoilt(Y, 3)}], "chunk 1: input 'y', row 4"),
    (iter([{x: X, y: Y}]), "read once"),
]


@pytest.mark.parametrize("data, message", BAD)
def test_bad_data_is_named_before_any_parameter_changes(model, data, message):
    before = dict(model.params)
    with pytest.raises(sn.DataError, match=message):
        model.fit(data, batch_size=2, shuffle=False)
    with pytest.raises(sn.DataError, match="validation: "):
        model.fit({x: X, y: Y}, validation=data)
    assert same_params(model.params, before)


def test_a_mask_of_minus_infinity_is_data():
    mask, w = sn.Input("mask", 3), sn.Param("w", 3)
    masked = sn.compile(-sn.log(sn.softmax(w + mask)[y]))
    history = masked.fit({mask: [[0, 0, -np.inf], [0, -np.inf, 0]], y: [0, 0]}, epochs=2)
    assert history.loss[0] == pytest.approx(np.log(2)) and history.loss[1] < history.loss[0]


def test_every_row_with_an_infinity_is_tried_and_the_harmful_one_is_named():
    mask, extra, w = sn.Input("mask", 3), sn.Input("extra"), sn.Param("w", 3)
    masked = sn.compile(-sn.log(sn.softmax(w + mask)[y]) + extra * w[0])
    data = {mask: np.tile([0, 0, -np.inf], (5000, 1)), extra: np.zeros(5000), y: np.zeros(5000)}
    for leaf, at, message in ((mask, (4321, 0), "'mask', row 4321, .*-inf"), (extra, 77, "'extra', row 77, has -inf")):
        bad = data | {leaf: data[leaf].copy()}
        bad[leaf][at] = -np.inf
        with pytest.raises(sn.DataError, match=message):
            masked.fit(bad, shuffle=False)
    assert masked.counters.steps == 0


@pytest.mark.parametrize("sign", ["positive", "nonnegative", "negative", "nonpositive"])
def test_data_must_have_the_sign_that_its_symbol_assumes(sign):
    s, unit = sp.Symbol("s", **{sign: True}), -1 if sign in ("negative", "nonpositive") else 1
    size = sn.compile(output=abs(s))  # sympy has made it s or -s.
    assert size.predict({s: [0, 2 * unit]}).tolist() == [0, 2] and size.predict({s: unit}) == 1
    with pytest.raises(sn.DataError, match="'s', row 1, has .*declared"):
        size.predict({s: [unit, -unit]})
    with pytest.raises(sn.DataError, match="'s' has .*declared"):
        size.predict({s: -unit})


@pytest.mark.parametrize("wrong, dtype", [(-2, "float32"), (3, "float64")])
def test_a_computed_one_hot_label_is_checked_but_a_comparison_is_not(wrong, dtype):
    shifted = sn.compile(output=sn.one_hot(y + 1, 4), dtype=dtype)
    assert_array_equal(shifted.predict({y: [-1, 2]}), np.eye(4)[[0, 3]])
    assert shifted.text().endswith("e_{y + 1}")
    with pytest.raises(sn.IndexRangeError, match="row 1"):
        shifted.predict({y: [0, wrong]})
    assert not sn.compile(output=(sn.arange(3) == y).astype(float)).predict({y: wrong}).any()


table, ids = sn.Param("table", 4), sn.Input("ids", 2, 3, dtype=int)
INDEXED = {
    "gather": sn.sum(table[ids]),
    "named, reshaped and reversed": sn.sum(table[sn.define("flat", ids.T.reshape(6))[::-1]]),
    "one_hot": sn.sum(sn.one_hot(ids, 4)),
    "segment": sn.sum(sn.segment_sum(sn.ones(3), ids[1], 4) * table),
    "scan": sn.scan(lambda total, pair: (total + table[pair[1]], total), 0.0, ids.T)[0],
}


@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.parametrize("wrong", [-1, 4])
def test_indices_are_checked_wherever_they_are_used(name, wrong):
    values = np.full((3, 2, 3), 3)
    bind(INDEXED[name], {ids: values})
    values[2, 1, 2] = wrong
    with pytest.raises(sn.IndexRangeError, match=rf"'ids', row 2, element \[1, 2\], has {wrong}"):
        bind(INDEXED[name], {ids: values})


@pytest.mark.parametrize("name", ["segment", "scan"])
def test_elements_that_index_nothing_may_be_anything(name):
    assert bind(INDEXED[name], {ids: [[-5, 9, 9], [0, 1, 3]]}).rows == 1


def test_an_index_is_checked_against_its_own_rows_size():
    values, at = sn.Input("values", T), sn.Input("at", dtype=int)
    assert bind(values[at], {values: [[1, 2, 3], [4]], at: [2, 0]}).rows == 2
    with pytest.raises(sn.IndexRangeError, match="'at', row 1, has 1.*size 1"):
        bind(values[at], {values: [[1, 2, 3], [4]], at: [2, 1]})


def test_rows_of_different_sizes_give_what_they_give_alone():
    words = sn.Input("words", T, 2)
    ragged = sn.compile(sn.sum(words) / (T + 1), output=words * T)
    rows = [np.arange(2.0 * length).reshape(length, 2) for length in (3, 1, 0, 5)]
    for given in (rows, [row.tolist() for row in rows], pd.Series(rows)):
        assert ragged.loss({words: given}) == pytest.approx(np.mean([row.sum() / (len(row) + 1) for row in rows]))
        for result, row in zip(ragged.predict({words: given}), rows, strict=True):
            assert_array_equal(result, row * len(row))


def test_sizes_are_bound_and_must_agree():
    first, second = sn.Input("first", T), sn.Input("second", 2 * T + 1)
    both = sn.sum(first) + sn.sum(second)
    assert bind(sn.sum(second), {second: np.ones(7)}).feed.sizes == {T: 3}
    assert bind(sn.sum(sn.arange(T)), {T: 4}).feed.sizes == {T: 4}
    for loss, data, message in [
        (both, {first: np.ones(2), second: np.ones(7)}, "is 7 for input 'second', but 5 for input 'first'"),
        (both, {first: [[1], [1, 2]], second: np.ones((2, 3))}, "'second' in row 1"),
        (both, {first: [[1], [1, 2]], second: [[1] * 3, [1] * 5, [1]]}, "3 rows"),
        (sn.sum(second), {second: np.ones(6)}, "is 6 for input 'second'"),
        (sn.sum(first), {first: [[1], [[2]]]}, "row 1"),
        (sn.sum(sn.arange(T)), {}, "size T"),
    ]:
        with pytest.raises(sn.DataError, match=message):
            bind(loss, data)


def test_an_input_may_lend_its_size_to_an_output():
    nodes, edges = sn.Input("nodes", T), sn.Input("edges", 3, dtype=int)
    degrees = sn.compile(sn.sum(nodes), output=sn.segment_sum(sn.ones(3), edges, T))
    assert degrees.predict({nodes: np.ones(4), edges: [0, 2, 2]}).tolist() == [1, 0, 2, 0]


def test_scalars_and_shared_inputs_need_no_batch_axis():
    scale, shift = sn.Input("scale", 5, shared=True), sn.Input("shift")
    result = sn.compile(output=x * scale + shift).predict({x: X, scale: X[0], shift: 2})
    assert_array_equal(result, X * X[0] + 2)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_ready_data_is_neither_copied_nor_changed():
    trained, data = network(), {name: read_only(array) for name, array in labelled(200_000).items()}
    trained.fit(labelled(), epochs=1)
    returned = [trained.params["W1"], trained.predict(labelled()), trained.value_and_grad(labelled())[1]["W1"]]
    copies = [array.copy() for array in returned]
    bound = trained.compiler.binder(trained.compiler.terms).bind(data).feed.arrays
    assert np.shares_memory(bound[x.node], data["x"]) and np.shares_memory(bound[y.node], data["y"])
    assert peak_bytes(lambda: training_batch(trained, trained.compiler.terms, data)) < data["x"].nbytes / 40
    assert peak_bytes(lambda: trained.fit(data, epochs=1, batch_size=256)) < data["x"].nbytes  # The rows' order.
    trained.predict(labelled(seed=1)), trained.value_and_grad(labelled(seed=1))
    for array, copy in zip(returned, copies):
        assert_array_equal(array, copy)


def test_a_memory_map_of_another_type_is_read_in_windows(tmp_path, monkeypatch):
    for module in (batch, binder):
        monkeypatch.setattr(module, "WINDOW_BYTES", 500_000)
    data = labelled(200_003)
    data["x"] = data["x"].astype(np.float32)
    np.save(tmp_path / "x.npy", data["x"])
    mapped = data | {"x": np.load(tmp_path / "x.npy", mmap_mode="r")}
    one, other, options = network(), network(), {"epochs": 1, "batch_size": 256, "shuffle": False}
    other.fit(labelled(), epochs=1), one.fit(labelled(), epochs=1), one.fit(data, **options)
    assert peak_bytes(lambda: other.fit(mapped, **options)) < data["x"].nbytes
    assert same_params(one.params, other.params)
    assert other.loss(mapped) == pytest.approx(one.loss(data), rel=1e-12)
    assert_allclose(other.predict(mapped), one.predict(data), rtol=1e-12)
    for given, held in ((mapped, data), ([mapped, labelled()], [data, labelled()])):
        shuffled = other.fit(given, epochs=2, batch_size=256)
        assert_allclose(shuffled.loss, one.fit(held, epochs=2, batch_size=256).loss, rtol=1e-12)
        assert same_params(one.params, other.params)


def test_chunks_equal_the_whole():
    data = labelled()
    pieces = [{name: array[start : start + 16] for name, array in data.items()} for start in (0, 16, 32)]
    whole, options = network(), {"epochs": 2, "batch_size": 8, "shuffle": False}
    expected = whole.fit(data, **options)
    for given in (pieces, lambda: iter(pieces)):
        chunked = network()
        assert_allclose(chunked.fit(given, **options).loss, expected.loss, rtol=1e-12)
        assert same_params(chunked.params, whole.params)
    assert_allclose(whole.predict(iter(pieces)), whole.predict(data), rtol=1e-12)
    assert_allclose(whole.value_and_grad(pieces)[1]["W1"], whole.value_and_grad(data)[1]["W1"], rtol=1e-10)


def test_data_too_large_to_convert_is_refused_before_it_is_read():
    with pytest.raises(sn.SymnetError, match="GiB of memory"):
        sn.compile(output=y + 1).predict({y: np.broadcast_to(1.0, (2**40,))})
