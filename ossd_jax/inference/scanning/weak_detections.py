"""Restores the low-scoring detections that a layer lacks, where a comparison needs them.

A layer holds nothing below its threshold. A vehicle that scores just above it on one date and just below it on the
other would count as changed, so the other date's rasters are searched again if there are such vehicles.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.analysis.changes import list_changes
from ossd_jax.analysis.counting import list_imagery_paths
from ossd_jax.analysis.zones import merge_searched_areas
from ossd_jax.formats.detections.layer_results import select_vehicles
from ossd_jax.formats.detections.results import DetectionResults, ImageResult
from ossd_jax.formats.georeference import LONLAT
from ossd_jax.geometry.geographic import extract_polygons
from ossd_jax.imaging.windows import get_full_window
from ossd_jax.records import Detections

if TYPE_CHECKING:
    import geopandas

    from ossd_jax.analysis.vehicle_results import VehicleResults

_BORDERLINE_SCORE_MARGIN = 0.3


def count_borderline_vehicles(comparison: DetectionResults, change: str) -> int:
    """Returns how many vehicles of `comparison` have `change` and a score near the threshold."""
    scores = np.concatenate([image.detections.scores for image in comparison.images])
    is_borderline = scores < min(comparison.min_score + _BORDERLINE_SCORE_MARGIN, 1)
    return int((is_borderline & (np.array(list_changes(comparison), object) == change)).sum())


def _get_area_argument(layer: DetectionResults) -> geopandas.GeoSeries | None:
    """Returns the searched area of `layer`, or None if its images were searched in full."""
    windows = [
        (image.searched_window, get_full_window(*image.entry.size)) for image in layer.images if image.entry.size
    ]
    if all(searched == full for searched, full in windows):
        return None
    import geopandas

    return geopandas.GeoSeries(extract_polygons(merge_searched_areas(layer.images)), crs=LONLAT)


def _append_vehicles(image: ImageResult, other: ImageResult) -> ImageResult:
    padding = [None] * len(other.detections)
    return dataclasses.replace(
        image,
        detections=Detections.concatenate([image.detections, other.detections]),
        known_ground_boxes=np.concatenate([image.ground_boxes, other.ground_boxes]),
        attributes={name: [*values, *padding] for name, values in image.attributes.items()},
    )


def add_weak_detections(layer: DetectionResults, *, detect: Callable[..., VehicleResults]) -> DetectionResults:
    """Returns `layer`, which has imagery, with the detections that score below its `min_score`.

    A higher score is not added, because that detection is in the layer already, or a user has deleted it. Scores
    depend on the tiling, so the search is repeated in full. `detect` is `detect_vehicles` with the layer's model and
    a low `min_score`.
    """
    first = layer.images[0]
    rescanned = detect(
        list_imagery_paths(layer),
        area=_get_area_argument(layer),
        bands=first.bands,
        normalize=first.normalize is not False,
        crs=first.georeference.crs if first.georeference else None,
    )
    weak_by_path = {
        image.entry.path.resolve(): select_vehicles(image, np.flatnonzero(image.detections.scores < layer.min_score))
        for image in rescanned.detection_results.images
    }
    images = [
        _append_vehicles(image, weak) if (weak := weak_by_path.get(image.entry.path.resolve())) else image
        for image in layer.images
    ]
    return dataclasses.replace(layer, images=images)
