"""Vehicles from a map layer: a detection output, a layer drawn by hand, or an output edited in a GIS.

A GIS changes a geometry without updating its fields, and adds features whose fields are null. So the position and size
come from the geometry alone, and every field is optional.
"""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely

from ossd_jax.errors import InputError
from ossd_jax.formats.georeference import LONLAT, Georeference, compute_metres_per_degree
from ossd_jax.formats.labels.common.fronts import is_within_half_circle
from ossd_jax.formats.labels.common.polygons import convert_outlines_to_boxes, normalize_to_long_edge
from ossd_jax.formats.text.csv_tables import parse_float, read_table
from ossd_jax.formats.vector_layers import Features, Shapes, read_features
from ossd_jax.geometry.boxes import boxes_from_corners, compute_heading_error, transform_boxes
from ossd_jax.geometry.geographic import wrap_longitudes

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

UNCLASSIFIED = "unclassified"
"""The class that outputs give to a vehicle with none. It is read back as no class."""
CLASS_FIELDS = ("class", "label", "category", "type")

_TABLE_SUFFIXES = (".csv", ".tsv")
_KML_FIELDS = (
    "id",
    "Name",
    "description",
    "timestamp",
    "begin",
    "end",
    "altitudeMode",
    "tessellate",
    "extrude",
    "visibility",
    "drawOrder",
    "icon",
    "OGR_STYLE",
)
_LAYER_NAME = "vehicles"
_SHAPEFILE_FIELD_LENGTH = 10
_LONG_FIELD_NAMES = ("front_score", "front_known")
_MAX_CAR_SIZE = (6.0, 2.6)
"""Length and width in metres. Two cars do not fit in it."""
_DEFAULT_SIZE = (4.5, 1.8)
_MIN_AXIS_RATIO = 1.15
"""A box with a smaller ratio of length to width is a square, whose front may be any edge."""
_MIN_RING_ORDER_SAMPLES = 8
_UNIT_OFFSETS = np.array([[0, 0], [1, 0], [0, 1]])
_BOOLEAN_TEXTS = {"true": 1.0, "yes": 1.0, "t": 1.0, "false": 0.0, "no": 0.0, "f": 0.0, "": math.nan, "null": math.nan}


@dataclasses.dataclass(frozen=True)
class FieldTable:
    """The attribute table of the layer `path`. Field names are matched in any letter case."""

    path: Path
    columns: dict[str, list[Any]]
    feature_indices: Int[np.ndarray, " n"]
    """The feature of each vehicle. The parts of a multipolygon share one."""

    def find_field(self, *names: str) -> str | None:
        """Returns the layer's spelling of the first of `names` that it has."""
        spellings = {name.lower(): name for name in reversed(self.columns)}
        return next((spellings[name] for name in names if name in spellings), None)

    def get_values(self, field: str) -> list[Any]:
        """Returns the value of the existing `field` for each vehicle."""
        column = self.columns[field]
        return np.fromiter(column, object, len(column))[self.feature_indices].tolist()

    def get_strings(self, *names: str) -> list[str]:
        """Returns the first of the fields `names` that exists, with "" for a null."""
        field = self.find_field(*names)
        if field is None:
            return [""] * len(self.feature_indices)
        return ["" if value is None else str(value).strip() for value in self.get_values(field)]

    def parse_numbers(self, name: str) -> Float[np.ndarray, " n"]:
        """Returns the numeric or boolean field `name`, with NaN where it is null or missing."""
        field = self.find_field(name)
        if field is None:
            return np.full(len(self.feature_indices), math.nan)
        column = self.columns[field]
        try:
            numbers = np.array(column, float).reshape(len(column))
        except (TypeError, ValueError, OverflowError):
            numbers = np.array([self._parse_number(name, index, value) for index, value in enumerate(column)])
        return np.where(np.isfinite(numbers), numbers, math.nan)[self.feature_indices]

    def parse_flags(self, name: str) -> Bool[np.ndarray, " n"]:
        """Returns the boolean field `name`, with False where it is null or missing."""
        return self.parse_numbers(name) > 0

    def _parse_number(self, name: str, index: int, value: object) -> float:
        text = "" if value is None else str(value).strip().lower()
        try:
            return _BOOLEAN_TEXTS[text] if text in _BOOLEAN_TEXTS else parse_float(text)
        except ValueError:
            raise InputError(f"{self.path}: feature {index + 1}: {name} is {str(value)[:40]!r}, not a number") from None


@dataclasses.dataclass(frozen=True, eq=False)
class VehicleLayer:
    """The vehicles of one layer."""

    ground_boxes: Float[np.ndarray, "n 5"]
    """(lon, lat, bearing, length_m, width_m); see `Georeference.places`."""
    class_names: list[str]
    """One per vehicle, or "" if it has no class."""
    has_box: Bool[np.ndarray, " n"]
    """False for a point with no `bearing`, `length_m` and `width_m`, which gets a typical size. Outputs store
    it as `box_known`."""
    has_axial_bearings: bool
    """Whether the `bearing` values with no `score` all lie in a half circle, and so do not count as fronts."""
    front_known: Bool[np.ndarray, " n"]
    """Whether a user set the front: by the field `front_known`, by reversing a detection, or with no `score`."""
    fields: FieldTable
    skipped_features: Int[np.ndarray, " _"]
    """The indices of the features that have no geometry."""

    def __len__(self) -> int:
        return len(self.ground_boxes)


def _convert_to_local_metres(
    points: Float[np.ndarray, "points 2"], origins: Float[np.ndarray, "points 2"]
) -> Float[np.ndarray, "points 2"]:
    """Returns the metres east and south from `origins` to `points`, which are axes like an image's."""
    degrees = points - origins
    degrees[:, 0] = wrap_longitudes(degrees[:, 0])
    return np.asarray(degrees * compute_metres_per_degree(origins[:, 1]) * [1, -1])


def _fit_boxes(shapes: Shapes, features: Features) -> tuple[Float[np.ndarray, "n 5"], Bool[np.ndarray, " n"]]:
    """Returns the ground box of each of `shapes`, and whether it faces the end of a rectangle with the first vertex."""
    points, shape_indices = shapely.get_coordinates(shapes, return_index=True)
    points = features.convert_points(points, LONLAT)
    point_counts = np.bincount(shape_indices, minlength=len(shapes))
    starts = np.cumsum(point_counts) - point_counts
    origins = points[starts]
    metres = _convert_to_local_metres(points, origins[shape_indices])
    boxes = np.zeros((len(shapes), 5))

    is_quad = point_counts == 5
    quads = metres[starts[is_quad, None] + np.arange(4)]
    # Saving in another format may reverse a ring. Its first vertex, here the origin, stays at the front.
    starts_with_side = np.hypot(*quads[:, 1].T) > _MIN_AXIS_RATIO * np.hypot(*quads[:, 3].T)
    quads[starts_with_side] = quads[starts_with_side][:, [0, 3, 2, 1]]
    boxes[is_quad] = convert_outlines_to_boxes(quads.reshape(-1, 2), [4] * len(quads))
    is_ordered = np.zeros(len(shapes), bool)
    is_ordered[is_quad] = (boxes[is_quad] == boxes_from_corners(quads)).all(axis=1)
    is_outline = point_counts > 1
    is_outline &= ~is_quad
    boxes[is_outline] = convert_outlines_to_boxes(metres[is_outline[shape_indices]], point_counts[is_outline].tolist())

    is_ordered &= boxes[:, 2] * _MIN_AXIS_RATIO > boxes[:, 3]
    boxes[~is_ordered] = normalize_to_long_edge(boxes[~is_ordered])
    centres = origins + boxes[:, :2] * [1, -1] / compute_metres_per_degree(origins[:, 1])
    bearings = (np.degrees(boxes[:, 4]) + 90) % 360
    return np.column_stack([wrap_longitudes(centres[:, 0]), centres[:, 1], bearings, boxes[:, 2:4]]), is_ordered


def _split_features(features: Features) -> tuple[Shapes, Int[np.ndarray, " n"]]:
    """Returns a geometry for each vehicle, and the index of its feature.

    The parts of a multipolygon are separate vehicles, unless they are one car that a branch or a pole divides.
    """
    shapes = features.shapes
    is_multipart = shapely.get_type_id(shapes) >= shapely.GeometryType.MULTIPOINT
    is_divided = (shapely.get_num_geometries(shapes) > 1) & (shapely.get_dimensions(shapes) == 2)
    is_multipart[is_divided] = (_fit_boxes(shapes[is_divided], features)[0][:, 3:] > _MAX_CAR_SIZE).any(axis=1)
    parts, owners = shapely.get_parts(shapes[is_multipart], return_index=True)
    indices = np.concatenate([np.flatnonzero(~is_multipart), np.flatnonzero(is_multipart)[owners]])
    parts = np.concatenate([shapes[~is_multipart], parts])
    rows = np.flatnonzero(shapely.get_num_coordinates(parts))
    rows = rows[np.argsort(indices[rows], kind="stable")]
    return parts[rows], indices[rows]


def _compute_bearing_error(a: Float[np.ndarray, " n"], b: Float[np.ndarray, " n"] | float) -> Float[np.ndarray, " n"]:
    return np.asarray(np.degrees(compute_heading_error(np.radians(a), np.radians(b))))


def _find_edited_bearings(bearings: Float[np.ndarray, " n"], fields: FieldTable) -> Bool[np.ndarray, " n"]:
    """Returns where `bearings` contradict the field `angle`, which is the same heading in the image's frame."""
    rotations = bearings - fields.parse_numbers("angle")
    images = np.unique(fields.get_strings("image"), return_inverse=True)[1]
    directions = np.nan_to_num(np.exp(1j * np.radians(rotations)))
    # The constant term is a north-up image, which decides if the image has too few vehicles.
    image_rotations = np.arctan2(np.bincount(images, directions.imag) + 1.5, np.bincount(images, directions.real))
    return _compute_bearing_error(rotations, np.degrees(image_rotations)[images]) > 90


def _resolve_fronts(
    ring_bearings: Float[np.ndarray, " n"], is_ordered: Bool[np.ndarray, " n"], fields: FieldTable
) -> tuple[Float[np.ndarray, " n"], Bool[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """Returns the bearing of each vehicle, whether it has a front, and whether a user reversed a detection.

    A detection's first edge is its front, and stays so when a GIS rotates it. For any other polygon, and where the
    field `bearing` was edited, that field selects the nearer end of the box.
    """
    bearings = fields.parse_numbers("bearing")
    errors = _compute_bearing_error(ring_bearings, bearings)
    is_detection = ~np.isnan(fields.parse_numbers("front_score") + bearings)
    is_aligned = errors[is_detection] < 45
    # Some geoprocessing tools restart every ring at another vertex.
    keeps_ring_order = len(is_aligned) < _MIN_RING_ORDER_SAMPLES or is_aligned.mean() > 0.5
    is_opposite = is_detection & (errors > 90)
    is_edited = is_opposite & _find_edited_bearings(bearings, fields) if is_opposite.any() else is_opposite
    follows_ring = is_detection & is_ordered & keeps_ring_order & ~is_edited
    resolved = np.where(~follows_ring & (errors > 90), (ring_bearings + 180) % 360, ring_bearings)
    return resolved, follows_ring | (np.abs(errors - 90) > 45), is_edited | (follows_ring & (errors > 135))


def _fill_point_boxes(
    ground_boxes: Float[np.ndarray, "n 5"], is_point: Bool[np.ndarray, " n"], fields: FieldTable
) -> Bool[np.ndarray, " n"]:
    """Sets the bearing and size of the points in `ground_boxes`, and returns `VehicleLayer.has_box`."""
    if not is_point.any():
        return ~is_point
    stated = np.column_stack([fields.parse_numbers(name) for name in ("bearing", "length_m", "width_m")])
    is_stated = np.column_stack([~np.isnan(stated[:, 0]), stated[:, 1:] > 0])
    ground_boxes[is_point, 2:] = np.where(is_stated, stated, [0, *_DEFAULT_SIZE])[is_point]
    return np.asarray(~is_point | is_stated.all(axis=1))


def _read_csv_points(path: Path) -> Features:
    table = read_table(path, ["lon", "lat"])
    longitudes = table.parse_numbers("lon")
    latitudes = table.parse_numbers("lat")
    table.raise_on_rows(np.abs(latitudes) > 90, "lat must be from -90 to 90")
    table.raise_on_rows(np.abs(longitudes) > 360, "lon must be from -360 to 360")
    columns = {name: [text or None for text in table.get_strings(name, "")] for name in table.columns if name}
    return Features(path, shapely.points(longitudes, latitudes), LONLAT, columns)


def _restore_fields(features: Features) -> dict[str, list[Any]]:
    """Returns the attributes of `features` without what their file format added or truncated."""
    columns = features.attributes
    generated = _KML_FIELDS if features.path.suffix.lower() in (".kml", ".kmz") else ("fid",)
    full_names = {name[:_SHAPEFILE_FIELD_LENGTH]: name for name in _LONG_FIELD_NAMES if name not in columns}
    return {full_names.get(name.lower(), name): values for name, values in columns.items() if name not in generated}


def read_vehicle_layer(path: Path) -> VehicleLayer:
    """Reads the polygons or points at `path`, which may end in `.gpkg:LAYER`, or a CSV table with `lon` and `lat`."""
    is_table = path.suffix.lower() in _TABLE_SUFFIXES
    features = _read_csv_points(path) if is_table else read_features(path, default_layer=_LAYER_NAME)
    shapes, feature_indices = _split_features(features)
    if len(features.shapes) and not len(shapes):
        raise InputError(f"{path}: no feature has a readable geometry; coordinates must be finite numbers")
    dimensions = shapely.get_dimensions(shapes)
    if (dimensions == 1).any():
        raise InputError(f"{path}: feature {feature_indices[dimensions == 1][0] + 1} is a line, not a polygon or point")
    fields = FieldTable(path, _restore_fields(features), feature_indices)
    ground_boxes, is_ordered = _fit_boxes(shapes, features)
    has_box = _fill_point_boxes(ground_boxes, dimensions == 0, fields)
    ground_boxes[:, 2], has_front, is_reversed = _resolve_fronts(ground_boxes[:, 2] % 360, is_ordered, fields)
    is_drawn = np.isnan(fields.parse_numbers("score")) & has_front
    has_axial_bearings = is_within_half_circle(np.radians(fields.parse_numbers("bearing")[is_drawn]))
    stated = fields.parse_numbers("front_known")
    front_known = is_reversed | (
        has_front & np.where(np.isnan(stated), is_drawn & (not has_axial_bearings), stated > 0)
    )
    return VehicleLayer(
        ground_boxes=ground_boxes,
        class_names=["" if name == UNCLASSIFIED else name for name in fields.get_strings(*CLASS_FIELDS)],
        has_box=has_box & (fields.parse_numbers("box_known") != 0),
        has_axial_bearings=has_axial_bearings,
        front_known=front_known,
        fields=fields,
        skipped_features=np.flatnonzero(shapely.is_missing(features.shapes)),
    )


def convert_to_pixel_boxes(
    ground_boxes: Float[np.ndarray, "n 5"], georeference: Georeference
) -> Float[np.ndarray, "n 5"]:
    """Converts `ground_boxes` to the pixels of `georeference`. It is the inverse of `Georeference.places`."""
    centres = ground_boxes[:, :2]
    lonlat = centres[:, None] + _UNIT_OFFSETS / compute_metres_per_degree(centres[:, 1])[:, None]
    pixels = georeference.to_pixels(lonlat, LONLAT)
    matrices = np.concatenate([pixels[:, 1:] - pixels[:, :1], pixels[:, :1]], axis=1).T
    east_north = np.column_stack([np.zeros_like(centres), ground_boxes[:, 3:], np.radians(90 - ground_boxes[:, 2])])
    return np.asarray(transform_boxes(east_north, matrices))
