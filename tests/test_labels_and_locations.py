"""`define` changes no bit of a result, and an error names the line of its own model."""

import inspect

import numpy as np
import pytest
import sympy as sp

import symnet as sn


def get_line():
    return inspect.currentframe().f_back.f_lineno


def build_network(define):
    x, y = sn.Input("x", 5), sn.Input("y", dtype=int)
    z = define("z", sn.Param("W", 7, 5) @ x + sn.Param("b", 7))
    gate = define("g", sn.sigmoid(define("u", 2 * z)))
    h = define("h", define("a", sn.tanh(z)) * (1 - gate))
    _, states = sn.scan(lambda s, item: (define("s", sn.tanh(define("v", s + item) * 3)),) * 2, 0.0, h)
    p = define("p", sn.softmax(sn.Param("V", 3, 7) @ states))
    slope = sn.grad(define("t", sn.sum(h)), x)
    return sn.compile(-sn.log(p[y]) + sn.sum(slope**2), output=p)


def test_labels_do_not_change_kernels_or_results():
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=(40, 5)), "y": rng.integers(3, size=40)}
    labeled, plain = build_network(sn.define), build_network(lambda name, value: value)
    assert labeled.fit(data, epochs=2).loss == plain.fit(data, epochs=2).loss
    assert np.array_equal(labeled.predict(data), plain.predict(data))
    code = [[line for line in model.source.splitlines() if "# " not in line] for model in (labeled, plain)]
    assert code[0] == code[1]
    assert "# z = W x + b" in labeled.source


def test_labels_do_not_hide_a_cancellation():
    x, y = sn.Input("x"), sn.Input("y")
    total = sn.exp(x)
    for k in range(2, 7):
        total = sn.define(f"s_{k}", total + sn.sin(k * y))
    assert sn.compile(output=total - 1).predict({x: 1e-20, y: 0.0}) == 1e-20


@pytest.mark.parametrize("log", [sn.log, lambda value: sn.Tensor(sp.log(value))])
def test_error_location_ignores_equal_expressions_elsewhere(log):
    x, w = sn.Input("x"), sn.Param("w", init=1.0)
    others = [sn.log(w * x)]
    logarithm, line = log(w * x), get_line()
    others.append(sn.log(w * x))
    loss = logarithm**2
    others.append(sn.log(w * x) ** 2)
    expected = line if log is sn.log else log.__code__.co_firstlineno
    with pytest.raises(sn.DivergedError, match=f"line {expected}\\)"):
        sn.compile(loss).fit({x: [-1.0]})
