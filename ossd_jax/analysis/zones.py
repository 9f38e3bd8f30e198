"""Vehicle counts and densities by polygon, such as car parks and street blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import shapely

from ossd_jax.formats.detections.results import ImageResult, create_unique_name
from ossd_jax.formats.detections.zone_counts import ZoneCounts
from ossd_jax.formats.vector_layers import Polygons, Shapes
from ossd_jax.geometry.geographic import compute_areas, normalize_polygons, subdivide_polygon, wrap_longitudes

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int, Real


_SQUARE_METRES_PER_HECTARE = 10_000
_MIN_SEARCHED_WIDTH_METRES = 0.25
"""A narrower searched part is a rounding error along a boundary that the zone shares with the imagery."""
_MAX_OVERLAP_FRACTION = 1e-3
_WHOLE_GLOBE = shapely.box(-180, -90, 180, 90)

CHANGES = ("arrived", "departed", "stayed")


class Survey(NamedTuple):
    """Vehicles, and the ground that was searched for them."""

    centres: Float[np.ndarray, "n 2"]
    """Longitude and latitude."""
    classes: Int[np.ndarray, " n"]
    searched_area: shapely.Geometry
    """In longitude and latitude, normalized by `geometry.geographic.normalize_polygons`."""


class _ZoneTotals(NamedTuple):
    counts: Int[np.ndarray, "zones classes"]
    searched_m2: Float[np.ndarray, " zones"]


def merge_searched_areas(images: Sequence[ImageResult]) -> shapely.Geometry:
    """Returns the union of the searched areas of `images`, or the whole globe if any of them is unknown."""
    return shapely.union_all([_WHOLE_GLOBE if image.searched_area is None else image.searched_area for image in images])


def create_survey(images: Sequence[ImageResult]) -> Survey:
    """Combines the vehicles and the searched areas of the georeferenced `images`."""
    return Survey(
        centres=np.concatenate([image.ground_boxes[:, :2] for image in images]),
        classes=np.concatenate([image.detections.classes for image in images]),
        searched_area=merge_searched_areas(images),
    )


def _compute_searched_areas(zones: Shapes, searched_area: shapely.Geometry) -> Float[np.ndarray, " zones"]:
    """Returns the square metres of each of `zones` inside `searched_area`."""
    # Against the whole polygon, the time would be proportional to the zone count times the vertex count.
    parts = subdivide_polygon(searched_area)
    zone_index, part_index = shapely.STRtree(parts).query(zones, "intersects")
    intersections = parts[part_index]
    shapely.prepare(zones)
    is_partial = ~shapely.contains_properly(zones[zone_index], intersections)
    intersections[is_partial] = shapely.intersection(zones[zone_index[is_partial]], intersections[is_partial])
    return np.bincount(zone_index, compute_areas(intersections), minlength=len(zones)).astype(float)


def _compute_totals(zones: Shapes, survey: Survey, class_count: int) -> _ZoneTotals:
    points = shapely.points(wrap_longitudes(survey.centres[:, 0]), survey.centres[:, 1])
    zone_index, vehicle_index = shapely.STRtree(points).query(zones, "intersects")
    cell_index = zone_index * class_count + survey.classes[vehicle_index]
    counts = np.bincount(cell_index, minlength=len(zones) * class_count).reshape(len(zones), class_count)
    return _ZoneTotals(counts, _compute_searched_areas(zones, survey.searched_area))


def _find_searched_zones(
    totals: _ZoneTotals, zone_m2: Float[np.ndarray, " zones"], survey_m2: float
) -> Bool[np.ndarray, " zones"]:
    smaller_m2 = np.minimum(zone_m2, survey_m2)
    sliver_m2 = np.minimum(_MIN_SEARCHED_WIDTH_METRES * np.sqrt(smaller_m2), smaller_m2 / 2)
    return np.asarray((totals.searched_m2 > sliver_m2) | totals.counts.any(axis=1))


def _mask_values(values: Real[np.ndarray, " zones"], is_defined: Bool[np.ndarray, " zones"]) -> list[Any]:
    return list(np.where(is_defined, values.astype(object), None))  # type: ignore[call-overload]


def _build_columns(
    totals: _ZoneTotals,
    zone_m2: Float[np.ndarray, " zones"],
    is_searched: Bool[np.ndarray, " zones"],
    class_names: Sequence[str],
) -> list[tuple[str, list[Any]]]:
    vehicle_counts = totals.counts.sum(axis=1)
    searched_m2 = np.where(is_searched, totals.searched_m2, 0)
    densities = vehicle_counts * _SQUARE_METRES_PER_HECTARE / np.where(searched_m2 > 0, searched_m2, 1)
    searched_fractions = np.minimum(searched_m2 / np.where(zone_m2 > 0, zone_m2, 1), 1)
    class_columns = [_mask_values(counts, is_searched) for counts in totals.counts.T]
    return [
        ("vehicles", _mask_values(vehicle_counts, is_searched)),
        *zip(class_names, class_columns, strict=True),
        ("area_m2", zone_m2.round(1).tolist()),
        ("searched_share", searched_fractions.round(3).tolist()),
        ("vehicles_per_ha", _mask_values(densities.round(2), searched_m2 > 0)),
    ]


def _add_columns(
    zones: Polygons,
    columns: Sequence[tuple[str, list[Any]]],
    *,
    searched_m2: Float[np.ndarray, " zones"],
    image_names: Sequence[str | None] | None = None,
) -> ZoneCounts:
    attributes = dict(zones.attributes)
    for name, values in columns:
        attributes[create_unique_name(name, attributes)] = values
    return ZoneCounts(zones.shapes, attributes, tuple(zones.attributes), searched_m2, image_names)


def _measure_area(geometry: shapely.Geometry) -> float:
    return float(compute_areas(np.array([geometry]))[0])


def count_vehicles_by_zone(zones: Polygons, survey: Survey, class_names: Sequence[str]) -> ZoneCounts:
    """Returns `zones`, which are in longitude and latitude, with the counts of `survey` added to their attributes.

    A vehicle belongs to every zone that contains its centre. There is one count for each of `class_names`. A density
    is over the searched part of a zone, and a zone with no searched part has counts of None.
    """
    shapes = normalize_polygons(zones.shapes)
    zone_m2 = compute_areas(shapes)
    totals = _compute_totals(shapes, survey, len(class_names))
    is_searched = _find_searched_zones(totals, zone_m2, _measure_area(survey.searched_area))
    columns = _build_columns(totals, zone_m2, is_searched, class_names)
    return _add_columns(zones, columns, searched_m2=totals.searched_m2 * is_searched)


def count_changes_by_zone(zones: Polygons, survey: Survey) -> ZoneCounts:
    """Returns `zones` with a count for each date and for each of `CHANGES`, which `survey.classes` index."""
    counts = count_vehicles_by_zone(Polygons(zones.shapes, {}), survey, CHANGES)
    arrived, departed, stayed = (counts.attributes[change] for change in CHANGES)
    columns = [
        (date, [None if count is None else count + other for count, other in zip(changed, stayed, strict=True)])
        for date, changed in (("before", departed), ("after", arrived))
    ]
    columns += [(name, counts.attributes[name]) for name in (*CHANGES, "area_m2", "searched_share")]
    return _add_columns(zones, columns, searched_m2=counts.searched_m2)


def _count_vehicles_by_zone_and_image(
    zones: Polygons, images: Sequence[ImageResult], class_names: Sequence[str]
) -> ZoneCounts:
    """Returns one row for each zone and each image that covers it, and one row for a zone that no image covers."""
    shapes = normalize_polygons(zones.shapes)
    zone_m2 = compute_areas(shapes)
    zone_tree = shapely.STRtree(shapes)
    rows: list[list[tuple[str | None, np.ndarray, float]]] = [[] for _ in shapes]
    for image in images:
        survey = create_survey([image])
        nearby = zone_tree.query(survey.searched_area)
        totals = _compute_totals(shapes[nearby], survey, len(class_names))
        for index in np.flatnonzero(_find_searched_zones(totals, zone_m2[nearby], _measure_area(survey.searched_area))):
            rows[nearby[index]].append((image.entry.name, totals.counts[index], totals.searched_m2[index]))
    unsearched_row = (None, np.zeros(len(class_names), int), 0.0)
    rows = [zone_rows or [unsearched_row] for zone_rows in rows]
    zone_index = np.repeat(np.arange(len(zones)), [len(zone_rows) for zone_rows in rows])
    names, counts, searched_m2 = zip(*(row for zone_rows in rows for row in zone_rows), strict=True)
    totals = _ZoneTotals(np.array(counts), np.array(searched_m2))
    is_searched = np.array([name is not None for name in names])
    attributes = {name: [values[index] for index in zone_index] for name, values in zones.attributes.items()}
    columns = [("image", list(names)), *_build_columns(totals, zone_m2[zone_index], is_searched, class_names)]
    return _add_columns(
        Polygons(zones.shapes[zone_index], attributes), columns, searched_m2=totals.searched_m2, image_names=names
    )


def have_overlap(images: Sequence[ImageResult]) -> bool:
    """Returns whether the searched areas of any two of `images` share more than a sliver."""
    areas = np.array([image.searched_area for image in images])
    pairs = shapely.STRtree(areas).query(areas, "intersects")
    first, second = areas[pairs[:, pairs[0] < pairs[1]]]
    smaller = np.minimum(shapely.area(first), shapely.area(second))
    return bool((shapely.area(shapely.intersection(first, second)) > _MAX_OVERLAP_FRACTION * smaller).any())


def count_images_by_zone(
    zones: Polygons, images: Sequence[ImageResult], class_names: Sequence[str], *, is_mosaic: bool
) -> ZoneCounts:
    """Applies `count_vehicles_by_zone` to the results of the georeferenced `images`.

    `is_mosaic` says that the images were deduplicated. If they were not and any two overlap, a sum would count some
    ground twice, so each zone gets one row for each image that covers it, named in the field `image`.
    """
    if not is_mosaic and have_overlap(images):
        return _count_vehicles_by_zone_and_image(zones, images, class_names)
    return count_vehicles_by_zone(zones, create_survey(images), class_names)
