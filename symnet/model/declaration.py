"""What `compile` was told, checked, with every plain symbol given its role."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Literal

import numpy as np
import sympy as sp
from sympy.logic.boolalg import BooleanAtom

from symnet.errors import ShapeError, SymnetError
from symnet.frontend import Tensor, lift
from symnet.frontend.source_locations import find_locations
from symnet.ir import Node, build, find_nodes, fn, ops, substitute, topological_sort
from symnet.ir.debug_info import DebugInfo
from symnet.ir.shapes import count_elements, find_symbols
from symnet.model.default_dtype import constants_need_float64, initial_value_needs_float64
from symnet.model.names import ByName, UnknownNameError, listing, name_of
from symnet.model.parameter_array import ParameterArray
from symnet.transforms.loop_nesting import enclosing

type Layout = Literal["array", "tuple"] | tuple[Any, ...]  # How outputs are returned; for a dict, its keys.
type Bounds = dict[Node, tuple[float, float]]


@dataclass(frozen=True, eq=False)
class Declaration:
    """The graph as the user wrote it, for one example. Its leaves are inputs and params, each with its own name."""

    terms: dict[str, Node]  # The scalars whose means add up to the loss.
    outputs: tuple[Node, ...]
    layout: Layout
    params: tuple[Node, ...]
    bounds: Bounds  # Closed intervals whose ends are numbers of the model's type.
    dtype: str
    seed: int
    is_dtype_explicit: bool = True  # False if `compile` chose the dtype.
    float64_bounds: Bounds = field(default_factory=dict)  # `bounds` before they were rounded to the dtype.
    debug_info: DebugInfo = field(default_factory=DebugInfo)

    @property
    def is_promotable(self) -> bool:
        """Whether float32 is only a default, so that the model may be converted to float64."""
        return self.dtype == "float32" and not self.is_dtype_explicit

    def to_float64(self) -> Declaration:
        return replace(self, dtype="float64", bounds=self.float64_bounds)

    @property
    def roots(self) -> list[Node]:
        return [*self.terms.values(), *self.outputs]

    @cached_property
    def inputs(self) -> list[Node]:
        return find_nodes(self.roots, ops.Input)

    @cached_property
    def param_named(self) -> ByName[Node]:
        return ByName({param.op.name: param for param in self.params})

    @cached_property
    def _leaves(self) -> dict[str, Node]:
        sizes = {symbol.name: build.size(symbol) for symbol in size_symbols(topological_sort(self.roots))}
        return sizes | {leaf.op.name: leaf for leaf in (*self.inputs, *self.params)}

    def adopt(self, expression: Any) -> Node:
        """A further expression, or the name of one, over this model's leaves. It may bring new inputs."""
        if isinstance(expression, str):
            return self._lookup(expression)
        refuse_constant_boolean(expression, "the expression")
        node = Tensor(expression).node
        ours = {}
        for leaf in find_nodes([node], ops.Input, ops.Param, ops.Placeholder):
            name = leaf.op.name
            if name not in self._leaves:
                if isinstance(leaf.op, ops.Param):
                    raise UnknownNameError(f"the model has no parameter {name!r}")
                self._leaves[name] = _as_input(leaf)
            ours[leaf] = self._leaves[name]
            if ours[leaf].shape != leaf.shape:
                raise ShapeError(f"{name!r} has shape {ours[leaf].shape} in the model, not {leaf.shape}")
        for new_node, location in find_locations([node]).items():
            self.debug_info.locations.setdefault(new_node, location)
        with self.debug_info.activate():
            return substitute([node], ours)[0]

    def over_steps(self, node: Node) -> Node:
        """A value from a loop's body, with a leading axis for the steps of each loop that it varies in."""
        if node.loops and node in topological_sort(self.roots):
            scans = {scan.legacy_attr: scan for scan in find_nodes(self.roots, ops.Scan)}
            for loop in reversed(enclosing(self.roots, node)):
                node = build.stack(scans[loop], node)
        return _whole(node)

    def _lookup(self, name: str) -> Node:
        defined = [node for node in find_nodes(self.roots, ops.Label) if node.op.role == "value"]
        matches = [node for node in (*defined, *self.inputs, *self.params) if node.op.name == name]
        if len(matches) > 1:
            raise SymnetError(f"{len(matches)} expressions are named {name!r}: pass the one that you mean")
        if matches or name in self.terms:
            return matches[0] if matches else self.terms[name]
        raise UnknownNameError(f"nothing is named {name!r}; the model defines {listing(map(name_of, defined))}")

    def arrange(self, results: Sequence[Any]) -> Any:
        """One result for each output, put together as the outputs were declared."""
        if self.layout == "array":
            return results[0]
        return tuple(results) if self.layout == "tuple" else dict(zip(self.layout, results))


def declare(loss: Any, output: Any, params: Any, bounds: Any, dtype: Any, seed: int) -> tuple[Declaration, dict]:
    """The declaration, and the values that `params` gives, by name."""
    terms, (outputs, layout) = _terms(loss), _outputs(output)
    if not terms and not outputs:
        raise SymnetError("there is nothing to compile: give a loss, an output, or both")
    if not isinstance(seed, Integral) or seed < 0:
        raise SymnetError(f"seed must be a whole number, 0 or more, not {seed!r}")
    listed, values = _given_params(params)
    roots = [*terms.values(), *outputs]
    nodes = topological_sort([*roots, *listed])
    sizes = size_symbols(nodes)
    leaves = [node for node in nodes if isinstance(node.op, ops.Input | ops.Param | ops.Placeholder)]
    _refuse_shared_names([*sizes, *(leaf.legacy_attr for leaf in leaves)])

    trained = {*values, *map(name_of, listed)}
    roles = _roles([leaf for leaf in leaves if isinstance(leaf.op, ops.Placeholder)], trained, sizes)
    debug_info = DebugInfo(locations=find_locations(roots))
    if roles:
        with debug_info.activate():
            roots = substitute(roots, roles)
    own = tuple(
        dict.fromkeys(leaf for leaf in (roles.get(n, n) for n in [*listed, *leaves]) if isinstance(leaf.op, ops.Param))
    )
    if values and not any(param.op.name in values for param in own):
        raise UnknownNameError(f"`params` has values for {listing(values)}, but the model uses none of them")
    _refuse_unknown_names(params, own)
    for param in own:
        if find_symbols(param.shape):
            raise ShapeError(f"parameter {param.op.name!r} has shape {param.shape}: its sizes must be numbers")

    terms, outputs = dict(zip(terms, roots)), tuple(roots[len(terms) :])
    if not isinstance(bounds, Mapping | None):
        raise SymnetError(f"bounds must map parameters to (low, high), got {bounds!r:.80}")
    float64_bounds = _bounds(bounds or {}, own, "float64")
    chosen = _choose_dtype(own, values, float64_bounds, nodes) if dtype is None else _check_dtype(dtype)
    intervals = _bounds(bounds or {}, own, chosen)
    declaration = Declaration(
        terms, outputs, layout, own, intervals, chosen, int(seed), dtype is not None, float64_bounds, debug_info
    )
    return declaration, values


def refuse_constant_boolean(expression: Any, description: str) -> None:
    """Refuse what `==` returns for a sympy expression: whether the two formulas are identical."""
    if isinstance(expression, bool | np.bool_ | BooleanAtom):
        raise SymnetError(
            f"{description} is the constant {expression}: `==` and `!=` on a sympy expression compare formulas, "
            "not values. Write sp.Eq(sp.sign(t), y) or sp.Ne, or compare a Tensor, as in sn.sign(t) == y. "
            f"If the constant is intended, write sn.Tensor({expression})"
        )


def size_symbols(nodes: Sequence[Node]) -> list[sp.Symbol]:
    """The symbols that these nodes need the data to bind."""
    sizes = {size for shape in {node.shape for node in nodes} for size in shape}
    for node in nodes:
        if isinstance(node.op, ops.SizeValue | ops.Scan):
            sizes.add(node.legacy_attr if isinstance(node.op, ops.SizeValue) else node.op.loop.length)
        elif isinstance(node.op, ops.View | ops.ViewTranspose):
            sizes.update(offset for offset, _ in node.legacy_attr)
    return find_symbols(sizes)


def _whole(expression: Any) -> Node:
    """The node, which must have one value for an example, not one for each step of a loop."""
    node = Tensor(expression).node
    if node.loops:
        raise SymnetError("a value from inside a scan's step is used outside it: return it in the carry or in y")
    return node


def _terms(loss: Any) -> dict[str, Node]:
    terms = {}
    for name, term in ({} if loss is None else loss if isinstance(loss, Mapping) else {"loss": loss}).items():
        what = f"the loss term {name!r}" if isinstance(loss, Mapping) else "the loss"
        refuse_constant_boolean(term, what)
        node = _whole(term)
        if node.op is fn.eq and any(side.kind == "real" for side in node.args):
            raise SymnetError(f"{what} is an equation, which has no slope: square the difference of its two sides")
        if count_elements(node.shape) != 1:
            raise ShapeError(f"{what} has shape {node.shape}, but must have one element: take its sn.sum or sn.mean")
        terms[name] = build.reshape(node, ())
    return terms


def _outputs(output: Any) -> tuple[tuple[Node, ...], Layout]:
    if isinstance(output, Mapping):
        return tuple(_lift_output(value, f"the output {key!r}") for key, value in output.items()), tuple(output)
    if isinstance(output, tuple | list):
        return tuple(_lift_output(value, f"output {index}") for index, value in enumerate(output)), "tuple"
    return () if output is None else (_lift_output(output, "the output"),), "array"


def _lift_output(expression: Any, description: str) -> Node:
    refuse_constant_boolean(expression, description)
    return _whole(expression)


def _given_params(params: Any) -> tuple[list[Node], dict[str, Any]]:
    """The symbols and Params that `params` lists, and the values that it gives."""
    if params is None:
        return [], {}
    if not isinstance(params, Mapping | list | tuple | set | frozenset):
        params = [params]
    keys = sorted(params, key=str) if isinstance(params, set | frozenset) else params
    is_mapping = isinstance(params, Mapping)
    listed = []
    for key in keys:
        if isinstance(key, str) and is_mapping:
            continue
        if isinstance(key, str) or (node := lift(key)).legacy_op not in ("symbol", "param"):
            raise SymnetError(f"`params` takes symbols and Params, and {name_of(key)!r} is neither")
        listed.append(node)
    return listed, {name_of(key): value for key, value in params.items()} if is_mapping else {}


def _refuse_unknown_names(params: Any, own: Sequence[Node]) -> None:
    """Refuse a name in `params` that is not among `own`, unless its entry comes from another model's `params`."""
    if not isinstance(params, Mapping) or isinstance(params, ByName):
        return
    names = {param.op.name: param for param in own}
    for key, value in params.items():
        is_from_model = isinstance(value, ParameterArray) and value.binding and value.binding.param.op.name == key
        if isinstance(key, str) and key not in names and not is_from_model:
            raise UnknownNameError(f"`params` has a value for {key!r}, which is not among {listing(names)}")


def _refuse_shared_names(declared: Iterable[Any]) -> None:
    seen: dict[str, Any] = {}
    for thing in declared:
        if seen.setdefault(thing.name, thing) != thing:
            raise SymnetError(
                f"two different symbols, inputs or parameters are named {thing.name!r}: "
                "use one object twice to share it, or rename one (symbols with different assumptions differ)"
            )


def _roles(symbols: Sequence[Node], trained: set[str], sizes: Sequence[sp.Symbol]) -> dict[Node, Node]:
    """A plain symbol is a size if any shape has it, a parameter if `params` has it, and otherwise an input."""
    roles = {}
    for node in symbols:
        name = node.op.name
        if node.legacy_attr in sizes and name in trained:
            raise SymnetError(f"{name!r} is a size, which the data binds, so it cannot be a parameter")
        if node.legacy_attr in sizes:
            roles[node] = build.size(node.legacy_attr)
        elif name in trained:
            roles[node] = ops.Param(name, node.shape, symbol=node.legacy_attr)()
        else:
            roles[node] = _as_input(node)
    return roles


def _as_input(node: Node) -> Node:
    if isinstance(node.op, ops.Input):
        return node
    return ops.Input(node.op.name, node.shape, symbol=node.legacy_attr, kind=node.kind)()


def _choose_dtype(params: Sequence[Node], values: Mapping[str, Any], bounds: Bounds, nodes: Sequence[Node]) -> str:
    """Return float32 if there is a matrix, unless an initial value, a bound or a constant needs float64."""
    if all(len(param.shape) < 2 for param in params):
        return "float64"
    starts = (values.get(param.op.name, param.op.init) for param in params)
    rounded = [
        (_rounded(low, "float32", math.inf), _rounded(high, "float32", -math.inf)) for low, high in bounds.values()
    ]
    if any(low > high for low, high in rounded) or any(map(initial_value_needs_float64, starts)):
        return "float64"
    return "float64" if constants_need_float64(nodes) else "float32"


def _check_dtype(dtype: Any) -> str:
    for name in ("float32", "float64"):
        if dtype in (name, getattr(np, name), np.dtype(name)):
            return name
    raise SymnetError(f'dtype must be "float32" or "float64", not {dtype!r}')


def _bounds(given: Mapping[Any, Any], params: Sequence[Node], dtype: str) -> Bounds:
    by_name = ByName({param.op.name: param for param in params})
    stated = {by_name[key]: pair for key, pair in given.items()}
    bounds = {}
    for param in params:
        low, high = _assumed(param.legacy_attr.symbol, float(np.finfo(dtype).tiny))
        if param in stated:
            least, most = _interval(param.op.name, stated[param])
            low, high = max(low, _rounded(least, dtype, math.inf)), min(high, _rounded(most, dtype, -math.inf))
            if not (least <= most and low <= high):
                raise SymnetError(f"no {dtype} value of {param.op.name!r} is within its bounds {stated[param]}")
        if (low, high) != (-math.inf, math.inf):
            bounds[param] = low, high
    return bounds


def _interval(name: str, pair: Any) -> tuple[float, float]:
    try:
        low, high = pair
        return -math.inf if low is None else float(low), math.inf if high is None else float(high)
    except TypeError, ValueError:
        raise SymnetError(f"the bounds of {name!r} must be (low, high), each a number or None, not {pair!r}") from None


def _assumed(symbol: Any, tiny: float) -> tuple[float, float]:
    """The interval that a symbol's sign assumption allows."""
    if not isinstance(symbol, sp.Symbol):
        return -math.inf, math.inf
    low = tiny if symbol.is_positive else 0.0 if symbol.is_nonnegative else -math.inf
    return low, -tiny if symbol.is_negative else 0.0 if symbol.is_nonpositive else math.inf


def _rounded(bound: float, dtype: str, inwards: float) -> float:
    """The nearest number of the model's type that is not outside the bound."""
    with np.errstate(over="ignore"):
        near = np.dtype(dtype).type(bound)
    outside = float(near) < bound if inwards > 0 else float(near) > bound
    return float(np.nextafter(near, inwards) if outside else near)
