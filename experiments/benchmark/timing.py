"""Times workloads and their baselines interleaved, so that both run under the same machine load."""

import json
import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ossd_jax.errors import InputError

Timer = Callable[[], float]
"""Runs a workload once, and returns the seconds that it took."""

# Idle threads of the runtimes spin for a while, and would take a core from the next workload.
_SETTLE_SECONDS = 0.1
# A virtual machine takes idle memory back, which can double the first run after a pause. So runs are repeated.
_MIN_ROUND_SECONDS = 0.25
_MIN_RUN_COUNT = 3
_MAX_ROUND_SECONDS = 1.0
THREAD_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class BenchmarkResult(NamedTuple):
    workload: str
    seconds: float
    baseline_name: str
    baseline_seconds: float


TABLE_HEADER = "| workload | ossd-jax, ms | baseline | baseline, ms | baseline / ossd-jax |\n|---|--:|---|--:|--:|"


def format_result(result: BenchmarkResult) -> str:
    """Returns `result` as a row of a Markdown table. Rows are printed one by one, since a full run is long."""
    comparison = f"{result.baseline_seconds * 1e3:,.1f} | {result.baseline_seconds / result.seconds:.2f}"
    if math.isnan(result.baseline_seconds):
        comparison = "crashes |"
    return f"| {result.workload} | {result.seconds * 1e3:,.1f} | {result.baseline_name} | {comparison} |"


def create_timer(workload: Callable[[], object]) -> Timer:
    """Returns a timer of `workload`, which runs in this process."""

    def measure_seconds() -> float:
        start_time = time.perf_counter()
        workload()
        return time.perf_counter() - start_time

    return measure_seconds


def time_interleaved(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Returns the median seconds of each of `timers` over `rounds`, after a warm-up. Short runs are repeated."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for timer in timers.values():
        timer()
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(_SETTLE_SECONDS)
            durations = [timer()]
            while sum(durations) < (_MAX_ROUND_SECONDS if len(durations) < _MIN_RUN_COUNT else _MIN_ROUND_SECONDS):
                durations.append(timer())
            times[name] += durations
    return {name: statistics.median(values) for name, values in times.items()}


class BaselineWorkers:
    """A `python` process in `directory` for each baseline, since one runtime's thread pinning would slow another."""

    def __init__(self, python: Path, directory: Path) -> None:
        if not python.is_file():
            raise InputError(f"{python}: no such Python; run `make peers`, or pass --peers=PYTHON")
        self.python = python.absolute()
        self.directory = directory
        self._log = directory / "peers.log"
        yolo_settings = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(directory)}
        self.environment = {
            **os.environ,
            **yolo_settings,
            "NNCF_CI": "1",  # Turns its telemetry off.
            "PEER_THREADS": str(THREAD_COUNT),
            "OMP_NUM_THREADS": str(THREAD_COUNT),
        }
        # Without bytecode, each start would compile the imports again, which costs the baseline far more than ossd.
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)
        self._processes: dict[str, subprocess.Popen[str]] = {}

    def save_array(self, name: str, array: np.ndarray) -> Path:
        """Saves `array` under `name` for the baselines, and returns its path."""
        path = self.directory / f"{name}.npy"
        np.save(path, array)
        return path

    def _get_process(self, name: str) -> subprocess.Popen[str]:
        if name not in self._processes:
            with self._log.open("a") as log:
                self._processes[name] = subprocess.Popen(
                    [self.python, "-P", Path(__file__).with_name("baseline_worker.py")],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    cwd=self.directory,
                    env=self.environment,
                )
        return self._processes[name]

    def create_timer(self, baseline_name: str, *request: object) -> Timer:
        """Returns a timer of `request` in the process of `baseline_name`. `baseline_worker` defines the requests."""
        process = self._get_process(baseline_name)

        def send_request() -> float:
            assert process.stdin and process.stdout
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            response = process.stdout.readline()
            if not response:
                log_tail = self._log.read_text().strip().splitlines()[-1:]
                raise InputError(f"{self.python}: {baseline_name} stopped: {log_tail}")
            return float(response)

        return send_request

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.communicate()
