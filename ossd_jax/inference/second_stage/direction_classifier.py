"""The second stage of Tang's baseline, which classifies the direction of each axis-aligned detection."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, UInt8

from ossd_jax.imaging.warping import warp_image
from ossd_jax.inference.weights import Weights
from ossd_jax.models.direction_classifier import CROP_SIZE, DIRECTION_ENCODING, DirectionClassifier
from ossd_jax.records import Detections

_BATCH_SIZE = 32
_CONTEXT_RATIO = 1.25


def extract_vehicle_crop(
    image: UInt8[np.ndarray, "height width 3"], box: Float[np.ndarray, "5"]
) -> UInt8[np.ndarray, "size size 3"]:
    """Returns the classifier's input: a square of `image` around the axis-aligned `box`, with some context."""
    scale = CROP_SIZE / (_CONTEXT_RATIO * max(*box[2:4], 1))
    matrix = np.column_stack([scale * np.eye(2), CROP_SIZE / 2 - scale * box[:2]])
    return warp_image(image, matrix, CROP_SIZE)


@jax.jit
def _compute_logits(variables: dict[str, Any], crops: UInt8[np.ndarray, "batch size size 3"]) -> Any:
    channel_count = len(variables["params"]["conv1"]["bias"])
    return DirectionClassifier(channel_count).apply(variables, crops)


class DirectionStage:
    """A `SecondStage` that keeps each box's centre and size, and aligns its long edge with one of eight directions."""

    def __init__(self, weights: Weights) -> None:
        self._variables = dict(jax.device_put(weights.variables["classifier"]))

    def __call__(
        self,
        image: UInt8[np.ndarray, "height width 3"],
        scale: Float[np.ndarray, "2"],
        proposals: Detections,
        *,
        tta: bool,
    ) -> Detections:
        """Returns `proposals` with headings. Tang's baseline has no test-time augmentation, so `tta` is ignored."""
        image_boxes = proposals.boxes * [*scale, *scale, 1]
        logits = np.zeros((len(proposals), DIRECTION_ENCODING.size))
        crops = np.zeros((_BATCH_SIZE, CROP_SIZE, CROP_SIZE, 3), np.uint8)
        for start in range(0, len(proposals), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            count = len(image_boxes[rows])
            crops[:count] = [extract_vehicle_crop(image, box) for box in image_boxes[rows]]
            logits[rows] = np.asarray(_compute_logits(self._variables, crops))[:count]

        sizes = proposals.boxes[:, 2:4]
        angles = DIRECTION_ENCODING.decode(logits)
        boxes = np.column_stack([proposals.boxes[:, :2], sizes.max(axis=1), sizes.min(axis=1), angles])
        return dataclasses.replace(proposals, boxes=boxes, front_scores=DIRECTION_ENCODING.compute_front_score(logits))
