"""Scans drone photos together with other rasters. Input with no drone metadata costs one header read."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ossd_jax.errors import InputError
from ossd_jax.formats.camera_metadata import CameraPose, read_camera_pose
from ossd_jax.inference.scanning.raster_info import RasterInfo
from ossd_jax.inference.scanning.scanner import RasterScanner, ScanResult

_MAX_WARNINGS = 5


def _read_pose(raster: RasterInfo) -> CameraPose | None:
    """A file's own georeference takes precedence over its camera pose."""
    if raster.georeference or raster.rejected_georeference:
        return None
    return read_camera_pose(raster.path, (raster.width, raster.height))


def is_drone_photo(raster: RasterInfo) -> bool:
    """Returns whether `scan_with_photos` either georeferences `raster` or reports why it cannot."""
    return _read_pose(raster) is not None


def _report_warnings(warnings: Sequence[str], on_warning: Callable[[str], None]) -> None:
    for warning in warnings[:_MAX_WARNINGS]:
        on_warning(warning)
    if len(warnings) > _MAX_WARNINGS:
        on_warning(f"{len(warnings) - _MAX_WARNINGS:,} more warnings of this kind are not shown")


def _merge_scans(scans: Sequence[ScanResult], rasters: Mapping[RasterInfo, RasterInfo]) -> ScanResult:
    """Combines `scans` of disjoint rasters. The results are in the order of the values of `rasters`."""
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(ScanResult):
        values = [getattr(scan, field.name) for scan in scans]
        if isinstance(values[0], dict):
            combined = {raster: value for part in values for raster, value in part.items()}
            fields[field.name] = {raster: combined[raster] for raster in rasters.values() if raster in combined}
        else:
            fields[field.name] = sum(values[1:], values[0])
    return ScanResult(**fields)


def scan_with_photos(
    scanner: RasterScanner,
    rasters: Sequence[RasterInfo],
    *,
    georeference_users: Sequence[str] = (),
    on_warning: Callable[[str], None],
) -> ScanResult:
    """Scans `rasters`. In the result, each nadir drone photo is replaced by a copy with a `PhotoGeoreference`.

    Args:
        scanner: The scanner. If it joins rasters, two flights over the same ground are an `InputError`.
        rasters: The images, of any kind.
        georeference_users: The options and outputs that need a georeference. If there are any, a photo that gets none
            is a failure. Otherwise it is scanned in its own pixels, with a warning.
        on_warning: Receives each warning.
    """
    poses = {raster: pose for raster in rasters if (pose := _read_pose(raster))}
    if not poses:
        return scanner(rasters)
    from ossd_jax.inference.scanning.photos.georeferencing import georeference_photos

    result = georeference_photos(poses, scanner)
    _report_warnings(result.warnings, on_warning)
    rejections = ScanResult()
    if georeference_users:
        for raster, problem in result.problems.items():
            rejections.add_failure(raster, InputError(f"{problem}, which {georeference_users[0]} needs"))
    else:
        _report_warnings([f"{raster.entry.name}: {problem}" for raster, problem in result.problems.items()], on_warning)
    others = [raster for raster in rasters if raster not in result.rasters and raster not in rejections.failures]
    # Parallax makes a neighbouring photo unfit to fill the margins.
    photo_scanner = dataclasses.replace(scanner, join_rasters=False)
    photo_scan = photo_scanner(list(result.rasters.values()))
    problem = "shares too few features with the photos that it overlaps, so a vehicle at the seam may be miscounted"
    unregistered = [raster for raster in result.unregistered if raster in photo_scan.detections]
    _report_warnings([f"{raster.entry.name}: {problem}" for raster in unregistered], on_warning)
    scans = [rejections, scanner(others), photo_scan]
    return _merge_scans(scans, {raster: result.rasters.get(raster, raster) for raster in rasters})
