"""A small model that uses every op. `python -m tests.stored.every_op` writes it in today's format, if that is new."""

from pathlib import Path

import numpy as np
import sympy as sp

import symnet as sn
from symnet.serialization.container import VERSION

n, rate = sp.Symbol("n", integer=True, positive=True), sp.Symbol("rate", positive=True)


def declared():
    xs, ids = sn.Input("xs", n, 2), sn.Input("ids", n, dtype=int)
    row, t = sn.Input("row", columns=["height", 7]), sn.Input("t", shared=True)
    W, table = sn.Param("W", 2, 2), sn.Param("权重", 3, 2)
    last, states = sn.scan(lambda h, x: (sp.tanh(W @ h + x),) * 2, row, xs + table[ids])
    pooled = sn.segment_sum(states[::-1], ids, 3).reshape(6) * np.arange(1.0, 7.0)
    features = sn.define("f", sn.concat([pooled, last]) + sn.arange(8) / n)
    kept = sn.where(np.arange(8) < 6, sn.nn.dropout(features, 0.25), sp.sqrt(2) / 3)
    terms = {"fit": sn.logsumexp(kept), 2: sn.grad(sn.sum(sp.sin(t * last)), t) ** 2 + (rate - sp.pi) ** 2}
    return sn.compile(terms, output={"f": features}, params={rate: 1.5}, bounds={W: (-2, 2)}, seed=7, dtype="float64")


def data():
    wave = np.sin(np.arange(40.0))
    return {
        "xs": wave[:24].reshape(4, 3, 2),
        "ids": np.arange(12).reshape(4, 3) ** 2 % 3,
        "height": wave[24:28],
        7: wave[28:32],
        "t": 0.5,
    }


def train(model):
    return model.fit(data(), optimizer=sn.Adam(0.01), epochs=2, batch_size=3)


if __name__ == "__main__":
    path = Path(__file__).with_name(f"version{VERSION}.safetensors")
    if not path.exists():
        train(model := declared())
        model.save(path)
