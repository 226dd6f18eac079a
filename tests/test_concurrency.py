"""Using a model from other threads and from forked children while `fit` runs."""

import copy
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symnet as sn
from symnet.optim import Solver
from symnet.runtime import Trainer
from tests.processes import HANG_SECONDS, run

w, v = sn.Param("w", 50_000, init=0.0), sn.Param("v", 2, init=0.0)


def create_model():
    """After n steps of SGD(1), every element is -n."""
    return sn.compile(sn.sum(w) + sn.sum(v), output=sn.concat([w, v]))


def call_in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(HANG_SECONDS)


def run_inside_second_stretch(monkeypatch, model, function):
    """Call `function` when the kernels have written steps 2 and 3, and only step 1 is committed."""
    results = []
    run_steps = Trainer.run

    def run_and_call(trainer, epoch, *args):
        outputs = run_steps(trainer, epoch, *args)
        if epoch == 1:
            results.append(function())
        return outputs

    monkeypatch.setattr(Trainer, "run", run_and_call)
    model.fit(optimizer=sn.SGD(1), epochs=3)
    return results[0]


def read_copy(model):
    duplicate = copy.deepcopy(model)
    return np.concatenate([*duplicate.params.values(), [-duplicate.counters.steps]])


READERS = {
    "deepcopy": read_copy,
    "params": lambda model: model.params[w],
    "values": lambda model: np.concatenate(list(model.params.values())),
    "params.copy": lambda model: np.concatenate(list(model.params.copy().values())),
    "pickled params": lambda model: np.concatenate(list(pickle.loads(pickle.dumps(model.params)).values())),
    "compile": lambda model: np.concatenate(list(sn.compile(output=(w, v), params=model.params).params.values())),
    "predict": lambda model: model.predict({}),
}


@pytest.mark.parametrize("reader", READERS)
def test_reader_gets_the_committed_step_without_waiting(monkeypatch, reader):
    model = create_model()
    values = run_inside_second_stretch(monkeypatch, model, lambda: call_in_thread(lambda: READERS[reader](model)))
    assert set(values) == {-1} and set(READERS[reader](model)) == {-3}


def test_copy_in_a_signal_handler_is_consistent(monkeypatch):
    model = create_model()
    assert set(run_inside_second_stretch(monkeypatch, model, lambda: read_copy(model))) == {-1}


@pytest.mark.parametrize("reader", ["deepcopy", "values", "predict"])
def test_racing_reader_sees_whole_steps(reader):
    model = create_model()
    seen_steps = set()
    is_done = threading.Event()

    def train():
        while not is_done.is_set():
            model.fit(optimizer=sn.SGD(1), epochs=5, callbacks=[lambda model, history: None])

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            while len(seen_steps) < 30 and not training.done():
                values = READERS[reader](model)
                assert np.ptp(values) == 0
                seen_steps.add(values[0])
        finally:
            is_done.set()
        training.result()


def test_reader_never_sees_a_solvers_trial_point():
    class Trial(Solver):
        def solve(self, model, batch, trained, iterations, progress):
            model.params.memory[v.node][...] = 7
            return model.params[v], call_in_thread(lambda: read_copy(model))

    own_view, other_view = create_model().fit(optimizer=Trial())
    assert set(own_view) == {7} and set(other_view) == {0}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda model: model.params.update({v: 5}), "another thread runs fit"),
        (lambda model: model.params[v].__setitem__(0, 5), "another thread runs fit"),
        (lambda model: model.fit(), "already running"),
    ],
)
def test_second_writer_is_refused(write, message):
    def try_write(model, history):
        with pytest.raises(sn.SymnetError, match=message):
            call_in_thread(lambda: write(model))

    model = create_model()
    model.fit(optimizer=sn.SGD(1), epochs=2, callbacks=[try_write])
    assert_array_equal(model.params[v], [-2, -2])
    call_in_thread(lambda: write(model))


def test_nested_fit_is_refused():
    model = create_model()
    with pytest.raises(sn.SymnetError, match="already running"):
        model.fit(optimizer=sn.SGD(1), callbacks=[lambda model, history: model.fit()])
    model.fit(epochs=1)
    assert_array_equal(model.params[v], [-2, -2])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_child_forked_during_a_step_owns_a_consistent_model():
    script = """
        import signal, threading
        from symnet.runtime import Trainer

        model = sn.compile(sn.Param("w", init=0.0))
        in_step, forked = threading.Event(), threading.Event()

        def run_and_wait(trainer, epoch, *args, run=Trainer.run):
            results = run(trainer, epoch, *args)
            if epoch == 1 and not in_step.is_set():
                with model.training_state.lock:
                    in_step.set()
                    forked.wait()
            return results

        Trainer.run = run_and_wait
        thread = threading.Thread(target=lambda: model.fit(optimizer=sn.SGD(1), epochs=3))
        thread.start()
        in_step.wait()
        if child := os.fork():
            os.waitpid(child, 0)
            forked.set()
            thread.join()
        else:
            signal.alarm(60)
            model.fit(epochs=10)
        print(model.params["w"], model.counters.steps)
        os._exit(0)
    """
    assert run(script).splitlines() == ["-11.0 11", "-3.0 3"]
