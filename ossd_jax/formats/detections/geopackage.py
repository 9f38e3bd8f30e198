"""A GeoPackage in the first raster's CRS. Other layers of an existing file are kept."""

import contextlib
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from rasterio.crs import CRS

from ossd_jax.errors import InputError
from ossd_jax.files import write_atomically
from ossd_jax.formats.detections import qgis
from ossd_jax.formats.detections.ogr_layers import Fields, build_fields, build_vehicle_fields, write_ogr_layer
from ossd_jax.formats.detections.registry import VEHICLE_LAYER, ZONE_LAYER
from ossd_jax.formats.detections.results import DetectionResults, create_unique_name
from ossd_jax.formats.detections.run_metadata import encode_run_metadata
from ossd_jax.formats.detections.vehicle_table import compute_vehicle_corners, get_layer_crs
from ossd_jax.formats.geopackage_tables import check_not_open, is_geopackage
from ossd_jax.formats.georeference import LONLAT
from ossd_jax.formats.run_document import METADATA_KEY
from ossd_jax.formats.vector_layers import OGR_ERRORS, Polygons, Shapes, create_ogr_alias, reproject_shapes

_STYLE_FIELDS = ("f_table_catalog", "f_table_schema", "f_table_name", "f_geometry_column", "styleName", "styleQML")
_UNUSED_STYLE_FIELDS = ("styleSLD", "description", "owner", "ui", "update_time")


def write_layer(
    path: Path,
    layer: str,
    shapes: Shapes | None,
    fields: Fields,
    *,
    crs: CRS | None = None,
    geometry_type: str | None = None,
    metadata: dict[str, str] | None = None,
) -> None:
    """Creates or replaces one layer.

    Args:
        path: The path that `edit_geopackage` yields.
        layer: The layer's name.
        shapes: The geometries, or None for a table.
        fields: The attributes; see `ogr_layers.build_fields`.
        crs: The coordinate system of `shapes`.
        geometry_type: OGR's name for the type of `shapes`.
        metadata: GDAL's layer metadata.
    """
    write_ogr_layer(
        path,
        shapes,
        fields,
        crs=crs,
        layer=layer,
        driver="GPKG",
        geometry_type=geometry_type,
        layer_metadata=metadata,
        # Older releases of GDAL, and so of QGIS, warn of a newer version.
        dataset_options={"VERSION": "1.2"},
        layer_options={"FID": create_unique_name("fid", fields), "GEOMETRY_NAME": create_unique_name("geom", fields)},
    )


def _add_style(path: Path, layer: str, *, name: str, style: str) -> None:
    """Adds `style` to QGIS's `layer_styles` table as the default of `layer`, unless that has a style already."""
    if "layer_styles" not in pyogrio.list_layers(path)[:, 0]:
        fields = {field: np.zeros(0, object) for field in _STYLE_FIELDS + _UNUSED_STYLE_FIELDS}
        write_layer(path, "layer_styles", None, {**fields, "useAsDefault": np.zeros(0, bool)})
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        if database.execute("SELECT 1 FROM layer_styles WHERE f_table_name = ?", [layer]).fetchone():
            return
        query = "SELECT column_name FROM gpkg_geometry_columns WHERE table_name = ?"
        (geometry_column,) = database.execute(query, [layer]).fetchone()
        statement = f"INSERT INTO layer_styles ({', '.join(_STYLE_FIELDS)}, useAsDefault) VALUES (?, ?, ?, ?, ?, ?, 1)"
        database.execute(statement, ["", "", layer, geometry_column, name, style])


def _write_zones(path: Path, zones: Polygons, crs: CRS) -> None:
    shapes = reproject_shapes(zones.shapes, LONLAT, crs)
    write_layer(path, ZONE_LAYER, shapes, build_fields(zones.attributes), crs=crs, geometry_type="MultiPolygon")
    if style := qgis.create_zone_style(zones):
        _add_style(path, ZONE_LAYER, name="ossd density", style=style)


def _write_vehicles(path: Path, results: DetectionResults, crs: CRS, *, metadata: dict[str, str]) -> None:
    shapes = shapely.polygons(compute_vehicle_corners(results, crs))
    fields = build_vehicle_fields(results)
    write_layer(path, VEHICLE_LAYER, shapes, fields, crs=crs, geometry_type="Polygon", metadata=metadata)


def _get_modification_time(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


@contextlib.contextmanager
def edit_geopackage(path: Path) -> Iterator[Path]:
    """Yields a copy of the GeoPackage at `path`, or a new file, which replaces `path` if the block succeeds."""
    modification_time = _get_modification_time(path)
    try:
        with write_atomically(path) as temporary_path, create_ogr_alias(temporary_path) as ogr_path:
            if is_geopackage(path):
                shutil.copyfile(path, temporary_path)
            else:
                temporary_path.unlink(missing_ok=True)
            yield ogr_path
            check_not_open(path)
            if _get_modification_time(path) != modification_time:
                raise InputError(f"{path}: was modified by another program while ossd was writing; run again")
    except (*OGR_ERRORS, sqlite3.Error) as error:
        raise InputError(f"{path}: cannot be written ({error})") from None


def write_results(path: Path, results: DetectionResults, *, zones_only: bool = False) -> None:
    """Writes the layers of `results` into the GeoPackage at `path`. `zones_only` leaves the vehicle layer as it is."""
    crs = get_layer_crs(results)
    with edit_geopackage(path) as ogr_path:
        if not zones_only:
            _write_vehicles(ogr_path, results, crs, metadata={METADATA_KEY: encode_run_metadata(results, path)})
        if results.zones is not None:
            _write_zones(ogr_path, results.zones, crs)
        if not zones_only:
            _add_style(ogr_path, VEHICLE_LAYER, name="ossd heading", style=qgis.create_vehicle_style())
