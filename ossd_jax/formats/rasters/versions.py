"""The versions of the files behind a raster, which tell the resume journal whether its pixels may have changed."""

import ctypes
import functools
import itertools
import re
import uuid
from collections.abc import Sequence
from pathlib import Path

from ossd_jax.formats.sources.credentials import redact_location
from ossd_jax.formats.sources.paths import GdalPath, UrlPath, VirtualPath, is_remote, parse_source

_ARCHIVE_PATTERN = re.compile(
    r"/vsi(?:zip|tar|7z|rar)/(?:\{(.+)\}|(.+?\.(?:zip|kmz|tar|tar\.gz|tgz|7z|rar))(?:/|$))|/vsigzip/(.+)", re.IGNORECASE
)
_VERSION_HEADERS = ("etag", "last-modified")


@functools.cache
def _load_gdal() -> ctypes.CDLL:
    """Returns the GDAL library that rasterio links to. rasterio has no binding for the metadata of a `/vsi` file."""
    from rasterio import _base

    gdal = ctypes.CDLL(_base.__file__)
    gdal.VSIGetFileMetadata.restype = ctypes.POINTER(ctypes.c_char_p)
    return gdal


def _read_version_headers(path: GdalPath) -> list[str]:
    import rasterio.cache

    from ossd_jax.formats.gdal_dataset import use_gdal

    try:
        gdal = _load_gdal()
    except (OSError, AttributeError):  # Windows does not look up symbols in dependencies.
        return []
    rasterio.cache.invalidate_all()
    with use_gdal(path, "corrupt"):
        strings = gdal.VSIGetFileMetadata(path.location.encode(), b"HEADERS", None)
    if not strings:
        return []
    headers = [text.decode("latin-1") for text in itertools.takewhile(bool, strings)]
    gdal.CSLDestroy(strings)
    return sorted(header for header in headers if header.lower().startswith(_VERSION_HEADERS))


def _read_version(path: Path, *, is_compressed: bool) -> object:
    """Returns None if nothing reveals a change of `path`."""
    if isinstance(path, UrlPath):
        status = path.file.status
        # Without validators, an edit shows only in the size of a compressed file, or in the digest of a full download.
        return status if status.etag or status.last_modified or is_compressed or not status.has_ranges else None
    if isinstance(path, GdalPath):
        if match := _ARCHIVE_PATTERN.match(path.location):
            return _read_version(parse_source(next(filter(None, match.groups()))), is_compressed=is_compressed)
        return (_read_version_headers(path) or None) if is_remote(path) else None
    if isinstance(path, VirtualPath):
        return None
    if not path.exists():
        return "missing"
    # The ctime changes even if a tool such as `cp -p` keeps the size and the mtime.
    file_status = path.stat()
    return file_status.st_size, file_status.st_mtime_ns, file_status.st_ctime_ns


def read_versions(files: Sequence[Path], *, is_compressed: bool = False) -> list[tuple[str, object]]:
    """Returns the name and version of each of `files`, without credentials. An unknown version is a random value.

    `is_compressed` tells whether the pixels of `files` are stored compressed.
    """
    return [
        (
            redact_location(file.location) if isinstance(file, GdalPath) else str(file.resolve()),
            _read_version(file, is_compressed=is_compressed) or uuid.uuid4().hex,
        )
        for file in files
    ]
