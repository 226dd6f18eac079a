"""Interrupts, threads, forks, a broken cache and models that are too large."""

import gc
import os
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
import sympy as sp

import symnet as sn
from symnet.runtime import cache, launch, threads
from symnet.serialization import to_bytes
from tests.model_cases import decay, decaying, labelled, network
from tests.processes import HANG_SECONDS, output_of, python, run

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def wide():
    """A model, and data, with enough work in a step for several threads."""
    x, y = sn.Input("x", 128), sn.Input("y")
    loss = (sn.Param("v", 256) @ sn.tanh(sn.Param("W", 256, 128) @ x) - y) ** 2
    rng = np.random.default_rng(0)
    return sn.compile(loss), {"x": rng.normal(size=(1024, 128)).astype("float32"), "y": rng.normal(size=1024)}


# Interrupts


@posix
def test_ctrl_c_leaves_a_model_that_has_taken_whole_steps():
    """Epochs of one step, with nothing to do between them, keep the run in compiled code for as long as it can be."""
    script = """
        import signal
        from symnet.runtime import Trainer
        from symnet.serialization import to_bytes
        from tests.test_faults import wide

        def telling(trainer, epoch, *args, run=Trainer.run):
            if epoch > 0:
                Trainer.run = run
                print("running")
            return run(trainer, epoch, *args)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        Trainer.run = telling
        (model, data), (unbroken, _) = wide(), wide()
        try:
            model.fit(data, epochs=10**9, batch_size=None, progress=False)
        except KeyboardInterrupt:
            model.fit(data, epochs=2, batch_size=None)
            unbroken.fit(data, epochs=model.counters.epochs, batch_size=None)
            print(to_bytes(model) == to_bytes(unbroken))
    """
    with python(script) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert output_of(process) == "True"


@pytest.mark.parametrize("has_begun", [False, True])
def test_no_thread_works_on_after_an_interrupt_that_came_as_it_was_started(monkeypatch, has_begun):
    start, begun, released, log, events = threads.Worker.start, threading.Event(), threading.Event(), [], []

    def work(thread):
        begun.set()
        released.wait(HANG_SECONDS)
        log.append("work")

    def interrupted(worker, job, number, finished):
        events.append(finished)
        start(worker, lambda thread: (has_begun or released.wait(HANG_SECONDS)) and job(thread), number, finished)
        assert not has_begun or begun.wait(HANG_SECONDS)
        raise KeyboardInterrupt

    monkeypatch.setattr(threads.Worker, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        threads.run_together(work, 2, released.set)
    log.append("heard")
    assert events[0].wait(HANG_SECONDS) and log == ["work"] * has_begun + ["heard"]


def test_fit_returns_to_python_after_every_step_if_steps_are_slow(monkeypatch):
    """Python sees Ctrl-C only then. Here a step takes a second, by a clock that is not real."""
    from symnet.model import stepper
    from symnet.runtime import Trainer

    counts, run = [], Trainer.run

    def counted(trainer, epoch, step, count, *args):
        counts.append(count)
        return run(trainer, epoch, step, count, *args)

    monkeypatch.setattr(Trainer, "run", counted)
    for seconds, longest in ((1, 1), (0.01, 100)):
        clock = type("Clock", (), {"perf_counter": staticmethod(lambda seconds=seconds: seconds * sum(counts))})
        monkeypatch.setattr(stepper, "time", clock)
        counts.clear()
        decay().fit(decaying(), epochs=500)
        assert sum(counts) == 500 and longest // 20 < max(counts) <= longest


# Threads and forks


def test_threads_predict_on_one_model_from_its_first_use():
    model, start = network(), threading.Barrier(6)
    weights = dict(model.params)

    def work(number):
        start.wait(HANG_SECONDS)
        for rows in [1 + number, 40, 3] * 15:
            x = labelled(rows, seed=number)["x"]
            scores = np.exp(np.tanh(x @ weights["W1"].T + weights["b1"]) @ weights["W2"].T + weights["b2"])
            expected = scores / scores.sum(axis=1, keepdims=True)
            np.testing.assert_allclose(model.predict({"x": x}), expected, rtol=1e-12)
            np.testing.assert_allclose(model.predict({"x": x[0]}), expected[0], rtol=1e-12)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6), timeout=HANG_SECONDS))


def test_threads_train_their_own_models_at_once():
    def work(_):
        model, data = wide()
        model.fit(data, epochs=3, batch_size=512)
        return to_bytes(model)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(4), timeout=HANG_SECONDS)) == {work(None)}


@pytest.mark.parametrize("cooperate", [False, True])
def test_far_more_threads_than_cores_give_the_same_result(monkeypatch, cooperate):
    monkeypatch.setenv("SYMNET_NUM_THREADS", "10000")
    assert threads.thread_limit() <= os.cpu_count()
    (expected, data), (model, _), used = wide(), wide(), []
    expected.fit(data, optimizer=sn.SGD(0.01), epochs=5, batch_size=512)

    def counted(work, count, abort):
        used.append(count)
        threads.run_together(work, count, abort)

    many = 4 * threads.thread_limit()
    monkeypatch.setattr("symnet.lower.workload.Workload.best_team", lambda *_: (many, cooperate))
    monkeypatch.setattr(threads.crowding, "allows", lambda count: count)
    monkeypatch.setattr(launch, "run_together", counted)
    model.fit(data, optimizer=sn.SGD(0.01), epochs=5, batch_size=512)
    assert set(used) == {many}
    np.testing.assert_allclose(model.params["W"], expected.params["W"], atol=1e-6)


@posix
def test_a_fork_after_a_threaded_fit_trains_on_threads_too():
    script = """
        import multiprocessing, threading
        from symnet.lower.workload import Workload
        from symnet.runtime import threads
        from symnet.serialization import to_bytes
        from tests.test_faults import wide

        def go_on():
            model.fit(data, epochs=2, batch_size=512)
            return to_bytes(model), any(thread.name == "symnet" for thread in threading.enumerate())

        Workload.best_team, threads.crowding.allows = lambda *_: (2, False), lambda count: count
        model, data = wide()
        assert go_on()[1]
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(go_on) == go_on())
    """
    assert run(script) == "True"


# The kernel cache

FIT = "model = decay(); print(model.fit(decaying(), epochs=3).loss[-1].hex())"


def fitted():
    return decay().fit(decaying(), epochs=3).loss[-1].hex()


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """An empty cache, and a function that fits as a new process would, and says whether it had to compile."""
    expected, compile_module, compiled = fitted(), cache.compile_module, []
    monkeypatch.setenv("SYMNET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "compile_module", lambda *args: compiled.append(1) or compile_module(*args))

    def compiles():
        monkeypatch.setattr(cache, "_loaded", {})
        compiled.clear()
        assert fitted() == expected
        return bool(compiled)

    return tmp_path / "kernels", compiles


def test_processes_racing_on_an_empty_cache_agree_and_leave_it_sound(kernels):
    folder, compiles = kernels
    script = f"""
        import pathlib, time
        decay().source
        (start := pathlib.Path(sys.argv[1])).joinpath(f"ready{{os.getpid()}}").touch()
        while len(list(start.glob("ready*"))) < 3:
            time.sleep(0.01)
        {FIT}
    """
    with ExitStack() as stack:
        racers = [stack.enter_context(python(script, folder.parent)) for _ in range(3)]
        assert set(map(output_of, racers)) == {fitted()}
    assert len(list(folder.iterdir())) == 1 and not compiles()


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-999] + bytes([b[-999] ^ 1]) + b[-998:]]
)
def test_a_damaged_cache_is_repaired(kernels, damage):
    folder, compiles = kernels
    assert compiles()
    for file in folder.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert compiles() and not compiles()


def test_an_unwritable_cache_is_done_without(kernels):
    folder, compiles = kernels
    folder.write_text("a file, where the folder should be")
    assert compiles() and folder.is_file()


@posix
def test_a_full_disk_leaves_nothing_in_the_cache(kernels):
    import resource

    (folder, compiles), limits = kernels, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        had_to = compiles()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert had_to and list(folder.iterdir()) == []


# Memory


def too_many_parameters():
    sn.compile(sn.sum(sn.Param("W", 40_000, 40_000) @ sn.Input("x", 40_000)))


def too_many_initial_values():
    sn.compile(sn.sum(sn.Param("W", 12_000, 12_000) @ sn.Input("x", 12_000)))


def too_much_optimizer_state():
    """The parameters fit, but not beside Adam's moments and the copy that a failed step is undone from."""
    model = sn.compile(sn.sum(sn.Param("W", 5_000, 10_000) @ sn.Input("x", 10_000)), params={"W": 0})
    model.fit({"x": np.ones(10_000)})


def too_large_a_value():
    x = sn.Input("x", 30_000)
    table = sn.tanh(x[:, None] * x)
    sn.compile(output=sn.sum(table @ table)).predict({"x": np.ones(30_000)})


def too_large_an_output():
    x = sn.Input("x", 1000)
    sn.compile(output=x[:, None] * x).predict({"x": np.ones((1000, 1000))})


def too_long_a_loop():
    w = sn.Param("w", 100)
    last, _ = sn.scan(lambda h, _: (sn.tanh(w * h), None), sn.Input("x", 100), length=10**7)
    sn.compile(sn.sum(last)).value_and_grad({"x": np.ones(100)})


@pytest.mark.parametrize(
    "action",
    [
        too_many_parameters,
        too_many_initial_values,
        too_much_optimizer_state,
        too_large_a_value,
        too_large_an_output,
        too_long_a_loop,
    ],
)
def test_what_cannot_fit_in_memory_is_refused_before_it_is_allocated(monkeypatch, action):
    machine = psutil.virtual_memory()._replace(total=2**30, available=2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    tracemalloc.start()
    try:
        with pytest.raises(sn.SymnetError, match="GiB of memory"):
            action()
        assert tracemalloc.get_traced_memory()[1] < machine.total
    finally:
        tracemalloc.stop()


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr(launch, "MOST_ROWS", 20)
    with pytest.raises(sn.DataError, match="at most 20 rows"):
        decay().fit(decaying(21))


def test_an_axis_past_the_largest_index_is_refused():
    with pytest.raises(sn.SymnetError, match="2,147,483,647"):
        sn.compile(output=sn.sum(sn.sin(sn.arange(2**31 + 5))), dtype="float32").predict()
    with pytest.raises(sn.SymnetError, match="2,147,483,647"):
        sn.compile(output=sn.sum(sn.sin(sn.arange(sp.Symbol("n")))), dtype="float32").predict({"n": 2**31 + 5})


def traced(action):
    """What an action leaves allocated, and the most that it had, in bytes."""
    gc.collect()
    tracemalloc.start()
    try:
        action()
        sys._clear_internal_caches()  # These two caches are bounded, but take long to fill.
        sp.core.cache.clear_cache()
        gc.collect()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def test_memory_stays_flat_over_a_thousand_fits():
    model, data = decay(), decaying(200)

    def fits(count):
        for k in range(count):
            rows = {name: column[: 100 + k % 100] for name, column in data.items()}
            model.fit(rows, optimizer=sn.Adam(1e-3 + 1e-6 * k), epochs=1, batch_size=1 + k % 50)

    fits(20)
    resident, workers = psutil.Process().memory_info().rss, threading.active_count()
    left, _ = traced(lambda: fits(1000))
    assert left < 50_000 and threading.active_count() == workers
    assert psutil.Process().memory_info().rss - resident < 10_000_000


def test_models_that_are_dropped_are_freed():
    def fits():
        for _ in range(10):
            model, data = wide()
            model.fit(data, epochs=1)

    fits()
    # A leak shows in every round. A process-wide table that happens to grow shows in one.
    assert min(traced(fits)[0], traced(fits)[0]) < wide()[0].params["W"].nbytes


def test_memory_is_linear_in_the_rows_and_holds_no_copy_of_them():
    model, small, large = network(), labelled(20_000), labelled(200_000)
    model.fit(small, epochs=1)
    peaks = [traced(lambda data=data: model.fit(data, epochs=1))[1] for data in (small, large)]
    assert peaks[1] < 11 * peaks[0] and peaks[1] < large["x"].nbytes


# The same results elsewhere

TRAIN = """
    import hashlib
    from tests.stored import every_op

    every_op.train(model := every_op.declared())
    model.save(sys.argv[1])
    print(hashlib.sha256((model.latex() + model.source).encode()).hexdigest())
"""


def test_the_hash_seed_changes_no_bit_and_a_generic_cpu_only_the_last(tmp_path):
    settings = {"one": {"PYTHONHASHSEED": 1}, "two": {"PYTHONHASHSEED": 2}, "generic": {"NUMBA_CPU_NAME": "generic"}}
    with ExitStack() as stack:
        started = [stack.enter_context(python(TRAIN, tmp_path / name, **extra)) for name, extra in settings.items()]
        one, two, _ = map(output_of, started)
    assert one == two and (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()
    native, generic = sn.load(tmp_path / "one"), sn.load(tmp_path / "generic")
    for name in native.params:
        np.testing.assert_allclose(generic.params[name], native.params[name], rtol=1e-10)
