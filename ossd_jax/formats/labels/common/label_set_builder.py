"""Construction of a `LabelSet` from the per-box columns that readers produce."""

from __future__ import annotations

import dataclasses
import itertools
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.class_names import find_classless_boxes, index_class_names
from ossd_jax.geometry.boxes import wrap_angle
from ossd_jax.records import ImageEntry, Labels, LabelSet

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int


CLASSLESS_WARNING = "boxes with no class, marked as ignored"


def format_warning(description: str, locations: Sequence[object]) -> list[str]:
    """Returns one warning with `description`, the number of `locations` and the first, or none if there are none."""
    if not len(locations):
        return []
    prefix = "first: " if len(locations) > 1 else ""
    return [f"{description}: {len(locations):,} ({prefix}{locations[0]})"]


def _deduplicate_images(images: Sequence[ImageEntry]) -> tuple[list[ImageEntry], list[int]]:
    """Returns the first entry for each path and split, and the index among those of each of `images`."""
    unique_images: list[ImageEntry] = []
    key_indices: dict[tuple[Path, str], int] = {}
    for entry in images:
        if (entry.path, entry.split) not in key_indices:
            key_indices[entry.path, entry.split] = len(unique_images)
            unique_images.append(entry)
    return unique_images, [key_indices[entry.path, entry.split] for entry in images]


def _check_duplicates(
    images: Sequence[ImageEntry], unique_indices: Sequence[int], label_files: Sequence[Path], references: Sequence[str]
) -> None:
    """Raises InputError if two `label_files`, or two different `references`, resolve to one image."""
    first_files: dict[int, Path] = {}
    for index, file, entry in zip(unique_indices, label_files, images, strict=False):
        if first_files.setdefault(index, file) != file:
            raise InputError(f"{file}: labels {entry.name}, and so does {first_files[index]}; pass one of them")
    first_references: dict[int, str] = {}
    for index, reference, file, entry in zip(unique_indices, references, label_files, images, strict=False):
        reference = posixpath.normpath(reference.replace("\\", "/"))
        if first_references.setdefault(index, reference) != reference:
            raise InputError(
                f"{file}: {first_references[index]} and {reference} both resolve to the image {entry.name}; "
                "give the image files the names or directories that they have in the labels"
            )


def build_label_set(
    images: Sequence[ImageEntry],
    image_indices: Int[np.ndarray, " n"] | Sequence[int],
    boxes: Float[np.ndarray, "n 5"],
    names: Sequence[str],
    *,
    front_known: Bool[np.ndarray, " n"] | Sequence[bool] | bool = False,
    ignore: Bool[np.ndarray, " n"] | Sequence[bool] | bool = False,
    label_files: Sequence[Path] = (),
    references: Sequence[str] = (),
    declared: Sequence[str] = (),
    unlabelled_images: Sequence[ImageEntry] = (),
    scores: Float[np.ndarray, " n"] | None = None,
    warnings: Sequence[str] = (),
    has_rotated_format: bool = False,
) -> LabelSet:
    """Groups `boxes` by image.

    Args:
        images: The labelled images. Entries with the same path and split are merged.
        image_indices: The index into `images` of each box.
        boxes: The boxes of all images.
        names: The class name of each box. A box with an empty name is ignored if other boxes have a class.
        front_known: Whether the angle points to the front, for each box or for all.
        ignore: Whether the box is ignored, for each box or for all.
        label_files: The label file of each image. If given, it is an error for two files to label one image.
        references: The path or URL by which its label file names each image. If given, it is an error for two
            different references to resolve to one image.
        declared: The class names that come first, in this order. The others follow in sorted order.
        unlabelled_images: The images that have no label file.
        scores: The score of each box, if they are detections.
        warnings: The reader's warnings.
        has_rotated_format: See `LabelSet.has_rotated_format`.
    """
    classes, class_names = index_class_names(names, declared=declared)
    classless_rows = find_classless_boxes(names)
    classless_boxes = tuple(images[image_indices[row]].name for row in classless_rows)
    ignore = np.array(np.broadcast_to(ignore, len(names)), bool)
    ignore[classless_rows] = True
    front_known = np.broadcast_to(np.asarray(front_known, bool), len(names))

    unlabelled_images = [dataclasses.replace(entry, has_label_file=False) for entry in unlabelled_images]
    unique_images, unique_indices = _deduplicate_images([*images, *unlabelled_images])
    _check_duplicates(images, unique_indices, label_files, references)

    image_indices = np.array(unique_indices, int)[np.asarray(image_indices, int)]
    order = np.argsort(image_indices, kind="stable")
    labels = Labels(boxes, classes, front_known, ignore)[order]
    labels.boxes[:, 4] = wrap_angle(labels.boxes[:, 4])
    end_rows = np.cumsum(np.bincount(image_indices, minlength=len(unique_images))).tolist()
    image_slices = [slice(start, end) for start, end in itertools.pairwise([0, *end_rows])]
    return LabelSet(
        unique_images,
        [labels[rows] for rows in image_slices],
        class_names,
        scores=None if scores is None else [scores[order[rows]] for rows in image_slices],
        notes=(
            *warnings,
            *format_warning("images with no label file", [entry.name for entry in unlabelled_images]),
            *format_warning(CLASSLESS_WARNING, classless_boxes),
        ),
        has_rotated_format=has_rotated_format,
        classless_boxes=classless_boxes,
    )
