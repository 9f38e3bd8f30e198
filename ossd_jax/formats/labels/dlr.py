"""DLR 3K Munich's .samp files: `id type x y half_length half_width angle`, in degrees counter-clockwise to the front.

There is a file for each image and type. `read_labels(directory)` joins them.
"""

import dataclasses
from pathlib import Path

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.labels.common.label_set_builder import build_label_set, format_warning
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.labels.common.text_parser import read_text_table, split_fields
from ossd_jax.records import ImageEntry, LabelSet

CLASS_NAMES_BY_TYPE_ID = {
    10: "car",
    11: "car_trailer",
    16: "van",
    17: "van_trailer",
    20: "long_truck",
    22: "truck",
    23: "truck_trailer",
    30: "bus",
}
GSD = 0.13

_ROAD_MARKING_TYPE = 110


def _find_entry(source: LabelSource, file: Path, header: list[tuple[int, str]]) -> ImageEntry:
    for _, line in header:
        key, _, name = line.partition(":")
        if key.strip().upper() == "@IMAGE" and split_fields(name):
            entry = source.find_entry(file, name.strip(" \t;,"))
            # Other surveys use the format too, at other altitudes.
            return dataclasses.replace(entry, gsd=GSD if "Muenchen-Tunnel" in name else None)
    raise InputError(f"{file}: no @IMAGE: line that names the labelled image")


def read_dlr(source: LabelSource) -> LabelSet:
    """Reads the vehicles of `source`, named by type. Road markings and empty boxes are skipped with a warning."""
    table = read_text_table(source.files, ["id", "type", "x", "y", "half_length", "half_width", "angle"])
    images = [_find_entry(source, file, header) for file, header in zip(table.files, table.headers, strict=True)]
    types = table.parse_integers("type")
    sizes = 2 * table.parse_sizes("half_length", "half_width")
    boxes = np.column_stack(
        [table.parse_numbers("x"), table.parse_numbers("y"), sizes, -np.radians(table.parse_numbers("angle"))]
    )
    is_marking = types == _ROAD_MARKING_TYPE
    is_empty = sizes.min(axis=1) == 0
    is_kept = ~is_marking & ~is_empty
    return build_label_set(
        images,
        table.file_indices[is_kept],
        boxes[is_kept],
        [CLASS_NAMES_BY_TYPE_ID.get(type_id) or f"type_{type_id}" for type_id in types[is_kept].tolist()],
        front_known=True,
        declared=list(CLASS_NAMES_BY_TYPE_ID.values()),
        warnings=[
            *table.warnings,
            *format_warning("skipped road markings", table.format_locations(is_marking)),
            *format_warning("skipped boxes with no area", table.format_locations(is_empty & ~is_marking)),
        ],
    )
