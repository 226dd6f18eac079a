"""Files that must be refused: damaged ones, and wrong ones whose checksum is right."""

import copy
import hashlib
import io
import pickle
import random
from contextlib import suppress
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import symnet as sn
from symnet import autodiff
from symnet.errors import FormatError
from symnet.ir import FUNCTIONS, evaluate, find_nodes, ops, topological_sort
from symnet.ir.shapes import resolve_size
from symnet.model.declaration import size_symbols
from symnet.serialization import container, from_bytes, to_bytes
from symnet.serialization.reader import DECLARABLE_FUNCTIONS
from symnet.serialization.schema import get_declarable_ops
from tests.model_cases import decay
from tests.stored import every_op, interrupted

STORED = Path(every_op.__file__).with_name("version1.safetensors").read_bytes()
CHECKPOINT = Path(every_op.__file__).with_name("version2_interrupted.safetensors").read_bytes()


def signed(document, tensors):
    return b"".join(container.pack(document, tensors))


def opened(content=STORED):
    return container.unpack(io.BytesIO(content))


def test_every_truncation_and_every_altered_byte_is_found():
    content = to_bytes(decay())
    for k in range(len(content)):
        for damaged in (content[:k], content[:k] + bytes([content[k] ^ 1 << k % 8]) + content[k + 1 :]):
            with pytest.raises(FormatError):
                from_bytes(damaged)
    with pytest.raises(FormatError, match="checksum"):
        from_bytes(content + b"\0")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not a safetensors file"),
        (b"just some text, and no model", "not a safetensors file"),
        (pickle.dumps({"W": [1.0]}), "not a safetensors file"),
        ((100_000).to_bytes(8, "little") + b"[" * 100_000, "not a safetensors file"),
        (safetensors.numpy.save({"W": np.ones(3)}), "no symnet model"),
        (signed({"version": container.VERSION + 1}, {}), "upgrade symnet"),
        (STORED[:-1], "truncated or altered"),
    ],
    ids=range(7),
)
def test_the_error_names_the_file_and_says_what_it_is(tmp_path, content, words):
    (tmp_path / "thing").write_bytes(content)
    with pytest.raises(sn.SymnetError, match=f"thing.*{words}"):
        sn.load(tmp_path / "thing")


def with_graph(nodes, loops=()):
    """A file whose output is the last of these nodes, after a vector, a whole number and a real number."""
    start = [["input", [], name, shape, None, kind, False, None] for name, shape, kind in LEAVES]
    symbols = [{"name": name, "assumptions": {}, "dummy": None} for name in "abcd"]
    document, _ = opened(to_bytes(sn.compile(output=1)))
    document["model"] |= {"nodes": start + nodes, "loops": loops, "symbols": symbols, "outputs": [2 + len(nodes)]}
    return signed(document, {})


LEAVES = [("x", [4], "real"), ("i", [], "int"), ("r", [], "real")]
SUM = ["Add", *(["Symbol", k] for k in range(4))]
CARRY = ["carry", [], 0, 0, [4], "real"]


def test_the_frame_of_the_wrong_graphs_is_itself_sound():
    model = from_bytes(
        with_graph([CARRY, ["map", [3, 0], "add"], ["scan", [0, 4], 0], ["final", [5], 0]], [[2, False]])
    )
    assert evaluate(model.declaration.outputs, {model.declaration.inputs[0]: np.ones(4)})[0].tolist() == [3] * 4


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([["exec", [], "print(1)"]], "'exec' is not known"),
        ([["mean", [0], 0]], "'mean' is not known"),
        ([["map", [0], "__import__"]], "not known"),
        ([["map", [3], "exp"]], "not between"),
        ([["map", [-1], "exp"]], "not between"),
        ([["map", [0, 0], "exp"]], "number of operands"),
        ([["map", [1, 2], "polygamma"]], "order of polygamma"),
        ([["iota", [], 3], ["map", [0, 3], "add"]], "broadcast"),
        ([["view", [0], [[1, [1]]], [4]]], "leaves its array"),
        ([["view", [0], [[2, [-1]]], [4]]], "leaves its array"),
        ([["place", [0], [[0, [2]]], [6]]], "leaves its array"),
        ([["view", [0], [[0, [1, 1]]], [4]]], "match the ranks"),
        ([["reshape", [0], [5]]], "cannot reshape"),
        ([["reshape", [0], [-2, -2]]], "not between"),
        ([["iota", [], 2**31]], "not between"),
        ([["view", [2], [], [2**30] * 3]], "more elements"),
        ([["view", [2], [], [1] * 40]], "axes"),
        ([["reduce", [0], "sum", [1]]], "does not exist"),
        ([["reduce", [0], "sum", [0, 0]]], "twice"),
        ([["contract", [0, 0], [0], [0], [1]]], "no operand has"),
        ([["gather", [0, 2]]], "not an integer"),
        ([["gather", [0, 1, 1]]], "more indices"),
        ([["uniform", [1], 0, []]], "draw takes"),
        ([["named", [0], 5]], "expected str"),
        ([["input", [], "x", [], None, "real", False, None], ["map", [0, 3], "add"]], "named 'x'"),
        ([["param", [], "w", [2**20, 2**20], None]], "listed wrongly"),
        ([["array", [], "array/0"]], "not known"),
        # Loops
        ([CARRY], "outside its loop"),
        ([["scan", [0, 0], 0]], "outside its loop"),
        ([["scan", [0, 0], 0], ["map", [3], "exp"]], "used as a value"),
        ([["final", [0], 0]], "used as a value"),
        ([["scan", [0, 0], 0], ["final", [3], 1]], "no carry 1"),
        ([CARRY, ["scan", [3, 3], 0], ["final", [4], 0]], "its own body"),
        ([CARRY, ["scan", [], 0], ["stack", [4, 3]]], "lacks"),
        ([CARRY, ["scan", [2, 2], 0], ["stack", [4, 3]]], "shape or kind"),
        ([["carry", [], 0, 0, [], "int"], ["scan", [1, 2], 0], ["stack", [4, 3]]], "shape or kind"),
        ([["counter", [], 0], ["counter", [], 1], ["scan", [3, 3], 1], ["scan", [4, 4], 0]], "inside the other"),
        # Formulas that sympy would run, or never finish
        ([["const", [], "__import__('os')"]], "not known"),
        ([["const", [], ["sympify", 1]]], "not known"),
        ([["const", [], ["Pow", -1, ["Rational", 1, 2]]]], "not a real number"),
        ([["const", [], ["Pow", 9, ["Pow", 9, 9]]]], "too large"),
        ([["const", [], ["exp", ["exp", ["exp", ["exp", 9]]]]]], "too large"),
        ([["const", [], ["gamma", 10**9]]], "too large"),
        ([["const", [], ["Float", 1, 10**15, 53]]], "not between"),
        ([["const", [], ["Float", 1, 0, 10**15]]], "not between"),
        ([["const", [], reduce(lambda x, _: ["atan", ["Mul", "pi", x]], range(22), 1)]], "too deeply"),
        ([["size", [], ["Pow", SUM, 50]]], "not multiplied out"),
        ([["size", [], ["Mul", *[SUM] * 30]]], "not multiplied out"),
        ([["size", [], ["Pow", ["Symbol", 0], 10**9]]], "too large"),
        ([["size", [], ["Mul", ["Rational", 1, 2], ["Symbol", 0]]]], "not a whole formula"),
        ([["reshape", [0], [SUM] * 30]], "too large a formula"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_graph_is_refused_though_its_checksum_is_right(nodes, words):
    with pytest.raises(FormatError, match=words):
        from_bytes(with_graph(nodes, [[2, False], [2, False]]))


@pytest.mark.parametrize(("name", "operands"), [("mul", 2), ("pow", 2), ("exp", 1)])
def test_a_tower_of_constants_is_not_worked_out_exactly(name, operands):
    tower = [["const", [], 9], *(["map", [3 + k] * operands, name] for k in range(60))]
    model = from_bytes(with_graph(tower))
    with np.errstate(over="ignore"):
        assert evaluate(autodiff.prepare(model.declaration.outputs), {})[0] == np.inf
    assert "def run" in model.source


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("param/W", lambda values: values[:1]),
        ("param/W", lambda values: values.astype(np.float32)),
        ("param/W", lambda values: values * np.nan),
        ("param/W", lambda values: values + 100),
        ("state/1/W", lambda values: values * np.nan),
        ("array/0", lambda values: values.astype(np.complex64)),
        ("unused", lambda values: np.ones(1)),
    ],
)
def test_wrong_tensors_are_refused(name, change):
    document, tensors = opened()
    with pytest.raises(FormatError):
        from_bytes(signed(document, tensors | {name: change(tensors.get(name))}))


@pytest.mark.parametrize("name", sorted(DECLARABLE_FUNCTIONS))
def test_each_function_takes_as_many_operands_as_the_reader_expects(name):
    model = from_bytes(with_graph([["const", [], 1], ["map", [3] * FUNCTIONS[name].arity, name]]))
    assert evaluate(model.declaration.outputs, {})[0].shape == ()


ODD_VALUES = [None, True, -1, 0, 1, 2, 3, 2**31, 10**30, 0.5, "", [], {}, [[]], [0], ["Symbol", 0], ["Pow", 2, 99]]
WORDS = [*get_declarable_ops(), *FUNCTIONS, "bool", "int", "real", "max", "tuple", "float32"]


def places(tree):
    """Each (container, key) in a JSON document."""
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def mutated(document, rng):
    document = copy.deepcopy(document)
    for _ in range(rng.choice([1, 1, 2])):
        everywhere = list(places(document))
        holder, key = rng.choice(everywhere)
        value, action = holder[key], rng.random()
        if action < 0.1:
            del holder[key]
        elif action < 0.25:
            other, other_key = rng.choice(everywhere)
            holder[key] = copy.deepcopy(other[other_key])
        elif action < 0.7 and type(value) in (int, str):
            holder[key] = value + rng.choice([-3, -2, -1, 1, 2]) if type(value) is int else rng.choice(WORDS)
        else:
            holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return document


def assert_sound(model):
    """The plain evaluator, which NumPy checks, finds each value to have the shape that kernels would trust."""
    declared = model.declaration
    sizes = dict.fromkeys(size_symbols(topological_sort(declared.roots)), 3)
    shapes = {
        node: tuple(resolve_size(size, sizes) for size in node.shape) for node in topological_sort(declared.roots)
    }
    values = {leaf: np.zeros(shapes[leaf], int) for leaf in find_nodes(declared.roots, ops.Input, ops.Param)}
    try:
        results = evaluate(autodiff.prepare(declared.roots), values | {ops.PRNG_KEY: 1, ops.IS_TRAINING: True}, sizes)
    except sn.SymnetError, IndexError:  # Whether a view of a symbolic size fits is known only with the data.
        data = {leaf.op.name: values[leaf] for leaf in declared.inputs} | {s.name: 3 for s in sizes}
        with pytest.raises(sn.SymnetError):
            model.loss(data), model.predict(data)
        return
    assert [result.shape for result in results] == [shapes[root] for root in declared.roots]


def test_fuzzed_documents_are_refused_or_sound():
    (document, tensors), rng, accepted = opened(), random.Random(0), 0
    for _ in range(800):
        try:
            model = from_bytes(signed(mutated(document, rng), tensors))
        except FormatError:
            continue
        accepted += 1
        assert_sound(model)
        assert to_bytes(from_bytes(to_bytes(model))) == to_bytes(model)
    assert 20 < accepted < 400


def test_fuzzed_training_state_is_refused_or_usable():
    document, tensors = opened(CHECKPOINT)
    rng = random.Random(0)
    accepted_count = 0
    for _ in range(400):
        try:
            model = from_bytes(signed(document | {"training": mutated(document["training"], rng)}, tensors))
        except FormatError:
            continue
        accepted_count += 1
        assert to_bytes(from_bytes(to_bytes(model))) == to_bytes(model)
        if accepted_count % 10 == 0:
            with suppress(sn.SymnetError):
                interrupted.train(model)
    assert 20 < accepted_count < 200


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"nodes": [["param", [], "w", [], None]]}, "not a formula of scalars"),
        ({"nodes": [["input", [], "x", [], None, "real", False, None]], "updates": [0, 0]}, "has no value"),
        ({"slots": ["w"]}, "duplicate name"),
        ({"hyperparameters": {"lr": "__import__('os')"}}, "not a finite number"),
    ],
)
def test_invalid_update_rule_is_refused(optimizer, message):
    document, tensors = opened(CHECKPOINT)
    document["training"]["groups"][0]["optimizer"] |= optimizer
    with pytest.raises(FormatError, match=message):
        from_bytes(signed(document, tensors))


def test_fuzzed_bytes_with_a_new_checksum_raise_only_our_error():
    rng, refused = random.Random(0), 0
    for _ in range(500):
        body = bytearray(STORED[: -container.CHECKSUM_BYTES])
        body[rng.randrange(len(body))] = rng.choice(b'0123456789"[]{},:\\ FIUB\xff')
        try:
            from_bytes(bytes(body) + hashlib.sha256(body).digest())
        except FormatError:
            refused += 1
    assert refused > 250
