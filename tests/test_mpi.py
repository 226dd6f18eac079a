"""Two ranks against one process. One launch runs every case of mpi_cases.py, since each launch must start Python."""

import os
import pickle
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import symnet as sn
from symnet.codegen.jit import features
from symnet.errors import MissingFileError
from tests import mpi_cases
from tests.model_cases import labelled, network, same_params
from tests.processes import output_of, running

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [MPIEXEC, "-n", 2, sys.executable, "-m", "mpi4py", "-m", "tests.mpi_cases", folder]
    with running(command, SYMNET_NUM_THREADS=1) as process:
        output_of(process)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(2)]


def assert_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_close(actual[name], expected[name])
    elif expected is not None:
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("case", mpi_cases.MATCHES)
def test_two_ranks_match_one_process_on_all_the_rows(ranks, case):
    first, second = (rank[case] for rank in ranks)
    assert_close(first, mpi_cases.trained(case))
    assert same_params(first["params"], second["params"]) and first["history"] == second["history"]


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        ("bad_data", sn.DataError, ["rank 1", "'x'", "row 3"]),
        ("bad_validation", sn.DataError, ["rank 1", "validation", "'y'"]),
        ("bad_option", sn.SymnetError, ["rank 1", "batch_size"]),
        ("other_epochs", sn.SymnetError, ["agree on epochs"]),
        ("other_model", sn.SymnetError, ["agree on the model"]),
        ("divergence", sn.DivergedError, ["rank 1", "row 70", "log"]),
        ("bad_index", sn.IndexRangeError, ["rank 1", "row 3"]),
        ("interrupt", KeyboardInterrupt, ["rank 1"]),
        ("checkpoint_fails", MissingFileError, ["cannot save"]),
    ],
)
def test_an_error_on_one_rank_is_raised_on_both(ranks, case, kind, words):
    first, second = (rank[case] for rank in ranks)
    assert isinstance(first["result"], kind) and isinstance(second["result"], kind)
    assert all(word in str(first["result"]) for word in words), first["result"]
    assert case == "other_model" or same_params(first["params"], second["params"])
    assert all(np.isfinite(value).all() for value in first["params"].values())


@pytest.mark.parametrize(("case", "epochs"), [("callback_raises", 2), ("last_callback_raises", 3)])
def test_an_exception_in_one_ranks_callback_ends_both(ranks, case, epochs):
    first, second = (rank[case] for rank in ranks)
    assert isinstance(second["result"], ZeroDivisionError)
    assert isinstance(first["result"], sn.SymnetError) and "rank 1 failed: ZeroDivisionError" in str(first["result"])
    assert first["epochs"] == second["epochs"] == epochs


def test_one_ranks_callback_stops_both(ranks):
    assert [rank["callback_stops"]["result"] for rank in ranks] == [2, 2]


def test_ranks_start_from_the_first_ones_state_and_only_it_checkpoints(ranks, folder):
    alone = network()
    alone.fit(labelled(), epochs=1)
    alone.fit(labelled(), epochs=3, batch_size=8)
    for params in (*(rank["other_start"]["params"] for rank in ranks), sn.load(folder / "checkpoint0").params):
        assert_close(dict(params), dict(alone.params))
    assert not (folder / "checkpoint1").exists()


def test_assignment_in_a_callback_of_rank_0_reaches_all_ranks(ranks):
    first, second = (rank["callback_assigns"]["params"] for rank in ranks)
    assert same_params(first, second) and set(second["b1"]) == {0.25}


def test_ranks_resume_the_optimizer_and_early_stopping(ranks):
    expected = network()
    options = {"epochs": 200, "batch_size": 8, "validation": mpi_cases.MISLABELLED, "patience": 4}
    history = expected.fit(labelled(), optimizer=sn.Adam(0.05), **options)
    assert history.best_epoch < 3
    for rank in ranks:
        assert rank["resume_early_stopping"]["result"] == len(history.loss) - 3
        assert_close(rank["resume_early_stopping"]["params"], dict(expected.params))


UNLIKE_CPUS = """
import hashlib, numpy as np, symnet as sn
from mpi4py.MPI import COMM_WORLD as comm
from symnet.codegen.jit import features
from symnet.serialization import to_bytes
from tests.model_cases import labelled, network

model = network("float32")
options = {"validation": labelled(9, seed=5), "patience": 3, "clip_norm": 0.5, "batch_size": 1, "comm": comm}
history = model.fit(labelled(seed=comm.rank), optimizer=sn.Adam(0.05), epochs=30, **options)
outcome = hashlib.sha256(to_bytes(model)).hexdigest(), vars(history)
has_fma, outcomes = zip(*comm.allgather(("fma" in features(), outcome)))
if comm.rank == 0:
    print(len(set(has_fma)), outcomes[0] == outcomes[1], history.stopped_early)
"""


@pytest.mark.slow
@pytest.mark.skipif(not {"fma", "sse2"} <= features(), reason="needs an x86 CPU with FMA")
def test_ranks_on_unlike_cpus_end_with_equal_state():
    program = [sys.executable, "-m", "mpi4py", "-c", UNLIKE_CPUS]
    older_cpu = ["env", "NUMBA_CPU_NAME=x86-64", "NUMBA_CPU_FEATURES=+sse2"]
    with running([MPIEXEC, "-n", 1, *program, ":", "-n", 1, *older_cpu, *program], SYMNET_NUM_THREADS=1) as process:
        assert output_of(process) == "2 True True"


def test_each_rank_draws_its_own_noise(ranks):
    """Each element moves by 1 for each rank that keeps it. With the same noise, none would move by 1."""
    assert set(ranks[0]["dropout"]["params"]["w"]) == {0, -1, -2}


def test_a_step_takes_one_all_reduce(ranks):
    one_step, many_steps = ranks[0]["all_reduces"]["result"]
    assert many_steps - one_step == 36
