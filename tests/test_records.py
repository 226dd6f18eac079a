"""Iterables of records, alone and mixed with chunks."""

from collections import deque, namedtuple
from dataclasses import make_dataclass

import numpy as np
import pandas as pd
import pytest
import sympy as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal

import symnet as sn
from symnet.model import reader
from tests.model_cases import Twin, decay, decaying, labelled, network, same_params, x, y, z2

T, n = sp.symbols("T n")
u, v = sn.Input("u"), sn.Input("v")


def split_records(data):
    return [dict(zip(data, values)) for values in zip(*data.values())]


def make_frame(records):
    return pd.DataFrame(records).assign(note="unused")


SOURCES = {
    "list": list,
    "tuple": tuple,
    "deque": deque,
    "iterator": iter,
    "function": lambda records: lambda: iter(records),
    "object array": np.array,
    "iterrows": lambda records: (row for _, row in make_frame(records).iterrows()),
    "itertuples": lambda records: make_frame(records).itertuples(),
    "named tuples": lambda records: [namedtuple("Row", "u v")(**record) for record in records],
    "dataclasses": lambda records: [make_dataclass("Row", ["u", "v"])(**record) for record in records],
    "structured rows": lambda records: list(make_frame(records).to_records()),
    "mixed keys": lambda records: [{u: records[0]["u"], "v": records[0]["v"]}, *records[1:]],
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("row_count", [1, 3])
def test_one_result_for_each_record(source, row_count):
    records = [{"u": 1.0 + row, "v": 5.0} for row in range(row_count)]
    actual = sn.compile(output=(2 * u, u - v)).predict(SOURCES[source](records))
    assert_array_equal(actual, np.array([[2, 4, 6], [-4, -3, -2]])[:, :row_count])
    assert actual[0].shape == (row_count,)


def test_records_equal_columns_in_every_call():
    model, data = network(), labelled()
    records = split_records(data)
    assert model.loss(records) == pytest.approx(Twin(model).losses(data).mean().item())
    assert_allclose(model.predict(records), model.predict(data), rtol=1e-12)
    assert_array_equal(model.value(z2, records), model.value(z2, data))
    assert_array_equal(model.gradient(x, records), model.gradient(x, data))
    assert_array_equal(model.per_example_gradients(records)["W1"], model.per_example_gradients(data)["W1"])
    assert_allclose(model.value_and_grad(records)[1]["W1"], model.value_and_grad(data)[1]["W1"], rtol=1e-12)
    assert_allclose(model.on(np).predict(iter(records)), model.predict(data), rtol=1e-12)
    assert model.on(np).loss(records) == pytest.approx(model.loss(data))
    assert model.check_gradients(records)


@pytest.mark.parametrize("source", ["list", "deque", "function", "iterator"])
def test_fit_batches_and_shuffles_across_records(source):
    data, validation = labelled(), labelled(11, seed=1)
    expected_model, model = network(), network()
    expected = expected_model.fit(data, epochs=3, batch_size=8, validation=validation)
    records, validation_records = (SOURCES[source](split_records(table)) for table in (data, validation))
    actual = model.fit(records, epochs=3, batch_size=8, validation=validation_records)
    assert model.counters.steps == 15
    assert same_params(model.params, expected_model.params)
    assert_allclose([actual.loss, actual.validation_loss], [expected.loss, expected.validation_loss], rtol=1e-12)


@pytest.mark.parametrize("solver", [sn.LeastSquares, sn.LBFGS])
def test_solvers_take_records(solver):
    model = decay()
    model.fit(split_records(decaying()), optimizer=solver())
    assert_allclose([model.params["a"], model.params["k"]], [2, 1.5], rtol=1e-5)


@pytest.mark.parametrize("source", ["list", "iterator"])
def test_solvers_take_records_of_vectors(source):
    features, w = labelled()["x"], sn.Param("w", 5)
    model = sn.compile((w @ x - u) ** 2)
    records = split_records({x: features, u: features @ np.arange(5)})
    model.fit(SOURCES[source](records), optimizer=sn.LeastSquares())
    assert_allclose(model.params[w], np.arange(5), atol=1e-8)


def test_no_row_is_dropped_among_chunks_and_records():
    model, rng = sn.compile(u**2, output=2 * u), np.random.default_rng(0)
    for _ in range(20):
        items = [{u: rng.normal(size=rng.integers(4) or None)} for _ in range(rng.integers(1, 7))]
        values = np.hstack([item[u] for item in items])
        assert_array_equal(model.predict(items), 2 * values, strict=True)
        assert_array_equal(model.gradient(u, iter(items)), 2 * values, strict=True)
        assert model.loss(items) == pytest.approx(np.mean(values**2))


def test_a_scalar_that_differs_between_chunks_gives_a_result_for_each_row():
    model = sn.compile(output=(u * v, 2 * v))
    assert_array_equal(model.predict([{u: [1, 2], v: 1}, {u: [3], v: 5}]), [[1, 2, 15], [2, 2, 10]])
    assert_array_equal(model.predict([{u: [1, 2], v: [1, 2]}, {u: [3, 4], v: 5}])[1], [2, 4, 10, 10])
    assert model.predict([{u: [1, 2], v: 5}, {u: [3], v: 5}])[1].shape == ()


def test_records_with_symbolic_sizes():
    words = sn.Input("words", T, 2)
    model = sn.compile(output=(sn.sum(words) + T, 2 * words))
    rows = [np.arange(2.0 * length).reshape(length, 2) for length in (3, 0, 1, 3)]
    records = [{words: row.tolist()} for row in rows]
    for items in (records, [records[0], {words: rows[1:3]}, records[3]]):
        totals, doubled = model.predict(items)
        assert_array_equal(totals, [row.sum() + len(row) for row in rows])
        np.testing.assert_equal(doubled, [2 * row for row in rows])


def test_a_frame_may_be_one_example():
    frame = pd.DataFrame({"series": [1.0, 2, 3, 4, 5], "subject": [0, 0, 1, 1, 1]})
    model = sn.compile(output=sn.sum(sn.Input("series", T)))
    assert_array_equal(model.predict(part for _, part in frame.groupby("subject")), [3, 12])


@pytest.mark.parametrize("second", [[1, 2], [3, 4]])
def test_records_with_a_shared_input(second):
    scale = sn.Input("scale", 2, shared=True)
    model = sn.compile(sn.sum(scale), output=(u * scale, sn.sum(scale)))
    records = [{u: 1.0, scale: [1, 2]}, {u: 10.0, scale: second}]
    for runner in (model, model.on(np)):
        np.testing.assert_equal(runner.predict(records), ([[1, 2], 10 * np.array(second)], [3, sum(second)]))
        assert runner.predict(records)[1].shape == (2,)
        assert runner.loss(records) == (3 + sum(second)) / 2
    assert model.value(sn.sum(scale), records).tolist() == [3, sum(second)]


def test_equal_shared_values_are_stored_once():
    matrix = sn.Input("matrix", 3, 3, shared=True)
    compiler = sn.compile(u * sn.sum(matrix)).compiler
    batch = compiler.binder(compiler.terms).bind([{u: row, matrix: np.eye(3)} for row in range(5)])
    assert batch.feed.arrays[matrix.node].shape == (3, 3)


@pytest.mark.parametrize("sizes", [[3, 3], [4, 0, 2, 4]])
def test_size_entries_may_vary_by_row(sizes):
    model = sn.compile(sn.sum(sn.arange(n)) * u, output=(sn.sum(sn.arange(n)), sn.arange(n) * u))
    records = [{n: size, u: 2.0} for size in sizes]
    totals = [sum(range(size)) for size in sizes]
    for runner in (model, model.on(np)):
        for data in (records, {n: sizes, u: 2.0}, pd.DataFrame({"n": sizes, "u": 2.0})):
            actual_totals, ramps = runner.predict(data)
            assert actual_totals.tolist() == totals
            assert [ramp.tolist() for ramp in ramps] == [list(range(0, 2 * size, 2)) for size in sizes]
            assert runner.loss(data) == 2 * np.mean(totals)


def test_fit_on_records_with_size_entries():
    rate = sn.Param("rate", init=0.0)
    total, _ = sn.scan(lambda carry, _: (carry + rate, None), 0.0, sn.arange(n))
    model = sn.compile((total - u) ** 2)
    model.fit([{n: size, u: 0.5 * size} for size in (1, 4, 2, 3)], optimizer=sn.SGD(0.03), epochs=50, batch_size=2)
    assert model.params[rate] == pytest.approx(0.5)


def test_records_with_no_inputs():
    model = sn.compile(sn.Param("w", init=3.0) ** 2)
    assert model.loss([{}, {}]) == 9
    assert model.per_example_gradients([{}, {}])["w"].tolist() == [6, 6]


def test_records_with_columns():
    point = sn.Input("point", columns=["p", "q"])
    model = sn.compile(output=10 * point[0] + point[1])
    flat = [{"q": 1, "p": 3}, {"p": 4, "q": 2}]
    for data in (flat, {point: flat}, [{point: record} for record in flat], [{point: [3, 1]}, {point: [4, 2]}]):
        assert model.predict(data).tolist() == [31, 42]


@pytest.mark.parametrize("make_buffer", [np.zeros, torch.zeros, lambda size: [0.0] * size])
def test_a_generator_may_reuse_its_buffers(make_buffer):
    def generate():
        record = {"pair": make_buffer(2)}
        for row in range(3):
            record["pair"][0] = record["u"] = row
            yield record

    assert sn.compile(output=sn.Input("pair", 2)[0] + u).predict(generate()).tolist() == [0, 2, 4]


@pytest.mark.parametrize("limit, value", [("MAX_BUFFER_RECORDS", 16), ("MAX_BUFFER_BYTES", 16 * 40)])
def test_a_stream_is_buffered_in_blocks(monkeypatch, limit, value):
    monkeypatch.setattr(reader, limit, value)
    model, data = network(), labelled()
    records = split_records(data)
    assert_allclose(model.predict(iter(records)), model.predict(data), rtol=1e-12)
    model.fit(iter(records), epochs=1, batch_size=None)
    assert model.counters.steps == 3
    model.fit(records, epochs=1, batch_size=None)
    assert model.counters.steps == 4


GOOD = {x: np.zeros(5), y: 0}
BAD = [
    ([GOOD, {y: 0}], "^the record in row 1 has no entries named 'x'"),
    ([GOOD, GOOD | {"y": 1}], "row 1 has 2 entries named 'y'"),
    ([GOOD, GOOD | {y: None}], "^input 'y', row 1, has a missing value"),
    ([GOOD, GOOD | {x: None}], "^input 'x', row 1, has a missing value"),
    ([GOOD, GOOD | {y: 3}], "^input 'y', row 1, has 3"),
    ([GOOD, GOOD | {x: np.zeros(4)}], r"'x', row 1, has shape \(4,\)"),
    ([{x: 1.0, y: 0}] * 5, r"'x' must have shape \(5,\) in each record, not \(\)"),
    ([labelled(), GOOD, GOOD | {y: 3}], "^chunk 1: input 'y', row 1, has 3"),
    ([GOOD, GOOD, 7], "must map each input"),
]


@pytest.mark.parametrize("data, message", BAD)
def test_a_bad_record_is_named(data, message):
    model = network()
    for call in (model.loss, model.fit):
        with pytest.raises(sn.DataError, match=message):
            call(data)
    assert model.counters.steps == 0


@pytest.mark.parametrize("size", [-1, 1.5, "3", None])
def test_a_bad_size_entry_is_named(size):
    with pytest.raises(sn.DataError, match="n is a size.*row 1 has"):
        sn.compile(output=sn.sum(sn.arange(n))).predict([{n: 1}, {n: size}])


def test_whole_data_calls_refuse_chunks():
    with pytest.raises(sn.DataError, match="not in chunks"):
        network().on(np).predict([labelled(), GOOD])
