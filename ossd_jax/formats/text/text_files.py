"""Reading of text files, with a size limit and one-line errors."""

import io
from pathlib import Path

from ossd_jax.errors import InputError

MAX_TEXT_BYTES = 2**30


def read_bytes(path: Path, *, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Returns the content of `path`. Raises InputError if it is unreadable or larger than `limit` bytes."""
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path}: larger than the limit of {limit // 2**20:,} MiB for this file type")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: Path, *, limit: int = MAX_TEXT_BYTES) -> str:
    """Returns the UTF-8 text of `path`, at most `limit` bytes, with no byte-order mark and normalized line ends."""
    try:
        text = io.TextIOWrapper(io.BytesIO(read_bytes(path, limit=limit)), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: contains a NUL character, so it is corrupt or is not UTF-8 text")
    return text
