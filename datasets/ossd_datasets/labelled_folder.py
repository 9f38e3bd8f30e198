"""A user's own labelled images, in any format that `read_labels` knows, as a TFDS dataset."""

import contextlib
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds

from ossd_datasets.base import (
    PIXEL_REVISION,
    ExampleOrigin,
    VehicleBuilder,
    convert_labels_to_objects,
    create_vehicle_features,
    encode_png,
)
from ossd_jax.errors import InputError
from ossd_jax.formats.axis_aligned import is_axis_aligned
from ossd_jax.formats.footprints import compute_footprint
from ossd_jax.formats.georeference import Georeference, read_georeference
from ossd_jax.formats.image_list import is_file
from ossd_jax.formats.labels.common.image_sizes import describe_size_mismatch
from ossd_jax.formats.labels.common.polygons import MIN_VISIBLE_FRACTION, compute_visible_fraction
from ossd_jax.formats.labels.registry import read_labels
from ossd_jax.formats.rasters.images import open_image
from ossd_jax.geometry.boxes import transform_boxes
from ossd_jax.imaging.warping import resample_image
from ossd_jax.imaging.windows import Window, get_full_window
from ossd_jax.records import ImageEntry, Labels
from ossd_jax.training.examples import LabelKind

_SPLITS = ("train", "validation", "test")
_MAX_UNCHIPPED_PIXELS = 64_000_000
_CHIP_METRES = 200
_CHIP_SIZE_RANGE = (1024, 4096)


class _SourceImage(NamedTuple):
    entry: ImageEntry
    labels: Labels
    chips: list[Window]
    scale_factors: tuple[float, float]
    """The factors along x and y that make its pixels square on the ground."""
    file_versions: list[tuple[int, int]]
    """The size and modification time of each file that it is read from."""
    georeference: Georeference | None

    def get_chip_id(self, chip: Window) -> str:
        """Returns the `image_id` of the example for `chip`."""
        return f"{self.entry.name}#{chip.left},{chip.top}" if len(self.chips) > 1 else self.entry.name


def _split_into_chips(width: int, height: int, gsd: float | None) -> list[Window]:
    """Returns equal chips that do not overlap, so that no pixel of a validation chip is trained on."""
    chip_size = np.clip(_CHIP_METRES / gsd, *_CHIP_SIZE_RANGE) if gsd else 2 * _CHIP_SIZE_RANGE[0]
    columns, rows = (np.linspace(0, size, max(round(size / chip_size), 1) + 1).astype(int) for size in (width, height))
    spans = itertools.product(itertools.pairwise(rows.tolist()), itertools.pairwise(columns.tolist()))
    return [Window(left, top, right, bottom) for (top, bottom), (left, right) in spans]


def _read_image_metadata(entry: ImageEntry, labels: Labels) -> _SourceImage:
    if not is_file(entry.path):
        raise InputError(f"{entry.path}: the labels name this image, but there is no such file")
    with contextlib.closing(open_image(entry.path)) as raster:
        width = raster.width
        height = raster.height
        file_versions = [(status.st_size, status.st_mtime_ns) for status in (file.stat() for file in raster.files)]
    if mismatch := describe_size_mismatch(entry, (width, height)):
        raise InputError(f"{entry.path}: {mismatch}")
    scale_factors = (1.0, 1.0)
    chips = [get_full_window(width, height)]
    georeference = read_georeference(entry.path)
    if georeference:
        entry = dataclasses.replace(entry, gsd=entry.gsd or georeference.gsd)
        if abs(georeference.pixel_size[0] / georeference.pixel_size[1] - 1) > 0.02:
            scale_factors = georeference.pixel_size[0] / georeference.gsd, georeference.pixel_size[1] / georeference.gsd
    if georeference or width * height > _MAX_UNCHIPPED_PIXELS:
        chips = _split_into_chips(width, height, entry.gsd)
    # A box with no area cannot be learnt, since sizes are regressed as logarithms.
    labels = dataclasses.replace(labels, ignore=labels.ignore | (labels.boxes[:, 2:4].min(axis=1) <= 0))
    return _SourceImage(
        dataclasses.replace(entry, split=entry.split or "train"),
        labels,
        chips,
        scale_factors,
        file_versions,
        georeference,
    )


def _deduplicate_across_splits(images: list[_SourceImage]) -> list[_SourceImage]:
    """Keeps an image that is listed in several splits only in the last, so that nothing held out is trained on."""
    last_by_path = {
        image.entry.path: image for image in sorted(images, key=lambda image: _SPLITS.index(image.entry.split))
    }
    return [image for image in images if last_by_path[image.entry.path] is image]


def _assign_scenes(images: list[_SourceImage]) -> list[_SourceImage]:
    """Makes the chips of each image one scene, unless the labels name scenes or there is only one image."""
    if len(images) == 1 or any(image.entry.scene for image in images) or all(len(image.chips) == 1 for image in images):
        return images
    return [image._replace(entry=dataclasses.replace(image.entry, scene=image.entry.name)) for image in images]


def _crop_labels(labels: Labels, chip: Window) -> Labels:
    """Returns the `labels` that intersect `chip`, in its pixels. One that is mostly outside it is set to ignore."""
    boxes = labels.boxes - np.array([chip.left, chip.top, 0, 0, 0])
    visible_fraction = compute_visible_fraction(boxes, chip.width, chip.height)
    return dataclasses.replace(labels, boxes=boxes, ignore=labels.ignore | (visible_fraction < MIN_VISIBLE_FRACTION))[
        visible_fraction > 0
    ]


def _generate_image_examples(image: _SourceImage) -> Iterator[dict[str, Any]]:
    entry = image.entry
    is_chipped = len(image.chips) > 1
    with contextlib.closing(open_image(entry.path)) as raster:
        for chip in image.chips:
            labels = _crop_labels(image.labels, chip) if is_chipped else image.labels
            # A large image is often labelled only in part. The vehicles in the rest must not be learnt as background.
            if is_chipped and len(image.labels) and labels.ignore.all():
                continue
            pixels, inverse = resample_image(raster.read(chip).rgb, image.scale_factors)
            if image.scale_factors != (1, 1):
                forward = np.column_stack([np.diag(1 / inverse.diagonal()), [0, 0]])
                labels = labels.replace_boxes(transform_boxes(labels.boxes, forward))
            yield {
                "image": encode_png(pixels),
                "image_id": image.get_chip_id(chip),
                "scene": entry.scene,
                "gsd": entry.gsd or math.nan,
                "objects": convert_labels_to_objects(labels),
            }


def _compute_fingerprint(images: list[_SourceImage], class_names: tuple[str, ...]) -> str:
    """Returns a hash that changes whenever a label, an image file or an image's metadata does."""
    digest = hashlib.sha256(repr((class_names, PIXEL_REVISION)).encode())
    for image in images:
        entry = dataclasses.replace(image.entry, path=image.entry.path.resolve())
        source = [image.chips, image.scale_factors, image.file_versions]
        digest.update(repr((entry, len(image.labels), source)).encode())
        for column in vars(image.labels).values():
            digest.update(column.tobytes())
    return digest.hexdigest()[:16]


class LabelledFolder(VehicleBuilder):
    """`tfds.builder("labelled_folder", path=PATH)`. Images are in `train` unless the labels state another split.

    `gsd` is NaN where neither the labels nor a georeference give it. A large image is split into chips, named
    `IMAGE#LEFT,TOP`. The prepared copy is named after a fingerprint of the source, so that edited labels are never
    served from a stale one. `notes` are the warnings of the label reader, and `label_set` is its result.
    Images with no label file have no objects; `get_example_origins` tells them from background.
    """

    VERSION = tfds.core.Version("1.1.0")

    def __init__(self, *, path: str | Path, **kwargs: Any) -> None:
        self._path = Path(path)
        dataset = read_labels(self._path, allow_unlabelled=True)
        if not dataset.images:
            raise InputError(f"{path}: no images found")
        # TFDS keeps class names as lines of a file.
        self._class_names = tuple(" ".join(name.splitlines()) for name in dataset.class_names)
        images = list(map(_read_image_metadata, dataset.images, dataset.labels))
        self._images = _assign_scenes(_deduplicate_across_splits(images))
        self.label_set = dataset
        self.notes = dataset.notes
        config = tfds.core.BuilderConfig(name=_compute_fingerprint(self._images, self._class_names))
        super().__init__(**{**kwargs, "config": config})
        self._original_state.update(path=self._path)  # What TFDS pickles.

    def get_example_origins(self) -> dict[str, ExampleOrigin]:
        """Returns the origin of each example by `image_id`."""
        box_kind: LabelKind = "axis_aligned" if is_axis_aligned(self.label_set) else "rotated"
        origins = {}
        for image in self._images:
            label_kind = box_kind if image.entry.has_label_file else "unlabelled"
            for chip in image.chips:
                footprint = compute_footprint(image.georeference, chip) if image.georeference else None
                origins[image.get_chip_id(chip)] = ExampleOrigin(image.entry.path, footprint, label_kind)
        return origins

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description="Aerial images with rotated vehicle boxes, read from a directory.",
            features=create_vehicle_features(self._class_names),
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        present_splits = {image.entry.split for image in self._images}
        return {split: self._generate_examples(split) for split in _SPLITS if split in present_splits}

    def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        images = (image for image in self._images if image.entry.split == split)
        count = 0
        for count, example in enumerate(itertools.chain.from_iterable(map(_generate_image_examples, images)), start=1):
            yield count - 1, example
        if not count:
            raise InputError(f"{self._path}: no label of the split {split} lies on its image")
