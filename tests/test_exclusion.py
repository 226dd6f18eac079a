"""Nulls, NaN labels and values of the wrong sign are accepted only where a mask excludes them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symnet as sn

y, valid, w = sn.Input("y"), sn.Input("valid", dtype=bool), sn.Param("w", init=1.0)
label, logits = sn.Input("label", dtype=int), sn.Param("logits", 3, init=0.0)

WITH_NULL = {
    "list": list,
    "polars": pl.Series,
    "arrow": pa.array,
    "pandas": pd.array,
    "masked": lambda values: np.ma.masked_invalid(np.array(values, float)),
}


@pytest.mark.parametrize("convert", WITH_NULL.values(), ids=WITH_NULL)
def test_null_is_accepted_only_if_excluded(convert):
    output = sn.where(valid, w * y, 0)
    model, values = sn.compile(output, output=output), convert([4.0, None, None, 2.0])
    data = {y: values, valid: [True, False, False, True]}
    assert_allclose(model.predict(data), [4, 0, 0, 2])
    for call in (model.predict, model.loss, model.fit):
        with pytest.raises(sn.DataError, match="'y', row 2, has a missing value"):
            call({y: values, valid: [True, False, True, True]})
    model.fit(data, optimizer=sn.SGD(1), epochs=1)
    assert model.params[w] == 1 - 1.5


def test_null_may_be_tested_for_but_not_thresholded():
    data = pl.DataFrame({"y": [3.0, None]})
    assert_allclose(sn.compile(output=sn.where(y == y, y, 7)).predict(data), [3, 7])
    assert sn.compile(sn.where(y > 0, (w - y) ** 2, 0)).loss(data) == 2
    with pytest.raises(sn.DataError, match="row 1, has a missing value"):
        sn.compile(output=sn.where(y > 0, 1.0, 2.0)).predict(data)


def test_null_is_judged_by_element():
    point, mask = sn.Input("point", columns=["p", "q"]), sn.Input("mask", 2, dtype=bool, shared=True)
    model, frame = sn.compile(output=sn.where(mask, point, 0)), pl.DataFrame({"p": [1, 2], "q": [3, None]})
    assert_allclose(model.predict({point: frame, mask: [1, 0]}), [[1, 0], [2, 0]])
    with pytest.raises(sn.DataError, match=r"row 1, element \[1\], has a missing value in column 'q'"):
        model.predict({point: frame, mask: [0, 1]})


def test_null_in_ragged_rows():
    n, length = sp.Symbol("n"), sn.Input("length", dtype=int)
    series = sn.Input("series", n)
    model = sn.compile(output=sn.sum(sn.where(sn.arange(n) < length, series, 0)))
    rows = pl.Series([[1.0, 2.0, None], [5.0, None]])
    assert_allclose(model.predict({series: rows, length: [2, 1]}), [3, 5])
    with pytest.raises(sn.DataError, match=r"row 1, element \[1\], has a missing value"):
        model.predict({series: rows, length: [2, 2]})


@pytest.mark.parametrize("labels", [[0, np.nan], pl.Series([0, None])], ids=["NaN", "null"])
@pytest.mark.parametrize("mask", [valid, label >= 0], ids=["input", "test"])
def test_missing_label_is_excluded(labels, mask):
    model = sn.compile(sn.where(mask, sn.nn.cross_entropy(logits, label), 0))
    loss, gradients = model.value_and_grad({label: labels, valid: [True, False]})
    assert_allclose(loss, np.log(3) / 2)
    assert_allclose(gradients[logits], np.array([-2, 1, 1]) / 6)


@pytest.mark.parametrize("mask", [valid, label != -100, label < 5])
def test_used_nan_label_is_refused(mask):
    model = sn.compile(sn.where(mask, w * label, 0))
    with pytest.raises(sn.DataError, match="'label', row 1, has nan"):
        model.loss({label: [0, np.nan], valid: [True, True]})


def test_large_integers_beside_a_null_are_not_rounded():
    with pytest.raises(sn.DataError, match="missing"):
        sn.compile(output=sn.where(valid, label, 0)).predict({label: [2**60 + 1, None], valid: [True, False]})


def test_wrong_sign_is_accepted_only_if_excluded():
    x = sp.Symbol("x", positive=True)
    model = sn.compile(sn.where(valid, w * sp.log(x), 0))
    for _ in range(2):
        loss, gradients = model.value_and_grad({x: [np.e, -999], valid: [True, False]})
        assert_allclose([loss, gradients[w]], 0.5)
    with pytest.raises(sn.DataError, match="'x', row 1, .*never to be negative"):
        model.value_and_grad({x: [np.e, -999], valid: [True, True]})
