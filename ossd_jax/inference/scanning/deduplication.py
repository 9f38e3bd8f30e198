"""Deduplicates detections where the rasters of a mosaic overlap or meet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.formats.georeference import LONLAT, compute_ground_corners, compute_metres_per_degree
from ossd_jax.formats.photo_georeference import PhotoGeoreference
from ossd_jax.geometry.boxes import boxes_from_corners
from ossd_jax.geometry.nms import compute_nms_mask_numpy
from ossd_jax.inference.scanning.raster_info import RasterInfo, find_connected_components, find_neighbours
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Bool, Float
    from shapely import Geometry

_SEAM_METRES = 2.0
"""Two rasters may put one vehicle on different sides of a seam. Within this distance of it, NMS decides."""
_SEAM_OFFSETS = _SEAM_METRES * np.array([[0, 0], [-1, -1], [-1, 1], [1, -1], [1, 1]])


def _find_covered_centres(centres: Float[np.ndarray, "n 2"], areas: Sequence[Geometry]) -> Bool[np.ndarray, " n"]:
    """Returns which `centres`, in longitude and latitude, lie inside `areas` and away from their seams."""
    import shapely

    from ossd_jax.geometry.geographic import wrap_longitudes

    probes = centres[:, None] + _SEAM_OFFSETS / compute_metres_per_degree(centres[:, 1])[:, None]
    longitudes, latitudes = wrap_longitudes(probes[..., 0]), probes[..., 1]
    is_inside = np.zeros(probes.shape[:2], bool)
    for area in areas:
        shapely.prepare(area)
        is_inside |= shapely.intersects_xy(area, longitudes, latitudes)
    return np.asarray(is_inside.all(axis=1))


def _deduplicate_photos(
    detections: Mapping[RasterInfo, Detections], photos: Mapping[RasterInfo, PhotoGeoreference], areas: list[Geometry]
) -> dict[RasterInfo, Detections]:
    """Returns the vehicles of `photos` once each, without those inside `areas`, which other rasters cover."""
    if len(photos) > 1:
        from ossd_jax.inference.scanning.photos.merging import merge_photo_detections

        detections = merge_photo_detections(detections, photos)
    result = {raster: detections[raster] for raster in photos}
    if photos and areas:
        import shapely

        from ossd_jax.geometry.geographic import wrap_longitudes

        covered = shapely.union_all(areas)
        shapely.prepare(covered)
        for raster, georeference in photos.items():
            longitudes, latitudes = georeference.to_crs(result[raster].boxes[:, :2], LONLAT).T
            result[raster] = result[raster][~shapely.intersects_xy(covered, wrap_longitudes(longitudes), latitudes)]
    return result


def deduplicate_detections(
    detections: Mapping[RasterInfo, Detections], searched_areas: Mapping[RasterInfo, Geometry], *, iou_threshold: float
) -> dict[RasterInfo, Detections]:
    """Returns `detections` with each vehicle in one raster only. The rasters may differ in CRS and resolution.

    Ground that several rasters share is counted in the finest of them, or in the first of equally fine ones, so
    vehicles that moved between two exposures are not added up. Drone photos count where no orthophoto does; see
    `photos.merging`.

    Args:
        detections: Each raster's vehicles, in its own pixels.
        searched_areas: Each georeferenced raster's searched ground, in normalized longitude and latitude.
        iou_threshold: The NMS threshold for vehicles on a seam.
    """
    photos = {
        raster: raster.georeference for raster in detections if isinstance(raster.georeference, PhotoGeoreference)
    }
    georeferences = {
        raster: raster.georeference for raster in detections if raster.georeference and raster not in photos
    }
    orthophoto_areas = [searched_areas[raster] for raster in georeferences] if photos else []
    result = {**detections, **_deduplicate_photos(detections, photos, orthophoto_areas)}
    # The gsd is rounded because a projection's scale varies slightly between rasters.
    ranks = {raster: (round(georeferences[raster].gsd, 3), index) for index, raster in enumerate(georeferences)}
    neighbours = find_neighbours(list(georeferences))
    for group in find_connected_components(list(neighbours), neighbours):
        if len(group) == 1:
            continue
        positions = []
        for raster in group:
            raster_positions = georeferences[raster].places(detections[raster].boxes)
            preferred_areas = [searched_areas[other] for other in neighbours[raster] if ranks[other] < ranks[raster]]
            is_kept = ~_find_covered_centres(raster_positions[:, :2], preferred_areas)
            result[raster] = detections[raster][is_kept]
            positions.append(raster_positions[is_kept])
        frame = georeferences[group[0]]
        corners = frame.to_pixels(compute_ground_corners(np.concatenate(positions)), LONLAT) * frame.pixel_size
        scores = np.concatenate([result[raster].scores for raster in group])
        is_kept = compute_nms_mask_numpy(boxes_from_corners(corners), scores, iou_threshold)
        offsets = np.cumsum([len(result[raster]) for raster in group])[:-1]
        result |= {raster: result[raster][rows] for raster, rows in zip(group, np.split(is_kept, offsets), strict=True)}
    return result
