"""Which optimizer state a call of `fit` continues, and which it replaces."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_array_equal

import symnet as sn
from symnet.optim import Solver, cosine_decay, g, t, w, warmup
from tests.model_cases import W1, Twin, decay, decaying, labelled, network, same_params

a, b = sn.Param("a", init=0.0), sn.Param("b", init=0.0)
m, lr = sp.symbols("m lr")


class Normalized(sn.UpdateRule):
    def __init__(self, rate):
        super().__init__({m: sp.Max(0.9 * m, abs(g)), w: w - lr * g / (m + 1e-8)}, lr=rate)


def create_bowl():
    return sn.compile((a - 3) ** 2 + (b - 3) ** 2)


def create_slope():
    """Each step of SGD adds its learning rate to each trained parameter."""
    return sn.compile(-a - b)


@pytest.mark.parametrize("rule", [sn.Adam(0.1), sn.SGD(cosine_decay(0.1, 20), momentum=0.9)], ids=["Adam", "SGD"])
@pytest.mark.parametrize("other", [sn.SGD(0.1), sn.AdamW(0.1 / (1 + sn.step)), sn.LBFGS(), None])
def test_training_other_parameters_keeps_state(rule, other):
    expected, model = create_bowl(), create_bowl()
    expected.fit(optimizer=rule, epochs=6, frozen=b)
    for _ in range(6):
        model.fit(optimizer=rule, epochs=1, frozen=b)
        model.fit(optimizer=other or rule, epochs=1, frozen=a)
        model = copy.deepcopy(model)
    assert model.params[a] == expected.params[a]


@pytest.mark.parametrize("rule", [sn.SGD(0.05, momentum=0.9), sn.Adam(0.1)], ids=["SGD", "Adam"])
@pytest.mark.parametrize("between", [sn.SGD(0.01), sn.AdamW(0.1), Normalized(0.1), sn.LBFGS()])
def test_stale_state_does_not_return(rule, between):
    model = network()
    model.fit(labelled(), optimizer=rule, epochs=2)
    model.fit(labelled(), optimizer=between, epochs=1)
    expected = network(params=model.params)
    for each in (model, expected):
        each.fit(labelled(), optimizer=rule, epochs=2, shuffle=False)
    assert same_params(model.params, expected.params)


def test_diverged_first_step_leaves_no_state():
    model = create_bowl()
    with pytest.raises(sn.DivergedError, match="overflows in 'm of a'"):
        model.fit(optimizer=sn.UpdateRule({m: m + sp.exp(-1000 * g), w: w - g}))
    model.fit(optimizer=sn.SGD(0.1, momentum=0.9), epochs=1, frozen=a)
    assert model.params[b] == pytest.approx(0.6)


def test_new_schedule_starts_at_step_0():
    model = create_slope()
    model.fit(optimizer=sn.SGD(1), epochs=5)
    model.fit(optimizer=sn.SGD(10 * sn.step), epochs=3)
    assert model.params[a] == 5 + (0 + 10 + 20)
    model.fit(optimizer=sn.SGD(10 * sp.Symbol("n")), epochs=1)
    assert model.params[a] == 35 + 30
    model.fit(optimizer=sn.SGD(100 * sn.step), epochs=2)
    assert model.params[a] == 65 + (0 + 100)


def test_finished_schedule_warns_and_can_be_repeated():
    model, schedule = create_slope(), cosine_decay(1, 4)
    model.fit(optimizer=sn.SGD(schedule), epochs=3)
    with warnings.catch_warnings(action="error"):
        model.fit(optimizer=sn.SGD(schedule), epochs=1)
    for optimizer in (sn.SGD(schedule), None):
        with pytest.warns(RuntimeWarning, match=r"trains nothing.*sn.step % \d") as caught:
            model.fit(optimizer=optimizer, epochs=4)
        assert caught[0].filename == __file__
    assert model.params[a] == pytest.approx(2.5)
    model.fit(optimizer=sn.SGD(schedule.subs(sn.step, sn.step % 4)), epochs=4)
    assert model.params[a] == pytest.approx(5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schedule", [cosine_decay(1, 2, end=1e-6), sn.step % 2, sp.Max(0, sn.step - 100)])
def test_schedule_that_has_not_ended_does_not_warn(schedule):
    model, expected = create_slope(), create_slope()
    expected.fit(optimizer=sn.SGD(schedule), epochs=8)
    for _ in range(2):
        model.fit(optimizer=sn.SGD(schedule), epochs=4)
    assert model.params[a] == expected.params[a]


def test_each_hyperparameter_has_its_own_schedule_step():
    first, second = sp.symbols("first second")
    model = create_slope()
    model.fit(optimizer=sn.UpdateRule({w: w + first + second}, first=sn.step, second=0), epochs=4)
    model.fit(optimizer=sn.UpdateRule({w: w + first + second}, first=sn.step, second=100 * sn.step), epochs=2)
    assert model.params[a] == (0 + 1 + 2 + 3 + 4 + 5) + (0 + 100)


def test_unfrozen_parameter_joins_the_running_schedule():
    model = create_slope()
    model.fit(optimizer=sn.SGD(sn.step), epochs=4, frozen=b)
    model.fit(optimizer=sn.SGD(sn.step), epochs=1)
    assert (model.params[a], model.params[b]) == (10, 4)


RULES = [
    sn.SGD(0.05),
    sn.SGD(0.05, momentum=0.9, weight_decay=0.01, nesterov=True),
    sn.Adam(warmup(cosine_decay(0.05, 20), 3), betas=(0.8 + 0.1 / (1 + sn.step), 0.99), weight_decay=0.01),
    sn.AdamW(sn.optim.step_decay(0.05, 0.5, 3)),
    sn.UpdateRule({w: w - lr * sp.sign(m + g) / sp.sqrt(2 * t), m: sp.Piecewise((g, g > 0), (m, True))}, lr=0.01),
    Normalized(sp.Piecewise((0.01, sn.step < 6), (sp.Rational(1, 300), True))),
]


@pytest.mark.parametrize("rule", RULES, ids=range(len(RULES)))
def test_default_optimizer_is_the_last_one(rule):
    expected, model = network(), network()
    expected.fit(labelled(), optimizer=rule, epochs=4)
    model.fit(labelled(), optimizer=rule, epochs=2)
    restored, explicit = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    model.fit(labelled(), epochs=2)
    restored.fit(labelled(), epochs=2)
    explicit.fit(labelled(), optimizer=rule, epochs=2)
    assert pickle.dumps(model) == pickle.dumps(restored) == pickle.dumps(explicit) == pickle.dumps(expected)


def test_default_optimizer_follows_the_trained_parameters():
    model = create_slope()
    model.fit(optimizer=sn.SGD(10), epochs=1, frozen=a)
    model.fit(optimizer=sn.SGD(1), epochs=1, frozen=b)
    model = copy.deepcopy(model)
    model.fit(epochs=1, frozen=a)
    assert (model.params[a], model.params[b]) == (1, 20)
    model.fit(epochs=1)
    assert (model.params[a], model.params[b]) == (11, 30)


def test_restored_schedule_keeps_its_range_check():
    model = create_slope()
    model.fit(optimizer=sn.SGD(1 - sn.step), epochs=2)
    with pytest.raises(sn.SymnetError, match=r"not in \[0, inf\) at step 2"):
        copy.deepcopy(model).fit()


def test_default_optimizer_can_be_a_solver():
    model = decay()
    model.fit(decaying(), optimizer=sn.LeastSquares(absolute_sigma=True))
    for each in (model, copy.deepcopy(model)):
        assert each.fit(decaying()).absolute_sigma
        assert each.fit([{"t": 0, "u": 2}, {"t": 1, "u": 0.5}, {"t": 2, "u": 0.1}]).absolute_sigma


@pytest.mark.parametrize(
    "options",
    [
        {"validation": decaying(5)},
        {"callbacks": [lambda model, history: None]},
        {"patience": 2},
        {"clip_norm": 1},
        {"batch_size": 4},
        {"shuffle": False},
        {"data": [decaying(5), decaying(7)]},
        {"data": lambda: [decaying(5), decaying(7)]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_default_after_a_solver_is_adam_if_the_call_needs_a_rule(options):
    model = decay()
    model.fit(decaying(), optimizer=sn.LBFGS(), epochs=1)
    expected = copy.deepcopy(model)
    options = {"data": decaying(), "epochs": 2} | options
    assert model.fit(**options).loss == expected.fit(optimizer=sn.Adam(), **options).loss


def test_file_does_not_instantiate_a_custom_solver():
    class Constant(Solver):
        def solve(self, model, batch, trained, iterations, progress):
            return "solved"

    model = create_bowl()
    assert model.fit(optimizer=Constant()) == model.fit() == "solved"
    with pytest.raises(sn.SymnetError, match="Constant.*pass optimizer="):
        copy.deepcopy(model).fit()


def test_refused_fit_keeps_the_optimizer():
    model = decay()
    model.fit(decaying(), optimizer=sn.SGD(0.1, momentum=0.9), epochs=2)
    before = pickle.dumps(model)
    for optimizer in (sn.Adam(), sn.LBFGS()):
        with pytest.raises(sn.DataError):
            model.fit({"t": [1.0], "u": [np.nan]}, optimizer=optimizer)
    assert pickle.dumps(model) == before


def test_projection_between_fits_matches_pytorch():
    torch = pytest.importorskip("torch")
    model, data = network(), labelled()
    twin = Twin(model)
    optimizer = torch.optim.Adam(twin.params.values(), 0.1)
    for _ in range(5):
        model.fit(data, optimizer=sn.Adam(0.1), epochs=1, batch_size=None, shuffle=False)
        model.params[W1] = model.params[W1] / np.linalg.norm(model.params[W1])
        twin.epoch(optimizer, data, 37)
        twin.params["W1"].data /= twin.params["W1"].data.norm()
    twin.assert_equals(model)


def test_temporary_parameter_swap_keeps_the_optimizer_state():
    model, expected, optimizer = create_bowl(), create_bowl(), sn.Adam(cosine_decay(0.1, 10))
    expected.fit(optimizer=optimizer, epochs=10)
    initial = model.params.copy()
    model.fit(optimizer=optimizer, epochs=5)
    current = model.params.copy()
    model.params = initial
    model.params = current
    model.fit(epochs=5)
    assert same_params(model.params, expected.params)


def test_edits_keep_the_optimizer_state():
    """Plain momentum is linear in the gradient, which is constant here, so each step is known."""
    v = sn.Param("v", 2, init=0.0)
    model = sn.compile(-sn.sum(v))
    model.fit(optimizer=sn.SGD(1, momentum=0.5), epochs=1)
    model.params = model.params.copy()
    model.params[v] += 10
    model.params[v] = model.params[v] * [1, 0]
    model.fit(epochs=1)
    assert_array_equal(model.params[v], [12.5, 1.5])
    model.fit(
        epochs=2, callbacks=[lambda model, history: model.params.update({v: 0}) if len(history.loss) == 1 else None]
    )
    assert_array_equal(model.params[v], [1.875, 1.875])


def test_frozen_untrained_parameter_has_no_stored_slots():
    model = network()
    model.fit(labelled(), epochs=1, frozen=W1)
    assert b"state/0/W2" in pickle.dumps(model) and b"state/0/W1" not in pickle.dumps(model)
