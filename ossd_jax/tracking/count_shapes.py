"""Reads counting lines and zones, in the first frame's pixels or in map coordinates, onto the ground plane."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import shapely

from ossd_jax.errors import InputError
from ossd_jax.formats.geopackage_tables import split_layer
from ossd_jax.formats.georeference import Georeference, parse_crs
from ossd_jax.formats.text.csv_tables import CsvTable, read_table
from ossd_jax.tracking.homography import project_points

if TYPE_CHECKING:
    from jaxtyping import Float

type ShapeType = Literal["LineString", "Polygon"]

_MAX_VERTEX_COUNT = 10_000
_NAME_FIELDS = ("name", "label", "line", "zone", "id")
_MAX_DEGREE_EXTENT = 1.0
"""GeoJSON is nominally in degrees, so its coordinates are taken as pixels if they span more than this."""
_GROUPED_THOUSANDS = re.compile(r"-?[1-9][.,]\d{3}")
_MAX_DISTANCE = 100_000.0


@dataclasses.dataclass(frozen=True)
class CountShapes:
    """The named lines or zones of one file. Features with the same name form one shape."""

    path: Path
    shapes: dict[str, shapely.Geometry]
    crs: str | None
    """None if the coordinates are pixels of the first frame."""

    def project_to_ground(
        self, first_frame_to_ground: Float[np.ndarray, "3 3"], georeference: Georeference | None
    ) -> dict[str, shapely.Geometry]:
        """Returns the shapes in metres: by `first_frame_to_ground` from pixels, or by `georeference` from a CRS."""

        def project_vertices(points: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 2"]:
            if self.crs is None:
                return project_points(points, first_frame_to_ground)
            assert georeference
            ground_points = georeference.to_pixels(points, parse_crs(self.crs))
            if np.abs(ground_points).max() > _MAX_DISTANCE:
                raise InputError("lies over 100 km from the video; check its coordinate system and axis order")
            return ground_points

        try:
            return {name: shapely.transform(shape, project_vertices) for name, shape in self.shapes.items()}
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None


def _find_name_field(fields: dict[str, Any]) -> str | None:
    by_lowercase = {field.lower(): field for field in fields}
    return next((by_lowercase[name] for name in _NAME_FIELDS if name in by_lowercase), None)


def _parse_points(table: CsvTable, suffix: str) -> Float[np.ndarray, "rows 2"]:
    return np.column_stack([table.parse_numbers(f"x{suffix}"), table.parse_numbers(f"y{suffix}")])


def _reject_grouped_thousands(table: CsvTable, names: list[str]) -> None:
    """Raises InputError if the only separators in the columns `names` may group thousands, as in 1,060 beside 560."""
    cells = [(row, cell.strip()) for name in names for row, cell in enumerate(table.columns[name])]
    separated = [(row, cell) for row, cell in cells if "," in cell or "." in cell]
    if separated and all(_GROUPED_THOUSANDS.fullmatch(cell) for _, cell in separated):
        row, cell = separated[0]
        raise table.create_error(row, f"{cell!r} is ambiguous; write coordinates with no thousands separator")


def _read_csv_shapes(path: Path, shape_type: ShapeType) -> list[tuple[str, shapely.Geometry]]:
    """Reads name,x1,y1,x2,y2 with a row per line, or name,x,y with a row per vertex of a zone."""
    is_line = shape_type == "LineString"
    coordinate_names = ["x1", "y1", "x2", "y2"] if is_line else ["x", "y"]
    table = read_table(path, coordinate_names)
    _reject_grouped_thousands(table, coordinate_names)
    name_field = _find_name_field(table.columns)
    if is_line:
        names = table.get_strings(name_field) if name_field else [str(row + 1) for row in range(len(table.lines))]
        segments = np.stack([_parse_points(table, "1"), _parse_points(table, "2")], axis=1)
        return [(name, shapely.LineString(segment)) for name, segment in zip(names, segments, strict=True)]
    if name_field is None:
        raise InputError(f"{path}: has no column name, which says which zone a vertex belongs to")
    names = table.get_strings(name_field)
    points = _parse_points(table, "")
    zones = []
    for name, group in itertools.groupby(range(len(names)), names.__getitem__):
        rows = list(group)
        if len(rows) < 3:
            raise table.create_error(rows[0], f"zone {name!r} needs 3 or more consecutive rows, got {len(rows)}")
        zones.append((name, shapely.Polygon(points[rows])))
    return zones


def _read_layer_shapes(
    path: Path, shape_type: ShapeType, *, has_reference: bool
) -> tuple[list[tuple[str, shapely.Geometry]], str | None]:
    from ossd_jax.formats.vector_layers import read_features

    features = read_features(path, default_layer="lines" if shape_type == "LineString" else "zones")
    shapes, crs, attributes = features.shapes, features.crs, features.attributes
    if shapely.is_missing(shapes).any():
        number = shapely.is_missing(shapes).argmax() + 1
        raise InputError(f"{path}: feature {number} has no readable geometry; repair or remove it")
    name_field = _find_name_field(attributes)
    values = attributes[name_field] if name_field else [None] * len(shapes)
    names = [str(number if value in (None, "") else value) for number, value in enumerate(values, start=1)]
    is_geojson = path.suffix.lower() in (".geojson", ".json")
    if not crs and has_reference:
        raise InputError(f"{path}: has no coordinate system; a shapefile needs its .prj beside it")
    if crs and len(shapes) and is_geojson and parse_crs(crs).is_geographic:
        extent = np.ptp(shapely.get_coordinates(shapes), axis=0).max()
        crs = None if extent > _MAX_DEGREE_EXTENT else crs
    return list(zip(names, shapes, strict=True)), crs


def read_count_shapes(path: Path, shape_type: ShapeType, *, has_reference: bool) -> CountShapes:
    """Reads the lines or zones at `path`: a CSV file in pixels, or a vector layer.

    Args:
        path: The file, which may end in `.gpkg:LAYER`.
        shape_type: The geometry that every feature must have.
        has_reference: Whether the video will be georeferenced, which map coordinates need.
    """
    if not split_layer(path)[0].exists():
        raise InputError(f"{path}: no such file")
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        features, crs = _read_csv_shapes(path, shape_type), None
    else:
        features, crs = _read_layer_shapes(path, shape_type, has_reference=has_reference)
    if not features:
        raise InputError(f"{path}: has no {shape_type}")
    if crs and not has_reference:
        raise InputError(f"{path}: is in map coordinates; pass --reference, or give pixels of the first frame")
    if shapely.get_num_coordinates([shape for _, shape in features]).sum() > _MAX_VERTEX_COUNT:
        raise InputError(f"{path}: has more than the limit of {_MAX_VERTEX_COUNT:,} vertices")

    parts_by_name = collections.defaultdict(list)
    for name, shape in features:
        if shape.geom_type.removeprefix("Multi") != shape_type:
            raise InputError(f"{path}: {name!r} is a {shape.geom_type}, not a {shape_type}")
        if shape_type == "Polygon":
            shape = shapely.make_valid(shape, method="structure", keep_collapsed=False)
        if not shape.length:
            raise InputError(f"{path}: {name!r} has no {'area' if shape_type == 'Polygon' else 'length'}")
        parts_by_name[name].extend(shapely.get_parts(shape))
    combine = shapely.union_all if shape_type == "Polygon" else shapely.multilinestrings
    return CountShapes(path, {name: combine(parts) for name, parts in parts_by_name.items()}, crs)
