"""The network in JAX, on every local device."""

import functools
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float, UInt8

from ossd_jax.files import get_cache_directory
from ossd_jax.imaging.tiling import count_tiles, round_up
from ossd_jax.inference.engines.base import batch_tiles, get_min_batch_size
from ossd_jax.inference.weights import Weights
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.layers.convolution import resolve_mixed_precision
from ossd_jax.models.network import Network, Variables

# Each shape costs a compilation, so images of all sizes share these few. A larger one would need over 32 MiB of
# scratch memory, which glibc takes afresh from the kernel for every tile.
_TILE_SHAPES = [(size, size) for size in (256, 512, 768, 896, 1024, 1184)] + [(1024, 1280), (1280, 1024)]
_TILES_PER_ACCELERATOR = 8


def enable_compilation_cache() -> None:
    """Turns on JAX's cache on disk, unless the program has already set a cache directory."""
    if jax.config.jax_compilation_cache_dir is None:
        from jax.experimental.compilation_cache import compilation_cache

        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()


@functools.partial(jax.jit, static_argnums=0)
def _apply_network(
    config: ModelConfig, variables: Variables, tiles: UInt8[Array, "batch height width 3"]
) -> Float[Array, "batch priors channels"]:
    return Network(config, resolve_mixed_precision()).apply(variables, tiles)  # type: ignore[return-value]


class JaxEngine:
    """An `Engine` that shards each batch over the local devices."""

    name = "jax"

    def __init__(self, weights: Weights) -> None:
        enable_compilation_cache()
        devices = jax.local_devices()
        mesh = Mesh(np.array(devices), ("batch",))
        self.fingerprint = f"jax {jax.__version__} {devices[0].device_kind} x{len(devices)} {resolve_mixed_precision()}"
        self.platform = devices[0].platform
        self._config = weights.config
        self._variables = jax.device_put(weights.network_variables, NamedSharding(mesh, PartitionSpec()))
        self._batch_sharding = NamedSharding(mesh, PartitionSpec("batch"))
        self.batch_size = len(devices) * (1 if self.platform == "cpu" else _TILES_PER_ACCELERATOR)
        self.batch_size *= get_min_batch_size(weights)

    def choose_tile_shape(self, height: int, width: int) -> tuple[int, int]:
        """Returns the tile shape that covers `height` and `width` with the fewest pixels, padding included."""

        def count_pixels(shape: tuple[int, int]) -> int:
            count = count_tiles(height, shape[0]) * count_tiles(width, shape[1])
            return round_up(count, self.batch_size) * shape[0] * shape[1]

        return min(_TILE_SHAPES, key=count_pixels)

    def run_batch(self, batch: UInt8[np.ndarray, "batch height width 3"]) -> Float[Array, "batch priors channels"]:
        """Starts the network on `batch`, which has `batch_size` tiles. The output stays on the devices."""
        return _apply_network(self._config, self._variables, jax.device_put(batch, self._batch_sharding))

    def __call__(
        self, tiles: Iterable[UInt8[np.ndarray, "height width 3"]]
    ) -> Iterator[Float[np.ndarray, "priors channels"]]:
        """Yields the network's output for each of `tiles`. The next batch runs while the caller processes one."""
        pending_outputs: Array | np.ndarray = np.zeros(0)
        pending_count = 0
        for batch, tile_count in batch_tiles(tiles, self.batch_size):
            outputs = self.run_batch(batch)
            yield from np.asarray(pending_outputs)[:pending_count]
            pending_outputs = outputs
            pending_count = tile_count
        yield from np.asarray(pending_outputs)[:pending_count]
