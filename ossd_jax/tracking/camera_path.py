"""The camera's pose at every frame, interpolated between the sampled ones."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float, Int


@dataclasses.dataclass(frozen=True, eq=False)
class CameraPath:
    """The sampled poses of one shot."""

    times: Float[np.ndarray, " samples"]
    to_ground: Float[np.ndarray, "samples 3 3"]
    """From a frame's pixels to metres on the ground."""

    def interpolate_poses(self, times: Float[np.ndarray, " n"]) -> Float[np.ndarray, "n 3 3"]:
        """Returns the homography from pixels to the ground at each of `times`."""
        positions = np.interp(times, self.times, np.arange(len(self.times)))
        before: Int[np.ndarray, " n"] = positions.astype(int)
        after = np.minimum(before + 1, len(self.times) - 1)
        fractions = (positions - before)[:, None, None]
        return np.asarray((1 - fractions) * self.to_ground[before] + fractions * self.to_ground[after])
