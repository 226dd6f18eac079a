"""Fusion. A stage stays open, and takes in every node that reads it element by element, until another needs it.

Open stages never depend on each other, so any of them may merge, and the order in which they close is a valid one.
"""

from collections.abc import Sequence
from dataclasses import replace

from symnet.ir import Kind, Shape
from symnet.lower.access import Ref, literal
from symnet.lower.plan import Stage, Statement, Step, Store, Value

LONGEST_STAGE = 300  # Statements. Beyond that, LLVM's time grows faster than the code.

Site = tuple[Stage, bool]  # A stage, and whether among its outer statements.


def domain_of(site: Site) -> Shape:
    stage, outer = site
    return tuple(extent for k, extent in enumerate(stage.domain) if not (outer and k in stage.summed))


class Fuser:
    """The steps of one scope, in order."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.open: dict[Stage, None] = {}
        self.sites: dict[Value, Site] = {}

    def begin(self, domain: Shape, summed: Sequence[int] = ()) -> Site:
        stage = Stage(domain, tuple(summed))
        self.open[stage] = None
        return stage, False

    def close(self, stage: Stage) -> None:
        if stage in self.open:
            del self.open[stage]
            self.steps.append(stage)

    def close_all(self) -> None:
        for stage in list(self.open):
            self.close(stage)

    def joinable(self, value: Value, domain: Shape) -> bool:
        site = self.sites.get(value)
        if site is None or site[0] not in self.open:
            return False
        return domain_of(site) == domain and len(site[0].statements()) < LONGEST_STAGE

    def merge(self, values: Sequence[Value], domain: Shape) -> Site:
        """One site for as many of the values as can share one. A stage has one set of summed axes at most."""
        sites = list(dict.fromkeys(self.sites[value] for value in values if self.joinable(value, domain)))
        sites.sort(key=lambda site: bool(site[0].summed))
        host = sites.pop() if sites else self.begin(domain)
        for stage, _ in sites:
            if stage.summed:
                self.close(stage)
                continue
            del self.open[stage]
            host[0].notes += stage.notes
            for statement in stage.inner:
                self.add(host, statement)
        return host

    def add(self, site: Site, statement: Statement) -> None:
        stage, outer = site
        (stage.outer if outer else stage.inner).append(statement)
        if isinstance(statement, Value):
            self.sites[statement] = site

    def compute(self, site: Site, op: str, kind: Kind, *args: Value, ref: Ref | None = None) -> Value:
        self.add(site, value := Value(op, kind, args, ref))
        return value

    def load(self, site: Site, ref: Ref, kind: Kind) -> Value:
        return self.compute(site, "load", kind, ref=ref)

    def converted(self, value: Value, kind: Kind) -> Value:
        if value.kind == kind:
            return value
        if value.ref is not None and value.ref.buffer.home == "literal":
            ref = replace(literal(value.ref.buffer.number, kind), strides=value.ref.strides)
            return self.load(self.sites[value], ref, kind)
        return self.compute(self.sites[value], "convert", kind, value)

    def store(self, value: Value, ref: Ref, combine: str | None = None, clashing: Sequence[int] = ()) -> None:
        self.add(self.sites[value], Store(ref, value, combine, frozenset(clashing)))

    def reduce(self, value: Value, op: str, summed: Sequence[int]) -> Value:
        stage, _ = self.sites[value]
        stage.summed = tuple(summed)
        return self.compute((stage, True), op, value.kind, value)

    def copy(self, source: Ref, target: Ref, domain: Shape, kind: Kind) -> Stage:
        """A stage that does nothing else."""
        site = self.begin(domain)
        self.store(self.load(site, source, kind), target)
        self.close(site[0])
        return site[0]


def align(stage: Stage) -> None:
    """Outer statements were written over the kept axes. Restate them over the whole domain."""
    kept = [k for k in range(len(stage.domain)) if k not in stage.summed]
    axes = [kept.index(k) if k in kept else None for k in range(len(stage.domain))]
    for statement in stage.outer:
        if statement.ref is not None:
            statement.ref = statement.ref.aligned(axes)
        if isinstance(statement, Store):
            statement.clashing = frozenset(kept[k] for k in statement.clashing)
