"""sympy's real functions, lifted: they give a Tensor at once, and sympy evaluates nothing on the way."""

from collections.abc import Callable
from functools import partial

from symnet.frontend.lifting import lift
from symnet.frontend.masks import convert_to_condition
from symnet.frontend.scalars import SCALARS
from symnet.frontend.tensor import Tensor, Value, apply_elementwise
from symnet.ir import Node, build, legacy


def _lifted(name: str, arity: int = 1, function: Callable[..., Node] | None = None) -> Callable[..., Tensor]:
    combine = function or SCALARS.get(name) or partial(legacy.apply, name)

    def lifted(*operands: Value) -> Tensor:
        if len(operands) != arity:
            raise TypeError(f"{name}() takes {arity} operand(s), but {len(operands)} were given")
        return apply_elementwise(name, combine, operands)

    lifted.__name__ = lifted.__qualname__ = name
    lifted.__doc__ = f"{name}, element by element."
    return lifted


exp = _lifted("exp")
expm1 = _lifted("expm1")
log = _lifted("log")
log1p = _lifted("log1p")
log2 = _lifted("log2")
log10 = _lifted("log10")
sqrt = _lifted("sqrt")
abs = _lifted("abs")
sign = _lifted("sign")
floor = _lifted("floor")
ceil = _lifted("ceil")
sin = _lifted("sin")
cos = _lifted("cos")
tan = _lifted("tan")
asin = _lifted("asin")
acos = _lifted("acos")
atan = _lifted("atan")
sinc = _lifted("sinc")
sinh = _lifted("sinh")
cosh = _lifted("cosh")
tanh = _lifted("tanh")
asinh = _lifted("asinh")
acosh = _lifted("acosh")
atanh = _lifted("atanh")
sigmoid = _lifted("sigmoid")
softplus = _lifted("softplus")
erf = _lifted("erf")
erfc = _lifted("erfc")
gamma = _lifted("gamma")
loggamma = _lifted("loggamma")
ceiling = ceil
atan2 = _lifted("atan2", 2)
hypot = _lifted("hypot", 2)
logaddexp = _lifted("logaddexp", 2)
xlogy = _lifted("xlogy", 2)
maximum = _lifted("maximum", 2, SCALARS["Max"])
minimum = _lifted("minimum", 2, SCALARS["Min"])


def clip(t: Value, low: Value = None, high: Value = None) -> Tensor:
    """A bound of None is no bound."""
    t = Tensor(t) if low is None else maximum(t, low)
    return t if high is None else minimum(t, high)


def where(condition: Value, yes: Value, no: Value) -> Tensor:
    """Select `yes` where `condition` is true and `no` elsewhere. The condition holds booleans or integers.

    A NaN in the branch not taken reaches neither the value nor the gradient.
    """
    return apply_elementwise("where", build.where, (convert_to_condition(lift(condition)), yes, no))
