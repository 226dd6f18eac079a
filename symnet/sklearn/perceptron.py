"""What the two estimators share: `fit`, `partial_fit`, and the fitted attributes."""

import math
import warnings
from copy import copy
from itertools import pairwise
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, _fit_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_array, check_random_state, check_scalar, column_or_1d
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

import symnet as sn
from symnet.model import Model
from symnet.sklearn.descent import Descent
from symnet.sklearn.lbfgs import run_lbfgs
from symnet.sklearn.networks import HEADS, Dataset, Structure, acquire_model, are_finite, assign_params
from symnet.sklearn.optimizers import Optimizer
from symnet.sklearn.settings import Settings

DESCENT_ATTRIBUTES = ("loss_", "loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_")
INPUT_FORMATS = {"accept_sparse": ["csr", "csc"], "dtype": [np.float64, np.float32], "order": "C"}


class NonFiniteWeightsError(sn.DivergedError, ValueError):
    """Training diverged. scikit-learn raises ValueError for that."""


class Perceptron(Settings, BaseEstimator):
    """A fitted estimator holds arrays only. It acquires a compiled model from a pool to train or to predict."""

    hidden_layer_sizes: Any
    activation: Any
    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    out_activation_: str
    t_: int
    _optimizer: Optimizer | None = None
    _no_improvement_count = 0

    @_fit_context(prefer_skip_nested_validation=True)
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from new random weights, or with `warm_start` from the fitted ones.

        `X` is a dense or sparse matrix with a row for each sample, `y` has the targets, and `sample_weight` has each
        sample's weight in the loss and in the validation score.
        """
        return self._fit(X, y, sample_weight, incremental=False)

    def to_model(self) -> Model:
        """Return a new `sn.Model` with the fitted weights and no penalty: for its formulas, or to export."""
        check_is_fitted(self, "coefs_")
        structure = self._get_structure()
        losses, z, network = structure.declare_network()
        output = HEADS[structure.head].activation(z)
        model = sn.compile(losses.sum(), output=output, params=network.params, dtype=structure.dtype)
        assign_params(model, self._get_fitted_params())
        return model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    # What the classifier and the regressor define

    def _encode_targets(self, y: Any, is_resuming: bool, classes: Any) -> tuple[np.ndarray, str, int]:
        """Return the targets as the loss takes them, the output activation, and the number of outputs."""
        raise NotImplementedError

    def _score_last_layer(self, z: np.ndarray, data: Dataset) -> float:
        raise NotImplementedError

    # Training

    def _check_stochastic_solver(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError('partial_fit requires solver="adam" or "sgd", got "lbfgs"')
        return True

    def _fit(self, X: Any, y: Any, sample_weight: Any, incremental: bool, classes: Any = None) -> Self:
        previous_attributes = dict(vars(self))
        try:
            warning = self._train(X, y, sample_weight, incremental, classes)
        except BaseException:  # Otherwise the previous weights would remain with the new classes.
            self.__dict__ = previous_attributes
            raise
        if warning is not None:
            warnings.warn(warning, stacklevel=4)
        return self

    def _train(self, X: Any, y: Any, sample_weight: Any, incremental: bool, classes: Any) -> Warning | None:
        """Set the fitted attributes. Return the warning to issue, which a filter may turn into an exception."""
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        is_resuming = (self.warm_start or incremental) and hasattr(self, "coefs_")
        data, structure = self._validate_training_data(X, y, sample_weight, is_resuming, classes)
        rng = check_random_state(self.random_state)
        if not is_resuming:
            self._initialize(structure, rng)
        self.out_activation_ = structure.head
        self.n_layers_ = len(structure.sizes)
        self.n_outputs_ = structure.sizes[-1]
        if self.solver == "lbfgs":
            return self._fit_lbfgs(structure, data)
        return self._fit_stochastic(structure, data, rng, incremental, is_resuming)

    def _validate_training_data(
        self, X: Any, y: Any, sample_weight: Any, is_resuming: bool, classes: Any
    ) -> tuple[Dataset, Structure]:
        hidden_sizes = np.ravel(self.hidden_layer_sizes).tolist()
        for size in hidden_sizes:
            check_scalar(size, "hidden_layer_sizes", Integral, min_val=1)
        X, y = validate_data(self, X, y, reset=not is_resuming, multi_output=True, **INPUT_FORMATS)
        X = convert_to_dense(X)
        y = convert_to_dense(y)
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        y, head, output_count = self._encode_targets(y, is_resuming, classes)
        weights = np.ones(len(X)) if sample_weight is None else _check_sample_weight(sample_weight, X, dtype=np.float64)

        sizes = (X.shape[1], *hidden_sizes, output_count)
        previous = self._get_structure() if is_resuming else None
        if previous is not None and previous.sizes != sizes:
            raise sn.ShapeError(
                f"cannot resume from weights for the layer sizes {previous.sizes}: "
                f"X, hidden_layer_sizes and y require {sizes}"
            )
        dtype = self._select_dtype(X, y, head, previous.dtype if previous else None)
        max_log_loss = -math.log(np.finfo(X.dtype).eps)
        if self.dtype == "float32" and X.dtype != dtype:  # Refuses a value beyond the range of float32.
            X = check_array(X, dtype=dtype, input_name="X")
        data = Dataset(X.astype(dtype, copy=False), y, weights, max_log_loss)
        return data, Structure(sizes, self.activation, head, dtype)

    def _initialize(self, structure: Structure, rng: np.random.RandomState) -> None:
        """Discard the previous fit, and draw Glorot's initial weights in scikit-learn's order."""
        for name in (*DESCENT_ATTRIBUTES, "_optimizer", "_no_improvement_count"):
            self.__dict__.pop(name, None)
        self.t_ = 0
        self.coefs_ = []
        self.intercepts_ = []
        for fan_in, fan_out in pairwise(structure.sizes):
            bound = math.sqrt((2 if self.activation == "logistic" else 6) / (fan_in + fan_out))
            self.coefs_.append(rng.uniform(-bound, bound, (fan_in, fan_out)).astype(structure.dtype))
            self.intercepts_.append(rng.uniform(-bound, bound, fan_out).astype(structure.dtype))

    def _fit_lbfgs(self, structure: Structure, data: Dataset) -> Warning | None:
        with acquire_model(structure) as (model, _):
            params, result = run_lbfgs(model, self._get_fitted_params(), data, self)
        self._set_fitted_params(params)
        self.n_iter_ = min(result.nit, self.max_iter)
        self.loss_ = result.fun
        if result.success:
            return None
        return ConvergenceWarning(
            f"lbfgs failed to converge after {self.n_iter_} iteration(s) with max_iter={self.max_iter} and "
            f"max_fun={self.max_fun}: {result.message}"
        )

    def _fit_stochastic(
        self, structure: Structure, data: Dataset, rng: np.random.RandomState, incremental: bool, is_resuming: bool
    ) -> Warning | None:
        validation = None
        if self.early_stopping:
            data, validation = split_validation(data, self.validation_fraction, structure, rng)
        if self.batch_size != "auto" and self.batch_size > len(data.x):
            message = f"batch_size={self.batch_size} exceeds the number of training samples, and is clipped to it"
            warnings.warn(message, stacklevel=6)
        params = self._get_fitted_params()
        descent = Descent(
            settings=self,
            optimizer=copy(self._optimizer) if incremental and self._optimizer else self._create_optimizer(),
            params=params,
            validation=validation,
            score_last_layer=self._score_last_layer,
            sample_count=self.t_,
            no_improvement_count=self._no_improvement_count,
            best_score=self._get_best_score(),
            best_params=params if validation and not is_resuming else None,
        )
        warning: Warning | None = None
        try:
            converged = descent.run(structure, data, 1 if incremental else int(self.max_iter), rng)
            if not converged and not incremental:
                warning = ConvergenceWarning(
                    f"Stochastic Optimizer: Maximum iterations ({self.max_iter}) reached before convergence"
                )
        except KeyboardInterrupt:
            warning = UserWarning("Training interrupted by user.")
        self._record_descent(descent)
        return warning

    def _create_optimizer(self) -> Optimizer:
        sgd_rule = "plain" if not self.momentum else "nesterov" if self.nesterovs_momentum else "momentum"
        return Optimizer(
            rule="adam" if self.solver == "adam" else sgd_rule,
            schedule="constant" if self.solver == "adam" else self.learning_rate,
            initial_rate=float(self.learning_rate_init),
            power_t=float(self.power_t),
            momentum=float(self.momentum),
            beta_1=float(self.beta_1),
            beta_2=float(self.beta_2),
            epsilon=float(self.epsilon),
            rate=float(self.learning_rate_init),
        )

    def _get_best_score(self) -> float:
        """Return the validation score, or the negated loss, that the next epoch must improve on."""
        best = getattr(self, "best_validation_score_" if self.early_stopping else "best_loss_", None)
        if best is None:
            return -math.inf
        return best if self.early_stopping else -best

    def _record_descent(self, descent: Descent) -> None:
        self._set_fitted_params(descent.best_params or descent.params)
        self._optimizer = descent.optimizer
        self._no_improvement_count = descent.no_improvement_count
        self.n_iter_ = len(descent.losses)
        self.t_ = descent.sample_count
        self.best_loss_ = None if self.early_stopping else -descent.best_score
        self.best_validation_score_ = descent.best_score if self.early_stopping else None
        previous_scores = getattr(self, "validation_scores_", None) or []
        self.validation_scores_ = previous_scores + descent.validation_scores if self.early_stopping else None
        # In place, since a copy in each `partial_fit` would take quadratic time.
        self.__dict__.setdefault("loss_curve_", []).extend(descent.losses)
        if descent.losses:
            self.loss_ = descent.losses[-1]

    # The fitted weights

    def _get_structure(self) -> Structure:
        sizes = (len(self.coefs_[0]), *map(len, self.intercepts_))
        dtype = "float32" if self.coefs_[0].dtype == np.float32 else "float64"
        return Structure(sizes, self.activation, self.out_activation_, dtype)

    def _get_fitted_params(self) -> list[np.ndarray]:
        return [value for weights, biases in zip(self.coefs_, self.intercepts_) for value in (weights.T, biases)]

    def _set_fitted_params(self, params: list[np.ndarray]) -> None:
        if not are_finite(params):
            raise NonFiniteWeightsError(
                f"Solver produced non-finite parameter weights with solver={self.solver!r} in {params[0].dtype}: "
                "scale X and y, or reduce learning_rate_init"
            )
        self.coefs_ = [weights.T for weights in params[::2]]
        self.intercepts_ = params[1::2]

    def _compute_last_layer(self, X: Any) -> np.ndarray:
        """Return z: in float32 if the weights and X both are, and otherwise in float64."""
        check_is_fitted(self, "coefs_")
        X = convert_to_dense(validate_data(self, X, reset=False, **INPUT_FORMATS))
        structure = self._get_structure()
        with acquire_model(structure._replace(dtype=np.result_type(X, structure.dtype).name)) as (model, _):
            assign_params(model, self._get_fitted_params())
            return model.predict({"x": X})


def convert_to_dense(matrix: Any) -> np.ndarray:
    return matrix.toarray(order="C") if issparse(matrix) else matrix


def split_validation(
    data: Dataset, fraction: float, structure: Structure, rng: np.random.RandomState
) -> tuple[Dataset, Dataset]:
    """Return the training set and the validation set. scikit-learn stratifies binary classification only."""
    is_binary = structure.head == "logistic" and structure.sizes[-1] == 1
    strata = data.y.ravel() if is_binary else None
    training, validation = train_test_split(
        np.arange(len(data.x)), test_size=fraction, random_state=rng, stratify=strata
    )
    if len(validation) < 2:
        raise sn.DataError(
            f"The validation set is too small: validation_fraction={fraction} of {len(data.x)} samples "
            "leaves fewer than 2"
        )
    return data.select_rows(training), data.select_rows(validation)
