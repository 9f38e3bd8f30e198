"""Fuses the refiner's outputs with the first stage's proposals, for both the Detector and the ONNX export."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.geometry.angles import logit, sigmoid
from ossd_jax.geometry.boxes import AnyArray, transform_boxes
from ossd_jax.inference.box_voting import average_boxes
from ossd_jax.inference.cascade import CascadeConfig
from ossd_jax.inference.closeups import own_priors, placed_in
from ossd_jax.inference.tta import get_inverse_transform
from ossd_jax.models.box_coder import decode_boxes, split_outputs
from ossd_jax.models.config import ModelConfig
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Float


def combine_stages(
    raw: Float[AnyArray, "n transforms channels"],
    proposals: Detections,
    *,
    config: ModelConfig,
    cascade: CascadeConfig,
    transforms: Sequence[int],
) -> Detections:
    """Returns `proposals`, updated by the refiner. It takes NumPy or JAX arrays, so that the ONNX export can trace it.

    Args:
        raw: The refiner's output for each proposal's RoI crop, under each of `transforms`.
        proposals: The first stage's detections.
        config: The refiner's configuration.
        cascade: The weights of the two stages.
        transforms: The flips that were applied to the crops.
    """
    xp = raw.__array_namespace__()
    outputs = split_outputs(raw, config)
    flipped_boxes = decode_boxes(outputs, own_priors(proposals.boxes)[:, None], config)
    inverse_transforms = enumerate(map(get_inverse_transform, transforms))
    tta_boxes = xp.stack([transform_boxes(flipped_boxes[:, index], matrix) for index, matrix in inverse_transforms], 1)
    tta_front_scores = config.angle_encoding.compute_front_score(outputs.heading)
    boxes, front_scores = average_boxes(tta_boxes, tta_front_scores, xp.ones(tta_boxes.shape[:2]))

    # A proposal faces +x in its RoI frame.
    proposal_sign = xp.where(xp.cos(boxes[:, 4]) < 0, -1, 1)
    refiner_weight, proposal_weight = cascade.front_weights
    front_logits = refiner_weight * logit(front_scores) + proposal_weight * proposal_sign * logit(
        proposals.front_scores
    )
    angles = boxes[:, 4] + np.pi * (front_logits < 0)
    boxes = xp.concat([boxes[:, :4], angles[:, None]], axis=1)

    refiner_weight, proposal_weight = cascade.score_weights
    scores = sigmoid(refiner_weight * outputs.objectness.mean(axis=1) + proposal_weight * logit(proposals.scores))
    classes = outputs.class_logits.mean(axis=1).argmax(axis=-1)
    return Detections(placed_in(proposals.boxes, boxes), scores, classes, sigmoid(abs(front_logits)))
