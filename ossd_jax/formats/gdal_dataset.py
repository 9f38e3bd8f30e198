"""Opens GDAL datasets with bounded memory, and converts GDAL errors to `InputError`."""

import contextlib
import math
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import rasterio
import rasterio.cache
from rasterio._err import CPLE_BaseError

from ossd_jax.errors import InputError, NetworkError
from ossd_jax.formats.sources.credentials import redact_logs, redact_message
from ossd_jax.formats.sources.paths import DatasetPath, GdalPath, UrlPath, VirtualPath, is_remote, parse_source
from ossd_jax.imaging.windows import MAX_IN_MEMORY_PIXELS

redact_logs("rasterio")

_CACHE_BYTES = 192 * 2**20  # GDAL's default is a twentieth of the machine's memory.


def _get_network_options() -> dict[str, object]:
    """Returns the options of GDAL's network file systems, which by default never time out or retry."""
    from ossd_jax.formats.sources import http_client

    timeout = math.ceil(http_client.get_timeout())
    return {
        "GDAL_HTTP_CONNECTTIMEOUT": timeout,
        "GDAL_HTTP_LOW_SPEED_TIME": timeout,
        "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
        "GDAL_HTTP_MAX_RETRY": 1,
        "GDAL_HTTP_RETRY_DELAY": str(http_client.RETRY_DELAYS_SECONDS[0]),
        # Only serial requests are cached, for the overlay and the map.
        "GDAL_HTTP_MULTIRANGE": "SERIAL",
        "CPL_VSIL_CURL_CACHE_SIZE": 64 * 2**20,
    }


@contextlib.contextmanager
def use_gdal(path: Path, error_message: str, *, has_remote_sources: bool = False) -> Iterator[None]:
    """Bounds GDAL's cache in the block, and converts its errors to an InputError with `path` and `error_message`.

    The error is a `NetworkError` if GDAL fetches `path` itself, or if `path` is a VRT that `has_remote_sources`.
    """
    uses_gdal_network = has_remote_sources or (is_remote(path) and not isinstance(path, UrlPath))
    options: dict[str, object] = {
        "GDAL_CACHEMAX": _CACHE_BYTES,
        "GDAL_NUM_THREADS": "ALL_CPUS",
        # libjpeg holds a whole progressive JPEG in memory, at up to 6 bytes per pixel.
        "JPEGMEM": f"{6 * MAX_IN_MEMORY_PIXELS // 10**6}M",
        "GDAL_ERROR_ON_LIBJPEG_WARNING": True,
        "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,  # That code path does not detect truncated files.
    }
    if uses_gdal_network:
        options |= _get_network_options()
    options = {name: value for name, value in options.items() if name not in os.environ}
    if uses_gdal_network or is_remote(path):
        # GDAL's worker threads print URLs to stderr, and decode the buffer of a request that failed.
        options["GDAL_NUM_THREADS"] = "1"
    try:
        with rasterio.Env(**options):
            yield
    except (rasterio.errors.RasterioError, CPLE_BaseError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = " ".join(redact_message(re.sub(r"/vsiriopener_\w+/http", "", str(cause))).split())
        if "not recognized as" in reason and not uses_gdal_network:
            raise InputError(f"{path}: {error_message}") from None
        if uses_gdal_network:
            rasterio.cache.invalidate_all()  # GDAL caches failures and truncated responses.
            if re.match("HTTP|CURL|Range downloading", reason):
                raise NetworkError(f"{path}: {reason}") from None
            raise NetworkError(f"{path}: a request failed, or the file is {error_message} ({reason})") from None
        raise InputError(f"{path}: {error_message} ({reason})") from None


class _BorrowedDataset:
    """A proxy for the caller's dataset, which `close` leaves open."""

    def __init__(self, dataset: rasterio.DatasetReader) -> None:
        self._dataset = dataset

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


def _borrow_dataset(path: DatasetPath) -> rasterio.DatasetReader:
    dataset = path.dataset
    if not dataset.closed:
        if dataset.mode == "w":
            raise InputError(f"{path}: the dataset must be open for reading, got mode 'w'")
        return _BorrowedDataset(dataset)
    # Results are often drawn after the `with` block that opened the file.
    if type(dataset) is rasterio.DatasetReader and not dataset.options and str(path) != "dataset":
        return open_dataset(parse_source(dataset.name))
    raise InputError(f"{path}: the dataset is closed; keep it open while its pixels are needed")


def open_dataset(path: Path, *, prefix: str = "") -> rasterio.DatasetReader:
    """Opens `path` with GDAL. `prefix` is a driver's connection prefix, such as `GTIFF_RAW:`."""
    if isinstance(path, DatasetPath):
        return _borrow_dataset(path)
    if type(path) is VirtualPath:
        raise InputError(f"{path}: is not a local file, and its location is not stored; pass it again as an input")
    if isinstance(path, GdalPath) and is_remote(path) and not path.was_opened:
        rasterio.cache.invalidate_all()  # The file may have changed since an earlier call in this process.
        path.was_opened = True
    with use_gdal(path, "not an image, or corrupt"), warnings.catch_warnings(action="ignore"):
        if isinstance(path, UrlPath):
            from ossd_jax.formats.sources.http_dataset import HttpDataset

            return HttpDataset(path.file, prefix=prefix)
        return rasterio.open(prefix + (path.location if isinstance(path, GdalPath) else str(path.absolute())))
