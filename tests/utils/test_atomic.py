import errno
import os

import pytest

from lite_ext.utils.atomic import atomic_write


@pytest.fixture
def existing_path(tmp_path):
    path = tmp_path / "result.csv"
    path.write_text("old")
    return path


def write_text(path, text, *, overwrite, before_commit=lambda: None):
    with atomic_write(path, overwrite=overwrite) as temporary:
        temporary.write_text(text)
        before_commit()


def test_atomic_write_replaces_file_only_on_exit(existing_path):
    with atomic_write(existing_path, overwrite=True) as temporary:
        temporary.write_text("new")
        assert temporary.suffix == ".csv"
        assert existing_path.read_text() == "old"
    assert existing_path.read_text() == "new"
    assert list(existing_path.parent.iterdir()) == [existing_path]


def test_atomic_write_requires_overwrite(existing_path):
    with pytest.raises(FileExistsError, match=r"result\.csv exists"):
        write_text(existing_path, "new", overwrite=False)
    assert existing_path.read_text() == "old"


def test_atomic_write_keeps_concurrently_created_file(tmp_path):
    path = tmp_path / "result.csv"
    with pytest.raises(FileExistsError):
        write_text(path, "ours", overwrite=False, before_commit=lambda: path.write_text("theirs"))
    assert path.read_text() == "theirs"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), ValueError(), OSError(errno.ENOSPC, "full")]
)
def test_atomic_write_keeps_old_file_on_failure(existing_path, error):
    def raise_error():
        raise error

    with pytest.raises(type(error)):
        write_text(existing_path, "half", overwrite=True, before_commit=raise_error)
    assert existing_path.read_text() == "old"
    assert list(existing_path.parent.iterdir()) == [existing_path]


def test_atomic_write_preserves_permissions(existing_path):
    existing_path.chmod(0o600)
    write_text(existing_path, "new", overwrite=True)
    assert existing_path.stat().st_mode & 0o777 == 0o600


def test_atomic_write_preserves_symlink(existing_path):
    link = existing_path.with_name("latest.csv")
    link.symlink_to(existing_path)
    write_text(link, "new", overwrite=True)
    assert link.is_symlink()
    assert existing_path.read_text() == "new"


def test_atomic_write_rejects_unwritable_paths(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [
        ("", "is a directory"),
        ("a/b.csv", "not exist"),
        ("pipe", "not a regular"),
    ]:
        with pytest.raises(OSError, match=message):
            write_text(tmp_path / name, "new", overwrite=True)
