"""Shorthand for the tests of derivatives."""

import numpy as np

from symnet.autodiff import gradients
from symnet.ir import Label, Loop, Reduction, build, evaluate, legacy, ops, topological_sort
from symnet.transforms.hoisting import hoist

f = legacy.apply


def param(name, *shape):
    return ops.Param(name, shape)()


def data(name, *shape, kind="real"):
    return ops.Input(name, shape, kind=kind)()


def define(name, x):
    return Label(name)(x)


def total(x):
    return build.reduce(Reduction.SUM, x, range(len(x.shape)))


def matvec(matrix, vector):
    return build.contract(matrix, "ij", vector, "j", "i")


def part(vector, start, length):
    return build.view(vector, ((start, (1,)),), (length,))


def element(vector, k):
    return build.view(vector, ((k, ()),), ())


def softmax(z):
    return f("exp", z - build.reduce(Reduction.LOGSUMEXP, z, [len(z.shape) - 1], keepdims=len(z.shape) > 1))


def scan(step, firsts, length):
    """step(t, *carries) gives (nexts, y). Returns the last carries, and the stack of y."""
    loop = Loop(length)
    nexts, y = step(build.counter(loop), *(build.carry(loop, k, first.shape) for k, first in enumerate(firsts)))
    node = build.scan(loop, firsts, nexts)
    return [build.final(node, k) for k in range(len(firsts))], build.stack(node, y)


def random_values(*leaves, seed=0):
    rng = np.random.default_rng(seed)
    return {leaf: rng.uniform(-1, 1, leaf.shape) for leaf in leaves}


def gradient_values(loss, wrt, values):
    return evaluate(hoist(gradients(loss, wrt)[1]), values)


def nodes(roots, name):
    """Those with this op, or this scalar function."""
    return [
        node
        for node in topological_sort(roots)
        if name == (node.legacy_attr if isinstance(node.op, ops.Elementwise) else node.legacy_op)
    ]
