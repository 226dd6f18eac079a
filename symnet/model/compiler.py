"""The road from a declaration to formulas and programs. Nothing is made until it is needed, and nothing twice."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

from symnet import autodiff
from symnet.autodiff.demand import Demand
from symnet.errors import SymnetError
from symnet.ir import Node, build, find_nodes, fn, ops, substitute, topological_sort
from symnet.locks import COMPILER_LOCK
from symnet.model.batch import Grouping
from symnet.model.binder import Binder
from symnet.model.declaration import Declaration
from symnet.model.exclusion import compute_input_demand
from symnet.printing import Derivation, numbered_apart
from symnet.rewrite import Step
from symnet.runtime import Memory, Program
from symnet.transforms import draws
from symnet.transforms.decomposition import decompose
from symnet.transforms.reroll import is_worth_rerolling

type Roots = tuple[Node, ...]


def once[Method: Callable[..., Any]](method: Method) -> Method:
    """Remember a method's result for each of its arguments, in the object's `made`."""

    @functools.wraps(method)
    def remembered(self: Any, *args: Any) -> Any:
        key = (method, *args)
        if key not in self.made:
            with COMPILER_LOCK:
                if key not in self.made:
                    with self.declaration.debug_info.activate():
                        self.made[key] = method(self, *args)
        return self.made[key]

    return cast(Method, remembered)


def total(parts: Sequence[Node]) -> Node:
    return functools.reduce(operator.add, parts)


class Compiler:
    """Every `roots` here is of the declared graph, as the user wrote it."""

    def __init__(self, declaration: Declaration, memory: Memory) -> None:
        self.declaration, self.memory = declaration, memory
        self.made: dict[tuple, Any] = {}
        self.steps: dict[tuple, Any] = {}  # The compiled training steps.
        self.last_step: Program | None = None  # The one that `fit` last ran, for `Model.source`.
        self.short_cuts: dict[str, Any] = {}
        self.idle_replicas: list[Any] = []
        self.is_noisy = bool(find_nodes(declaration.roots, ops.RuntimeScalar))

    @property
    def terms(self) -> Roots:
        if not self.declaration.terms:
            raise SymnetError("this model has no loss: it was compiled with an output alone")
        return tuple(self.declaration.terms.values())

    @once
    def binder(self, roots: Roots) -> Binder:
        return Binder(roots, weakref.proxy(self))  # A cycle would keep the machine code until the next collection.

    @once
    def find_input_demand(self, roots: Roots, index: int, leaf: Node, is_missing: bool) -> Demand | None:
        """The condition under which `roots[index]` uses an invalid element of `leaf`, or None if it never does."""
        is_loss = roots[index] in self.declaration.terms.values()
        return compute_input_demand(self.prepared(roots, False)[index], leaf, is_missing, is_loss)

    def in_mode(self, roots: Sequence[Node], training: bool) -> list[Node]:
        """With dropout on or off, and each random draw under the number that it has in the whole model."""
        if not find_nodes(roots, ops.RuntimeScalar):
            return list(roots)
        ours = self.declaration.roots
        numbered = draws.number_draws([*ours, *roots])[len(ours) :]
        return substitute(numbered, {ops.IS_TRAINING: build.const(training)})

    @once
    def prepared(self, roots: Roots, training: bool, printable: bool = False) -> list[Node]:
        return autodiff.prepare(self.in_mode(roots, training), printable=printable)

    def derived(self, terms: Roots, training: bool, printable: bool = False) -> tuple[Node, list[Node], list[Step]]:
        """The sum of some terms, its gradient for each parameter, and the rewriting that led there."""
        return self._derived(terms, training and self.is_noisy, printable)

    def _differentiate(self, terms: Roots, training: bool, printable: bool) -> tuple[list[Node], list[Node]]:
        """Return the prepared `terms`, and the gradient of their sum.

        Unless they must be `printable`, formulas of very many scalars are rerolled first.
        """
        moded = self.in_mode(terms, training)
        order = topological_sort([total(moded)])
        if (
            not printable
            and is_worth_rerolling(order)
            and not any(isinstance(node.op, ops.Derivative) for node in order)
        ):
            return autodiff.compute_rerolled_gradients(moded, self.declaration.params)
        loss, gradients, _ = self.derived(terms, training, printable)
        if len(self.terms) == 1:
            return [loss], gradients
        values = dict(zip(self.terms, self.prepared(self.terms, training, printable)))
        return [values[term] for term in terms], gradients

    @once
    def _derived(self, terms: Roots, training: bool, printable: bool) -> tuple[Node, list[Node], list[Step]]:
        log: list[Step] = []
        return *autodiff.gradients(total(self.in_mode(terms, training)), self.declaration.params, log, printable), log

    @once
    def objective(
        self, grouping: Grouping, training: bool, printable: bool = False
    ) -> tuple[list[Node], dict[Node, Node]]:
        """The mean of each term, and the gradient of their sum. Each group of terms is averaged over its own rows."""
        prepared: dict[Node, Node] = {}
        by_group: dict[int, list[Node]] = {}
        for group in sorted(set(grouping)):
            terms = tuple(term for term, own in zip(self.terms, grouping) if own == group)
            values, by_group[group] = self._differentiate(terms, training, printable)
            prepared.update(zip(terms, values))
        values = [prepared[term] for term in self.terms]
        gradients = {
            param: total([build.batch_mean(found[k], group) for group, found in by_group.items()])
            for k, param in enumerate(self.declaration.params)
        }
        return list(map(build.batch_mean, values, grouping)), gradients

    @once
    def derivation(self) -> Derivation:
        """The formulas of a training step, for one example."""
        declared = self.declaration
        roots, count = tuple(numbered_apart(declared.roots)), len(declared.terms)
        loss, gradients, _ = self.derived(roots[:count], True, True) if count else (None, [], [])
        outputs = self.prepared(roots[count:], bool(count), True)
        written = decompose(self.in_mode(roots, bool(count)))
        if not declared.terms and find_nodes(written, ops.Derivative):
            written = outputs  # With no gradients to show, these derivatives are what has been derived.
        return Derivation(loss, dict(zip(declared.params, gradients)), outputs, written, list(declared.terms))

    def program(self, outputs: Sequence[Node]) -> Program:
        return Program(outputs, [self.memory], self.declaration.dtype, debug_info=self.declaration.debug_info)

    @once
    def means(self, roots: Roots, grouping: Grouping) -> Program:
        return self.program(list(map(build.batch_mean, self.prepared(roots, False), grouping)))

    @once
    def rows(self, roots: Roots, grouping: Grouping) -> Program:
        return self.program(list(map(_rows, self.prepared(roots, False), roots, grouping)))

    @once
    def value_and_grad(self, grouping: Grouping, training: bool) -> Program:
        """The mean of each term, then the gradient for each parameter."""
        values, gradients = self.objective(grouping, training)
        return self.program([*values, *gradients.values()])

    @once
    def row_gradients(self, wrt: Roots) -> Program:
        """Each row's gradient of its own loss."""
        moded = self.in_mode([*self.terms, *wrt], False)
        _, gradients = autodiff.gradients(total(moded[: len(self.terms)]), moded[len(self.terms) :])
        return self.program(list(map(_rows, gradients, wrt)))


def _rows(value: Node, declared: Node, group: int = 0) -> Node:
    """A real that has simplified to a whole number is still returned as a real."""
    is_narrower = declared.kind == "real" and value.kind != "real"
    return build.batch_output(fn.real(value) if is_narrower else value, group)
