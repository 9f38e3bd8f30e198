"""Compositing of vehicle sprites and their shadows onto an image."""

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8
from numpy.typing import ArrayLike

from ossd_jax.geometry.boxes import compute_axis_aligned_boxes
from ossd_jax.imaging.warping import to_opencv_coordinates
from ossd_jax.scenes.sprites import draw_vehicle_sprite

_SHADOW_ATTENUATION = np.array([0.62, 0.6, 0.54], np.float32)
"""The fraction of red, green and blue that a shadow removes. Skylight leaves it bluish."""
_HEIGHT_TO_WIDTH_RATIOS = (0.6, 1.2)
"""By class index."""
_BLUR_SIGMA = 0.5


def _warp_sprite(
    sprite: Float[np.ndarray, "rows columns 4"],
    box: Float[np.ndarray, "5"],
    *,
    origin: Int[np.ndarray, "2"],
    size: Int[np.ndarray, "2"],
) -> Float[np.ndarray, "height width 4"]:
    """Warps `sprite` onto `box`, in a window of `size` pixels whose top-left corner is `origin`."""
    row_count, column_count = sprite.shape[:2]
    cos, sin = np.cos(box[4]), np.sin(box[4])
    linear = np.array([[cos, -sin], [sin, cos]]) * (box[2] / column_count, box[3] / row_count)
    sprite_centre = ((column_count - 1) / 2, (row_count - 1) / 2)
    translation = to_opencv_coordinates(box[:2] - origin) - linear @ sprite_centre
    warped = cv2.warpAffine(sprite, np.column_stack([linear, translation]), size.tolist())
    return np.asarray(cv2.GaussianBlur(warped, (3, 3), _BLUR_SIGMA), np.float32)


def _compute_shadow_mask(
    alpha: Float[np.ndarray, "height width"], offset: Float[np.ndarray, "2"]
) -> Float[np.ndarray, "height width"]:
    """Returns `alpha` swept along `offset`, plus ambient occlusion around its outline."""
    mask = cv2.GaussianBlur(alpha, (5, 5), 1.0)
    for fraction in (0.33, 0.67, 1):
        shifted = cv2.warpAffine(alpha, np.column_stack([np.eye(2), fraction * offset]), alpha.shape[::-1])
        mask = np.maximum(mask, shifted)
    return np.asarray(mask, np.float32)


def draw_vehicles(
    image: UInt8[np.ndarray, "height width 3"],
    boxes: ArrayLike,
    classes: ArrayLike = 0,
    *,
    seed: int | np.random.Generator = 0,
    shadow: tuple[float, float] = (0.35, 0.35),
) -> UInt8[np.ndarray, "height width 3"]:
    """Returns a copy of `image` with a synthetic vehicle filling each of `boxes`.

    Args:
        image: The RGB background.
        boxes: [n, 5] boxes, in pixels and radians.
        classes: Indices into `CLASS_NAMES`, one for each box or one for all.
        seed: Determines the colours and body styles.
        shadow: The (x, y) shadow offset per unit of height.
    """
    rng = np.random.default_rng(seed)
    box_array = np.asarray(boxes, float).reshape(-1, 5)
    extents = compute_axis_aligned_boxes(box_array)[:, 2:4]
    class_indices = np.broadcast_to(classes, len(box_array))
    output = image.copy()
    layers = []
    for box, extent, class_index in zip(box_array, extents, class_indices, strict=True):
        centre, length, width = box[:2], box[2], box[3]
        shadow_offset = np.array(shadow) * width * _HEIGHT_TO_WIDTH_RATIOS[class_index]
        margin = extent / 2 + np.abs(shadow_offset) + 3
        start, stop = np.clip([centre - margin, centre + margin + 1], 0, image.shape[1::-1]).astype(int)
        if (stop <= start).any() or min(length, width) <= 0:
            continue
        sprite = draw_vehicle_sprite(rng, is_large=bool(class_index), length=length, width=width)
        rgba = _warp_sprite(sprite, box, origin=start, size=stop - start)
        shadow_mask = _compute_shadow_mask(rgba[..., 3].copy(), shadow_offset)
        window = output[start[1] : stop[1], start[0] : stop[0]]
        window[:] = window * (1 - shadow_mask[..., None] * _SHADOW_ATTENUATION) + 0.5
        layers.append((window, rgba))
    # A second pass, so that no shadow covers a vehicle.
    for window, rgba in layers:
        window[:] = np.clip(window * (1 - rgba[..., 3:]) + rgba[..., :3] + 0.5, 0, 255)
    return output
