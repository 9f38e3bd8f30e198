"""Geometries and their attributes, from GeoJSON, GeoPackage, GeoParquet, shapefiles and any other OGR format."""

import contextlib
import dataclasses
import gc
import glob
import math
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from ossd_jax.errors import InputError
from ossd_jax.formats.geojson_features import GeoJsonContent, read_geojson_content
from ossd_jax.formats.geopackage_tables import quote_identifier, split_layer
from ossd_jax.formats.georeference import LONLAT, parse_crs, reproject_points

Shapes = NDArray[np.object_]
OGR_ERRORS = (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError)
GEOPARQUET_SUFFIXES = (".parquet", ".geoparquet")
type _LayerContent = tuple[Shapes | None, str | None, dict[str, list[Any]]]
"""The geometries, the CRS and the attributes."""
_PLAIN_FIELD_TYPES = frozenset({"OFTInteger", "OFTInteger64", "OFTReal", "OFTString"})
_POLYGON_WKB_HEADER = b"\x01\x03\x00\x00\x00"
_URI_SYNTAX = re.compile(r"[!;?\t\r\n]")
_POLYGON_TYPES = (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)


@dataclasses.dataclass(frozen=True, eq=False)
class Polygons:
    """The geometries and attribute table of a polygon layer."""

    shapes: Shapes
    """Shapely polygons and multipolygons."""
    attributes: dict[str, list[Any]]
    """Maps each field name to one built-in Python value per shape. None is a null value."""

    def __len__(self) -> int:
        return len(self.shapes)


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """A layer of any geometry type, in the coordinates of its file."""

    path: Path
    shapes: Shapes
    """None where a feature has no readable geometry."""
    crs: str | None
    attributes: dict[str, list[Any]]
    """As in `Polygons`."""

    def convert_points(self, points: NDArray[np.float64], crs: CRS | str) -> NDArray[np.float64]:
        """Reprojects `points` [n, 2] from the layer's CRS to `crs`."""
        if not self.crs:
            raise InputError(f"{self.path}: has no coordinate system; a shapefile needs its .prj beside it")
        try:
            source = parse_crs(self.crs)
            if source.is_geographic and np.abs(points[:, 1]).max(initial=0) > 90:
                raise InputError("a latitude is beyond 90; the file must hold longitude then latitude, or name its CRS")
            return reproject_points(points, source, crs)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disables the cyclic collector, whose passes over millions of new lists and geometries double a run's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def reproject_shapes(shapes: Shapes, source: CRS | str, target: CRS | str) -> Shapes:
    """Reprojects `shapes` from the CRS `source` to `target`."""
    return np.asarray(shapely.transform(shapes, lambda points: reproject_points(points, source, target)))


def _find_polygon_layer(source: Path, path: Path, default_layer: str | None) -> str | None:
    layers = pyogrio.list_layers(source).tolist()
    if default_layer in (name for name, _ in layers):
        return default_layer
    names = [
        name
        for name, geometry_type in layers
        if geometry_type and ("Polygon" in geometry_type or geometry_type == "Unknown")
    ]
    if len(names) > 1:
        raise InputError(f"{path}: has several layers ({', '.join(names)}); choose one, as in {path.name}:{names[0]}")
    return str(names[0]) if names else None


@contextlib.contextmanager
def create_ogr_alias(path: Path) -> Iterator[Path]:
    """Yields an absolute path to the same file, with none of the characters that pyogrio parses as URI syntax.

    pyogrio cannot escape them, so such a path is reached through symbolic links. The file need not exist, unless its
    own name has such a character.
    """
    path = path.absolute()
    if os.name == "nt" or not _URI_SYNTAX.search(str(path)):  # pyogrio does not parse a path with a drive letter.
        yield path
        return
    with tempfile.TemporaryDirectory() as link_directory:
        if not _URI_SYNTAX.search(path.name):
            Path(link_directory, "parent").symlink_to(path.parent)
            yield Path(link_directory, "parent", path.name)
            return
        # A shapefile's other parts have the same stem.
        for sibling in path.parent.glob(f"{glob.escape(path.stem)}*"):
            Path(link_directory, _URI_SYNTAX.sub("_", sibling.name)).symlink_to(sibling)
        yield Path(link_directory, _URI_SYNTAX.sub("_", path.name))


def read_layer_metadata(path: Path, layer: str | None, *, default_layer: str) -> dict[str, str]:
    """Returns GDAL's metadata of `layer` in `path`. With no `layer`, that is `default_layer`, or else the first."""
    try:
        with create_ogr_alias(path) as source, warnings.catch_warnings(action="ignore"):
            names = pyogrio.list_layers(source)[:, 0].tolist()
            layer = layer or (default_layer if default_layer in names else names[0])
            return pyogrio.read_info(source, layer=layer)["layer_metadata"] or {}
    except (*OGR_ERRORS, IndexError):
        raise InputError(f"{path}: not a vector layer, or corrupt") from None


def _convert_to_python_values(column: NDArray[Any], declared_dtype: str) -> list[Any]:
    """OGR's integers and booleans arrive as floats when a field is empty, and its lists as arrays."""
    if column.dtype == object:
        values = column.tolist()
        if {np.ndarray, bytes, float}.isdisjoint(map(type, values)):
            return list(values)
        values = [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
        values = [value.hex() if isinstance(value, bytes) else value for value in values]
        return [None if isinstance(value, float) and math.isnan(value) else value for value in values]
    if column.dtype.kind != "f":
        return list(column.tolist())
    is_null = np.isnan(column)
    if dtype := {"int": np.int64, "boo": np.bool_}.get(declared_dtype[:3]):
        column = np.nan_to_num(column).astype(dtype)
    elif column.dtype == np.float32:
        column = column.astype(str).astype(float)  # 0.1, not 0.10000000149
    objects = column.astype(object)
    objects[is_null] = None
    return list(objects.tolist())


def _restore_large_integers(source: Path, layer: str | None, field: str, column: NDArray[Any]) -> NDArray[Any]:
    """Returns the int64 `column` with exact values. With nulls it arrives as float64, which rounds above 2**53."""
    if column.dtype.kind != "f" or not (np.abs(column) >= 2**53).any():
        return column
    condition = f"{quote_identifier(field)} IS NOT NULL"
    _, ids, _, (values,) = pyogrio.raw.read(
        source, layer=layer, columns=[field], where=condition, read_geometry=False, return_fids=True
    )
    exact = np.full(len(column), None, object)
    exact[~np.isnan(column)] = values[np.argsort(ids)].tolist()
    return exact


def _parse_wkb(geometry: NDArray[np.object_] | None) -> Shapes | None:
    return None if geometry is None else shapely.from_wkb(geometry, on_invalid="fix")


def _read_geojson(content: GeoJsonContent) -> _LayerContent:
    metadata, _, geometry, _ = pyogrio.raw.read(content.geometry_document, force_2d=True)
    shapes = np.empty(len(content.is_quad), object)
    shapes[content.is_quad] = shapely.polygons(content.quad_rings)
    shapes[~content.is_quad] = _parse_wkb(geometry)
    return shapes, metadata["crs"], content.attributes


def _read_geoparquet(path: Path) -> _LayerContent:
    import geopandas

    try:
        frame = geopandas.read_parquet(path, to_pandas_kwargs={"integer_object_nulls": True})
    except (ValueError, OSError) as error:
        raise InputError(f"{path}: not a GeoParquet file, or corrupt ({str(error).splitlines()[0]})") from None
    table = frame.select_dtypes(exclude="geometry").astype(object)
    attributes = table.where(table.notna(), None).to_dict("list")
    return shapely.force_2d(frame.geometry.to_numpy()), frame.crs.to_wkt() if frame.crs else None, attributes


def _read_plain_geopackage(source: Path, layer: str) -> _LayerContent | None:
    """Reads `layer` three times as fast as the row API, if it has only numbers, text and 2D polygons with no arcs."""
    metadata, table = pyogrio.raw.read_arrow(source, layer=layer)
    if not metadata["geometry_type"] or not _PLAIN_FIELD_TYPES.issuperset(metadata["ogr_types"]):
        return None
    geometry = table[metadata["geometry_name"]].to_numpy()
    if any(wkb and not wkb.startswith(_POLYGON_WKB_HEADER) for wkb in geometry):
        return None
    attributes = {}
    for field, dtype in zip(metadata["fields"], map(str, metadata["dtypes"]), strict=True):
        # NumPy would convert integers beside a null to floats.
        is_integer = dtype.startswith("int")
        column = table[field]
        attributes[str(field)] = (
            column.to_pylist() if is_integer else _convert_to_python_values(column.to_numpy(), dtype)
        )
    return _parse_wkb(geometry), metadata["crs"], attributes


def _read_layer(path: Path, layer: str | None, default_layer: str | None) -> _LayerContent:
    """Reads `layer`, or else `default_layer` if the file has it, or else the only polygon layer."""
    if content := read_geojson_content(path):
        return _read_geojson(content)
    if path.suffix.lower() in GEOPARQUET_SUFFIXES:
        return _read_geoparquet(path)
    with create_ogr_alias(path) as source:
        layer = layer or _find_polygon_layer(source, path, default_layer)
        is_default_geopackage = path.suffix.lower() == ".gpkg" and layer == default_layer
        if layer and is_default_geopackage and (layer_content := _read_plain_geopackage(source, layer)):
            return layer_content
        metadata, ids, geometry, columns = pyogrio.raw.read(
            source, layer=layer, force_2d=True, datetime_as_string=True, return_fids=True
        )
        attributes = {}
        # A database's primary key is a field to its user, unless it only numbers the rows.
        id_field = pyogrio.read_info(source, layer=layer)["fid_column"]
        if id_field and not np.array_equal(ids, np.arange(1, len(ids) + 1)):
            attributes[id_field] = ids.tolist()
        for field, column, dtype in zip(metadata["fields"], columns, map(str, metadata["dtypes"]), strict=True):
            exact_column = _restore_large_integers(source, layer, field, column) if dtype == "int64" else column
            attributes[str(field)] = _convert_to_python_values(exact_column, dtype)
    return _parse_wkb(geometry), metadata["crs"], attributes


def read_features(path: Path, *, default_layer: str | None = None) -> Features:
    """Reads the layer at `path`, which may end in `.gpkg:LAYER`. In a file of several, `default_layer` is preferred."""
    path, layer = split_layer(path)
    if not path.exists():
        raise InputError(f"{path}: no such file")
    try:
        with warnings.catch_warnings(action="ignore"), pause_garbage_collection():
            shapes, layer_crs, attributes = _read_layer(path, layer, default_layer)
    except (*OGR_ERRORS, UnicodeDecodeError, IndexError) as error:
        reason = "" if "not recognized as" in str(error) else f" ({' '.join(str(error).split())})"
        raise InputError(f"{path}: not a vector layer, or corrupt{reason}") from None
    if shapes is None:
        raise InputError(f"{path}: the layer has no geometry column")
    with np.errstate(invalid="ignore"):
        # OGR returns a null or empty geometry for coordinates that it cannot read.
        shapes[shapely.is_empty(shapes) | ~np.isfinite(shapely.length(shapes))] = None
    return Features(path, shapes, layer_crs, attributes)


def read_polygons(path: Path, crs: CRS | str) -> Polygons:
    """Reads the polygon layer at `path`, which may end in `.gpkg:LAYER`, and reprojects it to `crs`."""
    features = read_features(path)
    shapes = features.shapes
    invalid_indices = np.flatnonzero(shapely.is_missing(shapes))
    if len(invalid_indices):
        number = invalid_indices[0] + 1
        raise InputError(f"{features.path}: feature {number} has no readable geometry; repair or remove it")
    non_polygon_indices = np.flatnonzero(~np.isin(shapely.get_type_id(shapes), _POLYGON_TYPES))
    if len(non_polygon_indices):
        index = non_polygon_indices[0]
        raise InputError(f"{features.path}: feature {index + 1} is a {shapes[index].geom_type}, not a polygon")
    return Polygons(shapely.transform(shapes, lambda points: features.convert_points(points, crs)), features.attributes)


def read_zones(path: Path) -> Polygons:
    """Reads the polygon layer at `path`, which must not be empty, in longitude and latitude."""
    polygons = read_polygons(path, LONLAT)
    if not len(polygons):
        raise InputError(f"{path}: no polygons in it")
    return polygons
