"""Finds the pairs of boxes that can intersect, through a spatial index."""

from typing import NamedTuple

import numpy as np
import shapely
from jaxtyping import Float, Int

from ossd_jax.geometry.iou import compute_intersection_area

# One tree serves all images: each gets its own interval of x. Clipping x to it only adds candidates, dropped later.
_MAX_X = 2.0**30
# Pairs per call of `compute_intersection_area`, so that its arrays stay in the processor's cache.
_BATCH_SIZE = 4096


def _create_envelopes(
    boxes: Float[np.ndarray, "n 5"], radii: Float[np.ndarray, " n"], images: Int[np.ndarray, " n"]
) -> np.ndarray:
    """Returns the diagonal of the square around each enclosing circle. A tree reads only a geometry's envelope."""
    endpoints = boxes[:, None, :2] + radii[:, None, None] * np.array([[-1.0], [1.0]])
    endpoints[..., 0] = endpoints[..., 0].clip(-_MAX_X, _MAX_X) + 4 * _MAX_X * images[:, None]
    return np.asarray(shapely.linestrings(endpoints))


def find_nearby_pairs(
    a: Float[np.ndarray, "n 5"],
    a_images: Int[np.ndarray, " n"],
    b: Float[np.ndarray, "m 5"],
    b_images: Int[np.ndarray, " m"],
) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Returns the rows of `a` and `b` that are in the same image and whose enclosing circles intersect, each pair once.

    `a_images` and `b_images` hold the image index of each box.
    """
    a_radii = np.hypot(a[:, 2], a[:, 3]) / 2
    b_radii = np.hypot(b[:, 2], b[:, 3]) / 2
    tree = shapely.STRtree(_create_envelopes(b, b_radii, b_images))
    rows, columns = tree.query(_create_envelopes(a, a_radii, a_images))
    distances = np.hypot(*(a[rows, :2] - b[columns, :2]).T)
    is_near = distances < a_radii[rows] + b_radii[columns]
    return rows[is_near], columns[is_near]


class BoxPairs(NamedTuple):
    rows: Int[np.ndarray, " pairs"]
    columns: Int[np.ndarray, " pairs"]
    iou: Float[np.ndarray, " pairs"]
    intersection_over_min: Float[np.ndarray, " pairs"]
    """The intersection area over the area of the smaller box."""


def find_overlapping_pairs(
    a: Float[np.ndarray, "n 5"],
    a_images: Int[np.ndarray, " n"],
    b: Float[np.ndarray, "m 5"],
    b_images: Int[np.ndarray, " m"],
) -> BoxPairs:
    """Returns those of `find_nearby_pairs(a, a_images, b, b_images)` whose intersection area is positive."""
    rows, columns = find_nearby_pairs(a, a_images, b, b_images)
    a = a.astype(np.float64)
    b = b.astype(np.float64)
    batches = np.array_split(np.arange(len(rows)), len(rows) // _BATCH_SIZE + 1)
    intersection = np.concatenate([compute_intersection_area(a[rows[batch]], b[columns[batch]]) for batch in batches])
    rows, columns, intersection = (values[intersection > 0] for values in (rows, columns, intersection))
    a_area = (a[:, 2] * a[:, 3])[rows]
    b_area = (b[:, 2] * b[:, 3])[columns]
    union = a_area + b_area - intersection
    return BoxPairs(rows, columns, intersection / union, intersection / np.minimum(a_area, b_area))
