"""Second-stage box regression and rescoring on RoI crops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.imaging.warping import resample_image
from ossd_jax.inference.closeups import closeups
from ossd_jax.inference.engines.factory import create_engine
from ossd_jax.inference.stage_fusion import combine_stages
from ossd_jax.inference.tta import FLIP_TRANSFORMS, apply_tta_transform
from ossd_jax.inference.weights import Weights
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8


class Refiner:
    """A `SecondStage` that regresses each box again, and combines its scores with the first stage's."""

    def __init__(self, weights: Weights, engine: str) -> None:
        self._config = weights.config
        self._cascade = weights.cascade
        self._engine = create_engine(weights, engine)

    def __call__(
        self,
        image: UInt8[np.ndarray, "height width 3"],
        scale: Float[np.ndarray, 2],
        proposals: Detections,
        *,
        tta: bool,
    ) -> Detections:
        """Returns `proposals`, refined on crops of `image`, with those below `refinement_score` unchanged and last.

        `scale` converts their coordinates to the pixels of `image`.
        """
        is_refined = proposals.scores >= self._cascade.refinement_score
        if not is_refined.any():
            return proposals
        transforms = FLIP_TRANSFORMS if tta else self._cascade.refiner_transforms
        raw = self._run_network(image, scale, proposals.boxes[is_refined], transforms)
        refined = combine_stages(
            raw, proposals[is_refined], config=self._config, cascade=self._cascade, transforms=transforms
        )
        return Detections.concatenate([refined, proposals[~is_refined]])

    def _run_network(
        self,
        image: UInt8[np.ndarray, "height width 3"],
        scale: Float[np.ndarray, 2],
        boxes: Float[np.ndarray, "n 5"],
        transforms: Sequence[int],
    ) -> Float[np.ndarray, "n transforms channels"]:
        crop_shape = self._config.input_shape
        assert crop_shape
        scale_factors = np.minimum(1 / (self._cascade.finest_source * scale), 1)
        source, to_image = resample_image(image, tuple(scale_factors))
        crops = closeups(source, scale / to_image.diagonal(), boxes, crop_shape, margins=self._cascade.roi_margins)
        inputs = (apply_tta_transform(crop, transform) for crop in crops for transform in transforms)
        return np.array(list(self._engine(inputs)), float).reshape(len(boxes), len(transforms), -1)
