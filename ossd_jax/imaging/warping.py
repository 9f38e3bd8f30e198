"""Resampling, affine warping and rotated crops of images.

This project puts integer coordinates at pixel corners, and OpenCV puts them at pixel centres. All functions here take
the project's coordinates, and `to_opencv_coordinates` converts them for any other call to OpenCV.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import cv2
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8


FILL_VALUE = 128
"""The grey level beyond the edge of an image."""

_MAX_HALVING_SCALE = 0.55


def to_opencv_coordinates(points: Float[np.ndarray, "*batch 2"]) -> Float[np.ndarray, "*batch 2"]:
    """Returns `points` with the origin moved from the corner of the first pixel to its centre."""
    return points - 0.5


def resample_image(
    image: UInt8[np.ndarray, "height width 3"], scale_factors: tuple[float, float]
) -> tuple[UInt8[np.ndarray, "new_height new_width 3"], Float[np.ndarray, "2 3"]]:
    """Resizes `image` by approximately `scale_factors` along x and y.

    Halving by area and then sampling bilinearly hardly aliases, and is much faster than one resize by area.

    Returns:
        The resized image, and the exact affine transform from it to `image`.
    """
    remaining_scale = np.array(scale_factors)
    applied_scale = np.ones(2)
    while True:
        size = np.array(image.shape[1::-1])
        should_halve = (remaining_scale <= _MAX_HALVING_SCALE) & (size > 1)
        if not should_halve.any():
            break
        step = np.where(should_halve, 0.5, 1.0)
        image = np.asarray(cv2.resize(image, None, fx=step[0], fy=step[1], interpolation=cv2.INTER_AREA))
        remaining_scale = remaining_scale / step
        applied_scale = applied_scale * step
    target_size = np.maximum(np.round(size * remaining_scale), 1).astype(int)
    if (target_size != size).any():
        image = np.asarray(cv2.resize(image, target_size.tolist(), interpolation=cv2.INTER_LINEAR))
    return image, np.column_stack([np.diag(size / target_size / applied_scale), [0, 0]])


def warp_image(
    image: UInt8[np.ndarray, "height width 3"], matrix: Float[np.ndarray, "2 3"], size: int, *, fill: int = FILL_VALUE
) -> UInt8[np.ndarray, "size size 3"]:
    """Warps `image` into a square of `size` pixels, padded with `fill`, by `matrix` as `transform_boxes` takes it."""
    linear = matrix[:, :2]
    first_pixel_centre = matrix[:, 2] + linear.sum(axis=1) / 2
    opencv_matrix = np.column_stack([linear, to_opencv_coordinates(first_pixel_centre)])
    return np.asarray(cv2.warpAffine(image, opencv_matrix, (size, size), borderValue=(fill,) * 3))


def extract_rotated_crops(
    image: UInt8[np.ndarray, "height width 3"],
    corners: Float[np.ndarray, "n 4 2"],
    shape: tuple[int, int],
    *,
    fill: int = FILL_VALUE,
    cubic: bool = False,
) -> Iterator[UInt8[np.ndarray, "crop_height crop_width 3"]]:
    """Yields the contents of each box, rotated so that its front faces +x and stretched to `shape`.

    Args:
        image: The source image.
        corners: The corners of the boxes, in the order of `box_corners`.
        shape: The height and width of a crop.
        fill: The grey level beyond the edge of `image`.
        cubic: Whether to interpolate bicubically instead of bilinearly.
    """
    crop_height, crop_width = shape
    corners = to_opencv_coordinates(corners)
    front_left, _, back_right, back_left = corners.transpose(1, 0, 2)
    column_step = (front_left - back_left) / crop_width
    row_step = (back_right - back_left) / crop_height

    # OpenCV gets only the region that it samples, since it rejects sizes over 32767 and copies reversed views whole.
    image_size = np.array(image.shape[1::-1])
    margin = 1 if cubic else 0
    starts = np.floor(corners.min(axis=1) - margin).clip(0, image_size - 1).astype(int)
    stops = (corners.max(axis=1) + 2 + margin).clip(starts + 1, image_size).astype(int)
    first_pixel_centres = back_left + (column_step + row_step) / 2 - starts
    matrices = np.stack([column_step, row_step, first_pixel_centres], axis=-1)

    flags = cv2.WARP_INVERSE_MAP | (cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR)
    for matrix, (left, top), (right, bottom) in zip(matrices, starts.tolist(), stops.tolist(), strict=True):
        region = image[top:bottom, left:right]
        crop = cv2.warpAffine(region, matrix, (crop_width, crop_height), flags=flags, borderValue=(fill,) * 3)
        yield np.asarray(crop)
