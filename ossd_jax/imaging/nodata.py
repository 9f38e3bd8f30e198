"""Distinguishes nodata regions from the small holes that a nodata value cuts into white or black vehicles."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cv2
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float


# Both are in the model's pixels.
_MIN_REGION_WIDTH = 20
_CELL_SIZE = 2


def is_in_nodata(
    points: Float[np.ndarray, "n 2"], valid: Bool[np.ndarray, "height width"], scale_factor: float
) -> Bool[np.ndarray, " n"]:
    """Returns whether `points` lie inside a wide region where `valid` is false, and not at its edge.

    `scale_factor` converts pixels of `valid` to the model's pixels.
    """
    stride = max(round(_CELL_SIZE / scale_factor), 1)
    radius = max(round(_MIN_REGION_WIDTH / 2 / scale_factor / stride), 1)
    nodata = cv2.erode((~valid[::stride, ::stride]).view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8))
    nodata = cv2.dilate(nodata, np.ones((2 * radius - 1,) * 2, np.uint8))
    columns, rows = np.clip(points // stride, 0, np.array(nodata.shape[::-1]) - 1).astype(int).T
    return np.asarray(nodata[rows, columns] > 0)
