"""Change between two dates: which vehicles arrived, departed or stayed, on the ground that both searched."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import shapely
from affine import Affine

from ossd_jax.analysis.image_offsets import measure_image_offset
from ossd_jax.analysis.offset_field import DEFAULT_MAX_OFFSET, UNKNOWN_OFFSET, OffsetField, estimate_offset_field
from ossd_jax.analysis.vehicle_pairs import Vehicles, match_vehicles, translate_points
from ossd_jax.analysis.zone_assignment import add_zone_names
from ossd_jax.analysis.zones import CHANGES, Survey, count_changes_by_zone, merge_searched_areas
from ossd_jax.errors import InputError
from ossd_jax.formats.class_names import index_class_names
from ossd_jax.formats.detections.layer_results import BOX_KNOWN_FIELD, select_vehicles
from ossd_jax.formats.detections.results import DetectionResults, ImageResult
from ossd_jax.formats.detections.vehicle_table import concatenate_ground_boxes
from ossd_jax.formats.georeference import LONLAT
from ossd_jax.formats.labels.common.polygons import MIN_VISIBLE_FRACTION
from ossd_jax.formats.vector_layers import Polygons, pause_garbage_collection
from ossd_jax.geometry.geographic import extract_polygons, normalize_polygons, wrap_longitudes
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

CHANGE_FIELD = "change"

_SCORE_ROUNDING = 1e-5
_MAX_SITE_GAP_METRES = 1000.0


class Comparison(NamedTuple):
    """The result of `compare_results`."""

    results: DetectionResults
    """Each vehicle once, at the earlier date's coordinates, with the attribute `change`. The images of the earlier
    date hold those that departed or stayed, and the images of the later date those that arrived."""
    common_area: shapely.Geometry
    """The ground that both dates searched."""
    offset: tuple[float, float] | None
    """The median metres east and north by which the later date was displaced, or None if that is unknown."""


def select_threshold(before: DetectionResults, after: DetectionResults, *, min_score: float | None) -> float:
    """Returns `min_score`, by default the models' threshold, raised to the lowest score that both dates report."""
    if min_score is None:
        min_score = max(before.score_threshold or 0, after.score_threshold or 0)
    return max(min_score, before.min_score, after.min_score)


def _collect_vehicles(results: DetectionResults, detections: Detections, *, min_score: float) -> Vehicles:
    has_box = [
        np.array(image.attributes.get(BOX_KNOWN_FIELD, np.ones(len(image.detections))), bool)
        for image in results.images
    ]
    is_confident = detections.scores >= min_score - _SCORE_ROUNDING
    return Vehicles(concatenate_ground_boxes(results), is_confident, np.concatenate(has_box))


def _find_visible(vehicles: Vehicles, area: shapely.Geometry) -> Bool[np.ndarray, " n"]:
    """Returns which of `vehicles` lie so far inside `area` that a detector would find them."""
    centres = vehicles.ground_boxes[:, :2]
    bearings = np.radians(vehicles.ground_boxes[:, 2])
    forward = np.column_stack([np.sin(bearings), np.cos(bearings)]) * vehicles.ground_boxes[:, 3:4]
    right = np.column_stack([np.cos(bearings), -np.sin(bearings)]) * vehicles.ground_boxes[:, 4:5]
    shapely.prepare(area)
    is_visible = np.ones(len(vehicles), bool)
    for direction in (forward, -forward, right, -right):
        longitudes, latitudes = translate_points(centres, (MIN_VISIBLE_FRACTION - 0.5) * direction).T
        is_visible &= shapely.intersects_xy(area, wrap_longitudes(longitudes), latitudes)
    return is_visible


def _align_image(image: ImageResult, offset: Float[np.ndarray, " 2"]) -> ImageResult:
    """Returns `image` with `offset` metres subtracted from its georeference and its searched area."""
    georeference = image.georeference
    if georeference:
        centre = np.array([[georeference.width, georeference.height]]) / 2
        aligned_centre = translate_points(georeference.to_crs(centre, LONLAT), -offset)
        shift = (georeference.to_pixels(aligned_centre, LONLAT) - centre)[0].tolist()
        georeference = dataclasses.replace(georeference, transform=georeference.transform @ Affine.translation(*shift))
    area = image.searched_area
    if area is not None:
        parts = shapely.transform(extract_polygons(area), lambda points: translate_points(points, -offset))
        area = shapely.union_all(normalize_polygons(parts))
    return dataclasses.replace(image, georeference=georeference, searched_area=area)


def _list_image_slices(results: DetectionResults) -> list[slice]:
    ends = np.cumsum([len(image.detections) for image in results.images]).tolist()
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _align_images(
    results: DetectionResults, offsets: Float[np.ndarray, "n 2"], field: OffsetField
) -> list[ImageResult]:
    """Applies `_align_image` to the images of `results`, with the median of their vehicles' `offsets`."""
    default = np.array(field.median_offset or (0.0, 0.0))
    return [
        _align_image(image, np.median(offsets[rows], axis=0) if len(image.detections) else default)
        for image, rows in zip(results.images, _list_image_slices(results), strict=True)
    ]


def _label_images(
    results: DetectionResults, vehicles: Vehicles, detections: Detections, changes: Int[np.ndarray, " n"], *, date: str
) -> list[ImageResult]:
    """Returns the images of `results` with `detections`. `changes` index `CHANGES`, and -1 omits a vehicle."""
    images = []
    for image, rows in zip(results.images, _list_image_slices(results), strict=True):
        names = np.array(CHANGES, object)[changes[rows]].tolist()
        attributes = {name: values for name, values in image.attributes.items() if name not in ("zone", CHANGE_FIELD)}
        labelled = dataclasses.replace(
            image,
            detections=detections[rows],
            known_ground_boxes=vehicles.ground_boxes[rows],
            attributes={CHANGE_FIELD: names, **attributes},
            date=date,
        )
        images.append(select_vehicles(labelled, np.flatnonzero(changes[rows] >= 0)))
    return images


def _merge_detections(before: DetectionResults, after: DetectionResults) -> tuple[list[Detections], tuple[str, ...]]:
    """Returns a copy of the detections of each date, with classes that index one list of names."""
    indices, class_names = index_class_names([*before.class_names, *after.class_names], declared=before.class_names)
    merged = []
    for results, class_indices in zip((before, after), np.split(indices, [len(before.class_names)]), strict=True):
        detections = Detections.concatenate([image.detections for image in results.images])
        merged.append(dataclasses.replace(detections, classes=class_indices[detections.classes]))
    return merged, class_names


def _check_same_site(earlier: Vehicles, later: Vehicles, common_area: shapely.Geometry) -> None:
    is_disjoint = not common_area.area
    # The whole globe stands for an unknown searched area.
    if common_area.area == 360 * 180 and len(earlier) and len(later):
        starts = np.maximum(earlier.points.min(axis=0), later.points.min(axis=0))
        ends = np.minimum(earlier.points.max(axis=0), later.points.max(axis=0))
        is_disjoint = (starts - ends).max() > _MAX_SITE_GAP_METRES
    if is_disjoint:
        raise InputError("before and after have no searched ground in common")


@pause_garbage_collection()
def compare_results(
    before: DetectionResults, after: DetectionResults, *, min_score: float, max_offset: float = DEFAULT_MAX_OFFSET
) -> Comparison:
    """Aligns `after` with `before`, and marks each vehicle as arrived, departed or stayed.

    Args:
        before: The earlier results, with ground boxes.
        after: The later results.
        min_score: A vehicle needs this score on one date. A detection with any score shows that it stayed.
        max_offset: The largest offset between the dates to search for, in metres. 0 assumes that there is none.
    """
    (earlier_detections, later_detections), class_names = _merge_detections(before, after)
    earlier = _collect_vehicles(before, earlier_detections, min_score=min_score)
    later = _collect_vehicles(after, later_detections, min_score=min_score)
    probe = functools.partial(measure_image_offset, before.images, after.images)
    field = estimate_offset_field(earlier, later, max_offset=max_offset, probe=probe) if max_offset else UNKNOWN_OFFSET
    offsets = field.get_offsets(later.ground_boxes[:, :2])
    aligned = later.translate_by(-offsets)
    aligned_results = dataclasses.replace(after, images=_align_images(after, offsets, field))
    earlier_area = merge_searched_areas(before.images)
    later_area = merge_searched_areas(aligned_results.images)
    common_area = shapely.multipolygons(extract_polygons(shapely.intersection(earlier_area, later_area)))
    common_area = common_area or shapely.MultiPolygon()
    _check_same_site(earlier, aligned, common_area)

    arrived, departed, stayed = range(len(CHANGES))
    earlier_rows, later_rows = match_vehicles(earlier, aligned).T
    earlier_changes = np.where(earlier.is_confident & _find_visible(earlier, later_area), departed, -1)
    later_changes = np.where(aligned.is_confident & _find_visible(aligned, earlier_area), arrived, -1)
    earlier_changes[earlier_rows] = stayed
    later_changes[later_rows] = -1
    is_later_better = later_detections.scores[later_rows] > earlier_detections.scores[earlier_rows]
    earlier_detections.scores[earlier_rows[is_later_better]] = later_detections.scores[later_rows[is_later_better]]
    earlier_detections.classes[earlier_rows[is_later_better]] = later_detections.classes[later_rows[is_later_better]]
    images = [
        *_label_images(before, earlier, earlier_detections, earlier_changes, date="before"),
        *_label_images(aligned_results, aligned, later_detections, later_changes, date="after"),
    ]
    return Comparison(DetectionResults(images, class_names, min_score), common_area, field.median_offset)


def list_changes(results: DetectionResults) -> list[str]:
    """Returns the `change` of each vehicle in the `results` of a `Comparison`."""
    return [change for image in results.images for change in image.attributes[CHANGE_FIELD]]


@pause_garbage_collection()
def add_change_counts(comparison: Comparison, zones: Polygons) -> DetectionResults:
    """Returns the results of `comparison` with each vehicle's zone, and the counts of `zones` by date and change."""
    results = add_zone_names(comparison.results, zones)
    change_indices = np.array([CHANGES.index(change) for change in list_changes(results)], int)
    survey = Survey(concatenate_ground_boxes(results)[:, :2], change_indices, comparison.common_area)
    return dataclasses.replace(results, zones=count_changes_by_zone(zones, survey))
