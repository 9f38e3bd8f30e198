"""Windowed reading of any GDAL raster as 8-bit RGB."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags

from ossd_jax.errors import InputError, NetworkError
from ossd_jax.formats.gdal_dataset import open_dataset, use_gdal
from ossd_jax.formats.rasters.base import Bands
from ossd_jax.formats.rasters.photometric import CMYK_BANDS, find_converter
from ossd_jax.formats.sources.paths import DatasetPath, GdalPath, UrlPath, is_remote, is_virtual_location
from ossd_jax.imaging import radiometry
from ossd_jax.imaging.radiometry import Normalization, Sample, ToneCurve
from ossd_jax.imaging.windows import MaskedImage, Window, downsample_image, get_full_window

if TYPE_CHECKING:
    from jaxtyping import Bool, Real, UInt8


_STRIP_PIXELS = 2**22
_MAX_FULL_SAMPLE_PIXELS = 2**22  # A larger raster is sampled in a grid of windows.
_SAMPLE_OVERVIEW_FACTOR = 8  # This overview holds 1.2% of a cloud-optimized GeoTIFF.
_SAMPLE_WINDOW_WIDTH, _SAMPLE_WINDOW_HEIGHT = 256, 16
_SAMPLE_GRID_SIZES = (8, 24)
_DECIMATED_SIZE = 1024


def _find_colour_bands(dataset: rasterio.DatasetReader) -> Bands:
    if dataset.colorinterp[:4] == CMYK_BANDS:
        return 1, 2, 3, 4
    descriptions = [(text or "").strip().lower() for text in dataset.descriptions]
    for names in (descriptions, [interpretation.name for interpretation in dataset.colorinterp]):
        if {"red", "green", "blue"} <= set(names):
            return tuple(names.index(colour) + 1 for colour in ("red", "green", "blue"))
    return (1, 2, 3) if dataset.count >= 3 else (1,)


def _list_direct_files(path: Path, dataset: rasterio.DatasetReader) -> list[Path]:
    """Returns `path`, followed by the sidecars and VRT sources of its `dataset`."""
    if isinstance(path, DatasetPath):
        return [path]
    files = [path]
    for name in dataset.files[1:]:
        if isinstance(path, UrlPath) and (http_file := dataset.find_file(name)):
            files.append(UrlPath.from_file(http_file))
        elif not is_virtual_location(name):
            files.append(Path(name))
        elif not (isinstance(path, GdalPath) and "?" in name and name.startswith(path.location)):
            # That test drops the "sidecars" that GDAL finds by appending a suffix to a query.
            files.append(GdalPath(name if name.startswith("/") else f"/vsicurl/{name}"))
    return files


def _list_files(path: Path, dataset: rasterio.DatasetReader) -> list[Path]:
    """Returns the files of `dataset` and, for a VRT, those of the VRTs that it refers to, at any depth."""
    files = _list_direct_files(path, dataset)
    if dataset.driver != "VRT":
        return files
    seen = {file.resolve() for file in files}
    pending = files[1:]
    while pending:
        source = pending.pop()
        if source.suffix.lower() != ".vrt" or not (isinstance(source, GdalPath) or source.is_file()):
            continue
        with open_dataset(source) as nested:
            unseen = [file for file in _list_direct_files(source, nested) if file.resolve() not in seen]
        seen.update(file.resolve() for file in unseen)
        files += unseen
        pending += unseen
    return files


def _open_pixels(path: Path) -> rasterio.DatasetReader:
    dataset = open_dataset(path)
    if dataset.tags(ns="IMAGE_STRUCTURE").get("SOURCE_COLOR_SPACE") != "CIELAB":
        return dataset
    # The conversion in libtiff does not give sRGB.
    dataset.close()
    return open_dataset(path, prefix="GTIFF_RAW:")


def _intersect_masks(*masks: Bool[np.ndarray, "height width"] | None) -> Bool[np.ndarray, "height width"] | None:
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(np.logical_and, present) if present else None


def _generate_grid_windows(bounds: Window, grid_size: int) -> Iterator[Window]:
    """Yields up to `grid_size` squared small windows, each aligned so that it lies in one block of a tiled file."""

    def compute_starts(length: int, size: int) -> list[int]:
        cell_count = max(length // size, 1)
        return sorted({int((index + 0.5) * cell_count / grid_size) * size for index in range(grid_size)})

    tops = compute_starts(bounds.height, _SAMPLE_WINDOW_HEIGHT)
    lefts = compute_starts(bounds.width, _SAMPLE_WINDOW_WIDTH)
    for top, left in itertools.product(tops, lefts):
        yield Window(left, top, left + _SAMPLE_WINDOW_WIDTH, top + _SAMPLE_WINDOW_HEIGHT).intersect_with(bounds)


class GdalRaster:
    """A `Raster` that GDAL reads from `path`. One tone curve applies to all bands and all windows.

    See `images.open_image` for `bands` and `normalize`.
    """

    def __init__(self, path: Path, bands: Bands | None = None, *, normalize: Normalization = True) -> None:
        self._path = path
        self._normalize = normalize
        self._dataset = dataset = _open_pixels(path)
        if not dataset.count:
            raise InputError(f"{path}: has no bands at the top level; extract a subdataset with gdal_translate")
        self._bands = bands or _find_colour_bands(dataset)
        if max(self._bands) > dataset.count:
            raise InputError(f"{path}: has {dataset.count} band(s), so there is no band {max(self._bands)}")
        first_band_index = self._bands[0] - 1
        if "complex" in dataset.dtypes[first_band_index]:
            raise InputError(f"{path}: pixel values must be real numbers, got {dataset.dtypes[first_band_index]}")
        self.width, self.height = dataset.width, dataset.height
        self.layout = "rows" if dataset.block_shapes[first_band_index][1] >= self.width else "blocks"
        self.is_compressed = dataset.compression is not None
        self._is_8_bit = dataset.dtypes[first_band_index] == "uint8"
        with use_gdal(path, "corrupt"):
            self._mask_flags = dataset.mask_flag_enums[first_band_index]
            self._converter = find_converter(path, dataset, self._bands)

    @functools.cached_property
    def files(self) -> list[Path]:
        """The dataset's files, including the sources of nested VRTs."""
        with use_gdal(self._path, "corrupt"):
            return _list_files(self._path, self._dataset)

    @functools.cached_property
    def _uses_gdal_network(self) -> bool:
        """Whether GDAL makes requests itself, for a `/vsi` path or for a source of a VRT."""
        files = self.files if self._dataset.driver == "VRT" else [self._path]
        return any(is_remote(file) and not isinstance(file, UrlPath) for file in files)

    def _call_gdal[Result](self, function: Callable[[], Result]) -> Result:
        """Returns `function()`. GDAL does not retry a stalled or truncated response, so that is done here."""
        retry_delays = []
        if self._uses_gdal_network:
            from ossd_jax.formats.sources.http_client import RETRY_DELAYS_SECONDS

            retry_delays = list(RETRY_DELAYS_SECONDS[-1:])
        while True:
            try:
                with use_gdal(self._path, "corrupt or truncated", has_remote_sources=self._uses_gdal_network):
                    return function()
            except NetworkError:
                if not retry_delays:
                    raise
            time.sleep(retry_delays.pop())
            self._dataset.close()
            self._dataset = _open_pixels(self._path)

    def close(self) -> None:
        """Closes the dataset."""
        self._dataset.close()

    def _read_stored(
        self, source: Window, shape: tuple[int, int], alpha: int | None
    ) -> tuple[Real[np.ndarray, "height width bands"], Bool[np.ndarray, "height width"] | None]:
        """Returns the colour bands and band `alpha` of `source`, resized to `shape`, and the mask without alpha."""
        bands = (*self._bands, alpha) if alpha else self._bands
        window = ((source.top, source.bottom), (source.left, source.right))
        planes = self._dataset.read(bands, window=window, out_shape=(len(bands), *shape))
        if MaskFlags.all_valid in self._mask_flags or MaskFlags.alpha in self._mask_flags:
            valid = None
        elif self._mask_flags == [MaskFlags.nodata]:
            # GDAL's own mask would read the pixels again, and one band at the nodata value is still a colour.
            nodata_values = [self._dataset.nodatavals[band - 1] for band in self._bands]
            valid = functools.reduce(np.logical_or, map(np.not_equal, planes, nodata_values))
        else:
            valid = self._dataset.read_masks(bands[0], window=window, out_shape=shape) > 0
        values = np.moveaxis(planes, 0, -1)
        return values, radiometry.exclude_non_finite(values, valid)

    def _decode_colours(
        self, values: Real[np.ndarray, "height width bands"], valid: Bool[np.ndarray, "height width"] | None
    ) -> tuple[Real[np.ndarray, "height width colours"], Bool[np.ndarray, "height width"] | None]:
        """Returns RGB or grey values and the complete mask, for the result of `_read_stored`."""
        colours = values[..., : len(self._bands)]
        if self._alpha_band:
            valid = _intersect_masks(valid, values[..., -1] > 0)
        if self._palette is not None:
            rgba = self._palette.take(colours[..., 0], axis=0, mode="clip")
            return rgba[..., :3], _intersect_masks(valid, rgba[..., 3] > 0)
        if self._converter:
            colours = self._converter(colours)
        return colours, valid

    def _sample_windows(self, windows: list[Window], downsample_factor: int) -> Sample:
        segment_count = max(radiometry.SEGMENT_COUNT // len(windows), 32)
        samples = []
        for window in windows:
            source = Window(*(edge * downsample_factor for edge in window))
            values, valid = self._read_stored(source, (window.height, window.width), self._tagged_alpha_band)
            samples.append(radiometry.sample_segments(values, valid, count=segment_count))
        return radiometry.concatenate_samples(samples)

    @functools.cached_property
    def _stored_sample(self) -> Sample:
        """Segments from all over the raster, from a small fraction of the blocks of a large one."""
        downsample_factor = 1
        if self.width * self.height > _MAX_FULL_SAMPLE_PIXELS:
            factors = [1, *self._dataset.overviews(self._bands[0])]
            factors = [factor for factor in factors if factor <= min(self.width, self.height)]
            downsample_factor = min(
                (factor for factor in factors if factor >= _SAMPLE_OVERVIEW_FACTOR), default=max(factors)
            )
        bounds = get_full_window(self.width, self.height, downsample_factor)
        if bounds.width * bounds.height <= _MAX_FULL_SAMPLE_PIXELS:
            return self._sample_windows([bounds], downsample_factor)
        for grid_size in _SAMPLE_GRID_SIZES:
            sample = self._sample_windows(list(_generate_grid_windows(bounds, grid_size)), downsample_factor)
            if sample.count_informative() >= radiometry.SEGMENT_COUNT / 4:
                return sample
        if sample.count_informative() or self._is_8_bit:
            return sample
        # Every window fell on nodata, and values above 8 bits are unusable without their range.
        shape = min(self.height, _DECIMATED_SIZE), min(self.width, _DECIMATED_SIZE)
        values, valid = self._read_stored(get_full_window(self.width, self.height), shape, self._tagged_alpha_band)
        return radiometry.sample_segments(values, valid, count=_DECIMATED_SIZE**2)

    def read_sample(self, window: Window | None = None) -> Sample:
        """Returns RGB or grey values before the tone curve, from `window` or from all over the raster."""
        stored = self._call_gdal(lambda: self._stored_sample if window is None else self._sample_windows([window], 1))
        values, valid = self._call_gdal(lambda: self._decode_colours(*stored))
        assert valid is not None
        return Sample(values, valid)

    @functools.cached_property
    def tone_curve(self) -> ToneCurve:
        """The curve that `read` applies."""
        if isinstance(self._normalize, ToneCurve):
            return self._normalize
        if self._is_8_bit and not self._normalize:
            return radiometry.IDENTITY
        return radiometry.estimate_tone_curve(self.read_sample(), normalize=self._normalize)

    @functools.cached_property
    def _tagged_alpha_band(self) -> int | None:
        interpretations = self._dataset.colorinterp
        band = interpretations.index(ColorInterp.alpha) + 1 if ColorInterp.alpha in interpretations else None
        return None if band in self._bands else band

    @functools.cached_property
    def _alpha_band(self) -> int | None:
        """The band that marks valid pixels. Infrared and padding are often tagged as alpha too."""
        band = self._tagged_alpha_band
        if band is None:
            return None
        colours = self._stored_sample.values[..., :-1]
        alpha = self._stored_sample.values[..., -1]
        if not alpha.any():
            return None if np.ptp(colours, axis=(0, 1)).any() else band
        return band if np.mean(alpha[alpha > 0] == alpha.max()) > 0.5 else None

    @functools.cached_property
    def _palette(self) -> UInt8[np.ndarray, "entries 4"] | None:
        """The RGBA colour table, or None if the band has none."""
        if len(self._bands) > 1 or self._dataset.colorinterp[self._bands[0] - 1] != ColorInterp.palette:
            return None
        colours = self._dataset.colormap(self._bands[0])
        return np.array([colours[index] for index in range(len(colours))], np.uint8)

    def _read_strip(
        self, window: Window, downsample_factor: int, overview: int, out: UInt8[np.ndarray, "height width 3"]
    ) -> Bool[np.ndarray, "height width"] | None:
        """Writes the pixels of `window` to `out`, and returns their mask."""
        factor = downsample_factor // overview
        source = Window(*(edge * downsample_factor for edge in window))
        shape = (window.height * factor, window.width * factor)
        curve = self.tone_curve
        values, valid = self._decode_colours(*self._read_stored(source, shape, self._alpha_band))
        rgb = curve.apply(values, out=out if factor == 1 else None)
        image = downsample_image(MaskedImage(rgb, curve.exclude_fill(values, valid)), factor)
        if not np.may_share_memory(image.rgb, out):
            out[:] = image.rgb
        return image.valid

    def _read_window(self, window: Window, downsample_factor: int) -> MaskedImage:
        rgb = np.empty((window.height, window.width, 3), np.uint8)
        valid = None
        overview = max(
            level for level in (1, *self._dataset.overviews(self._bands[0])) if downsample_factor % level == 0
        )
        row_count = max(_STRIP_PIXELS // (window.width * (downsample_factor // overview) ** 2), 1)
        for top in range(window.top, window.bottom, row_count):
            strip = window._replace(top=top, bottom=min(top + row_count, window.bottom))
            strip_slices = strip.to_slices(window.left, window.top)
            strip_valid = self._read_strip(strip, downsample_factor, overview, rgb[strip_slices])
            if strip_valid is not None and not strip_valid.all():
                valid = np.ones(rgb.shape[:2], bool) if valid is None else valid
                valid[strip_slices] = strip_valid
        return MaskedImage(rgb, valid)

    def read(self, window: Window, downsample_factor: int = 1) -> MaskedImage:
        """Reads `window` of the raster downsampled by `downsample_factor`, in strips that bound the memory use."""
        return self._call_gdal(lambda: self._read_window(window, downsample_factor))
