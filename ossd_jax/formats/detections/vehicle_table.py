"""The columns and polygons of the vehicle layer, which every format shares."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ossd_jax.formats.detections.results import DetectionResults, create_unique_name
from ossd_jax.formats.georeference import LONLAT, compute_ground_corners, parse_crs, reproject_points
from ossd_jax.formats.labels.native_csv import BOX_COLUMNS
from ossd_jax.geometry.boxes import wrap_angle
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Float
    from rasterio.crs import CRS

COLUMNS = ("image", *BOX_COLUMNS, "score", "class", "front_score")
GROUND_COLUMNS = ("lon", "lat", "bearing", "length_m", "width_m")
_GROUND_DECIMALS = (8, 8, 2, 3, 3)


def _convert_to_list(values: Float[np.ndarray, " n"]) -> list[Any]:
    is_null = np.isnan(values)
    return list(np.where(is_null, None, values) if is_null.any() else values.tolist())  # type: ignore[call-overload]


def build_detection_columns(
    detections: Detections, class_names: Sequence[str], ground_boxes: Float[np.ndarray, "n 5"] | None = None
) -> dict[str, list]:
    """Returns the rounded columns that every format writes, except `image`. NaN becomes None.

    Args:
        detections: The rows.
        class_names: The name of each class index.
        ground_boxes: The result of `Georeference.places`, which adds `GROUND_COLUMNS`.
    """
    boxes = np.asarray(detections.boxes, float)
    boxes = np.column_stack([boxes[:, :4], np.degrees(wrap_angle(boxes[:, 4]))])
    columns = dict(zip(BOX_COLUMNS, map(_convert_to_list, boxes.round(2).T), strict=True))
    columns["score"] = _convert_to_list(detections.scores.astype(float).round(5))
    columns["class"] = [class_names[index] for index in detections.classes.tolist()]
    columns["front_score"] = _convert_to_list(detections.front_scores.astype(float).round(4))
    if ground_boxes is not None:
        rounded = {
            name: values.round(decimals)
            for name, values, decimals in zip(GROUND_COLUMNS, ground_boxes.T, _GROUND_DECIMALS, strict=True)
        }
        rounded["bearing"] %= 360  # Rounding can give 360.
        columns |= {name: _convert_to_list(values) for name, values in rounded.items()}
    return columns


def format_attribute(value: object) -> str:
    """Returns a zone's attribute `value` as text: JSON, unless it is a string already."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def concatenate_ground_boxes(results: DetectionResults) -> Float[np.ndarray, "n 5"]:
    """Returns the `ground_boxes` of all images of `results`, with NaN for an image that has no georeference."""
    parts = [
        image.ground_boxes if image.has_ground_boxes else np.full((len(image.detections), 5), np.nan)
        for image in results.images
    ]
    return np.concatenate(parts)


def build_vehicle_columns(results: DetectionResults) -> dict[str, list[Any]]:
    """Returns the detection table of `results`, followed by the images' `attributes`. None is a null value."""
    images = results.images
    detections = Detections.concatenate([image.detections for image in images])
    ground_boxes = concatenate_ground_boxes(results) if any(image.has_ground_boxes for image in images) else None
    columns: dict[str, list[Any]] = {
        "image": [image.entry.name for image in images for _ in range(len(image.detections))]
    }
    columns |= build_detection_columns(detections, results.class_names, ground_boxes)
    for name in dict.fromkeys(name for image in images for name in image.attributes):
        parts = (image.attributes.get(name, [None] * len(image.detections)) for image in images)
        columns[create_unique_name(name, columns)] = [value for part in parts for value in part]
    return columns


def get_layer_crs(results: DetectionResults) -> CRS:
    """Returns the CRS of the first georeferenced image of `results`, or else longitude and latitude."""
    return next((image.georeference.crs for image in results.images if image.georeference), None) or parse_crs(LONLAT)


def compute_vehicle_corners(results: DetectionResults, crs: CRS | str) -> Float[np.ndarray, "n 4 2"]:
    """Returns the corners in `crs` of the vehicles of the georeferenced `results`. The first edge is the front."""
    return reproject_points(compute_ground_corners(concatenate_ground_boxes(results)), LONLAT, crs)
