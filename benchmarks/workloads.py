"""The twelve workloads. A step gathers shuffled rows (unless it takes them all), then: forward, backward, Adam."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from benchmarks.networks import GCN, LSTM, MLP, PINN, Arrays, Attention, Formula, LeNet, Network

LEARNING_RATE = 1e-3
LEAST_LAP = 16  # Steps.


@dataclass(frozen=True)
class Workload:
    """Timed in laps. A lap is an epoch, or several where epochs are so short that JAX would suffer from its calls."""

    network: Network
    batch: int
    steps: int  # In an epoch.
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.network}; " + (f"batch {self.batch:,}" if self.batch > 1 or self.steps > 1 else "full batch")

    @property
    def rows(self) -> int:
        return self.batch * self.steps

    @property
    def lap_epochs(self) -> int:
        return ceil(LEAST_LAP / self.steps)

    @property
    def lap_steps(self) -> int:
        return self.lap_epochs * self.steps

    @property
    def flops(self) -> int:
        """Of a step's contractions. Each has two more in the backward pass, or one if it reads the data."""
        first, rest = self.network.products()
        return 2 * self.batch * (2 * first + 3 * rest)

    def data(self) -> Arrays:
        arrays = self.network.data(np.random.default_rng(0), self.rows)
        return {name: a.astype(self.dtype, copy=False) if a.dtype.kind == "f" else a for name, a in arrays.items()}

    def values(self) -> list[np.ndarray]:
        return [np.asarray(value, self.dtype) for value in self.network.values(np.random.default_rng(1))]

    def lap_order(self, rng: np.random.Generator | None) -> np.ndarray:
        """For the peers: the rows that each step of a lap takes. With no generator, they are not shuffled."""
        epochs = [rng.permutation(self.rows) if rng else np.arange(self.rows) for _ in range(self.lap_epochs)]
        return np.concatenate(epochs, dtype=np.int32).reshape(-1, self.batch)


WORKLOADS = {
    "tiny": Workload(MLP((2, 16, 16, 1), "tanh"), batch=32, steps=512),
    "digits": Workload(MLP((64, 64, 10), "relu"), batch=32, steps=256),
    "tabular": Workload(MLP((32, 128, 128, 1), "gelu"), batch=256, steps=64),
    "deep": Workload(MLP((64, *[64] * 16, 10), "tanh"), batch=64, steps=64),
    "mnist": Workload(MLP((784, 256, 128, 10), "relu"), batch=128, steps=64),
    "wide": Workload(MLP((1024, 1024, 1024, 10), "relu"), batch=512, steps=16),
    "lstm": Workload(LSTM(steps=50, features=32, units=64, classes=10), batch=32, steps=32),
    "pinn": Workload(PINN((32, 32, 32)), batch=256, steps=64),
    "attention": Workload(Attention(tokens=32, width=64, heads=4, hidden=128, classes=10), batch=32, steps=32),
    "lenet": Workload(LeNet(side=28, kernel=5, channels=(1, 6, 16), dense=(120, 84, 10)), batch=64, steps=16),
    "gcn": Workload(GCN(nodes=2708, edges=13264, sizes=(1433, 16, 7)), batch=1, steps=1),
    "formula": Workload(Formula(peaks=2), batch=100_000, steps=1),
}
