"""What each rank runs for test_mpi.py. Every case's outcome goes to a file, in which the tests look."""

import os
import pickle
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import sympy as sp

import symnet as sn
from tests.model_cases import labelled, network, p, y

ACCURACY = {"accuracy": sn.argmax(p) == y}
MISLABELLED = labelled() | {"y": np.arange(37) % 3}


def two_groups():
    """Two terms with rows of their own, a penalty with none, and a bound."""
    s, t, a, b = sp.symbols("s t a b")
    terms = {"inside": (a * t + b - sp.sin(t)) ** 2, "edge": (a * s - 1) ** 2, "penalty": b**2 / 10}
    model = sn.compile(terms, params={a: 0.1, b: 0.2}, bounds={a: (None, 0.3)})
    return model, {"t": np.linspace(0, 2, 23), "s": np.linspace(1, 2, 3)}


def sentences():
    words, table = sn.Input("words", sp.Symbol("n"), dtype=int), sn.Param("table", 6, 3)
    model = sn.compile((sn.sum(sp.tanh(table[words])) - sn.Input("score")) ** 2, dtype="float64")
    rng = np.random.default_rng(0)
    return model, {"words": [rng.integers(0, 6, 1 + k % 4) for k in range(14)], "score": rng.normal(size=14)}


def classifier():
    return network(), labelled()


# For each: the model and all its data, the share of the rows that rank 0 holds, and the keywords of `fit`.
MATCHES = {
    "equal": (classifier, 0.5, {"batch_size": 8}),
    "unequal": (classifier, 0.2, {"batch_size": 8}),
    "one row": (classifier, 0.03, {"batch_size": 5}),
    "in order": (classifier, 0.3, {"batch_size": 8, "shuffle": False}),
    "whole": (classifier, 0.7, {"batch_size": None}),
    "long": (classifier, 0.4, {"batch_size": 1, "optimizer": sn.Adam(0.01 / (1 + sn.step))}),
    "options": (
        classifier,
        0.3,
        {"batch_size": 6, "optimizer": sn.SGD(0.1, 0.9), "clip_norm": 0.5, "frozen": "b1", "metrics": ACCURACY},
    ),
    "groups": (two_groups, 0.4, {"batch_size": 2, "optimizer": sn.Adam(0.05)}),
    "ragged": (sentences, 0.4, {"batch_size": 4}),
}


def trained(name, cut=lambda data, share: data, **more):
    """Two calls of `fit`, so that the optimiser's state must carry over."""
    make, share, options = MATCHES[name]
    model, data = make()
    model.fit(cut(data, share), epochs=1, **options, **more)
    history = model.fit(cut(data, share), epochs=2, validation=cut(data, 1 - share), **options, **more)
    return {"params": dict(model.params), "history": vars(history)}


class Rank:
    def __init__(self, comm, folder):
        self.comm, self.folder, self.is_second = comm, folder, comm.rank == 1

    def cut(self, data, share=0.5):
        ends = {name: max(1, min(round(share * len(rows)), len(rows) - 1)) for name, rows in data.items()}
        return {name: rows[ends[name] :] if self.is_second else rows[: ends[name]] for name, rows in data.items()}

    def fit(self, model=None, data=None, **options):
        self.model = model or network()
        options = {"epochs": 3, "batch_size": 8} | options
        return self.model.fit(data or self.cut(labelled()), comm=self.comm, **options)

    def on_second(self, action, epoch=2):
        return [lambda model, history: action() if len(history.loss) == epoch else None] * self.is_second

    def case_bad_data(self):
        data = self.cut(labelled())
        data["x"][3, 1] = np.nan if self.is_second else 0
        self.fit(data=data)

    def case_bad_validation(self):
        data = self.cut(labelled())
        self.fit(validation=data | {"y": data["y"] + 3 * self.is_second})

    def case_bad_option(self):
        self.fit(batch_size=-1 if self.is_second else 8)

    def case_other_epochs(self):
        self.fit(epochs=3 + self.is_second)

    def case_other_model(self):
        self.fit(sn.compile(-2 * sp.log(p[y]), dtype="float64") if self.is_second else None)

    def case_divergence(self):
        a, t = sp.symbols("a t")
        times = np.linspace(1, 2, 80)
        times[70] = -5 if self.is_second else 1
        self.fit(sn.compile(sp.log(a + t) ** 2, params={a: 1.0}), {"t": times}, batch_size=2)

    def case_bad_index(self):
        ids, table = sn.Input("ids", dtype=int), sn.Param("table", 5)
        self.fit(sn.compile((table[2 * ids] - 1) ** 2), {"ids": [0, 1, 2, 2 + self.is_second]})

    def case_callback_raises(self):
        self.fit(callbacks=self.on_second(lambda: 1 / 0))

    def case_last_callback_raises(self):
        self.fit(callbacks=self.on_second(lambda: 1 / 0, epoch=3))

    def case_interrupt(self):
        self.fit(epochs=10**9, callbacks=self.on_second(lambda: os.kill(os.getpid(), signal.SIGINT)))

    def case_checkpoint_fails(self):
        self.fit(checkpoint=self.folder / "missing" / "model")

    def case_callback_stops(self):
        return len(self.fit(epochs=9, callbacks=self.on_second(lambda: True)).loss)

    def case_other_start(self):
        model = network()
        model.fit(labelled(), optimizer=sn.SGD() if self.is_second else sn.Adam(), epochs=1 + self.is_second)
        self.fit(model, checkpoint=self.folder / f"checkpoint{self.comm.rank}")

    def case_callback_assigns(self):
        self.fit(callbacks=[] if self.is_second else [lambda model, history: model.params.update({"b1": 0.25})])

    def case_resume_early_stopping(self):
        """Only rank 0 has the checkpoint's state, and no call after the first names the optimizer."""
        path = self.folder / "interrupted"
        options = {"epochs": 200, "validation": self.cut(MISLABELLED), "patience": 4, "checkpoint": path}
        with suppress(ZeroDivisionError, sn.SymnetError):
            self.fit(optimizer=sn.Adam(0.05), callbacks=self.on_second(lambda: 1 / 0, epoch=3), **options)
        return len(self.fit(None if self.is_second else sn.load(path), **options).loss)

    def case_dropout(self):
        x, w = sn.Input("x", 64), sn.Param("w", 64, init=0)
        self.fit(sn.compile(sn.sum(w * sn.nn.dropout(x, 0.5))), {"x": np.ones((1, 64))}, optimizer=sn.SGD(1), epochs=1)

    def case_all_reduces(self):
        calls = []

        class Counting(type(self.comm)):
            def Allreduce(self, *args):
                calls.append(1)
                super().Allreduce(*args)

        counts = []
        for batch_size in (37, 1):
            network().fit(self.cut(labelled()), epochs=1, batch_size=batch_size, comm=Counting(self.comm))
            counts.append(len(calls))
            calls.clear()
        return counts

    def outcome(self, case):
        try:
            result = case()
        except BaseException as error:
            result = error
        return {"result": result, "params": dict(self.model.params), "epochs": self.model.counters.epochs}


if __name__ == "__main__":
    from mpi4py import MPI

    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank = Rank(MPI.COMM_WORLD, Path(sys.argv[1]))
    outcomes = {name: trained(name, rank.cut, comm=rank.comm) for name in MATCHES}
    for name in vars(Rank):
        if name.startswith("case_"):
            outcomes[name.removeprefix("case_")] = rank.outcome(getattr(rank, name))
    (rank.folder / f"rank{rank.comm.rank}").write_bytes(pickle.dumps(outcomes))
