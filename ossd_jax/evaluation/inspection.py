"""Checks a labelled dataset for defects: the analysis behind `ossd inspect`."""

import dataclasses
import hashlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ossd_jax.errors import InputError
from ossd_jax.formats.axis_aligned import is_axis_aligned
from ossd_jax.formats.georeference import read_georeference
from ossd_jax.formats.image_list import is_file
from ossd_jax.formats.labels.common.image_sizes import describe_size_mismatch
from ossd_jax.formats.labels.common.polygons import compute_visible_fraction
from ossd_jax.formats.rasters.images import read_image_size
from ossd_jax.records import ImageEntry, Labels, LabelSet

# Plausible median box lengths, in metres.
_VEHICLE_LENGTH_RANGE = (2.0, 30.0)
# Wider than `_VEHICLE_LENGTH_RANGE`, so that a dataset of motorcycles or road trains still trains.
_TRAINABLE_LENGTH_RANGE = (1.0, 40.0)
# A defect in more of the boxes than this is a fault of the export, and not of single labels.
_MAX_DEFECTIVE_FRACTION = 0.25
_MIN_FATAL_BOX_COUNT = 5


class DatasetIssue(NamedTuple):
    """One type of defect, and the locations at which it occurs."""

    description: str
    locations: Sequence[str]


@dataclasses.dataclass(frozen=True, eq=False)
class DatasetReport:
    """The result of `inspect_labels`."""

    dataset: LabelSet
    labels: Labels
    """The labels of all images, concatenated."""
    image_indices: Int[np.ndarray, " boxes"]
    is_readable: Bool[np.ndarray, " images"]
    gsd: Float[np.ndarray, " images"]
    """Metres per pixel, from the labels or a georeference. NaN where unknown."""
    problems: list[DatasetIssue]
    fatal_problems: list[DatasetIssue]
    """The `problems` that would ruin a model trained on the dataset."""


def _group_across_splits(keys: Iterable[Hashable], images: Sequence[ImageEntry]) -> list[list[ImageEntry]]:
    """Groups `images` by their non-empty `keys`, and returns the groups that span several splits."""
    groups: dict[Hashable, list[ImageEntry]] = {}
    for key, entry in zip(keys, images, strict=True):
        if key and entry.split:
            groups.setdefault(key, []).append(entry)
    return [group for group in groups.values() if len({entry.split for entry in group}) > 1]


def _hash_file(entry: ImageEntry) -> bytes:
    with entry.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _find_split_problems(
    images: Sequence[ImageEntry], is_readable: Bool[np.ndarray, " images"]
) -> Iterator[DatasetIssue]:
    """Yields the files and scenes that are in two splits. Only files of equal size are hashed and compared."""
    keys = [
        entry.path.stat().st_size if has_header else entry.path
        for entry, has_header in zip(images, is_readable, strict=True)
    ]
    candidates = [entry for group in _group_across_splits(keys, images) for entry in group]
    copies = _group_across_splits(
        [_hash_file(entry) if is_file(entry.path) else entry.path for entry in candidates], candidates
    )
    locations = [", ".join(f"{entry.name} ({entry.split})" for entry in group) for group in copies]
    yield DatasetIssue("images in two splits", locations)
    scene_groups = _group_across_splits((entry.scene for entry in images), images)
    yield DatasetIssue("scenes in two splits", [group[0].scene for group in scene_groups])


def _find_box_problems(
    dataset: LabelSet,
    labels: Labels,
    image_indices: Int[np.ndarray, " boxes"],
    is_outside: Bool[np.ndarray, " boxes"],
    gsd: Float[np.ndarray, " images"],
) -> Iterator[tuple[DatasetIssue, bool]]:
    """Yields each type of problem with the boxes, and whether it is fatal."""

    def get_locations(rows: Bool[np.ndarray, " boxes"]) -> list[str]:
        centres = zip(image_indices[rows].tolist(), labels.boxes[rows, :2].tolist(), strict=True)
        return [f"{dataset.images[image_index].name} at ({x:.0f}, {y:.0f})" for image_index, (x, y) in centres]

    def is_widespread(is_defective: Bool[np.ndarray, " boxes"]) -> bool:
        count = int((is_defective & ~labels.ignore).sum())
        return count >= _MIN_FATAL_BOX_COUNT and count > _MAX_DEFECTIVE_FRACTION * int((~labels.ignore).sum())

    boxes = labels.boxes
    is_empty = boxes[:, 2:4].min(axis=1) < 0.5
    yield DatasetIssue("empty boxes", get_locations(is_empty)), is_widespread(is_empty)
    yield DatasetIssue("boxes outside their image", get_locations(is_outside)), is_widespread(is_outside)
    keys = np.column_stack([image_indices, boxes[:, :4].round(), np.degrees(boxes[:, 4]).round() % 180])
    order = np.lexsort(keys.T)
    is_repeated = np.zeros(len(boxes), bool)
    is_repeated[order[1:]] = (keys[order[1:]] == keys[order[:-1]]).all(axis=1)
    yield DatasetIssue("duplicate boxes", get_locations(is_repeated)), False
    is_sideways = labels.front_known & ~labels.ignore & ~is_empty & (boxes[:, 3] > 1.2 * boxes[:, 2])
    yield DatasetIssue("boxes whose front is a long side", get_locations(is_sideways)), is_widespread(is_sideways)
    lengths = (boxes[:, 2] * gsd[image_indices])[~labels.ignore]
    lengths = lengths[~np.isnan(lengths)]
    if not len(lengths):
        return
    median = np.median(lengths)
    if not _VEHICLE_LENGTH_RANGE[0] <= median <= _VEHICLE_LENGTH_RANGE[1]:
        problem = DatasetIssue(
            "implausible box sizes, so the gsd may be wrong", [f"the median length is {median:.3g} m"]
        )
        yield problem, not _TRAINABLE_LENGTH_RANGE[0] <= median <= _TRAINABLE_LENGTH_RANGE[1]


def _find_coverage_problems(dataset: LabelSet, box_count: int) -> Iterator[DatasetIssue]:
    """Yields the annotations that `dataset` lacks: angles, label files and classes."""
    if is_axis_aligned(dataset):
        cause = ", so the export may have lost the angles" if dataset.has_rotated_format else ""
        yield DatasetIssue(f"sources with axis-aligned boxes{cause}", [f"all {box_count:,} boxes"])
    yield DatasetIssue(
        "images with no label file", [entry.name for entry in dataset.images if not entry.has_label_file]
    )
    yield DatasetIssue("boxes with no class", list(dataset.classless_boxes))


def _find_class_problem(names: Sequence[str]) -> DatasetIssue:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault("".join(filter(str.isalnum, name.casefold())), []).append(name)
    similar_names = [", ".join(group) for group in groups.values() if len(group) > 1]
    return DatasetIssue("classes that differ only in case or punctuation", similar_names)


def inspect_labels(dataset: LabelSet) -> DatasetReport:
    """Returns the defects of `dataset`. Reads the header of each image, but not its pixels."""
    missing_names = []
    read_errors = []
    size_mismatches = []
    is_readable = np.zeros(len(dataset.images), bool)
    gsd = np.full(len(dataset.images), np.nan)
    outside_masks = [np.zeros(0, bool)]
    for index, (entry, labels) in enumerate(zip(dataset.images, dataset.labels, strict=True)):
        size = entry.size
        gsd[index] = entry.gsd or np.nan
        if not is_file(entry.path):
            missing_names.append(entry.name)
        else:
            try:
                size = read_image_size(entry.path)
                georeference = read_georeference(entry.path)
            except InputError as error:
                read_errors.append(str(error))
            else:
                is_readable[index] = True
                gsd[index] = entry.gsd or (georeference.gsd if georeference else np.nan)
                if mismatch := describe_size_mismatch(entry, size):
                    size_mismatches.append(f"{entry.name} {mismatch}")
        outside_masks.append(
            compute_visible_fraction(labels.boxes, *size) == 0 if size else np.zeros(len(labels), bool)
        )
    labels = Labels.concatenate(dataset.labels)
    image_indices = np.arange(len(gsd)).repeat(np.array([len(image_labels) for image_labels in dataset.labels], int))
    image_problems = [
        DatasetIssue("missing images", missing_names),
        DatasetIssue("images that cannot be read", read_errors),
        DatasetIssue("images of another size than their labels state", size_mismatches),
    ]
    box_problems = list(_find_box_problems(dataset, labels, image_indices, np.concatenate(outside_masks), gsd))
    problems = [
        *image_problems,
        *_find_split_problems(dataset.images, is_readable),
        *(problem for problem, _ in box_problems),
        *_find_coverage_problems(dataset, len(labels)),
        _find_class_problem(dataset.class_names),
    ]
    fatal_problems = [*image_problems, *(problem for problem, is_fatal in box_problems if is_fatal)]
    return DatasetReport(
        dataset,
        labels,
        image_indices,
        is_readable,
        gsd,
        problems=[problem for problem in problems if problem.locations],
        fatal_problems=[problem for problem in fatal_problems if problem.locations],
    )
