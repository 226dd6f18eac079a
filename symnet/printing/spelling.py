r"""How a name is written. A little TeX is understood (`W^{(1)}`, `\hat y`, `theta_0`); anything else is inert text."""

import re
import unicodedata
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple


class Text(NamedTuple):
    """One piece of writing, as math-mode LaTeX and as Unicode."""

    tex: str
    plain: str


NOTHING = Text("", "")
REPEAT = "\uf8f0"  # A private character, between a name and the number that tells it from its namesakes.
LONGEST = 60  # Characters of a name that are shown.

GREEK = dict(
    zip(
        re.findall(
            r"\w+",
            "alpha beta gamma delta epsilon varepsilon zeta eta theta vartheta iota kappa lambda mu nu xi pi rho sigma "
            "tau upsilon phi varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega ell",
        ),
        "αβγδϵεζηθϑικλμνξπρστυϕφχψωΓΔΘΛΞΠΣΥΦΨΩℓ",
        strict=True,
    )
)
# A command of one argument, and the combining mark that stands for it in Unicode.
ACCENTS = {"hat": "\u0302", "tilde": "\u0303", "bar": "\u0304", "dot": "\u0307", "ddot": "\u0308", "vec": "\u20d7"}
ACCENTS |= {"mathbf": "", "boldsymbol": "", "mathcal": ""}
# These are written in math mode, because renderers disagree about escapes inside \text.
ESCAPES = {c: "\\" + c for c in "%&#_${}"} | {c: "{" + c + "}" for c in "<>|-"}
ESCAPES |= {"\\": r"{\backslash}", "^": r"{\wedge}", "~": r"{\sim}", "`": r"{\text{'}}", " ": "\\ "}

_COMMANDS = {letter: name for name, letter in GREEK.items()}
_WORD = rf"\\[A-Za-z]+|[A-Za-z]+|[{''.join(_COMMANDS)}]"
_UPRIGHT = r"\\(?:text|mathrm)\{(?P<upright>[A-Za-z0-9]+)\}"
_HEAD = re.compile(
    rf"(?:\\(?P<accent>{'|'.join(ACCENTS)})(?:\{{(?P<braced>{_WORD})\}}| (?P<spaced>{_WORD}))"
    rf"|{_UPRIGHT}|(?P<word>{_WORD}))"
    r"(?P<digits>[0-9]*)(?P<primes>'*)"
)
_SCRIPT = re.compile(r"([_^])(?:\{((?:[^{}]|\{[^{}]*\})+)\}|([^_^{}]+))")
_TOKEN = re.compile(rf"{_UPRIGHT}|(?P<word>{_WORD})|[0-9]+|[(),+*-]| +")


class Spelling(NamedTuple):
    base: Text
    sub: Text = NOTHING
    sup: Text = NOTHING

    @property
    def tex(self) -> str:
        return self.base.tex + "".join(f"{m}{{{s.tex}}}" for m, s in (("_", self.sub), ("^", self.sup)) if s.tex)

    @property
    def plain(self) -> str:
        return self.base.plain + "".join(script(m, s.plain) for m, s in (("_", self.sub), ("^", self.sup)) if s.plain)


def script(mark: str, content: str) -> str:
    """A subscript or superscript in Unicode: bare where its end is plain to see."""
    return mark + (content if re.fullmatch(r"\w+|\([^()]*\)", content) else f"{{{content}}}")


def joined(*pieces: Text, comma: bool = True) -> Text:
    pieces, glue = tuple(piece for piece in pieces if piece.plain), "," if comma else ""
    spaced = (p.tex + " " * bool(re.search(r"\\[A-Za-z]+$", p.tex)) for p in pieces[:-1])  # A space ends a command.
    return Text(glue.join([*spaced, *(p.tex for p in pieces[-1:])]), glue.join(p.plain for p in pieces))


def digits(text: str) -> Text:
    """Digits and brackets, which read the same in both."""
    return Text(text, text)


@lru_cache(maxsize=4096)
def spell(name: str) -> Spelling:
    stem, mark, number = name.rpartition(REPEAT)
    if mark and stem and number.isascii() and number.isdigit():
        return repeated(spell(stem), int(number))
    return (len(name) <= LONGEST and _parse(name)) or Spelling(_inert(name))


def repeated(spelling: Spelling, number: int) -> Spelling:
    """h_(2), for the second value that is called h."""
    return spelling._replace(sub=joined(spelling.sub, digits(f"({number})"), comma=False))


def _parse(name: str) -> Spelling | None:
    head = _HEAD.match(_decomposed(name))
    if not head or not (base := _base(head)):
        return None
    scripts, position = {"_": [digits(head["digits"])], "^": []}, head.end()
    while position < len(head.string):
        match = _SCRIPT.match(head.string, position)
        if not match or not (content := _content(match[2] or match[3])):
            return None
        scripts[match[1]].append(content)
        position = match.end()
    return Spelling(base, joined(*scripts["_"]), joined(*scripts["^"]))


def _decomposed(name: str) -> str:
    r"""ŷ is \hat{y}."""
    letter, mark, rest = (parts := unicodedata.normalize("NFD", name))[:1], parts[1:2], parts[2:]
    accent = next((accent for accent, combining in ACCENTS.items() if mark and combining == mark), None)
    return rf"\{accent}{{{letter}}}{rest}" if accent else name


def _base(head: re.Match[str]) -> Text | None:
    word = _word(head["upright"] or head["word"] or head["braced"] or head["spaced"])
    if word and head["accent"]:
        marked = unicodedata.normalize("NFC", word.plain + ACCENTS[head["accent"]])
        word = Text(rf"\{head['accent']}{{{word.tex}}}", marked)
    if word and head["primes"]:
        word = Text(f"{{{word.tex}{head['primes']}}}", word.plain + "′" * len(head["primes"]))
    return word


def _word(word: str) -> Text | None:
    command = _COMMANDS.get(word, word.removeprefix("\\"))
    if command in GREEK:
        return Text("\\" + command, GREEK[command])
    if word.startswith("\\"):
        return None
    return Text(word if len(word) == 1 else rf"\mathrm{{{word}}}", word)


def _content(content: str) -> Text | None:
    tokens = list(_TOKEN.finditer(content))
    words = [_word(t["upright"] or t["word"]) if t.lastgroup else digits(t[0].strip()) for t in tokens]
    if sum(len(t[0]) for t in tokens) < len(content) or None in words or not content.strip():
        return None
    return joined(*filter(None, words), comma=False)


def _inert(name: str) -> Text:
    shown = name if len(name) <= LONGEST else name[:LONGEST] + "..."
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)
    tex = "".join(
        "".join(ESCAPES[c] for c in run) if special else rf"\text{{{''.join(run)}}}"
        for special, run in groupby(shown, ESCAPES.__contains__)
    )
    if not shown.isidentifier():  # Unquoted, a name such as `a+b` or `2` would read as a formula.
        return Text(rf'{{\text{{"}}{tex}\text{{"}}}}' if _looks_like_maths(shown) else f"{{{tex}}}", f'"{shown}"')
    return Text(f"{{{tex}}}", shown)


def _looks_like_maths(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9. ]*|.*[-+*/=<>].*", name))
