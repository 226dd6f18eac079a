"""A model's output as an ONNX model: its inputs and outputs, its sizes, and its source of noise."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import sympy as sp

from symnet.errors import SymnetError
from symnet.export.batching import ROW, ROWS, Batched, with_row_noise
from symnet.export.protos import Protos, Value, onnx
from symnet.export.writer import Writer
from symnet.ir import Node, Shape, build, find_nodes, ops, topological_sort, transform
from symnet.ir.bounds import guard_short_axes
from symnet.ir.shapes import count_elements, find_symbols, normalize_size
from symnet.lower.expand import Expander
from symnet.model.declaration import Declaration, size_symbols
from symnet.serialization.container import write_atomically
from symnet.serialization.model import on_disk
from symnet.transforms.hoisting import hoist
from symnet.transforms.overflow import guard_overflow

if TYPE_CHECKING:
    from symnet.model import Model

OPSET, IR_VERSION = 18, 8
LARGEST_BYTES = 2**31 - 2**24  # What one protobuf message holds, less room for the nodes.


def export(model: Model, path: str | os.PathLike, batch: bool, key: str | None) -> None:
    """`Model.export_onnx` explains the arguments."""
    with on_disk("export to", path) as place:
        write_atomically(place, _model_proto(model, batch, key).SerializeToString())


def _model_proto(model: Model, batch: bool, key: str | None) -> Any:
    declaration = model.declaration
    if not declaration.outputs:
        raise SymnetError("this model has no output to export: compile it with output=...")
    inputs = find_nodes(declaration.outputs, ops.Input)
    rowed = [leaf for leaf in inputs if batch and not leaf.op.shared]
    roots, twins = _graphs(model, rowed)
    roots = guard_overflow(roots, Writer.integer_bits)
    held = find_nodes(roots, ops.Param, ops.ConstArray)
    if sum(count_elements(node.shape) for node in held) * (4 if model.dtype == "float32" else 8) > LARGEST_BYTES:
        raise SymnetError("the parameters take more than the 2 GB that one ONNX file can hold")

    symbols = size_symbols(topological_sort(declaration.outputs))
    taken = [*(leaf.op.name for leaf in inputs), *(symbol.name for symbol in symbols)]
    if key is not None and (not isinstance(key, str) or not key or key in taken):
        raise SymnetError(f"key must be a name that no input or size has, not {key!r}")
    names = _output_names(declaration, [*taken, key])
    protos = Protos(model.dtype, [*taken, *names, key or ""])
    writer, rows_name = Writer(protos), _unlike("batch", taken)

    def info(value: Value, shape: Shape) -> Any:
        return protos.info(value, [n if isinstance(n, int) else rows_name if n is ROWS else str(n) for n in shape])

    known = {twins.get(leaf, leaf): Value(leaf.op.name, leaf.kind) for leaf in inputs}
    arguments = [info(value, leaf.shape) for leaf, value in known.items()]
    arguments += [info(value, ()) for value in _bind_sizes(protos, known, symbols)]
    if key is not None:
        arguments.append(info(Value(key, "int"), ()))
    if find_nodes(roots, ops.RuntimeScalar):
        known[ops.PRNG_KEY] = _drawn_key(protos) if key is None else Value(key, "int")
        if rowed:
            known[twins[ROW]] = writer.visit_iota(build.iota(ROWS))
    values = model.params.copy()  # All from one step, even if another thread is training.
    known |= {node: protos.constant(values[node], "real") for node in held if isinstance(node.op, ops.Param)}

    results = []
    for name, root, declared, value in zip(names, roots, declaration.outputs, writer.run(roots, known)):
        protos.add("Identity", [protos.cast(value, declared.kind)], [Value(name, declared.kind)])
        results.append(info(Value(name, declared.kind), root.shape))
    graph = protos.main_graph(arguments, results)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="symnet")


class _Expander(Expander):
    """Spells definitions and softmaxes out as for the kernels, which alone assemble places and scatters."""

    def expand(self, node: Node) -> Node:
        return node if isinstance(node.op, ops.ViewTranspose | ops.Scatter) else super().expand(node)


def _graphs(model: Model, rowed: Sequence[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """The outputs as they are exported, and the twin of each input that gains a batch axis."""
    outputs = model.declaration.outputs
    roots = transform(guard_short_axes(model.compiler.prepared(outputs, False)), _Expander().expand)
    if not rowed:
        return hoist(roots), {}
    has_rows = [not set(rowed).isdisjoint(topological_sort([output])) for output in outputs]
    noisy = with_row_noise(roots)
    batched = Batched([pair[rows] for *pair, rows in zip(roots, noisy, has_rows)], [*rowed, ROW])
    twins = [batched.rows(root) if rows else batched.twins[root] for root, rows in zip(batched.roots, has_rows)]
    return twins, batched.inputs


def _bind_sizes(protos: Protos, inputs: dict[Node, Value], symbols: Sequence[sp.Symbol]) -> list[Value]:
    """Read each size from an axis that is linear in it. Those that no axis tells become inputs, which it returns."""
    axes = [(size, x, k) for leaf, x in inputs.items() for k, size in enumerate(leaf.shape) if find_symbols([size])]
    axes.sort(key=lambda axis: (len(axis[0].free_symbols), not axis[0].is_Symbol))
    told = {size for size, _, _ in axes if size.is_Symbol}
    given = [symbol for symbol in symbols if symbol not in told]
    solved = {}
    for size, x, k in axes:
        unknown = [symbol for symbol in find_symbols([size]) if symbol not in protos.sizes]
        if len(unknown) != 1:
            continue
        offset, term = size.as_independent(unknown[0], as_Add=True)
        slope = normalize_size(term / unknown[0])
        if unknown[0] not in find_symbols([slope]):
            extent = sp.Dummy(integer=True)
            protos.sizes[extent] = protos.op("Squeeze", protos.op("Shape", x, kind="int", start=k, end=k + 1))
            protos.sizes[unknown[0]] = solved[unknown[0]] = protos.size((extent - offset) / slope)
    scalars = {symbol: Value(symbol.name, "int") for symbol in given if symbol not in solved}
    protos.sizes.update(scalars)
    return list(scalars.values())


def _drawn_key(protos: Protos) -> Value:
    """Fresh for each run. Two draws, because a runtime's generator may give only 24 bits."""
    draws = protos.op("RandomUniform", kind="real", shape=[2], high=2.0**15, dtype=protos.element("real"))
    parts = protos.op("Mul", protos.cast(draws, "int"), protos.constant([2**15, 1]))
    return protos.op("ReduceSum", parts, keepdims=0)


def _output_names(declaration: Declaration, taken: list[Any]) -> list[str]:
    layout = declaration.layout
    numbered = [f"output_{k}" for k in range(len(declaration.outputs))]
    names: list[str] = []
    for name in ["output"] if layout == "array" else numbered if layout == "tuple" else map(str, layout):
        names.append(_unlike(name, ["", *taken, *names]))
    return names


def _unlike(name: str, taken: Sequence[Any]) -> str:
    while name in taken:
        name += "_"
    return name
