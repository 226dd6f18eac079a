"""Data whose variation a default float32 would erase."""

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symnet as sn
from symnet.model import batch, binder, precision

RNG = np.random.default_rng(0)
PHASE = np.linspace(0, 1, 200)
JULIAN_DAYS = 2460000 + PHASE
T = sp.Symbol("T")
x, t, W = sn.Input("x", 2), sn.Input("t"), sn.Param("W", 1, 2, init=1e-9)
ONE = sn.Param("one", init=np.eye(1))[0, 0]  # The matrix makes a model float32 by default.


def is_refused(leaf, value):
    """Whether `fit` refuses `value` for an input that meets the parameters directly."""
    try:
        sn.compile(sn.sum(sn.Param("zero", 1, 1, init=0.0)[0, 0] * leaf)).fit({leaf: value}, epochs=0)
    except sn.DataError as error:
        return "float32" in str(error)
    return False


def add_feature(column):
    return np.stack([np.linspace(-3, 1e8, len(column)), column], axis=1)


ERASED = {
    "Julian days": JULIAN_DAYS,
    "negative": -JULIAN_DAYS,
    "periodic": np.tile(JULIAN_DAYS[::20], 1600),
    "Unix seconds": 1.7e9 + RNG.uniform(0, 600, 200),
    "integer Unix seconds": 1_700_000_000 + np.arange(200),
    "Unix nanoseconds": 1_700_000_000 * 10**9 + np.arange(200) * 10**7,
    "optical frequency": 4.29228e14 + RNG.normal(0, 1e5, 200),
    "two rows": np.array([1.7e9, 1.7e9 + 10]),
    "with NaN": np.where(PHASE < 0.1, np.nan, JULIAN_DAYS),
}
PRESERVED = {
    "normal": RNG.normal(size=200),
    "constant": np.full(200, 0.1),
    "zero": np.zeros(200),
    "rounding noise": np.sin(PHASE) ** 2 + np.cos(PHASE) ** 2,
    "noise around zero": RNG.normal(0, 1e-16, 200),
    "wide range": np.logspace(-60, 30, 200),
    "tiny": 1e-30 * (1 + PHASE),
    "years": RNG.integers(1990, 2025, 200),
    "pressure": 101325 + RNG.normal(0, 2, 200),
    "Unix seconds over a year": 1.7e9 + 3e7 * PHASE,
    "exact in float32": 16_000_000 + np.arange(200) % 3,
    "saturated": 1 / (1 + np.exp(-np.linspace(0, 30, 200))),
    "one distant row": np.where(np.arange(200) == 1, 0, 1 + 1e-9 * PHASE),
    "infinite": np.where(PHASE < 0.5, -np.inf, 0.1),
}


@pytest.mark.parametrize("name", [*ERASED, *PRESERVED])
def test_detection(name):
    column = (ERASED | PRESERVED)[name]
    series = sn.Input("series", T)
    for leaf, value in [(t, column), (x, add_feature(column)), (series, column), (series, [column, column[::-1]])]:
        assert is_refused(leaf, value) == (name in ERASED), leaf.shape


def test_variation_within_each_example_is_checked():
    series = sn.Input("series", T)
    nights = JULIAN_DAYS + 100 * np.arange(5)[:, None]
    assert is_refused(series, nights)
    assert is_refused(series, [night[row:] for row, night in enumerate(nights)])
    assert not is_refused(series, [night[row:] - night[0] for row, night in enumerate(nights)])


@pytest.mark.parametrize("baseline", [0, 1, 101325])
def test_tails_of_a_peak_are_not_refused(baseline):
    peaks = RNG.uniform(1, 2, (50, 1)) * np.exp(-(np.linspace(-15, 15, 128) ** 2))
    assert not is_refused(sn.Input("profile", 128), baseline + peaks * max(1, baseline / 100))


def test_an_input_that_underflows_entirely_is_detected():
    assert is_refused(t, 1e-50 * PHASE)
    assert not is_refused(x, add_feature(1e-50 * PHASE))


@pytest.mark.parametrize("optimizer", [sn.Adam, sn.LBFGS])
def test_fit_refuses_erased_data(optimizer):
    point = sn.Input("point", columns=["flux", "day"])
    model = sn.compile(sn.sum(W @ point) ** 2)
    message = "'point', column 'day', ranges from 2460000.0 to 2460001.0.*offset.*float64.*explicit"
    frame = pd.DataFrame({"flux": PHASE, "day": JULIAN_DAYS})
    for data in (frame, frame.to_dict("records")):
        with pytest.raises(sn.DataError, match=message):
            model.fit(data, optimizer=optimizer())
    assert_allclose(model.params[W], 1e-9, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_explicit_dtype_accepts_the_data(dtype):
    model = sn.compile(sn.sum(W @ x) ** 2, dtype=dtype)
    model.fit({x: add_feature(JULIAN_DAYS)}, epochs=1, batch_size=None)
    assert model.counters.steps == 1


def test_a_later_chunk_may_have_close_rows():
    model = sn.compile(sn.sum(W @ x) ** 2)
    wide, narrow = {x: add_feature(2460000 + 1000 * PHASE)}, {x: add_feature(JULIAN_DAYS[:2])}
    model.fit([wide, narrow], epochs=1, batch_size=None)
    assert model.counters.steps == 2
    with pytest.raises(sn.DataError, match=r"chunk 0: input 'x', feature \[1\]"):
        model.fit([narrow, narrow])
    with pytest.raises(sn.DataError, match=r"chunk 1: input 'x', feature \[1\]"):
        model.fit([{x: narrow[x][:1]}, narrow])


def test_a_memory_map_is_checked(tmp_path, monkeypatch):
    for module in (batch, binder):
        monkeypatch.setattr(module, "WINDOW_BYTES", 100)
    np.save(tmp_path / "t.npy", JULIAN_DAYS)
    assert is_refused(t, np.load(tmp_path / "t.npy", mmap_mode="r"))


@pytest.mark.parametrize("leaf", [t, x], ids=["scalar", "vector"])
def test_inference_refuses_results_that_depend_on_erased_digits(leaf):
    wave = sn.sin(ONE * ((leaf[1] if leaf.shape else leaf) - 2460000))
    model = sn.compile((wave - 0.5) ** 2, output=wave)
    make_data = add_feature if leaf.shape else np.asarray
    model.predict({leaf: make_data(2460000.0 + np.arange(200))})  # The next call has the same shapes.
    for call in (model.predict, model.loss, model.per_example_gradients, model.on(np).predict):
        with pytest.raises(sn.DataError, match="float64"):
            call({leaf: make_data(JULIAN_DAYS)})


def test_inference_accepts_close_rows_when_the_result_is_accurate():
    times = 1.7e9 + np.arange(60.0)
    model = sn.compile(output=sn.sum(W) * t)
    for _ in range(2):
        assert_allclose(model.predict({t: times}), 2e-9 * times, rtol=1e-6)


k, ticks, start, grid = (
    sn.Input("k", dtype=int),
    sn.Input("ticks", 3, dtype=int),
    sn.Input("start"),
    sn.Input("grid", 2, 5),
)
UNIX_TIMES = 1.7e9 + 1e6 * np.arange(5)
MONTH = 2460000 + 30 * PHASE
WRONG_IN_FLOAT32 = {
    "integer minus offset": (ONE * (k - 1.7e9), {k: 1_700_000_000 + np.arange(5, dtype=np.int32)}),
    "integer minus mean": (ONE * (ticks - sn.mean(ticks)), {ticks: 1_700_000_000 + np.arange(3)}),
    "difference": (ONE * (t - start), {start: UNIX_TIMES, t: UNIX_TIMES + 30}),
    "difference beside a parameter": (ONE - start + t, {start: UNIX_TIMES, t: UNIX_TIMES + 30}),
    "month": (ONE * sn.sin(10 * (t - 2460000)), {t: MONTH}),
    "month with a trained frequency": (sn.sin(10 * ONE * t), {t: MONTH}),
    "modified Julian days": (ONE * sn.sin(10 * (t - 60000)), {t: MONTH - 2400000}),
    "single value": (ONE * (t - 2460000), {t: 2460000.1}),
    "scaled deviation": (ONE * ((t - 1.000293) * 1e8), {t: 1.00029301}),
    "last axis": (ONE * (grid - grid[:, :1]), {grid: JULIAN_DAYS[:5] + [[0], [1000]]}),
    "sentinel": (sn.where(t > 0, ONE * (t - 2460000), 0), {t: np.append(JULIAN_DAYS, -999)}),
    "threshold": (ONE * sn.where(t > 1.7e9, 1, 2), {t: [1.6e9, 1.7e9 + 30]}),
    "underflow": (ONE * sn.log(t), {t: [0.5, 1e-50, 0.1]}),
}


@pytest.mark.parametrize("name", WRONG_IN_FLOAT32)
def test_data_that_changes_a_result_is_refused(name):
    output, data = WRONG_IN_FLOAT32[name]
    model = sn.compile(sn.sum(sn.Tensor(output) ** 2, axis=None), output=output)
    model.predict({leaf: np.ones_like(value) for leaf, value in data.items()})  # The next call has the same shapes.
    for call in (model.predict, model.value_and_grad, model.fit):
        with pytest.raises(sn.DataError, match="float64"):
            call(data)


def test_weights_of_zero_and_sentinels_hide_nothing():
    zero = sn.Param("zero", 1, 1, init=0.0)[0, 0]
    with pytest.raises(sn.DataError, match="'t' has values such as 2460000"):
        sn.compile(zero * (t - 2460000)).value_and_grad({t: JULIAN_DAYS})
    with pytest.raises(sn.DataError, match="'t' ranges from 2460000"):
        sn.compile(sn.where(t > 0, zero * t, 0)).fit({t: np.where(PHASE < 0.2, -999, JULIAN_DAYS)})


def test_every_chunk_is_judged_by_its_effect():
    chunks = [{t: 2460000.0 + np.arange(9)}, {t: JULIAN_DAYS}]
    with pytest.raises(sn.DataError, match="chunk 1: input 't'"):
        sn.compile(ONE * (t - 2460000)).fit(lambda: chunks)


def test_converged_series_is_accepted():
    window = sn.Input("window", 4)
    windows = np.lib.stride_tricks.sliding_window_view(1.1 + np.exp(-np.arange(200) / 10), 4)
    model = sn.compile((ONE * window[0] - window[3]) ** 2)
    early, late = {window: windows[:130]}, {window: windows[130:]}
    for data in (early, lambda: [early, late]):
        assert model.fit(data, validation=late, optimizer=sn.SGD(0), epochs=1).validation_loss[0] < 1e-10


def test_harmless_features_are_accepted():
    noisy_constant = np.random.default_rng(0).dirichlet([1, 1, 1], 200).round(7).sum(axis=1)
    assert not is_refused(x, np.column_stack([PHASE, noisy_constant]))
    history = sn.compile(ONE * x[0]).fit({x: np.column_stack([PHASE, JULIAN_DAYS])}, optimizer=sn.SGD(0), epochs=1)
    assert_allclose(history.loss, [0.5], rtol=1e-6)


def test_ordinary_data_does_not_reach_the_interpreter(monkeypatch):
    monkeypatch.setattr(precision, "evaluate", None)
    incomes = RNG.lognormal(11, 1, 200)
    features = np.column_stack([incomes, PHASE])
    weights = sn.Param("weights", 1, 2)
    for inputs in (x, (x - np.array([6e4, 0.5])) / np.array([3e4, 0.3]), sn.log1p(x)):
        output = sn.sum(weights @ inputs)
        model = sn.compile((output - t) ** 2, output=output)
        model.fit({x: features, t: 1e3 * incomes}, epochs=1)
        model.predict({x: features[0]})
        assert model.dtype == "float32"


def test_loss_of_an_exact_fit_is_accepted():
    targets = 1e7 * (1 + PHASE)
    assert sn.compile((ONE * start - t) ** 2).loss({start: targets * (1 + 1e-9), t: targets}) < 4


HBAR, MASS, CHARGE = 1.054571817e-34, 9.109e-31, 1.602e-19


@pytest.mark.parametrize(
    ("expression", "value", "expected"),
    [
        (t * (sn.Tensor(JULIAN_DAYS) - 2460000), 1, PHASE),
        (t * (sn.Tensor(60000 + PHASE / 100) - 60000), 100, PHASE),
        (t - sn.Tensor(1_700_000_000 + np.arange(3)), 1.7e9, [0, -1, -2]),
        (t * (sn.Param("epoch", init=2460000.4) - 2460000), 1, 0.4),
        ((HBAR * t) ** 2 / (2 * MASS) / CHARGE, 1e10, (HBAR * 1e10) ** 2 / (2 * MASS) / CHARGE),
        (sn.log(1 - sn.clip(t, 1e-8, 1 - 1e-8)), 1, np.log(1e-8)),
        (sn.log(t + 1e-300), 0, np.log(1e-300)),
    ],
)
def test_constants_that_need_float64_select_it(expression, value, expected):
    assert_allclose(sn.compile(output=ONE * expression).predict({t: value}), expected, rtol=1e-6, atol=1e-8)
    assert sn.compile(output=ONE * expression, dtype="float32").dtype == "float32"


def test_ordinary_constants_keep_float32():
    mask = np.triu(np.full((3, 3), -1e30), 1)
    for expression in (
        t + mask,
        t * -1e30,
        t + 1e-30,
        t - 2460000.45,
        sn.clip(t, 1e-7, 1 - 1e-7),
        t - np.array([52345.67, 3]),
    ):
        assert sn.compile(output=ONE * expression).dtype == "float32"
