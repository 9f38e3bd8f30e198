"""Rotated boxes, and the one convention that the project uses for them.

A box is (x, y, length, width, angle). The point (0, 0) is the top-left corner of the top-left pixel.

    +------> x        3 +-----------+ 0
    | \\ angle           |     c --> |      front
    v  front          2 +-----------+ 1
    y

The angle is in radians, clockwise on screen from +x, so the front points along (cos, sin). The length runs along
that direction. The functions here take NumPy or JAX arrays and return the same type.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxtyping import Float


# jaxtyping rejects a lazy `type` alias, and naming `jax.Array` would import JAX.
AnyArray = Any
"""A NumPy or a JAX array, for annotations such as `Float[AnyArray, "n 5"]`."""


def wrap_angle(angle: Float[AnyArray, "*batch"]) -> Float[AnyArray, "*batch"]:
    """Returns `angle` wrapped to (-pi, pi]."""
    return math.pi - (math.pi - angle) % math.tau


def compute_heading_error(a: Float[AnyArray, "*#batch"], b: Float[AnyArray, "*#batch"]) -> Float[AnyArray, "*batch"]:
    """Returns the absolute difference between the headings `a` and `b`, from 0 to pi."""
    return abs(wrap_angle(a - b))


def to_box_frame(
    dx: Float[AnyArray, "*#batch"], dy: Float[AnyArray, "*#batch"], angle: Float[AnyArray, "*#batch"]
) -> tuple[Float[AnyArray, "*batch"], Float[AnyArray, "*batch"]]:
    """Converts the offset (`dx`, `dy`) to (forward, right) in the frame of a box with heading `angle`."""
    xp = angle.__array_namespace__()
    cos, sin = xp.cos(angle), xp.sin(angle)
    # Elementwise, because a GPU rounds the inputs of a matrix product.
    return dx * cos + dy * sin, dy * cos - dx * sin


def box_corners(boxes: Float[AnyArray, "*batch 5"]) -> Float[AnyArray, "*batch 4 2"]:
    """Returns the corners of `boxes`, clockwise on screen from the front left, so the first edge is the front."""
    xp = boxes.__array_namespace__()
    x, y, length, width, angle = (boxes[..., i, None] for i in range(5))
    forward = length * xp.asarray([0.5, 0.5, -0.5, -0.5])
    right = width * xp.asarray([-0.5, 0.5, 0.5, -0.5])
    dx, dy = to_box_frame(forward, right, -angle)
    return xp.stack([x + dx, y + dy], axis=-1)


def boxes_from_corners(corners: Float[AnyArray, "*batch 4 2"]) -> Float[AnyArray, "*batch 5"]:
    """Converts `corners` of either winding to boxes. The first edge is the front; opposite edges are averaged."""
    xp = corners.__array_namespace__()
    a, b, c, d = (corners[..., i, :] for i in range(4))
    centre = (a + b + c + d) / 4
    length_vector = (a + b - c - d) / 2
    width_vector = (b + c - a - d) / 2
    angle = xp.atan2(length_vector[..., 1], length_vector[..., 0])
    _, signed_width = to_box_frame(width_vector[..., 0], width_vector[..., 1], angle)
    length = xp.hypot(length_vector[..., 0], length_vector[..., 1])
    return xp.stack([centre[..., 0], centre[..., 1], length, xp.abs(signed_width), angle], axis=-1)


def compute_axis_aligned_boxes(boxes: Float[AnyArray, "*batch 5"]) -> Float[AnyArray, "*batch 5"]:
    """Returns the axis-aligned bounding boxes of `boxes`, as boxes with angle 0."""
    xp = boxes.__array_namespace__()
    x, y, length, width, angle = (boxes[..., i] for i in range(5))
    cos, sin = xp.abs(xp.cos(angle)), xp.abs(xp.sin(angle))
    extent_x = length * cos + width * sin
    extent_y = length * sin + width * cos
    return xp.stack([x, y, extent_x, extent_y, xp.zeros_like(x)], axis=-1)


def transform_boxes(boxes: Float[AnyArray, "*batch 5"], matrix: Float[AnyArray, "2 3"]) -> Float[AnyArray, "*batch 5"]:
    """Applies the affine `matrix` [[a, b, tx], [c, d, ty]] to `boxes`: any flip, rotation, translation or scaling.

    Anisotropic scaling maps a rotated box to a parallelogram. The result has its centre, centre line and area.
    """
    xp = boxes.__array_namespace__()
    x, y, length, width, angle = (boxes[..., i] for i in range(5))
    a, b, tx = matrix[0]
    c, d, ty = matrix[1]
    cos, sin = xp.cos(angle), xp.sin(angle)
    front_x = a * cos + b * sin
    front_y = c * cos + d * sin
    length_scale = xp.hypot(front_x, front_y)
    size = [length * length_scale, width * abs(a * d - b * c) / length_scale]
    centre = [a * x + b * y + tx, c * x + d * y + ty]
    return xp.stack([*centre, *size, xp.atan2(front_y, front_x)], axis=-1)
