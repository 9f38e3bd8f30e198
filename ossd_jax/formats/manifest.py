"""The `.ossd-written` manifest: what ossd wrote into a directory, with checksums.

Version 2 is JSON Lines, one `Record` per line, and the last line for a name is current. Lines are appended, so parallel
jobs can share a directory without a lock. Version 1 is a single JSON object that maps names to checksums.
A record that is lost or corrupt makes its output count as the user's, which is the safe direction.
"""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ossd_jax.files import write_atomically

MANIFEST_NAME = ".ossd-written"
VERSION = 2
DIRECTORY_PRODUCER = "label directory"
"""The producer of every version 1 record."""
_MAX_SUPERSEDED_LINES = 100


@dataclasses.dataclass(frozen=True)
class Record:
    """One output, as it was when written."""

    producer: str
    checksum: str
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def _parse_line(line: bytes) -> dict[str, Record]:
    try:
        fields = dict(json.loads(line))
        if not isinstance(fields.get("version"), int):
            return {name: Record(DIRECTORY_PRODUCER, checksum) for name, checksum in fields.items()}
        if fields["version"] == VERSION:
            return {str(fields["name"]): Record(fields["producer"], fields["checksum"], dict(fields["metadata"]))}
    except (ValueError, TypeError, KeyError):
        pass
    return {}


def _format_lines(records: Mapping[str, Record]) -> bytes:
    lines = (json.dumps({"version": VERSION, "name": name, **vars(record)}) for name, record in records.items())
    # The newline comes first, so that a truncated line or a version 1 object cannot corrupt the next record.
    return "".join(f"\n{line}" for line in lines).encode()


class Manifest:
    """The records of `directory`, by POSIX path relative to it, as they were when this object was created."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / MANIFEST_NAME
        self.records: dict[str, Record] = {}
        lines = []
        with contextlib.suppress(OSError):
            lines = self.path.read_bytes().splitlines()
        for line in lines:
            self.records |= _parse_line(line)
        self._needs_compaction = len(lines) > 2 * len(self.records) + _MAX_SUPERSEDED_LINES

    def update(self, records: Mapping[str, Record]) -> None:
        """Stores `records`, which supersede earlier ones of the same names."""
        changed = {name: record for name, record in records.items() if self.records.get(name) != record}
        if not changed:
            return
        self.records |= changed
        with self.path.open("ab") as file:
            file.write(_format_lines(changed))
        if self._needs_compaction:
            self._needs_compaction = False
            with write_atomically(self.path) as temporary_path:
                temporary_path.write_bytes(_format_lines(Manifest(self.path.parent).records))
