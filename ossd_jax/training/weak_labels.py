"""Training labels whose orientation or class may be unknown."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from ossd_jax.geometry.boxes import AnyArray, compute_axis_aligned_boxes
from ossd_jax.records import Labels

CAR_ASPECT_RATIO = 2.3
"""The length of a typical car divided by its width."""


@dataclasses.dataclass(frozen=True, eq=False)
class WeakLabels(Labels):
    """`Labels` with a mask for each attribute that the loss must not take literally."""

    is_extent: Bool[np.ndarray, " n"]
    """True where the box only encloses the vehicle: it was drawn axis-aligned, and the orientation is unknown."""
    class_known: Bool[np.ndarray, " n"]
    """False where `classes` is a placeholder, which the class loss skips."""

    @classmethod
    def empty(cls) -> Self:
        """Returns labels with no rows."""
        return cls.from_labels(Labels.empty())

    @classmethod
    def from_labels(cls, labels: Labels) -> Self:
        """Returns `labels` as `WeakLabels`. Plain `Labels` have known orientations and classes."""
        defaults = {"is_extent": np.zeros(len(labels), bool), "class_known": np.ones(len(labels), bool)}
        return cls(**(defaults | vars(labels)))

    @classmethod
    def from_axis_aligned(cls, labels: Labels) -> Self:
        """Returns the axis-aligned extents of `labels`, with unknown orientations and fronts."""
        return dataclasses.replace(
            cls.from_labels(labels),
            boxes=compute_axis_aligned_boxes(labels.boxes),
            front_known=np.zeros(len(labels), bool),
            is_extent=np.ones(len(labels), bool),
        )

    def to_labels(self) -> Labels:
        """Returns the fields of `Labels` alone."""
        return Labels(self.boxes, self.classes, self.front_known, self.ignore)


def inscribe_boxes(
    extents: Float[AnyArray, "*batch 5"],
    *,
    aspect_ratio: Float[AnyArray, "*#batch"] | float,
    reference_angle: Float[AnyArray, "*#batch"] | float,
) -> Float[AnyArray, "*batch 5"]:
    """Returns the rotated boxes whose bounding boxes, in the frame of each extent, are `extents`.

    A box of length `a * w` and width `w`, rotated by `t` within the extent, spans `w (a cos t + sin t)` along it and
    `w (a sin t + cos t)` across it. That determines `w`, and `t` up to its sign. An extent more elongated than
    `aspect_ratio` is its own solution.

    Args:
        extents: Boxes with positive sides, as a NumPy or JAX array.
        aspect_ratio: The assumed length divided by width, above 1.
        reference_angle: Of the two mirror-image solutions, the one whose axis is nearer to this angle is returned.
    """
    xp = extents.__array_namespace__()
    x, y, along, across, frame_angle = (extents[..., index] for index in range(5))
    aspect_ratio = xp.maximum(aspect_ratio, xp.maximum(along / across, across / along))
    tilt = xp.atan2(aspect_ratio * across - along, aspect_ratio * along - across)
    width = (along + across) / ((aspect_ratio + 1) * (xp.cos(tilt) + xp.sin(tilt)))
    sign = xp.where(xp.sin(2 * (reference_angle - frame_angle)) < 0, -1, 1)
    return xp.stack([x, y, aspect_ratio * width, width, frame_angle + sign * tilt], axis=-1)
