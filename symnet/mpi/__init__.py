"""Data-parallel `fit` over MPI: each rank holds a shard of the rows, and the ranks make one all-reduce a step."""

from symnet.mpi.training import fit

__all__ = ["fit"]
