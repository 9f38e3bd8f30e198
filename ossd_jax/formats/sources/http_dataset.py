"""Opens an `HttpFile` as a rasterio dataset. GDAL sees the URL's path alone, and never its credentials."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import affine
import rasterio
from rasterio.abc import MultiByteRangeResourceContainer
from rasterio.crs import CRS

from ossd_jax.errors import InputError
from ossd_jax.formats.sources.http_file import HttpFile, HttpReader

_ROOT = "http"
_MAX_SIDECAR_BYTES = 2**16
_TILE_TRAILER_BYTES = 4  # GDAL reads this far past the last tile of a cloud-optimized GeoTIFF.
# GDAL looks for dozens of sidecar names, and each would cost a request. Images are the sources of a VRT.
_SIBLING_PATTERN = re.compile(r"\.(aux\.xml|ovr|msk|(?i:tiff?|jpe?g|png|webp|bmp|jp2|img|ntf|vrt))$")


class _Stream(HttpReader):
    """Reports errors to `file_system`, since an exception cannot pass through GDAL."""

    def __init__(self, file: HttpFile, file_system: _FileSystem) -> None:
        super().__init__(file)
        self._file_system = file_system

    def read(self, size: int = -1) -> bytes:
        with self._file_system.capture_error():
            if not self._file_system.error:
                return super().read(size)
        return b""

    def get_byte_ranges(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        with self._file_system.capture_error():
            if not self._file_system.error:
                byte_ranges = [range(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
                if max(byte_range.stop for byte_range in byte_ranges) > self._size + _TILE_TRAILER_BYTES:
                    raise InputError(f"{self._file.label}: corrupt or truncated (a tile lies past the end of the file)")
                return [
                    data.ljust(size, b"\0")
                    for data, size in zip(self._file.read_ranges(byte_ranges), sizes, strict=True)
                ]
        return [bytes(size) for size in sizes]


class _FileSystem(MultiByteRangeResourceContainer):
    """The rasterio opener of `file` and its siblings. `error` is the first exception in any of its callbacks."""

    def __init__(self, file: HttpFile) -> None:
        self._file = file
        self.error: BaseException | None = None

    @contextlib.contextmanager
    def capture_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.error = self.error or error

    def find_file(self, path: str) -> HttpFile | None:
        url_path = path.removeprefix(_ROOT)
        if url_path == self._file.url_path:
            return self._file
        if path.startswith(f"{_ROOT}/") and _SIBLING_PATTERN.search(path) and not self.error:
            with self.capture_error():
                return self._file.find_sibling(posixpath.normpath(url_path))
        return None

    def _get_file(self, path: str) -> HttpFile:
        file = self.find_file(path)
        if file is None:
            raise FileNotFoundError(path)
        return file

    def open(self, path: str, mode: str = "r", **_: Any) -> _Stream:
        if mode.strip("bt") != "r":
            raise PermissionError(path)
        return _Stream(self._get_file(path), self)

    def isfile(self, path: str) -> bool:
        return self.find_file(path) is not None

    def isdir(self, path: str) -> bool:
        return False

    def ls(self, path: str) -> list[str]:
        raise FileNotFoundError(path)

    def mtime(self, path: str) -> int:
        return 0

    def size(self, path: str) -> int:
        return self._get_file(path).status.size

    def rm(self, path: str) -> None:
        raise PermissionError(path)


class HttpDataset:
    """A proxy for the rasterio dataset in `file`. After a request has failed, every call raises that error.

    GDAL would otherwise take a mask or an overview that it could not fetch for one that does not exist. `prefix` is a
    driver's connection prefix.
    """

    def __init__(self, file: HttpFile, *, prefix: str = "") -> None:
        self._opened_datasets: list[rasterio.DatasetReader] = []
        if file.status.is_html:
            raise InputError(f"{file.label}: is a web page, not an image; pass the direct URL of the file")
        self._file = file
        self._file_system = _FileSystem(file)
        # rasterio keeps its openers in context variables, and a dataset may be closed by another thread.
        self._context = contextvars.Context()
        self._dataset = self._call(rasterio.open, _ROOT + file.url_path, opener=self._file_system)
        self._opened_datasets.append(self._dataset)
        if prefix:  # The first dataset keeps the opener registered.
            self._dataset = self._call(rasterio.open, prefix + self._dataset.name)
            self._opened_datasets.append(self._dataset)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._context.run(function, *args, **kwargs)
        except Exception:
            if not self._file_system.error:
                raise
            result = None
        if self._file_system.error:
            if isinstance(result, rasterio.DatasetReader):
                self._context.run(result.close)
            raise self._file_system.error from None
        return result

    def __getattr__(self, name: str) -> Any:
        value = self._call(getattr, self._dataset, name)
        return functools.partial(self._call, value) if callable(value) else value

    def _parse_sidecar[Value](self, suffixes: Sequence[str], parse: Callable[[str], Value]) -> Value | None:
        """Returns the parsed text of the first sidecar that has one of `suffixes`, in lower or upper case."""
        stem = posixpath.splitext(self._file.url_path)[0]
        url_paths = (stem + case(suffix) for suffix in suffixes for case in (str.lower, str.upper))
        sidecar = next(filter(None, map(self._file.find_sibling, url_paths)), None)
        if sidecar is None:
            return None
        data = HttpReader(sidecar).read(_MAX_SIDECAR_BYTES)
        try:
            with rasterio.Env():
                return parse(data.decode("utf-8-sig"))
        except ValueError:
            raise InputError(f"{sidecar.label}: not a valid world file or coordinate system") from None

    @functools.cached_property
    def transform(self) -> affine.Affine:
        """The geotransform. GDAL cannot read a world file through an opener, whose end-of-file test is inverted."""
        transform = self._call(getattr, self._dataset, "transform")
        if not transform.is_identity:
            return transform
        extension = posixpath.splitext(self._file.url_path)[1][1:]
        suffixes = (f".{extension[:1]}{extension[-1:]}w", f".{extension}w", ".wld")
        return self._parse_sidecar(suffixes, lambda text: affine.loadsw(text.replace(",", "."))) or transform

    @property
    def crs(self) -> CRS | None:
        """The coordinate system of the file, or else of a `.prj` sidecar."""
        crs = self._call(getattr, self._dataset, "crs")
        return crs if crs or self.transform.is_identity else self._parse_sidecar([".prj"], CRS.from_user_input)

    def find_file(self, name: str) -> HttpFile | None:
        """Returns the file that GDAL calls `name`, or None if it is not on the server of this dataset."""
        match = re.fullmatch(r"/vsiriopener_\w+/(.*)", name)
        return self._call(self._file_system.find_file, match[1]) if match else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the dataset."""
        while self._opened_datasets:
            self._context.run(self._opened_datasets.pop().close)

    __del__ = close
