"""Differentiation by a variable and substitution for one, with the checks that keep either from doing nothing."""

from collections.abc import Mapping
from itertools import count
from weakref import WeakKeyDictionary

import sympy as sp

from symnet.errors import ShapeError, SymnetError
from symnet.ir import Label, Node, build, fn, ops, substitute, topological_sort
from symnet.ir.shapes import find_symbols

LEAVES = ("input", "param", "symbol")

type Variables = frozenset[Node | sp.Basic]

_VARIABLES: WeakKeyDictionary[Node, Variables] = WeakKeyDictionary()  # Not of leaves, which would refer to themselves.


class InsideDerivativeError(SymnetError):
    """A substitution for an intermediate value through which a derivative is taken."""


def name_of(node: Node) -> str | None:
    return node.op.name if node.legacy_op in (*LEAVES, "named") else None


def describe(node: Node) -> str:
    name = name_of(node)
    return f"a value of shape {node.shape}" if name is None else repr(name)


def find_variables(root: Node) -> Variables:
    """Return the Input and Param nodes that `root` depends on, and its plain symbols, those of sizes included."""

    def get_variables(node: Node) -> Variables:
        if node.legacy_op in LEAVES:
            return frozenset([node.legacy_attr if isinstance(node.op, ops.Placeholder) else node])
        return _VARIABLES[node]

    for node in topological_sort([root], lambda n: () if n in _VARIABLES else n.args):
        if node.legacy_op not in LEAVES and node not in _VARIABLES:
            variables: Variables = frozenset(_list_size_symbols(node))
            for others in map(get_variables, node.args):
                if not others <= variables:  # Equal sets are shared.
                    variables = others if variables <= others else variables | others
            _VARIABLES[node] = variables
    return get_variables(root)


def _list_size_symbols(node: Node) -> list[sp.Symbol]:
    sizes = list(node.shape)
    if isinstance(node.op, ops.SizeValue | ops.Scan):
        sizes.append(node.legacy_attr if isinstance(node.op, ops.SizeValue) else node.op.loop.length)
    elif isinstance(node.op, ops.View | ops.ViewTranspose):
        sizes.extend(offset for offset, _ in node.legacy_attr)
    return find_symbols(sizes)


def _split_slice(x: Node) -> tuple[Node, list[Node]]:
    """For a slice such as x[0], return all of x and the views and reshapes of it, outermost first."""
    variable, path = x, []
    while isinstance(variable.op, ops.View | ops.Reshape):
        path.append(variable)
        variable = variable.args[0]
    return (variable, path) if variable.legacy_op in LEAVES else (x, [])


def depends_on(root: Node, value: Node) -> bool:
    """Whether `root` is computed from `value`, or from the variable of which `value` is a slice."""
    return _split_slice(value)[0] in topological_sort([root])


def derivative(y: Node, x: Node) -> Node:
    """dy/dx, of shape y.shape + x.shape."""
    variable, path = _split_slice(x)  # y may also use the variable whole.
    if isinstance(variable.op, ops.Const | ops.ConstArray) or (
        isinstance(variable.op, ops.Input) and variable.kind != "real"
    ):
        raise SymnetError(f"cannot differentiate by {describe(variable)}: it is not a real variable")
    if isinstance(variable.op, ops.Placeholder) and variable.kind != "real":
        raise SymnetError(f"cannot differentiate by {describe(variable)}: it is declared an integer")
    used = topological_sort([y])
    if variable not in used:
        _check_independent(variable, used)
        return build.broadcast_to(build.const(0.0), y.shape + x.shape)
    result = build.derivative(y, variable)
    for part in reversed(path):
        result = _on_last_axes(part, result, len(y.shape))
    return result


def _check_independent(variable: Node, used: list[Node]) -> None:
    """A derivative of 0 is right for a variable that is not used. It is a mistake for these."""
    name = name_of(variable)
    if name is not None and any(name_of(node) == name for node in used):
        raise SymnetError(f"the expression uses another variable named {name!r} than the one it is differentiated by")
    if variable.legacy_op not in (*LEAVES, "carry"):
        raise SymnetError(f"cannot differentiate by {describe(variable)}: the expression is not computed from it")


def _on_last_axes(part: Node, x: Node, lead: int) -> Node:
    """Do what a view or reshape does to the axes of x that follow the first `lead`."""
    shape = x.shape[:lead] + part.shape
    if isinstance(part.op, ops.Reshape):
        return build.reshape(x, shape)
    moved = tuple((offset, (0,) * lead + row) for offset, row in part.legacy_attr)
    return build.view(x, build.make_axis_map(range(lead), len(shape)) + moved, shape)


def replace(root: Node, values: Mapping[Node, Node]) -> Node:
    """Substitute all `values` at once. Each key is a variable, a slice of one, or an intermediate value."""
    order = topological_sort([root])
    used = set(order)
    sizes = {symbol for node in order for symbol in _list_size_symbols(node)}
    wrt = {node.args[1] for node in order if isinstance(node.op, ops.Derivative)}
    replacements: dict[Node, Node] = {}
    for old, new in values.items():
        if isinstance(old.op, ops.Placeholder) and old.legacy_attr in sizes:
            raise SymnetError(f"cannot substitute for {describe(old)}: it is the size of an axis")
        variable, path = _split_slice(old)
        if variable not in used:
            _reject_same_name(variable, used - {*values, *values.values()})
            continue
        new = _conform_value(old, new)
        if path:
            replacements[variable] = _assign_slice(replacements.get(variable, variable), path, new)
        elif old.args and wrt:
            _reject_inside_derivative(old, order)
        if not path or variable not in wrt:
            replacements[old] = new
    if wrt and replacements:
        _rename_bound_variables([node for node in order if node in wrt], order, replacements)
    return substitute([root], replacements)[0]


def _reject_same_name(old: Node, others: set[Node]) -> None:
    if old.legacy_op in LEAVES and any(node.legacy_op in LEAVES and name_of(node) == name_of(old) for node in others):
        raise SymnetError(f"the expression uses another variable named {describe(old)} than the one to substitute for")


def _reject_inside_derivative(old: Node, order: list[Node]) -> None:
    """Replacing z in the derivative of f(z(x)) would cut the chain rule, and give 0."""
    sources = set(topological_sort(old.args))
    for node in order:
        if isinstance(node.op, ops.Derivative) and node.args[1] in sources and old in topological_sort(node.args[:1]):
            raise InsideDerivativeError(
                f"cannot substitute for {describe(old)} inside a derivative with respect to {describe(node.args[1])}, "
                "on which it depends: substitute for that variable instead"
            )


def _conform_value(old: Node, new: Node) -> Node:
    if old.kind != "real" and new.kind == "real":
        raise SymnetError(f"cannot substitute a real value for {describe(old)}, which is {old.kind}")
    try:
        return build.broadcast_to(new, old.shape)
    except ShapeError:
        raise ShapeError(f"cannot substitute shape {new.shape} for {describe(old)}, of shape {old.shape}") from None


def _assign_slice(whole: Node, path: list[Node], value: Node) -> Node:
    """Return `whole` with `value` in the elements that the views and reshapes of `path` select."""
    selected = build.broadcast_to(build.const(1), value.shape)
    for part in path:
        shape = part.args[0].shape
        if isinstance(part.op, ops.Reshape):
            value, selected = build.reshape(value, shape), build.reshape(selected, shape)
        elif any(
            size != 1 and not any(strides[k] for _, strides in part.legacy_attr) for k, size in enumerate(part.shape)
        ):
            raise SymnetError(f"cannot substitute for a broadcast of {describe(path[-1].args[0])}, which repeats it")
        else:
            value, selected = (
                build.view_transpose(value, part.legacy_attr, shape),
                build.view_transpose(selected, part.legacy_attr, shape),
            )
    return build.where(selected > 0, value > 0 if whole.kind == "bool" else value, whole)


def _rename_bound_variables(wrt: list[Node], order: list[Node], replacements: dict[Node, Node]) -> None:
    """Give each variable of differentiation that the substitution affects a node of its own, in `replacements`.

    u'(0) is not a derivative with respect to 0, and a new value that contains x is not to be differentiated too.
    """
    inserted = set(topological_sort(replacements.values()))
    names = {name_of(node) for node in (*order, *inserted)}
    for variable in wrt:
        point = substitute([variable], replacements)[0]
        if point is not variable or variable in inserted:
            candidates = (f"{name_of(variable) or 'x'}_*" + "'" * primes for primes in count())
            name = next(name for name in candidates if name not in names)
            names.add(name)
            point = point if point.kind == "real" else fn.real(point)
            replacements[variable] = Label(name)(point)
