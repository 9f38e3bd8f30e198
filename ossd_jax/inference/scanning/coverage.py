"""The part of a raster that was searched: its extent, less nodata and untagged fill.

Each window reports its gaps as polygons, computed from the pixels that it reads anyway. Whether a region of one colour
is fill is decided on the union of all windows, so the result does not depend on the tiling.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from ossd_jax.formats.georeference import LONLAT, Georeference
from ossd_jax.imaging.windows import MaskedImage, Window, get_full_window

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, UInt8
    from shapely import Geometry

MIN_GAP_METRES = 4.0
"""A narrower gap may be a pure white or black vehicle, and counts as searched."""
_MIN_BORDER_FILL_M2 = 100.0
_MIN_INTERIOR_FILL_M2 = 2500.0
"""Smaller regions of one colour inside the imagery are clipped highlights and shadows."""
_MAX_VEHICLE_M2 = 100.0
_MIN_FLAT_SAMPLES = 16
_CELLS_PER_GAP = 10
"""Gaps are traced on a grid with at least this many cells across the narrowest one, not on every pixel."""
_MAX_SEGMENT_METRES = 50.0
_MAX_SEGMENT_DEGREES = 0.1
_SAMPLE_KERNEL = np.ones((3, 3), np.uint8)

NO_GAPS: Float[np.ndarray, " values"] = np.zeros(0)


def _open_mask(mask: UInt8[np.ndarray, "height width"], size: int) -> UInt8[np.ndarray, "height width"]:
    """Removes the regions of `mask` that are narrower than `size` pixels."""
    kernel = np.ones((size | 1, size | 1), np.uint8)
    return np.asarray(cv2.morphologyEx(mask, cv2.MORPH_OPEN, kernel, borderValue=(0,)), np.uint8)


def _open_cells(
    mask: UInt8[np.ndarray, "height width"], size: int, cell_size: int
) -> UInt8[np.ndarray, "rows columns"]:
    """Returns `mask` reduced to squares of `cell_size`, without the regions that are narrower than `size` of them."""
    if cell_size == 1:
        return _open_mask(mask, size)
    # With its anchor in a corner, the erosion leaves the minimum of each cell in the cell's first pixel.
    minima = cv2.erode(mask, np.ones((cell_size, cell_size), np.uint8), anchor=(0, 0))[::cell_size, ::cell_size]
    opened = _open_mask(np.asarray(minima, np.uint8), size)
    # A cell on the boundary goes by its centre, so that the area is unbiased.
    centres = mask[cell_size // 2 :: cell_size, cell_size // 2 :: cell_size]
    return np.asarray(cv2.dilate(opened, _SAMPLE_KERNEL) & centres, np.uint8)


def _find_flat_samples(image: MaskedImage, step: int) -> UInt8[np.ndarray, "rows columns"] | None:
    """Returns a mask of every `step`th pixel, set where it equals the samples around it; or None if too few do."""
    is_flat = None if image.valid is None else image.valid[::step, ::step]
    for band in range(3):
        samples = np.ascontiguousarray(image.rgb[::step, ::step, band])
        is_band_flat = cv2.morphologyEx(samples, cv2.MORPH_GRADIENT, _SAMPLE_KERNEL) == 0
        is_flat = is_band_flat if is_flat is None else is_band_flat & is_flat
        if np.count_nonzero(is_flat) < _MIN_FLAT_SAMPLES:
            return None
    return np.asarray(is_flat).view(np.uint8)


def _sample_cells(image: MaskedImage, cell_size: int) -> MaskedImage:
    """Returns a view of the centre pixel of each square of `cell_size` in `image`."""
    centres = np.s_[cell_size // 2 :: cell_size, cell_size // 2 :: cell_size]
    return MaskedImage(image.rgb[centres], None if image.valid is None else image.valid[centres])


def find_uniform_regions(
    image: MaskedImage, min_size: int, *, cell_size: int = 1
) -> Bool[np.ndarray, "rows columns"] | None:
    """Returns a mask of the valid regions of `image` that have one colour and are `min_size` cells wide, if any.

    A cell is a square of `cell_size` pixels, which must divide both sides of `image`. All its pixels are compared.
    """
    cells = _sample_cells(image, cell_size)
    step = max(min_size // 3, 1)
    is_flat = _find_flat_samples(cells, step)
    if is_flat is None:
        return None
    uniform = None
    contours, hierarchy = cv2.findContours(is_flat, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    # Only the bounding boxes of the larger components are examined at full resolution.
    for index in np.flatnonzero(hierarchy[0, :, 3] < 0).tolist():
        left, top, width, height = cv2.boundingRect(contours[index])
        if np.count_nonzero(is_flat[top : top + height, left : left + width]) < _MIN_FLAT_SAMPLES:
            continue
        column, row = contours[index][0, 0] * step
        colour = tuple(cells.rgb[row, column].tolist())
        bounds = Window(left * step, top * step, (left + width) * step, (top + height) * step).add_margin(min_size)
        bounds = bounds.intersect_with(get_full_window(*cells.rgb.shape[1::-1]))
        pixels = image.rgb[Window(*(edge * cell_size for edge in bounds)).to_slices()]
        has_colour = np.asarray(cv2.inRange(pixels, colour, colour), np.uint8)
        uniform = np.zeros(cells.rgb.shape[:2], bool) if uniform is None else uniform
        uniform[bounds.to_slices()] |= _open_cells(has_colour, min_size, cell_size) > 0
    return uniform


def _find_nodata_regions(
    valid: Bool[np.ndarray, "height width"] | None, min_size: int
) -> Bool[np.ndarray, "height width"] | None:
    step = max(min_size // 3, 1)
    if valid is None or not cv2.erode((~valid[::step, ::step]).view(np.uint8), _SAMPLE_KERNEL).any():
        return None
    return _open_mask((~valid).view(np.uint8), min_size).view(bool)


def _trace_mask(mask: Bool[np.ndarray, "height width"] | None) -> Geometry:
    """Returns the outline of `mask`, whose pixel (0, 0) is the square from (0, 0) to (1, 1)."""
    import shapely

    from ossd_jax.geometry.geographic import repair_polygons

    if mask is None or not mask.any():
        return shapely.Polygon()
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    cropped = mask[top : top + height, left : left + width].view(np.uint8)
    # OpenCV traces pixel centres. After this dilation they coincide with the corners of the original pixels.
    corners = cv2.dilate(np.pad(cropped, (0, 1)), np.ones((2, 2), np.uint8))
    contours, hierarchy = cv2.findContours(corners, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))
    rings: dict[int, list[Float[np.ndarray, "points 2"]]] = {}
    for index, contour in enumerate(contours):
        parent = int(hierarchy[0, index, 3])
        rings.setdefault(index if parent < 0 else parent, []).append(contour[:, 0].astype(float))
    polygons = np.array([shapely.Polygon(shell, holes) for shell, *holes in rings.values()], object)
    return shapely.union_all(repair_polygons(shapely.simplify(polygons, 0.8)))


def _trace_gaps(image: MaskedImage, window: Window, min_size: int) -> list[Geometry] | None:
    """Returns the outlines of the nodata and of the uniform regions of `image`, which is at `window`, if it has any."""
    import shapely

    cell_size = max(min(min_size // _CELLS_PER_GAP, window.width // 2, window.height // 2), 1)
    min_cells = math.ceil(min_size / cell_size)
    # The grid starts at the raster's origin, so that it is the same in every window.
    start = -(-np.array(window[:2]) // cell_size) * cell_size
    stop = np.array(window[2:]) // cell_size * cell_size
    slices = Window(*start.tolist(), *stop.tolist()).to_slices(window.left, window.top)
    image = MaskedImage(image.rgb[slices], None if image.valid is None else image.valid[slices])
    nodata = _find_nodata_regions(_sample_cells(image, cell_size).valid, min_cells)
    uniform = find_uniform_regions(image, min_cells, cell_size=cell_size)
    if nodata is None and uniform is None:
        return None

    def convert_cells_to_pixels(points: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 2"]:
        """The outer cells extend to the edge of `window`."""
        pixels = start + points * cell_size
        return np.where(pixels == start, window[:2], np.where(pixels == stop, window[2:], pixels))

    return [shapely.transform(_trace_mask(mask), convert_cells_to_pixels) for mask in (nodata, uniform)]


def find_window_gaps(
    image: MaskedImage | None, window: Window, core: Sequence[float], *, downsample_factor: int, gsd: float
) -> Float[np.ndarray, " values"]:
    """Returns the nodata and the uniform regions of one window, serialized for `compute_searched_area`.

    Args:
        image: The raster's own pixels in `window`, or None if the window is skipped.
        window: The position of `image` in the downsampled raster.
        core: The left, top, right and bottom of the region that this window reports, in the downsampled raster.
        downsample_factor: The raster's pixels per pixel of `image`.
        gsd: Metres per pixel of the raster at full resolution.
    """
    import shapely

    core_box = shapely.box(*core)
    if image is None:
        regions = np.array([core_box, shapely.Polygon()])
    else:
        outlines = _trace_gaps(image, window, math.ceil(MIN_GAP_METRES / (gsd * downsample_factor)))
        if outlines is None:
            return NO_GAPS
        regions = shapely.intersection(outlines, core_box)
    regions = shapely.transform(regions, lambda points: points * downsample_factor)
    return np.frombuffer(shapely.to_wkb(shapely.geometrycollections(regions)), np.uint8).astype(float)


def _is_fill(region: Geometry, data: Geometry, vehicles: Geometry, gsd: float) -> bool:
    """Returns whether the uniform `region` is fill. `data` is the valid area and `vehicles` the detected centres."""
    import shapely

    min_m2 = _MIN_INTERIOR_FILL_M2 if data.contains_properly(region) else _MIN_BORDER_FILL_M2
    if region.area * gsd**2 < min_m2:
        return False
    # Overexposed concrete has one colour too, but it has vehicles on it.
    holes = shapely.polygons(shapely.get_rings(region)[1:])
    small_holes = holes[shapely.area(holes) * gsd**2 < _MAX_VEHICLE_M2]
    return not shapely.intersects(vehicles, small_holes).any()


def compute_searched_area(
    georeference: Georeference,
    window_gaps: Sequence[Float[np.ndarray, " values"]],
    *,
    area: Geometry | None,
    centres: Float[np.ndarray, "n 2"],
) -> Geometry:
    """Returns the searched part of a raster, normalized, in longitude and latitude.

    Args:
        georeference: The position and size of the raster.
        window_gaps: The result of `find_window_gaps` for each window.
        area: The area of interest in the raster's pixels, or None for the whole raster.
        centres: The centres of the detected vehicles in the raster's pixels.
    """
    import shapely

    from ossd_jax.geometry.geographic import extract_polygons

    searched = shapely.box(0, 0, georeference.width, georeference.height)
    if area is not None:
        searched = shapely.multipolygons(extract_polygons(searched.intersection(area)))
    gaps = [shapely.from_wkb(values.astype(np.uint8).tobytes()).geoms for values in window_gaps if len(values)]
    if gaps:
        nodata, uniform = (
            shapely.union_all(extract_polygons(np.array(regions))) for regions in zip(*gaps, strict=True)
        )
        searched = searched.difference(nodata)
        # Downsampling drops the last rows and columns, so a border can end just short of the raster's edge.
        interior = searched.buffer(-1 / georeference.gsd, join_style="mitre")
        vehicles = shapely.multipoints(centres)
        shapely.prepare([interior, vehicles])
        fill = [part for part in extract_polygons(uniform) if _is_fill(part, interior, vehicles, georeference.gsd)]
        searched = searched.difference(shapely.union_all(fill))
    return convert_to_lonlat(searched, georeference)


def convert_to_lonlat(region: Geometry, georeference: Georeference) -> Geometry:
    """Converts `region` from the pixels of `georeference` to normalized longitude and latitude."""
    import shapely

    from ossd_jax.geometry.geographic import extract_polygons, normalize_polygons

    # The second bound limits the vertex count of a coarse raster.
    segment_pixels = max(_MAX_SEGMENT_METRES / georeference.gsd, georeference.width / 1000)
    densified = shapely.segmentize(extract_polygons(region), segment_pixels)
    polygons = shapely.transform(densified, lambda points: georeference.to_crs(points, LONLAT))
    return shapely.union_all(normalize_polygons(polygons))


def convert_to_pixels(region: Geometry, georeference: Georeference) -> Geometry:
    """Converts `region` from normalized longitude and latitude to the pixels of `georeference`."""
    import shapely

    from ossd_jax.geometry.geographic import extract_polygons, repair_polygons

    densified = shapely.segmentize(extract_polygons(region), _MAX_SEGMENT_DEGREES)
    polygons = shapely.transform(densified, lambda points: georeference.to_pixels(points, LONLAT))
    # Rounding to a grid closes the cut along the antimeridian.
    return shapely.union_all(repair_polygons(polygons), grid_size=1e-3)
