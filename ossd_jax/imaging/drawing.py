"""Draws rotated boxes, with an arrowhead at each front."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image

from ossd_jax.files import write_atomically
from ossd_jax.geometry.boxes import box_corners
from ossd_jax.imaging.warping import to_opencv_coordinates

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int, UInt8


Colour = tuple[int, int, int]
CLASS_COLOURS: tuple[Colour, ...] = ((255, 214, 0), (0, 229, 255), (255, 64, 255), (118, 255, 3), (255, 109, 0))
MIN_ARROWHEAD_FRONT_SCORE = 0.7
"""Below this front score the front is a guess, and no overlay, map or style draws an arrowhead."""
_FRACTION_BITS = 4


def _compute_arrowheads(
    boxes: Float[np.ndarray, "n 5"], corners: Float[np.ndarray, "n 4 2"]
) -> Float[np.ndarray, "n 3 2"]:
    """Returns a triangle inside each of `boxes`, with its tip at the midpoint of the front edge."""
    tips = corners[:, :2].mean(axis=1, keepdims=True)
    directions = np.stack([np.cos(boxes[:, 4]), np.sin(boxes[:, 4])], axis=-1)
    base_offsets = directions * -0.45 * boxes[:, 2:4].min(axis=1)[:, None]
    base_corners = tips + 0.7 * (corners[:, :2] - tips) + base_offsets[:, None]
    return np.concatenate([tips, base_corners], axis=1)


def _convert_to_fixed_point(points: Float[np.ndarray, "*batch 2"]) -> Int[np.ndarray, "*batch 2"]:
    """Returns `points` in OpenCV's fixed-point format, with `_FRACTION_BITS`."""
    opencv_points = to_opencv_coordinates(np.clip(points, -1e6, 1e6))
    return np.round(opencv_points * 2**_FRACTION_BITS).astype(np.int32)


def draw_boxes(
    image: UInt8[np.ndarray, "height width 3"],
    boxes: Float[np.ndarray, "n 5"],
    classes: Int[np.ndarray, " n"] | None = None,
    *,
    front_known: Bool[np.ndarray, " n"] | None = None,
    colours: Sequence[Colour] = CLASS_COLOURS,
    thickness: int | None = None,
) -> UInt8[np.ndarray, "height width 3"]:
    """Returns a copy of `image` with the outline of each box and an arrowhead at its front.

    Args:
        image: The RGB background.
        boxes: Rotated boxes in the pixels of `image`.
        classes: Indices into `colours`, which wrap around. By default every box has the first colour.
        front_known: Which boxes get an arrowhead. By default all do.
        colours: One RGB colour per class.
        thickness: The line width in pixels. By default it is proportional to the median box width.
    """
    canvas = np.array(image, order="C")
    if not len(boxes):
        return canvas
    boxes = np.asarray(boxes, float)
    thickness = thickness or int(np.clip(np.median(boxes[:, 3]) / 14, 1, 8))
    corners = box_corners(boxes)
    outlines = _convert_to_fixed_point(corners)
    arrowheads = _convert_to_fixed_point(_compute_arrowheads(boxes, corners))
    for index in range(len(boxes)):
        colour = colours[0 if classes is None else classes[index] % len(colours)]
        cv2.polylines(canvas, [outlines[index]], True, colour, thickness, cv2.LINE_AA, _FRACTION_BITS)
        if front_known is None or front_known[index]:
            cv2.fillConvexPoly(canvas, arrowheads[index], colour, cv2.LINE_AA, _FRACTION_BITS)
    return canvas


def save_image(image: UInt8[np.ndarray, "height width 3"], path: Path) -> None:
    """Saves `image` atomically, in the format that the extension of `path` selects."""
    with write_atomically(path) as temporary_path:
        # Chroma subsampling would blur thin coloured lines in a JPEG.
        Image.fromarray(image).save(temporary_path, quality=90, subsampling=0, compress_level=3)
