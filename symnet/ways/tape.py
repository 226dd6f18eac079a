"""Reverse mode on a dynamic graph: record each operation as it runs, then walk the record backwards."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from symnet.autodiff import Flow, linearise, pull
from symnet.autodiff.expand import LEAVES, expand
from symnet.autodiff.rules import is_differentiable
from symnet.errors import DataError, ShapeError, SymnetError
from symnet.frontend import lift
from symnet.ir import Kind, Node, Op, build, ops, substitute, topological_sort
from symnet.ir.interpreter import Interpreter
from symnet.model.arrays import BadValue, converted, numeric
from symnet.model.names import ByName, name_of
from symnet.ways.machine import Machine
from symnet.ways.meter import Meter
from symnet.ways.problem import Problem


@dataclass(eq=False, slots=True)
class Entry:
    """A value, and how it was made."""

    value: np.ndarray
    is_active: bool = False  # Whether it varies with a variable.
    node: Node | None = None  # None for a leaf, and for the stack of a loop's steps.
    operands: Sequence[Entry] = ()


class Recorder(Interpreter):
    """An evaluator whose values are entries. It runs loops step by step, so the record has none."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(np, "float64", machine.sizes)
        self.machine = machine
        self.entries: list[Entry] = []

    def convert(self, value: Any, kind: Kind) -> Entry:
        return value if isinstance(value, Entry) else Entry(self.machine.convert(value, kind))

    def compute(self, node: Node, operands: Sequence[Entry]) -> Entry:
        value = self.machine.compute(node, [operand.value for operand in operands])
        return self._record(value, node, operands) if is_differentiable(node) else Entry(value)

    def stacked(self, steps: Sequence[Entry]) -> Entry:
        return self._record(np.stack([step.value for step in steps]), None, steps)

    def _record(self, value: np.ndarray, node: Node | None, operands: Sequence[Entry]) -> Entry:
        if not any(operand.is_active for operand in operands):
            return Entry(value)
        self.entries.append(Entry(value, True, node, operands))
        return self.entries[-1]

    def backward(self, result: Entry, variables: Sequence[Entry]) -> list[np.ndarray]:
        adjoints = {result: self.machine.convert(np.ones(result.value.shape), "real")}
        for entry in reversed(self.entries):
            if entry in adjoints:
                for operand, share in self._pulled(entry, adjoints.pop(entry)):
                    self.machine.meter.operations += share.size if operand in adjoints else 0
                    adjoints[operand] = np.asarray(adjoints[operand] + share) if operand in adjoints else share
        return [adjoints[x] if x in adjoints else np.zeros_like(x.value) for x in variables]

    def _pulled(self, entry: Entry, adjoint: np.ndarray) -> Iterator[tuple[Entry, np.ndarray]]:
        node = entry.node
        if node is None:
            yield from ((step, adjoint[t, ...]) for t, step in enumerate(entry.operands) if step.is_active)
            return
        forms = tuple(x if isinstance(x.op, ops.Const) else (x.shape, x.kind) for x in node.args)
        wanted = tuple(k for k, operand in enumerate(entry.operands) if operand.is_active)
        given, shares = _backward_step(node.op, node.shape, forms, wanted)
        known = dict(zip(given, [adjoint, entry.value, *(operand.value for operand in entry.operands)]))
        yield from zip((entry.operands[k] for k in shares), self.machine.run(list(shares.values()), known))


@lru_cache(maxsize=4096)
def _backward_step(op: Op, shape: tuple, forms: tuple, wanted: tuple) -> tuple[list[Node], dict[int, Node]]:
    """One operation's backward step, from the table of rules. Like a framework's own, it serves every tape.

    Returns stand-ins for the adjoint, the result and the operands; and in terms of them, each operand's share.
    """
    operands = [x if isinstance(x, Node) else build.placeholder(sp.Integer(k), *x) for k, x in enumerate(forms)]
    node, adjoint = op(*operands), build.placeholder(sp.Integer(-1), shape)
    rules = {k: maps for k in wanted if (maps := linearise(node, k)) is not None}
    return [adjoint, node, *operands], {k: pull(maps, Flow(adjoint, shape)).whole() for k, maps in rules.items()}


class TapeMode:
    """A model on a tape. Nothing is prepared, and each call records it anew."""

    def __init__(self, problem: Problem, meter: Meter) -> None:
        self.problem, self.meter = problem, meter
        self.machines = [Machine(problem.dtype, part.sizes, meter) for part in problem.parts]

    def gradient(self) -> np.ndarray:
        result = np.zeros(self.problem.count, self.problem.dtype)
        totals = self.problem.split(result)
        for number, (part, machine) in enumerate(zip(self.problem.parts, self.machines)):
            known = {leaf: Entry(value, leaf in totals) for leaf, value in self.problem.load(part, machine).items()}
            recorder = Recorder(machine)
            [loss] = recorder.run([part.loss], known)
            for param, share in zip(totals, recorder.backward(loss, [known[param] for param in totals])):
                totals[param] += share
            self.meter.reached((number + 1) / len(self.machines))
        return result


class Tape:
    """Differentiates Python code whose loops and branches depend on the values that it computes.

    `values` maps each Param, Input or symbol to its value. Write expressions as for `compile`, steer the code with
    `tape.value(...)`, and end with `tape.gradient(loss)`. Make a new tape for new values.
    """

    def __init__(self, values: Mapping[Any, Any], dtype: str = "float64") -> None:
        if dtype not in ("float32", "float64"):
            raise SymnetError(f'dtype must be "float32" or "float64", not {dtype!r}')
        self._sizes: dict[sp.Symbol, int] = {}
        self._recorder = Recorder(Machine(dtype, self._sizes, Meter()))
        self._known = dict(self._leaf(key, value) for key, value in values.items())
        self._variables = {leaf.op.name: e for leaf, e in self._known.items() if e.is_active}

    def _leaf(self, key: Any, value: Any) -> tuple[Node, Entry]:
        if isinstance(key, str) or (leaf := lift(key)).legacy_op not in LEAVES:
            raise SymnetError(f"a tape takes values for Params, Inputs and symbols, and {name_of(key)!r} is none")
        name = leaf.op.name
        try:
            array = np.array(converted(numeric(value), leaf.kind, np.dtype(self._recorder.machine.types[leaf.kind])))
        except BadValue as bad:
            raise DataError(f"the value for {name!r} has {bad.problem}") from None
        pairs = zip(leaf.shape, array.shape)
        bound = tuple(self._sizes.setdefault(s, n) if isinstance(s, sp.Symbol) else s for s, n in pairs)
        if array.shape != bound or array.ndim != len(leaf.shape):
            raise ShapeError(f"{name!r} has shape {leaf.shape}, but the value for it has {array.shape}")
        return leaf, Entry(array, not isinstance(leaf.op, ops.Input) and leaf.kind == "real")

    def __len__(self) -> int:
        """How many operations are on record."""
        return len(self._recorder.entries)

    def value(self, expression: Any) -> Any:
        """The value now. Only what the tape has not yet seen is computed."""
        return self._entry(expression).value.copy()[()]

    def gradient(self, loss: Any) -> ByName[np.ndarray]:
        """The gradient by each Param and symbol, along the path that the code took."""
        result = self._entry(loss)
        if result.value.size != 1:
            raise ShapeError(f"a loss must have exactly one element, but this one has shape {result.value.shape}")
        with np.errstate(all="ignore"):
            found = self._recorder.backward(result, list(self._variables.values()))
        real = self._recorder.machine.types["real"]
        return ByName({name: np.array(gradient, real) for name, gradient in zip(self._variables, found)})

    def _entry(self, expression: Any) -> Entry:
        root = lift(expression)
        new = topological_sort([root], lambda n: () if n in self._known else n.args)
        if any(isinstance(node.op, ops.Derivative) or node is ops.IS_TRAINING for node in new):
            [root] = expand(substitute([root], {ops.IS_TRAINING: build.const(False)}))
            new = topological_sort([root])
        for node in new:
            if node is ops.PRNG_KEY:
                raise SymnetError("a tape draws no random numbers: pass them in as data")
            if node.legacy_op in LEAVES and node not in self._known:
                raise DataError(f"the tape has no value for {node.op.name!r}")
        with np.errstate(all="ignore"):
            return self._recorder.run([root], self._known)[0]
