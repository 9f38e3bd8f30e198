"""COCO JSON, which has no standard for rotated boxes. An annotation is read by the first of these that it has:

- a polygon or a run-length mask in `segmentation`;
- five numbers in `bbox`, as Detectron2 has them: centre, size, and degrees counter-clockwise;
- four numbers in `bbox`, rotated about their centre by CVAT's `attributes.rotation`, in degrees clockwise.

The writer gives a polygon whose first edge is the front, and records whether that is known in `attributes.front_known`.
"""

from __future__ import annotations

import dataclasses
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import shapely

from ossd_jax.errors import InputError
from ossd_jax.formats.image_list import get_relative_name, is_file, parse_split_name
from ossd_jax.formats.labels.common.image_sizes import get_image_size
from ossd_jax.formats.labels.common.label_set_builder import build_label_set, format_warning
from ossd_jax.formats.labels.common.masks import trace_coco_mask
from ossd_jax.formats.labels.common.polygons import convert_outlines_to_boxes, normalize_to_long_edge
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.text.json_files import Number, Size, read_json, write_json
from ossd_jax.geometry.boxes import box_corners, compute_axis_aligned_boxes
from ossd_jax.records import ImageEntry, LabelSet

if TYPE_CHECKING:
    from jaxtyping import Float


_XYWHA_ABS = 4
_CVAT_LICENSES = ([{"name": "", "id": 0, "url": ""}], [{"name": "", "id": "0", "url": ""}])
"""The placeholder in every COCO file that CVAT exports."""
_MIN_VEHICLE_MASK_FILL = 0.5
"""A mask that fills less of its minimum-area rectangle covers several objects."""


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str
    width: Size | None = None
    height: Size | None = None
    gsd: Size | None = None
    scene: str | int | None = None
    split: str | None = None
    has_label_file: bool = True


class _Category(msgspec.Struct):
    id: int | str
    name: str


class _Attributes(msgspec.Struct, gc=False):
    rotation: Number = 0
    front_known: bool = False
    occluded: object = None
    """CVAT writes this for every shape."""
    is_crowd: object = None


class _RunLengths(msgspec.Struct, gc=False):
    counts: list[int] | str = ""
    size: tuple[Size, Size] = (0, 0)


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[Number, ...] | None = None
    bbox_mode: int | None = None
    segmentation: tuple[Number | tuple[Number, ...], ...] | _RunLengths | None = None
    attributes: _Attributes | list[object] | None = None
    iscrowd: bool | float | None = False
    ignore: bool | float | None = False
    score: Number | None = None


class _CocoFile(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []
    licenses: object = None
    info: object = None


def _replace_mask(annotation: _Annotation, *, is_cvat_file: bool) -> None:
    """Replaces the run-length mask of one vehicle with its outline. A crowd keeps its `bbox`.

    CVAT sets `iscrowd` on every mask, to mean that it is run-length encoded.
    """
    mask = annotation.segmentation
    if not isinstance(mask, _RunLengths) or not mask.counts:
        return
    attributes = annotation.attributes if isinstance(annotation.attributes, _Attributes) else _Attributes()
    is_from_cvat = is_cvat_file or attributes.occluded is not None
    is_crowd = attributes.is_crowd in (True, "true") if is_from_cvat else bool(annotation.iscrowd)
    if is_crowd and annotation.bbox:
        return
    outline, area = trace_coco_mask(mask.counts, height=int(mask.size[0]), width=int(mask.size[1]))
    if not area:
        return
    annotation.segmentation = tuple(outline.ravel().tolist())
    if annotation.iscrowd and not is_crowd:
        annotation.iscrowd = area < _MIN_VEHICLE_MASK_FILL * shapely.oriented_envelope(shapely.Polygon(outline)).area


def _get_outline(annotation: _Annotation) -> tuple[float, ...]:
    parts = annotation.segmentation
    if not parts or isinstance(parts, _RunLengths):
        return ()
    if len(parts) == 1 and isinstance(parts[0], tuple):
        return parts[0][:8] if parts[0][8:] == parts[0][:2] else parts[0]
    return tuple(value for part in parts for value in (part if isinstance(part, tuple) else [part]))


def _parse_bbox(annotation: _Annotation) -> tuple[float, ...]:
    match annotation.bbox:
        case (x, y, width, height, angle) if min(width, height) >= 0:
            return x, y, width, height, -math.radians(angle)
        case (left, top, width, height) if min(width, height) >= 0:
            degrees = annotation.attributes.rotation if isinstance(annotation.attributes, _Attributes) else 0
            return left + width / 2, top + height / 2, width, height, math.radians(degrees)
    raise ValueError("expected a polygon, or a bbox of 4 or 5 numbers with a non-negative size")


def _parse_boxes(file: Path, content: _CocoFile) -> Float[np.ndarray, "n 5"]:
    annotations = content.annotations
    points: list[float] = []
    point_counts = []
    bbox_boxes = []
    has_outline = np.zeros(len(annotations), bool)
    ambiguous_angles = []
    for index, annotation in enumerate(annotations):
        try:
            _replace_mask(annotation, is_cvat_file=content.licenses in _CVAT_LICENSES)
            outline = _get_outline(annotation)
            if outline:
                has_outline[index] = True
                if len(outline) % 2 or len(outline) < 6:
                    raise ValueError(f"a polygon needs x and y of at least 3 points, got {len(outline)} numbers")
                points += outline
                point_counts.append(len(outline) // 2)
            else:
                bbox_boxes.append(_parse_bbox(annotation))
                if len(annotation.bbox or ()) == 5 and annotation.bbox_mode != _XYWHA_ABS:
                    ambiguous_angles.append(abs(math.degrees(bbox_boxes[-1][4])))
        except ValueError as error:
            raise InputError(f"{file}: {error} - at `$.annotations[{index}]`") from None
    if 0 < max(ambiguous_angles, default=0) <= math.tau:
        raise InputError(
            f"{file}: the angles in bbox could be radians, as some tools write them; if each bbox is centre, size and "
            'degrees counter-clockwise, add "bbox_mode": 4 to the annotations, or else export polygons'
        )
    boxes = np.zeros((len(annotations), 5))
    boxes[has_outline] = convert_outlines_to_boxes(np.reshape(points, (-1, 2)), point_counts)
    boxes[~has_outline] = np.reshape(bbox_boxes, (-1, 5))
    return boxes


def _find_entry(source: LabelSource, file: Path, image: _Image, image_root: object) -> ImageEntry:
    # The images of instances_SUBSET.json are in a directory SUBSET, which CVAT lets the user name.
    last_word = file.stem.rpartition("_")[2]
    subset = last_word if parse_split_name(last_word) or last_word == "default" else ""
    full_subset = file.stem.partition("_")[2]
    directories = [path for path in source.list_image_directories(file.parent, full_subset) if path.name == full_subset]
    if isinstance(image_root, str) and not source.images:
        directories.insert(0, Path(os.path.normpath(file.parent.resolve() / image_root)))
    entry = source.find_entry(file, image.file_name, subset=subset, directories=directories)
    return dataclasses.replace(
        entry,
        has_label_file=image.has_label_file,
        gsd=image.gsd or None,
        scene=str(image.scene or ""),
        split=parse_split_name(image.split or "") or entry.split,
        size=(math.ceil(image.width), math.ceil(image.height)) if image.width and image.height else None,
    )


def read_coco(source: LabelSource) -> LabelSet:
    """Reads the COCO files of `source`."""
    images: list[ImageEntry] = []
    annotations: list[_Annotation] = []
    declared: list[str] = []
    image_indices = []
    names = []
    file_boxes = []
    label_files = []
    references = []
    for file in source.files:
        content = read_json(file, _CocoFile)
        image_index_by_id = {image.id: len(images) + index for index, image in enumerate(content.images)}
        class_name_by_id = {category.id: category.name.strip() or str(category.id) for category in content.categories}
        if len(image_index_by_id) < len(content.images) or len(class_name_by_id) < len(content.categories):
            raise InputError(f"{file}: two images, or two categories, have the same id")
        for index, annotation in enumerate(content.annotations):
            if annotation.image_id not in image_index_by_id or annotation.category_id not in class_name_by_id:
                raise InputError(f"{file}: image_id or category_id is not defined - at `$.annotations[{index}]`")
            image_indices.append(image_index_by_id[annotation.image_id])
            names.append(class_name_by_id[annotation.category_id])
        image_root = content.info.get("image_root") if isinstance(content.info, dict) else None
        images += [_find_entry(source, file, image, image_root) for image in content.images]
        label_files += [file] * len(content.images)
        references += [image.file_name for image in content.images]
        declared += class_name_by_id.values()
        annotations += content.annotations
        file_boxes.append(_parse_boxes(file, content))
    boxes = np.concatenate(file_boxes)
    front_known = np.array([getattr(annotation.attributes, "front_known", False) for annotation in annotations], bool)
    scores = [annotation.score for annotation in annotations]
    return build_label_set(
        images,
        image_indices,
        np.where(front_known[:, None], boxes, normalize_to_long_edge(boxes)),
        names,
        front_known=front_known,
        ignore=[bool(annotation.iscrowd or annotation.ignore) for annotation in annotations],
        label_files=label_files,
        references=references,
        declared=declared,
        scores=np.array(scores) if scores and None not in scores else None,
        has_rotated_format=any(len(annotation.bbox or ()) == 5 for annotation in annotations),
    )


def _get_file_names(dataset: LabelSet, path: Path) -> tuple[list[str], dict[str, str]]:
    """Returns the `file_name` of each image, and the `info` of the COCO file `path`.

    Datumaro and CVAT reject a `file_name` with `..`. Images outside the directory of `path` are therefore named from
    their common directory, and `info.image_root` is the relative path to it.
    """
    names = [get_relative_name(path, entry) for entry in dataset.images]
    if not any(name.startswith("../") for name in names) or any(Path(name).is_absolute() for name in names):
        return names, {}
    directory = path.parent.resolve()
    image_paths = [Path(os.path.normpath(directory / name)) for name in names]
    root = Path(os.path.commonpath([image_path.parent for image_path in image_paths]))
    names = [image_path.relative_to(root).as_posix() for image_path in image_paths]
    return names, {"image_root": root.relative_to(directory, walk_up=True).as_posix()}


def write_coco(dataset: LabelSet, path: Path) -> None:
    """Writes `dataset` to `path`. `bbox` is the axis-aligned bounding box, as standard COCO tools expect."""
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    file_names, info = _get_file_names(dataset, path)
    for index, (entry, labels) in enumerate(zip(dataset.images, dataset.labels, strict=True)):
        size = get_image_size(entry, required_by=path) if entry.size or is_file(entry.path) else (None, None)
        image_fields = {
            "width": size[0],
            "height": size[1],
            "gsd": entry.gsd,
            "scene": entry.scene,
            "split": entry.split,
        }
        images.append(
            {"id": index + 1, "file_name": file_names[index]}
            | {key: value for key, value in image_fields.items() if value}
        )
        if not entry.has_label_file:
            images[-1]["has_label_file"] = False
        boxes = labels.boxes.astype(float)
        bboxes = compute_axis_aligned_boxes(boxes)[:, :4]
        bboxes[:, :2] -= bboxes[:, 2:] / 2
        columns = {
            "category_id": (labels.classes + 1).tolist(),
            "bbox": bboxes.round(3).tolist(),
            "segmentation": box_corners(boxes).reshape(-1, 1, 8).round(3).tolist(),
            "area": (boxes[:, 2] * boxes[:, 3]).round(3).tolist(),
            "iscrowd": labels.ignore.astype(int).tolist(),
            "attributes": [{"front_known": front_known} for front_known in labels.front_known.tolist()],
        } | ({"score": dataset.scores[index].astype(float).round(6).tolist()} if dataset.scores else {})
        for row in zip(*columns.values(), strict=True):
            annotations.append(
                {"id": len(annotations) + 1, "image_id": index + 1} | dict(zip(columns, row, strict=True))
            )
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(dataset.class_names)]
    write_json(
        path, {"info": info, "licenses": [], "categories": categories, "images": images, "annotations": annotations}
    )


def describe_limitations(dataset: LabelSet, path: Path) -> list[str]:
    """Returns a warning about the images of `dataset` that have no size in the COCO file `path`."""
    image_names = [entry.name for entry in dataset.images if not entry.size and not is_file(entry.path)]
    return format_warning(f"images that were not found, and so have no width and height in {path.name}", image_names)
