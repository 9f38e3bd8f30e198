"""Adds zones to detection results: a count for each zone, and the name of its zone for each vehicle."""

import dataclasses

import numpy as np
import shapely

from ossd_jax.analysis.zones import count_images_by_zone
from ossd_jax.formats.detections.results import DetectionResults
from ossd_jax.formats.detections.vehicle_table import concatenate_ground_boxes
from ossd_jax.formats.detections.zone_counts import get_zone_names
from ossd_jax.formats.vector_layers import Polygons
from ossd_jax.geometry.geographic import normalize_polygons, wrap_longitudes

ZONE_FIELD = "zone"
_NAME_SEPARATOR = "; "


def add_zone_names(results: DetectionResults, zones: Polygons) -> DetectionResults:
    """Returns `results` with the vehicle attribute `zone`: the names of the `zones` that contain a vehicle's centre.

    `zones` is in longitude and latitude. Where zones overlap, their names are joined in row order.
    """
    zone_names = get_zone_names(zones)
    longitudes, latitudes = concatenate_ground_boxes(results)[:, :2].T
    centres = shapely.points(wrap_longitudes(longitudes), latitudes)
    pairs = shapely.STRtree(centres).query(normalize_polygons(zones.shapes), "intersects")
    names: list[str | None] = [None] * len(centres)
    for zone_index, vehicle_index in zip(*pairs.tolist(), strict=True):
        previous = names[vehicle_index]
        names[vehicle_index] = (previous + _NAME_SEPARATOR if previous else "") + zone_names[zone_index]
    ends = np.cumsum([len(image.detections) for image in results.images])
    images = [
        image.replace_attributes({**image.attributes, ZONE_FIELD: names[end - len(image.detections) : end]})
        for image, end in zip(results.images, ends, strict=True)
    ]
    return dataclasses.replace(results, images=images)


def add_zones(results: DetectionResults, zones: Polygons) -> DetectionResults:
    """Applies `add_zone_names`, and sets `results.zones` to `zones` with their vehicle counts."""
    results = add_zone_names(results, zones)
    counts = count_images_by_zone(zones, results.images, results.class_names, is_mosaic=results.is_mosaic)
    return dataclasses.replace(results, zones=counts)
