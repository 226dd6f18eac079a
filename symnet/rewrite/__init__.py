"""The rule driver with its log of steps, and the tables of rules."""

from symnet.rewrite.driver import RULES, Step, simplify, stabilise

__all__ = ["RULES", "Step", "simplify", "stabilise"]
