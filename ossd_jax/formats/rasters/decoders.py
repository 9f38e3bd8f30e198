"""Image headers and pixels from Pillow and libjpeg."""

from __future__ import annotations

import contextlib
import math
import re
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, WebPImagePlugin

from ossd_jax.errors import InputError
from ossd_jax.imaging.windows import MaskedImage, downsample_image

if TYPE_CHECKING:
    from jaxtyping import UInt8


_PARSERS: dict[bytes, type[ImageFile.ImageFile]] = {
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"\x89P": PngImagePlugin.PngImageFile,
    b"RI": WebPImagePlugin.WebPImageFile,
    b"II": TiffImagePlugin.TiffImageFile,
    b"MM": TiffImagePlugin.TiffImageFile,
}
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, EOFError, struct.error, Image.DecompressionBombError)
# Pillow ignores these errors and returns wrong pixels. For the nonstandard headers of some cameras, it is the fallback.
_JPEG_CORRUPTION = re.compile(r"[Pp]remature end|bad \w+ code|instead of RST|extraneous bytes before marker 0xd[0-9]")
_ROTATIONS = {
    3: cv2.ROTATE_180,
    4: cv2.ROTATE_180,
    5: cv2.ROTATE_90_CLOCKWISE,
    6: cv2.ROTATE_90_CLOCKWISE,
    7: cv2.ROTATE_90_COUNTERCLOCKWISE,
    8: cv2.ROTATE_90_COUNTERCLOCKWISE,
}
_FLIPPED_ORIENTATIONS = (2, 4, 5, 7)


class ImageHeader(NamedTuple):
    """The format, stored size and EXIF orientation (1 to 8) of an image file."""

    format: str | None
    width: int
    height: int
    orientation: int
    is_decodable: bool
    """Whether `decode_image` reads the file without losing bands or bit depth."""


@contextlib.contextmanager
def _open_with_pillow(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Parses the header of `path` without `Image.open`, whose size limit is a process-wide setting."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        parser = _PARSERS.get(file.read(2))
        if parser is None:
            raise SyntaxError("unsupported file signature")
        file.seek(0)
        yield parser(file)


def read_header(path: Path) -> ImageHeader | None:
    """Returns the header of `path`, or None unless it is a valid JPEG, PNG, WebP or TIFF header."""
    try:
        with _open_with_pillow(path) as image:
            # If a PNG has no EXIF chunk before its pixel data, getexif() decodes the image.
            exif = image.getexif() if image.format != "PNG" or "exif" in image.info else {}
            orientation = exif.get(ExifTags.Base.Orientation, 1)
            if isinstance(image, TiffImagePlugin.TiffImageFile):
                size = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
                is_decodable = False
            else:
                size = image.size
                is_decodable = not (image.format == "PNG" and ";16" in str(image.tile[0].args))
            return ImageHeader(image.format, *size, orientation if orientation in range(1, 9) else 1, is_decodable)
    except Image.DecompressionBombError:
        return _read_large_jpeg_header(path)
    except InputError:
        raise
    except _PILLOW_ERRORS:
        return None


def _read_large_jpeg_header(path: Path) -> ImageHeader:
    """Pillow's JPEG parser enforces its size limit in the header."""
    from ossd_jax.formats.gdal_dataset import open_dataset

    with open_dataset(path) as dataset:
        tag = dataset.tags().get("EXIF_Orientation")
        orientation = next((value for value in range(1, 9) if str(value) == tag), 1)
        return ImageHeader(dataset.driver, dataset.width, dataset.height, orientation, is_decodable=False)


def _decode_jpeg(path: Path, header: ImageHeader, downsample_factor: int) -> MaskedImage:
    """libjpeg downsamples by up to 8 while decoding, which saves most of the work."""
    jpeg_factor = min(downsample_factor, 8)
    min_width = math.ceil(header.width / jpeg_factor)
    min_height = math.ceil(header.height / jpeg_factor)
    data = path.read_bytes()
    try:
        rgb = simplejpeg.decode_jpeg(data, min_width=min_width, min_height=min_height)
    except ValueError as error:
        if _JPEG_CORRUPTION.search(str(error)):
            raise
        return downsample_image(_decode_with_pillow(path), downsample_factor)
    rgb = rgb[: header.height // jpeg_factor, : header.width // jpeg_factor]
    return downsample_image(MaskedImage(rgb, None), downsample_factor // jpeg_factor)


def _decode_with_pillow(path: Path) -> MaskedImage:
    with _open_with_pillow(path) as image:
        if not image.has_transparency_data:
            return MaskedImage(np.asarray(image if image.mode == "RGB" else image.convert("RGB")), None)
        rgba = np.asarray(image.convert("RGBA"))
    valid = rgba[..., 3] > 0
    rgb = np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), np.uint8)
    return MaskedImage(rgb, valid if valid.any() and not valid.all() else None)


def decode_image(path: Path, header: ImageHeader, downsample_factor: int) -> MaskedImage:
    """Decodes `path`, which has `header`, downsampled by `downsample_factor`. The orientation is not applied."""
    try:
        if header.format == "JPEG":
            return _decode_jpeg(path, header, downsample_factor)
        return downsample_image(_decode_with_pillow(path), downsample_factor)
    except InputError:
        raise
    except _PILLOW_ERRORS as error:
        raise InputError(f"{path}: corrupt or truncated ({error})") from None


def apply_orientation(array: UInt8[np.ndarray, "_ _ *bands"], orientation: int) -> UInt8[np.ndarray, "_ _ *bands"]:
    """Returns the image or mask `array`, rotated and flipped as the EXIF `orientation` specifies."""
    rotated = cv2.rotate(array, _ROTATIONS[orientation]) if orientation in _ROTATIONS else array
    return np.asarray(cv2.flip(rotated, 1) if orientation in _FLIPPED_ORIENTATIONS else rotated, np.uint8)
