"""The tasks of a scan. Each reads one window, is independent of the others and returns an array."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ossd_jax.formats.rasters.images import check_in_memory_size
from ossd_jax.imaging.nodata import is_in_nodata
from ossd_jax.imaging.tiling import Span, choose_tile_size, compute_tile_spans
from ossd_jax.imaging.windows import MaskedImage, Window, choose_downsample_factor, get_full_window
from ossd_jax.inference.detector import Detector, check_gsd
from ossd_jax.inference.gsd_estimation import collect_gsd_evidence
from ossd_jax.inference.scanning.coverage import NO_GAPS, find_window_gaps
from ossd_jax.inference.scanning.mosaic import RasterCache, compute_mask_bounds, fill_from_neighbours
from ossd_jax.inference.scanning.raster_info import RasterInfo
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, UInt8
    from shapely import Geometry

_MARGIN = 64
"""The context around a window's core region, in pixels at the model's gsd."""
_CORE_TOLERANCE = 4
"""How far outside its core region a window keeps a centre, in pixels at the model's gsd. Two windows may localize one
vehicle slightly differently, and must not both drop it."""
_WINDOW_SIZES = {"full": 8192, "blocks": 3072, "rows": 3072}
_MAX_STRIP_WIDTH = 24576
_GSD_WINDOW_SIZE = 4096


class DetectionOptions(NamedTuple):
    """A detector, and how to call it."""

    detector: Detector
    min_score: float | None = None
    tta: bool = False


def serialize_detections(
    detections: Detections, gaps: Float[np.ndarray, " gap_values"] = NO_GAPS
) -> Float[np.ndarray, " values"]:
    """Serializes a window's result: the length of `gaps`, `gaps`, and eight values for each detection."""
    rows = np.column_stack([detections.boxes, detections.scores, detections.classes, detections.front_scores])
    return np.concatenate([[len(gaps)], gaps, rows.ravel()], dtype=float)


def get_window_gaps(values: Float[np.ndarray, " values"]) -> Float[np.ndarray, " values"]:
    """Returns the `gaps` that `serialize_detections` stored in `values`."""
    return values[1 : 1 + int(values[0])]


def deserialize_detections(values: Float[np.ndarray, " values"]) -> Detections:
    """Returns the detections that `serialize_detections` stored in `values`."""
    rows = values[1 + int(values[0]) :].reshape(-1, 8)
    return Detections(rows[:, :5], rows[:, 5], rows[:, 6].astype(int), rows[:, 7])


@dataclasses.dataclass(frozen=True)
class GsdTask:
    """Collects the serialized `GsdEvidence` of a window."""

    raster: RasterInfo
    window: Window

    def get_cache_key(self) -> object:
        """Returns the inputs that determine the result."""
        return "gsd_evidence", self.raster.fingerprint, self.window

    def read(self, cache: RasterCache) -> MaskedImage:
        """Reads the window through `cache`."""
        cache.close(keep=[self.raster])
        return cache.read(self.raster, self.window, 1)

    def run(self, model: DetectionOptions, pixels: MaskedImage) -> Float[np.ndarray, " values"]:
        """Returns the evidence that `model` finds in `pixels`."""
        return collect_gsd_evidence(model.detector, pixels.rgb).to_array()


def create_gsd_tasks(raster: RasterInfo) -> list[GsdTask]:
    """Returns one task for `raster`, or up to nine evenly spaced ones if it is large and can be read in windows."""

    def choose_spans(length: int) -> list[tuple[int, int]]:
        if raster.layout == "full" or length < 2 * _GSD_WINDOW_SIZE:
            return [(0, length)]
        count = min(length // _GSD_WINDOW_SIZE, 3)
        starts = [int((index + 0.5) * length / count - _GSD_WINDOW_SIZE / 2) for index in range(count)]
        return [(start, start + _GSD_WINDOW_SIZE) for start in starts]

    spans = itertools.product(choose_spans(raster.height), choose_spans(raster.width))
    return [GsdTask(raster, Window(left, top, right, bottom)) for (top, bottom), (left, right) in spans]


class _WindowPixels(NamedTuple):
    mosaic: MaskedImage
    raster_valid: Bool[np.ndarray, "height width"] | None
    gaps: Float[np.ndarray, " gap_values"]


@dataclasses.dataclass(frozen=True)
class WindowTask:
    """Detects the vehicles in one window, and serializes them in the raster's pixels."""

    raster: RasterInfo
    window: Window
    """In pixels of the raster downsampled by `downsample_factor`, as `core` is."""
    core: tuple[float, float, float, float]
    """The left, top, right and bottom of the centres to keep."""
    downsample_factor: int = 1
    neighbours: tuple[RasterInfo, ...] = ()

    def get_cache_key(self) -> object:
        """Returns the inputs that determine the result."""
        fingerprints = [raster.fingerprint for raster in (self.raster, *self.neighbours)]
        return "window", fingerprints, self.raster.pixel_size, self.window, self.core, self.downsample_factor

    @property
    def _inner_window(self) -> Window:
        return self.window.intersect_with(
            get_full_window(self.raster.width, self.raster.height, self.downsample_factor)
        )

    def read(self, cache: RasterCache) -> _WindowPixels | None:
        """Reads the window through `cache`. Returns None if it is all nodata or one colour, such as untagged fill."""
        cache.close(keep=[self.raster, *self.neighbours])
        image = cache.read(self.raster, self._inner_window, self.downsample_factor)
        if image.valid is not None and not image.valid.any():
            return None
        if all(_is_uniform(image.rgb[::step, ::step]) for step in (64, 2)):
            return None
        mosaic = fill_from_neighbours(cache, image, self.raster, self.neighbours, self.window, self.downsample_factor)
        return _WindowPixels(mosaic, image.valid, self._find_gaps(image))

    def _find_gaps(self, image: MaskedImage | None) -> Float[np.ndarray, " values"]:
        if not self.raster.georeference:
            return NO_GAPS
        gsd = self.raster.georeference.gsd
        return find_window_gaps(image, self._inner_window, self.core, downsample_factor=self.downsample_factor, gsd=gsd)

    def run(self, model: DetectionOptions, pixels: _WindowPixels | None) -> Float[np.ndarray, " values"]:
        """Returns the serialized detections of `model` in `pixels`, a result of `read`."""
        if pixels is None:
            return serialize_detections(Detections.empty(), self._find_gaps(None))
        rgb, valid = pixels.mosaic
        data_window = get_full_window(*rgb.shape[1::-1]) if valid is None else compute_mask_bounds(valid)
        pixel_size = self.raster.pixel_size
        gsd = (pixel_size[0] * self.downsample_factor, pixel_size[1] * self.downsample_factor) if pixel_size else None
        # The raster has applied its own tone curve, which all its windows share.
        detections = model.detector(
            rgb[data_window.to_slices()], gsd, min_score=model.min_score, tta=model.tta, normalize=False
        )
        boxes = detections.boxes + np.array(
            [self.window.left + data_window.left, self.window.top + data_window.top, 0, 0, 0]
        )
        is_kept = ((boxes[:, :2] >= self.core[:2]) & (boxes[:, :2] <= self.core[2:])).all(axis=1)
        if pixels.raster_valid is not None:
            model_gsd = model.detector.config.gsd
            scale_factor = min(gsd) / model_gsd if gsd and model_gsd else 1
            is_kept &= ~is_in_nodata(boxes[:, :2] - self._inner_window[:2], pixels.raster_valid, scale_factor)
        raster_boxes = boxes * np.array([self.downsample_factor] * 4 + [1])
        return serialize_detections(detections.replace_boxes(raster_boxes)[is_kept], pixels.gaps)


def _is_uniform(rgb: UInt8[np.ndarray, "height width 3"]) -> bool:
    return bool((rgb == rgb[0, 0]).all())


def _compute_window_spans(start: int, stop: int, max_size: int, margin: int) -> list[Span]:
    max_size = max(max_size, 8 * margin)
    if stop - start <= max_size:
        return [Span(start, stop, -math.inf, math.inf)]
    window_size = choose_tile_size(stop - start, max_size, margin=margin)
    return [
        Span._make(edge + start for edge in span)
        for span in compute_tile_spans(stop - start, window_size, margin=margin)
    ]


def _compute_search_extent(
    raster: RasterInfo, neighbours: tuple[RasterInfo, ...], downsample_factor: int, margin: int
) -> Window:
    """Returns the window of `raster`, plus `margin` on the edges where `neighbours` have pixels."""
    full_window = get_full_window(raster.width, raster.height, downsample_factor)
    points = [np.reshape(full_window, (2, 2))]
    for neighbour in neighbours:
        assert raster.georeference and neighbour.georeference
        crs = raster.georeference.crs
        points.append(
            np.round(
                raster.georeference.to_pixels(neighbour.georeference.compute_outline(crs), crs) / downsample_factor
            )
        )
    return Window.from_points(np.concatenate(points)).intersect_with(full_window.add_margin(margin))


def _get_bounding_window(area: Geometry, downsample_factor: int) -> Window:
    return Window.from_points(np.reshape(area.bounds, (2, 2)) / downsample_factor)


def create_window_tasks(
    raster: RasterInfo,
    model_gsd: float | None,
    neighbours: tuple[RasterInfo, ...] = (),
    area: Geometry | None = None,
    *,
    coarsest_source: float,
) -> list[WindowTask]:
    """Returns tasks for overlapping windows that cover a raster.

    Args:
        raster: The image file.
        model_gsd: The model's gsd. None, for a fixed input size, gives one task for the entire image.
        neighbours: The adjacent rasters, which fill the margins and nodata.
        area: Limits the windows to this region, in the raster's pixels.
        coarsest_source: The largest pixel size to read, as a multiple of `model_gsd`.
    """
    if model_gsd is None or raster.pixel_size is None:
        check_in_memory_size(raster.path, raster.width, raster.height)
        return [WindowTask(raster, get_full_window(raster.width, raster.height), (0, 0, raster.width, raster.height))]
    check_gsd(min(raster.pixel_size), model_gsd)
    max_downsampling = coarsest_source * model_gsd / max(raster.pixel_size)
    downsample_factor = choose_downsample_factor(max_downsampling, raster.width, raster.height)
    scale_factor = downsample_factor * min(raster.pixel_size) / model_gsd
    margin = math.ceil(_MARGIN / scale_factor)
    tolerance = _CORE_TOLERANCE / scale_factor
    full_window = get_full_window(raster.width, raster.height, downsample_factor)
    extent = _compute_search_extent(raster, neighbours, downsample_factor, margin)
    if area is not None:
        extent = extent.intersect_with(_get_bounding_window(area, downsample_factor).add_margin(margin))
    max_width = max_height = round(_WINDOW_SIZES[raster.layout] / max(scale_factor, 1))
    if raster.layout == "rows" and extent.width > max_width:
        # Windows side by side would each decode the same rows.
        max_width = _MAX_STRIP_WIDTH
        max_height = max_height**2 // min(extent.width, _MAX_STRIP_WIDTH)
    rows = _compute_window_spans(extent.top, extent.bottom, max_height, margin)
    columns = _compute_window_spans(extent.left, extent.right, max_width, margin)

    tasks = []
    for row, column in itertools.product(rows, columns):
        window = Window(column.start, row.start, column.stop, row.stop).intersect_with(extent)
        core_start = np.maximum([column.core_start, row.core_start], 0) - tolerance
        core_stop = np.minimum([column.core_stop, row.core_stop], full_window[2:]) + tolerance
        if area is not None:
            import shapely

            core_area = area.intersection(shapely.box(*core_start * downsample_factor, *core_stop * downsample_factor))
            if core_area.is_empty:
                continue
            window = window.intersect_with(_get_bounding_window(core_area, downsample_factor).add_margin(margin))
        inner_window = window.intersect_with(full_window)
        if inner_window.width and inner_window.height:
            tasks.append(
                WindowTask(raster, window, (*core_start.tolist(), *core_stop.tolist()), downsample_factor, neighbours)
            )
    return tasks


Task = GsdTask | WindowTask
