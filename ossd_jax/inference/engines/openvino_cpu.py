"""The network in OpenVINO, which runs it several times faster than XLA on a CPU."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import importlib
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np

from ossd_jax.files import get_cache_directory, write_atomically
from ossd_jax.fingerprint import get_code_fingerprint
from ossd_jax.imaging.tiling import choose_tile_size
from ossd_jax.inference.engines.base import batch_tiles, get_min_batch_size
from ossd_jax.inference.weights import Weights

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8


_MAX_TILE_SIZE = 2048
# Two batches on half of the cores each are faster than one on all, and overlap with the work in Python.
_STREAM_COUNT = 2
_CONVERTER_MODULE = "openvino.tools.ovc"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def import_openvino() -> ModuleType:
    """Imports OpenVINO without its model converter, which reports to a telemetry server as soon as it is imported."""
    if "openvino" in sys.modules:
        return importlib.import_module("openvino")
    sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        sys.modules.pop(_CONVERTER_MODULE, None)


def _choose_kernel_bits() -> int | None:
    """Returns None for floats. Without VNNI, pairs of products are summed in int16, which 8-bit kernels overflow."""
    features = {cv2.getHardwareFeatureName(index) for index in range(64) if cv2.checkHardwareSupport(index)}
    if features & {"AVX512VNNI", "AVX_VNNI"}:
        return 8
    return 7 if "AVX2" in features else None


def _get_cache_path(weights: Weights, kernel_bits: int | None) -> Path:
    key = json.dumps([weights.build_header(), kernel_bits, get_code_fingerprint()])
    return get_cache_directory() / "onnx" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.onnx"


def _compute_checksum(path: Path, graph: bytes) -> bytes:
    """Includes the file name, so that another model's graph at `path` is rejected too."""
    digest = hashlib.sha256(path.name.encode())
    digest.update(graph)
    return digest.digest()


def load_graph(weights: Weights, kernel_bits: int | None) -> bytes:
    """Returns the ONNX graph of `weights`, with kernels quantized to `kernel_bits`.

    Exporting imports JAX and Flax, so the graph is cached on disk, followed by its checksum.
    """
    path = _get_cache_path(weights, kernel_bits)
    with contextlib.suppress(OSError):
        contents = path.read_bytes()
        graph, checksum = contents[:-_CHECKSUM_BYTES], contents[-_CHECKSUM_BYTES:]
        if checksum == _compute_checksum(path, graph):
            return graph
    from ossd_jax.inference.export.models import export_network

    graph = export_network(weights, kernel_bits=kernel_bits).SerializeToString()
    # A read-only cache directory only makes start-up slower.
    with contextlib.suppress(OSError), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(graph + _compute_checksum(path, graph))
    return graph


@functools.lru_cache(maxsize=8)
def _compile_graph(graph: bytes, stream_count: int) -> Any:
    """Compiles `graph` to run `stream_count` batches at a time, each on its share of the cores."""
    core = import_openvino().Core()
    options = {"PERFORMANCE_HINT": "LATENCY"} if stream_count == 1 else {"NUM_STREAMS": str(stream_count)}
    return core.compile_model(core.read_model(graph), "CPU", options)


class _RunningBatch(NamedTuple):
    request: Any
    images: UInt8[np.ndarray, "batch height width 3"]
    """Referenced until the request finishes, because OpenVINO reads it in place."""
    tile_count: int

    def wait_for_outputs(self) -> Float[np.ndarray, "tiles priors channels"]:
        self.request.wait()
        return np.array(self.request.get_output_tensor().data[: self.tile_count])


class OpenVinoEngine:
    """An `Engine` for CPUs, with int8 quantization where the weights and the CPU support it."""

    name = "openvino"

    def __init__(self, weights: Weights) -> None:
        kernel_bits = _choose_kernel_bits()
        self._graph = load_graph(weights, kernel_bits)
        self.fingerprint = f"openvino {import_openvino().__version__} {kernel_bits}"
        self._batch_size = get_min_batch_size(weights)
        self._request_pools: dict[int, list[list[Any]]] = collections.defaultdict(list)

    def choose_tile_shape(self, height: int, width: int) -> tuple[int, int]:
        """Returns the tightest tile shape for `height` and `width`, since one compiled graph accepts every shape."""
        return choose_tile_size(height, _MAX_TILE_SIZE), choose_tile_size(width, _MAX_TILE_SIZE)

    def __call__(
        self, tiles: Iterable[UInt8[np.ndarray, "height width 3"]]
    ) -> Iterator[Float[np.ndarray, "priors channels"]]:
        """Yields the network's output for each of `tiles`. Later tiles run while the caller decodes earlier ones."""
        batches = batch_tiles(tiles, self._batch_size)
        first_batches = list(itertools.islice(batches, _STREAM_COUNT))
        if not first_batches:
            return
        stream_count = len(first_batches)
        # One more request than streams keeps a batch queued. A call takes its requests out of the pool, so that
        # threads can share a Detector, and before any starts, since creating one waits for a free stream.
        pool = self._request_pools[stream_count]
        try:
            requests = pool.pop()
        except IndexError:
            model = _compile_graph(self._graph, stream_count)
            requests = [model.create_infer_request() for _ in range(1 if stream_count == 1 else stream_count + 1)]
        running: collections.deque[_RunningBatch] = collections.deque()
        for request, (batch, tile_count) in zip(itertools.cycle(requests), itertools.chain(first_batches, batches)):
            outputs = running.popleft().wait_for_outputs() if len(running) == len(requests) else ()
            request.start_async([batch], share_inputs=True)
            running.append(_RunningBatch(request, batch, tile_count))
            yield from outputs
        while running:
            yield from running.popleft().wait_for_outputs()
        pool.append(requests)
