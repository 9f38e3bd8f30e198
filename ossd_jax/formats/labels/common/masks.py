"""Outlines of instance masks. An outline passes through the midpoints of the mask's outer pixel edges.

The pixel corners would overstate a rotated vehicle by up to 1.4 pixels, and the centres understate an aligned one by 1.
"""

from __future__ import annotations

import base64
import io
import re
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import shapely
from PIL import Image

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int


MAX_COMPRESSED_MASK_PIXELS = 2**30
"""pycocotools decodes a compressed mask into a byte for each pixel of the whole image."""

_PIXEL_EDGE_MIDPOINTS = np.array([[0.5, 0], [1, 0.5], [0.5, 1], [0, 0.5]])
_COMPRESSED_COUNTS = re.compile(r"(?:[P-o]{0,6}[0-O])+")


def _compute_outline(
    columns: Int[np.ndarray, " pixels"], rows: Int[np.ndarray, " pixels"]
) -> Float[np.ndarray, "points 2"]:
    """Returns the closed convex hull of the pixels at `columns` and `rows`. It is empty if they are."""
    if not len(columns):
        return np.zeros((0, 2))
    points = np.column_stack([columns, rows])[:, None] + _PIXEL_EDGE_MIDPOINTS
    return np.asarray(shapely.get_coordinates(shapely.convex_hull(shapely.linestrings(points.reshape(-1, 2)))))


def _trace_mask(mask: Bool[np.ndarray, "height width"]) -> tuple[Float[np.ndarray, "points 2"], int]:
    if not mask.size:
        return np.zeros((0, 2)), 0
    columns = np.flatnonzero(mask.any(axis=0))
    top_rows = mask.argmax(axis=0)[columns]
    bottom_rows = len(mask) - 1 - mask[::-1].argmax(axis=0)[columns]
    return _compute_outline(np.tile(columns, 2), np.r_[top_rows, bottom_rows]), int(mask.sum())


def _trace_run_lengths(counts: Sequence[int], height: int, width: int) -> tuple[Float[np.ndarray, "points 2"], int]:
    """Uses only the ends of each run, so that the time does not depend on the image size."""
    if min(counts, default=0) < 0 or sum(counts) != height * width:
        raise ValueError(f"the mask's counts must be non-negative and sum to {height} x {width}, got {sum(counts)}")
    lengths = np.array(counts[1::2], np.int64)
    last = np.cumsum(counts, dtype=np.int64)[1::2][lengths > 0] - 1
    first = last - lengths[lengths > 0] + 1
    # A run that continues in the next column also covers the bottom of its first column and the top of its last.
    wraps = first // height < last // height
    next_column_starts = (first[wraps] // height + 1) * height
    last_column_starts = last[wraps] // height * height
    pixels = np.r_[first, last, next_column_starts - 1, next_column_starts, last_column_starts - 1, last_column_starts]
    return _compute_outline(pixels // height, pixels % height), int(lengths.sum())


def _trace_compressed_run_lengths(counts: str, height: int, width: int) -> tuple[Float[np.ndarray, "points 2"], int]:
    from pycocotools import mask as coco_mask  # Only this rare form needs the extension module.

    if height * width > MAX_COMPRESSED_MASK_PIXELS:
        raise ValueError(f"a compressed mask may have {MAX_COMPRESSED_MASK_PIXELS:,} pixels, got {height} x {width}")
    if not _COMPRESSED_COUNTS.fullmatch(counts):
        raise ValueError("the mask's counts are not a COCO run-length string")
    encoded = {"counts": counts, "size": [height, width]}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Its __array__ predates NumPy 2.
        mask = coco_mask.decode(encoded)
    left, top, box_width, box_height = coco_mask.toBbox(encoded).astype(int).tolist()
    outline, area = _trace_mask(mask[top : top + box_height, left : left + box_width] > 0)
    return outline + np.array([left, top]), area


def trace_coco_mask(
    counts: Sequence[int] | str, *, height: int, width: int
) -> tuple[Float[np.ndarray, "points 2"], int]:
    """Returns the outline and the pixel count of a COCO run-length mask.

    Args:
        counts: The lengths of alternating background and foreground runs in column-major order, or their compressed
            string.
        height: The image height in pixels.
        width: The image width in pixels.

    Raises:
        ValueError: If `counts` is corrupt.
    """
    if isinstance(counts, str):
        return _trace_compressed_run_lengths(counts, height, width)
    return _trace_run_lengths(counts, height, width)


def trace_png_mask(base64_png: str) -> Float[np.ndarray, "points 2"]:
    """Returns the outline of the non-zero pixels of `base64_png`. Raises ValueError if it is corrupt."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(base64_png)), formats=["PNG"]) as image:
            return _trace_mask(np.asarray(image.convert("L")) > 0)[0]
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise ValueError("mask is not a base64-encoded PNG") from None
