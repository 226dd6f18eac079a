"""LeNet: two convolutions with pooling, then three dense layers."""

import numpy as np

import symnet as sn
from benchmarks.families.datasets import fashion
from benchmarks.families.results import at_least


def lenet(side=28, classes=10):
    x, y = sn.Input("x", 1, side, side), sn.Input("y", dtype=int)
    h = sn.define("p^{(C1)}", sn.max_pool2d(sn.nn.Conv2d("C1", 1, 6, 5, sn.nn.relu, padding=2)(x), 2))
    h = sn.define("p^{(C2)}", sn.max_pool2d(sn.nn.Conv2d("C2", 6, 16, 5, sn.nn.relu)(h), 2))
    logits = sn.nn.MLP([h.size, 120, 84, classes], sn.nn.relu)(sn.define("h", h.flatten()))
    return sn.compile(sn.nn.cross_entropy(logits, y), output=sn.argmax(logits))


def run():
    model, test = lenet(), fashion("t10k", 1, 28, 28)
    model.fit(fashion("train", 1, 28, 28), optimizer=sn.Adam(1e-3), epochs=10, batch_size=64, progress=False)
    yield at_least("Fashion-MNIST, 10 epochs: test accuracy", np.mean(model.predict(test) == test["y"]), 0.88)
