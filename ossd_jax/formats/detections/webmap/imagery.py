"""Cuts the imagery into the tiles that the page embeds."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from ossd_jax.formats.detections.overlay import downsample_window, open_imagery
from ossd_jax.formats.detections.results import ImageResult
from ossd_jax.formats.detections.webmap.plane import DECIMALS, Plane, has_pixel_grid, sample_window
from ossd_jax.formats.webpage import encode_data_url
from ossd_jax.imaging.windows import MaskedImage, Window

if TYPE_CHECKING:
    from jaxtyping import Float

MAX_PIXELS = 150_000_000
"""More imagery than this is downsampled, so that a browser can open the page."""
_TILE_SIZE = 1024
_TILE_OVERLAP = 2
"""Hides the seams between tiles."""
_TILES_PER_READ = 24
_THUMBNAIL_FACTOR = 8
_MAX_MESH_ERROR = 1.0
"""In pixels. The perspective of a drone photo is not an affine transform."""
_MAX_MESH_CELLS = 12


def _split_window(window: Window, width: int) -> Iterator[Window]:
    """Yields overlapping parts of `window` that are `width` wide and one tile high."""
    tops = range(window.top, window.bottom, _TILE_SIZE)
    lefts = range(window.left, window.right, width)
    for top, left in itertools.product(tops, lefts):
        yield Window(left, top, left + width + _TILE_OVERLAP, top + _TILE_SIZE + _TILE_OVERLAP).intersect_with(window)


def _read_tiles(image: ImageResult, window: Window, factor: int) -> Iterator[tuple[Window, MaskedImage]]:
    """Yields the tiles of `window` that have a valid pixel, from `image` downsampled by `factor`."""
    with contextlib.closing(open_imagery(image)) as raster:
        for strip in _split_window(window, _TILE_SIZE * _TILES_PER_READ):
            rgb, valid = raster.read(strip, factor)
            for tile in _split_window(strip, _TILE_SIZE):
                slices = tile.to_slices(strip.left, strip.top)
                if tile.top == strip.top and (valid is None or valid[slices].any()):
                    yield tile, MaskedImage(rgb[slices], None if valid is None else valid[slices])


def _create_thumbnail(pixels: MaskedImage) -> MaskedImage:
    size = [math.ceil(side / _THUMBNAIL_FACTOR) for side in pixels.rgb.shape[1::-1]]
    rgb = cv2.resize(pixels.rgb, size, interpolation=cv2.INTER_AREA)
    if pixels.valid is None:
        return MaskedImage(rgb, None)
    return MaskedImage(rgb, cv2.resize(pixels.valid.astype(np.uint8), size, interpolation=cv2.INTER_AREA) > 0)


def _create_mesh(image: ImageResult, plane: Plane, tile: Window, factor: int) -> Float[np.ndarray, "size size 2"]:
    """Returns a grid of map points over `tile` that is fine enough for each cell to be drawn as a parallelogram."""
    top_left, top_right, bottom_left, bottom_right = plane.project_pixels(image, factor * sample_window(tile, 2))
    pixel_size = math.dist(top_left, top_right) / tile.width
    error = math.dist(top_right + bottom_left - top_left, bottom_right) / pixel_size
    point_count = 1 + int(np.clip(math.ceil(math.sqrt(error / _MAX_MESH_ERROR)), 1, _MAX_MESH_CELLS))
    return plane.project_pixels(image, factor * sample_window(tile, point_count)).reshape(point_count, point_count, 2)


def _encode_image(image: ImageResult, plane: Plane, min_factor: float) -> Iterator[dict[str, Any]]:
    window, factor = downsample_window(image.searched_window, min_factor)
    for tile, pixels in _read_tiles(image, window, factor):
        mesh = _create_mesh(image, plane, tile, factor).round(DECIMALS)
        yield {
            "mesh": mesh.tolist(),
            "bounds": [*mesh.min(axis=(0, 1)).tolist(), *mesh.max(axis=(0, 1)).tolist()],
            "pixelSize": math.dist(mesh[0, 0], mesh[0, -1]) / tile.width,
            "image": encode_data_url(*pixels),
            "thumbnail": encode_data_url(*_create_thumbnail(pixels)),
        }


def encode_tiles(images: Sequence[ImageResult], plane: Plane) -> list[dict[str, Any]]:
    """Returns the tiles of the searched windows of `images`, positioned on `plane`."""
    readable = {index: image for index, image in enumerate(images) if image.has_imagery and has_pixel_grid(image)}
    pixel_count = sum(image.searched_window.width * image.searched_window.height for image in readable.values())
    min_factor = max(math.sqrt(pixel_count / MAX_PIXELS), 1)
    return [
        {"imageIndex": index, **tile}
        for index, image in readable.items()
        for tile in _encode_image(image, plane, min_factor)
    ]
