"""One compiled pass over a large table, which finds its cells and reads the plain numbers among them.

It only saves time. A cell that it cannot read exactly gets NaN, and is read again from its text.
"""

from __future__ import annotations

from fractions import Fraction
from functools import cache

import numpy as np
from numba import njit

MAX_POWER = 250
TAB, SPACE, CR, LF, QUOTE, PLUS, MINUS, ZERO, NINE, LOWER_E = b'\t \r\n"+-09e'
LOWER_CASE = 0x20
TRUE, FALSE = int.from_bytes(b"true"), int.from_bytes(b"false")


def scan(data: bytes, start: int, separator: str, mark: str | None, width: int) -> tuple[np.ndarray, ...] | None:
    """Values ``(width, n)``, offsets of cells ``(n, width + 1)`` and lines ``(n,)``, counted from ``start``.

    Returns ``None`` unless each row that is not blank has ``width`` cells, and quotes only enclose whole plain cells.
    """
    text = np.frombuffer(data, np.uint8)
    most = min(_count_lines(text), len(data) // width + 1)
    values, offsets = np.empty((width, most + 1)), np.empty((most + 1, width + 1), np.uint32)
    lines = np.empty(most + 1, np.int64)
    count = _scan(text, start, ord(separator), ord(mark) if mark else -1, _powers(), values, offsets, lines)
    return None if count < 0 else (values[:, :count], offsets[:count], lines[:count])


@cache
def _powers() -> np.ndarray:
    """Each power of ten as the sum of two floats."""
    exact = [Fraction(10) ** power for power in range(-MAX_POWER, MAX_POWER + 1)]
    return np.array([(float(value), float(value - Fraction(float(value)))) for value in exact])


@njit(cache=True)
def _count_lines(text: np.ndarray) -> int:
    count = 1
    for i in range(len(text)):
        count += (text[i] == LF) | (text[i] == CR)
    return count


@njit(cache=True)
def _scale(digits: np.uint64, high: float, low: float) -> float:
    """``digits * (high + low)``, correctly rounded, or NaN if it lies too near the middle of two floats.

    The product is formed to about 100 bits, by Dekker's splitting (Numer. Math. 18, 1971).
    """
    whole = float(digits)
    rest = float(np.int64(digits - np.uint64(whole)))
    a, b = whole * (2.0**27 + 1), high * (2.0**27 + 1)
    a, b = a - (a - whole), b - (b - high)
    product = whole * high
    error = ((a * b - product) + a * (high - b) + (whole - a) * b) + (whole - a) * (high - b)
    error += whole * low + rest * high
    margin = product * 2.0**-95
    value = product + (error - margin)
    return value if value == product + (error + margin) else np.nan


@njit(cache=True)
def _scan(
    text: np.ndarray,
    at: int,
    separator: int,
    mark: int,
    powers: np.ndarray,
    values: np.ndarray,
    offsets: np.ndarray,
    lines: np.ndarray,
) -> int:
    size, width = len(text), len(values)

    def byte(index: int) -> int:
        return text[np.uint64(index)] if index < size else LF  # unsigned, to spare the test for a negative index

    row = column = line = 0
    blank = True
    while at < size or column:
        if column < width:
            offsets[row, column] = at
        if separator == SPACE == byte(at):  # a run of spaces is one separator
            return -1
        quoted = byte(at) == QUOTE
        at += quoted
        while byte(at) == SPACE and separator != SPACE:
            at += 1
        first = at
        negative = byte(at) == MINUS
        at += negative or byte(at) == PLUS
        digits, count, significant, point = np.uint64(0), 0, 0, -1
        while True:
            char = byte(at)
            if ZERO <= char <= NINE:
                digits = digits * np.uint64(10) + np.uint64(char - ZERO)
                count += 1
                significant += significant > 0 or char > ZERO
            elif char == mark and point < 0 and (quoted or mark != separator):
                point = count
            else:
                break
            at += 1
        power = point - count if point >= 0 else 0
        if count and byte(at) | LOWER_CASE == LOWER_E:
            sign = -1 if byte(at + 1) == MINUS else 1
            at += 1 + (sign < 0 or byte(at + 1) == PLUS)
            exponent, begin = 0, at
            while ZERO <= byte(at) <= NINE:
                exponent = exponent * 10 + byte(at) - ZERO
                at += 1
            power += sign * exponent
            count *= 0 < at - begin < 5
        value = np.nan
        if 0 < count <= 15 and -22 <= power <= 0:  # both numbers are exact, so one division rounds correctly
            value = float(digits) / powers[MAX_POWER - power, 0]
            value = -value if negative else value
        elif count and significant <= 19 and abs(power) <= MAX_POWER:
            value = _scale(digits, powers[power + MAX_POWER, 0], powers[power + MAX_POWER, 1])
            value = -value if negative else value
        elif at == first:
            word = 0
            while at - first < 6 and byte(at) > NINE and byte(at) != separator:
                word = word << 8 | byte(at) | LOWER_CASE
                at += 1
            value = 1.0 if word == TRUE else 0.0 if word == FALSE else np.nan
        blank &= at == first
        while True:
            char = byte(at)
            if char == LF or char == CR or (char == separator and not quoted):  # noqa: SIM109 (a tuple is slower)
                break
            if char == QUOTE:
                if not quoted or byte(at + 1) not in (separator, LF, CR):
                    return -1
                quoted = False
            elif char != SPACE:
                value, blank = np.nan, blank and char == TAB
            at += 1
        if quoted:
            return -1
        if column < width:
            values[column, row] = value
        column += 1
        at += 1
        if char != separator:
            if not blank:
                if column != width:
                    return -1
                offsets[row, width], lines[row] = at, line
                row += 1
            at += char == CR and byte(at) == LF
            column, line, blank = 0, line + 1, True
    return row
