"""The classifier and the regressor: how each encodes its targets, and reads the last layer."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin, RegressorMixin, _fit_context
from sklearn.metrics import r2_score
from sklearn.utils import check_array, column_or_1d
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, is_multilabel, unique_labels

import symnet as sn
from symnet.sklearn.networks import Dataset
from symnet.sklearn.perceptron import Perceptron

REGRESSION_HEADS = {"squared_error": "identity", "poisson": "exp"}


@dataclass(eq=False, repr=False)
class SymnetClassifier(ClassifierMixin, Perceptron):
    """As `MLPClassifier`, with all its settings, for two classes, many, or several labels at once.

    `activation` may also be "gelu", a function such as `sp.tanh`, or a sympy expression in one symbol. `dtype` is the
    precision of training: "float32", "float64", or "auto" for float32 unless the data or the solver needs float64.
    """

    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"
    loss: ClassVar[str] = "log_loss"

    @available_if(Perceptron._check_stochastic_solver)
    @_fit_context(prefer_skip_nested_validation=True)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch, resuming from the weights and the optimizer's state of the previous call.

        `X`, `y` and `sample_weight` are as for `fit`. `classes` lists the labels of all calls, and is required in the
        first.
        """
        if classes is None and not hasattr(self, "coefs_"):
            raise sn.DataError("classes must be passed on the first call to partial_fit")
        if classes is not None:
            classes = unique_labels(classes)
        return self._fit(X, y, sample_weight, incremental=True, classes=classes)

    def predict(self, X: Any) -> np.ndarray:
        """Return the class of each row of `X`, or for several labels a row of 0s and 1s."""
        encoded = self._decide(self._compute_last_layer(X))
        return encoded if self._is_multilabel else self.classes_[encoded.ravel()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each class or label, for each row of `X`."""
        z = self._compute_logits(X)
        return expit(z) if self._is_multilabel else softmax(z, axis=1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba(X)`, without underflow."""
        z = self._compute_logits(X)
        return log_expit(z) if self._is_multilabel else log_softmax(z, axis=1)

    def _compute_logits(self, X: Any) -> np.ndarray:
        """Return one logit for each class. Two classes have one output, which is the second's logit."""
        z = self._compute_last_layer(X)
        is_binary = self.out_activation_ == "logistic" and not self._is_multilabel
        return np.hstack([np.zeros_like(z), z]) if is_binary else z

    def _decide(self, z: np.ndarray) -> np.ndarray:
        """Return the predictions in the encoding of `_encode_targets`."""
        if self.out_activation_ == "softmax":
            return z.argmax(axis=1)
        return ((z > 0) & (len(self.classes_) > 1)).astype(int)

    def _encode_targets(self, y: Any, is_resuming: bool, classes: Any) -> tuple[np.ndarray, str, int]:
        multilabel = y.ndim == 2 and is_multilabel(y)
        if y.ndim == 2 and not multilabel:
            y = column_or_1d(y)
        if not (is_resuming and y.dtype.kind in "biuU"):  # Slow for `partial_fit`, and `classes_` is checked below.
            check_classification_targets(y)
        if y.dtype == object:  # Strings, after that check. scikit-learn's `classes_` has a string dtype.
            y = y.astype(str)
        labels = np.arange(y.shape[1]) if multilabel else np.unique(y)
        if is_resuming:
            self._check_resumed_classes(labels, multilabel, classes)
        else:
            self.classes_ = labels if classes is None else classes
            self._is_multilabel = multilabel
        if unknown := set(labels.tolist()).difference(self.classes_.tolist()):
            raise sn.DataError(f"y has classes not in classes_: {sorted(unknown)}, while classes_ is {self.classes_}")
        if multilabel:
            return y > 0, "logistic", y.shape[1]
        indices = np.searchsorted(self.classes_, y)
        if len(self.classes_) > 2:
            return indices, "softmax", len(self.classes_)
        return indices[:, None], "logistic", 1

    def _check_resumed_classes(self, labels: np.ndarray, multilabel: bool, classes: Any) -> None:
        if classes is not None and not np.array_equal(classes, self.classes_):
            raise sn.DataError(f"classes={classes} is not the same as on the previous call: {self.classes_}")
        if self.warm_start and not np.array_equal(labels, self.classes_):
            raise sn.DataError(f"warm_start requires the previous classes {self.classes_}, but y has {labels}")
        if multilabel != self._is_multilabel:
            raise sn.DataError("y must be multilabel if and only if it was in the previous call")

    def _score_last_layer(self, z: np.ndarray, data: Dataset) -> float:
        is_correct = (self._decide(z) == data.y).reshape(len(z), -1).all(axis=1)
        return float(np.average(is_correct, weights=data.sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@dataclass(eq=False, repr=False)
class SymnetRegressor(RegressorMixin, Perceptron):
    """As `MLPRegressor`, with all its settings, for one target or several.

    `activation` and `dtype` are as for `SymnetClassifier`.
    """

    loss: str = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"

    _parameter_constraints = Perceptron._parameter_constraints | {"loss": [StrOptions(set(REGRESSION_HEADS))]}

    @available_if(Perceptron._check_stochastic_solver)
    @_fit_context(prefer_skip_nested_validation=True)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch, resuming from the weights and the optimizer's state of the previous call.

        `X`, `y` and `sample_weight` are as for `fit`.
        """
        return self._fit(X, y, sample_weight, incremental=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return the targets predicted for each row of `X`."""
        predictions = self._activate_output(self._compute_last_layer(X))
        return predictions.ravel() if predictions.shape[1] == 1 else predictions

    def _activate_output(self, z: np.ndarray) -> np.ndarray:
        return np.exp(z) if self.out_activation_ == "exp" else z

    def _encode_targets(self, y: Any, is_resuming: bool, classes: Any) -> tuple[np.ndarray, str, int]:
        if y.dtype.kind in "biu":
            y = y.astype(np.float64)
        elif y.dtype.kind != "f":
            y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        if self.loss == "poisson" and y.min() < 0:
            raise sn.DataError(f'loss="poisson" requires y >= 0, got {y.min()}')
        y = y.reshape(len(y), -1)
        return y, REGRESSION_HEADS[self.loss], y.shape[1]

    def _score_last_layer(self, z: np.ndarray, data: Dataset) -> float:
        predictions = self._activate_output(z.astype(np.float64))
        if not np.isfinite(predictions).all():
            return math.nan
        return r2_score(data.y, predictions, sample_weight=data.sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
