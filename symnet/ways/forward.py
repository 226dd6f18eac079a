"""Forward mode: every value carries a tangent. One pass gives the slope in one direction, so n parameters take n."""

import numpy as np
import sympy as sp

from symnet.autodiff import Flow, forward
from symnet.ir import Node, find_dependents, ops, topological_sort
from symnet.ways.batching import vectorised, with_rows
from symnet.ways.machine import Machine
from symnet.ways.meter import Meter
from symnet.ways.problem import Part, Problem, demands

DIRECTIONS = sp.Symbol("directions of a pass", integer=True, positive=True)
ELEMENTS_AT_ONCE = 2**20  # Directions share a pass until its tangents have this many elements.


class ForwardMode:
    def __init__(self, problem: Problem, meter: Meter) -> None:
        self.problem, self.meter = problem, meter
        seeds = {param: ops.Input("tangent", param.shape)() for param in problem.params}
        self.seeds = [with_rows(seed, DIRECTIONS) for seed in seeds.values()]
        self.slopes: dict[Node, tuple[Node, list[Node]]] = {}
        for loss in dict.fromkeys(part.loss for part in problem.parts):
            [slope] = forward([loss], {param: Flow(seed, seed.shape) for param, seed in seeds.items()})
            slopes = vectorised(slope, list(seeds.values()), DIRECTIONS)
            self.slopes[loss] = slopes, self._primal(slopes)
        largest = max(demands(self.slopes[p.loss][0], p.sizes | {DIRECTIONS: 1})[1] for p in problem.parts)
        passes = -(-problem.count // max(1, ELEMENTS_AT_ONCE // (largest + problem.count)))
        self.width = -(-problem.count // passes)
        self.machines = [Machine(problem.dtype, p.sizes | {DIRECTIONS: self.width}, meter) for p in problem.parts]

    def _primal(self, slopes: Node) -> list[Node]:
        """The values that are the same in every pass."""
        order = topological_sort([slopes])
        varying = find_dependents(order, self.seeds)
        return [n for n in order if n not in varying and not n.loops and not isinstance(n.op, ops.Scan)]

    def gradient(self) -> np.ndarray:
        starts = range(0, self.problem.count, self.width)
        result = np.zeros((len(starts), self.width))
        for number, (part, machine) in enumerate(zip(self.problem.parts, self.machines)):
            known = self._known(part, machine)
            for k, start in enumerate(starts):
                directions = np.eye(self.width, self.problem.count, start, self.problem.dtype)
                seeds = dict(zip(self.seeds, self.problem.split(directions).values()))
                result[k] += machine.run([self.slopes[part.loss][0]], known | seeds)[0]
                self.meter.reached((number + (k + 1) / len(starts)) / len(self.machines))
        return result.reshape(-1)[: self.problem.count]

    def _known(self, part: Part, machine: Machine) -> dict[Node, np.ndarray]:
        known = self.problem.load(part, machine)
        machine.run(self.slopes[part.loss][1], known)
        return known
