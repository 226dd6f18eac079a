"""Labeled data is read by name, or refused if its positions would contradict its labels."""

from collections import namedtuple
from dataclasses import make_dataclass

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import symnet as sn

Forward, Backward = namedtuple("Forward", "p q"), namedtuple("Backward", "q p")
point, x = sn.Input("point", columns=["p", "q"]), sn.Input("x", 2)
FORWARD, BACKWARD = {"p": [3.0], "q": [1.0]}, {"q": [2.0], "p": [4.0]}
ORDER_ERROR = "has the labels 'q', 'p', but .* has 'p', 'q'"


@pytest.mark.parametrize("record_type", [Backward, make_dataclass("Record", ["q", "p"])])
def test_fields_under_columns_are_read_by_name(record_type):
    model = sn.compile(output=10 * point[0] + point[1])
    rows = [record_type(q=1, p=3), record_type(q=2, p=4)]
    assert_array_equal(model.predict({point: rows}), [31, 42])
    assert_array_equal(model.predict([{point: row} for row in rows]), [31, 42])
    assert_array_equal(model.predict({point: record_type(q=[1, 2], p=[3, 4])}), [31, 42])
    assert model.predict({point: rows[0]}) == 31


def test_named_tuple_without_the_columns_is_read_by_position():
    model = sn.compile(output=10 * point[0] + point[1])
    assert model.predict({point: namedtuple("Other", "a b")(3, 1)}) == 31
    with pytest.raises(sn.DataError, match="needs a column 'q'"):
        model.predict({point: namedtuple("Other", "a p")(3, 1)})


@pytest.mark.parametrize("make_row", [pd.Series, lambda row: (Forward if next(iter(row)) == "p" else Backward)(**row)])
def test_rows_with_reordered_labels_are_refused(make_row):
    model = sn.compile(output=10 * x[0] + x[1])
    first = make_row({"p": 3.0, "q": 1.0})
    assert_array_equal(model.predict({x: [first, make_row({"p": 4.0, "q": 2.0})]}), [31, 42])
    rows = [first, make_row({"q": 2.0, "p": 4.0})]
    for data in ({x: rows}, [{x: row} for row in rows]):
        with pytest.raises(sn.DataError, match=f"row 1 of input 'x' {ORDER_ERROR}"):
            model.predict(data)


def test_windows_of_a_series_are_read_by_position():
    series = pd.Series([1.0, 2, 3])
    assert_array_equal(sn.compile(output=10 * x[0] + x[1]).predict({x: [series[:2], series[1:]]}), [12, 23])


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
def test_frames_with_reordered_columns_are_refused(make_frame):
    output = sn.Param("w", init=10.0) * x[0] + x[1]
    model = sn.compile(output, output=output)
    forward, backward = {x: make_frame(FORWARD)}, {x: make_frame(BACKWARD)}
    assert_array_equal(model.predict([forward, forward]), [31, 31])
    for call in (model.predict, model.fit):
        with pytest.raises(sn.DataError, match=f"chunk 1: input 'x' {ORDER_ERROR}"):
            call([forward, backward])
    with pytest.raises(sn.DataError, match=f"validation: input 'x' {ORDER_ERROR}"):
        model.fit(forward, validation=backward)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_shared_series_must_follow_the_columns(make_frame):
    weights = sn.Input("weights", 2, shared=True)
    model = sn.compile(output=x @ weights)
    assert_array_equal(model.predict({x: make_frame(FORWARD), weights: pd.Series({"p": 10, "q": 1})}), [31])
    reordered = pd.Series({"q": 1, "p": 10})
    with pytest.raises(sn.DataError, match=f"input 'weights' {ORDER_ERROR}"):
        model.predict({x: make_frame(FORWARD), weights: reordered})
    assert_array_equal(model.predict({x: make_frame(FORWARD), weights: np.array(reordered)}), [13])


DATES = pd.date_range("2020", periods=2, tz="UTC")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pd.Index([0, 1], dtype="Int64"), pd.RangeIndex(2)),
        (pd.Index([0, 1], dtype="int32[pyarrow]"), pd.Index([0.0, 1.0])),
        (pd.Index(["a", "b"], dtype="string"), pd.CategoricalIndex(["a", "b"])),
        (DATES, DATES.tz_convert("Asia/Tokyo")),
        (
            pd.MultiIndex.from_arrays([DATES, [0, 1]]),
            pd.MultiIndex.from_arrays([DATES.tz_convert("CET"), pd.array([0, 1])]),
        ),
    ],
)
def test_indexes_are_compared_by_value(first, second):
    model = sn.compile(output=sn.Input("u") + sn.Input("v"))
    assert_array_equal(model.predict({"u": pd.Series([1.0, 2], first), "v": pd.Series([1.0, 2], second)}), [2, 4])
    with pytest.raises(sn.DataError, match="different pandas indexes"):
        model.predict({"u": pd.Series([1.0, 2], first), "v": pd.Series([1.0, 2], second[::-1])})
