"""Dates and clock times, as people and spreadsheets write them."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import datetime

import numpy as np
import polars as pl

DAY = 86_400
_PARTS = (
    r"(?i)^(?<date>.*?)[T\s,_]*(?:(?<hours>\d+):(?<minutes>\d\d)(?::(?<seconds>\d\d))?(?<fraction>[.,]\d+)?"
    r"\s*(?<half>[ap]m)?\s*(?:Z|UTC|GMT)?(?:(?<zone>[-+]\d\d):?(?<rest>\d\d)?)?)?$"
)
_DATES = ("%Y %m %d", "%Y%m%d", *(f"{form} {year}" for year in ("%Y", "%y") for form in ("%d %m", "%m %d")))
_DATES += tuple(f"{form} {y}" for y in ("%Y", "%y") for form in ("%d %b", "%d %B", "%b %d", "%B %d", "%a %d %b"))


def readings(texts: list[str]) -> list[np.ndarray]:
    """``(n,)`` seconds under each spelling that fits every text, the shortest span first. 01/02/2024 fits two.

    Clock times with no date are taken to run on past midnight.
    """
    parts = pl.Series(texts).str.extract_groups(_PARTS).struct.unnest()
    if "" in texts or parts["date"].null_count():
        return []

    def number(name: str) -> np.ndarray:
        return parts[name].str.replace(",", ".").cast(pl.Float64).fill_null(0).to_numpy()

    half = parts["half"].str.to_lowercase().fill_null("").to_numpy()
    hours = np.where(half == "", number("hours"), number("hours") % 12 + 12 * (half == "pm"))
    # 12:30.5, as Excel shortens a time, is minutes and seconds.
    short = (parts["seconds"].is_null() & parts["fraction"].is_not_null()).to_numpy()
    minutes = 60 * (hours - number("zone")) + number("minutes") - np.copysign(number("rest"), number("zone"))
    clock = np.where(short, 1, 60) * minutes + number("seconds") + number("fraction")
    dates = parts["date"].unique().to_list()
    if dates == [""]:
        return [np.unwrap(clock, period=3600 if short.all() else DAY) if hours.max() < 24 or short.all() else clock]
    found = []
    for form in _DATES:
        with suppress(ValueError):
            days = [datetime.strptime(re.sub(r"[-/.,\s]+", " ", date).strip(), form).toordinal() for date in dates]
            found.append(clock + DAY * (parts["date"].replace_strict(dates, days).to_numpy() - min(days)))
    return sorted(found, key=np.ptp)
