"""Compile a generated module, or load it from the kernel cache.

Each file is written once, whole, under a hash of all that its code depends on, so processes need no lock. It begins
with a checksum of the rest. Whatever goes wrong with the cache, the module is simply compiled.
"""

import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

import llvmlite
import numba
import platformdirs

from symnet import codegen
from symnet.codegen.pipeline import EntryPoint, ObjectCode, compile_module, load_object_code, machine
from symnet.ir.functions import standard
from symnet.locks import COMPILER_LOCK

LARGEST_CACHE = 256 * 2**20  # Bytes. The files that were used longest ago make room.
CHECKSUM = hashlib.sha256().digest_size

_loaded: WeakValueDictionary[str, EntryPoint] = WeakValueDictionary()  # Code is freed with the last model that uses it.


def load(source: str) -> EntryPoint:
    """The module's `run`."""
    with COMPILER_LOCK:
        name = "symnet_" + hashlib.sha256((_environment() + source).encode()).hexdigest()[:32]
        entry_point = _loaded.get(name)
        if entry_point is None:
            entry_point = _loaded[name] = load_object_code(_read(name) or _stored(name, compile_module(source)))
        return entry_point


def compile_afresh(source: str) -> EntryPoint:
    """As `load`, but it neither reads nor writes any cache: for timing a cold start."""
    with COMPILER_LOCK:
        return load_object_code(compile_module(source))


@cache
def _environment() -> str:
    """The CPU, the versions, and the code that turns source into instructions."""
    files = [*sorted(Path(codegen.__file__).parent.rglob("*.py")), Path(standard.__file__)]
    code = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return repr((machine(), sys.version, numba.__version__, llvmlite.__version__, code))


def _stored(name: str, compiled: ObjectCode) -> ObjectCode:
    with suppress(OSError):
        _write(name, b"\0".join(compiled))
    return compiled


def _folder() -> Path:
    """The files hold machine code, so a folder that anyone else can write to is not used."""
    folder = Path(os.environ.get("SYMNET_CACHE_DIR") or platformdirs.user_cache_dir("symnet")) / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"others can write to {folder}")
    return folder


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _read(name: str) -> ObjectCode | None:
    try:
        content = (path := _folder() / name).read_bytes()
    except OSError:
        return None
    if content[:CHECKSUM] != _checksum(name, content[CHECKSUM:]):
        return None
    with suppress(OSError):
        path.touch()
    return ObjectCode(*content[CHECKSUM:].split(b"\0", 2))


def _write(name: str, payload: bytes) -> None:
    folder = _folder()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (draft := Path(scratch, name)).write_bytes(_checksum(name, payload) + payload)
        draft.replace(folder / name)
    room = LARGEST_CACHE
    for status, path in sorted(((p.stat(), p) for p in folder.glob("symnet_*")), key=lambda pair: -pair[0].st_mtime):
        if (room := room - status.st_size) < 0:
            path.unlink()
