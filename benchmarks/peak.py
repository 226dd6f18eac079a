"""The machine's peak: a loop of independent vector multiply-adds in float32, on every core at once."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from symnet.codegen.jit import target

LANES, REGISTERS = target("float32").lanes, target("float32").registers
CHAINS = REGISTERS * 3 // 4  # Enough to hide the latency, and few enough to stay in registers.
ROUNDS = 4_000_000


def _emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
    rounds, number = arguments
    vector = ir.VectorType(ir.FloatType(), LANES)
    name, first = f"llvm.fmuladd.v{LANES}f32", ir.Constant(ir.IntType(32), 0)
    fma = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector] * 3), name)
    factor = builder.insert_element(ir.Constant(vector, [0.5] * LANES), number, first)
    chains = [cgutils.alloca_once_value(builder, ir.Constant(vector, [float(k)] * LANES)) for k in range(CHAINS)]
    with cgutils.for_range(builder, rounds):
        for chain in chains:
            builder.store(builder.call(fma, [builder.load(chain), factor, factor]), chain)
    total = factor
    for chain in chains:
        total = builder.fadd(total, builder.load(chain))
    # Every lane is used, or LLVM would narrow the loop.
    result = number
    for lane in range(LANES):
        result = builder.fadd(result, builder.extract_element(total, ir.Constant(ir.IntType(32), lane)))
    return result


@intrinsic
def _multiply_adds(typing_context: Any, rounds: Any, number: Any) -> Any:
    return types.float32(types.int64, types.float32), _emit


@njit("float32(int64, float32)", nogil=True)
def _spin(rounds: int, number: float) -> float:
    return _multiply_adds(rounds, number)  # type: ignore[call-arg]


def _spin_on(core: int) -> None:
    os.sched_setaffinity(0, {core})  # Of this thread. Left alone, two may share a core for the whole of a short try.
    _spin(ROUNDS, 0.25)


def flops(tries: int) -> float:
    """A second, in the best of so many tries."""
    cores, seconds = os.sched_getaffinity(0), []
    with ThreadPoolExecutor(len(cores)) as pool:
        for _ in range(tries):
            began = time.perf_counter()
            list(pool.map(_spin_on, cores))
            seconds.append(time.perf_counter() - began)
    return 2 * LANES * CHAINS * ROUNDS * len(cores) / min(seconds)
