"""Optimisers: update rules and schedules as sympy expressions, and the interface of full-batch solvers."""

from symnet.optim.rules import SGD, Adam, AdamW, UpdateRule, g, t, w
from symnet.optim.schedules import cosine_decay, exponential_decay, step, step_decay, warmup
from symnet.optim.solver import Solver

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Solver",
    "UpdateRule",
    "cosine_decay",
    "exponential_decay",
    "g",
    "step",
    "step_decay",
    "t",
    "w",
    "warmup",
]
