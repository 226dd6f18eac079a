"""A model's whole state as a document and tensors, and back: its declaration and its training state."""

import io
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary

from symnet.errors import DiskError, FormatError, MissingFileError, SymnetError
from symnet.model import Model
from symnet.model.checkpoint import FileInUseError
from symnet.model.declaration import Declaration, declare
from symnet.serialization.container import Tensors, as_json, pack, unpack, write_atomically
from symnet.serialization.fields import fields, items, one_of, require, typed
from symnet.serialization.formulas import FormulaReader
from symnet.serialization.reader import MALFORMED, GraphReader
from symnet.serialization.training import read_training_state, write_training_state
from symnet.serialization.writer import GraphWriter

DECLARATION = ("dtype", "dtype_explicit", "seed", "symbols", "loops", "nodes", "terms", "outputs", "layout", "params")

_descriptions: WeakKeyDictionary[Declaration, tuple[dict[str, Any], Tensors]] = WeakKeyDictionary()


def save(model: Model, path: str | os.PathLike, timeout: float) -> None:
    """Write `model` to `path`, waiting up to `timeout` seconds for a file that is in use."""
    with on_disk("save to", path) as destination:
        write_atomically(destination, *_packed(model), timeout=timeout)


def load(path: str | os.PathLike) -> Model:
    """Read the model that `Model.save` wrote to `path`. The file is checked in full, and nothing in it is run."""
    with on_disk("load", path) as source:
        return _read(open(source, "rb"), repr(str(source)))  # noqa: SIM115


def to_bytes(model: Model) -> bytes:
    return b"".join(_packed(model))


def from_bytes(content: bytes) -> Model:
    return _read(io.BytesIO(content), "the model")


@contextmanager
def on_disk(action: str, path: Any) -> Iterator[Path]:
    if not isinstance(path, str | os.PathLike):
        raise SymnetError(f"cannot {action} a {type(path).__name__}: give the path of a file")
    try:
        yield Path(path)
    except OSError as error:
        kind = {FileNotFoundError: MissingFileError, FileInUseError: FileInUseError}.get(type(error), DiskError)
        failure = kind(f"cannot {action} {str(path)!r}: {error.strerror or error}")
        failure.errno = error.errno
        raise failure from None


# Writing


def _packed(model: Model) -> tuple[memoryview, bytes]:
    snapshot = model.training_state.read_snapshot()
    declared = snapshot.declaration
    if declared not in _descriptions:
        _descriptions[declared] = _readable(*_described(declared))
    description, arrays = _descriptions[declared]
    training, tensors = write_training_state(snapshot)
    return pack({"model": description, "training": training}, arrays | tensors)


def _described(declared: Declaration) -> tuple[dict[str, Any], Tensors]:
    graph = GraphWriter([*declared.params, *declared.roots])
    numbers, key = graph.numbers, graph.formulas.key
    params = []
    for param in declared.params:
        bounds = declared.float64_bounds.get(param, (-math.inf, math.inf))
        params.append([numbers[param], *(end if math.isfinite(end) else None for end in bounds)])
    description = {
        "dtype": declared.dtype,
        "dtype_explicit": declared.is_dtype_explicit,
        "seed": declared.seed,
        "symbols": graph.formulas.symbols,
        "loops": graph.loops,
        "nodes": graph.nodes,
        "terms": [[key(name), numbers[term]] for name, term in declared.terms.items()],
        "outputs": [numbers[output] for output in declared.outputs],
        "layout": key(declared.layout),
        "params": params,
    }
    return description, graph.arrays


def _readable(description: dict[str, Any], arrays: Tensors) -> tuple[dict[str, Any], Tensors]:
    """A graph past the reader's limits is refused now, while the user still has the model."""
    try:
        _declaration(json.loads(as_json(description)), dict(arrays))
    except MALFORMED as error:
        raise SymnetError(f"this model cannot be stored, because it could not be loaded again: {error}") from None
    return description, arrays


# Reading


def _read(file: BinaryIO, what: str) -> Model:
    try:
        with file:  # It is closed before the model is built, since Windows cannot replace an open file.
            document, tensors = unpack(file)
        description, training = fields(document, "model", "training")
        model = read_training_state(training, tensors, _declaration(description, tensors))
        require(not tensors, "it has tensors that the model does not use")
    except MALFORMED as error:
        raise FormatError(f"cannot load {what}: {error}") from None
    return model


def _declaration(description: Any, tensors: Tensors) -> Declaration:
    """It passes through the same checks as what a user gives to `compile`."""
    dtype, is_explicit, seed, symbols, loops, nodes, terms, outputs, layout, params = fields(description, *DECLARATION)
    formulas = FormulaReader(symbols)
    graph = GraphReader(formulas, tensors, loops, nodes)

    loss = {formulas.key(name): graph.root(number) for name, number in (items(t, 2) for t in typed(terms, list))}
    output: Any = tuple(map(graph.root, typed(outputs, list)))
    if isinstance(layout, list):
        output = dict(zip(formulas.key(layout), output, strict=True))
    elif one_of(layout, ("array", "tuple")) == "array":
        output = output[0] if output else None
    bounds = {}
    for number, *ends in (items(param, 3) for param in typed(params, list)):
        bounds[graph.root(number)] = [end if end is None else typed(end, float) for end in ends]

    declared, _ = declare(loss, output, list(bounds), bounds, one_of(dtype, ("float32", "float64")), typed(seed, int))
    counts = (len(declared.terms), len(declared.outputs), len(declared.params))
    require(counts == (len(terms), len(outputs), len(params)), "its terms, outputs or parameters are listed wrongly")
    return replace(declared, is_dtype_explicit=typed(is_explicit, bool))
