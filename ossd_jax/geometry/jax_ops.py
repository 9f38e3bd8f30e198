"""`rotated_iou` and `rotated_nms`: IoU and non-maximum suppression compiled by JAX, for any device.

Traced arrays and those on an accelerator are compiled here, once for each shape; `eager_ops` handles the rest.
Jitted functions take boxes in packed form: the fields of `PreparedBoxes` stacked into one [8, n] array.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from ossd_jax.geometry.boxes import AnyArray
from ossd_jax.geometry.eager_ops import compute_dense_iou, compute_host_iou, pack_host_boxes, suppress_host_boxes
from ossd_jax.geometry.iou import PreparedBoxes, compute_prepared_iou, prepare_boxes
from ossd_jax.geometry.jax_backend import JaxBackend
from ossd_jax.geometry.nms import compute_nms_mask
from ossd_jax.geometry.spatial_hash import build_spatial_hash, has_area

_SPARSE_CAPACITIES = (32, 128)
"""The maximum number of candidates per box in each compiled variant of the sparse IoU."""
_MIN_SPARSE_PAIRS = 2**18


def _is_on_host(value: object) -> bool:
    """Returns whether `value` is concrete and in host memory. A float64 JAX array is computed in float64 instead."""
    if not isinstance(value, jax.Array):
        return True
    if isinstance(value, jax.core.Tracer) or value.dtype == jnp.float64:
        return False
    return value.is_fully_addressable and all(device.platform == "cpu" for device in value.devices())


def _validate_boxes(boxes: ArrayLike) -> Float[AnyArray, "n 5"]:
    """Returns `boxes` as a floating-point array. An array on the host becomes float64 NumPy."""
    array: AnyArray
    if isinstance(boxes, jax.Array) and not _is_on_host(boxes):
        array = boxes.astype(jnp.result_type(boxes.dtype, jnp.float32))
    else:
        array = np.asarray(boxes, np.float64)
    if array.shape == (0,):
        array = array.reshape(0, 5)
    if array.ndim != 2 or array.shape[1] != 5:
        raise ValueError(f"boxes must have shape [n, 5] (x, y, length, width, angle), got {list(array.shape)}")
    return array


@jax.jit
def _pack_device_boxes(boxes: Float[Array, "n 5"]) -> Float[Array, "8 n"]:
    # A non-finite box becomes an empty one. Masking only the result would still propagate NaN to the gradients.
    is_finite = jnp.isfinite(boxes).all(axis=1, keepdims=True)
    return jnp.stack(prepare_boxes(jnp.where(is_finite, boxes, 0)))


def _pack_boxes(boxes: Float[AnyArray, "n 5"]) -> Float[AnyArray, "8 n"]:
    """Returns `boxes` in packed form."""
    return _pack_device_boxes(boxes) if isinstance(boxes, jax.Array) else pack_host_boxes(boxes)


@jax.jit
def _compute_iou_matrix(a: Float[Array, "8 n"], b: Float[Array, "8 m"]) -> Float[Array, "n m"]:
    """Returns the IoU of all pairs of packed boxes. If the boxes are sparse, it evaluates only neighbouring pairs."""
    row_count, column_count = a.shape[1], b.shape[1]
    pair_count = row_count * column_count

    capacities = [capacity for capacity in _SPARSE_CAPACITIES if 8 * capacity <= column_count]
    if not capacities or not _MIN_SPARSE_PAIRS <= pair_count < 2**31:
        return compute_dense_iou(a, b)
    indexed = PreparedBoxes(*jax.lax.stop_gradient(b))
    queries = PreparedBoxes(*jax.lax.stop_gradient(a))
    spatial_hash = build_spatial_hash(
        indexed, valid=has_area(indexed), queries=queries, backend=JaxBackend.from_platform()
    )
    candidate_counts = jnp.where(has_area(queries), spatial_hash.candidate_counts, 0)

    def compute_sparse_iou(capacity: int) -> Float[Array, " n*m"]:
        rows = jnp.arange(row_count)[:, None]
        ranks = jnp.arange(capacity)
        columns = spatial_hash.get_candidate(rows, ranks)
        iou = compute_prepared_iou(PreparedBoxes(*a[:, :, None]), PreparedBoxes(*b[:, columns]))
        flat_indices = jnp.where(ranks < candidate_counts[:, None], rows * column_count + columns, pair_count)
        return jnp.zeros(pair_count, iou.dtype).at[flat_indices].set(iou, mode="drop")

    # The branches return flat arrays, because XLA would copy the result of a scatter into a matrix.
    branches: list[Any] = [functools.partial(compute_sparse_iou, capacity) for capacity in capacities]
    branches.append(lambda: compute_dense_iou(a, b).ravel())
    branch_index = (candidate_counts.max() > jnp.array(capacities)).sum()
    return jax.lax.switch(branch_index, branches).reshape(row_count, column_count)


def rotated_iou(a: ArrayLike, b: ArrayLike) -> Float[Array, "n m"]:
    """Computes the exact intersection over union of every pair of boxes. Works under `jit`, `vmap` and `grad`.

    Map coordinates lose no precision if they are passed as float64 NumPy arrays, outside `jit`.

    Args:
        a: [n, 5] boxes as (x, y, length, width, angle in radians).
        b: [m, 5] boxes.

    Returns:
        The IoU matrix. A box with a NaN or infinite value has an IoU and a gradient of 0.
    """
    first = _validate_boxes(a)
    second = _validate_boxes(b)
    if not (_is_on_host(first) and _is_on_host(second)):
        return _compute_iou_matrix(_pack_boxes(first), _pack_boxes(second))
    # The caller may be a traced function for which the boxes are constants.
    with jax.core.eval_context():
        return jax.device_put(compute_host_iou(first, second))


@functools.partial(jax.jit, static_argnames="backend")
def _suppress_device_boxes(
    packed: Float[Array, "8 n"],
    scores: Float[Array, " n"],
    iou_threshold: Float[Array, ""],
    *,
    valid: Bool[Array, " n"],
    classes: Int[Array, " n"] | None,
    backend: JaxBackend,
) -> Bool[Array, " n"]:
    order = jnp.argsort(-scores, stable=True)
    sorted_keep = compute_nms_mask(
        PreparedBoxes(*packed[:, order]),
        valid=valid[order],
        iou_threshold=iou_threshold,
        backend=backend,
        classes=None if classes is None else classes[order],
    )
    return jnp.zeros_like(valid).at[order].set(sorted_keep)


def _check_iou_threshold(iou_threshold: ArrayLike) -> None:
    if isinstance(iou_threshold, jax.core.Tracer):
        return
    value = np.asarray(iou_threshold, float)
    if value.size != 1 or not 0 <= value.item() <= 1:
        raise ValueError(f"iou_threshold must be one number from 0 to 1, got {iou_threshold}")


def rotated_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: ArrayLike,
    valid: ArrayLike | None = None,
    *,
    classes: ArrayLike | None = None,
) -> Bool[Array, " n"]:
    """Applies greedy non-maximum suppression to rotated boxes. Works under `jit` and `vmap`.

    Args:
        boxes: [n, 5] boxes as (x, y, length, width, angle in radians).
        scores: [n] scores. Of two equal scores, the lower index has priority.
        iou_threshold: A box is suppressed if its IoU with a kept, higher-scoring box exceeds this.
        valid: [n] mask. Where it is False, a box is not kept and suppresses no other.
        classes: [n] integers. If given, a box suppresses only boxes of its own class.

    Returns:
        A mask of the kept boxes.

    Raises:
        ValueError: If a shape is wrong, or if `iou_threshold` is outside 0 to 1. A traced threshold is not checked.
    """
    _check_iou_threshold(iou_threshold)
    box_array = _validate_boxes(boxes)
    box_count = len(box_array)
    if valid is None:
        valid = np.ones(box_count, bool)
    columns: dict[str, Any] = {"scores": scores, "valid": valid}
    if classes is not None:
        columns["classes"] = classes
    for name, values in columns.items():
        if np.shape(values) != (box_count,):
            raise ValueError(f"{name} must have shape [{box_count}], got {list(np.shape(values))}")
    if not box_count:
        return jnp.zeros(0, bool)
    is_on_host = all(map(_is_on_host, (box_array, scores, valid, classes, iou_threshold)))
    xp: Any = np if is_on_host else jnp
    options = {"valid": xp.asarray(valid, bool), "classes": None if classes is None else xp.asarray(classes)}
    if classes is not None and options["classes"].dtype.kind not in "biu":
        raise ValueError(f"classes must be integers, got dtype {options['classes'].dtype}")
    score_array = xp.asarray(scores, float)
    if not is_on_host:
        packed = _pack_boxes(box_array)
        return _suppress_device_boxes(packed, score_array, iou_threshold, **options, backend=JaxBackend.from_platform())
    with jax.core.eval_context():
        return jax.device_put(suppress_host_boxes(box_array, score_array, np.asarray(iou_threshold).item(), **options))
