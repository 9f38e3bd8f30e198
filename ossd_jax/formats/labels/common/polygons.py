"""Conversion of the polygons that labelling tools draw to boxes, and clipping of boxes to an image."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import shapely

from ossd_jax.geometry.boxes import box_corners, boxes_from_corners, compute_axis_aligned_boxes, to_box_frame

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int


MIN_VISIBLE_FRACTION = 0.7
"""A box with a smaller fraction of its area inside its image is ignored."""

_SWAPPED_SIZE_COLUMNS = [0, 1, 3, 2, 4]
_QUARTER_ROTATION = np.array([0, 0, 0, 0, math.pi / 2])


def normalize_to_long_edge(boxes: Float[np.ndarray, "n 5"]) -> Float[np.ndarray, "n 5"]:
    """Returns `boxes` with the angle along the longer edge. A box that is taller than wide faces its top."""
    swapped = boxes[:, _SWAPPED_SIZE_COLUMNS] - _QUARTER_ROTATION
    # A square must not rotate because of rounding error.
    return np.where(boxes[:, 3:4] > boxes[:, 2:3] * (1 + 1e-9), swapped, boxes)


def _compute_enclosing_rectangles(
    points: Float[np.ndarray, "points 2"], outline_indices: Int[np.ndarray, " points"]
) -> Float[np.ndarray, "n 4 2"]:
    """Returns the corners of the minimum-area rectangle of each outline, which has at least two `points`."""
    rectangles = shapely.oriented_envelope(shapely.linestrings(points, indices=outline_indices))
    # Collinear points give a line or a point, whose end points are then each repeated.
    counts = shapely.get_num_coordinates(rectangles)
    vertices = np.where(counts[:, None] < 4, (counts[:, None] - 1) * np.array([0, 0, 1, 1]), np.arange(4))
    return shapely.get_coordinates(rectangles)[vertices + (np.cumsum(counts) - counts)[:, None]]


def convert_quads_to_boxes(quads: Float[np.ndarray, "n 4 2"]) -> Float[np.ndarray, "n 5"]:
    """Returns a box that faces the first edge of each of `quads`.

    A quadrilateral that is far from a parallelogram gives its minimum-area enclosing box.
    """
    first, second, third, fourth = quads.transpose(1, 0, 2)
    diagonal_sums = np.hypot(*(first - third).T) + np.hypot(*(second - fourth).T)
    is_irregular = np.hypot(*(first + third - second - fourth).T) > 0.25 * diagonal_sums
    boxes = boxes_from_corners(quads)
    if is_irregular.any():
        corners = _compute_enclosing_rectangles(
            quads[is_irregular].reshape(-1, 2), np.arange(is_irregular.sum()).repeat(4)
        )
        enclosing_boxes = normalize_to_long_edge(boxes_from_corners(corners))
        # The angle follows the short edge, so that no reader interprets it as a front.
        boxes[is_irregular] = enclosing_boxes[:, _SWAPPED_SIZE_COLUMNS] + _QUARTER_ROTATION
    return boxes


def convert_outlines_to_boxes(points: Float[np.ndarray, "points 2"], counts: Sequence[int]) -> Float[np.ndarray, "n 5"]:
    """Returns a box for each run of `counts` `points`.

    Four points go to `convert_quads_to_boxes`. Any other number gives the minimum-area enclosing box.
    """
    point_counts = np.array(counts, int)
    outline_indices = np.arange(len(point_counts)).repeat(point_counts)
    is_quad = point_counts == 4
    boxes = np.zeros((len(point_counts), 5))
    boxes[is_quad] = convert_quads_to_boxes(points[is_quad[outline_indices]].reshape(-1, 4, 2))
    if not is_quad.all():
        polygon_indices = np.arange((~is_quad).sum()).repeat(point_counts[~is_quad])
        boxes[~is_quad] = boxes_from_corners(
            _compute_enclosing_rectangles(points[~is_quad[outline_indices]], polygon_indices)
        )
    return boxes


def compute_visible_fraction(boxes: Float[np.ndarray, "n 5"], width: float, height: float) -> Float[np.ndarray, " n"]:
    """Returns the fraction of the area of each of `boxes` inside an image of `width` by `height` pixels.

    A box with no area gives 1 if its centre is inside, and otherwise 0.
    """
    half_sizes = compute_axis_aligned_boxes(boxes)[:, 2:4] / 2
    edge_distances = np.minimum(boxes[:, :2], np.array([width, height]) - boxes[:, :2])
    fractions = (edge_distances >= 0).all(axis=1).astype(float)
    crosses_edge = (edge_distances < half_sizes).any(axis=1) & (edge_distances > -half_sizes).all(axis=1)
    crosses_edge &= boxes[:, 2] * boxes[:, 3] > 1e-6
    if crosses_edge.any():
        intersections = shapely.intersection(
            shapely.polygons(box_corners(boxes[crosses_edge])), shapely.box(0, 0, width, height)
        )
        fractions[crosses_edge] = shapely.area(intersections) / (boxes[crosses_edge, 2] * boxes[crosses_edge, 3])
    return fractions


def _crop_box(box: Float[np.ndarray, " 5"], size: tuple[int, int]) -> Float[np.ndarray, " 5"] | None:
    """Returns the smallest box with the angle of `box` that covers its visible part, or None if it has none."""
    visible = shapely.clip_by_rect(shapely.Polygon(box_corners(box)), 0, 0, *size)
    if not visible.area:
        return None
    visible_x, visible_y = shapely.get_coordinates(visible).T
    points = np.column_stack(to_box_frame(visible_x, visible_y, box[4]))
    centre_x, centre_y = (points.min(axis=0) + points.max(axis=0)) / 2
    return np.array([*to_box_frame(centre_x, centre_y, -box[4]), *np.ptp(points, axis=0), box[4]])


def fit_boxes_to_image(
    boxes: Float[np.ndarray, "n 5"],
    size: tuple[int, int],
    *,
    is_valid: Callable[[Float[np.ndarray, "m 5"]], Bool[np.ndarray, " m"]],
) -> tuple[Float[np.ndarray, "n 5"], Bool[np.ndarray, " n"]]:
    """Crops the `boxes` that a tool would reject for lying outside an image of `size` (width, height).

    A box that fails `is_valid` is cropped to its visible part at the same angle, then scaled down until it passes.

    Returns:
        The boxes, and a mask of those that are valid. A box with no visible part cannot be made valid.
    """
    boxes = boxes.astype(float)
    for row in np.flatnonzero(~is_valid(boxes)):
        cropped = _crop_box(boxes[row], size)
        if cropped is not None:
            candidates = np.tile(cropped, (100, 1))
            candidates[:, 2:4] *= np.linspace(1, 0.01, 100)[:, None]
            boxes[row] = candidates[is_valid(candidates).argmax()]
    return boxes, is_valid(boxes)
