"""Runs tasks in this process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.inference.scanning.mosaic import RasterCache
from ossd_jax.inference.scanning.tasks import DetectionOptions, Task

if TYPE_CHECKING:
    from jaxtyping import Float


type TaskResult = Float[np.ndarray, " values"] | InputError
type Executor = Callable[[DetectionOptions, Sequence[Task]], Generator[tuple[int, TaskResult]]]
"""Yields each task's index and result, in any order."""


def run_task(task: Task, model: DetectionOptions, read_pixels: Callable[[], Any]) -> TaskResult:
    """Runs `task` with `model` on the result of `read_pixels`. An `InputError` is returned instead of raised."""
    try:
        return task.run(model, read_pixels())
    except InputError as error:
        return type(error)(str(error))  # Without the traceback, which retains the pixels.


def run_tasks_locally(model: DetectionOptions, tasks: Sequence[Task]) -> Generator[tuple[int, TaskResult]]:
    """Runs `tasks` with `model`, as an `Executor`. The next window is read while the network processes one."""
    if not tasks:
        return
    with contextlib.closing(RasterCache()) as cache, ThreadPoolExecutor(1) as reader:
        next_read = reader.submit(tasks[0].read, cache)
        for index, task in enumerate(tasks):
            current_read = next_read
            if index + 1 < len(tasks):
                next_read = reader.submit(tasks[index + 1].read, cache)
            yield index, run_task(task, model, current_read.result)
