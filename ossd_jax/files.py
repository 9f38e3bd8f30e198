"""Atomic file writes, file permissions and the cache directory."""

import contextlib
import errno
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path


def is_read_only(path: Path) -> bool:
    """Returns whether `path` is a write-protected file. The mode is tested too, because root may write any file."""
    return path.is_file() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same extension, which replaces `path` if the block raises no exception.

    An existing file keeps its mode, and its owner and group where permitted. A read-only one raises PermissionError.
    Whether a command may replace `path` at all is decided by `formats.overwrite.OutputPolicy`.
    """
    path = path.resolve()
    if is_read_only(path):
        raise PermissionError(errno.EACCES, "the file is read-only", str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        if path.is_file():
            temporary_path.touch(mode=0o600)  # The content of a private file must not be readable in the meantime.
        yield temporary_path
        if path.is_file():
            copy_permissions(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def copy_permissions(source: Path, destination: Path) -> None:
    """Gives `destination` the mode, group and owner of `source`, as far as the file system permits."""
    status = source.stat()
    with contextlib.suppress(OSError, AttributeError):  # Windows has no chown.
        os.chown(destination, -1, status.st_gid)
        os.chown(destination, status.st_uid, -1)
    with contextlib.suppress(OSError):
        destination.chmod(stat.S_IMODE(status.st_mode))


def get_cache_directory() -> Path:
    """Returns the directory that caches compiled models between runs. It is safe to delete."""
    if override := os.environ.get("OSSD_CACHE"):
        return Path(override)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ossd-jax"
