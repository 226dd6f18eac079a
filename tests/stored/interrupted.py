"""The checkpoint of an interrupted run with early stopping, a custom rule and a schedule.

`python -m tests.stored.interrupted` writes it in today's format, if that is new.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
import sympy as sp

import symnet as sn
from symnet.optim import g, t, w
from symnet.serialization.container import VERSION

EPOCH_COUNT = 6  # Before the interrupt.

velocity, lr = sp.symbols("velocity lr")
RULE = sn.UpdateRule(
    {velocity: velocity / 2 + sp.Piecewise((g / 2, t < 3), (g, True)), w: w - lr * velocity},
    lr=sn.optim.cosine_decay(0.05, 100),
)


def create_model():
    W, offset = sn.Param("W", init=np.zeros((1, 2))), sn.Param("offset", init=0.1)
    return sn.compile(sn.sum((W @ sn.Input("x", 2) + offset - sn.Input("y")) ** 2), bounds={W: (-5.1, 5.1)})


def train(model, **options):
    features = np.array([[1.0, 0], [0, 1], [1, 1]])
    data = {"x": features, "y": [3.0, 3, 6]}
    validation = {"x": features, "y": [1.5, 1.5, 3]}
    return model.fit(data, epochs=40, batch_size=2, frozen="offset", validation=validation, patience=8, **options)


def interrupt(model, history):
    if len(history.loss) == EPOCH_COUNT:
        raise KeyboardInterrupt


if __name__ == "__main__":
    path = Path(__file__).with_name(f"version{VERSION}_interrupted.safetensors")
    if not path.exists():
        with suppress(KeyboardInterrupt):
            train(create_model(), optimizer=RULE, checkpoint=path, callbacks=[interrupt])
