"""The kinds of network, by their sizes. Every library builds them from the same data and initial values.

Parameters are a flat list, in the order of `shapes`, and laid out as PyTorch's are. `products` counts the multiply-adds
of one example's contractions in the forward pass: first those that read the data, then the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

Shapes = list[tuple[int, ...]]
Arrays = dict[str, np.ndarray]
Sizes = tuple[int, ...]

VISCOSITY = 0.01 / np.pi


def dense_shapes(*sizes: int) -> Shapes:
    return [shape for inputs, outputs in pairwise(sizes) for shape in ((outputs, inputs), (outputs,))]


def dense_products(*sizes: int) -> int:
    return sum(map(prod, pairwise(sizes)))


def dashed(*sizes: int) -> str:
    return "-".join(map(str, sizes))


def examples(rng: np.random.Generator, shape: Sizes, outputs: int) -> Arrays:
    """Noise, with a target that can be learnt: a number if there is one output, and else a label."""
    x = rng.standard_normal(shape, np.float32)
    flat = x.reshape(len(x), -1)
    scores = flat @ rng.standard_normal((flat.shape[1], outputs), np.float32) / flat.shape[1] ** 0.5
    return {"x": x, "y": np.sin(scores) if outputs == 1 else scores.argmax(1).astype(np.int32)}


class Network:
    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def shapes(self) -> Shapes:
        raise NotImplementedError

    def data(self, rng: np.random.Generator, rows: int) -> Arrays:
        raise NotImplementedError

    def products(self) -> tuple[int, int]:
        raise NotImplementedError

    def values(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [rng.normal(0, prod(shape[1:]) ** -0.5 if shape[1:] else 0.1, shape) for shape in self.shapes()]


@dataclass(frozen=True)
class MLP(Network):
    """With one output its loss is the squared error, and with more it is cross entropy."""

    sizes: Sizes
    activation: str

    def __str__(self) -> str:
        first, *hidden, last = self.sizes
        middle = f"({len(hidden)} × {hidden[0]})" if len(hidden) > 3 and len(set(hidden)) == 1 else dashed(*hidden)
        return f"{first}-{middle}-{last} {self.activation}"

    def shapes(self) -> Shapes:
        return dense_shapes(*self.sizes)

    def data(self, rng: np.random.Generator, rows: int) -> Arrays:
        return examples(rng, (rows, self.sizes[0]), self.sizes[-1])

    def products(self) -> tuple[int, int]:
        return dense_products(*self.sizes[:2]), dense_products(*self.sizes[1:])


@dataclass(frozen=True)
class Residual(Network):
    """h + tanh(W h + b) / depth, over and over, and then a dense layer."""

    depth: int
    width: int
    classes: int

    def __str__(self) -> str:
        return f"{self.depth} residual layers of {self.width}"

    def shapes(self) -> Shapes:
        return dense_shapes(*[self.width] * (self.depth + 1), self.classes)

    def data(self, rng: np.random.Generator, rows: int) -> Arrays:
        return examples(rng, (rows, self.width), self.classes)

    def products(self) -> tuple[int, int]:
        return self.width**2, dense_products(*[self.width] * self.depth, self.classes)


@dataclass(frozen=True)
class LSTM(Network):
    """A dense layer reads the last state."""

    steps: int
    features: int
    units: int
    classes: int

    def __str__(self) -> str:
        return f"LSTM of {self.units}, {self.steps} steps of {self.features}"

    def shapes(self) -> Shapes:
        gates = 4 * self.units
        return [
            (gates, self.features),
            (gates, self.units),
            (gates,),
            (gates,),
            *dense_shapes(self.units, self.classes),
        ]

    def data(self, rng: np.random.Generator, rows: int) -> Arrays:
        return examples(rng, (rows, self.steps, self.features), self.classes)

    def products(self) -> tuple[int, int]:
        gates = 4 * self.units * self.steps
        return gates * self.features, (gates + self.classes) * self.units


@dataclass(frozen=True)
class PINN(Network):
    """The square of Burgers' residual u_t + u u_x - ν u_xx, where u is a tanh network of (t, x)."""

    hidden: Sizes

    def __str__(self) -> str:
        return f"Burgers, {dashed(2, *self.hidden, 1)} tanh"

    def shapes(self) -> Shapes:
        return dense_shapes(2, *self.hidden, 1)

    def data(self, rng: np.random.Generator, rows: int) -> Arrays:
        return {"t": rng.uniform(0, 1, rows), "x": rng.uniform(-1, 1, rows)}

    def products(self) -> tuple[int, int]:
        return 2 * self.hidden[0], 4 * dense_products(*self.hidden, 1)  # u, u_t, u_x and u_xx.


@dataclass(frozen=True)
class Attention(Network):
    """A transformer block (layer norm first, exact GELU). A dense layer reads the mean of its tokens."""

    tokens: int
    width: int
    heads: int
    hidden: int
    classes: int

    def __str__(self) -> str:
        return f"{self.tokens} tokens of {self.width}, {self.heads} heads, MLP of {self.hidden}"

    def shapes(self) -> Shapes:
        width, norm = self.width, [(self.width,)] * 2
        return [*norm, *dense_shapes(*[width] * 5), *norm, *dense_shapes(width, self.hidden, width, self.classes)]

    def values(self, rng: np.random.Generator) -> list[np.ndarray]:
        gains = (0, 10)
        return [value + (k in gains) for k, value in enumerate(super().values(rng))]

    def data(self, rng: np.random.Generator, rows: int) -> Arrays:
        return examples(rng, (rows, self.tokens, self.width), self.classes)

    def products(self) -> tuple[int, int]:
        return 0, self.width * (self.tokens * (4 * self.width + 2 * self.tokens + 2 * self.hidden) + self.classes)


@dataclass(frozen=True)
class LeNet(Network):
    """Convolutions with no padding, each followed by ReLU and 2 × 2 max pooling; then dense ReLU layers."""

    side: int
    kernel: int
    channels: Sizes
    dense: Sizes

    def __str__(self) -> str:
        return f"{self.side}², {self.kernel}² kernels, {dashed(*self.channels)} channels, {dashed(*self.dense)}"

    def sides(self) -> list[int]:
        """Of each convolution's result."""
        sides = [self.side - self.kernel + 1]
        for _ in self.channels[2:]:
            sides.append(sides[-1] // 2 - self.kernel + 1)
        return sides

    @property
    def sizes(self) -> Sizes:
        return self.channels[-1] * (self.sides()[-1] // 2) ** 2, *self.dense

    def shapes(self) -> Shapes:
        kernels = [((o, i, self.kernel, self.kernel), (o,)) for i, o in pairwise(self.channels)]
        return [*(shape for pair in kernels for shape in pair), *dense_shapes(*self.sizes)]

    def data(self, rng: np.random.Generator, rows: int) -> Arrays:
        return examples(rng, (rows, self.channels[0], self.side, self.side), self.dense[-1])

    def products(self) -> tuple[int, int]:
        first, *rest = (
            i * o * (self.kernel * side) ** 2 for (i, o), side in zip(pairwise(self.channels), self.sides())
        )
        return first, sum(rest) + dense_products(*self.sizes)


@dataclass(frozen=True)
class GCN(Network):
    """One graph, with a label at every node. `edges` counts the self-loops, which are not in the data."""

    nodes: int
    edges: int
    sizes: Sizes

    def __str__(self) -> str:
        return f"{self.nodes:,} nodes, {self.edges:,} edges, {dashed(*self.sizes)}"

    def shapes(self) -> Shapes:
        return dense_shapes(*self.sizes)

    def data(self, rng: np.random.Generator, rows: int) -> Arrays:
        senders, receivers = rng.integers(self.nodes, size=(2, self.edges - self.nodes), dtype=np.int32)
        features = examples(rng, (self.nodes, self.sizes[0]), self.sizes[-1])
        return features | {"senders": senders, "receivers": np.sort(receivers)}

    def products(self) -> tuple[int, int]:
        rest = self.nodes * dense_products(*self.sizes[1:])
        return self.nodes * dense_products(*self.sizes[:2]) + self.edges * sum(self.sizes[1:]), rest


def with_adjacency(data: Arrays) -> Arrays:
    """The peers get a graph's self-loops and normalised weights ready made, sorted by receiver."""
    if "senders" not in data:
        return data
    loops = np.arange(len(data["x"]), dtype=np.int32)
    senders, receivers = (np.concatenate([data[end], loops]) for end in ("senders", "receivers"))
    order, degree = np.lexsort([senders, receivers]), np.bincount(receivers)
    weights = ((degree[senders] * degree[receivers]) ** -0.5).astype(data["x"].dtype)
    return data | {"senders": senders[order], "receivers": receivers[order], "weights": weights[order]}


@dataclass(frozen=True)
class Formula(Network):
    """The squared error of a decay plus Gaussian peaks."""

    peaks: int

    def __str__(self) -> str:
        return f"decay and {self.peaks} Gaussians"

    def shapes(self) -> Shapes:
        return [()] * (2 + 3 * self.peaks)

    def truth(self) -> np.ndarray:
        peaks = [(1 + k / 4, 10 * (k + 1) / (self.peaks + 1), 2 / self.peaks) for k in range(self.peaks)]
        return np.concatenate([(2, 0.3), *peaks])

    def values(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [np.array(value * rng.uniform(0.9, 1.1)) for value in self.truth()]

    def data(self, rng: np.random.Generator, rows: int) -> Arrays:
        x = rng.uniform(0, 10, rows)
        return {"x": x, "y": curve(np.exp, x, *self.truth()) + rng.normal(0, 0.05, rows)}

    def products(self) -> tuple[int, int]:
        return 0, 0


def curve(exp: Callable[[Any], Any], x: Any, start: Any, rate: Any, *peaks: Any) -> Any:
    """The formula, in whichever library `exp` comes from."""
    y = start * exp(-rate * x)
    for height, centre, width in zip(peaks[::3], peaks[1::3], peaks[2::3]):
        y = y + height * exp(-(((x - centre) / width) ** 2))
    return y
