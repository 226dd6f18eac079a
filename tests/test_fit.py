"""The loop round the steps: resuming, bounds, validation, early stopping and Ctrl-C."""

import _thread
import threading

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symnet as sn
from symnet.model import stepper
from symnet.optim import Solver
from tests.model_cases import W2, a, a1, b2, decay, decaying, k, labelled, network, p, same_params, t, u, y

DATA = labelled()
DROPPED = sn.softmax(W2 @ sn.nn.dropout(a1, 0.3) + b2)


def with_dropout():
    return sn.compile(-sn.log(DROPPED[y]), output=DROPPED, dtype="float64")


def test_two_calls_equal_one_however_the_steps_fall_into_stretches(monkeypatch):
    options = {"optimizer": sn.Adam(sn.optim.cosine_decay(0.05, 20)), "batch_size": 8}
    whole, halves = with_dropout(), with_dropout()
    expected = whole.fit(DATA, epochs=4, **options).loss
    monkeypatch.setattr(stepper, "MOST_STEPS", 3)
    first = halves.fit(DATA, epochs=2, **options).loss
    halves.predict(DATA)
    assert first + halves.fit(DATA, epochs=2, validation=DATA, **options).loss == expected
    assert same_params(whole.params, halves.params) and whole.counters.steps == halves.counters.steps == 20


def test_snapshot_holds_all_training_state():
    model = with_dropout()
    model.fit(DATA, epochs=2)
    rebuilt = sn.Model(model.declaration, {})
    rebuilt.training_state.restore(model.training_state.take_snapshot())
    assert rebuilt.fit(DATA, epochs=2).loss == model.fit(DATA, epochs=2).loss


def test_dropout_is_active_in_fit_alone_and_fresh_in_each_step():
    model = with_dropout()
    assert model.loss(DATA) == pytest.approx(network().loss(DATA), rel=1e-12)
    losses = model.fit(DATA, optimizer=sn.Adam(0), epochs=3, batch_size=None, shuffle=False).loss
    assert len({*np.round([*losses, model.loss(DATA)], 8)}) == 4


def test_shuffling_follows_the_seed():
    start = network().params
    models = [network(params=start, seed=seed) for seed in (0, 0, 1)]
    for model in models:
        model.fit(DATA, epochs=2, batch_size=8)
    assert same_params(models[0].params, models[1].params) and not same_params(models[0].params, models[2].params)


def test_terms_are_recorded_by_name_and_smaller_groups_cycle():
    model = sn.compile({"long": (a - t) ** 2, "short": (k - u) ** 2, "penalty": a**2}, params={a: 0.0, k: 0.0})
    data = {t: np.full(12, 4.0), u: [3.0, 3.0]}
    history = model.fit(data, optimizer=sn.SGD(0.1), epochs=30, batch_size=4)
    assert "numba" in model.source
    assert list(history.terms) == ["long", "short", "penalty"] and model.counters.steps == 90
    assert_allclose(history.loss, np.sum(list(history.terms.values()), axis=0))
    assert_allclose([model.params[a], model.params[k], history.terms["long"][-1]], [2, 3, 4], rtol=1e-6)


def test_rows_of_different_sizes_train_as_they_would_alone():
    series = sn.Input("series", sp.Symbol("T"))
    rows = [np.arange(1.0, length) / 4 for length in (4, 2, 7, 3, 5)]
    model, expected = sn.compile(sn.sum((a * series - 1) ** 2), params={a: 0.0}), 0.0
    model.fit({series: rows}, optimizer=sn.SGD(0.05), epochs=1, batch_size=2, shuffle=False)
    for batch in (rows[:2], rows[2:4], rows[4:]):
        expected -= 0.05 * np.mean([np.sum(2 * (expected * row - 1) * row) for row in batch])
    assert model.params[a] == pytest.approx(expected, rel=1e-12)

    rows[3] = np.array([1, np.nan])
    with pytest.raises(sn.DataError, match=r"'series', row 3, element \[1\], has nan"):
        model.fit({series: rows})
    rows[3][1] = 1e200
    with pytest.raises(sn.DivergedError, match="row 3"):
        model.fit({series: rows})


def test_with_no_inputs_an_epoch_is_a_step_and_bounds_hold():
    rate = sp.Symbol("rate", positive=True)
    model = sn.compile((a - 5) ** 2 + (rate + 1) ** 2 + (k - 2) ** 2, params=[a, rate, k], bounds={a: (None, 1.5)})
    history = model.fit({}, optimizer=sn.SGD(0.1, momentum=0.5), epochs=300)
    assert len(history.loss) == model.counters.steps == 300
    assert model.params[a] == 1.5 and 0 < model.params[rate] < 1e-9 and model.params[k] == pytest.approx(2)


def test_metrics_validation_callbacks_progress_and_plot(capsys):
    model, held_out, seen = network(), labelled(23, seed=1), []

    def watch(model, history):
        seen.append((model.loss(held_out), np.mean(model.predict(held_out).argmax(axis=1) == held_out["y"])))
        return len(history.loss) == 12

    metrics = {"accuracy": sn.argmax(p) == y}
    history = model.fit(
        DATA, optimizer=sn.Adam(0.05), epochs=99, validation=held_out, metrics=metrics, callbacks=[watch], progress=True
    )
    assert_allclose(list(zip(history.validation_loss, history.validation_metrics["accuracy"])), seen, rtol=1e-12)
    assert history.stopped_early and len(seen) == 12 and history.metrics["accuracy"][-1] > 0.9
    assert "validation accuracy" in capsys.readouterr().err

    pytest.importorskip("matplotlib").use("Agg")
    loss_panel, metric_panel = history.plot().axes
    assert list(loss_panel.lines[1].get_ydata()) == history.validation_loss and metric_panel.get_ylabel() == "accuracy"


def test_early_stopping_restores_the_best():
    noise = labelled(40, seed=2) | {"y": np.arange(40) % 3}
    mixed = {name: np.concatenate([labelled(60, seed=1)[name], noise[name]]) for name in noise}
    model, reference = network(), network()
    history = model.fit(DATA, optimizer=sn.Adam(0.05), epochs=200, validation=mixed, patience=3)
    assert history.stopped_early and 0 < history.best_epoch == np.argmin(history.validation_loss)
    assert len(history.loss) == history.best_epoch + 4
    reference.fit(DATA, optimizer=sn.Adam(0.05), epochs=history.best_epoch + 1)
    assert same_params(model.params, reference.params)
    assert model.fit(DATA, epochs=1).loss == reference.fit(DATA, epochs=1).loss


def test_ctrl_c_leaves_the_model_as_a_shorter_run_would():
    model, reference, options = decay(), decay(), {"batch_size": None, "optimizer": sn.Adam(1e-7)}
    model.fit(decaying(), epochs=1, **options)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(decaying(), epochs=10**10, **options)
    reference.fit(decaying(), epochs=model.counters.epochs, **options)
    assert model.counters == reference.counters and model.counters.steps > 1
    assert model.fit(decaying(), epochs=2, **options).loss == reference.fit(decaying(), epochs=2, **options).loss


def test_there_must_be_something_to_train():
    with pytest.raises(sn.SymnetError, match="no parameters"):
        sn.compile((a * t - u) ** 2).fit(decaying())
    with pytest.raises(sn.SymnetError, match="every parameter is frozen"):
        decay().fit(decaying(), frozen=[a, "k"])
    with pytest.raises(sn.SymnetError, match="'q' is not among"):
        decay().fit(decaying(), frozen=["q"])


def test_fit_hands_over_to_a_solver():
    class Echo(Solver):
        def solve(self, model, batch, trained, iterations, progress):
            return batch.rows, [param.op.name for param in trained], iterations

    for frozen in (a, "a", {a: 1}.keys(), (name for name in ["a"])):
        assert decay().fit(decaying(), optimizer=Echo(), frozen=frozen) == (21, ["k"], None)
    with pytest.raises(sn.SymnetError, match="takes no patience"):
        decay().fit(decaying(), optimizer=Echo(), patience=2)


@pytest.mark.parametrize(
    "option",
    [
        {"epochs": -1},
        {"epochs": 1.5},
        {"batch_size": 0},
        {"patience": 0},
        {"clip_norm": -1},
        {"metrics": [p]},
        {"min_delta": None},
        {"shuffle": "no"},
    ],
)
def test_bad_options_are_refused_by_name(option):
    with pytest.raises(sn.SymnetError, match=next(iter(option))):
        network().fit(DATA, **option)


def test_a_schedule_may_reach_zero_but_not_go_uphill():
    model, falling = sn.compile(sn.Param("w") ** 2), sn.SGD(0.3 - 0.1 * sn.step)
    model.fit({}, optimizer=falling, epochs=4)
    with pytest.raises(sn.SymnetError, match=r"schedule lr .* is not in \[0, inf\) at step 4"):
        model.fit({}, optimizer=falling, epochs=1)
    assert model.params["w"] == pytest.approx(0.4 * 0.6 * 0.8)
