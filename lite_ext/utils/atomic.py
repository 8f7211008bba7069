"""Atomic file writes: a reader sees either the old file or the complete new one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_writable(path: str | os.PathLike[str], *, overwrite: bool) -> None:
    """Raise the errors that `atomic_write` would, so that callers can fail before long work."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory; pass a file path")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists already; choose another name, or ask to overwrite")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the directory {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"the directory {path.parent} is not writable")


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` on success."""
    check_writable(path, overwrite=overwrite)
    target = Path(path).resolve()  # replace a symlink's target, not the symlink
    temporary = target.with_name(f".partial-{secrets.token_hex(6)}{Path(path).suffix}")
    try:
        temporary.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, temporary)  # preserve permissions
        yield temporary
        _fsync_path(temporary)
        check_writable(path, overwrite=overwrite)  # the file may have been created meanwhile
        temporary.replace(target)
        _fsync_path(target.parent)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
