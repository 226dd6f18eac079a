"""Execute notebooks in place, with a cold kernel cache: `python notebooks/run.py [NOTEBOOK ...]`, by default all."""

import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))
SECONDS_A_CELL = 60  # To end a hang. A whole notebook takes a fraction of this, even on a busy machine.


def executed(path: Path) -> nbformat.NotebookNode:
    """The notebook with fresh outputs. It runs in an empty folder, so it can depend on no file."""
    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(notebook, timeout=SECONDS_A_CELL, record_timing=False, coalesce_streams=True)
    with tempfile.TemporaryDirectory() as folder:
        # One thread each, so that the methods' times compare like with like, and the bits do not depend on the cores.
        settings = {"SYMNET_CACHE_DIR": folder, "SYMNET_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        return client.execute(cwd=folder, env=os.environ | settings)


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or NOTEBOOKS:
        nbformat.write(executed(path), path)
        print(path.name)
