import socket

import pytest

from ossd_jax.inference.scanning import dask_executor
from ossd_jax.scenes import draw_scene
from tests.raster_fixtures import create_utm_transform, write_raster

distributed = pytest.importorskip("distributed", reason="needs the dask extra")

# The first worker to start a second window crashes in it, and loses any result that it holds.
CRASH_ONCE_PRELOAD = """
import os
from ossd_jax.inference.scanning.tasks import WindowTask

def dask_setup(worker):
    read, started = WindowTask.read, []

    def read_or_crash(task, cache):
        started.append(task)
        if len(started) == 2 and not os.path.exists({marker!r}):
            os.mkdir({marker!r})
            os._exit(1)
        return read(task, cache)

    WindowTask.read = read_or_crash
"""


def test_dask_matches_local_execution_after_a_worker_crash(ossd, tmp_path):
    scene, _ = draw_scene(1, size=(768, 512))
    input_directory = tmp_path / "rasters"
    input_directory.mkdir()
    for left in (0, 256, 512):
        for top in (0, 256):
            pixels = scene[top : top + 256, left : left + 256]
            write_raster(input_directory / f"{left}_{top}.tif", pixels, create_utm_transform(0.2, left, top))
    (input_directory / "truncated.tif").write_bytes((input_directory / "0_0.tif").read_bytes()[:9000])
    local = ossd("detect", input_directory, f"--output={tmp_path / 'local.csv'}")

    preload = CRASH_ONCE_PRELOAD.format(marker=str(tmp_path / "crashed"))
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path, "silence_logs": 50}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, preload=[preload], **options) as cluster:
        remote = ossd(
            "detect", input_directory, f"--output={tmp_path / 'remote.csv'}", f"--scheduler={cluster.scheduler_address}"
        )

    assert (tmp_path / "crashed").exists()
    assert local.status == remote.status == 1 and "truncated.tif: corrupt" in remote.err
    assert (tmp_path / "remote.csv").read_text() == (tmp_path / "local.csv").read_text()
    assert len((tmp_path / "remote.csv").read_text().splitlines()) > 10


def test_unreachable_scheduler_gives_a_one_line_error(ossd, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_executor, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    path = write_raster(tmp_path / "a.tif", draw_scene(1, size=(64, 64))[0], create_utm_transform())
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        result = ossd("detect", path, f"--output={tmp_path / 'a.csv'}", f"--scheduler={address}")
    assert (result.status, result.err) == (1, f"ossd: {address}: cannot connect to the Dask scheduler\n")
