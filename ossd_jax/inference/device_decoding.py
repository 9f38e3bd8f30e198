"""Tiles to detections, with thresholding, decoding, NMS and box voting on the JAX engine's devices.

Compiled functions need static shapes, but a fixed cap could drop boxes. So the host reads the count of candidates, and
later that of detections, and runs the next step at a capacity that holds them all.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, UInt8

from ossd_jax.geometry.iou import prepare_boxes
from ossd_jax.geometry.jax_backend import JaxBackend
from ossd_jax.geometry.nms import compute_nms_mask
from ossd_jax.inference.candidates import Predictions, TileBounds, TileDecoder, TileOutputs, compute_min_logit
from ossd_jax.inference.engines.base import batch_tiles
from ossd_jax.inference.engines.xla import JaxEngine
from ossd_jax.inference.tta import apply_tta_transform
from ossd_jax.records import Detections

_MIN_CANDIDATE_CAPACITY = 2048
_MIN_DETECTION_CAPACITY = 256
_CAPACITY_RATIO = 4
"""Each capacity costs a compilation."""

type _BatchOutputs = Sequence[Float[Array, "batch priors channels"]]


def _choose_capacity(count: int, *, minimum: int, maximum: int) -> int:
    capacity = minimum
    while capacity < count:
        capacity *= _CAPACITY_RATIO
    return min(capacity, maximum)


@functools.partial(jax.jit, static_argnames="decoder")
def _count_candidates(decoder: TileDecoder, outputs: _BatchOutputs, min_logit: float) -> Int[Array, ""]:
    """Returns the most candidates of any tile."""
    return jax.vmap(decoder.find_candidates, in_axes=(0, None))(outputs, min_logit).sum(axis=1).max()


@functools.partial(jax.jit, static_argnames=("decoder", "capacity", "backend"))
def _suppress_candidates(
    decoder: TileDecoder,
    outputs: _BatchOutputs,
    bounds: TileBounds,
    *,
    min_logit: float,
    min_score: float,
    capacity: int,
    backend: JaxBackend,
) -> tuple[Int[Array, "batch capacity"], Int[Array, " batch"]]:
    """Returns the cells that NMS keeps in each tile, by descending score and padded, and their counts."""

    def suppress_tile(outputs: TileOutputs, bounds: TileBounds) -> tuple[Int[Array, " capacity"], Int[Array, ""]]:
        is_candidate = decoder.find_candidates(outputs, min_logit)
        cells = jnp.flatnonzero(is_candidate, size=capacity)
        candidates = decoder.decode_cells(outputs, cells)
        valid = jnp.arange(capacity) < is_candidate.sum()
        valid &= decoder.filter_candidates(candidates, cells, bounds, min_score)
        order = jnp.argsort(jnp.where(valid, -candidates.scores, jnp.inf), stable=True)
        boxes = prepare_boxes(candidates.boxes[order])
        keep = compute_nms_mask(boxes, valid=valid[order], iou_threshold=decoder.config.nms_threshold, backend=backend)
        return cells[order[jnp.flatnonzero(keep, size=capacity)]], keep.sum()

    return jax.vmap(suppress_tile)(outputs, bounds)


@functools.partial(jax.jit, static_argnames=("decoder", "capacity"))
def _vote_cells(
    decoder: TileDecoder, outputs: _BatchOutputs, cells: Int[Array, "batch cells"], *, capacity: int
) -> Predictions:
    return jax.vmap(decoder.vote_cells)(outputs, cells[:, :capacity])


def _decode_batch(
    decoder: TileDecoder, outputs: _BatchOutputs, bounds: Sequence[TileBounds], min_score: float, backend: JaxBackend
) -> Iterator[Detections]:
    """Yields the detections of the first `len(bounds)` tiles. The rest of the batch is padding."""
    batch_size, prior_count, _ = outputs[0].shape
    padded_bounds = np.pad(np.array(bounds, np.float32), [(0, batch_size - len(bounds)), (0, 0), (0, 0)])
    min_logit = compute_min_logit(min_score)
    candidate_count = int(_count_candidates(decoder, outputs, min_logit))
    cells, device_counts = _suppress_candidates(
        decoder,
        outputs,
        TileBounds(*padded_bounds.swapaxes(0, 1)),
        min_logit=min_logit,
        min_score=float(min_score),
        capacity=_choose_capacity(candidate_count, minimum=_MIN_CANDIDATE_CAPACITY, maximum=prior_count),
        backend=backend,
    )
    counts = jax.device_get(device_counts)
    capacity = _choose_capacity(counts.max(), minimum=_MIN_DETECTION_CAPACITY, maximum=cells.shape[1])
    predictions = jax.device_get(_vote_cells(decoder, outputs, cells, capacity=capacity))
    for index, count in enumerate(counts[: len(bounds)]):
        boxes, scores, classes, front_scores = (field[index, :count] for field in predictions)
        yield Detections(boxes.astype(float), scores.astype(float), classes.astype(int), front_scores.astype(float))


def detect_tiles_on_device(
    engine: JaxEngine,
    decoder: TileDecoder,
    tiles: Iterable[UInt8[np.ndarray, "height width 3"]],
    bounds: Sequence[TileBounds],
    min_score: float,
) -> Iterator[Detections]:
    """Yields what `detect_tiles_on_host` does for the same `engine`, `decoder`, `tiles`, `bounds` and `min_score`."""

    def transform_batch(batch: UInt8[np.ndarray, "batch height width 3"], transform: int) -> np.ndarray:
        return np.stack([apply_tta_transform(tile, transform) for tile in batch]) if transform else batch

    batch_inputs = (
        [transform_batch(batch, transform) for transform in decoder.transforms]
        for batch, _ in batch_tiles(tiles, engine.batch_size)
    )
    backend = JaxBackend.from_platform(engine.platform)
    inputs = next(batch_inputs, [])
    for batch_bounds in itertools.batched(bounds, engine.batch_size):
        outputs = [engine.run_batch(batch) for batch in inputs]
        # The host prepares the next batch while the network runs.
        inputs = next(batch_inputs, [])
        yield from _decode_batch(decoder, outputs, batch_bounds, min_score, backend)
