"""Other processes for tests. The timeout only turns a hang into a failure."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent
HANG_SECONDS = 300
IMPORTS = "import os, sys, numpy as np, sympy as sp, symnet as sn\nfrom tests.model_cases import *\n"


@contextmanager
def running(command, **environment):
    settings = os.environ | {name: str(value) for name, value in environment.items()}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, env=settings, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def python(script, *arguments, **environment):
    return running([sys.executable, "-u", "-c", IMPORTS + textwrap.dedent(script), *arguments], **environment)


def output_of(process):
    output, errors = process.communicate(timeout=HANG_SECONDS)
    assert process.returncode == 0, errors
    return output.strip()


def run(script, *arguments, **environment):
    with python(script, *arguments, **environment) as process:
        return output_of(process)
