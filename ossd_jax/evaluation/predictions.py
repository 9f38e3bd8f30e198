"""The detections to be scored, from running a model or from reading a file."""

import dataclasses
import itertools
import operator
import os
import time
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from ossd_jax.errors import InputError
from ossd_jax.formats.detections.csv_table import DetectionTable, read_detections
from ossd_jax.formats.image_list import IMAGE_SUFFIXES
from ossd_jax.formats.labels.common.label_set_builder import format_warning
from ossd_jax.formats.labels.format_detection import CORRUPT, EMPTY, detect_format
from ossd_jax.formats.labels.registry import read_labels
from ossd_jax.formats.overwrite import read_output_metadata
from ossd_jax.inference.detector import Detector
from ossd_jax.inference.scanning.scanner import detect_in_file
from ossd_jax.records import Detections, ImageEntry, LabelSet

AP_MIN_SCORE = 0.05
"""AP covers the detections from this score, unless the user chooses another."""
# How far above the intended minimum the lowest score of a complete table may lie.
_SCORE_TOLERANCE = 0.05


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """The detections of one model on each image of `dataset`."""

    name: str
    dataset: LabelSet
    detections: Sequence[Detections]
    """One entry for each image of `dataset`."""
    class_names: tuple[str, ...]
    threshold: float
    """The operating threshold: the lowest score that the model reports by default."""
    seconds_per_image: float | None = None
    warnings: tuple[str, ...] = ()
    cut_at: float | None = None
    """The score at which a threshold has cut a table. AP cannot be computed from such a table."""
    has_fronts: bool = True
    """False for a format that stores only the axis of each detection."""


def run_detector(
    name: str, detector: Detector, dataset: LabelSet, *, min_score: float, tta: bool = False
) -> Predictions:
    """Runs `detector` on each image of `dataset`, and returns the predictions under `name`.

    `min_score` and `tta` are those of `detect_in_file`. The time per image runs from file to boxes, and excludes a
    warm-up call in which the network is compiled.
    """
    images = dataset.images
    detect_in_file(detector, images[0], min_score=min_score, tta=tta)
    start_time = time.perf_counter()
    progress_bar = tqdm(images, name, leave=False, unit="image", delay=1, disable=None)
    detections = [detect_in_file(detector, entry, min_score=min_score, tta=tta) for entry in progress_bar]
    seconds = (time.perf_counter() - start_time) / len(images)
    return Predictions(
        name, dataset, detections, detector.class_names, max(detector.score_threshold, min_score), seconds
    )


def _split_path(name: str | Path) -> tuple[str, ...]:
    """Splits `name` at slashes and backslashes, since a table may have been written on Windows."""
    return PureWindowsPath(name).parts


def _count_common_suffix(a: Sequence[str], b: Sequence[str]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, reversed(a), reversed(b))))


def _pair_images(path: Path, names: Sequence[str], images: Sequence[ImageEntry]) -> dict[Path, str]:
    """Returns the table's name for the path of each of `images` that the table at `path` has.

    Names pair by file name, or else by stem. Among equals, the directories with the longest common suffix decide.
    """
    image_parts = [_split_path(os.path.abspath(entry.path)) for entry in images]  # noqa: PTH100
    by_file_name: dict[str, list[int]] = {}
    by_stem: dict[str, list[int]] = {}
    for index, entry in enumerate(images):
        by_file_name.setdefault(image_parts[index][-1], []).append(index)
        by_stem.setdefault(entry.path.stem, []).append(index)

    candidates_by_image: dict[int, list[tuple[tuple[bool, int], str]]] = {}
    for name in names:
        table_path = PureWindowsPath(name)
        is_exact = table_path.name in by_file_name
        stem = table_path.stem if table_path.suffix.lower() in IMAGE_SUFFIXES else table_path.name
        candidates = by_file_name[table_path.name] if is_exact else by_stem.get(stem, [])
        directories = table_path.parts[:-1]
        similarity = {index: _count_common_suffix(directories, image_parts[index][:-1]) for index in candidates}
        max_similarity = max(similarity.values(), default=0)
        best_indices = [index for index in candidates if similarity[index] == max_similarity]
        if len(best_indices) > 1:
            raise InputError(
                f"{path}: {name} could be {images[best_indices[0]].name} or {images[best_indices[1]].name}"
            )
        if best_indices:
            candidates_by_image.setdefault(best_indices[0], []).append(((is_exact, max_similarity), name))

    for index, ranked_names in candidates_by_image.items():
        ranked_names.sort(reverse=True)
        if len(ranked_names) > 1 and ranked_names[0][0] == ranked_names[1][0]:
            raise InputError(
                f"{path}: both {ranked_names[0][1]} and {ranked_names[1][1]} could be {images[index].name}"
            )
    return {images[index].path: ranked_names[0][1] for index, ranked_names in candidates_by_image.items()}


def _read_results(path: Path, reference: LabelSet) -> tuple[DetectionTable, bool, tuple[str, ...]]:
    """Returns the detections at `path`, whether their format stores fronts, and the reader's warnings."""
    if not path.is_dir() and path.suffix.lower() != ".json" and detect_format(path) in ("csv", None, EMPTY, CORRUPT):
        return read_detections(path), True, ()
    results = read_labels(path, reference=reference)
    if results.scores is None:
        raise InputError(f"{path}: its boxes have no scores; --detections takes a detector's output")
    images = {}
    for entry, labels, scores in zip(results.images, results.labels, results.scores, strict=True):
        if len(labels):
            images[str(entry.path)] = Detections(labels.boxes, scores, labels.classes, np.full(len(labels), 0.5))
    has_fronts = any(labels.front_known.any() for labels in results.labels)
    return DetectionTable(images, results.class_names), has_fronts, results.notes


def find_score_cut(
    scores: Float[np.ndarray, " n"], *, min_score: float, recorded_threshold: float | None = None
) -> float | None:
    """Returns the score at which a threshold has cut a table, or None if the table reaches down far enough for AP.

    Args:
        scores: All scores of the table, from 0 to 1 or in percent.
        min_score: The score from which detections are counted. Below `AP_MIN_SCORE` it has no effect.
        recorded_threshold: The threshold that the table was written with, if known. Otherwise the lowest score is
            used, since a detector's scores run down to nearly 0.
    """
    score_range = 100 if scores.max(initial=0) > 1 else 1
    threshold = float(scores.min(initial=score_range if recorded_threshold is None else recorded_threshold))
    limit = max(min_score, AP_MIN_SCORE * score_range) + _SCORE_TOLERANCE * score_range
    return threshold if threshold > limit else None


def read_predictions(
    path: Path, dataset: LabelSet, *, reference: LabelSet | None = None, min_score: float = 0.0
) -> Predictions:
    """Reads a detector's output for the images of `dataset`. Detections on other images are left out.

    Args:
        path: A detection CSV, or a file or directory of scored boxes in a format that `read_labels` reads.
        dataset: The labels to score against.
        reference: All the labels, if `dataset` is one split of them. Image names are resolved against these.
        min_score: Detections with lower scores are left out.
    """
    reference = reference or dataset
    table, has_fronts, reader_warnings = _read_results(path, reference)
    table_names = _pair_images(path, list(table.images), reference.images)
    if table.images and not table_names:
        table_example = next(iter(table.images))
        label_example = dataset.images[0].path.name
        raise InputError(
            f"{path}: none of its images is labelled; it has {table_example}, and the labels have {label_example}"
        )

    detections = []
    absent_names = []
    for entry, labels in zip(dataset.images, dataset.labels, strict=True):
        image_detections = table.images[table_names[entry.path]] if entry.path in table_names else Detections.empty()
        detections.append(image_detections[image_detections.scores >= min_score])
        if entry.path not in table_names and not labels.ignore.all():
            absent_names.append(entry.name)
    paired_names = set(table_names.values())
    unlisted_names = [name for name in table.images if name not in paired_names]
    warnings = (
        *reader_warnings,
        *format_warning(f"{path}: images that the labels do not list, left out with their detections", unlisted_names),
        *format_warning(f"{path}: images with vehicles and no detection, counted as false negatives", absent_names),
    )
    scores = Detections.concatenate(list(table.images.values())).scores
    metadata = read_output_metadata(path)
    cut_at = find_score_cut(scores, min_score=min_score, recorded_threshold=metadata.get("min_score"))
    threshold = cut_at or max(min_score, metadata.get("score_threshold", 0.0))
    return Predictions(
        str(path),
        dataset,
        detections,
        table.class_names,
        threshold,
        warnings=warnings,
        cut_at=cut_at,
        has_fronts=has_fronts,
    )
