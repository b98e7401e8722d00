"""Naming the kind of a file, so that a healthy file given to the wrong reader is not called damaged."""

from __future__ import annotations

import codecs
import re
import zipfile
from contextlib import suppress
from pathlib import Path

from safegym.errors import DataError
from safegym.storage.files import PathLike, existing, read_bytes

HEAD_BYTES = 2**14
"""Enough to pass the comments at the top of a model checker's file."""

GZIP = "a gzip file"
PARQUET = "a Parquet file"
PICKLE = "a Python pickle"
HDF5 = "an HDF5 file"
NPZ = "an .npz file of arrays"
ZIP = "a zip archive"
WORKBOOK = "a spreadsheet workbook"
JSON = "a JSON file"
NPY = "an .npy file of one array"
TAR = "a tar archive"
COMPRESSED = "a bzip2, xz, Zstandard or 7z file"
MARKUP = "an XML file or a web page"
LFS_POINTER = "a Git LFS pointer"
PYTHON = "a Python script"
SB3_AGENT = "a Stable-Baselines3 agent"
SB2_AGENT = "an agent of the TensorFlow-based Stable Baselines"
TORCH = "a PyTorch file"
ONNX = "an ONNX network"
KERAS = "a Keras model"
TFLITE = "a TensorFlow Lite model"
SAFETENSORS = "a safetensors file"
PRISM = "a PRISM model"
JANI = "a JANI model"
DRN = "a DRN model"
ZIP_SIGNATURES = (b"PK\3\4", b"PK\5\6")

_COMMENTS = rb"(?:\s*//[^\n]*\n)*+\s*"
_BY_CONTENT = {
    GZIP: rb"\x1f\x8b",
    PARQUET: rb"PAR1[\x00-\x1f]",
    TORCH: rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",  # before torch 1.6, a pickle of this number came first
    PICKLE: rb"\x80[\x02-\x05]|ccopy_?reg\n|\([dl]p\d+\n",
    HDF5: rb"\x89HDF",
    ZIP: rb"PK\x03\x04|PK\x05\x06",
    WORKBOOK: rb"\xd0\xcf\x11\xe0",
    NPY: rb"\x93NUMPY",
    "an Arrow or Feather file": rb"ARROW1|\xff\xff\xff\xff",
    "an SQLite database": rb"SQLite format 3",
    "a MATLAB file": rb"MATLAB \d\.\d MAT-file",
    COMPRESSED: rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf",
    TAR: rb"(?s:.{257})ustar[\x00 ]",
    "an image or a PDF": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|%PDF-",
    "a TensorBoard event file": rb"(?s:.{12,40})brain\.Event",
    LFS_POINTER: rb"version https://git-lfs",
    TFLITE: rb"(?s:..)\0\0TFL3",
    SAFETENSORS: rb'(?s:....)\0\0\0\0\{\s*["}]',
    # ModelProto: ir_version, and then the producer, the domain, the version, the doc string or the graph.
    ONNX: rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]",
    JANI: rb'\s*\{(?s:.*)"jani-version"',
    JSON: rb'\s*(?:\[\s*)*\{\s*["}]',
    MARKUP: rb"\s*<(?i:\?xml|!doctype|html)",
    DRN: _COMMENTS + rb"@type:",
    PRISM: _COMMENTS + rb"(?:mdp|dtmc|ctmc|pomdp|pta|smg)\s(?s:.*)\b(?:module|const|formula|global)\s"
    rb"|(?s:.*)endmodule(?:\s|$)",
}
"""A regular expression for the first bytes ("magic number") of each kind. The first match counts."""
_BY_SUFFIX = {
    ".prism": PRISM,
    ".nm": PRISM,
    ".pm": PRISM,
    ".tra": "a model in PRISM's explicit format",
    ".lab": "a model in PRISM's explicit format",
    ".jani": JANI,
    ".drn": DRN,
    ".json": JSON,
    ".jsonl": JSON,
    ".onnx": ONNX,
    ".safetensors": SAFETENSORS,
    ".yml": "a YAML file",
    ".yaml": "a YAML file",
    ".toml": "a TOML file",
    ".py": PYTHON,
}
"""For kinds that may begin in any way."""
_BY_MEMBER = {
    "_stable_baselines3_version": SB3_AGENT,
    "policy.pth": SB3_AGENT,
    "parameter_list": SB2_AGENT,
    "model.weights.h5": KERAS,
    "workbook.xml": WORKBOOK,
    "content.xml": WORKBOOK,
    "data.pkl": TORCH,
}
"""Formats that are zip archives, by the name of a member that identifies them."""
_OWN_FORMAT = re.compile(rb'\{\s*"format":\s*"(safegym [a-z ]{1,40})"')
_CONVERSIONS = {
    WORKBOOK: ' Save the sheet as "CSV UTF-8".',
    ZIP: " Unpack it first.",
}
"""Advice for a user who gave such a file where a CSV file would do."""


def kind_of(path: PathLike, what: str, head: bytes | None = None) -> str | None:
    """What a file is, in words such as "a PRISM model".

    Args:
        path: The file. A pipe is left unread, since it can be read only once.
        what: Its name in an error, such as "log".
        head: Its first bytes, if they have been read or unpacked already.

    Returns:
        ``None`` for an empty file, for other text such as CSV, and for a kind that is not known here.

    Raises:
        DataError: If the file does not exist or cannot be read.
    """
    file = existing(path, what)
    if head is None:
        head = read_bytes(file, what, HEAD_BYTES) if file.is_file() else b""
    head = head[:HEAD_BYTES].removeprefix(codecs.BOM_UTF8)
    if not head.strip():
        return None
    if own := _OWN_FORMAT.match(head):
        return f"a {own[1].decode()}"
    for kind, signature in _BY_CONTENT.items():
        if re.match(signature, head):
            if kind == JSON and file.suffix.lower() == ".jani":  # its version may come after the head
                return JANI
            return _kind_of_zip(file) if kind == ZIP else kind
    return _BY_SUFFIX.get(file.suffix.lower())


def _kind_of_zip(path: Path) -> str:
    """Many formats are zip archives, and the names of their members tell them apart."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # the reader of a damaged archive says what is wrong
        names = [name.rpartition("/")[2] for name in archive.namelist()]
        if "safegym.npy" in names and archive.getinfo("safegym.npy").compress_type == zipfile.ZIP_STORED:
            with archive.open("safegym.npy") as header:
                if own := _OWN_FORMAT.search(header.read(HEAD_BYTES)):
                    return f"a {own[1].decode()}"
        for member, kind in _BY_MEMBER.items():
            if member in names:
                return kind
        if any(name.endswith(".npy") for name in names):
            return NPZ
    return ZIP


def unsupported(path: PathLike, kind: str, what: str, accepted: str) -> DataError:
    """The error for a file of the wrong kind.

    Args:
        path: The file.
        kind: What it is, from ``kind_of``.
        what: What it was given as, such as "log".
        accepted: The kinds that would do, as the object of "Give".

    Returns:
        The error, for the caller to raise.
    """
    conversion = _CONVERSIONS.get(kind, "") if "CSV" in accepted else ""
    return DataError(f"{path} is {kind}, which is not supported as a {what}. Give {accepted}.{conversion}")
