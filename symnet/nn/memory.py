"""Networks with a memory that they address by content."""

from typing import Any

from symnet.errors import ShapeError
from symnet.frontend import (
    Tensor,
    arange,
    concat,
    log,
    one_hot,
    outer,
    scan,
    sigmoid,
    softmax,
    softplus,
    sqrt,
    stack,
    tanh,
    zeros,
)
from symnet.frontend.tensor import Value
from symnet.nn.feedforward import Dense
from symnet.nn.layer import Layer, uniform_within
from symnet.nn.recurrent import LSTM


def cosine_similarity(rows: Value, key: Value, epsilon: float = 1e-6) -> Tensor:
    """Of each row with the key. `epsilon` keeps it smooth where either is 0."""
    rows, key = Tensor(rows), Tensor(key)
    return rows @ key / sqrt(((rows**2).sum(-1) + epsilon) * ((key**2).sum() + epsilon))


class Head(Layer):
    """Where a neural Turing machine reads or writes: by content, then by location."""

    def __init__(self, name: str | int, inputs: int, width: int) -> None:
        super().__init__(name)
        self.controls = Dense(self.name, inputs, width + 6)

    def __call__(self, h: Value, memory: Value, previous: Value) -> Tensor:
        """The next weights over the slots."""
        z = self.controls(h)
        key, strength, gate = self.define("k", tanh(z[:-6])), softplus(z[-6]), self.define("g", sigmoid(z[-5]))
        shift, sharpness = self.define("s", softmax(z[-4:-1])), 1 + softplus(z[-1])
        content = self.define("w_c", softmax(strength * cosine_similarity(memory, key)))
        w = self.define("w_g", gate * content + (1 - gate) * previous)
        moved = self.define("w_s", shift @ stack([concat([w[1:], w[:1]]), w, concat([w[-1:], w[:-1]])]))
        return self.define("w", softmax(sharpness * log(moved + 1e-12)))  # moved ** sharpness, normalised.


class NeuralTuringMachine(Layer):
    """An LSTM controller with one head that writes to a memory of (slots, width) and one that reads from it."""

    def __init__(
        self, name: str | int, inputs: int, outputs: int, units: int = 100, slots: int = 128, width: int = 20
    ) -> None:
        super().__init__(name)
        self.controller = LSTM(self.part("C"), inputs + width, units)
        self.writer, self.reader = Head(self.part("W"), units, width), Head(self.part("R"), units, width)
        self.erase, self.add = Dense(self.part("E"), units, width, sigmoid), Dense(self.part("A"), units, width, tanh)
        self.output = Dense(self.part("O"), units + width, outputs)
        self.inputs, self.slots, self.width = inputs, slots, width

    def __call__(self, xs: Value) -> Tensor:
        """(steps, inputs) gives logits of shape (steps, outputs)."""
        return scan(self.step, self.start(), self.checked(xs, "steps", self.inputs))[1]

    def start(self) -> Any:
        first = one_hot(0, self.slots)
        return self.controller.start(), zeros((self.slots, self.width)), first, first, zeros(self.width)

    def step(self, state: Any, x: Value) -> tuple[Any, Tensor]:
        control, memory, writing, reading, read = state
        control, h = self.controller.step(control, concat([x, read]))
        writing = self.writer(h, memory, writing)
        memory = self.define("M", memory * (1 - outer(writing, self.erase(h))) + outer(writing, self.add(h)))
        reading = self.reader(h, memory, reading)
        read = self.define("r", reading @ memory)
        return (control, memory, writing, reading, read), self.output(concat([h, read]))


class MemoryNetwork(Layer):
    """An end-to-end memory network. The table that gives one hop its values gives the next its keys.

    A story has at most `sentences` sentences, each with a learned vector for how recent it is.
    """

    def __init__(self, name: str | int, vocabulary: int, width: int, sentences: int, hops: int = 3) -> None:
        super().__init__(name)
        small = uniform_within(0.17)  # A standard deviation of 0.1.
        self.words = [self.param(f"E_{{{k}}}", vocabulary, width, init=small) for k in range(hops + 1)]
        self.ages = [self.param(f"T_{{{k}}}", sentences, width, init=small) for k in range(hops + 1)]
        self.answer = Dense(self.name, width, vocabulary, bias=False)

    def __call__(self, story: Value, question: Value) -> Tensor:
        """Word ids of shapes (sentences, words) and (words,) give the logits of the answer."""
        story, question = self.checked(story, "sentences", "words"), self.checked(question, "words")
        told, most = story.shape[0], self.ages[0].shape[0]
        if isinstance(told, int) and told > most:
            raise ShapeError(f"{self.title} takes stories of at most {most} sentences, not {told}")
        memories = [
            self.define(f"m_{{{k}}}", _sentences(words, story) + ages[:told][::-1])
            for k, (words, ages) in enumerate(zip(self.words, self.ages))
        ]
        u = self.define("u_{0}", _sentences(self.words[0], question))
        for hop in range(1, len(memories)):
            attention = self.define(f"p_{{{hop}}}", softmax(memories[hop - 1] @ u))
            u = self.define(f"u_{{{hop}}}", u + attention @ memories[hop])
        return self.answer(u)


def _sentences(table: Tensor, ids: Tensor) -> Tensor:
    """The sum of the words' vectors, weighted by position so that their order counts."""
    words, width = ids.shape[-1], table.shape[1]
    position, feature = ((arange(size) + 0.5) / size - 0.5 for size in (words, width))
    return ((1 + 4 * outer(position, feature)) * table[ids]).sum(-2)
