"""A submission to DOTA's Task 1: a file Task1_CLASS.txt for each class, of `image score x1 y1 ... x4 y4`."""

from pathlib import Path

import numpy as np

from ossd_jax.formats.labels.common.directory_writer import DirectoryContent, create_unique_stems
from ossd_jax.formats.labels.common.label_set_builder import build_label_set
from ossd_jax.formats.labels.common.polygons import convert_quads_to_boxes, normalize_to_long_edge
from ossd_jax.formats.labels.common.result_images import find_result_images
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.labels.common.text_parser import CORNER_COLUMNS, read_text_table
from ossd_jax.formats.labels.dota import format_class_names, format_corners, hyphenate_class_names
from ossd_jax.geometry.boxes import box_corners
from ossd_jax.records import LabelSet

PREFIX = "Task1_"


def read_dota_task1(source: LabelSource) -> LabelSet:
    """Reads the result files of `source`. Each file's name gives its class."""
    table = read_text_table(source.files, ["image", "score", *CORNER_COLUMNS], text_columns=["image"])
    classes = [file.stem[len(PREFIX) :] or "vehicle" for file in source.files]
    stems = table.get_strings("image")
    image_indices = {stem: index for index, stem in enumerate(dict.fromkeys(stems))}
    return build_label_set(
        find_result_images(source, list(image_indices), default_suffix=".png"),
        [image_indices[stem] for stem in stems],
        normalize_to_long_edge(convert_quads_to_boxes(table.parse_points())),
        [classes[file_index] for file_index in table.file_indices.tolist()],
        declared=classes,
        scores=table.parse_numbers("score"),
        warnings=table.warnings,
        has_rotated_format=True,
    )


def serialize_dota_task1(dataset: LabelSet, path: Path) -> DirectoryContent:
    """Returns the directory `path` with `dataset`, without ignored boxes. The default score is 1."""
    lines: list[list[str]] = [[] for _ in dataset.class_names]
    scores = dataset.scores or [np.ones(len(labels)) for labels in dataset.labels]
    stems = hyphenate_class_names(create_unique_stems(dataset.images), path)
    for stem, labels, image_scores in zip(stems, dataset.labels, scores, strict=True):
        image_scores = image_scores[~labels.ignore]
        labels = labels[~labels.ignore]
        corners = format_corners(box_corners(labels.boxes))
        for class_index, score, points in zip(labels.classes.tolist(), image_scores.tolist(), corners, strict=True):
            lines[class_index].append(f"{stem} {score:.6f} {points}\n")
    names = format_class_names(dataset.class_names, path)
    return DirectoryContent(
        path, {f"{PREFIX}{name}.txt": "".join(text) for name, text in zip(names, lines, strict=True)}
    )
