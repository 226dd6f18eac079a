"""The estimators' keyword-only settings, and the precision that `dtype="auto"` selects."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import sympy as sp
from sklearn.neural_network import MLPClassifier
from sklearn.utils._param_validation import StrOptions

from symnet.sklearn.networks import ACTIVATIONS

# float32 saves little time on so few rows. `check_estimator` compares weighted with repeated rows to 1e-7 on such data.
MAX_SMALL_DATA_ROWS = 64
MAX_FLOAT32_MAGNITUDE = 2.0**20  # Adam squares the gradient, so it holds the fourth power of the data's magnitude.
MIN_FLOAT32_RELATIVE_RANGE = 2.0**-10  # Leaves 14 of float32's 24 bits to resolve a column's variation.


@dataclass(kw_only=True, eq=False, repr=False)
class Settings:
    """The defaults are class attributes, so a pickle from a release with fewer settings gets the missing ones."""

    solver: str = "adam"
    alpha: float = 1e-4
    batch_size: Any = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 1e-3
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    dtype: str = "auto"

    _parameter_constraints: ClassVar[dict[str, Any]] = MLPClassifier._parameter_constraints | {
        "activation": [StrOptions(set(ACTIVATIONS)), callable, sp.Expr],
        "dtype": [StrOptions({"auto", "float32", "float64"})],
    }

    def _select_dtype(self, X: np.ndarray, y: np.ndarray, head: str, previous_dtype: str | None) -> str:
        """Return the precision of training. `previous_dtype` is that of the weights that training resumes from."""
        if self.dtype != "auto":
            return self.dtype
        if previous_dtype == "float64" or self.solver == "lbfgs" or needs_float64(X) or needs_float64(y):
            return "float64"
        if previous_dtype is not None or X.dtype == np.float32:
            return "float32"
        # Adam's squared gradient of exp(z) overflows float32 from z = 44, which unscaled features reach.
        return "float64" if len(X) <= MAX_SMALL_DATA_ROWS or head == "exp" else "float32"


def needs_float64(columns: np.ndarray) -> bool:
    """Whether training in float32 would overflow on these columns, or round away the variation of one."""
    if columns.dtype != np.float64:
        return False
    low, high = columns.min(axis=0), columns.max(axis=0)
    magnitude = np.maximum(-low, high)
    if np.any(magnitude > MAX_FLOAT32_MAGNITUDE):
        return True
    return bool(np.any((low < high) & (high - low < MIN_FLOAT32_RELATIVE_RANGE * magnitude)))
