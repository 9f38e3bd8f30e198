"""Shapefile output, in the first raster's CRS."""

import contextlib
import itertools
import logging
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from ossd_jax.errors import InputError
from ossd_jax.files import write_atomically
from ossd_jax.formats.detections.ogr_layers import Fields, build_fields, build_vehicle_fields, write_ogr_layer
from ossd_jax.formats.detections.qgis import write_style_sidecars
from ossd_jax.formats.detections.registry import FORMATS, get_zones_path
from ossd_jax.formats.detections.results import DetectionResults
from ossd_jax.formats.detections.run_metadata import write_metadata_sidecar
from ossd_jax.formats.detections.vehicle_table import compute_vehicle_corners, get_layer_crs
from ossd_jax.formats.georeference import LONLAT
from ossd_jax.formats.vector_layers import OGR_ERRORS, Shapes, reproject_shapes

_LOGGER = logging.getLogger(__name__)
_MAX_NAME_BYTES = 10
_MAX_TEXT_BYTES = 254
_SPATIAL_INDEX_SUFFIXES = (".qix", ".sbn", ".sbx")


def _truncate_text(text: str, byte_count: int) -> str:
    return text.encode()[:byte_count].decode(errors="ignore")


def _shorten_field_names(fields: Fields) -> Fields:
    """Truncates the names of `fields` to dBASE's limit, and numbers those that would then be equal."""
    used_names = {name.lower() for name in fields}
    shortened = {}
    for name, field in fields.items():
        short_name = name
        if len(name.encode()) > _MAX_NAME_BYTES:
            endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
            candidates = (_truncate_text(name, _MAX_NAME_BYTES - len(ending)) + ending for ending in endings)
            short_name = next(candidate for candidate in candidates if candidate.lower() not in used_names)
            used_names.add(short_name.lower())
        shortened[short_name] = field
    return shortened


def _report_truncated_fields(path: Path, fields: Fields) -> None:
    for name, field in fields.items():
        if field.dtype == object and any(len(text.encode()) > _MAX_TEXT_BYTES for text in set(field) if text):
            _LOGGER.warning("%s: text in the field %s is truncated to a shapefile's 254 bytes", path, name)


def _write_layer(path: Path, shapes: Shapes, fields: Fields, crs: CRS) -> None:
    """Writes all files of the layer before it replaces any, so that a failure leaves the previous layer intact."""
    _report_truncated_fields(path, fields)
    with tempfile.TemporaryDirectory() as directory:
        layer_path = Path(directory, "layer.shp")
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                write_ogr_layer(layer_path, shapes, _shorten_field_names(fields), crs=crs, geometry_type="Polygon")
        except OGR_ERRORS as error:
            raise InputError(f"{path}: cannot be written ({error})") from None
        with contextlib.ExitStack() as stack:
            for target in FORMATS[".shp"].list_files(path):
                shutil.copyfile(
                    layer_path.with_suffix(target.suffix.lower()), stack.enter_context(write_atomically(target))
                )
    # With the index of the previous layer, a GIS would omit features.
    for suffix in _SPATIAL_INDEX_SUFFIXES:
        path.with_suffix(suffix).unlink(missing_ok=True)


def write_results(path: Path, results: DetectionResults) -> None:
    """Writes the vehicles of `results` to `path`, with sidecars for the metadata, the styles and any zone counts."""
    crs = get_layer_crs(results)
    corners = compute_vehicle_corners(results, crs)
    # A shapefile's rings are clockwise. GDAL would reverse them so that the first edge is no longer the front.
    is_anticlockwise = shapely.is_ccw(shapely.linearrings(corners))
    corners = np.where(is_anticlockwise[:, None, None], corners[:, [1, 0, 3, 2]], corners)
    _write_layer(path, shapely.polygons(corners), build_vehicle_fields(results), crs)
    write_metadata_sidecar(path, results)
    if results.zones is not None:
        shapes = reproject_shapes(results.zones.shapes, LONLAT, crs)
        _write_layer(get_zones_path(path), shapes, build_fields(results.zones.attributes), crs)
    write_style_sidecars(path, results)
