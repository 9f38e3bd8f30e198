"""What a layer stores about the run that made it, so that it can be recounted and compared with no new detection.

It is one JSON document, a `RunMetadata`. It is attached to the layer, not to its features, so editing features in a GIS
leaves it intact. GeoJSON holds it in a foreign member, GeoPackage in GDAL's layer metadata, and the other formats in
a sidecar file. GeoParquet has both, since the layer metadata survives a copy, and only the sidecar an edit by GDAL.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import msgspec

from ossd_jax.errors import InputError
from ossd_jax.formats.geopackage_tables import split_layer
from ossd_jax.formats.sources.paths import VirtualPath
from ossd_jax.formats.text.text_files import read_text
from ossd_jax.imaging.radiometry import ToneCurve

VERSION = 1
METADATA_KEY = "ossd_run"
"""The member of a GeoJSON FeatureCollection, and the key in GDAL's layer metadata."""
PARQUET_METADATA_KEY = b"gdal:metadata"
"""Where GDAL keeps layer metadata in a Parquet file, as JSON by domain."""
SIDECAR_FORMATS = (".csv", ".kml", ".parquet", ".shp")
VEHICLE_LAYER = "vehicles"
_Vector = tuple[float, float, float]


class ProjectionMetadata(msgspec.Struct):
    """The `photo_georeference.GroundProjection` of a drone photo."""

    centre: tuple[float, float]
    focal_length: float
    distortion: float
    homography: tuple[_Vector, _Vector, _Vector]
    origin: tuple[float, float]


class ImageMetadata(msgspec.Struct, kw_only=True):
    """One source image. See `ImageResult` and `Georeference` for the attributes that are not described."""

    name: str
    path: str | None
    """Relative to the layer's directory. None if the image is not a local file."""
    size: tuple[int, int] | None
    gsd: float | None
    crs_index: int | None
    """An index into `RunMetadata.coordinate_systems`."""
    transform: tuple[float, float, float, float, float, float] | None
    bands: tuple[int, ...] | None
    normalize: bool | ToneCurve
    searched_window: tuple[int, int, int, int]
    searched_area: str | None
    """WKT, in longitude and latitude."""
    date: str | None = None
    projection: ProjectionMetadata | None = None


class RunMetadata(msgspec.Struct, kw_only=True):
    """The stored document. See `DetectionResults` for the attributes that are not described."""

    version: int
    class_names: tuple[str, ...]
    min_score: float
    score_threshold: float | None
    is_mosaic: bool
    coordinate_systems: list[str]
    """The distinct WKT strings of the images."""
    images: list[ImageMetadata]


class _GeoJsonMembers(msgspec.Struct):
    ossd_run: Any = None


def get_metadata_path(layer_path: Path) -> Path:
    """Returns the path of the sidecar of `layer_path`, for the `SIDECAR_FORMATS`."""
    return layer_path.with_name(f"{layer_path.name}.ossd.json")


def locate_image(image: ImageMetadata, directory: Path) -> Path:
    """Returns the first path that exists of those that `image` may have after its layer was moved to `directory`."""
    if image.path is None:
        return VirtualPath(image.name)
    stored_path = Path(os.path.normpath(directory.resolve() / image.path))
    candidates = (stored_path, Path(image.name), directory / stored_path.name)
    return next((path for path in candidates if path.is_file()), stored_path)


def _read_parquet_metadata(path: Path) -> dict[str, str]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            metadata = pyarrow.parquet.read_metadata(file).metadata or {}
    except pyarrow.ArrowException:
        raise InputError(f"{path}: not a Parquet file, or corrupt") from None
    domains = msgspec.json.decode(metadata.get(PARQUET_METADATA_KEY, b"{}"), type=dict[str, Any])
    return msgspec.convert(domains.get("", {}), dict[str, str])


def _parse_document(path: Path, layer: str | None) -> Any:
    """Returns the parsed JSON metadata of the layer, or None if it has none."""
    suffix = path.suffix.lower()
    text = None
    if suffix in (".geojson", ".json"):
        collection = read_text(path)
        return msgspec.json.decode(collection, type=_GeoJsonMembers).ossd_run if METADATA_KEY in collection else None
    if suffix == ".parquet":
        text = _read_parquet_metadata(path).get(METADATA_KEY)
    elif suffix == ".gpkg":
        from ossd_jax.formats.vector_layers import read_layer_metadata

        text = read_layer_metadata(path, layer, default_layer=VEHICLE_LAYER).get(METADATA_KEY)
    if not text and suffix in SIDECAR_FORMATS and get_metadata_path(path).is_file():
        text = read_text(get_metadata_path(path))
    return msgspec.json.decode(text) if text else None


def read_run_document(layer_path: Path) -> RunMetadata | None:
    """Returns the metadata of `layer_path`, which may end in `.gpkg:LAYER`, or None if it stores none."""
    path, layer = split_layer(layer_path)
    try:
        document = _parse_document(path, layer)
        if isinstance(document, dict) and document.get("version", VERSION) != VERSION:
            raise InputError(f"{path}: its run metadata has version {document['version']}; upgrade ossd-jax to read it")
        return None if document is None else msgspec.convert(document, RunMetadata)
    except msgspec.MsgspecError as error:
        raise InputError(f"{path}: its run metadata is corrupt ({error})") from None
