"""Columns of dates and clock times, converted to seconds. Importing this module imports Polars."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import datetime

import numpy as np
import polars as pl

MINUTE = 60
HOUR = 3600
DAY = 86_400

_PARTS = r"""(?ix)^
    (?<date>.*?) [T\s,_]*
    (?:
        (?<clock> \d+:\d\d (?::\d\d)? (?:[.,]\d+)? \s* (?:[ap]m)? )
        \s* (?:Z|UTC|GMT)? (?<offset> [-+]\d\d (?::?\d\d)? )?
    )?$"""
"""Cuts a timestamp into its date, its clock time and its offset from UTC. Each part is optional."""
_CLOCK_FORMATS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f%p", "%I:%M%p")
_DAY_AND_MONTH = ("%d %m", "%m %d", "%d %b", "%d %B", "%b %d", "%B %d", "%a %d %b")
_DATE_FORMATS = ("%Y %m %d", "%Y%m%d", *(f"{form} {year}" for year in ("%Y", "%y") for form in _DAY_AND_MONTH))
"""With a space for any separator."""


def interpretations(texts: list[str]) -> list[np.ndarray]:
    """Convert timestamps to seconds, under each date format that fits all of them. 01/02/2024 fits two.

    Args:
        texts: n cells. Clock times with no date are taken to run on past midnight.

    Returns:
        For each format that fits, ``(n,)`` seconds from an arbitrary origin. The shortest time span comes first.
    """
    parts = pl.Series(texts).str.extract_groups(_PARTS).struct.unnest()
    if "" in texts or parts["date"].null_count():
        return []
    dates = parts["date"].unique().to_list()
    clock = parts["clock"].fill_null("00:00").str.replace(",", ".").str.replace_all(r"\s", "")
    seconds = _seconds_since_midnight(clock)
    if np.isnan(seconds).any():
        return _elapsed_seconds(clock) if dates == [""] else []
    try:
        seconds = seconds - _utc_offsets(parts["offset"])
    except ValueError:
        return []
    if dates == [""]:
        return [np.unwrap(seconds, period=DAY)]

    found = []
    spaced = [re.sub(r"[-/.,\s]+", " ", date).strip() for date in dates]
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            days = [datetime.strptime(date, date_format).toordinal() for date in spaced]
            day_of_row = parts["date"].replace_strict(dates, days).to_numpy()
            found.append(seconds + DAY * (day_of_row - min(days)))
    return sorted(found, key=np.ptp)


def _seconds_since_midnight(clock: pl.Series) -> np.ndarray:
    """``(n,)`` seconds, with NaN for text that is not a time of day."""
    times = clock.str.to_time(_CLOCK_FORMATS[0], strict=False)
    for clock_format in _CLOCK_FORMATS[1:]:
        if times.null_count():
            times = times.fill_null(clock.str.to_time(clock_format, strict=False))
    nanoseconds = times.to_physical().to_numpy()
    return nanoseconds / 1e9


def _utc_offsets(offsets: pl.Series) -> np.ndarray:
    """``(n,)`` seconds ahead of UTC, from text such as "+02:00". A missing offset is 0."""
    offsets = offsets.fill_null("Z")
    seconds = {}
    for offset in offsets.unique():
        difference = datetime.fromisoformat(f"2000-01-01T00:00{offset}").utcoffset()
        seconds[offset] = difference.total_seconds() if difference else 0.0
    return offsets.replace_strict(seconds).to_numpy()


def _elapsed_seconds(clock: pl.Series) -> list[np.ndarray]:
    """As ``interpretations``, for a spreadsheet's durations, which no date library reads: 25:00:00 and 59:59.8."""
    if clock.str.contains("(?i)[ap]m").any():
        return []
    fields = clock.str.split_exact(":", 2).struct.unnest().cast(pl.Float64, strict=False)
    first, second, third = fields.fill_null(0).to_numpy().T
    lacks_hours = clock.str.contains(r"^\d+:\d\d\.").to_numpy()  # in 59:59.8, the fraction shows the seconds
    if lacks_hours.any() and fields.to_series(2).is_null().all():  # such a clock starts again every hour
        return [np.unwrap(MINUTE * first + second, period=HOUR)]
    return [np.where(lacks_hours, MINUTE * first + second, HOUR * first + MINUTE * second + third)]
