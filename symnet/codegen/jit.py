"""The decorators of a generated module: kernels become LLVM functions, and numba calls a routine that calls them."""

import platform
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llvmlite import binding

from symnet.codegen.arrays import Array, Pointer, offset
from symnet.codegen.assembly import Module, current
from symnet.codegen.pipeline import Routine, machine
from symnet.codegen.vector import Vec
from symnet.lower.plan import Target

TYPES = {"float32": ("float", "i32", 4), "float64": ("double", "i64", 8)}
LONG_ROUTINE = 1500  # Instructions. LLVM's register allocator takes more than linear time on a longer list of calls.


@cache
def features() -> frozenset[str]:
    listed = {feature[1:] for feature in machine()[2].split(",") if feature.startswith("+")}
    return frozenset(listed | ({"sse2"} if platform.machine().lower() in ("x86_64", "amd64") else set()))


def target(dtype: str) -> Target:
    size = 64 if "avx512f" in features() else 32 if "avx" in features() else 16
    return Target(size // TYPES[dtype][2], 16 if "sse2" in features() and size < 64 else 32, TYPES[dtype][2])


def kernel(lanes: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Makes a function that is written once, however often it is called. Annotations say what its parameters are."""
    return lambda body: partial(_call, body, lanes)


def _call(body: Callable[..., None], lanes: int, *arguments: Any) -> None:
    module, kinds = current().module, body.__annotations__.values()
    if body.__name__ not in module.definitions:
        parameters = [f"{'i64' if kind is int else 'ptr'} %p{k}" for k, kind in enumerate(kinds)]
        with module.define(body.__name__, parameters, "noinline"):
            current().lanes = lanes
            body(*(_parameter(kind, f"%p{k}") for k, kind in enumerate(kinds)))
    values = (f"ptr {a.name}" if isinstance(a, Pointer) else str(offset(a)) for a in arguments)
    current().store(f"call void @{body.__name__}({', '.join(values)})")


def _parameter(kind: type, name: str) -> Vec | Pointer | Array:
    return Vec(name, "i64") if kind is int else Pointer(name, "i64") if kind is Pointer else kind(name)


def routine(dtype: str) -> Callable[[Callable[..., None]], Routine]:
    """Makes a function of the table's address, the thread and the step callable from numba."""

    def decorate(body: Callable[..., None]) -> Routine:
        name = f"{body.__module__}.{body.__name__}"
        return Routine(name, partial(_assembled, name, body, dtype))

    return decorate


def _assembled(name: str, body: Callable[..., None], dtype: str) -> binding.ModuleRef:
    module = Module(*TYPES[dtype][:2], target(dtype).lanes, features())
    parameters = ["%table", "%thread", "%step"]
    with module.define(name, [f"i64 {parameter}" for parameter in parameters], "noinline", linkage=""):
        body(*(Vec(parameter, "i64") for parameter in parameters))
        long = len(current().lines) > LONG_ROUTINE
    if long:
        module.definitions[name] = module.definitions[name].replace("noinline", "noinline optnone", 1)
    assembled = binding.parse_assembly(str(module))
    assembled.triple = machine()[0]
    return assembled
