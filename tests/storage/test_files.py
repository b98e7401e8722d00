import pytest

from safegym.errors import DataError
from safegym.storage.files import atomic_write, read_bytes, write_text


@pytest.mark.parametrize(("fault", "raised"), [(OSError(28, "No space"), DataError), (KeyboardInterrupt(), None)])
def test_a_write_that_fails_midway_leaves_the_old_file_whole(tmp_path, fault, raised):
    write_text(tmp_path / "a", "old")
    with pytest.raises(raised or KeyboardInterrupt), atomic_write(tmp_path / "a") as file:
        file.write(b"half")
        raise fault
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_replacing_a_file_keeps_its_mode_and_the_links_to_it(tmp_path):
    write_text(tmp_path / "a", "old")
    (tmp_path / "a").chmod(0o600)
    (tmp_path / "link").symlink_to(tmp_path / "a")
    write_text(tmp_path / "link", "new")
    assert ((tmp_path / "a").read_text(), (tmp_path / "a").stat().st_mode & 0o777) == ("new", 0o600)


def test_paths_that_cannot_work_are_named(tmp_path):
    with pytest.raises(DataError, match="Create it first"):
        write_text(tmp_path / "none" / "a", "")
    with pytest.raises(DataError, match="is a folder"):
        write_text(tmp_path, "")
    with pytest.raises(DataError, match="Cannot read the log"):
        read_bytes(tmp_path, "log")
    for name in "none", "a" * 5000, "a\0":
        with pytest.raises(DataError, match="does not exist"):
            read_bytes(name, "log")
