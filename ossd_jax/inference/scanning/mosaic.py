"""Reads windows that extend into adjacent rasters, so that a vehicle on their boundary is not truncated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from ossd_jax.errors import InputError, NetworkError
from ossd_jax.formats.georeference import apply_affine
from ossd_jax.formats.rasters.base import Raster
from ossd_jax.formats.rasters.images import open_image
from ossd_jax.imaging.warping import FILL_VALUE, to_opencv_coordinates
from ossd_jax.imaging.windows import MaskedImage, Window, choose_downsample_factor, get_full_window
from ossd_jax.inference.scanning.raster_info import RasterInfo

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, UInt8


class RasterCache:
    """Keeps files open from one window to the next, for one thread."""

    def __init__(self) -> None:
        self._rasters: dict[RasterInfo, Raster] = {}
        self._network_errors: dict[RasterInfo, str] = {}

    def read(self, raster: RasterInfo, window: Window, downsample_factor: int) -> MaskedImage:
        """Reads `window` of `raster`, in pixels downsampled by `downsample_factor`.

        After a `NetworkError`, every read of that raster fails at once, and does not wait for its own retries.
        """
        if raster in self._network_errors:
            raise NetworkError(self._network_errors[raster])
        try:
            if raster not in self._rasters:
                self._rasters[raster] = open_image(raster.path, raster.bands, normalize=raster.normalize)
            return self._rasters[raster].read(window, downsample_factor)
        except NetworkError as error:
            self._network_errors[raster] = str(error)
            raise

    def close(self, *, keep: Sequence[RasterInfo] = ()) -> None:
        """Closes all files except those of the rasters in `keep`."""
        for raster in self._rasters.keys() - set(keep):
            self._rasters.pop(raster).close()


def compute_mask_bounds(mask: Bool[np.ndarray, "height width"]) -> Window:
    """Returns the smallest window that contains the true pixels of `mask`."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return Window(left, top, left + width, top + height)


def _get_corners(window: Window) -> Float[np.ndarray, "4 2"]:
    return np.array(window, float)[[[0, 1], [2, 1], [2, 3], [0, 3]]]


def _copy_neighbour_pixels(
    cache: RasterCache,
    neighbour: RasterInfo,
    matrix: Float[np.ndarray, "2 3"],
    rgb: UInt8[np.ndarray, "height width 3"],
    missing: Bool[np.ndarray, "height width"],
) -> None:
    """Fills `missing` pixels of `rgb` from `neighbour`, updating both. `matrix` maps `rgb` to `neighbour`."""
    inverse_matrix = np.linalg.inv(np.vstack([matrix, [0, 0, 1]]))[:2]
    outline = apply_affine(inverse_matrix, _get_corners(get_full_window(neighbour.width, neighbour.height)))
    overlap = Window.from_points(outline).intersect_with(get_full_window(*rgb.shape[1::-1]))
    if not (overlap.width and overlap.height and missing[overlap.to_slices()].any()):
        return
    gap = Window(*np.add(compute_mask_bounds(missing[overlap.to_slices()]), overlap[:2] * 2).tolist())

    pixel_step = float(np.linalg.norm(matrix[:, :2], axis=0).min())
    downsample_factor = choose_downsample_factor(1.1 * pixel_step, neighbour.width, neighbour.height)
    matrix = matrix / downsample_factor
    source_window = Window.from_points(apply_affine(matrix, _get_corners(gap))).add_margin(1)
    source_window = source_window.intersect_with(get_full_window(neighbour.width, neighbour.height, downsample_factor))
    if not (source_window.width and source_window.height):
        return
    source = cache.read(neighbour, source_window, downsample_factor)
    source_valid = np.ones(source.rgb.shape[:2], np.uint8) if source.valid is None else source.valid.astype(np.uint8)

    first_pixel_centre = apply_affine(matrix, np.add(gap[:2], 0.5)) - source_window[:2]
    gap_matrix = np.column_stack([matrix[:, :2], to_opencv_coordinates(first_pixel_centre)])
    size = gap.width, gap.height
    pixels = cv2.warpAffine(
        source.rgb, gap_matrix, size, flags=cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    is_valid = cv2.warpAffine(source_valid, gap_matrix, size, flags=cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST) > 0
    is_copied = missing[gap.to_slices()] & is_valid
    rgb[gap.to_slices()][is_copied] = pixels[is_copied]
    missing[gap.to_slices()] &= ~is_copied


def _fill_from_neighbour(
    cache: RasterCache,
    raster: RasterInfo,
    neighbour: RasterInfo,
    window: Window,
    downsample_factor: int,
    rgb: UInt8[np.ndarray, "height width 3"],
    missing: Bool[np.ndarray, "height width"],
) -> None:
    assert raster.georeference and neighbour.georeference
    to_raster = downsample_factor * np.array([[1, 0, window.left], [0, 1, window.top], [0, 0, 1 / downsample_factor]])
    matrix = raster.georeference.compute_transform_to(
        neighbour.georeference, downsample_factor * _get_corners(window).mean(axis=0)
    )
    try:
        _copy_neighbour_pixels(cache, neighbour, matrix @ to_raster, rgb, missing)
    except NetworkError:
        raise  # The neighbour's fingerprint will not change, so the journal would keep a result that lacks its pixels.
    except InputError:
        pass  # A corrupt neighbour is reported when it is scanned.


def warp_neighbour(
    cache: RasterCache, raster: RasterInfo, neighbour: RasterInfo, window: Window, downsample_factor: int
) -> MaskedImage:
    """Returns the pixels of `neighbour` in `window` of `raster`, which is downsampled by `downsample_factor`."""
    rgb = np.full((window.height, window.width, 3), FILL_VALUE, np.uint8)
    missing = np.ones(rgb.shape[:2], bool)
    _fill_from_neighbour(cache, raster, neighbour, window, downsample_factor, rgb, missing)
    return MaskedImage(rgb, ~missing)


def fill_from_neighbours(
    cache: RasterCache,
    image: MaskedImage,
    raster: RasterInfo,
    neighbours: Sequence[RasterInfo],
    window: Window,
    downsample_factor: int,
) -> MaskedImage:
    """Extends `image` to `window`, and fills its nodata and the added pixels from adjacent rasters.

    Args:
        cache: The open files.
        image: The part of `window` that lies inside `raster`.
        raster: The raster that `image` was read from.
        neighbours: The adjacent rasters, in order of precedence.
        window: The region to return, in downsampled pixels of `raster`.
        downsample_factor: The raster's pixels per pixel of `image`.
    """
    inner_window = window.intersect_with(get_full_window(raster.width, raster.height, downsample_factor))
    if not neighbours or (inner_window == window and image.valid is None):
        return image
    rgb = np.full((window.height, window.width, 3), FILL_VALUE, np.uint8)
    missing = np.ones(rgb.shape[:2], bool)
    rgb[inner_window.to_slices(*window[:2])] = image.rgb
    missing[inner_window.to_slices(*window[:2])] = False if image.valid is None else ~image.valid
    for neighbour in neighbours:
        _fill_from_neighbour(cache, raster, neighbour, window, downsample_factor, rgb, missing)
    return MaskedImage(rgb, ~missing if missing.any() else None)
