"""Identifies the code that produced a cached result."""

import functools
import hashlib
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent


def hash_source_files(directory: Path) -> str:
    """Returns a hash of the names and contents of the Python files at any depth in `directory`."""
    digest = hashlib.sha256()
    # An editor's lock file, such as `.#name.py`, is not a module and often cannot be read.
    for path in sorted(directory.rglob("[!.]*.py")):
        digest.update(path.relative_to(directory).as_posix().encode())
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


@functools.cache
def get_code_fingerprint() -> str:
    """Returns a hash of this package's source. It covers every module, so there is no list of paths to maintain."""
    return hash_source_files(_PACKAGE_DIRECTORY)
