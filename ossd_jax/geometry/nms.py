"""Exact greedy non-maximum suppression (NMS) that compares only neighbouring boxes, on NumPy or JAX arrays.

It works in blocks with a fixed number of pairs. A block takes the highest-scoring undecided boxes whose candidates
fit in it, and computes their IoUs at once. Every higher-scoring box is either decided or in the block, so the result
for the block is exact.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ossd_jax.geometry.array_backend import ArrayBackend
from ossd_jax.geometry.boxes import AnyArray
from ossd_jax.geometry.iou import PreparedBoxes, prepare_boxes
from ossd_jax.geometry.spatial_hash import SpatialHash, build_spatial_hash, has_area

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

_PAIRS_PER_BOX = 16
"""Limits the block size for few boxes."""


class _NmsState(NamedTuple):
    start: Int[AnyArray, ""]
    """The index of the first undecided box."""
    compared_count: Int[AnyArray, ""]
    """The number of candidates of box `start` that earlier blocks have compared."""
    keep: Bool[AnyArray, " padded_boxes"]


class _BlockState(NamedTuple):
    keep: Bool[AnyArray, " block"]
    has_changed: Bool[AnyArray, ""]


def _suppress_within_block(
    keep: Bool[AnyArray, " block"],
    *,
    sources: Int[AnyArray, " pairs"],
    targets: Int[AnyArray, " pairs"],
    is_edge: Bool[AnyArray, " pairs"],
    backend: ArrayBackend,
) -> Bool[AnyArray, " block"]:
    """Returns `keep` without the `targets` of edges whose `sources` are kept, by fixed-point iteration.

    Edges lead from a higher score to a lower one, so each iteration decides at least one more box of every chain.
    """

    def propagate_suppression(state: _BlockState) -> _BlockState:
        updated = backend.scatter_false(keep.copy(), targets, where=is_edge & state.keep[sources])
        return _BlockState(updated, has_changed=(updated != state.keep).any())

    initial_state = _BlockState(keep, has_changed=is_edge.any())
    return backend.while_loop(lambda state: state.has_changed, propagate_suppression, initial_state).keep


def index_nms_candidates(
    boxes: PreparedBoxes, *, valid: Bool[AnyArray, " n"], iou_threshold: Float[AnyArray, ""], backend: ArrayBackend
) -> SpatialHash:
    """Returns the spatial hash for `compute_nms_mask` with the same `boxes`, `valid`, `iou_threshold` and `backend`."""
    return build_spatial_hash(
        boxes, valid=valid & has_area(boxes), queries=boxes, backend=backend, min_iou=iou_threshold
    )


def compute_nms_mask(
    boxes: PreparedBoxes,
    *,
    valid: Bool[AnyArray, " n"],
    iou_threshold: Float[AnyArray, ""],
    backend: ArrayBackend,
    classes: Int[AnyArray, " n"] | None = None,
    spatial_hash: SpatialHash | None = None,
) -> Bool[AnyArray, " n"]:
    """Returns a mask of the boxes that greedy NMS keeps.

    Args:
        boxes: At least one box, sorted by descending score.
        valid: Where False, a box is not kept and suppresses no other.
        iou_threshold: A box is suppressed if its IoU with a kept box exceeds this.
        backend: The operations for the array type.
        classes: If given, a box suppresses only boxes of its own class.
        spatial_hash: The result of `index_nms_candidates`, if the caller has it.
    """
    xp = valid.__array_namespace__()
    box_count = len(valid)
    is_indexed = valid & has_area(boxes)
    if spatial_hash is None:
        spatial_hash = index_nms_candidates(boxes, valid=valid, iou_threshold=iou_threshold, backend=backend)
    pairs_per_block = min(backend.max_pairs_per_block, _PAIRS_PER_BOX * box_count)
    boxes_per_block = min(pairs_per_block // 2, box_count)
    # The padding keeps the slice of the last block in bounds.
    count_padding = xp.zeros(boxes_per_block, xp.int32)
    candidate_counts = xp.concat([xp.where(is_indexed, spatial_hash.candidate_counts, 0), count_padding])
    pair_indices = xp.arange(pairs_per_block, dtype=xp.int32)
    is_first_box = xp.arange(boxes_per_block, dtype=xp.int32) == 0

    def process_block(state: _NmsState) -> _NmsState:
        start, compared_count, keep = state
        block_keep = backend.dynamic_slice(keep, start, boxes_per_block)
        pair_counts = xp.where(block_keep, backend.dynamic_slice(candidate_counts, start, boxes_per_block), 0)
        pair_counts = pair_counts - xp.where(is_first_box, compared_count, 0)
        # The cap prevents overflow of the sum. A box with more pairs ends the block in any case.
        pair_ends = backend.cumsum(xp.minimum(pair_counts, pairs_per_block + 1))
        pair_starts = xp.concat([-compared_count[None], pair_ends[:-1]])

        # `sources` and `targets` are relative to the block; `source_indices` and `target_indices` are absolute.
        sources = xp.minimum(backend.cumsum(backend.bincount(pair_ends, pairs_per_block)), boxes_per_block - 1)
        source_indices = xp.minimum(start + sources, box_count - 1)
        target_indices = spatial_hash.get_candidate(source_indices, pair_indices - pair_starts[sources])
        targets = target_indices - start
        needs_iou = (pair_indices < pair_ends[-1]) & (target_indices > source_indices) & keep[target_indices]
        if classes is not None:
            needs_iou &= classes[source_indices] == classes[target_indices]
        is_edge = backend.exceeds_iou(boxes, source_indices, target_indices, where=needs_iou, threshold=iou_threshold)

        # The first box whose pairs do not all fit is processed in part, and starts the next block.
        finished_count = (pair_ends <= pairs_per_block).sum(dtype=xp.int32)
        last_box = xp.minimum(finished_count, boxes_per_block - 1)
        block_keep = _suppress_within_block(
            block_keep, sources=sources, targets=targets, is_edge=is_edge & (targets <= last_box), backend=backend
        )
        is_unfinished = (finished_count < boxes_per_block) & block_keep[last_box]
        return _NmsState(
            start=start + finished_count,
            compared_count=xp.where(is_unfinished, pairs_per_block - pair_starts[last_box], 0).astype(xp.int32),
            keep=backend.scatter_false(keep, target_indices, where=is_edge & block_keep[sources]),
        )

    padded_valid = xp.concat([valid, xp.zeros(boxes_per_block, bool)])
    initial_state = _NmsState(start=xp.int32(0), compared_count=xp.int32(0), keep=padded_valid)
    stop = xp.where(is_indexed, xp.arange(1, box_count + 1, dtype=xp.int32), 0).max()
    final_state = backend.while_loop(lambda state: state.start < stop, process_block, initial_state)
    return final_state.keep[:box_count]


def argsort_descending(scores: Float[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Returns the indices that sort `scores` in descending order. The sort is stable."""
    order = np.argsort(-scores)
    # NumPy's stable sort is several times slower, so it runs only if there are ties.
    has_no_ties = (np.diff(scores[order]) < 0).all()
    return order if has_no_ties else np.argsort(-scores, kind="stable")


def compute_nms_indices(
    boxes: Float[np.ndarray, "n 5"], scores: Float[np.ndarray, " n"], iou_threshold: float
) -> Int[np.ndarray, " kept"]:
    """Returns the indices of the `boxes` that `rotated_nms` keeps at `iou_threshold`, by descending `scores`.

    It runs in NumPy, so the caller neither imports JAX nor waits for compilation.
    """
    order = argsort_descending(scores)
    if len(boxes) < 2:
        return order
    valid = np.ones(len(boxes), bool)
    with np.errstate(all="ignore"):
        sorted_boxes = prepare_boxes(boxes[order])
        keep = compute_nms_mask(sorted_boxes, valid=valid, iou_threshold=iou_threshold, backend=ArrayBackend())
    return order[keep]


def compute_nms_mask_numpy(
    boxes: Float[np.ndarray, "n 5"], scores: Float[np.ndarray, " n"], iou_threshold: float
) -> Bool[np.ndarray, " n"]:
    """Returns `compute_nms_indices(boxes, scores, iou_threshold)` as a mask."""
    keep = np.zeros(len(boxes), bool)
    keep[compute_nms_indices(boxes, scores, iou_threshold)] = True
    return keep
