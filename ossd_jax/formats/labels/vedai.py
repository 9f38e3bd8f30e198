"""VEDAI's labels, in one file for all images or a file for each. The angle is in radians, clockwise to the front.

`read_labels(path)` reads either layout.
"""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.formats.labels.common.label_set_builder import build_label_set
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.labels.common.text_parser import read_text_table
from ossd_jax.geometry.boxes import to_box_frame
from ossd_jax.records import ImageEntry, LabelSet

if TYPE_CHECKING:
    from jaxtyping import Float


CLASS_NAMES_BY_TYPE_ID = {
    1: "car",
    2: "truck",
    4: "tractor",
    5: "camping_car",
    7: "motorcycle",
    8: "bus",
    9: "van",
    10: "other",
    11: "pickup",
    23: "boat",
    31: "plane",
}
GSD = {"512": 0.25, "1024": 0.125}

_CORNER_FIELDS = ("x1", "x2", "x3", "x4", "y1", "y2", "y3", "y4")
_ATTRIBUTE_FIELDS = ("class", "contained", "occluded")
FIELDS = ("id", "x", "y", "angle", *_CORNER_FIELDS, *_ATTRIBUTE_FIELDS)


def _convert_per_image_fields(fields: list[str]) -> list[str]:
    """Reorders the `fields` of a per-image file, which have no id, to `FIELDS`."""
    return ["-", *fields[:3], *fields[6:], *fields[3:6]] if len(fields) == len(FIELDS) - 1 else fields


def _find_entry(source: LabelSource, file: Path, image_id: str) -> ImageEntry:
    image_id = image_id.zfill(8) if image_id.isdigit() else image_id
    size_match = re.search(r"annotations?(512|1024)", f"{file.name} {file.absolute().parent.name}", re.IGNORECASE)
    image_size = size_match[1] if size_match else ""
    sibling_directories = [Path(os.path.normpath(file.parent / ".." / f"Vehicules{image_size}"))]
    entry = source.find_entry(
        file,
        image_id,
        f"{image_id}_co.png",
        directories=sibling_directories if image_size and not source.images else [],
    )
    return dataclasses.replace(entry, gsd=GSD.get(image_size), scene=image_id)


def _compute_extent(offsets: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, " n"]:
    """Returns the size along one axis. The corners were placed by hand, so the two at each end are averaged."""
    ordered = np.sort(offsets, axis=1)
    return ordered[:, 2:].mean(axis=1) - ordered[:, :2].mean(axis=1)


def read_vedai(source: LabelSource) -> LabelSet:
    """Reads every object of `source`, named by type. A truncated one is ignored. `scene` is the image number."""
    # The dataset has both layouts in one directory, with the same objects.
    combined_files = {file.parent: file for file in source.files if file.name.lower().startswith("annotation")}
    files = [file for file in source.files if file.parent not in combined_files or not file.stem.isdigit()]
    table = read_text_table(files, FIELDS, text_columns=["id", "contained"], repair_fields=_convert_per_image_fields)
    keys = list(zip(table.file_indices.tolist(), table.get_strings("id"), strict=True))
    empty_file_keys = [
        (file_index, "-") for file_index in sorted(set(range(len(files))) - set(table.file_indices.tolist()))
    ]
    image_indices = {key: index for index, key in enumerate(dict.fromkeys([*keys, *empty_file_keys]))}
    images = [
        _find_entry(source, files[file_index], files[file_index].stem if name == "-" else name)
        for file_index, name in image_indices
    ]
    angle = table.parse_numbers("angle")
    points = table.parse_points()
    longitudinal, lateral = to_box_frame(points[..., 0], points[..., 1], angle[:, None])
    return build_label_set(
        images,
        [image_indices[key] for key in keys],
        np.column_stack(
            [
                table.parse_numbers("x"),
                table.parse_numbers("y"),
                _compute_extent(longitudinal),
                _compute_extent(lateral),
                angle,
            ]
        ),
        [
            CLASS_NAMES_BY_TYPE_ID.get(type_id) or f"type_{type_id}"
            for type_id in table.parse_integers("class").tolist()
        ],
        front_known=True,
        ignore=~table.parse_booleans("contained", default=True),
        declared=list(CLASS_NAMES_BY_TYPE_ID.values()),
        warnings=table.warnings,
    )
