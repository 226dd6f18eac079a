"""The sympy objects that stand for nodes, so that `sp.tanh(t)` is a small formula however deep t is.

An Input or Param is a symbol. Any other Tensor is an undefined function of its variables, so every algorithm in sympy
sees what it depends on, and substitution only changes the arguments of that call.
"""

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import sympy as sp
from sympy.logic.boolalg import Boolean

from symnet.autodiff import prepare
from symnet.errors import SymnetError
from symnet.frontend import sympy_guards, variables
from symnet.frontend.copying import PickledNode
from symnet.frontend.source_locations import Provenance, get_last_used, record_provenance
from symnet.frontend.sympy_cache import limit_sympy_cache
from symnet.ir import Node, build, evaluate, find_nodes, ops
from symnet.locks import INTERN_LOCK

_SERIALS = itertools.count()  # sympy orders terms by these, and so as they were written.
_SYMBOLS: WeakValueDictionary[Node, NodeSymbol] = WeakValueDictionary()
_BODIES: WeakValueDictionary[Node, Body] = WeakValueDictionary()


def to_sympy(node: Node) -> sp.Basic:
    """Return the sympy object for `node`. A plain scalar symbol or a number goes back to being itself."""
    if (isinstance(node.op, ops.Placeholder) and not node.shape) or (
        isinstance(node.op, ops.Const) and node.kind != "bool"
    ):
        return node.legacy_attr
    limit_sympy_cache(node)
    if isinstance(node.op, ops.Input | ops.Param):
        return NodeSymbol(node)
    body = Body(node)
    body._provenance = get_last_used(node) or record_provenance(node)  # It outlives the Tensor that sympy was given.
    return TensorCall(body)


def contains_tensor(value: Any) -> bool:
    """Whether `value` is a sympy object with a Tensor in it. Shared subtrees are visited once."""
    pending = [value] if _SYMBOLS or _BODIES else []
    visited = set()
    while pending:
        part = pending.pop()
        if isinstance(part, _TensorHooks):
            return True
        if isinstance(part, sp.Basic) and id(part) not in visited:
            visited.add(id(part))
            pending.extend(part._args)
    return False


class _TensorHooks:
    """The hooks that both kinds of object need. Each is real and no more: assumptions would delete branches."""

    __slots__ = ()

    @property
    def _diff_wrt(self) -> bool:
        node = _lift(self)
        is_scalar_variable = node.legacy_op in variables.LEAVES and not node.shape
        if not is_scalar_variable:
            sympy_guards.guard_variable(variables.describe(node))
        return is_scalar_variable

    def _eval_derivative(self, variable: sp.Basic) -> sp.Basic:
        if variable == self:
            return sp.S.One
        return to_sympy(variables.derivative(_lift(self), _lift(variable)))

    def _eval_derivative_n_times(self, variable: sp.Basic, order: int) -> sp.Basic:
        result: Any = self
        for _ in range(order):
            result = result._eval_derivative(variable)
        return result

    def _eval_transpose(self) -> sp.Basic:
        node = _lift(self)
        return to_sympy(build.transpose(node, range(len(node.shape))[::-1]))

    _eval_adjoint = _eval_transpose

    def _eval_subs(self, old: sp.Basic, new: sp.Basic) -> sp.Basic | None:
        """Substitute for an intermediate value or a slice. For a variable, sympy goes on to the arguments."""
        if old.is_symbol or not _contains(self, old):
            return None
        try:
            return to_sympy(variables.replace(_lift(self), {_lift(old): _lift(new)}))
        except variables.InsideDerivativeError:
            if not new.is_Dummy:
                raise
            raise SymnetError(  # `sp.integrate` renames u, also inside u'.
                "sympy cannot evaluate an Integral over a variable inside a Tensor: integrate in plain symbols and "
                "substitute Tensors afterwards, or sum over points"
            ) from None

    def xreplace(self, rule: Any) -> sp.Basic:
        return self._xreplace(rule)[0]

    def _xreplace(self, rule: Any) -> tuple[sp.Basic, bool]:
        if isinstance(rule, dict) and self not in rule:
            rule = {_sympify(old) if _is_tensor(old) else old: new for old, new in rule.items()}
            if self not in rule and any(isinstance(old, TensorCall) and _contains(self, old) for old in rule):
                values = {_lift(old): _lift(new) for old, new in rule.items() if _contains(self, old)}
                return to_sympy(variables.replace(_lift(self), values)), True
        return sp.Basic._xreplace(self, rule)

    def _eval_as_leading_term(self, x: sp.Basic, *args: Any, **hints: Any) -> Any:
        if x != self and self.has(x):  # type: ignore[attr-defined]
            sympy_guards.reject_limit()
        return self

    _eval_nseries = _eval_as_leading_term


class NodeSymbol(_TensorHooks, sp.Symbol):
    """An Input or a Param. Two are equal only if they are the same declaration, whatever their names."""

    __slots__ = ("node", "serial", "__weakref__")
    node: Node
    serial: int

    def __new__(cls, node: Node) -> NodeSymbol:
        with INTERN_LOCK:
            symbol = _SYMBOLS.get(node)
            if symbol is None:
                symbol = _SYMBOLS[node] = sp.Symbol.__xnew__(cls, node.op.name, real=True)  # `__new__` caches by name.
                symbol.node = node
                symbol.serial = next(_SERIALS)
        return symbol

    def _hashable_content(self) -> tuple[Any, ...]:
        return (self.serial,)

    def sort_key(self, order: Any = None) -> tuple[Any, ...]:
        return self.class_key(), (2, (self.name, self.serial)), sp.S.One.sort_key(), sp.S.One

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return NodeSymbol, (PickledNode(self.node),)

    @property
    def free_symbols(self) -> set[sp.Basic]:
        sympy_guards.guard_derivative([self])
        return {self}

    def _sympystr(self, printer: Any) -> str:
        return _make_unique(self.name, self.serial, printer)


class Body(sp.AtomicExpr):
    """The graph of a TensorCall."""

    is_commutative = True
    _provenance: Provenance
    node: Node
    serial: int

    def __new__(cls, node: Node) -> Body:
        with INTERN_LOCK:
            body = _BODIES.get(node)
            if body is None:
                body = _BODIES[node] = sp.AtomicExpr.__new__(cls)
                body.node = node
                body.serial = next(_SERIALS)
        return body

    @cached_property
    def parameters(self) -> tuple[sp.Basic, ...]:
        """The variables of the graph. They are listed only on demand, since a network has many."""
        symbols = [NodeSymbol(x) if isinstance(x, Node) else x for x in variables.find_variables(self.node)]
        return tuple(sorted(symbols, key=lambda symbol: symbol.name))

    @property
    def name(self) -> str:
        return variables.name_of(self.node) or f"tensor{list(self.node.shape)}"

    def _hashable_content(self) -> tuple[Any, ...]:
        return (self.serial,)

    def sort_key(self, order: Any = None) -> tuple[Any, ...]:
        return self.class_key(), (2, (self.name, self.serial)), sp.S.One.sort_key(), sp.S.One

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Body, (PickledNode(self.node),)

    def _print_name(self, printer: Any, **settings: Any) -> Any:
        return printer._print(sp.Symbol(self.name))

    _latex = _pretty = _print_name

    def _sympystr(self, printer: Any) -> str:
        return _make_unique(self.name, self.serial, printer)


class TensorCall(_TensorHooks, sp.Function):
    """`TensorCall(body, *arguments)` is the graph with one argument in the place of each of `body.parameters`.

    Without arguments it is the graph itself. The substitution is done when the call is lifted.
    """

    is_real = True
    is_commutative = True
    is_number = False
    kind = sp.core.kind.NumberKind

    def __new__(cls, body: Body, *arguments: Any, **options: Any) -> TensorCall:
        if not isinstance(body, Body):
            raise SymnetError("sympy cannot take a Tensor apart: do this in plain symbols, and substitute afterwards")
        values = tuple(map(_sympify, arguments))
        subclass = ConditionCall if body.node.kind == "bool" else TensorCall
        return sp.Expr.__new__(subclass, body, *(values if values and values != body.parameters else ()))

    @property
    def body(self) -> Body:
        return self._args[0]

    @property
    def args(self) -> tuple[sp.Basic, ...]:
        sympy_guards.guard_limit(self)
        return (self.body, *(self._args[1:] or self.body.parameters))

    @property
    def substitutions(self) -> dict[sp.Basic, sp.Basic]:
        """The argument for each parameter that has been replaced."""
        pairs = zip(self.body.parameters, self._args[1:]) if self._args[1:] else ()
        return {parameter: argument for parameter, argument in pairs if parameter != argument}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _restore_call, (self.body, self.substitutions)

    @property
    def free_symbols(self) -> set[sp.Basic]:
        symbols = set().union(*(argument.free_symbols for argument in self.args))
        sympy_guards.guard_derivative(symbols)
        return symbols

    def _has_matcher(self) -> Callable[[sp.Basic], bool]:
        """What `expression.has(self)` asks of each part of the expression."""
        return lambda part: isinstance(part, _TensorHooks) and _contains(part, self)

    def _eval_evalf(self, precision: int) -> sp.Float | None:
        """A scalar whose variables have all been given numbers is evaluated, in float64."""
        if self.body.node.shape or self.body.node.kind == "bool" or self.free_symbols:
            return None
        node = _lift(self)
        if node.loops or find_nodes([node], ops.RuntimeScalar):
            return None
        return sp.Float(float(evaluate(prepare([node]), {})[0]))

    def coeff(self, x: Any, *args: Any, **options: Any) -> sp.Expr:
        if self != sp.sympify(x) and self.has(x):
            raise SymnetError("sympy cannot find a coefficient inside a Tensor: use sp.diff, or plain symbols")
        return super().coeff(x, *args, **options)

    def inverse(self, argindex: int = 1) -> NoReturn:
        """What `sp.solve` asks for."""
        raise SymnetError("sympy cannot solve for a variable inside a Tensor: solve the equation in plain symbols")

    def _reject_printer(self, printer: Any) -> NoReturn:
        raise SymnetError("sympy cannot generate code for a Tensor: use sn.compile(output=...) and model.predict")

    _pythoncode = _mpmathcode = _numpycode = _scipycode = _sympycode = _lambdacode = _reject_printer


class ConditionCall(TensorCall, Boolean):
    """A call that `sp.Piecewise` and `sp.And` accept as a condition."""

    binary_symbols: frozenset[sp.Basic] = frozenset()


def _restore_call(body: Body, substitutions: dict[sp.Basic, sp.Basic]) -> TensorCall:
    return TensorCall(body, *(substitutions.get(parameter, parameter) for parameter in body.parameters))


def _make_unique(name: str, serial: int, printer: Any) -> str:
    """Two `sp.Subs` are equal if a printer of their own gives their points the same text."""
    return f"{name}#{serial}" if type(printer).__qualname__.startswith("Subs.") else name


def _contains(tensor: Any, value: sp.Basic) -> bool:
    if not isinstance(value, sp.Expr) or value.is_number:
        return False
    try:
        return variables.depends_on(_lift(tensor), _lift(value))
    except SymnetError:  # What cannot be compiled, such as an undefined function, is not in a graph.
        return False


def _is_tensor(value: Any) -> bool:
    return isinstance(getattr(value, "node", None), Node)


def _sympify(value: Any) -> sp.Basic:
    """`xreplace` converts neither the keys nor the values of its rule."""
    return value if isinstance(value, sp.Basic) and not _is_tensor(value) else to_sympy(_lift(value))


def _lift(value: Any) -> Node:
    from symnet.frontend.lifting import lift  # Which imports this module.

    return lift(value)
