"""The interface that every engine implements, and tile batching."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ossd_jax.inference.weights import Weights

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8


class Engine(Protocol):
    """A runtime that executes one network."""

    name: str
    fingerprint: str
    """Differs between engines whose results may differ: by library version, device or number format."""

    def choose_tile_shape(self, height: int, width: int) -> tuple[int, int]:
        """Returns the tile shape that covers an image of `height` and `width` fastest."""

    def __call__(
        self, tiles: Iterable[UInt8[np.ndarray, "height width 3"]]
    ) -> Iterator[Float[np.ndarray, "priors channels"]]:
        """Yields the network's output for each of `tiles`, in order. The tiles must have one shape."""


def get_min_batch_size(weights: Weights) -> int:
    """Returns the batch size per device for `weights`. A refiner's crops are small, so it needs large batches."""
    return 32 if weights.config.backbone == "closeup" else 1


def batch_tiles(
    tiles: Iterable[UInt8[np.ndarray, "height width 3"]], batch_size: int
) -> Iterator[tuple[UInt8[np.ndarray, "batch height width 3"], int]]:
    """Yields `tiles` in batches padded to `batch_size`, each with its count of rows that are not padding."""
    tiles = iter(tiles)
    while batch := list(itertools.islice(tiles, batch_size)):
        stacked = np.stack(batch + batch[-1:] * (batch_size - len(batch))) if batch_size > 1 else batch[0][None]
        yield np.ascontiguousarray(stacked), len(batch)
