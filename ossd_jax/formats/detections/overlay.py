"""Overlay images: a JPEG copy of each input image with its detections drawn on it."""

from __future__ import annotations

import collections
import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.detections.results import ImageResult
from ossd_jax.formats.rasters.base import Raster
from ossd_jax.formats.rasters.images import open_image
from ossd_jax.formats.sources.paths import get_mirror_path
from ossd_jax.geometry.boxes import transform_boxes
from ossd_jax.imaging.drawing import MIN_ARROWHEAD_FRONT_SCORE, draw_boxes, save_image
from ossd_jax.imaging.windows import Window, choose_downsample_factor

if TYPE_CHECKING:
    from jaxtyping import UInt8

SUFFIX = ".overlay.jpg"
MAX_PIXELS = 64_000_000
_MAX_JPEG_SIZE = 65_000


def get_mirrored_paths(output_directory: Path, image_paths: Sequence[Path]) -> list[Path]:
    """Returns a path in `output_directory` for each of `image_paths`, mirroring their directory tree.

    An image's extension is kept in the name only if another image differs from it by extension or letter case alone.
    """
    absolute_paths = [Path(os.path.normpath(get_mirror_path(path).absolute())) for path in image_paths]
    root = os.path.commonpath([path.parent for path in absolute_paths])
    stems = [path.with_suffix("") for path in absolute_paths]
    stem_counts = collections.Counter(str(stem).lower() for stem in stems)
    names = [
        path if stem_counts[str(stem).lower()] > 1 else stem for path, stem in zip(absolute_paths, stems, strict=True)
    ]
    return [output_directory / name.relative_to(root) for name in names]


def get_overlay_paths(output_directory: Path, image_paths: Sequence[Path]) -> list[Path]:
    """Returns the path in `output_directory` of the overlay of each of `image_paths`."""
    return [path.with_name(path.name + SUFFIX) for path in get_mirrored_paths(output_directory, image_paths)]


def downsample_window(window: Window, min_factor: float) -> tuple[Window, int]:
    """Returns `window` downsampled by the smallest power of two that is at least `min_factor`, and that factor."""
    factor = choose_downsample_factor(2 ** math.ceil(math.log2(min_factor)), window.width, window.height)
    return Window(*(edge // factor for edge in window)), factor


def check_imagery(image: ImageResult) -> None:
    """Raises InputError if the pixels of `image` are not available."""
    if not image.has_imagery:
        raise InputError(f"{image.entry.name}: the image is not available, so it cannot be drawn")


def open_imagery(image: ImageResult) -> Raster:
    """Opens the pixels of `image` with the bands and the tone curve that the detector saw."""
    check_imagery(image)
    return open_image(image.entry.path, image.bands, normalize=image.normalize)


def draw_overlay(image: ImageResult, *, max_size: int = _MAX_JPEG_SIZE) -> UInt8[np.ndarray, "height width 3"]:
    """Draws the detections of `image` on its searched window, limited to `MAX_PIXELS` and to a side of `max_size`."""
    width, height = image.searched_window.width, image.searched_window.height
    min_factor = max(math.sqrt(width * height / MAX_PIXELS), max(width, height) / max_size)
    window, factor = downsample_window(image.searched_window, min_factor)
    with contextlib.closing(open_imagery(image)) as raster:
        rgb = raster.read(window, factor).rgb
    image_to_overlay = np.array([[1 / factor, 0, -window.left], [0, 1 / factor, -window.top]])
    boxes = transform_boxes(image.detections.boxes, image_to_overlay)
    front_known = image.detections.front_scores >= MIN_ARROWHEAD_FRONT_SCORE
    return draw_boxes(rgb, boxes, image.detections.classes, front_known=front_known)


def write_overlay(path: Path, image: ImageResult) -> None:
    """Saves `draw_overlay(image)` to `path`."""
    save_image(draw_overlay(image), path)
