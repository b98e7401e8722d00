"""The cells of a large and regular table, split and read by Polars."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from safegym.storage.tables.cells import Cells

_TO_POINT = {",": {".": "x", ",": "."}, None: {".": "x"}}
"""A point that may not be the decimal mark must keep its cell from being read as plain."""


@dataclass(frozen=True)
class BulkCells(Cells):
    frame: pl.DataFrame
    mark: str | None

    def raw(self, column: int, rows: np.ndarray) -> list[str]:
        return self.frame.to_series(column).gather(rows).fill_null("").to_list()

    def plain(self, column: int) -> np.ndarray:
        cells = self.frame.to_series(column)
        if self.mark != ".":
            cells = cells.str.replace_many(_TO_POINT[self.mark])
        values = cells.cast(pl.Float64, strict=False)
        if values.null_count() > cells.null_count():
            words = cells.str.strip_chars().str.to_lowercase()
            values = words.replace({"true": "1", "false": "0"}).cast(pl.Float64, strict=False)
        return values.to_numpy(writable=True)


def in_bulk(data: bytes, start: int, first: int, separator: str, mark: str | None, width: int) -> BulkCells | None:
    """The rows of ``data`` from byte ``start``, which begins line ``first``; ``None`` unless each is one line.

    Polars fills a short row with empty cells, and counts no lines. So both are checked here. The rows are not sliced
    out of ``data``, since that copy would take an eighth of the time of a large log.
    """
    if start == len(data):  # Polars 1.30 skips no line unless another follows
        return None
    try:
        schema = dict.fromkeys(map(str, range(width)), pl.String)
        frame = pl.read_csv(data, has_header=False, skip_lines=first - 1, separator=separator, schema=schema)
    except pl.exceptions.PolarsError:
        return None
    if b"\r" in data and data.count(b"\r") != data.count(b"\r\n"):
        return None
    quoted = 0
    if data.find(b'"', start) >= 0:
        texts = pl.concat(frame.get_columns())
        if texts.str.contains_any(['"', "\n"]).any():
            return None
        quoted = int(texts.str.count_matches(separator, literal=True).sum())
    suspects = np.flatnonzero(_blank(frame.to_series(0)))
    blank = suspects[np.all([_blank(cells) for cells in frame[suspects]], axis=0)]
    kept = np.delete(np.arange(len(frame)), blank)
    if len(blank):
        frame = frame[kept]
    # Only an empty last cell can hide a short row. Where spaces separate, an empty cell is a run of them.
    empty = frame.null_count().row(0)
    if separator == " " and any(empty):
        return None
    if empty[-1] and data.count(separator.encode(), start) - quoted != len(kept) * (width - 1):
        return None
    return BulkCells(first + kept, frame, mark)


def _blank(cells: pl.Series) -> np.ndarray:
    return (cells.fill_null("").str.strip_chars() == "").to_numpy()
