"""Saying which row and which formula made a run fail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from symnet import autodiff
from symnet.autodiff.masking import find_used_nan
from symnet.errors import DivergedError, IndexRangeError, SymnetError
from symnet.ir import Node, find_nodes, fn, ops
from symnet.model.arrays import all_finite, blocks, each_row, refuse
from symnet.model.batch import Batch
from symnet.model.binder import blaming
from symnet.model.compiler import Roots
from symnet.model.trace import Culprit, Tracer, find_culprit
from symnet.runtime import Program

if TYPE_CHECKING:
    from symnet.model.model import Model

REDRAWS = 64  # The evaluator cannot repeat a kernel's noise, so it tries this many draws of its own.
TRIED_ROWS = 2048  # Data with an infinity is tried out this many rows at a time.


def require_trainable(model: Model, batch: Batch, roots: Roots = ()) -> None:
    """Refuse NaN, unless a `where` excludes it. Refuse an infinity, unless the model takes it, as softmax does -inf.

    `roots` are the terms and then the metrics that `batch` is bound to. The metrics judge inputs that no term uses.
    """
    suspects = _not_finite(batch)
    for leaf in suspects:
        if _holds_anywhere(np.isnan, batch.feed.arrays[leaf]):
            _refuse_used_nan(model, batch, leaf, roots[len(model.compiler.terms) :])
    suspects = [leaf for leaf in suspects if _holds_anywhere(np.isinf, batch.feed.arrays[leaf])]
    for start in range(0, batch.rows if suspects else 0, TRIED_ROWS):
        numbers = np.arange(start, min(start + TRIED_ROWS, batch.rows))
        part = batch.take([numbers % count for count in batch.counts])
        if _not_finite(part):
            _refuse_harmful_infinity(model, part)


def _holds_anywhere(test: Callable, array: Any) -> bool:
    rows = array if isinstance(array, list) else [array]
    return any(test(block).any() for row in rows for _, block in blocks(row))


def _refuse_used_nan(model: Model, batch: Batch, leaf: Node, metrics: Roots) -> None:
    compiler, reason = model.compiler, "and training data cannot have missing values that no sn.where excludes"
    is_batched = any(leaf in group for group in batch.feed.groups)
    roots = compiler.terms if leaf in compiler.binder(compiler.terms).inputs else (*compiler.terms, *metrics)
    grouped = zip(compiler.prepared(roots, True), batch.grouping)
    tests = [(test, group) for root, group in grouped if (test := find_used_nan(root, leaf))]
    if any(test is fn.ne(leaf, leaf) for test, _ in tests):
        with blaming(leaf, is_batched):
            _refuse(batch.feed.arrays[leaf], np.isnan, reason)
    for test, group in tests:
        program = compiler.rows((test,), (group,))
        for part in batch.windows():
            [flags] = program.evaluate(part.feed)
            values = (
                [np.where(row, np.nan, 0) for row in flags] if isinstance(flags, list) else np.where(flags, np.nan, 0)
            )
            with blaming(leaf, is_batched, int(part.numbers[0][0]) if part.numbers else 0):
                _refuse(values, np.isnan, reason)


def _not_finite(batch: Batch) -> list[Node]:
    return [
        leaf
        for leaf, array in batch.feed.arrays.items()
        if leaf.kind == "real" and not all(map(all_finite, array if isinstance(array, list) else [array]))
    ]


def _refuse_harmful_infinity(model: Model, part: Batch) -> None:
    """If some row's loss or gradient is not finite, blame the infinite input nearest to the formula at fault."""
    compiler = model.compiler
    program = compiler.value_and_grad(part.grouping[: len(compiler.terms)], True)
    fails = partial(_fails, program, key=0, check_values=True)
    if not fails(part):
        return
    rows = _narrowed(part, fails)
    loss, gradients, _ = compiler.derived(compiler.terms, True, True)
    culprit = _culprit(model, [loss, *gradients], part, rows, 0)
    if culprit is None or culprit.is_index:  # Training will explain it.
        return
    one = part.take([np.array([row]) for row in rows])
    starts = {leaf: int(row) for group, (row,) in zip(one.feed.groups, one.numbers or ()) for leaf in group}
    for leaf in filter(_not_finite(one).__contains__, _nearest_first(culprit.path[-1])):
        with blaming(leaf, leaf in starts, starts.get(leaf, 0)):
            _refuse(one.feed.arrays[leaf], np.isinf, "which makes the loss or its gradient infinite or NaN")


def _nearest_first(formula: Node) -> list[Node]:
    nodes, seen = [formula], {formula}
    for node in nodes:
        nodes += [arg for arg in node.args if arg not in seen]
        seen.update(node.args)
    return nodes


def _refuse(array: Any, is_bad: Callable, why: str) -> None:
    if isinstance(array, list):
        each_row(array, refuse, is_bad, why)
    else:
        refuse(array, is_bad, why)


def failed_step(
    model: Model, batch: Batch, trained: Sequence[Node], metrics: Roots, key: int, when: str, spoilt: Sequence[Node]
) -> SymnetError:
    """Why a step on these rows fails. `spoilt` are the parameters and state that it would leave non-finite."""
    compiler, count = model.compiler, len(model.compiler.terms)
    values, gradients = compiler.objective(batch.grouping[:count], True, True)
    roots = [*values, *(gradients[param] for param in trained)]
    measured = compiler.prepared(metrics, True, True)
    program = compiler.program(roots)
    rows = _narrowed(batch, lambda part: _fails(program, part, key, check_values=True))
    culprit = _culprit(model, roots, batch, rows, key) or _culprit(model, measured, batch, rows, key)
    kept = "The model keeps the parameters that it had before that step."
    if culprit and culprit.is_index:
        return IndexRangeError(f"training stopped {when}{_on(batch, rows)}: {culprit}. {kept}")
    if culprit:
        root = culprit.path[0]
        names = [f"the gradient for {param.op.name!r}" for param in trained if gradients[param] is root]
        subject = "the loss" if root in values or not names else names[0]
        cause = f"{subject} is not finite{_on(batch, rows)}, because {_as_written(culprit, model, batch, rows, key)}"
    elif already := [param for param in model.declaration.params if not all_finite(model.params.memory[param])]:
        cause = f"the parameter {already[0].op.name!r} was not finite to begin with"
    elif spoilt:
        cause = f"each row's loss and gradient are finite, but the update overflows in {spoilt[0].op.name!r}"
    else:
        cause = "the loss over the batch is not finite, or an index is out of range, though no row alone shows why"
    return DivergedError(f"training diverged {when}: {cause}. {kept}")


def failed_index(model: Model, roots: Roots, program: Program, batch: Batch, key: int) -> IndexRangeError | None:
    """Which index was out of range when a program of these roots ran."""
    rows = _narrowed(batch, lambda part: _fails(program, part, key, check_values=False))
    culprit = _culprit(model, model.compiler.prepared(roots, False, True), batch, rows, key)
    return IndexRangeError(f"{culprit}{_on(batch, rows)}") if culprit and culprit.is_index else None


def _fails(program: Program, batch: Batch, key: int, check_values: bool) -> bool:
    try:
        results = program.evaluate(batch.feed, key)
    except IndexRangeError:
        return True
    return check_values and not all(map(all_finite, results))


def _narrowed(batch: Batch, fails: Callable[[Batch], bool]) -> list[int]:
    """One row of each group, such that they fail together: found by halving each group in turn."""
    rows = [np.arange(count) for count in batch.counts]
    for group in range(len(rows)):
        while len(rows[group]) > 1:
            rows[group], rest = np.array_split(rows[group], 2)
            if not fails(batch.take(rows)):
                rows[group] = rest
    return [int(row) for (row,) in rows]


def _culprit(model: Model, roots: Sequence[Node], batch: Batch, rows: Sequence[int], key: int) -> Culprit | None:
    values, sizes = batch.example(rows)
    values |= {param: model.params.memory[param] for param in model.declaration.params}
    tracer = Tracer(batch.dtype, sizes)
    for draw in range(REDRAWS if key and model.compiler.is_noisy else 1):
        if culprit := find_culprit(roots, values | {ops.PRNG_KEY: key ^ draw}, tracer):
            return replace(culprit, locations=model.declaration.debug_info.locations)
    return None


def _as_written(culprit: Culprit, model: Model, batch: Batch, rows: Sequence[int], key: int) -> Culprit:
    """Rewriting may have merged the formula with others. The user's own is to blame if it fails on the same operand."""
    terms = model.compiler.in_mode(model.compiler.terms, True)
    written = None if find_nodes(terms, ops.Derivative) else _culprit(model, terms, batch, rows, key)
    if written is None or written.is_index:
        return culprit
    operands = autodiff.prepare(
        [arg for arg in written.path[-1].args if not isinstance(arg.op, ops.Const)], printable=True
    )
    return culprit if set(operands).isdisjoint(culprit.path[-1].args) else written


def _on(batch: Batch, rows: Sequence[int]) -> str:
    """Such as " on row 3", by the rows' numbers in the user's data."""
    numbers = rows if batch.numbers is None else [int(known[row]) for known, row in zip(batch.numbers, rows)]
    if len(numbers) == 1:
        return f" on row {numbers[0]}" + ("" if batch.chunk is None else f" of chunk {batch.chunk}")
    named = [f"row {number} of {group[0].op.name!r}" for number, group in zip(numbers, batch.feed.groups)]
    return f" on {' and '.join(named)}" if named else ""
