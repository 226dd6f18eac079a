"""Following a value that is not finite back to the formula that made it, with the plain evaluator."""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from symnet.errors import IndexRangeError
from symnet.ir import Loop, Node, build, fn, ops, topological_sort
from symnet.ir.debug_info import SourceLocation
from symnet.ir.interpreter import Interpreter, get_loop_parts
from symnet.ir.shapes import resolve_size
from symnet.model.compiled_loop import CompiledLoop
from symnet.printing import describe

Known = MutableMapping[Node, Any]


@dataclass
class Culprit:
    path: list[Node]  # From the root to the formula at fault.
    what: str  # What the formula did.
    is_index: bool = False
    locations: Mapping[Node, SourceLocation] = field(default_factory=dict)

    def __str__(self) -> str:
        formula = self.path[-1]
        names = [node for node in self.path if isinstance(node.op, ops.Label)]
        subject, within = formula, f", in {describe(names[-1])}" if names else ""
        if names and names[-1].args[0] is formula:
            subject, within = names[-1], ""
        near = (*self.path[::-1], *topological_sort([formula])[::-1])
        origin = next(filter(None, map(self.locations.get, near)), None)
        return f"{describe(subject)} {self.what}{within}" + (f" ({origin[0]}, line {origin[1]})" if origin else "")


class _OutOfRange(Exception):
    pass


class Tracer(Interpreter):
    """An evaluator that runs loops in compiled code, and interprets only the steps that are at fault."""

    def __init__(self, dtype: str, sizes: Mapping) -> None:
        super().__init__(np, dtype, sizes)
        self.dtype = dtype
        self.compiled_loops: dict[tuple[Node, ...], CompiledLoop] = {}
        self.bad_steps: dict[Node, Callable[[], Known]] = {}  # For a step's result, the values of its first bad step.

    def run_loop(self, reader: Node, readers: list[Node], known: Known) -> None:
        scan = reader.args[0]
        readers, stacks, _, carries = get_loop_parts(scan, readers, known)
        if tuple(readers) not in self.compiled_loops:
            self.compiled_loops[tuple(readers)] = CompiledLoop(scan, readers, self.dtype)
        loop = self.compiled_loops[tuple(readers)]
        length = resolve_size(scan.op.loop.length, self.sizes)

        @cache
        def interpret_step(step: int) -> Known:
            values = loop.run(known, self.sizes, step)[0]
            variables = {carry: self.convert(values[carry.legacy_attr[1]], carry.kind) for carry in carries}
            variables[build.counter(scan.legacy_attr)] = self.convert(
                length - 1 - step if scan.op.loop.reverse else step, "int"
            )
            self.run(loop.step_results, step_values := ChainMap(variables, known))
            return step_values

        try:
            finals, stacked, finite_flags = loop.run(known, self.sizes, length)
        except IndexRangeError:
            interpret_step(loop.count_valid_steps(known, self.sizes, length))  # It raises, and names the formula.
            raise
        for result, is_finite in zip(loop.step_results, finite_flags):
            if not is_finite.all():
                self.bad_steps[result] = partial(interpret_step, int(np.argmin(is_finite)))
        for node in readers:
            value = finals[node.legacy_attr] if isinstance(node.op, ops.Final) else stacked[stacks.index(node)]
            known[node] = self.convert(
                value[::-1] if isinstance(node.op, ops.Stack) and scan.op.loop.reverse else value, node.kind
            )

    def compute(self, node: Node, operands: Sequence[Any]) -> Any:
        try:
            return super().compute(node, operands)
        except IndexRangeError as error:
            raise _OutOfRange(node, error) from None


def find_culprit(roots: Sequence[Node], values: Mapping[Node, Any], tracer: Tracer) -> Culprit | None:
    """The cause of the first root that is not finite, or of an index out of range, on one example."""
    tracer.bad_steps.clear()
    known = {node: tracer.convert(value, node.kind) for node, value in values.items()}
    with np.errstate(all="ignore"):
        try:
            for root, value in zip(roots, tracer.run(roots, known)):
                if not np.isfinite(value).all():
                    return _followed(root, known, tracer.bad_steps)
        except _OutOfRange as wrong:
            return Culprit([wrong.args[0]], f"fails: {wrong.args[1]}", is_index=True)
        except IndexError, IndexRangeError:  # An axis is too short for a view, which the runtime has explained already.
            pass
    return None


def _followed(node: Node, known: Known, bad_steps: Mapping[Node, Callable[[], Known]]) -> Culprit:
    """Follow one element's operands for as long as one is not finite. Masks and branches not taken are passed by."""
    path: list[tuple[Node, Known]] = []
    scans: dict[Loop, Node] = {}
    seen = set()
    while (node, id(known)) not in seen:
        seen.add((node, id(known)))
        path.append((node, known))
        if isinstance(node.op, ops.LoopResult):
            scan = scans[node.args[0].legacy_attr] = node.args[0]
            sources = [node.args[1]] if isinstance(node.op, ops.Stack) else ops.get_carry_pairs(scan)[node.legacy_attr]
        elif isinstance(node.op, ops.Carry):
            sources = ops.get_carry_pairs(scans[node.legacy_attr[0]])[node.legacy_attr[1]]
        else:
            node = _bad_operand(node, known) or node
            continue
        for source in sources:
            if source in bad_steps or (source in known and not np.isfinite(known[source]).all()):
                node, known = source, bad_steps[source]() if source in bad_steps else known
                break
    # An infinite constant or input is not at fault, nor what only moves it: the formula that took it in is.
    while len(path) > 1 and not isinstance(
        path[-1][0].op, ops.Elementwise | ops.Contract | ops.Reduce | ops.Scatter | ops.Param
    ):
        path.pop()
    formula, known = path[-1]
    return Culprit([node for node, _ in path], _outcome(formula, known))


def _bad_operand(node: Node, known: Known) -> Node | None:
    bad = _worst(known[node])
    operands = {arg: np.asarray(known[arg]) for arg in node.args}
    relevant = dict.fromkeys(operands, bad if isinstance(node.op, ops.Elementwise) else np.True_)
    if node.op is fn.where:
        condition, yes, no = node.args
        taken = operands[condition].astype(bool)
        relevant = {yes: bad & taken, no: bad & ~taken}
    for is_bad in (np.isnan, np.isinf):
        for arg, elements in relevant.items():
            if np.any(is_bad(operands[arg]) & elements):
                return arg
    return None


def _worst(value: Any) -> np.ndarray:
    return np.isnan(value) if np.isnan(value).any() else np.isinf(value)


def _outcome(node: Node, known: Known) -> str:
    value = np.asarray(known[node])
    element = np.unravel_index(np.argmax(_worst(value)), value.shape)
    text = f"is {value[element]}"
    if isinstance(node.op, ops.Elementwise):
        operands = [arg for arg in dict.fromkeys(node.args) if not isinstance(arg.op, ops.Const)]
        facts = [f"{_briefly(arg)} is {np.broadcast_to(known[arg], value.shape)[element]:.6g}" for arg in operands]
        text += f" where {' and '.join(facts)}" if facts else ""
    return text


def _briefly(node: Node) -> str:
    return node.op.name if isinstance(node.op, ops.Label) and node.op.role == "value" else describe(node)
