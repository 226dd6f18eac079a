"""Multi-layer perceptrons as scikit-learn estimators, with the settings of MLPClassifier and MLPRegressor."""

from symnet.extras import require

require("sklearn", "sklearn")

from symnet.sklearn.estimators import SymnetClassifier, SymnetRegressor  # noqa: E402

__all__ = ["SymnetClassifier", "SymnetRegressor"]
