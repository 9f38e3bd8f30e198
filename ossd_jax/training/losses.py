"""The detector's loss (Tang, Equations 9-11), with the parts that a config selects."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from ossd_jax.errors import InputError
from ossd_jax.geometry.angles import AngleEncoding, AxisFront, Bins
from ossd_jax.geometry.boxes import compute_axis_aligned_boxes
from ossd_jax.geometry.iou import compute_paired_iou
from ossd_jax.models.box_coder import decode_boxes, encode_offsets, split_outputs
from ossd_jax.models.config import ModelConfig
from ossd_jax.training.matching import (
    ASSIGNMENT_RULES,
    Assignments,
    Priors,
    Targets,
    assign_priors,
    find_nearest_priors,
)
from ossd_jax.training.weak_labels import CAR_ASPECT_RATIO, inscribe_boxes

# Bounds on a predicted aspect ratio, so that an untrained network still gets an elongated target.
_ASPECT_RATIO_RANGE = (1.8, 6.0)
_CONFIDENCE_LOSSES = ("focal", "mined", "hit")


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """The `loss.*` keys of a training config."""

    matching: str = "centre"
    """A key of `training.matching.ASSIGNMENT_RULES`."""
    force_best: bool = True
    """Whether to allow low-quality matches: each label gets its best prior even if `matching` does not allow it."""
    confidence: str = "focal"
    """`focal`: quality focal loss against the box's IoU. `mined`: cross-entropy with hard-negative mining. `hit`:
    cross-entropy against whether the box is a true positive, which suits a refiner: it sees few easy negatives."""
    negatives_per_positive: int = 3
    smooth_below: float = 0.03
    """The beta of smooth L1: the error at which it changes from quadratic to linear."""
    confidence_weight: float = 4.0
    box_weight: float = 1.0
    overlap_weight: float = 1.0
    heading_weight: float = 0.5
    front_weight: float = 1.0
    class_weight: float = 0.3

    def __post_init__(self) -> None:
        if self.matching not in ASSIGNMENT_RULES:
            raise InputError(f"loss.matching must be one of {', '.join(ASSIGNMENT_RULES)}, got {self.matching!r}")
        if self.confidence not in _CONFIDENCE_LOSSES:
            raise InputError(f"loss.confidence must be one of {', '.join(_CONFIDENCE_LOSSES)}, got {self.confidence!r}")


def compute_smooth_l1_loss(error: Float[Array, "*shape"], *, beta: float) -> Float[Array, "*shape"]:
    """Computes `error^2 / (2 beta)` where `|error| < beta`, else `|error| - beta / 2`. Equation 10 has `beta` = 1."""
    return optax.huber_loss(error, delta=beta) / beta


def mine_hard_negatives(
    loss: Float[Array, "*batch priors"], is_negative: Bool[Array, "*batch priors"], *, count: Int[Array, "*batch"]
) -> Bool[Array, "*batch priors"]:
    """Returns a mask of the `count` priors with the highest `loss` among `is_negative` (Tang, section 3.3)."""
    order = jnp.argsort(jnp.where(is_negative, -loss, jnp.inf), axis=-1)
    rank = jnp.argsort(order, axis=-1)
    return is_negative & (rank < count[..., None])


def compute_quality_focal_loss(
    logit: Float[Array, "*shape"], quality: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """Computes the cross-entropy of `logit` against the soft target `quality`, weighted by their squared difference."""
    return optax.sigmoid_binary_cross_entropy(logit, quality) * (jax.nn.sigmoid(logit) - quality) ** 2


def compute_heading_losses(
    prediction: Float[Array, "*batch channels"],
    angle: Float[Array, "*batch"],
    front_known: Bool[Array, "*batch"],
    angle_encoding: AngleEncoding,
    *,
    smooth_l1_beta: float,
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    """Computes the angle loss, and the front loss, which is zero unless the front is encoded separately.

    Args:
        prediction: The network's encoded headings.
        angle: The ground-truth headings in radians.
        front_known: Where it is False, the smaller of the losses for `angle` and `angle + pi` is taken.
        angle_encoding: The encoding of `prediction`.
        smooth_l1_beta: See `compute_smooth_l1_loss`.
    """
    if isinstance(angle_encoding, AxisFront):
        axis_error = (prediction - angle_encoding.encode(angle))[..., :2]
        axis_loss = compute_smooth_l1_loss(axis_error, beta=smooth_l1_beta).sum(axis=-1)
        front_loss = front_known * jax.nn.softplus(-angle_encoding.compute_front_logit(prediction, angle))
        return axis_loss, front_loss

    def compute_angle_loss(target_angle: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        target = angle_encoding.encode(target_angle)
        if isinstance(angle_encoding, Bins):
            return optax.softmax_cross_entropy(prediction, target)
        return compute_smooth_l1_loss(prediction - target, beta=smooth_l1_beta).sum(axis=-1)

    forward_loss = compute_angle_loss(angle)
    reversed_loss = compute_angle_loss(angle + jnp.pi)
    angle_loss = jnp.where(front_known, forward_loss, jnp.minimum(forward_loss, reversed_loss))
    return angle_loss, jnp.zeros_like(angle_loss)


def _compute_confidence_loss(
    objectness: Float[Array, "*batch priors"],
    iou: Float[Array, "*batch priors"],
    assignments: Assignments,
    config: LossConfig,
) -> Float[Array, "*batch priors"]:
    is_positive = assignments.is_positive
    is_negative = assignments.is_negative
    if config.confidence == "focal":
        # A box with no overlap still has a target of 1/3, or scores could not start to rise.
        quality = is_positive * (1 + 2 * jax.lax.stop_gradient(iou)) / 3
        return compute_quality_focal_loss(objectness, quality) * (is_positive | is_negative)
    if config.confidence == "hit":
        target = is_positive * jnp.clip(jax.lax.stop_gradient(iou) / 0.35 - 1, 0, 1)
        return optax.sigmoid_binary_cross_entropy(objectness, target) * (is_positive | is_negative)
    loss = optax.sigmoid_binary_cross_entropy(objectness, is_positive)
    negative_count = config.negatives_per_positive * is_positive.sum(axis=-1)
    is_hard_negative = mine_hard_negatives(jax.lax.stop_gradient(loss), is_negative, count=negative_count)
    return loss * (is_positive | is_hard_negative)


def resolve_extents(
    raw: Float[Array, "priors channels"], priors: Priors, targets: Targets, model: ModelConfig
) -> Targets:
    """Replaces each extent in the `targets` of one image with the inscribed box that the prediction `raw` favours.

    An extent admits two mirror-image boxes. Under random rotations only the true one is consistent with the vehicle's
    appearance, so training towards the nearer one converges to it, even from random weights.
    """
    if targets.is_extent is None:
        return targets
    extents = jnp.where(targets.valid[:, None], targets.boxes, 1)
    nearest = find_nearest_priors(priors, extents)
    predicted = decode_boxes(split_outputs(jax.lax.stop_gradient(raw)[nearest], model), priors[nearest], model)
    predicted_ratio = jnp.clip(predicted[:, 2] / jnp.maximum(predicted[:, 3], 1e-3), *_ASPECT_RATIO_RANGE)
    # The geometric mean with a car's ratio lets buses be longer, while the prediction cannot confirm its own drift.
    aspect_ratio = jnp.sqrt(predicted_ratio * CAR_ASPECT_RATIO)
    inscribed = inscribe_boxes(extents, aspect_ratio=aspect_ratio, reference_angle=predicted[:, 4])
    return targets._replace(boxes=jnp.where(targets.is_extent[:, None] & ~targets.ignore[:, None], inscribed, extents))


def compute_detection_losses(
    raw: Float[Array, "batch priors channels"], priors: Priors, targets: Targets, model: ModelConfig, config: LossConfig
) -> dict[str, Float[Array, ""]]:
    """Assigns labels to priors, and computes the weighted loss terms, each divided by the batch's positive count.

    Args:
        raw: The network's outputs.
        priors: The priors of one image.
        targets: The padded labels, with a leading batch axis.
        model: Defines the channels of `raw`.
        config: Selects and weights the terms.
    """
    targets = jax.vmap(lambda image_raw, labels: resolve_extents(image_raw, priors, labels, model))(raw, targets)
    assign_image = functools.partial(
        assign_priors, priors, rule=ASSIGNMENT_RULES[config.matching], allow_low_quality_matches=config.force_best
    )
    assignments = jax.vmap(assign_image)(targets)
    ground_truth = jax.vmap(_gather_targets)(targets, assignments.label_index)
    return compute_assigned_losses(raw, priors, ground_truth, assignments, model, config)


def _gather_targets(targets: Targets, label_index: Int[Array, " priors"]) -> Targets:
    gathered: Targets = jax.tree.map(lambda column: column[label_index], targets)
    return gathered


def compute_assigned_losses(
    raw: Float[Array, "*batch priors channels"],
    priors: Priors,
    ground_truth: Targets,
    assignments: Assignments,
    model: ModelConfig,
    config: LossConfig,
) -> dict[str, Float[Array, ""]]:
    """Computes the terms of `compute_detection_losses` where `ground_truth` and `assignments` have a row per prior."""
    boxes = jnp.where(assignments.is_positive[..., None], ground_truth.boxes, 1)
    if model.heading == "none":
        boxes = compute_axis_aligned_boxes(boxes)

    outputs = split_outputs(raw, model)
    # An encoded heading of all zeros, as dead features give, has no angle, and the gradient of atan2 there is NaN.
    safe_heading = jnp.where((outputs.heading == 0).all(axis=-1, keepdims=True), 1, outputs.heading)
    predicted_boxes = decode_boxes(outputs._replace(heading=safe_heading), priors, model)
    iou = compute_paired_iou(predicted_boxes, boxes)
    offset_errors = outputs.offsets - encode_offsets(boxes, priors, model)
    beta = config.smooth_below
    heading_loss, front_loss = compute_heading_losses(
        outputs.heading, boxes[..., 4], ground_truth.front_known, model.angle_encoding, smooth_l1_beta=beta
    )
    class_loss = optax.softmax_cross_entropy_with_integer_labels(outputs.class_logits, ground_truth.classes)
    if ground_truth.class_known is not None:
        class_loss *= ground_truth.class_known
    positive_terms = {
        "box": config.box_weight * compute_smooth_l1_loss(offset_errors, beta=beta).sum(axis=-1),
        "overlap": config.overlap_weight * (1 - iou),
        "heading": config.heading_weight * heading_loss,
        "front": config.front_weight * front_loss,
        "class": config.class_weight * class_loss,
    }
    terms = {name: jnp.where(assignments.is_positive, loss, 0) for name, loss in positive_terms.items()}
    confidence_loss = _compute_confidence_loss(outputs.objectness, iou, assignments, config)
    terms["confidence"] = config.confidence_weight * confidence_loss
    positive_count = jnp.maximum(assignments.is_positive.sum(), 1)
    return {name: loss.sum() / positive_count for name, loss in terms.items()}
