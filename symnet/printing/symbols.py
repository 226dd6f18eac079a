"""Who gets which symbol. No two things share one, whatever the user called them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import NamedTuple

import sympy as sp

from symnet.ir import Label, Loop, Node, ops, transform
from symnet.ir.shapes import find_symbols
from symnet.printing.forms import Name
from symnet.printing.spelling import REPEAT, Spelling, digits, repeated, spell

AXIS_LETTERS = ("i", "j", "k", "l", "m", "n", "p", "q", "r", "a", "b", "c", "d")
STEP_LETTERS = ("t", "tau", "nu")
# The letter that textbooks use, and the word to use if the user has taken that letter.
FUNCTION_NAMES = {
    "sigmoid": ("sigma", "sigmoid"),
    "normal_cdf": ("Phi", "normcdf"),
    "normal_pdf": ("varphi", "normpdf"),
    "gamma": ("Gamma", "gamma"),
    "polygamma": ("psi", "polygamma"),
    "stop_gradient": ("stopgrad",),
    "atan2": (r"\text{atan2}",),
    "asin": ("arcsin",),
    "acos": ("arccos",),
    "atan": ("arctan",),
    "asinh": ("arcsinh",),
    "acosh": ("arccosh",),
    "atanh": ("arctanh",),
}


class Symbol(NamedTuple):
    """A value's name, and the loops whose steps index it, outermost first."""

    name: sp.Symbol
    loops: tuple[Loop, ...] = ()


class Namespace:
    """Hands out names. Make it with all of the user's, so that automatic names keep clear of them."""

    def __init__(self, users: Iterable[Spelling]) -> None:
        users = list(users)
        self._bases = {spelling.base.plain for spelling in users}
        self._stems = {  # Of x_{1,2}: x_1 and x.
            (s.base.plain, s.sup.plain, ",".join(parts[:k]))
            for s in users
            if s.sub.plain
            for parts in [s.sub.plain.split(",")]
            for k in range(len(parts))
        }
        self._taken: set[str] = set()
        self._repeats: Counter[Spelling] = Counter()
        self._chosen: dict[tuple[str, ...], str] = {}
        self._indices: dict[tuple[str, ...], list[Name]] = {}

    def uses(self, base: str) -> bool:
        return base in self._bases

    def claim(self, wanted: Spelling) -> Name:
        """This spelling; or h_(2), h_(3), ... for later values that ask for h."""
        spelling = wanted
        while spelling.plain in self._taken:
            self._repeats[wanted] += 1
            spelling = repeated(wanted, self._repeats[wanted] + 1)
        self._taken.add(spelling.plain)
        return Name(spelling, bracketed=(spelling.base.plain, spelling.sup.plain, spelling.sub.plain) in self._stems)

    def unused(self, *choices: str) -> str:
        """The first choice whose letter nothing else uses, and the same one each time."""
        if choices not in self._chosen:
            candidates = chain(choices, (choices[0] + "'" * k for k in count(1)))
            self._chosen[choices] = chosen = next(c for c in candidates if not self.uses(spell(c).base.plain))
            self._bases.add(spell(chosen).base.plain)
        return self._chosen[choices]

    def letter(self, *choices: str) -> Spelling:
        return spell(self.unused(*choices))

    def numbered(self, *choices: str) -> Name:
        """u^(1), u^(2), ..."""
        letter = self.letter(*choices)
        self._repeats[letter] += 1
        return self.claim(letter._replace(sup=digits(f"({self._repeats[letter]})")))

    def function(self, key: str) -> Name:
        *letters, word = FUNCTION_NAMES.get(key, (key,))
        return Name(spell(next((c for c in letters if not self.uses(spell(c).plain)), word)))

    def index(self, letters: tuple[str, ...], busy: Iterable[sp.Basic]) -> Name:
        """The first of these letters that is neither a value's name nor an index in use."""
        known, busy = self._indices.setdefault(letters, []), set(busy)
        while not (free := [name for name in known if name not in busy]):
            known.append(Name(self.letter(*letters, *[letters[0]] * len(known))))
        return free[0]


def numbered_apart(roots: Sequence[Node]) -> list[Node]:
    """Give each value a name of its own. An adjoint is labelled by name, so a layer called twice needs this for δ."""
    seen: Counter[Label] = Counter()

    def numbered(node: Node) -> Node | None:
        if not isinstance(node.op, ops.Label):
            return None
        seen[node.legacy_attr] += 1
        label = replace(node.legacy_attr, name=f"{node.op.name}{REPEAT}{seen[node.legacy_attr]}")
        return label(node.args[0]) if seen[node.legacy_attr] > 1 else None

    return transform(roots, numbered)


def given_name(node: Node) -> str:
    """What the user called a leaf or a named value."""
    return str(getattr(node.legacy_attr, "name", node.legacy_attr))


def user_spellings(nodes: Sequence[Node]) -> list[Spelling]:
    """Every name that the user gave: to leaves, to values and to sizes."""
    sizes = [
        size for node in nodes for size in ((node.legacy_attr,) if isinstance(node.op, ops.SizeValue) else node.shape)
    ]
    names = [
        given_name(node)
        for node in nodes
        if isinstance(node.op, ops.Input | ops.Param | ops.Placeholder | ops.RuntimeScalar | ops.Label)
    ]
    return [spell(name) for name in dict.fromkeys([*names, *(size.name for size in find_symbols(set(sizes)))])]
