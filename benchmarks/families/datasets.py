"""The two data sets that are not generated. Environment variables say where they are."""

import os
from pathlib import Path

import numpy as np

from symnet.__main__ import images


class MissingDataError(Exception):
    pass


def located(variable: str, default: Path) -> Path:
    path = Path(os.environ.get(variable, default))
    if not path.exists():
        raise MissingDataError(f"there is no {path}: set {variable}")
    return path


def fashion(part: str, *shape: int) -> dict[str, np.ndarray]:
    """The "train" or "t10k" part of Fashion-MNIST: images `x` of this shape, in [0, 1], and labels `y`."""
    data = images(located("FASHION_MNIST", Path("/usr/share/datasets/fashion-mnist")), part)
    return {"x": data["x"].reshape(-1, *shape), "y": data["y"]}


def cora() -> dict[str, np.ndarray]:
    """Features `x`, labels `y`, undirected `edges`, each once, and the nodes of `train`, `val` and `test`."""
    with np.load(located("CORA", Path(__file__).resolve().parents[3] / "shared" / "data" / "cora.npz")) as arrays:
        return dict(arrays)
