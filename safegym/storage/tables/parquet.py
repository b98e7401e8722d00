"""The columns of a Parquet file, read by Polars and offered as the cells of a table."""

from __future__ import annotations

import io
from dataclasses import dataclass

import numpy as np
import polars as pl

from safegym.errors import DataError, LimitError
from safegym.storage.archive import unpacked_limit
from safegym.storage.files import PathLike
from safegym.storage.tables.cells import Cells
from safegym.storage.tables.parquet_footer import unpacked_size


@dataclass(frozen=True)
class ParquetCells(Cells):
    """Typed cells. A Parquet file has no lines, so ``lines`` numbers its rows from 1."""

    frame: pl.DataFrame

    def raw(self, column: int, rows: np.ndarray) -> list[str]:
        cells = self.frame.to_series(column).gather(rows)
        if cells.dtype.is_nested():
            return ["" if cell is None else str(cell) for cell in cells.to_list()]
        return cells.cast(pl.String).fill_null("").to_list()

    def plain_numbers(self, column: int) -> np.ndarray:
        cells = self.frame.to_series(column)
        if not (_is_number(cells.dtype) or cells.dtype == pl.String):
            return np.full(len(cells), np.nan)
        return cells.cast(pl.Float64, strict=False).to_numpy(writable=True)

    def arrays(self, column: int) -> np.ndarray | None:
        """``(n, *shape)`` numbers from a list or array column, with NaN for null; ``None`` unless it has one shape."""
        cells = self.frame.to_series(column)
        present = cells.is_not_null().to_numpy()
        cells = cells.drop_nulls()
        shape = []
        while isinstance(cells.dtype, pl.List | pl.Array):
            if isinstance(cells.dtype, pl.Array):
                cells = cells.arr.to_list()
            lengths = cells.list.len().unique().to_list()
            if len(lengths) != 1 or not lengths[0]:
                return None
            shape.append(lengths[0])
            cells = cells.list.explode()
        if not shape or not _is_number(cells.dtype):
            return None
        values = np.full((len(present), *shape), np.nan)
        values[present] = cells.cast(pl.Float64).to_numpy().reshape(-1, *shape)
        return values

    def is_float32(self, column: int) -> bool:
        dtype = self.frame.to_series(column).dtype
        while isinstance(dtype, pl.List | pl.Array):
            dtype = dtype.inner  # type: ignore[assignment]
        return dtype == pl.Float32


def read_parquet(data: bytes, path: PathLike) -> ParquetCells:
    """Read a Parquet file. A field of a struct becomes the column ``outer/inner``; binary columns are left out.

    Args:
        data: The file's bytes.
        path: The file, for errors.

    Raises:
        LimitError: If it unpacks to more than an ``.npz`` of its size may.
        DataError: If Polars cannot read it.
    """
    try:
        _check_size(unpacked_size(data), len(data), path)
        stored = pl.read_parquet(io.BytesIO(data))
        frame = pl.DataFrame([part for column in stored for part in _flatten_structs(column)])
    except (ValueError, OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DataError(f"Cannot read the Parquet file {path}: {error!s:.200}. Save or copy it again.") from error
    # The file and Polars hold a repeated text once, but the cells of a table hold it in every row.
    texts = [column for column in frame if column.dtype == pl.String]
    _check_size(sum(int(column.str.len_bytes().cast(pl.Int64).sum()) for column in texts), len(data), path)
    return ParquetCells(np.arange(1, len(frame) + 1), frame)


def _check_size(unpacked: int, packed: int, path: PathLike) -> None:
    limit = unpacked_limit(packed)
    if unpacked > limit:
        raise LimitError(
            f"{path} unpacks to {unpacked / 2**30:.1f} GiB, and the limit for a file of its size is "
            f"{limit / 2**30:.1f} GiB. Split it."
        )


def _flatten_structs(column: pl.Series) -> list[pl.Series]:
    """One column for each field of a struct, converted to types that ``ParquetCells`` reads."""
    if isinstance(column.dtype, pl.Struct):
        fields = [field.alias(f"{column.name}/{field.name}") for field in column.struct.unnest()]
        return [part for field in fields for part in _flatten_structs(field)]
    if column.dtype == pl.Binary or column.name.startswith("__index_level_"):  # pandas' own row labels
        return []
    if column.dtype == pl.Duration:
        return [column.dt.total_microseconds() / 1e6]  # in seconds
    if column.dtype in (pl.Categorical, pl.Enum, pl.Null):
        return [column.cast(pl.String)]
    if column.dtype == pl.Time:
        return [column.dt.to_string("%H:%M:%S%.f")]
    return [column]


def _is_number(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype == pl.Boolean
