"""A small version of each family in benchmarks/families learns its task, in compiled kernels."""

import numpy as np
import pytest

import symnet as sn
from benchmarks.families import (
    boltzmann,
    burgers,
    citations,
    hopfield,
    lenet,
    memory,
    messages,
    ode,
    recurrent,
    transformer,
    turing,
)
from benchmarks.families.__main__ import main
from benchmarks.families.results import at_least, under


def shows(model, *formulas):
    text = model.text()
    assert [formula for formula in formulas if formula not in text] == [], text
    assert model.latex().startswith(r"\begin{aligned}")
    compile(model.source, "source", "exec")


@pytest.mark.parametrize("cell", recurrent.CELLS)
def test_a_recurrent_layer_has_pytorchs_gradients_and_remembers(cell):
    pytest.importorskip("torch")
    model = recurrent.classifier(cell, 4, 13, 4, "float64")
    assert recurrent.difference_from_torch(model, cell, recurrent.first_symbols(19, seed=0)) < 1e-10
    model.fit(recurrent.first_symbols(600, seed=1, longest=6), optimizer=sn.Adam(0.01), epochs=15, clip_norm=1)
    assert recurrent.accuracy(model, recurrent.first_symbols(200, seed=2, longest=6)) > 0.97
    shows(model, "t = T − 1, …, 0", "∂L/∂U^(1) = ∑_t")


def test_a_hopfield_network_falls_to_its_patterns():
    rng = np.random.default_rng(1)
    patterns = rng.choice([-1, 1], size=(10, 200))
    cues = hopfield.corrupted(patterns, 20, rng)
    assert ((cues != patterns).sum(axis=1) == 20).all()
    model = hopfield.recaller(patterns)
    found = model.predict({"cue": cues})
    assert np.array_equal(found["state"], patterns)
    assert (found["fall"] > 0).all()
    shows(model, "h[t] = ½ J s[t] + ½ Jᵀ s[t] + b")


@pytest.mark.parametrize(
    ("machine", "formula"),
    [(boltzmann.restricted, "∂L/∂b = v_model − v"), (boltzmann.fully_connected, "∂L/∂b = s_model − s_data")],
)
def test_contrastive_divergence_raises_the_exact_likelihood_to_near_its_optimum(machine, formula):
    model = machine(6, 3, steps=10)
    assert 0.95 < boltzmann.gap_closed(model, boltzmann.noisy_prototypes(6), rows=6400, epochs=20) <= 1
    shows(model, formula)


def test_a_neural_turing_machine_copies():
    model, lengths = turing.copier(bits=4, units=24, slots=8, width=6), range(1, 5)
    turing.train(model, lengths, bits=4, steps=1200, lr=0.02)
    assert turing.bit_errors(model, lengths, 4) < 0.01
    shows(model, "w_c^(R)[t] = softmax(", "t = 2n, …, 0")


def test_a_memory_network_joins_two_facts():
    model = memory.answerer()
    assert memory.trained_accuracy(model, rows=10_000, epochs=15) > 0.95
    shows(model, "p_3 = softmax(m_2 u_2)")


def communities(nodes=240, classes=3):
    """Each node's words say little of its class, but most of its neighbours share that class."""
    rng = np.random.default_rng(0)
    y = np.arange(nodes) % classes
    linked = rng.random((nodes, nodes)) < np.where(y[:, None] == y, 0.12, 0.004)
    topics = np.where(rng.random(nodes) < 0.4, y, rng.integers(classes, size=nodes))
    parts = dict(zip(("train", "val", "test"), np.split(np.arange(nodes), [60, 120])))
    return {"x": np.eye(classes)[topics], "y": y, "edges": np.argwhere(np.triu(linked, 1)), **parts}


@pytest.mark.parametrize("network", [citations.gcn, citations.gat])
def test_a_graph_network_learns_from_neighbours(network):
    graph = communities()
    assert np.mean(graph["x"].argmax(axis=1) == graph["y"]) < 0.7
    assert citations.trained_accuracy(network, graph, lr=0.02, epochs=150, seed=0) > 0.9
    shows(citations.node_classifier(network, 3, 3), "δ^(2)[i] = ∑_{j: chosen[j] = i}")


def test_message_passing_counts_bonds_in_graphs_of_any_size():
    model = messages.counter(width=12, rounds=1)
    assert messages.trained_accuracy(model, rows=600, epochs=30) > 0.95
    shows(model, "m^(1)[i] = ∑_{j: receivers[j] = i}")


def strokes(rows, seed, side=16):
    """A short stroke in one of four directions, anywhere in an image of noise."""
    rng = np.random.default_rng(seed)
    x, y = rng.normal(0, 0.2, (rows, 1, side, side)), rng.integers(4, size=rows)
    directions, centres = np.array([[0, 1], [1, 0], [1, 1], [1, -1]])[y], rng.integers(3, side - 3, (rows, 2))
    for step in range(-2, 3):
        x[np.arange(rows), 0, *(centres + step * directions).T] += 1
    return {"x": x, "y": y}


def test_lenet_finds_a_stroke_anywhere():
    model, test = lenet.lenet(side=16, classes=4), strokes(500, seed=1)
    model.fit(strokes(3000, seed=0), optimizer=sn.Adam(3e-3), epochs=6)
    assert np.mean(model.predict(test) == test["y"]) > 0.95
    shows(model, "∂L/∂K^(C2)[i, j, k, l] = ∑_{m,n}")


def test_a_transformer_generates_the_reverse():
    assert transformer.reversed_exactly(vocabulary=6, length=5, width=16, heads=2, depth=1, steps=1500) > 0.95
    network = transformer.Transformer(6, 9, 16, 2, 1)
    model = transformer.learner(network, 5)
    shows(model, "−∞", "∂L/∂E^(word)")
    shows(transformer.sampler(network, 5, model), "t = 0, …, 4", "argmax")


def test_runge_kutta_steps_recover_rate_constants():
    model = ode.rate_finder()
    assert ode.worst_error(model) > 1
    model.fit(ode.experiments(8, noise=0.05), optimizer=sn.Adam(0.02), epochs=1000)
    assert ode.worst_error(model) < 0.01
    shows(model, "k_4[t, τ]", "∂L/∂α")


def test_the_cole_hopf_solution_has_the_right_start_and_solves_the_equation():
    t, x, h = np.full(40, 0.6), np.linspace(-0.05, 0.3, 40), 1e-5

    def u(dt=0, dx=0):
        return burgers.exact(t + dt, x + dx, burgers.VISCOSITY)

    u_t, u_x, u_xx = (
        (u(dt=h) - u(dt=-h)) / (2 * h),
        (u(dx=h) - u(dx=-h)) / (2 * h),
        (u(dx=h) - 2 * u() + u(dx=-h)) / h**2,
    )
    np.testing.assert_allclose(u_t + u() * u_x, burgers.VISCOSITY * u_xx, atol=1e-3)
    np.testing.assert_allclose(u(dt=-0.6), -np.sin(np.pi * x), atol=1e-12)


def test_a_physics_informed_network_solves_burgers_equation():
    model, data = burgers.solver([16, 16, 16], viscosity=0.1), burgers.points(1024, 64)
    model.fit(data, optimizer=sn.Adam(sn.optim.cosine_decay(0.01, steps=16_000)), epochs=1000, batch_size=64)
    assert burgers.relative_error(model, viscosity=0.1) < 1e-2
    shows(model, "r = ∂u/∂t + u (∂u/∂x) − 0.1 (∂²u/∂x²)")


def test_the_command_prints_a_table_and_says_what_it_skips(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CORA", str(tmp_path / "absent.npz"))
    assert main(["hopfield", "citations"]) == 0
    _, _, recalled, skipped = capsys.readouterr().out.splitlines()
    assert "| ≥ 99.0% |" in recalled
    assert "Skipped" in skipped and "set CORA" in skipped


@pytest.mark.parametrize("result", [at_least("a", 0.5, 0.6), under("a", 0.6, 0.5), under("a", np.nan, 1)])
def test_the_command_fails_when_a_target_is_missed(result, capsys, monkeypatch):
    monkeypatch.setattr(hopfield, "run", lambda: [result])
    assert main(["hopfield"]) == 1
    assert "(missed)" in capsys.readouterr().out
