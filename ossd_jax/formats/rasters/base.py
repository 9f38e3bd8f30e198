"""The interface that every raster reader implements."""

from pathlib import Path
from typing import Protocol

from ossd_jax.imaging.windows import MaskedImage, Window

Bands = tuple[int, ...]
"""The bands to read as red, green and blue, or the one to read as grey, counted from 1."""


class Raster(Protocol):
    """An open image. It is not thread-safe."""

    width: int
    height: int
    layout: str
    """The unit of decoding: `full` (the full image), `rows` or `blocks`."""

    @property
    def is_compressed(self) -> bool:
        """Whether the pixels are stored compressed, so that an edit changes the size of the file."""

    @property
    def files(self) -> list[Path]:
        """The files that the pixels are read from."""

    def read(self, window: Window, downsample_factor: int = 1) -> MaskedImage:
        """Reads `window` of the image downsampled by `downsample_factor`, a power of two.

        `window` is in downsampled pixels, and must lie within `get_full_window`.
        """

    def close(self) -> None:
        """Releases the file and any decoded pixels."""
