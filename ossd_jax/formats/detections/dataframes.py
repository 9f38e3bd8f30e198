"""Results as GeoDataFrames, and polygons from them. Importing this module imports GeoPandas."""

from typing import Any

import geopandas
import numpy as np
import pandas as pd
import shapely
from rasterio.crs import CRS

from ossd_jax.errors import InputError
from ossd_jax.formats.detections.ogr_layers import Fields, build_fields, build_vehicle_fields
from ossd_jax.formats.detections.results import DetectionResults, create_unique_name
from ossd_jax.formats.detections.vehicle_table import compute_vehicle_corners, get_layer_crs
from ossd_jax.formats.georeference import LONLAT
from ossd_jax.formats.vector_layers import Polygons, Shapes, reproject_shapes
from ossd_jax.geometry.boxes import box_corners


def _convert_field(field: np.ndarray) -> Any:
    """Returns `field` as a pandas column. Integers with nulls stay integers."""
    values = np.ma.getdata(field)
    is_null = np.ma.getmaskarray(field)
    if values.dtype == object:
        return pd.array(values, dtype="str")
    if not is_null.any():
        return values
    if values.dtype.kind == "f":
        return np.where(is_null, np.nan, values)
    return (pd.arrays.BooleanArray if values.dtype == bool else pd.arrays.IntegerArray)(values, is_null)


def _create_geodataframe(shapes: Shapes, fields: Fields, crs: CRS | None) -> geopandas.GeoDataFrame:
    columns = {
        create_unique_name(name, fields) if name == "geometry" else name: _convert_field(field)
        for name, field in fields.items()
    }
    return geopandas.GeoDataFrame(columns, geometry=shapes, crs=crs.to_wkt(version="WKT2_2019") if crs else None)


def create_vehicle_geodataframe(results: DetectionResults) -> geopandas.GeoDataFrame:
    """Returns the vehicle layer of `results`, in the CRS of its first georeferenced image.

    If there is none, the polygons are in pixels. Otherwise a vehicle with no position on the ground has no geometry.
    """
    fields = build_vehicle_fields(results)
    located_images = [image for image in results.images if image.has_ground_boxes]
    if not located_images:
        boxes = np.concatenate([image.detections.boxes for image in results.images])
        return _create_geodataframe(shapely.polygons(box_corners(boxes.astype(float))), fields, None)
    crs = get_layer_crs(results)
    corners = compute_vehicle_corners(DetectionResults(located_images, results.class_names), crs)
    shapes = np.full(len(fields["image"]), None)
    shapes[~np.ma.getmaskarray(fields["lon"])] = shapely.polygons(corners)
    return _create_geodataframe(shapes, fields, crs)


def create_zone_geodataframe(zones: Polygons, crs: CRS) -> geopandas.GeoDataFrame:
    """Returns `zones`, which are in longitude and latitude, with their attributes and reprojected to `crs`."""
    return _create_geodataframe(reproject_shapes(zones.shapes, LONLAT, crs), build_fields(zones.attributes), crs)


def _convert_to_python_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | dict):
        return value
    if pd.isna(value):
        return None
    return value if isinstance(value, str | int | float) else str(value)


def convert_to_polygons(frame: Any, *, name: str) -> Polygons:
    """Returns the GeoDataFrame or GeoSeries `frame` in longitude and latitude. `name` is for error messages."""
    if isinstance(frame, geopandas.GeoSeries):
        frame = geopandas.GeoDataFrame(geometry=frame)
    if not isinstance(frame, geopandas.GeoDataFrame) or frame.active_geometry_name is None:
        raise InputError(
            f"{name} must be a path, or a GeoDataFrame or GeoSeries of polygons, got {type(frame).__name__}"
        )
    if frame.crs is None:
        raise InputError(f"{name} has no coordinate system; call set_crs on it")
    if not len(frame):
        raise InputError(f"{name} has no polygons in it")
    is_polygon = frame.geom_type.isin(["Polygon", "MultiPolygon"]) & ~frame.is_empty
    if not is_polygon.all():
        raise InputError(f"{name}: the row with index {frame.index[~is_polygon][0]} is not a polygon")
    if any(frame.index.names):
        frame = frame.reset_index(drop=any(level in frame.columns for level in frame.index.names))
    attributes = {
        str(column): [_convert_to_python_value(value) for value in values.tolist()]
        for column, values in frame.drop(columns=frame.active_geometry_name).items()
    }
    shapes = shapely.force_2d(frame.geometry.to_numpy())
    return Polygons(reproject_shapes(shapes, frame.crs.to_wkt(), LONLAT), attributes)
