"""Reads video files and directories of frames one frame at a time, and writes H.264 video."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from ossd_jax.errors import InputError
from ossd_jax.files import write_atomically
from ossd_jax.formats.image_list import list_images
from ossd_jax.formats.rasters.images import read_image, read_image_size

if TYPE_CHECKING:
    from jaxtyping import UInt8

type Size = tuple[int, int]
"""Width and height in pixels."""

_MIN_DECODER_THREADS = 4
"""Each thread decodes one frame ahead, so this is also the prefetch depth while the caller works on a frame."""
_MAX_DECODER_THREADS = 16
_DURATION_TOLERANCE = 0.5
"""The seconds by which an intact stream may end before the duration in its header."""
_OUTPUT_TIME_BASE = Fraction(1, 90_000)


@dataclasses.dataclass(frozen=True)
class Frame:
    """One frame, whose pixels are converted only on request."""

    index: int
    time: float
    """Seconds since the first frame. It increases strictly."""
    read_rgb: Callable[[Size], UInt8[np.ndarray, "height width 3"]]
    """Returns the frame as a player shows it, resized to the given size."""


class Video(Protocol):
    """A sequence of frames that can be read repeatedly."""

    path: Path
    files: list[Path]
    size: Size
    """After rotation, in square pixels."""
    frame_count: int | None
    """According to the header."""

    def read_frames(self) -> Generator[Frame]:
        """Yields every frame. Raises InputError after the last readable one if the video is truncated or corrupt."""

    def sample_images(self, count: int, size: Size) -> list[UInt8[np.ndarray, "height width 3"]]:
        """Returns up to `count` evenly spaced frames at `size`, starting with the first."""


class _VideoFile:
    """A `Video` in any container and codec that FFmpeg decodes."""

    def __init__(self, path: Path, fps: float | None) -> None:
        self.path = path
        self.files = [path]
        self._fps = fps
        self._reformatter = VideoReformatter()
        try:
            with self._open_stream() as (container, stream):
                frame = next(container.decode(stream), None)
                pixel_aspect_ratio = stream.sample_aspect_ratio or 1
                self._frame_period = 1 / float(fps or stream.guessed_rate or stream.average_rate or 25)
                self._duration = (container.duration or 0) / av.time_base
                self.frame_count = stream.frames or round(self._duration * (stream.average_rate or 0)) or None
        except av.FFmpegError as error:
            if isinstance(error, PermissionError):
                raise
            raise InputError(f"{path}: not a video, or corrupt, or truncated before its index") from None
        if frame is None:
            raise InputError(f"{path}: has no decodable frame")
        if frame.pts is None and not fps:
            raise InputError(f"{path}: has no timestamps; pass --fps")
        self._quarter_turns = round(frame.rotation / 90) % 4
        width = round(frame.width * pixel_aspect_ratio)
        self.size = (frame.height, width) if self._quarter_turns % 2 else (width, frame.height)

    @contextlib.contextmanager
    def _open_stream(self) -> Iterator[tuple[Any, Any]]:
        # A playlist may name URLs, and a relative path with a colon would be parsed as one.
        options = {"protocol_whitelist": "file"}
        with av.open(str(self.path.absolute()), options=options) as container:
            stream = container.streams.best("video")
            if stream is None or stream.cctx is None:
                raise InputError(f"{self.path}: has no decodable video stream")
            yield container, stream

    def _convert_frame(self, frame: av.VideoFrame, size: Size) -> UInt8[np.ndarray, "height width 3"]:
        width, height = size[::-1] if self._quarter_turns % 2 else size
        rgb = self._reformatter.reformat(frame, width, height, "rgb24", interpolation="AREA", threads=1).to_ndarray()
        return np.ascontiguousarray(np.rot90(rgb, self._quarter_turns), np.uint8)

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        """Yields the frames, and then raises EOFError if the file holds less than its header declares."""
        with self._open_stream() as (container, stream):
            stream.cctx.thread_type = "AUTO"
            stream.cctx.thread_count = min(max(os.cpu_count() or 1, _MIN_DECODER_THREADS), _MAX_DECODER_THREADS)
            end_time = 0.0
            packet_count = 0
            is_corrupt = False
            # The container's duration is that of its longest stream, which may be the audio.
            for packet in container.demux():
                if packet.pts is not None:
                    end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream_index != stream.index or not packet.size:
                    continue
                if is_corrupt := packet.is_corrupt:
                    break
                packet_count += 1
                yield from stream.decode(packet)
            yield from stream.decode(None)
            declared_duration = max(self._duration, stream.frames * stream.time_base)
            if packet_count < stream.frames:
                is_corrupt |= end_time < declared_duration - 1.5 / float(stream.average_rate or 1)
            elif not stream.frames:
                is_corrupt |= 0 < end_time < declared_duration - _DURATION_TOLERANCE
            if is_corrupt:
                raise EOFError

    def read_frames(self) -> Generator[Frame]:
        index, time, previous_timestamp = -1, 0.0, None
        try:
            for index, frame in enumerate(self._decode_frames()):
                timestamp = None if self._fps else frame.time
                if index:
                    step = 0.0 if timestamp is None or previous_timestamp is None else timestamp - previous_timestamp
                    # Timestamps restart where recordings were concatenated.
                    time += step if step > 0 else self._frame_period
                previous_timestamp = timestamp
                yield Frame(index, time, functools.partial(self._convert_frame, frame))
        except (av.FFmpegError, EOFError):
            raise InputError(f"{self.path}: is truncated or corrupt after frame {index} ({time:.2f} s)") from None

    def sample_images(self, count: int, size: Size) -> list[UInt8[np.ndarray, "height width 3"]]:
        images = []
        # `read_frames` reports a truncated file.
        with contextlib.suppress(av.FFmpegError, StopIteration), self._open_stream() as (container, stream):
            for index in range(count):
                if index:
                    container.seek((container.start_time or 0) + round(self._duration * av.time_base * index / count))
                images.append(self._convert_frame(next(container.decode(stream)), size))
        return images


def _get_natural_sort_key(path: Path) -> list[str | int]:
    """Returns a key that sorts frame9 before frame10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name.lower())]


class _FrameDirectory:
    """A `Video` whose frames are the images in a directory, in the numeric order of their names."""

    def __init__(self, path: Path, fps: float) -> None:
        self.path = path
        self.files = sorted(list_images(path, recursive=False), key=_get_natural_sort_key)
        if not self.files:
            raise InputError(f"{path}: has no images")
        self.size = read_image_size(self.files[0])
        self.frame_count: int | None = len(self.files)
        self._fps = fps

    def _read_image(self, path: Path, size: Size) -> UInt8[np.ndarray, "height width 3"]:
        image = read_image(path, normalize=False)
        if image.shape[1::-1] != self.size:
            width, height = self.size
            raise InputError(f"{path}: is {image.shape[1]} x {image.shape[0]}; the first frame is {width} x {height}")
        return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)

    def read_frames(self) -> Generator[Frame]:
        for index, path in enumerate(self.files):
            yield Frame(index, index / self._fps, functools.partial(self._read_image, path))

    def sample_images(self, count: int, size: Size) -> list[UInt8[np.ndarray, "height width 3"]]:
        images = [self._read_image(self.files[0], size)]
        stride = math.ceil(len(self.files) / count)
        with contextlib.suppress(InputError):  # Reported when the frame is read in sequence.
            for path in self.files[stride::stride]:
                images.append(self._read_image(path, size))
        return images


def open_video(path: Path, *, fps: float | None = None) -> Video:
    """Opens the video file or the directory of frames at `path`. `fps` replaces a file's own timestamps."""
    if fps is not None and not 0 < fps < math.inf:
        raise InputError(f"fps must be above 0, in frames per second, got {fps:g}")
    if path.is_dir():
        if fps is None:
            raise InputError(f"{path}: a directory of frames has no timestamps; pass --fps")
        return _FrameDirectory(path, fps)
    if not path.is_file():
        raise InputError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    return _VideoFile(path, fps)


def write_video(
    path: str | Path, frames: Iterable[tuple[float, UInt8[np.ndarray, "height width 3"]]], *, fps: float, crf: int = 20
) -> None:
    """Writes an H.264 video atomically.

    Args:
        path: The file, whose extension selects the container.
        frames: The time in seconds and the RGB image of each frame. An odd last row or column is dropped.
        fps: The nominal frame rate.
        crf: x264's constant rate factor. Lower is better and larger.
    """
    with write_atomically(Path(path)) as temporary_path:
        options = {"movflags": "+faststart"} if temporary_path.suffix.lower() in (".mp4", ".mov") else {}
        with av.open(str(temporary_path), "w", container_options=options) as container:
            rate = Fraction(fps).limit_denominator(1001)
            stream = container.add_stream("libx264", rate, options={"crf": str(crf), "preset": "veryfast"})
            stream.cctx.pix_fmt = "yuv420p"
            stream.time_base = stream.cctx.time_base = _OUTPUT_TIME_BASE
            for index, (time, image) in enumerate(frames):
                if not index:
                    stream.cctx.height, stream.cctx.width = (length // 2 * 2 for length in image.shape[:2])
                frame = av.VideoFrame.from_ndarray(
                    np.ascontiguousarray(image[: stream.cctx.height, : stream.cctx.width]), "rgb24"
                )
                frame.time_base = _OUTPUT_TIME_BASE
                frame.pts = round(time / _OUTPUT_TIME_BASE)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
