"""Registers the first frame of a video to a georeferenced raster."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from affine import Affine

from ossd_jax.errors import InputError
from ossd_jax.formats.georeference import Georeference, read_georeference
from ossd_jax.formats.rasters.base import Raster
from ossd_jax.formats.rasters.images import open_image
from ossd_jax.imaging.registration import Features, Registration, TransformModel, detect_features, register_features
from ossd_jax.imaging.windows import Window, choose_downsample_factor, get_full_window
from ossd_jax.tracking.homography import create_scaling, get_frame_corners, project_points

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8

_SEARCH_GSD = 0.3
"""The raster is searched at the coarsest power-of-two reduction whose pixels are at most this many metres."""
_WINDOW_SIZE = 1280
_WINDOW_STRIDE = 1024
_MAX_WINDOW_COUNT = 400
_FEATURE_COUNT = 4000
_DECISIVE_INLIER_COUNT = 30
_MIN_HOMOGRAPHY_GAIN = 1.2
"""Perspective is fitted only if it explains this many times the matches that a similarity does."""


class GroundPlane(NamedTuple):
    """A metric plane whose axes are those of the reference raster."""

    first_frame_to_ground: Float[np.ndarray, "3 3"]
    georeference: Georeference
    """Of the plane, as a raster with pixels of one metre."""


def _detect_window_features(raster: Raster, window: Window, downsample_factor: int) -> Features:
    """Returns the features of `window`, which is in downsampled pixels, in the raster's full-resolution pixels."""
    rgb, valid = raster.read(window, downsample_factor)
    features = detect_features(rgb, mask=valid, max_size=_WINDOW_SIZE, max_count=_FEATURE_COUNT)
    points = (features.points + window[:2]) * downsample_factor
    return features._replace(points=points, pixel_size=features.pixel_size * downsample_factor)


def _search_raster(path: Path, raster: Raster, gsd: float, features: Features) -> Registration | None:
    downsample_factor = choose_downsample_factor(_SEARCH_GSD / gsd, raster.width, raster.height)
    extent = get_full_window(raster.width, raster.height, downsample_factor)
    lefts, tops = (range(0, max(stop - _WINDOW_SIZE + _WINDOW_STRIDE, 1), _WINDOW_STRIDE) for stop in extent[2:])
    if len(lefts) * len(tops) > _MAX_WINDOW_COUNT:
        limit = _MAX_WINDOW_COUNT * (_WINDOW_STRIDE * downsample_factor * gsd / 1000) ** 2
        raise InputError(f"{path}: is above the limit of {limit:.0f} km2 for a reference; crop it to the site")
    windows = [
        Window(left, top, left + _WINDOW_SIZE, top + _WINDOW_SIZE).intersect_with(extent)
        for left, top in itertools.product(lefts, tops)
    ]
    # The site is most likely at the centre.
    windows.sort(
        key=lambda window: np.hypot(
            window.left + window.right - extent.right, window.top + window.bottom - extent.bottom
        )
    )
    best = None
    for window in windows:
        registration = register_features(features, _detect_window_features(raster, window, downsample_factor))
        if registration and (best is None or len(registration.source_points) > len(best.source_points)):
            best = registration
        if best and len(best.source_points) >= _DECISIVE_INLIER_COUNT:
            break
    return best


def _refine_registration(
    raster: Raster, features: Features, coarse: Registration, frame_size: tuple[int, int]
) -> Registration:
    """Registers again on the frame's whole footprint, which the search window may have cut."""
    footprint = project_points(get_frame_corners(frame_size), coarse.matrix)
    downsample_factor = choose_downsample_factor(
        np.ptp(footprint, axis=0).max() / _WINDOW_SIZE, raster.width, raster.height
    )
    extent = get_full_window(raster.width, raster.height, downsample_factor)
    window = Window.from_points(footprint / downsample_factor).intersect_with(extent)
    target = _detect_window_features(raster, window, downsample_factor)
    models: tuple[TransformModel, ...] = ("similarity", "homography")
    similarity, homography = (register_features(features, target, model=model, max_error=2) for model in models)
    best = similarity or coarse
    if homography and len(homography.source_points) > _MIN_HOMOGRAPHY_GAIN * len(best.source_points):
        return homography
    return best


def register_to_reference(frame: UInt8[np.ndarray, "height width 3"], path: Path) -> GroundPlane:
    """Returns the ground plane of `frame`, the first of a video, from the georeferenced raster at `path`."""
    frame_size = (frame.shape[1], frame.shape[0])
    with contextlib.closing(open_image(path)) as raster:
        reference = read_georeference(path)
        if reference is None:
            raise InputError(f"{path}: has no georeference, so it cannot be the reference")
        features = detect_features(frame, max_size=_WINDOW_SIZE, max_count=_FEATURE_COUNT)
        coarse = _search_raster(path, raster, reference.gsd, features)
        if coarse is None:
            raise InputError(f"{path}: does not match the video's first frame; the reference must show the same site")
        to_reference = _refine_registration(raster, features, coarse, frame_size).matrix

    origin_x, origin_y = project_points(np.zeros(2), to_reference).tolist()
    local_transform = reference.transform @ Affine.translation(origin_x, origin_y)
    size_x, size_y = Georeference(reference.crs, local_transform, 1, 1).pixel_size
    to_ground = create_scaling(np.array([size_x, size_y])) @ [[1, 0, -origin_x], [0, 1, -origin_y], [0, 0, 1]]
    georeference = Georeference(reference.crs, local_transform @ Affine.scale(1 / size_x, 1 / size_y), 1, 1)
    return GroundPlane(to_ground @ to_reference, georeference)
