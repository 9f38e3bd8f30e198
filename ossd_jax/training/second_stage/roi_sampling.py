"""Assigns labels to the proposals of a first stage, and creates the refiner's batches from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from ossd_jax.evaluation.box_pairs import find_overlapping_pairs
from ossd_jax.geometry.boxes import transform_boxes
from ossd_jax.inference.closeups import closeups, own_priors, seen_from
from ossd_jax.inference.tta import apply_tta_transform, get_inverse_transform
from ossd_jax.records import Detections, Labels
from ossd_jax.training.augment import AugmentConfig, augment_appearance
from ossd_jax.training.weak_labels import WeakLabels

_MIN_POSITIVE_IOU = 0.25
# A proposal is dropped above this intersection over minimum area with an ignored label, unless it is a true positive.
_MAX_IGNORED_INTERSECTION = 0.4
_TRUE_POSITIVE_IOU = 0.5
# Background with this score is sampled as often as a vehicle, and more often the higher it scores, up to a limit.
_UNIT_WEIGHT_SCORE = 0.2
_MAX_WEIGHT_SCORE = 0.6
# The vehicles of one dense image are similar, so above this count each gets a lower weight.
_DENSE_LABEL_COUNT = 10
# The centre in widths, the logs of the sides, and the angle in radians.
_JITTER_STDDEVS = (0.07, 0.07, 0.06, 0.06, 0.05)
# Indices of TTA transforms.
_IDENTITY = 0
_FLIP_Y = 2


class Proposals(NamedTuple):
    """The candidate RoIs of one image."""

    boxes: Float[np.ndarray, "n 5"]
    label_indices: Int[np.ndarray, " n"]
    """The row of the image's labels, or -1 for background."""
    sampling_weights: Float[np.ndarray, " n"]
    """How often each is sampled, relative to the proposals of any image."""


class RoiSample(NamedTuple):
    """Some proposals of one image, in pixels at the model's GSD."""

    image: UInt8[np.ndarray, "height width 3"]
    scale: Float[np.ndarray, " 2"]
    """Converts pixels at the model's GSD to those of `image`, along x and y."""
    boxes: Float[np.ndarray, "n 5"]
    ground_truth: Labels
    """One row for each box. `ignore` marks background, where the other fields are placeholders."""


def label_proposals(detections: Detections, labels: Labels) -> Proposals:
    """Assigns each of `detections` to the one of `labels` with the highest IoU, or to background.

    The labels are proposals too, so that the refiner also trains on the first stage's false negatives.
    """
    is_usable = ~labels.ignore & (labels.boxes[:, 2:4].min(axis=1) > 0)
    boxes = np.concatenate([detections.boxes, labels.boxes[is_usable]]).astype(float)
    scores = np.concatenate([detections.scores, np.ones(is_usable.sum())])
    pairs = find_overlapping_pairs(boxes, np.zeros(len(boxes), int), labels.boxes, np.zeros(len(labels), int))
    iou = pairs.iou * is_usable[pairs.columns]

    best_iou = np.zeros(len(boxes))
    np.maximum.at(best_iou, pairs.rows, iou)
    is_match = (iou == best_iou[pairs.rows]) & (iou > _MIN_POSITIVE_IOU)
    label_indices = np.full(len(boxes), -1)
    label_indices[pairs.rows[is_match]] = pairs.columns[is_match]

    is_ignored_pair = labels.ignore[pairs.columns] & (pairs.intersection_over_min > _MAX_IGNORED_INTERSECTION)
    ignored_counts = np.bincount(pairs.rows[is_ignored_pair], minlength=len(boxes))
    is_kept = (ignored_counts == 0) | (best_iou >= _TRUE_POSITIVE_IOU)

    is_positive = label_indices >= 0
    weights = (np.minimum(scores, _MAX_WEIGHT_SCORE) / _UNIT_WEIGHT_SCORE) ** 1.5
    weights[is_positive] = 1 + labels.front_known[label_indices[is_positive]]
    weights *= max(is_usable.sum() / _DENSE_LABEL_COUNT, 1) ** -0.3
    return Proposals(boxes[is_kept], label_indices[is_kept], weights[is_kept])


def _jitter_boxes(boxes: Float[np.ndarray, "n 5"], rng: np.random.Generator) -> Float[np.ndarray, "n 5"]:
    """Returns `boxes` with Gaussian noise, half of them rotated by 180 degrees."""
    noise = rng.normal(0, _JITTER_STDDEVS, boxes.shape)
    jittered = boxes.copy()
    jittered[:, :2] += noise[:, :2] * boxes[:, 3:4]
    jittered[:, 2:4] *= np.exp(noise[:, 2:4])
    jittered[:, 4] += noise[:, 4] + np.pi * rng.integers(2, size=len(boxes))
    return jittered


def create_roi_batch(
    samples: Sequence[RoiSample],
    rng: np.random.Generator,
    *,
    shape: tuple[int, int],
    margins: tuple[float, float],
    config: AugmentConfig,
) -> dict[str, Any]:
    """Returns a batch for the refiner, with random box jitter, flips, scale errors and photometric augmentation.

    Args:
        samples: The proposals, each of which becomes one row.
        rng: The source of every random draw.
        shape: The height and width of a crop.
        margins: How far a crop exceeds its box's length and width, in pixels at the model's GSD.
        config: The strength of the augmentations.
    """
    images, priors, target_boxes = [], [], []
    for sample in samples:
        scale_factor = config.zoom ** rng.uniform(-1, 1)
        box_scale = [scale_factor] * 4 + [1]
        rois = _jitter_boxes(sample.boxes * box_scale, rng)
        transform_index = int(rng.choice([_FLIP_Y, _IDENTITY])) if config.turn else _IDENTITY
        for crop in closeups(sample.image, sample.scale / scale_factor, rois, shape, margins=margins):
            images.append(apply_tta_transform(augment_appearance(crop, config, rng), transform_index))
        priors.append(own_priors(rois))
        relative_boxes = seen_from(rois, sample.ground_truth.boxes * box_scale)
        target_boxes.append(transform_boxes(relative_boxes, get_inverse_transform(transform_index)))
    labels = WeakLabels.concatenate([WeakLabels.from_labels(sample.ground_truth) for sample in samples])
    return {
        "image": np.stack(images),
        "priors": np.concatenate(priors, dtype=np.float32),
        "boxes": np.concatenate(target_boxes, dtype=np.float32),
        "classes": labels.classes.astype(np.int32),
        "front_known": labels.front_known,
        "class_known": labels.class_known,
        "positive": ~labels.ignore,
    }
