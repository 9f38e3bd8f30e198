"""Test-time augmentation (TTA) with the eight rotations and flips of an image.

A transform is an integer from 0 to 7, whose bits flip x, flip y, and then swap the two axes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float


ALL_TRANSFORMS = tuple(range(8))
FLIP_TRANSFORMS = (0, 1, 2, 3)
TRANSPOSE_BIT = 4
_FLIP_CODES = {1: 1, 2: 0, 3: -1}


def apply_tta_transform(image: Any, transform: int) -> Any:
    """Returns `image` under `transform`. It uses OpenCV, since NumPy is slow to copy pixels in reverse."""
    flipped = cv2.flip(image, _FLIP_CODES[transform & 3]) if transform & 3 else image
    return cv2.transpose(flipped) if transform & TRANSPOSE_BIT else flipped


def get_inverse_transform(transform: int, height: int = 0, width: int = 0) -> Float[np.ndarray, "2 3"]:
    """Returns the affine matrix that undoes `transform` for an image of `height` and `width`.

    With the default size of 0, the origin is the centre of the image.
    """
    is_flipped = np.array([transform & 1, transform & 2]) > 0
    linear = np.diag(np.where(is_flipped, -1.0, 1.0))
    return np.column_stack([linear[:, ::-1] if transform & TRANSPOSE_BIT else linear, is_flipped * (width, height)])
