"""symnet's own way: differentiate the graph once, and compile it to kernels."""

from functools import cache
from math import prod

import numpy as np

from symnet import autodiff
from symnet.autodiff.flow import ONE, Flow
from symnet.ir import build, fn, ops, topological_sort
from symnet.ir.interpreter import Interpreter
from symnet.lower.batching import owners
from symnet.model.compiler import total
from symnet.runtime import Feed, Program
from symnet.runtime.cache import compile_afresh
from symnet.ways.meter import Meter, operations
from symnet.ways.problem import KEY, ROWS, Problem, repeats


class Static:
    """It always compiles, and to the end: no cache is used, and LLVM cannot be stopped at a budget."""

    def __init__(self, problem: Problem, meter: Meter, simplify: bool) -> None:
        self.problem, params = problem, list(problem.params)
        by_group = {
            number: autodiff.gradients(group.written, params)[1]
            if simplify
            else autodiff.reverse(group.example, Flow(ONE, ()), params)
            for number, group in problem.groups.items()
        }
        means = [total([build.batch_mean(found[k], g) for g, found in by_group.items()]) for k in range(len(params))]
        self.nodes = len(topological_sort(means))
        self.program = problem.model.compiler.program(means)
        self.variant = self.program.variant(problem.feed)
        self.variant.run = compile_afresh(self.variant.source.text)

    def gradient(self) -> np.ndarray:
        return np.concatenate(self.program.evaluate(self.problem.feed, KEY), axis=None)

    def release(self) -> None:
        """Give up the workspace that calls share, so that the next one shows what it needs."""
        self.variant.spare.clear()

    def operations(self) -> int:
        """Counted on the lowered graph, as kernels have no counter. What all rows share is counted once."""
        problem, outputs = self.problem, self.variant.outputs
        owner, nodes = owners(outputs, self.variant.plan.batches), topological_sort(outputs)
        count = 0
        for number, group in problem.groups.items():
            own = [node for node in nodes if owner.get(node) == number]
            terms = [
                term for node in nodes if node.legacy_op == "total" and node.legacy_attr == number for term in node.args
            ]
            added = [
                term for term in terms if not isinstance(term.op, ops.ViewTranspose | ops.Scatter)
            ]  # Those add as they go.
            for part in (part for part in problem.parts if part.group is group):
                shape = Interpreter(np, problem.dtype, part.sizes).shape
                each = sum(operations(node, shape) * repeats(node, part.sizes) for node in own)
                count += part.sizes[ROWS] * (each + sum(prod(shape(term)) for term in added))
        sizes = problem.parts[0].sizes
        shape = Interpreter(np, problem.dtype, sizes).shape
        return count + sum(operations(n, shape) * repeats(n, sizes) for n in nodes if n not in owner)


@cache
def start_compiler() -> None:
    """numba's start is paid once in a process. It would otherwise fall on whichever row came first."""
    compile_afresh(Program([fn.exp(1)], [], "float64").variant(Feed({}, (), {})).source.text)
