"""`python -m symnet`."""

import gzip
import re
import subprocess
import sys

import numpy as np
import pytest

from symnet.__main__ import images, main


def accuracy(printed):
    return float(re.search(r"Test accuracy: ([\d.]+)%", printed)[1])


def write_idx(path, array):
    raw = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)


@pytest.fixture
def directory(tmp_path):
    """Noisy images in which the label says which row is bright."""
    rng = np.random.default_rng(0)
    for part, rows, suffix in (("train", 600, ".gz"), ("t10k", 100, "")):
        labels = rng.integers(4, size=rows)
        pixels = rng.integers(100, size=(rows, 4, 3)) + 150 * np.eye(4)[labels, :, None]
        write_idx(tmp_path / f"{part}-images-idx3-ubyte{suffix}", pixels)
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte{suffix}", labels)
    return tmp_path


def test_it_derives_and_learns_generated_data():
    run = subprocess.run([sys.executable, "-X", "utf8", "-m", "symnet"], capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stderr
    assert "δ" in run.stdout and "examples a second" in run.stdout and accuracy(run.stdout) > 97


def test_it_learns_a_directory_of_images(directory, capsys):
    main([str(directory)])
    printed = capsys.readouterr().out
    assert "12-256-128-4" in printed and accuracy(printed) > 95


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte"])
def test_a_damaged_or_missing_file_is_named(directory, name):
    (directory / name).write_bytes((directory / name).read_bytes()[:-9])
    with pytest.raises(SystemExit, match=name):
        main([str(directory)])
    (directory / name).unlink()
    with pytest.raises(SystemExit, match=f"there is no .*{name}"):
        main([str(directory)])


def toggle_suffix(name):
    return name.removesuffix(".gz") if name.endswith(".gz") else f"{name}.gz"


LAYOUTS = {
    "torchvision root": lambda name: f"MNIST/raw/{name}",
    "torchvision fashion": lambda name: f"FashionMNIST/raw/{name}",
    "torchvision data set": lambda name: f"raw/{name}",
    "kaggle": lambda name: f"{name.removesuffix('.gz')}/{name.replace('-idx', '.idx')}",
    "nested kaggle": lambda name: f"archive/{name}/{name}",
    "upper case": lambda name: f"MNIST/RAW/{name.upper()}",
    "misleading suffix": toggle_suffix,
}


def copy_dataset(source, target, layout):
    for path in source.glob("*-ubyte*"):
        copy = target / layout(path.name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(path.read_bytes())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_examples(directory, layout):
    root = directory / "data [1]"
    copy_dataset(directory, root, LAYOUTS[layout])
    for part in ("train", "t10k"):
        np.testing.assert_equal(images(root, part), images(directory, part))


def test_several_datasets_are_listed(directory):
    root = directory / "data"
    copy_dataset(directory, root, LAYOUTS["torchvision root"])
    copy_dataset(directory, root, LAYOUTS["torchvision fashion"])
    with pytest.raises(SystemExit, match="2 data sets; pass one of .*FashionMNIST.raw, .*MNIST.raw"):
        main([str(root)])


def test_missing_directory_is_named(tmp_path):
    with pytest.raises(SystemExit, match="there is no train-images.*absent"):
        main([str(tmp_path / "absent")])
