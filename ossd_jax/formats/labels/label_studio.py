"""Label Studio's JSON tasks. A rectangle is in percent of the image, rotated clockwise about its top-left corner."""

from __future__ import annotations

import dataclasses
import math
import os
import urllib.parse
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.image_list import IMAGE_SUFFIXES, get_relative_name, is_file
from ossd_jax.formats.labels.common.image_sizes import get_image_size
from ossd_jax.formats.labels.common.label_set_builder import build_label_set, format_warning
from ossd_jax.formats.labels.common.polygons import (
    convert_outlines_to_boxes,
    fit_boxes_to_image,
    normalize_to_long_edge,
)
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.text.json_files import Number, Size, read_json, write_json
from ossd_jax.geometry.boxes import box_corners
from ossd_jax.records import ImageEntry, Labels, LabelSet

if TYPE_CHECKING:
    from jaxtyping import Bool, Float


_LOCAL_FILES_URL = "/data/local-files/?d="
_IGNORE_META = {"text": ["ignore"]}
"""The comment on a region that marks it as ignored."""


class _Value(msgspec.Struct, gc=False):
    x: Number | None = None
    y: Number | None = None
    width: Size | None = None
    height: Size | None = None
    rotation: Number = 0
    points: tuple[tuple[Number, Number], ...] = ()
    rectanglelabels: tuple[str, ...] = ()
    polygonlabels: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()


class _Meta(msgspec.Struct, gc=False):
    text: list[str] | str | None = None


class _Region(msgspec.Struct, gc=False):
    type: str
    id: str | int | None = None
    value: _Value | None = None
    original_width: Size | None = None
    original_height: Size | None = None
    score: Number | None = None
    meta: _Meta | None = None

    def __post_init__(self) -> None:
        self.type = self.type.strip().lower()


class _Annotation(msgspec.Struct):
    result: list[_Region] = []
    was_cancelled: bool | None = False
    ground_truth: bool | None = False
    updated_at: str | None = None


class _Task(msgspec.Struct):
    data: dict[str, object] = {}
    annotations: list[_Annotation | int] = []
    predictions: list[_Annotation | int] = []


def _get_image_url(task: _Task) -> str:
    """Returns the URL or path of the image of `task`, without the signature that a cloud storage URL may have."""
    texts = [value for value in (task.data.get("image"), *task.data.values()) if isinstance(value, str) and value]
    if not texts:
        raise ValueError("the task names no image; export as JSON, not JSON-MIN")
    url = next((text for text in texts if Path(text.partition("?")[0]).suffix.lower() in IMAGE_SUFFIXES), texts[0])
    return url.partition("?")[0] if "://" in url and "?d=" not in url else url


def _find_entry(source: LabelSource, file: Path, url: str) -> ImageEntry:
    if "?d=" in url:
        # The path starts from Label Studio's document root, which is likely to be a directory above the file.
        name = urllib.parse.unquote(url.partition("?d=")[2])
        roots = [] if source.images else file.resolve().parents
        image_path = next((root / name for root in roots if is_file(root / name)), None)
        return source.find_entry(file, os.path.relpath(image_path, file.parent.resolve()) if image_path else name)
    if "/data/upload/" in url:
        return source.find_entry(file, urllib.parse.unquote(url.partition("?")[0]).rpartition("/")[2])
    if "://" in url:
        return source.find_entry(file, urllib.parse.unquote(url.partition("://")[2].partition("/")[2]))
    return source.find_entry(file, url)


def _read_tasks(file: Path) -> list[_Task]:
    content = read_json(file, list[_Task] | _Task)
    return content if isinstance(content, list) else [content]


def _sort_completed_annotations(annotations: list[_Annotation | int]) -> list[_Annotation]:
    """Returns the `annotations` that were not cancelled. The last is the ground truth, or else the latest."""
    completed = [
        annotation for annotation in annotations if isinstance(annotation, _Annotation) and not annotation.was_cancelled
    ]
    return sorted(completed, key=lambda annotation: (bool(annotation.ground_truth), annotation.updated_at or ""))


def _compute_outline(value: _Value, image_width: float, image_height: float) -> list[float]:
    """Returns x, y, x, y, ... in pixels. A rectangle's first edge is its right edge before rotation."""
    x_scale = image_width / 100
    y_scale = image_height / 100
    if len(value.points) >= 3:
        return [coordinate for x, y in value.points for coordinate in (x * x_scale, y * y_scale)]
    if value.x is None or value.y is None or value.width is None or value.height is None:
        raise ValueError("a region needs x, y, width and height, or at least 3 points")
    cos, sin = math.cos(math.radians(value.rotation)), math.sin(math.radians(value.rotation))
    width, height = value.width * x_scale, value.height * y_scale
    top_left = value.x * x_scale, value.y * y_scale
    top_right = top_left[0] + width * cos, top_left[1] + width * sin
    bottom_right = top_right[0] - height * sin, top_right[1] + height * cos
    bottom_left = top_left[0] - height * sin, top_left[1] + height * cos
    return [*top_right, *bottom_right, *bottom_left, *top_left]


@dataclasses.dataclass
class _RegionAccumulator:
    """The images read so far, and the columns of their regions."""

    images: list[ImageEntry] = dataclasses.field(default_factory=list)
    image_indices: list[int] = dataclasses.field(default_factory=list)
    points: list[float] = dataclasses.field(default_factory=list)
    point_counts: list[int] = dataclasses.field(default_factory=list)
    names: list[str] = dataclasses.field(default_factory=list)
    scores: list[float | None] = dataclasses.field(default_factory=list)
    ignore: list[bool] = dataclasses.field(default_factory=list)
    skipped_regions: list[str] = dataclasses.field(default_factory=list)

    def add_image(self, entry: ImageEntry, regions: list[_Region], file: Path) -> None:
        # With separate Rectangle and Labels tags, the class comes as a second result with the region's id.
        classes = {region.id: region.value.labels for region in regions if region.type == "labels" and region.value}
        size = None
        for region in regions:
            if region.type not in ("rectanglelabels", "polygonlabels", "rectangle", "polygon"):
                if region.type != "labels":
                    self.skipped_regions.append(f"{region.type} on {entry.name}")
                continue
            if region.original_width and region.original_height:
                size = math.ceil(region.original_width), math.ceil(region.original_height)
            size = size or get_image_size(entry, required_by=file)
            value = region.value or _Value()
            outline = _compute_outline(value, *size)
            names = value.rectanglelabels or value.polygonlabels or classes.get(region.id) or ("",)
            self.image_indices.append(len(self.images))
            self.points += outline
            self.point_counts.append(len(outline) // 2)
            self.names.append(names[0].strip())
            self.scores.append(region.score)
            self.ignore.append(region.meta is not None and region.meta.text == _IGNORE_META["text"])
        self.images.append(dataclasses.replace(entry, size=size))


def read_label_studio(source: LabelSource) -> LabelSet:
    """Reads the tasks of `source`.

    Predictions are read only if no task is annotated, so that unreviewed boxes never mix with reviewed ones.
    """
    tasks = [(file, index, task) for file in source.files for index, task in enumerate(_read_tasks(file))]
    reads_predictions = not any(task.annotations for _, _, task in tasks)
    accumulator = _RegionAccumulator()
    unlabelled_names = []
    multiply_labelled_names = []
    label_files = []
    urls = []
    for file, index, task in tasks:
        try:
            url = _get_image_url(task)
            entry = _find_entry(source, file, url)
            completed = _sort_completed_annotations(task.predictions if reads_predictions else task.annotations)
            if not completed:
                unlabelled_names.append(entry.name)
                continue
            accumulator.add_image(entry, completed[-1].result, file)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{file}: {error} - at `$[{index}]`") from None
        label_files.append(file)
        urls.append(url)
        if len(completed) > 1:
            multiply_labelled_names.append(entry.name)
    return build_label_set(
        accumulator.images,
        accumulator.image_indices,
        normalize_to_long_edge(
            convert_outlines_to_boxes(np.reshape(accumulator.points, (-1, 2)), accumulator.point_counts)
        ),
        accumulator.names,
        ignore=accumulator.ignore,
        label_files=label_files,
        references=urls,
        scores=np.array(accumulator.scores)
        if reads_predictions and accumulator.scores and None not in accumulator.scores
        else None,
        warnings=[
            *format_warning("skipped tasks that are cancelled or not labelled", unlabelled_names),
            *format_warning(
                "tasks with several annotations, of which the ground truth or the latest was read",
                multiply_labelled_names,
            ),
            *format_warning(
                "files with no annotation, whose predictions were read", source.files if reads_predictions else []
            ),
            *format_warning("skipped results that are not rectangles or polygons", accumulator.skipped_regions),
        ],
    )


def _compute_rectangles(boxes: Float[np.ndarray, "n 5"], size: tuple[int, int]) -> Float[np.ndarray, "n 4 5"]:
    """Returns x, y, width, height and rotation of each box, for each corner as the pivot."""
    pivots = np.roll(box_corners(boxes), 1, axis=1)
    sizes = boxes[:, [[2, 3], [3, 2], [2, 3], [3, 2]]]
    percents = np.concatenate([pivots, sizes], axis=2) * 100 / np.tile(size, 2)
    rotations = (np.degrees(boxes[:, 4:]) + np.array([0, 90, 180, 270])) % 360
    return np.dstack([percents, rotations]).round(7)


def _find_valid_pivots(rectangles: Float[np.ndarray, "n 4 5"]) -> Bool[np.ndarray, "n 4"]:
    """Label Studio's validator rejects a percentage above 100, and accepts a negative one."""
    return np.asarray((rectangles[..., :4] <= 100).all(axis=2))


def _create_regions(
    labels: Labels, scores: Float[np.ndarray, " n"] | None, size: tuple[int, int], names: tuple[str, ...]
) -> list[object]:
    def has_valid_pivot(boxes: Float[np.ndarray, "n 5"]) -> Bool[np.ndarray, " n"]:
        return np.asarray(_find_valid_pivots(_compute_rectangles(boxes, size)).any(axis=1))

    boxes, is_valid = fit_boxes_to_image(labels.boxes, size, is_valid=has_valid_pivot)
    rectangles = _compute_rectangles(boxes, size)
    rows = rectangles[np.arange(len(boxes)), _find_valid_pivots(rectangles).argmax(axis=1)].tolist()
    common_fields = {"type": "rectanglelabels", "from_name": "label", "to_name": "image", "image_rotation": 0}
    common_fields |= {"original_width": size[0], "original_height": size[1]}
    regions: list[object] = []
    for index, (row, class_index) in enumerate(zip(rows, labels.classes.tolist(), strict=True)):
        value = dict(
            zip(("x", "y", "width", "height", "rotation"), row, strict=True), rectanglelabels=[names[class_index]]
        )
        score = {} if scores is None else {"score": round(float(scores[index]), 6)}
        meta = {"meta": _IGNORE_META} if labels.ignore[index] else {}
        if is_valid[index]:
            regions.append({"id": f"box{index}", **common_fields, "value": value, **score, **meta})
    return regions


def write_label_studio(dataset: LabelSet, path: Path) -> None:
    """Writes `dataset` to `path` as tasks to import: detections as predictions, and labels as annotations.

    Images are addressed as local files, from the nearest directory that contains both them and `path`.
    """
    names = [get_relative_name(path, entry) for entry in dataset.images]
    root = path.parent.resolve().joinpath(*[".."] * max((Path(name).parts.count("..") for name in names), default=0))
    tasks = []
    for index, (entry, labels) in enumerate(zip(dataset.images, dataset.labels, strict=True)):
        scores = dataset.scores[index] if dataset.scores else None
        regions = []
        if len(labels):
            regions = _create_regions(labels, scores, get_image_size(entry, required_by=path), dataset.class_names)
        name = names[index]
        if is_file(entry.path) and not Path(name).is_absolute():
            name = Path(os.path.relpath(path.parent.resolve() / name, root)).as_posix()
        task: dict[str, object] = {"data": {"image": _LOCAL_FILES_URL + urllib.parse.quote(name, errors="replace")}}
        if scores is not None:
            task["predictions"] = [{"model_version": "ossd-jax", "result": regions}]
        elif entry.has_label_file:
            task["annotations"] = [{"result": regions}]
        tasks.append(task)
    write_json(path, tasks)
