"""Selection of the format and the label files of a directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ossd_jax.errors import InputError
from ossd_jax.formats.image_list import list_files
from ossd_jax.formats.labels import yolo
from ossd_jax.formats.labels.common.label_set_builder import format_warning
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.labels.format_detection import CORRUPT, EMPTY, SUFFIXES, detect_format
from ossd_jax.formats.labels.label_format import LabelFormat

type _FileFormats = dict[Path, str | None]
"""The result of `detect_format` for each file."""

_NATIVE_FILE_NAME = "labels.csv"


class FileSelection(NamedTuple):
    """The files to read, the name of their format, and warnings about skipped files."""

    format: str
    files: list[Path]
    warnings: list[str]


def has_label_files(path: Path) -> bool:
    """Returns whether `path` is a label file, or a directory with one at any depth."""
    files = list_files(path, SUFFIXES) if path.is_dir() else [path]
    return any(detect_format(file) or file.name.lower() == _NATIVE_FILE_NAME for file in files)


def _detect_file_formats(directory: Path, exclude: Path | None) -> _FileFormats:
    """A labels.csv directly in `directory` takes precedence over other tables."""
    files = [file for file in list_files(directory, SUFFIXES) if not (exclude and file.is_relative_to(exclude))]
    file_formats = {file: detect_format(file) for file in files}
    native_files = [file for file in files if file.name.lower() == _NATIVE_FILE_NAME and file.parent == directory]
    if not native_files:
        return file_formats
    return {file: name for file, name in file_formats.items() if name != "csv"} | {native_files[0]: "csv"}


def _choose_format(directory: Path, file_formats: _FileFormats, formats: Mapping[str, LabelFormat]) -> str:
    examples = {name: file for file, name in reversed(file_formats.items()) if name in formats}
    if len(examples) > 1:
        details = ", ".join(f"{file.relative_to(directory)} is {name}" for name, file in examples.items())
        raise InputError(f"{directory}: contains labels in several formats ({details}); pass one file or directory")
    if not examples and not {EMPTY, CORRUPT} & set(file_formats.values()):
        raise InputError(f"{directory}: no labels in it; expected one of these formats: {', '.join(formats)}")
    return str(next(iter(examples), "dota"))


def _partition_files(
    source: LabelSource, file_formats: _FileFormats, format: str, formats: Mapping[str, LabelFormat]
) -> tuple[list[Path], list[Path]]:
    """Returns the files to read as `format`, and the files with the same extension that contain no labels.

    A file that is named like an image is read whatever its content, so that a corrupt one is reported.
    """
    label_files: list[Path] = []
    skipped_files: list[Path] = []
    suffixes = {file.suffix.lower() for file, name in file_formats.items() if name == format and format != "csv"}
    for file, name in file_formats.items():
        if name == format:
            label_files.append(file)
        elif name not in formats and file.suffix.lower() == formats[format].per_image_suffix:
            image_path = source.find_image(file, file.stem, source.list_image_directories(file.parent))
            if name or image_path:
                label_files.append(file)
            else:
                skipped_files.append(file)
        elif name is None and file.suffix.lower() in suffixes:
            skipped_files.append(file)
    return label_files, [file for file in skipped_files if file.name.lower() != "classes.txt"]


def select_files(
    source: LabelSource, formats: Mapping[str, LabelFormat], *, format: str | None, exclude: Path | None
) -> FileSelection:
    """Selects the label files under the directory `source.path`.

    Args:
        source: The directory, and the location of its images.
        formats: The readable formats by name.
        format: The name of the format to read. None detects it.
        exclude: A file or directory to skip.
    """
    file_formats = _detect_file_formats(source.path, exclude)
    yaml_files = [file for file, name in file_formats.items() if name and file.suffix.lower() in yolo.YAML_SUFFIXES]
    # A data.yaml decides the format only if no other file does, since Roboflow adds one to its DOTA exports.
    non_yaml_formats = {file: name for file, name in file_formats.items() if file not in yaml_files}
    if not format:
        has_other_labels = any(name in formats for name in non_yaml_formats.values())
        format = _choose_format(source.path, non_yaml_formats if has_other_labels else file_formats, formats)
    if format != "yolo_obb":
        yaml_files = []
    elif len(yaml_files) > 1:
        raise InputError(f"{source.path}: contains both {yaml_files[0]} and {yaml_files[1]}; pass one of them")
    elif yaml_files and not source.images and yolo.read_yaml_splits(yaml_files[0])[0]:
        return FileSelection(format, yaml_files, warnings=[])
    label_files, skipped_files = _partition_files(source, non_yaml_formats, format, formats)
    if not label_files:
        raise InputError(f"{source.path}: contains no {format} labels")
    warnings = format_warning("skipped files that contain no labels", skipped_files)
    return FileSelection(format, [*yaml_files, *label_files], warnings)
