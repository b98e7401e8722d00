"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

MISSING = {"na", "n/a", "#n/a", "<na>", "null"}
WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "∞": float("inf"), "-∞": -float("inf")}


def _patterns(mark: str, other: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    plain = rf"[-+]?(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf|infinity)"
    grouped = rf"[-+]?[1-9]\d{{0,2}}([{other} '’])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?"
    return re.compile(plain), re.compile(grouped)


PATTERNS = {".": _patterns(".", ","), ",": _patterns(",", ".")}
MAX_LENGTH = 400


class Ambiguous(ValueError):
    """Text such as 1,234, in a file that does not show which sign is its decimal mark."""


def _tidy(text: str) -> str:
    if not text.isascii():  # not NFKC throughout, which would read 10² as 102
        text = "".join(unicodedata.normalize("NFKC", c) if c.isspace() or "！" <= c <= "～" else c for c in text)
    return text.strip().lower().replace("−", "-").replace("–", "-")


def _readings(text: str) -> dict[str, float]:
    """The value of the text under each decimal mark that gives it one."""
    found = {}
    for mark, (plain, grouped) in PATTERNS.items() if len(text) <= MAX_LENGTH else ():
        if plain.fullmatch(text):
            found[mark] = float(text.replace(mark, "."))
        elif match := grouped.fullmatch(text):
            found[mark] = float(text.replace(match[1], "").replace(mark, "."))
    return found


def is_number(text: str) -> bool:
    return bool(_readings(_tidy(text)))


def marks_shown(cells: Iterable[str]) -> set[str]:
    """The decimal marks of the cells that can be read in only one way."""
    marked = [cell for cell in cells if "." in cell or "," in cell]
    possible = {mark for mark in PATTERNS if mark in "".join(marked)}
    shown: set[str] = set()
    for cell in marked:
        if shown == possible:
            break
        if len(found := _readings(_tidy(cell))) == 1:
            shown |= {mark for mark in found if mark in cell}
    return shown


def number(text: str, mark: str | None) -> float:
    """The value of a cell, in a file whose decimal mark is ``mark``, or unknown. Raises ``ValueError``."""
    text = _tidy(text)
    if text in WORDS:
        return WORDS[text]
    if match := re.fullmatch(r"\(([\d.,][^()]*)\)|([\d.,][\d., ]*)-", text):  # as accountants write negatives
        return -_value(match[1] or match[2], mark)
    if text.endswith("%"):
        return _value(text[:-1].rstrip(), mark) / 100
    if match := re.fullmatch(r"(-?\d{1,15}) ?/ ?([1-9]\d{0,14})", text):
        return int(match[1]) / int(match[2])
    return _value(text, mark)


def _value(text: str, mark: str | None) -> float:
    found = _readings(text)
    if mark in found:
        return found[mark]
    if not found or (mark and text.count(".") + text.count(",") > 1):
        raise ValueError(text)
    if len({repr(value) for value in found.values()}) > 1:
        raise Ambiguous(text)
    return found.popitem()[1]
