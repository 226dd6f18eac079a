"""The compiled loss, its gradient and its Hessian-vector product, as functions of one flat vector."""

from dataclasses import dataclass
from functools import cached_property
from math import isfinite

import numpy as np

from symnet import autodiff
from symnet.ir import Node, build, fn, ops, transform
from symnet.model.compiler import total
from symnet.runtime import Memory, Program
from symnet.solvers.search import Point, Search, flatten_arrays, widen_batch

ROUNDING_ULPS = 4  # The error of a computed loss, if none of its subtractions cancels.
MIN_DECREASE = 1e-280  # A smaller change is too close to underflow to be measured.
SATURATING = ("exp", "sigmoid", "softplus", "tanh", "erf", "erfc", "normal_cdf", "normal_pdf", "cosh", "sinh")


@dataclass
class Iterate(Point):
    gradient: np.ndarray
    rounding: float  # A change of the loss below this is not resolved.

    @cached_property
    def is_finite(self) -> bool:
        return isfinite(self.loss) and bool(np.isfinite(self.gradient).all())

    def measure_decrease(self, other: Iterate) -> float:
        """How much lower the loss is at `other`.

        If rounding hides that, as a large constant in the loss does, the trapezoid rule on the gradients gives it.
        """
        decrease = self.loss - other.loss
        if abs(decrease) <= self.rounding:
            estimate = float((self.gradient + other.gradient) @ (self.x - other.x)) / 2
            decrease = estimate if abs(estimate) <= 2 * self.rounding else decrease
        return 0.0 if abs(decrease) < MIN_DECREASE else decrease


class Objective:
    """It computes in `dtype`, on a copy of the parameters, so that trial points never reach the model."""

    def __init__(self, search: Search, dtype: str) -> None:
        self.search = search
        self.dtype = dtype
        self.eps = float(np.finfo(dtype).eps)
        self.parameter_eps = float(np.finfo(search.model.dtype).eps)
        self.batch = search.batch if dtype == search.batch.dtype else widen_batch(search.batch, in_memory=False)
        self.program = search.get_cached(("gradient", dtype), self._create_gradient_program)
        self.memory = self.program.memories[0]
        search.load_frozen_params(self.memory)

    def round_point(self, x: np.ndarray) -> np.ndarray:
        return x.astype(self.search.model.dtype, copy=False).astype(np.float64, copy=False)

    def evaluate(self, x: np.ndarray) -> Iterate:
        """The loss and gradient at `x`, rounded to a point that the model can hold."""
        search = self.search
        search.result.evaluations += 1
        x = self.round_point(x)
        results = search.run_program(self.program, self.batch, x)
        term_count = len(search.batch.grouping)
        terms = flatten_arrays(results[:term_count])
        rounding = ROUNDING_ULPS * self.eps * float(np.abs(terms).sum())
        point = Iterate(x, terms, flatten_arrays(results[term_count:]), rounding)
        if search.is_bounded:  # Where a bound holds an element, only its gradient's sign matters: sqrt(a) at a = 0.
            is_steep = ~(np.isfinite(point.gradient) | self.find_free_elements(point))
            point.gradient[is_steep] = np.copysign(1, point.gradient[is_steep])
        return point

    def find_free_elements(self, point: Iterate) -> np.ndarray:
        """False for each element that is on a bound which its gradient pushes it against, or whose bounds are equal."""
        low, high = self.search.low, self.search.high
        is_held = ((point.x <= low) & (point.gradient > 0)) | ((point.x >= high) & (point.gradient < 0))
        return ~is_held & (low < high)

    def multiply_hessian(self, x: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """The exact Hessian at `x` times `vector`. An element that is not finite, as on a cusp, is replaced by 0."""
        program, tangents = self.search.get_cached(("hessian", self.dtype), self._create_hessian_program)
        for param, value in self.search.unflatten(vector).items():
            program.memories[1][tangents[param]][...] = value
        product = flatten_arrays(self.search.run_program(program, self.batch, x))
        return np.where(np.isfinite(product), product, 0)

    def compute_unsaturated_gradient(self, x: np.ndarray) -> np.ndarray:
        """The gradient at `x` if no function saturated, as exp(-1000) and tanh(50) do.

        It is still 0 for the weight of a column of zeros, or for a ReLU unit that is never active.
        """
        program = self.search.get_cached(("surrogate", self.dtype), self._create_surrogate_program)
        return flatten_arrays(self.search.run_program(program, self.batch, x))

    def _create_gradient_program(self) -> Program:
        model = self.search.model
        values, gradients = model.compiler.objective(self.batch.grouping, False)
        outputs = [*values, *(gradients[param] for param in self.search.trained)]
        return Program(outputs, [Memory(model.declaration.params, self.dtype)], self.dtype)

    def _create_hessian_program(self) -> tuple[Program, dict[Node, Node]]:
        """Forward mode over the gradient. Each parameter's tangent is a leaf of a second memory."""
        compiler, trained = self.search.model.compiler, self.search.trained
        tangents = {param: ops.Param(f"tangent {k}", param.shape)() for k, param in enumerate(trained)}
        flows = {param: autodiff.Flow(tangent, param.shape) for param, tangent in tangents.items()}
        products = {}
        for group, terms in self._group_terms().items():
            gradients = dict(zip(compiler.declaration.params, compiler.derived(terms, False)[1]))
            products[group] = autodiff.prepare(autodiff.forward([gradients[param] for param in trained], flows))
        memories = [self.memory, Memory(list(tangents.values()), self.dtype)]
        return Program(_sum_group_means(products), memories, self.dtype), tangents

    def _create_surrogate_program(self) -> Program:
        """The gradient of the loss with each saturating function replaced by a positive, periodic one."""

        def replace_saturating(node: Node) -> Node | None:
            is_saturating = isinstance(node.op, ops.Elementwise) and node.legacy_attr in SATURATING
            return (2 + fn.sin(node.args[0])) / 4 if is_saturating else None

        gradients = {}
        for group, terms in self._group_terms().items():
            [loss] = transform([total(self.search.model.compiler.in_mode(terms, False))], replace_saturating)
            gradients[group] = autodiff.gradients(loss, self.search.trained)[1]
        return Program(_sum_group_means(gradients), [self.memory], self.dtype)

    def _group_terms(self) -> dict[int, tuple[Node, ...]]:
        terms, grouping = self.search.model.compiler.terms, self.batch.grouping
        return {group: tuple(term for term, k in zip(terms, grouping) if k == group) for group in sorted(set(grouping))}


def _sum_group_means(values: dict[int, list[Node]]) -> list[Node]:
    """For each parameter, the sum over the groups of its value's mean over the group's rows."""
    means = [[build.batch_mean(value, group) for value in group_values] for group, group_values in values.items()]
    return list(map(total, zip(*means)))
