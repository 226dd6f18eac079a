"""Typed ops, the verifier and the IR dump."""

import pytest

from symnet.errors import ShapeError, VerificationError
from symnet.ir import Loop, Reduction, build, dump_graph, fn, ops, verify_graph

X = ops.Input("x", (2, 3))()
INDEX = ops.Input("i", kind="int")()
LOOP = Loop(4)


def test_equal_structure_is_one_node():
    assert fn.exp(X) + 1 is fn.add(fn.exp(X), 1)
    assert ops.Input("x", (2, 3))() is not X
    assert build.const(1) is not build.const(1.0) and build.const(1) is not build.const(True)


def test_unknown_reduction_is_refused():
    with pytest.raises(VerificationError, match="prod"):
        ops.Reduce("prod", (0,))
    with pytest.raises(VerificationError, match="LOGSUMEXP"):
        ops.Scatter(Reduction.LOGSUMEXP, (3,))


def test_type_inference_refuses_mismatched_shapes():
    with pytest.raises(ShapeError, match="3 is not 2"):
        build.contract(X, "ij", X, "jk", "ik")


@pytest.mark.parametrize(
    "make_node, message",
    [
        (lambda: ops.Reduce(Reduction.SUM, (2,))(X), "axis does not exist"),
        (lambda: ops.View(((1, (1,)), (0, (0,))), (2,))(X), "leaves its array"),
        (lambda: ops.Gather()(X, X), "not an integer"),
        (lambda: ops.Gather()(X, INDEX, INDEX, INDEX), "more indices than axes"),
        (lambda: fn.exp(X, X), "number of operands"),
        (lambda: fn.exp(build.scan(LOOP, [], [])), "used as a value"),
        (lambda: build.final(build.scan(LOOP, [X], [build.carry(LOOP, 1, X.shape)]), 0), "carry that the loop lacks"),
    ],
)
def test_verifier_finds_malformed_graph(make_node, message):
    with pytest.raises(VerificationError, match=message):
        verify_graph([make_node()])


def test_dump():
    total = build.reduce(Reduction.SUM, fn.tanh(X) * 2, [1])
    assert dump_graph([total]).splitlines() == [
        "%0: real[2, 3] = input[name='x']",
        "%1: real[2, 3] = tanh(%0)",
        "%2: int[] = const[value=2]",
        "%3: real[2, 3] = mul(%1, %2)",
        "%4: real[2] = reduce[reduction=sum, axes=(1,)](%3)",
        "return %4",
    ]
