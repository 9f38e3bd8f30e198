"""Typed columns from Python values, and layers written by GDAL's vector drivers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
import pyarrow
import pyogrio
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS

from ossd_jax.formats.detections.results import DetectionResults, create_unique_name
from ossd_jax.formats.detections.vehicle_table import COLUMNS, GROUND_COLUMNS, build_vehicle_columns, format_attribute
from ossd_jax.formats.vector_layers import Shapes

Fields = dict[str, NDArray[Any]]
"""Maps a field name to a text array with None for null, or to a masked numeric array."""

_NUMERIC_VEHICLE_COLUMNS = frozenset(COLUMNS + GROUND_COLUMNS) - {"image", "class"}


def _fits_numeric_field(values: Sequence[Any], types: set[type]) -> bool:
    if not all(issubclass(value_type, int | float) for value_type in types):
        return False
    limit = 2**53 if any(issubclass(value_type, float) for value_type in types) else 2**63
    return int not in types or all(-limit <= value < limit for value in values if isinstance(value, int))


def build_field(values: Sequence[Any], *, default_dtype: type = float) -> NDArray[Any]:
    """Returns a numeric field if one holds all of `values` exactly, and otherwise a text field.

    `default_dtype` is `float` or `object`, and applies if every value is None.
    """
    types = set(map(type, values))
    has_nulls = NoneType in types
    types.discard(NoneType)
    if not types:
        return np.ma.masked_all(len(values)) if default_dtype is float else np.full(len(values), None)
    if not _fits_numeric_field(values, types):
        return np.array([value if value is None else format_attribute(value) for value in values], object)
    if not has_nulls:
        return np.ma.array(np.array(values))
    fill_value = next(value for value in values if value is not None)
    filled = np.array([fill_value if value is None else value for value in values])
    return np.ma.array(filled, mask=np.array([value is None for value in values]))


def build_fields(columns: Mapping[str, Sequence[Any]]) -> Fields:
    """Applies `build_field` to `columns`, and renames those that differ from another in letter case alone."""
    fields: Fields = {}
    for name, values in columns.items():
        fields[create_unique_name(name, fields)] = build_field(values)
    return fields


def build_vehicle_fields(results: DetectionResults) -> Fields:
    """Returns the fields of the vehicle layer of `results`, whose types do not depend on the number of vehicles."""
    return {
        name: build_field(values, default_dtype=float if name in _NUMERIC_VEHICLE_COLUMNS else object)
        for name, values in build_vehicle_columns(results).items()
    }


def _convert_to_arrow(field: NDArray[Any]) -> pyarrow.Array:
    arrow_type = pyarrow.string() if field.dtype == object else None
    return pyarrow.array(np.ma.getdata(field), arrow_type, mask=np.ma.getmaskarray(field))


def write_ogr_layer(
    path: Path, shapes: Shapes | None, fields: Mapping[str, NDArray[Any]], *, crs: CRS | None, **options: Any
) -> None:
    """Writes `shapes`, which are in `crs`, and their `fields` to `path`. `options` go to `pyogrio.raw.write`."""
    wkt = crs.to_wkt() if crs else None
    geometry = None if shapes is None else shapely.to_wkb(shapes)
    if options.get("driver") == "GPKG" and options.get("geometry_type") == "Polygon":
        # Twice as fast, but it cannot promote a geometry to its multi type.
        geometry_name = options["layer_options"]["GEOMETRY_NAME"]
        columns = {name: _convert_to_arrow(field) for name, field in fields.items()}
        table = pyarrow.table({**columns, geometry_name: pyarrow.array(geometry, pyarrow.binary())})
        pyogrio.raw.write_arrow(table, path, geometry_name=geometry_name, crs=wkt, **options)
        return
    pyogrio.raw.write(
        path,
        geometry,
        [np.ma.getdata(field) for field in fields.values()],
        list(fields),
        [np.ma.getmaskarray(field) for field in fields.values()],
        crs=wkt,
        promote_to_multi=options.get("geometry_type") == "MultiPolygon",
        **options,
    )
