"""Distinguishes the rasters of one mosaic from rasters of the same ground, such as two dates."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from ossd_jax.errors import InputError, NetworkError
from ossd_jax.imaging.windows import MaskedImage, choose_downsample_factor, get_full_window
from ossd_jax.inference.scanning.coverage import find_uniform_regions
from ossd_jax.inference.scanning.mosaic import RasterCache, compute_mask_bounds, warp_neighbour
from ossd_jax.inference.scanning.raster_info import RasterInfo

if TYPE_CHECKING:
    from jaxtyping import Bool, UInt8
    from shapely import Geometry

_MAX_PAIR_FRACTION = 0.5
"""The fraction of a raster's data that one other acquisition may cover as a margin."""
_MAX_TOTAL_FRACTION = 0.8
"""The same for all other acquisitions together, which detects two dates on different raster grids."""
_MIN_COMPARED_FRACTION = 0.1
"""Pixels are compared only where the extents share this fraction of the smaller one."""
_SAME_EXTENT_IOU = 0.99
_THUMBNAIL_SIZE = 512
_MIN_FILL_PIXELS = 24
_BLUR_SIZE = 9
_MAX_MEAN_DIFFERENCE = 3.0
_MAX_LOCAL_DIFFERENCE = 32


def _get_data_mask(image: MaskedImage) -> Bool[np.ndarray, "height width"]:
    valid = np.ones(image.rgb.shape[:2], bool) if image.valid is None else image.valid
    uniform = find_uniform_regions(image, _MIN_FILL_PIXELS)
    if uniform is None:
        return valid
    # Only black and white: in a thumbnail, averaging can make even ground uniform.
    is_extreme = (image.rgb.max(axis=-1) == 0) | (image.rgb.min(axis=-1) == 255)
    return np.asarray(valid & ~(uniform & is_extreme))


def _matches_after_tone_mapping(
    source: UInt8[np.ndarray, "height width 3"],
    target: UInt8[np.ndarray, "height width 3"],
    mask: Bool[np.ndarray, "height width"],
) -> bool:
    """Returns whether one tone curve maps `source` to `target` inside `mask`, apart from fine detail."""
    levels = source[mask].ravel()
    level_counts = np.bincount(levels, minlength=256)
    tone_curve = np.bincount(levels, target[mask].ravel(), minlength=256) / np.maximum(level_counts, 1)
    residual = (target - tone_curve.astype(np.float32)[source]) * mask[..., None]
    differences = np.abs(cv2.blur(residual, (_BLUR_SIZE, _BLUR_SIZE)))[mask]
    return bool(differences.mean() <= _MAX_MEAN_DIFFERENCE and differences.max() <= _MAX_LOCAL_DIFFERENCE)


def _is_same_imagery(
    first: UInt8[np.ndarray, "height width 3"],
    second: UInt8[np.ndarray, "height width 3"],
    shared: Bool[np.ndarray, "height width"],
) -> bool:
    """Returns whether two images are equal inside `shared`, apart from tone curve, compression and resampling."""
    # Downsampling mixes nodata into the pixels at its edge.
    interior = cv2.erode(shared.astype(np.uint8), np.ones((5, 5), np.uint8)) > 0
    if cv2.norm(first, second, cv2.NORM_INF, interior.view(np.uint8)) == 0:
        return True
    # A tone curve can erase vehicles but cannot create them, so both directions are needed.
    return _matches_after_tone_mapping(first, second, interior) and _matches_after_tone_mapping(second, first, interior)


def _find_conflict(
    cache: RasterCache, raster: RasterInfo, others: dict[RasterInfo, bool], matching_pairs: set[frozenset[RasterInfo]]
) -> RasterInfo | None:
    """Returns a raster that repeats the ground of `raster` with different imagery.

    `others` maps each overlapping raster to whether it has the same extent. Pairs that turn out to be one acquisition
    are added to `matching_pairs`, and are not compared again.
    """
    others = {other: value for other, value in others.items() if frozenset((raster, other)) not in matching_pairs}
    if not others:
        return None
    downsample_factor = choose_downsample_factor(
        max(raster.width, raster.height) / _THUMBNAIL_SIZE, raster.width, raster.height
    )
    window = get_full_window(raster.width, raster.height, downsample_factor)
    thumbnail = cache.read(raster, window, downsample_factor)
    data = _get_data_mask(thumbnail)
    repeated = np.zeros_like(data)
    for other, has_same_extent in others.items():
        warped = warp_neighbour(cache, raster, other, window, downsample_factor)
        shared = data & _get_data_mask(warped)
        if not shared.any():
            continue
        region = compute_mask_bounds(shared).to_slices()
        if has_same_extent:
            # Two dates of a static scene can be very similar, so only an exact copy is the same acquisition.
            is_same_acquisition = np.array_equal(thumbnail.rgb[shared], warped.rgb[shared])
        else:
            is_same_acquisition = _is_same_imagery(thumbnail.rgb[region], warped.rgb[region], shared[region])
        if not is_same_acquisition:
            repeated |= shared
            if shared.sum() > _MAX_PAIR_FRACTION * data.sum() or repeated.sum() > _MAX_TOTAL_FRACTION * data.sum():
                return other
        elif shared.mean() > _MIN_COMPARED_FRACTION:
            # A much smaller raster is compared again, at its own resolution.
            matching_pairs.add(frozenset((raster, other)))
    return None


def check_distinct_ground(rasters: Sequence[RasterInfo], *, area: Geometry | None = None) -> None:
    """Raises `InputError` if `rasters` cannot be merged because some are different acquisitions of the same ground.

    Margins may overlap, and chips cut from one image may overlap by any amount. Rasters outside `area`, which is in
    normalized longitude and latitude, are ignored.
    """
    rasters = [raster for raster in rasters if raster.georeference]
    if len(rasters) < 2:
        return
    import shapely

    footprints = np.array([raster.compute_footprint() for raster in rasters])
    tree = shapely.STRtree(footprints)
    areas = shapely.area(footprints)
    candidates = range(len(rasters)) if area is None else np.sort(tree.query(area, "intersects"))
    matching_pairs: set[frozenset[RasterInfo]] = set()
    with contextlib.closing(RasterCache()) as cache:
        for index in candidates:
            nearby = np.setdiff1d(tree.query(footprints[index], "intersects"), index)
            shared = shapely.area(shapely.intersection(footprints[index], footprints[nearby]))
            is_compared = shared > _MIN_COMPARED_FRACTION * np.minimum(areas[index], areas[nearby])
            if not is_compared.any():
                continue
            has_same_extent = shared > _SAME_EXTENT_IOU * (areas[index] + areas[nearby] - shared)
            others = {rasters[nearby[row]]: bool(has_same_extent[row]) for row in np.flatnonzero(is_compared)}
            cache.close(keep=[rasters[index], *others])
            try:
                conflict = _find_conflict(cache, rasters[index], others, matching_pairs)
            except NetworkError:
                raise
            except InputError:
                continue  # The scan reports a corrupt raster.
            if conflict:
                raise InputError(
                    f"{rasters[index].entry.path} and {conflict.entry.path} cover the same ground, so one count would "
                    "mix them; pass --nomerge for each raster's own vehicles and zone counts, or run each date "
                    "separately"
                )
