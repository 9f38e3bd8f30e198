"""Plans the output files of a tracking run under the overwrite policy, and writes the CSV tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.formats.text.csv_tables import escape_csv_formula, write_table
from ossd_jax.tracking.results import NO_ROWS, TrackingResults

if TYPE_CHECKING:
    from ossd_jax.analysis.movements import Table

_SUFFIXES = (".csv", ".mp4", ".html", ".gpkg", ".geojson")
_MAP_SUFFIXES = (".gpkg", ".geojson")
_TRAJECTORY_LAYER = "tracks"


def _format_cells(values: Sequence[object] | np.ndarray) -> list[object]:
    """Returns the column `values` with text escaped for spreadsheets, and NaN as an empty cell."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        return list(np.ma.masked_invalid(values).tolist())
    escaped = {value: escape_csv_formula(value) for value in set(values) if isinstance(value, str)}
    return [escaped[value] if isinstance(value, str) else value for value in values]


def _write_count_table(path: Path, table: Table) -> None:
    write_table(path, list(table), zip(*map(_format_cells, table.values()), strict=True))


def _write_track_table(path: Path, results: TrackingResults) -> None:
    def generate_cells() -> Iterator[Sequence[object]]:
        for _, rows in results.generate_rows():
            yield from zip(*map(_format_cells, results.build_columns(rows).values()), strict=True)

    write_table(path, list(results.build_columns(NO_ROWS)), generate_cells())


class TrackOutputs:
    """The files that a run writes. Creating it checks them, so that a conflict stops the run before its long pass.

    Args:
        paths: The outputs, whose extensions select the formats.
        inputs: The files that the run reads.
        has_lines: Whether there is a table of line crossings.
        has_zones: Whether there is a table of turning movements.
        has_reference: Whether the tracks have map positions.
        overwrite: Whether to replace files that the user made or edited.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        inputs: Sequence[Path],
        has_lines: bool,
        has_zones: bool,
        has_reference: bool,
        overwrite: bool,
    ) -> None:
        for path in paths:
            if path.suffix.lower() not in _SUFFIXES:
                raise InputError(f"{path}: the extension must be one of {', '.join(_SUFFIXES)}")
            if path.suffix.lower() in _MAP_SUFFIXES and not has_reference:
                raise InputError(f"{path}: needs map positions; pass --reference with an orthophoto of the site")
        self.paths = paths
        self._policy = OutputPolicy("track", inputs=inputs, overwrite=overwrite)
        self._has_table = {"summary": True, "lines": has_lines, "turns": has_zones}
        # Two formats of one name share their count tables.
        targets = [self._list_targets(path)[0] for path in paths]
        shared = dict.fromkeys(target for path_targets in targets for target in path_targets[1:])
        stale = [target for path in paths for target in self._list_targets(path)[1]]
        self._policy.check([*(path_targets[0] for path_targets in targets), *shared], stale=stale)

    def _get_table_targets(self, path: Path) -> dict[str, Path]:
        """Returns the file or layer of each table that may accompany `path`."""
        match path.suffix.lower():
            case ".csv":
                return {name: path.with_suffix(f".{name}.csv") for name in self._has_table}
            case ".geojson":
                return {name: path.with_suffix(f".{name}.csv") for name in ("lines", "turns")}
            case ".gpkg":
                return {"lines": Path(f"{path}:line_counts"), "turns": Path(f"{path}:turning_movements")}
        return {}

    def _list_targets(self, path: Path) -> tuple[list[Path], list[Path]]:
        """Returns what writing `path` creates, main output first, and the tables that it would leave stale."""
        tables = self._get_table_targets(path)
        main_target = Path(f"{path}:{_TRAJECTORY_LAYER}") if path.suffix.lower() == ".gpkg" else path
        targets = [main_target, *(target for name, target in tables.items() if self._has_table[name])]
        return targets, [target for name, target in tables.items() if not self._has_table[name]]

    def write(self, results: TrackingResults, *, progress: bool = False) -> None:
        """Writes `results` to every output, with a progress bar for a video if `progress` is set."""
        for path in sorted(self.paths, key=lambda path: path.suffix.lower() == ".mp4"):
            targets, stale = self._list_targets(path)
            with self._policy.protect(targets, stale=stale):
                self._write_file(path, results, progress=progress)

    def _write_file(self, path: Path, results: TrackingResults, *, progress: bool) -> None:
        table_targets = self._get_table_targets(path)
        tables = {table_targets[name]: table for name, table in results.get_tables().items() if name in table_targets}
        # Each import is slow, and is needed by its format alone.
        match path.suffix.lower():
            case ".csv":
                _write_track_table(path, results)
            case ".mp4":
                from ossd_jax.tracking.annotated_video import write_annotated_video

                write_annotated_video(path, results, progress=progress)
            case ".html":
                from ossd_jax.tracking.trajectory_page import write_trajectory_page

                write_trajectory_page(path, results)
            case ".geojson":
                from ossd_jax.tracking.trajectory_layers import write_geojson

                write_geojson(path, results)
            case ".gpkg":
                from ossd_jax.tracking.trajectory_layers import write_geopackage

                layers = {str(target).rpartition(":")[2]: table for target, table in tables.items()}
                write_geopackage(path, results, layer=_TRAJECTORY_LAYER, tables=layers)
                return
        for target, table in tables.items():
            _write_count_table(target, table)
