"""pandas, polars and Arrow data, and exact integers in any container."""

import subprocess
import sys
from datetime import date
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sympy as sp
import torch
from numpy.testing import assert_array_equal

import symnet as sn

T = sp.Symbol("T")
BIG = 2**60 + 1
u, v, k = sn.Input("u"), sn.Input("v"), sn.Input("k", dtype=int)
point, pair = sn.Input("point", columns=["p", "q"]), sn.Input("pair", 2)

FRAMES = {
    "pandas": lambda table: table.to_pandas(),
    "pandas with Arrow types": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "polars lazy": lambda table: pl.from_arrow(table).lazy(),
    "arrow": lambda table: pa.concat_tables([table.slice(0, 1), table.slice(1)]),
    "arrow batch": lambda table: table.to_batches()[0],
}
SERIES = {
    "pandas": lambda array: array.to_pandas(),
    "pandas with Arrow types": lambda array: array.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "arrow": lambda array: array,
    "arrow chunked": lambda array: pa.chunked_array([array[:1], array[1:]]),
}


@pytest.fixture(params=FRAMES)
def make_frame(request):
    return lambda **columns: FRAMES[request.param](pa.table(columns))


@pytest.fixture(params=SERIES)
def make_series(request):
    return SERIES[request.param]


def bind(leaf, data):
    compiler = sn.compile(sn.sum(leaf), dtype="float64").compiler
    return compiler.binder(compiler.terms).bind(data).feed.arrays[leaf.node]


def test_frame_as_data(make_frame):
    frame = make_frame(v=[1.0, 2], note=["a", None], u=[5, 9])
    model = sn.compile(output=u - v)
    assert model.predict(frame).tolist() == [4, 7]
    assert model.predict([frame, {u: 1, v: 1}, frame]).tolist() == [4, 7, 0, 4, 7]
    with pytest.raises(sn.DataError, match="no input 'k'; it has 'v', 'note', 'u'"):
        bind(k, frame)


def test_columns_are_found_by_name(make_frame):
    frame = make_frame(q=[1.0, 2], note=["a", "b"], p=[3, 4])
    for data in (frame, {point: frame}, make_frame(point=[{"q": 1, "p": 3}, {"q": 2, "p": 4}])):
        assert bind(point, data).tolist() == [[3, 1], [4, 2]]
    assert bind(point, make_frame(point=[[3, 1], [4, 2]])).tolist() == [[3, 1], [4, 2]]
    with pytest.raises(sn.DataError, match="needs a column 'q'"):
        bind(point, {point: make_frame(p=[1, 2], r=[3, 4])})


def test_frame_as_a_matrix(make_frame):
    assert bind(pair, {pair: make_frame(b=[1.5, 2], a=[True, False])}).tolist() == [[1.5, 1], [2, 0]]
    with pytest.raises(sn.DataError, match=r"row 0, element \[1\], has .*date"):
        bind(pair, {pair: make_frame(b=[1, 2], a=[date(2020, 1, 1)] * 2)})


COLUMNS = {
    "int8": (pa.array([1, 2], pa.int8()), (), [1, 2]),
    "boolean": (pa.array([True, False]), (), [1, 0]),
    "decimal": (pa.array([Decimal("1.25"), Decimal("-2.50")]), (), [1.25, -2.5]),
    "categorical": (pa.array([7, 5, 7]).dictionary_encode(), (), [7, 5, 7]),
    "NaN": (pa.array([1, np.nan]), (), [1, np.nan]),
    "list": (pa.array([[1, 2], [3, 4]]), (2,), [[1, 2], [3, 4]]),
    "list with NaN": (pa.array([[1, np.nan], [3, 4]]), (2,), [[1, np.nan], [3, 4]]),
    "fixed-size list": (pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)), (2,), [[1, 2], [3, 4]]),
    "nested list": (pa.array([[[1, 2]], [[3, 4]]]), (1, 2), [[[1, 2]], [[3, 4]]]),
    "ragged": (pa.array([[1, 2], [], [3]]), (T,), [[1, 2], [], [3]]),
    "ragged booleans": (pa.array([[True, False], [True]]), (T,), [[1, 0], [1]]),
    "ragged matrices": (pa.array([[], [[1, 2], [3, 4]], [[5, 6]]]), (T, 2), [[], [[1, 2], [3, 4]], [[5, 6]]]),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_column_types(make_series, name):
    array, shape, expected = COLUMNS[name]
    leaf = sn.Input("c", *shape)
    np.testing.assert_equal([row.tolist() for row in bind(leaf, {leaf: make_series(array)})], expected)


@pytest.mark.parametrize("name", COLUMNS)
def test_column_types_in_a_frame(make_frame, name):
    array, shape, expected = COLUMNS[name]
    np.testing.assert_equal([row.tolist() for row in bind(sn.Input("c", *shape), make_frame(c=array))], expected)


NULLS = [
    (pa.array([1, None]), ()),
    (pa.array([1.0, None]), ()),
    (pa.array([True, None]), ()),
    (pa.array([Decimal(1), None]), ()),
    (pa.array([1, None]).dictionary_encode(), ()),
    (pa.array([[1, 2], None]), (2,)),
    (pa.array([[1, 2], None]), (T,)),
    (pa.array([[1.0, 2], [3, None]]), (2,)),
    (pa.array([[1, 2], [3, None]], pa.list_(pa.int64(), 2)), (2,)),
    (pa.array([[[1, 2]], [[3, None], [5, 6]]]), (T, 2)),
]


@pytest.mark.parametrize("library", [name for name in SERIES if name != "pandas"])  # It converts nulls to NaN.
@pytest.mark.parametrize("array, shape", NULLS)
def test_nulls_are_refused_with_the_row(library, array, shape):
    with pytest.raises(sn.DataError, match="'c', row 1, .*missing"):
        bind(sn.Input("c", *shape), {"c": SERIES[library](array)})


@pytest.mark.parametrize("make_series", [pl.from_arrow, SERIES["arrow"], SERIES["pandas with Arrow types"]])
def test_an_empty_list_column_has_no_rows(make_series):
    with pytest.raises(sn.DataError, match="no rows"):
        bind(sn.Input("c", T), {"c": make_series(pa.array([], pa.list_(pa.int8())))})


def test_a_null_names_its_column():
    frame = pl.DataFrame({"p": [1, 2], "q": [3, None]})
    for leaf, data in ((point, frame), (pair, {pair: frame})):
        with pytest.raises(sn.DataError, match="row 1, .*missing.* in column 'q'"):
            bind(leaf, data)
    structs = pa.array([{"p": 1, "q": 2}, None])
    for value in (structs, pl.from_arrow(structs)):
        with pytest.raises(sn.DataError, match="row 1, .*missing"):
            bind(point, {point: value})


def test_a_lazy_frame_is_collected_once_without_unused_columns():
    calls = []

    def record_call(frame):
        calls.append(frame.height)
        return frame

    frame = pl.LazyFrame({"u": [5, 9], "v": [1, 2], "text": ["a", "b"]}).with_columns(pl.col("text").cast(pl.Int64))
    assert sn.compile(output=u - v).predict(frame.map_batches(record_call, projection_pushdown=True)).tolist() == [4, 7]
    assert calls == [2]


def test_labels_need_not_be_strings():
    frame = pd.DataFrame({1: [1, 2], ("a", "b"): [3, 4], 0: [5, 6], sp.Symbol("u"): [7, 8]})
    assert bind(sn.Input("c", columns=[0, ("a", "b"), 1]), frame).tolist() == [[5, 3, 1], [6, 4, 2]]
    assert bind(u, frame).tolist() == [7, 8]


def test_duplicate_labels_are_refused_only_when_used():
    names = ["v", "u", "v"]
    for frame in (pd.DataFrame([[1, 2.0, 3]], columns=names), pa.table([[1], [2.0], [3]], names=names)):
        assert bind(u, frame).tolist() == [2]
        assert bind(sn.Input("row", 3), {"row": frame}).tolist() == [[1, 2, 3]]
        with pytest.raises(sn.DataError, match="2 entries named 'v'"):
            bind(v, frame)


INTEGERS = {
    "list": [BIG, 2],
    "list with a float": [BIG, 2.0],
    "list of NumPy scalars": [np.uint64(BIG), np.int64(2)],
    "list of tensors": [torch.tensor(BIG), torch.tensor(2.0)],
    "objects": np.array([BIG, 2.0], object),
    "decimals": [Decimal(BIG), Decimal(2)],
    "fractions": [Fraction(BIG), 2],
    "sympy": [sp.Integer(BIG), sp.Integer(2)],
    "uint64": np.array([BIG, 2], np.uint64),
    "nullable": pd.Series([BIG, 2], dtype="Int64"),
    "nullable unsigned": pd.array([BIG, 2], dtype="UInt64"),
    "categorical": pd.Categorical([BIG, 2]),
    "index": pd.Index([BIG, 2]),
    "int128": pl.Series([BIG, 2], dtype=pl.Int128),
    "arrow decimal": pa.array([Decimal(BIG), Decimal(2)]),
}


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_are_exact(name):
    assert bind(k, {k: INTEGERS[name]}).tolist() == [BIG, 2]


@pytest.mark.parametrize("other", [pa.float64(), pa.uint64(), pa.int8()])
def test_integers_are_exact_beside_other_columns(make_frame, other):
    frame = make_frame(p=[BIG, 2**63 - 1], q=pa.array([1, 2], other))
    named, plain = sn.Input("named", columns=["p", "q"], dtype=int), sn.Input("plain", 2, dtype=int)
    for leaf, data in ((named, frame), (named, {named: frame}), (plain, {plain: frame})):
        assert bind(leaf, data).tolist() == [[BIG, 1], [2**63 - 1, 2]]


@pytest.mark.parametrize("size", [2, T])
def test_integers_are_exact_in_nested_rows(size):
    rows = sn.Input("rows", size, dtype=int)
    for data in ({rows: [[BIG, 1], [2.0, 3.0]]}, [{rows: np.array([BIG, 1])}, {rows: np.array([2.0, 3.0])}]):
        assert bind(rows, data).tolist() == [[BIG, 1], [2, 3]]


@pytest.mark.parametrize("value", [2**63, 2**64, -(2**70), 0.5, Decimal("1.5")])
def test_an_integer_that_does_not_fit_is_refused(value):
    with pytest.raises(sn.DataError, match="'k', row 1, has"):
        bind(k, {k: [BIG, value]})


def test_unequal_indexes_are_refused():
    first, second = pd.Series([1.0, 2, 3], list("abc")), pd.Series([30.0, 20, 10], list("cba"))
    ratio = sn.compile(output=v / u)
    assert ratio.predict({u: first, v: second.reindex(first.index)}).tolist() == [10, 10, 10]
    assert ratio.predict({u: first, v: second.to_numpy()}).tolist() == [30, 10, 10 / 3]
    frame = pd.DataFrame({"p": first, "q": first})
    for model, data in [
        (ratio, {u: first, v: second}),  # The fast path for repeated calls has seen these keys and shapes.
        (ratio, {u: first, v: second.reset_index(drop=True)}),
        (sn.compile(output=point), {"p": first, "q": second}),
        (sn.compile(output=point * v), {"p": first, "q": first, v: second}),
        (sn.compile(output=point * v), {point: frame, v: second}),
        (sn.compile(output=pair * v), {pair: frame, v: second}),
        (sn.compile(output=sn.Input("a", T) * sn.Input("b", T)), {"a": first, "b": second}),
        (sn.compile(output=sn.Input("a", T) * sn.Input("b", T)), [{"a": first, "b": first}, {"a": first, "b": second}]),
        (sn.compile(output=sn.Input("a", 3) * sn.Input("b", 3)), {"a": first, "b": second}),
    ]:
        with pytest.raises(sn.DataError, match="different pandas indexes.*reindex.*to_numpy"):
            model.predict(data)


def test_indexes_may_differ_between_groups():
    first, second = pd.Series([1.0, 2], [5, 6]), pd.Series([3.0, 4], [0, 1])
    assert_array_equal(sn.compile(output=(2 * u, 2 * v)).predict({u: first, v: second}), [[2, 4], [6, 8]])
    scale = sn.Input("scale", 2, shared=True)
    assert_array_equal(sn.compile(output=u * scale).predict({u: first, scale: second}), [[3, 4], [6, 8]])


@pytest.mark.parametrize("data", [pl.Series([1.0]), pa.array([1.0]), torch.ones(2), np.ones(2), "u", 3])
def test_a_bare_array_is_not_data(data):
    with pytest.raises(sn.DataError, match="must map each input"):
        bind(u, data)


def test_plain_data_does_not_import_narwhals():
    code = "import sys, symnet as sn; sn.compile(output=sn.Input('u')).predict([{'u': 1}]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "symnet.model.frames" in modules and "narwhals" not in modules
