"""LabelMe and X-AnyLabeling JSON: a file for each image, with a list of `shapes` in pixels.

X-AnyLabeling's rotated box has the shape type `rotation`, which LabelMe rejects, so each tool has its own writer.
The first edge of a written box runs from its back to its front. The flags `front_known` and `ignore` survive editing.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.image_list import is_file
from ossd_jax.formats.labels.common.directory_writer import DirectoryContent, create_unique_stems
from ossd_jax.formats.labels.common.image_sizes import get_image_size
from ossd_jax.formats.labels.common.label_set_builder import build_label_set, format_warning
from ossd_jax.formats.labels.common.masks import trace_png_mask
from ossd_jax.formats.labels.common.polygons import convert_outlines_to_boxes, normalize_to_long_edge
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.text.json_files import Number, Size, read_json
from ossd_jax.geometry.boxes import box_corners
from ossd_jax.records import ImageEntry, LabelSet

if TYPE_CHECKING:
    from jaxtyping import Float


_ROTATED_TYPES = ("rotation", "oriented_rectangle")
_READABLE_TYPES = (*_ROTATED_TYPES, "rectangle", "polygon", "quadrilateral", "mask")
_FORMAT_VERSIONS = {"rotation": "3.2.0", "polygon": "5.5.0"}
"""By shape type, a release of X-AnyLabeling or LabelMe whose files have the fields that are written."""


class _Shape(msgspec.Struct, gc=False):
    points: tuple[tuple[Number, Number], ...]
    label: str | None = None
    shape_type: str | None = None
    score: Number | None = None
    difficult: bool | None = False
    flags: dict[str, object] | None = None
    mask: str | None = None

    def __post_init__(self) -> None:
        self.shape_type = (self.shape_type or "polygon").strip().lower()

    def has_flag(self, name: str) -> bool:
        return (self.flags or {}).get(name) is True


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: Size | None = None
    image_height: Size | None = None


def _get_outline(shape: _Shape) -> Float[np.ndarray, "points 2"]:
    """Returns the points of `shape`. Four start at the front left if its first edge leads to its front."""
    points = np.reshape(shape.points, (-1, 2))
    if shape.shape_type == "rectangle" and len(points) == 2:
        (left, top), (right, bottom) = points
        return np.array([[right, top], [right, bottom], [left, bottom], [left, top]])
    if shape.shape_type == "mask" and len(points) == 2:
        points = trace_png_mask(shape.mask or "") + np.floor(points.min(axis=0))
    return np.roll(points, -1, axis=0)


def _find_entry(source: LabelSource, file: Path, content: _File) -> ImageEntry:
    """The tools pair files by stem, so that image takes precedence over `imagePath`, which a rename leaves stale."""
    stated_name = (content.image_path or f"{file.stem}.jpg").replace("\\", "/")
    matching_names = [stated_name] if Path(stated_name).stem == file.stem else []
    entry = source.find_entry(file, *matching_names, file.stem, stated_name)
    if content.image_width and content.image_height:
        return dataclasses.replace(entry, size=(math.ceil(content.image_width), math.ceil(content.image_height)))
    return entry


def read_labelme(source: LabelSource) -> LabelSet:
    """Reads the rectangles, rotated boxes, polygons and masks of `source.files`. Other shapes give a warning."""
    images = []
    image_indices = []
    shapes = []
    outlines = []
    skipped_shapes = []
    for image_index, file in enumerate(source.files):
        content = read_json(file, _File)
        images.append(_find_entry(source, file, content))
        for shape_index, shape in enumerate(content.shapes):
            try:
                outline = _get_outline(shape)
            except ValueError as error:
                raise InputError(f"{file}: {error} - at `$.shapes[{shape_index}]`") from None
            if shape.shape_type not in _READABLE_TYPES or len(outline) < 3:
                skipped_shapes.append(f"{shape.shape_type} in {file}")
                continue
            image_indices.append(image_index)
            shapes.append(shape)
            outlines.append(outline)
    point_counts = [len(outline) for outline in outlines]
    boxes = convert_outlines_to_boxes(np.concatenate([np.zeros((0, 2)), *outlines]), point_counts)
    front_known = np.array([shape.has_flag("front_known") and len(shape.points) == 4 for shape in shapes], bool)
    front_known &= boxes[:, 2] > boxes[:, 3]
    scores = [shape.score for shape in shapes]
    return build_label_set(
        images,
        image_indices,
        normalize_to_long_edge(boxes),
        [(shape.label or "").strip() for shape in shapes],
        front_known=front_known,
        ignore=[bool(shape.difficult) or shape.has_flag("ignore") for shape in shapes],
        label_files=source.files,
        unlabelled_images=source.find_unlabelled_images(images),
        scores=np.array(scores) if scores and None not in scores else None,
        warnings=format_warning("skipped shapes that enclose no box", skipped_shapes),
        has_rotated_format=any(shape.shape_type in _ROTATED_TYPES for shape in shapes),
    )


def _create_shapes(dataset: LabelSet, image_index: int, shape_type: str) -> list[dict[str, object]]:
    labels = dataset.labels[image_index]
    boxes = labels.boxes.astype(float)
    corners = np.roll(box_corners(boxes), 1, axis=1).round(3).tolist()
    shapes = []
    for row, points in enumerate(corners):
        flags = {"front_known": bool(labels.front_known[row])}
        shape: dict[str, object] = {
            "label": dataset.class_names[labels.classes[row]],
            "score": round(float(dataset.scores[image_index][row]), 6) if dataset.scores else None,
            "points": points,
            "group_id": None,
            "description": "",
            "shape_type": shape_type,
            "flags": flags,
        }
        if shape_type == "rotation":
            shape["direction"] = float(boxes[row, 4] % math.tau)
            shape["difficult"] = bool(labels.ignore[row])
        else:
            flags["ignore"] = bool(labels.ignore[row])
        shapes.append(shape)
    return shapes


def _choose_image_paths(images: Sequence[ImageEntry], directory: Path) -> list[Path]:
    """Returns the path of each image relative to `directory`: the original if all are in it, and else a link."""
    directory = directory.resolve()
    paths = [entry.path.parent.resolve() / entry.path.name for entry in images]
    has_distinct_stems = len({path.with_suffix("") for path in paths}) == len(paths)
    if has_distinct_stems and all(path.is_relative_to(directory) and is_file(path) for path in paths):
        return [path.relative_to(directory) for path in paths]
    return [
        Path("val" if entry.split == "validation" else entry.split, stem + (entry.path.suffix or ".jpg"))
        for entry, stem in zip(images, create_unique_stems(images), strict=True)
    ]


def _serialize_files(dataset: LabelSet, path: Path, shape_type: str) -> DirectoryContent:
    files: dict[str, str | Path] = {}
    image_paths = _choose_image_paths(dataset.images, path)
    for image_index, (entry, image_path) in enumerate(zip(dataset.images, image_paths, strict=True)):
        if is_file(entry.path):
            files[image_path.as_posix()] = entry.path
        if not entry.has_label_file:
            continue
        width, height = get_image_size(entry, required_by=path) if entry.size or is_file(entry.path) else (None, None)
        content: dict[str, object] = {
            "version": _FORMAT_VERSIONS[shape_type],
            "flags": {},
            "shapes": _create_shapes(dataset, image_index, shape_type),
            "imagePath": image_path.name,
            "imageData": None,
            "imageHeight": height,
            "imageWidth": width,
        }
        text = msgspec.json.format(msgspec.json.encode(content)).decode()
        files[image_path.with_suffix(".json").as_posix()] = text + "\n"
    return DirectoryContent(path, files)


def serialize_anylabeling(dataset: LabelSet, path: Path) -> DirectoryContent:
    """Returns the directory `path` with `dataset` as X-AnyLabeling's rotated boxes, beside links to the images."""
    return _serialize_files(dataset, path, "rotation")


def serialize_labelme(dataset: LabelSet, path: Path) -> DirectoryContent:
    """Returns the directory `path` with `dataset` as polygons, which every LabelMe release opens, and image links."""
    return _serialize_files(dataset, path, "polygon")


def describe_limitations(dataset: LabelSet, path: Path) -> list[str]:
    """Returns a warning about the images of `dataset` that are already under `path`, outside their split directory."""
    output = LabelSource(path)
    image_names = [
        entry.name
        for entry, image_path in zip(dataset.images, _choose_image_paths(dataset.images, path), strict=True)
        if entry.split and output.get_split(output.root / image_path) != entry.split
    ]
    return format_warning("images whose split is not kept, since their directory does not name it", image_names)
