"""Tiles to detections, with thresholding, decoding, NMS and box voting in NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.geometry.nms import compute_nms_indices
from ossd_jax.inference.candidates import TileBounds, TileDecoder, TileOutputs, compute_min_logit
from ossd_jax.inference.engines.base import Engine
from ossd_jax.inference.tta import TRANSPOSE_BIT, apply_tta_transform
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import UInt8


def _run_transforms(
    engine: Engine, tile: UInt8[np.ndarray, "height width 3"], transforms: Sequence[int]
) -> TileOutputs:
    outputs: dict[int, np.ndarray] = {}
    # The tiles of one engine call must have one shape.
    for transpose_bit in (0, TRANSPOSE_BIT):
        group = [transform for transform in transforms if transform & TRANSPOSE_BIT == transpose_bit]
        outputs.update(zip(group, engine(apply_tta_transform(tile, transform) for transform in group), strict=True))
    return [outputs[transform] for transform in transforms]


def detect_tiles_on_host(
    engine: Engine,
    decoder: TileDecoder,
    tiles: Iterable[UInt8[np.ndarray, "height width 3"]],
    bounds: Sequence[TileBounds],
    min_score: float,
) -> Iterator[Detections]:
    """Yields the detections of each tile, in its own pixels and by descending score.

    Args:
        engine: Runs the network.
        decoder: Holds the tile shape and the TTA transforms.
        tiles: The input images.
        bounds: The limits within which each of `tiles` reports vehicles.
        min_score: The lowest score to keep.
    """
    tile_outputs: Iterable[TileOutputs]
    if decoder.transforms == (0,):
        tile_outputs = ([output] for output in engine(tiles))
    else:
        tile_outputs = (_run_transforms(engine, tile, decoder.transforms) for tile in tiles)
    min_logit = compute_min_logit(min_score)
    for outputs, tile_bounds in zip(tile_outputs, bounds, strict=True):
        cells = np.flatnonzero(decoder.find_candidates(outputs, min_logit))
        if not len(cells):
            yield Detections.empty()
            continue
        candidates = decoder.decode_cells(outputs, cells)
        rows = np.flatnonzero(decoder.filter_candidates(candidates, cells, tile_bounds, min_score))
        rows = rows[compute_nms_indices(candidates.boxes[rows], candidates.scores[rows], decoder.config.nms_threshold)]
        yield Detections(*decoder.vote_cells(outputs, cells[rows]))
