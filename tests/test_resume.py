"""Resuming an interrupted run: early stopping's best model and count, and the position in the epoch."""

import copy
import pickle
from itertools import count

import numpy as np
import pytest

import symnet as sn
from symnet.model import stepper
from symnet.model.training import Training
from symnet.runtime import Trainer
from tests.model_cases import labelled, network, same_params

w, y = sn.Param("w", init=0.0), sn.Input("y")
DATA = {y: [9.0, 10.0, 11.0]}
OPTIONS = {"optimizer": sn.SGD(0.01), "epochs": 60, "batch_size": 1, "validation": {y: [2.0]}, "patience": 8}


def create_model():
    return sn.compile((w - y) ** 2)


def train_until_interrupt(epoch_count, data=DATA, **options):
    def interrupt(model, history):
        if len(history.loss) == epoch_count:
            raise KeyboardInterrupt

    model = create_model()
    with pytest.raises(KeyboardInterrupt):
        model.fit(data, callbacks=[interrupt], **OPTIONS | options)
    return model


def interrupt_call(monkeypatch, owner, name, call_number):
    """Raise KeyboardInterrupt when this call of the method has done its work."""
    original = getattr(owner, name)
    numbers = count(1)

    def call_and_interrupt(*args):
        result = original(*args)
        if next(numbers) == call_number:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, call_and_interrupt)


MONITORS = {
    "validation": (DATA, {}),
    "min_delta": (DATA, {"min_delta": 0.5}),
    "training loss": (DATA, {"validation": None, "optimizer": sn.SGD(0.01 + sn.step / 20)}),
    "chunks": (lambda: iter([DATA, DATA]), {"validation": lambda: iter([{y: [2.0]}])}),
    "training loss of chunks": (lambda: iter([DATA]), {"validation": None, "optimizer": sn.SGD(0.01 + sn.step / 20)}),
}


@pytest.mark.parametrize("monitor", MONITORS)
def test_resumed_run_equals_uninterrupted_run(tmp_path, monitor):
    data, options = MONITORS[monitor]
    expected = create_model()
    expected_history = expected.fit(data, **OPTIONS | options)
    assert expected_history.stopped_early
    for epoch_count in range(1, len(expected_history.loss) + 1):
        interrupted = train_until_interrupt(epoch_count, data, checkpoint=tmp_path / "model", **options)
        for model in (interrupted, sn.load(tmp_path / "model")):
            history = model.fit(data, **OPTIONS | options)
            assert history.loss == expected_history.loss[epoch_count:] and history.stopped_early
            best_index = expected_history.best_epoch - epoch_count
            assert history.best_epoch == (best_index if best_index >= 0 else None)
            assert pickle.dumps(model) == pickle.dumps(expected)


def test_resume_with_no_epochs_left_restores_the_best():
    model = train_until_interrupt(9)
    model.fit(DATA, **OPTIONS | {"epochs": 0})
    assert model.counters.epochs == 4


def test_resume_with_another_learning_rate_keeps_the_best():
    model = train_until_interrupt(9)
    assert len(model.fit(DATA, **OPTIONS | {"optimizer": sn.SGD(0.001)}).loss) == 3
    assert model.counters.epochs == 4


@pytest.mark.parametrize("epoch_count", [6, 60])
def test_extending_a_finished_checkpoint_keeps_the_best(tmp_path, epoch_count):
    options = OPTIONS | {"checkpoint": tmp_path / "model"}
    model = create_model()
    model.fit(DATA, **options | {"epochs": epoch_count})
    sn.load(tmp_path / "model").fit(DATA, **options)
    assert same_params(sn.load(tmp_path / "model").params, model.params)


@pytest.mark.parametrize(
    ("is_finished", "data", "options"),
    [
        (True, DATA, {"validation": {y: [30.0]}}),
        (False, DATA, {"validation": {y: [30.0]}}),
        (False, DATA, {"validation": None}),
        (False, DATA, {"patience": None}),
        (True, {y: [20.0, 20.0, 20.0]}, {}),
        (True, DATA, {"optimizer": sn.SGD(0.02)}),
    ],
)
def test_different_fit_starts_early_stopping_afresh(tmp_path, is_finished, data, options):
    model = train_until_interrupt(9)
    if is_finished:
        model.fit(DATA, checkpoint=tmp_path / "model", **OPTIONS)
    expected = sn.compile((w - y) ** 2, params=model.params)
    expected.counters.epochs = model.counters.epochs
    assert vars(model.fit(data, **OPTIONS | options)) == vars(expected.fit(data, **OPTIONS | options))
    assert same_params(model.params, expected.params)


def test_replaced_parameters_discard_the_best():
    model = train_until_interrupt(9)
    model.params[w] = 5
    assert model.fit(DATA, **OPTIONS).best_epoch == 0 and model.params[w] > 5


def test_interrupt_during_validation_skips_no_epoch(monkeypatch):
    expected, model = create_model(), create_model()
    best_epoch = expected.fit(DATA, **OPTIONS).best_epoch
    interrupt_call(monkeypatch, Training, "_validated", best_epoch + 1)
    with pytest.raises(KeyboardInterrupt):
        model.fit(DATA, **OPTIONS)
    model.fit(DATA, **OPTIONS)
    assert pickle.dumps(model) == pickle.dumps(expected)


@pytest.fixture
def mid_epoch_model(monkeypatch):
    """A model with 1 epoch and 2 of the 5 steps of the next."""
    monkeypatch.setattr(stepper, "MOST_STEPS", 1)
    interrupt_call(monkeypatch, Trainer, "run", 8)
    model = network()
    with pytest.raises(KeyboardInterrupt):
        model.fit(labelled(), optimizer=sn.Adam(0.1 / (1 + sn.step)), batch_size=8)
    monkeypatch.undo()
    assert (model.counters.epochs, model.counters.steps) == (1, 7)
    return model


def test_interrupted_epoch_continues_at_its_next_step(mid_epoch_model):
    expected = network()
    losses = expected.fit(labelled(), optimizer=sn.Adam(0.1 / (1 + sn.step)), epochs=4, batch_size=8).loss
    for model in (copy.deepcopy(mid_epoch_model), mid_epoch_model):
        assert model.fit(labelled(), epochs=3, batch_size=8).loss == losses[1:]
        assert pickle.dumps(model) == pickle.dumps(expected)


@pytest.mark.parametrize(
    ("seed", "options"), [(1, {}), (0, {"frozen": "b1"}), (0, {"shuffle": False}), (0, {"optimizer": sn.SGD()})]
)
def test_different_fit_takes_a_whole_epoch(mid_epoch_model, seed, options):
    history = mid_epoch_model.fit(labelled(seed=seed), epochs=1, batch_size=8, **options)
    assert mid_epoch_model.counters.steps == 7 + 5 and np.isfinite(history.loss).all()
