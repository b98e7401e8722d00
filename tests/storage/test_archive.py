import io
import struct
import zipfile

import numpy as np
import pytest

from safegym.errors import DataError, LimitError
from safegym.storage.archive import Format, read_arrays

FORMAT = Format("sample", 2)


def npy(shape, descr="<f8", data=b""):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue() + data


def test_numpy_reads_what_we_write(tmp_path):
    FORMAT.save(tmp_path / "a.npz", {"note": "é"}, {"x": np.eye(2)})
    assert np.load(tmp_path / "a.npz")["x"].tolist() == [[1, 0], [0, 1]]
    assert FORMAT.load(tmp_path / "a.npz")[0] == {"format": "sample", "version": 2, "note": "é"}


@pytest.mark.parametrize(
    ("reader", "message"), [(Format("sample", 1), "Upgrade"), (Format("log", 2), "holds a sample")]
)
def test_a_newer_version_or_another_format_is_named(tmp_path, reader, message):
    FORMAT.save(tmp_path / "a.npz", {}, {})
    with pytest.raises(DataError, match=message):
        reader.load(tmp_path / "a.npz")


@pytest.mark.parametrize("member", [npy((10**12, 4), data=b"0" * 8), npy((10**15,), "<U0"), npy((1,), data=b"0" * 16)])
def test_a_header_that_claims_another_size_is_refused(tmp_path, member):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", member)
    with pytest.raises(DataError, match="claims the shape"):
        read_arrays(tmp_path / "a.npz", "log")


def test_a_zip_bomb_is_refused_from_its_directory(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(1000))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 3 * 2**30)
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(LimitError, match=r"unpacks to 3\.0 GiB"):
        read_arrays(tmp_path / "a.npz", "log")


def test_a_method_with_no_bound_on_its_output_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", npy((0,)))
    with pytest.raises(DataError, match="deflate"):
        read_arrays(tmp_path / "a.npz", "log")


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", infos=np.array([{"cost": 1}]))
    with pytest.raises(DataError, match=r"infos.*Python objects"):
        read_arrays(tmp_path / "a.npz", "log")
