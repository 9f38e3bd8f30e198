"""DOTA's labels: a file for each image, of `x1 y1 ... x4 y4 class difficult` in pixels.

DOTA's annotators began each box at the front left, so that its first edge is the front. Other tools write the format
with corners in any order, and with no `imagesource:` line. So a front is trusted only under that line, and only where
the first edge is a short one, and only if the headings fill more than a half circle, which they cannot when a converter
has sorted the corners by position. The writer starts a box with no known front on a long edge.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.class_names import normalize_class_name
from ossd_jax.formats.image_list import is_file
from ossd_jax.formats.labels.common.directory_writer import DirectoryContent, create_unique_stems
from ossd_jax.formats.labels.common.fronts import HALF_CIRCLE_WARNING, MIN_HEADING_COUNT, is_within_half_circle
from ossd_jax.formats.labels.common.label_set_builder import build_label_set, format_warning
from ossd_jax.formats.labels.common.polygons import convert_quads_to_boxes, normalize_to_long_edge
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.labels.common.text_parser import CORNER_COLUMNS, is_number, read_text_table
from ossd_jax.formats.text.csv_tables import parse_float
from ossd_jax.formats.text.text_files import read_text
from ossd_jax.geometry.boxes import box_corners
from ossd_jax.records import ImageEntry, Labels, LabelSet

if TYPE_CHECKING:
    from jaxtyping import Float


DOTA_CLASS_NAMES = (
    *("plane", "ship", "storage-tank", "baseball-diamond", "tennis-court", "basketball-court", "ground-track-field"),
    *("harbor", "bridge", "large-vehicle", "small-vehicle", "helicopter", "roundabout", "soccer-ball-field"),
    *("swimming-pool", "container-crane", "airport", "helipad"),
)
"""As DOTA's tools spell them, in the order in which Ultralytics numbers them."""

_WRITER_SIGNATURE = re.compile(r"imagesource:unknown\ngsd:\S+\n(?:(?:-?\d+\.\d{3} ){8}|\Z)")
"""How `serialize_dota` starts a file."""
_MIN_LONG_EDGE_FRACTION = 0.2
_FRONTLESS_CLASSES = frozenset(
    {"airport", "basketball-court", "bridge", "container-crane", "ground-track-field", "helipad", "roundabout"}
    | {"soccer-ball-field", "storage-tank", "swimming-pool", "tennis-court"}
)
"""DOTA's classes whose first corner is only the top left one."""


def _get_dota_name(name: str) -> str:
    """Returns DOTA's spelling of the class `name`, or `name` if it is not one of DOTA's classes."""
    hyphenated = normalize_class_name(name).replace("_", "-")
    return hyphenated if hyphenated in DOTA_CLASS_NAMES else name


def _repair_fields(fields: list[str]) -> list[str]:
    """Adds the optional last field, and joins a class name that has spaces and no numbers."""
    if len(fields) < 9 or (len(fields) > 10 and is_number(fields[8])):
        return fields
    *words, difficult = fields[8:] if len(fields) > 9 and is_number(fields[-1]) else [*fields[8:], "0"]
    return fields if len(words) > 1 and any(map(is_number, words)) else [*fields[:8], " ".join(words), difficult]


def _find_entry(source: LabelSource, file: Path, header: list[tuple[int, str]]) -> ImageEntry:
    entry = source.find_entry(file, file.stem, f"{file.stem}.png")
    for line_number, line in header:
        key, _, value = (part.strip(" \t;,") for part in line.lower().partition(":"))
        if key == "gsd" and value not in ("", "null", "none"):
            gsd = parse_float(value) if is_number(value) else math.nan
            if not 0 < gsd < math.inf:
                raise InputError(
                    f"{file}, line {line_number}: gsd is {value[:40]!r}; it must be positive, in metres per pixel"
                )
            entry = dataclasses.replace(entry, gsd=gsd)
    return entry


def _has_sorted_corners(boxes: Float[np.ndarray, "n 5"], files: Sequence[Path]) -> bool:
    """Returns whether the corners of `boxes`, read from `files`, start by position and not at the front.

    DOTA's annotators never start on a long edge, so where many boxes do, fewer headings are evidence enough.
    """
    starts_short = boxes[:, 2] > boxes[:, 3]
    min_count = 1 if (~starts_short).sum() >= _MIN_LONG_EDGE_FRACTION * len(boxes) else MIN_HEADING_COUNT
    if not is_within_half_circle(boxes[starts_short, 4], min_count=min_count):
        return False
    return not all(_WRITER_SIGNATURE.match(read_text(file)) for file in files)


def read_dota(source: LabelSource) -> LabelSet:
    """Reads the DOTA label files of `source`."""
    table = read_text_table(
        source.files, [*CORNER_COLUMNS, "class", "difficult"], text_columns=["class"], repair_fields=_repair_fields
    )
    images = [_find_entry(source, file, header) for file, header in zip(table.files, table.headers, strict=True)]
    has_image_source = np.array(
        [any(line.lower().startswith("imagesource") for _, line in header) for header in table.headers], bool
    )
    boxes = convert_quads_to_boxes(table.parse_points())
    names = table.get_strings("class")
    numeric_names = {name for name in set(names) if re.match(r"-?\d*[.,]\d+(\W|$)", name)}
    if numeric_names:
        table.raise_on_rows(np.isin(names, list(numeric_names)), "expected a class name, got a fractional number")
    frontless_names = {name for name in set(names) if _get_dota_name(name) in _FRONTLESS_CLASSES}
    may_have_front = has_image_source[table.file_indices] & np.array(
        [name not in frontless_names for name in names], bool
    )
    has_sorted_corners = _has_sorted_corners(boxes[may_have_front], table.files)
    headerless_files = [
        table.files[file_index] for file_index in np.unique(table.file_indices) if not has_image_source[file_index]
    ]
    return build_label_set(
        images,
        table.file_indices,
        normalize_to_long_edge(boxes),
        names,
        front_known=may_have_front & (boxes[:, 2] > boxes[:, 3]) & (not has_sorted_corners),
        ignore=table.parse_numbers("difficult") != 0,
        label_files=table.files,
        has_rotated_format=True,
        unlabelled_images=source.find_unlabelled_images(images),
        warnings=[
            *table.warnings,
            *format_warning("files with no imagesource: line, whose fronts are read as unknown", headerless_files),
            *([f"{source.path}: {HALF_CIRCLE_WARNING}"] if has_sorted_corners else []),
        ],
    )


def hyphenate_class_names(names: Sequence[str], path: Path) -> list[str]:
    """Returns `names` with hyphens for white space and separators. A collision is an error that names `path`."""
    words = ["-".join(name.translate(str.maketrans(",;/\\\0", "     ")).split()) or "-" for name in names]
    if len(set(words)) < len(words):
        duplicate = next(word for word in words if words.count(word) > 1)
        raise InputError(f"{path}: a DOTA name must be one word, and two names would both become {duplicate!r}")
    return words


def format_class_names(names: Sequence[str], path: Path) -> list[str]:
    """Returns the class `names` to write to `path`: one word each, and DOTA's own classes as its tools spell them."""
    return hyphenate_class_names([_get_dota_name(name) for name in names], path)


def format_corners(corners: Float[np.ndarray, "n 4 2"], *, decimals: int = 3) -> list[str]:
    """Returns `x1 y1 ... x4 y4` for each box of `corners`, rounded to `decimals`."""
    pattern = " ".join([f"%.{decimals}f"] * 8)
    return [pattern % tuple(row) for row in corners.reshape(-1, 8).tolist()]


def _format_labels(entry: ImageEntry, labels: Labels, names: Sequence[str]) -> str:
    front_known = labels.front_known & (labels.boxes[:, 2] > labels.boxes[:, 3])
    long_edge_corners = np.roll(box_corners(normalize_to_long_edge(labels.boxes)), -1, axis=1)
    corners = format_corners(np.where(front_known[:, None, None], box_corners(labels.boxes), long_edge_corners))
    rows = zip(corners, labels.classes.tolist(), labels.ignore.tolist(), strict=True)
    header = f"imagesource:unknown\ngsd:{entry.gsd or 'null'}\n"
    return header + "".join(f"{points} {names[class_index]} {ignore:d}\n" for points, class_index, ignore in rows)


def serialize_dota(dataset: LabelSet, path: Path) -> DirectoryContent:
    """Returns the directory `path` with labelTxt/ and links in images/, once for each split of `dataset`."""
    names = format_class_names(dataset.class_names, path)
    files: dict[str, str | Path] = {}
    for entry, labels, stem in zip(dataset.images, dataset.labels, create_unique_stems(dataset.images), strict=True):
        split = {"": "", "validation": "val/"}.get(entry.split, f"{entry.split}/")
        if entry.has_label_file:
            files[f"{split}labelTxt/{stem}.txt"] = _format_labels(entry, labels, names)
        if is_file(entry.path):
            files[f"{split}images/{stem}{entry.path.suffix}"] = entry.path
    return DirectoryContent(path, files)
