"""Filters labels and detections down to what is scored."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from ossd_jax.errors import InputError
from ossd_jax.evaluation.matches import match_detections
from ossd_jax.evaluation.predictions import Predictions
from ossd_jax.formats.class_names import normalize_class_name
from ossd_jax.records import Detections, LabelSet


def filter_by_split(path: Path, dataset: LabelSet, split: str) -> LabelSet:
    """Returns the images of `dataset` that are in `split`, or every image for `all`. `path` is for the error."""
    rows = [row for row, entry in enumerate(dataset.images) if split in (entry.split, "all")]
    if not rows:
        splits = [*sorted({entry.split for entry in dataset.images} - {""}), "all"]
        raise InputError(f"{path}: no image of the split {split!r}; choose from {', '.join(splits)}")
    images = [dataset.images[row] for row in rows]
    labels = [dataset.labels[row] for row in rows]
    return dataclasses.replace(dataset, images=images, labels=labels, scores=None)


def create_class_mask(class_names: Sequence[str], selected_names: Sequence[str]) -> Bool[np.ndarray, " classes"]:
    """Returns, for each of `class_names`, whether it is one of `selected_names` in any spelling."""
    keys = set(map(normalize_class_name, selected_names))
    return np.array([normalize_class_name(name) in keys for name in class_names], bool)


def validate_class_names(path: Path, dataset: LabelSet, names: Sequence[str]) -> None:
    """Raises `InputError` unless `dataset`, read from `path`, has every class in `names`."""
    for name, is_known in zip(names, create_class_mask(names, dataset.class_names), strict=True):
        if not is_known:
            raise InputError(f"{path}: has no class {name!r}; choose from {', '.join(dataset.class_names)}")


def _drop_matches_of_other_classes(
    predictions: Predictions, is_selected: Bool[np.ndarray, " classes"], *, iou: float, axis_aligned: bool
) -> list[Detections]:
    """Returns the detections of each image without those that match a label whose class is not `is_selected`."""
    # With no label ignored, every detection is in the result.
    labels = [
        dataclasses.replace(image_labels, ignore=np.zeros(len(image_labels), bool))
        for image_labels in predictions.dataset.labels
    ]
    matches = match_detections(labels, predictions.detections, iou=iou, axis_aligned=axis_aligned)
    is_dropped = matches.hit.copy()
    is_dropped[matches.hit] = ~is_selected[matches.ground_truth.classes[matches.label[matches.hit]]]
    kept = matches.select_rows(~is_dropped)
    order = np.argsort(kept.image, kind="stable")
    starts = np.searchsorted(kept.image[order], np.arange(1, len(labels)))
    return [kept.detections[rows] for rows in np.split(order, starts)]


def filter_by_classes(
    predictions: Predictions, names: Sequence[str], *, iou: float = 0.5, axis_aligned: bool = False
) -> Predictions:
    """Returns `predictions` with only the labels and detections of the classes in `names`, as in DOTA's protocol.

    Labels of other classes are background. If the detector lacks one of `names`, its classes cannot be compared:
    all its detections are kept but those that match a label of another class, by `iou` and `axis_aligned`.
    """
    is_selected_label = create_class_mask(predictions.dataset.class_names, names)
    if create_class_mask(names, predictions.class_names).all():
        is_selected_detection = create_class_mask(predictions.class_names, names)
        kept_detections = [
            detections[is_selected_detection[detections.classes]] for detections in predictions.detections
        ]
    else:
        kept_detections = _drop_matches_of_other_classes(
            predictions, is_selected_label, iou=iou, axis_aligned=axis_aligned
        )
    labels = [image_labels[is_selected_label[image_labels.classes]] for image_labels in predictions.dataset.labels]
    return dataclasses.replace(
        predictions, dataset=dataclasses.replace(predictions.dataset, labels=labels), detections=kept_detections
    )
