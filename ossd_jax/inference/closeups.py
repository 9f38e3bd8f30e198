"""RoI crops for the refiner, and conversions to and from the RoI frame in which it predicts boxes.

All lengths are in pixels at the model's gsd.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.geometry.boxes import AnyArray, box_corners, to_box_frame, wrap_angle
from ossd_jax.imaging.warping import extract_rotated_crops
from ossd_jax.inference.cascade import CascadeConfig

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8


def closeups(
    source: UInt8[np.ndarray, "height width 3"],
    scale: Float[np.ndarray, 2],
    boxes: Float[np.ndarray, "n 5"],
    shape: tuple[int, int],
    *,
    margins: tuple[float, float] = CascadeConfig.roi_margins,
) -> Iterator[UInt8[np.ndarray, "crop_height crop_width 3"]]:
    """Yields an RoI crop for each box, rotated so that its front faces +x.

    Args:
        source: The image.
        scale: The factors along x and y that convert pixels at the model's gsd to those of `source`.
        boxes: The proposals.
        shape: The height and width of a crop.
        margins: What a crop shows beyond its box's length and width.
    """
    return extract_rotated_crops(source, compute_roi_corners(boxes, margins) * scale, shape)


def compute_roi_corners(boxes: Float[AnyArray, "n 5"], margins: tuple[float, float]) -> Float[AnyArray, "n 4 2"]:
    """Returns the corners of `boxes` after adding `margins` to their length and width."""
    return box_corners(boxes + np.array([0, 0, *margins, 0]))


def own_priors(proposals: Float[AnyArray, "n 5"]) -> Float[AnyArray, "n 4"]:
    """Returns each of `proposals` in its RoI frame, which is the prior that the refiner regresses from."""
    return proposals[:, :4] * np.array([0, 0, 1, 1])


def seen_from(proposals: Float[np.ndarray, "n 5"], boxes: Float[np.ndarray, "n 5"]) -> Float[np.ndarray, "n 5"]:
    """Converts `boxes` to the RoI frames of `proposals`, with the origin at the centre and the heading along +x."""
    along, across = to_box_frame(boxes[:, 0] - proposals[:, 0], boxes[:, 1] - proposals[:, 1], proposals[:, 4])
    return np.column_stack([along, across, boxes[:, 2:4], wrap_angle(boxes[:, 4] - proposals[:, 4])])


def placed_in(proposals: Float[AnyArray, "n 5"], boxes: Float[AnyArray, "n 5"]) -> Float[AnyArray, "n 5"]:
    """Converts `boxes` from the RoI frames of `proposals` to the image. The inverse of `seen_from`."""
    xp = boxes.__array_namespace__()
    dx, dy = to_box_frame(boxes[:, 0], boxes[:, 1], -proposals[:, 4])
    angles = wrap_angle(boxes[:, 4] + proposals[:, 4])
    return xp.stack([proposals[:, 0] + dx, proposals[:, 1] + dy, boxes[:, 2], boxes[:, 3], angles], axis=1)
