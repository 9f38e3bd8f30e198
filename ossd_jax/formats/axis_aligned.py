"""Recognition of label sources whose boxes are axis-aligned extents, and so say nothing of a vehicle's angle."""

import math

import numpy as np

from ossd_jax.records import Labels, LabelSet

MAX_AXIS_OFFSET = math.radians(0.05)
"""Covers the rounding of stored corners and angles. A box that was rotated by hand is further from an axis."""
MIN_ALIGNED_FRACTION = 0.95
"""Below 1, so that a few boxes rotated by accident do not change the result."""
MIN_BOX_COUNT = 20
"""The number of boxes on an axis that outweighs `LabelSet.has_rotated_format`."""


def is_axis_aligned(dataset: LabelSet) -> bool:
    """Returns whether the boxes of `dataset`, one label source, are axis-aligned extents of vehicles at any angle.

    That holds if at least 95% of the boxes lie exactly on an image axis and have no known front. In a format made for
    rotated boxes, it takes `MIN_BOX_COUNT` boxes: a few vehicles may well be parked along the axes.
    Ignored boxes and boxes with no area do not count.
    """
    labels = Labels.concatenate(dataset.labels)
    labels = labels[~labels.ignore & (labels.boxes[:, 2:4].min(axis=1) > 0)]
    if len(labels) < (MIN_BOX_COUNT if dataset.has_rotated_format else 1):
        return False
    axis_offsets = np.abs((labels.boxes[:, 4] + math.pi / 4) % (math.pi / 2) - math.pi / 4)
    is_aligned = (axis_offsets <= MAX_AXIS_OFFSET) & ~labels.front_known
    return bool(is_aligned.mean() >= MIN_ALIGNED_FRACTION)
