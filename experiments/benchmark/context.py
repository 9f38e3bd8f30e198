"""The settings and the input images that the benchmark cases share."""

import functools
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import UInt8

from experiments.benchmark.timing import BaselineWorkers
from experiments.common.command import Main
from ossd_jax.errors import InputError
from ossd_jax.formats.image_list import find_images
from ossd_jax.formats.rasters.images import read_image
from ossd_jax.records import ImageEntry
from ossd_jax.scenes import draw_scene

MODES = ("full", "quick", "toy")
CRS = "EPSG:32632"
ORIGIN = (690_000, 5_335_000)
_CELL_SIZE = 256
_MAX_SYNTHETIC_CELLS = 32


class BenchmarkContext(NamedTuple):
    """The argument of every case."""

    baselines: BaselineWorkers
    weights: str
    images: Path | None
    """A list or directory of real images. Without it, synthetic scenes are used."""
    rounds: int
    mode: str
    """One of `MODES`."""

    def select_by_mode[Value](self, full: Value, *, toy: Value, quick: Value | None = None) -> Value:
        """Returns `full`, `quick` or `toy` according to the mode. `quick` defaults to `full`."""
        return {"full": full, "quick": full if quick is None else quick, "toy": toy}[self.mode]


@functools.lru_cache(maxsize=4)
def _list_images(images: Path) -> list[ImageEntry]:
    entries = find_images(images)
    return [entries[index] for index in np.random.default_rng(0).permutation(len(entries))]


@functools.lru_cache(maxsize=2048)
def _load_cell(images: Path | None, index: int, gsd: float) -> UInt8[np.ndarray, "size size 3"]:
    if images is None:
        return draw_scene(index, size=(_CELL_SIZE, _CELL_SIZE), gsd=gsd)[0]
    entry = _list_images(images)[index]
    scale_factor = (entry.gsd or gsd) / gsd
    image = cv2.resize(read_image(entry.path), None, fx=scale_factor, fy=scale_factor, interpolation=cv2.INTER_AREA)
    padded = np.pad(image, [(0, _CELL_SIZE), (0, _CELL_SIZE), (0, 0)], "reflect")
    return padded[:_CELL_SIZE, :_CELL_SIZE].astype(np.uint8)


def create_mosaic(
    context: BenchmarkContext, height: int, width: int, gsd: float = 0.2
) -> UInt8[np.ndarray, "height width 3"]:
    """Returns a mosaic of the images of `context`, since box decoding and NMS take longer where there are vehicles.

    It has `height` x `width` pixels of `gsd` metres.
    """
    row_count = -(-height // _CELL_SIZE)
    column_count = -(-width // _CELL_SIZE)
    source_count = len(_list_images(context.images)) if context.images else _MAX_SYNTHETIC_CELLS
    cells = [_load_cell(context.images, index % source_count, gsd) for index in range(row_count * column_count)]
    grid = np.stack(cells).reshape(row_count, column_count, _CELL_SIZE, _CELL_SIZE, 3)
    return np.ascontiguousarray(grid.swapaxes(1, 2).reshape(row_count * _CELL_SIZE, -1, 3)[:height, :width])


def write_georeferenced_jpeg(image: UInt8[np.ndarray, "height width 3"], path: Path, *, gsd: float) -> None:
    """Writes `image` to `path`, with sidecar files that put its corner at `ORIGIN` and its pixel size at `gsd`."""
    cv2.imwrite(str(path), image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])
    path.with_suffix(".jgw").write_text(f"{gsd}\n0\n0\n{-gsd}\n{ORIGIN[0]}\n{ORIGIN[1]}\n")
    path.with_suffix(".jpg.aux.xml").write_text(f"<PAMDataset><SRS>{CRS}</SRS></PAMDataset>")


def run_checked(main: Main, *arguments: object) -> None:
    """Calls `main` with `arguments`, and raises `InputError` if its exit status is not 0."""
    if main([str(argument) for argument in arguments]):
        raise InputError(f"{main.__module__} failed")
