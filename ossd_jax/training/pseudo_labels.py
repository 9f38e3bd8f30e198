"""Rules that merge a teacher's detections into axis-aligned labels and unlabelled images.

The results are model-labelled, and for training only. All functions are pure NumPy.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ossd_jax.evaluation.matches import MatchResult, match_detections
from ossd_jax.formats.class_names import normalize_class_name
from ossd_jax.records import Detections
from ossd_jax.training.weak_labels import WeakLabels

MIN_TEACHER_SCORE = 0.1
"""A label confirms that the vehicle exists, so a detection with this low a score can still orient it."""
MIN_FRONT_SCORE = 0.8
"""The teacher's front is used from this `front_score` on."""

# Multiples of the teacher's score threshold. A detection between them is neither a positive nor background.
_IGNORE_SCORE_FACTOR = 0.7
_POSITIVE_SCORE_FACTOR = 1.15
_MAX_POSITIVE_SCORE = 0.95
# The weight of the teacher's length and width against the label's extent in the least-squares fit.
_TEACHER_SIZE_WEIGHT = 1.0
# A class needs this many labels or detections before its statistics are used.
_MIN_SAMPLE_COUNT = 5
_MIN_CLASS_PURITY = 0.85
_MIN_CLASS_PRECISION = 0.25
_MIN_CLASS_RECALL = 0.5


class ClassMapping(NamedTuple):
    """What each of the teacher's classes means to the student. Every field has one entry per teacher class."""

    student_class: Int[np.ndarray, " classes"]
    class_known: Bool[np.ndarray, " classes"]
    """False where the teacher's class spans several of the student's."""
    is_positive: Bool[np.ndarray, " classes"]
    is_background: Bool[np.ndarray, " classes"]
    """True where the labelled images leave such objects unlabelled. A class that is neither is ignored."""


def compute_score_limits(score_threshold: float) -> tuple[float, float]:
    """Returns the scores from which a teacher with `score_threshold` is uncertain, and from which it is confident."""
    confident_score = min(_POSITIVE_SCORE_FACTOR * score_threshold, _MAX_POSITIVE_SCORE)
    return _IGNORE_SCORE_FACTOR * score_threshold, confident_score


def _fit_sizes(extents: Float[np.ndarray, "n 5"], boxes: Float[np.ndarray, "n 5"]) -> Float[np.ndarray, "n 2"]:
    """Returns lengths and widths that fit `extents` at the angles of `boxes`, regularized towards `boxes`.

    The regularization is essential near 45 degrees, where an extent determines only the sum of length and width.
    """
    cos, sin = np.abs(np.cos(boxes[:, 4])), np.abs(np.sin(boxes[:, 4]))
    sizes = boxes[:, 2:4]
    # The unknowns are relative size changes and the residuals relative extent errors, so the fit is scale-invariant.
    projection = np.stack([cos, sin, sin, cos], axis=-1).reshape(-1, 2, 2)
    jacobian = projection * sizes[:, None, :] / extents[:, 2:4, None]
    residual = 1 - jacobian.sum(axis=-1, keepdims=True)
    normal_matrix = jacobian.mT @ jacobian + _TEACHER_SIZE_WEIGHT * np.eye(2)
    relative_change = np.linalg.solve(normal_matrix, jacobian.mT @ residual)[..., 0]
    return np.asarray(sizes * (1 + relative_change))


def fit_rotated_boxes(labels: WeakLabels, detections: Detections) -> WeakLabels:
    """Replaces each axis-aligned extent in `labels` that one of `detections` matches with a rotated box.

    The box has the label's centre and class, the detection's angle, and a size between the two. Unmatched labels stay
    extents, which the loss resolves from the student's own prediction.

    Args:
        labels: The labels of one image.
        detections: The teacher's detections in that image, down to `MIN_TEACHER_SCORE`.
    """
    extent_rows = np.flatnonzero(labels.is_extent & ~labels.ignore)
    matches = match_detections([labels[extent_rows].to_labels()], [detections], axis_aligned=True)
    rows = extent_rows[matches.label[matches.hit]]
    matched = matches.detections[matches.hit]

    boxes = labels.boxes.copy()
    front_known = labels.front_known.copy()
    is_extent = labels.is_extent.copy()
    boxes[rows, 2:4] = _fit_sizes(labels.boxes[rows], matched.boxes)
    boxes[rows, 4] = matched.boxes[:, 4]
    front_known[rows] = matched.front_scores >= MIN_FRONT_SCORE
    is_extent[rows] = False
    return dataclasses.replace(labels, boxes=boxes, front_known=front_known, is_extent=is_extent)


def infer_class_mapping(
    matches: MatchResult, *, teacher_classes: Sequence[str], student_classes: Sequence[str]
) -> ClassMapping:
    """Maps each teacher class to the student class of the same name, or else to the one that it matches in the labels.

    Args:
        matches: The teacher's confident detections, matched against labelled training images.
        teacher_classes: The names that the detections' classes index.
        student_classes: The names that the labels' classes index.
    """
    confusion = np.zeros((len(teacher_classes), len(student_classes)), int)
    matched_classes = matches.ground_truth.classes[matches.label[matches.hit]]
    np.add.at(confusion, (matches.detections.classes[matches.hit], matched_classes), 1)
    match_counts = confusion.sum(axis=1)
    detection_counts = np.bincount(matches.detections.classes, minlength=len(teacher_classes))

    teacher_keys = np.array([normalize_class_name(name) for name in teacher_classes])
    student_keys = np.array([normalize_class_name(name) for name in student_classes])
    same_name = teacher_keys[:, None] == student_keys
    has_name = same_name.any(axis=1)

    is_imprecise = match_counts < _MIN_CLASS_PRECISION * detection_counts
    is_background = ~has_name & is_imprecise & (detection_counts >= _MIN_SAMPLE_COUNT)
    return ClassMapping(
        student_class=np.where(has_name, same_name.argmax(axis=1), confusion.argmax(axis=1)),
        class_known=has_name | (confusion.max(axis=1) >= _MIN_CLASS_PURITY * match_counts),
        is_positive=has_name | (~is_background & (match_counts >= _MIN_SAMPLE_COUNT)),
        is_background=is_background,
    )


def find_undetected_classes(matches: MatchResult) -> Int[np.ndarray, " n"]:
    """Returns the student classes of which the teacher misses most labels in `matches`.

    Pseudo-labels would teach the student that the objects of such a class are background.
    """
    label_counts = np.bincount(matches.ground_truth.classes)
    detected_counts = np.bincount(matches.ground_truth.classes[~matches.false_negative], minlength=len(label_counts))
    return np.flatnonzero((label_counts >= _MIN_SAMPLE_COUNT) & (detected_counts < _MIN_CLASS_RECALL * label_counts))


def create_pseudo_labels(detections: Detections, mapping: ClassMapping, *, score_threshold: float) -> WeakLabels:
    """Returns the labels of an unlabelled image: confident detections are positives, and uncertain ones are ignored.

    Args:
        detections: The teacher's detections in that image.
        mapping: From `infer_class_mapping`.
        score_threshold: The teacher's own threshold.
    """
    uncertain_score, confident_score = compute_score_limits(score_threshold)
    kept = detections[(detections.scores >= uncertain_score) & ~mapping.is_background[detections.classes]]
    is_positive = (kept.scores >= confident_score) & mapping.is_positive[kept.classes]
    return WeakLabels(
        boxes=kept.boxes.astype(float),
        classes=mapping.student_class[kept.classes],
        front_known=is_positive & (kept.front_scores >= MIN_FRONT_SCORE),
        ignore=~is_positive,
        is_extent=np.zeros(len(kept), bool),
        class_known=mapping.class_known[kept.classes],
    )
