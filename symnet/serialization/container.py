"""The file itself: safetensors, with one JSON document in its metadata and a checksum as its last tensor."""

import hashlib
import json
import operator
import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from symnet.errors import FormatError
from symnet.model.checkpoint import REPLACE_TIMEOUT_SECONDS, FileInUseError
from symnet.serialization.fields import require
from symnet.serialization.migrations import upgrade_document

VERSION = 2
KEY = "symnet"
CHECKSUM = "sha256"  # safetensors orders by width and then by name, which puts these bytes at the very end.
CHECKSUM_BYTES = 32
LONGEST_HEADER = 100_000_000  # safetensors' own limit.
REPLACE_RETRY_SECONDS = 0.01

type Tensors = dict[str, np.ndarray]


def as_json(document: dict[str, Any]) -> str:
    return json.dumps(document, separators=(",", ":"), allow_nan=False, default=operator.index)  # NumPy's integers.


def pack(document: dict[str, Any], tensors: Tensors) -> tuple[memoryview, bytes]:
    """The file in two parts: all but its checksum, and the checksum."""
    text = as_json({"version": VERSION, **document})
    blank = {CHECKSUM: np.zeros(CHECKSUM_BYTES, np.uint8)}
    body = memoryview(safetensors.numpy.save(tensors | blank, {KEY: text}))[:-CHECKSUM_BYTES]
    return body, hashlib.sha256(body).digest()


def unpack(file: BinaryIO) -> tuple[dict[str, Any], Tensors]:
    """Return the file's document, in the current version of the format, and its tensors."""
    document = _document(file)
    version = document.pop("version", None)
    require(type(version) is int and version >= 1, "it states no format version")
    require(
        version <= VERSION, f"it has format version {version}, and this symnet reads up to {VERSION}: upgrade symnet"
    )
    file.seek(0)
    content = file.read()
    is_intact = hashlib.sha256(memoryview(content)[:-CHECKSUM_BYTES]).digest() == content[-CHECKSUM_BYTES:]
    require(is_intact, "its checksum is wrong, so it has been truncated or altered")
    try:
        tensors = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:  # KeyError: a type that NumPy lacks.
        raise FormatError(f"its tensors cannot be read ({error})") from None
    require(tensors.pop(CHECKSUM, None) is not None, "its checksum is not among its tensors")
    return upgrade_document(document, version), tensors


def _document(file: BinaryIO) -> dict[str, Any]:
    """Only the header is read, so a large foreign file is refused at once."""
    length = int.from_bytes(file.read(8), "little")
    require(0 < length <= LONGEST_HEADER, "it is not a safetensors file")
    header = _parsed(file.read(length), "it is truncated, damaged or not a safetensors file")
    metadata = header.get("__metadata__")
    text = metadata.get(KEY) if isinstance(metadata, dict) else None
    require(isinstance(text, str), "it is a safetensors file, but holds no symnet model")
    return _parsed(text, "its description of the model is damaged")


def _parsed(text: Any, problem: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError, RecursionError:
        value = None
    require(isinstance(value, dict), problem)
    return value


def write_atomically(path: Path, *parts: memoryview | bytes, timeout: float = REPLACE_TIMEOUT_SECONDS) -> None:
    """Whatever happens, `path` holds either what it held before or all of `parts`.

    `timeout` is how many seconds to wait for a file that is in use.
    """
    path = Path(os.path.realpath(path))  # Write through a link, as `open` would.
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    temporary = path.with_name(f".symnet-{secrets.token_hex(8)}.tmp")
    file = open(temporary, "xb")  # noqa: SIM115
    try:
        with file:
            if path.exists():
                shutil.copymode(path, temporary)
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        _replace_file(temporary, path, timeout)
    finally:
        temporary.unlink(missing_ok=True)
    with suppress(OSError):  # This makes the new name durable sooner, but Windows and some file systems refuse it.
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _replace_file(source: Path, destination: Path, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            os.replace(source, destination)
            return
        except PermissionError as error:
            if time.monotonic() >= deadline:
                reason = f"the file cannot be replaced, and may be open in another program ({error.strerror or error})"
                raise FileInUseError(error.errno, reason) from None
            time.sleep(REPLACE_RETRY_SECONDS)
