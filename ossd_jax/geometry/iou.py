"""Exact intersection over union (IoU) of rotated boxes, on NumPy or JAX arrays.

Scale the frame of box B so that B is the square [-1, 1]^2. Clamping the outline of A to that square gives a closed
path that encloses exactly the intersection, whose area is the integral of x dy along it. There are no vertices to
sort and no special cases, so the same few operations run on every pair, and they are differentiable.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ossd_jax.geometry.boxes import AnyArray

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

# In units of B's half sizes. An edge that spans less than this along one axis is parallel to the other.
_PARALLEL_TOLERANCE = 1e-12

type _PairValues = Float[AnyArray, "*pairs"]


class PreparedBoxes(NamedTuple):
    """Boxes as a structure of arrays, with the terms precomputed that every pair needs."""

    x: Float[AnyArray, "*batch"]
    y: Float[AnyArray, "*batch"]
    half_length: Float[AnyArray, "*batch"]
    half_width: Float[AnyArray, "*batch"]
    cos: Float[AnyArray, "*batch"]
    sin: Float[AnyArray, "*batch"]
    x_residual: Float[AnyArray, "*batch"]
    """The rounding error of casting `x` to float32. Adding it after subtracting two centres keeps the offset exact."""
    y_residual: Float[AnyArray, "*batch"]

    def select_rows(self, indices: Int[AnyArray, "*selected"]) -> PreparedBoxes:
        """Returns the boxes at `indices`, which are clipped to the valid range."""
        return PreparedBoxes(*(field.take(indices, mode="clip") for field in self))


def prepare_boxes(boxes: Float[AnyArray, "*batch 5"]) -> PreparedBoxes:
    """Precomputes the half sizes, cosines and sines of `boxes`. The residuals are 0."""
    xp = boxes.__array_namespace__()
    x, y, length, width, angle = (boxes[..., i] for i in range(5))
    return PreparedBoxes(x, y, length / 2, width / 2, xp.cos(angle), xp.sin(angle), xp.zeros_like(x), xp.zeros_like(y))


def _clamp_value(value: _PairValues, *, low: float) -> _PairValues:
    """Clamps `value` to [`low`, 1]."""
    xp = value.__array_namespace__()
    return xp.minimum(xp.maximum(value, low), 1)


def _invert_safely(value: _PairValues) -> _PairValues:
    """Returns 1 / `value`, or 1 where `value` is nearly 0."""
    xp = value.__array_namespace__()
    return 1 / xp.where(abs(value) > _PARALLEL_TOLERANCE, value, 1)


def _integrate_clamped_edge(x0: _PairValues, y0: _PairValues, x1: _PairValues, y1: _PairValues) -> _PairValues:
    """Integrates x dy along the edge from (`x0`, `y0`) to (`x1`, `y1`), with both coordinates clamped to [-1, 1]."""
    # Clip the edge to -1 <= y <= 1, outside which dy is 0.
    dx = x1 - x0
    inverse_dy = _invert_safely(y1 - y0)
    start_y = _clamp_value(y0, low=-1)
    end_y = _clamp_value(y1, low=-1)
    x0 = x0 + dx * _clamp_value((start_y - y0) * inverse_dy, low=0)
    x1 = x1 - dx * _clamp_value((y1 - end_y) * inverse_dy, low=0)

    # The clamped x is constant over a leading and a trailing fraction of the clipped edge, and linear in between.
    start_x = _clamp_value(x0, low=-1)
    end_x = _clamp_value(x1, low=-1)
    inverse_dx = _invert_safely(x1 - x0)
    leading_fraction = _clamp_value((start_x - x0) * inverse_dx, low=0)
    trailing_fraction = _clamp_value((x1 - end_x) * inverse_dx, low=0)
    return (end_y - start_y) * (start_x + end_x + (end_x - start_x) * (trailing_fraction - leading_fraction)) / 2


def _compute_relative_pose(
    a: PreparedBoxes, b: PreparedBoxes
) -> tuple[_PairValues, _PairValues, _PairValues, _PairValues]:
    """Returns the x, y, cosine and sine of `a` in the frame of `b`."""
    dx = (a.x - b.x) + (a.x_residual - b.x_residual)
    dy = (a.y - b.y) + (a.y_residual - b.y_residual)
    return (
        dx * b.cos + dy * b.sin,
        dy * b.cos - dx * b.sin,
        a.cos * b.cos + a.sin * b.sin,
        a.sin * b.cos - a.cos * b.sin,
    )


def are_intersecting(a: PreparedBoxes, b: PreparedBoxes) -> Bool[AnyArray, "*pairs"]:
    """Returns whether `a` and `b` both have a positive area and no separating axis."""
    x, y, cos, sin = _compute_relative_pose(a, b)
    return (
        ((a.half_length > 0) & (a.half_width > 0))
        & ((b.half_length > 0) & (b.half_width > 0))
        & (abs(x) < b.half_length + a.half_length * abs(cos) + a.half_width * abs(sin))
        & (abs(y) < b.half_width + a.half_length * abs(sin) + a.half_width * abs(cos))
        & (abs(x * cos + y * sin) < a.half_length + b.half_length * abs(cos) + b.half_width * abs(sin))
        & (abs(y * cos - x * sin) < a.half_width + b.half_length * abs(sin) + b.half_width * abs(cos))
    )


def _compute_prepared_intersection_area(a: PreparedBoxes, b: PreparedBoxes) -> _PairValues:
    x, y, cos, sin = _compute_relative_pose(a, b)
    xp = x.__array_namespace__()
    # Without this mask, rounding errors would give disjoint boxes a small positive area.
    intersects = are_intersecting(a, b)
    x = xp.where(intersects, x, 0)
    y = xp.where(intersects, y, 0)
    scale_x = _invert_safely(b.half_length)
    scale_y = _invert_safely(b.half_width)
    corner_offsets = [
        (a.half_length, -a.half_width),
        (a.half_length, a.half_width),
        (-a.half_length, a.half_width),
        (-a.half_length, -a.half_width),
    ]
    corners = [
        ((x + forward * cos - right * sin) * scale_x, (y + forward * sin + right * cos) * scale_y)
        for forward, right in corner_offsets
    ]
    scaled_area = sum(_integrate_clamped_edge(*corners[i - 1], *corners[i]) for i in range(4))
    area = scaled_area * b.half_length * b.half_width
    return xp.where(intersects, xp.maximum(area, 0), 0)


def compute_prepared_iou(a: PreparedBoxes, b: PreparedBoxes) -> Float[AnyArray, "*pairs"]:
    """Returns the IoU of the prepared boxes `a` and `b`, which broadcast against each other."""
    intersection = _compute_prepared_intersection_area(a, b)
    xp = intersection.__array_namespace__()
    union = 4 * (a.half_length * a.half_width + b.half_length * b.half_width) - intersection
    intersects = intersection > 0
    return xp.where(intersects, xp.minimum(intersection / xp.where(intersects, union, 1), 1), 0)


def compute_intersection_area(
    a: Float[AnyArray, "*#pairs 5"], b: Float[AnyArray, "*#pairs 5"]
) -> Float[AnyArray, "*pairs"]:
    """Returns the intersection area of the boxes `a` and `b`, which broadcast against each other."""
    return _compute_prepared_intersection_area(prepare_boxes(a), prepare_boxes(b))


def compute_paired_iou(a: Float[AnyArray, "*#pairs 5"], b: Float[AnyArray, "*#pairs 5"]) -> Float[AnyArray, "*pairs"]:
    """Returns the IoU of the boxes `a` and `b`, which broadcast against each other. It is 0 if either has no area."""
    return compute_prepared_iou(prepare_boxes(a), prepare_boxes(b))
