"""Conversion to RGB or grey of the photometric interpretations that GDAL returns unconverted."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
import rasterio
from PIL import TiffImagePlugin
from rasterio.enums import ColorInterp

from ossd_jax.formats.sources.paths import UrlPath, VirtualPath

if TYPE_CHECKING:
    from jaxtyping import Real


Converter = Callable[[np.ndarray], np.ndarray]

_CIELAB, _ICCLAB, _ITULAB = 8, 9, 10
_BIGTIFF_VERSION = 43
CMYK_BANDS = (ColorInterp.cyan, ColorInterp.magenta, ColorInterp.yellow, ColorInterp.black)


def _read_photometric_tag(path: Path) -> int | None:
    """GDAL does not report this tag, and `TiffImageFile` rejects most of the encodings in question."""
    with path.open("rb") as file:
        header = file.read(16)
        directory = TiffImagePlugin.ImageFileDirectory_v2(header if header[2] == _BIGTIFF_VERSION else header[:8])
        file.seek(directory.next)
        directory.load(file)
        return directory.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION)


def _convert_lab(values: Real[np.ndarray, "height width 3"], *, photometric: int) -> Real[np.ndarray, "height width 3"]:
    maximum = np.iinfo(values.dtype).max
    lab = np.array(values, np.float32, order="C") / maximum
    lab[..., 0] *= 100
    if photometric == _ITULAB:
        lab[..., 1:] = lab[..., 1:] * (170, 200) - (85, 75)
    else:
        chroma = values[..., 1:] / ((maximum + 1) / 256)
        lab[..., 1:] = chroma - 128 if photometric == _ICCLAB else (chroma + 128) % 256 - 128
    return np.round(cv2.cvtColor(lab, cv2.COLOR_Lab2RGB) * 255).astype(np.uint8)


def _convert_cmyk(values: Real[np.ndarray, "height width 4"]) -> Real[np.ndarray, "height width 3"]:
    transmittance = 1 - values.astype(np.float32) / np.iinfo(values.dtype).max
    return np.asarray(np.round(255 * transmittance[..., :3] * transmittance[..., 3:]), np.uint8)


def _convert_levels(
    values: Real[np.ndarray, "height width bands"], *, bit_count: int, min_is_white: bool
) -> Real[np.ndarray, "height width bands"]:
    maximum = 2**bit_count - 1
    if min_is_white:
        values = maximum - values if values.dtype.kind == "u" else -values
    return np.round(values * np.float32(255 / maximum)).astype(np.uint8) if bit_count < 8 else values


def find_converter(path: Path, dataset: rasterio.DatasetReader, bands: tuple[int, ...]) -> Converter | None:
    """Returns the function that converts `bands` of `dataset`, opened from `path`, or None if they need none."""
    interpretations = tuple(dataset.colorinterp[band - 1] for band in bands)
    dtype = np.dtype(dataset.dtypes[bands[0] - 1])
    if interpretations == CMYK_BANDS:
        return _convert_cmyk
    has_tiff_bytes = dataset.driver == "GTiff" and (isinstance(path, UrlPath) or not isinstance(path, VirtualPath))
    if has_tiff_bytes and dtype.kind == "u" and interpretations == (ColorInterp.undefined,) * 3:
        photometric = _read_photometric_tag(path)
        if photometric in (_CIELAB, _ICCLAB, _ITULAB):
            return functools.partial(_convert_lab, photometric=photometric)
    bit_count = int(dataset.tags(bands[0], ns="IMAGE_STRUCTURE").get("NBITS", 8 * dtype.itemsize))
    min_is_white = dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES"
    if min_is_white or bit_count < 8:
        return functools.partial(_convert_levels, bit_count=bit_count, min_is_white=min_is_white)
    return None
