"""Pickles and deep copies of Tensors and layers."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import sympy as sp

import symnet as sn
from tests.language_helpers import assert_close, value


def copy_by_pickle(original):
    return pickle.loads(pickle.dumps(original))


def test_data_keys_in_another_process():
    program = """if True:
        import pickle, sys, symnet as sn
        x, valid = sn.Input("x", 2), sn.Input("valid", dtype=bool)
        print(sn.compile(output=sn.where(valid, sn.sum(x), 0)).predict(pickle.load(sys.stdin.buffer)).tolist())"""
    data = {sn.Input("x", 2): np.ones((2, 2)), sn.Input("valid", dtype=bool): [True, False]}
    result = subprocess.run([sys.executable, "-c", program], input=pickle.dumps(data), capture_output=True, check=True)
    assert result.stdout.strip() == b"[2.0, 0.0]"


def test_tensors_pickled_together_share_variables():
    n = sp.Symbol("n")
    x, w = sn.Input("x", n), sn.Param("w")
    total = sn.scan(lambda carry, item: (carry * w + item, None), 0, sn.nn.dropout(x, 0.5))[0] * np.array([1.0, 2])
    x, w, total, formula = copy_by_pickle((x, w, total, sp.sin(total).subs(w, 3)))
    assert (type(x), type(w), w.name) == (sn.Input, sn.Param, "w")
    assert_close(value(total, {x: [1.0, 2], w: 2.0}, {n: 2}), [4, 8])
    assert_close(value(formula, {x: [1.0, 2]}, {n: 2}), np.sin([5, 10]))


def test_deep_graph_pickles():
    x = total = sn.Input("x")
    for _ in range(3000):
        total = total + 1
    x, total = copy_by_pickle((x, total))
    assert value(total, {x: 0.0}) == 3000


def test_unpickled_input_beside_the_original_is_rejected():
    x = sn.Input("x")
    with pytest.raises(sn.SymnetError, match="named 'x'"):
        sn.compile(output=x + copy_by_pickle(x))


def test_deep_copy_keeps_inputs():
    x = sn.Input("x")
    assert copy.deepcopy({x: 1.0})[x] == 1.0


class Scaled(sn.nn.Layer):
    """Holds its only Param inside a sympy expression."""

    def __init__(self):
        super().__init__("s")
        self.scale = sp.exp(2 * self.param("s"))

    def __call__(self, x):
        return x * self.scale


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy_by_pickle])
@pytest.mark.parametrize(
    "apply",
    [sn.nn.MLP([2, 3, 2], sn.nn.tanh), sn.nn.BoltzmannMachine(1, 2).energy, Scaled()],
    ids=["mlp", "derived_tensor", "sympy_expression"],
)
def test_copied_layer_never_shares_weights(duplicate, apply):
    x, data = sn.Input("x", 2), {"x": [1.0, 2.0]}
    original, copied = sn.sum(apply(x)), sn.sum(duplicate(apply)(x))
    assert_close(sn.compile(copied).loss(data), sn.compile(original).loss(data))
    with pytest.raises(sn.SymnetError, match="two different"):
        sn.compile(original + copied)
