"""Measurement of the offset between the imagery of two dates, by phase correlation."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np
import shapely

from ossd_jax.analysis.vehicle_pairs import translate_points
from ossd_jax.errors import InputError
from ossd_jax.formats.detections.results import ImageResult
from ossd_jax.formats.georeference import LONLAT
from ossd_jax.formats.rasters.images import open_image
from ossd_jax.imaging.warping import to_opencv_coordinates
from ossd_jax.imaging.windows import Window, get_full_window

if TYPE_CHECKING:
    from jaxtyping import Float

_PATCH_SIZE = 256
_PATCH_GSD = 0.3
_MIN_RESPONSE = 0.12
"""Unrelated patches give up to about 0.07."""
_EDGE_TAPER_PIXELS = 16


def _read_patch(
    image: ImageResult, centre: Float[np.ndarray, " 2"]
) -> tuple[Float[np.ndarray, "size size"], Float[np.ndarray, "size size"]]:
    """Returns a grey, north-up patch of `image` around the longitude and latitude `centre`, and its valid mask."""
    georeference = image.georeference
    assert georeference
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * _PATCH_SIZE
    lonlat = translate_points(np.tile(centre, (4, 1)), (corners - _PATCH_SIZE / 2) * [_PATCH_GSD, -_PATCH_GSD])
    factor = 2 ** max(int(math.log2(_PATCH_GSD / georeference.gsd)), 0)
    pixels = georeference.to_pixels(lonlat, LONLAT) / factor
    with contextlib.closing(open_image(image.entry.path, image.bands, normalize=image.normalize)) as raster:
        if (raster.width, raster.height) != (georeference.width, georeference.height):
            raise InputError(f"{image.entry.path}: is not the image that was searched")
        window = Window.from_points(pixels).intersect_with(get_full_window(raster.width, raster.height, factor))
        rgb, valid = raster.read(window, factor)
    source_points = to_opencv_coordinates(pixels[:3] - window[:2]).astype(np.float32)
    matrix = cv2.getAffineTransform(source_points, to_opencv_coordinates(corners[:3]).astype(np.float32))
    channels = np.dstack([rgb.mean(axis=-1), np.ones(rgb.shape[:2]) if valid is None else valid]).astype(np.float32)
    patch = cv2.warpAffine(channels, matrix, (_PATCH_SIZE, _PATCH_SIZE))
    return patch[..., 0], patch[..., 1]


def measure_image_offset(
    before: Sequence[ImageResult], after: Sequence[ImageResult], centre: Float[np.ndarray, " 2"]
) -> Float[np.ndarray, " 2"] | None:
    """Returns the metres east and north from the imagery `before` to `after`, at the longitude and latitude `centre`.

    The result is None if either date has no readable imagery there, or if the two do not correlate.
    """
    patches = []
    for images in (before, after):
        covering = (image for image in images if shapely.intersects_xy(image.searched_area, *centre))
        image = next((image for image in covering if image.has_imagery), None)
        if image is None:
            return None
        try:
            patches.append(_read_patch(image, centre))
        except InputError:
            return None
    is_valid = np.pad((patches[0][1] * patches[1][1] > 0.99)[1:-1, 1:-1], 1)
    if not is_valid.any():
        return None
    # Without the taper, the edges of the images would correlate at an offset of 0.
    taper = np.minimum(cv2.distanceTransform(is_valid.view(np.uint8), cv2.DIST_L2, 3) / _EDGE_TAPER_PIXELS, 1)
    first, second = ((grey - cv2.GaussianBlur(grey, (0, 0), 3)) * taper**2 for grey, _ in patches)
    shift, response = cv2.phaseCorrelate(first, second)
    return np.array(shift) * [_PATCH_GSD, -_PATCH_GSD] if response >= _MIN_RESPONSE else None
