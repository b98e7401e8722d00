"""How large a Parquet file is once it is unpacked, from its footer. Polars does not tell that before it reads.

The footer is a ``FileMetaData`` struct in Thrift's compact protocol, in which fields have numbers and no names.
"""

from __future__ import annotations

import io
from typing import Any

BYTES_PER_VALUE = 8
"""Each value becomes a float64, however few bits the file spends on it."""

# Field numbers, from parquet.thrift.
_ROW_GROUPS = 4
_COLUMNS = 1
_COLUMN_METADATA = 3
_NUM_VALUES = 5
_UNCOMPRESSED_SIZE = 6

# Type codes of the compact protocol.
_BOOLEANS = (1, 2)
_BYTE = 3
_INTEGERS = (4, 5, 6)
_DOUBLE = 7
_BINARY = 8
_LISTS = (9, 10)
_STRUCT = 12
_LONG_LIST = 15
"""In place of a list's length: the length follows."""


def unpacked_size(data: bytes) -> int:
    """The bytes that the values of a Parquet file take in memory, with each distinct text counted once.

    Raises:
        ValueError: If the footer is missing or malformed.
    """
    # A Parquet file ends with its footer, the footer's length in 4 bytes, and the 4 bytes "PAR1".
    length = int.from_bytes(data[-8:-4], "little")
    if not data.endswith(b"PAR1") or length > len(data):
        raise ValueError("it has no footer")
    try:
        footer = _struct(io.BytesIO(data[-8 - length : -8]))
        chunks = [column[_COLUMN_METADATA] for group in footer.get(_ROW_GROUPS, []) for column in group[_COLUMNS]]
        return sum(max(BYTES_PER_VALUE * chunk[_NUM_VALUES], chunk[_UNCOMPRESSED_SIZE], 0) for chunk in chunks)
    except (LookupError, TypeError, RecursionError, OverflowError) as error:
        raise ValueError("its footer is malformed") from error


def _struct(stream: io.BytesIO) -> dict[int, Any]:
    """Read fields up to a zero byte. Each begins with a byte: 4 bits add to the field number, and 4 give the type."""
    fields = {}
    number = 0
    while tag := stream.read(1)[0]:
        increment, code = divmod(tag, 16)
        number = number + increment if increment else _integer(stream)
        if code not in _BOOLEANS:  # a boolean field is all in its tag
            fields[number] = _value(stream, code)
    return fields


def _value(stream: io.BytesIO, code: int) -> Any:
    """Read one value of the type ``code``. Only integers, lists and structs matter here; the rest is skipped."""
    if code == _BYTE or code in _BOOLEANS:
        return stream.read(1)[0]
    if code in _INTEGERS:
        return _integer(stream)
    if code == _DOUBLE:
        return stream.read(8)[7]  # skipped; the index fails at the end of the stream
    if code == _BINARY:
        return stream.read(_varint(stream))
    if code in _LISTS:
        length, element = divmod(stream.read(1)[0], 16)  # the high and the low 4 bits
        if length == _LONG_LIST:
            length = _varint(stream)
        return [_value(stream, element) for _ in range(length)]
    if code == _STRUCT:
        return _struct(stream)
    raise KeyError(code)


def _integer(stream: io.BytesIO) -> int:
    """Read a signed integer, in the zigzag encoding: 0, 1, 2, 3, ... stand for 0, -1, 1, -2, ..."""
    zigzag = _varint(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _varint(stream: io.BytesIO) -> int:
    """Read an unsigned integer of up to 10 bytes. Each gives 7 bits, lowest first, and its top bit says "more"."""
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise OverflowError
