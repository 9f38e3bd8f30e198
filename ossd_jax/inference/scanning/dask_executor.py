"""Runs tasks on a Dask cluster whose workers see the files at the same paths."""

import contextlib
import functools
import itertools
import pickle
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from ossd_jax.errors import InputError
from ossd_jax.formats.sources.paths import DatasetPath
from ossd_jax.inference.detector import Detector
from ossd_jax.inference.scanning.local_executor import Executor, TaskResult, run_task
from ossd_jax.inference.scanning.mosaic import RasterCache
from ossd_jax.inference.scanning.tasks import DetectionOptions, Task
from ossd_jax.version import __version__

_CONNECT_TIMEOUT_SECONDS = 10
_MAX_PENDING_TASKS = 1024
# A worker's threads read concurrently, but run the network one at a time because it uses all cores.
_network_lock = threading.Lock()


@functools.lru_cache(maxsize=1)
def _deserialize_model(serialized_model: bytes) -> DetectionOptions:
    weights, engine, min_score, tta = pickle.loads(serialized_model)
    return DetectionOptions(Detector(weights, engine), min_score, tta)


def _run_on_worker(serialized_model: bytes, task: Task) -> TaskResult:
    try:
        with contextlib.closing(RasterCache()) as cache:
            pixels = task.read(cache)
    except InputError as error:
        return type(error)(f"{error} (on a worker)")
    with _network_lock:
        return run_task(task, _deserialize_model(serialized_model), lambda: pixels)


def _get_installed_version() -> str:
    return __version__


def _run_tasks(client: Any, model: DetectionOptions, tasks: Sequence[Task]) -> Generator[tuple[int, TaskResult]]:
    import distributed

    if not tasks:
        return
    for task in tasks:
        if isinstance(task.raster.path, DatasetPath):
            raise InputError(
                f"{task.raster.path}: Dask workers cannot read an array or open dataset; pass a path or URL"
            )
    detector = model.detector
    # As a task and not as scattered data, the weights outlive the workers that hold them.
    serialized_model = client.submit(
        bytes, pickle.dumps((detector.weights, detector.engine.name, model.min_score, model.tta))
    )
    unsubmitted = enumerate(tasks)
    completed = distributed.as_completed(loop=client.loop)
    indices: dict[distributed.Future, int] = {}
    try:
        while True:
            for index, task in itertools.islice(unsubmitted, _MAX_PENDING_TASKS - len(indices)):
                future = client.submit(functools.partial(_run_on_worker, task=task), serialized_model, pure=False)
                indices[future] = index
                completed.add(future)
            if not indices:
                return
            future = next(completed)
            index = indices.pop(future)
            try:
                yield index, future.result()
            except distributed.KilledWorker:
                yield index, InputError(f"{tasks[index].raster.entry.path}: the Dask task failed with KilledWorker")
    except (distributed.CancelledError, distributed.comm.CommClosedError):
        raise InputError("lost the connection to the Dask scheduler; run the same command again to resume") from None


@contextlib.contextmanager
def create_dask_executor(address: str, on_message: Callable[[str], None] = print) -> Iterator[Executor]:
    """Yields an `Executor` for the Dask scheduler at `address`. `on_message` receives status messages."""
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler requires Dask; install the extra named dask") from None
    try:
        # A client that is given a malformed address hangs when it is garbage-collected.
        distributed.comm.get_address_host_port(address)
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError):
        raise InputError(f"{address}: cannot connect to the Dask scheduler") from None
    with client:
        if not client.nthreads():
            on_message(f"{address}: waiting for a worker")
        try:
            version = client.submit(_get_installed_version, pure=False).result()
        except (ImportError, RuntimeError):
            version = None
        if version != __version__:
            raise InputError(f"{address}: the scheduler and its workers need ossd-jax {__version__} installed")
        yield functools.partial(_run_tasks, client)
