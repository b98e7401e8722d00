import collections
import os
import pickle
import struct

import numpy as np
import pytest
from gymnasium import spaces

from safegym.errors import DataError
from safegym.storage import pickles


def read_pickle(data):
    return pickles.read_pickle(data, "the file")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_and_spaces_are_rebuilt(protocol):
    cube = np.arange(24.0).reshape(2, 3, 4)
    arrays = [cube, cube.T, cube.transpose(1, 0, 2), cube.astype(">i2"), cube > 3, np.float32(1.5)]
    parts = [("b", spaces.Box(-1, np.array([1, 2]))), ("a", spaces.Discrete(3, start=1)), ("c", spaces.MultiBinary(2))]
    space = spaces.Dict([*parts, ("d", spaces.MultiDiscrete([2, 3]))])
    found = pickles.mapping(read_pickle(pickle.dumps(collections.OrderedDict(arrays=arrays, space=space), protocol)))
    for array, expected in zip(found["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(pickles.array(array), expected, strict=True)
    assert pickles.space(found["space"]) == space
    assert list(pickles.space(found["space"])) == ["b", "a", "c", "d"]


def test_nothing_in_the_file_is_called(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert read_pickle(pickle.dumps(MakesFolder())).name == "mkdir"
    assert not (tmp_path / "ran").exists()


def test_sizes_that_a_file_claims_are_not_allocated():
    assert read_pickle(b"K\1" + pickle.LONG_BINPUT + struct.pack("<I", 2**32 - 1) + b".") == 1
    with pytest.raises(DataError):
        read_pickle(pickle.BYTEARRAY8 + struct.pack("<Q", 2**36) + b".")


def test_a_deeply_nested_key_is_no_crash():
    assert list(read_pickle(b"}N" + pickle.TUPLE1 * 100_000 + b"K\1s.").values()) == [1]
