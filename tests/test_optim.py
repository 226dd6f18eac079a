"""Update rules and schedules, against PyTorch's."""

import math

import numpy as np
import pytest
import sympy as sp
import torch
from numpy.testing import assert_allclose

import symnet as sn
from symnet.ir import find_nodes, ops
from symnet.optim import cosine_decay, exponential_decay, g, step_decay, t, w, warmup
from symnet.optim.spec import create_schedule
from symnet.optim.template import template
from tests.model_cases import W1, Twin, labelled, network

DATA, IN_ORDER = labelled(), {"batch_size": 11, "shuffle": False}

RULES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.03, "nesterov": True}),
    ("Adam", {"lr": 0.01}),
    ("Adam", {"lr": 0.02, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.01}),
]


@pytest.mark.parametrize("name, options", RULES)
@pytest.mark.parametrize("threads, rows, batch_size", [("1", 37, 11), ("2", 9001, 4099)])
def test_steps_equal_pytorch(monkeypatch, name, options, threads, rows, batch_size):
    monkeypatch.setenv("SYMNET_NUM_THREADS", threads)
    model, data = network(), labelled(rows)
    twin = Twin(model)
    theirs = getattr(torch.optim, name)(twin.params.values(), **options)
    history = model.fit(data, optimizer=getattr(sn, name)(**options), epochs=3, batch_size=batch_size, shuffle=False)
    assert_allclose(history.loss, [twin.epoch(theirs, data, batch_size) for _ in range(3)], rtol=1e-10)
    twin.assert_equals(model)


def test_a_schedule_equals_pytorch_and_no_number_recompiles():
    model = network()
    twin = Twin(model)
    theirs = torch.optim.Adam(twin.params.values(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(theirs, lambda step: 1 / math.sqrt(1 + step))
    for _ in range(2):
        model.fit(DATA, optimizer=sn.Adam(0.1 / sp.sqrt(1 + sn.step)), epochs=1, **IN_ORDER)
        twin.epoch(theirs, DATA, 11, after_step=scheduler.step)
    theirs.param_groups[0].update(lr=0.003, betas=(0.5, 0.6))
    model.fit(DATA, optimizer=sn.Adam(0.003, betas=(0.5, 0.6)), epochs=1, batch_size=5, shuffle=False)
    twin.epoch(theirs, DATA, 5)
    twin.assert_equals(model)
    assert len(model.compiler.steps) == 1


def test_clipping_equals_pytorch():
    model = network()
    twin = Twin(model)

    def clip():
        torch.nn.utils.clip_grad_value_(twin.params.values(), 0.1)
        torch.nn.utils.clip_grad_norm_(twin.params.values(), 0.45)

    model.fit(DATA, optimizer=sn.SGD(0.5), epochs=1, clip_value=0.1, clip_norm=0.45, **IN_ORDER)
    twin.epoch(torch.optim.SGD(twin.params.values(), lr=0.5), DATA, 11, before_step=clip)
    twin.assert_equals(model)


def test_a_thawed_parameter_starts_its_own_count_as_in_pytorch():
    model = network()
    twin = Twin(model)
    theirs = torch.optim.Adam(twin.params.values(), lr=0.01)
    for frozen in ([W1], []):
        twin.params["W1"].requires_grad_(not frozen)
        model.fit(DATA, optimizer=sn.Adam(0.01), epochs=1, frozen=frozen, **IN_ORDER)
        twin.epoch(theirs, DATA, 11)
        twin.assert_equals(model)


def test_a_users_own_rule_equals_pytorch_after_another_kind():
    square, lr, rho, scale = sp.symbols("square lr rho scale")
    equations = {square: rho * square + (1 - rho) * g**2, scale: sp.sqrt(square) + 1e-8, w: w - lr * g / scale}
    model = network()
    model.fit(DATA, epochs=1)
    twin = Twin(model)
    model.fit(DATA, optimizer=sn.UpdateRule(equations, lr=0.01, rho=0.9), epochs=1, **IN_ORDER)
    twin.epoch(torch.optim.RMSprop(twin.params.values(), lr=0.01, alpha=0.9), DATA, 11)
    twin.assert_equals(model)
    assert model.training_state.optimizer_states[W1.node].slot_names == ("square",)


@pytest.mark.parametrize("rule", [sn.Adam(), sn.AdamW()])
def test_adam_leaves_an_element_one_root_and_one_division(rule):
    functions = [
        node.legacy_attr
        for node in find_nodes(template(rule.equations, tuple(rule.hyperparameters)).results, ops.Elementwise)
    ]
    assert functions.count("sqrt") == functions.count("div") == 1 and functions.count("pow") <= 1


def test_schedules():
    steps = np.arange(12.0)
    for schedule, expected in [
        (exponential_decay(2, 0.5, 4), 2 * 0.5 ** (steps / 4)),
        (step_decay(2, 0.5, 4), 2 * 0.5 ** (steps // 4)),
        (cosine_decay(3, 8, end=1), 2 + np.cos(np.pi * np.minimum(steps, 8) / 8)),
        (warmup(2, 4), np.minimum(steps + 1, 4) / 2),
    ]:
        assert_allclose(create_schedule(schedule).evaluate(steps), expected, rtol=1e-14)


def test_a_step_decay_drops_on_the_very_step():
    for period in (49, 98, 103):  # For these, period * (1 / period) < 1.
        schedule = create_schedule(step_decay(1, 0.5, period))
        assert schedule.evaluate(np.array([period - 1.0, period])).tolist() == [1, 0.5]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: sn.Adam(-1), "lr must be"),
        (lambda: sn.Adam(math.nan), "lr must be"),
        (lambda: sn.Adam("0.1"), "lr must be"),
        (lambda: sn.Adam(betas=(0.9, 1)), "beta2 must be"),
        (lambda: sn.Adam(0.1, 0.9), "betas must be a pair"),
        (lambda: sn.UpdateRule({w: "w - g"}), "maps symbols to sympy expressions"),
        (lambda: sn.SGD(sn.step * w), "step alone"),
        (lambda: sn.SGD(1 / sn.step), "not finite at step 0"),
        (lambda: sn.UpdateRule({w: w - sp.Symbol("rate") * g}), "rate, which has no value"),
        (lambda: sn.UpdateRule({g: 2 * g}), "must assign to the parameter"),
        (lambda: sn.UpdateRule({w: w - g, t: 0}), "cannot assign to t"),
        (lambda: sn.Adam, "optimizer must be"),
    ],
)
def test_bad_optimisers_are_refused(make, message):
    with pytest.raises(sn.SymnetError, match=message):
        network().fit(DATA, optimizer=make())
