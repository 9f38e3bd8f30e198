"""JAX's service and the resolver are mocks, so no socket is opened."""

import socket

import jax
import pytest

from experiments.common.distributed import choose_bind_address, initialize_distributed
from ossd_jax import InputError


@pytest.mark.parametrize(
    ("coordinator", "resolved_address", "expected"),
    [
        ("127.0.0.1:1234", None, "127.0.0.1:1234"),
        ("[::1]:1234", None, "[::1]:1234"),
        ("localhost:1234", "127.0.0.1", "localhost:1234"),
        ("node0:1234", "192.0.2.7", "node0:1234"),
        ("node0:1234", "127.0.1.1", None),
    ],
)
def test_bind_address_is_widened_only_for_a_hostname_on_loopback(monkeypatch, coordinator, resolved_address, expected):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (resolved_address, 0))])
    assert choose_bind_address(coordinator) == expected


def test_coordinator_requires_a_port():
    with pytest.raises(InputError, match="must be HOST:PORT"):
        choose_bind_address("127.0.0.1")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, "deactivate"),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "deactivate"),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, None),
    ],
)
def test_cluster_detection_is_off_for_one_process_per_host(monkeypatch, environment, expected):
    options = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **keywords: options.update(keywords))
    monkeypatch.setattr("os.environ", environment)
    initialize_distributed("127.0.0.1:1234", process_count=2, process_index=0)
    assert options["cluster_detection_method"] == expected
