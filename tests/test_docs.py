"""The manual's code runs and prints what it shows, its links lead somewhere, and its reference is complete."""

import importlib.util
import inspect
import os
import re
import subprocess
import sys
import tomllib
from functools import reduce

import pytest

import symnet as sn
import symnet.sklearn
from symnet.solvers.results import FitResult
from tests.processes import HANG_SECONDS, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", read(page))


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


# Code


def script(page):
    """The page's Python blocks, on the page's own lines, so that a traceback's numbers hold."""
    text, code = read(page), ""
    for block in FENCE.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def outputs_shown(page):
    """A text block directly under a Python block is its output. Put a sentence between them if it varies by machine."""
    text = read(page)
    blocks = list(FENCE.finditer(text))
    return [
        below[2]
        for above, below in zip(blocks, blocks[1:])
        if (above[1], below[1]) == ("python", "text") and text[above.end() : below.start()].isspace()
    ]


@each_of([page for page in PAGES if script(page)])
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path):
    """In a process of its own, as a reader runs it. One page starts MPI, which the tests' process must not."""
    code = script(page)
    if importlib.util.find_spec("onnxruntime") is None:  # It has no build for Python 3.15. The other lines still run.
        code = re.sub(r"^(.*onnxruntime.*|assert np.allclose\(p, .*)$", "", code, flags=re.MULTILINE)
    (path := tmp_path / f"{page.stem}_md.py").write_text(code, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-W", "error::RuntimeWarning", path],
        cwd=tmp_path,
        env=os.environ | {"PYTHONUTF8": "1", "MPLBACKEND": "agg", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        encoding="utf-8",
        timeout=HANG_SECONDS,
    )
    assert done.returncode == 0, done.stderr
    for output in outputs_shown(page):
        assert f"\n{output}" in f"\n{done.stdout}"


# Links


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link or image, as a path and an anchor."""
    text = re.sub(r"`[^`\n]*`|\$\$.*?\$\$", "", prose(page), flags=re.DOTALL)
    for target in re.findall(r'(?:\]\(|\b(?:src|srcset|href)=")([^)"\s]+)', text):
        if not re.match(r"\w+:", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@each_of(PAGES)
def test_links_resolve(page):
    broken = [(path, at) for path, at in links(page) if not path.exists() or (at and at not in anchors(path))]
    assert not broken


# The reference

REFERENCE = prose(ROOT / "docs" / "reference.md")
SPANS = re.findall(r"`([^`\n]+)`", REFERENCE)
X = sn.Input("x")
OWNERS = {  # What the reference's dotted names start with.
    "sn": sn,
    "symnet": symnet,
    "tensor": X,
    "model": sn.compile((sn.Param("w") - X) ** 2),
    "history": sn.History([], []),
    "result": FitResult([], False),
}
MENTIONS = [
    match.groups() for span in SPANS if (match := re.fullmatch(rf"((?:{'|'.join(OWNERS)})(?:\.\w+)+)(\(.*\))?", span))
]
INTERNAL = {"node", "declaration", "compiler", "training_state", "next_key", "record", "conclude"}


def resolved(name):
    owner, *attributes = name.split(".")
    return reduce(getattr, attributes, OWNERS[owner])


def members(owner):
    return {name for name in dir(OWNERS[owner]) if not name.startswith("_")} - INTERNAL


def test_the_reference_has_every_public_name():
    public = {f"sn.{name}" for name in sn.__all__ if not inspect.ismodule(getattr(sn, name))}
    for module in ("sn.nn", "sn.random", "sn.optim", "symnet.ways"):
        for name in resolved(module).__all__:
            is_at_top = getattr(sn, name, None) is resolved(f"{module}.{name}")
            public.add(f"sn.{name}" if is_at_top else f"{module}.{name}")
    public |= {f"symnet.sklearn.{name}" for name in vars(symnet.sklearn) if name.startswith("Symnet")}
    public |= {f"symnet.errors.{name}" for name in vars(symnet.errors) if name[0] != "_" and name not in sn.__all__}
    public |= {f"{owner}.{name}" for owner in ("tensor", "model", "history") for name in members(owner)}
    public |= {f"result.{name}" for name in members("result") - members("history")}
    assert not public - {name for name, _ in MENTIONS}


def outline(function):
    """Each parameter's name, kind and default."""
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_the_reference_has_only_real_names_with_their_real_signatures():
    keywords = REFERENCE.partition("| Keywords |")[2].partition("\n\n")[0]
    in_full = ", ".join(re.findall(r"`(\w+=[^`]+)`", keywords))  # `fit`'s keywords have a table of their own.
    defaults = vars(sn.nn) | {"METHODS": symnet.ways.METHODS}
    for name, signature in MENTIONS:
        real = resolved(name)
        if signature and signature != "()":
            stated = eval(f"lambda {signature[1:-1].replace('...', in_full)}: None", defaults)
            order = sorted if name == "model.fit" else list
            assert order(outline(stated)) == order(outline(real)), name
        elif signature:
            inspect.signature(real).bind()


def test_the_reference_has_every_extra_and_environment_variable():
    extras = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
    variables = {name for path in (ROOT / "symnet").rglob("*.py") for name in re.findall(r"SYMNET_\w+", read(path))}
    assert variables and not {*extras, *variables} - set(SPANS)
