"""The registry of label formats, and the functions that read and write any of them. See docs/labels.md."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.image_list import list_images, read_image_list
from ossd_jax.formats.labels import (
    coco,
    cvat,
    dlr,
    dota,
    dota_task1,
    gis,
    label_studio,
    labelme,
    native_csv,
    rolabelimg,
    ultralytics,
    vedai,
    yolo,
)
from ossd_jax.formats.labels.common.directory_writer import check_directory, write_directory
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.labels.file_selection import has_label_files, select_files
from ossd_jax.formats.labels.format_detection import detect_format
from ossd_jax.formats.labels.label_format import Feature, LabelFormat, find_features
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.records import Labels, LabelSet

if TYPE_CHECKING:
    from jaxtyping import Float


_ALL_FEATURES = ~Feature(0)
_LABELME_FEATURES = Feature.FRONTS | Feature.IGNORED_BOXES | Feature.SPLITS | Feature.SCORES

FORMATS = {
    "csv": LabelFormat(
        read=native_csv.read_native_csv,
        write_file=native_csv.write_label_csv,
        features=_ALL_FEATURES,
        get_sidecar_path=native_csv.get_image_list_path,
        output_suffixes=(".csv",),
        fallback_suffixes=(".csv", ".tsv"),
    ),
    "dota": LabelFormat(
        read=dota.read_dota,
        serialize_directory=dota.serialize_dota,
        features=Feature.FRONTS | Feature.IGNORED_BOXES | Feature.GSD | Feature.SPLITS,
        fallback_suffixes=(".txt",),
        per_image_suffix=".txt",
    ),
    "dota_task1": LabelFormat(
        read=dota_task1.read_dota_task1, serialize_directory=dota_task1.serialize_dota_task1, features=Feature.SCORES
    ),
    "yolo_obb": LabelFormat(
        read=yolo.read_yolo,
        serialize_directory=yolo.serialize_yolo,
        features=Feature.SPLITS,
        describe_limitations=yolo.describe_limitations,
        output_suffixes=yolo.YAML_SUFFIXES,
        fallback_suffixes=(".yaml",),
        per_image_suffix=".txt",
    ),
    "rolabelimg": LabelFormat(read=rolabelimg.read_rolabelimg, fallback_suffixes=(".xml",), per_image_suffix=".xml"),
    "label_studio": LabelFormat(
        read=label_studio.read_label_studio,
        write_file=label_studio.write_label_studio,
        features=Feature.IGNORED_BOXES | Feature.SCORES,
    ),
    "cvat": LabelFormat(read=cvat.read_cvat),
    "coco": LabelFormat(
        read=coco.read_coco,
        write_file=coco.write_coco,
        features=_ALL_FEATURES,
        describe_limitations=coco.describe_limitations,
        output_suffixes=(".json",),
        fallback_suffixes=(".json",),
    ),
    "labelme": LabelFormat(
        read=labelme.read_labelme,
        serialize_directory=labelme.serialize_labelme,
        features=_LABELME_FEATURES,
        describe_limitations=labelme.describe_limitations,
        per_image_suffix=".json",
    ),
    "anylabeling": LabelFormat(
        read=labelme.read_labelme,
        serialize_directory=labelme.serialize_anylabeling,
        features=_LABELME_FEATURES,
        describe_limitations=labelme.describe_limitations,
        detected_as="labelme",
    ),
    "ultralytics": LabelFormat(read=ultralytics.read_ultralytics),
    "dlr": LabelFormat(read=dlr.read_dlr),
    "vedai": LabelFormat(read=vedai.read_vedai, per_image_suffix=".txt"),
    "gis": LabelFormat(read=gis.read_gis),
}
READABLE_FORMATS = tuple(FORMATS)
"""The names of the formats that `read_labels` reads."""
WRITABLE_FORMATS = tuple(name for name, label_format in FORMATS.items() if label_format.is_writable)
"""The names of the formats that `write_labels` writes."""


def _choose_file_format(path: Path) -> str:
    detected_name = detect_format(path)
    if detected_name is not None and detected_name in FORMATS:
        return detected_name
    for name, label_format in FORMATS.items():
        if path.suffix.lower() in label_format.fallback_suffixes:
            return name
    raise InputError(f"{path}: not labels in any of these formats: {', '.join(READABLE_FORMATS)}")


def _resolve_input_format(format: str | None) -> str | None:
    if format is None:
        return None
    if format not in FORMATS:
        raise InputError(f"format must be one of {', '.join(READABLE_FORMATS)}, got {format!r}")
    return FORMATS[format].detected_as or format


def _read_unlabelled(source: LabelSource) -> LabelSet:
    """Reads an image list, or the images of a directory. Its images.csv, if any, supplies gsd, scene and split."""
    list_path = source.path / "images.csv" if source.is_directory else source.path
    entries = {entry.path: entry for entry in read_image_list(list_path)} if list_path.is_file() else {}
    if source.is_directory:
        for image_path in list_images(source.path):
            entries.setdefault(image_path, source.create_entry(image_path, split=source.get_split(image_path)))
    if not entries:
        raise InputError(f"{source.path}: contains no labels and no images")
    images = [dataclasses.replace(entry, has_label_file=False) for entry in entries.values()]
    return LabelSet(images, [Labels.empty() for _ in images], class_names=())


def read_labels(
    path: Path,
    *,
    format: str | None = None,
    images: Path | None = None,
    allow_unlabelled: bool = False,
    exclude: Path | None = None,
    reference: LabelSet | None = None,
) -> LabelSet:
    """Reads labels in any format. The `notes` of the result are warnings to show to the user.

    Args:
        path: A label file, or a directory with label files at any depth.
        format: One of `READABLE_FORMATS`. None detects it.
        images: The directory of the images, if they are not in a default location.
        allow_unlabelled: Whether `path` may be an image list, or a directory that has images and no labels.
        exclude: A file or directory under `path` to skip, such as an earlier conversion of the same labels.
        reference: The labels whose images and classes a result file (dota_task1, ultralytics) refers to by id.
    """
    format = _resolve_input_format(format)
    for input_path in (path, images):
        if input_path and not input_path.exists() and ".gpkg:" not in input_path.name:
            raise InputError(f"{input_path}: no such file or directory")
    source = LabelSource(path, [path], images=images, reference=reference)
    may_be_unlabelled = allow_unlabelled and not format and (source.is_directory or path.suffix.lower() == ".csv")
    if may_be_unlabelled and not has_label_files(path):
        return _read_unlabelled(source)
    warnings: list[str] = []
    if source.is_directory:
        format, source.files, warnings = select_files(source, FORMATS, format=format, exclude=exclude)
    dataset = FORMATS[format or _choose_file_format(path)].read(source)
    return dataclasses.replace(dataset, notes=(*warnings, *dataset.notes))


def list_label_files(path: Path, *, format: str | None = None, exclude: Path | None = None) -> list[Path]:
    """Returns the label files that `read_labels` reads for the same arguments, with the image lists of tables."""
    files = [path]
    if path.is_dir():
        files = select_files(LabelSource(path), FORMATS, format=_resolve_input_format(format), exclude=exclude).files
    tables = [file for file in files if file.suffix.lower() in (".csv", ".tsv")]
    return [*files, *map(native_csv.get_image_list_path, tables), *(table.with_name("images.csv") for table in tables)]


def resolve_output_format(path: Path, format: str | None = None) -> str:
    """Returns `format`, which must be writable, or if it is None the format that `path` implies."""
    if format in WRITABLE_FORMATS:
        return str(format)
    if not format:
        for name, label_format in FORMATS.items():
            if path.suffix.lower() in label_format.output_suffixes:
                return name
    problem = f"cannot write the format {format!r}" if format else "the extension does not identify an output format"
    raise InputError(f"{path}: {problem}; give --format as one of {', '.join(WRITABLE_FORMATS)}")


def describe_losses(dataset: LabelSet, format: str, *, output: Path | None = None) -> list[str]:
    """Returns warnings about what is lost when `dataset` is written in `format`.

    With `output`, the path to write, they include the format's `describe_limitations`.
    """
    label_format = FORMATS[format]
    lost_features = find_features(dataset) & ~label_format.features
    warnings = [f"{format} does not keep: {lost_features.format_names()}"] if lost_features else []
    if output and label_format.describe_limitations:
        warnings += label_format.describe_limitations(dataset, output)
    return warnings


def check_label_output(dataset: LabelSet, path: Path, *, format: str | None, policy: OutputPolicy) -> None:
    """Raises InputError if `policy` does not let `write_labels` write `dataset`, whose boxes may be omitted."""
    label_format = FORMATS[resolve_output_format(path, format)]
    if label_format.serialize_directory:
        check_directory(*label_format.serialize_directory(dataset, path), policy)
    else:
        policy.check(label_format.list_output_files(path))


def write_labels(
    dataset: LabelSet,
    path: Path,
    *,
    format: str | None = None,
    scores: Sequence[Float[np.ndarray, " _"]] | None = None,
    overwrite: bool = False,
    policy: OutputPolicy | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes `dataset` in a label format.

    Args:
        dataset: The images and their labels.
        path: A file for csv, coco and label_studio, and a directory for the other formats.
        format: One of `WRITABLE_FORMATS`. None selects it by the extension of `path`.
        scores: One array per image.
        overwrite: Whether to discard what the user made or edited at `path`. By default such a file is kept as
            NAME.bak, and such a file in a directory is an InputError.
        policy: A command's overwrite policy, which takes precedence over `overwrite`.
        metadata: Stored in the manifest; see `OutputPolicy.protect`.
    """
    label_format = FORMATS[resolve_output_format(path, format)]
    policy = policy or OutputPolicy("write_labels", overwrite=overwrite, backup=True)
    if scores is not None:
        dataset = dataclasses.replace(dataset, scores=list(scores))
    if label_format.write_file:
        with policy.protect(label_format.list_output_files(path), metadata=metadata):
            label_format.write_file(dataset, path)
    elif label_format.serialize_directory:
        write_directory(*label_format.serialize_directory(dataset, path), policy, metadata=metadata)
