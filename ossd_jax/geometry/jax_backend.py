"""The `ArrayBackend` for JAX arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, Shaped

from ossd_jax.geometry.array_backend import ArrayBackend
from ossd_jax.geometry.iou import PreparedBoxes, compute_prepared_iou

# On a CPU, small rounds compare the fewest pairs of boxes that are already suppressed. On an accelerator, each round
# is a synchronization with the host.
_CPU_PAIRS_PER_BLOCK = 2048
_ACCELERATOR_PAIRS_PER_BLOCK = 2**20


@dataclasses.dataclass(frozen=True)
class JaxBackend(ArrayBackend):
    """The JAX implementation. It is hashable, so it can be a static argument of a jitted function."""

    max_pairs_per_block: int

    @classmethod
    def from_platform(cls, platform: str | None = None) -> Self:
        """Returns the backend with rounds sized for `platform`, such as `cpu` or `gpu`. None is JAX's default."""
        is_cpu = (platform or jax.default_backend()) == "cpu"
        return cls(_CPU_PAIRS_PER_BLOCK if is_cpu else _ACCELERATOR_PAIRS_PER_BLOCK)

    def while_loop(self, condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
        return jax.lax.while_loop(condition, body, carry)

    def dynamic_slice(self, array: Shaped[Array, " n"], start: Int[Array, ""], size: int) -> Shaped[Array, " size"]:
        return jax.lax.dynamic_slice_in_dim(array, start, size)

    def scatter_false(
        self, mask: Bool[Array, " n"], indices: Int[Array, " m"], *, where: Bool[Array, " m"]
    ) -> Bool[Array, " n"]:
        return mask.at[jnp.where(where, indices, len(mask))].set(False, mode="drop")

    def bincount(self, values: Int[Array, " n"], size: int) -> Int[Array, " size"]:
        return jnp.zeros(size, jnp.int32).at[values].add(1, mode="drop")

    def argsort(self, keys: Int[Array, " n"]) -> Int[Array, " n"]:
        return jnp.argsort(keys, stable=False)

    def select_kth_largest(self, values: Float[Array, " n"], k: int) -> Float[Array, ""]:
        return jax.lax.top_k(values, k)[0].min()

    def cumsum(self, values: Int[Array, " n"]) -> Int[Array, " n"]:
        return jnp.cumsum(values)

    def exceeds_iou(
        self,
        boxes: PreparedBoxes,
        first: Int[Array, " pairs"],
        second: Int[Array, " pairs"],
        *,
        where: Bool[Array, " pairs"],
        threshold: Float[Array, ""],
    ) -> Bool[Array, " pairs"]:
        return where & (compute_prepared_iou(boxes.select_rows(first), boxes.select_rows(second)) > threshold)
