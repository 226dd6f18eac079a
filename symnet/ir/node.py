"""The graph's one node type, and the base class of its operations. The operations themselves are in `ops/`.

A graph describes one example. A node is an op applied to operands, and the op infers the node's type.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

from symnet.errors import VerificationError
from symnet.ir.shapes import Shape, Size
from symnet.ir.types import Kind, TensorType
from symnet.locks import INTERN_LOCK

type Operand = Any  # A node, or a Python or sympy number.

OP_TYPES: dict[str, type[Op]] = {}  # Every op that can be declared or saved, by its mnemonic.


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop's identity. Its counter runs over 0, ..., length - 1, downwards if `reverse`."""

    length: Size
    reverse: bool = False


class Op:
    """An operation with its attributes. Each subclass is a frozen dataclass, whose fields are the attributes.

    Calling an op on nodes makes a node. A subclass that passes `mnemonic=` is registered under that name, which saved
    files and the IR dump use.
    """

    mnemonic: ClassVar[str]

    def __init_subclass__(cls, mnemonic: str | None = None) -> None:
        if mnemonic is not None:
            cls.mnemonic = mnemonic
            OP_TYPES[mnemonic] = cls

    def __call__(self, *operands: Node) -> Node:
        return Node(self, operands)

    def infer_type(self, *operands: Any, **_: Any) -> TensorType:
        """Return the type of the result. Raise ShapeError for operands that a user could have combined by mistake."""
        raise NotImplementedError

    def verify(self, *operands: Any, **_: Any) -> None:
        """Raise VerificationError if the node would be malformed. Constructors rely on their callers for this."""

    def get_loops(self, *operands: Any, **_: Any) -> frozenset[Loop]:
        """Return the loops whose variables the result depends on."""
        loops = NO_LOOPS
        for operand in operands:
            if operand.loops:
                loops |= operand.loops
        return loops

    def get_sizes(self) -> tuple[Size, ...]:
        """Return the sizes among the attributes that the result's shape may not show."""
        return ()


def require(condition: bool, message: str) -> None:
    """Raise VerificationError with `message` unless `condition` holds."""
    if not condition:
        raise VerificationError(message)


class FunctionTable:
    """The scalar functions as attributes: `fn.exp` is an op, and `fn.exp(x)` a node. `functions/` fills it in.

    A name that is a Python keyword takes an underscore, as in `fn.and_`.
    """

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


fn = FunctionTable()


def _make_operator(name: str, is_reflected: bool = False) -> Callable[[Node, Operand], Node]:
    if is_reflected:
        return lambda self, other: getattr(fn, name)(other, self)
    return lambda self, other: getattr(fn, name)(self, other)


class Node[OpType: Op = Any]:
    """Immutable and interned: equal structure is the same object, so `is` compares graphs."""

    __slots__ = ("op", "args", "shape", "kind", "loops", "__weakref__")
    __array_ufunc__ = None  # NumPy's scalars defer to the operators below.
    op: OpType
    args: tuple[Node, ...]
    shape: Shape
    kind: Kind
    legacy_op: ClassVar[Any]  # LEGACY
    legacy_attr: ClassVar[Any]  # LEGACY
    loops: frozenset[Loop]  # The loops whose variables it depends on: it lives in the body of the innermost.

    def __new__(cls, op: OpType, args: tuple[Node, ...]) -> Node[OpType]:
        key = (op, args)
        node = _INTERNED.get(key)
        if node is None:
            node = object.__new__(cls)
            node.op = op
            node.args = args
            node.shape, node.kind = op.infer_type(*args)
            node.loops = op.get_loops(*args)
            with INTERN_LOCK:
                node = _INTERNED.setdefault(key, node)
        return node

    def __repr__(self) -> str:
        return f"<{self.op!r} {self.shape}>"

    __add__ = _make_operator("add")
    __radd__ = _make_operator("add", is_reflected=True)
    __sub__ = _make_operator("sub")
    __rsub__ = _make_operator("sub", is_reflected=True)
    __mul__ = _make_operator("mul")
    __rmul__ = _make_operator("mul", is_reflected=True)
    __truediv__ = _make_operator("div")
    __rtruediv__ = _make_operator("div", is_reflected=True)
    __pow__ = _make_operator("pow")
    __lt__ = _make_operator("lt")
    __gt__ = _make_operator("lt", is_reflected=True)
    __le__ = _make_operator("le")
    __ge__ = _make_operator("le", is_reflected=True)

    def __neg__(self) -> Node:
        return fn.neg(self)


NO_LOOPS: frozenset[Loop] = frozenset()
_INTERNED: WeakValueDictionary[tuple[Op, tuple[Node, ...]], Node] = WeakValueDictionary()
