"""The colour scale for speed, which the annotated video and the page share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from ossd_jax.imaging.drawing import Colour
from ossd_jax.tracking.smoothing import Track

if TYPE_CHECKING:
    from jaxtyping import Float, Int

KMH_PER_MPS = 3.6
SPEED_COLOURS: tuple[Colour, ...] = (
    (255, 64, 96),
    (255, 140, 50),
    (255, 220, 50),
    (150, 240, 90),
    (50, 225, 215),
    (120, 165, 255),
)
"""From slow to fast. All are bright enough to show on asphalt."""
PARKED_COLOUR: Colour = (200, 205, 210)


class SpeedScale(NamedTuple):
    """Bins of `step_kmh` each, one per colour. The last has no upper limit."""

    step_kmh: int

    @classmethod
    def from_tracks(cls, tracks: Sequence[Track]) -> Self:
        """Returns the scale, in multiples of 5 km/h, that spans the top speeds of nine in ten moving `tracks`."""
        top_speeds = [track.speeds.max() for track in tracks if track.is_moving] or [0]
        return cls(5 * max(math.ceil(np.quantile(top_speeds, 0.9) * KMH_PER_MPS / len(SPEED_COLOURS) / 5), 1))

    def get_levels(self, speeds: Float[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Returns the index into `SPEED_COLOURS` of each of `speeds`, in metres per second."""
        return np.minimum(speeds * KMH_PER_MPS // self.step_kmh, len(SPEED_COLOURS) - 1).astype(int)
