"""Markdown."""

import os
import platform
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from llvmlite import binding

VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2", "neon": "NEON"}


def chosen[Case](cases: Mapping[str, Case], only: Sequence[str] | None) -> Iterator[tuple[str, Case]]:
    """The cases that were asked for, each announced as its turn comes."""
    if unknown := [name for name in only or () if name not in cases]:
        sys.exit(f"there is no case {unknown[0]!r}: choose from {', '.join(cases)}")
    for name in only or cases:
        print(f"{name}...", file=sys.stderr, flush=True)
        yield name, cases[name]


def heading(title: str, *packages: str) -> None:
    names = (line.partition(":")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    features = binding.get_host_cpu_features()
    vectors = next((name for feature, name in VECTORS.items() if features.get(feature)), "SSE")
    cpu = f"{next(names, platform.machine()).strip()} ({binding.get_host_cpu_name()}, {vectors})"
    versions = ", ".join(f"{package} {version(package)}" for package in ("numba", *packages))
    print(f"## {title}\n\n{cpu}, {os.process_cpu_count()} cores. Python {platform.python_version()}, {versions}.\n")


def table(rows: Iterable[Mapping[str, Any]]) -> None:
    """Each row maps the columns' titles to its cells."""
    rows = list(rows)
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(figure(cell) if isinstance(cell, float) else str(cell) for cell in cells), "|")
    print()


def figure(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 99.95 else f"{number:#.3g}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{figure(seconds * scale)} {unit}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def require_agreement(agreement: Mapping[str, bool]) -> None:
    if wrong := [name for name, agrees in agreement.items() if not agrees]:
        sys.exit(f"The contenders' results disagree, so these times do not count: {', '.join(wrong)}")
