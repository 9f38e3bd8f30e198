"""The IoU of corresponding boxes, and a regression loss based on it, for models of one's own."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from ossd_jax.geometry.boxes import box_corners, to_box_frame
from ossd_jax.geometry.iou import compute_paired_iou

type _Boxes = Float[Array, "*pairs 5"]


def _centre_pairs(a: ArrayLike, b: ArrayLike) -> tuple[_Boxes, _Boxes]:
    """Broadcasts `a` and `b`, and moves the origin of each pair to the centre of `b`.

    NumPy arrays are subtracted in float64, so that map coordinates keep their precision. A pair with a non-finite
    value becomes two empty boxes, since masking only the result would still propagate NaN to the gradients.
    """
    xp = jnp if isinstance(a, Array) or isinstance(b, Array) else np
    first = xp.asarray(a, float)
    second = xp.asarray(b, float)
    for boxes in (first, second):
        if boxes.shape[-1:] != (5,):
            raise ValueError(f"boxes must have shape [..., 5] (x, y, length, width, angle), got {list(boxes.shape)}")
    is_finite = (xp.isfinite(first) & xp.isfinite(second)).all(axis=-1, keepdims=True)
    first = xp.where(is_finite, first, 0)
    second = xp.where(is_finite, second, 0)
    origin = second * xp.asarray([1, 1, 0, 0, 0])
    return jnp.asarray(first - origin, float), jnp.asarray(second - origin, float)


_compute_iou = jax.jit(compute_paired_iou)


def paired_rotated_iou(a: ArrayLike, b: ArrayLike) -> Float[Array, "*pairs"]:
    """Computes the exact IoU of corresponding boxes. Works under `jit`, `vmap` and `grad`.

    Args:
        a: [..., 5] boxes as (x, y, length, width, angle in radians).
        b: [..., 5] boxes, which broadcast against `a`.

    Returns:
        The IoU of each pair. It is 0, with a gradient of 0, if the boxes are disjoint, empty or not finite.
    """
    return _compute_iou(*_centre_pairs(a, b))


@jax.jit
def _compute_diou_loss(predictions: _Boxes, centred_targets: _Boxes) -> Float[Array, "*pairs"]:
    corners = jnp.concatenate([box_corners(predictions), box_corners(centred_targets)], axis=-2)
    along, across = to_box_frame(corners[..., 0], corners[..., 1], centred_targets[..., 4:])
    squared_diagonal = jnp.ptp(along, axis=-1) ** 2 + jnp.ptp(across, axis=-1) ** 2
    squared_distance = (predictions[..., :2] ** 2).sum(axis=-1)
    penalty = squared_distance / jnp.where(squared_diagonal > 0, squared_diagonal, 1)
    return 1 - compute_paired_iou(predictions, centred_targets) + penalty


def rotated_diou_loss(predictions: ArrayLike, targets: ArrayLike) -> Float[Array, "*pairs"]:
    """Computes the Distance-IoU loss (Zheng et al., 2020) of rotated boxes. Works under `jit`, `vmap` and `grad`.

    The loss is 1 - IoU + (d / c)^2, where d is the distance between the centres, and c the diagonal of the smallest
    rectangle that encloses both boxes and is parallel to the target. The last term gives disjoint boxes a gradient.

    Args:
        predictions: [..., 5] boxes as (x, y, length, width, angle in radians).
        targets: [..., 5] boxes, which broadcast against `predictions`.

    Returns:
        The loss of each pair, from 0 to 2. It does not distinguish a box's front from its back. A pair with a
        non-finite value has a loss of 1 and a gradient of 0.
    """
    return _compute_diou_loss(*_centre_pairs(predictions, targets))
