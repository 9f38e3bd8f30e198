"""The interface that every second stage implements."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import numpy as np

from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8


class SecondStage(Protocol):
    """A network that updates each of the first stage's detections from a crop around it."""

    def __call__(
        self,
        image: UInt8[np.ndarray, "height width 3"],
        scale: Float[np.ndarray, 2],
        proposals: Detections,
        *,
        tta: bool,
    ) -> Detections:
        """Returns one updated detection for each of `proposals`, in the same order and coordinates.

        Args:
            image: The image that the crops are extracted from.
            scale: The factors along x and y that convert the coordinates of `proposals` to pixels of `image`.
            proposals: The first stage's detections.
            tta: Whether to apply test-time augmentation, if the stage supports it.
        """
