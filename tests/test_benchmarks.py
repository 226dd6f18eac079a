"""The benchmarks run, and their contenders do the same work. Nothing here looks at a time."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import networks
from benchmarks.race import Contender, Result
from benchmarks.suites.unseen import workloads
from benchmarks.training import Comparison, task
from benchmarks.workloads import WORKLOADS, Workload

SMALL = [
    Workload(networks.MLP((5, 7, 1), "gelu"), 6, 4),
    Workload(networks.LSTM(3, 2, 5, 3), 6, 4),
    Workload(networks.PINN((5, 3)), 6, 4),
    Workload(networks.Attention(3, 6, 2, 5, 3), 6, 4),
    Workload(networks.LeNet(11, 3, (2, 3, 2), (5, 3)), 6, 4),
    Workload(networks.GCN(9, 30, (5, 4, 3)), 1, 1),
    Workload(networks.Formula(1), 50, 1),
]


@pytest.mark.parametrize("workload", SMALL, ids=lambda workload: workload.network.kind)
def test_symnet_and_jax_train_the_same_network(workload):
    pytest.importorskip("jax")
    ours, theirs = (task(library, workload).answer for library in ("symnet", "JAX"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[-1] < ours[0]


@pytest.mark.parametrize(("loss", "agrees"), [(1.0001, True), (1.01, False), (np.nan, False)])
def test_losses_must_agree(loss, agrees):
    results = [Result(Contender("", ""), [1.0, answer]) for answer in (1.0, 1.0, loss)]
    assert Comparison(WORKLOADS["tiny"], results).agrees == agrees


def test_unseen_shapes_follow_the_seed():
    assert workloads(1) == workloads(1) != workloads(2)


def test_the_command_prints_a_table_and_draws_a_chart(tmp_path):
    for package in ("jax", "torch", "matplotlib"):
        pytest.importorskip(package)
    chart = tmp_path / "ratios.svg"
    options = ["--only", "digits", "--quick", "--turns", "1", "--seconds", "0.001", "--chart", chart]
    root = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-m", "benchmarks", *options], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| digits | 64-64-10 relu; batch 32 |" in done.stdout
    assert "Geometric mean" in done.stdout
    assert ">digits</text>" in chart.read_text(encoding="utf-8")
