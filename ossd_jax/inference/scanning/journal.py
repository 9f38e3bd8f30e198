"""A journal of finished tasks, from which an interrupted scan resumes."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.fingerprint import get_code_fingerprint
from ossd_jax.inference.scanning.tasks import DetectionOptions, Task

if TYPE_CHECKING:
    from jaxtyping import Float


FORMAT_VERSION = 2
SAVE_EVERY_SECONDS = 2.0
_APPLICATION_ID = b"ossd"
_SQLITE_MAGIC = b"SQLite format 3\0"
_APPLICATION_ID_OFFSET = 68
_SQLITE_HEADER_BYTES = 100


def _is_foreign_file(path: Path) -> bool:
    """Returns whether `path` exists and is not a journal. A journal may be truncated or partly zeroed."""
    if not path.exists():
        return False
    try:
        with path.open("rb") as file:
            header = file.read(_SQLITE_HEADER_BYTES)
    except OSError:
        return True
    application_id = header[_APPLICATION_ID_OFFSET : _APPLICATION_ID_OFFSET + len(_APPLICATION_ID)]
    is_truncated = len(header) < _SQLITE_HEADER_BYTES and _SQLITE_MAGIC.startswith(header[: len(_SQLITE_MAGIC)])
    return application_id != _APPLICATION_ID and any(header) and not is_truncated


def _choose_path(path: Path) -> Path:
    """Returns `path`, or the first numbered variant of it that would not replace a file that is not a journal."""
    variants = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(1))
    return next(candidate for candidate in itertools.chain([path], variants) if not _is_foreign_file(candidate))


def _hash_model(model: DetectionOptions) -> bytes:
    """Returns a hash of everything but the task that a result depends on."""
    options = model._asdict()
    detector = options.pop("detector")
    engine = detector.engine.fingerprint if hasattr(detector, "engine") else None
    libraries = np.__version__, cv2.__version__
    settings = get_code_fingerprint(), libraries, detector.weights.build_header(), engine, options
    return hashlib.sha256(repr(settings).encode()).digest()


class Journal:
    """An SQLite file of task results, which a short scan never creates.

    A result's key is a hash of its inputs, options, weights, engine and code, so a stale result is never found. Each
    result has a checksum, and a corrupt journal is rebuilt from the results that are intact.
    """

    def __init__(self, path: Path, model: DetectionOptions) -> None:
        self.path = _choose_path(path)
        self._model_hash = _hash_model(model)
        self._unsaved: dict[bytes, bytes] = {}
        self._saved_at = time.monotonic()
        self._results: dict[bytes, bytes] = {}
        self._needs_rebuild = self.path.exists() and not self._load_results()

    def _load_results(self) -> bool:
        """Loads the results whose checksums match, and returns whether the whole file is intact."""
        is_intact = True
        try:
            with contextlib.closing(sqlite3.connect(self.path)) as database:
                database.text_factory = bytes
                if database.execute("PRAGMA user_version").fetchone() != (FORMAT_VERSION,):
                    return False
                for key, value, checksum in database.execute("SELECT key, value, checksum FROM results"):
                    if isinstance(key, bytes) and isinstance(value, bytes) and checksum == _hash_row(key, value):
                        self._results[key] = value
                    else:
                        is_intact = False
                return is_intact and database.execute("PRAGMA integrity_check").fetchall() == [(b"ok",)]
        except (sqlite3.Error, UnicodeDecodeError):
            return False

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with contextlib.closing(sqlite3.connect(self.path)) as database, database:
                database.execute("BEGIN IMMEDIATE")
                database.execute(f"PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                database.execute("CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, value BLOB, checksum BLOB)")
                yield database
        except sqlite3.Error as error:
            raise InputError(f"{self.path}: cannot write the resume journal ({error})") from None

    def _save_results(self) -> None:
        if self._needs_rebuild:
            self.discard()
            self._unsaved = self._results | self._unsaved
            self._needs_rebuild = False
        rows = [(key, value, _hash_row(key, value)) for key, value in self._unsaved.items()]
        with self._open_transaction() as database:
            database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", rows)
        self._unsaved = {}
        self._saved_at = time.monotonic()

    def _compute_key(self, task: Task) -> bytes:
        return hashlib.sha256(self._model_hash + repr(task.get_cache_key()).encode()).digest()

    def get_result(self, task: Task) -> Float[np.ndarray, " values"] | None:
        """Returns the result that an earlier run stored for `task`, or None."""
        value = self._results.get(self._compute_key(task))
        return None if value is None else np.frombuffer(value, "<f8")

    def put_result(self, task: Task, result: Float[np.ndarray, " values"]) -> None:
        """Stores `result` for `task`. The file is written at most once in `SAVE_EVERY_SECONDS`."""
        self._unsaved[self._compute_key(task)] = result.astype("<f8").tobytes()
        if time.monotonic() - self._saved_at >= SAVE_EVERY_SECONDS:
            self._save_results()

    def flush(self) -> None:
        """Writes the results that `put_result` has not written yet."""
        if self._unsaved:
            self._save_results()

    def discard(self) -> None:
        """Deletes the file."""
        self.path.unlink(missing_ok=True)


def _hash_row(key: bytes, value: bytes) -> bytes:
    return hashlib.sha256(key + value).digest()
