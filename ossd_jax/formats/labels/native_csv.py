"""The native label table: image,x,y,length,width,angle,class,front_known,ignore, with an image list beside it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.files import write_atomically
from ossd_jax.formats.class_names import find_classless_boxes, index_class_names
from ossd_jax.formats.image_list import get_relative_name, parse_split_name, read_image_list, resolve_listed_path
from ossd_jax.formats.labels.common.fronts import HALF_CIRCLE_WARNING, is_within_half_circle
from ossd_jax.formats.labels.common.label_set_builder import CLASSLESS_WARNING, build_label_set, format_warning
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.text.csv_tables import CsvTable, escape_csv_formula, read_table, write_table
from ossd_jax.geometry.boxes import wrap_angle
from ossd_jax.records import ImageEntry, Labels, LabelSet

if TYPE_CHECKING:
    from jaxtyping import Float, Int


BOX_COLUMNS = ("x", "y", "length", "width", "angle")

_LIST_COLUMNS = ("image", "gsd", "scene", "split", "has_label_file")


def parse_boxes(table: CsvTable) -> Float[np.ndarray, "n 5"]:
    """Returns the `BOX_COLUMNS` of `table` as boxes, with the angle in radians."""
    boxes = np.column_stack([table.parse_numbers(name) for name in BOX_COLUMNS])
    table.raise_on_rows(boxes[:, 2:4].min(axis=1) < 0, "a length or width is negative")
    boxes[:, 4] = wrap_angle(np.radians(boxes[:, 4]))
    return boxes


def group_rows[Key: Hashable](keys: Sequence[Key]) -> dict[Key, Int[np.ndarray, " _"]]:
    """Returns the indices at which each distinct value of `keys` occurs."""
    groups: dict[Key, list[int]] = {}
    for row, key in enumerate(keys):
        groups.setdefault(key, []).append(row)
    return {key: np.array(rows) for key, rows in groups.items()}


def parse_classes(table: CsvTable) -> tuple[Int[np.ndarray, " n"], tuple[str, ...]]:
    """Returns the class index of each row of `table`, and the class names in sorted order."""
    return index_class_names(table.get_strings("class", ""))


def get_image_list_path(path: Path) -> Path:
    """Returns the path of the image list that belongs to the label table at `path`."""
    return path.with_name(f"{path.stem}.images.csv")


def _read_listed_images(list_path: Path) -> dict[Path, ImageEntry]:
    entries = {entry.path: entry for entry in read_image_list(list_path)}
    table = read_table(list_path, ["image"])
    for name, has_label_file in zip(
        table.get_strings("image"), table.parse_booleans("has_label_file", default=True), strict=True
    ):
        if not has_label_file:
            image_path = resolve_listed_path(list_path, name)
            entries[image_path] = dataclasses.replace(entries[image_path], has_label_file=False)
    return entries


def read_label_csv(path: Path) -> LabelSet:
    """Reads the table `path` and its image list, NAME.images.csv or else images.csv.

    A listed image with no row in the table is background.

    A table of detections, with a score and no front_known, has no front that a person has checked.
    Nor has a table with no front_known whose angles all lie in a half circle.
    """
    table = read_table(path, ["image", *BOX_COLUMNS])
    classes, class_names = parse_classes(table)
    scores = table.parse_numbers("score") if "score" in table.columns else None
    front_known = table.parse_booleans("front_known", default=scores is None)
    labels = Labels(parse_boxes(table), classes, front_known, table.parse_booleans("ignore", default=False))
    is_stated = np.array([bool(text) for text in table.get_strings("front_known", "")], bool)
    has_axes_only = scores is None and is_within_half_circle(labels.boxes[~is_stated, 4])
    if has_axes_only:
        labels.front_known[~is_stated] = False
    image_names = table.get_strings("image")
    classless_rows = find_classless_boxes(table.get_strings("class", ""))
    labels.ignore[classless_rows] = True
    list_path = next(
        (file for file in (get_image_list_path(path), path.with_name("images.csv")) if file.is_file()), None
    )
    images = _read_listed_images(list_path) if list_path and list_path != path else {}
    rows_by_image: dict[Path, Int[np.ndarray, " _"]] = {}
    for name, rows in group_rows(image_names).items():
        image = resolve_listed_path(path, name)
        images.setdefault(image, ImageEntry(name, image))
        if not images[image].has_label_file:
            images[image] = dataclasses.replace(images[image], has_label_file=True)
        rows_by_image[image] = np.union1d(rows_by_image[image], rows) if image in rows_by_image else rows
    image_rows = [rows_by_image.get(image, np.zeros(0, int)) for image in images]
    return LabelSet(
        list(images.values()),
        [labels[rows] for rows in image_rows],
        class_names,
        None if scores is None else [scores[rows] for rows in image_rows],
        notes=(
            *format_warning(CLASSLESS_WARNING, [table.format_location(row) for row in classless_rows]),
            *([f"{path}: {HALF_CIRCLE_WARNING}"] if has_axes_only else []),
        ),
        classless_boxes=tuple(image_names[row] for row in classless_rows),
    )


def _iterate_rows(dataset: LabelSet, names: Sequence[str]) -> Iterator[Sequence[object]]:
    classes = [escape_csv_formula(name) for name in dataset.class_names]
    for index, (name, labels) in enumerate(zip(names, dataset.labels, strict=True)):
        numbers = np.column_stack([labels.boxes[:, :4], np.degrees(labels.boxes[:, 4])]).astype(float).round(3) + 0.0
        columns = [
            [name] * len(labels),
            *numbers.T.tolist(),
            *([dataset.scores[index].astype(float).round(6).tolist()] if dataset.scores else []),
            [classes[class_index] for class_index in labels.classes.tolist()],
            labels.front_known.astype(int).tolist(),
            labels.ignore.astype(int).tolist(),
        ]
        yield from zip(*columns, strict=True)


def write_label_csv(dataset: LabelSet, path: Path) -> None:
    """Writes `dataset` to `path`, and NAME.images.csv with the gsds, scenes, splits and background images."""
    list_path = get_image_list_path(path)
    names = [escape_csv_formula(get_relative_name(path, entry)) for entry in dataset.images]
    has_unlabelled_images = not all(entry.has_label_file for entry in dataset.images)
    list_columns = _LIST_COLUMNS if has_unlabelled_images else _LIST_COLUMNS[:-1]
    list_rows: dict[str, Sequence[object]] = {}
    for name, entry in zip(names, dataset.images, strict=True):
        if name in list_rows:
            raise InputError(f"{path}: the image {name} occurs twice, as in two splits, which a CSV table cannot store")
        cells = name, entry.gsd or "", escape_csv_formula(entry.scene), entry.split, int(entry.has_label_file)
        list_rows[name] = cells[: len(list_columns)]
    score_columns = ["score"] if dataset.scores else []
    header = ["image", *BOX_COLUMNS, *score_columns, "class", "front_known", "ignore"]
    with write_atomically(list_path) as temporary_path:
        write_table(temporary_path, list_columns, list_rows.values())
        write_table(path, header, _iterate_rows(dataset, names))


def read_native_csv(source: LabelSource) -> LabelSet:
    """Reads and joins the tables of `source`. A table in train/, or named train.csv, belongs to that split."""
    tables = [read_label_csv(file) for file in source.files]
    if len({table.scores is None for table in tables}) > 1:
        raise InputError(f"{source.path}: contains tables of both labels and detections; pass one file")
    if len(tables) == 1 and source.files[0].parent == source.root and not source.images:
        return tables[0]
    images: list[ImageEntry] = []
    for file, table in zip(source.files, tables, strict=True):
        split = source.get_split(file) or (parse_split_name(file.stem) if source.is_directory else "")
        for entry in table.images:
            resolved = source.find_entry(file, entry.name) if source.images else source.create_entry(entry.path)
            images.append(
                dataclasses.replace(entry, name=resolved.name, path=resolved.path, split=entry.split or split)
            )
    image_labels = [labels for table in tables for labels in table.labels]
    all_labels = Labels.concatenate(image_labels)
    scores = [image_scores for table in tables for image_scores in table.scores or []]
    dataset = build_label_set(
        images,
        np.arange(len(image_labels)).repeat(np.array([len(labels) for labels in image_labels], int)),
        all_labels.boxes,
        [
            table.class_names[class_index]
            for table in tables
            for labels in table.labels
            for class_index in labels.classes.tolist()
        ],
        front_known=all_labels.front_known,
        ignore=all_labels.ignore,
        label_files=[file for file, table in zip(source.files, tables, strict=True) for _ in table.images],
        scores=np.concatenate(scores) if scores else None,
        warnings=[warning for table in tables for warning in table.notes],
    )
    return dataclasses.replace(dataset, classless_boxes=sum((table.classless_boxes for table in tables), ()))
