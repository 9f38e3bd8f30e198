"""CVAT for images 1.1. A box is axis-aligned, with a `rotation` in degrees clockwise about its centre."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ossd_jax.formats.labels.common.label_set_builder import build_label_set, format_warning
from ossd_jax.formats.labels.common.polygons import convert_outlines_to_boxes, normalize_to_long_edge
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.text.xml_files import (
    Element,
    compile_xpath,
    create_element_error,
    iterate_elements,
    parse_image_size,
    parse_number,
    parse_numbers,
)
from ossd_jax.records import ImageEntry, LabelSet

if TYPE_CHECKING:
    from jaxtyping import Float


_BOX_ATTRIBUTE_DEFAULTS = {"xtl": None, "ytl": None, "xbr": None, "ybr": None, "rotation": "0"}
_IGNORE_ATTRIBUTES = ("ignore", "difficult")


def _get_attribute_values(shapes: list[Element], name: str, default: str | None) -> Sequence[Any]:
    """Returns the attribute `name` of `shapes`, which are all the elements with one tag in one image."""
    values = compile_xpath(f"{shapes[0].tag}/@{name}")(shapes[0].getparent())
    return values if len(values) == len(shapes) else [shape.get(name, default) for shape in shapes]


def _parse_boxes(file: Path, shapes: list[Element]) -> Float[np.ndarray, "n 5"]:
    left, top, right, bottom, degrees = (
        parse_numbers(file, shapes, name, _get_attribute_values(shapes, name, default))
        for name, default in _BOX_ATTRIBUTE_DEFAULTS.items()
    )
    has_negative_size = (right < left) | (bottom < top)
    if has_negative_size.any():
        raise create_element_error(file, shapes[has_negative_size.argmax()], "the box has a negative size")
    return np.column_stack([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, np.radians(degrees)])


def _parse_polygons(file: Path, shapes: list[Element]) -> Float[np.ndarray, "n 5"]:
    outlines = [_parse_outline(file, shape) for shape in shapes]
    points = np.reshape([value for outline in outlines for value in outline], (-1, 2))
    return convert_outlines_to_boxes(points, [len(outline) // 2 for outline in outlines])


def _parse_outline(file: Path, shape: Element) -> list[float]:
    pairs = [point.split(",") for point in shape.get("points", "").split(";")]
    if len(pairs) < 3 or any(len(pair) != 2 for pair in pairs):
        raise create_element_error(file, shape, "points must be x,y;x,y;... for three points or more")
    return [parse_number(file, shape, "a point", value) for pair in pairs for value in pair]


def _find_entry(source: LabelSource, file: Path, image: Element) -> ImageEntry:
    if not image.get("name"):
        raise create_element_error(file, image, "the image has no name")
    entry = source.find_entry(file, image.get("name"), subset=image.get("subset", ""))
    return dataclasses.replace(entry, size=parse_image_size(file, image, image.get("width"), image.get("height")))


def _is_ignored(shape: Element) -> bool:
    return len(shape) > 0 and any(
        attribute.get("name", "").lower() in _IGNORE_ATTRIBUTES
        and (attribute.text or "").strip().lower() in ("true", "1")
        for attribute in shape.iterchildren("attribute")
    )


def read_cvat(source: LabelSource) -> LabelSet:
    """Reads the boxes and polygons of `source`. Other shapes are skipped with a warning."""
    images: list[ImageEntry] = []
    box_batches: list[Float[np.ndarray, "_ 5"]] = [np.zeros((0, 5))]
    ignore: list[bool] = []
    image_indices = []
    names = []
    skipped_shapes = []
    label_files = []
    references = []
    for file in source.files:
        for image in iterate_elements(file, "annotations", "image", "track"):
            if image.tag == "track":
                raise create_element_error(file, image, 'this is a video export; export as "CVAT for images"')
            box_count = 0
            for tag, parse_shapes in (("box", _parse_boxes), ("polygon", _parse_polygons)):
                shapes = image.findall(tag)
                if shapes:
                    box_batches.append(parse_shapes(file, shapes))
                    names += [name.strip() for name in _get_attribute_values(shapes, "label", "")]
                    ignore += map(_is_ignored, shapes)
                    box_count += len(shapes)
            if box_count < len(image):
                other_shapes = (shape for shape in image.iterchildren("*") if shape.tag not in ("box", "polygon"))
                skipped_shapes += [f"{shape.tag} in {file}, line {shape.sourceline}" for shape in other_shapes]
            image_indices += [len(images)] * box_count
            label_files.append(file)
            images.append(_find_entry(source, file, image))
            references.append(image.get("name"))
    warnings = format_warning("skipped shapes that are not boxes or polygons", skipped_shapes)
    boxes = normalize_to_long_edge(np.concatenate(box_batches))
    return build_label_set(
        images,
        image_indices,
        boxes,
        names,
        ignore=ignore,
        label_files=label_files,
        references=references,
        warnings=warnings,
    )
