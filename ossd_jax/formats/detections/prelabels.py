"""Detections as labels, to correct in an annotation tool or to score elsewhere."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ossd_jax.formats.detections.registry import get_output_metadata
from ossd_jax.formats.detections.results import DetectionResults
from ossd_jax.formats.labels.registry import check_label_output, write_labels
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.records import Detections, ImageEntry, Labels, LabelSet

MIN_KNOWN_FRONT_SCORE = 0.9
"""The front score from which a front is marked as known, so that training does not learn from uncertain fronts."""


def check_prelabels(
    path: Path, entries: Sequence[ImageEntry], class_names: tuple[str, ...], *, format: str, policy: OutputPolicy
) -> None:
    """Raises InputError unless `policy` lets `write_prelabels` write the labels of `entries` to `path`."""
    dataset = LabelSet(entries, [Labels.empty() for _ in entries], class_names)
    check_label_output(dataset, path, format=format, policy=policy)


def _convert_to_labels(detections: Detections) -> Labels:
    return Labels(
        boxes=detections.boxes,
        classes=detections.classes,
        front_known=detections.front_scores >= MIN_KNOWN_FRONT_SCORE,
        ignore=np.zeros(len(detections), bool),
    )


def write_prelabels(path: Path, results: DetectionResults, *, format: str, policy: OutputPolicy) -> None:
    """Writes `results` to `path` in the label `format`, under the overwrite `policy`."""
    labels = [_convert_to_labels(image.detections) for image in results.images]
    dataset = LabelSet([image.entry for image in results.images], labels, results.class_names)
    scores = [image.detections.scores for image in results.images]
    write_labels(dataset, path, format=format, scores=scores, policy=policy, metadata=get_output_metadata(results))
