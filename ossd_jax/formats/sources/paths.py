"""Rasters that are not local files: URLs, GDAL's `/vsi` paths, open datasets and arrays.

Each is a `VirtualPath`, so it is accepted wherever an image's `Path` is. Its string form holds no credentials, which
keeps them out of every message and output. Only the code that fetches bytes reads the full location.
"""

from __future__ import annotations

import errno
import functools
import os
import posixpath
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self

from ossd_jax.errors import InputError
from ossd_jax.formats.sources.credentials import redact_location, register_location

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

    from ossd_jax.formats.sources.http_file import HttpFile

_URL_PATTERN = re.compile(r"https?://", re.IGNORECASE)
_VSI_PATTERN = re.compile(r"/vsi[a-z0-9_]+[/?]")
_REMOTE_PATTERN = re.compile(
    r"/vsi(curl|s3|gs|az|adls|oss|swift|webhdfs|hdfs)(_streaming)?[/?]|^https?://", re.IGNORECASE
)


class VirtualPath(Path):
    """A raster that is not a local file. `label` is its string form. Paths derived from it are plain paths."""

    def __init__(self, label: str) -> None:
        super().__init__(label)
        self._label = label

    def __str__(self) -> str:
        return self._label

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._label,)

    def open(self, *args: Any, **kwargs: Any) -> Any:
        """Raises OSError, since only GDAL can read the source."""
        raise OSError(errno.ENOTSUP, "not a local file or an HTTP(S) URL", str(self))

    def with_segments(self, *segments: str | os.PathLike[str]) -> Any:
        """Returns a plain `Path` of `segments`."""
        return Path(*segments)

    def absolute(self) -> Self:
        """Returns this path, which does not depend on the working directory."""
        return self

    def resolve(self, strict: bool = False) -> Self:
        """Returns this path, which is no link. `strict` has no effect."""
        return self

    def expanduser(self) -> Self:
        """Returns this path, which is not in a home directory."""
        return self


class GdalPath(VirtualPath):
    """A `/vsi` path. `location` is its full text, with any credentials."""

    def __init__(self, location: str, label: str | None = None) -> None:
        super().__init__(label or redact_location(location))
        self.location = location
        self.was_opened = False
        register_location(location)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location, str(self))


class UrlPath(GdalPath):
    """An HTTP(S) URL. `location` is its full text, with any credentials."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location, str(self)), {"file": self.file}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.file = state["file"]

    @functools.cached_property
    def file(self) -> HttpFile:
        """The file on the server. All reads of this path share its version and its cache."""
        from ossd_jax.formats.sources.http_file import HttpFile

        return HttpFile(self.location, str(self))

    @classmethod
    def from_file(cls, file: HttpFile) -> Self:
        """Returns the path of `file`."""
        path = cls(file.url, file.label)
        path.file = file
        return path

    def open(self, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Returns a seekable stream of the file. `mode` must be `rb`. A failed request raises `NetworkError`."""
        from ossd_jax.formats.sources.http_file import HttpReader

        return HttpReader(self.file) if mode == "rb" else super().open()

    def find_sidecar(self, suffix: str, *, keep_suffix: bool = False) -> Self | None:
        """Returns the file that has `suffix` in place of this one's, or after it if `keep_suffix`, if it exists."""
        url_path = self.file.url_path if keep_suffix else posixpath.splitext(self.file.url_path)[0]
        sidecar = self.file.find_sibling(url_path + suffix)
        return self.from_file(sidecar) if sidecar else None


class DatasetPath(VirtualPath):
    """An open rasterio `dataset`, which the caller owns and ossd never closes."""

    def __init__(self, dataset: DatasetReader, label: str) -> None:
        super().__init__(label)
        self.dataset = dataset

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError(f"{self}: an array or open dataset cannot be sent to another process; pass a path or URL")

    def __deepcopy__(self, memo: object) -> Self:
        return self


def is_virtual_location(text: str) -> bool:
    """Returns whether `text` is an HTTP(S) URL or a `/vsi` path."""
    return bool(_URL_PATTERN.match(text) or _VSI_PATTERN.match(text))


def is_remote(path: Path) -> bool:
    """Returns whether the bytes of `path` come over a network."""
    if isinstance(path, DatasetPath):
        return "://" in path.dataset.name or bool(_REMOTE_PATTERN.search(path.dataset.name))
    return isinstance(path, GdalPath) and bool(_REMOTE_PATTERN.search(path.location))


def _get_dataset_label(dataset: DatasetReader) -> str:
    name = getattr(dataset, "src_dataset", dataset).name
    if not name or name.startswith("/vsimem/"):
        return "dataset"
    return redact_location(name) if "://" in name or is_virtual_location(name) else name


def parse_source(source: Any, *, name: str | None = None, transform: Any = None, crs: Any = None) -> Path:
    """Returns the path that denotes `source` for `open_image`, `read_georeference` and `find_images`.

    Args:
        source: A local path, an HTTP(S) URL, a `/vsi` path, an open rasterio dataset, or an array; see
            `arrays.create_dataset` for the shapes.
        name: What messages and outputs call a dataset or an array. By default the dataset's file name, or `array`.
        transform: The affine transform from an array's pixels to `crs`.
        crs: The coordinate system of an array.
    """
    if isinstance(source, VirtualPath):
        return source
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source)
        if isinstance(source, Path):
            text = re.sub(r"(^|/vsicurl/)(https?):/", r"\1\2://", text)  # `Path` collapses the two slashes.
        if is_virtual_location(text):
            return UrlPath(text) if _URL_PATTERN.match(text) else GdalPath(text)
        if re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", text):
            raise InputError(f"{redact_location(text)}: the URL scheme must be http or https; or use a GDAL /vsi path")
        return Path(text).expanduser()
    if hasattr(source, "read_masks"):
        return DatasetPath(source, name or _get_dataset_label(source))
    if hasattr(source, "__array_interface__") or hasattr(source, "__array__"):
        from ossd_jax.formats.sources.arrays import create_dataset

        return DatasetPath(create_dataset(source, transform=transform, crs=crs), name or "array")
    raise InputError(f"source must be a path, URL, rasterio dataset or array, got {type(source).__name__}")


def get_source_key(path: Path) -> object:
    """Returns a value that is equal for two paths of one raster, and differs otherwise. It may hold credentials."""
    if isinstance(path, DatasetPath):
        return id(path.dataset)
    return path.location if isinstance(path, GdalPath) else os.path.realpath(path)


def make_labels_unique(paths: list[Path]) -> list[Path]:
    """Returns `paths`, with a number added to each virtual one whose string form equals that of an earlier source.

    Arrays have no names, and URLs may differ in their queries alone.
    """
    labels: dict[object, str] = {}
    used_labels = {str(path) for path in paths if not isinstance(path, VirtualPath)}
    unique_paths = []
    for path in paths:
        if not isinstance(path, GdalPath | DatasetPath):
            unique_paths.append(path)
            continue
        key = get_source_key(path)
        if key not in labels:
            label = str(path)
            if label in used_labels:
                label = f"{label.removesuffix(path.suffix)} ({len(labels) + 1}){path.suffix}"
            labels[key] = label
            used_labels.add(label)
        if isinstance(path, DatasetPath):
            unique_paths.append(DatasetPath(path.dataset, labels[key]))
        else:
            unique_paths.append(type(path)(path.location, labels[key]))
    return unique_paths


def get_mirror_path(path: Path) -> Path:
    """Returns a local path that stands for `path` in the names of outputs: `host_port/directory/name` for a URL."""
    if not isinstance(path, VirtualPath):
        return path
    parts = re.sub(r"/vsi\w+/|https?://|[{}]", "/", str(path), flags=re.IGNORECASE).split("/")
    return Path(*(re.sub(r'[<>:"|?*\\]', "_", part) for part in parts if part.strip(".")))


def open_binary(path: Path) -> BinaryIO:
    """Opens the bytes of `path`. Raises OSError for a source that only GDAL can read."""
    return path.open("rb")
