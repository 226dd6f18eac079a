"""What compiling leaves in a process, and what the process's settings and forks do to it."""

import gc
import os
import weakref

import numpy as np
import pytest
import sympy as sp

import symnet as sn
from symnet.runtime import cache
from tests.processes import output_of, python

FIT = "print(sn.compile(sn.sum(sn.tanh(sn.Param('W', 9, 9) @ sn.Input('x', 9)))).fit({'x': [[1] * 9] * 40}).loss[-1])"


def test_machine_code_is_freed_with_its_model():
    a, x = sp.symbols("a x")
    before = set(cache._loaded)
    model = sn.compile((sp.sin(a * x + 12345) - x) ** 2, params={a: 1.0})
    model.value_and_grad({x: [1.0, 2.0]})
    [name] = set(cache._loaded) - before
    entry_point = weakref.ref(cache._loaded[name])
    del model
    gc.collect()
    assert entry_point() is None


def test_each_module_runs_its_own_kernels_after_an_interrupted_compile(monkeypatch):
    x = sn.Input("x")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "load_object_code", lambda compiled: (_ for _ in ()).throw(KeyboardInterrupt))
        sn.contrast(sn.compile(sn.Param("w") * sn.sin(x)), {x: [1.0]}, methods=["static"])
    [row] = sn.contrast(sn.compile(sn.Param("w") * sn.exp(x)), {x: [1.0]}, methods=["static"], budget=60)
    assert row.error < 1e-14


@pytest.mark.parametrize(
    "variable", ["NUMBA_DISABLE_JIT=1", "NUMBA_DEBUGINFO=1", "NUMBA_ENABLE_PROFILING=1", "NUMBA_OPT=0"]
)
def test_numba_settings_do_not_change_the_machine_code(variable, tmp_path, tmp_path_factory):
    def compile_in_process(directory, **environment):
        with python(FIT, SYMNET_CACHE_DIR=str(directory), **environment) as process:
            output = output_of(process)
        return output, [(path.name, path.read_bytes()) for path in (directory / "kernels").iterdir()]

    name, value = variable.split("=")
    expected = compile_in_process(tmp_path_factory.mktemp("default"))
    assert compile_in_process(tmp_path, **{name: value}) == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_child_forked_during_compilation_does_not_hang():
    script = """
        import itertools, threading, time, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        x, models = sn.Input("x"), []

        def compile_forever():
            for k in itertools.count():
                models.append(sn.compile(output=sn.sin(x + k)))
                models[-1].predict({x: 0.0})

        threading.Thread(target=compile_forever, daemon=True).start()
        for delay in (0.02, 0.05, 0.1, 0.17):
            time.sleep(delay)
            if (child := os.fork()) == 0:
                models[-1].predict({x: [0.0, 1.0]})
                os._exit(0 if sn.compile(output=x + 2).predict({x: 1}) == 3 else 1)
            print(os.waitpid(child, 0)[1])
        os._exit(0)
    """
    with python(script) as process:
        assert output_of(process).split() == ["0"] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_child_forked_while_a_thread_holds_the_llvm_lock_does_not_hang():
    script = """
        import signal, threading, time, warnings
        from llvmlite.binding import ffi
        warnings.simplefilter("ignore", DeprecationWarning)
        x, is_locked = sn.Input("x"), threading.Event()
        sn.compile(output=x + 1).predict({x: 1})

        def free_machine_code():
            with ffi.lib._lock:  # As the finalizer of an execution engine does.
                is_locked.set()
                time.sleep(0.3)

        threading.Thread(target=free_machine_code).start()
        is_locked.wait()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(0 if sn.compile(output=x + 2).predict({x: 1}) == 3 else 1)
        print(os.waitpid(child, 0)[1])
    """
    with python(script) as process:
        assert output_of(process).split() == ["0"]


def test_unshuffled_smaller_group_cycles_across_epochs():
    y, z, a = sn.Input("y"), sn.Input("z"), sn.Param("a")
    model = sn.compile({"large": a * y, "small": z})
    data = {y: np.zeros(4), z: 10.0 ** np.arange(3)}
    history = model.fit(data, epochs=3, batch_size=2, shuffle=False)
    assert (4 * np.array(history.terms["small"])).tolist() == [112, 121, 211]
