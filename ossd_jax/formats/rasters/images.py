"""Reads image files as 8-bit RGB, with their EXIF orientation applied.

JPEG, PNG and WebP files without sidecars are decoded by `decoders`, which avoids the slow import of GDAL. All other
files are read by `gdal`.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.georeference import has_sidecar, read_georeference
from ossd_jax.formats.rasters.base import Bands, Raster
from ossd_jax.formats.rasters.decoders import ImageHeader, apply_orientation, decode_image, read_header
from ossd_jax.formats.sources.paths import UrlPath, VirtualPath
from ossd_jax.imaging import radiometry
from ossd_jax.imaging.radiometry import Normalization, ToneCurve
from ossd_jax.imaging.windows import MAX_IN_MEMORY_PIXELS, MaskedImage, Window, downsample_image, get_full_window

if TYPE_CHECKING:
    from jaxtyping import UInt8


_MAX_PIXELS_WITHOUT_GDAL = 130_000_000


def check_in_memory_size(path: Path, width: int, height: int) -> None:
    """Raises InputError if the image at `path`, of `width` by `height`, exceeds `MAX_IN_MEMORY_PIXELS`."""
    if width * height > MAX_IN_MEMORY_PIXELS:
        limit = f"{MAX_IN_MEMORY_PIXELS // 10**6} megapixels"
        raise InputError(
            f"{path}: {width} x {height} is above the limit of {limit} for an image that is decoded into memory"
        )


class _InMemoryRaster:
    """A `Raster` that is fully decoded on the first read, with its EXIF orientation applied."""

    layout = "full"
    is_compressed = True

    def __init__(self, path: Path, header: ImageHeader, bands: Bands | None, normalize: Normalization) -> None:
        self._path = path
        self._header = header
        self._bands = bands
        self._normalize = normalize
        is_transposed = header.orientation >= 5
        self.width, self.height = (header.height, header.width) if is_transposed else (header.width, header.height)
        self.files = [path]
        self._decoded: dict[int, MaskedImage] = {}

    def _read_unoriented(self, downsample_factor: int) -> MaskedImage:
        check_in_memory_size(self._path, self._header.width, self._header.height)
        if self._bands or not self._header.is_decodable:
            with contextlib.closing(_open_with_gdal(self._path, self._bands, self._normalize)) as raster:
                return raster.read(get_full_window(raster.width, raster.height, downsample_factor), downsample_factor)
        image = decode_image(self._path, self._header, downsample_factor)
        curve = self._normalize
        if not isinstance(curve, ToneCurve):
            curve = radiometry.estimate_tone_curve(radiometry.sample_segments(*image), normalize=curve)
            # The curve must not depend on `downsample_factor`. Averaging narrows the range and keeps the median,
            # so an image that needs no correction when downsampled needs none at full size.
            if downsample_factor > 1 and curve != radiometry.IDENTITY:
                full_size_image = decode_image(self._path, self._header, 1)
                curve = radiometry.estimate_tone_curve(radiometry.sample_segments(*full_size_image))
        is_writable = image.rgb.flags.writeable and image.rgb.flags.c_contiguous
        return MaskedImage(curve.apply(image.rgb, out=image.rgb if is_writable else None), image.valid)

    def _decode(self, downsample_factor: int) -> MaskedImage:
        orientation = self._header.orientation
        # Downsampling drops the last rows and columns, which a rotation or flip would move to the origin.
        is_divisible = self.width % downsample_factor == 0 and self.height % downsample_factor == 0
        decode_factor = downsample_factor if orientation == 1 or is_divisible else 1
        rgb, valid = self._read_unoriented(decode_factor)
        valid = None if valid is None else apply_orientation(valid.astype(np.uint8), orientation) > 0
        rgb = apply_orientation(rgb, orientation)
        return downsample_image(MaskedImage(rgb, valid), downsample_factor // decode_factor)

    def read(self, window: Window, downsample_factor: int = 1) -> MaskedImage:
        if downsample_factor not in self._decoded:
            self._decoded = {downsample_factor: self._decode(downsample_factor)}
        rgb, valid = self._decoded[downsample_factor]
        return MaskedImage(rgb[window.to_slices()], None if valid is None else valid[window.to_slices()])

    def close(self) -> None:
        self._decoded = {}


def _open_with_gdal(path: Path, bands: Bands | None, normalize: Normalization) -> Raster:
    from ossd_jax.formats.rasters.gdal import GdalRaster

    return GdalRaster(path, bands, normalize=normalize)


def _has_sidecar(path: Path) -> bool:
    if isinstance(path, UrlPath):  # These two can change the pixels, by a nodata value or a mask.
        return any(path.find_sidecar(suffix, keep_suffix=True) for suffix in (".aux.xml", ".msk"))
    return has_sidecar(path)


def open_image(path: Path, bands: Bands | None = None, *, normalize: Normalization = True) -> Raster:
    """Opens `bands` of `path`, reading the header alone. `normalize` selects the tone curve; see `Normalization`.

    A georeferenced file is never rotated by its EXIF orientation, since no GIS rotates it.
    """
    if isinstance(path, VirtualPath):
        if not isinstance(path, UrlPath):
            return _open_with_gdal(path, bands, normalize)
    elif not path.is_file():
        raise InputError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    header = read_header(path)
    if header and header.orientation != 1 and read_georeference(path) is None:
        return _InMemoryRaster(path, header, bands, normalize)
    if (
        header
        and header.is_decodable
        and header.width * header.height <= _MAX_PIXELS_WITHOUT_GDAL
        and not _has_sidecar(path)
    ):
        return _InMemoryRaster(path, header, bands, normalize)
    return _open_with_gdal(path, bands, normalize)


def read_image_size(path: Path) -> tuple[int, int]:
    """Returns the (width, height) that `read_image` gives for `path`, without decoding it."""
    with contextlib.closing(open_image(path)) as raster:
        return raster.width, raster.height


def read_image(
    path: Path, bands: Bands | None = None, *, normalize: Normalization = True
) -> UInt8[np.ndarray, "height width 3"]:
    """Reads all of `path`, up to `MAX_IN_MEMORY_PIXELS`. See `open_image` for `bands` and `normalize`."""
    with contextlib.closing(open_image(path, bands, normalize=normalize)) as raster:
        check_in_memory_size(path, raster.width, raster.height)
        return raster.read(get_full_window(raster.width, raster.height)).rgb
