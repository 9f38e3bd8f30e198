"""Rectangular pixel windows, masked images and integer downsampling."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, UInt8


MAX_IN_MEMORY_PIXELS = 500_000_000
"""The size limit of an image that is decoded at once. Windowed reading has no limit."""


class Window(NamedTuple):
    """An axis-aligned pixel rectangle. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def width(self) -> int:
        return max(self.right - self.left, 0)

    @property
    def height(self) -> int:
        return max(self.bottom - self.top, 0)

    def add_margin(self, margin: int) -> Window:
        """Returns this window expanded by `margin` pixels on every side."""
        return Window(self.left - margin, self.top - margin, self.right + margin, self.bottom + margin)

    def intersect_with(self, other: Window) -> Window:
        """Returns the intersection with `other`, whose width or height is 0 if they are disjoint."""
        return Window(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    @classmethod
    def from_points(cls, points: Float[np.ndarray, "n 2"]) -> Window:
        """Returns the smallest window that contains `points`."""
        return cls(*map(math.floor, points.min(axis=0)), *map(math.ceil, points.max(axis=0)))

    def to_slices(self, left: int = 0, top: int = 0) -> tuple[slice, slice]:
        """Returns the row and column slices of this window in an array whose origin is at (`left`, `top`)."""
        return slice(self.top - top, self.bottom - top), slice(self.left - left, self.right - left)


class MaskedImage(NamedTuple):
    """An RGB image and its validity mask."""

    rgb: UInt8[np.ndarray, "height width 3"]
    valid: Bool[np.ndarray, "height width"] | None
    """False at nodata and transparent pixels. None if there are none."""


def get_full_window(width: int, height: int, downsample_factor: int = 1) -> Window:
    """Returns the window that covers a `width` by `height` image after downsampling by `downsample_factor`."""
    return Window(0, 0, width // downsample_factor, height // downsample_factor)


def choose_downsample_factor(max_factor: float, width: int, height: int) -> int:
    """Returns the largest power of two that exceeds none of `max_factor`, `width` and `height`; at least 1."""
    return int(2 ** math.floor(math.log2(max(1, min(max_factor, width, height)))))


def downsample_image(image: MaskedImage, factor: int) -> MaskedImage:
    """Averages `image` over blocks of `factor` by `factor` pixels, and drops incomplete blocks."""
    if factor == 1:
        return image
    height, width = (size // factor for size in image.rgb.shape[:2])
    rgb = cv2.resize(image.rgb[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)
    block_centres = np.s_[factor // 2 : height * factor : factor, factor // 2 : width * factor : factor]
    return MaskedImage(np.asarray(rgb, np.uint8), None if image.valid is None else image.valid[block_centres])
