"""Derivatives as graphs: one table of rules, a forward and a reverse sweep over it, and loops."""

from symnet.autodiff.flow import Flow
from symnet.autodiff.linear import pull, push
from symnet.autodiff.passes import compute_rerolled_gradients, gradients, prepare
from symnet.autodiff.rules import linearise
from symnet.autodiff.sweep import forward, reverse

__all__ = [
    "Flow",
    "compute_rerolled_gradients",
    "forward",
    "gradients",
    "linearise",
    "prepare",
    "pull",
    "push",
    "reverse",
]
