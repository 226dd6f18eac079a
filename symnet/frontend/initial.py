"""The values that parameters start from. The default follows how the graph uses each."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from symnet.errors import ShapeError, SymnetError
from symnet.ir import Node, Shape, fn, ops, skip_labels, topological_sort
from symnet.transforms.decomposition import decompose


class Role(IntEnum):
    """Of a parameter with several uses, the one that comes last here decides."""

    BIAS = 0
    GAIN = 1
    EMBEDDING = 2
    WEIGHT = 3


class Use(NamedTuple):
    role: Role
    fan_in: int = 0


def _uniform(rng: np.random.Generator, shape: Shape, variance: float) -> np.ndarray:
    return rng.uniform(-sqrt(3 * variance), sqrt(3 * variance), shape)


def _orthogonal(rng: np.random.Generator, shape: Shape, fan_in: int) -> np.ndarray:
    rows, columns = prod(shape[:1]), prod(shape[1:])
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q = q * np.sign(np.diag(r))
    return (q if rows >= columns else q.T).reshape(shape)


def _glorot(rng: np.random.Generator, shape: Shape, fan_in: int) -> np.ndarray:
    fan_out = prod(shape) / fan_in * (prod(shape[2:]) if len(shape) == 4 else 1)  # A kernel's window counts both ways.
    return _uniform(rng, shape, 2 / (fan_in + fan_out))


INITIALISERS: dict[str, Callable[[np.random.Generator, Shape, int], np.ndarray]] = {
    "zeros": lambda rng, shape, fan_in: np.zeros(shape),
    "ones": lambda rng, shape, fan_in: np.ones(shape),
    "normal": lambda rng, shape, fan_in: rng.standard_normal(shape),
    "lecun": lambda rng, shape, fan_in: _uniform(rng, shape, 1 / fan_in),
    "he": lambda rng, shape, fan_in: _uniform(rng, shape, 2 / fan_in),
    "glorot": _glorot,
    "orthogonal": _orthogonal,
}
_DEFAULTS = {Role.BIAS: "zeros", Role.GAIN: "ones", Role.EMBEDDING: "normal", Role.WEIGHT: "lecun"}


def checked_init(name: str, init: Any, shape: Shape) -> tuple[Any, Shape]:
    """What a declaration keeps of its `init`, and the parameter's shape: an array's own, if none is given."""
    if isinstance(init, str) and init not in INITIALISERS:
        raise SymnetError(f"the parameter {name!r} has init={init!r}, which is none of {', '.join(INITIALISERS)}")
    if init is None or isinstance(init, str) or callable(init):
        return init, shape
    values = _checked_values(name, init, shape or None)
    return (values, values.shape) if values.ndim else (float(values), shape)


def _checked_values(name: str, init: Any, shape: Shape | None) -> np.ndarray:
    try:
        values = np.asarray(init)
        values = values.astype(np.float64, casting="unsafe" if values.dtype == object else "same_kind")
    except TypeError, ValueError:
        raise SymnetError(f"the init of the parameter {name!r} must be real numbers, not {init!r:.80}") from None
    if values.ndim and shape is not None and values.shape != shape:
        raise ShapeError(f"the parameter {name!r} has shape {shape}, but its init has shape {values.shape}")
    if not np.isfinite(values).all():
        raise SymnetError(f"the init of the parameter {name!r} is not finite")
    return values


def initial_values(params: Iterable[Node], roots: Sequence[Node], seed: int) -> dict[Node, np.ndarray]:
    """In float64. Each parameter draws from a stream of its own, keyed by the seed and its name."""
    uses: dict[Node, Use] = {}
    for param, use in _uses(decompose(roots)):
        uses[param] = max(use, uses.get(param, use))
    return {param: _initial_value(param, uses.get(param), seed) for param in params}


def _initial_value(param: Node, use: Use | None, seed: int) -> np.ndarray:
    name, init, shape = param.op.name, param.op.init, param.shape
    if init is None:
        role = use.role if use else Role.WEIGHT if _is_matrix(param) else Role.BIAS
        init = _DEFAULTS[role] if shape else "ones"
    if isinstance(init, str) or callable(init):
        key = hashlib.sha256(f"{seed} {name}".encode(errors="surrogatepass")).digest()
        rng = np.random.default_rng(int.from_bytes(key))
        fan_in = (use.fan_in if use else 0) or prod(shape[1:] or shape)
        init = INITIALISERS[init](rng, shape, fan_in) if isinstance(init, str) else init(rng, shape)
    values = _checked_values(name, init, shape)
    return values if values.shape == shape else np.full(shape, values)


def _is_matrix(node: Node) -> bool:
    return sum(size != 1 for size in node.shape) > 1


_REARRANGING = ("named", "view", "reshape", "place", "gather", "map")
_FIXED = ("const", "array", "iota", "size", "counter")
_SQUASHING = ("exp", "softplus", "sigmoid", "tanh")  # Of 0, these make a sensible gain.


def _uses(roots: Sequence[Node]) -> Iterator[tuple[Node, Use]]:
    """Follow each parameter, through whatever involves it alone, to where it meets other values."""
    owner: dict[Node, Node] = {}
    fixed: set[Node] = set()
    squashed: set[Node] = set()
    for node in topological_sort(roots):
        if isinstance(node.op, ops.Param):
            owner[node] = node
        elif node.legacy_op in _FIXED or (node.args and fixed.issuperset(node.args)):
            fixed.add(node)
        owned = [(k, arg) for k, arg in enumerate(node.args) if arg in owner]
        if isinstance(node.op, ops.Reduce) and node.legacy_attr[0] == "sum":
            yield from _summed_products(node, owner)
        if not owned:
            continue
        param = owner[owned[0][1]]
        others = [arg for arg in node.args if owner.get(arg) is not param]
        masks = all(arg in fixed and (not arg.shape or _is_matrix(param)) for arg in others)
        looked_up = isinstance(node.op, ops.Gather) and owned[0][0] == 0 and not _is_matrix(param)
        if node.legacy_op in _REARRANGING and (masks or looked_up):
            owner[node] = param
            if (isinstance(node.op, ops.Elementwise) and node.legacy_attr in _SQUASHING) or squashed.intersection(
                node.args
            ):
                squashed.add(node)
        for k, arg in owned:
            use = _singular_at_zero(node, k) if node in owner else _use(node, k) if others else None
            if use and not (use.role is Role.GAIN and arg in squashed):
                yield owner[arg], use


def _singular_at_zero(node: Node, k: int) -> Use | None:
    return (
        Use(Role.GAIN)
        if isinstance(node.op, ops.Elementwise) and (node.legacy_attr, k) in (("log", 0), ("sqrt", 0), ("div", 1))
        else None
    )


def _use(node: Node, k: int) -> Use | None:
    """What a node does with its operand k, which is a parameter."""
    x = node.args[k]
    if isinstance(node.op, ops.Contract):
        return Use(
            Role.WEIGHT,
            _fixed_count(size for axis, size in zip(node.legacy_attr[k], x.shape) if axis not in node.legacy_attr[2]),
        )
    if isinstance(node.op, ops.Gather):
        return Use(Role.EMBEDDING)
    if isinstance(node.op, ops.Scan):
        return Use(Role.BIAS)
    if not isinstance(node.op, ops.Elementwise) or len(node.args) != 2:
        return None
    # A parameter with an axis that the other operand lacks makes several units, which must start apart.
    other = node.args[1 - k].shape
    widens = any(size != 1 and (j >= len(other) or other[-1 - j] == 1) for j, size in enumerate(x.shape[::-1]))
    if node.legacy_attr in ("add", "sub"):
        return Use(Role.EMBEDDING if widens and _is_matrix(x) else Role.BIAS)
    if node.legacy_attr == "mul" and widens:
        return Use(Role.WEIGHT, 1)
    return Use(Role.GAIN) if node.legacy_attr in ("mul", "div", "pow") else None


def _summed_products(node: Node, owner: dict[Node, Node]) -> Iterator[tuple[Node, Use]]:
    """sum(w * x) is a contraction too."""
    product = skip_labels(node.args[0])
    if product.op is fn.mul and product not in owner:
        for x in product.args:
            sizes = (1,) * (len(product.shape) - len(x.shape)) + x.shape
            fan_in = _fixed_count(sizes[axis] for axis in node.legacy_attr[1])
            if x in owner and fan_in > 1:
                yield owner[x], Use(Role.WEIGHT, fan_in)


def _fixed_count(sizes: Iterable[Any]) -> int:
    return prod(size for size in sizes if isinstance(size, int))
