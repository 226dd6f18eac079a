"""`compile` and the Model: data, training and debugging."""

from symnet.model.history import History
from symnet.model.model import Model, compile

__all__ = ["History", "Model", "compile"]
