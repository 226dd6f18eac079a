"""NumPy's own functions on a Tensor, as in np.exp(t) and np.sum(t): each is passed on to symnet's."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

from symnet.errors import SymnetError
from symnet.frontend import arrays, elementwise, reductions
from symnet.frontend.scalar_reductions import make_batch_error, tag_reduction
from symnet.frontend.tensor import Tensor, Value


def _on_tensors(operation: Callable[..., Any]) -> Callable[..., Tensor]:
    """The operators of an array come this way too, so the first operand has to stop being one."""
    return lambda first, *others: operation(Tensor(first), *others)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """NumPy's third argument is not keepdims."""
    return lambda a, axis=None, *, keepdims=False: reduce(a, axis, keepdims)


def _dot(a: Value, b: Value) -> Tensor:
    a, b = Tensor(a), Tensor(b)
    if b.ndim > 2:
        raise SymnetError("np.dot takes a Tensor of at most two axes as its second operand: use @ or sn.einsum")
    return a @ b if a.ndim and b.ndim else a * b


def _variance(a: Value, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    a = Tensor(a)
    if reduction := tag_reduction("variance", a.node):
        raise make_batch_error(reduction)
    return ((a - a.mean(axis, keepdims=True)) ** 2).mean(axis, keepdims)


_OPERATORS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "power": "pow",
    "matmul": "matmul",
    "negative": "neg",
    "absolute": "abs",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
    "bitwise_and": "and_",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
    "invert": "invert",
}
# Not sinc, which NumPy scales by π.
_ELEMENTWISE = "exp expm1 log log1p log2 log10 logaddexp sqrt hypot sign floor ceil maximum minimum clip where"
_CIRCULAR = "sin cos tan sinh cosh tanh"

CALLS: dict[str, Callable[..., Tensor]] = {
    **{name: _on_tensors(getattr(operator, own)) for name, own in _OPERATORS.items()},
    **{name: getattr(elementwise, name) for name in f"{_ELEMENTWISE} {_CIRCULAR}".split()},
    **{f"arc{name}": getattr(elementwise, f"a{name}") for name in f"{_CIRCULAR} tan2".split()},
    **{name: _reduction(getattr(reductions, name)) for name in ["sum", "mean", "max", "min", "argmax", "argmin"]},
    **{name: getattr(arrays, name) for name in ["stack", "einsum", "outer", "broadcast_to"]},
    "concatenate": arrays.concat,
    "square": lambda t: t**2,
    "dot": _dot,
    "var": _variance,
    "std": lambda a, axis=None, *, keepdims=False: elementwise.sqrt(_variance(a, axis, keepdims=keepdims)),
    "norm": lambda x, *, axis=None, keepdims=False: elementwise.sqrt((x**2).sum(axis, keepdims)),
    "reshape": lambda a, shape: a.reshape(shape),
    "ravel": Tensor.flatten,
    "transpose": lambda a, axes=None: a.T if axes is None else a.transpose(*axes),
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a: a.size,
    # scipy.special's are NumPy's ufuncs too.
    **{name: getattr(elementwise, name) for name in ["erf", "erfc", "gamma", "xlogy"]},
    "expit": elementwise.sigmoid,
    "gammaln": elementwise.loggamma,
}


def call(name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    if name not in CALLS:
        raise SymnetError(f"a Tensor has no values until the model runs, and symnet has nothing like NumPy's {name}")
    try:
        inspect.signature(CALLS[name]).bind(*args, **keywords)
    except TypeError as error:
        raise SymnetError(f"on a Tensor, NumPy's {name} does not take these arguments: {error}") from None
    return CALLS[name](*args, **keywords)
