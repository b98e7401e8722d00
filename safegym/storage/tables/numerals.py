"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

MISSING = {"na", "n/a", "#n/a", "<na>", "null"}
"""Words that stand for an empty cell."""
WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "∞": float("inf"), "-∞": -float("inf")}


def _patterns(mark: str, other: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for a number with the decimal mark ``mark``: without, and with, groups of thousands."""
    plain = rf"[-+]?(?:\d+[{mark}]?\d*|[{mark}]\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf|infinity)"
    grouped = rf"[-+]?[1-9]\d{{0,2}}([{other} '’])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?"
    return re.compile(plain), re.compile(grouped)


PATTERNS = {".": _patterns(".", ","), ",": _patterns(",", ".")}
MAX_LENGTH = 400
"""Longer text is not tried as a number. The largest float64 has 309 digits before its decimal mark."""


class AmbiguousNumberError(ValueError):
    """Text such as 1,234, in a file that does not show which sign is its decimal mark."""


def _normalize(text: str) -> str:
    """Lower-case the text, and replace full-width characters, special spaces and dashes by their ASCII forms."""
    if not text.isascii():  # not NFKC throughout, which would read 10² as 102
        text = "".join(unicodedata.normalize("NFKC", c) if c.isspace() or "！" <= c <= "～" else c for c in text)
    return text.strip().lower().replace("−", "-").replace("–", "-")


def _values_by_mark(text: str) -> dict[str, float]:
    """The value of the text under each decimal mark that gives it one."""
    found: dict[str, float] = {}
    if len(text) > MAX_LENGTH:
        return found
    for mark, (plain, grouped) in PATTERNS.items():
        if plain.fullmatch(text):
            found[mark] = float(text.replace(mark, "."))
        elif match := grouped.fullmatch(text):
            thousands_mark = match[1]
            found[mark] = float(text.replace(thousands_mark, "").replace(mark, "."))
    return found


def is_number(text: str) -> bool:
    """Whether the text is a number under either decimal mark."""
    return bool(_values_by_mark(_normalize(text)))


def marks_shown(cells: Iterable[str]) -> set[str]:
    """The decimal marks of the cells that can be read in only one way."""
    marked = [cell for cell in cells if "." in cell or "," in cell]
    possible = {mark for mark in PATTERNS if mark in "".join(marked)}
    shown: set[str] = set()
    for cell in marked:
        if shown == possible:
            break
        if len(found := _values_by_mark(_normalize(cell))) == 1:
            shown |= {mark for mark in found if mark in cell}
    return shown


def number(text: str, mark: str | None) -> float:
    """Parse one cell: a number, a flag, a percentage, a fraction, or an accountant's negative such as ``(1.5)``.

    Args:
        text: The cell.
        mark: The file's decimal mark, or ``None`` if unknown.

    Returns:
        The value, which may be NaN or infinite.

    Raises:
        AmbiguousNumberError: If the value depends on a decimal mark that is unknown.
        ValueError: If the text is not a number.
    """
    text = _normalize(text)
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
    """Parse digits under the file's decimal mark, or else under the other one if that gives a single value."""
    found = _values_by_mark(text)
    if mark in found:
        return found[mark]
    if not found or (mark and text.count(".") + text.count(",") > 1):
        raise ValueError(text)
    if len({repr(value) for value in found.values()}) > 1:
        raise AmbiguousNumberError(text)
    return found.popitem()[1]
