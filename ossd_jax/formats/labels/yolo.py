"""YOLO text labels: a file for each image, with a class number and coordinates as fractions of its width and height.

A line is an axis-aligned box (`class x y width height`), a rotated box (`class x1 y1 ... x4 y4`) or a polygon, and may
end in a score. data.yaml names the classes and the splits. The corners come in any order, so the front is never known.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from ossd_jax.errors import InputError
from ossd_jax.formats.image_list import is_file, list_files, list_images, resolve_listed_path
from ossd_jax.formats.labels.common.directory_writer import DirectoryContent, create_unique_stems
from ossd_jax.formats.labels.common.image_sizes import get_image_size
from ossd_jax.formats.labels.common.label_set_builder import build_label_set, format_warning
from ossd_jax.formats.labels.common.polygons import fit_boxes_to_image
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.labels.common.text_parser import read_text_table
from ossd_jax.formats.labels.dota import format_corners
from ossd_jax.formats.labels.yolo_shapes import LINE_SYNTAX, compute_boxes, parse_shapes
from ossd_jax.formats.splits import split_images
from ossd_jax.formats.text.text_files import read_text
from ossd_jax.geometry.boxes import box_corners, compute_axis_aligned_boxes
from ossd_jax.records import ImageEntry, Labels, LabelSet

if TYPE_CHECKING:
    from jaxtyping import Bool, Float


YAML_SUFFIXES = (".yaml", ".yml")

_SPLIT_NAMES = {
    "train": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
}
_MAX_YAML_BYTES = 2**20
_VALIDATION_FRACTION = 0.2
_EXCLUDED = "excluded"
"""The directory and the data.yaml key of images that share ground with validation images."""
_CLASS_FILE_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        # The base loader leaves every value as text, so that a class named "no" or "007" keeps its name.
        settings = yaml.load(read_text(path, limit=_MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{location}: not valid YAML") from None
    return {key.lower(): value for key, value in settings.items()} if isinstance(settings, dict) else {}


def _read_class_names(path: Path) -> dict[int, str]:
    if path.suffix.lower() not in YAML_SUFFIXES:
        return dict(enumerate(filter(None, map(str.strip, read_text(path).split("\n")))))
    settings = _read_settings(path)
    if "kpt_shape" in settings:
        raise InputError(f"{path}: has kpt_shape, so its labels are keypoints; export boxes or polygons")
    names = settings.get("names") or {}
    names = {str(index): name for index, name in enumerate(names)} if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(
        key.isdecimal() and len(key) < 10 and name and isinstance(name, str) for key, name in names.items()
    ):
        raise InputError(f"{path}: names must be a list of class names, or map class numbers to them")
    return dict(sorted((int(key), name) for key, name in names.items()))


def _find_class_names(directory: Path) -> dict[int, str]:
    """Returns the names in the nearest class file, at most two levels above `directory`, as for labels/train."""
    directory = directory.resolve()
    for candidate in [directory, *directory.parents[:2]]:
        for file in list_files(candidate, (*YAML_SUFFIXES, ".txt", ".names"), recursive=False):
            names = _read_class_names(file) if file.name.lower() in _CLASS_FILE_NAMES else {}
            if names:
                return names
    return {}


def _read_yaml_class_names(path: Path) -> dict[int, str]:
    """Without `names`, a classes.txt beside `path` has them, or else they are the numbers below `nc`."""
    class_lists = [
        file for file in list_files(path.parent, [".txt"], recursive=False) if file.stem.lower() == "classes"
    ]
    names = _read_class_names(path) or (_read_class_names(class_lists[0]) if class_lists else {})
    class_count = str(_read_settings(path).get("nc"))
    if names or not class_count.isdecimal() or len(class_count) > 4:
        return names
    return {index: str(index) for index in range(int(class_count))}


def _resolve_yaml_path(path: Path, base: str, stated_path: str) -> Path:
    """Resolves `stated_path` in the YAML file `path`. It may be from another computer, or have Roboflow's extra ../."""
    stated_path = stated_path.replace("\\", "/")
    base = base.replace("\\", "/")
    parts = Path(stated_path).parts
    relative_candidates = [
        path.parent.joinpath(*parts[start:]) for start in range(len(parts)) if parts[start] not in ("..", "/")
    ]
    # A copy of a dataset must read its own images, and not those of the original that `path:` still names.
    for candidate in [
        *relative_candidates[:1],
        path.parent / base / stated_path,
        *relative_candidates[1:-1],
        path.parent / stated_path,
    ]:
        if os.path.exists(candidate):  # noqa: PTH110 (Path.exists raises on a name that is too long)
            return Path(os.path.normpath(candidate))
    raise FileNotFoundError(stated_path)


def _list_split_images(path: Path, split_path: Path) -> list[Path]:
    if split_path.is_dir():
        return list_images(split_path)
    return [
        _resolve_listed_image(path, split_path, line.strip())
        for line in read_text(split_path).split("\n")
        if line.strip()
    ]


def _resolve_listed_image(path: Path, list_path: Path, name: str) -> Path:
    try:
        image = resolve_listed_path(list_path, name)
        return image if image.is_file() else _resolve_yaml_path(path, "", name)
    except OSError:
        raise InputError(f"{list_path}: lists {name[:200]!r}, but there is no such image") from None


def _find_label_directory(directory: Path) -> Path:
    """Replaces the last images/ of `directory` with labels/, as Ultralytics does."""
    for ancestor in [directory, *directory.parents]:
        if ancestor.name.lower() == "images":
            label_directories = [child for child in ancestor.parent.iterdir() if child.name.lower() == "labels"]
            return label_directories[0] / directory.relative_to(ancestor) if label_directories else directory
    return directory


def read_yaml_splits(path: Path) -> tuple[dict[Path, list[str]], list[str]]:
    """Returns the split names of each image directory or list in the YAML file `path`, and the missing paths."""
    settings = _read_settings(path)
    base = settings.get("path")
    splits: dict[Path, list[str]] = {}
    missing_paths = []
    for key in (key for key in _SPLIT_NAMES if settings.get(key) not in (None, "", "null", "~")):
        for stated_path in settings[key] if isinstance(settings[key], list) else [settings[key]]:
            if not isinstance(stated_path, str):
                raise InputError(f"{path}: {key} must be a path or a list of paths")
            try:
                splits.setdefault(
                    _resolve_yaml_path(path, base if isinstance(base, str) else "", stated_path), []
                ).append(_SPLIT_NAMES[key])
            except FileNotFoundError:
                missing_paths.append(stated_path)
    return splits, missing_paths


def _pair_images_with_labels(source: LabelSource, path: Path) -> tuple[list[tuple[ImageEntry, Path | None]], list[str]]:
    """Returns each image of the YAML file `path` with its label file, and warnings."""
    splits, missing_paths = read_yaml_splits(path)
    if not splits:
        raise InputError(f"{path}: no train, val or test path exists; YOLO labels need their images")
    pairs = []
    label_files: dict[Path, dict[str, Path]] = {}
    for split_path, names in splits.items():
        for image in _list_split_images(path, split_path):
            if image.parent not in label_files:
                text_files = list_files(_find_label_directory(image.parent), [".txt"], recursive=False)
                label_files[image.parent] = {file.stem.lower(): file for file in text_files}
            # Ultralytics requires val, so a dataset with no splits may name one directory for both.
            entry = source.create_entry(image, split=names[-1] if len(names) == 1 or "train" not in names else "")
            pairs.append((entry, label_files[image.parent].get(image.stem.lower())))
    used_files = {file for _, file in pairs} | set(splits)
    unused_files = sorted(
        {file for files in label_files.values() for file in files.values() if file.stem != "classes"} - used_files
    )
    excluded = list_images(path.parent / "images" / _EXCLUDED) if _EXCLUDED in _read_settings(path) else []
    return pairs, [
        *format_warning("split paths that do not exist", missing_paths),
        *format_warning("skipped label files with no image", unused_files),
        *format_warning("skipped images that are excluded for overlapping the validation split", excluded),
    ]


def read_yolo(source: LabelSource) -> LabelSet:
    """Reads `source.files`: data.yaml, label files, or data.yaml followed by label files."""
    first_file = source.files[0]
    has_yaml = first_file.suffix.lower() in YAML_SUFFIXES
    names = _read_yaml_class_names(first_file) if has_yaml else _find_class_names(first_file.parent)
    if has_yaml and len(source.files) == 1:
        pairs, warnings = _pair_images_with_labels(source, first_file)
    else:
        warnings = []
        text_files = source.files[1:] if has_yaml else source.files
        pairs = [(source.find_entry(file, file.stem, f"{file.stem}.jpg"), file) for file in text_files]
        pairs += [(entry, None) for entry in source.find_unlabelled_images([entry for entry, _ in pairs])]
    files = [file for _, file in pairs if file]
    table = read_text_table(files, [LINE_SYNTAX], ragged=True)
    shapes = parse_shapes(table, names)
    images = [entry for entry, file in pairs if file]
    sizes = np.ones((len(images), 2))
    for file_index in np.unique(shapes.file_indices).tolist():
        size = get_image_size(images[file_index], required_by=files[file_index])
        sizes[file_index] = size
        images[file_index] = dataclasses.replace(images[file_index], size=size)
    if not shapes.is_axis_aligned.all():
        mixed_files = [files[file_index] for file_index in shapes.file_indices[shapes.is_axis_aligned]]
        warnings += format_warning("axis-aligned boxes among polygons, read with angle 0", mixed_files)
    names = names or {index: str(index) for index in np.unique(shapes.classes).tolist()}
    return build_label_set(
        images,
        shapes.file_indices,
        compute_boxes(shapes, sizes),
        [names[index] for index in shapes.classes.tolist()],
        label_files=files,
        declared=list(names.values()),
        unlabelled_images=[entry for entry, file in pairs if not file],
        scores=shapes.scores,
        warnings=[*warnings, *table.warnings],
        has_rotated_format=bool((shapes.point_counts == 4).any()),
    )


def _format_labels(labels: Labels, size: tuple[int, int]) -> str:
    def is_valid(boxes: Float[np.ndarray, "n 5"]) -> Bool[np.ndarray, " n"]:
        """Ultralytics drops an image if a box has its centre outside it, or is larger than it."""
        fractions = compute_axis_aligned_boxes(boxes)[:, :4] / np.tile(size, 2)
        return np.asarray(((fractions >= 0) & (fractions <= 1)).all(axis=1))

    boxes, is_written = fit_boxes_to_image(labels.boxes, size, is_valid=is_valid)
    corners = format_corners(box_corners(boxes[is_written]) / size, decimals=8)
    rows = zip(labels.classes[is_written].tolist(), corners, strict=True)
    return "".join(f"{class_index} {points}\n" for class_index, points in rows)


def _split_training_images(images: Sequence[ImageEntry]) -> list[str]:
    """Returns train, val, test or excluded for each of `images`, which state no validation split."""
    split = split_images(images, validation_fraction=_VALIDATION_FRACTION)
    if not split.is_validation.any():
        # Other images of the only scene are a better validation set than none.
        sceneless_images = [dataclasses.replace(entry, scene="") for entry in images]
        split = split_images(sceneless_images, validation_fraction=_VALIDATION_FRACTION)
    is_test = np.array([entry.split == "test" for entry in images])
    keys = np.select([is_test, split.is_validation, split.is_training], ["test", "val", "train"], _EXCLUDED)
    return list(keys.tolist())


def _assign_splits(images: Sequence[ImageEntry]) -> list[str]:
    """Returns train, val, test or excluded for each of `images`. No file is in both train and val."""
    keys = [{"validation": "val", "test": "test"}.get(entry.split, "train") for entry in images]
    paths = [os.path.realpath(entry.path) for entry in images]
    training_paths = {path for path, key in zip(paths, keys, strict=True) if key == "train"}
    validation_paths = {path for path, key in zip(paths, keys, strict=True) if key == "val"}
    # A stated validation split that contains every training image holds nothing out, so a new one is chosen.
    repeats_training = bool(training_paths) and training_paths <= validation_paths
    duplicate_key = "val" if repeats_training else "train"
    duplicate_paths = training_paths & validation_paths
    for index, path in enumerate(paths):
        if keys[index] == duplicate_key and path in duplicate_paths:
            keys[index] = _EXCLUDED
    if "val" in keys or keys.count("train") < 2:
        return keys
    indices = [index for index, key in enumerate(keys) if key != _EXCLUDED]
    for index, key in zip(indices, _split_training_images([images[index] for index in indices]), strict=True):
        keys[index] = key
    return keys


def serialize_yolo(dataset: LabelSet, path: Path) -> DirectoryContent:
    """Returns `dataset` as data.yaml, labels/ and links in images/. `path` is the directory, or the YAML file in it.

    Ignored boxes are left out, since the format would make them positives.
    """
    yaml_path = path if path.suffix.lower() in YAML_SUFFIXES else path / "data.yaml"
    splits = _assign_splits(dataset.images)
    files: dict[str, str | Path] = {}
    stems = create_unique_stems(dataset.images)
    for entry, labels, stem, split in zip(dataset.images, dataset.labels, stems, splits, strict=True):
        positives = labels[~labels.ignore]
        if entry.has_label_file:
            text = _format_labels(positives, get_image_size(entry, required_by=path)) if len(labels) else ""
            files[f"labels/{split}/{stem}.txt"] = text
        if is_file(entry.path):
            files[f"images/{split}/{stem}{entry.path.suffix}"] = entry.path
    # Ultralytics requires both keys. It reports a val with no images, but would score on training images silently.
    validation_split = "test" if set(splits) == {"test"} else "val"
    settings: dict[str, object] = {"train": "images/train", "val": f"images/{validation_split}"}
    settings |= {split: f"images/{split}" for split in sorted(set(splits))}
    settings["names"] = dict(enumerate(dataset.class_names))
    files[yaml_path.name] = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
    return DirectoryContent(yaml_path.parent, files)


def describe_limitations(dataset: LabelSet, path: Path) -> list[str]:
    """Returns a warning if `dataset`, written to `path`, has training images and no validation images."""
    splits = set(_assign_splits(dataset.images))
    if "val" in splits or "train" not in splits:
        return []
    return [f"{path}: val has no images, since none can be held out; add some before training with Ultralytics"]
