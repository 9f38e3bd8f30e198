"""IoU and NMS of concrete arrays on the host, with no compilation for each new size of input.

NumPy builds the spatial hash, and the rest runs in a few compiled kernels whose shapes are shared by all inputs.
Boxes are in packed form: the fields of `PreparedBoxes` stacked into one [8, n] array.
"""

import functools
import math

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Float32, Int, Shaped

from ossd_jax.geometry.array_backend import ArrayBackend, compute_sparse_iou
from ossd_jax.geometry.iou import PreparedBoxes, compute_prepared_iou, prepare_boxes
from ossd_jax.geometry.jax_backend import JaxBackend
from ossd_jax.geometry.nms import argsort_descending, compute_nms_mask, index_nms_candidates
from ossd_jax.geometry.spatial_hash import SpatialHash, build_spatial_hash, has_area

_BLOCK_ROWS = 256
_BLOCK_COLUMNS = 512
_SPARSE_COST_RATIO = 16
"""The time of a candidate pair in NumPy, divided by that of a pair in the dense kernel."""
_PAIRS_PER_CHUNK = 2**15
_MIN_NMS_CAPACITY = 4096
_NMS_CAPACITY_RATIO = 8
"""NMS stops at the last valid box, so padding costs little."""
_XLA_ALIGNMENT = 64


def pack_host_boxes(boxes: Float[np.ndarray, "n 5"]) -> Float32[np.ndarray, "8 n"]:
    """Returns `boxes` in packed form. The residuals hold the float32 rounding error of the centres."""
    with np.errstate(all="ignore"):
        fields = boxes.T.copy()
        # Whole turns are removed in float64, so that the faster float32 cosine loses no precision.
        fields[4] -= math.tau * np.rint(fields[4] / math.tau)
        packed = np.array(prepare_boxes(fields.astype(np.float32).T))
        packed[6:] = fields[:2] - packed[:2]
    is_finite = np.isfinite(packed)
    if not is_finite.all():
        packed[:, ~is_finite.all(axis=0)] = 0
    return packed


def _create_aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns zeros at an address that XLA uses on a CPU without a copy."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _XLA_ALIGNMENT, np.uint8)
    offset = -buffer.ctypes.data % _XLA_ALIGNMENT
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def _pad_last_axis(array: Shaped[np.ndarray, "*batch n"], size: int) -> Shaped[np.ndarray, "*batch size"]:
    padded = np.zeros((*array.shape[:-1], size), array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded


@jax.jit
def compute_dense_iou(a: Float[Array, "8 n"], b: Float[Array, "8 m"]) -> Float[Array, "n m"]:
    """Returns the IoU of every pair of the packed boxes `a` and `b`."""
    return compute_prepared_iou(PreparedBoxes(*a[:, :, None]), PreparedBoxes(*b[:, None, :]))


def _split_blocks(packed: Float32[np.ndarray, "8 n"], block_size: int) -> list[Float32[np.ndarray, "8 block_size"]]:
    padded = _pad_last_axis(packed, block_size * math.ceil(packed.shape[1] / block_size))
    return [block.copy() for block in np.split(padded, padded.shape[1] // block_size, axis=1)]


def _fill_dense_iou(
    matrix: Float32[np.ndarray, "n m"], a: Float32[np.ndarray, "8 n"], b: Float32[np.ndarray, "8 m"]
) -> None:
    column_blocks = _split_blocks(b, _BLOCK_COLUMNS)
    for row_index, row_block in enumerate(_split_blocks(a, _BLOCK_ROWS)):
        blocks = [compute_dense_iou(row_block, column_block) for column_block in column_blocks]
        for column_index, block in enumerate(blocks):
            target = matrix[row_index * _BLOCK_ROWS :, column_index * _BLOCK_COLUMNS :][:_BLOCK_ROWS, :_BLOCK_COLUMNS]
            target[:] = np.asarray(block)[: target.shape[0], : target.shape[1]]


def _fill_sparse_iou(
    matrix: Float32[np.ndarray, "n m"],
    a: PreparedBoxes,
    b: PreparedBoxes,
    spatial_hash: SpatialHash,
    candidate_counts: Int[np.ndarray, " n"],
) -> None:
    pair_rows = np.repeat(np.arange(len(matrix)), candidate_counts)
    row_starts = np.cumsum(candidate_counts) - candidate_counts
    for start in range(0, len(pair_rows), _PAIRS_PER_CHUNK):
        rows = pair_rows[start : start + _PAIRS_PER_CHUNK]
        columns = spatial_hash.get_candidate(rows, np.arange(start, start + len(rows)) - row_starts[rows])
        matrix[rows, columns] = compute_sparse_iou(a.select_rows(rows), b.select_rows(columns))


def compute_host_iou(a: Float[np.ndarray, "n 5"], b: Float[np.ndarray, "m 5"]) -> Float32[np.ndarray, "n m"]:
    """Returns the IoU of every pair of `a` and `b`. If the boxes are sparse, it evaluates only neighbouring pairs."""
    matrix = _create_aligned_zeros((len(a), len(b)), np.float32)
    if not matrix.size:
        return matrix
    packed_a = pack_host_boxes(a)
    packed_b = pack_host_boxes(b)
    queries = PreparedBoxes(*packed_a)
    indexed = PreparedBoxes(*packed_b)
    block_count = math.ceil(len(a) / _BLOCK_ROWS) * math.ceil(len(b) / _BLOCK_COLUMNS)
    with np.errstate(all="ignore"):
        spatial_hash = build_spatial_hash(indexed, valid=has_area(indexed), queries=queries, backend=ArrayBackend())
        candidate_counts = np.where(has_area(queries), spatial_hash.candidate_counts, 0)
        if _SPARSE_COST_RATIO * candidate_counts.sum() < block_count * _BLOCK_ROWS * _BLOCK_COLUMNS:
            _fill_sparse_iou(matrix, queries, indexed, spatial_hash, candidate_counts)
        else:
            _fill_dense_iou(matrix, packed_a, packed_b)
    return matrix


@functools.partial(jax.jit, static_argnames="backend")
def _suppress_indexed_boxes(
    packed: Float[Array, "8 n"],
    spatial_hash: SpatialHash,
    valid: Bool[Array, " n"],
    classes: Int[Array, " n"] | None,
    iou_threshold: Float[Array, ""],
    *,
    backend: JaxBackend,
) -> Bool[Array, " n"]:
    return compute_nms_mask(
        PreparedBoxes(*packed),
        valid=valid,
        iou_threshold=iou_threshold,
        backend=backend,
        classes=classes,
        spatial_hash=spatial_hash,
    )


def suppress_host_boxes(
    boxes: Float[np.ndarray, "n 5"],
    scores: Float[np.ndarray, " n"],
    iou_threshold: float,
    *,
    valid: Bool[np.ndarray, " n"],
    classes: Int[np.ndarray, " n"] | None,
) -> Bool[np.ndarray, " n"]:
    """Returns `rotated_nms(boxes, scores, iou_threshold, valid, classes=classes)` for at least one box."""
    box_count = len(boxes)
    order = argsort_descending(scores)
    packed = pack_host_boxes(boxes.take(order, axis=0))
    sorted_valid = valid[order]
    with np.errstate(all="ignore"):
        spatial_hash = index_nms_candidates(
            PreparedBoxes(*packed), valid=sorted_valid, iou_threshold=iou_threshold, backend=ArrayBackend()
        )

    capacity = _MIN_NMS_CAPACITY
    while capacity < box_count:
        capacity *= _NMS_CAPACITY_RATIO
    padded_hash = SpatialHash(
        sorted_indices=_pad_last_axis(spatial_hash.sorted_indices, capacity),
        hashed_count=spatial_hash.hashed_count,
        ranges=_pad_last_axis(spatial_hash.ranges, capacity),
    )
    sorted_keep = _suppress_indexed_boxes(
        _pad_last_axis(packed, capacity),
        padded_hash,
        _pad_last_axis(sorted_valid, capacity),
        None if classes is None else _pad_last_axis(classes[order].astype(np.int32), capacity),
        np.float32(iou_threshold),
        backend=JaxBackend.from_platform(),
    )
    keep = np.empty(box_count, bool)
    keep[order] = np.asarray(sorted_keep)[:box_count]
    return keep
