"""Composite ops. Each file has an op, its decomposition, any rules of its own, and its public function."""

from symnet.composites.cumsum import cumsum

__all__ = ["cumsum"]
