"""Looking inside a model, and what a failed run says."""

import inspect

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symnet as sn
from symnet.model.trace import Tracer
from tests.model_cases import Twin, a, labelled, network, p, t, u, y, z1

DATA = labelled()


def this_line():
    return f"test_debug.py, line {inspect.currentframe().f_back.f_lineno}"


def test_values_and_gradients_of_named_expressions_equal_pytorch():
    model = network()
    twin = Twin(model)
    losses = twin.losses(DATA)
    twin.z1.retain_grad()
    losses.sum().backward()
    assert_allclose(model.value("z1", DATA), twin.z1.detach(), rtol=1e-10)
    assert_allclose(model.gradient(z1, DATA), twin.z1.grad, rtol=1e-10, atol=1e-14)
    # The loss is rewritten to one without p, which must not hide its gradient.
    assert_allclose(model.gradient(p, DATA), -np.eye(3)[DATA["y"]] / model.predict(DATA), rtol=1e-10)


def test_per_example_gradients_equal_pytorch():
    model = network()
    twin, gradients = Twin(model), model.per_example_gradients(DATA)
    for row in (0, 17, 36):
        expected = twin.torch.autograd.grad(twin.losses(DATA)[row], list(twin.params.values()))
        for name, value in zip(twin.params, expected):
            assert_allclose(gradients[name][row], value, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize(
    "what, message",
    [("z9", "nothing is named 'z9'"), (z1 + 1, "sn.define"), (y, "real"), (sn.define("other", z1 + 1), "does not use")],
)
def test_no_gradient_is_silently_zero(what, message):
    with pytest.raises(sn.SymnetError, match=message):
        network().gradient(what, DATA)


def test_the_check_passes_right_gradients_and_fails_wrong_ones():
    check = network("float32").check_gradients(DATA)
    assert check and check.max_error < 1e-7 and list(check.errors) == list(network().params)
    wrong = sn.compile(a * sn.stop_gradient(a) * t + u**2, params={a: 2.0, u: 1.0}).check_gradients({t: [1.0, 2.0]})
    assert not wrong and wrong.errors[a] == pytest.approx(0.5) and wrong.errors[u] < 1e-7 and "differs" in repr(wrong)


def test_the_rewrite_log_has_each_step():
    log = network().rewrites
    assert log and all(step.before is not step.after and step.rule in repr(log) for step in log)


def test_divergence_names_formula_line_and_row_and_keeps_the_last_finite_parameters():
    depth, line = sn.define("depth", sn.log(a - t)), this_line()
    model = sn.compile(u * a + 1e-9 * u * depth, params={a: 10.0})
    times = np.zeros(8)
    times[5] = 4.5  # Each step takes 1 from a, so row 5 is first seen with a = 8 and then with a = 4.
    with pytest.raises(sn.DivergedError) as caught:
        model.fit({t: times, u: np.ones(8)}, optimizer=sn.SGD(1), epochs=50, batch_size=2, shuffle=False)
    assert all(part in str(caught.value) for part in ("step 7 (epoch 2)", "the loss", "row 5", "log", "depth", line))
    assert model.params[a] == pytest.approx(4) and model.counters.steps == 6


def test_a_gradient_that_is_not_finite_is_found_in_shuffled_rows():
    model = sn.compile(sp.sqrt(a * t + u), params={a: 1.0})
    times, offsets = np.ones(50), np.ones(50)
    offsets[31] = -1
    with pytest.raises(sn.DivergedError, match="gradient for 'a' is not finite on row 31"):
        model.fit({t: times, u: offsets}, optimizer=sn.SGD(0), batch_size=8)
    with pytest.raises(sn.DivergedError, match="row 1 of chunk 1"):
        model.fit([{t: times[:30], u: offsets[:30]}, {t: times[30:], u: offsets[30:]}], optimizer=sn.SGD(0))
    assert model.params[a] == 1


def test_divergence_finds_the_row_in_the_group_at_fault():
    model = sn.compile({"many": (a - t) ** 2, "few": sp.log(a + u)}, params={a: 1.0})
    with pytest.raises(sn.DivergedError, match="row 2 of 'u', because log"):
        model.fit({t: np.ones(20), u: [1.0, 1.0, -5.0]}, batch_size=2)


def test_the_blame_passes_a_branch_not_taken_and_enters_a_loop():
    xs = sn.Input("xs", 4)
    harmless = sn.where(xs[0] > 0, sn.sqrt(xs[0] * a), 0)
    (total, _), line = sn.scan(lambda held, item: (held + sn.acos(item * a), held), 0.0, xs), this_line()
    model = sn.compile(harmless + total, params={a: 0.5})
    with pytest.raises(sn.DivergedError, match=f"row 1, because a(rc)?cos.*{line}"):
        model.fit({xs: [[-1, 0, 0, 0], [-1, 1, 7, 1]]})


def test_an_update_that_overflows_is_named():
    model = sn.compile(a * t, params={a: 1.0})
    with pytest.raises(sn.DivergedError, match="update overflows in 'a'"):
        model.fit({t: [1e300]}, optimizer=sn.SGD(1e300))
    assert model.params[a] == 1


def test_a_computed_index_out_of_range_is_named():
    table = sn.Param("table", 3)
    picked, line = table[y + 1], this_line()
    model, labels = sn.compile(picked**2 + picked), [0, 1, 0, 1, 1, 2, 0]
    for run in (model.loss, model.fit):
        with pytest.raises(sn.IndexRangeError, match="index 3 is out of range") as caught:
            run({y: labels})
        assert "row 5" in str(caught.value) and line in str(caught.value)
    assert not model.params[table].any()


def test_a_name_inside_a_loop_has_a_value_and_a_gradient_for_each_step():
    xs, rate = sn.Input("xs", sp.Symbol("n")), sn.Param("rate", init=2.0)
    last, _ = sn.scan(lambda held, item: (sn.define("h", rate * held * item), None), 1.0, xs)
    model, data = sn.compile(last), {xs: [[1.0, 3.0, 5.0], [4.0]]}
    assert [row.tolist() for row in model.value("h", data)] == [[2, 12, 120], [8]]
    assert [row.tolist() for row in model.gradient("h", data)] == [[60, 10, 1], [1]]


def test_a_name_inside_two_loops_has_the_outer_steps_first():
    def outer(held, _):
        return sn.scan(lambda inner, _: (sn.define("h", 2 * inner), None), held, length=3)[0], None

    model = sn.compile(sn.scan(outer, sn.Param("start"), length=2)[0])
    assert model.value("h", {}).tolist() == [[2, 4, 8], [16, 32, 64]]
    assert model.gradient("h", {}).tolist() == [[32, 16, 8], [4, 2, 1]]


def test_a_report_that_cannot_be_written_says_so(tmp_path):
    with pytest.raises(sn.SymnetError, match="cannot write the report"):
        network().report(tmp_path / "missing" / "report.html")


@pytest.mark.parametrize("reverse", [False, True])
def test_fault_in_a_long_loop_interprets_one_step(reverse, monkeypatch):
    computed = []
    monkeypatch.setattr(Tracer, "compute", lambda *args, compute=Tracer.compute: computed.append(1) or compute(*args))
    w, shift = sn.Param("w", init=1.0), sn.Input("shift", dtype=int)
    steps = sn.arange(100_000)
    total, _ = sn.scan(lambda total, t: (total + sn.log(w * abs(t - 61_234)), None), 0.0, steps, reverse=reverse)
    with pytest.raises(sn.DivergedError, match="is -inf where"):
        sn.compile(total).fit()
    total, _ = sn.scan(lambda total, t: (total + w * steps[t + shift], None), 0.0, steps, reverse=reverse)
    with pytest.raises(sn.IndexRangeError, match="index -1 is out" if reverse else "index -5 is out"):
        sn.compile(total).loss({shift: -5})
    assert len(computed) < 500
