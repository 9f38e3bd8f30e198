"""Ignored boxes over the imagery that a run did not search, so that its vehicles do not count as background."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import shapely

from ossd_jax.formats.georeference import LONLAT, Georeference
from ossd_jax.formats.rasters.images import open_image
from ossd_jax.geometry.geographic import wrap_longitudes
from ossd_jax.imaging.windows import choose_downsample_factor, get_full_window

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_CELL_METRES = 3.0
_MAX_CELLS_PER_SIDE = 512
_SAMPLES_PER_CELL = 4


def _find_textured_cells(path: Path, shape: tuple[int, int], cell_size: int) -> Bool[np.ndarray, "rows columns"]:
    """Returns the cells of the image `path` that are neither nodata nor one colour, and so may show a vehicle."""
    with contextlib.closing(open_image(path)) as raster:
        factor = choose_downsample_factor(cell_size / _SAMPLES_PER_CELL, raster.width, raster.height)
        rgb, valid = raster.read(get_full_window(raster.width, raster.height, factor), factor)
    step = cell_size // factor
    padding = [(0, count * step - size) for count, size in zip(shape, rgb.shape, strict=False)]
    grey = rgb.sum(axis=-1, dtype=np.uint16) * (True if valid is None else valid)
    return np.asarray(np.ptp(np.pad(grey, padding, "edge").reshape(shape[0], step, shape[1], step), axis=(1, 3)) > 0)


def _merge_cells(mask: Bool[np.ndarray, "rows columns"]) -> Float[np.ndarray, "n 4"]:
    """Returns the left, top, right and bottom of disjoint rectangles that cover `mask`."""
    rectangles = []
    tops: dict[tuple[int, int], int] = {}
    for row, cells in enumerate(np.pad(mask, ((0, 1), (1, 1)))):
        edges = np.flatnonzero(np.diff(cells)).tolist()
        spans = list(zip(edges[::2], edges[1::2], strict=True))
        rectangles += [(left, top, right, row) for (left, right), top in tops.items() if (left, right) not in spans]
        tops = {span: tops.get(span, row) for span in spans}
    return np.reshape(rectangles, (-1, 4)).astype(float)


def cover_unsearched_imagery(
    path: Path, georeference: Georeference, searched_area: shapely.Geometry
) -> Float[np.ndarray, "n 5"]:
    """Returns axis-aligned pixel boxes that cover the image `path` outside the normalized `searched_area`."""
    size = np.array([georeference.width, georeference.height])
    min_cell_size = max(_CELL_METRES / georeference.gsd, size.max() / _MAX_CELLS_PER_SIDE, _SAMPLES_PER_CELL)
    cell_size = 2 ** math.ceil(math.log2(min_cell_size))
    starts = np.stack(np.meshgrid(*(np.arange(0, length, cell_size) for length in size)), axis=-1)
    lonlat = georeference.to_crs((starts + np.minimum(starts + cell_size, size)) / 2, LONLAT)
    shapely.prepare(searched_area)
    is_unsearched = ~shapely.intersects_xy(searched_area, wrap_longitudes(lonlat[..., 0]), lonlat[..., 1])
    if is_unsearched.any():
        is_unsearched &= _find_textured_cells(path, is_unsearched.shape, cell_size)
    top_left, bottom_right = np.split(np.minimum(_merge_cells(is_unsearched) * cell_size, np.tile(size, 2)), 2, axis=1)
    return np.column_stack([(top_left + bottom_right) / 2, bottom_right - top_left, np.zeros(len(top_left))])
