from types import SimpleNamespace

import pytest

from ossd_jax.inference.engines import openvino_cpu
from ossd_jax.inference.weights import Weights
from ossd_jax.models.config import ModelConfig

WEIGHTS = Weights(ModelConfig(), {})
GRAPH = bytes(range(1, 251))


@pytest.fixture
def exports(tmp_path, monkeypatch):
    """Replaces the exporter with a stub, and returns the list of its calls."""
    calls = []

    def export_graph(weights, kernel_bits):
        calls.append(kernel_bits)
        return SimpleNamespace(SerializeToString=lambda: GRAPH)

    monkeypatch.setenv("OSSD_CACHE", str(tmp_path))
    monkeypatch.setattr("ossd_jax.inference.export.models.export_network", export_graph)
    return calls


@pytest.mark.parametrize("corruption", ["empty", "truncated", "zeroed"])
def test_corrupt_graph_is_rebuilt_once(tmp_path, exports, corruption):
    openvino_cpu.load_graph(WEIGHTS, 8)
    (path,) = tmp_path.rglob("*.onnx")
    intact = path.read_bytes()
    zeroed = intact[:100] + bytes(10) + intact[110:]
    path.write_bytes({"empty": b"", "truncated": intact[:100], "zeroed": zeroed}[corruption])
    assert [openvino_cpu.load_graph(WEIGHTS, 8) for _ in range(2)] == [GRAPH, GRAPH]
    assert len(exports) == 2


def test_stale_graph_is_rebuilt(exports, monkeypatch):
    for kernel_bits in (8, 8, 7):
        openvino_cpu.load_graph(WEIGHTS, kernel_bits)
    monkeypatch.setattr(openvino_cpu, "get_code_fingerprint", lambda: "edited")
    openvino_cpu.load_graph(WEIGHTS, 8)
    assert exports == [8, 7, 8]
