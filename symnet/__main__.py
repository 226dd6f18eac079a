"""`python -m symnet [directory]`: declare a network, print its gradients, train it, and report accuracy and speed."""

import argparse
import gzip
import math
import sys
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import symnet as sn

type Examples = dict[str, np.ndarray]

BATCH_SIZE = 128
GZIP_MAGIC = b"\x1f\x8b"


def classifier(widths: Sequence[int]) -> sn.Model:
    x, y = sn.Input("x", widths[0]), sn.Input("y", dtype=int)
    a: sn.Tensor = x
    for layer, (before, after) in enumerate(zip(widths, widths[1:]), start=1):
        W, b = sn.Param(f"W^{{({layer})}}", after, before), sn.Param(f"b^{{({layer})}}", after)
        z = sn.define(f"z^{{({layer})}}", W @ a + b)
        a = sn.define(f"a^{{({layer})}}", sn.nn.relu(z))
    p = sn.define("p", sn.softmax(z))
    return sn.compile(-sn.log(p[y]), output=p)


def spirals(rows: int, seed: int) -> Examples:
    """Points on three arms that wind round each other, which no straight line separates."""
    rng = np.random.default_rng(seed)
    arm, radius = rng.integers(3, size=rows), rng.uniform(0.1, 1, rows)
    angle = 2 * np.pi * (arm / 3 + radius) + rng.normal(0, 0.25, rows)
    return {"x": 3 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1), "y": arm}


def find_idx_files(directory: Path, part: str, what: str, rank: int) -> list[Path]:
    """The files for one array, in any letter case. Kaggle puts each in a directory that is named like the file."""
    name = f"{part}-{what}[-.]idx{rank}-ubyte"
    patterns = [prefix + name + suffix for prefix in ("", f"{name}*/") for suffix in ("", ".gz")]
    return [path for pattern in patterns for path in directory.glob(pattern, case_sensitive=False) if path.is_file()]


def find_dataset(root: Path) -> Path:
    """The directory with the files: `root`, or else the one data set below it, such as torchvision's MNIST/raw."""
    candidates = [root, *root.glob("*/"), *root.glob("*/raw/", case_sensitive=False)]
    matches = [directory for directory in candidates if find_idx_files(directory, "train", "images", 3)]
    if root in matches or not matches:
        return root
    if len(matches) > 1:
        raise sn.DataError(f"{root} has {len(matches)} data sets; pass one of {', '.join(sorted(map(str, matches)))}")
    return matches[0]


def read_idx(directory: Path, part: str, what: str, rank: int) -> np.ndarray:
    """An array of bytes in MNIST's format: two zeros, the type, the rank, the sizes, and then the values."""
    paths = find_idx_files(directory, part, what, rank)
    if not paths:
        name = f"{part}-{what}-idx{rank}-ubyte"
        raise sn.DataError(f"there is no {name} or {name}.gz in {directory}")
    path = paths[0]
    try:
        raw = path.read_bytes()
        if raw.startswith(GZIP_MAGIC):  # Browsers decompress a download and keep its name, so the suffix is no guide.
            raw = gzip.decompress(raw)
    except (OSError, EOFError, zlib.error) as error:
        raise sn.DataError(f"{path} cannot be read: {error}") from None
    header = 4 + 4 * rank
    shape = [int.from_bytes(raw[at : at + 4]) for at in range(4, header, 4)]
    if raw[:4] != bytes([0, 0, 8, rank]) or len(raw) != header + math.prod(shape) or 0 in shape:
        raise sn.DataError(f"{path} is not a whole file of MNIST-format {what}")
    return np.frombuffer(raw, np.uint8, offset=header).reshape(shape)


def images(root: Path, part: str) -> Examples:
    directory = find_dataset(root)
    pixels, labels = read_idx(directory, part, "images", 3), read_idx(directory, part, "labels", 1)
    if len(pixels) != len(labels):
        raise sn.DataError(f"the {part} files in {directory} have {len(pixels)} images, but {len(labels)} labels")
    return {"x": np.divide(pixels.reshape(len(pixels), -1), 255, dtype=np.float32), "y": labels}


def demonstrate(directory: Path | None, epochs: int) -> None:
    if directory is None:
        train, test, hidden = spirals(20_000, seed=0), spirals(5_000, seed=1), [64, 64]
    else:
        train, test, hidden = images(directory, "train"), images(directory, "t10k"), [256, 128]
    rows, classes = len(train["y"]), int(max(train["y"].max(), test["y"].max())) + 1
    widths = [train["x"].shape[1], *hidden, classes]
    model = classifier(widths)
    print(f"A {'-'.join(map(str, widths))} network, and the gradients that the compiler derived:\n\n{model.text()}\n")

    print(
        f"Training on {rows:,} {'points of three spirals' if directory is None else 'images'} with Adam...", flush=True
    )
    began = time.perf_counter()
    model.fit(train, epochs=1, batch_size=BATCH_SIZE, progress=False)
    compiled = time.perf_counter()
    history = model.fit(train, epochs=epochs - 1, batch_size=BATCH_SIZE)
    each = (time.perf_counter() - compiled) / (epochs - 1)
    print(f"First epoch, with compiling: {compiled - began:.2f} s")
    print(f"Each later epoch: {1e3 * each:.1f} ms ({rows / each:,.0f} examples a second)")
    print(f"Loss after {epochs} epochs: {history.loss[-1]:.4f}")
    print(f"Test accuracy: {np.mean(model.predict(test).argmax(axis=1) == test['y']):.1%}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m symnet", description="Derive and train a small classifier.")
    parser.add_argument("directory", nargs="?", type=Path, help="MNIST-format files, plain or .gz (default: spirals)")
    parser.add_argument("--epochs", type=int, default=10, help="2 or more (default: 10)")
    options = parser.parse_args(arguments)
    if options.epochs < 2:
        parser.error("--epochs must be 2 or more: the first includes compiling, so the others are timed")
    try:
        demonstrate(options.directory, options.epochs)
    except sn.SymnetError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Not every console has δ.
    main()
