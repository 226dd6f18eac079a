"""Rules that keep products and quotients of gamma functions exact at integers, and finite where poles cancel."""

from fractions import Fraction
from itertools import product

from symnet.ir import Node
from symnet.rewrite.exponentials import GAMMAS, exponential_factors, multiplied
from symnet.rewrite.fingerprint import fingerprint, fraction
from symnet.rewrite.parts import ONE, factors, leaves, number, terms, times, without_factors, without_terms
from symnet.rewrite.peek import core, head, opened
from symnet.rewrite.rule import DEFINED, Rule, f, functions_in_factors, procedure, x, y


def _split_offset(node: Node) -> tuple[int, Fraction | int]:
    """Return the sum of the constant terms of `node`, after the fingerprint of the others."""
    constants = [(part, value) for part in leaves(terms(node)) if (value := fraction(core(part.node))) is not None]
    rest = without_terms(node, [part for part, _ in constants])
    return fingerprint(rest), sum(part.weight * value for part, value in constants)


@procedure(["mul", "div"], f.gamma(x + 2) / f.gamma(x), f.rising_factorial(x, 2), DEFINED)
def gamma_over_shifted_gamma(node: Node) -> Node | None:
    """For arguments that differ by an integer. The base is the one without an offset, which is not rounded."""
    for numerator, denominator in product(functions_in_factors(node).get("gamma", ()), repeat=2):
        if (numerator.weight, denominator.weight) != (1, -1):
            continue
        a, b = opened(numerator.node).args[0], opened(denominator.node).args[0]
        (a_rest, a_offset), (b_rest, b_offset) = _split_offset(a), _split_offset(b)
        shift = a_offset - b_offset
        if a_rest == b_rest and shift % 1 == 0:
            rest = without_factors(node, [numerator, denominator])
            if a_offset == 0:
                return times(rest, f.rising_factorial(a, number(-shift)), -1)
            return times(rest, f.rising_factorial(b, number(shift)))
    return None


_MERGED = f.gamma_sign(x) / f.gamma_sign(y) * f.exp(f.log_abs_gamma(x) - f.log_abs_gamma(y))


@procedure(
    ["mul", "div"], f.gamma(x) / f.gamma(y), f.gamma_product(_MERGED, f.held(f.gamma(x)) / f.held(f.gamma(y))), DEFINED
)
def product_of_gammas(node: Node) -> Node | None:
    """Merge them into one exponential, and keep the direct product too, hidden from the rules by `held`."""
    if sum(head(core(part.node)) in GAMMAS for part in leaves(factors(node))) < 2:
        return None
    found = exponential_factors(node)
    if len(found) < 2 or not all(head(core(part.node)) in GAMMAS and part.weight % 1 == 0 for part, _ in found):
        return None
    gammas = direct = ONE
    for part, _ in sorted(found, key=lambda pair: pair[0].weight < 0):
        gammas = times(gammas, part.node, part.weight)
        direct = times(direct, f.held(part.node), part.weight)
    merged = multiplied(gammas, exponential_factors(gammas))
    value = f.gamma_product(times(merged.weight, f.exp(merged.exponent)), direct)
    return times(without_factors(node, [part for part, _ in found]), value)


RULES: list[Rule] = [gamma_over_shifted_gamma, product_of_gammas]
