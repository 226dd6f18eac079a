"""Saving, loading, pickling and checkpoints."""

import copy
import errno
import os
import pickle
import signal
import stat
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import sympy as sp

import symnet as sn
from symnet.ir import evaluate, find_nodes, ops, topological_sort
from symnet.model import checkpoint
from symnet.serialization import from_bytes, to_bytes
from symnet.serialization import model as storage_model
from symnet.serialization.container import VERSION
from symnet.serialization.schema import get_declarable_ops
from tests.model_cases import W1, a, decay, decaying, k, labelled, network, same_params, t, u, z1
from tests.processes import HANG_SECONDS, python, run
from tests.random_graphs import random_graph
from tests.stored import every_op, interrupted

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def reloaded(model):
    return from_bytes(to_bytes(model))


def test_a_loaded_model_has_the_same_formulas_values_and_code(tmp_path):
    model, data = network(), labelled()
    model.fit(data, epochs=1)
    model.save(tmp_path / "model")
    loaded = sn.load(str(tmp_path / "model"))
    assert same_params(loaded.params, model.params) and loaded.dtype == model.dtype
    assert loaded.latex() == model.latex() and loaded.source == model.source
    assert np.array_equal(loaded.predict(data), model.predict(data))
    assert np.array_equal(loaded.params[W1], model.params[W1])
    assert np.array_equal(loaded.gradient(z1, data), model.gradient(z1, data))
    assert to_bytes(loaded) == (tmp_path / "model").read_bytes()


def test_loading_derives_nothing():
    assert reloaded(network()).compiler.made == {}


def test_any_safetensors_reader_gets_the_parameters(tmp_path):
    (model := network("float32")).save(tmp_path / "model")
    assert np.array_equal(safetensors.numpy.load_file(tmp_path / "model")["param/W1"], model.params["W1"])


def test_plain_symbols_keep_their_assumptions_and_bounds():
    c, d, M = sp.Symbol("c", positive=True), sp.Dummy("d", real=True), sp.MatrixSymbol("M", 2, 2)
    model = sn.compile((c * t - d) ** 2 + sp.Trace(M.T * M), params=[c, d, M], bounds={d: (None, 3)})
    loaded = reloaded(model)
    assert loaded.gradients[c] == model.gradients[c] and loaded.gradients[c].free_symbols == {c, d, t}
    assert [param.legacy_attr.symbol for param in loaded.declaration.params] == [c, d, M]
    for symbol, value in ((c, -1), (d, 4)):
        with pytest.raises(sn.SymnetError, match="bounds"):
            loaded.params[symbol] = value


@pytest.mark.parametrize(
    "number",
    [
        *(
            sp.Rational(1, 3),
            sp.Integer(10) ** 40,
            sp.pi,
            sp.sqrt(2 * sp.pi),
            sp.exp(-1000),
            sp.gamma(sp.Rational(1, 3)),
        ),
        *(sp.Float(0.1), sp.Float(5e-324), sp.Float("0.1", 50), sp.Float(0), 1.5 * sp.log(2) + sp.E, -sp.oo, sp.nan),
    ],
    ids=str,
)
def test_constants_are_exact(number):
    model = sn.compile(output=sn.Tensor(number))
    assert reloaded(model).declaration.outputs[0] is model.declaration.outputs[0]


@pytest.mark.parametrize(
    "number", [sp.polygamma(2, sp.Rational(1, 3)), sp.exp(-(10**5)), sp.Rational(1, 10**5000)], ids=range(3)
)
def test_other_constants_keep_forty_digits(number):
    assert (
        abs(reloaded(sn.compile(output=sn.Tensor(number))).declaration.outputs[0].legacy_attr / number.evalf(60) - 1)
        < 1e-39
    )


def test_a_model_that_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(sn.SymnetError, match="cannot be stored"):
        sn.compile(output=sn.Input("x") * sp.exp(-(10**7))).save(tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def test_names_and_keys_stay_what_they_were():
    name = "__import__('os').abort()\n\"'\\ 权重"
    weight, x = sn.Param(name, init=2), sn.Input("lambda")
    keys = [name, 3, ("pair", 1.5), None, a]
    model = reloaded(sn.compile({1: weight * x}, output=dict.fromkeys(keys, weight * x)))
    assert model.predict({"lambda": 4}) == dict.fromkeys(keys, 8) and list(model.declaration.terms) == [1]
    with pytest.raises(sn.SymnetError, match="cannot store the key"):
        to_bytes(sn.compile(output={frozenset(): x}))


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_come_back_with_the_same_values(seed):
    graph = random_graph(seed)
    model = sn.compile(graph.loss, output=graph.outputs, params=dict.fromkeys(graph.params, 0))
    loaded = reloaded(model).declaration
    by_name = {leaf.op.name: value for leaf, value in graph.values.items()}
    values = {leaf: by_name[leaf.op.name] for leaf in find_nodes(loaded.roots, ops.Input, ops.Param)}
    for ours, theirs in zip(evaluate(loaded.roots, values, graph.sizes), graph.evaluate(model.declaration.roots)):
        assert np.array_equal(ours, theirs)


def test_symbolic_image_sizes_come_back():
    image = sn.Input("image", 1, *sp.symbols("h w"))
    for layer in range(4):
        image = sn.max_pool2d(sn.conv2d(image, sn.Param(f"K{layer}", 1, 1, 3, 3), stride=2, padding=1), 2)
    model = sn.compile(sn.sum(image), output=image.reshape(-1))
    assert reloaded(model).declaration.outputs[0].shape == model.declaration.outputs[0].shape


def test_a_thousand_layers_need_no_recursion():
    value, weight = sn.Input("x"), sn.Param("w")
    for _ in range(1000):
        value = sn.tanh(weight * value)
    assert len(topological_sort(pickle.loads(pickle.dumps(sn.compile(value))).declaration.roots)) == 2002


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_alike_and_apart(duplicate):
    model = decay()
    model.fit(decaying(), epochs=2)
    twin, before = duplicate(model), dict(model.params)
    twin.fit(decaying(), epochs=2)
    assert same_params(model.params, before)
    model.fit(decaying(), epochs=2)
    assert same_params(model.params, twin.params) and not same_params(model.params, before)


def test_training_resumes_bit_for_bit_in_another_process(tmp_path):
    """With dropout, shuffling, a schedule, a parameter that was frozen, and noise outside training."""
    noisy = sn.nn.dropout(a * sp.exp(-k * t), 0.25)
    model = sn.compile((noisy - u) ** 2, output=a + sn.random.normal(), params={a: 1.0, k: 0.5}, seed=2**70)
    model.fit(decaying(), optimizer=sn.Adam(0.1 / (1 + sn.step)), epochs=2, batch_size=4, frozen=k)
    model.predict()
    model.save(tmp_path / "half")
    script = """
        model = sn.load(sys.argv[1])
        model.fit(decaying(), optimizer=sn.Adam(0.1 / (1 + sn.step)), epochs=2, batch_size=4)
        print(float(model.predict()))
        model.save(sys.argv[1])
    """
    drawn = float(run(script, tmp_path / "half"))
    model.fit(decaying(), optimizer=sn.Adam(0.1 / (1 + sn.step)), epochs=2, batch_size=4)
    assert drawn == model.predict() and (tmp_path / "half").read_bytes() == to_bytes(model)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_each_version_still_loads(version):
    stored = sn.load(Path(every_op.__file__).with_name(f"version{version}.safetensors"))
    assert {node.legacy_op for node in topological_sort(stored.declaration.roots)} == get_declarable_ops().keys() - {
        "cumsum"
    }
    assert (stored.counters.epochs, stored.counters.steps) == (2, 4)
    fresh = every_op.declared()
    every_op.train(fresh)
    np.testing.assert_allclose(every_op.train(stored).loss, every_op.train(fresh).loss, rtol=1e-10)
    np.testing.assert_allclose(stored.predict(every_op.data())["f"], fresh.predict(every_op.data())["f"], rtol=1e-10)


def test_version_1_continues_any_schedule():
    """Its optimizer state has a step count but no settings. Saving it again before training keeps that."""
    stored = reloaded(sn.load(Path(every_op.__file__).with_name("version1.safetensors")))
    expected = every_op.declared()
    every_op.train(expected)
    options = {"epochs": 2, "batch_size": 3}
    stored.fit(every_op.data(), optimizer=sn.Adam(0.1 / (1 + sn.step)), **options)
    expected.fit(every_op.data(), optimizer=sn.Adam(0.1 / (5 + sn.step)), **options)
    for name, value in expected.params.items():
        np.testing.assert_allclose(stored.params[name], value, rtol=1e-9)


def test_stored_checkpoint_resumes_with_its_optimizer_and_best_model():
    stored = sn.load(Path(interrupted.__file__).with_name("version2_interrupted.safetensors"))
    expected = interrupted.create_model()
    expected_history = interrupted.train(expected, optimizer=interrupted.RULE)
    history = interrupted.train(stored)
    assert history.best_epoch is None and stored.counters == expected.counters
    np.testing.assert_allclose(history.loss, expected_history.loss[interrupted.EPOCH_COUNT :], rtol=1e-5)
    np.testing.assert_allclose(stored.params["W"], expected.params["W"], rtol=1e-5)


# Writing


@posix
def test_a_full_disk_leaves_the_old_file(tmp_path):
    import resource

    decay().save(path := tmp_path / "model")
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    model = network()
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(sn.SymnetError, match="cannot save") as caught:
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(caught.value, OSError) and caught.value.errno == errno.EFBIG
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_the_old_file_stays_until_the_new_one_is_on_the_disk(tmp_path, monkeypatch):
    def interrupted(descriptor):
        raise KeyboardInterrupt

    (path := tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", interrupted)
    with pytest.raises(KeyboardInterrupt):
        decay().save(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


@posix
def test_saving_keeps_links_and_permissions_and_replaces_only_files(tmp_path):
    (path := tmp_path / "model").touch(0o600)
    (link := tmp_path / "latest").symlink_to(path)
    decay().save(link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600 and sn.load(path).params[k] == 0.5
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(sn.SymnetError, match="not a regular file"):
        decay().save(pipe)


@pytest.mark.parametrize("function", ["open", "fsync"])
def test_save_succeeds_if_the_directory_cannot_be_synced(tmp_path, monkeypatch, function):
    original = getattr(os, function)

    def refuse_directory(target, *args):
        if stat.S_ISDIR(os.stat(target).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        return original(target, *args)

    monkeypatch.setattr(os, function, refuse_directory)
    decay().save(tmp_path / "model")
    assert sn.load(tmp_path / "model").params[k] == 0.5


@pytest.fixture
def open_paths(monkeypatch):
    """The paths in this set cannot be replaced, as on Windows while a reader has them open."""
    paths = set()
    replace = os.replace

    def replace_unless_open(source, destination):
        if destination in paths:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_unless_open)
    monkeypatch.setattr(checkpoint, "REPLACE_TIMEOUT_SECONDS", 0)
    return paths


def test_save_waits_for_a_reader(tmp_path, monkeypatch, open_paths):
    open_paths.add(path := tmp_path / "model")
    with pytest.raises(PermissionError, match="open in another program"):
        storage_model.save(decay(), path, timeout=0)
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setattr(time, "sleep", lambda seconds: open_paths.clear())
    decay().save(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("closing_epoch", [3, None])
def test_checkpoint_in_use_falls_back_to_another_file(tmp_path, open_paths, closing_epoch):
    path = tmp_path / "model.safetensors"
    fallback_path = tmp_path / "model.new.safetensors"

    def read_checkpoint(model, history):
        if len(history.loss) == 1:
            open_paths.add(path)
        if len(history.loss) == closing_epoch:
            assert sn.load(fallback_path).counters.epochs == closing_epoch
            open_paths.clear()

    with pytest.warns(RuntimeWarning, match="model.new.safetensors"):
        history = decay().fit(decaying(), epochs=5, checkpoint=path, callbacks=[read_checkpoint])
    saved_epochs = {file: sn.load(file).counters.epochs for file in tmp_path.iterdir()}
    assert len(history.loss) == 5
    assert saved_epochs == ({path: 5} if closing_epoch else {path: 1, fallback_path: 5})


def test_load_closes_the_file_before_it_builds_the_model(tmp_path, monkeypatch):
    files = []
    unpack = storage_model.unpack
    read_training_state = storage_model.read_training_state
    decay().save(tmp_path / "model")
    monkeypatch.setattr(storage_model, "unpack", lambda file: files.append(file) or unpack(file))
    monkeypatch.setattr(
        storage_model, "read_training_state", lambda *args: files[0].closed and read_training_state(*args)
    )
    assert sn.load(tmp_path / "model").params[k] == 0.5


def test_paths_that_cannot_be_used_are_named(tmp_path):
    for action in (sn.load, decay().save):
        with pytest.raises(FileNotFoundError, match="nowhere") as caught:
            action(tmp_path / "nowhere" / "model")
        assert isinstance(caught.value, sn.SymnetError)
        for wrong in (tmp_path, None):
            with pytest.raises(sn.SymnetError):
                action(wrong)


@pytest.mark.parametrize(
    "copied", [lambda p: p.copy(), copy.copy, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))]
)
def test_a_copy_of_the_parameters_keeps_their_values(copied):
    model = decay()
    expected, kept = dict(model.params), copied(model.params)
    model.params = dict.fromkeys(expected, 7.0)
    model.params = kept
    assert dict(model.params) == expected


# Checkpoints


def test_checkpoints_come_every_so_many_epochs_and_at_the_end(tmp_path):
    model, path, seen = decay(), tmp_path / "model", []

    def look(model, history):
        seen.append(sn.load(path).counters.epochs if path.exists() else None)

    model.fit(decaying(), epochs=5, checkpoint=path, checkpoint_every=2, callbacks=[look])
    assert seen == [None, 2, 2, 4, 4] and path.read_bytes() == to_bytes(model)


def test_a_checkpoint_that_cannot_be_written_is_refused_before_training(tmp_path):
    model = decay()
    for path in (tmp_path, tmp_path / "missing" / "model"):
        with pytest.raises(sn.SymnetError, match="cannot save"):
            model.fit(decaying(), checkpoint=path, checkpoint_every=5)
    assert model.counters.steps == 0


def test_the_last_checkpoint_is_the_best_model_that_early_stopping_restored(tmp_path):
    model, elsewhere = decay(), {"t": [1.0], "u": [5.0]}
    history = model.fit(decaying(), epochs=9, validation=elsewhere, patience=1, min_delta=9, checkpoint=tmp_path / "m")
    assert history.stopped_early and (tmp_path / "m").read_bytes() == to_bytes(model)


@pytest.mark.parametrize("options", [{"checkpoint": 3}, {"checkpoint": "model", "checkpoint_every": 0}])
def test_bad_checkpoint_options_are_refused(options):
    with pytest.raises(sn.SymnetError, match="checkpoint"):
        decay().fit(decaying(), **options)


@posix
def test_a_killed_run_goes_on_from_its_checkpoint_as_if_it_had_not_stopped(tmp_path):
    """The run spends nearly all its time saving, so that is where the kill lands."""
    script = """
        def tell(model, history):
            if len(history.loss) == 3:
                print("running")

        decay().fit(decaying(), epochs=10**9, batch_size=4, checkpoint=sys.argv[1], callbacks=[tell])
    """
    with python(script, tmp_path / "model") as process:
        assert process.stdout.readline() == "running\n"
        process.kill()
        assert process.wait(HANG_SECONDS) == -signal.SIGKILL
    resumed, unbroken = sn.load(tmp_path / "model"), decay()
    assert resumed.counters.epochs >= 3
    unbroken.fit(decaying(), epochs=resumed.counters.epochs + 2, batch_size=4)
    resumed.fit(decaying(), epochs=2, batch_size=4)
    assert to_bytes(resumed) == to_bytes(unbroken)
