"""The files that a detection run writes: validated before the scan, and written after it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ossd_jax.errors import InputError
from ossd_jax.formats.detections import crops, overlay
from ossd_jax.formats.detections.registry import check_outputs, get_output_format, list_result_paths, write_result_file
from ossd_jax.formats.detections.results import DetectionResults, ImageResult
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.inference.detector import Detector
from ossd_jax.inference.weights import load_weights
from ossd_jax.records import ImageEntry


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Where results are written.

    Attributes:
        paths: Detection files, whose extensions select their formats; with `label_format`, one file or directory.
        overlay_directory: Receives one overlay image per input image.
        crop_directory: Receives one directory of vehicle crops per input image.
        label_format: The name of a label format to write instead of a detection format.
        overwrite: Whether files that the user made or edited may be replaced.
    """

    paths: tuple[Path, ...]
    overlay_directory: Path | None = None
    crop_directory: Path | None = None
    label_format: str | None = None
    overwrite: bool = False


@dataclasses.dataclass(frozen=True)
class OutputPlan:
    """The validated output paths of one run."""

    options: OutputOptions
    output_paths: tuple[Path, ...]
    """`options.paths`, their zone sidecars, and the directories of the overlays and crops."""
    overlay_paths: dict[Path, Path]
    """Maps each image path to the path of its overlay."""
    crop_directories: dict[Path, Path]
    """Maps each image path to the directory of its crops."""
    policy: OutputPolicy


def validate_output_options(options: OutputOptions, *, has_zones: bool) -> None:
    """Raises `InputError` if `options` names an unknown format, or a label format when `has_zones` is true."""
    if not options.label_format:
        for path in options.paths:
            get_output_format(path)
        return
    from ossd_jax.formats.labels.registry import resolve_output_format

    if has_zones or len(options.paths) != 1:
        raise InputError("--format needs one --output, and cannot hold --zones")
    resolve_output_format(options.paths[0], options.label_format)


def list_georeferenced_outputs(options: OutputOptions) -> list[Path]:
    """Returns those of `options.paths` whose format requires georeferenced images."""
    return [path for path in options.paths if not options.label_format and get_output_format(path).needs_georeference]


def plan_outputs(
    options: OutputOptions,
    *,
    entries: Sequence[ImageEntry],
    weights: str | Path | Detector,
    other_input_paths: Sequence[Path],
    has_zones: bool,
) -> OutputPlan:
    """Lists and validates every output path, so that an invalid one fails before the scan.

    Args:
        options: The requested outputs.
        entries: The images to scan.
        weights: The model, whose class names are part of the file names of some label formats.
        other_input_paths: Image lists and polygon layers, which must not be replaced either.
        has_zones: Whether zone counts are written.
    """
    image_paths = [entry.path for entry in entries]
    overlay_paths = {}
    if options.overlay_directory and image_paths:
        targets = overlay.get_overlay_paths(options.overlay_directory, image_paths)
        overlay_paths = dict(zip(image_paths, targets, strict=True))
    crop_directories = {}
    if options.crop_directory and image_paths:
        crop_directories = crops.get_crop_directories(options.crop_directory, image_paths)
    policy = OutputPolicy("detect", inputs=[*image_paths, *other_input_paths], overwrite=options.overwrite)
    if options.label_format:
        from ossd_jax.formats.detections.prelabels import check_prelabels

        class_names = (
            load_weights(weights).config.class_names if isinstance(weights, str | Path) else weights.class_names
        )
        check_prelabels(options.paths[0], entries, class_names, format=options.label_format, policy=policy)
    else:
        check_outputs(options.paths, policy, has_zones=has_zones)
    policy.check(list(overlay_paths.values()))
    policy.check([path for directory in crop_directories.values() for path in crops.list_checked_paths(directory)])
    directories = filter(None, (options.overlay_directory, options.crop_directory))
    output_paths = (*list_result_paths(options.paths, has_zones=has_zones), *directories)
    return OutputPlan(options, output_paths, overlay_paths, crop_directories, policy)


def write_results(plan: OutputPlan, results: DetectionResults) -> None:
    """Writes `results` to the result paths of `plan`."""
    if plan.options.label_format:
        from ossd_jax.formats.detections.prelabels import write_prelabels

        write_prelabels(plan.options.paths[0], results, format=plan.options.label_format, policy=plan.policy)
        return
    for path in dict.fromkeys(plan.options.paths):
        write_result_file(path, results, plan.policy)


def write_overlay(plan: OutputPlan, image: ImageResult) -> None:
    """Writes the overlay of `image` to its path in `plan`."""
    path = plan.overlay_paths[image.entry.path]
    with plan.policy.protect([path]):
        overlay.write_overlay(path, image)
