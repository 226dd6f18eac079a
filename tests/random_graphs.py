"""Seeded random graphs over every op, with values for their leaves.

Values stay of order 1 and away from poles, so float32 agrees with float64 to a few digits. Kinks (max, abs, where)
are there, but random values almost never land on one.
"""

from dataclasses import dataclass

import numpy as np
import sympy as sp

from symnet.ir import Label, Loop, Node, Reduction, build, evaluate, find_nodes, legacy, ops, topological_sort
from symnet.ir.node import OP_TYPES
from symnet.ir.shapes import count_elements, resolve_size
from symnet.transforms.draws import make_uniform, number_draws

f = legacy.apply
N = sp.Symbol("n", integer=True, positive=True)
HALF = sp.Rational(1, 2)

UNARY = [
    lambda x: f("tanh", x),
    lambda x: f("sigmoid", x),
    lambda x: f("sin", x),
    lambda x: f("cos", x),
    lambda x: f("erf", x),
    lambda x: f("atan", x),
    lambda x: f("softplus", x),
    lambda x: f("exp", -(x**2)),
    lambda x: f("log", 1 + x**2),
    lambda x: f("sqrt", 1 + x * x),
    lambda x: x * f("normal_cdf", x),
    lambda x: x * f("sigmoid", x),
    lambda x: f("abs", x - 0.137),
    lambda x: f("max", x, 0.113),
    lambda x: build.where(x > 0.071, x, 0),
    lambda x: build.where(x > 0.213, f("sqrt", x), f("expm1", x)),
    lambda x: -x,
]
BINARY = [
    lambda x, y: (x + y) * HALF,
    lambda x, y: x - y * 0.7,
    lambda x, y: f("tanh", x) * y,
    lambda x, y: x / (2 + f("sin", y)),
    lambda x, y: f("max", x, y + 0.059),
    lambda x, y: f("min", x, y - 0.043),
    lambda x, y: f("logaddexp", x, y),
    lambda x, y: (2 + f("cos", x)) ** f("tanh", y),
    lambda x, y: build.where(x < y + 0.031, f("sin", x), y),
]


@dataclass
class RandomGraph:
    loss: Node  # A scalar that uses all of `outputs`.
    outputs: list[Node]
    params: list[Node]
    inputs: list[Node]
    values: dict[Node, np.ndarray]  # For the params, for one example's inputs, and for `ops.PRNG_KEY` if it is used.
    sizes: dict[sp.Symbol, int]
    bounds: dict[Node, object]  # For each integer input, the size that it indexes.

    def example(self, rng, sizes=None):
        """Fresh values for the inputs. No param has a symbolic size, so the sizes may be fresh too."""
        return {leaf: _draw(rng, leaf, sizes or self.sizes, self.bounds.get(leaf)) for leaf in self.inputs}

    def evaluate(self, roots, changed=None):
        return evaluate(roots, {**self.values, **(changed or {})}, self.sizes)


def random_graph(seed, steps=10, loops=2, symbolic=True, draws=False, extents=(1, 2, 3, 5, 7)):
    """`loops` is how deep scans may nest; `extents` are the fixed sizes of axes; `draws` allows noise."""
    maker = _Maker(np.random.default_rng(seed), [*extents, *([N] if symbolic else [])], draws)
    pool = [maker.leaf(maker.shape(), "input"), maker.leaf(maker.shape(static=True), "param")]
    pool.append(maker.combine(*pool))
    maker.grow(pool, steps, loops, ())
    used = {arg for node in topological_sort(pool) for arg in node.args}
    outputs = [node for node in dict.fromkeys(pool) if node not in used]
    loss = sum(_mean(f("sin", node + 0.3), range(len(node.shape))) for node in outputs)
    sizes = {N: int(maker.rng.integers(2, 7))} if symbolic else {}
    params, inputs = find_nodes([loss], ops.Param), find_nodes([loss], ops.Input)
    values = {leaf: _draw(maker.rng, leaf, sizes, maker.bounds.get(leaf)) for leaf in params + inputs}
    if find_nodes([loss], ops.Uniform):
        values[ops.PRNG_KEY] = np.asarray(seed)
    [loss, *outputs] = number_draws([loss, *outputs])
    return RandomGraph(loss, outputs, params, inputs, values, sizes, maker.bounds)


def _draw(rng, leaf, sizes, bound):
    shape = tuple(resolve_size(size, sizes) for size in leaf.shape)
    return np.asarray(
        rng.uniform(-1, 1, shape) if bound is None else rng.integers(0, resolve_size(bound, sizes), shape)
    )


def _mean(x, axes):
    return build.reduce(Reduction.SUM, x, axes) / build.size(count_elements(x.shape[axis] for axis in axes))


class _Maker:
    """Each method in `grow`'s list makes one new value from x, and maybe from others of the pool."""

    def __init__(self, rng, extents, draws):
        self.rng, self.extents, self.draws = rng, extents, draws
        self.bounds, self.serial = {}, 0

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def name(self, stem):
        self.serial += 1
        return f"{stem}{self.serial}"

    def shape(self, static=False):
        extents = [size for size in self.extents if isinstance(size, int) or not static]
        return tuple(self.pick(extents) for _ in range(self.pick([0, 1, 1, 1, 2, 2])))

    def leaf(self, shape, op=None):
        static = all(isinstance(size, int) for size in shape)
        op = op or ("param" if static and self.rng.random() < 0.75 else "input")
        return OP_TYPES[op](self.name(op[0]), shape)()

    def index(self, shape, bound):
        leaf = ops.Input(self.name("k"), shape, kind="int")()
        self.bounds[leaf] = bound
        return leaf

    def fit(self, x, shape):
        """Something that depends on x, and broadcasts to the shape."""
        while len(x.shape) > len(shape) or any(a not in (1, b) for a, b in zip(x.shape[::-1], shape[::-1])):
            x = _mean(x, [self.rng.integers(len(x.shape))])
        return x

    def combine(self, x, y):
        return self.pick(BINARY)(x, self.fit(y, x.shape))

    def grow(self, pool, steps, loops, counters):
        moves = [self.unary, self.binary, self.binary, self.bias, self.contract, self.contract, self.reduce, self.named]
        moves += [self.softmax, self.reshape, self.transpose, self.slice, self.windows, self.concat, self.position]
        moves += [self.gather, self.scatter]
        for _ in range(steps):
            x = self.pick(pool[-3:] if self.rng.random() < 0.7 else pool)
            if loops and self.rng.random() < 0.12:
                pool += self.scan(x, pool, loops, counters)
            elif self.draws and self.rng.random() < 0.1:
                self.serial += 1
                pool.append(x * make_uniform(self.serial, x.shape, counters))
            else:
                value = self.pick(moves)(x if x.shape else x * self.leaf((self.pick(self.extents),)), pool)
                pool.append(_mean(value, [0]) if len(value.shape) > 3 else value)

    def unary(self, x, pool):
        return self.pick(UNARY)(x)

    def binary(self, x, pool):
        return self.combine(x, self.pick(pool))

    def bias(self, x, pool):
        return self.combine(x, self.leaf(tuple(self.pick([size, size, 1]) for size in x.shape[self.pick([0, 1]) :])))

    def named(self, x, pool):
        z = Label(self.name("z"))(x)
        return Label(self.name("a"))(self.unary(z, pool))

    def position(self, x, pool):
        return x + build.iota(x.shape[-1]) / build.size(x.shape[-1]) - build.array(np.array([0.4]))

    def contract(self, x, pool):
        y, axes = self.pick(pool), list(range(len(x.shape)))
        if not set(x.shape) & set(y.shape) or self.rng.random() < 0.5:
            y = self.leaf((self.pick(self.extents), self.pick(x.shape))[self.pick([0, 0, 1]) :])
        y_axes = []
        for k, size in enumerate(y.shape):
            same = [axis for axis in axes if x.shape[axis] == size and axis not in y_axes]
            y_axes.append(self.pick(same) if same and self.rng.random() < 0.85 else 10 + k)
        summed = [axis for axis in axes if axis in y_axes and self.rng.random() < 0.8]
        out = [int(axis) for axis in self.rng.permutation(sorted({*axes, *y_axes} - {*summed}))][:3]
        operands = self.pick([(x, axes, y, y_axes), (y, y_axes, x, axes)])
        return f("tanh", build.contract(*operands, out) * HALF)

    def reduce(self, x, pool):
        axes = {int(self.rng.integers(len(x.shape))) for _ in range(2)}
        how = self.pick(["sum", "max", "logsumexp"])
        return build.reduce(how, x, axes, keepdims=self.pick([False, True])) * sp.Rational(1, 3)

    def softmax(self, x, pool):
        return f("exp", x - build.reduce(Reduction.LOGSUMEXP, x, [int(self.rng.integers(len(x.shape)))], keepdims=True))

    def reshape(self, x, pool):
        small = isinstance(count_elements(x.shape), int) and count_elements(x.shape) <= 50
        return build.reshape(
            x, self.pick([x.shape[::-1], (*x.shape, 1), (count_elements(x.shape),) if small else x.shape])
        )

    def transpose(self, x, pool):
        x = build.broadcast_to(x, (self.pick(self.extents), *x.shape)) if len(x.shape) == 1 else x
        return build.transpose(x, [int(axis) for axis in self.rng.permutation(len(x.shape))])

    def along(self, x, axis, offset, step):
        """The index map that takes offset + step * i along one axis."""
        rows = list(build.make_axis_map(range(len(x.shape)), len(x.shape)))
        rows[axis] = (offset, tuple(step * c for c in rows[axis][1]))
        return tuple(rows)

    def slice(self, x, pool):
        axis = int(self.rng.integers(len(x.shape)))
        size = x.shape[axis]
        offset, step, length = size - 1, -1, size
        if isinstance(size, int) and self.rng.random() < 0.8:
            offset, step = int(self.rng.integers(size)), self.pick([1, 1, 2])
            length = len(range(offset, size, step))
        return build.view(x, self.along(x, axis, offset, step), (*x.shape[:axis], length, *x.shape[axis + 1 :]))

    def windows(self, x, pool):
        size, rank = x.shape[-1], len(x.shape)
        if not isinstance(size, int) or size < 3:
            return self.slice(x, pool)
        stride = self.pick([1, 2])
        rows = (*build.make_axis_map(range(rank - 1), rank + 1), (0, (0,) * (rank - 1) + (stride, 1)))
        return build.view(x, rows, (*x.shape[:-1], (size - 2) // stride + 1, 2))

    def concat(self, x, pool):
        shape = (*x.shape[:-1], 2 * x.shape[-1] + 1)
        halves = [(x, 0), (self.unary(x, pool), x.shape[-1] + 1)]
        first, second = (
            build.view_transpose(half, self.along(x, len(shape) - 1, start, 1), shape) for half, start in halves
        )
        return first + second

    def gather(self, x, pool):
        shape = self.shape()[:1]
        return build.gather(x, *(self.index(shape, size) for size in x.shape[: self.pick([1, 1, 2])]))

    def scatter(self, x, pool):
        size, how = self.pick(self.extents), self.pick(["sum", "max"])
        result = build.scatter(how, x, [self.index(x.shape[: self.pick([1, 1, 2])], size)], (size,))
        return f("tanh", f("max", result, -1.23))

    def scan(self, x, pool, loops, counters):
        loop = Loop(self.pick(x.shape[:1] + tuple(self.extents[:3])), reverse=self.rng.random() < 0.3)
        t = build.counter(loop)
        firsts = [x, self.pick(pool), build.zeros(self.shape())][: self.pick([0, 1, 1, 2, 3])]
        carries = [build.carry(loop, k, first.shape) for k, first in enumerate(firsts)]
        sequence = x if x.shape[:1] == (loop.length,) else self.leaf((loop.length, *self.shape()[:1]))
        row = build.gather(sequence, t)
        body = [self.pick(pool), self.contract(row, pool) if row.shape else row + f("sin", t), *carries]
        body.append(self.combine(body[-1], body[1]))
        self.grow(body, 4, loops - 1, (*counters, t))
        nexts = [f("tanh", self.combine(carry, self.pick(body[-3:]))) for carry in carries]
        scan = build.scan(loop, firsts, nexts)
        stacked = build.stack(scan, self.fit(body[-1], body[-1].shape[-2:]))
        finals = [build.final(scan, k) for k in range(len(firsts)) if self.rng.random() < 0.7]
        return finals if finals and self.rng.random() < 0.3 else [*finals, stacked]
