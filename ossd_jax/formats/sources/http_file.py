"""Random access to a file on an HTTP(S) server, through range requests and a block cache.

GDAL's `/vsicurl` is not used for this, because it reports a failed request as a corrupt tile, prints URLs with their
credentials from its worker threads, and does not notice a file that is replaced while it is read.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import io
import re
import tempfile
import threading
import urllib.parse
import uuid
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import requests

from ossd_jax.errors import InputError, NetworkError
from ossd_jax.formats.sources.credentials import redact_location
from ossd_jax.formats.sources.http_client import HttpStatusError, fetch_url

MAX_DOWNLOAD_BYTES = 4 * 2**30
"""The limit for a server without range support, from which the whole file is downloaded."""
_BLOCK_BYTES = 2**14
_MAX_REQUEST_BLOCKS = 256
_MAX_CACHED_BLOCKS = 4096  # Overlays and maps read the windows of the scan again.
_MAX_DOWNLOADED_FILES = 16
_MAX_PARALLEL_REQUESTS = 4
_CHUNK_BYTES = 2**18
_CONTENT_RANGE_PATTERN = re.compile(r"bytes (\d+)-(\d+)/(\d+)")

_blocks: collections.OrderedDict[tuple[str, int], bytes] = collections.OrderedDict()
_lock = threading.Lock()


class FileStatus(NamedTuple):
    """What identifies one version of a file."""

    size: int
    digest: str
    """The SHA-256 of the first block, or of the whole file if the server has no range support."""
    etag: str | None = None
    last_modified: str | None = None
    has_ranges: bool = False
    is_html: bool = False


class _Download:
    """A temporary file, which is deleted with this object, and the version that it holds."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.status = FileStatus(0, "")
        weakref.finalize(self, self.file.close)


def _group_blocks(indices: Iterable[int]) -> list[range]:
    """Returns the runs of consecutive `indices`, each short enough for one request."""
    runs: list[range] = []
    for index in sorted(indices):
        if runs and runs[-1].stop == index and len(runs[-1]) < _MAX_REQUEST_BLOCKS:
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))
    return runs


def _cache_blocks(file_id: str, blocks: dict[int, bytes]) -> None:
    with _lock:
        for index, block in blocks.items():
            _blocks[file_id, index] = block
            _blocks.move_to_end((file_id, index))
        while len(_blocks) > _MAX_CACHED_BLOCKS:
            _blocks.popitem(last=False)


def _is_web_page(first_block: bytes) -> bool:
    return first_block.lstrip().lower().startswith((b"<!doctype html", b"<html"))


@functools.lru_cache(maxsize=_MAX_DOWNLOADED_FILES)
def _download_file(file: HttpFile) -> _Download:
    """Downloads `file` to a temporary file, which is deleted when it leaves the cache."""

    def check_size(size: int) -> None:
        if size > MAX_DOWNLOAD_BYTES:
            raise InputError(
                f"{file.label}: the server does not support range requests, and the file is above the limit of "
                f"{MAX_DOWNLOAD_BYTES / 2**30:g} GiB for a full download; download it and pass its path"
            )

    def save_response(response: requests.Response) -> _Download:
        length = response.headers.get("Content-Length", "")
        check_size(int(length) if length.isdecimal() else 0)
        download = _Download()
        digest = hashlib.sha256()
        for chunk in response.iter_content(_CHUNK_BYTES):
            check_size(download.file.tell() + len(chunk))
            download.file.write(chunk)
            digest.update(chunk)
        download.status = FileStatus(download.file.tell(), digest.hexdigest())
        return download

    return fetch_url(file.url, file.label, save_response)


@dataclasses.dataclass(unsafe_hash=True)
class HttpFile:
    """The file at `url`, in the version that the first request finds. Error messages call it `label`.

    A pickled copy expects the same version, and shares the cache with the other copies in its process.
    """

    url: str = dataclasses.field(repr=False)
    label: str
    _id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    _siblings: dict[str, HttpFile | None] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @property
    def url_path(self) -> str:
        """The decoded path of `url`."""
        return urllib.parse.unquote(urllib.parse.urlsplit(self.url).path)

    @functools.cached_property
    def status(self) -> FileStatus:
        """The size and version. They come from a GET request, since a signed URL is not valid for HEAD."""
        status = fetch_url(self.url, self.label, self._read_first_block, byte_range=range(_BLOCK_BYTES))
        return status if status.has_ranges or status.is_html else _download_file(self).status

    def _read_first_block(self, response: requests.Response) -> FileStatus:
        match = _CONTENT_RANGE_PATTERN.fullmatch(response.headers.get("Content-Range", ""))
        if response.status_code != 206 or not match:
            return FileStatus(0, "", is_html=_is_web_page(next(response.iter_content(_BLOCK_BYTES), b"")))
        size = int(match[3])
        block = self._read_body(response, range(min(size, _BLOCK_BYTES)))
        _cache_blocks(self._id, {0: block})
        validators = response.headers.get("ETag"), response.headers.get("Last-Modified")
        digest = hashlib.sha256(block).hexdigest()
        return FileStatus(size, digest, *validators, has_ranges=True, is_html=_is_web_page(block))

    def _read_body(self, response: requests.Response, byte_range: range) -> bytes:
        expected = f"bytes {byte_range[0]}-{byte_range[-1]}/"
        if not response.headers.get("Content-Range", "").startswith(expected):
            raise NetworkError(f"{self.label}: the server sent other bytes than the requested range")
        if len(response.content) != len(byte_range):
            raise requests.ConnectionError
        return response.content

    def _create_change_error(self) -> NetworkError:
        return NetworkError(f"{self.label}: the file changed on the server while it was being read; run again")

    def _check_version(self, response: requests.Response) -> None:
        match = _CONTENT_RANGE_PATTERN.fullmatch(response.headers.get("Content-Range", ""))
        validators = {"ETag": self.status.etag, "Last-Modified": self.status.last_modified}
        # Mirrors behind one address may have different ETags for one file, so one equal validator suffices.
        matches = [
            response.headers[name] == value for name, value in validators.items() if value and name in response.headers
        ]
        if (match and int(match[3]) != self.status.size) or (matches and not any(matches)):
            raise self._create_change_error()

    def _fetch_blocks(self, indices: range) -> dict[int, bytes]:
        byte_range = range(indices.start * _BLOCK_BYTES, min(indices.stop * _BLOCK_BYTES, self.status.size))

        def read_response(response: requests.Response) -> bytes:
            self._check_version(response)
            return self._read_body(response, byte_range)

        data = fetch_url(self.url, self.label, read_response, byte_range=byte_range)
        offsets = range(0, len(data), _BLOCK_BYTES)
        return {index: data[offset : offset + _BLOCK_BYTES] for index, offset in zip(indices, offsets, strict=True)}

    def _read_downloaded(self, byte_range: range) -> bytes:
        download = _download_file(self)
        if download.status != self.status:
            raise self._create_change_error()
        with _lock:
            download.file.seek(byte_range.start)
            return download.file.read(len(byte_range))

    def _list_blocks(self, byte_range: range) -> range:
        stop = min(byte_range.stop, self.status.size)
        return (
            range(byte_range.start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES)) if stop > byte_range.start else range(0)
        )

    def read_ranges(self, byte_ranges: Sequence[range], *, prefetch: range = range(0)) -> list[bytes]:
        """Returns the bytes of `byte_ranges`, cut at the end of the file. A cache miss also fetches `prefetch`."""
        if not self.status.has_ranges:
            return [self._read_downloaded(byte_range) for byte_range in byte_ranges]
        needed = {index for byte_range in byte_ranges for index in self._list_blocks(byte_range)}
        with _lock:
            blocks = {index: _blocks[self._id, index] for index in needed if (self._id, index) in _blocks}
            missing = needed - blocks.keys()
            if missing:
                missing.update(index for index in self._list_blocks(prefetch) if (self._id, index) not in _blocks)
        if missing:
            with ThreadPoolExecutor(_MAX_PARALLEL_REQUESTS) as pool:
                for fetched in pool.map(self._fetch_blocks, _group_blocks(missing), buffersize=_MAX_PARALLEL_REQUESTS):
                    blocks |= fetched
        _cache_blocks(self._id, blocks)
        joined = (b"".join(blocks[index] for index in self._list_blocks(byte_range)) for byte_range in byte_ranges)
        return [
            data[byte_range.start % _BLOCK_BYTES :][: len(byte_range)]
            for data, byte_range in zip(joined, byte_ranges, strict=True)
        ]

    def find_sibling(self, url_path: str) -> HttpFile | None:
        """Returns the file at `url_path` on the same server, with the same credentials, or None if there is none."""
        if url_path == self.url_path:
            return self
        if url_path not in self._siblings:
            url = urllib.parse.urlsplit(self.url)._replace(path=urllib.parse.quote(url_path)).geturl()
            sibling = HttpFile(url, redact_location(url))
            try:
                # Some servers answer every path with a web page, or with the file that the query selects.
                exists = not sibling.status.is_html and sibling.status != self.status
            except HttpStatusError:
                exists = False
            self._siblings[url_path] = sibling if exists else None
        return self._siblings[url_path]


class HttpReader(io.RawIOBase):
    """A seekable binary stream over `file`. It prefetches in proportion to what has been read without a seek."""

    def __init__(self, file: HttpFile) -> None:
        self._file = file
        self._size = file.status.size
        self._position = 0
        self._sequential_range = range(0)

    def readable(self) -> bool:
        """Returns True."""
        return True

    def seekable(self) -> bool:
        """Returns True."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Moves to `offset` from `whence`, and returns the new position."""
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        """Returns the next `size` bytes, or all remaining bytes if `size` is negative."""
        start = self._position
        stop = self._size if size < 0 else start + size
        run_start = self._sequential_range.start if start == self._sequential_range.stop else start
        prefetch_bytes = min((start - run_start) // 2, _MAX_REQUEST_BLOCKS * _BLOCK_BYTES)
        (data,) = self._file.read_ranges([range(start, stop)], prefetch=range(stop, stop + prefetch_bytes))
        self._position += len(data)
        self._sequential_range = range(run_start, self._position)
        return data
