"""Homographies between frames and the ground plane, applied to points and rotated boxes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.geometry.boxes import box_corners, boxes_from_corners

if TYPE_CHECKING:
    from jaxtyping import Float


def project_points(
    points: Float[np.ndarray, "*batch 2"], matrix: Float[np.ndarray, "*#batch 3 3"]
) -> Float[np.ndarray, "*batch 2"]:
    """Applies the homography `matrix`, or one for each point, to `points`."""
    projected = points[..., :1] * matrix[..., 0] + points[..., 1:] * matrix[..., 1] + matrix[..., 2]
    return projected[..., :2] / projected[..., 2:]


def project_boxes(boxes: Float[np.ndarray, "n 5"], matrix: Float[np.ndarray, "*#n 3 3"]) -> Float[np.ndarray, "n 5"]:
    """Applies the homography `matrix`, or one for each box, to `boxes`."""
    return np.asarray(boxes_from_corners(project_points(box_corners(boxes), matrix[..., None, :, :])))


def create_scaling(scale_factors: float | Float[np.ndarray, " 2"]) -> Float[np.ndarray, "3 3"]:
    """Returns the homography that multiplies x and y by `scale_factors`."""
    return np.diag([*np.broadcast_to(scale_factors, 2), 1.0])


def get_frame_corners(size: tuple[int, int]) -> Float[np.ndarray, "4 2"]:
    """Returns the corners of a frame whose width and height are `size`, clockwise from the origin."""
    return np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]]) * size


def compute_scale(matrix: Float[np.ndarray, "3 3"], size: tuple[int, int]) -> float:
    """Returns the factor by which `matrix` scales lengths at the centre of a frame of `size`."""
    depth = matrix[2] @ (size[0] / 2, size[1] / 2, 1)
    return float(np.sqrt(abs(np.linalg.det(matrix) / depth**3)))


def is_in_frame(points: Float[np.ndarray, "*batch 2"], size: tuple[int, int], *, margin: float = 0) -> np.ndarray:
    """Returns which of `points` lie at least `margin` inside a frame of `size`."""
    return np.asarray(((points >= margin) & (points <= np.subtract(size, margin))).all(axis=-1))
