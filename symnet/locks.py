"""Locks that a forked child process never inherits in the locked state."""

import os
import threading
from typing import Any

INTERN_LOCK = threading.RLock()  # Guards the tables of interned objects.
COMPILER_LOCK = threading.RLock()  # Held by each compiler pass that is slow or that shares a cache.


def acquire_around_fork(*locks: Any) -> None:
    """Make `os.fork` acquire reentrant `locks`, in order: another thread that held one would not exist in the child.

    The locks of a later call are acquired before those of an earlier one.
    """
    for lock in reversed(locks) if hasattr(os, "register_at_fork") else ():
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


acquire_around_fork(COMPILER_LOCK, INTERN_LOCK)
