"""roLabelImg's XML: Pascal VOC, a file for each image, with `robndbox` for a rotated box.

That has a centre, a size, and an angle in radians, clockwise. Nothing in it marks the front.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.formats.image_list import IMAGE_SUFFIXES
from ossd_jax.formats.labels.common.label_set_builder import build_label_set
from ossd_jax.formats.labels.common.polygons import normalize_to_long_edge
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.text.csv_tables import MAX_NUMBER
from ossd_jax.formats.text.xml_files import (
    Element,
    compile_xpath,
    create_element_error,
    parse_image_size,
    parse_number,
    read_xml,
)
from ossd_jax.records import ImageEntry, LabelSet

if TYPE_CHECKING:
    from jaxtyping import Float


_ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")
_ALIGNED_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
_TRUE_VALUES = ("1", "true")


def _find_entry(source: LabelSource, file: Path, root: Element) -> ImageEntry:
    """The tool pairs files by stem, so that image takes precedence over the stated name, which may be stale."""
    stated_names = [
        (root.findtext(tag) or "").strip().replace("\\", "/").rpartition("/")[2] for tag in ("filename", "path")
    ]
    file_name = next((name for name in stated_names if Path(name).suffix.lower() in IMAGE_SUFFIXES), f"{file.stem}.jpg")
    matching_names = [file_name] if Path(file_name).stem == file.stem else []
    entry = source.find_entry(file, *matching_names, file.stem, file_name, file.stem + Path(file_name).suffix)
    size = parse_image_size(file, root, root.findtext("size/width"), root.findtext("size/height"))
    return dataclasses.replace(entry, size=size)


def _parse_child_numbers(file: Path, shape: Element, names: tuple[str, ...]) -> list[float]:
    return [parse_number(file, next(shape.iterchildren(name), shape), name, shape.findtext(name)) for name in names]


def _parse_box(file: Path, item: Element) -> list[float]:
    rotated_box = item.find("robndbox")
    aligned_box = item.find("bndbox")
    if rotated_box is not None:
        box = _parse_child_numbers(file, rotated_box, _ROTATED_BOX_TAGS)
    elif aligned_box is not None:
        left, top, right, bottom = _parse_child_numbers(file, aligned_box, _ALIGNED_BOX_TAGS)
        # CVAT's VOC export rotates the box with an attribute.
        degrees = item.findtext("attributes/attribute[name='rotation']/value") or "0"
        angle = math.radians(parse_number(file, item, "rotation", degrees))
        box = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, angle]
    else:
        raise create_element_error(file, item, "the object has no robndbox and no bndbox")
    if box[2] < 0 or box[3] < 0:
        raise create_element_error(file, item, "the box has a negative size")
    if not item.findtext("name", "").strip():
        raise create_element_error(file, item, "the object has no name")
    return box


def _get_column(root: Element, path: str) -> list[str]:
    """Returns the text at `path` in each object that has one."""
    return compile_xpath(f"object/{path.replace('/', '[1]/')}[1]/text()[1]")(root)


def _parse_objects(file: Path, root: Element) -> tuple[Float[np.ndarray, "n 5"], list[str], list[str]]:
    """Returns boxes, names and difficult flags. They are parsed by column if every object is a valid robndbox."""
    items = root.findall("object")
    names = _get_column(root, "name")
    flags = _get_column(root, "difficult")
    texts = [_get_column(root, f"robndbox/{tag}") for tag in _ROTATED_BOX_TAGS]
    with contextlib.suppress(ValueError):
        boxes = np.array(texts, float).T
        is_complete = len(boxes) == len(names) == len(flags) == len(items) and all(map(str.strip, names))
        if is_complete and (np.abs(boxes) <= MAX_NUMBER).all() and (boxes[:, 2:4] >= 0).all():
            return boxes, names, flags
    boxes = np.reshape([_parse_box(file, item) for item in items], (-1, 5))
    return boxes, [item.findtext("name") for item in items], [item.findtext("difficult", "") for item in items]


def read_rolabelimg(source: LabelSource) -> LabelSet:
    """Reads the roLabelImg or Pascal VOC files of `source`."""
    images = []
    file_objects = []
    has_rotated_format = False
    for file in source.files:
        root = read_xml(file, "annotation")
        file_objects.append(_parse_objects(file, root))
        has_rotated_format |= root.find("object/robndbox") is not None
        images.append(_find_entry(source, file, root))
    return build_label_set(
        images,
        np.arange(len(file_objects)).repeat([len(boxes) for boxes, _, _ in file_objects]),
        normalize_to_long_edge(np.concatenate([boxes for boxes, _, _ in file_objects])),
        [name.strip() for _, names, _ in file_objects for name in names],
        ignore=[flag.strip().lower() in _TRUE_VALUES for _, _, flags in file_objects for flag in flags],
        label_files=source.files,
        unlabelled_images=source.find_unlabelled_images(images),
        has_rotated_format=has_rotated_format,
    )
