"""The operations of the spatial hash and of NMS whose APIs differ between NumPy and JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ossd_jax.geometry.boxes import AnyArray
from ossd_jax.geometry.iou import PreparedBoxes, are_intersecting, compute_prepared_iou

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int, Shaped


class ArrayBackend:
    """The NumPy implementation. `JaxBackend` overrides every method."""

    max_pairs_per_block: int = 8192
    """The number of pairs that one round of NMS compares."""

    def while_loop[Carry](
        self, condition: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry
    ) -> Carry:
        """Applies `body` to `carry` while `condition` holds, as `jax.lax.while_loop` does."""
        while condition(carry):
            carry = body(carry)
        return carry

    def dynamic_slice(
        self, array: Shaped[AnyArray, " n"], start: Int[AnyArray, ""], size: int
    ) -> Shaped[AnyArray, " size"]:
        """Returns `size` elements of `array`, from index `start`."""
        return array[start : start + size]

    def scatter_false(
        self, mask: Bool[AnyArray, " n"], indices: Int[AnyArray, " m"], *, where: Bool[AnyArray, " m"]
    ) -> Bool[AnyArray, " n"]:
        """Returns `mask` with False at the `indices` selected by `where`. It may modify `mask` in place."""
        mask[indices[where]] = False
        return mask

    def bincount(self, values: Int[AnyArray, " n"], size: int) -> Int[AnyArray, " size"]:
        """Counts the occurrences in `values` of each integer below `size`."""
        return np.bincount(values, minlength=size)[:size]

    def argsort(self, keys: Int[AnyArray, " n"]) -> Int[AnyArray, " n"]:
        """Returns indices that sort the non-negative int32 `keys`. The order of equal keys is unspecified."""
        # Sorting values is several times faster than `np.argsort`, so the indices go in their low bits.
        return np.sort((keys.astype(np.int64) << 32) | np.arange(len(keys))).astype(np.int32)

    def select_kth_largest(self, values: Float[AnyArray, " n"], k: int) -> Float[AnyArray, ""]:
        """Returns the `k`-th largest of `values`, counting from 1."""
        return np.partition(values, -k)[-k]

    def cumsum(self, values: Int[AnyArray, " n"]) -> Int[AnyArray, " n"]:
        """Returns the cumulative sum of `values`."""
        return values.cumsum(dtype=np.int32)

    def exceeds_iou(
        self,
        boxes: PreparedBoxes,
        first: Int[AnyArray, " pairs"],
        second: Int[AnyArray, " pairs"],
        *,
        where: Bool[AnyArray, " pairs"],
        threshold: Float[AnyArray, ""],
    ) -> Bool[AnyArray, " pairs"]:
        """Returns whether the IoU of `boxes` `first` and `second` exceeds `threshold`; False outside `where`."""
        exceeds = np.zeros(len(first), bool)
        pairs = np.flatnonzero(where)
        iou = compute_sparse_iou(boxes.select_rows(first[pairs]), boxes.select_rows(second[pairs]))
        exceeds[pairs] = iou > threshold
        return exceeds


def compute_sparse_iou(a: PreparedBoxes, b: PreparedBoxes) -> Float[np.ndarray, " pairs"]:
    """Returns the IoU of each of the NumPy boxes `a` with the same row of `b`, skipping the disjoint pairs."""
    iou = np.zeros_like(a.x)
    pairs = np.flatnonzero(are_intersecting(a, b))
    if len(pairs):
        iou[pairs] = compute_prepared_iou(a.select_rows(pairs), b.select_rows(pairs))
    return iou
