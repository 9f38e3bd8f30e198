"""The overwrite policy of every command: without `overwrite`, nothing that a user made or edited is lost.

    policy = OutputPolicy("export", inputs=[weights_path], overwrite=False)
    policy.check([path])  # before the long computation
    with policy.protect([path]):  # checks again, and records the checksum of what the block wrote
        write(path)

A target is a file, or one layer of a GeoPackage, written as `city.gpkg:vehicles`.

| existing target | result |
|---|---|
| an input, a read-only file, a directory | rejected, even with `overwrite` |
| recorded by the same producer, and unmodified | replaced |
| not recorded, but in the exact format of release 0.1.0 | replaced, and kept as NAME.bak if it differs |
| anything else | rejected without `overwrite` |
"""

import contextlib
import enum
import hashlib
import itertools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ossd_jax.errors import InputError
from ossd_jax.files import is_read_only
from ossd_jax.formats import geopackage_tables
from ossd_jax.formats.geopackage_tables import split_layer
from ossd_jax.formats.legacy_outputs import is_legacy_output
from ossd_jax.formats.manifest import DIRECTORY_PRODUCER, Manifest, Record

_LOGGER = logging.getLogger(__name__)
_EMPTY_CHECKSUM = hashlib.sha256().hexdigest()
_MAX_BACKUP_WARNINGS = 5


class _State(enum.Enum):
    """What is at a target. The value of a conflict is its error message."""

    ABSENT = enum.auto()
    UNMODIFIED = enum.auto()
    LEGACY = enum.auto()
    MODIFIED = "was modified after ossd wrote it"
    OTHER_PRODUCER = "already exists, as the output of a different command"
    UNKNOWN = "already exists, and ossd has no record of writing it"


_CONFLICTS = (_State.MODIFIED, _State.OTHER_PRODUCER, _State.UNKNOWN)
_SAME_PRODUCER_STATES = (_State.UNMODIFIED, _State.LEGACY, _State.MODIFIED)


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Returns the device and inode, which are equal for all links to a file and all spellings of its path."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _check_writable(path: Path) -> None:
    """Raises InputError unless a file can be created at `path`, or at the destination if it is a symbolic link."""
    if path.is_dir():
        raise InputError(f"{path}: is a directory, but the output is a file")
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: is not a regular file")
    if is_read_only(path):
        raise InputError(f"{path}: is read-only; choose another output, or make it writable")
    directory = next(parent for parent in path.resolve().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)):
        raise InputError(f"{path}: cannot be written, because {directory} is not a writable directory")


def _create_backup(path: Path) -> Path:
    suffixes = itertools.chain([".bak"], (f".{number}.bak" for number in itertools.count(2)))
    candidates = (path.with_name(path.name + suffix) for suffix in suffixes)
    backup = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    shutil.copy2(path, backup)
    return backup


def _compute_checksum(path: Path, layer: str | None) -> str | None:
    """Returns None if there is no such file or layer."""
    if path.is_symlink():
        return f"link to {path.readlink()}"
    if not path.is_file():
        return None
    if layer and geopackage_tables.is_geopackage(path):
        return geopackage_tables.compute_layer_checksum(path, layer)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class OutputPolicy:
    """Decides which existing files one command may replace, and records what it writes.

    Args:
        producer: The command's name. An unmodified output is replaced only by the producer that wrote it.
        inputs: The files and GeoPackage layers that the command reads. They are never replaced.
        overwrite: Whether to replace files that the user made or edited.
        backup: Without `overwrite`, whether to replace such files and keep them as NAME.bak, instead of raising.
        root: For a format that is a directory tree: the directory whose manifest records all of its files.
            Symbolic links under `root` are outputs themselves. Otherwise they are followed.
    """

    def __init__(
        self,
        producer: str,
        *,
        inputs: Iterable[Path] = (),
        overwrite: bool = False,
        backup: bool = False,
        root: Path | None = None,
    ) -> None:
        self.producer = producer
        self.inputs = list(inputs)
        self.overwrite = overwrite
        self._backup = backup
        self._root = root
        self._manifests: dict[Path, Manifest] = {}
        self._backup_count = 0
        self._absolute_inputs = {path.absolute() for path in self.inputs}
        self._input_layers: dict[tuple[int, int], set[str | None]] = {}
        for path, layer in map(split_layer, self.inputs):
            if file_id := _get_file_id(path):
                self._input_layers.setdefault(file_id, set()).add(layer.lower() if layer else None)

    def check(self, targets: Sequence[Path], *, stale: Sequence[Path] = ()) -> None:
        """Raises InputError unless `protect` would accept `targets` and `stale` now."""
        self._validate_targets(targets, stale)

    @contextlib.contextmanager
    def protect(
        self, targets: Sequence[Path], *, stale: Sequence[Path] = (), metadata: Mapping[str, Any] | None = None
    ) -> Iterator[None]:
        """Checks `targets`, runs the block that writes them (with `files.write_atomically`), and records them.

        Args:
            targets: Every file and layer that the block writes, side files included.
            stale: Side files and layers that an earlier run may have written and this one does not. They are deleted
                after the block if this producer wrote them. An edited one is a conflict, like an edited target.
            metadata: JSON values to store with each target, for `read_output_metadata`.
        """
        states = self._validate_targets(targets, stale)
        needs_backup = [target for target, state in states.items() if self._needs_backup(state)]
        old_checksums = {target: self._get_checksum(target) for target in needs_backup}
        backups = {path: _create_backup(path) for path in {split_layer(target)[0] for target in needs_backup}}
        old_ids = {target: _get_file_id(split_layer(target)[0]) for target in targets}
        try:
            yield
        except BaseException:
            # The targets that were replaced before the failure must not block the next run.
            replaced = [target for target in targets if _get_file_id(split_layer(target)[0]) != old_ids[target]]
            self._record_targets(replaced, metadata)
            raise
        else:
            self._record_targets(targets, metadata)
            for target in states.keys() - set(targets):
                self._delete_target(target)
        finally:
            changed = {
                split_layer(target)[0] for target in needs_backup if self._get_checksum(target) != old_checksums[target]
            }
            for path, backup in backups.items():
                if path in changed:
                    self._report_backup(path, backup)
                else:
                    backup.unlink()

    def list_unmodified(self) -> list[Path]:
        """Returns the files under `root` that this producer wrote and nobody has modified."""
        assert self._root, "list_unmodified requires root"
        records = self._get_manifest(self._root).records
        # Listing the directory, not the manifest, keeps a manifest from naming files outside `root`.
        recorded = (path for path in self._root.rglob("*") if path.relative_to(self._root).as_posix() in records)
        return [path for path in recorded if self._get_state(path) is _State.UNMODIFIED]

    def _resolve_target(self, target: Path) -> tuple[Path, str | None]:
        if self._root:
            return target, None
        path, layer = split_layer(target)
        return path.resolve(), layer

    def _get_manifest(self, directory: Path) -> Manifest:
        if directory not in self._manifests:
            self._manifests[directory] = Manifest(directory)
        return self._manifests[directory]

    def _locate_record(self, target: Path) -> tuple[Manifest, str]:
        path, layer = self._resolve_target(target)
        directory = self._root or path.parent
        name = path.relative_to(directory).as_posix()
        return self._get_manifest(directory), f"{name}:{layer}" if layer else name

    def _get_checksum(self, target: Path) -> str | None:
        return _compute_checksum(*self._resolve_target(target))

    def _get_state(self, target: Path) -> _State:
        checksum = self._get_checksum(target)
        if checksum is None:
            return _State.ABSENT
        manifest, name = self._locate_record(target)
        record = manifest.records.get(name)
        if record and record.producer != self.producer:
            return _State.OTHER_PRODUCER
        if record:
            return _State.UNMODIFIED if record.checksum == checksum else _State.MODIFIED
        # An empty file is a placeholder, as from mktemp, except in a label directory, where it means "no vehicles".
        if checksum == _EMPTY_CHECKSUM and not self._root:
            return _State.ABSENT
        return _State.LEGACY if is_legacy_output(self.producer, *self._resolve_target(target)) else _State.UNKNOWN

    def _is_input(self, target: Path) -> bool:
        path, layer = self._resolve_target(target)
        if path.is_symlink():  # Replacing a link leaves its destination intact.
            return path.absolute() in self._absolute_inputs
        file_id = _get_file_id(path)
        if file_id not in self._input_layers:
            return False
        return layer is None or bool({None, layer.lower()} & self._input_layers[file_id])

    def _needs_backup(self, state: _State) -> bool:
        return not self.overwrite and (state is _State.LEGACY or state in _CONFLICTS)

    def _validate_targets(self, targets: Sequence[Path], stale: Sequence[Path]) -> dict[Path, _State]:
        """Returns the state of each target and of each stale output to delete. Raises InputError on a conflict."""
        resolved_targets = set()
        for target in targets:
            if self._resolve_target(target) in resolved_targets:
                raise InputError(f"{target}: two outputs have this path; choose another name for one of them")
            resolved_targets.add(self._resolve_target(target))
            if self._is_input(target):
                raise InputError(f"{target}: is an input, and would be overwritten; choose another name for the output")
            self._check_file(target)
        states = {target: self._get_state(target) for target in targets}
        for target in stale:
            if self._resolve_target(target) in resolved_targets or self._is_input(target):
                continue
            state = self._get_state(target)
            if state in _SAME_PRODUCER_STATES:
                self._check_file(target)
                states[target] = state
        for target, state in states.items():
            if state in _CONFLICTS and not (self.overwrite or self._backup):
                action = "replace it" if target in targets else "delete it, since this run would leave it stale"
                raise InputError(f"{target}: {state.value}; choose another output, or pass --overwrite to {action}")
        return states

    def _check_file(self, target: Path) -> None:
        path, layer = split_layer(target)
        if not (self._root and path.is_symlink()):
            _check_writable(path)
        if layer:
            geopackage_tables.check_not_open(path)

    def _record_targets(self, targets: Iterable[Path], metadata: Mapping[str, Any] | None) -> None:
        updates: dict[Manifest, dict[str, Record]] = {}
        for target in targets:
            if checksum := self._get_checksum(target):
                manifest, name = self._locate_record(target)
                updates.setdefault(manifest, {})[name] = Record(self.producer, checksum, dict(metadata or {}))
        for manifest, records in updates.items():
            try:
                manifest.update(records)
            except OSError as error:  # Another user's manifest, in a shared directory. The output itself is complete.
                _LOGGER.warning("%s: %s; the next run may need --overwrite", manifest.path, error.strerror)

    def _delete_target(self, target: Path) -> None:
        path, layer = split_layer(target)
        if layer:
            geopackage_tables.delete_layer(path, layer)
        else:
            path.unlink(missing_ok=True)

    def _report_backup(self, path: Path, backup: Path) -> None:
        self._backup_count += 1
        if self._backup_count <= _MAX_BACKUP_WARNINGS:
            _LOGGER.warning("%s: may have been edited, so its previous content is kept as %s", path, backup.name)
        elif self._backup_count == _MAX_BACKUP_WARNINGS + 1:
            _LOGGER.warning("further outputs are likewise kept as NAME.bak")


def read_output_metadata(target: Path) -> Mapping[str, Any]:
    """Returns the `metadata` that `target` was written with, or {} if it is unrecorded or was modified since.

    `target` may also be the directory of a label format, whose files must all be unmodified.
    """
    path, layer = split_layer(target)
    path = path.resolve()
    if path.is_dir():
        records = Manifest(path).records
        recorded = [
            (file, record)
            for file in path.rglob("*")
            if (record := records.get(file.relative_to(path).as_posix())) and record.producer == DIRECTORY_PRODUCER
        ]
    else:
        record = Manifest(path.parent).records.get(f"{path.name}:{layer}" if layer else path.name)
        recorded = [(path, record)] if record else []
    if recorded and all(_compute_checksum(file, layer) == record.checksum for file, record in recorded):
        return recorded[0][1].metadata
    return {}
