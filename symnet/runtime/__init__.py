"""The kernel cache, the threads, and the memory that kernels run on."""

from symnet.runtime.launch import Feed
from symnet.runtime.memory import Memory, storage_type
from symnet.runtime.program import Program, Trainer

__all__ = ["Feed", "Memory", "Program", "Trainer", "storage_type"]
