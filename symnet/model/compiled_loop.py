"""One loop of a graph, compiled alone, so that the search for a fault interprets single steps and not whole loops."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy as sp

from symnet.errors import IndexRangeError
from symnet.ir import Loop, Node, Reduction, build, fn, ops, substitute
from symnet.ir.traversal import get_outer_operands
from symnet.ir.types import KINDS
from symnet.runtime import Feed, Program, storage_type

STEP_COUNT = sp.Dummy("step_count", integer=True)


class CompiledLoop:
    """Runs any number of the first steps of `scan`, given the values that it reads from outside."""

    def __init__(self, scan: Node, readers: Sequence[Node], dtype: str) -> None:
        old_loop, pairs = scan.legacy_attr, ops.get_carry_pairs(scan)
        self.dtype = dtype
        self.stacked = [reader.args[1] for reader in readers if isinstance(reader.op, ops.Stack)]
        self.step_results = [*(next_value for _, next_value in pairs), *self.stacked]
        outer = dict.fromkeys(
            node for reader in readers for node in get_outer_operands(reader) if not isinstance(node.op, ops.Const)
        )
        self.inputs = {node: ops.Input("outer value", node.shape, kind=node.kind)() for node in outer}

        loop = Loop(STEP_COUNT)
        counter = build.counter(loop)
        replacements = dict(self.inputs)
        replacements[build.counter(old_loop)] = (
            build.size(old_loop.length - 1) - counter if old_loop.reverse else counter
        )
        for k, (init_value, _) in enumerate(pairs):
            for kind in KINDS:
                replacements[build.carry(old_loop, k, init_value.shape, kind)] = build.carry(
                    loop, k, init_value.shape, kind
                )
        init_values = substitute([init_value for init_value, _ in pairs], replacements)
        results = substitute(self.step_results, replacements)
        new_scan = build.scan(loop, init_values, results[: len(pairs)])
        self.output_groups = (
            [build.final(new_scan, k) for k in range(len(pairs))],
            [build.stack(new_scan, result) for result in results[len(pairs) :]],
            [build.stack(new_scan, _is_finite(result)) for result in results],
        )
        self.program = Program([output for group in self.output_groups for output in group], [], dtype)

    def run(self, known: Mapping[Node, Any], sizes: Mapping, step_count: int) -> list[list[np.ndarray]]:
        """Return the carries after `step_count` steps, the stacks, and whether each of `step_results` was finite."""
        arrays = {
            leaf: np.array(known[node], storage_type(leaf.kind, self.dtype), order="C")
            for node, leaf in self.inputs.items()
        }
        results = iter(self.program.evaluate(Feed(arrays, (), {**sizes, STEP_COUNT: step_count})))
        return [[next(results) for _ in group] for group in self.output_groups]

    def count_valid_steps(self, known: Mapping[Node, Any], sizes: Mapping, step_count: int) -> int:
        """Return how many steps precede the first index out of range, which is among the first `step_count`."""
        valid_count = 0
        while step_count - valid_count > 1:
            middle = (valid_count + step_count) // 2
            try:
                self.run(known, sizes, middle)
                valid_count = middle
            except IndexRangeError:
                step_count = middle
        return valid_count


def _is_finite(node: Node) -> Node:
    is_not_finite = fn.not_(fn.abs(fn.real(node)) < sp.oo)
    return build.reduce(Reduction.MAX, is_not_finite, range(len(node.shape))) < 1
