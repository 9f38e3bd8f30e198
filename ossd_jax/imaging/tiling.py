"""Splits an image axis into overlapping tiles with disjoint core regions."""

import itertools
import math
from typing import NamedTuple

MARGIN = 48
"""Pixels of context around a tile's core region. At 0.2 m that is half of the longest bus."""


class Span(NamedTuple):
    """A tile along one axis. The core regions [core_start, core_stop) of all tiles partition the axis."""

    start: int
    stop: int
    core_start: float
    core_stop: float


def round_up(length: float, multiple: int) -> int:
    """Rounds `length` up to a multiple of `multiple`."""
    return multiple * math.ceil(length / multiple)


def count_tiles(length: int, tile_size: int, margin: int = MARGIN) -> int:
    """Returns how many tiles of `tile_size`, with `margin` pixels of context, cover `length`."""
    return 1 if length <= tile_size else math.ceil((length - 2 * margin) / (tile_size - 2 * margin))


def choose_tile_size(length: int, max_size: int, *, margin: int = MARGIN, multiple: int = 32) -> int:
    """Returns the smallest tile size that covers `length` with as few tiles as `max_size` does.

    The size is a multiple of `multiple`, and includes `margin` pixels of context at both ends.
    """
    overlap = round_up(2 * margin, multiple)
    return round_up((length - overlap) / count_tiles(length, max_size, overlap // 2), multiple) + overlap


def compute_tile_spans(length: int, tile_size: int, *, margin: int = MARGIN, multiple: int = 32) -> list[Span]:
    """Returns evenly spaced tiles of equal size. The last may extend past the end of the axis.

    Args:
        length: The length of the axis in pixels.
        tile_size: The size of every tile.
        margin: The minimum context around each core region.
        multiple: Tiles start on multiples of this, the network's coarsest stride, so all have the same grid of cells.
    """
    count = count_tiles(length, tile_size, round_up(2 * margin, multiple) // 2)
    step_count = max(0, math.ceil((length - tile_size) / multiple))
    starts = [multiple * (index * step_count // max(count - 1, 1)) for index in range(count)]
    boundaries = [-math.inf, *((left + tile_size + right) / 2 for left, right in itertools.pairwise(starts)), math.inf]
    return [
        Span(start, start + tile_size, boundaries[index], boundaries[index + 1]) for index, start in enumerate(starts)
    ]
