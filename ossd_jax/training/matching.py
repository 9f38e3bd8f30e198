"""Assigns labels to priors."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ossd_jax.geometry.boxes import compute_axis_aligned_boxes, to_box_frame
from ossd_jax.geometry.iou import compute_paired_iou

# Added to the cost of every prior but a label's best, so that an adjacent label cannot take that one.
_NON_BEST_PENALTY = 100.0

type Priors = Float[Array, "priors 4"]
type Boxes = Float[Array, "labels 5"]
type PairValues = Float[Array, "priors labels"]
type PairMask = Bool[Array, "priors labels"]
type AssignmentRule = Callable[[Priors, Boxes], tuple[PairValues, PairMask]]
"""Returns the cost of each pair of a prior and a box, and whether the pair is allowed."""


class Targets(NamedTuple):
    """The labels of an image, padded to a fixed count. `valid` is False on padding."""

    boxes: Float[Array, "*labels 5"]
    classes: Int[Array, "*labels"]
    front_known: Bool[Array, "*labels"]
    ignore: Bool[Array, "*labels"]
    valid: Bool[Array, "*labels"]
    is_extent: Bool[Array, "*labels"] | None = None
    """See `WeakLabels`. None means False for every label."""
    class_known: Bool[Array, "*labels"] | None = None
    """See `WeakLabels`. None means True for every label."""


class Assignments(NamedTuple):
    """One entry per prior. A prior on an ignored label is neither positive nor negative."""

    label_index: Int[Array, "*priors"]
    is_positive: Bool[Array, "*priors"]
    is_negative: Bool[Array, "*priors"]


def _compute_centre_distances(priors: Priors, boxes: Boxes) -> tuple[PairValues, PairValues]:
    """Returns the distances in pixels from each prior's centre to each box's, along and across the box."""
    along, across = to_box_frame(priors[:, :1] - boxes[:, 0], priors[:, 1:2] - boxes[:, 1], boxes[:, 4])
    return jnp.abs(along), jnp.abs(across)


def compute_centre_costs(priors: Priors, boxes: Boxes) -> tuple[PairValues, PairMask]:
    """Allows the `priors` centred within 0.3 lengths along and 0.5 widths across each of `boxes` (centre sampling)."""
    along, across = _compute_centre_distances(priors, boxes)
    along = along * (1 / (0.3 * boxes[:, 2]))
    across = across * (1 / (0.5 * boxes[:, 3]))
    return along**2 + across**2, (along <= 1) & (across <= 1)


def compute_tang_costs(priors: Priors, boxes: Boxes) -> tuple[PairValues, PairMask]:
    """Allows the `priors` centred inside each of `boxes` with sides within a factor 1.5 of its (Tang, Equation 8)."""
    along, across = _compute_centre_distances(priors, boxes)
    centre_cost = 2 * jnp.maximum(along / boxes[:, 2], across / boxes[:, 3])
    size_cost = jnp.abs(jnp.log(priors[:, None, 2:] / boxes[:, 2:4])).max(axis=-1) / jnp.log(1.5)
    return jnp.maximum(centre_cost, size_cost), (centre_cost <= 1) & (size_cost <= 1)


def compute_iou_costs(priors: Priors, boxes: Boxes) -> tuple[PairValues, PairMask]:
    """Allows the `priors` whose IoU with the axis-aligned bounding box of each of `boxes` reaches 0.5 (Liu's SSD)."""
    prior_boxes = jnp.pad(priors, [(0, 0), (0, 1)])
    iou = compute_paired_iou(prior_boxes[:, None], compute_axis_aligned_boxes(boxes))
    return 1 - iou, iou >= 0.5


ASSIGNMENT_RULES: dict[str, AssignmentRule] = {
    "centre": compute_centre_costs,
    "tang": compute_tang_costs,
    "overlap": compute_iou_costs,
}


def _compute_argmin(values: PairValues, *, axis: int) -> Int[Array, " n"]:
    """Uses two min reductions, which XLA vectorizes on a CPU as it does not `jnp.argmin`."""
    indices = jax.lax.broadcasted_iota(jnp.int32, values.shape, axis)
    is_minimum = values == values.min(axis=axis, keepdims=True)
    return jnp.where(is_minimum, indices, values.shape[axis] - 1).min(axis=axis)


def find_nearest_priors(priors: Priors, boxes: Boxes) -> Int[Array, " labels"]:
    """Returns the index of the row of `priors` whose centre is nearest to that of each of `boxes`."""
    squared_distances = (priors[:, :1] - boxes[:, 0]) ** 2 + (priors[:, 1:2] - boxes[:, 1]) ** 2
    return _compute_argmin(squared_distances, axis=0)


def assign_priors(
    priors: Priors, targets: Targets, *, rule: AssignmentRule, allow_low_quality_matches: bool = True
) -> Assignments:
    """Assigns each prior the label with the lowest cost among those allowed.

    Args:
        priors: The centre and size of each prior.
        targets: The labels of one image.
        rule: A value of `ASSIGNMENT_RULES`.
        allow_low_quality_matches: Whether each label gets its best prior even if `rule` does not allow the pair.
    """
    boxes = jnp.where(targets.valid[:, None], targets.boxes, 1)
    costs, is_allowed = rule(priors, boxes)
    is_trainable = targets.valid & ~targets.ignore
    is_best = (jnp.arange(len(priors))[:, None] == _compute_argmin(costs, axis=0)) & allow_low_quality_matches
    is_candidate = is_trainable & (is_allowed | is_best)
    candidate_costs = jnp.where(is_candidate, jnp.where(is_best, costs, costs + _NON_BEST_PENALTY), jnp.inf)
    is_positive = jnp.isfinite(candidate_costs.min(axis=1))

    along, across = _compute_centre_distances(priors, boxes)
    is_on_label = is_allowed | is_best | ((along <= boxes[:, 2] / 2) & (across <= boxes[:, 3] / 2))
    is_ignored = (is_on_label & targets.valid & targets.ignore).any(axis=1)
    return Assignments(_compute_argmin(candidate_costs, axis=1), is_positive, is_negative=~is_positive & ~is_ignored)
