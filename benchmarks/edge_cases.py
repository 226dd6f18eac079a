"""Count the awkward formulas whose value and gradient symnet, PyTorch and JAX get right, in float64.

Each library gets the formula as sympy holds it, operation by operation. Run: python benchmarks/edge_cases.py
"""

import json
import math
import operator
from functools import reduce
from pathlib import Path

import jax
import jax.numpy as jnp
import sympy as sp
import torch

import symnet as sn

CASES = Path(__file__).parents[1] / "tests" / "edge_cases.json"
SYMBOLS = {name: sp.Symbol(name, real=True) for name in "xy"}
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def interpret(expr, values, xp):
    """The formula in an array library: torch or jax.numpy."""
    if expr.is_Symbol:
        return values[expr.name]
    if expr.is_number or expr is sp.true:
        return xp.asarray(True) if expr is sp.true else xp.asarray(float(expr), dtype=xp.float64)
    if isinstance(expr, sp.Piecewise):
        pieces = [[interpret(part, values, xp) for part in piece] for piece in expr.args]
        return reduce(lambda rest, piece: xp.where(piece[1], piece[0], rest), pieces[-2::-1], pieces[-1][0])
    args = [interpret(arg, values, xp) for arg in expr.args]
    if expr.is_Relational:
        return COMPARISONS[expr.rel_op](*args)
    if expr.is_Pow and expr.exp.is_number:  # As a user would write it: with a plain number, sqrt or a division.
        exponent = int(expr.exp) if expr.exp.is_Integer else float(expr.exp)
        return xp.sqrt(args[0]) if exponent == 0.5 else 1 / args[0] if exponent == -1 else args[0] ** exponent
    if isinstance(expr, sp.Heaviside):
        return (1 + xp.sign(args[0])) / 2
    chains = {sp.Add: operator.add, sp.Mul: operator.mul, sp.Pow: operator.pow, sp.Max: xp.maximum, sp.Min: xp.minimum}
    return reduce(chains[expr.func], args) if expr.func in chains else getattr(xp, expr.func.__name__.lower())(*args)


def with_symnet(expr, point):
    value, slopes = sn.compile(expr, params={SYMBOLS[name]: at for name, at in point.items()}).value_and_grad({})
    return value, {name: slopes[name] for name in point}


def with_torch(expr, point):
    values = {name: torch.tensor(at, dtype=torch.float64, requires_grad=True) for name, at in point.items()}
    value = interpret(expr, values, torch)
    slopes = torch.autograd.grad(value, list(values.values()), materialize_grads=True)
    return value.item(), dict(zip(point, slopes))


def with_jax(expr, point):
    return jax.value_and_grad(lambda values: interpret(expr, values, jnp))(point)


def is_right(case, method):
    value, slopes = method(sp.parse_expr(case["expr"], dict(SYMBOLS)), case["at"])
    pairs = [(value, case["value"]), *((slopes[name], truth) for name, truth in case["grad"].items())]
    return all(math.isclose(float(found), truth, rel_tol=1e-9, abs_tol=1e-70) for found, truth in pairs)


def main():
    jax.config.update("jax_enable_x64", True)
    cases = json.loads(CASES.read_text())
    methods = {"symnet": with_symnet, "PyTorch": with_torch, "JAX": with_jax}
    right = {name: [case for case in cases if is_right(case, method)] for name, method in methods.items()}
    print(f"{'kind':22}{'cases':>9}" + "".join(f"{name:>9}" for name in methods))
    for kind in [*dict.fromkeys(case["kind"] for case in cases), "all"]:
        counts = [sum(kind in (case["kind"], "all") for case in group) for group in (cases, *right.values())]
        print(f"{kind:22}" + "".join(f"{count:9}" for count in counts))
    for case in cases:
        if case not in right["symnet"]:
            print(f"symnet is wrong on {case['id']}: {case['expr']} at {case['at']}")


if __name__ == "__main__":
    main()
