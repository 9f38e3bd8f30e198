"""Corrects rotated labels with a teacher's detections. The results are model-labelled, and for training only."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from ossd_jax.evaluation.box_pairs import find_nearby_pairs
from ossd_jax.evaluation.matches import match_detections
from ossd_jax.geometry.boxes import wrap_angle
from ossd_jax.records import Detections, Labels
from ossd_jax.training.pseudo_labels import MIN_FRONT_SCORE

# An image's offset is regularized towards the dataset's, as if this many more of its vehicles had that offset.
_PRIOR_SAMPLE_COUNT = 3


def add_pseudo_fronts(labels: Labels, teacher: Detections) -> Labels:
    """Returns `labels` with each unknown front taken from the detections `teacher`, where those are confident."""
    matches = match_detections([labels], [teacher])
    is_confident = matches.detections.front_scores >= MIN_FRONT_SCORE
    confident = matches.select_rows(matches.hit & ~matches.front_known & is_confident)
    rows = np.flatnonzero(~labels.ignore)[confident.label]
    boxes = labels.boxes.copy()
    boxes[rows, 4] = wrap_angle(boxes[rows, 4] + np.pi * (confident.heading_error > 90))
    front_known = labels.front_known.copy()
    front_known[rows] = True
    return dataclasses.replace(labels, boxes=boxes, front_known=front_known)


def _compute_centre_offsets(labels: Labels, teacher: Detections) -> Float[np.ndarray, "n 2"]:
    matches = match_detections([labels], [teacher], iou=0.3)
    matched_labels = matches.ground_truth[matches.label[matches.hit]]
    return matches.detections.boxes[matches.hit, :2] - matched_labels.boxes[:, :2]


def correct_label_offsets(labels: Sequence[Labels], teacher: Sequence[Detections]) -> list[Labels]:
    """Returns the `labels` of each image, translated by their median offset to its detections in `teacher`.

    Segmentation masks are often off by a fraction of a pixel. Random rotations turn that into noise in every direction.
    """
    offsets = [_compute_centre_offsets(*pair) for pair in zip(labels, teacher, strict=True)]
    dataset_offset = np.median(np.concatenate([np.zeros((_PRIOR_SAMPLE_COUNT, 2)), *offsets]), axis=0)
    prior_samples = [dataset_offset] * _PRIOR_SAMPLE_COUNT
    corrected = []
    for image_labels, image_offsets in zip(labels, offsets, strict=True):
        offset = np.median([*image_offsets, *prior_samples], axis=0)
        corrected.append(image_labels.replace_boxes(image_labels.boxes + np.pad(offset, (0, 3))))
    return corrected


def blend_teacher_boxes(labels: Labels, teacher: Detections) -> Labels:
    """Returns `labels` with each box averaged with its match in `teacher`. The fronts are unchanged."""
    matches = match_detections([labels], [teacher])
    has_similar_axis = np.abs(matches.heading_error - 90) > 45
    matches = matches.select_rows(matches.hit & has_similar_axis)
    rows = np.flatnonzero(~labels.ignore)[matches.label]
    boxes = labels.boxes.copy()
    difference = matches.detections.boxes - boxes[rows]
    difference[:, 4] = wrap_angle(2 * difference[:, 4]) / 2
    boxes[rows] += difference / 2
    return labels.replace_boxes(boxes)


def find_hard_examples(labels: Labels, student: Detections, teacher: Detections) -> Float[np.ndarray, "n 2"]:
    """Returns the positions of the false positives and false negatives of `student` that `teacher` does not share.

    Where both disagree with `labels`, the labels are often wrong.
    """
    student_matches = match_detections([labels], [student])
    teacher_matches = match_detections([labels], [teacher])
    false_positives = student_matches.detections.boxes[~student_matches.hit]
    shared_rows, _ = find_nearby_pairs(
        false_positives, np.zeros(len(false_positives), int), teacher.boxes, np.zeros(len(teacher), int)
    )
    is_student_error = student_matches.false_negative & ~teacher_matches.false_negative
    false_negatives = student_matches.ground_truth.boxes[is_student_error]
    return np.concatenate([np.delete(false_positives, shared_rows, axis=0), false_negatives])[:, :2]
