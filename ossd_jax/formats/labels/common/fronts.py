"""Recognition of angles that look like headings but come from a convention that gives only the axis."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float


MIN_HEADING_COUNT = 8
"""Eight uniformly random headings lie in one half circle 6% of the time, and twenty 0.004% of the time."""
HALF_CIRCLE_WARNING = "the angles all lie in a half circle, so fronts are read as unknown (see convert --trust_fronts)"

_TOLERANCE = math.radians(0.05)


def is_within_half_circle(angles: Float[np.ndarray, " n"], *, min_count: int = MIN_HEADING_COUNT) -> bool:
    """Returns whether there are at least `min_count` `angles`, in radians, and all lie in one half circle.

    Tools that store an axis use such a range, as in [0, 180) or [-90, 90] degrees. Real headings fill the circle.
    """
    if len(angles) < max(min_count, 1):
        return False
    angles = np.sort(angles % math.tau)
    gaps = np.diff(angles, append=angles[0] + math.tau)
    # Two gaps of 180 degrees are two opposite headings, as on a straight road.
    return bool((gaps >= math.pi - _TOLERANCE).sum() == 1)
