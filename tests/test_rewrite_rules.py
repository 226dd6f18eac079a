"""Every rule against mpmath: what it states, what it does, and that it does so in other surroundings."""

import mpmath as mp
import numpy as np
import pytest

from symnet.ir import Label, build, evaluate, find_nodes, ops, substitute, transform
from symnet.rewrite import RULES, stabilise
from symnet.rewrite.rule import c, i, p
from tests.exact import exactly

each_rule = pytest.mark.parametrize("rule", RULES, ids=[rule.name for rule in RULES])


def instance(rule):
    return substitute([rule.before, rule.after], {c: build.const(3)})


def draw(leaf, rng):
    if leaf is p or leaf is i:
        return rng.integers(2, size=leaf.shape)
    return rng.normal(size=leaf.shape) * rng.choice([0.01, 1, 4])


def defined_points(node, count):
    """Points at which the node, and every value on the way to it, is real and finite."""
    rng, found, below = np.random.default_rng(0), [], find_nodes([node], ops.Elementwise)
    for _ in range(40 * count):
        point = {leaf: draw(leaf, rng) for leaf in find_nodes([node], ops.Placeholder)}
        if all(np.isfinite(value).all() for value in evaluate(below, point)):
            found.append(point)
        if len(found) == count:
            return found
    raise AssertionError("the rule's left side is almost nowhere defined")


def assert_equal(before, after, count):
    with mp.workdps(200):
        for point in defined_points(before, count):
            left, right = np.broadcast_arrays(1 * exactly(before, point), 1 * exactly(after, point))
            assert all(abs(a - b) <= 1e-40 * (1 + abs(a)) for a, b in zip(left.flat, right.flat)), point


def test_names_are_distinct():
    assert len({rule.name for rule in RULES}) == len(RULES)


@each_rule
def test_the_two_sides_are_equal(rule):
    assert_equal(*instance(rule), count=8)


@each_rule
def test_the_rule_turns_its_left_side_into_its_right_side(rule):
    before, after = instance(rule)
    log = []
    [result] = stabilise([before], log)
    assert rule.name in [step.rule for step in log]
    assert result.shape == before.shape
    assert_equal(before, result, count=4)
    assert result is stabilise([build.broadcast_to(after, before.shape)])[0]


@each_rule
def test_the_result_is_equal_for_tensors_behind_names_and_views(rule):
    before, _ = instance(rule)
    if (
        any(leaf.shape for leaf in find_nodes([before], ops.Placeholder))
        or before.shape
        or find_nodes([before], ops.Scatter, ops.View)
    ):
        wide = transform([before], lambda n: Label("n")(n) if isinstance(n.op, ops.Elementwise) else None)[0]
    else:
        tensors = {
            leaf: build.placeholder(leaf.legacy_attr, (2, 1), leaf.kind)
            for leaf in find_nodes([before], ops.Placeholder)
        }

        def hide(node):
            if isinstance(node.op, ops.Elementwise) and node.shape:
                flipped = Label("n")(build.transpose(node, (1, 0)))
                return build.reshape(flipped, node.shape)

        [wide] = transform(substitute([before], tensors), hide)
    [result] = stabilise([wide])
    assert result.shape == wide.shape
    assert stabilise([result]) == [result]
    assert_equal(wide, result, count=2)
