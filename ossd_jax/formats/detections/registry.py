"""The registry of detection formats, which an output's extension selects.

To add a format, add a record to `FORMATS` and a module to this package that defines `write_results(path, results)`.
The module is imported on first use, so its dependencies do not slow down other outputs.
"""

import dataclasses
import enum
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ossd_jax.errors import InputError
from ossd_jax.formats import run_document
from ossd_jax.formats.detections.results import DetectionResults
from ossd_jax.formats.geopackage_tables import join_layer
from ossd_jax.formats.overwrite import OutputPolicy

VEHICLE_LAYER = run_document.VEHICLE_LAYER
ZONE_LAYER = "vehicle_counts"


class ZoneStorage(enum.Enum):
    """Where a format stores zone counts."""

    SIDECAR = enum.auto()
    """In a second file of the same format, at `get_zones_path`."""
    LAYER = enum.auto()
    """In `ZONE_LAYER`, beside `VEHICLE_LAYER`. Each is replaced separately, and the file's other layers are kept."""
    EMBEDDED = enum.auto()
    """In the same file as the vehicles, which is replaced as a unit."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputFormat:
    """The capabilities of one detection format.

    Attributes:
        module: The module of this package that defines `write_results(path, results)`.
        needs_georeference: Whether every image must be georeferenced.
        zone_storage: Where zone counts are stored.
        companion_suffixes: The extensions of further files that the writer always creates with the same stem, such
            as a shapefile's `.dbf`. The overwrite policy protects them like the main file.
        stale_suffixes: The extensions of files with the same stem that this output invalidates. They are deleted if
            the same command wrote them.
    """

    module: str
    needs_georeference: bool
    zone_storage: ZoneStorage
    companion_suffixes: tuple[str, ...] = ()
    stale_suffixes: tuple[str, ...] = ()

    @property
    def has_zones_sidecar(self) -> bool:
        """Whether zone counts are written to `get_zones_path`."""
        return self.zone_storage is ZoneStorage.SIDECAR

    def list_files(self, path: Path) -> list[Path]:
        """Returns `path` and its companion files."""
        return [path, *map(path.with_suffix, self.companion_suffixes)]


FORMATS = {
    ".csv": OutputFormat(
        module="csv_table",
        needs_georeference=False,
        zone_storage=ZoneStorage.SIDECAR,
        stale_suffixes=(".images.csv",),  # The image list of an earlier `--format=csv` output.
    ),
    ".geojson": OutputFormat(module="geojson", needs_georeference=True, zone_storage=ZoneStorage.SIDECAR),
    ".gpkg": OutputFormat(module="geopackage", needs_georeference=True, zone_storage=ZoneStorage.LAYER),
    ".parquet": OutputFormat(module="geoparquet", needs_georeference=True, zone_storage=ZoneStorage.SIDECAR),
    ".shp": OutputFormat(
        module="shapefile",
        needs_georeference=True,
        zone_storage=ZoneStorage.SIDECAR,
        companion_suffixes=(".shx", ".dbf", ".prj", ".cpg"),
    ),
    ".kml": OutputFormat(module="kml", needs_georeference=True, zone_storage=ZoneStorage.SIDECAR),
    ".html": OutputFormat(module="webmap", needs_georeference=False, zone_storage=ZoneStorage.EMBEDDED),
}


class OutputTargets(NamedTuple):
    """The files and layers that one output affects."""

    written: list[Path]
    stale: list[Path]
    """Those that an earlier run may have written and this one does not."""


def get_output_format(path: Path) -> OutputFormat:
    """Returns the format that the extension of `path` selects. Raises InputError if there is none."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise InputError(f"{path}: an output must end in {', '.join(FORMATS)}, unless --format names a label format")
    return FORMATS[suffix]


def get_zones_path(path: Path) -> Path:
    """Returns the path of the zone sidecar of the output `path`."""
    return path.with_suffix(f".zones{path.suffix}")


def list_targets(path: Path, *, has_zones: bool, is_georeferenced: bool = True) -> OutputTargets:
    """Returns the targets of the output `path`.

    Those of the zone counts are stale unless `has_zones` is true, and a metadata sidecar unless `is_georeferenced` is.
    """
    output_format = get_output_format(path)
    match output_format.zone_storage:
        case ZoneStorage.LAYER:
            vehicle_targets = [join_layer(path, VEHICLE_LAYER)]
            zone_targets = [join_layer(path, ZONE_LAYER)]
        case ZoneStorage.SIDECAR:
            vehicle_targets = output_format.list_files(path)
            zone_targets = output_format.list_files(get_zones_path(path))
        case ZoneStorage.EMBEDDED:
            vehicle_targets = output_format.list_files(path)
            zone_targets = []
    stale = [path.with_suffix(suffix) for suffix in output_format.stale_suffixes]
    if path.suffix.lower() in run_document.SIDECAR_FORMATS:
        (vehicle_targets if is_georeferenced else stale).append(run_document.get_metadata_path(path))
    if has_zones:
        return OutputTargets(written=vehicle_targets + zone_targets, stale=stale)
    return OutputTargets(written=vehicle_targets, stale=stale + zone_targets)


def check_outputs(paths: Sequence[Path], policy: OutputPolicy, *, has_zones: bool) -> None:
    """Raises InputError unless `policy` lets `write_result_file` write `paths`, with zone counts if `has_zones`."""
    outputs = [list_targets(path, has_zones=has_zones) for path in dict.fromkeys(paths)]
    written = [target for output in outputs for target in output.written]
    stale = [target for output in outputs for target in output.stale]
    policy.check(written, stale=stale)


def get_output_metadata(results: DetectionResults) -> dict[str, float]:
    """Returns what the manifest stores about `results`: the threshold that filtered them, and the model's default."""
    thresholds = {"min_score": results.min_score, "score_threshold": results.score_threshold}
    return {name: float(value) for name, value in thresholds.items() if value is not None}


def _check_georeferences(path: Path, results: DetectionResults) -> None:
    image = next((image for image in results.images if not image.has_ground_boxes), None)
    if image and get_output_format(path).needs_georeference:
        raise InputError(f"{image.entry.name}: has no georeference, which a {path.suffix} needs; write a .csv or .html")


def write_result_file(path: Path, results: DetectionResults, policy: OutputPolicy | None = None) -> None:
    """Writes `results` and their run metadata in the format of `path`'s extension.

    The default `policy` replaces only unmodified outputs of `ossd detect`.
    """
    _check_georeferences(path, results)
    writer = importlib.import_module(f"{__package__}.{get_output_format(path).module}")
    is_georeferenced = any(image.has_ground_boxes for image in results.images)
    targets, stale = list_targets(path, has_zones=results.zones is not None, is_georeferenced=is_georeferenced)
    policy = policy or OutputPolicy("detect")
    with policy.protect(targets, stale=stale, metadata=get_output_metadata(results)):
        writer.write_results(path, results)


def write_result_files(paths: Sequence[Path], results: DetectionResults, policy: OutputPolicy) -> list[Path]:
    """Writes `results` to each of `paths` under `policy`, or to none if any is rejected.

    Returns:
        `paths` and their zone sidecars.
    """
    has_zones = results.zones is not None
    for path in paths:
        _check_georeferences(path, results)
    check_outputs(paths, policy, has_zones=has_zones)
    for path in dict.fromkeys(paths):
        write_result_file(path, results, policy)
    return list_result_paths(paths, has_zones=has_zones)


def list_result_paths(paths: Sequence[Path], *, has_zones: bool) -> list[Path]:
    """Returns `paths`, followed by their zone sidecars if `has_zones` is true."""
    return [
        *paths,
        *(get_zones_path(path) for path in paths if has_zones and get_output_format(path).has_zones_sidecar),
    ]
