"""Each notebook runs from a cold cache, and is stored with clean outputs."""

import re

import nbformat
import pytest

from notebooks.run import NOTEBOOKS, executed

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def complaints(notebook):
    """Errors, and whatever went to stderr: warnings and progress bars."""
    return [output for output in outputs(notebook) if output.output_type == "error" or output.get("name") == "stderr"]


def kinds_shown(notebook):
    return [sorted(output.get("data", ["stream"])) for output in outputs(notebook)]


def test_the_index_lists_every_notebook():
    index = NOTEBOOKS[0].parent.parent / "docs" / "notebooks.md"
    assert re.findall(r"\(\.\./notebooks/(\w+\.ipynb)\)", index.read_text("utf-8")) == [path.name for path in NOTEBOOKS]


@each_notebook
def test_it_is_stored_with_formulas_and_plots_and_no_litter(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert {"image/png", "text/latex"} <= {kind for kinds in kinds_shown(notebook) for kind in kinds}
    assert not complaints(notebook)


@each_notebook
def test_it_runs_and_shows_what_is_stored(path):
    fresh = executed(path)
    assert not complaints(fresh)
    assert kinds_shown(fresh) == kinds_shown(nbformat.read(path, as_version=4))
