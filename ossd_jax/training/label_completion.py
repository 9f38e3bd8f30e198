"""The teacher's pass over the training images, which completes their labels."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from ossd_jax.evaluation.matches import match_detections
from ossd_jax.inference.detector import Detector
from ossd_jax.inference.weights import BUNDLED_WEIGHTS_DIRECTORY, Weights
from ossd_jax.records import Detections
from ossd_jax.training import pseudo_labels
from ossd_jax.training.detection_cache import load_detections, save_detections
from ossd_jax.training.examples import ExampleRef
from ossd_jax.training.label_correction import (
    add_pseudo_fronts,
    blend_teacher_boxes,
    correct_label_offsets,
    find_hard_examples,
)
from ossd_jax.training.training_data import TrainingData
from ossd_jax.training.weak_labels import WeakLabels

_LOGGER = logging.getLogger(__name__)
CACHE_DIRECTORY = "pseudo_labels"
# Slightly below typical score thresholds, since a near error is a hard example too.
_MIN_CORRECTION_SCORE = 0.4
# Images with rotated labels on which the teacher's classes and recall are measured.
_REFERENCE_IMAGE_COUNT = 200


def choose_teacher(config: ConfigDict, records: Sequence[ExampleRef]) -> str:
    """Returns the name or path of the teacher for `records`, or "" for none.

    The default teacher never adds a licence: it is `accurate` for a run that starts from a bundled model, the starting
    weights for any other, and none for a run from scratch.
    """
    if config.teacher or all(record.label_kind == "rotated" for record in records):
        return str(config.teacher)
    bundled_names = {path.stem for path in BUNDLED_WEIGHTS_DIRECTORY.glob("*.safetensors")}
    return "accurate" if config.init in bundled_names else str(config.init)


def _detect_cached(
    weights: Weights, records: Sequence[ExampleRef], *, datasets: Sequence[str], path: Path
) -> dict[ExampleRef, Detections]:
    """Returns the detections of `weights` in each of `records`, from the cache file `path` if that is current."""
    images = [(record.image_id, record.index, float(record.gsd)) for record in records]
    key = hashlib.sha256(json.dumps([weights.build_header(), datasets, images]).encode()).hexdigest()
    detections = load_detections(path, key=key)
    if detections is None:
        detector = Detector(weights)
        detections = [
            detector.detect_without_validation(record.load().image, record.gsd, pseudo_labels.MIN_TEACHER_SCORE)
            for record in tqdm(records, f"running the {path.stem}", leave=False, disable=None)
        ]
        if jax.process_index() == 0:
            save_detections(path, detections, key=key)
    return dict(zip(records, detections, strict=True))


def _filter_by_score(detections: Detections, min_score: float) -> Detections:
    return detections[detections.scores >= min_score]


def _correct_rotated_labels(
    records: Sequence[ExampleRef],
    teacher_detections: Mapping[ExampleRef, Detections],
    student_detections: Mapping[ExampleRef, Detections],
    *,
    correct_boxes: bool,
) -> dict[ExampleRef, ExampleRef]:
    """Maps each of `records` to a copy with the teacher's fronts and the student's hard examples."""
    detections = [_filter_by_score(teacher_detections[record], _MIN_CORRECTION_SCORE) for record in records]
    labels = list(map(add_pseudo_fronts, [record.labels for record in records], detections))
    if correct_boxes:
        labels = list(map(blend_teacher_boxes, correct_label_offsets(labels, detections), detections))
    corrected = {}
    for record, image_labels, image_detections in zip(records, labels, detections, strict=True):
        hard_examples = record.hard_examples
        if record in student_detections:
            student = _filter_by_score(student_detections[record], _MIN_CORRECTION_SCORE)
            hard_examples = find_hard_examples(record.labels, student, image_detections)
        corrected[record] = dataclasses.replace(record, labels=image_labels, hard_examples=hard_examples)
    front_count = sum(
        int(new.labels.front_known.sum() - old.labels.front_known.sum()) for old, new in corrected.items()
    )
    hard_example_count = sum(len(record.hard_examples) for record in corrected.values())
    print(f"The teacher added {front_count} fronts, and found {hard_example_count} hard examples")
    return corrected


def _orient_axis_aligned_labels(
    records: Sequence[ExampleRef], detections: Mapping[ExampleRef, Detections]
) -> dict[ExampleRef, ExampleRef]:
    """Maps each of `records` to a copy whose labels are rotated boxes where `detections` match, and else extents."""
    oriented = {}
    label_count = 0
    extent_count = 0
    for record in records:
        labels = WeakLabels.from_axis_aligned(record.labels)
        labels = pseudo_labels.fit_rotated_boxes(labels, detections.get(record, Detections.empty()))
        oriented[record] = dataclasses.replace(record, labels=labels)
        label_count += int((~labels.ignore).sum())
        extent_count += int((labels.is_extent & ~labels.ignore).sum())
    print(
        f"Axis-aligned labels: {label_count - extent_count} oriented by the teacher, "
        f"{extent_count} learnt from their extents"
    )
    return oriented


def _label_unlabelled_images(
    records: Sequence[ExampleRef],
    detections: Mapping[ExampleRef, Detections],
    *,
    teacher: Weights | None,
    class_names: Sequence[str],
) -> dict[ExampleRef, ExampleRef]:
    """Maps each of `records` to a pseudo-labelled copy. The result is empty if there is no usable teacher."""
    if teacher is None:
        _LOGGER.warning(
            f"skipping {len(records)} unlabelled images: a run without init has no teacher; "
            "set --config.teacher=accurate to pseudo-label them, which adds its licence terms"
        )
        return {}
    labelled = [record for record in detections if record.label_kind != "unlabelled"]
    matches = match_detections(
        [record.labels for record in labelled],
        [detections[record] for record in labelled],
        axis_aligned=[record.label_kind == "axis_aligned" for record in labelled],
    )
    uncertain_score, confident_score = pseudo_labels.compute_score_limits(teacher.score_threshold)
    undetected_classes = pseudo_labels.find_undetected_classes(matches.filter_by_score(uncertain_score))
    if len(undetected_classes):
        names = ", ".join(class_names[index] for index in undetected_classes)
        _LOGGER.warning(
            f"skipping {len(records)} unlabelled images: the teacher misses most labels of {names}; "
            "to use them, train again with --config.init set to this run's workdir"
        )
        return {}
    mapping = pseudo_labels.infer_class_mapping(
        matches.filter_by_score(confident_score),
        teacher_classes=teacher.config.class_names,
        student_classes=class_names,
    )
    pseudo_labelled = {}
    for record in records:
        labels = pseudo_labels.create_pseudo_labels(
            detections[record], mapping, score_threshold=teacher.score_threshold
        )
        pseudo_labelled[record] = dataclasses.replace(record, labels=labels)
    ignore = np.concatenate([record.labels.ignore for record in pseudo_labelled.values()])
    print(f"Pseudo-labelled {len(records)} images: {(~ignore).sum()} vehicles, {ignore.sum()} ignored detections")
    return pseudo_labelled


def complete_labels(
    data: TrainingData, config: ConfigDict, *, teacher: Weights | None, student: Weights | None, workdir: Path
) -> list[ExampleRef]:
    """Returns the training records with labels that the loss can use. The validation split is never touched.

    Args:
        data: The images, with their labels as read.
        config: The training config. Rotated labels are corrected only by a teacher that `config.teacher` names.
        teacher: The weights that `choose_teacher` names, if any.
        student: The pretrained starting weights, if any, whose errors become hard examples.
        workdir: The run's directory, which caches the detections.
    """
    rotated, axis_aligned, unlabelled = (
        [record for record in data.training if record.label_kind == kind]
        for kind in ("rotated", "axis_aligned", "unlabelled")
    )

    def detect_records(weights: Weights, records: Sequence[ExampleRef], role: str) -> dict[ExampleRef, Detections]:
        return _detect_cached(weights, records, datasets=data.datasets, path=workdir / CACHE_DIRECTORY / f"{role}.npz")

    teacher_inputs = axis_aligned + unlabelled
    if config.teacher:
        teacher_inputs += rotated
    elif unlabelled:
        teacher_inputs += rotated[:: len(rotated) // _REFERENCE_IMAGE_COUNT + 1]
    detections = detect_records(teacher, teacher_inputs, "teacher") if teacher else {}

    completed = {record: record for record in rotated}
    if config.teacher and rotated:
        student_detections = detect_records(student, rotated, "student") if student else {}
        completed = _correct_rotated_labels(rotated, detections, student_detections, correct_boxes=config.teacher_boxes)
    if axis_aligned:
        completed |= _orient_axis_aligned_labels(axis_aligned, detections)
    if unlabelled:
        completed |= _label_unlabelled_images(unlabelled, detections, teacher=teacher, class_names=data.class_names)
    return [completed[record] for record in data.training if record in completed]
